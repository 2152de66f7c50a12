//! DGL's `CSVDataset`: a `meta.yaml` that names a table for each node type and edge type.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use bpb_tabular::{DecimalSeparator, parse_separator};
use serde::Deserialize;

use super::{check_endpoint_types, read_yaml};
use crate::input::HOMOGENEOUS_TYPE_NAMES;
use crate::read::graph_builder::GraphBuilder;

#[derive(Deserialize)]
struct Metadata {
    separator: Option<String>,
    node_data: Vec<NodeFile>,
    edge_data: Vec<EdgeFile>,
}

#[derive(Deserialize)]
struct NodeFile {
    file_name: PathBuf,
    ntype: Option<String>,
    node_id_field: Option<String>,
    graph_id_field: Option<String>,
}

#[derive(Deserialize)]
struct EdgeFile {
    file_name: PathBuf,
    etype: Option<[String; 3]>,
    src_id_field: Option<String>,
    dst_id_field: Option<String>,
}

/// Reads the dataset that the `meta.yaml` at `path` describes.
pub fn read_dataset(path: &Path, graph_builder: &mut GraphBuilder<'_>) -> Result<()> {
    let mut metadata: Metadata = read_yaml(path)?;
    let get_or_default =
        |value: &Option<String>, default: &str| value.clone().unwrap_or_else(|| default.to_owned());
    let hints = &mut graph_builder.options_mut().hints;
    hints.separator = Some(
        parse_separator(&get_or_default(&metadata.separator, ","))
            .map_err(|help| anyhow!("{}: separator: {help}", path.display()))?,
    );
    // A comma within a cell separates the elements of a vector.
    hints.decimal = Some(DecimalSeparator::Point);
    hints.header = Some(true);

    for nodes in &metadata.node_data {
        let builder = graph_builder
            .add_node_type(&get_or_default(&nodes.ntype, HOMOGENEOUS_TYPE_NAMES[0]))
            .with_context(|| path.display().to_string())?;
        builder.options_mut().hints.id_column =
            Some(get_or_default(&nodes.node_id_field, "node_id"));
        let file = path.with_file_name(&nodes.file_name);
        let graph_id = get_or_default(&nodes.graph_id_field, "graph_id");
        if builder.open_table(&file)?.is_some_and(|table| table.find_column(&[&graph_id]).is_some())
        {
            builder.options_mut().hints.ignore_columns.push(graph_id);
        }
        builder.read_nodes(&[file], true)?;
    }
    metadata.edge_data.sort_by(|a, b| a.etype.cmp(&b.etype));
    for edges in &metadata.edge_data {
        let names = edges
            .etype
            .as_ref()
            .map_or(HOMOGENEOUS_TYPE_NAMES, |names| names.each_ref().map(String::as_str));
        check_endpoint_types(path, names, graph_builder)?;
        graph_builder.add_edge_type(names, |builder| {
            builder.options_mut().hints.source_column =
                Some(get_or_default(&edges.src_id_field, "src_id"));
            builder.options_mut().hints.destination_column =
                Some(get_or_default(&edges.dst_id_field, "dst_id"));
            builder.read_edges(&path.with_file_name(&edges.file_name))
        })?;
    }
    Ok(())
}
