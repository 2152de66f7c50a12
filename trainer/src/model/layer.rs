//! One layer for one node type: the sum of its incoming convolutions and of its own projected row,
//! followed, unless it is the last, by the norm, ReLU, dropout and the residual connection.

use std::sync::Arc;

use anyhow::Result;
use bpb_wire::{EdgeTypeId, NodeTypeId};
use tch::{Kind, Tensor};

use super::convolution::{Convolution, Initializer};
use super::parameters::Parameters;
use super::{GraphTypes, ModelConfig};
use crate::ops::{Activation, Backend, Edges, Linear, NodeDropout, Operand};

/// The aggregated messages of one convolution, with a row for each target.
pub(super) enum Aggregate<'a> {
    /// The sources' input rows and the edges. The backend aggregates them as it projects.
    Deferred { input: &'a Tensor, edges: Edges<'a> },
    /// Aggregated input rows: one sum for each head, or one followed by the root row if the layer
    /// [concatenates](Layer::concatenates_root) it.
    Inputs(Tensor),
    /// Aggregated projected rows.
    Projected(Tensor),
}

/// The targets' own rows.
#[derive(Clone, Copy)]
pub(super) enum Root<'a> {
    /// The layer does not read them.
    Unused,
    /// A matrix whose first rows are the targets' input.
    Input(&'a Tensor),
    /// The targets' input, multiplied by the root weight.
    Projected(&'a Tensor),
}

/// One layer for the nodes of one type.
pub(crate) struct Layer {
    /// One for each edge type that ends at the node type.
    pub convolutions: Vec<Convolution>,
    /// The `[out, in]` weights of the node's own row, which are summed.
    pub root_weights: Vec<Tensor>,
    /// The biases, which are summed.
    pub biases: Vec<Tensor>,
    /// Layer norm's weight and bias.
    pub norm: Option<[Tensor; 2]>,
    /// Whether the input is added to the output.
    pub has_residual: bool,
    /// The width of the node type's input rows.
    pub input_width: usize,
    /// The width of its output rows.
    pub output_width: usize,
    /// Whether [`Self::compute_root`] multiplies by the root weight.
    pub projects_root: bool,
    is_last: bool,
    is_homogeneous: bool,
    backend: Arc<dyn Backend>,
}

/// A running sum that adds in place once it has a tensor that nothing else reads.
#[derive(Default)]
struct Accumulator {
    sum: Option<Tensor>,
    is_owned: bool,
}

impl Accumulator {
    fn add(&mut self, term: Tensor, is_owned: bool) -> Result<()> {
        let was_empty = self.sum.is_none();
        self.sum = Some(match self.sum.take() {
            None => term,
            Some(mut sum) if self.is_owned => sum.f_add_(&term)?,
            Some(sum) => sum.f_add(&term)?,
        });
        self.is_owned = is_owned || !was_empty;
        Ok(())
    }
}

fn sum_tensors(tensors: &[Tensor]) -> Result<Tensor> {
    Ok(tensors[1..].iter().try_fold(tensors[0].shallow_clone(), |sum, tensor| sum.f_add(tensor))?)
}

impl Layer {
    /// Creates the layer at `depth` for `node_type`. Its parameters have the names of PyG's basic
    /// models, or with `types` those that `to_hetero` gives them.
    pub(super) fn new(
        config: &ModelConfig,
        types: Option<&GraphTypes>,
        depth: usize,
        node_type: NodeTypeId,
        backend: &Arc<dyn Backend>,
        parameters: &mut Parameters,
    ) -> Result<Self> {
        let is_last = depth + 1 == config.layer_count;
        let get_input_width = |node_type: NodeTypeId| match types {
            _ if depth > 0 => config.hidden_width,
            Some(types) => types.nodes[node_type].1,
            None => config.input_width,
        };
        let input_width = get_input_width(node_type);
        let output_width = if is_last { config.output_width } else { config.hidden_width };
        let type_suffix =
            types.map_or(String::new(), |types| format!(".{}", types.nodes[node_type].0));
        let mut initializer = Initializer {
            prefix: format!("convs.{depth}{type_suffix}"),
            source_width: input_width,
            target_width: input_width,
            output_width,
            head_count: config.head_count,
            is_last,
            is_homogeneous: types.is_none(),
            parameters,
        };
        let mut convolutions = Vec::new();
        let mut root_weights = Vec::new();
        let mut biases = Vec::new();
        let homogeneous_edges = [(NodeTypeId::FIRST, String::new(), NodeTypeId::FIRST)];
        let edge_types = types.map_or(&homogeneous_edges[..], |types| &types.edges);
        for (edge_type, &(source_type, ref name, target_type)) in EdgeTypeId::enumerate(edge_types)
        {
            if target_type != node_type {
                continue;
            }
            if let Some(GraphTypes { nodes, .. }) = types {
                initializer.prefix = format!(
                    "convs.{depth}.{}__{name}__{}",
                    nodes[source_type].0, nodes[target_type].0
                );
            }
            initializer.source_width = get_input_width(source_type);
            let created = (config.architecture.get_spec().create_parameters)(&mut initializer)?;
            root_weights.extend(created.root_weight);
            biases.push(created.bias);
            convolutions.push(Convolution {
                edge_type,
                source_type,
                target_type,
                projects_first: created.attention.is_some()
                    || output_width < initializer.source_width,
                weight: created.weight,
                attention: created.attention,
                backend: backend.clone(),
            });
        }
        // PyG has no rule for a node type without incoming edge types. It gets a linear map.
        if convolutions.is_empty() {
            root_weights.push(initializer.create_linear(
                "weight",
                &[output_width, input_width],
                input_width,
            )?);
            biases.push(initializer.create_linear("bias", &[output_width], input_width)?);
        }
        let mut create_constant = |name, value| {
            parameters.add_uniform(
                format!("norms.{depth}{type_suffix}.{name}"),
                &[output_width],
                value..value,
            )
        };
        let norm = if config.has_norm && !is_last {
            Some([create_constant("weight", 1.0)?, create_constant("bias", 0.0)?])
        } else {
            None
        };
        Ok(Self {
            projects_root: !root_weights.is_empty() && output_width < input_width,
            convolutions,
            root_weights,
            biases,
            norm,
            has_residual: config.has_residual && !is_last && input_width == output_width,
            input_width: input_width as usize,
            output_width: output_width as usize,
            is_last,
            is_homogeneous: types.is_none(),
            backend: backend.clone(),
        })
    }

    pub(super) fn is_homogeneous(&self) -> bool {
        self.is_homogeneous
    }

    pub(super) fn aggregate_first(&mut self) {
        self.projects_root = false;
        for convolution in &mut self.convolutions {
            convolution.projects_first = false;
        }
    }

    /// Returns whether one product covers the aggregate and the root row, which are concatenated.
    pub(super) fn concatenates_root(&self) -> bool {
        self.is_homogeneous && !self.root_weights.is_empty()
    }

    /// Returns whether the bias and the activation are fused into the layer's only product.
    pub fn is_fused(&self) -> bool {
        self.is_homogeneous
            && self.norm.is_none()
            && !self.has_residual
            && self.convolutions[0].projected_width() == self.output_width
    }

    /// Returns the width of the rows that [`Self::compute_root`] returns, or 0 if the update does
    /// not read the targets' own rows.
    pub fn root_width(&self) -> usize {
        match self.has_residual || !self.root_weights.is_empty() {
            true if self.projects_root => self.output_width,
            true => self.input_width,
            false => 0,
        }
    }

    /// Returns the width of the rows that [`Self::update_from_sums`] takes.
    pub fn joined_width(&self) -> usize {
        self.convolutions.iter().map(Convolution::message_width).sum::<usize>() + self.root_width()
    }

    fn project_root(&self, input: &Tensor) -> Result<Tensor> {
        self.backend.multiply(input, sum_tensors(&self.root_weights)?.f_tr()?)
    }

    /// Returns what a whole-graph driver keeps of the targets' own rows `input`.
    pub fn compute_root(&self, input: &Tensor) -> Result<Tensor> {
        if self.projects_root { self.project_root(input) } else { Ok(input.shallow_clone()) }
    }

    /// Returns the targets' output rows for a whole-graph driver. Each row of `joined` has each
    /// convolution's aggregated messages, followed by the root row.
    pub fn update_from_sums(&self, joined: &Tensor, dropout: NodeDropout<'_>) -> Result<Tensor> {
        let widths =
            self.convolutions.iter().map(Convolution::message_width).chain([self.root_width()]);
        let widths = Vec::from_iter(widths.filter(|&width| width > 0).map(|width| width as i64));
        let blocks = match widths.len() {
            1 => vec![joined.shallow_clone()],
            _ => joined.f_split_with_sizes(widths, 1)?,
        };
        let root = match blocks.get(self.convolutions.len()) {
            None => Root::Unused,
            Some(rows) if self.projects_root => Root::Projected(rows),
            Some(rows) => Root::Input(rows),
        };
        let aggregates = self.convolutions.iter().zip(&blocks).map(|(convolution, sums)| {
            let aggregate = match convolution.projects_first {
                true => Aggregate::Projected(sums.shallow_clone()),
                false if self.concatenates_root() => Aggregate::Inputs(joined.shallow_clone()),
                false => Aggregate::Inputs(sums.shallow_clone()),
            };
            Ok((convolution, aggregate))
        });
        self.update_nodes(aggregates, root, dropout)
    }

    /// Returns the `[targets, out]` output rows. A convolution without edges may be left out of
    /// `aggregates` if the graph is heterogeneous.
    pub(super) fn update_nodes<'a>(
        &self,
        aggregates: impl Iterator<Item = Result<(&'a Convolution, Aggregate<'a>)>>,
        root: Root<'_>,
        dropout: NodeDropout<'_>,
    ) -> Result<Tensor> {
        let mut accumulator = Accumulator::default();
        let mut residual = None;
        match root {
            Root::Unused => {}
            Root::Projected(rows) => accumulator.add(rows.shallow_clone(), false)?,
            Root::Input(rows) => {
                residual = self.has_residual.then(|| rows.f_contiguous()).transpose()?;
                if !self.root_weights.is_empty() && !self.concatenates_root() {
                    let rows = rows.f_narrow(0, 0, dropout.node_ids.len() as i64)?;
                    accumulator.add(self.project_root(&rows)?, true)?;
                }
            }
        }
        for entry in aggregates {
            let (convolution, aggregate) = entry?;
            let (input, edges) = match &aggregate {
                Aggregate::Deferred { input, edges } => (*input, Some(*edges)),
                Aggregate::Inputs(sums) | Aggregate::Projected(sums) => (sums, None),
            };
            let is_owned = !matches!(aggregate, Aggregate::Projected(_));
            let mut term = input.shallow_clone();
            if is_owned {
                let mut linear = self.get_projection(convolution, edges)?;
                if self.is_fused() {
                    linear.bias = Some(&self.biases[0]);
                    linear.activation = (!self.is_last).then_some(dropout);
                    return self.backend.apply_linear(&linear, input);
                }
                term = self.backend.apply_linear(&linear, input)?;
            }
            if convolution.projected_width() != self.output_width {
                let by_head = term.f_unflatten(1, [-1, self.output_width as i64])?;
                term = by_head.f_mean_dim(1, false, Kind::Float)?;
            }
            accumulator.add(term, is_owned)?;
        }
        let sum = accumulator.sum.expect("a layer has a root weight or a convolution");
        let bias = &sum_tensors(&self.biases)?;
        if self.is_last {
            return Ok(sum.f_add(bias)?);
        }
        let NodeDropout { dropout, node_ids } = dropout;
        let activation = Activation {
            bias,
            norm: self.norm.as_ref(),
            dropout,
            node_ids,
            residual: residual.as_ref(),
        };
        self.backend.apply_activation(&activation, &sum)
    }

    /// Returns the product that projects an aggregate of `convolution`. With `edges`, it also
    /// aggregates.
    fn get_projection<'a>(
        &self,
        convolution: &Convolution,
        edges: Option<Edges<'a>>,
    ) -> Result<Linear<'a>> {
        let with_root = self.concatenates_root();
        let weight = match convolution.head_count() {
            Some(head_count) => {
                let by_head = convolution.weight.f_unflatten(0, [head_count as i64, -1])?;
                by_head.f_transpose(1, 2)?.f_flatten(0, 1)?
            }
            None if with_root => {
                Tensor::f_cat(&[&convolution.weight, &self.root_weights[0]], 1)?.f_tr()?
            }
            None => convolution.weight.f_tr()?,
        };
        let operand = match edges {
            Some(edges) => Operand::Aggregate { edges, with_root },
            None => Operand::Rows { group_count: convolution.head_count().unwrap_or(1) },
        };
        Ok(Linear { operand, weight, bias: None, activation: None })
    }
}
