//! The builder of a graph's node types and edge types. Types are sorted by name, so the order of
//! the entries in a schema or metadata file does not affect the result.

use std::collections::BTreeMap;
use std::mem::take;

use anyhow::{Context, Result, ensure};
use bpb_tabular::npz::ScratchSpace;
use bpb_wire::NodeTypeId;
use bpb_wire::limits::{MAX_EDGE_TYPES, MAX_NODE_TYPES};

use super::context::ReadContext;
use super::edges::{EdgeTypeBuilder, EndpointSets, FinishedEdgeType};
use super::nodes::NodeTypeBuilder;
use super::options::InputOptions;
use crate::input::{EdgeInput, EdgeList, GraphInput, HOMOGENEOUS_TYPE_NAMES, Notes};

/// Accumulates all node types and edge types of the input.
pub struct GraphBuilder<'a> {
    /// The options that each new type starts with, and the resources.
    context: ReadContext<'a>,
    node_types: BTreeMap<String, NodeTypeBuilder<'a>>,
    edge_types: BTreeMap<[String; 3], (EdgeInput, EdgeList)>,
    notes: Notes,
}

fn check_type_name(name: &str) -> Result<()> {
    ensure!(
        !name.is_empty() && !name.contains([':', ';']),
        "invalid type name {name:?}: it must be non-empty and must not contain : or ;"
    );
    Ok(())
}

/// Splits `name` at `separator` into its source type, relation name and destination type.
pub fn parse_edge_type<'a>(name: &'a str, separator: &str) -> Result<[&'a str; 3]> {
    let parts = Vec::from_iter(name.split(separator).map(str::trim)).try_into().ok();
    parts.with_context(|| {
        format!(
            "invalid edge type {name:?}: expected {}",
            ["SOURCE", "NAME", "DESTINATION"].join(separator)
        )
    })
}

/// Borrows the node sets of `node_types` for an edge type from `source` to `destination`, both of
/// which must exist.
fn borrow_endpoint_sets<'a>(
    node_types: &'a mut BTreeMap<String, NodeTypeBuilder<'_>>,
    source: &str,
    destination: &str,
) -> EndpointSets<'a> {
    let mut source_set = None;
    let mut destination_set = None;
    let mut others = Vec::new();
    for (name, builder) in node_types {
        if name == destination {
            destination_set = Some(builder.nodes_mut());
        } else if name == source {
            source_set = Some(builder.nodes_mut());
        } else {
            others.push(builder.nodes());
        }
    }
    let destination = destination_set.expect("the destination type exists");
    EndpointSets { source: source_set, destination, others }
}

impl<'a> GraphBuilder<'a> {
    /// Creates a builder with no types. Each new type starts with a copy of `context`.
    pub fn new(context: ReadContext<'a>) -> Self {
        Self {
            context,
            node_types: BTreeMap::new(),
            edge_types: BTreeMap::new(),
            notes: Notes::new(),
        }
    }

    /// Returns the options that each new type starts with.
    pub fn options(&self) -> &InputOptions {
        &self.context.options
    }

    /// Returns the options that each new type starts with, for a layout reader to override them.
    pub fn options_mut(&mut self) -> &mut InputOptions {
        &mut self.context.options
    }

    /// Returns the directory into which npz files are extracted.
    pub fn get_scratch_space(&self) -> ScratchSpace<'a> {
        self.context.resources.to_scratch_space()
    }

    /// Returns the builder of each node type, in the order of their names.
    pub fn iter_node_types(&mut self) -> impl ExactSizeIterator<Item = &mut NodeTypeBuilder<'a>> {
        self.node_types.values_mut()
    }

    /// Adds the node type `name` and returns its builder. Fails for an invalid or duplicate name.
    pub fn add_node_type(&mut self, name: &str) -> Result<&mut NodeTypeBuilder<'a>> {
        check_type_name(name)?;
        ensure!(!self.node_types.contains_key(name), "the node type {name:?} appears twice");
        ensure!(
            self.node_types.len() < MAX_NODE_TYPES,
            "a graph has at most {MAX_NODE_TYPES} node types"
        );
        let builder = NodeTypeBuilder::new(name, self.context.clone())?;
        Ok(self.node_types.entry(name.into()).or_insert(builder))
    }

    /// Returns the builder of the node type `name`. Fails if it has not been added.
    pub fn get_node_type(&mut self, name: &str) -> Result<&mut NodeTypeBuilder<'a>> {
        let known_types = Vec::from_iter(self.node_types.keys().cloned()).join(", ");
        self.node_types
            .get_mut(name)
            .with_context(|| format!("there is no node type {name:?}: the graph has {known_types}"))
    }

    /// Fails unless both node types of an edge type have been added.
    pub fn check_endpoint_types(&mut self, edge_type: [&str; 3]) -> Result<()> {
        let [source, _, destination] = edge_type;
        [source, destination].into_iter().try_for_each(|name| self.get_node_type(name).map(drop))
    }

    /// Adds the node type of a homogeneous graph, and calls `read`, which must add its edge type.
    ///
    /// Changes that `read` makes to the node type's options do not apply to the files that are read
    /// afterwards, and later notes are appended to those of `read`.
    pub fn read_homogeneous(&mut self, read: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let [name, ..] = HOMOGENEOUS_TYPE_NAMES;
        let initial_options = self.add_node_type(name)?.options().clone();
        read(self)?;
        let builder = self.get_homogeneous_nodes();
        *builder.options_mut() = initial_options;
        let notes = builder.notes_mut().take_notes();
        self.merge_notes(name, notes);
        Ok(())
    }

    /// Returns the builder of the node type that [`Self::read_homogeneous`] has added.
    pub fn get_homogeneous_nodes(&mut self) -> &mut NodeTypeBuilder<'a> {
        self.node_types
            .get_mut(HOMOGENEOUS_TYPE_NAMES[0])
            .expect("read_homogeneous adds the node type")
    }

    /// Adds the edge type `names`, whose edges `read` appends to its builder.
    ///
    /// All node types must have been added, and edge types must be added in the order of their
    /// names.
    pub fn add_edge_type(
        &mut self,
        names: [&str; 3],
        read: impl FnOnce(&mut EdgeTypeBuilder<'_>) -> Result<()>,
    ) -> Result<()> {
        let [source, name, destination] = names;
        check_type_name(name)?;
        self.check_endpoint_types(names)?;
        ensure!(
            !self.edge_types.contains_key(&names.map(String::from)),
            "the edge type {:?} appears twice",
            names.join(":")
        );
        ensure!(
            2 * self.edge_types.len() < MAX_EDGE_TYPES,
            "a graph has at most {} edge types, not counting their reverses",
            MAX_EDGE_TYPES / 2
        );
        let endpoint_types = [source, destination]
            .map(|name| self.node_types.keys().take_while(|type_name| *type_name != name).count())
            .map(NodeTypeId::new);
        let destination_size = self.node_types[destination].estimate_column_size();
        let endpoints = borrow_endpoint_sets(&mut self.node_types, source, destination);
        let mut builder = EdgeTypeBuilder::new(self.context.clone(), endpoints, destination_size)?;
        read(&mut builder)?;
        let FinishedEdgeType { input, edges, notes } = builder.finish(names, endpoint_types)?;
        self.edge_types.insert(names.map(String::from), (input, edges));
        self.merge_notes(name, notes);
        Ok(())
    }

    fn merge_notes(&mut self, name: &str, notes: Notes) {
        let topic = |topic| {
            if HOMOGENEOUS_TYPE_NAMES.contains(&name) { topic } else { format!("{name} {topic}") }
        };
        // Edge types between different node types may have the same name.
        for (subject, text) in notes {
            let note = self.notes.entry(topic(subject)).or_default();
            if *note != text {
                *note += &if note.is_empty() { text } else { format!("; {text}") };
            }
        }
    }

    /// Finishes every node type and returns the graph. Fails if it has no edge type.
    pub fn finish(mut self) -> Result<GraphInput> {
        ensure!(!self.edge_types.is_empty(), "the graph has no edge type");
        let mut nodes = Vec::new();
        let has_labels = self.node_types.values().any(NodeTypeBuilder::has_labels);
        for (node_type, (name, mut builder)) in NodeTypeId::enumerate(take(&mut self.node_types)) {
            // The command-line `--split` applies only to the types that have labels.
            if has_labels && !builder.has_labels() && self.context.options.split.is_some() {
                builder.options_mut().split = None;
            }
            let has_edges = |node| {
                let mut lists = self.edge_types.values().flat_map(|(edges, edge_list)| {
                    (0..2)
                        .filter(|&endpoint| edges.endpoint_types[endpoint] == node_type)
                        .map(move |endpoint| (endpoint, edge_list))
                });
                lists.try_fold(false, |found, (endpoint, edge_list)| {
                    Ok(found || edge_list.contains_endpoint(endpoint, node)?)
                })
            };
            let (input, notes) = builder.finish(has_edges)?;
            nodes.push(input);
            self.merge_notes(&name, notes);
        }
        Ok(GraphInput { nodes, edges: self.edge_types.into_values().collect(), notes: self.notes })
    }
}
