//! Readers for the dataset layouts that `--from` recognises.

mod arrays;
mod collections;
mod dgl;
mod graphbolt;
mod inventory;
mod ogb;
mod schema;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use bpb_tabular::files::{self, Format, hive};

use super::edges::{EdgeAttributeKind, EdgeTypeBuilder};
use super::graph_builder::GraphBuilder;
use super::option_targets::{COLUMN_TARGETS, OptionTarget};
use super::paths::list_parts;
use crate::input::HOMOGENEOUS_TYPE_NAMES;
use inventory::Inventory;

/// Reads the dataset at `path` into `graph_builder`, and returns a list of what it left unread.
pub fn read_layout(path: &Path, graph_builder: &mut GraphBuilder<'_>) -> Result<Option<String>> {
    // A layout overwrites the options that its format determines.
    let user_options = graph_builder.options().clone();
    let mut inventory = Inventory::default();
    if path.is_dir() && !has_only_parts(path)? {
        read_directory(path, graph_builder, &mut inventory)?;
        for paths in user_options.list_path_groups() {
            for part in list_parts(paths)? {
                inventory.mark_known(&part);
            }
        }
        inventory.add_unread_files(path)?;
    } else {
        read_file(path, graph_builder, &mut inventory)?;
    }
    user_options.check_targets(|target| inventory.targets.contains(&target))?;
    Ok(inventory.describe_unread())
}

/// Returns whether `directory` is a table as Spark or Hive write one.
fn has_only_parts(directory: &Path) -> Result<bool> {
    files::transactions::check_table_root(directory)?;
    let is_part = |path: &PathBuf| {
        files::get_lowercase_name(path).starts_with("part-")
            || hive::HivePartition::parse(path).is_some()
    };
    let entries = files::list_entries(directory)?;
    Ok(!entries.is_empty() && entries.iter().all(is_part))
}

fn read_file(
    path: &Path,
    graph_builder: &mut GraphBuilder<'_>,
    inventory: &mut Inventory,
) -> Result<()> {
    inventory.mark_known(path);
    match files::get_lowercase_name(path).as_str() {
        "metadata.yaml" => graphbolt::read_dataset(path, graph_builder, inventory),
        "meta.yaml" => read_dgl(path, graph_builder, inventory),
        name if name.ends_with(".toml") => {
            inventory.targets.extend(schema::read_schema(path, graph_builder)?);
            Ok(())
        }
        _ if files::detect_format(path)? == Format::Npz => graph_builder
            .read_homogeneous(|graph_builder| arrays::read_npz(path, graph_builder, inventory)),
        _ => {
            collections::check_not_tu_dataset(path)?;
            graph_builder.options_mut().edges = vec![path.into()];
            graph_builder.options().check_targets(|_| false)?;
            inventory.targets.extend([
                OptionTarget::EdgeTable,
                OptionTarget::EdgeColumns,
                OptionTarget::EdgeArray,
                OptionTarget::TextTable,
            ]);
            graph_builder.read_homogeneous(|graph_builder| {
                graph_builder
                    .add_edge_type(HOMOGENEOUS_TYPE_NAMES, |builder| builder.read_edge_files())
            })
        }
    }
}

fn read_directory(
    directory: &Path,
    graph_builder: &mut GraphBuilder<'_>,
    inventory: &mut Inventory,
) -> Result<()> {
    let mut entries = files::list_entries(directory)?;
    if let Some(metadata_path) = files::find_entry(directory, &["metadata.yaml", "meta.yaml"])? {
        return read_file(&metadata_path, graph_builder, inventory);
    }
    if files::find_entry(directory, &["edges.npy"])?.is_some() {
        return graph_builder.read_homogeneous(|graph_builder| {
            arrays::read_directory(directory, graph_builder, inventory)
        });
    }
    if let Some(raw) = files::find_entry(directory, &["raw"])?.filter(|raw| raw.is_dir()) {
        if ogb::is_raw_directory(&raw)? {
            return ogb::read_dataset(directory, &raw, graph_builder, inventory);
        }
        // PyG keeps every dataset's downloads there.
        entries.extend(files::list_entries(&raw)?);
    }
    if let Some([content, cites]) = collections::find_linqs_files(directory, &entries)? {
        graph_builder.options().check_flags_unset(&["--header", "--label-column"], "LINQS")?;
        inventory.targets.extend(COLUMN_TARGETS);
        inventory.targets.extend([OptionTarget::AnyLabelTable, OptionTarget::TextTable]);
        inventory.mark_known(content);
        inventory.mark_known(cites);
        return graph_builder
            .read_homogeneous(|graph_builder| read_linqs(content, cites, graph_builder));
    }
    for path in &entries {
        collections::check_not_tu_dataset(path)?;
    }
    let unsupported = entries.iter().find_map(|path| files::detect_format(path).err());
    Err(anyhow!(
        "{}: unrecognised dataset directory: it has no edges.npy, metadata.yaml, meta.yaml, OGB raw directory or .cites file\n  help: pass the files with --edges, and --nodes or --features{}",
        directory.display(),
        unsupported.map_or_default(|error| format!("\n  note: {error}"))
    ))
}

fn read_dgl(
    path: &Path,
    graph_builder: &mut GraphBuilder<'_>,
    inventory: &mut Inventory,
) -> Result<()> {
    let fixed_flags = [
        "--separator",
        "--header",
        "--decimal",
        "--id-column",
        "--source-column",
        "--destination-column",
    ];
    graph_builder.options().check_flags_unset(&fixed_flags, "DGL")?;
    inventory.targets.extend(COLUMN_TARGETS);
    inventory.targets.push(OptionTarget::AnyLabelTable);
    collections::check_single_dgl_graph(path, inventory)?;
    dgl::read_dataset(path, graph_builder)
}

/// Reads a LINQS dataset. The class is the last column, and a citation lists the cited paper first.
fn read_linqs(content: &Path, cites: &Path, graph_builder: &mut GraphBuilder<'_>) -> Result<()> {
    let builder = graph_builder.get_homogeneous_nodes();
    let hints = &mut builder.options_mut().hints;
    hints.header = Some(false);
    hints.label_column = vec!["-1".into()];
    builder.read_nodes(&[content.to_owned()], true)?;
    graph_builder.add_edge_type(HOMOGENEOUS_TYPE_NAMES, |builder| {
        let hints = &mut builder.options_mut().hints;
        hints.header = Some(false);
        hints.source_column.get_or_insert("1".into());
        builder.read_edges(cites)?;
        builder.warn_if_no_edges(cites.display());
        Ok(())
    })
}

/// Returns whether the edge attribute `kind` is read. Setting its column to `none` disables it.
fn is_attribute_enabled(kind: EdgeAttributeKind, builder: &EdgeTypeBuilder<'_>) -> bool {
    let hints = &builder.options().hints;
    let columns = match kind {
        EdgeAttributeKind::Time => hints.time_column.as_slice(),
        EdgeAttributeKind::Weight => hints.weight_column.as_slice(),
        EdgeAttributeKind::Features => &hints.edge_feature_columns,
    };
    columns != ["none"]
}

fn read_yaml<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    let text = std::io::read_to_string(files::open_text(path)?);
    text.map_err(anyhow::Error::new)
        .and_then(|text| Ok(serde_saphyr::from_str(&text)?))
        .with_context(|| path.display().to_string())
}

/// Fails if an endpoint type of `edge_type` is unknown. The error names the first line of the
/// metadata file `path` that mentions that type.
fn check_endpoint_types(
    path: &Path,
    edge_type: [&str; 3],
    graph_builder: &mut GraphBuilder<'_>,
) -> Result<()> {
    let [source, _, destination] = edge_type;
    [source, destination].into_iter().try_for_each(|name| {
        graph_builder.get_node_type(name).map(drop).with_context(|| {
            let text = std::fs::read_to_string(path).unwrap_or_default();
            let has_name = |line: &str| {
                line.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name)
            };
            format!("{}, line {}", path.display(), 1 + text.lines().position(has_name).unwrap_or(0))
        })
    })
}
