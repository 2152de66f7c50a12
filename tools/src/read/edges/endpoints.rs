//! Resolves the user ids of edges to the nodes of their two endpoint types.

use std::ops::Deref;

use anyhow::{Context, Result, bail};
use bpb_tabular::cell::Cell;
use bpb_tabular::table::Block;

use crate::input::{NodePair, SKIPPED_EDGE};
use crate::read::node_set::{NodeIdPolicy, NodeSet, check_id_is_exact};

/// The number of rows by which id prefetches run ahead of id lookups.
const PREFETCH_DISTANCE: usize = 12;

/// The node sets of an edge type's endpoints. Endpoint 0 is the source, and 1 the destination.
pub struct EndpointSets<'a> {
    /// The source nodes, or `None` if they are the destination nodes.
    pub source: Option<&'a mut NodeSet>,
    /// The destination nodes.
    pub destination: &'a mut NodeSet,
    /// The nodes of the graph's other types, which error messages name if they have an id.
    pub others: Vec<&'a NodeSet>,
}

impl EndpointSets<'_> {
    /// Returns the nodes of `endpoint`.
    #[inline]
    pub fn get_set(&self, endpoint: usize) -> &NodeSet {
        match &self.source {
            Some(source) if endpoint == 0 => source,
            _ => self.destination,
        }
    }

    /// The mutable version of [`Self::get_set`].
    #[inline]
    pub fn get_set_mut(&mut self, endpoint: usize) -> &mut NodeSet {
        match &mut self.source {
            Some(source) if endpoint == 0 => source,
            _ => self.destination,
        }
    }

    /// Returns the edges of `block` without adding any node, so that all threads can call it.
    pub fn find_edges(&self, block: &Block, drop_dangling: bool) -> Result<Vec<NodePair>> {
        resolve_edges(block, self, drop_dangling, |sets, endpoint, id| {
            Ok(sets.get_set(endpoint).find_node(id))
        })
    }

    /// Returns the edges of `block`, adding their endpoints to the sets that accept new nodes.
    pub fn insert_edges(&mut self, block: &Block, drop_dangling: bool) -> Result<Vec<NodePair>> {
        resolve_edges(block, self, drop_dangling, |sets, endpoint, id| {
            sets.get_or_insert_node(endpoint, id)
        })
    }

    /// Returns the first node set by name that `is_match` accepts. The destination's comes last.
    fn find_set(&self, is_match: impl Fn(&NodeSet) -> bool) -> Option<&NodeSet> {
        let sets = self.others.iter().copied().chain(self.source.as_deref());
        let first_match = sets.filter(|nodes| is_match(nodes)).min_by_key(|nodes| nodes.name());
        first_match.or_else(|| is_match(self.destination).then_some(self.destination))
    }

    /// Returns the node `id` at `endpoint`, inserting it if its type is open. Fails if `id` is a
    /// new text id that another type lists, because the columns are then probably swapped.
    #[inline]
    fn get_or_insert_node(&mut self, endpoint: usize, id: Cell<'_>) -> Result<Option<u32>> {
        let expected_set = self.get_set(endpoint);
        if (self.source.is_some() || !self.others.is_empty())
            && matches!((expected_set.id_policy(), id), (NodeIdPolicy::Open, Cell::Text(_)))
            && !expected_set.contains(id)
            && let Some(other) = self.find_set(|nodes| nodes.is_fixed() && nodes.contains(id))
        {
            bail!(
                "node {id} should be of type {:?}, and type {:?} has it\n  help: if both types have a node with this id, provide a node table for the first type",
                expected_set.name(),
                other.name()
            );
        }
        self.get_set_mut(endpoint).get_or_insert_node(id)
    }

    /// Returns [`SKIPPED_EDGE`] for an edge whose `id` at `endpoint` is unknown if `drop_dangling`
    /// is set, and fails otherwise.
    #[cold]
    fn handle_dangling_edge(
        &self,
        endpoint: usize,
        id: Cell<'_>,
        drop_dangling: bool,
    ) -> Result<NodePair> {
        check_id_is_exact(id)?;
        if drop_dangling {
            return Ok(SKIPPED_EDGE);
        }
        let expected_set = self.get_set(endpoint);
        let other = self.find_set(|nodes| nodes.find_node(id).is_some());
        let type_hint = other.map_or_default(|other| {
            format!(
                "; it should be of type {:?}, and type {:?} has it",
                expected_set.name(),
                other.name()
            )
        });
        bail!(
            "{}{type_hint}\n  help: correct the file, or pass --drop-dangling to skip such edges and count them",
            expected_set.describe_unknown_id(id)
        )
    }
}

/// Returns the edges of `block`. `resolve_id` looks up an endpoint's id in `sets`, or inserts it.
#[inline]
fn resolve_edges<'a, S: Deref<Target = EndpointSets<'a>>>(
    block: &Block,
    mut sets: S,
    drop_dangling: bool,
    resolve_id: impl Fn(&mut S, usize, Cell<'_>) -> Result<Option<u32>>,
) -> Result<Vec<NodePair>> {
    let mut pairs = Vec::with_capacity(block.row_count());
    let mut prefetch_rows = block.iter().skip(PREFETCH_DISTANCE);
    for row in block.iter() {
        if let Some(later_row) = prefetch_rows.next() {
            sets.get_set(0).prefetch(later_row.cell(0));
            sets.get_set(1).prefetch(later_row.cell(1));
        }
        let mut resolve_pair = || match (
            resolve_id(&mut sets, 0, row.cell(0))?,
            resolve_id(&mut sets, 1, row.cell(1))?,
        ) {
            (Some(source), Some(destination)) => Ok([source, destination]),
            (source, _) => {
                let endpoint = usize::from(source.is_some());
                sets.handle_dangling_edge(endpoint, row.cell(endpoint), drop_dangling)
            }
        };
        pairs.push(resolve_pair().with_context(|| row.describe_location())?);
    }
    Ok(pairs)
}
