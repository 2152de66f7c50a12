//! Copying boundary replicas: the remote rows and adjacency lists that a store's batches are most
//! likely to access.
//!
//! They are copied once, and appended to the store's own tables. They therefore share the cache,
//! the migration and the disk path of the local partitions.

use std::path::Path;

use bpb_core::Result;
use bpb_format::ArrayId;
use bpb_sampling::{AdjacencyLists, TopologySource};
use bpb_wire::limits::MAX_BATCH_ITEMS;
use bpb_wire::{
    Column, ColumnId, Dtype, EdgeAttributeSet, EdgeTypeId, Fanout, HopSamplingParams, NodeId,
    NodeTypeId, Role, SamplingOptions, Schema,
};

use crate::FeatureSource;
use crate::node_set::slice_by_id_range;
use crate::storage::{BoundaryReplicas, ReplicaSelection};

const ROW_CHUNK_BYTES: usize = 4 << 20;
const LISTS_PER_CHUNK: usize = 4096;

/// Returns the id, node type and schema of each replicated column: those that batches read for all
/// of their nodes. PyG batches read every node's id and label, so scalar ones are included.
pub fn list_replicated_columns(
    schema: &Schema,
) -> impl Iterator<Item = (ColumnId, NodeTypeId, &Column)> {
    schema.node_columns().filter(|(.., column)| match column.role {
        Role::Features => true,
        Role::Degree(_) | Role::Id | Role::Label => {
            column.width == 1 && column.dtype != Dtype::Text
        }
        _ => false,
    })
}

/// Copies `selection` from `source` into `directory`, which must be empty or absent. If `directory`
/// is `None`, the files are created in memory.
pub(crate) fn fetch_replicas(
    source: &(impl TopologySource + FeatureSource),
    selection: &ReplicaSelection,
    directory: Option<&Path>,
    fingerprint: String,
) -> Result<BoundaryReplicas> {
    let schema = source.schema();
    let mut replicas = BoundaryReplicas::create(selection, directory, fingerprint)?;
    let row_nodes = Vec::from_iter(selection.rows.iter().map(|&(node, _)| node));
    for (column, node_type, _) in list_replicated_columns(schema) {
        let nodes = slice_by_id_range(&row_nodes, schema.node_id_range(node_type));
        copy_rows(source, column, nodes, &mut replicas)?;
    }
    let list_nodes = Vec::from_iter(selection.lists.iter().map(|&(node, _)| node));
    for (edge_type, edges) in schema.iter_edge_types() {
        let nodes = slice_by_id_range(&list_nodes, schema.node_id_range(edges.destination));
        copy_lists(source, edge_type, nodes, &mut replicas)?;
    }
    replicas.publish()?;
    Ok(replicas)
}

fn copy_rows(
    source: &(impl TopologySource + FeatureSource),
    column: ColumnId,
    nodes: &[NodeId],
    replicas: &mut BoundaryReplicas,
) -> Result<()> {
    let row_bytes = source.validator().get_row_bytes(column)?;
    let mut buffer = Vec::new();
    replicas.write_array(ArrayId::from_node_column(source.schema(), column), |file| {
        for nodes in nodes.chunks(ROW_CHUNK_BYTES.div_ceil(row_bytes)) {
            buffer.resize(nodes.len() * row_bytes, 0);
            source.gather_rows(column, nodes, Default::default(), &mut buffer)?;
            file.write(&buffer)?;
        }
        Ok(())
    })
}

fn copy_lists(
    source: &impl TopologySource,
    edge_type: EdgeTypeId,
    nodes: &[NodeId],
    replicas: &mut BoundaryReplicas,
) -> Result<()> {
    let schema = source.schema();
    let mut lists = AdjacencyLists::default();
    let mut end_offsets = Vec::<u64>::new();
    let base = schema.node_id_range(schema.edge_types[edge_type].source).start;
    let sampling_options = SamplingOptions {
        type_fanouts: vec![(edge_type, vec![Fanout::All])],
        ..SamplingOptions::NONE
    };
    let sources = (Role::Other, ArrayId::Sources(edge_type), schema.id_bytes);
    for (role, array, item_bytes) in
        [sources].into_iter().chain(ArrayId::iter_edge_attributes(schema, edge_type))
    {
        let attribute_set = EdgeAttributeSet::from_predicate(|candidate| candidate == role);
        let params = HopSamplingParams {
            edge_attribute_set: attribute_set,
            options: sampling_options.clone(),
            ..HopSamplingParams::new(Fanout::AtMost(0), 0)
        };
        end_offsets.clear();
        replicas.write_array(array, |file| {
            nodes.chunks(LISTS_PER_CHUNK).try_for_each(|nodes| {
                lists.clear();
                source.sample_lists(
                    nodes,
                    &params,
                    MAX_BATCH_ITEMS,
                    Default::default(),
                    &mut lists,
                )?;
                let base_offset = end_offsets.last().copied().unwrap_or(0);
                end_offsets.extend(lists.end_offsets.iter().map(|&end| base_offset + end as u64));
                let (words, word_offset, stride) = match attribute_set.compute_layout(schema) {
                    (word_offsets, stride) if !word_offsets.is_empty() => {
                        (&mut lists.edge_attributes[..], word_offsets[0].1, stride)
                    }
                    _ => (bytemuck::cast_slice_mut(&mut lists.neighbors), 0, 1),
                };
                for words in words.chunks_exact_mut(stride) {
                    words[0] = if role == Role::Other {
                        words[0] - base
                    } else {
                        words[0] & ((1 << EdgeAttributeSet::ID_BITS) - 1)
                    };
                    file.write(
                        &bytemuck::cast_slice::<_, u8>(&words[word_offset..])[..item_bytes],
                    )?;
                }
                Ok(())
            })
        })?;
    }
    replicas.write_array(ArrayId::ListOffsets(edge_type), |file| file.write(&end_offsets))
}
