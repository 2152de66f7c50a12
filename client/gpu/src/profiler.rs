//! A plan's first batches, sampled on the host to size the device's buffers and caches.

use std::time::Instant;

use bpb_client::{
    Batch, BatchOptions, Graph, Loader, Plan, Prefetch, Result, build_spec, resolve_builder_count,
};
use bpb_sampling::{AdjacencyLists, build_hop_params};
use bpb_wire::limits::MAX_REQUEST_NODES;
use bpb_wire::{BatchSpec, ColumnId, NodeId, SamplerInput};

use crate::Capacity;

const PROFILED_STEP_COUNT: usize = 8;

/// The first batches of a plan, sampled on the host. Its size estimates depend only on the plan, so
/// a resumed run gets the same buffer sizes.
pub struct WorkloadProfiler<'a> {
    pub(crate) graph: &'a Graph,
    pub(crate) options: &'a BatchOptions,
    pub(crate) plan: &'a Plan,
    spec: BatchSpec,
    batches: Vec<Batch>,
}

impl<'a> WorkloadProfiler<'a> {
    /// Samples the first `PROFILED_STEP_COUNT` steps of `plan`, without columns.
    pub fn run(graph: &'a Graph, options: &'a BatchOptions, plan: &'a Plan) -> Result<Self> {
        let spec =
            BatchSpec { max_step_bytes: None, ..build_spec(graph.schema(), options, Vec::new())? };
        let prefetch =
            Prefetch::with_threads(resolve_builder_count(options.threads).min(PROFILED_STEP_COUNT));
        let steps = plan.iter_steps().take(PROFILED_STEP_COUNT);
        let batches = Loader::new(graph, spec.clone(), steps, prefetch)?.collect::<Result<_>>()?;
        Ok(Self { graph, options, plan, spec, batches })
    }

    /// Returns the lengths of a batch with the maximum seed count and no duplicate neighbors.
    pub fn get_upper_bound(&self) -> Capacity {
        Capacity::get_upper_bound(self.graph.schema(), &self.spec, self.plan.max_seed_count())
    }

    /// Returns lengths that the plan's batches rarely exceed, if every row is staged.
    pub fn estimate_capacity(&self) -> Capacity {
        self.estimate_capacity_with(|_| true)
    }

    /// Like [`Self::estimate_capacity`], if only the rows that satisfy `is_staged` are staged.
    pub(crate) fn estimate_capacity_with(&self, is_staged: impl Fn(NodeId) -> bool) -> Capacity {
        let measure = |batch: &Batch| {
            let staged_rows = batch.nodes().iter().filter(|&&node| is_staged(node)).count();
            Capacity { staged_rows, ..Capacity::from_shape(batch.shape()) }
        };
        let samples = Vec::from_iter(self.batches.iter().map(measure));
        Capacity::estimate_from_samples(&samples).intersection(&self.get_upper_bound())
    }

    /// Returns the seconds that one host thread takes to fetch a node's rows of `columns`.
    pub(crate) fn measure_row_seconds(&self, columns: &[ColumnId]) -> Result<f64> {
        let nodes = self.batches[0].nodes();
        let nodes = &nodes[..nodes.len().min(MAX_REQUEST_NODES)];
        let mut seconds = 0.0;
        for &column in columns {
            // Filling the buffer keeps its page faults out of the measurement.
            let mut rows = vec![1u8; nodes.len() * self.graph.get_row_bytes(column)?];
            let start = Instant::now();
            self.graph.read_rows_into(column, nodes, &mut rows)?;
            seconds += start.elapsed().as_secs_f64();
        }
        Ok(seconds / nodes.len().max(1) as f64)
    }

    /// Returns the seconds that one host thread takes to sample an adjacency list.
    pub(crate) fn measure_list_seconds(&self) -> Result<f64> {
        let batch = &self.batches[0];
        let nodes = &batch.nodes()[..batch.shape().target_count()];
        let hop_params = build_hop_params(
            &self.spec,
            &SamplerInput::new(Vec::new(), 0),
            self.spec.fanouts.len() - 1,
        );
        let start = Instant::now();
        self.graph.sample_neighbors(nodes, &hop_params, &mut AdjacencyLists::default())?;
        Ok(start.elapsed().as_secs_f64() / nodes.len().max(1) as f64)
    }
}
