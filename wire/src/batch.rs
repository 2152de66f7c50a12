//! The parameters that determine a batch, and the shape and timings of a built batch.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;

use rkyv::{Archive, Deserialize, Serialize};

use crate::{
    BatchLayout, ColumnId, EdgeAttributeSet, EdgeTypeId, NodeId, NodeTypeId, PackedIds,
    SamplingOptions, Schema, Time,
};

const INVALID_FANOUT_MESSAGE: &str = "a fanout must be a non-negative integer, or -1 for all";

/// The number of incoming edges to sample for each node.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Archive,
    Serialize,
    Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
#[serde(try_from = "i64", into = "i64")]
pub enum Fanout {
    /// Every incoming edge. It is written as `-1`.
    All,
    /// This many edges without replacement, or every edge of a node that has fewer.
    AtMost(u32),
}

impl Fanout {
    /// Returns the number of edges that are sampled from a node with `degree` incoming edges.
    pub fn get_sample_size(self, degree: u64) -> u64 {
        match self {
            Self::All => degree,
            Self::AtMost(count) => degree.min(count.into()),
        }
    }
}

impl fmt::Display for Fanout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("-1"),
            Self::AtMost(count) => count.fmt(f),
        }
    }
}

impl FromStr for Fanout {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim().parse::<i64>().map_err(|_| INVALID_FANOUT_MESSAGE)?.try_into()
    }
}

impl TryFrom<i64> for Fanout {
    type Error = &'static str;

    fn try_from(count: i64) -> Result<Self, Self::Error> {
        match count {
            -1 => Ok(Self::All),
            _ => count.try_into().map(Self::AtMost).map_err(|_| INVALID_FANOUT_MESSAGE),
        }
    }
}

impl From<Fanout> for i64 {
    fn from(fanout: Fanout) -> Self {
        match fanout {
            Fanout::All => -1,
            Fanout::AtMost(count) => count.into(),
        }
    }
}

/// The algorithm that samples neighbors.
#[derive(Clone, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum SamplingMethod {
    /// Each node samples its neighbors independently.
    #[default]
    Neighbor,
    /// LABOR: every node has one random variate, and each target takes the neighbors with the
    /// smallest variates, so that samples overlap.
    Labor {
        /// Each variate is redrawn once whenever `age` advances by 2³².
        age: u64,
    },
    /// Each node samples independently, among its neighbors that are in `blocks`.
    Block {
        /// Sorted ranges of node ids.
        blocks: Vec<Range<u64>>,
    },
}

/// The constraints that a node of a disjoint batch inherits from its seed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct NodeFilter {
    /// Edges later than this time are not sampled.
    pub time: Time,
    /// Edges from this source are excluded, like those of [`SamplerInput::excluded_pairs`].
    pub excluded_source: u64,
}

impl NodeFilter {
    /// The filter that hides no edge. No node has the id `u64::MAX`.
    pub const NONE: Self = Self { time: Time::UNLIMITED, excluded_source: u64::MAX };
}

/// The parameters of one sampling hop. With a node's id, they determine its sample on any host.
#[derive(Clone, Debug, PartialEq, Archive, Serialize, Deserialize)]
pub struct HopSamplingParams {
    /// The fanout of the edge types that have no override in `options`.
    pub fanout: Fanout,
    /// The RNG key of this hop.
    pub rng_key: u64,
    /// The sampling algorithm.
    pub method: SamplingMethod,
    /// The attributes to return for each sampled edge.
    pub edge_attribute_set: EdgeAttributeSet,
    /// The options of this hop, as [`SamplingOptions::select_hop`] returns them.
    pub options: SamplingOptions,
    /// See [`SamplerInput::excluded_pairs`].
    pub excluded_pairs: Vec<[u64; 2]>,
    /// One filter for each node to sample, or empty.
    pub node_filters: Vec<NodeFilter>,
}

impl HopSamplingParams {
    /// The parameters that return complete neighbor lists.
    pub const ALL: Self = Self::new(Fanout::All, 0);

    /// Creates the parameters of unconstrained uniform sampling, without edge attributes.
    pub const fn new(fanout: Fanout, rng_key: u64) -> Self {
        Self {
            fanout,
            rng_key,
            method: SamplingMethod::Neighbor,
            edge_attribute_set: EdgeAttributeSet::NONE,
            options: SamplingOptions::NONE,
            excluded_pairs: Vec::new(),
            node_filters: Vec::new(),
        }
    }

    /// Returns the parameters for the subset of the nodes at `node_indices`.
    pub fn select_nodes(&self, node_indices: impl Iterator<Item = usize>) -> Self {
        let filters =
            node_indices.map_while(|index| self.node_filters.get(index).copied()).collect();
        let sampling = self.method.clone();
        let rules = self.options.clone();
        let excluded = self.excluded_pairs.clone();
        Self {
            method: sampling,
            options: rules,
            excluded_pairs: excluded,
            node_filters: filters,
            ..*self
        }
    }

    /// Returns the fanout that applies to `edge_type`.
    pub fn get_fanout(&self, edge_type: EdgeTypeId) -> Fanout {
        self.options.get_fanout(edge_type, 0, self.fanout)
    }
}

/// The nodes of a batch for which a column is read.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Archive,
    Serialize,
    Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Extent {
    /// Only the seed nodes.
    Seeds,
    /// The seed nodes and every sampled node.
    AllNodes,
}

/// The parameters that all batches of a loader share.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct BatchSpec {
    /// The fanout of each hop. The first applies to the seeds.
    pub fanouts: Vec<Fanout>,
    /// The node columns to read, each with the nodes that it is read for.
    pub columns: Vec<(ColumnId, Extent)>,
    /// The attributes to return for each sampled edge.
    pub edge_attribute_set: EdgeAttributeSet,
    /// The options that apply to every hop.
    pub sampling_options: SamplingOptions,
    /// Whether a node that several hops reach appears once per hop, with that hop's sample. A
    /// seed's subgraph is then independent of the other seeds. A self-loop remains a self-loop.
    pub is_layered: bool,
    /// The model's working memory for one training step, excluding the batch.
    pub footprint: MemoryFootprint,
    /// A step whose estimated memory exceeds this is split by its seeds into micro-batches.
    pub max_step_bytes: Option<u64>,
}

impl BatchSpec {
    /// Creates a specification of uniform sampling, without edge attributes or a memory limit.
    pub fn new(fanouts: Vec<Fanout>, columns: Vec<(ColumnId, Extent)>) -> Self {
        Self {
            fanouts,
            columns,
            edge_attribute_set: EdgeAttributeSet::NONE,
            sampling_options: SamplingOptions::NONE,
            is_layered: false,
            footprint: MemoryFootprint::default(),
            max_step_bytes: None,
        }
    }

    /// Estimates the memory of a training step on a batch of `shape`. Per-type counts are ignored.
    pub fn estimate_step_bytes(&self, shape: &BatchShape, schema: &Schema) -> u64 {
        let MemoryFootprint { fixed_bytes, node_bytes, edge_bytes } = &self.footprint;
        let node_costs = shape.nodes_per_hop.iter().zip(node_bytes);
        node_costs
            .chain(shape.edges_per_hop.iter().zip(edge_bytes))
            .map(|(&count, &bytes)| bytes.saturating_mul(count.into()))
            .chain([*fixed_bytes, BatchLayout::estimate_max_bytes(self, shape, schema) as u64])
            .fold(0, u64::saturating_add)
    }
}

/// A linear model of the memory that a training step needs, as a function of the batch's shape.
#[derive(Clone, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct MemoryFootprint {
    /// Memory that is independent of the batch.
    pub fixed_bytes: u64,
    /// Bytes per seed, followed by bytes per node first reached at each hop.
    pub node_bytes: Vec<u64>,
    /// Bytes per edge of each hop.
    pub edge_bytes: Vec<u64>,
}

/// The seeds and the RNG key of one step. With a [`BatchSpec`], they determine its batch.
#[derive(Clone, Debug, PartialEq)]
pub struct SamplerInput {
    /// The nodes that sampling starts from.
    pub seeds: Vec<NodeId>,
    /// The RNG key from which all of the batch's randomness is derived.
    pub rng_key: u64,
    /// The sampling algorithm.
    pub method: SamplingMethod,
    /// One time per seed, or empty. With times, each seed has a disjoint subgraph of no later edge.
    pub times: Vec<Time>,
    /// Sorted `[destination, source]` pairs whose edges are hidden in the edge types that the
    /// [`TargetEdgeFilter`](crate::TargetEdgeFilter) covers. Edges earlier than a seed's time
    /// remain visible to that seed.
    pub excluded_pairs: Vec<[u64; 2]>,
    /// Empty, or with `times` one pair per seed, which is excluded from that seed's subgraph only.
    pub seed_pairs: Vec<[u64; 2]>,
    /// The examples that the seeds belong to. It is not sent to the store.
    pub supervision: Option<Arc<Supervision>>,
}

/// The examples behind a step's seeds, when the input is a list of edges or of nodes with times.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Supervision {
    /// The index of each example in the input list.
    pub input_indices: Vec<usize>,
    /// The time of each example, or empty.
    pub times: Vec<Time>,
    /// The positive pairs, then the negative ones. An endpoint indexes the seeds of its node type.
    pub pairs: Vec<[u32; 2]>,
    /// The index of the example that each pair belongs to.
    pub pair_example_indices: Vec<u32>,
    /// With times, the index of the example that each seed belongs to.
    pub seed_example_indices: Vec<u32>,
}

impl SamplerInput {
    /// Creates an input for neighbor sampling, without times or excluded pairs.
    pub fn new(seeds: Vec<NodeId>, rng_key: u64) -> Self {
        Self {
            seeds,
            rng_key,
            method: SamplingMethod::Neighbor,
            times: Vec::new(),
            excluded_pairs: Vec::new(),
            seed_pairs: Vec::new(),
            supervision: None,
        }
    }

    /// Returns the filter of `node` in the subgraph of the seed at `seed_index`, which has a time.
    #[inline]
    pub fn get_node_filter(&self, seed_index: usize, node: NodeId) -> NodeFilter {
        let excluded_source = match self.seed_pairs.get(seed_index) {
            Some(&[source, destination]) if source == node.0 => destination,
            Some(&[source, destination]) if destination == node.0 => source,
            _ => NodeFilter::NONE.excluded_source,
        };
        NodeFilter { time: self.times[seed_index], excluded_source }
    }
}

/// The serialized form of a [`SamplerInput`].
#[derive(Clone, Debug, PartialEq, Archive, Serialize, Deserialize)]
pub struct PackedSamplerInput {
    /// See [`SamplerInput::seeds`].
    pub seeds: PackedIds,
    /// See [`SamplerInput::rng_key`].
    pub rng_key: u64,
    /// See [`SamplerInput::method`].
    pub method: SamplingMethod,
    /// See [`SamplerInput::times`].
    pub times: Vec<Time>,
    /// See [`SamplerInput::excluded_pairs`].
    pub excluded_pairs: Vec<[u64; 2]>,
    /// See [`SamplerInput::seed_pairs`].
    pub seed_pairs: Vec<[u64; 2]>,
}

impl From<&SamplerInput> for PackedSamplerInput {
    fn from(step: &SamplerInput) -> Self {
        let SamplerInput {
            seeds,
            rng_key,
            method: sampling,
            times,
            excluded_pairs: excluded,
            seed_pairs,
            ..
        } = step.clone();
        Self {
            seeds: PackedIds::new(&seeds),
            rng_key,
            method: sampling,
            times,
            excluded_pairs: excluded,
            seed_pairs,
        }
    }
}

/// The time that a batch took, including its fraction of the work done for its prefetch window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Archive, Serialize, Deserialize)]
pub struct BuildTimings {
    /// Time spent sampling the subgraph.
    pub sampling_seconds: f32,
    /// Time spent fetching rows.
    pub fetching_seconds: f32,
    /// Wall-clock time on the builder's thread.
    pub building_seconds: f32,
    /// The part of `building_seconds` during which that thread ran on a core.
    pub cpu_seconds: f32,
}

/// The node and edge counts of a built batch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct BatchShape {
    /// The number of seeds, followed by the number of nodes first reached at each hop.
    pub nodes_per_hop: Vec<u32>,
    /// The number of edges sampled at each hop.
    pub edges_per_hop: Vec<u32>,
    /// `nodes_per_hop` for each node type. It is empty for a homogeneous graph.
    pub node_counts_by_type: Vec<Vec<u32>>,
    /// `edges_per_hop` for each edge type. It is empty for a homogeneous graph.
    pub edge_counts_by_type: Vec<Vec<u32>>,
    /// Whether each seed has a separate subgraph.
    pub is_disjoint: bool,
}

impl BatchShape {
    /// Returns `nodes_per_hop` for the nodes of `node_type`.
    pub fn get_nodes_per_hop(&self, node_type: NodeTypeId) -> &[u32] {
        self.node_counts_by_type.get(node_type.index()).unwrap_or(&self.nodes_per_hop)
    }

    /// Returns `edges_per_hop` for the edges of `edge_type`.
    pub fn get_edges_per_hop(&self, edge_type: EdgeTypeId) -> &[u32] {
        self.edge_counts_by_type.get(edge_type.index()).unwrap_or(&self.edges_per_hop)
    }

    /// Counts the nodes of `node_type` that the first `hop_count` hops expand. If `hop_count`
    /// exceeds the batch's, it counts every node of the type.
    pub fn count_expanded_nodes(&self, node_type: NodeTypeId, hop_count: usize) -> usize {
        self.get_nodes_per_hop(node_type).iter().take(hop_count).map(|&count| count as usize).sum()
    }

    /// Returns the number of hops.
    pub fn hop_count(&self) -> usize {
        self.edges_per_hop.len()
    }

    /// Counts the nodes at most `hop_count` hops from a seed. They are a prefix of the batch's
    /// nodes.
    pub fn count_nodes_within(&self, hop_count: usize) -> usize {
        self.nodes_per_hop.iter().take(hop_count + 1).map(|&count| count as usize).sum()
    }

    /// Returns the number of seeds.
    pub fn seed_count(&self) -> usize {
        self.count_nodes_within(0)
    }

    /// Returns the number of nodes of all types, including the seeds.
    pub fn node_count(&self) -> usize {
        self.count_nodes_within(self.hop_count())
    }

    /// Counts the rows of a column of `node_type` in `scope`. They belong to a prefix of its nodes.
    pub fn count_rows(&self, node_type: NodeTypeId, scope: Extent) -> usize {
        self.count_expanded_nodes(node_type, if scope == Extent::Seeds { 1 } else { usize::MAX })
    }

    /// Returns the number of nodes whose neighbors were sampled: all except the last hop's.
    pub fn target_count(&self) -> usize {
        self.hop_count().checked_sub(1).map_or(0, |hop_count| self.count_nodes_within(hop_count))
    }

    /// Returns the number of edges of all types.
    pub fn edge_count(&self) -> usize {
        self.edges_per_hop.iter().map(|&count| count as usize).sum()
    }
}
