//! Tracing the pages that batches access, to compare cache policies on the same trace.

use bpb_core::Result;
use bpb_format::Dataset;
use bpb_sampling::build_hop_params;
use bpb_wire::{BatchSpec, EdgeTypeId, Extent, Fanout, NodeId, SamplerInput};

use super::compute_uniform_seed_probability;
use super::dense::{list_requested_tables, plan_accesses};
use crate::config::Workload;
use crate::storage::{
    BoundaryReplicas, InitialCacheState, PageLayout, ReplicaSelection, ShardIndex,
    get_fanout_and_key, reads_full_lists, sample_edge_positions,
};

/// Computes the page accesses of batches on a homogeneous graph.
pub struct AccessTracer<'a> {
    dataset: &'a Dataset,
    partitions: Vec<usize>,
    index: ShardIndex,
    workload: &'a Workload,
    /// The page layout of a store that contains every partition.
    pub layout: PageLayout,
}

impl<'a> AccessTracer<'a> {
    /// Loads the index of all partitions of `dataset`.
    pub fn new(dataset: &'a Dataset, workload: &'a Workload) -> Result<Self> {
        let partitions = Vec::from_iter(0..dataset.schema().partition_count);
        let mut index = ShardIndex::new(dataset, &partitions, &BoundaryReplicas::default(), false)?;
        index.load_offsets(dataset, &partitions, &BoundaryReplicas::default())?;
        Ok(Self { dataset, partitions, layout: index.create_page_layout()?, index, workload })
    }

    /// Returns the initial cache state that a store would plan for the training nodes `seeds`.
    pub fn plan_initial_state(&self, seeds: &[NodeId]) -> Result<InitialCacheState> {
        let mut probabilities = vec![0.0; self.index.row_count];
        let seed_probability =
            compute_uniform_seed_probability(self.workload.batch_size, seeds.len());
        for seed in seeds.iter() {
            probabilities[seed.0 as usize] = seed_probability;
        }
        let plan = plan_accesses(
            self.dataset,
            &self.partitions,
            &self.index,
            &self.layout,
            self.workload,
            &probabilities,
            &ReplicaSelection::default(),
        )?;
        Ok(InitialCacheState { priorities: plan.priorities, resident_set: None, batch_bytes: 0 })
    }

    /// Returns the distinct pages that building `step` reads. `nodes` and `nodes_per_hop` are those
    /// of the sampled batch.
    pub fn list_accessed_pages(
        &self,
        step: &SamplerInput,
        nodes: &[NodeId],
        nodes_per_hop: &[u32],
    ) -> Vec<u32> {
        let mut edges = Vec::new();
        let mut remaining_nodes = nodes;
        let spec = BatchSpec::new(self.workload.fanouts.clone(), Vec::new());
        for (hop, &count) in (0..spec.fanouts.len()).zip(nodes_per_hop) {
            let frontier = remaining_nodes.split_off(..count as usize).unwrap_or_default();
            let params = build_hop_params(&spec, step, hop);
            let (fanout, rng_key) = get_fanout_and_key(&params, EdgeTypeId::FIRST);
            sample_edge_positions(
                self.index.get_list_locator(EdgeTypeId::FIRST),
                frontier,
                if reads_full_lists(&params, EdgeTypeId::FIRST) { Fanout::All } else { fanout },
                rng_key,
                usize::MAX,
                &mut Vec::new(),
                &mut edges,
            );
        }
        let mut pages = Vec::from_iter(
            edges.iter().map(|&edge| self.layout.tables[0].locate_item(edge as usize).0),
        );
        for (table, scope) in
            list_requested_tables(self.dataset.schema(), &self.index, self.workload)
        {
            let nodes = if scope == Extent::Seeds { &step.seeds } else { nodes };
            pages.extend(
                nodes.iter().map(|node| self.layout.tables[table].locate_item(node.0 as usize).0),
            );
        }
        let mut seen = fixedbitset::FixedBitSet::with_capacity(self.layout.page_count);
        pages.retain(|&page| !seen.put(page as usize));
        pages.shrink_to_fit();
        pages
    }
}
