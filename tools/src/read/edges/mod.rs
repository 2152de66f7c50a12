//! Reads one edge type from tables, arrays and sparse adjacency matrices.

mod adjacency;
mod attributes;
mod endpoints;

use std::fmt::Display;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bpb_tabular::files::{self, Format};
use bpb_tabular::npy::NpyArray;
use bpb_tabular::sparse::SparseMatrix;
use bpb_tabular::table::{ColumnSelection, Table};
use bpb_tabular::{names, open_transposed};
use bpb_wire::{NodeTypeId, Split};

use super::context::ReadContext;
use super::notes::NotesBuilder;
use super::options::{EdgeLayout, InputOptions};
use super::paths::expand_paths;
use crate::input::{EdgeInput, EdgeList, EdgeSplit, GraphSize, HOMOGENEOUS_TYPE_NAMES, Notes};
use attributes::{AttributeColumns, EdgeAttributesBuilder};

pub use attributes::EdgeAttributeKind;
pub use endpoints::EndpointSets;

/// Accumulates the edges of one type and their attributes. It borrows the node sets of its
/// endpoints, and adds nodes to those that are not fixed.
pub struct EdgeTypeBuilder<'a> {
    context: ReadContext<'a>,
    endpoints: EndpointSets<'a>,
    /// The size of the destination type's features and labels, which edges do not change.
    destination_size: GraphSize,
    edges: EdgeList,
    attributes: EdgeAttributesBuilder,
    notes: NotesBuilder,
    /// The header of the latest part that has one.
    header: Vec<String>,
    /// The names of that part's source and destination columns.
    endpoint_names: Option<[String; 2]>,
}

/// The result of reading one edge type.
pub struct FinishedEdgeType {
    /// The attributes and options of the edge type.
    pub input: EdgeInput,
    /// The edges, in input order.
    pub edges: EdgeList,
    /// The decisions about the input.
    pub notes: Notes,
}

impl<'a> EdgeTypeBuilder<'a> {
    /// Creates an empty builder. `destination_size` is the size of the destination type's features
    /// and labels, which count against the budget too.
    pub fn new(
        context: ReadContext<'a>,
        endpoints: EndpointSets<'a>,
        destination_size: GraphSize,
    ) -> Result<Self> {
        Ok(Self {
            edges: EdgeList::new(context.resources.scratch_directory)?,
            context,
            endpoints,
            destination_size,
            attributes: EdgeAttributesBuilder::default(),
            notes: NotesBuilder::default(),
            header: Vec::new(),
            endpoint_names: None,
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

    /// Returns the directory for scratch files.
    pub fn scratch_directory(&self) -> &Path {
        self.context.resources.scratch_directory
    }

    /// Returns the number of edges read so far, including dropped ones.
    pub fn edge_count(&self) -> usize {
        self.edges.len()
    }

    /// Returns the size of the edges and of the destination type, for checking it against the
    /// budget.
    fn estimate_size(&self) -> GraphSize {
        let nodes = self.endpoints.get_set(1);
        GraphSize {
            node_count: nodes.len() as u64,
            edge_count: self.edges.len() as u64,
            reader_bytes: self.destination_size.reader_bytes + nodes.ids().memory_bytes(),
            ..self.destination_size
        }
    }

    /// Opens `path` as a table with this type's options. Returns `None` if it has no rows.
    pub fn open_table(&self, path: &Path) -> Result<Option<Table>> {
        self.context.open_table(path, self.endpoints.get_set(1), self.estimate_size())
    }

    /// Reads the files of `--edges`. Fails if all of them are blank.
    pub fn read_edge_files(&mut self) -> Result<()> {
        self.context.options.check_column_targets()?;
        let paths = expand_paths(&self.context.options.edges)?;
        for path in &paths {
            self.read_edge_file(path)?;
        }
        match paths.first() {
            Some(first) if paths.iter().all(|path| files::is_blank(path)) => bail!(
                "{}: the edge file is empty\n  help: export it again; for a graph without edges, pass an array of shape [2, 0]",
                first.display()
            ),
            Some(first) => self.warn_if_no_edges(first.display()),
            None => {}
        }
        Ok(())
    }

    /// Reads one file of `--edges`. Fails if it is an adjacency list or a dense adjacency matrix.
    fn read_edge_file(&mut self, path: &Path) -> Result<()> {
        if files::detect_format(path)? != Format::Text {
            return self.read_edges(path);
        }
        let hints = &self.context.options.hints;
        let has_columns = hints.source_column.is_some() || hints.destination_column.is_some();
        if !has_columns && hints.edge_layout.is_none() {
            adjacency::check_edge_list(path)?;
        }
        self.read_edges(path).map_err(|error| adjacency::explain_ragged_file(path, error))
    }

    /// Prints a warning about `input` if there are no edges.
    pub fn warn_if_no_edges(&self, input: impl Display) {
        if self.edges.len() == 0 {
            eprintln!("warning: {input} is empty: it has no edges");
        }
    }

    /// Appends the edges in the file at `path`, which may have any supported format.
    pub fn read_edges(&mut self, path: &Path) -> Result<()> {
        let hints = &self.context.options.hints;
        match (files::detect_format(path)?, hints.edge_layout) {
            (Format::Npy, layout) => self.add_edge_array(NpyArray::open(path)?, layout),
            (Format::Npz | Format::MatrixMarket, _) => self.add_adjacency(SparseMatrix::open(
                path,
                self.context.resources.to_scratch_space(),
            )?),
            (Format::Text, Some(EdgeLayout::Columns)) => {
                self.add_edge_pairs(open_transposed(path, hints.separator)?)
            }
            (Format::Text | Format::Parquet, _) => {
                self.open_table(path)?.map_or(Ok(()), |table| self.add_edge_table(table))
            }
        }
    }

    /// Appends the edges of `array`. If `layout` is `None`, it is inferred from the shape.
    pub fn add_edge_array(&mut self, array: NpyArray, layout: Option<EdgeLayout>) -> Result<()> {
        let array = match (&array.shape[..], layout) {
            ([2, 2], None) => {
                let cells = array.read_cells(0..2)?;
                ensure!(
                    cells.get(1) == cells.get(2),
                    "{}: shape [2, 2] is ambiguous: it may be [2, E] or [E, 2]\n  help: pass --edge-layout columns or --edge-layout rows",
                    array.name
                );
                array
            }
            ([0], _) => return Ok(()),
            ([2, _], None | Some(EdgeLayout::Columns)) => array.into_transposed(),
            ([_, 2], None | Some(EdgeLayout::Rows)) => array,
            (shape, _) => {
                bail!(
                    "{}: the edge array has shape {shape:?}; expected [2, E] or [E, 2]",
                    array.name
                )
            }
        };
        self.context.resources.check_size(GraphSize {
            edge_count: (self.edges.len() + array.row_count()) as u64,
            ..self.estimate_size()
        })?;
        self.add_edge_pairs(array.into_table("edge"))
    }

    /// Adds the edges of an array, whose two columns are the endpoints.
    fn add_edge_pairs(&mut self, table: Table) -> Result<()> {
        self.check_no_attribute_columns(&table.name)?;
        let endpoints =
            self.context.options.hints.to_endpoint_finder([""; 2]).find_columns(&table)?;
        self.add_edges(table, endpoints, AttributeColumns::default())
    }

    /// Fails if an option names an attribute column, which `file` cannot have.
    fn check_no_attribute_columns(&self, file: &str) -> Result<()> {
        let hints = &self.context.options.hints;
        for (flag, values) in [
            ("--time-column", hints.time_column.as_slice()),
            ("--weight-column", hints.weight_column.as_slice()),
            ("--edge-feature-columns", &hints.edge_feature_columns),
        ] {
            ensure!(
                values.iter().all(|value| value == "none"),
                "{file}: {flag} cannot apply: the file contains only sources and destinations\n  help: pass edge attributes with --edge-times, --edge-weights or --edge-features"
            );
        }
        Ok(())
    }

    /// Fails if `table` is, or may be, a `[2, E]` array.
    fn check_edge_layout(&self, table: &Table) -> Result<()> {
        let hints = &self.context.options.hints;
        let has_endpoint_names = table.find_column(names::SOURCE).is_some()
            && table.find_column(names::DESTINATION).is_some();
        ensure!(
            hints.edge_layout != Some(EdgeLayout::Columns) || has_endpoint_names,
            "{}: --edge-layout columns applies only to npy arrays and text files\n  help: omit it for a table with one row per edge, or save the array with numpy.save",
            table.name
        );
        let options = [
            &hints.source_column,
            &hints.destination_column,
            &hints.time_column,
            &hints.weight_column,
        ];
        let is_declared = hints.edge_layout.is_some()
            || !hints.edge_feature_columns.is_empty()
            || options.iter().any(|option| option.is_some());
        let width = table.list_data_columns().len();
        ensure!(
            is_declared || !table.may_be_transposed || table.has_column_names() || width <= 2,
            "{}: the file has two rows, which may be a [2, E] array or two edges with extra columns\n  help: pass --edge-layout columns for a row of sources and a row of destinations, or --edge-layout rows",
            table.name
        );
        Ok(())
    }

    fn add_edge_table(&mut self, mut table: Table) -> Result<()> {
        table.share_header(&mut self.header);
        self.check_edge_layout(&table)?;
        let hints = &self.context.options.hints;
        let node_types = [0, 1].map(|endpoint| self.endpoints.get_set(endpoint).name());
        // Columns that an earlier part gave by position are matched by name in this one.
        let inherited = self.endpoint_names.as_ref().and_then(|[source, destination]| {
            Some([table.find_column(&[source])?, table.find_column(&[destination])?])
        });
        let endpoints = match inherited.filter(|endpoints| endpoints[0] != endpoints[1]) {
            Some(endpoints) => endpoints,
            None => hints.to_endpoint_finder(node_types).find_columns(&table)?,
        };
        let columns = AttributeColumns::find(&table, hints, endpoints)?;
        self.endpoint_names = Some(endpoints.map(|column| table.fields[column].name.clone()));
        let selection = columns.to_selection(endpoints.into());
        let used = [selection.cells, selection.labels, selection.numbers].concat();
        self.notes.add_unread_columns("unread edge columns", &table, &used);
        self.add_edges(table, endpoints, columns)
    }

    fn add_edges(
        &mut self,
        table: Table,
        endpoints: [usize; 2],
        columns: AttributeColumns,
    ) -> Result<()> {
        let selection = columns.to_selection(endpoints.into());
        let drop_dangling = self.context.options.drop_dangling;
        let scratch = self.context.resources.scratch_directory;
        for endpoint in 0..2 {
            self.endpoints.get_set_mut(endpoint).set_checks_id_syntax(table.is_text);
        }
        self.attributes.register_columns(&table, &columns, scratch)?;
        let time_format = self.context.options.hints.time_format.clone();
        let parse_attributes =
            |mut block| Ok((columns.parse_values(&mut block, time_format.as_deref())?, block));
        if (0..2).all(|endpoint| self.endpoints.get_set(endpoint).is_fixed()) {
            // No node is added, so all threads can look ids up.
            let resolve_block = |block| {
                let (values, block) = parse_attributes(block)?;
                Ok((values, self.endpoints.find_edges(&block, drop_dangling)?))
            };
            return table.read_blocks(selection, resolve_block, |(values, pairs)| {
                self.edges.append(&pairs).and(self.attributes.append(values, scratch))
            });
        }
        table.read_blocks(selection, parse_attributes, |(values, block)| {
            let pairs = self.endpoints.insert_edges(&block, drop_dangling)?;
            self.edges.append(&pairs).and(self.attributes.append(values, scratch))?;
            self.context.resources.budget.check_size(self.estimate_size())
        })
    }

    /// Appends an edge from `r` to `c` for each non-zero entry in row `r` and column `c`. Within
    /// one node type, a non-square `matrix` is bipartite: its columns are numbered after its rows.
    pub fn add_adjacency(&mut self, matrix: SparseMatrix) -> Result<()> {
        self.check_no_attribute_columns(&matrix.name)?;
        let hints = &self.context.options.hints;
        ensure!(
            hints.source_column.is_none() && hints.destination_column.is_none(),
            "{}: --source-column and --destination-column cannot apply to an adjacency matrix",
            matrix.name
        );
        let is_across_types = self.endpoints.source.is_some();
        let column_offset = if matrix.row_count == matrix.column_count || is_across_types {
            0
        } else {
            matrix.row_count
        };
        for (endpoint, node_count) in
            [matrix.row_count, column_offset.saturating_add(matrix.column_count)]
                .into_iter()
                .enumerate()
                .skip(usize::from(!is_across_types))
        {
            let nodes = self.endpoints.get_set_mut(endpoint);
            nodes.set_first_id_if_empty(matrix.first_index);
            nodes.set_count(&matrix.name, node_count)?;
        }
        self.context.resources.check_size(self.estimate_size())?;
        if column_offset > 0 {
            self.notes.set_text("bipartite", format!("column c is node {column_offset} + c"));
        }
        let mut zero_count = 0;
        let mut is_weighted = false;
        matrix.for_each_chunk(false, |entries| {
            zero_count += entries.iter().filter(|entry| entry.value == 0.0).count();
            is_weighted |= entries.iter().any(|entry| entry.value != 0.0 && entry.value != 1.0);
            let edges = entries.iter().filter(|entry| entry.value != 0.0);
            self.edges.append(&Vec::from_iter(
                edges.map(|entry| [entry.row, entry.column + column_offset as u32]),
            ))
        })?;
        if zero_count > 0 {
            self.notes.set_text("zeros", format!("{zero_count} stored zeros are not edges"));
        }
        if is_weighted {
            self.notes.set_text("edge columns", "the matrix's values were not kept");
        }
        Ok(())
    }

    /// Reads the attribute `kind` from `table`, which has one row per edge, in edge order.
    pub fn add_edge_attribute(&mut self, kind: EdgeAttributeKind, table: Table) -> Result<()> {
        self.attributes.read_table(kind, table, &self.context, &mut self.notes)
    }

    /// Reads the attribute `kind` from the file at `path`, which has one row per edge.
    pub fn read_edge_attribute(&mut self, kind: EdgeAttributeKind, path: &Path) -> Result<()> {
        self.open_table(path)?.map_or(Ok(()), |table| self.add_edge_attribute(kind, table))
    }

    /// Assigns `pairs`, of shape `[N, 2]`, to `split`. The edge type's edges must have been read.
    pub fn read_edge_split(&mut self, split: Split, pairs: NpyArray) -> Result<()> {
        let mut list = EdgeList::new(self.context.resources.scratch_directory)?;
        let selection = ColumnSelection { cells: vec![0, 1], ..ColumnSelection::default() };
        pairs.into_table("pair").read_blocks(selection, Ok, |block| {
            let mut pairs = Vec::with_capacity(block.row_count());
            for row in block.iter() {
                let mut find_node = |endpoint: usize| {
                    let nodes = self.endpoints.get_set_mut(endpoint);
                    let node = nodes
                        .get_or_insert_node(row.cell(endpoint))?
                        .with_context(|| nodes.describe_unknown_id(row.cell(endpoint)));
                    node.with_context(|| row.describe_location())
                };
                pairs.push([find_node(0)?, find_node(1)?]);
            }
            list.append(&pairs)
        })?;
        self.attributes.add_listed_split(split, list);
        Ok(())
    }

    /// Reads the files of `--edge-times`, `--edge-weights` and `--edge-features`, and returns the
    /// edge type. `names` is its source, relation and destination name, and `endpoint_types` has
    /// the indices of the two node types.
    pub fn finish(
        mut self,
        names: [&str; 3],
        endpoint_types: [NodeTypeId; 2],
    ) -> Result<FinishedEdgeType> {
        let options = self.context.options.clone();
        for (kind, paths) in [
            (EdgeAttributeKind::Time, &options.edge_times),
            (EdgeAttributeKind::Weight, &options.edge_weights),
            (EdgeAttributeKind::Features, &options.edge_features),
        ] {
            for path in expand_paths(paths)? {
                self.read_edge_attribute(kind, &path)?;
            }
        }
        let mut attributes = self.attributes.finish(self.edges.len());
        if names != HOMOGENEOUS_TYPE_NAMES {
            attributes = attributes.with_context(|| names.join(":"));
        }
        let input = EdgeInput {
            name: names[1].into(),
            endpoint_types,
            attributes: attributes?,
            is_undirected: options.undirected,
            split: options.edge_split.map(|fractions| EdgeSplit {
                fractions: fractions.0,
                method: options.edge_split_by,
                seed: options.seed,
            }),
        };
        Ok(FinishedEdgeType { input, edges: self.edges, notes: self.notes.take_notes() })
    }
}
