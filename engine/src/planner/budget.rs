//! Dividing the budget: the memory reserved for remote access, and the number of batch slots.

use bpb_format::Manifest;
use bpb_wire::Schema;

use crate::config::Settings;
use crate::remote::RemoteRowBuffer;

/// Network buffers get the budget divided by this, up to [`MAX_NETWORK_BYTES`].
const NETWORK_DIVISOR: u64 = 32;
const MAX_NETWORK_BYTES: u64 = 256 << 20;
/// A store buffers remote rows only while a window needs them. In a client they are the only cache.
const STORE_ROW_BUFFER_DIVISOR: u64 = 8;
const MAX_STORE_ROW_BUFFER_BYTES: u64 = 128 << 20;
const CLIENT_ROW_BUFFER_DIVISOR: u64 = 4;
/// The windows' subgraphs get at most the budget divided by this, whatever the row buffer's size.
const SUBGRAPH_DIVISOR: u64 = 8;
/// A client prefetches only windows of small batches.
const CLIENT_SUBGRAPH_BYTES: u64 = 32 << 20;
/// Optional slots take at most the available memory divided by this. The cache keeps the rest.
const SLOT_MEMORY_DIVISOR: u64 = 2;
/// The batch size and count that [`estimate_demand`] assumes, since batches are measured later.
const TYPICAL_SLOT_BYTES: u64 = 256 << 20;
const TYPICAL_SLOT_COUNT: usize = 4;

/// What an engine decided about [`crate::Workload::slots`] when it was opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotPlan {
    /// The caller required an exact slot count, or the budget holds the maximum of its range.
    AsRequested,
    /// The budget holds only this many slots, which is below the maximum of the range.
    Limited(usize),
    /// The workload has no slot count, or the engine has no local data to estimate a batch from.
    Unplanned,
}

/// Returns how many slots of `slot_bytes` fit in `available_bytes` without starving the cache.
pub(crate) fn count_affordable_slots(available_bytes: u64, slot_bytes: u64) -> usize {
    (available_bytes / SLOT_MEMORY_DIVISOR / slot_bytes.max(1)) as usize
}

/// Returns the memory that an engine with `data_bytes` of `manifest` could use with an unlimited
/// budget.
pub(crate) fn estimate_demand(data_bytes: u64, manifest: &Manifest, settings: &Settings) -> u64 {
    let Some(workload) = &settings.workload else { return 0 };
    let slot_count = workload.slots.as_ref().map_or(TYPICAL_SLOT_COUNT, |range| *range.end());
    let slot_bytes = manifest.total_bytes().min(TYPICAL_SLOT_BYTES);
    data_bytes.saturating_add(slot_bytes.saturating_mul(slot_count as u64))
}

/// The memory that an engine with peers reserves for the network and for remote rows.
#[derive(Clone, Copy, Debug, Default)]
pub struct RemoteMemoryBudget {
    /// Memory for packets and replies in flight.
    pub network_bytes: u64,
    /// Memory for rows fetched from other stores.
    pub row_buffer_bytes: u64,
    /// The number of nodes whose rows fit in `row_buffer_bytes`.
    pub row_buffer_capacity: usize,
    /// Memory for the subgraphs that are sampled ahead to find those rows.
    pub subgraph_bytes: u64,
}

impl RemoteMemoryBudget {
    /// Divides `budget_bytes`. `row_buffer_bytes` overrides the default size of the row buffer.
    /// `local_node_count` is `Some` for a store and `None` for a client.
    pub fn new(
        budget_bytes: u64,
        row_buffer_bytes: Option<u64>,
        schema: &Schema,
        local_node_count: Option<u64>,
    ) -> Self {
        let default_bytes = match local_node_count {
            Some(_) => (budget_bytes / STORE_ROW_BUFFER_DIVISOR).min(MAX_STORE_ROW_BUFFER_BYTES),
            None => budget_bytes / CLIENT_ROW_BUFFER_DIVISOR,
        };
        let node_bytes = RemoteRowBuffer::compute_bytes_per_node(schema);
        // A window that nearly fills the row buffer shortens the next one, hence the factor 2.
        let row_buffer_capacity = (row_buffer_bytes.unwrap_or(default_bytes) / node_bytes)
            .min(2 * (schema.node_count() - local_node_count.unwrap_or(0)))
            .min(u32::MAX.into());
        let row_buffer_bytes = row_buffer_capacity * node_bytes;
        Self {
            network_bytes: Self::compute_network_bytes(budget_bytes),
            row_buffer_bytes,
            row_buffer_capacity: row_buffer_capacity as usize,
            subgraph_bytes: local_node_count
                .map_or(CLIENT_SUBGRAPH_BYTES, |_| u64::MAX)
                .min(row_buffer_bytes)
                .min(budget_bytes / SUBGRAPH_DIVISOR),
        }
    }

    /// Returns the part of `budget_bytes` that is reserved for network buffers.
    pub(crate) fn compute_network_bytes(budget_bytes: u64) -> u64 {
        (budget_bytes / NETWORK_DIVISOR).min(MAX_NETWORK_BYTES)
    }

    /// Returns the sum of all parts.
    pub fn total_bytes(&self) -> u64 {
        self.network_bytes + self.row_buffer_bytes + self.subgraph_bytes
    }
}
