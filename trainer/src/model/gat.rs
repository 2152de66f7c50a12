//! PyG's `GATConv`. Heads are concatenated in the hidden layers, and averaged in the last.
//!
//! On a homogeneous graph every node has exactly one self-loop. On a heterogeneous graph it is the
//! bipartite form, with `add_self_loops=False` and `residual=True`.

use anyhow::{Result, ensure};

use super::convolution::{
    AttentionParameters, ConvolutionParameters, ConvolutionSpec, Initializer,
};
use super::normalization::Neighborhood;
use crate::ops::Adjacency;

pub(super) const SPEC: ConvolutionSpec =
    ConvolutionSpec { needs_degrees: false, create_parameters, add_edges };

fn create_parameters(initializer: &mut Initializer<'_>) -> Result<ConvolutionParameters> {
    let Initializer {
        source_width,
        target_width,
        output_width,
        head_count,
        is_last,
        is_homogeneous,
        ..
    } = *initializer;
    ensure!(
        is_last || output_width % head_count == 0,
        "--hidden {output_width} is the width of all heads together, so it must be a multiple of --heads {head_count}"
    );
    let head_width = if is_last { output_width } else { output_width / head_count };
    let projected_width = head_count * head_width;
    let weight_name = if is_homogeneous { "lin.weight" } else { "lin_src.weight" };
    let weight = initializer.create_glorot(weight_name, &[projected_width, source_width])?;
    let bias = initializer.create_uniform("bias", &[output_width], 0.0)?;
    let mut attention = AttentionParameters {
        source: initializer.create_glorot("att_src", &[1, head_count, head_width])?,
        target: initializer.create_glorot("att_dst", &[1, head_count, head_width])?,
        target_weight: None,
    };
    let mut root_weight = None;
    if !is_homogeneous {
        attention.target_weight =
            Some(initializer.create_glorot("lin_dst.weight", &[projected_width, target_width])?);
        root_weight = Some(initializer.create_glorot("res.weight", &[output_width, target_width])?);
    }
    Ok(ConvolutionParameters { weight, bias, root_weight, attention: Some(attention) })
}

fn add_edges(neighborhood: &Neighborhood<'_>, adjacency: &mut Adjacency) {
    if !neighborhood.is_homogeneous {
        return adjacency.extend(neighborhood.sources, 1.0);
    }
    let [before, after] = neighborhood.split_at_self_loop();
    adjacency.extend(&before, 1.0);
    adjacency.push(neighborhood.target, 1.0);
    adjacency.extend(&after, 1.0);
}
