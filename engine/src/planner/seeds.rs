//! The probability that a node is a seed of a batch.

use std::ops::Range;

use bpb_core::Result;
use bpb_wire::{ColumnId, EdgeTypeId, NodeId, NodeTypeId, Role, Schema, Split};

use crate::config::Workload;

/// The nodes from which a process's seeds may come, and access to their columns.
pub(super) trait SeedCandidates {
    /// Returns the ascending id ranges of the candidates of `node_type`.
    fn list_id_ranges(&self, node_type: NodeTypeId) -> Vec<Range<u64>>;

    /// Calls `visit` with the value of each candidate of `node_type` in the degree column `column`,
    /// in order of id.
    fn scan_degrees(
        &self,
        node_type: NodeTypeId,
        column: ColumnId,
        visit: impl FnMut(f32),
    ) -> Result<()>;

    /// Calls `visit` with each node of `node_type` that the process owns and that the split column
    /// `column` marks for training, in order of id.
    fn scan_training_nodes(
        &self,
        node_type: NodeTypeId,
        column: ColumnId,
        visit: impl FnMut(NodeId),
    ) -> Result<()>;
}

/// Returns the probability that a batch of `batch_size` has a given one of `seed_count` seeds.
pub fn compute_uniform_seed_probability(batch_size: usize, seed_count: usize) -> f32 {
    (batch_size as f32 / seed_count as f32).min(1.0)
}

/// Calls `add_seed` with each possible seed and a probability, and returns a factor by which all
/// probabilities must then be multiplied. The calls for one node are independent events.
///
/// The seeds of a link task are the endpoints of the target edges and of negative pairs. Those of a
/// node task are the training nodes, or all candidates if the graph has no training nodes.
pub(super) fn visit_seeds(
    candidates: &impl SeedCandidates,
    schema: &Schema,
    workload: &Workload,
    mut add_seed: impl FnMut(NodeId, f32),
) -> Result<f32> {
    if let Some(edge_type) = workload.task_options.find_target_edge_type(schema)? {
        for endpoint in LinkEndpoint::list_both(schema, edge_type, workload.batch_size) {
            endpoint.visit_seeds(candidates, &mut add_seed)?;
        }
        return Ok(1.0);
    }
    let mut seed_count = 0;
    let mut add_node = |node| {
        seed_count += 1;
        add_seed(node, 1.0);
    };
    let has_training_nodes =
        schema.node_types.iter().any(|nodes| nodes.split_count(Split::Train) > 0);
    for node_type in schema.node_type_ids() {
        if !has_training_nodes {
            for id in candidates.list_id_ranges(node_type).into_iter().flatten() {
                add_node(NodeId(id));
            }
        } else if let Some((column, _)) = schema.find_node_column(node_type, Role::Split) {
            candidates.scan_training_nodes(node_type, column, &mut add_node)?;
        }
    }
    Ok(compute_uniform_seed_probability(workload.batch_size, seed_count))
}

/// The source or the destination side of the target edges of a link task.
struct LinkEndpoint {
    /// The node type of this side.
    node_type: NodeTypeId,
    /// The column with each node's number of target edges on this side, if there is one.
    degree_column: Option<ColumnId>,
    mean_degree: f32,
    batch_size: f32,
}

impl LinkEndpoint {
    /// Returns the source and the destination side of `edge_type`.
    fn list_both(schema: &Schema, edge_type: EdgeTypeId, batch_size: usize) -> [Self; 2] {
        let edges = &schema.edge_types[edge_type];
        let create_endpoint = |node_type: NodeTypeId, incoming: Option<EdgeTypeId>| Self {
            node_type,
            degree_column: incoming.and_then(|incoming| {
                Some(schema.find_node_column(node_type, Role::Degree(incoming))?.0)
            }),
            mean_degree: edges.edge_count().max(1) as f32
                / schema.node_types[node_type].node_count() as f32,
            batch_size: batch_size as f32,
        };
        [
            create_endpoint(edges.source, edges.reverse),
            create_endpoint(edges.destination, Some(edge_type)),
        ]
    }

    /// Calls `add_seed` with each candidate of this side and its probability.
    fn visit_seeds(
        &self,
        candidates: &impl SeedCandidates,
        mut add_seed: impl FnMut(NodeId, f32),
    ) -> Result<()> {
        let id_ranges = candidates.list_id_ranges(self.node_type);
        let node_count = id_ranges.iter().map(|ids| (ids.end - ids.start) as usize).sum();
        let mut nodes = id_ranges.into_iter().flatten().map(NodeId);
        let Some(column) = self.degree_column else {
            for node in nodes {
                add_seed(node, self.compute_seed_probability(None, node_count));
            }
            return Ok(());
        };
        candidates.scan_degrees(self.node_type, column, |degree| {
            if let Some(node) = nodes.next() {
                add_seed(node, self.compute_seed_probability(Some(degree), node_count));
            }
        })
    }

    /// Returns the probability that a node with `degree`, one of `node_count`, is a seed of a
    /// batch: as an endpoint of a target edge or of a negative pair.
    fn compute_seed_probability(&self, degree: Option<f32>, node_count: usize) -> f32 {
        let expected_count = self.batch_size / node_count as f32
            * (1.0 + degree.map_or(1.0, |degree| degree / self.mean_degree));
        -(-expected_count).exp_m1()
    }
}
