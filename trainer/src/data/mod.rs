//! Converts what the store provides into a model's tensors: features, labels and batches.

mod builder;
mod features;
mod labels;
mod links;

pub(crate) use builder::build_batch_adjacency;
pub use builder::{DegreeSource, InputBuilder};
pub use features::{
    Features, STRUCTURAL_WIDTH, compute_structural_features, read_feature_schema, read_graph_types,
};
pub use labels::Labels;
pub use links::PairEmbeddings;
