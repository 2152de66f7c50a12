//! Selecting the boundary replicas of a store: the remote rows and adjacency lists that its batches
//! are most likely to access.

use bpb_core::Result;
use bpb_format::{ArrayId, Manifest};
use bpb_net::cluster::StoreConfig;
use bpb_sampling::TopologySource;
use bpb_wire::{HopSamplingParams, NodeId, Role, Schema, Split};

use super::sparse::{OwnedNodes, read_f32_column};
use super::{
    AccessProbabilities, LogMissProbabilities, NodeAccess, ReplicaCandidate, select_candidates,
};
use crate::NodeMap;
use crate::config::fingerprint::{format_fanouts, format_list};
use crate::config::{ReplicaOptions, ReplicaPolicy, Task, Workload};
use crate::remote::list_replicated_columns;
use crate::routing::RoutingSource;
use crate::storage::{ReplicaSelection, ScoredNodes};

/// Requesting one list costs both peers about as much time as transferring this many bytes.
const LIST_REQUEST_BYTES: f32 = 48.0;
/// The id and the probability that are stored with each row or list. A list also has an offset.
const ENTRY_BYTES: u64 = (size_of::<NodeId>() + size_of::<f32>()) as u64;

/// Selects the boundary replicas of one store within a budget.
#[derive(Debug)]
pub struct ReplicaPlanner {
    /// The maximum total size of the replica files.
    pub budget_bytes: u64,
    /// Whether the replicas are stored in the store's directory. Otherwise they are in DRAM.
    pub is_on_disk: bool,
    policy: ReplicaPolicy,
    local_partitions: Vec<usize>,
    owned_partitions: Vec<usize>,
}

impl ReplicaPlanner {
    /// Creates the planner for `member`. The budget is `replica_fraction` of the size of its
    /// partitions, or 0 if it has no seeds or no remote partitions.
    pub fn new(
        manifest: &Manifest,
        member: &StoreConfig,
        replica_fraction: f64,
        options: &ReplicaOptions,
        task: Task,
        dram_bytes: u64,
    ) -> Self {
        let local_partitions = member.list_partitions();
        let node_types = &manifest.schema().node_types;
        let local_bytes: u64 =
            local_partitions.iter().map(|&partition| manifest.partition_bytes(partition)).sum();
        let has_training_nodes = |partition: usize| {
            node_types.iter().any(|node_types| {
                node_types.partition_split_counts[partition][Split::Train.index()] > 0
            })
        };
        let has_seeds = task == Task::Link
            || !(0..manifest.schema().partition_count).any(has_training_nodes)
            || member.primary_partitions.iter().copied().any(has_training_nodes);
        let is_enabled = has_seeds
            && local_partitions.len() < manifest.schema().partition_count
            && options.replica_policy != ReplicaPolicy::None;
        let bytes = if is_enabled { (replica_fraction * local_bytes as f64) as u64 } else { 0 };
        let disk_bytes = options.nvme.map_or(bytes, |size| size.0.min(bytes));
        // The rest of `dram_bytes` is for batches, and for a second copy during loading.
        let is_on_disk = disk_bytes == bytes || local_bytes.saturating_add(bytes) > dram_bytes / 3;
        Self {
            budget_bytes: if is_on_disk { disk_bytes } else { bytes },
            is_on_disk,
            policy: options.replica_policy,
            local_partitions,
            owned_partitions: member.primary_partitions.clone(),
        }
    }

    /// Returns the store's seeds with their probabilities: link endpoints for a link task,
    /// otherwise its training nodes, or all of its nodes if the graph has no training nodes.
    pub fn compute_seed_probabilities(
        &self,
        source: &RoutingSource,
        workload: &Workload,
    ) -> Result<ScoredNodes> {
        OwnedNodes { source, partitions: &self.owned_partitions }
            .compute_seed_probabilities(workload)
    }

    /// Returns a predicate for whether a node is in one of the store's local partitions.
    pub fn create_locality_predicate(&self, schema: &Schema) -> impl Fn(NodeId) -> bool + use<> {
        let map = NodeMap::new(schema);
        let mut is_local = vec![false; schema.partition_count];
        for &partition in self.local_partitions.iter() {
            is_local[partition] = true;
        }
        move |node| is_local[map.get_partition(node)]
    }

    /// Selects the rows and lists that save the most traffic per byte. `access_probabilities` must
    /// be computed from [`Self::compute_seed_probabilities`].
    pub fn select_replicas(
        &self,
        source: &RoutingSource,
        access_probabilities: &AccessProbabilities,
    ) -> Result<ReplicaSelection> {
        let schema = source.schema();
        let get_node_type = |node| source.node_map().get_node_type(node);
        let id_bytes = schema.id_bytes as u64;
        let is_local = self.create_locality_predicate(schema);
        let types = schema.node_type_ids();
        let get_attribute_bytes = |edge_type| {
            ArrayId::iter_edge_attributes(schema, edge_type)
                .map(|(.., bytes)| bytes as u64)
                .sum::<u64>()
        };
        // For each node type: the fixed bytes per list, and the maximum bytes per edge.
        let list_bytes = Vec::from_iter(types.clone().map(|node_type| {
            let incoming = schema.incoming_edge_types(node_type);
            (
                ENTRY_BYTES + (size_of::<u64>() * incoming.clone().count()) as u64,
                id_bytes + incoming.map(get_attribute_bytes).max().unwrap_or(0),
            )
        }));
        let get_column_bytes = |node_type| {
            list_replicated_columns(schema)
                .filter(|entry| entry.1 == node_type)
                .map(|entry| entry.2.row_bytes() as u64)
                .sum::<u64>()
        };
        let row_bytes = Vec::from_iter(
            types.clone().map(|node_type| ENTRY_BYTES + get_column_bytes(node_type)),
        );
        let mut remote =
            Vec::from_iter(access_probabilities.iter().filter(|&(node, _)| !is_local(node)));
        let create_row_candidate = |node, probability, value| ReplicaCandidate {
            node,
            access_probability: probability,
            value_per_byte: value,
            bytes: row_bytes[get_node_type(node)],
            is_list: false,
        };
        let rank_by_probability = |&(node, access): &(NodeId, NodeAccess)| {
            create_row_candidate(
                node,
                access.probability,
                access.probability
                    * (1.0 - ENTRY_BYTES as f32 / row_bytes[get_node_type(node)] as f32),
            )
        };
        let candidates = match self.policy {
            ReplicaPolicy::None => Vec::new(),
            ReplicaPolicy::Rows => remote.iter().map(rank_by_probability).collect(),
            ReplicaPolicy::Degree => {
                let degrees = read_total_degrees(source, &remote)?;
                remote
                    .iter()
                    .zip(degrees)
                    .map(|(&(node, access), degree)| {
                        create_row_candidate(node, access.probability, degree)
                    })
                    .collect()
            }
            ReplicaPolicy::Halo => {
                let owned = OwnedNodes { source, partitions: &self.owned_partitions };
                let owned_nodes =
                    Vec::from_iter(types.flat_map(|node_type| owned.list_nodes(node_type)));
                // With equal probabilities, each sum is proportional to the node's edge count.
                let mut edges = LogMissProbabilities::new(schema, access_probabilities.max_nodes());
                edges.add_hop(
                    source,
                    &owned_nodes,
                    &vec![0.5; owned_nodes.len()],
                    &HopSamplingParams::ALL,
                )?;
                let halo = edges.into_sums().filter(|&(node, _)| !is_local(node));
                halo.map(|(node, edges)| {
                    create_row_candidate(
                        node,
                        access_probabilities.get_access(node).probability,
                        edges,
                    )
                })
                .collect()
            }
            ReplicaPolicy::Priority => {
                let mut candidates = Vec::from_iter(remote.iter().map(rank_by_probability));
                // Degrees must be fetched, so only the most probable lists are candidates.
                remote.sort_unstable_by(|a, b| {
                    b.1.expansion_probability.total_cmp(&a.1.expansion_probability)
                });
                remote.truncate(
                    remote.partition_point(|(_, access)| access.expansion_probability > 0.0).min(
                        candidates.len().min(
                            (self.budget_bytes / row_bytes.iter().min().unwrap_or(&1)) as usize,
                        ),
                    ),
                );
                let create_list_candidate =
                    |(&(node, access), degree): (&(NodeId, NodeAccess), f32)| {
                        let (entry_bytes, edge_bytes) = list_bytes[get_node_type(node)];
                        let bytes = entry_bytes + edge_bytes * degree as u64;
                        let saved_bytes = LIST_REQUEST_BYTES * access.expansion_probability
                            + id_bytes as f32
                                * access.expected_edges.min(access.expansion_probability * degree);
                        ReplicaCandidate {
                            node,
                            access_probability: access.expansion_probability,
                            value_per_byte: saved_bytes / bytes as f32,
                            bytes,
                            is_list: true,
                        }
                    };
                candidates.extend(
                    remote
                        .iter()
                        .zip(read_total_degrees(source, &remote)?)
                        .map(create_list_candidate),
                );
                candidates
            }
        };
        // The files' checksums and footers also count against the budget.
        Ok(select_candidates(
            candidates,
            (self.budget_bytes - self.budget_bytes / 512).saturating_sub(2048),
        ))
    }

    /// Returns the fingerprint of the configuration that replicas are valid for. The text is
    /// stored, so any change to it makes every store copy its replicas again.
    pub(crate) fn format_fingerprint(&self, workload: &Workload) -> String {
        let policy = match self.policy {
            ReplicaPolicy::Priority => "Priority",
            ReplicaPolicy::Rows => "Rows",
            ReplicaPolicy::Degree => "Degree",
            ReplicaPolicy::Halo => "Halo",
            ReplicaPolicy::None => "None",
        };
        format!(
            "(Quota {{ bytes: {}, is_on_disk: {}, policy: {policy}, held: {}, owned: {} }}, {}, {}, {})",
            self.budget_bytes,
            self.is_on_disk,
            format_list(&self.local_partitions),
            format_list(&self.owned_partitions),
            format_fanouts(&workload.fanouts),
            workload.batch_size,
            workload.task_options.format_fingerprint(),
        )
    }
}

/// Returns the in-degree of each node of `accesses`, summed over all edge types.
pub fn read_total_degrees(
    source: &RoutingSource,
    accesses: &[(NodeId, NodeAccess)],
) -> Result<Vec<f32>> {
    let schema = source.schema();
    let mut degrees = vec![0.0; accesses.len()];
    for (column, node_type, _) in
        schema.node_columns().filter(|column| matches!(column.2.role, Role::Degree(_)))
    {
        let ids = schema.node_id_range(node_type);
        let entries =
            accesses.iter().zip(&mut degrees).filter(|((node, _), _)| ids.contains(&node.0));
        let (nodes, sums): (Vec<_>, Vec<_>) = entries.map(|(access, sum)| (access.0, sum)).unzip();
        for (sum, degree) in sums.into_iter().zip(read_f32_column(source, column, &nodes)?) {
            *sum += degree;
        }
    }
    Ok(degrees)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replica_fingerprint_matches_stored_text() {
        for (policy, policy_text) in [
            (ReplicaPolicy::Priority, "Priority"),
            (ReplicaPolicy::Rows, "Rows"),
            (ReplicaPolicy::Degree, "Degree"),
            (ReplicaPolicy::Halo, "Halo"),
            (ReplicaPolicy::None, "None"),
        ] {
            let planner = ReplicaPlanner {
                budget_bytes: 4096,
                is_on_disk: true,
                policy,
                local_partitions: vec![0, 1],
                owned_partitions: vec![1],
            };
            let expected = format!(
                "(Quota {{ bytes: 4096, is_on_disk: true, policy: {policy_text}, held: [0, 1], \
                 owned: [1] }}, [AtMost(15), AtMost(10), AtMost(5)], 1024, \
                 Aim {{ task: Node, edge_type: None, type_fanouts: None }})"
            );
            assert_eq!(planner.format_fingerprint(&Workload::default()), expected);
        }
    }
}
