//! The sampled driver: the forward pass on a batch's subgraph.

use std::sync::Arc;

use anyhow::Result;
use bpb_wire::{BatchShape, NodeId, NodeTypeId};
use tch::Tensor;

use super::layer::{Aggregate, Root};
use super::{Convolution, DropoutConfig, Model};
use crate::ops::{Adjacency, Attention, Dropout, Edges, NodeDropout};

/// A sampled subgraph with its features. The nodes of each type are in the order of their hops.
pub struct ModelInput {
    /// The number of nodes of each type at each hop.
    pub shape: BatchShape,
    /// For each node type: its `[nodes, width]` features, or `None` if the batch has no such node.
    pub features: Vec<Option<Tensor>>,
    /// For each edge type: its normalized adjacency.
    pub adjacencies: Vec<Arc<Adjacency>>,
    /// For each node type: the nodes whose neighbors were sampled.
    pub target_ids: Vec<Vec<NodeId>>,
}

impl Model {
    /// Returns each node type's rows after the first `layer_count` layers, or `None` for a type
    /// without any. A layer computes only the nodes that later layers read, so the seeds come
    /// first, and the last layer has only them.
    pub fn forward(
        &self,
        input: ModelInput,
        layer_count: usize,
        dropout: DropoutConfig,
    ) -> Result<Vec<Option<Tensor>>> {
        let ModelInput { shape, features, adjacencies, target_ids } = input;
        let mut rows = Vec::new();
        for (node_type, features) in NodeTypeId::enumerate(features) {
            rows.push(
                features.map(|features| self.reorder_features(node_type, features)).transpose()?,
            );
        }
        for (depth, layers) in self.layers.iter().enumerate().take(layer_count) {
            let mut outputs = Vec::new();
            for (node_type, layer) in NodeTypeId::enumerate(layers) {
                let target_count = shape.count_expanded_nodes(node_type, self.layers.len() - depth);
                let target_ids = &target_ids[node_type][..target_count];
                let Some(targets) = rows[node_type].as_ref().filter(|_| target_count > 0) else {
                    outputs.push(None);
                    continue;
                };
                let aggregates = layer.convolutions.iter().filter_map(|convolution| {
                    let adjacency = &adjacencies[convolution.edge_type];
                    let is_needed = layer.is_homogeneous()
                        || !adjacency.get_edge_range(0..target_count).is_empty();
                    let sources = rows[convolution.source_type].as_ref().filter(|_| is_needed)?;
                    let edges = Edges { adjacency, target_ids };
                    let dropout = dropout.for_attention(depth, convolution.edge_type);
                    let aggregate =
                        aggregate_messages(convolution, sources, targets, edges, dropout);
                    Some(aggregate.map(|aggregate| (convolution, aggregate)))
                });
                let dropout =
                    NodeDropout { dropout: dropout.for_hidden(depth), node_ids: target_ids };
                outputs.push(Some(layer.update_nodes(
                    aggregates,
                    Root::Input(targets),
                    dropout,
                )?));
            }
            rows = outputs;
        }
        Ok(rows)
    }
}

/// Aggregates over `edges`. `sources` and `targets` are the input rows of their node types.
fn aggregate_messages<'a>(
    convolution: &Convolution,
    sources: &'a Tensor,
    targets: &Tensor,
    edges: Edges<'a>,
    dropout: Dropout,
) -> Result<Aggregate<'a>> {
    if convolution.head_count().is_none() {
        return Ok(Aggregate::Deferred { input: sources, edges });
    }
    let mut scores = convolution.compute_scores(convolution.source_type, sources)?;
    if convolution.source_type != convolution.target_type {
        let targets = targets.f_narrow(0, 0, edges.target_ids.len() as i64)?;
        let target_scores = convolution.compute_scores(convolution.target_type, &targets)?;
        let row_count = scores.size2()?.0.max(target_scores.size2()?.0);
        let pad =
            |scores: &Tensor| scores.f_constant_pad_nd([0, 0, 0, row_count - scores.size2()?.0]);
        scores = Tensor::f_cat(&[pad(&scores)?, pad(&target_scores)?], 1)?;
    }
    let is_projected = convolution.projects_sampled_sources();
    let attention = Attention { edges, scores: &scores, is_projected, dropout };
    let backend = &convolution.backend;
    Ok(if is_projected {
        Aggregate::Projected(backend.apply_attention(&attention, &convolution.project(sources)?)?)
    } else {
        Aggregate::Inputs(backend.apply_attention(&attention, sources)?)
    })
}
