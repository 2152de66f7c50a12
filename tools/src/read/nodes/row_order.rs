//! Verifies that a table without a recognised id column is in node order.

use anyhow::{Result, bail, ensure};
use bpb_tabular::cell::Cell;
use bpb_tabular::table::{ColumnKind, FrameIndex, Row, Table};
use fixedbitset::FixedBitSet;

use crate::partition::invert_permutation;
use crate::read::node_set::{NodeIdPolicy, NodeSet};

/// In fewer rows, a column of numbers equals the nodes' ids by coincidence too often.
const MIN_NUMERIC_ROWS: usize = 4;
const NO_NODE: u32 = u32::MAX;

/// A first column that may contain ids although its name does not indicate that.
struct IdCandidate {
    description: String,
    is_text: bool,
}

/// Detects ids or a data frame index that contradict the assumption that row `i` is node `i`.
#[derive(Default)]
pub struct RowOrderCheck {
    /// The origin of the current part's row numbers, if it has any, and the last one read.
    counter: Option<(u64, Option<u64>)>,
    candidate: Option<IdCandidate>,
    /// The node that each row's candidate cell names, or [`NO_NODE`].
    nodes: Vec<u32>,
    miss_count: usize,
}

impl RowOrderCheck {
    /// Starts a part, and returns the columns that must lead its selection's cells. The columns in
    /// `declared` were given a role by an option.
    pub fn start_part(&mut self, table: &Table, declared: &[usize]) -> Vec<usize> {
        let index = table.index.get_column().filter(|column| !declared.contains(column));
        self.counter = index.map(|_| (table.index.first_row_number, None));
        let columns = table.list_data_columns();
        let first = columns.first().copied().filter(|&column| {
            columns.len() > 1
                && !declared.contains(&column)
                && matches!(table.fields[column].kind, ColumnKind::Number | ColumnKind::Other)
        });
        self.candidate = first.map(|column| IdCandidate {
            description: format!("{}: column {}", table.name, table.describe_column(column)),
            is_text: table.fields[column].kind == ColumnKind::Other,
        });
        index.into_iter().chain(first).collect()
    }

    /// Records the next `row`. Fails if the data frame index stops being a row counter.
    pub fn check_row(&mut self, row: Row<'_>, nodes: &NodeSet) -> Result<()> {
        if let Some((origin, previous)) = &mut self.counter {
            let cell = row.cell(0);
            *previous = match cell {
                Cell::Integer(value)
                    if previous.is_none_or(|previous| {
                        FrameIndex::is_next_row_number(*origin, previous, value)
                    }) =>
                {
                    Some(value)
                }
                _ => bail!(
                    "the data frame index is a row counter up to this row, but continues with {cell}\n  help: if it contains node ids, name it \"id\"; otherwise save the table without its index (index=False in pandas)"
                ),
            };
        }
        // A column of ordinary values is abandoned after a few rows.
        if self.candidate.is_some() && 2 * self.miss_count <= self.nodes.len() + 32 {
            let cell = row.cell(usize::from(self.counter.is_some()));
            let node = match (nodes.id_policy(), cell) {
                (NodeIdPolicy::Fixed(_), _) => nodes.find_node(cell),
                // The rows themselves will become the nodes 0, 1, 2 and so on.
                (_, Cell::Integer(id)) => id.try_into().ok(),
                _ => cell.parse_float_as_integer().and_then(|id| id.try_into().ok()),
            };
            self.miss_count += usize::from(node.is_none());
            self.nodes.push(node.unwrap_or(NO_NODE));
        }
        Ok(())
    }

    /// Fails if the first column of the `row_count` rows holds node ids in another order. With
    /// `can_join`, a text column that has each id once instead gives each node's row.
    pub fn finish(self, row_count: usize, can_join: bool) -> Result<Option<Vec<u32>>> {
        let Some(candidate) = self.candidate.filter(|_| self.nodes.len() == row_count) else {
            return Ok(None);
        };
        let mut distinct = FixedBitSet::with_capacity(row_count);
        distinct
            .extend(self.nodes.iter().map(|&node| node as usize).filter(|&node| node < row_count));
        let distinct_count = distinct.count_ones(..);
        let is_in_order = self.nodes.iter().zip(0..).all(|(&node, row)| node == row);
        // The values 1 to n are a counter or ids from 1, which the edges would contradict.
        let is_counter =
            self.nodes.iter().zip(1..).all(|(&node, row)| node == row || node == NO_NODE);
        let has_ids = if candidate.is_text {
            2 * distinct_count > row_count
        } else {
            row_count >= MIN_NUMERIC_ROWS && 10 * distinct_count >= 9 * row_count && !is_counter
        };
        if is_in_order || !has_ids {
            return Ok(None);
        }
        ensure!(
            can_join && candidate.is_text && distinct_count == row_count,
            "{} contains node ids that are not in node order\n  help: pass --id-column, or name it \"id\", to join the table on it; if it is a feature, list it in --feature-columns",
            candidate.description
        );
        Ok(Some(invert_permutation(&self.nodes)))
    }
}

/// Fails unless either all parts of a table have an id column or none does.
pub fn check_parts_agree(table: &Table, expected: &mut Option<bool>, has_ids: bool) -> Result<()> {
    ensure!(
        *expected.get_or_insert(has_ids) == has_ids,
        "{}: this part has {} id column, unlike the files before it\n  help: pass --id-column, or add a column named \"id\" to every part",
        table.name,
        if has_ids { "an" } else { "no" }
    );
    Ok(())
}
