//! Limits on the size of the input. Anything larger is rejected with an error.

/// The maximum number of nodes of all types. The sampler packs an id and an index into 64 bits.
pub const MAX_NODES: u64 = (1 << 40) - 1;
/// The maximum number of node types.
pub const MAX_NODE_TYPES: usize = 60;
/// The maximum number of edge types.
pub const MAX_EDGE_TYPES: usize = 1024;
/// The maximum number of partitions of a dataset.
pub const MAX_PARTITIONS: usize = 1024;
/// The maximum number of values in one row of a column.
pub const MAX_COLUMN_WIDTH: usize = 1 << 18;
/// The maximum number of classes of a label column.
pub const MAX_CLASSES: u32 = 1 << 18;
/// The maximum size of one text value, such as a user's id.
pub const MAX_TEXT_BYTES: usize = 4096;
/// The maximum number of hops of a batch.
pub const MAX_HOPS: usize = 16;
/// The maximum number of columns of a batch.
pub const MAX_BATCH_COLUMNS: usize = 512;
/// The maximum number of nodes plus edges of a batch, since libtorch indexes them with 32 bits.
pub const MAX_BATCH_ITEMS: usize = i32::MAX as usize;
/// The maximum number of nodes in one request, and so of seeds in a batch that a store builds.
pub const MAX_REQUEST_NODES: usize = 1 << 20;
/// The maximum number of id ranges in a step of the block sampler.
pub const MAX_BLOCKS: usize = 64;
/// The maximum number of steps that a loader submits for prefetching at once.
pub const MAX_WINDOW_STEPS: usize = 128;
/// The maximum number of nodes in one request for text, whose reply must fit in a frame.
pub const MAX_TEXT_NODES: usize = 4096;
/// The maximum size of a frame's body.
pub const MAX_FRAME_BYTES: usize = 32 << 20;
