//! Exact prediction: layer-wise inference on every rank, whose outputs rank 0 then collects.

use std::rc::Rc;
use std::time::Instant;

use anyhow::{Result, ensure};
use bpb_client::{BatchOptions, Graph, ItemSet, build_spec};
use bpb_engine::NodeSet;
use bpb_wire::{EdgeTypeId, NodeId, NodeTypeId, SamplingOptions};
use tch::{Kind, Tensor};

use super::request::{OutputWriter, Request, broadcast_values};
use super::{Job, Outcome};
use crate::infer::assignment::RankAssignment;
use crate::infer::host::exchange_table_halo;
use crate::infer::layerwise::{locate_halo, to_relative_ids};
use crate::infer::table::Table;
use crate::infer::{InferenceBudget, LayerNodeSet, LayerwiseInference, NodeSelection, Topology};
use crate::ops::layout::VALUE_BYTES;
use crate::progress::ProgressReporter;
use crate::torch::wrap_as_tensor;

/// The number of values that are written at a time.
const CHUNK_VALUES: usize = 1 << 18;

/// The outputs of one node type: on rank 0 all that are requested, and elsewhere the rank's own.
struct Outputs {
    node_type: NodeTypeId,
    nodes: Rc<LayerNodeSet>,
    table: Table,
}

impl Outputs {
    /// Returns the `[nodes, width]` outputs of `nodes`.
    fn gather_rows(&self, nodes: &[NodeId], budget: &InferenceBudget) -> Result<Tensor> {
        let width = self.table.width;
        let mut rows = vec![0.0; nodes.len() * width];
        self.table.gather_rows(
            &self.nodes.get_rows(nodes),
            budget.get_window_bytes(),
            &mut rows,
            width,
        )?;
        Ok(wrap_as_tensor(rows, |rows| rows, width))
    }
}

/// Computes the request of `job`. `sampling` has the batch options of a heterogeneous or link
/// model, which decide the visible edges. Only rank 0 has a `writer`.
pub(super) fn run(
    job: &Job<'_>,
    sampling: Option<&BatchOptions>,
    writer: Option<&mut OutputWriter<'_>>,
    progress: &dyn ProgressReporter,
) -> Result<Outcome> {
    let &Job { config, group, graph, model, request, layer_count } = job;
    let start = Instant::now();
    let mut topology = Topology::complete(graph);
    if let Some(options) = sampling {
        let mut spec = build_spec(graph.schema(), options, Vec::new())?;
        spec.sampling_options.target_edge_filter = request.get_link_filter();
        topology = Topology::from_spec(graph, &spec);
        if let Request::Pairs { edge_type, pairs, .. } = request {
            check_pairs(graph, &topology, &spec.sampling_options, *edge_type, pairs)?;
        }
    }
    let (mut node_types, listed_nodes) = match request {
        Request::Nodes { node_type, is_complete: true, .. } => (vec![*node_type], Vec::new()),
        Request::Nodes { node_type, nodes, .. } => (vec![*node_type], nodes.clone()),
        Request::Pairs { edge_type, pairs, .. } => {
            let edges = &graph.schema().edge_types[*edge_type];
            (vec![edges.source, edges.destination], [&pairs.sources[..], &pairs.nodes].concat())
        }
    };
    node_types.dedup();
    let listed_nodes = broadcast_values(group, &listed_nodes)?;
    let selection = match &listed_nodes[..] {
        [] => NodeSelection::AllOfType(node_types[0]),
        nodes => NodeSelection::Listed(nodes),
    };
    let inference = LayerwiseInference::new(&topology, group, model, selection, layer_count)?;

    let mut budget = InferenceBudget::new(
        &config.inference,
        writer.as_ref().map(|writer| writer.get_directory().into()),
    );
    let width = model.get_layers(layer_count - 1)[node_types[0]].output_width;
    let mut outputs = Vec::new();
    for node_type in node_types {
        let nodes = if group.is_single_process() || !group.is_leader() {
            inference.get_output_nodes(node_type)
        } else {
            let members = (!listed_nodes.is_empty())
                .then(|| NodeSet::new(&to_relative_ids(&topology, node_type, &listed_nodes)));
            Rc::new(LayerNodeSet::new(&topology, node_type, members)?)
        };
        outputs.push(Outputs { node_type, table: budget.create_table(nodes.len(), width)?, nodes });
    }
    drop(listed_nodes);
    progress.start(inference.count_rows() as u64, 0);
    let mut on_progress = |row_count: usize| {
        progress.advance(row_count as u64);
        Ok(())
    };
    inference.run(group, model, &mut budget, &mut on_progress, &mut |nodes, rows| {
        let node_type = graph.schema().get_node_type(nodes[0]);
        let outputs = outputs
            .iter_mut()
            .find(|outputs| outputs.node_type == node_type)
            .expect("the type was requested");
        outputs.table.write_tensor(&outputs.nodes.get_rows(nodes), &rows)
    })?;
    for Outputs { node_type, nodes, table } in
        outputs.iter_mut().filter(|_| !group.is_single_process())
    {
        let requested = nodes.list_nodes(0..if group.is_leader() { nodes.len() } else { 0 });
        let requests =
            RankAssignment::new(graph, group).request_rows(*node_type, &requested, width)?;
        exchange_table_halo(
            group,
            &locate_halo(requests.plan, nodes)?,
            table,
            budget.get_window_bytes(),
        )?;
    }
    progress.finish();
    let inference_seconds = start.elapsed().as_secs_f64();

    if let Some(writer) = writer {
        write_outputs(request, &outputs, &budget, writer)?;
    }
    let row_count = outputs.iter().map(|outputs| outputs.nodes.len()).sum();
    Ok(Outcome { row_count, inference_seconds, spilled_bytes: budget.spilled_bytes() })
}

fn write_outputs(
    request: &Request,
    outputs: &[Outputs],
    budget: &InferenceBudget,
    writer: &mut OutputWriter<'_>,
) -> Result<()> {
    let width = outputs[0].table.width;
    // Each gather scans a spilled table, so it then takes half of the free memory. A pair has two
    // rows and their product.
    let copy_count = if matches!(request, Request::Pairs { .. }) { 3 } else { 1 };
    let gathered_values = match outputs.iter().all(|outputs| outputs.table.as_rows().is_some()) {
        true => CHUNK_VALUES,
        false => (budget.get_free_bytes() / (2 * copy_count * VALUE_BYTES)) as usize,
    };
    let gathered_rows = gathered_values.div_ceil(width).max(1);
    for start in (0..request.len()).step_by(gathered_rows) {
        let range = start..request.len().min(start + gathered_rows);
        let rows = match request {
            Request::Nodes { nodes, .. } => outputs[0].gather_rows(&nodes[range], budget)?,
            Request::Pairs { pairs, .. } => {
                let sources = outputs[0].gather_rows(&pairs.sources[range.clone()], budget)?;
                let destinations =
                    outputs[outputs.len() - 1].gather_rows(&pairs.nodes[range], budget)?;
                sources.f_mul(&destinations)?.f_sum_dim_intlist(1, false, Kind::Float)?
            }
        };
        for chunk in rows.f_split(CHUNK_VALUES.div_ceil(width) as i64, 0)? {
            writer.write_outputs(chunk)?;
        }
    }
    Ok(())
}

/// Fails unless every one of `pairs` may see all of `topology`. Layer-wise inference shares each
/// node's embedding among the pairs, so it cannot hide an edge from only one of them.
fn check_pairs(
    graph: &Graph,
    topology: &Topology,
    rules: &SamplingOptions,
    edge_type: EdgeTypeId,
    pairs: &ItemSet,
) -> Result<()> {
    ensure!(
        pairs.times.is_empty(),
        "--exact cannot score pairs that have times, because each must see no later edge\n  help: leave out --exact"
    );
    let schema = graph.schema();
    let mut forbidden_edges = Vec::from_iter(
        pairs
            .sources
            .iter()
            .zip(&pairs.nodes)
            .flat_map(|(&source, &destination)| [[destination, source], [source, destination]]),
    );
    forbidden_edges.sort_unstable();
    let endpoints = Vec::from_iter(forbidden_edges.iter().map(|edge| edge[0]));
    let mut has_visible_pair = false;
    for (index, edges) in schema.iter_edge_types() {
        if rules.get_target_edge_filter(schema, index).is_none() {
            continue;
        }
        let members = NodeSet::new(&to_relative_ids(topology, edges.destination, &endpoints));
        LayerNodeSet::new(topology, edges.destination, Some(members))?.visit_neighbors(
            topology,
            index,
            |_, nodes, lists| {
                for (&node, list) in nodes.iter().zip(lists.iter()) {
                    has_visible_pair |= list
                        .iter()
                        .any(|&source| forbidden_edges.binary_search(&[node, source]).is_ok());
                }
            },
        )?;
    }
    ensure!(
        !has_visible_pair,
        "--exact cannot score a pair of {} whose own edge is visible to the model\n  help: leave out --exact, or hide that edge's split with --visible-edges",
        schema.get_canonical_edge_type(edge_type).join(":")
    );
    Ok(())
}
