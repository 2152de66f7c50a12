//! Requests and replies. A change to one of them, or to a type that it contains, requires a new
//! [`crate::frame::PROTOCOL_VERSION`].

use rkyv::{Archive, Deserialize, Serialize};

use crate::{
    BatchShape, BatchSpec, BuildTimings, ColumnId, HopSamplingParams, PackedIds,
    PackedSamplerInput, StoreId, StoreStats,
};

/// The first request on a connection. It identifies the store that the client expects to reach.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct HandshakeRequest {
    /// The id of the expected store.
    pub store: StoreId,
    /// The content hash of the expected dataset.
    pub dataset_id: String,
    /// A hash of the placement's generation and of the assignment of partitions to stores.
    pub placement_hash: [u8; 32],
}

/// How a trainer on a store's host connects to it. Only clients with a cluster key receive it.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct LocalEndpoint {
    /// The name of a Unix socket in the abstract namespace.
    pub socket_name: String,
    /// The token that [`Request::Attach`] must present.
    pub secret: [u8; 32],
    /// Whether the store reads from disk or from peers, and so benefits from [`Request::Prefetch`].
    pub uses_prefetch: bool,
    /// The progress of the store's start-up.
    pub stage: StartupStage,
}

/// The progress of a store's start-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum StartupStage {
    /// The store is loading its partitions, and serves only files.
    Loading,
    /// The store serves its partitions, but builds no batch until it has its boundary replicas.
    Replicating,
    /// The store serves every request.
    Ready,
}

/// A message from a client or a peer to a store.
#[derive(Clone, Debug, PartialEq, Archive, Serialize, Deserialize)]
pub enum Request {
    /// Opens a QUIC connection. Answered by [`Reply::Handshake`].
    Handshake(HandshakeRequest),
    /// Reads the dataset's manifest. Answered by [`Reply::Manifest`].
    Manifest,
    /// Samples neighbors, or with [`HopSamplingParams::ALL`] reads complete neighbor lists.
    /// Answered by [`Reply::AdjacencyLists`] for each hop in turn.
    Sample {
        /// The nodes to sample, in groups that share their parameters.
        hops: Vec<(PackedIds, HopSamplingParams)>,
        /// Unless this is empty, [`Reply::Found`] then lists the nodes and sampled neighbors that
        /// the store has, and [`Reply::Rows`] returns each of these columns for them.
        columns: Vec<ColumnId>,
    },
    /// Reads rows of a fixed-width column. Answered by [`Reply::Rows`].
    Rows {
        /// The nodes whose rows are read.
        nodes: PackedIds,
        /// The column to read.
        column: ColumnId,
    },
    /// Reads values of a text column. Answered by [`Reply::Texts`].
    Texts {
        /// The nodes whose values are read.
        nodes: PackedIds,
        /// The column to read.
        column: ColumnId,
    },
    /// Finds the store's nodes whose row equals `value`. Answered by [`Reply::Found`].
    Find {
        /// The column to search.
        column: ColumnId,
        /// The bytes of the row to search for.
        value: Vec<u8>,
    },
    /// Opens a local connection. Answered by [`Reply::Attached`].
    Attach {
        /// The token from [`LocalEndpoint::secret`].
        secret: [u8; 32],
    },
    /// Builds a batch, on a local connection only. Answered by [`Reply::Built`].
    Build {
        /// The loader's batch parameters.
        spec: Box<BatchSpec>,
        /// The step whose batch is built.
        step: Box<PackedSamplerInput>,
        /// The index of the first seed of the micro-batch, or 0 for the first or only one.
        first_seed: u32,
    },
    /// Submits upcoming steps, on a local connection only. Answered by [`Reply::Prefetched`].
    Prefetch {
        /// The loader's batch parameters.
        spec: Box<BatchSpec>,
        /// The steps that will be built next.
        steps: Vec<PackedSamplerInput>,
    },
    /// Reads the store's statistics. Answered by [`Reply::Stats`].
    Stats,
    /// Computes the probability that one hop reaches each neighbor of `nodes`. Answered by
    /// [`Reply::LogMissProbabilities`].
    PropagateProbabilities {
        /// The nodes that the hop may start from.
        nodes: PackedIds,
        /// The probability that the hop starts from each of `nodes`.
        probabilities: Vec<f32>,
        /// The parameters of the hop.
        params: Box<HopSamplingParams>,
    },
    /// Reads the payload of an array file. Answered by [`Reply::Rows`].
    File {
        /// The partition that the array belongs to.
        partition: u32,
        /// The index of the array among all arrays of a partition.
        array: u32,
    },
}

/// A store's response to a [`Request`].
#[derive(Clone, Debug, PartialEq, Archive, Serialize, Deserialize)]
pub enum Reply {
    /// The handshake succeeded.
    Handshake(LocalEndpoint),
    /// The text of the manifest file.
    Manifest(String),
    /// A chunk of sampled lists. It repeats until every count, neighbor and attribute has been
    /// sent.
    AdjacencyLists {
        /// The length of each node's list.
        counts: Vec<u32>,
        /// The concatenated lists.
        neighbors: PackedIds,
        /// The requested attributes, in the layout that [`crate::EdgeAttributeSet`] describes.
        edge_attributes: PackedIds,
    },
    /// A chunk of raw rows follows the frame. It repeats until every row has been sent.
    Rows {
        /// The size of the chunk.
        bytes: u64,
    },
    /// The text value of each requested node.
    Texts(Vec<String>),
    /// A chunk of node ids. It repeats until `is_last`.
    Found {
        /// The nodes of this chunk.
        nodes: PackedIds,
        /// Whether this is the final chunk.
        is_last: bool,
    },
    /// One byte follows the frame, and carries the file descriptor of the connection's slot.
    Attached,
    /// Sent periodically during a build, so that a slow store is distinguishable from a stopped
    /// one.
    Heartbeat,
    /// The batch is in the slot.
    Built(BatchShape, BuildTimings),
    /// The new prefetch window consists of this many of the first submitted steps.
    Prefetched(u32),
    /// The store's statistics.
    Stats(Box<StoreStats>),
    /// The request failed permanently, for this reason.
    Rejected(String),
    /// The request failed for this reason, which is transient or specific to this store.
    Unavailable(String),
    /// A chunk of propagated probabilities. It repeats until `is_last`.
    LogMissProbabilities {
        /// The nodes that the hop may reach. A node may appear in several chunks.
        nodes: PackedIds,
        /// For each node, `-ln` of the probability that it is not reached. A node's values are
        /// summed.
        values: Vec<f32>,
        /// Whether this is the final chunk.
        is_last: bool,
    },
}
