//! GCN, with the edge weight `1 / sqrt((d(source) + 1) · (d(target) + 1))`, where `d` counts a
//! node's incoming edges from other nodes.
//!
//! On a homogeneous graph this is PyG's `GCNConv`, and every node has exactly one self-loop. That
//! class rejects bipartite edge types, so a heterogeneous graph uses `GraphConv` with the same edge
//! weights: `d` counts the edges of all types, and a root weight replaces the added self-loop.

use anyhow::Result;

use super::convolution::{ConvolutionParameters, ConvolutionSpec, Initializer};
use super::normalization::Neighborhood;
use crate::ops::Adjacency;

pub(super) const SPEC: ConvolutionSpec =
    ConvolutionSpec { needs_degrees: true, create_parameters, add_edges };

fn create_parameters(initializer: &mut Initializer<'_>) -> Result<ConvolutionParameters> {
    let Initializer { source_width, output_width, is_homogeneous, .. } = *initializer;
    if !is_homogeneous {
        return initializer.create_neighbor_and_root_maps("lin_rel", "lin_root");
    }
    Ok(ConvolutionParameters {
        weight: initializer.create_glorot("lin.weight", &[output_width, source_width])?,
        bias: initializer.create_uniform("bias", &[output_width], 0.0)?,
        root_weight: None,
        attention: None,
    })
}

fn add_edges(neighborhood: &Neighborhood<'_>, adjacency: &mut Adjacency) {
    let Neighborhood { target, target_degree, source_degrees, .. } = *neighborhood;
    let get_factor = |degree: f32| (degree + 1.0).sqrt().recip();
    let push_sources = |adjacency: &mut Adjacency, sources: &[u32], scale: f32| {
        for &source in sources {
            adjacency.push(source, scale * get_factor(source_degrees[source as usize]));
        }
    };
    let target_factor = get_factor(target_degree);
    if !neighborhood.is_homogeneous {
        return push_sources(adjacency, neighborhood.sources, target_factor);
    }
    // Scaling the sampled edges up to the degree makes their sum an unbiased estimate.
    let [before, after] = neighborhood.split_at_self_loop();
    let scale = target_factor * target_degree / (before.len() + after.len()) as f32;
    push_sources(adjacency, &before, scale);
    adjacency.push(target, target_factor * target_factor);
    push_sources(adjacency, &after, scale);
}
