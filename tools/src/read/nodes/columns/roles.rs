//! Assigns a role to each column of a node table or a feature table.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use bpb_tabular::keys::IdColumnFinder;
use bpb_tabular::names;
use bpb_tabular::table::{ColumnKind, Table};
use bpb_wire::Split;
use hashbrown::{HashMap, HashSet};

use super::ColumnResolver;
use super::usage::ColumnOption;
use crate::read::nodes::node_splits::SplitColumn;
use crate::read::options::{InputOptions, TableHints, is_column_index};
use crate::read::paths::expand_paths;
use crate::read::split_names::get_split_names;

/// The options of an edge type, whose endpoint columns are foreign keys in node tables.
#[derive(Clone)]
pub struct EdgeDeclaration {
    /// The canonical paths of its files.
    paths: Vec<PathBuf>,
    hints: TableHints,
    node_types: [String; 2],
}

impl EdgeDeclaration {
    /// Describes the edge type that `sources` reads, between the two `node_types`.
    pub fn new(sources: &InputOptions, node_types: [&str; 2]) -> Self {
        // A missing file is reported when the edges are read.
        let paths = expand_paths(&sources.edges).unwrap_or_default();
        Self {
            paths: paths.iter().filter_map(|path| path.canonicalize().ok()).collect(),
            hints: sources.hints.clone(),
            node_types: node_types.map(String::from),
        }
    }

    /// Returns the endpoint columns if the edges are read from `table` itself.
    fn find_shared_columns(&self, table: &Table) -> Option<[usize; 2]> {
        self.paths.contains(&std::fs::canonicalize(&table.name).ok()?).then_some(())?;
        let node_types = self.node_types.each_ref().map(String::as_str);
        self.hints.to_endpoint_finder(node_types).find_columns(table).ok()
    }

    /// Returns whether `name` matches an endpoint column or an endpoint's node type.
    fn is_endpoint_name(&self, name: &str) -> bool {
        let options = [&self.hints.source_column, &self.hints.destination_column];
        let options = options.into_iter().flatten().filter(|column| !is_column_index(column));
        options
            .chain(&self.node_types)
            .any(|other| names::matches_name(name.as_bytes(), &[other, &format!("{other}id")]))
    }
}

/// What is known about a table before it is opened.
pub struct TableContext {
    /// Whether the table defines the nodes, rather than being joined to them.
    pub is_node_table: bool,
    /// Whether another file provides the labels.
    pub has_other_labels: bool,
    /// The names of the label columns in the `--labels` table.
    pub label_names: Vec<String>,
}

/// The columns of a table, grouped by role.
pub struct ColumnRoles {
    /// The node id column.
    pub id: Option<usize>,
    /// The label columns.
    pub labels: Vec<usize>,
    /// The split columns, each with its encoding.
    pub splits: Vec<(usize, SplitColumn)>,
    /// The feature columns, in output order.
    pub features: Vec<usize>,
    /// The columns that options name as features or ignore, so they are not ids.
    pub declared: Vec<usize>,
    /// The other columns, each with the reason why it is not read.
    pub ignored: Vec<(usize, &'static str)>,
}

/// Finds a column named `y`, unless a scalar column `x` indicates that it is a coordinate.
pub fn find_y_column(table: &Table) -> Option<usize> {
    let has_x =
        table.find_column(&["x"]).is_some_and(|x| table.fields[x].kind == ColumnKind::Number);
    table.find_column(&["y"]).filter(|_| !has_x)
}

fn find_split_columns(table: &Table) -> Vec<(usize, SplitColumn)> {
    let find_mask =
        |split| Some((table.find_column(get_split_names(split))?, SplitColumn::Mask(split)));
    let mut splits = Vec::from_iter(Split::ALL.into_iter().filter_map(find_mask));
    // Without another mask column, "valid" or "val" is probably an ordinary column name.
    if let [(column, SplitColumn::Mask(Split::Valid))] = splits[..]
        && !table.fields[column].name.to_lowercase().contains("mask")
    {
        splits.clear();
    }
    splits.extend(table.find_column(names::SPLIT).map(|column| (column, SplitColumn::Names)));
    splits
}

impl ColumnResolver {
    /// Assigns the column roles of `table`, a part that follows `first_row` rows.
    pub fn assign_roles(
        &mut self,
        options: &InputOptions,
        table: &Table,
        context: &TableContext,
        first_row: usize,
    ) -> Result<ColumnRoles> {
        // If there is a node table, a column index refers to that table.
        let accepts_indices = context.is_node_table || options.nodes.is_empty();
        let has_label_file = !options.labels.is_empty();
        let mut select = |option, accepts_indices| {
            self.column_options.select_columns(&options.hints, option, table, accepts_indices)
        };
        let requested_id = select(ColumnOption::Id, accepts_indices).pop();
        let requested_features = select(ColumnOption::Feature, accepts_indices);
        let ignored = select(ColumnOption::Ignore, accepts_indices);
        let mut labels = select(ColumnOption::Label, accepts_indices && !has_label_file);
        if !has_label_file && (options.features.is_empty() || !context.is_node_table) {
            self.check_column_options(options)?;
        }

        let declared = [&requested_features[..], &ignored].concat();
        let search = IdColumnFinder {
            excluded: &[&declared[..], &labels].concat(),
            first_row,
            ..self.build_id_finder()
        };
        let id = match requested_id {
            Some(column) => Some(column),
            None if context.is_node_table => {
                Some(search.find_required(table).map_err(|error| {
                    self.column_options
                        .check_all_matched(&options.hints, ColumnOption::Id)
                        .err()
                        .unwrap_or(error)
                })?)
            }
            None => search.find_optional(table)?,
        };
        let foreign_keys = Vec::from_iter(
            self.edge_types.iter().filter_map(|edges| edges.find_shared_columns(table)).flatten(),
        );
        let is_unassigned = |column: &usize| {
            Some(*column) != id && !declared.contains(column) && !foreign_keys.contains(column)
        };
        let y_column = find_y_column(table);
        if options.hints.label_column.is_empty() && !context.has_other_labels {
            labels.extend(
                table
                    .find_column(names::LABEL)
                    .filter(is_unassigned)
                    .or(y_column.filter(is_unassigned)),
            );
        }
        let mut splits = find_split_columns(table);
        splits.retain(|(column, _)| is_unassigned(column) && !labels.contains(column));

        // These columns are never features, even if `--feature-columns` lists them.
        let mut reserved = HashMap::new();
        reserved.extend(foreign_keys.iter().map(|&column| (column, "a foreign key")));
        let copies = context.label_names.iter().filter_map(|name| table.find_column(&[name]));
        reserved.extend(copies.chain(labels.iter().copied()).map(|column| (column, "a label")));
        reserved.extend(id.map(|column| (column, "the id")));
        for &column in &requested_features {
            let description = format!("{}: column {}", table.name, table.describe_column(column));
            if let Some(role) = reserved.get(&column) {
                bail!(
                    "{description} is {role}, so it cannot be a feature\n  help: remove it from --feature-columns"
                );
            }
            ensure!(
                !ignored.contains(&column),
                "{description} is in both --feature-columns and --ignore-columns"
            );
            ensure!(
                table.fields[column].kind.width() > 0,
                "{description} is not numeric\n  help: remove it from --feature-columns"
            );
        }
        if context.has_other_labels {
            labels.clear();
        }

        // If there is a node table, `--feature-columns` cannot refer to a table without a header.
        let is_restricted = !options.hints.feature_columns.is_empty()
            && (accepts_indices || table.has_column_names());
        let data_columns = HashSet::<usize>::from_iter(table.list_data_columns());
        let find_reason = |column: usize| {
            let name = &table.fields[column].name;
            Some(match reserved.get(&column) {
                Some(&role) => role,
                None if ignored.contains(&column) => "in --ignore-columns",
                None if table.index.columns.contains(&column) => "a data frame's index",
                None if !data_columns.contains(&column) => "unnamed",
                None if is_restricted => "not in --feature-columns",
                None if table.fields[column].kind.width() == 0 => "not numeric",
                None if name.is_empty() => return None,
                None if names::is_key_like(name) => "named like an id",
                None if names::is_label_like(name) || y_column == Some(column) => {
                    "named like a label"
                }
                None if self.edge_types.iter().any(|edges| edges.is_endpoint_name(name)) => {
                    "named like a foreign key"
                }
                None => return None,
            })
        };
        let mut used = HashSet::<usize>::from_iter(
            requested_features.iter().chain(&labels).chain(&id).copied(),
        );
        used.extend(splits.iter().map(|split| split.0));
        used.extend(table.index.get_column().filter(|_| table.index.is_row_numbers(first_row)));
        let mut roles = ColumnRoles {
            id,
            labels,
            splits,
            features: requested_features,
            declared,
            ignored: Vec::new(),
        };
        for column in (0..table.fields.len()).filter(|column| !used.contains(column)) {
            match find_reason(column) {
                Some(reason) => roles.ignored.push((column, reason)),
                None => roles.features.push(column),
            }
        }
        Ok(roles)
    }
}
