//! What every crate of the engine uses: the error type, and memory primitives.

mod error;
pub mod memory;
mod transport_error;

pub use error::{Error, PathContext, Result, require};
pub use transport_error::{IDLE_TIMEOUT, TransportError};
