//! The interface to the locations that a dataset can be copied from.

use std::sync::Arc;

use bpb_core::Result;

use crate::{ArrayId, Manifest};

/// A location that has a dataset's manifest and some or all of its arrays, such as a dataset
/// directory or another store.
///
/// A source need not be trusted: [`Dataset::import_array`](crate::Dataset::import_array) checks
/// each copy against the manifest.
pub trait ArraySource {
    /// Returns the manifest of the source's dataset.
    fn read_manifest(&self) -> Result<Arc<Manifest>>;

    /// Passes the payload of `array` in `partition` to `on_chunk`, in order. `manifest` must be
    /// that of the source's dataset. Fails if the source lacks the array, or if `on_chunk` fails.
    fn stream_array(
        &self,
        manifest: &Manifest,
        partition: usize,
        array: ArrayId,
        on_chunk: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()>;
}
