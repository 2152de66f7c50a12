//! Assigns edges to splits by a rule or by listed pairs, and computes their sibling splits.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use bpb_sampling::PairSplitter;
use bpb_tabular::parallel::split_range;
use bpb_wire::{EdgeTypeId, NodeTypeId, SiblingSplits, Split, SplitThresholds, TimeScale};

use super::pair_join::{JoinInput, JoinedEdge, join_pairs};
use super::relation::Relation;
use crate::input::{EdgeAttributes, EdgeList, EdgeSplit, SplitMethod, SplitRule};
use crate::spill::Workspace;

impl EdgeSplit {
    /// Creates the rule. A split by time ends where the times of `attributes` reach its fraction.
    pub(super) fn create_rule(
        self,
        attributes: &EdgeAttributes,
        scale: TimeScale,
    ) -> Result<SplitRule> {
        Ok(match self.method {
            SplitMethod::Random => SplitRule::Pair(PairSplitter::new(
                SplitThresholds::from_fractions(self.fractions),
                self.seed,
            )),
            SplitMethod::Time => SplitRule::Time(
                (attributes.times.as_ref())
                    .context(
                        "the edges have no times to split them by\n  help: pass --time-column",
                    )?
                    .find_split_times(self.fractions, scale)?,
            ),
        })
    }

    /// Fails if a split by time has no edge in a split whose fraction is above 0.
    pub(super) fn check_counts(self, relation: &Relation) -> Result<()> {
        let counts = relation.edges.layout.split_counts;
        for split in Split::ALL.into_iter().filter(|_| self.method == SplitMethod::Time) {
            ensure!(
                counts[split as usize] > 0 || self.fractions[split.index()] == 0.0,
                "splitting edge type {:?} by time leaves the {} split empty: train, valid and test have {:?} edges, because edges with equal times stay together\n  help: change --edge-split, give finer times, or split at random",
                relation.name,
                split.name(),
                &counts[1..]
            );
        }
        Ok(())
    }
}

/// Returns the lists of the relations `members`, and then those of the `listed` pairs.
fn create_inputs<'a>(
    relations: &'a [Relation],
    members: &[EdgeTypeId],
    listed: &'a [ListedPairs<'_>],
) -> Vec<JoinInput<'a>> {
    let edges = members.iter().map(|&index| &relations[index]);
    let edges = edges
        .map(|relation| JoinInput { list: &relation.edges, node_types: relation.endpoint_types });
    let listed =
        listed.iter().map(|pairs| JoinInput { list: pairs.list, node_types: pairs.node_types });
    edges.chain(listed).collect()
}

/// Pairs that the input assigns to one split.
pub struct ListedPairs<'a> {
    /// The split that the pairs belong to.
    pub split: Split,
    /// The pairs.
    pub list: &'a EdgeList,
    /// The edge type that they were listed for.
    pub edge_type: EdgeTypeId,
    /// The node types of the sources and of the destinations.
    pub node_types: [NodeTypeId; 2],
}

/// Appends an edge for each of the `listed` pairs that none of the relations `members` links.
/// Returns the number appended. The relations' rows must be attached, and have no splits.
pub fn add_listed_edges(
    relations: &mut [Relation],
    members: &[EdgeTypeId],
    listed: &[ListedPairs<'_>],
    workspace: Workspace<'_>,
) -> Result<usize> {
    let mark_missing = |edges: &[JoinedEdge], bytes: &mut [u8]| {
        bytes[0] = edges.iter().all(|edge| edge.get_list_index() >= members.len()).into();
    };
    let is_missing =
        join_pairs(&create_inputs(relations, members, listed), workspace, mark_missing)?;
    let mut offset: usize = members.iter().map(|&index| relations[index].edges.len()).sum();
    let mut added_count = 0;
    for pairs in listed {
        let relation = &mut relations[pairs.edge_type];
        for indices in split_range(0..pairs.list.len(), 1 << 16) {
            let flags = is_missing.read_range(offset + indices.start..offset + indices.end)?;
            let candidates = pairs.list.read_chunk(indices)?.pairs.into_iter().zip(flags);
            let missing = Vec::from_iter(candidates.filter(|pair| pair.1 != 0).map(|pair| pair.0));
            ensure!(
                missing.is_empty() || relation.edges.layout.row_width() == 0,
                "the {} split of edge type {:?} lists pairs that are not edges, so their times, weights or features are unknown\n  help: add them to the edges, or pass --edge-split",
                pairs.split.name(),
                relation.name
            );
            relation.edges.append(&missing)?;
            added_count += missing.len();
        }
        offset += pairs.list.len();
    }
    Ok(added_count)
}

/// Assigns each edge of the relations `members` to the last split that lists its pair, or to the
/// training split if none does.
pub fn assign_listed_splits(
    relations: &mut [Relation],
    members: &[EdgeTypeId],
    listed: &[ListedPairs<'_>],
    workspace: Workspace<'_>,
) -> Result<()> {
    let assign = |edges: &[JoinedEdge], bytes: &mut [u8]| {
        let lists =
            edges.iter().filter_map(|edge| edge.get_list_index().checked_sub(members.len()));
        bytes
            .fill(lists.map(|index| listed[index].split as u8).max().unwrap_or(Split::Train as u8));
    };
    let splits = join_pairs(&create_inputs(relations, members, listed), workspace, assign)?;
    let mut offset = 0;
    for &index in members {
        let list = &mut relations[index].edges;
        list.append_column(&splits, offset, |layout| layout.has_splits = true, workspace)?;
        offset += list.len();
    }
    Ok(())
}

/// The properties of an edge type that [`compute_sibling_splits`] uses.
struct SiblingType {
    /// The lower id of the type and its reverse.
    canonical_type: EdgeTypeId,
    has_splits: bool,
    has_times: bool,
    rule: Option<SplitRule>,
}

/// Sets the [`SiblingSplits`] of the `edges` between one pair of nodes, which are sorted by time.
fn compute_sibling_splits(types: &[SiblingType], edges: &[JoinedEdge], bytes: &mut [u8]) {
    let get_type = |edge: &JoinedEdge| &types[edge.get_list_index()];
    if edges.iter().all(|edge| get_type(edge).canonical_type == get_type(&edges[0]).canonical_type)
    {
        return;
    }
    let mut splits_by_list = BTreeMap::<usize, u8>::new();
    for edge in edges {
        *splits_by_list.entry(edge.get_list_index()).or_default() |= match get_type(edge).has_splits
        {
            true => SiblingSplits::from_split(edge.get_split()).0,
            false => SiblingSplits::HASHED.0,
        };
    }
    let mut remaining = bytes;
    for simultaneous in edges.chunk_by(|first, second| first.get_time() == second.get_time()) {
        let bytes =
            remaining.split_off_mut(..simultaneous.len()).expect("there is one byte per edge");
        for (&list_index, &splits) in splits_by_list.iter().filter(|entry| *entry.1 != 0) {
            let sibling = &types[list_index];
            let is_same_event = simultaneous.iter().any(|edge| edge.get_list_index() == list_index);
            for (edge, byte) in simultaneous.iter().zip(&mut *bytes) {
                *byte |= match sibling.rule {
                    _ if sibling.canonical_type == get_type(edge).canonical_type => 0,
                    // An edge is hidden with the held-out event that it may be a copy of. At any
                    // other time it is another event, which only its own time can hide.
                    Some(SplitRule::Time(split_times)) if get_type(edge).has_times => {
                        let split = split_times.get_split(edge.get_time());
                        match is_same_event {
                            true => SiblingSplits::from_split(split).0,
                            false => SiblingSplits::from_period(split).0,
                        }
                    }
                    _ => splits,
                };
            }
        }
    }
}

/// Adds a column of [`SiblingSplits`] to each relation that has siblings.
pub fn add_sibling_splits(relations: &mut [Relation], workspace: Workspace<'_>) -> Result<()> {
    let mut groups = BTreeMap::<[NodeTypeId; 2], Vec<EdgeTypeId>>::new();
    for (index, &Relation { endpoint_types: [source, destination], .. }) in
        EdgeTypeId::enumerate(&*relations)
    {
        groups.entry([source.min(destination), source.max(destination)]).or_default().push(index);
    }
    for members in groups.values() {
        let types = Vec::from_iter(members.iter().map(|&index| {
            let relation = &relations[index];
            SiblingType {
                canonical_type: relation.reverse.map_or(index, |reverse| reverse.min(index)),
                has_splits: relation.edges.layout.has_splits,
                has_times: relation.edges.layout.time_dtype.is_some(),
                rule: relation.split_rule,
            }
        }));
        if types.iter().all(|edge_type| edge_type.canonical_type == types[0].canonical_type) {
            continue;
        }
        let column =
            join_pairs(&create_inputs(relations, members, &[]), workspace, |edges, bytes| {
                compute_sibling_splits(&types, edges, bytes)
            })?;
        let mut offset = 0;
        for &index in members {
            let list = &mut relations[index].edges;
            list.append_column(
                &column,
                offset,
                |layout| layout.has_sibling_splits = true,
                workspace,
            )?;
            offset += list.len();
        }
    }
    Ok(())
}
