//! Reads a table that has one row per node: a node table or a feature table.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bpb_tabular::cell::Cell;
use bpb_tabular::names;
use bpb_tabular::table::{ColumnSelection, Row, Table};

use super::NodeTypeBuilder;
use super::columns::{ColumnRoles, TableContext};
use super::feature_table::FeatureTable;
use super::row_order::{RowOrderCheck, check_parts_agree};
use crate::input::RowSource;
use crate::read::node_set::NodeIdPolicy;

const NO_ROW: u32 = u32::MAX;

/// The state that the parts of one node table or feature table share.
#[derive(Default)]
struct NodeParts {
    row_count: usize,
    has_ids: Option<bool>,
    /// Whether a part has labels or splits, which are assigned as the rows are read.
    has_targets: bool,
    /// Each node's row, or [`NO_ROW`], while a table is joined to nodes that are already listed.
    node_rows: Option<Vec<u32>>,
    order_check: RowOrderCheck,
    header: Vec<String>,
    features: Option<FeatureTable>,
}

impl NodeTypeBuilder<'_> {
    /// Reads the parts of a table with one row per node. If `is_node_table` is set, it defines the
    /// nodes. Otherwise it is joined by id or, if it has no id column, by row order.
    pub fn read_nodes(&mut self, paths: &[PathBuf], is_node_table: bool) -> Result<()> {
        let name = match paths {
            [] => return Ok(()),
            [only] => only.display().to_string(),
            [first, ..] => format!("{} and the files after it", first.display()),
        };
        let context = TableContext {
            is_node_table,
            has_other_labels: !self.context.options.labels.is_empty() || !self.labels.is_empty(),
            label_names: self.columns.peek_label_names(&self.context.options),
        };
        let mut parts = NodeParts::default();
        for path in paths {
            let Some(mut table) = self.open_table(path)? else { continue };
            table.share_header(&mut parts.header);
            let roles = self.columns.assign_roles(
                &self.context.options,
                &table,
                &context,
                parts.row_count,
            )?;
            check_parts_agree(&table, &mut parts.has_ids, roles.id.is_some())?;
            if let Some(id) = roles.id {
                let id_name = &table.fields[id].name;
                if table.has_column_names() && !names::matches_name(id_name.as_bytes(), names::ID) {
                    self.notes.add_columns("id column", &table, &[id]);
                }
                self.columns.record_id_column(id_name);
            }
            self.notes.add_columns("label column", &table, &roles.labels);
            let describe =
                |&(column, reason)| format!("{} ({reason})", table.describe_column(column));
            self.notes.extend_list("ignored columns", roles.ignored.iter().map(describe));
            if parts.features.is_none() {
                let features = FeatureTable::new(
                    self.context.resources.scratch_directory,
                    &name,
                    &table,
                    &roles.features,
                );
                parts.features = Some(features?);
            }
            self.add_node_part(table, roles, &mut parts)?;
        }

        let missing_node = parts.node_rows.iter().flatten().position(|&row| row == NO_ROW);
        if let Some(node) = missing_node {
            bail!(
                "{name} has no row for node {}: it has {} rows, but there are {} nodes\n  help: add a row for every node",
                Cell::from_text(&self.nodes.ids().get_text(node)),
                parts.row_count,
                self.nodes.len()
            );
        }
        if parts.has_ids == Some(true) && !self.nodes.is_fixed() {
            self.nodes.set_id_policy(NodeIdPolicy::Fixed(name.clone()));
        }
        self.nodes.set_count(&name, parts.row_count)?;
        let joined_rows = parts.order_check.finish(parts.row_count, !parts.has_targets)?;
        if joined_rows.is_some() {
            self.notes.set_text("joined", format!("{name} by the ids in its first column"));
        }
        if let Some(mut features) = parts.features.filter(|features| features.width() > 0) {
            features.node_rows = parts.node_rows.or(joined_rows).filter(|rows| !rows.is_sorted());
            self.join_bytes += features.node_rows.as_deref().map_or(0, size_of_val) as u64;
            self.features.push(Box::new(features));
        }
        self.context.resources.check_size(self.estimate_size())
    }

    fn add_node_part(
        &mut self,
        table: Table,
        roles: ColumnRoles,
        parts: &mut NodeParts,
    ) -> Result<()> {
        let mut features = parts.features.take().expect("the first part creates them");
        let numbers = features.match_columns(&table, &roles.features)?;
        let mut cells = match roles.id {
            Some(column) => vec![column],
            None => parts.order_check.start_part(&table, &roles.declared),
        };
        let first_split = cells.len();
        cells.extend(roles.splits.iter().map(|split| split.0));
        if roles.id.is_some() && self.nodes.is_fixed() {
            parts.node_rows.get_or_insert_with(|| vec![NO_ROW; self.nodes.len()]);
        }
        parts.has_targets |= !roles.labels.is_empty() || !roles.splits.is_empty();
        self.labels.has_multiple_columns |= roles.labels.len() > 1;
        self.nodes.set_checks_id_syntax(table.is_text && !table.has_column_names());
        let id_description = roles.id.map(|column| table.describe_column(column));
        table.read_blocks(
            ColumnSelection { cells, labels: roles.labels.clone(), numbers },
            Ok,
            |block| {
                for row in block.iter() {
                    let mut add_row = || {
                        let node = self.find_row_node(row, id_description.as_deref(), parts)?;
                        if !roles.labels.is_empty() {
                            self.labels
                                .set_labels(node, row.labels(), || row.describe_location())?;
                        }
                        for (index, (_, column)) in (first_split..).zip(&roles.splits) {
                            if let Some(split) = column.parse_cell(row.cell(index))? {
                                self.splits.assign_node(&self.nodes, node, split)?;
                            }
                        }
                        anyhow::Ok(())
                    };
                    add_row().with_context(|| row.describe_location())?;
                    parts.row_count += 1;
                }
                features.spool.append(&block.numbers)?;
                self.context.resources.budget.check_size(self.estimate_size())
            },
        )?;
        parts.features = Some(features);
        Ok(())
    }

    /// Returns the node that `row` describes, which is added unless the nodes are already listed.
    fn find_row_node(
        &mut self,
        row: Row<'_>,
        id_column: Option<&str>,
        parts: &mut NodeParts,
    ) -> Result<usize> {
        let Some(id_column) = id_column else {
            parts.order_check.check_row(row, &self.nodes)?;
            return Ok(parts.row_count);
        };
        let id = row.cell(0);
        let describe_help = || {
            format!(
                "\n  help: if column {id_column} is not the node id column, pass --id-column or --ignore-columns"
            )
        };
        match (self.nodes.find_node(id), &mut parts.node_rows) {
            (None, None) => Ok(self.nodes.insert_node(id)? as usize),
            (None, Some(_)) => bail!("{}{}", self.nodes.describe_unknown_id(id), describe_help()),
            (Some(node), Some(node_rows)) if node_rows[node as usize] == NO_ROW => {
                node_rows[node as usize] = parts.row_count as u32;
                Ok(node as usize)
            }
            (Some(_), _) => bail!("duplicate node id {id}{}", describe_help()),
        }
    }
}
