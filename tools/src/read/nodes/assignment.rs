//! Reads a precomputed partitioning.

use anyhow::{Result, bail, ensure};
use bpb_tabular::cell::Cell;
use bpb_tabular::keys::IdColumnFinder;
use bpb_tabular::table::{ColumnSelection, Table};
use bpb_wire::limits::MAX_PARTITIONS;

use crate::read::node_set::NodeSet;

fn parse_partition(cell: Cell<'_>) -> Result<u32> {
    match cell.parse_float_as_integer().map_or(cell, Cell::Integer) {
        Cell::Integer(partition) if partition < MAX_PARTITIONS as u64 => Ok(partition as u32),
        partition => bail!(
            "invalid partition index {partition}: expected a non-negative integer less than {MAX_PARTITIONS}"
        ),
    }
}

/// Returns the partition index that `table` gives each of `nodes`. `requested_id` is the column
/// that `--id-column` selects, and `id_finder` detects one otherwise.
pub fn read_assignment(
    table: Table,
    nodes: &NodeSet,
    requested_id: Option<usize>,
    id_finder: &IdColumnFinder<'_>,
) -> Result<Vec<u32>> {
    let name = table.name.clone();

    let mut columns = table.list_data_columns();
    let id = match (requested_id.or_else(|| id_finder.find_by_name(&table)), columns.len()) {
        (Some(column), _) => Some(column),
        (None, 1) => id_finder.find_index(&table),
        (None, _) => columns.first().copied(),
    };
    columns.retain(|&column| Some(column) != id);
    ensure!(
        columns.len() == 1,
        "{name}: expected one column (partition index) or two (node id and partition index)"
    );
    let columns = Vec::from_iter(id.into_iter().chain(columns));
    let width = columns.len();
    let mut partitions = vec![u32::MAX; nodes.len()];
    let mut row_count = 0;
    table.for_each_row(
        ColumnSelection { cells: columns, ..ColumnSelection::default() },
        |row| {
            let node = if width == 2 {
                nodes.lookup_node(row.cell(0))?
            } else {
                nodes.get_node_at_row(row_count)?
            };
            let partition = parse_partition(row.cell(width - 1))?;
            ensure!(
                std::mem::replace(&mut partitions[node as usize], partition) == u32::MAX,
                "node {} appears twice",
                row.cell(0)
            );
            row_count += 1;
            Ok(())
        },
    )?;
    ensure!(
        row_count == partitions.len(),
        "{name} assigns a partition to {row_count} nodes, but there are {}",
        partitions.len()
    );
    Ok(partitions)
}
