//! Writes node columns in the nodes' new order.

use std::borrow::Cow;

use anyhow::Result;
use bpb_format::{ArrayId, DatasetWriter, Table};
use bpb_tabular::parallel::{map_in_order, split_range};
use bpb_tabular::progress::Progress;
use bpb_wire::{Column, NodeTypeId};
use bytemuck::Pod;
use rayon::prelude::*;

use crate::partition::NodeOrdering;
use crate::spill::{Buckets, Runs, Workspace};

/// Writes the columns of one node type to every partition.
pub struct ColumnWriter<'a> {
    /// The dataset being written.
    pub writer: &'a DatasetWriter,
    /// The index of the node type.
    pub node_type: NodeTypeId,
    /// The new order of the type's nodes.
    pub ordering: &'a NodeOrdering,
    /// The new id of each node, by input index.
    pub new_ids: &'a [u32],
    /// The scratch space for reordering rows.
    pub workspace: Workspace<'a>,
    /// The columns written so far.
    pub columns: Vec<Column>,
}

impl ColumnWriter<'_> {
    /// Calls `write` in parallel with each partition's index and range of new ids.
    fn write_partitions(
        &self,
        write: impl Fn(usize, std::ops::Range<usize>) -> Result<()> + Sync,
    ) -> Result<()> {
        let partition_bounds =
            self.ordering.partition_starts.par_windows(2).enumerate().with_max_len(1);
        partition_bounds.try_for_each(|(partition, bounds)| {
            write(partition, bounds[0] as usize..bounds[1] as usize)
        })
    }

    fn get_next_array(&self) -> ArrayId {
        ArrayId::Values(Table::Nodes(self.node_type), self.columns.len())
    }

    /// Writes a column of one value per node. `get_value` receives the new id and the input index.
    pub fn write_scalars<T: Pod>(
        &mut self,
        column: Column,
        get_value: impl Fn(usize, usize) -> T + Sync,
    ) -> Result<()> {
        self.write_partitions(|partition, ids| {
            let mut file = self.writer.create_array(partition, self.get_next_array())?;
            for ids in split_range(ids, 1 << 16) {
                file.write(&Vec::from_iter(
                    ids.map(|id| get_value(id, self.ordering.order[id] as usize)),
                ))?;
            }
            Ok(file.finish()?)
        })?;
        self.columns.push(column);
        Ok(())
    }

    /// Writes a text column. `get_value` receives a node's input index.
    pub fn write_texts<'t>(
        &mut self,
        column: Column,
        get_value: impl Fn(usize) -> Cow<'t, [u8]> + Sync,
    ) -> Result<()> {
        self.write_partitions(|partition, ids| {
            let mut text_file = self.writer.create_array(partition, self.get_next_array())?;
            let mut offsets_file = self.writer.create_array(
                partition,
                ArrayId::TextOffsets(Table::Nodes(self.node_type), self.columns.len()),
            )?;
            let mut end = 0;
            for text in self.ordering.order[ids].iter().map(|&node| get_value(node as usize)) {
                end += text.len() as u64;
                text_file.write(&text)?;
                offsets_file.write(&[end])?;
            }
            Ok(text_file.finish().and(offsets_file.finish())?)
        })?;
        self.columns.push(column);
        Ok(())
    }

    /// Writes a column that may exceed memory, by an external sort. `read_rows` returns the stored
    /// values of a range of input indices.
    pub fn write_rows<T: Pod + Send>(
        &mut self,
        column: Column,
        read_rows: impl Fn(std::ops::Range<usize>) -> Result<Vec<T>> + Sync,
    ) -> Result<()> {
        let NodeOrdering { order, partition_starts } = self.ordering;
        let row_bytes = column.row_bytes();
        let chunk_rows = self.workspace.get_chunk_len(column.width * 4 + 8);
        let progress = Progress::new(format!("writing {}", column.name), 2 * order.len() as u64);
        let buckets = Buckets::new(partition_starts, chunk_rows, |_| 0)?;
        let runs = Runs::new(self.workspace.scratch_directory, &buckets, row_bytes)?;
        let add_run = |nodes: std::ops::Range<usize>| {
            let bucket_indices = Vec::from_iter(
                self.new_ids[nodes.clone()].iter().map(|&id| buckets.get_bucket_index(id) as u16),
            );
            progress.advance(nodes.len() as u64);
            runs.write_run(nodes.start, &read_rows(nodes)?, &bucket_indices)
        };
        // Results are consumed in order, so the first invalid row is the one reported.
        map_in_order(split_range(0..order.len(), chunk_rows), add_run, Ok)?;

        self.write_partitions(|partition, ids| {
            let mut file = self.writer.create_array(partition, self.get_next_array())?;
            for bucket in buckets.get_bucket_range(ids.start as u64..ids.end as u64) {
                // A bucket's rows are read in input order.
                let nodes = &order[buckets.get_node_range(bucket)];
                let rows = runs.read_bucket::<u8>(bucket)?;
                let mut input_order = Vec::from_iter(0..nodes.len() as u32);
                input_order.sort_unstable_by_key(|&index| nodes[index as usize]);
                for row in crate::partition::invert_permutation(&input_order) {
                    file.write(&rows[row as usize * row_bytes..][..row_bytes])?;
                }
                progress.advance(nodes.len() as u64);
            }
            Ok(file.finish()?)
        })?;
        self.columns.push(column);
        Ok(())
    }
}
