//! Reads edge attributes: times, weights and features.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bpb_tabular::cell::Cell;
use bpb_tabular::names;
use bpb_tabular::table::{Block, ColumnSelection, Table};
use bpb_tabular::time::parse_time;
use bpb_wire::limits::MAX_COLUMN_WIDTH;
use bpb_wire::{InputColumn, Role, Split, TimeValue};

use crate::input::{EdgeAttributes, EdgeList, RowSource, SizedRows, SpooledRows, TimeList};
use crate::read::context::ReadContext;
use crate::read::matrix::concat_columns;
use crate::read::notes::NotesBuilder;
use crate::read::options::TableHints;
use crate::spill::Spool;

fn parse_weight(cell: Cell<'_>) -> Result<f32> {
    let weight = match cell {
        Cell::Integer(value) => Some(value as f64),
        Cell::Float(value) => Some(value),
        Cell::Text(text) => fast_float2::parse(text).ok(),
        Cell::Missing | Cell::Timestamp { .. } => None,
    };
    // Adding zero makes -0 and 0 one weight.
    let weight = weight.map(|weight| weight as f32 + 0.0).filter(|weight| weight.is_finite());
    weight.with_context(|| format!("the weight {cell} is not a finite number\n  help: pass --weight-column none to ignore the weights"))
}

/// The columns of an edge table that contain attributes.
#[derive(Default)]
pub struct AttributeColumns {
    /// The column of edge times.
    pub time: Option<usize>,
    /// The column of edge weights.
    pub weight: Option<usize>,
    /// The columns of edge features, in output order.
    pub features: Vec<usize>,
}

/// The attribute values of the edges in one block.
#[derive(Default)]
pub struct AttributeValues {
    times: Vec<TimeValue>,
    weights: Vec<f32>,
    features: Vec<f32>,
}

impl AttributeColumns {
    /// Finds the attribute columns of `table`, whose source and destination are `endpoints`.
    pub fn find(table: &Table, hints: &TableHints, endpoints: [usize; 2]) -> Result<Self> {
        let find_column = |requested: &Option<String>, default_names| match requested.as_deref() {
            Some("none") => Ok(None),
            requested => table
                .resolve_or_find_column(requested, default_names)
                .map(|found| found.filter(|column| !endpoints.contains(column))),
        };
        let features = match &hints.edge_feature_columns[..] {
            [] => Vec::from_iter(
                table
                    .find_column(names::EDGE_FEATURES)
                    .filter(|&column| table.fields[column].kind.width() > 0),
            ),
            [only] if only == "none" => Vec::new(),
            requested => requested
                .iter()
                .map(|column| table.resolve_column(column))
                .collect::<Result<_>>()?,
        };
        if let Some(&column) =
            features.iter().find(|&&column| table.fields[column].kind.width() == 0)
        {
            bail!("{}: column {} is not numeric", table.name, table.describe_column(column));
        }
        Ok(Self {
            time: find_column(&hints.time_column, names::TIME)?,
            weight: find_column(&hints.weight_column, names::WEIGHT)?,
            features,
        })
    }

    /// Returns the selection that decodes these columns, and the id columns `cells`.
    pub fn to_selection(&self, cells: Vec<usize>) -> ColumnSelection {
        ColumnSelection {
            cells,
            labels: self.time.into_iter().chain(self.weight).collect(),
            numbers: self.features.clone(),
        }
    }

    /// Parses the attributes in `block`, which must have been decoded with [`Self::to_selection`].
    pub fn parse_values(
        &self,
        block: &mut Block,
        time_format: Option<&str>,
    ) -> Result<AttributeValues> {
        let mut values = AttributeValues {
            features: std::mem::take(&mut block.numbers),
            ..AttributeValues::default()
        };
        for row in block.iter().take_while(|_| self.time.or(self.weight).is_some()) {
            let mut parse_row = || {
                let mut cells = row.labels();
                let mut next_cell = || cells.next().unwrap_or(Cell::Missing);
                values
                    .times
                    .extend(self.time.map(|_| parse_time(next_cell(), time_format)).transpose()?);
                values.weights.extend(self.weight.map(|_| parse_weight(next_cell())).transpose()?);
                ensure!(
                    cells.next().is_none(),
                    "an edge time or weight must be a single value, not a list"
                );
                Ok(())
            };
            parse_row().with_context(|| row.describe_location())?;
        }
        Ok(values)
    }
}

/// Accumulates the attributes of one edge type.
#[derive(Default)]
pub struct EdgeAttributesBuilder {
    times: Option<TimeList>,
    weights: Option<Spool<f32>>,
    spooled_features: Option<SpooledRows>,
    inputs: Vec<(Role, InputColumn)>,
    listed_splits: Vec<(Split, EdgeList)>,
    /// Feature matrices, which are concatenated column-wise.
    features: Vec<SizedRows>,
}

impl EdgeAttributesBuilder {
    /// Prepares to append `columns` of `table`. Fails if its feature width differs from earlier
    /// files'.
    pub fn register_columns(
        &mut self,
        table: &Table,
        columns: &AttributeColumns,
        scratch: &Path,
    ) -> Result<()> {
        let width = columns.features.iter().map(|&column| table.fields[column].kind.width()).sum();
        ensure!(
            width <= MAX_COLUMN_WIDTH,
            "{}: an edge has {width} features, and the limit is {MAX_COLUMN_WIDTH}",
            table.name
        );
        self.record_inputs(table, Role::Time, columns.time.as_slice());
        self.record_inputs(table, Role::Weight, columns.weight.as_slice());
        self.record_inputs(table, Role::Features, &columns.features);
        if width > 0 && self.spooled_features.is_none() {
            self.spooled_features = Some(SpooledRows::new(scratch, &table.name, width)?);
        }
        ensure!(
            self.spooled_features.as_ref().is_none_or(|rows| rows.width() == width),
            "{}: the number of edge features ({width}) differs from that of the files before it",
            table.name
        );
        Ok(())
    }

    /// Records the names of `columns`, unless an earlier table had columns with this `role`.
    fn record_inputs(&mut self, table: &Table, role: Role, columns: &[usize]) {
        if self.inputs.iter().all(|input| input.0 != role) {
            self.inputs.extend(columns.iter().map(|&column| {
                let field = &table.fields[column];
                // An array of times or weights is named after its file.
                let stem = Path::new(&table.name)
                    .file_stem()
                    .filter(|_| field.name.is_empty() && role != Role::Features);
                let name =
                    stem.map_or_else(|| field.name.clone(), |stem| stem.display().to_string());
                (role, InputColumn { name, width: field.kind.width().max(1) })
            }));
        }
    }

    /// Appends `values` to spill files in the directory `scratch`.
    pub fn append(&mut self, values: AttributeValues, scratch: &Path) -> Result<()> {
        if !values.times.is_empty() {
            let times = self.times.take().map_or_else(|| TimeList::new(scratch), Ok)?;
            self.times.insert(times).append(&values.times)?;
        }
        if !values.weights.is_empty() {
            let weights = self.weights.take().map_or_else(|| Spool::new(scratch), Ok)?;
            self.weights.insert(weights).append(&values.weights)?;
        }
        self.spooled_features.iter_mut().try_for_each(|rows| rows.append(&values.features))
    }

    /// Reads the attribute `kind` from `table`, which has one row per edge, in edge order.
    pub fn read_table(
        &mut self,
        kind: EdgeAttributeKind,
        mut table: Table,
        context: &ReadContext<'_>,
        notes: &mut NotesBuilder,
    ) -> Result<()> {
        table.is_exact = context.is_exact;
        let data_columns = table.list_data_columns();
        let columns = match (kind, &data_columns[..]) {
            (EdgeAttributeKind::Time, &[only]) => {
                AttributeColumns { time: Some(only), ..AttributeColumns::default() }
            }
            (EdgeAttributeKind::Weight, &[only]) => {
                AttributeColumns { weight: Some(only), ..AttributeColumns::default() }
            }
            (EdgeAttributeKind::Features, _) => AttributeColumns {
                features: select_edge_features(&table, notes)?,
                ..AttributeColumns::default()
            },
            _ => {
                bail!(
                    "{}: expected one column of edge times or weights, found {}",
                    table.name,
                    data_columns.len()
                )
            }
        };
        let scratch = context.resources.scratch_directory;
        let time_format = context.options.hints.time_format.as_deref();
        let mut file_attributes = EdgeAttributesBuilder::default();
        file_attributes.register_columns(&table, &columns, scratch)?;
        self.record_inputs(&table, Role::Time, columns.time.as_slice());
        self.record_inputs(&table, Role::Weight, columns.weight.as_slice());
        // Unlike times and weights, each file of features adds columns.
        self.inputs
            .extend(file_attributes.inputs.extract_if(.., |input| input.0 == Role::Features));
        let target = if file_attributes.spooled_features.is_some() {
            &mut file_attributes
        } else {
            &mut *self
        };
        table.read_blocks(
            columns.to_selection(Vec::new()),
            |mut block| columns.parse_values(&mut block, time_format),
            |values| target.append(values, scratch),
        )?;
        self.features.extend(file_attributes.spooled_features.map(SizedRows::from));
        Ok(())
    }

    /// Assigns the node pairs of `pairs` to `split`.
    pub fn add_listed_split(&mut self, split: Split, pairs: EdgeList) {
        self.listed_splits.push((split, pairs));
    }

    /// Returns the attributes. Fails unless each of them has exactly `edge_count` rows.
    pub fn finish(mut self, edge_count: usize) -> Result<EdgeAttributes> {
        self.features.extend(self.spooled_features.map(SizedRows::from));
        let counts = [
            ("times", self.times.as_ref().map(TimeList::len)),
            ("weights", self.weights.as_ref().map(Spool::len)),
        ];
        for (attribute_name, count) in counts
            .into_iter()
            .chain(self.features.iter().map(|rows| ("rows of features", Some(rows.row_count))))
        {
            let count = count.unwrap_or(edge_count);
            ensure!(
                count == edge_count,
                "there are {edge_count} edges, but {count} {attribute_name}\n  help: provide them for all files of an edge type, or for none"
            );
        }
        let features = concat_columns(self.features.into_iter().map(|rows| rows.rows).collect())?;
        Ok(EdgeAttributes {
            times: self.times,
            weights: self.weights,
            features,
            inputs: self.inputs,
            listed_splits: self.listed_splits,
        })
    }
}

/// The role of an edge attribute.
#[derive(Clone, Copy)]
pub enum EdgeAttributeKind {
    /// One timestamp or number per edge, for temporal sampling.
    Time,
    /// One weight per edge.
    Weight,
    /// One feature vector per edge.
    Features,
}

impl EdgeAttributeKind {
    /// Infers the role from the attribute's `name`. An unrecognised name denotes features.
    pub fn from_name(name: &str) -> Self {
        let is_among = |names| names::matches_name(name.as_bytes(), names);
        if is_among(names::TIME) {
            Self::Time
        } else if is_among(names::WEIGHT) {
            Self::Weight
        } else {
            Self::Features
        }
    }
}

/// Returns the feature columns of a table that has a row for each edge, and lists the others in
/// `notes`.
fn select_edge_features(table: &Table, notes: &mut NotesBuilder) -> Result<Vec<usize>> {
    let mut columns = table.list_data_columns();
    let get_name = |column: usize| &table.fields[column].name;
    let is_key = |&&column: &&usize| {
        names::is_key_like(get_name(column))
            || [names::SOURCE, names::DESTINATION].iter().any(|endpoint_names| {
                names::matches_name(get_name(column).as_bytes(), endpoint_names)
            })
    };
    if let Some(&column) = columns.iter().find(is_key) {
        bail!(
            "{}: column {} is named like an id, but edge features are matched to edges by row order\n  help: remove that column, or pass one table with the endpoints and the features as --edges, with --edge-feature-columns",
            table.name,
            table.describe_column(column)
        );
    }
    columns.retain(|&column| {
        table.fields[column].kind.width() > 0 && !names::is_label_like(get_name(column))
    });
    ensure!(!columns.is_empty(), "{}: the table has no numeric feature column", table.name);
    notes.add_unread_columns("unread edge feature columns", table, &columns);
    Ok(columns)
}
