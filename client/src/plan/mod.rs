//! Epoch planning: assigns seeds to steps, and chooses each step's sampling method and RNG key.

mod balance;
mod blocks;
mod from_options;
mod items;
mod proximity;
mod segment;
mod sharding;

use std::ops::Range;
use std::sync::Arc;

use bpb_sampling::random::{fold_in, shuffle};
use bpb_wire::limits::MAX_REQUEST_NODES;
use bpb_wire::{BatchSpec, NodeId, SamplerInput, SamplingMethod};

pub use balance::PrefixCostEstimator;
use balance::{Balancer, BatchCostModel};
use blocks::BlockSampler;
use items::EdgeSeedExpander;
pub use items::{EdgeExclusion, NegativeSamplingOptions};
use proximity::ProximityOrder;
use segment::Segment;

use crate::{Batch, Error, Graph, ItemSet, Rank, Result};

/// Maximum steps per segment. A longer epoch is balanced in segments that are planned
/// independently.
const MAX_SEGMENT_STEPS: usize = 256;

/// An iterator that plans each step on demand.
pub type StepIterator = Box<dyn Iterator<Item = Result<SamplerInput>> + Send>;

/// The assignment of one rank's seeds to the steps of each epoch.
///
/// Every epoch has the same number of steps, and they depend only on the graph, the random seed and
/// the epoch number. Except with [block sampling](Self::with_block_sampling), an epoch visits each
/// seed once.
///
/// Unless the plan uses the [input order](Self::with_input_order), each step's seeds are sorted.
/// Nearby ids share neighbors, which benefits the CPU cache and the micro-batches of a split step.
///
/// ```
/// use bpb_client::Plan;
/// use bpb_wire::NodeId;
///
/// let seeds = (0..10).map(NodeId).collect();
/// let plan = Plan::new(seeds, 4, 0)?;
/// let steps = plan.epoch(0).collect::<Result<Vec<_>, _>>()?;
/// assert_eq!(Vec::from_iter(steps.iter().map(|step| step.seeds.len())), [4, 4, 2]);
/// # Ok::<(), bpb_client::Error>(())
/// ```
#[derive(Clone)]
pub struct Plan {
    /// This rank's seeds, sorted unless `uses_input_order` is set.
    seeds: Arc<[NodeId]>,
    /// Every rank's seeds, ordered like `seeds`.
    shards: Vec<Arc<[NodeId]>>,
    uses_input_order: bool,
    step_count: usize,
    batch_size: usize,
    rng_key: u64,
    /// If present, `seeds` holds indices into its items instead of node ids.
    expander: Option<Arc<EdgeSeedExpander>>,
    cost_model: Option<BatchCostModel>,
    proximity: Option<Arc<ProximityOrder>>,
    /// Number of steps over which each of LABOR's random variates is replaced once.
    labor_dependency: Option<u32>,
    block_sampler: Option<Arc<BlockSampler>>,
    /// Whether every step samples with the same RNG key.
    has_fixed_samples: bool,
}

impl Plan {
    /// Creates a plan of shuffled batches of `batch_size` seeds, of which the last may be smaller.
    /// Fails if a batch would be empty or exceed `MAX_REQUEST_NODES` seeds.
    pub fn new(mut seeds: Vec<NodeId>, batch_size: usize, random_seed: u64) -> Result<Self> {
        let batch_size = batch_size.min(seeds.len());
        if !(1..=MAX_REQUEST_NODES).contains(&batch_size) {
            return Err(Error::BadRequest(format!(
                "a batch needs 1 to {MAX_REQUEST_NODES} seeds, but has {batch_size}"
            )));
        }
        seeds.sort_unstable();
        let rng_key = fold_in(random_seed, 0);
        let step_count = seeds.len().div_ceil(batch_size);
        let seeds = Arc::<[NodeId]>::from(seeds);
        Ok(Self {
            shards: vec![seeds.clone()],
            uses_input_order: false,
            has_fixed_samples: false,
            expander: None,
            seeds,
            step_count,
            batch_size,
            rng_key,
            cost_model: None,
            proximity: None,
            labor_dependency: None,
            block_sampler: None,
        })
    }

    /// Like [`Self::new`], for links or for seeds with times. Links need `negative_sampling`. The
    /// plan supports neither proximity order nor block sampling.
    pub fn from_items(
        graph: &Graph,
        items: ItemSet,
        negative_sampling: Option<NegativeSamplingOptions>,
        batch_size: usize,
        random_seed: u64,
    ) -> Result<Self> {
        let plan = Self::new(
            (0..items.nodes.len() as u64).map(NodeId).collect(),
            batch_size,
            random_seed,
        )?;
        let item_count = items.nodes.len();
        let expected_source_count = negative_sampling.map_or(0, |_| items.nodes.len());
        let endpoint_count = plan.batch_size as f64
            * negative_sampling
                .map_or(1.0, |negative_sampling| 2.0 + 2.0 * negative_sampling.ratio);
        let reason = if items.sources.len() != expected_source_count
            || ![0, item_count].contains(&items.times.len())
        {
            format!(
                "there are {item_count} nodes or links, but {} sources and {} times",
                items.sources.len(),
                items.times.len()
            )
        } else if items.times.is_empty()
            && negative_sampling
                .is_some_and(|negative_sampling| negative_sampling.exclusion == EdgeExclusion::Link)
        {
            "per-link exclusion requires that the links have times".into()
        } else if endpoint_count > MAX_REQUEST_NODES as f64 {
            format!(
                "a batch's links and negative samples have {endpoint_count} endpoints, and the limit is {MAX_REQUEST_NODES}"
            )
        } else {
            return Ok(Self {
                expander: Some(Arc::new(EdgeSeedExpander::new(
                    graph.schema(),
                    items,
                    negative_sampling,
                ))),
                ..plan
            });
        };
        Err(Error::BadRequest(reason))
    }

    /// Divides the seeds into batches of equal cost. The batch size becomes the mean seed count.
    pub fn balanced(self, graph: &Graph, spec: &BatchSpec) -> Self {
        Self {
            cost_model: Some(BatchCostModel::new(
                graph,
                spec,
                self.expander.clone(),
                self.batch_size,
            )),
            ..self
        }
    }

    /// Returns the spec with which a balanced plan of nodes measures the cost of its steps.
    pub fn cost_spec(&self) -> Option<&BatchSpec> {
        self.cost_model
            .as_ref()
            .filter(|_| self.expander.is_none())
            .map(|cost_model| &cost_model.spec)
    }

    /// Measures steps with `estimator` instead of the engine, which does not change the steps. The
    /// plan must have a [cost spec](Self::cost_spec).
    pub fn with_cost_estimator(mut self, estimator: Arc<PrefixCostEstimator>) -> Self {
        self.cost_model.as_mut().expect("the plan is balanced").custom_estimator = Some(estimator);
        self
    }

    /// Returns whether [`Self::with_cost_estimator`] was called.
    pub fn has_cost_estimator(&self) -> bool {
        self.cost_model.as_ref().is_some_and(|cost_model| cost_model.custom_estimator.is_some())
    }

    /// Returns the maximum seed count of a step of nodes. A balanced step can exceed it, but only
    /// after many consecutive steps have been far below the mean.
    pub fn max_seed_count(&self) -> usize {
        let count = match (&self.block_sampler, &self.cost_model) {
            (Some(_), _) => self.seeds.len(),
            (None, Some(_)) => 2 * self.seeds.len().div_ceil(self.step_count),
            (None, None) => self.batch_size,
        };
        count.min(MAX_REQUEST_NODES)
    }

    /// Restricts the plan to the shard of `rank`, preferring seeds that the rank's stores own.
    ///
    /// Every rank has the same number of steps, some of which are empty if it has fewer seeds than
    /// steps. If the plan is already [balanced](Self::balanced), ranks whose seeds cost more
    /// get fewer seeds. Call it before the other builder methods.
    pub fn shard_by_locality(self, graph: &Graph, rank: Rank) -> Result<Self> {
        if rank.count == 1 {
            return Ok(self);
        }
        let step_count = self.count_steps_per_rank(rank);
        let get_node = |seed: NodeId| {
            self.expander.as_ref().map_or(seed, |expander| expander.items.nodes[seed.0 as usize])
        };
        let mut shards =
            sharding::shard_seeds(graph, &self.seeds, get_node, &vec![1.0; rank.count]);
        if let Some(cost_model) = &self.cost_model
            && let Some(weights) =
                sharding::compute_shard_weights(cost_model, &shards, step_count, self.rng_key)?
        {
            shards = sharding::shard_seeds(graph, &self.seeds, get_node, &weights);
        }
        Ok(self.with_shards(shards.into_iter().map(Arc::from).collect(), rank))
    }

    /// Alternative to [`Self::shard_by_locality`]: every epoch visits the contiguous range of
    /// `seeds` that belongs to `rank`, in that order. `seeds` must be the plan's seeds.
    pub fn with_input_order(self, seeds: &[NodeId], rank: Rank) -> Self {
        let get_shard_start = |index: usize| index * seeds.len() / rank.count;
        let shards = (0..rank.count)
            .map(|index| seeds[get_shard_start(index)..get_shard_start(index + 1)].into());
        Self { uses_input_order: true, ..self.with_shards(shards.collect(), rank) }
    }

    fn count_steps_per_rank(&self, rank: Rank) -> usize {
        self.seeds.len().div_ceil(rank.count).div_ceil(self.batch_size)
    }

    fn with_shards(self, shards: Vec<Arc<[NodeId]>>, rank: Rank) -> Self {
        let step_count = self.count_steps_per_rank(rank);
        let rng_key = fold_in(fold_in(self.rng_key, u64::MAX - 1), rank.index as u64);
        Self { seeds: Arc::clone(&shards[rank.index]), shards, step_count, rng_key, ..self }
    }

    /// Drops the seeds that would make a fixed-size batch incomplete on any rank. Each rank must
    /// have enough seeds for one batch.
    pub fn with_drop_last(self) -> Self {
        let min_shard_size = self.shards.iter().map(|shard| shard.len()).min().unwrap_or(0);
        Self { step_count: (min_shard_size / self.batch_size).max(1), ..self }
    }

    /// Returns this rank's seeds.
    pub fn seeds(&self) -> &[NodeId] {
        &self.seeds
    }

    /// Returns the seeds of every rank, indexed by rank.
    pub fn shards(&self) -> &[Arc<[NodeId]>] {
        &self.shards
    }

    /// Returns whether the plan was created by [`Self::with_input_order`].
    pub fn uses_input_order(&self) -> bool {
        self.uses_input_order
    }

    /// Puts nearby seeds in the same batch or in consecutive batches. Without `sequence_count`, it
    /// interleaves the minimum number of sequences that keeps each batch's class distribution close
    /// to the overall one.
    pub fn with_proximity_order(
        self,
        graph: &Graph,
        sequence_count: Option<usize>,
    ) -> Result<Self> {
        let proximity =
            ProximityOrder::new(graph, &self.seeds, sequence_count, self.batch_size, self.rng_key)?;
        Ok(Self { proximity: Some(Arc::new(proximity)), ..self })
    }

    /// Gives a node the same sample at a given hop in every step, on every rank and for every
    /// random seed. With a layered spec, a seed's subgraph then depends only on that seed.
    pub fn with_fixed_samples(self) -> Self {
        Self { has_fixed_samples: true, ..self }
    }

    /// Samples with LABOR. Steps that are at least `dependency` steps apart are independent.
    pub fn with_labor(self, dependency: u32) -> Self {
        Self { labor_dependency: Some(dependency.max(1)), ..self }
    }

    /// Restricts each step to the subgraph induced by `block_count` id ranges, each centred on a
    /// random seed, with `node_count` nodes in total. Seed order and balancing then have no effect.
    pub fn with_block_sampling(self, block_count: usize, node_count: u64) -> Self {
        let create_sampler = |seeds: &Arc<[NodeId]>, step_count| {
            (!seeds.is_empty())
                .then(|| BlockSampler::new(seeds.clone(), block_count, node_count, step_count))
        };
        let step_count =
            (self.shards.iter().filter_map(|seeds| create_sampler(seeds, self.step_count)))
                .fold(self.step_count, |step_count, sampler| step_count.max(sampler.step_count));
        Self {
            block_sampler: create_sampler(&self.seeds, step_count).map(Arc::new),
            step_count,
            ..self
        }
    }

    /// Returns the number of steps in every epoch, which is the same on all ranks.
    pub fn steps_per_epoch(&self) -> usize {
        self.step_count
    }

    /// Returns the number of sequences that proximity order interleaves, if the plan uses it.
    pub fn sequence_count(&self) -> Option<usize> {
        self.proximity.as_ref().map(|proximity| proximity.sequence_count)
    }

    /// Returns the weight of each of `seeds` in the summed loss.
    ///
    /// Every seed then has the same expected weight per epoch, regardless of its batch's size or
    /// its inclusion probability, and a step's weights over all ranks sum to 1 on average.
    pub fn compute_loss_weights(&self, seeds: &[NodeId]) -> Vec<f32> {
        let total_seed_count = self.shards.iter().map(|shard| shard.len()).sum::<usize>() as f64;
        let get_probability = |seed| match &self.block_sampler {
            Some(blocks) => blocks.compute_inclusion_probability(seed),
            None => 1.0 / self.steps_per_epoch() as f64,
        };
        seeds
            .iter()
            .map(|&seed| (get_probability(seed) * total_seed_count).recip() as f32)
            .collect()
    }

    /// Returns the loss weight of each supervised example of `batch`, or else of each seed.
    pub fn compute_batch_loss_weights(&self, batch: &Batch) -> Vec<f32> {
        match batch.supervision() {
            Some(supervision) => {
                self.compute_loss_weights(&vec![NodeId(0); supervision.input_indices.len()])
            }
            None => self.compute_loss_weights(batch.seeds()),
        }
    }

    /// Returns the step at `index` in `epoch`, with its RNG key and sampling method but no seeds.
    fn create_empty_step(&self, epoch: u64, index: usize) -> SamplerInput {
        let Some(dependency) = self.labor_dependency else {
            return SamplerInput::new(
                Vec::new(),
                fold_in(fold_in(self.rng_key, epoch), 1 + index as u64),
            );
        };
        let global_step = u128::from(epoch) * self.steps_per_epoch() as u128 + index as u128;
        let sampling =
            SamplingMethod::Labor { age: ((global_step << 32) / u128::from(dependency)) as u64 };
        SamplerInput {
            method: sampling,
            ..SamplerInput::new(Vec::new(), fold_in(self.rng_key, u64::MAX))
        }
    }

    /// Returns the steps of `epoch`.
    pub fn epoch(&self, epoch: u64) -> StepIterator {
        Box::new(self.split_epoch(epoch).into_iter().flat_map(|segment| segment.steps))
    }

    /// Orders the seeds of `epoch`, and splits its steps into independently planned segments.
    fn split_epoch(&self, epoch: u64) -> Vec<Segment> {
        let plan = self.clone();
        let step_count = self.steps_per_epoch();
        if let Some(blocks) = self.block_sampler.clone() {
            let create_step =
                move |index| Ok(blocks.sample_step(plan.create_empty_step(epoch, index).rng_key));
            return vec![Segment {
                step_range: 0..step_count,
                steps: Box::new((0..step_count).map(create_step)),
            }];
        }
        let rng_key = fold_in(fold_in(self.rng_key, epoch), 0);
        let order = match &self.proximity {
            Some(proximity) => Vec::from_iter(
                proximity.generate_order(rng_key).into_iter().map(|index| self.seeds[index]),
            ),
            None if self.uses_input_order => self.seeds.to_vec(),
            None => {
                let mut order = self.seeds.to_vec();
                shuffle(&mut order, rng_key);
                order
            }
        };
        let is_balanced = self.cost_model.is_some() && order.len() >= step_count;
        let segment_count = if is_balanced { step_count.div_ceil(MAX_SEGMENT_STEPS) } else { 1 };
        let order = Arc::new(order);
        let create_segment = |index| {
            let step_range =
                index * step_count / segment_count..(index + 1) * step_count / segment_count;
            Segment {
                steps: plan.clone().plan_segment(epoch, order.clone(), step_range.clone()),
                step_range,
            }
        };
        (0..segment_count).map(create_segment).collect()
    }

    /// Returns the steps of `epoch` in `step_range`, which consume a proportional range of `order`.
    fn plan_segment(
        self,
        epoch: u64,
        order: Arc<Vec<NodeId>>,
        step_range: Range<usize>,
    ) -> StepIterator {
        let rng_key = fold_in(fold_in(self.rng_key, epoch), 0);
        let plan = self;
        let step_count = step_range.end;
        let [mut offset, end] =
            [step_range.start, step_range.end].map(|index| index * order.len() / plan.step_count);
        let mut balancer = Balancer::default();
        Box::new(step_range.map(move |index| {
            let remaining_seeds = &order[offset..end];
            let mut step = plan.create_empty_step(epoch, index);
            let seed_count = match &plan.cost_model {
                _ if remaining_seeds.len() < step_count - index => remaining_seeds.len().min(1),
                Some(cost_model) => balancer.choose_seed_count(
                    cost_model,
                    &step,
                    remaining_seeds,
                    step_count - index,
                )?,
                // Leave at least one seed for each later step.
                None => (remaining_seeds.len() - (step_count - index - 1)).min(plan.batch_size),
            };
            offset += seed_count;
            step.seeds = remaining_seeds[..seed_count].to_vec();
            if !plan.uses_input_order {
                step.seeds.sort_unstable();
            }
            // LABOR's steps share one RNG key, but their negative samples must differ.
            let negatives_key = if plan.labor_dependency.is_some() {
                fold_in(rng_key, u64::MAX)
            } else {
                step.rng_key
            };
            if plan.has_fixed_samples {
                step.rng_key = 0;
            }
            Ok(match &plan.expander {
                Some(expander) => expander.expand_step(step, negatives_key),
                None => step,
            })
        }))
    }

    /// Returns the steps of all epochs as an infinite sequence, from the global step `first_step`.
    pub fn iter_steps_from(&self, first_step: usize) -> StepIterator {
        self.iter_step_range(first_step..usize::MAX, 0)
    }

    /// Returns the steps whose global indices are in `step_range`. If the plan is balanced,
    /// `thread_count` threads start planning them immediately.
    pub fn iter_step_range(&self, step_range: Range<usize>, thread_count: usize) -> StepIterator {
        let plan = self.clone();
        let epoch_length = self.steps_per_epoch();
        let select_segments = move |epoch: usize| {
            let epoch_bounds = [step_range.start, step_range.end]
                .map(|global_step| global_step.saturating_sub(epoch * epoch_length));
            let segments = plan.split_epoch(epoch as u64).into_iter();
            segments
                .filter_map(move |segment| segment.select_range(epoch_bounds[0]..epoch_bounds[1]))
        };
        let segments = (step_range.start / epoch_length..step_range.end.div_ceil(epoch_length))
            .flat_map(select_segments);
        match self.cost_model {
            Some(_) if thread_count > 0 => segment::plan_in_parallel(segments, thread_count),
            _ => Box::new(segments.flatten()),
        }
    }

    /// Returns the steps of all epochs as an infinite sequence.
    pub fn iter_steps(&self) -> StepIterator {
        self.iter_steps_from(0)
    }
}
