//! The nodes of one type: their user ids, and the policy for adding more.

mod hash_index;
mod id_map;

use anyhow::{Context, Result, bail, ensure};
use bpb_tabular::cell::{Cell, is_missing_marker};

use crate::input::UserIds;
use id_map::{IdMap, check_id_syntax};

pub use id_map::check_id_is_exact;

/// The rule that determines which ids are nodes.
pub enum NodeIdPolicy {
    /// Every id in the input becomes a node.
    Open,
    /// Ids are row indices, and the node count is the maximum id plus one.
    UpToMaxId,
    /// The named file lists the nodes or has one row per node. No node can be added.
    Fixed(String),
}

/// The nodes of one type, and the policy for adding more.
pub struct NodeSet {
    name: String,
    id_map: IdMap,
    id_policy: NodeIdPolicy,
    /// Whether the numeric ids of an open set are decimals, like arXiv ids, or integers. A mixture
    /// indicates corrupt data, or one id in two formats.
    has_decimal_ids: Option<bool>,
    checks_id_syntax: bool,
}

impl NodeSet {
    /// Creates an empty, open set for the node type `name`.
    pub fn new(name: &str) -> Result<Self> {
        Ok(Self {
            name: name.into(),

            id_map: IdMap::new()?,
            id_policy: NodeIdPolicy::Open,
            has_decimal_ids: None,
            checks_id_syntax: false,
        })
    }

    /// Returns the name of the node type.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the number of nodes.
    pub fn len(&self) -> usize {
        self.id_map.len()
    }

    /// Returns the user id of each node.
    pub fn ids(&self) -> &UserIds {
        &self.id_map.ids
    }

    /// Returns the user id of each node, and frees the hash tables.
    pub fn into_ids(self) -> UserIds {
        self.id_map.ids
    }

    /// Returns the rule that determines whether unknown ids become new nodes.
    pub fn id_policy(&self) -> &NodeIdPolicy {
        &self.id_policy
    }

    /// Returns whether no node can be added.
    pub fn is_fixed(&self) -> bool {
        matches!(self.id_policy, NodeIdPolicy::Fixed(_))
    }

    /// Sets the rule that determines whether unknown ids become new nodes.
    pub fn set_id_policy(&mut self, id_policy: NodeIdPolicy) {
        self.id_policy = id_policy;
    }

    /// Sets whether new ids come from text, where a wrong delimiter leaves brackets in them.
    pub fn set_checks_id_syntax(&mut self, is_enabled: bool) {
        self.checks_id_syntax = is_enabled;
    }

    /// Makes row 0 of a file without ids the node `first_id`, unless the set already has nodes.
    pub fn set_first_id_if_empty(&mut self, first_id: u64) {
        if self.len() == 0 {
            self.id_map.ids.first_id = first_id;
        }
    }

    /// Prefetches the hash table slot of `id` into the CPU cache.
    #[inline]
    pub fn prefetch(&self, id: Cell<'_>) {
        self.id_map.prefetch(id);
    }

    /// Returns whether a node's id is exactly `id`.
    #[inline]
    pub fn contains(&self, id: Cell<'_>) -> bool {
        self.id_map.get(id).is_some()
    }

    /// Returns the index of the node `id`, if there is one. `7.0` also matches the node `7`.
    #[inline]
    pub fn find_node(&self, id: Cell<'_>) -> Option<u32> {
        self.id_map.resolve(id)
    }

    /// Adds `id`, which [`Self::find_node`] does not find, whatever the policy. Returns its index.
    #[inline]
    pub fn insert_node(&mut self, id: Cell<'_>) -> Result<u32> {
        if self.checks_id_syntax {
            check_id_syntax(id)?;
        }
        self.id_map.insert(id)
    }

    /// Declares that `file` has one row per node. Fixes the node count at `row_count`, or fails if
    /// that contradicts the nodes that were already read.
    pub fn set_count(&mut self, file: &str, row_count: usize) -> Result<()> {
        let node_count = self.id_map.len();
        match &self.id_policy {
            NodeIdPolicy::Fixed(defining_file) => {
                ensure!(
                    row_count == node_count,
                    "{file} has {row_count} rows, but {defining_file} has {node_count}"
                )
            }
            _ => {
                ensure!(
                    node_count == self.id_map.ids.run_length && node_count <= row_count,
                    "{file} has {row_count} rows and no id column, so its rows cannot be matched to the {node_count} nodes read before it"
                );
                self.id_map.ids.run_length = row_count;
                self.id_policy = NodeIdPolicy::Fixed(file.to_owned());
            }
        }
        Ok(())
    }

    /// Returns an error message that explains why `id` is not a node.
    pub fn describe_unknown_id(&self, id: Cell<'_>) -> String {
        let ids = &self.id_map.ids;
        match (&self.id_policy, id) {
            (_, Cell::Missing) => "a node id is empty or NaN".into(),
            _ if let Err(error) = check_id_is_exact(id) => error.to_string(),
            (NodeIdPolicy::Fixed(file), _) if ids.run_length == ids.len() && ids.run_length > 0 => {
                format!(
                    "node {id} does not exist: {file} has the nodes {} to {}",
                    ids.first_id,
                    ids.first_id + ids.run_length as u64 - 1
                )
            }
            (NodeIdPolicy::Fixed(file), _) => format!("node {id} is not in {file}"),
            (NodeIdPolicy::Open, Cell::Text(text)) if is_missing_marker(text) => {
                format!(
                    "node {id} looks like a missing value; to use it as an id, list the nodes with --nodes"
                )
            }
            (NodeIdPolicy::Open, _) if id.is_decimal() => {
                format!("node {id} is a decimal, but ids before it are integers")
            }
            _ => format!("node {id} does not exist"),
        }
    }

    /// Returns the index of the node `id`. Fails if there is no such node.
    pub fn lookup_node(&self, id: Cell<'_>) -> Result<u32> {
        self.id_map.resolve(id).with_context(|| self.describe_unknown_id(id))
    }

    /// Returns the index of the node `id`, adding it if `id_policy` allows, or else `None`.
    #[inline]
    pub fn get_or_insert_node(&mut self, id: Cell<'_>) -> Result<Option<u32>> {
        match (&self.id_policy, self.id_map.resolve(id), id) {
            (_, Some(node), _) => Ok(Some(node)),
            (NodeIdPolicy::UpToMaxId, _, Cell::Integer(row)) if row < u64::from(u32::MAX) => {
                self.id_map.ids.run_length = row as usize + 1;
                Ok(Some(row as u32))
            }
            (NodeIdPolicy::Open, _, Cell::Text(text)) if is_missing_marker(text) => Ok(None),
            (NodeIdPolicy::Open, _, Cell::Integer(_)) => {
                ensure!(
                    !*self.has_decimal_ids.get_or_insert(false),
                    "node {id} is an integer, but ids before it are decimals\n  help: use one format for all ids, or list the nodes with --nodes"
                );
                self.id_map.insert(id).map(Some)
            }
            // `2.0` is the integer 2 among integers and among decimals.
            (NodeIdPolicy::Open, _, Cell::Text(_)) if id.parse_integral_float().is_some() => {
                self.id_map.insert(id).map(Some)
            }
            (NodeIdPolicy::Open, _, Cell::Text(_))
                if id.is_decimal() && !*self.has_decimal_ids.get_or_insert(true) =>
            {
                Ok(None)
            }
            (NodeIdPolicy::Open, _, Cell::Text(_)) => self.insert_node(id).map(Some),
            _ => Ok(None),
        }
    }

    /// Returns the node that `row` describes in a file without ids. If the nodes are known only
    /// from edges, row 0 is id 0, or id 1 if there is no id 0.
    pub fn get_node_at_row(&self, row: usize) -> Result<u32> {
        match self.id_policy {
            NodeIdPolicy::Open => self.lookup_node(Cell::Integer(
                row as u64 + u64::from(self.id_map.get(Cell::Integer(0)).is_none()),
            )),
            _ if row < self.id_map.len() => Ok(row as u32),
            _ => bail!("there are more rows than the {} nodes", self.id_map.len()),
        }
    }
}
