//! GraphBolt's `OnDiskDataset`: a `metadata.yaml` that names the arrays.

mod links;
mod metadata;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bpb_tabular::names;
use bpb_tabular::npy::NpyArray;
use bpb_wire::Split;

use super::inventory::Inventory;
use super::{check_endpoint_types, is_attribute_enabled, read_yaml};
use crate::input::HOMOGENEOUS_TYPE_NAMES;
use crate::read::edges::{EdgeAttributeKind, EdgeTypeBuilder};
use crate::read::graph_builder::{GraphBuilder, parse_edge_type};
use crate::read::nodes::NodeTypeBuilder;
use crate::read::option_targets::{OptionTarget, is_mask_matrix};
use crate::read::options::EdgeLayout;
use crate::read::split_names::get_split_names;
use metadata::{ArrayEntry, Graph, Metadata, NodeCount, Task};

/// Conventional names of the attribute that GraphBolt's samplers take as `prob_name`.
const PROBABILITY_NAMES: &[&str] = &["prob", "probs", "probability"];

/// Reads the dataset that the `metadata.yaml` at `path` describes.
pub fn read_dataset(
    path: &Path,
    graph_builder: &mut GraphBuilder<'_>,
    inventory: &mut Inventory,
) -> Result<()> {
    let mut metadata: Metadata = read_yaml(path)?;
    let Some(mut graph) = metadata.graph.take() else {
        bail!(
            "{}: the key \"graph\" is missing; a preprocessed dataset stores the graph in a pickle\n  help: pass the directory of the original dataset",
            path.display()
        );
    };
    graph_builder.options().check_flags_unset(&["--header"], "GraphBolt")?;
    // Sort by name, so that the order of the entries does not affect the result.
    for attributes in [&mut metadata.feature_data, &mut graph.feature_data] {
        attributes.sort_by(|a, b| a.name.cmp(&b.name));
    }
    let [node_task, link_task] = select_tasks(path, &metadata.tasks)?;
    for nodes in &graph.nodes {
        let builder = graph_builder
            .add_node_type(nodes.r#type.as_deref().unwrap_or(HOMOGENEOUS_TYPE_NAMES[0]))
            .with_context(|| path.display().to_string())?;
        read_nodes(path, nodes, &metadata.feature_data, node_task, builder, inventory)?;
    }
    let parsed_types = graph.edges.iter().map(|edges| {
        Ok((
            edges
                .r#type
                .as_deref()
                .map_or(Ok(HOMOGENEOUS_TYPE_NAMES), |name| parse_edge_type(name, ":"))?,
            edges,
        ))
    });
    let mut edge_types =
        parsed_types.collect::<Result<Vec<_>>>().with_context(|| path.display().to_string())?;
    edge_types.sort_by_key(|edge_type| edge_type.0);
    for (names, edges) in edge_types {
        check_endpoint_types(path, names, graph_builder)?;
        graph_builder.add_edge_type(names, |builder| {
            let edges_path = path.with_file_name(&edges.path);
            inventory.mark_known(&edges_path);
            if edges.format == "csv" {
                inventory.targets.extend([
                    OptionTarget::EdgeTable,
                    OptionTarget::EdgeColumns,
                    OptionTarget::TextTable,
                ]);
                builder.options_mut().hints.header = Some(false);
                builder.read_edges(&edges_path)?;
            } else {
                builder.add_edge_array(edges.open(path)?, Some(EdgeLayout::Columns))?;
            }
            builder.warn_if_no_edges(edges_path.display());
            let attributes = graph.feature_data.iter().chain(&metadata.feature_data);
            let attributes = attributes.filter(|data| data.belongs_to("edge", &edges.r#type));
            read_edge_attributes(path, attributes.collect(), builder)?;
            // `--edge-split` replaces the task's split.
            if let Some(task) = link_task.filter(|_| builder.options().edge_split.is_none()) {
                links::read_link_splits(path, task, &edges.r#type, builder, inventory)?;
            }
            Ok(())
        })?;
    }
    list_unread_arrays(path, &metadata, &graph, inventory);
    Ok(())
}

/// Returns the first node task and the first link task.
fn select_tasks<'a>(path: &Path, tasks: &'a [Task]) -> Result<[Option<&'a Task>; 2]> {
    let mut selected = [None; 2];
    for task in tasks {
        match task.read_seed_width(path) {
            Ok(Some(width @ (1 | 2))) => _ = selected[width - 1].get_or_insert(task),
            Err(error) if selected.iter().all(Option::is_none) => return Err(error),
            // Any other task is reported as unread.
            _ => {}
        }
    }
    Ok(selected)
}

fn list_unread_arrays(path: &Path, metadata: &Metadata, graph: &Graph, inventory: &mut Inventory) {
    let mut add = |data: &ArrayEntry, owner: &str| {
        inventory.mark_known(&path.with_file_name(&data.path));
        if !data.is_read.get() {
            let name = data.name.as_deref().unwrap_or_default();
            inventory.add_unread(format!("{} ({name:?} of {owner})", data.path.display()));
        }
    };
    for data in &metadata.feature_data {
        add(data, "feature_data");
    }
    for data in &graph.feature_data {
        add(data, "graph.feature_data");
    }
    for (index, task) in metadata.tasks.iter().enumerate() {
        let owner = format!("task {}", task.name.clone().unwrap_or_else(|| index.to_string()));
        for data in task.list_sets().flat_map(|(_, set)| &set.data) {
            add(data, &owner);
        }
    }
}

fn is_label(data: &ArrayEntry) -> bool {
    data.is_named(names::LABEL) || data.is_named(&["y"])
}

fn find_mask_split(data: &ArrayEntry) -> Option<Split> {
    Split::ALL.into_iter().find(|&split| data.is_named(get_split_names(split)))
}

/// Returns whether the name of `data` is that of a label, split or id, which is never a feature.
fn is_excluded_from_features(data: &ArrayEntry) -> bool {
    let name = data.name.as_deref().unwrap_or_default();
    is_label(data)
        || find_mask_split(data).is_some()
        || data.is_named(&["split", "eid"])
        || names::is_key_like(name)
        || names::is_label_like(name)
}

/// Reads the edges' features, and the first of `attributes` that are times and weights.
fn read_edge_attributes(
    path: &Path,
    attributes: Vec<&ArrayEntry>,
    builder: &mut EdgeTypeBuilder<'_>,
) -> Result<()> {
    let mut has_times = !builder.options().edge_times.is_empty();
    let mut has_weights = !builder.options().edge_weights.is_empty();
    for (index, data) in attributes.iter().enumerate() {
        // One array may be declared both for sampling and as a feature.
        let mut earlier = attributes[..index].iter();
        if let Some(duplicate) =
            earlier.find(|other| other.path == data.path && other.name == data.name)
        {
            data.is_read.set(duplicate.is_read.get());
            continue;
        }
        let kind = if data.is_named(PROBABILITY_NAMES) {
            EdgeAttributeKind::Weight
        } else {
            EdgeAttributeKind::from_name(data.name.as_deref().unwrap_or_default())
        };
        let is_skipped = match kind {
            EdgeAttributeKind::Time => std::mem::replace(&mut has_times, true),
            EdgeAttributeKind::Weight => std::mem::replace(&mut has_weights, true),
            EdgeAttributeKind::Features => is_excluded_from_features(data),
        };
        if !is_skipped && is_attribute_enabled(kind, builder) {
            builder.add_edge_attribute(kind, data.open_and_mark_read(path)?.into_table("edge"))?;
        }
    }
    Ok(())
}

fn read_nodes(
    path: &Path,
    nodes: &NodeCount,
    attributes: &[ArrayEntry],
    task: Option<&Task>,
    builder: &mut NodeTypeBuilder<'_>,
    inventory: &mut Inventory,
) -> Result<()> {
    builder.set_node_count(&path.display().to_string(), nodes.num)?;
    let mut has_labels = false;
    for data in attributes.iter().filter(|data| data.belongs_to("node", &nodes.r#type)) {
        if let Some(split) = find_mask_split(data) {
            let masks = data.open_and_mark_read(path)?;
            inventory.targets.extend(is_mask_matrix(&masks).then_some(OptionTarget::NamedSplits));
            builder.add_split_array(split, masks)?;
        } else if is_label(data) && !has_labels {
            has_labels = true;
            builder.add_label_array(data.open_and_mark_read(path)?)?;
        } else if !is_excluded_from_features(data) {
            builder.add_feature_array(data.open_and_mark_read(path)?)?;
        }
    }
    let sets = task.into_iter().flat_map(Task::list_sets);
    for (split, set) in sets.filter(|(_, set)| set.has_type(&nodes.r#type)) {
        let Some(seeds) = set.get_seeds() else { continue };
        let seeds = seeds.open_and_mark_read(path)?;
        ensure!(
            seeds.column_count() == 1,
            "{}: the seeds of a node task have shape {:?}; expected [N] or [N, 1]",
            seeds.name,
            seeds.shape
        );
        if let Some(labels) = set.get_labels().filter(|_| !has_labels) {
            let labels = labels.open_and_mark_read(path)?;
            check_row_counts(&seeds, &labels)?;
            builder.add_seed_labels(&seeds, &labels)?;
        }
        builder.add_split_array(split, seeds)?;
    }
    Ok(())
}

fn check_row_counts(seeds: &NpyArray, labels: &NpyArray) -> Result<()> {
    ensure!(
        seeds.row_count() == labels.row_count(),
        "{} has {} rows, but {} has {}",
        labels.name,
        labels.row_count(),
        seeds.name,
        seeds.row_count()
    );
    Ok(())
}
