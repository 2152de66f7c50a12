//! Maps each seed of a step to its index in the loader's `input_nodes`.

use std::ops::Range;
use std::sync::Arc;

use bpb_client::{Plan, Rank, SamplerInput};
use bpb_wire::NodeId;
use hashbrown::HashMap;

/// PyG's `input_id` for each of one rank's seeds.
#[derive(Clone)]
pub enum InputIds {
    /// The input ids in the order in which the steps consume the seeds.
    Sequential(Arc<[i64]>),
    /// Each node's range within the input ids. A node that was passed several times has several
    /// ids.
    ByNode(Arc<HashMap<NodeId, Range<usize>>>, Arc<[i64]>),
    /// The input id of every item, indexed by the item indices in the steps' supervision.
    ByItem(Arc<[i64]>),
}

impl InputIds {
    /// Selects the ids for the shard of `rank`. `input_ids` has one entry for each of `seeds`,
    /// which are the seeds of all ranks.
    pub fn new(plan: &Plan, rank: Rank, seeds: &[NodeId], input_ids: Vec<i64>) -> Self {
        let earlier_shards = &plan.shards()[..rank.index];
        let local_shard = &plan.shards()[rank.index];
        if plan.uses_input_order() {
            let shard_offset = earlier_shards.iter().map(|shard| shard.len()).sum();
            return Self::Sequential(input_ids[shard_offset..][..local_shard.len()].into());
        }
        let mut sorted_pairs = Vec::from_iter(seeds.iter().copied().zip(input_ids));
        sorted_pairs.sort_unstable();
        let count_occurrences = |shard: &[NodeId], node| {
            shard.partition_point(|&seed| seed <= node) - shard.partition_point(|&seed| seed < node)
        };
        let mut ranges = HashMap::with_capacity(local_shard.len());
        let mut input_ids = Vec::new();
        let mut remaining_pairs = &sorted_pairs[..];
        for duplicates in local_shard.chunk_by(|a, b| a == b) {
            remaining_pairs = &remaining_pairs
                [remaining_pairs.iter().take_while(|pair| pair.0 < duplicates[0]).count()..];
            let is_repeated = remaining_pairs.get(1).is_some_and(|pair| pair.0 == duplicates[0]);
            let earlier_count = earlier_shards
                .iter()
                .filter(|_| is_repeated)
                .map(|shard| count_occurrences(shard, duplicates[0]))
                .sum();
            ranges.insert(duplicates[0], input_ids.len()..input_ids.len() + duplicates.len());
            input_ids.extend(
                remaining_pairs[earlier_count..][..duplicates.len()].iter().map(|pair| pair.1),
            );
        }
        Self::ByNode(ranges.into(), input_ids.into())
    }

    /// Returns a function from a step to its input ids. Call it with every step of one epoch in
    /// order, starting with the first.
    pub fn create_epoch_mapper(&self) -> impl FnMut(&SamplerInput) -> Vec<i64> + use<> {
        let input_ids = self.clone();
        let mut offset = 0;
        let mut visit_counts = HashMap::<NodeId, usize>::new();
        move |step| match &input_ids {
            Self::Sequential(input_ids) => {
                offset += step.seeds.len();
                input_ids[offset - step.seeds.len()..offset].into()
            }
            Self::ByItem(input_ids) => step
                .supervision
                .iter()
                .flat_map(|supervision| &supervision.input_indices)
                .map(|&item_index| input_ids[item_index])
                .collect(),
            Self::ByNode(ranges, input_ids) => {
                let get_input_id = |seed: &NodeId| match &input_ids[ranges[seed].clone()] {
                    &[input_id] => input_id,
                    candidates => {
                        candidates[*visit_counts
                            .entry(*seed)
                            .and_modify(|visit_count| *visit_count += 1)
                            .or_default()
                            % candidates.len()]
                    }
                };
                step.seeds.iter().map(get_input_id).collect()
            }
        }
    }
}
