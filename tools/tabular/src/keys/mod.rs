//! Detects the columns that hold ids: one key column, or a pair of source and destination columns.

mod endpoints;
mod id_column;

pub use endpoints::EndpointColumnFinder;
pub use id_column::{IdColumnFinder, build_missing_id_error};
