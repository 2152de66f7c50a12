//! The memory and the scratch space that one pass of inference may use.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bpb_client::Rank;
use bpb_engine::memory_pool::read_available_memory;
use serde::{Deserialize, Serialize};

use super::table::Table;
use crate::ops::layout::get_row_bytes;
use crate::torch::Buffer;

/// The default budget's fraction of the available memory. The rest caches scratch files.
const DEFAULT_FRACTION: f64 = 0.6;
/// The chunks, the read window and the evaluation scores each get one of this many parts.
const BUDGET_PARTS: u64 = 16;
const RESERVED_PARTS: u64 = 3;
/// The fraction of the remainder that tables may keep in memory.
const TABLE_FRACTION: f64 = 0.75;
/// The limits of a chunk that passes through a layer's dense operations, and of one disk read.
const MAX_CHUNK_BYTES: u64 = 8 << 20;
const MAX_WINDOW_BYTES: u64 = 64 << 20;
/// The number of copies of a chunk's widest rows that exist at once.
const CHUNK_COPIES: u64 = 6;

/// The resources of evaluation and prediction.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct InferenceConfig {
    /// The memory limit. The default is 60% of the available memory, shared by the host's ranks.
    pub memory_bytes: Option<u64>,
    /// The directory that tables spill to.
    pub scratch_directory: Option<PathBuf>,
}

/// Tracks the memory of one pass.
pub struct InferenceBudget {
    budget_bytes: u64,
    scratch_directory: PathBuf,
    /// The memory that cannot spill, and that of the tables that are currently in memory.
    fixed_bytes: u64,
    table_bytes: u64,
    spilled_bytes: u64,
}

impl InferenceBudget {
    /// Creates a budget. Unless `config` has a scratch directory, it is `default_directory`, or
    /// else the system's.
    pub fn new(config: &InferenceConfig, default_directory: Option<PathBuf>) -> Self {
        let get_default_bytes = || {
            // If memory is scarce, the buffers of training's steps are worth reclaiming.
            Buffer::release_idle_regions(read_available_memory() / BUDGET_PARTS);
            (read_available_memory() as f64 * DEFAULT_FRACTION) as u64
                / Rank::read_local_rank().count as u64
        };
        // `/tmp` is often in memory.
        let get_system_directory =
            || std::env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from);
        Self {
            budget_bytes: config.memory_bytes.unwrap_or_else(get_default_bytes),
            scratch_directory: config
                .scratch_directory
                .clone()
                .or(default_directory)
                .unwrap_or_else(get_system_directory),
            fixed_bytes: 0,
            table_bytes: 0,
            spilled_bytes: 0,
        }
    }

    /// Returns the bytes of the tables that have been created on disk.
    pub fn spilled_bytes(&self) -> u64 {
        self.spilled_bytes
    }

    /// Returns the directory of the scratch files.
    pub fn scratch_directory(&self) -> &Path {
        &self.scratch_directory
    }

    fn get_part_bytes(&self) -> u64 {
        self.budget_bytes / BUDGET_PARTS
    }

    /// Returns the memory for the evaluation scores of all splits.
    pub(crate) fn get_score_bytes(&self) -> u64 {
        self.get_part_bytes()
    }

    /// Returns the number of rows of `width` values in a chunk.
    pub(super) fn get_chunk_rows(&self, width: usize) -> usize {
        ((self.get_part_bytes() / CHUNK_COPIES).min(MAX_CHUNK_BYTES) / get_row_bytes(width)).max(1)
            as usize
    }

    /// Returns the most that is read from a spilled table at a time.
    pub(super) fn get_window_bytes(&self) -> u64 {
        self.get_part_bytes().min(MAX_WINDOW_BYTES)
    }

    /// Returns what remains besides the tables, the chunks, the window and the evaluation scores.
    pub(super) fn get_free_bytes(&self) -> u64 {
        (self.get_part_bytes() * (BUDGET_PARTS - RESERVED_PARTS))
            .saturating_sub(self.fixed_bytes + self.table_bytes)
    }

    /// Reserves `fixed_bytes` that cannot spill, and fails if they exceed half of the budget.
    pub(super) fn reserve_fixed(&mut self, fixed_bytes: u64) -> Result<()> {
        self.fixed_bytes = fixed_bytes;
        let required_bytes = 2 * fixed_bytes;
        ensure!(
            required_bytes <= self.budget_bytes,
            "inference needs at least {}MiB, and has {}MiB\n  help: raise --inference-memory, or lower --dram",
            required_bytes.div_ceil(1 << 20),
            self.budget_bytes >> 20
        );
        Ok(())
    }

    /// Creates a table, in memory if it fits and otherwise on disk.
    pub(super) fn create_table(&mut self, row_count: usize, width: usize) -> Result<Table> {
        let bytes = row_count as u64 * get_row_bytes(width);
        let limit_bytes = TABLE_FRACTION * (self.get_free_bytes() + self.table_bytes) as f64;
        if (self.table_bytes + bytes) as f64 <= limit_bytes {
            self.table_bytes += bytes;
            return Table::new(row_count, width, None);
        }
        self.spilled_bytes += bytes;
        Table::new(row_count, width, Some(&self.scratch_directory))
    }

    /// Drops `table`, which [`Self::create_table`] returned.
    pub(super) fn release_table(&mut self, table: Table) {
        self.table_bytes -= table.memory_bytes();
    }

    /// Returns large idle buffers to the system. Small ones are kept, since fresh pages are slow.
    pub(super) fn release_idle_buffers(&self) {
        Buffer::release_idle_regions(self.get_part_bytes());
    }
}
