//! The enums among the batch options. `FromStr` and `Display` use the flags' spellings.

use std::fmt;
use std::str::FromStr;

use bpb_wire::StoreId;
use serde::{Deserialize, Serialize};

use super::flag_value::{impl_with_from_str, parse_variant};
use crate::Rank;

/// How an epoch's seeds are divided into batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BatchingMode {
    /// Batches have equal sampled sizes, and `batch_size` seeds on average.
    Balanced,
    /// Batches have `batch_size` seeds.
    Count,
}

/// The order in which an epoch visits its seeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SeedOrder {
    /// The seeds are shuffled.
    Random,
    /// Nearby seeds are batched together, so that fewer rows are read from disk or from peers.
    Proximity,
    /// The seeds keep the caller's input order. No flag value selects it.
    #[serde(skip_deserializing)]
    Given,
}

/// The neighbor sampling algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SamplerKind {
    /// Each node samples its neighbors independently.
    #[serde(alias = "neighbour")]
    Neighbor,
    /// Nodes tend to sample the same neighbors (LABOR), so batches are smaller.
    Labor,
    /// Seeds and neighbors all come from a few node id ranges, which are read sequentially.
    Block,
}

/// How edge times constrain sampling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TemporalStrategy {
    /// Samples uniformly from the edges up to the seed's time.
    Uniform,
    /// Takes the latest edges up to the seed's time.
    #[serde(alias = "last")]
    Latest,
    /// Ignores times, so that later edges are sampled too.
    Off,
}

/// How negative samples are generated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NegativeMode {
    /// A negative sample is a link's source with a random destination.
    Triplet,
    /// A negative sample is two random nodes.
    Binary,
}

/// Implements `FromStr` and `Display` with the serde names of an enum's variants.
macro_rules! impl_text_form {
    ($($name:ty),*) => {$(
        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                parse_variant(text)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }

        impl_with_from_str!($name);
    )*};
}

impl_text_form!(BatchingMode, SeedOrder, SamplerKind, TemporalStrategy, NegativeMode);

/// Selects the store on this host that builds the batches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StoreChoice {
    /// The first store that runs on this host, if any.
    #[default]
    Auto,
    /// Like `Auto`, but prefers the stores whose seeds are assigned to this rank.
    PreferredByRank(Rank),
    /// No store: this process builds the batches.
    None,
    /// The store with this id, which must run on this host.
    Store(StoreId),
}

impl FromStr for StoreChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "none" => Ok(Self::None),
            id => id
                .parse()
                .map(|id| Self::Store(StoreId(id)))
                .map_err(|_| "expected a store id, auto or none"),
        }
    }
}

impl fmt::Display for StoreChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto | Self::PreferredByRank(_) => f.write_str("auto"),
            Self::None => f.write_str("none"),
            Self::Store(id) => id.0.fmt(f),
        }
    }
}

impl_with_from_str!(StoreChoice);
