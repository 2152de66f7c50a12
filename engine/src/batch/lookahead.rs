//! Prefetch windows: sampling several future batches together, so that each of their uncached rows
//! is read once, and each of their remote rows is fetched once (Ginex: superbatch).
//!
//! Longer windows deduplicate more, so a window is as long as its memory allows. The next window is
//! prepared while the batches of the previous one are built.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use bpb_core::Result;
use bpb_sampling::{Subgraph, SubgraphSampler, TopologySource};
use bpb_wire::{BatchSpec, ColumnId, NodeId, SamplerInput};
use parking_lot::Mutex;

use super::BatchContext;
use super::context::SMALL_BATCH_BYTES;
use super::window::PrefetchWindow;
use crate::memory_pool::{MemoryCategory, MemoryReservation};
use crate::remote::{RemoteGraph, RemoteHopContext, RowPinGuard};
use crate::routing::HopContext;
use crate::storage::{ReadAheadBuffer, Shard, TieredStorage};

/// The maximum number of windows that one loader has open.
pub const MAX_OPEN_WINDOWS: usize = 2;
/// The fraction of its memory that a window is sized to use. Batch sizes vary, and the next window
/// must be able to finish preparing while this one is still in use.
const TARGET_UTILIZATION: f64 = 0.85;

/// Prepares and owns the prefetch windows of one loader.
pub struct Lookahead {
    context: Arc<BatchContext>,
    windows: VecDeque<Arc<PrefetchWindow>>,
    /// For each window, the pins on its remote rows.
    pin_guards: VecDeque<Vec<RowPinGuard>>,
    samplers: Vec<SubgraphSampler>,
    reservation: MemoryReservation,
    /// The length of the next window.
    next_step_count: usize,
    /// Whether the last window's batches were small enough for round trips to dominate.
    has_small_batches: bool,
}

impl Lookahead {
    /// Registers a loader with `context`. Its windows are sampled on `thread_count` threads.
    pub fn new(context: Arc<BatchContext>, thread_count: usize) -> Result<Self> {
        let samplers =
            (0..thread_count.max(1)).map(|_| SubgraphSampler::new()).collect::<Result<_>>()?;
        let reservation = context.memory_pool.reserve(MemoryCategory::Batches, 0)?;
        context.windows.loader_count.fetch_add(1, Ordering::Relaxed);
        Ok(Self {
            context,
            windows: VecDeque::new(),
            pin_guards: VecDeque::new(),
            samplers,
            reservation,
            next_step_count: 1,
            has_small_batches: true,
        })
    }

    /// Returns whether another window would save time. With a row cache, it saves only round trips.
    pub fn is_beneficial(&self) -> bool {
        self.context.source.benefits_from_prefetch()
            || self.context.source.caches_remote_rows() && self.has_small_batches
    }

    /// Returns the length of the window after one of `step_count` steps. `headroom` is the capacity
    /// of that window's scarcest memory divided by its use. The length at most doubles, so that the
    /// first batches arrive early and no window delays them.
    pub fn compute_next_length(step_count: usize, headroom: f64) -> usize {
        ((TARGET_UTILIZATION * headroom * step_count as f64 + 0.25) as usize)
            .clamp(1, 2 * step_count)
    }

    /// Prepares a window for a prefix of `upcoming`, and returns the prefix's length. If
    /// [`MAX_OPEN_WINDOWS`] are open, the oldest is closed, so its batches should have been built.
    pub fn prepare_window(&mut self, spec: &BatchSpec, upcoming: &[SamplerInput]) -> Result<usize> {
        let context = self.context.clone();
        let source = &*context.source;
        if upcoming.is_empty() || !self.is_beneficial() {
            return Ok(upcoming.len());
        }
        let steps = &upcoming[..upcoming.len().min(self.next_step_count)];
        source.validator().check_spec(spec)?;
        steps.iter().try_for_each(|step| source.validator().check_step(step))?;
        self.windows.drain(..self.windows.len().saturating_sub(MAX_OPEN_WINDOWS - 1));
        let loader_count = context.windows.loader_count.load(Ordering::Relaxed);
        let window_budget_bytes =
            context.windows.subgraph_bytes / (MAX_OPEN_WINDOWS as u64 * loader_count);
        let subgraph_reservation = context.windows.reserve_up_to(window_budget_bytes);
        let tiered =
            source.get_tiered_shard().filter(|(_, storage)| storage.buffer_pool.capacity_pages > 0);
        // Only free memory and this loader's own is counted on: another loader may be paused.
        let allocated_pages: usize = self
            .windows
            .iter()
            .flat_map(|window| &window.read_ahead)
            .map(ReadAheadBuffer::count_allocated_pages)
            .sum();
        let max_pages = tiered.map_or(0, |(_, storage)| {
            (allocated_pages + storage.buffer_pool.count_free_pages())
                .min(storage.buffer_pool.capacity_pages / loader_count as usize)
        });

        let started = Instant::now();
        let subgraphs = self.sample_subgraphs(spec, steps, max_pages)?;
        let sampling_time = started.elapsed();
        let sampled_bytes: u64 = subgraphs.iter().map(Subgraph::memory_bytes).sum();
        let excess_reservation = context.memory_pool.reserve(
            MemoryCategory::Batches,
            sampled_bytes.saturating_sub(subgraph_reservation.bytes),
        )?;
        let mut headroom = window_budget_bytes as f64 / sampled_bytes as f64;

        // Rows that do not fit are read or fetched when their batch is built.
        let mut uncached_pages = vec![Vec::new(); steps.len()];
        let mut remote_nodes = Vec::new();
        for &(column, scope) in &spec.columns {
            let mut requested = Vec::new();
            for (subgraph, uncached_pages) in subgraphs.iter().zip(&mut uncached_pages) {
                let nodes = &subgraph.get_column_nodes(source.schema(), column, scope);
                let locations = source.locate_rows(column, nodes);
                uncached_pages.extend(tiered.iter().flat_map(|(shard, storage)| {
                    shard.list_uncached_row_pages(storage, column, &locations.rows)
                }));
                requested.extend(
                    locations.remote_positions.iter().map(|&position| nodes[position as usize]),
                );
            }
            remote_nodes.push((column, requested));
        }
        let get_column_bytes = |(column, nodes): &(_, Vec<_>)| {
            Ok(source.validator().get_row_bytes(*column)? * nodes.len())
        };
        self.has_small_batches = remote_nodes.iter().map(get_column_bytes).sum::<Result<usize>>()?
            as u64
            <= SMALL_BATCH_BYTES * steps.len() as u64;
        if let Some(remote_graph) = source.remote().filter(|remote| remote.row_buffer.capacity > 0)
        {
            headroom = headroom.min(self.fetch_remote_rows(remote_graph, remote_nodes)?);
        }
        let mut read_ahead = None;
        if let Some((_, storage)) = tiered {
            let (buffer, uncached_page_count) = storage.read_ahead(&uncached_pages, max_pages)?;
            headroom = headroom.min(
                max_pages as f64
                    / (uncached_page_count
                        + steps.len() * storage.buffer_pool.max_unused_pages_per_step() / 2)
                        as f64,
            );
            read_ahead = Some(buffer);
        }

        self.next_step_count = Self::compute_next_length(steps.len(), headroom);
        let window = Arc::new(PrefetchWindow {
            spec: spec.clone(),
            steps: steps.into(),
            subgraphs,
            read_ahead,
            seconds_per_step: [sampling_time, started.elapsed() - sampling_time]
                .map(|time| time.as_secs_f32() / steps.len() as f32),
            is_built: Mutex::new(vec![false; steps.len()]),
            _subgraph_reservation: subgraph_reservation,
            _excess_reservation: excess_reservation,
        });
        context.windows.register_window(&window);
        self.windows.push_back(window);
        Ok(steps.len())
    }

    /// Pins the `requested` rows of each column in the row buffer, and fetches the missing ones.
    /// Returns the buffer's capacity divided by the rows that all open windows need.
    fn fetch_remote_rows(
        &mut self,
        remote: &RemoteGraph,
        mut requested: Vec<(ColumnId, Vec<NodeId>)>,
    ) -> Result<f64> {
        let row_buffer = &remote.row_buffer;
        let mut max_row_count = 0;
        let mut guards = Vec::from_iter(requested.iter_mut().map(|(column, nodes)| {
            nodes.sort_unstable();
            nodes.dedup();
            row_buffer.pin_rows(*column, nodes)
        }));
        self.pin_guards.drain(..self.pin_guards.len().saturating_sub(MAX_OPEN_WINDOWS - 1));
        for ((column, mut nodes), guard) in requested.into_iter().zip(&mut guards) {
            let pinned_count = row_buffer.count_pinned_rows(column);
            max_row_count = max_row_count.max(pinned_count + nodes.len());
            nodes.truncate(row_buffer.capacity - pinned_count);
            remote.fetch_rows(column, &nodes, |positions, rows| {
                row_buffer.insert_rows(
                    column,
                    positions.iter().map(|&position| nodes[position as usize]),
                    rows,
                    Some(guard),
                );
            })?;
        }
        self.pin_guards.push_back(guards);
        Ok(row_buffer.capacity as f64 / max_row_count as f64)
    }

    /// Samples all `steps` one hop at a time, so that their uncached lists are read together, and
    /// each peer gets one request per hop for their remote lists.
    fn sample_subgraphs(
        &mut self,
        spec: &BatchSpec,
        steps: &[SamplerInput],
        max_pages: usize,
    ) -> Result<Vec<Subgraph>> {
        let mut subgraphs = Vec::from_iter(steps.iter().map(|_| Subgraph::default()));
        for (subgraph, step) in subgraphs.iter_mut().zip(steps) {
            subgraph.reset(&step.seeds, !step.times.is_empty());
        }
        let context = &*self.context;
        let source = &*context.source;
        let chunk_size = steps.len().div_ceil(self.samplers.len());
        for _ in &spec.fanouts {
            let hop_params = Vec::from_iter(
                subgraphs
                    .iter()
                    .zip(steps)
                    .map(|(subgraph, step)| subgraph.build_next_hop_params(spec, step)),
            );
            let frontiers =
                Vec::from_iter(subgraphs.iter().map(Subgraph::frontier).zip(&hop_params));
            let remote_lists = &source.fetch_remote_lists(&frontiers)?;
            let read_lists_ahead = |(shard, storage): (&Shard, &TieredStorage)| {
                let uncached_pages = frontiers.iter().flat_map(|(nodes, params)| {
                    shard.list_uncached_adjacency_pages(storage, nodes, params)
                });
                storage
                    .read_ahead(&[uncached_pages.collect()], max_pages)
                    .map(|(read_ahead, _)| read_ahead)
            };
            let read_ahead = source.get_tiered_shard().map(read_lists_ahead).transpose()?;
            let read_ahead = read_ahead.as_ref();
            let sample_chunk = |(first, (subgraphs, sampler)): (
                usize,
                (&mut [Subgraph], &mut SubgraphSampler),
            )| {
                (first..).zip(subgraphs).try_for_each(|(index, subgraph)| {
                    let remote = RemoteHopContext { lists: remote_lists.get(index), columns: &[] };
                    let params = &hop_params[index];
                    let _reservation = context.reserve_complete_lists(sampler, subgraph, params)?;
                    sampler.expand_frontier(
                        source,
                        subgraph,
                        spec,
                        params,
                        HopContext { read_ahead, remote },
                    )?;
                    subgraph.shrink_to_fit();
                    Ok(())
                })
            };
            // These threads may block on the disk, so they do not use the shared compute pool.
            let mut chunks = (0..)
                .step_by(chunk_size)
                .zip(subgraphs.chunks_mut(chunk_size).zip(&mut self.samplers));
            std::thread::scope(|scope| {
                let first_chunk = chunks.next().expect("there is a step");
                let threads =
                    Vec::from_iter(chunks.map(|chunk| scope.spawn(move || sample_chunk(chunk))));
                threads.into_iter().fold(sample_chunk(first_chunk), |result, thread| {
                    result.and(thread.join().expect("sampling does not panic"))
                })
            })?;
            self.reservation
                .grow_to(self.samplers.iter().map(SubgraphSampler::memory_bytes).sum())?;
        }
        Ok(subgraphs)
    }
}

impl Drop for Lookahead {
    fn drop(&mut self) {
        self.context.windows.loader_count.fetch_sub(1, Ordering::Relaxed);
    }
}
