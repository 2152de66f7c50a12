//! Detects collections of graphs, which are not supported: a dataset is a single graph.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use bpb_tabular::table::ColumnSelection;
use bpb_tabular::{DecimalSeparator, files, open_table, parse_separator};
use serde::Deserialize;

use super::inventory::Inventory;
use super::read_yaml;
use crate::read::options::TableHints;

/// The error message for an input that contains several graphs.
pub const COLLECTION_ERROR: &str =
    "the input is a collection of graphs, but a dataset must be a single graph";

/// Fails if `path` is one of the files of a TU dataset, such as `MUTAG_A.txt`.
pub fn check_not_tu_dataset(path: &Path) -> Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if let Some(dataset) = name.strip_suffix("_A.txt")
        && path.with_file_name(format!("{dataset}_graph_indicator.txt")).exists()
    {
        bail!(
            "{}: {COLLECTION_ERROR} (a TU dataset)\n  help: to read their disjoint union, pass --edges {0}",
            path.display()
        );
    }
    Ok(())
}

/// The files that DGL's `meta.yaml` names.
#[derive(Deserialize)]
struct DglFiles {
    separator: Option<String>,
    node_data: Vec<DglFile>,
    edge_data: Vec<DglFile>,
    graph_data: Option<DglFile>,
}

#[derive(Deserialize)]
struct DglFile {
    file_name: PathBuf,
    graph_id_field: Option<String>,
}

/// Fails if the tables of DGL's `meta.yaml` at `path` have several graph ids. Adds their files to
/// `inventory`.
pub fn check_single_dgl_graph(path: &Path, inventory: &mut Inventory) -> Result<()> {
    let meta: DglFiles = read_yaml(path)?;
    let hints = TableHints {
        separator: parse_separator(meta.separator.as_deref().unwrap_or(",")).ok(),
        header: Some(true),
        decimal: Some(DecimalSeparator::Point),
        ..TableHints::default()
    };
    for file in meta.node_data.iter().chain(&meta.edge_data).chain(&meta.graph_data) {
        inventory.mark_known(&path.with_file_name(&file.file_name));
    }
    if let Some(file) = &meta.graph_data {
        inventory.add_unread(file.file_name.display().to_string());
    }
    for file in &meta.node_data {
        let nodes_path = path.with_file_name(&file.file_name);
        // The DGL reader reports a file that cannot be opened.
        let Ok(Some(table)) = open_table(&nodes_path, &hints.to_text_options(), &|_| false) else {
            continue;
        };
        let field = file.graph_id_field.as_deref().unwrap_or("graph_id");
        let Some(column) = table.find_column(&[field]) else { continue };
        let mut first_id = None;
        let mut graph_id = String::new();
        table.for_each_row(
            ColumnSelection { cells: vec![column], ..ColumnSelection::default() },
            |row| {
                graph_id.clear();
                std::fmt::write(&mut graph_id, format_args!("{}", row.cell(0)))?;
                let first_id = first_id.get_or_insert_with(|| graph_id.clone());
                ensure!(
                    *first_id == graph_id,
                    "{field} is {graph_id}, but {first_id} in earlier rows: {COLLECTION_ERROR}"
                );
                Ok(())
            },
        )?;
    }
    Ok(())
}

/// Returns the `.content` and `.cites` files among the `entries` of a LINQS `directory`.
pub fn find_linqs_files<'a>(
    directory: &Path,
    entries: &'a [PathBuf],
) -> Result<Option<[&'a Path; 2]>> {
    let [contents, cites] = [".content", ".cites"].map(|suffix| {
        Vec::from_iter(
            entries.iter().filter(|path| files::get_uncompressed_name(path).ends_with(suffix)),
        )
    });
    let Some(content) = contents.first() else { return Ok(None) };
    let Some(first_cites) = cites.first() else { return Ok(None) };
    ensure!(
        cites
            .iter()
            .all(|path| files::get_uncompressed_name(path)
                == files::get_uncompressed_name(first_cites)),
        "{}: found {} .cites files: {COLLECTION_ERROR}\n  help: move one graph's files to a separate directory",
        directory.display(),
        cites.len()
    );
    Ok(Some([content, first_cites]))
}
