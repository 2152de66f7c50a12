//! The always-resident index of a shard, which locates each node's rows, lists and text values.

use std::ops::Range;

use bpb_core::Result;
use bpb_core::memory::{Arena, prefetch};
use bpb_format::{ArrayId, Dataset};
use bpb_wire::{ColumnId, Dtype, EdgeTypeId, NodeId, NodeTypeId, Role};
use bytemuck::Pod;
use rayon::prelude::*;

use crate::config::Settings;
use crate::storage::{
    BoundaryReplicas, PageLayout, ReplicaSelection, ScoredNodes, ShardAssignment,
    TieredStorageBuilder,
};
use crate::{NodeMap, NodeSet};

/// Number of nodes by which the prefetch of an offset precedes its use.
const PREFETCH_DISTANCE: usize = 16;

/// Describes a table: the concatenation of one array of each partition, and then of the replicas.
pub struct TableShape {
    /// The array that contains the items.
    pub values: ArrayId,
    /// The array of each node's end offset, if nodes have a variable number of items.
    end_offsets: Option<ArrayId>,
    /// The node type that the table has a row or a list for.
    pub node_type: NodeTypeId,
    /// The size of one item.
    pub item_bytes: usize,
    /// The number of items, including replicas.
    pub item_count: usize,
    /// The number of items, excluding replicas.
    pub local_item_count: usize,
}

/// The nodes of one type that a shard contains.
pub struct LocalNodeRanges {
    /// The id range of each partition, in row order.
    pub id_ranges: Vec<Range<u64>>,
    /// This type's range among the local rows of all types.
    pub rows: Range<usize>,
    /// This type's range within [`ShardIndex::replica_rows`].
    pub replica_rows: Range<usize>,
    /// This type's range within [`ShardIndex::replica_lists`].
    pub replica_lists: Range<usize>,
}

/// Maps node ids to rows and items of a shard's tables.
pub(crate) struct ShardIndex {
    /// Maps ids to node types and partitions.
    pub node_map: NodeMap,
    /// For each id range of `node_map`, its first id minus its first row. `None` if it is remote.
    pub id_offsets: Vec<Option<u64>>,
    /// The local nodes of each node type.
    pub node_types: Vec<LocalNodeRanges>,
    /// Whether every partition is local, in which case a node's row equals its id.
    pub is_complete: bool,
    /// The number of local nodes of all types, excluding replicas.
    pub row_count: usize,
    /// The nodes with replicated rows. In a table, these follow the local rows.
    pub replica_rows: NodeSet,
    /// The nodes with replicated adjacency lists. In a table, these follow the local lists.
    pub replica_lists: NodeSet,
    /// Each edge type's sources, then the node columns, then the edge columns.
    pub tables: Vec<TableShape>,
    /// For each edge type, the role and the table of each of its columns.
    edge_tables: Vec<Vec<(Role, usize)>>,
    /// Whether `tables` includes edge ids and edge features.
    pub has_edge_ids: bool,
    /// For each variable-length table: row `r` has the items `offsets[r]..offsets[r + 1]`. The last
    /// row is an empty sentinel.
    offsets: Vec<Option<Arena<u64>>>,
}

/// Locates the adjacency lists of one edge type.
#[derive(Clone, Copy)]
pub(crate) struct ListLocator<'a> {
    index: &'a ShardIndex,
    /// The local nodes of the destination type.
    pub node_ranges: &'a LocalNodeRanges,
    /// The CSR offsets: local lists, then replicated lists, then an empty list.
    pub offsets: &'a [u64],
}

impl ShardIndex {
    /// Creates the index of sorted `partitions`, without reading them until [`Self::load_offsets`].
    pub fn new(
        dataset: &Dataset,
        partitions: &[usize],
        replicas: &BoundaryReplicas,
        has_edge_ids: bool,
    ) -> Result<Self> {
        let schema = dataset.schema();
        let ReplicaSelection { rows: replica_rows, lists: replica_lists } =
            replicas.read_selection()?;
        let to_node_set = |scored: ScoredNodes| {
            NodeSet::new(&Vec::from_iter(scored.into_iter().map(|(node, _)| node)))
        };
        let replica_rows = to_node_set(replica_rows);
        let replica_lists = to_node_set(replica_lists);
        let mut id_offsets = vec![None; schema.node_types.len() * schema.partition_count];
        let mut row_count = 0;
        let create_node_ranges = |node_type: NodeTypeId| {
            let first_row = row_count;
            let ids = schema.node_id_range(node_type);
            let id_ranges = Vec::from_iter(
                partitions
                    .iter()
                    .map(|&partition| schema.partition_node_id_range(node_type, partition)),
            );
            for (partition, ids) in partitions.iter().zip(&id_ranges) {
                id_offsets[node_type.index() * schema.partition_count + partition] =
                    Some(ids.start - row_count as u64);
                row_count += (ids.end - ids.start) as usize;
            }
            let [replica_rows, replica_lists] = [&replica_rows, &replica_lists]
                .map(|set| set.count_below(ids.start)..set.count_below(ids.end));
            LocalNodeRanges { id_ranges, rows: first_row..row_count, replica_rows, replica_lists }
        };
        let node_types = schema.node_type_ids().map(create_node_ranges).collect();

        let to_table = |values, end_offsets, node_type, item_bytes: usize| {
            let bytes: u64 = partitions
                .iter()
                .map(|&partition| dataset.manifest().array_bytes(partition, values))
                .sum();
            let [local_item_count, replica_item_count] =
                [bytes, replicas.array_bytes(values).unwrap_or(0)]
                    .map(|bytes| bytes as usize / item_bytes);
            TableShape {
                values,
                end_offsets,
                node_type,
                item_bytes,
                item_count: local_item_count + replica_item_count,
                local_item_count,
            }
        };
        let edge_types = schema.iter_edge_types();
        let mut tables = Vec::from_iter(edge_types.clone().map(|(index, edges)| {
            to_table(
                ArrayId::Sources(index),
                Some(ArrayId::ListOffsets(index)),
                edges.destination,
                schema.id_bytes,
            )
        }));
        tables.extend(schema.node_columns().map(|(id, node_type, column)| {
            let values = ArrayId::from_node_column(schema, id);
            let end_offsets = match values {
                ArrayId::Values(to_table, index) if column.dtype == Dtype::Text => {
                    Some(ArrayId::TextOffsets(to_table, index))
                }
                _ => None,
            };
            to_table(values, end_offsets, node_type, column.row_bytes())
        }));
        let edge_tables = edge_types.map(|(index, edges)| {
            let arrays = ArrayId::iter_edge_attributes(schema, index)
                .filter(|(role, ..)| has_edge_ids || !matches!(role, Role::Id | Role::Features));
            Vec::from_iter(arrays.map(|(role, array, item_bytes)| {
                tables.push(to_table(array, None, edges.destination, item_bytes));
                (role, tables.len() - 1)
            }))
        });
        Ok(Self {
            edge_tables: edge_tables.collect(),
            node_map: NodeMap::new(schema),
            is_complete: partitions.len() == schema.partition_count,
            offsets: Vec::new(),
            replica_rows,
            replica_lists,
            id_offsets,
            node_types,
            row_count,
            tables,
            has_edge_ids,
        })
    }

    /// Returns the table of the sources of `edge_type`.
    #[inline]
    pub fn get_sources_table(edge_type: EdgeTypeId) -> usize {
        edge_type.index()
    }

    /// Returns the table of the node column `column`.
    pub fn get_column_table(&self, column: ColumnId) -> usize {
        self.edge_tables.len() + column.0 as usize
    }

    /// Returns the table of the column of `edge_type` that has `role`, if there is one.
    pub fn find_edge_table(&self, edge_type: EdgeTypeId, role: Role) -> Option<usize> {
        self.edge_tables[edge_type].iter().find(|entry| entry.0 == role).map(|entry| entry.1)
    }

    /// Returns the local nodes of the node type of `table`.
    pub fn get_node_ranges(&self, table: usize) -> &LocalNodeRanges {
        &self.node_types[self.tables[table].node_type]
    }

    /// Returns the memory of the index once its offsets are loaded.
    pub fn memory_bytes(&self) -> u64 {
        let variable_length_tables = self
            .tables
            .iter()
            .filter(|table| table.end_offsets.is_some())
            .map(|table| &self.node_types[table.node_type]);
        8 * variable_length_tables
            .map(|node_ranges| node_ranges.rows.len() + node_ranges.replica_lists.len() + 2)
            .sum::<usize>() as u64
            + self.replica_rows.memory_bytes()
            + self.replica_lists.memory_bytes()
    }

    /// Divides the tables into pages. Fails if there are too many.
    pub fn create_page_layout(&self) -> Result<PageLayout> {
        PageLayout::new(&Vec::from_iter(
            self.tables.iter().map(|table| (table.item_bytes, table.item_count)),
        ))
    }

    /// Sizes tiered storage for the tables without opening it. Fails if there are too many pages.
    pub fn create_storage_builder<'a>(
        &self,
        assignment: &'a ShardAssignment<'a>,
        settings: &'a Settings,
    ) -> Result<TieredStorageBuilder<'a>> {
        let tables =
            self.tables.iter().map(|table| (table.values, table.local_item_count)).collect();
        Ok(TieredStorageBuilder {
            assignment,
            tables,
            layout: self.create_page_layout()?,
            settings,
        })
    }

    /// Reads the offsets of every variable-length table, and rebases them onto the concatenation.
    pub fn load_offsets(
        &mut self,
        dataset: &Dataset,
        partitions: &[usize],
        replicas: &BoundaryReplicas,
    ) -> Result<()> {
        let load_table = |end_offsets, node_ranges: &LocalNodeRanges| {
            let mut offsets =
                read_concatenated::<u64>(dataset, partitions, replicas, end_offsets, 1)?;
            let mut row = 0;
            let replica_count = offsets.len() - 2 - node_ranges.rows.len();
            for node_count in node_ranges
                .id_ranges
                .iter()
                .map(|ids| (ids.end - ids.start) as usize)
                .chain([replica_count, 1])
            {
                let base = offsets[row];
                for end in offsets[row + 1..][..node_count].iter_mut() {
                    *end += base;
                }
                row += node_count;
            }
            Ok(offsets)
        };
        let table_offsets = self.tables.iter().map(|table| {
            table
                .end_offsets
                .map(|end_offsets| load_table(end_offsets, &self.node_types[table.node_type]))
                .transpose()
        });
        self.offsets = table_offsets.collect::<Result<_>>()?;
        Ok(())
    }

    /// Returns the offsets of `table`, or `None` if it has one item per row.
    pub fn get_offsets(&self, table: usize) -> Option<&[u64]> {
        self.offsets[table].as_deref()
    }

    /// Returns the locator for the adjacency lists of `edge_type`.
    pub fn get_list_locator(&self, edge_type: EdgeTypeId) -> ListLocator<'_> {
        let table = Self::get_sources_table(edge_type);
        ListLocator {
            index: self,
            node_ranges: self.get_node_ranges(table),
            offsets: self.get_offsets(table).expect("lists vary in length"),
        }
    }

    /// Returns the row of `node` among the local rows of all types, or `None` if it is remote.
    /// `node` must be in the graph.
    #[inline]
    pub fn find_row(&self, node: NodeId) -> Option<usize> {
        let id_offset = if self.is_complete {
            0
        } else {
            self.id_offsets[self.node_map.get_range_index(node)]?
        };
        Some((node.0 - id_offset) as usize)
    }

    /// Like [`Self::find_row`], but panics if `node` is remote.
    #[inline]
    pub fn get_row(&self, node: NodeId) -> usize {
        self.find_row(node).expect("the node is in a local partition")
    }
}

impl ListLocator<'_> {
    /// Returns the row of `node` in `offsets`. A remote node maps to the empty sentinel row.
    #[inline]
    pub fn get_row(self, node: NodeId) -> usize {
        let LocalNodeRanges { rows, replica_lists, .. } = self.node_ranges;
        let get_replica_index =
            || self.index.replica_lists.get_rank(node).unwrap_or(replica_lists.end);
        self.index.find_row(node).map_or_else(
            || rows.len() + get_replica_index() - replica_lists.start,
            |row| row - rows.start,
        )
    }

    /// Returns the edge range of `nodes[position]`, and prefetches the offset of a later node.
    #[inline]
    pub fn get_edge_range(self, nodes: &[NodeId], position: usize) -> Range<usize> {
        if let Some(&upcoming_node) = nodes.get(position + PREFETCH_DISTANCE) {
            prefetch(self.offsets, self.get_row(upcoming_node));
        }
        let row = self.get_row(nodes[position]);
        self.offsets[row] as usize..self.offsets[row + 1] as usize
    }
}

/// Reads `array` of all `partitions` and then `replicas`, with `padding` zero items on each side.
pub(super) fn read_concatenated<T: Pod>(
    dataset: &Dataset,
    partitions: &[usize],
    replicas: &BoundaryReplicas,
    array: ArrayId,
    padding: usize,
) -> Result<Arena<T>> {
    let get_array_bytes =
        |&partition: &usize| dataset.manifest().array_bytes(partition, array) as usize;
    let replica_bytes = replicas.array_bytes(array).unwrap_or(0) as usize;
    let item_count =
        (partitions.iter().map(get_array_bytes).sum::<usize>() + replica_bytes) / size_of::<T>();
    let mut arena = Arena::new(item_count + 2 * padding)?;
    let mut remaining: &mut [u8] = bytemuck::cast_slice_mut(&mut arena[padding..][..item_count]);
    let buffers = Vec::from_iter(partitions.iter().map(|partition| {
        (
            *partition,
            remaining.split_off_mut(..get_array_bytes(partition)).expect("the lengths add up"),
        )
    }));
    buffers
        .into_par_iter()
        .try_for_each(|(partition, buffer)| dataset.read_array(partition, array, buffer))?;
    replicas.open_array(array)?.iter().try_for_each(|file| file.read_blocks(0, remaining))?;
    Ok(arena)
}
