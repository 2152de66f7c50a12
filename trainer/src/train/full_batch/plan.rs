//! What one rank holds in order to compute some nodes' outputs: its partitions' nodes, their input
//! rows, and the table plans of each layer.

use anyhow::Result;
use bpb_client::Graph;
use bpb_core::memory::trim_heap;
use bpb_wire::{NodeId, NodeTypeId};
use rayon::prelude::*;
use tch::Tensor;

use super::context::PassContext;
use super::edges::{read_incoming_edges, reverse_edges};
use super::exchange::MessageTable;
use super::partitions::Mapping;
use super::receptive_field::ReceptiveField;
use super::table_plan::{ReaderEdges, TablePlan, assign_rows, find_halo};
use crate::data::{Features, compute_structural_features};
use crate::model::{AdjacencyBuilder, Model};
use crate::ops::{Dropout, StaticCsr};

/// The features of other ranks' nodes are read once and kept, in groups of this many nodes.
const HALO_GROUP_NODES: usize = 8192;

/// One rank's part of a forward pass, and of its backward pass if it trains.
pub struct RankPlan {
    /// The local partitions, then groups of other ranks' nodes, which only the first layer reads.
    pub partitions: Vec<PartitionNodes>,
    pub local_count: usize,
    /// The features of each of `partitions`. If the first layer's sums are constant, these are the
    /// sums instead, and that layer has no table plans.
    pub inputs: Vec<Tensor>,
    pub layers: Vec<Option<LayerTablePlans>>,
}

/// The nodes of a partition that are computed, by their distance from an output node.
pub struct PartitionNodes {
    nodes: Vec<NodeId>,
    /// How many of the first nodes each layer reads, and then how many have outputs.
    counts: Vec<usize>,
}

/// The table plans of a layer's messages and of their gradients.
pub struct LayerTablePlans {
    pub forward: TablePlan,
    /// `None` if the messages need no gradient.
    pub backward: Option<TablePlan>,
}

impl PartitionNodes {
    /// Returns the nodes that the layer at `depth` reads, which the previous layer computes.
    pub fn get_inputs(&self, depth: usize) -> &[NodeId] {
        &self.nodes[..self.counts[depth]]
    }
}

/// What a plan is created from, besides its receptive field.
#[derive(Clone, Copy)]
pub struct PlanInputs<'a> {
    pub graph: &'a Graph,
    pub model: &'a Model,
    pub mapping: Mapping<'a>,
    /// The degree of each node of the graph.
    pub degrees: &'a [f32],
    /// Whether the first layer's sums are the same in every step.
    pub has_constant_sums: bool,
}

fn list_inputs(partitions: &[PartitionNodes], depth: usize) -> Vec<&[NodeId]> {
    partitions.iter().map(|partition| partition.get_inputs(depth)).collect()
}

/// Returns the `edges` of each local partition that the layer at `depth` aggregates over.
fn list_readers<'a>(
    partitions: &[PartitionNodes],
    depth: usize,
    edges: &'a [StaticCsr],
) -> Vec<ReaderEdges<'a>> {
    let pairs = partitions.iter().zip(edges);
    pairs
        .map(|(partition, edges)| ReaderEdges { edges, row_count: partition.counts[depth + 1] })
        .collect()
}

impl RankPlan {
    /// Loads this rank's part of `field`, with backward table plans if it `is_trained`. Every rank must
    /// call it at the same point.
    pub fn new(
        inputs: PlanInputs<'_>,
        field: &ReceptiveField,
        is_trained: bool,
        context: &mut PassContext<'_>,
    ) -> Result<Self> {
        let PlanInputs { graph, model, mapping, degrees, has_constant_sums } = inputs;
        let model_layers = model.get_homogeneous_layers();
        let has_attention = model.config.architecture.has_attention();
        let mut partitions = Vec::from_iter(
            mapping.list_partitions(mapping.local_rank).into_iter().map(|partition| {
                PartitionNodes {
                    nodes: field.list_nodes(mapping.partitioning, partition),
                    counts: field.sizes[partition]
                        .iter()
                        .rev()
                        .map(|size| size.node_count as usize)
                        .collect(),
                }
            }),
        );
        let local_count = partitions.len();
        let builder = AdjacencyBuilder::new(model, degrees, degrees);
        let read_edges = |partition: &PartitionNodes| {
            read_incoming_edges(graph, builder, degrees, partition.get_inputs(1), has_attention)
        };
        let edges = partitions.par_iter().map(read_edges).collect::<Result<Vec<_>>>()?;

        let node_rows = &mut vec![0; degrees.len()];
        assign_rows(&list_inputs(&partitions, 0), node_rows);
        let halo = find_halo(&list_readers(&partitions, 0, &edges), node_rows);
        let mut halo = Vec::from_iter(halo.into_iter().map(|[_, node]| NodeId(node.into())));
        halo.sort_unstable();
        for nodes in halo.chunks(HALO_GROUP_NODES) {
            let mut counts = vec![0; model_layers.len() + 1];
            counts[0] = nodes.len();
            partitions.push(PartitionNodes { nodes: nodes.into(), counts });
        }

        let mut layers = Vec::new();
        for (depth, layer) in model_layers.iter().enumerate() {
            let sources = list_inputs(
                if depth == 0 { &partitions } else { &partitions[..local_count] },
                depth,
            );
            let readers = list_readers(&partitions, depth, &edges);
            let forward =
                TablePlan::new(&sources, &readers, !has_attention, mapping, context, node_rows)?;
            let mut backward = None;
            if is_trained && (depth > 0 || layer.convolutions[0].projects_first) {
                let targets = list_inputs(&partitions[..local_count], depth + 1);
                let group = (depth > 0).then_some(context.group);
                let reversed =
                    reverse_edges(&sources, &targets, &edges, mapping, group, node_rows)?;
                let readers =
                    Vec::from_iter(reversed.iter().map(|edges| ReaderEdges {
                        edges,
                        row_count: edges.adjacency.row_count(),
                    }));
                backward = Some(TablePlan::new(
                    &targets,
                    &readers,
                    !has_attention,
                    mapping,
                    context,
                    node_rows,
                )?);
            }
            layers.push(Some(LayerTablePlans { forward, backward }));
        }
        drop(edges);
        trim_heap();

        let device = model.backend.device();
        let features = Features::find(graph, NodeTypeId::FIRST);
        let read_features = |nodes: &[NodeId]| match &features {
            Some(features) => Ok(features.read_rows(graph, nodes)?.f_to_device(device)?),
            None => {
                let degrees = Vec::from_iter(nodes.iter().map(|node| degrees[node.0 as usize]));
                compute_structural_features(&degrees, nodes, Dropout::default(), device)
            }
        };
        let inputs =
            list_inputs(&partitions, 0).into_iter().map(read_features).collect::<Result<_>>()?;
        let mut plan = Self { partitions, local_count, inputs, layers };
        if has_constant_sums {
            plan.precompute_sums(model_layers[0].root_width() > 0, context)?;
        }
        trim_heap();
        Ok(plan)
    }

    /// Replaces the features by the first layer's sums, followed by the features if `with_root`.
    fn precompute_sums(&mut self, with_root: bool, context: &mut PassContext<'_>) -> Result<()> {
        let table_plan = self.layers[0].take().expect("the sums are computed once").forward;
        let width = self.inputs.first().map_or(1, |rows| rows.size()[1] as usize);
        let mut table = MessageTable::new(&table_plan, width, context)?;
        for (index, rows) in self.inputs.iter().enumerate() {
            table.write_rows(index, &[rows], context)?;
        }
        self.inputs.truncate(self.local_count);
        self.partitions.truncate(self.local_count);
        for (index, rows) in self.inputs.iter_mut().enumerate() {
            let input = table.read_rows(index, context)?;
            let root = rows.f_narrow(0, 0, input.outer_edges.adjacency.row_count() as i64)?;
            *rows = input.aggregate(context.backend, with_root.then_some(&root))?;
        }
        Ok(())
    }

    /// Returns the sorted nodes of the local partition `index` that have outputs.
    pub fn get_output_nodes(&self, index: usize) -> &[NodeId] {
        self.partitions[index].get_inputs(self.layers.len())
    }
}
