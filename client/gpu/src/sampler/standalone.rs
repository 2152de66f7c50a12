//! A sampler with its own stream and memory, for a worker thread that waits for each result.
#![allow(unsafe_code)]

use std::sync::Arc;

use bpb_client::{Graph, Result};
use bpb_sampling::{AdjacencyLists as HostLists, SampledSubgraph, build_hop_params};
use bpb_wire::{BatchSpec, NodeId, SamplerInput, Schema};

use super::{LastHop, Sampler};
use crate::runtime::{Buffer, Layout, PinnedBuffer, Stream};
use crate::subgraph::Mailbox;
use crate::{Capacity, Counts, GraphCache, Subgraph};

/// A synchronous sampler whose buffers grow on overflow.
pub(crate) struct StandaloneSampler {
    /// The stream that runs the sampler's kernels.
    pub stream: Stream,
    /// The graph, which samples the lists that are in neither tier.
    pub graph: Graph,
    /// The cached adjacency lists.
    pub cache: Arc<GraphCache>,
    spec: BatchSpec,
    last_hop: LastHop,
    /// The current lengths of the buffers.
    pub capacity: Capacity,
    upper_bound: Capacity,
    /// The scratch arrays.
    pub sampler: Sampler,
    /// The output arrays.
    pub subgraph: Subgraph,
    /// The pinned memory for the request and the resulting counts.
    pub mailbox: Mailbox,
    memory: Buffer,
    /// For one hop: the store's samples of the lists that are in neither tier.
    fetched_offsets: PinnedBuffer<u64>,
    fetched_entries: PinnedBuffer<u32>,
}

fn add_arrays(
    layout: &mut Layout,
    schema: &Schema,
    spec: &BatchSpec,
    last_hop: LastHop,
    capacity: &Capacity,
) -> (Sampler, Subgraph) {
    (
        Sampler::new(layout, schema, spec, last_hop, capacity),
        last_hop.add_subgraph(layout, capacity),
    )
}

impl StandaloneSampler {
    /// Returns the device memory that a sampler with `capacity` allocates.
    pub fn measure_bytes(
        schema: &Schema,
        spec: &BatchSpec,
        last_hop: LastHop,
        capacity: &Capacity,
    ) -> usize {
        Layout::measure_bytes(|layout| add_arrays(layout, schema, spec, last_hop, capacity))
    }

    /// Allocates buffers for `capacity`. `upper_bound` limits their growth margin.
    pub fn new(
        graph: &Graph,
        cache: Arc<GraphCache>,
        spec: BatchSpec,
        last_hop: LastHop,
        capacity: Capacity,
        upper_bound: Capacity,
    ) -> Result<Self> {
        let device = &cache.device;
        let memory =
            Buffer::new(device, Self::measure_bytes(graph.schema(), &spec, last_hop, &capacity))?;
        let layout = &mut Layout::new(memory.address());
        let (sampler, subgraph) = add_arrays(layout, graph.schema(), &spec, last_hop, &capacity);
        Ok(Self {
            stream: Stream::with_high_priority(device)?,
            mailbox: Mailbox::new(device, capacity.nodes[0])?,
            fetched_offsets: PinnedBuffer::new(device, 0)?,
            fetched_entries: PinnedBuffer::new(device, 0)?,
            graph: graph.clone(),
            cache,
            spec,
            last_hop,
            capacity,
            upper_bound,
            sampler,
            subgraph,
            memory,
        })
    }

    /// Reallocates the buffers to hold `required`. The stream must be idle.
    pub fn grow(&mut self, required: &Capacity) -> Result<()> {
        self.memory = Buffer::new(&self.cache.device, 0)?;
        let capacity = self.capacity.grow(required, &self.upper_bound);
        let Self { graph, cache, spec, last_hop, upper_bound, .. } = &*self;
        *self = Self::new(
            graph,
            cache.clone(),
            spec.clone(),
            *last_hop,
            capacity,
            upper_bound.clone(),
        )?;
        Ok(())
    }

    /// Returns the capacity that the seeds of `step` need, if they do not fit.
    pub fn find_seed_overflow(&self, step: &SamplerInput) -> Option<Capacity> {
        let required = Capacity::from_seed_count(self.capacity.hop_count(), step.seeds.len());
        Some(required).filter(|required| !self.capacity.contains(required))
    }

    fn read_counts(&self) -> Result<Counts> {
        // SAFETY: both are owned by `self`, and the stream is drained below.
        unsafe { self.mailbox.publish_counts(&self.stream, &self.subgraph) }?;
        self.stream.synchronize()?;
        Ok(self.mailbox.read_response())
    }

    /// Has the engine sample the lists of `frontier` that are in neither tier. Each result is at
    /// most a fanout long, so the kernel takes all of it, in order.
    fn fetch_missing_lists(
        &mut self,
        step: &SamplerInput,
        hop: usize,
        frontier: &[u32],
    ) -> Result<()> {
        let frontier = frontier.iter().map(|&node| NodeId(node.into()));
        let is_missing = |&node: &NodeId| self.cache.lists.index.is_only_in_store(node);
        let missing = Vec::from_iter(frontier.clone().filter(is_missing));
        let mut lists = HostLists::default();
        self.graph.sample_neighbors(
            &missing,
            &build_hop_params(&self.spec, step, hop),
            &mut lists,
        )?;
        if self.fetched_offsets.len() <= frontier.len() {
            self.fetched_offsets = PinnedBuffer::new(&self.cache.device, 2 * frontier.len() + 1)?;
        }
        if self.fetched_entries.len() < lists.neighbors.len() {
            self.fetched_entries =
                PinnedBuffer::new(&self.cache.device, 2 * lists.neighbors.len())?;
        }
        let mut ends = lists.end_offsets.iter();
        let mut end = 0;
        for (offset, node) in self.fetched_offsets[1..].iter_mut().zip(frontier) {
            if is_missing(&node) {
                end = *ends.next().expect("each missing node has a list") as u64;
            }
            *offset = end;
        }
        for (entry, neighbor) in self.fetched_entries.iter_mut().zip(&lists.neighbors) {
            *entry = neighbor.0 as u32;
        }
        Ok(())
    }

    fn sample_once(&mut self, step: &SamplerInput) -> Result<Counts> {
        self.mailbox.write_step(step);
        // SAFETY: `self` owns the memory, the seeds fit, and `read_counts` drains the stream before
        // the host reads the frontier or rewrites the fetched lists.
        unsafe {
            self.sampler.enqueue_seeds(&self.stream, &self.subgraph, &self.mailbox)?;
            for hop in 0..self.sampler.hop_count() {
                let mut lists = self.cache.lists.get_lists();
                if !self.cache.lists.index.is_complete() {
                    let ends = self.read_counts()?.node_ends;
                    let start = self.subgraph.nodes + 4 * ends[hop];
                    let frontier =
                        self.stream.download(start, (ends[hop + 1] - ends[hop]) as usize)?;
                    self.fetch_missing_lists(step, hop, &frontier)?;
                    lists.fetched_offsets = self.fetched_offsets.address();
                    lists.fetched_entries = self.fetched_entries.address();
                }
                self.sampler.enqueue_hop(&self.stream, &self.subgraph, lists, &[], hop)?;
            }
            self.sampler.enqueue_relabeling(&self.stream, &self.subgraph)?;
        }
        self.read_counts()
    }

    /// Samples `step` and returns its subgraph to the host, with the number of lists that the
    /// device cache held. The last hop must be relabeled, and the lists must have no edge columns.
    pub fn sample_to_host(&mut self, step: &SamplerInput) -> Result<(SampledSubgraph, u64)> {
        if let Some(required) = self.find_seed_overflow(step) {
            self.grow(&required)?;
        }
        loop {
            let counts = self.sample_once(step)?;
            if let Some(required) = self.capacity.find_overflow(&counts)? {
                self.grow(&required)?;
                continue;
            }
            let shape = counts.to_shape(self.sampler.hop_count());
            // SAFETY: the subgraph is complete, and has this shape.
            let subgraph = unsafe { self.subgraph.download(&self.stream, shape) }?;
            return Ok((subgraph, counts.cached_list_count));
        }
    }
}
