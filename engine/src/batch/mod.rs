//! Building batches in slots, and prefetching their data in windows of several steps.

mod builder;
mod context;
mod lookahead;
mod slot;
mod window;
mod writer;

pub use builder::BatchBuilder;
pub use context::BatchContext;
pub use lookahead::{Lookahead, MAX_OPEN_WINDOWS};
pub use slot::{PinFn, PinGuard, Slot};
