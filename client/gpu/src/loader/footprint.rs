//! The device memory that a loader requires, measured from the layouts of its buffers.

use bpb_wire::MemoryFootprint;

use super::LoaderConfig;
use super::buffers::BatchArrays;
use crate::Capacity;
use crate::runtime::Layout;
use crate::sampler::{LastHop, StandaloneSampler};

impl LoaderConfig {
    /// Makes the host split each batch into micro-batches, such that the buffers of one micro-batch
    /// and `other_memory`, which the consumer allocates itself, take at most `limit_bytes`.
    pub fn split_batches(&mut self, limit_bytes: u64, other_memory: &MemoryFootprint) {
        let hop_count = self.spec.fanouts.len();
        self.spec.max_step_bytes = Some(limit_bytes);
        self.device_fraction = Some(0.0);
        self.capacity = Capacity::empty(hop_count);
        self.max_bytes = Some(limit_bytes as usize);
        let mut footprint =
            Capacity::to_footprint(hop_count, |capacity| self.measure_bytes(capacity));
        footprint.fixed_bytes += other_memory.fixed_bytes;
        let nodes = footprint.node_bytes.iter_mut().zip(&other_memory.node_bytes);
        let edges = footprint.edge_bytes.iter_mut().zip(&other_memory.edge_bytes);
        for (bytes, other_bytes) in nodes.chain(edges) {
            *bytes += other_bytes;
        }
        self.spec.footprint = footprint;
    }

    /// Returns the device memory that a loader takes with `capacity`, the workspace included.
    pub fn measure_bytes(&self, capacity: &Capacity) -> usize {
        let mut bytes = Layout::measure_bytes(|layout| BatchArrays::new(layout, self, capacity));
        if self.samples_to_host() {
            let schema = self.graph.schema();
            bytes +=
                StandaloneSampler::measure_bytes(schema, &self.spec, LastHop::Relabeled, capacity);
        }
        bytes + (self.get_workspace_bytes)(capacity)
    }
}
