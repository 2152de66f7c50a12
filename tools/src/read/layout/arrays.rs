//! Graphs saved as named arrays: a directory of npy files, or one npz file.

use std::path::Path;

use anyhow::Result;
use bpb_tabular::files;
use bpb_tabular::npy::NpyArray;
use bpb_tabular::npz::NpzArchive;
use bpb_tabular::sparse::SparseMatrix;
use bpb_wire::Split;

use super::inventory::Inventory;
use crate::input::HOMOGENEOUS_TYPE_NAMES;
use crate::read::edges::EdgeTypeBuilder;
use crate::read::graph_builder::GraphBuilder;
use crate::read::node_set::NodeIdPolicy;
use crate::read::nodes::NodeTypeBuilder;
use crate::read::option_targets::{OptionTarget, is_mask_matrix};
use crate::read::options::EdgeLayout;

const FEATURE_NAMES: &[&str] = &["features", "node_features", "node_feat", "attr_matrix", "x"];
const LABEL_NAMES: &[&str] = &["labels", "node_labels", "node_label", "y"];

fn get_array_names(split: Split) -> &'static [&'static str] {
    match split {
        Split::Train => &["train", "train_mask", "train_masks", "train_idx"],
        Split::Valid => &[
            "valid",
            "val",
            "validation",
            "val_mask",
            "valid_mask",
            "val_masks",
            "val_idx",
            "valid_idx",
        ],
        Split::Test => &["test", "test_mask", "test_masks", "test_idx"],
    }
}

/// Reads the features and labels. `open_array` opens the first existing array of the given names.
fn read_nodes(
    open_array: &mut dyn FnMut(&[&str]) -> Result<Option<NpyArray>>,
    builder: &mut NodeTypeBuilder<'_>,
) -> Result<()> {
    builder.nodes_mut().set_id_policy(NodeIdPolicy::UpToMaxId);
    open_array(FEATURE_NAMES)?.map_or(Ok(()), |array| builder.add_feature_array(array))?;
    open_array(LABEL_NAMES)?.map_or(Ok(()), |array| builder.add_label_array(array))
}

/// Reads the node splits, and returns whether any of them has several masks.
fn read_splits(
    open_array: &mut dyn FnMut(&[&str]) -> Result<Option<NpyArray>>,
    builder: &mut NodeTypeBuilder<'_>,
) -> Result<bool> {
    let mut has_several_masks = false;
    for split in Split::ALL {
        if let Some(array) = open_array(get_array_names(split))? {
            has_several_masks |= is_mask_matrix(&array);
            builder.add_split_array(split, array)?;
        }
    }
    Ok(has_several_masks)
}

/// Reads a graph from a `directory` of npy files, which must contain `edges.npy`.
pub fn read_directory(
    directory: &Path,
    graph_builder: &mut GraphBuilder<'_>,
    inventory: &mut Inventory,
) -> Result<()> {
    inventory.targets.push(OptionTarget::EdgeArray);
    let mut open_array = |stems: &[&str]| {
        for stem in stems {
            if let Some(path) = inventory.take_optional(directory, &format!("{stem}.npy"))? {
                // This reports a pickle or a compressed array by name.
                files::detect_format(&path)?;
                return NpyArray::open(&path).map(Some);
            }
        }
        Ok(None)
    };
    read_nodes(&mut open_array, graph_builder.get_homogeneous_nodes())?;
    let edges = open_array(&["edges"])?.expect("the caller found edges.npy");
    let name = edges.name.clone();
    graph_builder.add_edge_type(HOMOGENEOUS_TYPE_NAMES, |builder| {
        builder.add_edge_array(edges, builder.options().hints.edge_layout)?;
        builder.warn_if_no_edges(name);
        Ok(())
    })?;
    if read_splits(&mut open_array, graph_builder.get_homogeneous_nodes())? {
        inventory.targets.push(OptionTarget::NamedSplits);
    }
    Ok(())
}

/// Reads dense arrays with conventional names, gnn-benchmark's CSR arrays, or a SciPy matrix.
pub fn read_npz(
    path: &Path,
    graph_builder: &mut GraphBuilder<'_>,
    inventory: &mut Inventory,
) -> Result<()> {
    let mut npz = NpzArchive::open(path, graph_builder.get_scratch_space())?;
    let is_single_matrix = npz.contains_key("shape");
    if !is_single_matrix {
        read_node_members(&mut npz, graph_builder.get_homogeneous_nodes())?;
    }
    graph_builder.add_edge_type(HOMOGENEOUS_TYPE_NAMES, |builder| {
        read_edge_members(&mut npz, builder, inventory)?;
        builder.warn_if_no_edges(path.display());
        Ok(())
    })?;
    let builder = graph_builder.get_homogeneous_nodes();
    if !is_single_matrix && read_splits(&mut |keys| npz.open_first_array(keys), builder)? {
        inventory.targets.push(OptionTarget::NamedSplits);
    }
    inventory.add_unread_members(&npz);
    Ok(())
}

fn read_node_members(npz: &mut NpzArchive<'_>, builder: &mut NodeTypeBuilder<'_>) -> Result<()> {
    read_nodes(&mut |keys| npz.open_first_array(keys), builder)?;
    if npz.contains_key("attr_shape") {
        builder.add_feature_matrix(SparseMatrix::from_npz(npz, "attr_")?)?;
    }
    if npz.contains_key("labels_shape") {
        builder.add_label_matrix(SparseMatrix::from_npz(npz, "labels_")?)?;
    }
    builder.set_class_names(npz.read_strings("class_names").unwrap_or_default());
    Ok(())
}

fn read_edge_members(
    npz: &mut NpzArchive<'_>,
    builder: &mut EdgeTypeBuilder<'_>,
    inventory: &mut Inventory,
) -> Result<()> {
    if npz.contains_key("shape") {
        builder.add_adjacency(SparseMatrix::from_npz(npz, "")?)
    } else if npz.contains_key("adj_shape") {
        builder.add_adjacency(SparseMatrix::from_npz(npz, "adj_")?)
    } else if let Some(edges) = npz.open_first_array(&["edge_index"])? {
        builder.add_edge_array(edges, Some(EdgeLayout::Columns))
    } else if let Some(edges) = npz.open_first_array(&["edges"])? {
        inventory.targets.push(OptionTarget::EdgeArray);
        builder.add_edge_array(edges, builder.options().hints.edge_layout)
    } else {
        Err(npz.build_missing_member_error("\"edges\", \"edge_index\" or readable sparse matrix"))
    }
}
