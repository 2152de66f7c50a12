//! Reads one node type: its ids, features, labels, splits and partition assignment.

mod assignment;
mod columns;
mod feature_table;
mod label_copies;
mod label_table;
mod labels;
mod node_splits;
mod node_table;
mod row_order;
mod splits;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bpb_tabular::cell::Cell;
use bpb_tabular::files::{self, Format};
use bpb_tabular::names;
use bpb_tabular::npy::NpyArray;
use bpb_tabular::sparse::SparseMatrix;
use bpb_tabular::table::Table;
use bpb_wire::Split;

use super::context::ReadContext;
use super::matrix::{
    concat_columns, concat_rows, convert_array, densify_matrix, order_by_names, remove_inputs,
};
use super::node_set::{NodeIdPolicy, NodeSet};
use super::notes::NotesBuilder;
use super::options::{InputOptions, LabelKind, is_column_index};
use super::paths::expand_paths;
use crate::input::{GraphSize, Labels, NodeInput, Notes, RowSource, SizedRows};
use assignment::read_assignment;
use columns::ColumnResolver;
use label_copies::find_label_copies;
use labels::LabelsBuilder;
use node_splits::{NodeSplits, assign_random_splits};
use splits::SplitReader;

pub use columns::EdgeDeclaration;

/// Accumulates the nodes of one type, with their features, labels and splits.
///
/// The node table comes first, then the features and the labels. Edges may then add nodes through
/// [`Self::nodes_mut`]. The splits come last, because a mask needs the final node count.
pub struct NodeTypeBuilder<'a> {
    context: ReadContext<'a>,
    nodes: NodeSet,
    columns: ColumnResolver,
    /// Feature matrices, which are concatenated column-wise.
    features: Vec<Box<dyn RowSource>>,
    /// Labels that were read one node at a time.
    labels: LabelsBuilder,
    /// A label matrix, which is read from its file on demand.
    label_rows: Option<Box<dyn RowSource>>,
    /// Whether the labels came as an array of shape `[N, 1]`.
    has_label_axis: bool,
    splits: NodeSplits,
    notes: NotesBuilder,
    /// The size of the node-to-row maps of the feature tables that are joined by id.
    join_bytes: u64,
}

impl<'a> NodeTypeBuilder<'a> {
    /// Creates an empty builder for the node type `name`.
    pub fn new(name: &str, context: ReadContext<'a>) -> Result<Self> {
        Ok(Self {
            nodes: NodeSet::new(name)?,
            columns: ColumnResolver::new(name, &context.options),
            features: Vec::new(),
            labels: LabelsBuilder::new(context.options.hints.label_kind),
            label_rows: None,
            has_label_axis: false,
            splits: NodeSplits::default(),
            notes: NotesBuilder::default(),
            join_bytes: 0,
            context,
        })
    }

    /// Returns the options with which this type's files are read.
    pub fn options(&self) -> &InputOptions {
        &self.context.options
    }

    /// Returns the options, for a layout reader to override them.
    pub fn options_mut(&mut self) -> &mut InputOptions {
        &mut self.context.options
    }

    /// Returns the nodes that have been read so far.
    pub fn nodes(&self) -> &NodeSet {
        &self.nodes
    }

    /// Returns the nodes, for edges to add their endpoints.
    pub fn nodes_mut(&mut self) -> &mut NodeSet {
        &mut self.nodes
    }

    /// Returns the notes on this type's input.
    pub fn notes_mut(&mut self) -> &mut NotesBuilder {
        &mut self.notes
    }

    /// Returns whether any label has been read.
    pub fn has_labels(&self) -> bool {
        self.label_rows.is_some() || !self.labels.is_empty()
    }

    /// Declares the graph's edge types, whose endpoint columns are never node features.
    pub fn declare_edge_types(&mut self, edge_types: Vec<EdgeDeclaration>) {
        self.columns.set_edge_types(edge_types);
    }

    /// Opens `path` as a table with this type's options. Returns `None` if it has no rows.
    pub fn open_table(&self, path: &Path) -> Result<Option<Table>> {
        self.context.open_table(path, &self.nodes, self.estimate_size())
    }

    /// Returns the size of the features and labels read so far, without the nodes and their ids.
    pub fn estimate_column_size(&self) -> GraphSize {
        GraphSize {
            row_bytes: self.features.iter().map(|rows| 4 * rows.width() as u64).sum(),
            reader_bytes: self.labels.extra_bytes() + self.join_bytes,
            ..GraphSize::default()
        }
    }

    /// Returns the size of the data read so far, for checking it against the budget.
    fn estimate_size(&self) -> GraphSize {
        let mut size = self.estimate_column_size();
        size.node_count = self.nodes.len() as u64;
        size.reader_bytes += self.nodes.ids().memory_bytes();
        size
    }

    /// Calls [`NodeSet::set_count`], then checks that the graph fits in memory and on disk.
    pub fn set_node_count(&mut self, file: &str, row_count: usize) -> Result<()> {
        self.nodes
            .set_count(file, row_count)
            .and_then(|()| self.context.resources.check_size(self.estimate_size()))
    }

    /// Reads the files of `--nodes`, `--features` and `--labels`, in that order.
    pub fn read_node_files(&mut self) -> Result<()> {
        self.context.options.check_column_targets()?;
        self.read_nodes(&expand_paths(&self.context.options.nodes)?, true)?;
        self.read_features(&expand_paths(&self.context.options.features)?)?;
        self.read_labels(&expand_paths(&self.context.options.labels)?)
    }

    /// Reads node features from `paths`: arrays, sparse matrices or the parts of a table.
    pub fn read_features(&mut self, paths: &[PathBuf]) -> Result<()> {
        // Without a node table, these options select an array's columns by index.
        let hints = &self.context.options.hints;
        let mut columns = hints.feature_columns.iter().chain(&hints.ignore_columns);
        let has_id = hints.id_column.as_deref().is_some_and(is_column_index);
        let is_table = self.context.options.nodes.is_empty()
            && (columns.any(|column| is_column_index(column))
                || (has_id && self.context.options.labels.is_empty()));
        let open = |path: &PathBuf| -> Result<Option<SizedRows>> {
            Ok(match files::detect_format(path)? {
                _ if is_table => None,
                Format::Npy => Some(convert_array(NpyArray::open(path)?, self.context.is_exact)?),
                Format::Npz | Format::MatrixMarket => {
                    let matrix =
                        SparseMatrix::open(path, self.context.resources.to_scratch_space())?;
                    Some(densify_matrix(matrix, self.context.resources, self.context.is_exact)?)
                }
                Format::Text | Format::Parquet => None,
            })
        };
        match paths.iter().map(open).collect::<Result<Option<Vec<_>>>>()? {
            Some(parts) if !parts.is_empty() => {
                self.add_features(&paths[0].display().to_string(), concat_rows(parts)?)
            }
            _ => self.read_nodes(paths, false),
        }
    }

    /// Appends the columns of `array`, which must have one row per node, to the features.
    pub fn add_feature_array(&mut self, array: NpyArray) -> Result<()> {
        self.add_features(&array.name.clone(), convert_array(array, self.context.is_exact)?)
    }

    /// Appends the columns of `matrix`, which must have one row per node, to the features.
    pub fn add_feature_matrix(&mut self, matrix: SparseMatrix) -> Result<()> {
        self.add_features(
            &matrix.name.clone(),
            densify_matrix(matrix, self.context.resources, self.context.is_exact)?,
        )
    }

    fn add_features(&mut self, file: &str, features: SizedRows) -> Result<()> {
        self.features.push(features.rows);
        self.set_node_count(file, features.row_count)
    }

    fn create_split_reader(&mut self) -> SplitReader<'_> {
        SplitReader {
            options: &self.context.options,
            nodes: &self.nodes,
            columns: &mut self.columns,
            splits: &mut self.splits,
            notes: &mut self.notes,
        }
    }

    /// Reads `split` from an array of ids, a mask, or several masks, of which `--split-name`
    /// selects one.
    pub fn add_split_array(&mut self, split: Split, array: NpyArray) -> Result<()> {
        self.create_split_reader().add_split_array(split, array)
    }

    /// Reads the nodes of `split` from the array or table at `path`.
    pub fn read_split(&mut self, split: Split, path: &Path) -> Result<()> {
        if files::detect_format(path)? == Format::Npy {
            return self.add_split_array(split, NpyArray::open(path)?);
        }
        let Some(table) = self.open_table(path)? else { return Ok(()) };
        self.create_split_reader().add_split_table(split, table)
    }

    /// Reads the files of `--train`, `--valid` and `--test`, which replace any predefined split.
    pub fn read_split_files(&mut self) -> Result<()> {
        let options = &self.context.options;
        let split_paths = [&options.train, &options.valid, &options.test].map(Clone::clone);
        let is_replaced = (options.split.is_some() && self.has_labels())
            || split_paths.iter().any(|paths| !paths.is_empty());
        if is_replaced && !std::mem::take(&mut self.splits).is_empty() {
            self.notes.set_text("unread splits", "those of the input, which options replace");
        }
        for (split, paths) in Split::ALL.into_iter().zip(split_paths) {
            for path in expand_paths(&paths)? {
                self.read_split(split, &path)?;
            }
        }
        Ok(())
    }

    /// Reads the file of `--assignment`, if it is set, and returns each node's partition index.
    fn read_assignment_file(&mut self) -> Result<Option<Vec<u32>>> {
        let Some(path) = &self.context.options.assignment else { return Ok(None) };
        let table =
            self.open_table(path)?.with_context(|| format!("{} is empty", path.display()))?;
        let requested_id = self.columns.select_id_column(&self.context.options, &table);
        read_assignment(table, &self.nodes, requested_id, &self.columns.build_id_finder()).map(Some)
    }

    /// Fails if the last node is a spreadsheet's totals row, which would become an isolated node.
    fn check_no_totals_row(&self, has_edges: impl Fn(u32) -> Result<bool>) -> Result<()> {
        let NodeIdPolicy::Fixed(file) = self.nodes.id_policy() else { return Ok(()) };
        let Some(last_node) = self.nodes.len().checked_sub(1) else { return Ok(()) };
        let id = self.nodes.ids().get_text(last_node);
        ensure!(
            !names::matches_name(&id, &["total", "totals", "grandtotal", "sum"])
                || has_edges(last_node as u32)?,
            "{file}: the last row, {}, looks like a totals row rather than a node\n  help: remove it or, if it is a node, move it up",
            Cell::Text(&id)
        );
        Ok(())
    }

    /// Returns the finished node type and its notes. `has_edges` tells whether a node has any edge.
    pub fn finish(mut self, has_edges: impl Fn(u32) -> Result<bool>) -> Result<(NodeInput, Notes)> {
        self.check_no_totals_row(has_edges)?;
        let node_count = self.nodes.len();
        let held_bytes = self.labels.extra_bytes() + self.join_bytes;
        self.context.resources.budget.check_size(self.estimate_size())?;
        let assignment = self.read_assignment_file()?;
        if self.context.options.from.is_none() {
            self.columns.check_id_column(&self.context.options)?;
        }
        let mut features = concat_columns(self.features)?
            .map(|rows| order_by_names(rows, &self.context.options.hints.feature_columns));
        let labels = match self.label_rows {
            Some(rows) if self.context.options.hints.label_kind == Some(LabelKind::Value) => {
                Some(Labels::Regression(rows))
            }
            Some(rows) => Some(Labels::from_rows(rows, node_count)?),
            None => self.labels.finish(node_count, self.context.is_exact)?,
        };
        if !self.context.options.labels.is_empty()
            && self.context.options.hints.feature_columns.is_empty()
            && let Some((rows, labels)) = features.as_deref().zip(labels.as_ref())
            && let copies @ [_, ..] = &find_label_copies(rows, labels, node_count)?[..]
        {
            self.notes.set_text("not features, since they equal the labels", copies.join(", "));
            features = features.and_then(|rows| remove_inputs(rows, copies));
        }
        let splits = match self.context.options.split {
            Some(fractions) => {
                let seed = self.context.options.seed;
                self.notes.set_text("split", format!("at random, {fractions}, with seed {seed}"));
                Some(assign_random_splits(fractions, node_count, labels.as_ref(), seed))
            }
            None => self.splits.finish(node_count),
        };
        let input = NodeInput {
            name: self.nodes.name().into(),
            ids: self.nodes.into_ids(),
            features,
            labels,
            has_label_axis: self.has_label_axis,
            splits,
            assignment,
            extra_label_bytes: held_bytes,
        };
        Ok((input, self.notes.take_notes()))
    }
}
