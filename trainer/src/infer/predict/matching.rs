//! Matches a dataset's types and features to those that a model was trained on, by name.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use bpb_client::Graph;
use bpb_wire::{InputColumn, NodeTypeId};

use crate::data::{Features, STRUCTURAL_WIDTH, read_feature_schema, read_graph_types};
use crate::model::GraphTypes;
use crate::run::ModelMetadata;

/// The maximum number of names that an error lists.
const MAX_LISTED_NAMES: usize = 12;

/// How a model reads a dataset.
pub struct InputMapping {
    /// The model's types, in the dataset's order. Parameters are named after their types, so the
    /// saved weights fit a model that is built from these.
    pub types: Option<GraphTypes>,
    /// For each node type: the dataset's index of each of the model's features, if they differ.
    pub feature_orders: Vec<Option<Vec<i64>>>,
}

/// Returns how the model of `metadata` reads `graph`, or an error that names the difference.
pub fn match_inputs(metadata: &ModelMetadata, graph: &Graph) -> Result<InputMapping> {
    let types = read_graph_types(graph);
    let actual = read_feature_schema(graph);
    let mut feature_orders = Vec::new();
    // For each of the dataset's node types: the model's id of it, and a prefix for errors.
    let node_types = match (&metadata.types, &types) {
        (None, None) => vec![(NodeTypeId::FIRST, String::new())],
        (Some(expected), Some(actual)) => match_types(expected, actual)?,
        (Some(_), None) => bail!("it was trained on several node or edge types, and this has one"),
        (None, Some(_)) => bail!("it was trained on one node and edge type, and this has several"),
    };
    for (actual_type, (expected_type, prefix)) in NodeTypeId::enumerate(node_types) {
        let actual_width = Features::find(graph, actual_type).map(|features| features.width());
        let expected_inputs =
            metadata.features.as_ref().and_then(|schema| schema.inputs.get(expected_type.index()));
        let order = match (expected_inputs, &actual.inputs[actual_type]) {
            (Some(Some(expected)), Some(actual)) => match_features(expected, actual, &prefix)?,
            _ => None,
        };
        feature_orders.push(order);

        let expected_width = match &metadata.types {
            None => (!metadata.structural_features).then_some(metadata.config.input_width),
            Some(expected) => {
                let width = expected.nodes[expected_type].1;
                let is_structural = match expected_inputs {
                    Some(inputs) => inputs.is_none(),
                    // An older model records only the width of a type's structural features.
                    None => actual_width.is_none() && width == STRUCTURAL_WIDTH as i64,
                };
                (!is_structural).then_some(width)
            }
        };
        let describe = |width: Option<usize>| {
            width.map_or("no features".into(), |width| format!("{width} features"))
        };
        let expected_width = expected_width.map(|width| width as usize);
        ensure!(
            expected_width == actual_width,
            "{prefix}it was trained on a dataset with {}, and this one has {}",
            describe(expected_width),
            describe(actual_width)
        );
    }
    if let Some(expected) = &metadata.features {
        ensure!(
            expected.l1_normalized == actual.l1_normalized,
            "its training data and this dataset differ in normalization\n  help: ingest this dataset {} --normalize l1",
            if expected.l1_normalized { "with" } else { "without" }
        );
    }
    Ok(InputMapping { types, feature_orders })
}

/// Returns the id in `expected` of each node type of `actual`, with a prefix for its errors.
fn match_types(expected: &GraphTypes, actual: &GraphTypes) -> Result<Vec<(NodeTypeId, String)>> {
    let [expected_nodes, actual_nodes] = [expected, actual]
        .map(|types| Vec::from_iter(types.nodes.iter().map(|(name, _)| name.clone())));
    check_same_names("node types", &expected_nodes, &actual_nodes, "")?;
    let [expected_edges, actual_edges] = [expected, actual].map(|types| {
        Vec::from_iter(types.edges.iter().map(|(source, name, destination)| {
            format!("{}:{name}:{}", types.nodes[*source].0, types.nodes[*destination].0)
        }))
    });
    check_same_names("edge types", &expected_edges, &actual_edges, "")?;
    let find_type = |name: &String| {
        let index = expected_nodes.iter().position(|expected_name| expected_name == name);
        (NodeTypeId::new(index.expect("the names are equal")), format!("for node type {name:?}, "))
    };
    Ok(actual_nodes.iter().map(find_type).collect())
}

/// Returns the index in a row of `actual` of each value of `expected`, or `None` if that is the
/// identity or a side has no names. Letter case does not count. Values with the same name, or
/// with none, keep their order.
fn match_features(
    expected: &[InputColumn],
    actual: &[InputColumn],
    prefix: &str,
) -> Result<Option<Vec<i64>>> {
    if expected.is_empty() || actual.is_empty() {
        return Ok(None);
    }
    let [expected, actual] = [expected, actual].map(|inputs| {
        let mut indices_by_name = BTreeMap::<_, Vec<i64>>::new();
        let mut indices = 0..;
        for input in inputs {
            let name = if input.name.is_empty() { "(unnamed)" } else { &input.name };
            indices_by_name
                .entry(name.to_lowercase())
                .or_default()
                .extend(indices.by_ref().take(input.width));
        }
        indices_by_name
    });
    let [expected_names, actual_names] =
        [&expected, &actual].map(|indices| Vec::from_iter(indices.keys().cloned()));
    check_same_names("features", &expected_names, &actual_names, prefix)?;
    let mut order = vec![0; expected.values().map(Vec::len).sum()];
    for (name, expected_indices) in &expected {
        let actual_indices = &actual[name];
        ensure!(
            expected_indices.len() == actual_indices.len(),
            "{prefix}feature {name:?} has width {} in this dataset, expected {}",
            actual_indices.len(),
            expected_indices.len()
        );
        for (&expected_index, &actual_index) in expected_indices.iter().zip(actual_indices) {
            order[expected_index as usize] = actual_index;
        }
    }
    Ok((!order.is_sorted()).then_some(order))
}

/// Fails, listing the missing and the extra names, unless both sides have the same set of names.
fn check_same_names(
    kind: &str,
    expected: &[String],
    actual: &[String],
    prefix: &str,
) -> Result<()> {
    let [expected, actual] = [expected, actual].map(BTreeSet::from_iter);
    let mut differences = Vec::new();
    for (verb, names) in
        [("lacks the", &expected - &actual), ("has the extra", &actual - &expected)]
    {
        let mut listed =
            Vec::from_iter(names.iter().take(MAX_LISTED_NAMES).map(|name| format!("{name:?}")));
        if names.len() > MAX_LISTED_NAMES {
            listed.push(format!("and {} more", names.len() - MAX_LISTED_NAMES));
        }
        if !names.is_empty() {
            differences.push(format!("{verb} {kind} {}", listed.join(", ")));
        }
    }
    ensure!(
        differences.is_empty(),
        "{prefix}this dataset {}\n  help: ingest it with the {kind} of the training data, in any order",
        differences.join(", and ")
    );
    Ok(())
}
