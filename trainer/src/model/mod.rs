//! Models: a stack of message-passing layers, one for each hop of a batch.
//!
//! Each layer has a convolution for each edge type and an update for each node type. A homogeneous
//! graph is the case of one of each. A layer has three steps: compute the messages, aggregate them
//! over the edges, and update the nodes. [`Model::forward`] runs them on a sampled subgraph;
//! layer-wise inference and full-batch training run them on the whole graph.
//!
//! An architecture is one file, which creates a convolution's parameters and weights its edges.

mod config;
mod convolution;
mod gat;
mod gcn;
mod layer;
mod memory;
mod normalization;
pub mod parameters;
mod sage;
mod sampled;
mod target;

use std::sync::Arc;

use anyhow::Result;
use bpb_wire::NodeTypeId;
use tch::Tensor;

pub use config::{Architecture, DropoutConfig, FeatureSchema, GraphTypes, ModelConfig};
pub(crate) use convolution::Convolution;
pub(crate) use layer::Layer;
pub(crate) use normalization::AdjacencyBuilder;
pub use sampled::ModelInput;
pub use target::{Target, find_best_class};

use crate::ops::Backend;
use parameters::Parameters;

/// A graph neural network on one backend.
pub struct Model {
    /// The hyperparameters.
    pub config: ModelConfig,
    /// The trained tensors.
    pub parameters: Parameters,
    /// The implementation of the operations.
    pub backend: Arc<dyn Backend>,
    /// For each depth, the layer of each node type.
    layers: Vec<Vec<Layer>>,
    /// For each node type whose features the dataset has in another order: the dataset's index of
    /// each of the model's features. The input is permuted instead of the first layer's weights,
    /// because a residual connection adds the input unprojected.
    feature_orders: Vec<Option<Tensor>>,
}

impl Model {
    /// Creates a model with random weights. `types` is `None` for a homogeneous graph.
    pub fn new(
        config: ModelConfig,
        types: Option<&GraphTypes>,
        backend: Arc<dyn Backend>,
    ) -> Result<Self> {
        let mut parameters = Parameters::new(backend.device());
        let mut layers = Vec::new();
        for depth in 0..config.layer_count {
            let node_types = NodeTypeId::range(types.map_or(1, |types| types.nodes.len()));
            let create_layer =
                |node_type| Layer::new(&config, types, depth, node_type, &backend, &mut parameters);
            layers.push(node_types.map(create_layer).collect::<Result<_>>()?);
        }
        Ok(Self { config, parameters, backend, layers, feature_orders: Vec::new() })
    }

    /// Returns the layer of each node type at `depth`, where 0 reads the features.
    pub(crate) fn get_layers(&self, depth: usize) -> &[Layer] {
        &self.layers[depth]
    }

    /// Returns the layers of a model for a homogeneous graph.
    pub(crate) fn get_homogeneous_layers(&self) -> Vec<&Layer> {
        assert!(self.is_homogeneous(), "the model has several node or edge types");
        self.layers.iter().flatten().collect()
    }

    /// Returns whether the model is for a graph with one node type and one edge type.
    pub fn is_homogeneous(&self) -> bool {
        self.layers[0][0].is_homogeneous()
    }

    /// Makes the first layer aggregate before it projects, so that its sums do not depend on the
    /// weights. The model must not have attention.
    pub(crate) fn aggregate_inputs_first(&mut self) {
        for layer in &mut self.layers[0] {
            layer.aggregate_first();
        }
    }

    /// Sets the dataset's index of each of the model's features, for each node type whose order
    /// differs.
    pub(crate) fn set_feature_orders(&mut self, orders: &[Option<Vec<i64>>]) {
        self.feature_orders =
            orders.iter().map(|order| order.as_deref().map(Tensor::from_slice)).collect();
    }

    /// Returns the `[nodes, features]` `rows` of `node_type` with their columns in the model's order.
    pub(crate) fn reorder_features(&self, node_type: NodeTypeId, rows: Tensor) -> Result<Tensor> {
        let Some(Some(indices)) = self.feature_orders.get(node_type.index()) else {
            return Ok(rows);
        };
        Ok(rows.f_index_select(1, &indices.f_to_device(rows.device())?)?)
    }
}
