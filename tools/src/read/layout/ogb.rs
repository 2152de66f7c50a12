//! The Open Graph Benchmark's directories, in their CSV and npz forms.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bpb_tabular::cell::Cell;
use bpb_tabular::npz::NpzArchive;
use bpb_tabular::table::{ColumnSelection, Table};
use bpb_tabular::{files, open_table};
use bpb_wire::Split;

use super::collections::COLLECTION_ERROR;
use super::inventory::Inventory;
use super::is_attribute_enabled;
use crate::input::HOMOGENEOUS_TYPE_NAMES;
use crate::read::edges::{EdgeAttributeKind, EdgeTypeBuilder};
use crate::read::graph_builder::{GraphBuilder, parse_edge_type};
use crate::read::nodes::NodeTypeBuilder;
use crate::read::option_targets::OptionTarget;
use crate::read::options::{EdgeLayout, InputOptions, TableHints};

// The names and download names of the homogeneous datasets, by `add_inverse_edge` in the
// `master.csv` files of OGB's package. A dataset's own directory does not record its direction.
const UNDIRECTED_DATASETS: [&str; 7] =
    ["products", "proteins", "proteinfunc", "ppa", "ppassoc", "collab", "ddi"];
const DIRECTED_DATASETS: [&str; 7] =
    ["arxiv", "papers100m", "citation", "citation2", "wikikg", "wikikg2", "vessel"];

/// The separator between the three parts of an edge type in a directory or array name.
const TYPE_SEPARATOR: &str = "___";

/// Returns whether `raw_directory` has a file that only OGB's layouts have.
pub fn is_raw_directory(raw_directory: &Path) -> Result<bool> {
    let names = ["edge.csv", "num-node-list.csv", "data.npz", "relations", "edge_index_dict.npz"];
    Ok(files::find_entry(raw_directory, &names)?.is_some())
}

/// Reads the OGB dataset in `directory`, whose graph files are in `raw_directory`.
pub fn read_dataset(
    directory: &Path,
    raw_directory: &Path,
    graph_builder: &mut GraphBuilder<'_>,
    inventory: &mut Inventory,
) -> Result<()> {
    graph_builder.options().check_flags_unset(&["--header", "--separator"], "OGB")?;
    graph_builder.options_mut().hints.header = Some(false);
    graph_builder.options_mut().hints.separator = Some(b',');
    // OGB adds reverse edges to no heterogeneous dataset.
    if let Some(edges) = inventory.take_optional(raw_directory, "edge_index_dict.npz")? {
        read_heterogeneous_arrays(raw_directory, &edges, graph_builder, inventory)?;
    } else if let Some(relations_directory) = files::find_entry(raw_directory, &["relations"])? {
        read_heterogeneous_tables(raw_directory, &relations_directory, graph_builder, inventory)?;
    } else {
        return graph_builder.read_homogeneous(|graph_builder| {
            read_homogeneous(directory, raw_directory, graph_builder, inventory)?;
            read_splits(directory, "", graph_builder.get_homogeneous_nodes(), inventory)
        });
    }
    for builder in graph_builder.iter_node_types() {
        let name = builder.nodes().name().to_owned();
        read_splits(directory, &name, builder, inventory)?;
    }
    Ok(())
}

/// Returns whether OGB's loader adds reverse edges to the dataset that `directory` is named after,
/// as in `ogbl_ppa`, `ogbl-ppa`, `ogbl_ppa_pyg` or `ppassoc`.
fn lookup_undirected(directory: &Path) -> Option<bool> {
    let name = files::get_lowercase_name(directory);
    let is_affix = |word: &str| {
        matches!(word, "ogbn" | "ogbl" | "pyg" | "dgl" | "bin")
            || word.strip_prefix('v').is_some_and(|version| version.parse::<u32>().is_ok())
    };
    let [dataset] = Vec::from_iter(name.split(['-', '_']).filter(|word| !is_affix(word)))[..]
    else {
        return None;
    };
    let is_undirected = UNDIRECTED_DATASETS.contains(&dataset);
    (is_undirected || DIRECTED_DATASETS.contains(&dataset)).then_some(is_undirected)
}

/// Sets the direction from the dataset's name, unless `--directed` or `--undirected` is set.
fn resolve_direction(directory: &Path, options: &mut InputOptions) -> Result<()> {
    if !options.undirected && !options.directed {
        let resolved = directory.canonicalize()?;
        let is_undirected = lookup_undirected(directory).or_else(|| lookup_undirected(&resolved));
        options.undirected = is_undirected.with_context(|| {
            format!(
                "{}: the directory is not named after a known OGB dataset, and OGB's files do not record whether the graph is directed\n  help: pass --undirected to add reverse edges, as OGB does for products, proteins, ppa, collab and ddi, or --directed to keep the edges as stored",
                directory.display()
            )
        })?;
    }
    Ok(())
}

/// Reads the count in `table`, which was opened from `path`.
fn read_count_file(path: &Path, table: Option<Table>) -> Result<usize> {
    read_single_count(table.with_context(|| format!("{} is empty", path.display()))?, 0)
}

fn check_edge_count(
    directory: &Path,
    declared_count: usize,
    builder: &EdgeTypeBuilder<'_>,
) -> Result<()> {
    ensure!(
        declared_count == builder.edge_count(),
        "{}: found {} edges, but the dataset declares {declared_count}",
        directory.display(),
        builder.edge_count()
    );
    builder.warn_if_no_edges(directory.display());
    Ok(())
}

/// The edge attributes that are read, each with its name in the CSV form and in the npz form.
const EDGE_ATTRIBUTES: [(EdgeAttributeKind, &str, &str); 3] = [
    (EdgeAttributeKind::Features, "edge-feat", "edge_feat"),
    (EdgeAttributeKind::Weight, "edge_weight", "edge_weight"),
    (EdgeAttributeKind::Time, "edge_year", "edge_year"),
];

fn read_edge_tables(
    directory: &Path,
    builder: &mut EdgeTypeBuilder<'_>,
    inventory: &mut Inventory,
) -> Result<()> {
    inventory.targets.extend([
        OptionTarget::EdgeTable,
        OptionTarget::EdgeColumns,
        OptionTarget::TextTable,
    ]);
    builder.read_edges(&inventory.take_required(directory, "edge.csv")?)?;
    let count_path = inventory.take_required(directory, "num-edge-list.csv")?;
    let declared_count = read_count_file(&count_path, builder.open_table(&count_path)?)?;
    check_edge_count(directory, declared_count, builder)?;
    for (kind, stem, _) in EDGE_ATTRIBUTES {
        if is_attribute_enabled(kind, builder)
            && let Some(path) = inventory.take_optional(directory, &format!("{stem}.csv"))?
        {
            builder.read_edge_attribute(kind, &path)?;
        }
    }
    Ok(())
}

/// Reads the nodes' features and labels, from `feature_directory` and `label_directory`.
fn read_node_tables(
    feature_directory: &Path,
    label_directory: &Path,
    builder: &mut NodeTypeBuilder<'_>,
    inventory: &mut Inventory,
) -> Result<()> {
    if let Some(path) = inventory.take_optional(feature_directory, "node-feat.csv")? {
        inventory.targets.extend([OptionTarget::FeatureTable, OptionTarget::LabelTable]);
        builder.read_features(&[path])?;
    }
    if let Some(path) = inventory.take_optional(label_directory, "node-label.csv")? {
        inventory.targets.extend([OptionTarget::LabelTable, OptionTarget::AnyLabelTable]);
        builder.read_labels(&[path])?;
    }
    Ok(())
}

fn read_homogeneous(
    directory: &Path,
    raw_directory: &Path,
    graph_builder: &mut GraphBuilder<'_>,
    inventory: &mut Inventory,
) -> Result<()> {
    let Some(data) = inventory.take_optional(raw_directory, "data.npz")? else {
        let nodes = inventory.take_required(raw_directory, "num-node-list.csv")?;
        let builder = graph_builder.get_homogeneous_nodes();
        let node_count = read_count_file(&nodes, builder.open_table(&nodes)?)?;
        builder.set_node_count(&nodes.display().to_string(), node_count)?;
        resolve_direction(directory, graph_builder.options_mut())?;
        read_node_tables(
            raw_directory,
            raw_directory,
            graph_builder.get_homogeneous_nodes(),
            inventory,
        )?;
        return graph_builder.add_edge_type(HOMOGENEOUS_TYPE_NAMES, |builder| {
            read_edge_tables(raw_directory, builder, inventory)
        });
    };
    let scratch = graph_builder.get_scratch_space();
    let mut npz = NpzArchive::open(&data, scratch)?;
    let node_count = read_single_count(npz.open_array("num_nodes_list")?.into_table("row"), 0)?;
    graph_builder.get_homogeneous_nodes().set_node_count(&npz.name, node_count)?;
    resolve_direction(directory, graph_builder.options_mut())?;
    let builder = graph_builder.get_homogeneous_nodes();
    if let Some(array) = npz.open_first_array(&["node_feat"])? {
        builder.add_feature_array(array)?;
    }
    if let Some(path) = inventory.take_optional(raw_directory, "node-label.npz")? {
        let mut labels = NpzArchive::open(&path, scratch)?;
        builder.add_label_array(labels.open_array("node_label")?)?;
        inventory.add_unread_members(&labels);
    }
    graph_builder.add_edge_type(HOMOGENEOUS_TYPE_NAMES, |builder| {
        read_edge_arrays(raw_directory, &mut npz, builder)
    })?;
    inventory.add_unread_members(&npz);
    Ok(())
}

/// Reads the edges of a homogeneous dataset, and their attributes, from its `data.npz`.
fn read_edge_arrays(
    raw_directory: &Path,
    npz: &mut NpzArchive<'_>,
    builder: &mut EdgeTypeBuilder<'_>,
) -> Result<()> {
    builder.add_edge_array(npz.open_array("edge_index")?, Some(EdgeLayout::Columns))?;
    check_edge_count(
        raw_directory,
        read_single_count(npz.open_array("num_edges_list")?.into_table("row"), 0)?,
        builder,
    )?;
    for (kind, _, key) in EDGE_ATTRIBUTES {
        if is_attribute_enabled(kind, builder)
            && let Some(array) = npz.open_first_array(&[key])?
        {
            builder.add_edge_attribute(kind, array.into_table("edge"))?;
        }
    }
    Ok(())
}

/// Parses each of `names` as an edge type, and returns the sorted triples with their names.
fn parse_edge_types<'a>(
    path: &Path,
    names: &'a [String],
    graph_builder: &mut GraphBuilder<'_>,
) -> Result<Vec<([&'a str; 3], &'a str)>> {
    let parse_name = |name: &'a String| {
        let parts = parse_edge_type(name, TYPE_SEPARATOR)?;
        graph_builder.check_endpoint_types(parts).map(|()| (parts, &name[..]))
    };
    let mut edge_types = names
        .iter()
        .map(parse_name)
        .collect::<Result<Vec<_>>>()
        .with_context(|| path.display().to_string())?;
    edge_types.sort_unstable();
    Ok(edge_types)
}

fn read_heterogeneous_tables(
    raw_directory: &Path,
    directory: &Path,
    graph_builder: &mut GraphBuilder<'_>,
    inventory: &mut Inventory,
) -> Result<()> {
    let counts = inventory.take_required(raw_directory, "num-node-dict.csv")?;
    let hints = TableHints { header: Some(true), ..graph_builder.options().hints.clone() };
    let open = || {
        open_table(&counts, &hints.to_text_options(), &|_| false)?
            .with_context(|| format!("{} is empty", counts.display()))
    };
    for (column, field) in open()?.fields.iter().enumerate() {
        let builder = graph_builder.add_node_type(&field.name)?;
        builder
            .set_node_count(&counts.display().to_string(), read_single_count(open()?, column)?)?;
        let [features, labels] =
            ["node-feat", "node-label"].map(|kind| raw_directory.join(kind).join(&field.name));
        read_node_tables(&features, &labels, builder, inventory)?;
    }
    let names = Vec::from_iter(
        files::list_entries(directory)?
            .iter()
            .filter_map(|path| Some(path.file_name()?.to_string_lossy().into())),
    );
    for (parts, name) in parse_edge_types(directory, &names, graph_builder)? {
        graph_builder.add_edge_type(parts, |builder| {
            read_edge_tables(&directory.join(name), builder, inventory)
        })?;
    }
    Ok(())
}

/// Reads a heterogeneous dataset in npz form, where each file has one array per type.
fn read_heterogeneous_arrays(
    raw_directory: &Path,
    edges: &Path,
    graph_builder: &mut GraphBuilder<'_>,
    inventory: &mut Inventory,
) -> Result<()> {
    let scratch = graph_builder.get_scratch_space();
    let mut counts =
        NpzArchive::open(&inventory.take_required(raw_directory, "num_nodes_dict.npz")?, scratch)?;
    let mut open_optional = |name| {
        inventory
            .take_optional(raw_directory, name)?
            .map(|path| NpzArchive::open(&path, scratch))
            .transpose()
    };
    let mut node_features = open_optional("node_feat.npz")?;
    let mut labels = open_optional("node-label.npz")?;
    let mut edge_features = open_optional("edge_feat.npz")?;
    let read_member = |npz: &mut Option<NpzArchive<'_>>, key: &str| {
        npz.as_mut().map_or(Ok(None), |npz| npz.open_first_array(&[key]))
    };
    for name in counts.list_keys() {
        let builder = graph_builder.add_node_type(&name)?;
        let node_count = read_single_count(counts.open_array(&name)?.into_table("row"), 0)?;
        builder.set_node_count(&counts.name, node_count)?;
        if let Some(array) = read_member(&mut node_features, &name)? {
            builder.add_feature_array(array)?;
        }
        if let Some(array) = read_member(&mut labels, &name)? {
            builder.add_label_array(array)?;
        }
    }
    let mut edge_indices = NpzArchive::open(edges, scratch)?;
    for (parts, name) in parse_edge_types(edges, &edge_indices.list_keys(), graph_builder)? {
        graph_builder.add_edge_type(parts, |builder| {
            builder.add_edge_array(edge_indices.open_array(name)?, Some(EdgeLayout::Columns))?;
            builder.warn_if_no_edges(format_args!("{}[{name}]", edge_indices.name));
            if is_attribute_enabled(EdgeAttributeKind::Features, builder)
                && let Some(array) = read_member(&mut edge_features, name)?
            {
                builder
                    .add_edge_attribute(EdgeAttributeKind::Features, array.into_table("edge"))?;
            }
            Ok(())
        })?;
    }
    for npz in [node_features, labels, edge_features].iter().flatten() {
        inventory.add_unread_members(npz);
    }
    Ok(())
}

/// Reads the only value of `column`, a node or edge count. Several rows mean several graphs.
fn read_single_count(table: Table, column: usize) -> Result<usize> {
    let name = table.name.clone();
    let mut count = None;
    table.for_each_row(
        ColumnSelection { cells: vec![column], ..ColumnSelection::default() },
        |row| match (row.cell(0), count) {
            (Cell::Integer(found), None) => {
                count = Some(found as usize);
                Ok(())
            }
            (_, Some(_)) => bail!(COLLECTION_ERROR),
            (cell, None) => bail!("invalid count {cell}: expected a non-negative integer"),
        },
    )?;
    count.with_context(|| format!("{name} is empty"))
}

/// Reads the node splits. The files of `node_type` are in a subdirectory with that name.
fn read_splits(
    directory: &Path,
    node_type: &str,
    builder: &mut NodeTypeBuilder<'_>,
    inventory: &mut Inventory,
) -> Result<()> {
    let Some(root) = files::find_entry(directory, &["split"])? else { return Ok(()) };
    let mut candidates = files::list_entries(&root)?;
    candidates.retain(|path| path.is_dir());
    let split_directory = match &builder.options().split_name {
        Some(name) => candidates.iter().find(|path| path.ends_with(name)).with_context(|| {
            let names = Vec::from_iter(candidates.iter().filter_map(|path| path.file_name()));
            format!(
                "{}: there is no split {name:?}; --split-name must be one of {names:?}",
                root.display()
            )
        })?,
        None if candidates.is_empty() => return Ok(()),
        None => &candidates[0],
    };
    let type_directory = split_directory.join(node_type);
    for split in Split::ALL {
        let name = format!("{}.csv", split.name());
        if let Some(path) = inventory.take_optional(&type_directory, &name)? {
            inventory.targets.push(OptionTarget::NamedSplits);
            builder.read_split(split, &path)?;
            builder
                .notes_mut()
                .set_text("split", format!("{:?}", files::get_lowercase_name(split_directory)));
        }
    }
    // A link task's splits are pickles.
    for path in files::list_entries(split_directory)? {
        if files::get_lowercase_name(&path).ends_with(".pt") {
            inventory.mark_known(&path);
            inventory.add_unread(format!("{} (a pickle)", path.strip_prefix(directory)?.display()));
        }
    }
    Ok(())
}
