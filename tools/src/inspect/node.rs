//! Describes one node, using the user's ids.

use std::fmt;

use anyhow::{Context, Result};
use bpb_client::{DataSource, Graph, StoreChoice, convert_rows_to_f32};
use bpb_engine::{Settings, UserId};
use bpb_sampling::AdjacencyLists;
use bpb_wire::{Column, ColumnId, Dtype, NodeId, Role, Split};
use serde::Serialize;

/// The id, split, label, features and neighbors of one node.
#[derive(Debug, Serialize)]
pub struct NodeReport {
    id: UserId,
    split: Option<&'static str>,
    label: Option<Label>,
    features: Vec<f32>,
    /// The source of each incoming edge, prefixed by its node type if there are several types.
    neighbors: Vec<UserId>,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
enum Label {
    Class(i32),
    Name(String),
    Value(f32),
    Multiple(Vec<Option<Label>>),
}

fn find_node(graph: &Graph, id: &str) -> Result<Option<NodeId>> {
    let (ids, column) = graph.column(Role::Id)?;
    let stored = match (column.dtype, id.parse::<i128>()) {
        (Dtype::Text, _) => id.as_bytes().to_vec(),
        (dtype, Ok(integer)) => integer.to_le_bytes()[..dtype.size_bytes()].to_vec(),
        _ => return Ok(None),
    };
    let found = graph.find_nodes(ids, &stored)?;
    // `007` parses as 7, and a long integer is truncated, but neither is that node's id.
    let is_exact_match =
        |found: &UserId| !matches!(found, UserId::Integer(integer) if integer.to_string() != id);
    let position = graph.read_user_ids(&found)?.iter().position(is_exact_match);
    Ok(position.map(|position| found[position]))
}

fn read_floats(graph: &Graph, id: ColumnId, column: &Column, node: NodeId) -> Result<Vec<f32>> {
    let mut stored = vec![0u64; column.row_bytes().div_ceil(8)];
    let mut values = vec![0.0; column.width];
    let stored = &mut bytemuck::cast_slice_mut(&mut stored)[..column.row_bytes()];
    graph.read_rows_into(id, &[node], stored)?;
    convert_rows_to_f32(column, stored, &mut values)?;
    Ok(values)
}

fn read_label(graph: &Graph, id: ColumnId, column: &Column, node: NodeId) -> Result<Option<Label>> {
    let names = column.classes.as_ref().map_or(&[][..], |classes| &classes.names);
    if column.dtype == Dtype::I32 {
        let class = graph.read_rows::<i32>(id, &[node])?[0];
        return Ok((class >= 0)
            .then(|| names.get(class as usize).cloned().map_or(Label::Class(class), Label::Name)));
    }
    let values = read_floats(graph, id, column, node)?;
    let is_known =
        |value: f32| if column.classes.is_some() { value >= 0.0 } else { !value.is_nan() };
    let to_label = |&value: &f32| {
        is_known(value).then_some(if column.classes.is_some() {
            Label::Class(value as i32)
        } else {
            Label::Value(value)
        })
    };
    let positive_labels = names
        .iter()
        .zip(&values)
        .filter(|(_, value)| **value == 1.0)
        .map(|(name, _)| Some(Label::Name(name.clone())));
    Ok(match &values[..] {
        values if !values.iter().copied().any(is_known) => None,
        _ if !names.is_empty() => Some(Label::Multiple(positive_labels.collect())),
        [value] => to_label(value),
        values => Some(Label::Multiple(values.iter().map(to_label).collect())),
    })
}

impl NodeReport {
    /// Looks up the node of type `node_type` whose user id is `id`, and fails if there is none.
    pub fn find(source: DataSource, node_type: Option<&str>, id: &str) -> Result<Self> {
        let graph = &Graph::from_source(source, StoreChoice::None, &Settings::for_lookups())?
            .select_seed_type(node_type)?;
        let node = find_node(graph, id)?.with_context(|| format!("there is no node {id:?}"))?;
        let column = |role| graph.column(role).ok();
        let mut lists = AdjacencyLists::default();
        graph.read_neighbors(&[node], &mut lists)?;
        let node_types = &graph.schema().node_types;
        let mut neighbors = Vec::new();
        for same_type_nodes in lists
            .neighbors
            .chunk_by(|&a, &b| graph.schema().get_node_type(a) == graph.schema().get_node_type(b))
        {
            let name = &node_types[graph.schema().get_node_type(same_type_nodes[0])].name;
            let add_type_prefix =
                |id| if node_types.len() > 1 { UserId::Text(format!("{name}:{id}")) } else { id };
            neighbors
                .extend(graph.read_user_ids(same_type_nodes)?.into_iter().map(add_type_prefix));
        }
        neighbors.sort_unstable();
        let split = column(Role::Split)
            .map(|(column, _)| graph.read_rows::<u8>(column, &[node]))
            .transpose()?;
        Ok(Self {
            id: graph.read_user_ids(&[node])?.remove(0),
            split: Split::ALL
                .into_iter()
                .find(|&candidate| split == Some(vec![candidate as u8]))
                .map(Split::name),
            label: column(Role::Label)
                .map_or(Ok(None), |(id, column)| read_label(graph, id, column, node))?,
            features: column(Role::Features)
                .map_or(Ok(Vec::new()), |(id, column)| read_floats(graph, id, column, node))?,
            neighbors,
        })
    }
}

impl fmt::Display for NodeReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn to_json(value: &impl Serialize) -> String {
            serde_json::to_string(value).unwrap_or_default()
        }
        writeln!(
            f,
            "id         {}\nsplit      {}\nlabel      {}",
            to_json(&self.id),
            to_json(&self.split),
            to_json(&self.label)
        )?;
        write!(f, "features   {}\nneighbors  {}", to_json(&self.features), to_json(&self.neighbors))
    }
}
