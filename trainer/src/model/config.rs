//! The description of a model. The JSON forms of these types are part of the checkpoint format.

use bpb_sampling::random::fold_in;
use bpb_wire::{EdgeTypeId, InputColumn, NodeTypeId};
use serde::{Deserialize, Serialize};

use super::convolution::ConvolutionSpec;
use super::{gat, gcn, sage};
use crate::ops::Dropout;

/// The kind of a model's convolutions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Architecture {
    /// GraphSAGE with mean aggregation.
    Sage,
    /// The graph convolutional network of Kipf and Welling.
    Gcn,
    /// The graph attention network.
    Gat,
}

impl Architecture {
    pub(super) fn get_spec(self) -> ConvolutionSpec {
        match self {
            Self::Sage => sage::SPEC,
            Self::Gcn => gcn::SPEC,
            Self::Gat => gat::SPEC,
        }
    }

    /// Returns whether edge weights depend on the nodes' degrees.
    pub fn needs_degrees(self) -> bool {
        self.get_spec().needs_degrees
    }

    /// Returns whether the convolutions use attention. A step then reads its batch's features
    /// until the end of the backward pass.
    pub fn has_attention(self) -> bool {
        self == Self::Gat
    }
}

/// The hyperparameters that determine a model's parameters and their meaning.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelConfig {
    /// The kind of convolution.
    #[serde(rename = "model")]
    pub architecture: Architecture,
    /// The number of layers.
    #[serde(rename = "layers")]
    pub layer_count: usize,
    /// The number of features in a homogeneous graph. [`GraphTypes`] has a heterogeneous one's.
    #[serde(rename = "inputs")]
    pub input_width: i64,
    /// The width of the hidden layers; with attention, of all heads together.
    #[serde(rename = "hidden")]
    pub hidden_width: i64,
    /// The width of the last layer.
    #[serde(rename = "outputs")]
    pub output_width: i64,
    /// The number of attention heads.
    #[serde(rename = "heads")]
    pub head_count: i64,
    /// Whether layer norm precedes each ReLU.
    #[serde(rename = "norm")]
    pub has_norm: bool,
    /// Whether a hidden layer adds its input to its output, if their widths are equal.
    #[serde(rename = "residual")]
    pub has_residual: bool,
}

/// The node types and edge types of a heterogeneous graph.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GraphTypes {
    /// Each node type's name and number of features.
    pub nodes: Vec<(String, i64)>,
    /// Each edge type's source type, name and target type.
    pub edges: Vec<(NodeTypeId, String, NodeTypeId)>,
}

/// The meaning of the features that a model was trained on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FeatureSchema {
    /// For each node type: its input columns, which are empty if none has a name, or `None` if
    /// the type has no features.
    pub inputs: Vec<Option<Vec<InputColumn>>>,
    /// Whether the dataset was ingested with `--normalize l1`.
    pub l1_normalized: bool,
}

/// Dropout probabilities with an RNG key. The default disables dropout.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct DropoutConfig {
    /// The probability for the features.
    pub input: f64,
    /// The probability for the hidden layers' outputs.
    pub hidden: f64,
    /// The probability for attention weights.
    pub attention: f64,
    /// The RNG key, from which each use derives its own.
    pub key: u64,
}

impl DropoutConfig {
    /// Returns the configuration of step `step_number`.
    pub fn for_step(self, step_number: usize) -> Self {
        Self { key: fold_in(self.key, step_number as u64), ..self }
    }

    /// Returns the dropout on the features.
    pub fn for_input(self) -> Dropout {
        Dropout { probability: self.input, key: fold_in(self.key, 0) }
    }

    /// Returns the dropout on the output of the layer at `depth`.
    pub fn for_hidden(self, depth: usize) -> Dropout {
        Dropout { probability: self.hidden, key: fold_in(fold_in(self.key, 1), depth as u64) }
    }

    /// Returns the dropout on the attention weights of `edge_type` in the layer at `depth`.
    pub fn for_attention(self, depth: usize, edge_type: EdgeTypeId) -> Dropout {
        let counter = u64::from(edge_type.0) << u32::BITS | depth as u64;
        Dropout { probability: self.attention, key: fold_in(fold_in(self.key, 2), counter) }
    }
}
