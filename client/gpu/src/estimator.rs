//! Balanced planning on the device, where measuring a step takes a fraction of training on it.
#![allow(unsafe_code)]

use std::sync::Arc;

use bpb_client::{Plan, Result};
use bpb_sampling::BITS_PER_NODE;
use bpb_wire::SamplerInput;
use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

use crate::runtime::{Address, Buffer, CapturedGraph, PinnedBuffer};
use crate::sampler::{ITEMS_PER_THREAD, LastHop, StandaloneSampler, Table};
use crate::{Capacity, GraphCache, Subgraph, WorkloadProfiler};

crate::kernels! { crate::PROGRAM:
    CLEAR_ESTIMATE = bpb_clear_estimate(Estimate);
    FIND_FIRST_SEEDS = bpb_find_first_seeds(Estimate);
    COUNT_NODES_BY_SEED = bpb_count_nodes_by_seed(Estimate);
    PUBLISH_ESTIMATE = bpb_publish_estimate(Estimate);
}

/// The planner measures more seeds than it keeps, so its buffers are this much larger than a
/// batch's.
const CAPACITY_FACTOR: f64 = 1.25;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Estimate {
    subgraph: Subgraph,
    table: Table,
    hop_count: u64,
    graph_node_count: u64,
    bits_per_node: u64,
    seed_indices: Address,
    new_node_counts: Address,
    response: Address,
}

/// Estimates prefix costs on the device. The costs equal those of the engine's
/// `BatchCostEstimator`, so the plan does not depend on the device.
pub struct CostEstimator {
    sampler: StandaloneSampler,
    new_node_counts: Buffer,
    response: PinnedBuffer<u32>,
    graph: Option<CapturedGraph>,
}

impl CostEstimator {
    /// Returns the maximum device memory that [`Self::attach`] allocates for the plan of
    /// `profiler`.
    pub fn get_max_bytes(profiler: &WorkloadProfiler<'_>) -> usize {
        profiler.plan.cost_spec().map_or(0, |spec| {
            let schema = profiler.graph.schema();
            let bound = Capacity::get_upper_bound(schema, spec, profiler.plan.max_seed_count());
            StandaloneSampler::measure_bytes(schema, spec, LastHop::Estimated, &bound)
                + 4 * bound.nodes[0]
        })
    }

    /// Returns the plan of `profiler`, with its costs estimated on the device if it is balanced and
    /// `cache` holds every list. The plan must sample uniformly.
    pub fn attach(profiler: &WorkloadProfiler<'_>, cache: &Arc<GraphCache>) -> Result<Plan> {
        let plan = profiler.plan.clone();
        let Some(spec) = plan.cost_spec().filter(|_| cache.lists.index.is_complete()) else {
            return Ok(plan);
        };
        let bound = Capacity::get_upper_bound(profiler.graph.schema(), spec, plan.max_seed_count());
        let capacity = profiler.estimate_capacity().scale(CAPACITY_FACTOR).intersection(&bound);
        let new_node_counts = Buffer::new(&cache.device, 4 * bound.nodes[0])?;
        let response = PinnedBuffer::new(&cache.device, bound.nodes[0])?;
        let sampler = StandaloneSampler::new(
            profiler.graph,
            cache.clone(),
            spec.clone(),
            LastHop::Estimated,
            capacity,
            bound,
        )?;
        let estimator = Mutex::new(Self { sampler, new_node_counts, response, graph: None });
        Ok(plan.with_cost_estimator(Arc::new(move |step| {
            estimator.lock().estimate_prefix_costs(step)
        })))
    }

    fn capture_graph(&self) -> Result<CapturedGraph> {
        let StandaloneSampler {
            stream, graph, cache, sampler, subgraph, mailbox, capacity, ..
        } = &self.sampler;
        let arguments = Estimate {
            subgraph: *subgraph,
            table: sampler.table,
            hop_count: sampler.hop_count() as u64,
            graph_node_count: graph.schema().node_count(),
            bits_per_node: BITS_PER_NODE as u64,
            seed_indices: sampler.seed_indices,
            new_node_counts: self.new_node_counts.address(),
            response: self.response.address(),
        };
        let table_threads = sampler.table.length as usize / ITEMS_PER_THREAD;
        // SAFETY: `self` owns the memory, and drops the graph whenever that is reallocated.
        stream.capture(|| unsafe {
            sampler.enqueue_seeds(stream, subgraph, mailbox)?;
            for hop in 0..sampler.hop_count() {
                sampler.enqueue_hop(stream, subgraph, cache.lists.get_lists(), &[], hop)?;
            }
            stream.launch(&CLEAR_ESTIMATE, table_threads, &arguments)?;
            stream.launch(&FIND_FIRST_SEEDS, capacity.edges[sampler.hop_count()], &arguments)?;
            stream.launch(&COUNT_NODES_BY_SEED, table_threads, &arguments)?;
            stream.launch(&PUBLISH_ESTIMATE, capacity.nodes[0], &arguments)?;
            mailbox.publish_counts(stream, subgraph)
        })
    }

    /// Entry `k` counts the distinct nodes that the first `k + 1` seeds of `step` reach.
    fn estimate_prefix_costs(&mut self, step: &SamplerInput) -> Result<Vec<u64>> {
        self.sampler.graph.engine().check_step(step)?;
        if step.seeds.len() > self.response.len() {
            let device = &self.sampler.cache.device;
            self.graph = None;
            self.new_node_counts = Buffer::new(device, 4 * step.seeds.len())?;
            self.response = PinnedBuffer::new(device, step.seeds.len())?;
        }
        let mut overflow = self.sampler.find_seed_overflow(step);
        loop {
            if let Some(required) = overflow {
                self.graph = None;
                self.sampler.grow(&required)?;
            }
            if self.graph.is_none() {
                self.graph = Some(self.capture_graph()?);
            }
            self.sampler.mailbox.write_step(step);
            // SAFETY: the graph was captured with the current memory, and the seeds fit.
            unsafe {
                self.sampler
                    .stream
                    .launch_graph(self.graph.as_ref().expect("the graph was captured above"))
            }?;
            self.sampler.stream.synchronize()?;
            overflow =
                self.sampler.capacity.find_overflow(&self.sampler.mailbox.read_response())?;
            if overflow.is_none() {
                let accumulate = |total: &mut u64, &count: &u32| {
                    *total += u64::from(count);
                    Some(*total)
                };
                return Ok(self.response[..step.seeds.len()].iter().scan(0, accumulate).collect());
            }
        }
    }
}
