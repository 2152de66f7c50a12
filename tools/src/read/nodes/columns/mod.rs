//! Determines the role of each column in the tables of one node type.

mod label_columns;
mod roles;
mod usage;

use anyhow::Result;
use bpb_tabular::keys::IdColumnFinder;
use bpb_tabular::table::Table;

use crate::read::options::InputOptions;
use usage::{ColumnOption, ColumnOptionUsage};

pub use label_columns::LabelColumns;
pub use roles::{ColumnRoles, EdgeDeclaration, TableContext};

/// Matches a node type's column options to its tables, and detects the roles that they leave open.
pub struct ColumnResolver {
    node_type: String,
    /// The column options that have matched a column so far.
    column_options: ColumnOptionUsage,
    /// The name of the id column in the table that lists the nodes.
    id_column_name: Option<String>,
    /// The graph's edge types, as far as they are known before the nodes are read.
    edge_types: Vec<EdgeDeclaration>,
}

impl ColumnResolver {
    /// Creates a resolver for `node_type`. The edges that `options` names connect nodes of that
    /// type.
    pub fn new(node_type: &str, options: &InputOptions) -> Self {
        let edge_type =
            (!options.edges.is_empty()).then(|| EdgeDeclaration::new(options, [node_type; 2]));
        Self {
            node_type: node_type.into(),
            column_options: ColumnOptionUsage::default(),
            id_column_name: None,
            edge_types: Vec::from_iter(edge_type),
        }
    }

    /// Replaces the edge types whose endpoint columns are foreign keys in the node tables.
    pub fn set_edge_types(&mut self, edge_types: Vec<EdgeDeclaration>) {
        self.edge_types = edge_types;
    }

    /// Records the name of the id column, unless an earlier table had one.
    pub fn record_id_column(&mut self, name: &str) {
        self.id_column_name.get_or_insert_with(|| name.into());
    }

    /// Fails if `--id-column` has matched no table.
    pub fn check_id_column(&self, options: &InputOptions) -> Result<()> {
        self.column_options.check_all_matched(&options.hints, ColumnOption::Id)
    }

    /// Fails if a column option has matched no table. Call it after opening the node type's tables.
    pub fn check_column_options(&self, options: &InputOptions) -> Result<()> {
        let InputOptions { nodes, train, valid, test, assignment, hints, .. } = &options;
        let has_later_tables =
            assignment.is_some() || [train, valid, test].iter().any(|paths| !paths.is_empty());
        if !has_later_tables || !nodes.is_empty() {
            self.column_options.check_all_matched(hints, ColumnOption::Id)?;
        }
        for option in [ColumnOption::Label, ColumnOption::Feature, ColumnOption::Ignore] {
            self.column_options.check_all_matched(hints, option)?;
        }
        Ok(())
    }

    /// Returns the column that `--id-column` names in a table of splits or partitions.
    pub fn select_id_column(&mut self, options: &InputOptions, table: &Table) -> Option<usize> {
        let accepts_indices = table.fields.len() > 1 && self.id_column_name.is_none();
        let hints = &options.hints;
        self.column_options.select_columns(hints, ColumnOption::Id, table, accepts_indices).pop()
    }

    /// Returns an id column finder for this node type, with no excluded columns.
    pub fn build_id_finder(&self) -> IdColumnFinder<'_> {
        IdColumnFinder {
            node_table_name: self.id_column_name.as_deref(),
            node_type: &self.node_type,
            ..IdColumnFinder::default()
        }
    }
}
