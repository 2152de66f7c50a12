//! PyG's `SAGEConv`: `lin_l(mean of the neighbors) + lin_r(the node)`.

use anyhow::Result;

use super::convolution::{ConvolutionParameters, ConvolutionSpec, Initializer};
use super::normalization::Neighborhood;
use crate::ops::Adjacency;

pub(super) const SPEC: ConvolutionSpec =
    ConvolutionSpec { needs_degrees: false, create_parameters, add_edges };

fn create_parameters(initializer: &mut Initializer<'_>) -> Result<ConvolutionParameters> {
    initializer.create_neighbor_and_root_maps("lin_l", "lin_r")
}

fn add_edges(neighborhood: &Neighborhood<'_>, adjacency: &mut Adjacency) {
    adjacency.extend(neighborhood.sources, 1.0 / neighborhood.sources.len() as f32);
}
