//! The data that a shard is opened with.

use bpb_format::Dataset;

use super::BoundaryReplicas;

/// The data that is assigned to a process.
pub(crate) struct ShardAssignment<'a> {
    /// The dataset that contains the partitions.
    pub dataset: &'a Dataset,
    /// The partitions to store, in ascending order.
    pub partitions: &'a [usize],
    /// The subset of `partitions` from which this process's seeds are expected to come.
    pub owned_partitions: &'a [usize],
    /// The replicated rows and adjacency lists of other partitions.
    pub replicas: &'a BoundaryReplicas,
}
