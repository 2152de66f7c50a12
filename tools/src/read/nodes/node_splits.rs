//! The split of each node.

use anyhow::{Context, Result, bail};
use bpb_sampling::random::{fold_in, shuffle};
use bpb_tabular::cell::{Cell, is_missing_marker};
use bpb_tabular::names;
use bpb_wire::Split;

use crate::input::Labels;
use crate::read::node_set::NodeSet;
use crate::read::options::SplitFractions;
use crate::read::split_names::get_split_names;

/// Each node's [`Split`] as `u8`, or 0 for none. It grows as nodes are assigned.
#[derive(Clone, Default)]
pub struct NodeSplits(Vec<u8>);

impl NodeSplits {
    /// Returns whether no node has been assigned.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Assigns `node` of `nodes` to `split`. Fails if it is already in another split.
    pub fn assign_node(&mut self, nodes: &NodeSet, node: usize, split: Split) -> Result<()> {
        let splits = &mut self.0;
        splits.resize(splits.len().max(node + 1), 0);
        if let Some(other) =
            Split::ALL.into_iter().find(|&other| other != split && other as u8 == splits[node])
        {
            let id = nodes.ids().get_text(node);
            bail!(
                "node {} is in both the {} and the {} split",
                Cell::from_text(&id),
                other.name(),
                split.name()
            );
        }
        splits[node] = split as u8;
        Ok(())
    }

    /// Returns the split of each of `node_count` nodes, or `None` if no node has been assigned.
    pub fn finish(mut self, node_count: usize) -> Option<Vec<u8>> {
        (!self.is_empty()).then(|| {
            self.0.resize(node_count, 0);
            self.0
        })
    }
}

/// Returns a random `Split` as `u8`, or 0, for each node. If `labels` has one class per node,
/// only labelled nodes are assigned.
pub fn assign_random_splits(
    fractions: SplitFractions,
    node_count: usize,
    labels: Option<&Labels>,
    seed: u64,
) -> Vec<u8> {
    let is_labelled = |&node: &u32| !matches!(labels, Some(Labels::MultiClass { classes, .. }) if classes[node as usize] < 0);
    let mut candidates = Vec::from_iter((0..node_count as u32).filter(is_labelled));
    shuffle(&mut candidates, fold_in(seed, 0));
    let mut splits = vec![0; node_count];
    let mut cumulative_fraction = 0.0;
    let mut start = 0;
    for split in Split::ALL {
        cumulative_fraction += fractions.0[split.index()];
        let end =
            candidates.len().min((cumulative_fraction * candidates.len() as f64).round() as usize);
        for &node in candidates[start..end].iter() {
            splits[node as usize] = split as u8;
        }
        start = end;
    }
    splits
}

/// The encoding of a column that assigns nodes to splits.
#[derive(Clone, Copy)]
pub enum SplitColumn {
    /// A boolean mask for one split.
    Mask(Split),
    /// Split names such as `train`, `val` and `test`.
    Names,
}

impl SplitColumn {
    /// Returns the split that `cell` selects, if any. Fails for a value that is invalid in this
    /// column.
    pub fn parse_cell(self, cell: Cell<'_>) -> Result<Option<Split>> {
        let help = "\n  help: if this is not a split column, pass --ignore-columns";
        match (self, cell) {
            (_, Cell::Missing) => Ok(None),
            (Self::Mask(split), _) => Ok(cell
                .parse_bool()
                .with_context(|| {
                    format!(
                        "the {} mask contains {cell}; expected true or false{help}",
                        split.name()
                    )
                })?
                .then_some(split)),
            (Self::Names, Cell::Text(text)) if is_missing_marker(text) => Ok(None),
            (Self::Names, _) => {
                let is_named = |&split: &Split| matches!(cell, Cell::Text(text) if names::matches_name(text, get_split_names(split)));
                Ok(Some(Split::ALL.into_iter().find(is_named).with_context(|| {
                    format!("the split {cell} is not train, valid or test{help}")
                })?))
            }
        }
    }
}
