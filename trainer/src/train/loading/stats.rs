//! What a run reports of its device pipeline.

use bpb_gpu::runtime::Counters;
use bpb_gpu::{GraphCache, LoaderStats};

use crate::summary::DeviceLoaderStats;

/// Combines the sizes of `cache` with the loader's `stats` and the training thread's `counters`.
pub fn summarize_stats(
    cache: &GraphCache,
    stats: LoaderStats,
    counters: Counters,
) -> DeviceLoaderStats {
    let divide =
        |dividend: u64, divisor: u64| (1e4 * dividend as f64 / divisor.max(1) as f64).round() / 1e4;
    DeviceLoaderStats {
        row_cache_mb: divide(cache.row_bytes(), 1 << 20),
        list_cache_mb: divide(cache.list_bytes(), 1 << 20),
        pinned_mb: divide(cache.pinned_bytes(), 1 << 20),
        row_hit_rate: divide(stats.row_count - stats.staged_row_count, stats.row_count),
        list_hit_rate: divide(stats.cached_list_count, stats.list_count),
        device_fraction: divide(stats.device_step_count, stats.step_count),
        staged_mb_per_step: divide(
            stats.staged_row_count * cache.row_stride(),
            stats.step_count << 20,
        ),
        overflows: stats.overflow_count,
        launches: counters.launches,
        allocations: counters.allocations,
        synchronizations: counters.synchronizations,
    }
}
