//! Estimates the work and the memory of a rank's partitions from their sizes.

use bpb_wire::{NodeTypeId, Schema};

use super::edges::Edge;
use super::partitions::Partitioning;
use super::passes::get_exchanged_width;
use super::receptive_field::{ReceptiveField, SubgraphSize};
use crate::model::Model;
use crate::ops::EdgeKey;
use crate::ops::layout::{EDGE_BYTES, INDEX_BYTES, VALUE_BYTES, get_row_bytes};

/// Each node of the graph has a degree and two distances. While a plan is loaded, it also has a row
/// index and a halo flag.
const GRAPH_NODE_BYTES: u64 = VALUE_BYTES + INDEX_BYTES + 3 * size_of::<u8>() as u64;
/// Each row of a table plan has an offset among its inner edges, and one among its outer edges.
const ROW_OFFSET_BYTES: u64 = 2 * INDEX_BYTES;
/// Reversing an edge takes an unsorted and a sorted copy of it.
const REVERSAL_BYTES: u64 = 2 * size_of::<Edge>() as u64;
/// Adding one value along an edge takes about as long as this many multiply-adds of a product.
const EDGE_WORK: f64 = 4.0;
/// This covers fragmentation, messages in flight, and one partition's temporaries.
const HEADROOM_FACTOR: f64 = 1.2;

/// The cost of a model on a partitioned graph.
#[derive(Clone, Copy)]
pub struct CostModel<'a> {
    pub schema: &'a Schema,
    pub model: &'a Model,
    pub partitioning: &'a Partitioning,
    pub training: &'a ReceptiveField,
    pub evaluation: Option<&'a ReceptiveField>,
    /// Whether the first layer's sums are computed only once.
    pub has_constant_sums: bool,
}

impl CostModel<'_> {
    /// Returns the nodes of `partition` that the layer at `depth` reads.
    fn get_size(&self, field: &ReceptiveField, partition: usize, depth: usize) -> SubgraphSize {
        field.sizes[partition][self.model.config.layer_count - depth]
    }

    /// Returns the work of `partition` in one step, in multiply-adds.
    pub fn estimate_work(&self, partition: usize) -> f64 {
        let mut work = 1.0;
        for (depth, layer) in self.model.get_homogeneous_layers().into_iter().enumerate() {
            let sources = self.get_size(self.training, partition, depth);
            let targets = self.get_size(self.training, partition, depth + 1);
            let projected = if layer.convolutions[0].projects_first { sources } else { targets };
            work += (projected.node_count as usize * layer.input_width * layer.output_width) as f64;
            if depth > 0 || !self.has_constant_sums {
                work +=
                    EDGE_WORK * (targets.edge_count as usize * get_exchanged_width(layer)) as f64;
            }
        }
        work
    }

    /// Returns the peak memory of `rank`, if `ranks` has the rank of each partition.
    pub fn estimate_bytes(&self, rank: usize, ranks: &[usize]) -> u64 {
        let (local, remote): (Vec<_>, Vec<_>) =
            (0..ranks.len()).partition(|&partition| ranks[partition] == rank);
        let cut_sizes = Vec::from_iter(remote.iter().map(|&source| {
            local
                .iter()
                .map(|&target| self.partitioning.estimate_edge_count(self.schema, source, target))
                .sum::<f64>() as u64
        }));
        let layers = self.model.get_homogeneous_layers();
        let has_attention = self.model.config.architecture.has_attention();
        let edge_bytes = EDGE_BYTES + u64::from(has_attention) * size_of::<EdgeKey>() as u64;
        let mut resident_bytes = 0;
        let mut transient_bytes = 0;
        for (field, is_trained) in
            [(self.training, true)].into_iter().chain(self.evaluation.map(|field| (field, false)))
        {
            let direction_count = 1 + u64::from(is_trained);
            let mut saved_bytes = 0;
            let mut previous_table_bytes = 0;
            for (depth, layer) in layers.iter().enumerate() {
                let get_sizes = |depth| {
                    local.iter().map(move |&partition| self.get_size(field, partition, depth))
                };
                let source_count: u64 = get_sizes(depth).map(|size| size.node_count).sum();
                let target_count: u64 = get_sizes(depth + 1).map(|size| size.node_count).sum();
                let edge_count: u64 = get_sizes(depth + 1).map(|size| size.edge_count).sum();
                let halo_sizes = remote.iter().zip(&cut_sizes).map(|(&partition, &cut_size)| {
                    cut_size.min(self.get_size(field, partition, depth).node_count)
                });
                let halo_count: u64 = halo_sizes.sum();
                let message_bytes = get_row_bytes(get_exchanged_width(layer));
                let root_bytes = get_row_bytes(layer.root_width());
                let input_bytes = get_row_bytes(layer.input_width);
                let table_bytes = (source_count + halo_count) * message_bytes;
                let is_constant = depth == 0 && self.has_constant_sums;

                resident_bytes += ROW_OFFSET_BYTES * (source_count + target_count);
                if is_constant {
                    resident_bytes += target_count * (message_bytes + root_bytes);
                    // While the sums are computed, the features are both in and out of their table.
                    transient_bytes =
                        transient_bytes.max(2 * table_bytes + edge_count * edge_bytes);
                } else {
                    resident_bytes += direction_count * edge_count * edge_bytes;
                    resident_bytes +=
                        u64::from(depth == 0) * (source_count + halo_count) * input_bytes;
                    transient_bytes =
                        transient_bytes.max(edge_count * (REVERSAL_BYTES + edge_bytes));
                }

                let saved_source_bytes = match has_attention {
                    true => message_bytes,
                    false => {
                        u64::from(root_bytes > 0 && !layer.convolutions[0].projects_first)
                            * input_bytes
                    }
                };
                // A fused layer saves a one-byte mask for each output, and a projection all of its input.
                let is_projected_next =
                    layers.get(depth + 1).is_none_or(|next| next.convolutions[0].projects_first);
                let bytes_per_output =
                    if layer.is_fused() && !has_attention { 1 } else { VALUE_BYTES }
                        + u64::from(is_projected_next) * VALUE_BYTES;
                let sum_bytes = (1 + u64::from(has_attention)) * message_bytes + root_bytes;
                let saved_target_bytes = u64::from(is_trained && !is_constant) * sum_bytes
                    + layer.output_width as u64 * bytes_per_output;
                saved_bytes = u64::from(is_trained) * saved_bytes
                    + source_count * saved_source_bytes
                    + target_count * saved_target_bytes;
                // The halo is also in the messages that bring it.
                let table_bytes =
                    u64::from(!is_constant) * (table_bytes + halo_count * message_bytes);
                transient_bytes =
                    transient_bytes.max(saved_bytes + table_bytes + previous_table_bytes);
                previous_table_bytes = table_bytes;
            }
        }
        (HEADROOM_FACTOR * (resident_bytes + transient_bytes) as f64) as u64
            + GRAPH_NODE_BYTES * self.schema.node_types[NodeTypeId::FIRST].node_count()
    }
}
