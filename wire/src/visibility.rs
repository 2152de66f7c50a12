//! Which edges are hidden from a batch because their pair of nodes is held out.
//!
//! Two edge types are siblings if they join the same two node types, in either direction, and
//! neither is the other's reverse.

use rkyv::{Archive, Deserialize, Serialize};

use crate::{EdgeTypeId, Schema, Split};

/// For a split by a 32-bit hash of the node pair: the exclusive upper bound of each split's hashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct SplitThresholds(pub [u64; 3]);

impl SplitThresholds {
    /// The thresholds for an edge type that was ingested without a split.
    pub const DEFAULT: Self = Self::from_fractions([0.85, 0.05, 0.1]);

    /// Creates the thresholds from the fractions of training, validation and test pairs.
    pub const fn from_fractions([train, valid, test]: [f64; 3]) -> Self {
        const fn scale(fraction: f64) -> u64 {
            (fraction * (1u64 << 32) as f64).round() as u64
        }
        Self([scale(train), scale(train + valid), scale(train + valid + test)])
    }
}

/// The edge type whose links are predicted, and which of its splits a batch may see. Pairs of the
/// other splits are hidden in its reverse and in its siblings too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct TargetEdgeFilter {
    /// The target edge type. `None` hides the held-out pairs of every type that has a split.
    pub edge_type: Option<EdgeTypeId>,
    /// A mask of the edges that may be sampled: bit `s` for split `s`, and bit 0 for no split.
    pub visible_splits: u8,
    /// The split of a type without a stored split. With `None`, such a type holds out nothing.
    pub hashed_split: Option<SplitThresholds>,
}

impl TargetEdgeFilter {
    /// The value of `visible_splits` that hides no split.
    pub const ALL_SPLITS: u8 = 0b1111;

    /// Creates a filter for the target `edge_type` in which every split is visible.
    pub fn unrestricted(edge_type: EdgeTypeId) -> Self {
        Self {
            edge_type: Some(edge_type),
            visible_splits: Self::ALL_SPLITS,
            hashed_split: Some(SplitThresholds::DEFAULT),
        }
    }

    /// Creates the filter for predicting the edges of `edge_type` that are in `split`.
    pub fn for_prediction(edge_type: EdgeTypeId, split: Split) -> Self {
        Self { visible_splits: Self::get_visible_splits(split), ..Self::unrestricted(edge_type) }
    }

    /// Returns the value of `visible_splits` for predicting the edges of `split`.
    pub fn get_visible_splits(split: Split) -> u8 {
        1 << Split::Train as u8 | u8::from(split == Split::Test) << Split::Valid as u8
    }

    /// Parses `name` as `visible_splits`: "train", "valid" (which includes "train") or "all".
    pub fn parse_visible_splits(name: &str) -> Result<u8, String> {
        match name {
            "train" => Ok(Self::get_visible_splits(Split::Valid)),
            "valid" => Ok(Self::get_visible_splits(Split::Test)),
            "all" => Ok(Self::ALL_SPLITS),
            _ => Err(format!("expected train, valid or all, not {name:?}")),
        }
    }

    /// Returns whether `edge_type` is a target type or its reverse.
    pub fn is_target(self, schema: &Schema, edge_type: EdgeTypeId) -> bool {
        self.edge_type.is_none_or(|target| {
            edge_type == target || schema.edge_types[target].reverse == Some(edge_type)
        })
    }

    /// Returns whether `edge_type` may be a sibling of a target type.
    pub fn is_sibling(self, schema: &Schema, edge_type: EdgeTypeId) -> bool {
        self.edge_type.is_none_or(|target| schema.are_siblings(target, edge_type))
    }
}

/// A value of [`Role::SiblingSplits`](crate::Role::SiblingSplits): the splits that an edge's pair
/// of nodes has in the siblings of its type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SiblingSplits(pub u8);

impl SiblingSplits {
    /// The flag for a pair that has an edge in a sibling without a stored split.
    pub const HASHED: Self = Self(1 << Split::Train as u8);

    /// Returns the flag for a pair with an edge of `split` in a sibling. Training sets no bit.
    pub fn from_split(split: u8) -> Self {
        Self(1 << split & !Self::HASHED.0)
    }

    /// Returns the flag for an edge whose time is in `split` and whose pair is held out by a
    /// sibling that is split by time. A seed's time makes it redundant, because it hides every
    /// later edge.
    pub fn from_period(split: u8) -> Self {
        Self(Self::from_split(split).0 << 4)
    }

    /// Returns the bits that hide an edge when only `visible_splits` may be sampled.
    pub fn get_hiding_bits(visible_splits: u8, has_seed_time: bool) -> u8 {
        let hidden = !visible_splits & TargetEdgeFilter::ALL_SPLITS & !Self::HASHED.0;
        if has_seed_time { hidden } else { hidden | hidden << 4 }
    }
}

impl Schema {
    /// Returns whether the edge types `first` and `second` are siblings.
    pub fn are_siblings(&self, first: EdgeTypeId, second: EdgeTypeId) -> bool {
        let get_node_types = |edge_type: EdgeTypeId| {
            let edges = &self.edge_types[edge_type];
            (edges.source.min(edges.destination), edges.source.max(edges.destination))
        };
        first != second
            && self.edge_types[first].reverse != Some(second)
            && get_node_types(first) == get_node_types(second)
    }
}
