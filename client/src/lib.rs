//! Opens a BPB dataset or cluster and loads batches from it, without libtorch.
//!
//! A [`Graph`] is the open dataset or cluster. A [`Plan`] divides seeds into the steps of each
//! epoch, and a [`Loader`] builds each step's [`Batch`] on background threads. [`BatchOptions`]
//! can configure all three.
//!
//! ```no_run
//! use bpb_client::{Graph, Loader, Plan, Prefetch, StoreChoice};
//! use bpb_wire::{BatchSpec, Extent, Fanout, Role, Split};
//!
//! let graph = Graph::open("dataset".as_ref(), StoreChoice::Auto)?;
//! let (features, _) = graph.column(Role::Features)?;
//! let fanouts = vec![Fanout::AtMost(15), Fanout::AtMost(10)];
//! let spec = BatchSpec::new(fanouts, vec![(features, Extent::AllNodes)]);
//! let plan = Plan::new(graph.split(Split::Train)?, 1024, 0)?;
//! for batch in Loader::new(&graph, spec, plan.epoch(0), Prefetch::with_threads(4))? {
//!     let batch = batch?;
//!     let rows: &[f32] = batch.column(0);
//!     println!("{} nodes, {} values", batch.nodes().len(), rows.len());
//! }
//! # Ok::<(), bpb_client::Error>(())
//! ```

mod batch;
mod buffer;
mod config;
mod graph;
mod links;
mod loader;
mod local;
mod meter;
mod plan;
mod prefetch;
mod profile;
mod rank;
mod spec;
mod threads;
mod widen;

pub use batch::{Batch, BatchColumn, PreparedData};
pub use bpb_engine::{Error, Result};
pub use bpb_wire::{SamplerInput, Supervision};
pub use config::{
    BatchOptions, BatchingMode, NegativeMode, OptionError, SamplerKind, SeedOrder, StoreChoice,
    TemporalStrategy,
};
pub use graph::{DataSource, Graph};
pub use links::ItemSet;
pub use loader::{Loader, LoaderHooks};
pub use meter::{
    BatchSizeStats, MicroBatch, ThroughputMeter, ThroughputReport, WARM_UP_STEPS, read_peak_rss_mb,
};
pub use plan::{EdgeExclusion, NegativeSamplingOptions, Plan, PrefixCostEstimator, StepIterator};
pub use prefetch::Prefetch;
pub use profile::{Profile, StageTimings, Stopwatch};
pub use rank::{MAX_RANKS, Rank};
pub use spec::{build_spec, build_workload, find_kept_types};
pub use threads::{
    CoreLimiter, CorePermit, init_thread_pool, resolve_builder_count, resolve_thread_count,
};
pub use widen::convert_rows_to_f32;
