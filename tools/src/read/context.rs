//! The options and resources with which one node type or edge type is read.

use std::path::Path;

use anyhow::Result;
use bpb_tabular::cell::Cell;
use bpb_tabular::table::Table;

use super::node_set::NodeSet;
use super::options::InputOptions;
use crate::input::{GraphSize, IngestResources};

/// What every reader of a type needs besides its files.
#[derive(Clone)]
pub struct ReadContext<'a> {
    /// The options for the type. A layout reader may override them with values from its metadata.
    pub options: InputOptions,
    /// Whether an integer that `f32` would round is an error.
    pub is_exact: bool,
    /// The scratch directory and the memory budget.
    pub resources: IngestResources<'a>,
}

impl ReadContext<'_> {
    /// Opens `path` as a table, or returns `None` if it has no rows. The ids of `nodes` distinguish
    /// a data row from a header. Fails if the table's buffers and a graph of `size` exceed the
    /// budget.
    pub fn open_table(
        &self,
        path: &Path,
        nodes: &NodeSet,
        mut size: GraphSize,
    ) -> Result<Option<Table>> {
        let is_id = |text: &[u8]| nodes.contains(Cell::from_text(text));
        let mut table =
            bpb_tabular::open_table(path, &self.options.hints.to_text_options(), &is_id)?;
        if let Some(table) = &mut table {
            table.is_exact = self.is_exact;
            size.reader_bytes += table.buffer_bytes;
        }
        self.resources.budget.check_size(size)?;
        Ok(table)
    }
}
