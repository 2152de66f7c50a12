//! The part of a layer that belongs to one edge type: its messages and its attention scores.

use std::sync::Arc;

use anyhow::Result;
use bpb_wire::{EdgeTypeId, NodeTypeId};
use tch::Tensor;

use super::normalization::Neighborhood;
use super::parameters::Parameters;
use crate::ops::{Adjacency, Backend};

/// The functions that define an architecture.
#[derive(Clone, Copy)]
pub(super) struct ConvolutionSpec {
    /// Whether `add_edges` reads degrees.
    pub needs_degrees: bool,
    pub create_parameters: fn(&mut Initializer<'_>) -> Result<ConvolutionParameters>,
    /// Adds a target's weighted edges to the current row. Sorted sources must stay sorted.
    pub add_edges: fn(&Neighborhood<'_>, &mut Adjacency),
}

/// Creates the parameters of one convolution.
pub(super) struct Initializer<'a> {
    /// The start of the parameters' names, such as `convs.0`.
    pub prefix: String,
    pub source_width: i64,
    pub target_width: i64,
    pub output_width: i64,
    pub head_count: i64,
    pub is_last: bool,
    pub is_homogeneous: bool,
    pub parameters: &'a mut Parameters,
}

impl Initializer<'_> {
    /// Creates a parameter that is uniform between `-bound` and `bound`.
    pub fn create_uniform(&mut self, name: &str, shape: &[i64], bound: f64) -> Result<Tensor> {
        self.parameters.add_uniform(format!("{}.{name}", self.prefix), shape, -bound..bound)
    }

    /// Creates a parameter with Glorot initialization over its last two dimensions.
    pub fn create_glorot(&mut self, name: &str, shape: &[i64]) -> Result<Tensor> {
        let fan_sum: i64 = shape.iter().rev().take(2).sum();
        self.create_uniform(name, shape, (6.0 / fan_sum as f64).sqrt())
    }

    /// Creates a weight or a bias as `torch.nn.Linear` does for `input_width` inputs.
    pub fn create_linear(&mut self, name: &str, shape: &[i64], input_width: i64) -> Result<Tensor> {
        self.create_uniform(name, shape, 1.0 / (input_width as f64).sqrt())
    }

    /// Creates a linear map with a bias for the aggregate, and one without for the node itself.
    pub fn create_neighbor_and_root_maps(
        &mut self,
        neighbor_name: &str,
        root_name: &str,
    ) -> Result<ConvolutionParameters> {
        let Self { source_width, target_width, output_width, .. } = *self;
        let weight = self.create_linear(
            &format!("{neighbor_name}.weight"),
            &[output_width, source_width],
            source_width,
        )?;
        let bias =
            self.create_linear(&format!("{neighbor_name}.bias"), &[output_width], source_width)?;
        let root_weight = self.create_linear(
            &format!("{root_name}.weight"),
            &[output_width, target_width],
            target_width,
        )?;
        Ok(ConvolutionParameters { weight, bias, root_weight: Some(root_weight), attention: None })
    }
}

/// A convolution's parameters, in PyG's shapes.
pub(super) struct ConvolutionParameters {
    /// The `[out, in]` weight of the messages. With attention, it has each head's rows in turn.
    pub weight: Tensor,
    /// The `[out, in]` weight of the target's own row.
    pub root_weight: Option<Tensor>,
    pub bias: Tensor,
    pub attention: Option<AttentionParameters>,
}

pub(super) struct AttentionParameters {
    /// The `[1, heads, width]` vectors that score a projected source and a projected target.
    pub source: Tensor,
    pub target: Tensor,
    /// The projection of the targets, if it is not that of the messages.
    pub target_weight: Option<Tensor>,
}

/// The messages of one edge type in one layer.
pub(crate) struct Convolution {
    /// The index of the edge type.
    pub edge_type: EdgeTypeId,
    /// The node type of its sources.
    pub source_type: NodeTypeId,
    /// The node type of its targets.
    pub target_type: NodeTypeId,
    /// Whether a whole-graph driver projects the rows before it aggregates them. It has about as
    /// many targets as sources, so by default it aggregates whichever side is narrower.
    pub projects_first: bool,
    /// The `[out, in]` weight of the messages.
    pub weight: Tensor,
    pub(super) attention: Option<AttentionParameters>,
    pub(super) backend: Arc<dyn Backend>,
}

impl Convolution {
    /// Returns the width of a source's input row.
    pub fn input_width(&self) -> usize {
        self.weight.size()[1] as usize
    }

    /// Returns the width of a projected row, before any heads are averaged.
    pub fn projected_width(&self) -> usize {
        self.weight.size()[0] as usize
    }

    /// Returns the width of the rows that [`Self::compute_messages`] returns.
    pub fn message_width(&self) -> usize {
        if self.projects_first { self.projected_width() } else { self.input_width() }
    }

    /// Returns the number of attention heads, or `None` without attention.
    pub fn head_count(&self) -> Option<usize> {
        self.attention.as_ref().map(|attention| attention.source.size()[1] as usize)
    }

    /// Returns whether the sampled driver projects every source before attention aggregates them.
    /// Aggregating first projects only the targets, but once for each head.
    pub(super) fn projects_sampled_sources(&self) -> bool {
        self.attention.is_some() && self.input_width() > 2 * self.projected_width()
    }

    pub(super) fn project(&self, input: &Tensor) -> Result<Tensor> {
        self.backend.multiply(input, self.weight.f_tr()?)
    }

    /// Returns the rows that a whole-graph driver aggregates, given the sources' `input`.
    pub fn compute_messages(&self, input: &Tensor) -> Result<Tensor> {
        if self.projects_first { self.project(input) } else { Ok(input.shallow_clone()) }
    }

    /// Returns the width of the rows that [`Self::compute_scores`] returns for `node_type`.
    pub fn get_score_width(&self, node_type: NodeTypeId) -> usize {
        let role_count =
            usize::from(node_type == self.source_type) + usize::from(node_type == self.target_type);
        role_count * self.head_count().unwrap_or(0)
    }

    /// Returns the attention scores of the nodes of `node_type` with the rows `input`: for each head
    /// as a source if they are sources, and then for each head as a target if they are targets.
    ///
    /// A score is linear in the input, so no row has to be projected for it.
    ///
    /// # Panics
    /// Panics if the convolution has no attention.
    pub fn compute_scores(&self, node_type: NodeTypeId, input: &Tensor) -> Result<Tensor> {
        let attention = self.attention.as_ref().expect("the convolution has attention");
        // From `[roles, heads, width]` vectors to `[heads, roles, in]`.
        let combine = |vectors: &Tensor, weight: &Tensor| {
            vectors.f_transpose(0, 1)?.f_bmm(&weight.f_unflatten(0, [vectors.size()[1], -1])?)
        };
        let maps = match &attention.target_weight {
            None => {
                combine(&Tensor::f_cat(&[&attention.source, &attention.target], 0)?, &self.weight)?
            }
            Some(target_weight) => {
                let mut maps = Vec::new();
                if node_type == self.source_type {
                    maps.push(combine(&attention.source, &self.weight)?);
                }
                if node_type == self.target_type {
                    maps.push(combine(&attention.target, target_weight)?);
                }
                Tensor::f_cat(&maps, 1)?
            }
        };
        self.backend.multiply(input, maps.f_permute([2, 1, 0])?.f_flatten(1, 2)?)
    }
}
