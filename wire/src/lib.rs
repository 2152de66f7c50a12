//! The types that BPB's processes exchange: ids, the schema, requests, replies and their framing.
//!
//! This crate performs no I/O.

mod batch;
pub mod frame;
mod ids;
mod layout;
pub mod limits;
mod records;
mod sampling_options;
mod schema;
mod stats;
mod time;
mod types;
mod visibility;

pub use batch::*;
pub use ids::{ArchivedPackedIds, ColumnId, EdgeTypeId, NodeId, NodeTypeId, PackedIds, StoreId};
pub use layout::{BatchLayout, EdgeLayout, NodeLayout};
pub use records::*;
pub use sampling_options::*;
pub use schema::*;
pub use stats::{ReadCounts, StoreStats, TrafficStats};
pub use time::{Time, TimeScale, TimeUnit, TimeValue};
pub use visibility::{SiblingSplits, SplitThresholds, TargetEdgeFilter};

#[cfg(target_endian = "big")]
compile_error!("BPB reads little-endian rows in place");
