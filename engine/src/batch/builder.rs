//! The batch builder that stores, clients and embedded engines all use.

use std::sync::Arc;
use std::time::Instant;

use bpb_core::{Error, Result, require};
use bpb_sampling::{
    MicroBatchSplitter, SampledSubgraph, Subgraph, SubgraphSampler, TopologySource,
};
use bpb_wire::{BatchLayout, BatchShape, BatchSpec, BuildTimings, ColumnId, SamplerInput};
use rustix::time::{ClockId, clock_gettime};

use super::context::SMALL_BATCH_BYTES;
use super::writer::BatchWriter;
use super::{BatchContext, Slot};
use crate::FeatureSource;
use crate::memory_pool::{MemoryCategory, MemoryReservation};
use crate::remote::{RemoteHopContext, RemoteReadContext};
use crate::routing::{HopContext, ReadContext, RoutingSource};

/// Builds batches on one thread, reusing its working memory.
pub struct BatchBuilder {
    context: Arc<BatchContext>,
    sampler: SubgraphSampler,
    subgraph: Subgraph,
    /// The step that `subgraph` belongs to, while it has micro-batches left to build.
    unfinished_step: Option<(BatchSpec, SamplerInput)>,
    splitter: MicroBatchSplitter,
    writer: BatchWriter,
    /// Covers the working memory. If `None`, neither that nor the slots count against the budget.
    reservation: Option<MemoryReservation>,
}

impl BatchBuilder {
    /// Creates a builder whose working memory and slots count against the budget of `context`.
    pub fn new(context: Arc<BatchContext>) -> Result<Self> {
        Ok(Self {
            reservation: Some(context.memory_pool.reserve(MemoryCategory::Batches, 0)?),
            ..Self::new_unbudgeted(context)?
        })
    }

    /// Creates a builder outside the budget, for batches whose memory the caller owns.
    pub fn new_unbudgeted(context: Arc<BatchContext>) -> Result<Self> {
        Ok(Self {
            sampler: SubgraphSampler::new()?,
            context,
            subgraph: Subgraph::default(),
            unfinished_step: None,
            splitter: MicroBatchSplitter::default(),
            writer: BatchWriter::default(),
            reservation: None,
        })
    }

    /// Returns whether the next micro-batch of `step` can be built without sampling again.
    pub fn has_sampled(&self, spec: &BatchSpec, step: &SamplerInput) -> bool {
        self.unfinished_step
            .as_ref()
            .is_some_and(|unfinished| (&unfinished.0, &unfinished.1) == (spec, step))
    }

    /// Uses `subgraph` for `step` instead of sampling it.
    pub fn set_subgraph(
        &mut self,
        spec: &BatchSpec,
        step: &SamplerInput,
        subgraph: SampledSubgraph,
    ) {
        self.subgraph = subgraph.into();
        self.unfinished_step = Some((spec.clone(), step.clone()));
    }

    /// Samples the subgraph of `step` into `self.subgraph`.
    fn sample_subgraph(&mut self, spec: &BatchSpec, step: &SamplerInput) -> Result<()> {
        let Self { context, sampler, subgraph, reservation, unfinished_step, .. } = self;
        *unfinished_step = None;
        let source = &*context.source;
        let remote = RemoteHopContext {
            lists: None,
            columns: &select_piggybacked_columns(source, spec, step),
        };
        let hop_context = HopContext { read_ahead: None, remote };
        subgraph.reset(&step.seeds, !step.times.is_empty());
        let mut hop_reservations = Vec::new();
        for _ in &spec.fanouts {
            let params = subgraph.build_next_hop_params(spec, step);
            if reservation.is_some() {
                hop_reservations
                    .extend(context.reserve_complete_lists(sampler, subgraph, &params)?);
            }
            sampler.expand_frontier(source, subgraph, spec, &params, hop_context)?;
        }
        Ok(())
    }

    /// Builds a batch in `slot`, laid out by [`BatchLayout`]. It contains the seeds of `step` from
    /// `first_seed` on, or as many as the memory limit of `spec` allows.
    ///
    /// The bytes depend only on the dataset and the arguments: a prefetch window that contains
    /// `step` affects only the latency. Fails if the arguments are invalid, the budget or the limit
    /// is too small, or a read fails.
    pub fn build_batch(
        &mut self,
        spec: &BatchSpec,
        step: &SamplerInput,
        first_seed: usize,
        slot: &mut Slot,
    ) -> Result<(BatchShape, BuildTimings)> {
        let context = self.context.clone();
        let source = &*context.source;
        let started = Instant::now();
        let start_cpu_seconds = read_thread_cpu_seconds();
        source.validator().check_spec(spec)?;
        source.validator().check_step(step)?;
        require(first_seed < step.seeds.len().max(1), || {
            format!("the step has no seed {first_seed}: its seed count is {}", step.seeds.len())
        })?;
        let window = context.windows.find_step(spec, step);
        let (full_subgraph, read_ahead) = match &window {
            Some((window, position)) => (&window.subgraphs[*position], window.read_ahead.as_ref()),
            None => {
                if !self.has_sampled(spec, step) {
                    self.sample_subgraph(spec, step)?;
                }
                (&self.subgraph, None)
            }
        };

        let schema = source.schema();
        let max_bytes = spec.max_step_bytes.unwrap_or(u64::MAX);
        let fits = |shape: &BatchShape| {
            spec.max_step_bytes.is_none() || spec.estimate_step_bytes(shape, schema) <= max_bytes
        };
        let subgraph = if first_seed == 0 && (fits(&full_subgraph.shape) || step.seeds.is_empty()) {
            full_subgraph
        } else {
            if let Err(shape) = self.splitter.split_next(full_subgraph, first_seed, fits) {
                return Err(Error::SeedTooLarge {
                    seed: source.read_user_ids(&step.seeds[first_seed..][..1])?[0].to_string(),
                    needed: spec.estimate_step_bytes(&shape, schema),
                    limit: max_bytes,
                });
            }
            &self.splitter.micro_batch
        };
        let sampling_seconds = started.elapsed().as_secs_f32();

        let shape = self.writer.group_by_type(subgraph, schema);
        let layout = BatchLayout::new(spec, &shape, schema);
        if let Some(reservation) = &mut self.reservation {
            reservation.grow_to(
                self.sampler.memory_bytes()
                    + self.subgraph.memory_bytes()
                    + self.splitter.memory_bytes()
                    + self.writer.memory_bytes(),
            )?;
            slot.reserve_budget(&context.memory_pool, layout.total_bytes)?;
        }
        let output = slot.reserve(layout.total_bytes)?;
        self.writer.write_batch(subgraph, spec, schema, &layout, output);
        let remote = RemoteReadContext { caches_fetched_rows: source.caches_remote_rows() };
        for (&(column, scope), range) in spec.columns.iter().zip(layout.columns) {
            let (node_type, _) = schema.get_node_column(column).expect("the spec was checked");
            source.gather_rows(
                column,
                &self.writer.get_nodes(subgraph, node_type)[..shape.count_rows(node_type, scope)],
                ReadContext { read_ahead, remote },
                &mut output[range],
            )?;
        }

        let building_seconds = started.elapsed().as_secs_f32();
        let cpu_seconds = (read_thread_cpu_seconds() - start_cpu_seconds) as f32;
        let mut timings = BuildTimings {
            sampling_seconds,
            fetching_seconds: building_seconds - sampling_seconds,
            building_seconds,
            cpu_seconds,
        };
        let is_finished = first_seed + subgraph.shape.seed_count() == step.seeds.len();
        match &window {
            Some((window, position)) if is_finished => {
                window.mark_built(*position);
                timings.sampling_seconds += window.seconds_per_step[0];
                timings.fetching_seconds += window.seconds_per_step[1];
            }
            Some(_) => {}
            None => self.unfinished_step = (!is_finished).then(|| (spec.clone(), step.clone())),
        }
        context.metrics.record_batch(started.elapsed());
        Ok((shape, timings))
    }
}

/// Returns the columns whose rows peers should send with the sampled lists. That saves one round
/// trip per column but sends some rows twice, so it is used only for a client's small batches.
fn select_piggybacked_columns(
    source: &RoutingSource,
    spec: &BatchSpec,
    step: &SamplerInput,
) -> Vec<ColumnId> {
    let columns = spec.columns.iter().map(|&(column, _)| column);
    let row_bytes: usize =
        columns.clone().map(|column| source.validator().get_row_bytes(column).unwrap_or(0)).sum();
    let bytes = (spec.fanouts.iter().enumerate()).fold(
        (step.seeds.len() * row_bytes) as u64,
        |bytes, (hop, &fanout)| {
            bytes.saturating_mul(spec.sampling_options.compute_max_edges_per_node(
                source.schema(),
                hop,
                fanout,
            ))
        },
    );
    columns.filter(|_| source.caches_remote_rows() && bytes <= SMALL_BATCH_BYTES).collect()
}

/// Returns the CPU time of the calling thread.
fn read_thread_cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}
