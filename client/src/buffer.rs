//! The buffers that batches are built in, and the leases that return them to the loader.

use std::sync::Arc;

use bpb_engine::{BatchBuilder, Slot};
use bpb_wire::{BatchLayout, BatchShape, BatchSpec, BuildTimings, SamplerInput, Schema};
use crossbeam_channel::Sender;

use crate::Result;
use crate::local::{LocalSession, LocalStores};

/// A slot, with the session through which a local store fills it.
pub(crate) struct BatchBuffer {
    /// Shared memory if a local store builds the batches, and private memory otherwise.
    pub slot: Slot,
    session: LocalSession,
}

impl BatchBuffer {
    /// Creates an empty private buffer that is not connected to a store.
    pub fn new() -> Result<Self> {
        Ok(Self { slot: Slot::new_private()?, session: LocalSession::default() })
    }

    /// Builds the batch of `step`, starting at index `first_seed` of its seeds. It uses one of
    /// `stores` if one is available, and `builder` otherwise.
    pub fn build_batch(
        &mut self,
        stores: &LocalStores,
        schema: &Schema,
        builder: &mut BatchBuilder,
        spec: &BatchSpec,
        step: &SamplerInput,
        first_seed: usize,
    ) -> Result<(BatchShape, BuildTimings)> {
        if let Some(descriptor) = self.session.ensure_connected(stores)? {
            self.slot = Slot::attach(descriptor)?;
        }
        if let Some((shape, timings)) =
            self.session.try_request(stores, |store| store.build_batch(spec, step, first_seed))?
        {
            self.slot.reserve(BatchLayout::new(spec, &shape, schema).total_bytes)?;
            return Ok((shape, timings));
        }
        // Replace the shared slot: a store that was only suspended could resume writing to it.
        if self.slot.descriptor().is_some() {
            self.slot = Slot::new_private()?;
        }
        builder.build_batch(spec, step, first_seed, &mut self.slot)
    }
}

/// A batch's exclusive use of a buffer. Dropping the lease sends the buffer to `return_sender`.
pub(crate) struct Lease {
    buffer: Option<BatchBuffer>,
    /// Returns the process's fork count. Without it, the buffer is always reused.
    get_fork_count: Option<fn() -> u64>,
    initial_fork_count: Option<u64>,
    /// The channel that receives the buffer when the lease is dropped.
    pub return_sender: Sender<BatchBuffer>,
    /// Set when the batch is delivered. Its reference count tells the loader that it is still held.
    pub held_token: Option<Arc<()>>,
}

impl Lease {
    /// Leases `buffer`. If `get_fork_count` changes during the lease, a shared slot is replaced.
    pub fn new(
        buffer: BatchBuffer,
        return_sender: Sender<BatchBuffer>,
        get_fork_count: Option<fn() -> u64>,
    ) -> Self {
        Self {
            buffer: Some(buffer),
            get_fork_count,
            initial_fork_count: get_fork_count.map(|get_count| get_count()),
            return_sender,
            held_token: None,
        }
    }

    /// Returns the leased slot.
    pub fn slot(&self) -> &Slot {
        &self.buffer.as_ref().expect("the buffer is present until the lease is dropped").slot
    }

    /// Returns the leased slot for writing.
    pub fn slot_mut(&mut self) -> &mut Slot {
        &mut self.buffer.as_mut().expect("the buffer is present until the lease is dropped").slot
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(buffer) = &mut self.buffer {
            buffer.slot.mark_released();
        }
        let is_retired = self.slot().descriptor().is_some()
            && self.initial_fork_count != self.get_fork_count.map(|get_count| get_count());
        if let Some(buffer) = if is_retired { BatchBuffer::new().ok() } else { self.buffer.take() }
        {
            // If the receiver is gone, the failed send frees the buffer.
            let _ = self.return_sender.send(buffer);
        }
    }
}
