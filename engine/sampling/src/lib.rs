//! Neighbor sampling: the RNG, the samplers of one list, and the sampling of a batch's subgraph.
//!
//! This crate does not know where a graph is stored. It reads one through [`TopologySource`].

mod adjacency_lists;
mod constrained;
mod cost_estimator;
mod labor;
mod list_sampler;
mod micro_batch;
pub mod random;
mod relabel;
mod source;
mod split;
mod subgraph;
mod subgraph_sampler;
mod uniform;
mod validation;
mod visibility;

pub use adjacency_lists::AdjacencyLists;
pub use constrained::{ConstrainedSampler, NeighborListView};
pub use cost_estimator::{BITS_PER_NODE, BatchCostEstimator};
pub use list_sampler::ListSampler;
pub use micro_batch::MicroBatchSplitter;
pub use relabel::MAX_RELABELING_BYTES_PER_EDGE;
pub use source::{TopologySource, create_batch_size_error};
pub use split::PairSplitter;
pub use subgraph::{SampledSubgraph, Subgraph, build_hop_params};
pub use subgraph_sampler::SubgraphSampler;
pub use uniform::UniformSampler;
pub use validation::RequestValidator;
