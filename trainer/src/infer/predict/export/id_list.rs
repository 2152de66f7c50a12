//! Resolves a file of user ids to the nodes of a dataset.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bpb_tabular::cell::{Cell, IntegralFloat};
use bpb_tabular::keys::{EndpointColumnFinder, IdColumnFinder};
use bpb_tabular::table::ColumnSelection;
use bpb_tabular::time::parse_time;
use bpb_tabular::{TextOptions, names, open_table};
use bpb_wire::{NodeId, Time, TimeScale};
use parking_lot::Mutex;

/// The ASCII unit separator. As a delimiter, it makes each line a single cell.
const UNUSED_SEPARATOR: u8 = 0x1f;

/// A file of ids. The dataset's ids are streamed past it, so only the list is kept in memory.
pub struct IdList {
    path: PathBuf,
    /// For a file of node pairs, the endpoint to read: 0 for sources and 1 for destinations.
    endpoint: Option<usize>,
    /// Every variant of each id in the file, with its node once it has been matched.
    nodes_by_id: HashMap<Vec<u8>, Option<NodeId>>,
}

/// Returns the forms that `cell` may have in the dataset: its literal text, and `7` for `7.0`.
fn list_id_variants(cell: Cell<'_>) -> impl Iterator<Item = Vec<u8>> {
    let literal = match cell {
        Cell::Integer(id) => Some(id.to_string().into_bytes()),
        Cell::Text(text) => Some(text.to_vec()),
        Cell::Missing | Cell::Float(_) | Cell::Timestamp { .. } => None,
    };
    let integer = match cell.parse_integral_float() {
        Some(IntegralFloat::Exact(id)) => Some(id.to_string().into_bytes()),
        _ => None,
    };
    literal.into_iter().chain(integer)
}

/// Returns the ways to parse the file. Ids may contain spaces or commas, so it is parsed both as
/// one id per line and as a table.
fn list_parse_options(endpoint: Option<usize>) -> impl Iterator<Item = TextOptions> {
    let separators = [Some(UNUSED_SEPARATOR), None].into_iter().skip(endpoint.iter().len());
    separators.map(|separator| TextOptions { separator, ..TextOptions::default() })
}

/// Calls `visit` with each id in the file at `path`. `is_id` distinguishes a data row from a
/// header.
fn for_each_id(
    path: &Path,
    endpoint: Option<usize>,
    options: &TextOptions,
    is_id: &dyn Fn(&[u8]) -> bool,
    mut visit: impl FnMut(Cell<'_>) -> Result<()> + Send,
) -> Result<()> {
    let Some(table) = open_table(path, options, is_id)? else { return Ok(()) };
    let column = match endpoint {
        Some(endpoint) => EndpointColumnFinder::default().find_columns(&table)?[endpoint],
        None => IdColumnFinder::default().find_list_column(&table)?,
    };
    table.for_each_row(
        ColumnSelection { cells: vec![column], ..ColumnSelection::default() },
        |row| visit(row.cell(0)),
    )
}

impl IdList {
    /// Collects the ids in the file at `path`. A header cannot be detected before the dataset's ids
    /// are known, so its cells are collected too. [`Self::into_nodes`] reports errors in the file.
    pub fn read(path: &Path, endpoint: Option<usize>) -> Self {
        let nodes_by_id = Mutex::new(HashMap::new());
        let insert_id = |cell: Cell<'_>| {
            nodes_by_id.lock().extend(list_id_variants(cell).map(|id| (id, None)));
            Ok(())
        };
        for options in list_parse_options(endpoint) {
            let _ = for_each_id(
                path,
                endpoint,
                &options,
                &|text| insert_id(Cell::from_text(text)).is_err(),
                insert_id,
            );
        }
        Self { path: path.into(), endpoint, nodes_by_id: nodes_by_id.into_inner() }
    }

    /// Records that `node` has the user id `id`, if the list contains that id.
    pub fn match_id(&mut self, node: NodeId, id: &str) {
        if let Some(entry) = self.nodes_by_id.get_mut(id.as_bytes()) {
            *entry = Some(node);
        }
    }

    /// Returns the listed nodes in file order, using the parse options that match the most ids.
    pub fn into_nodes(self) -> Result<Vec<NodeId>> {
        let find =
            |cell: Cell<'_>| list_id_variants(cell).find_map(|id| *self.nodes_by_id.get(&id)?);
        let read = |options| {
            let mut nodes = Vec::new();
            let result = for_each_id(
                &self.path,
                self.endpoint,
                &options,
                &|text| find(Cell::from_text(text)).is_some(),
                |cell| {
                    nodes.push(
                        find(cell)
                            .with_context(|| format!("there is no node {cell} in the dataset"))?,
                    );
                    Ok(())
                },
            );
            (nodes, result)
        };
        let best = list_parse_options(self.endpoint)
            .map(read)
            .max_by_key(|(nodes, result)| (nodes.len(), result.is_ok()));
        let (nodes, result) = best.expect("there is at least one set of parse options");
        result.map(|()| nodes)
    }
}

/// Returns the values of the time column of the table at `path`, or none if it has no such column.
pub fn read_listed_times(path: &Path, scale: TimeScale) -> Result<Vec<Time>> {
    let options = TextOptions { header: Some(true), ..TextOptions::default() };
    let mut times = Vec::new();
    if let Some(table) = open_table(path, &options, &|_| false)?
        && let Some(column) = table.find_column(names::TIME)
    {
        table.for_each_row(
            ColumnSelection { labels: vec![column], ..ColumnSelection::default() },
            |row| {
                let value = parse_time(row.labels().next().unwrap_or(Cell::Missing), None)?;
                times.push(scale.convert(value).map_err(anyhow::Error::msg)?);
                Ok(())
            },
        )?;
    }
    Ok(times)
}
