//! Steps whose inputs are links, or seeds with times. The plan orders and batches indices into an
//! [`ItemSet`], and each step's indices are then expanded to seed nodes.

use std::ops::Range;
use std::sync::Arc;

use bpb_sampling::random::{fold_in, uniform_index};
use bpb_wire::{EdgeTypeId, NodeId, SamplerInput, Schema, Supervision};

use crate::{BatchOptions, ItemSet, NegativeMode};

/// The subgraphs from which the edges between a link's endpoints are excluded, in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EdgeExclusion {
    /// The edges stay visible.
    None,
    /// The edges are excluded from every subgraph of the link's step.
    Step,
    /// The edges are excluded only from the link's own subgraph, so that no link depends on
    /// another. The links must have times.
    Link,
}

/// The negative sampling and the edge exclusion that apply to each link.
#[derive(Clone, Copy, Debug)]
pub struct NegativeSamplingOptions {
    /// The predicted edge type.
    pub edge_type: EdgeTypeId,
    /// How negative samples are generated.
    pub mode: NegativeMode,
    /// Number of negative samples per link. They are random pairs, so one may be an existing edge.
    pub ratio: f64,
    /// Minimum number of negative samples per step.
    pub min_count: usize,
    /// The subgraphs from which each link's edges are excluded.
    pub exclusion: EdgeExclusion,
}

impl NegativeSamplingOptions {
    /// Returns the negative sampling of `options` for predicting `edge_type`. A step's links are
    /// excluded from all of its subgraphs.
    pub fn from_options(options: &BatchOptions, edge_type: EdgeTypeId) -> Self {
        Self {
            edge_type,
            mode: options.negative_mode,
            ratio: options.negatives,
            min_count: 0,
            exclusion: EdgeExclusion::Step,
        }
    }
}

/// Expands item indices to seed nodes, negative samples and supervision.
pub(super) struct EdgeSeedExpander {
    /// The items that the indices refer to.
    pub items: ItemSet,
    /// For links: the options, and the id ranges of the source and destination node types.
    negative_sampling: Option<(NegativeSamplingOptions, [Range<u64>; 2])>,
}

impl EdgeSeedExpander {
    /// Creates an expander. `negative_sampling` is `None` if `items` are nodes.
    pub fn new(
        schema: &Schema,
        items: ItemSet,
        negative_sampling: Option<NegativeSamplingOptions>,
    ) -> Self {
        let add_id_ranges = |negative_sampling: NegativeSamplingOptions| {
            let edges = &schema.edge_types[negative_sampling.edge_type];
            (
                negative_sampling,
                [edges.source, edges.destination].map(|node_type| schema.node_id_range(node_type)),
            )
        };
        Self { items, negative_sampling: negative_sampling.map(add_id_ranges) }
    }

    /// Returns the links at `item_indices`, followed by the negative samples. Each pair comes with
    /// the index of its link in `item_indices`.
    fn generate_pairs(&self, item_indices: &[usize], rng_key: u64) -> Vec<(u32, [NodeId; 2])> {
        let Some((negative_sampling, id_ranges)) = &self.negative_sampling else {
            return Vec::new();
        };
        let get_link =
            |item_index: usize| [self.items.sources[item_index], self.items.nodes[item_index]];
        let mut pairs = Vec::from_iter((0..).zip(item_indices.iter().copied().map(get_link)));
        let ratio = negative_sampling
            .ratio
            .max((negative_sampling.min_count as f64 / item_indices.len() as f64).ceil());
        for (link_index, &item_index) in (0u32..).zip(item_indices) {
            let rng_key = fold_in(fold_in(rng_key, u64::MAX), item_index as u64);
            let [first_negative, end_negative] = [link_index, link_index + 1]
                .map(|link_count| (f64::from(link_count) * ratio).ceil() as u64);
            pairs.extend((0..end_negative - first_negative).map(|negative_index| {
                let sample_node = |side: usize| {
                    NodeId(
                        id_ranges[side].start
                            + uniform_index(
                                rng_key,
                                2 * negative_index + side as u64,
                                id_ranges[side].end - id_ranges[side].start,
                            ),
                    )
                };
                (
                    link_index,
                    [
                        if negative_sampling.mode == NegativeMode::Binary {
                            sample_node(0)
                        } else {
                            get_link(item_index)[0]
                        },
                        sample_node(1),
                    ],
                )
            }));
        }
        pairs
    }

    /// Returns `step` with its seed nodes grouped by item, and the end offset of each item's group.
    /// This layout gives the cost of every prefix of the items.
    pub fn expand_in_item_order(&self, step: &SamplerInput) -> (SamplerInput, Vec<usize>) {
        let item_indices =
            Vec::from_iter(step.seeds.iter().map(|item_index| item_index.0 as usize));
        let mut seeds = Vec::from_iter(
            (0u32..).zip(item_indices.iter().map(|&item_index| self.items.nodes[item_index])),
        );
        for (index, (link_index, endpoints)) in
            self.generate_pairs(&item_indices, step.rng_key).into_iter().enumerate()
        {
            let is_link = index < item_indices.len();
            let is_new = [
                is_link || endpoints[0] != self.items.sources[item_indices[link_index as usize]],
                !is_link,
            ];
            seeds.extend(
                endpoints
                    .into_iter()
                    .zip(is_new)
                    .filter(|&(_, is_new)| is_new)
                    .map(|(node, _)| (link_index, node)),
            );
        }
        seeds.sort_by_key(|&(link_index, _)| link_index);
        let item_end_offsets = (0..item_indices.len() as u32)
            .map(|link_index| seeds.partition_point(|seed| seed.0 <= link_index))
            .collect();
        let times = seeds
            .iter()
            .map_while(|seed| self.items.times.get(item_indices[seed.0 as usize]).copied())
            .collect();
        (
            SamplerInput {
                seeds: seeds.into_iter().map(|seed| seed.1).collect(),
                times,
                ..step.clone()
            },
            item_end_offsets,
        )
    }

    /// Replaces the item indices in `step.seeds` with seed nodes, and attaches the supervision.
    /// `rng_key` determines the negative samples.
    pub fn expand_step(&self, mut step: SamplerInput, rng_key: u64) -> SamplerInput {
        let item_indices =
            Vec::from_iter(step.seeds.drain(..).map(|item_index| item_index.0 as usize));
        let pairs = self.generate_pairs(&item_indices, rng_key);
        let link_count = item_indices.len();
        let mut supervision = Supervision {
            times: item_indices
                .iter()
                .map_while(|&item_index| self.items.times.get(item_index).copied())
                .collect(),
            pair_example_indices: pairs.iter().map(|pair| pair.0).collect(),
            ..Supervision::default()
        };
        match &self.negative_sampling {
            None => {
                step.seeds
                    .extend(item_indices.iter().map(|&item_index| self.items.nodes[item_index]));
                supervision.seed_example_indices.extend(0..supervision.times.len() as u32);
            }
            Some((_, id_ranges)) if self.items.times.is_empty() => {
                step.seeds.extend(pairs.iter().flat_map(|pair| pair.1));
                step.seeds.sort_unstable();
                step.seeds.dedup();
                let count_seeds_below =
                    |id: u64| step.seeds.partition_point(|seed| seed.0 < id) as u32;
                let type_offsets =
                    [count_seeds_below(id_ranges[0].start), count_seeds_below(id_ranges[1].start)];
                supervision.pairs.extend(pairs.iter().map(|(_, endpoints)| {
                    [0, 1].map(|side| count_seeds_below(endpoints[side].0) - type_offsets[side])
                }));
            }
            Some((negative_sampling, id_ranges)) => {
                let source_count = if negative_sampling.mode == NegativeMode::Binary {
                    pairs.len()
                } else {
                    link_count
                };
                for (side, pairs) in [&pairs[..source_count], &pairs].into_iter().enumerate() {
                    step.seeds.extend(pairs.iter().map(|pair| pair.1[side]));
                    supervision.seed_example_indices.extend(pairs.iter().map(|pair| pair.0));
                }
                let destination_offset =
                    if id_ranges[0] == id_ranges[1] { source_count as u32 } else { 0 };
                let get_pair_indices = |(index, &(link_index, _)): (u32, &(u32, _))| {
                    [
                        if index < source_count as u32 { index } else { link_index },
                        destination_offset + index,
                    ]
                };
                supervision.pairs.extend((0..).zip(&pairs).map(get_pair_indices));
            }
        }
        step.times = supervision
            .seed_example_indices
            .iter()
            .map(|&example_index| supervision.times[example_index as usize])
            .collect();
        match self
            .negative_sampling
            .as_ref()
            .map(|(negative_sampling, _)| negative_sampling.exclusion)
        {
            Some(EdgeExclusion::Step) => {
                step.excluded_pairs.extend(pairs[..link_count].iter().flat_map(
                    |(_, [source, destination])| {
                        [[source.0, destination.0], [destination.0, source.0]]
                    },
                ));
                step.excluded_pairs.sort_unstable();
                step.excluded_pairs.dedup();
            }
            Some(EdgeExclusion::Link) => {
                let get_pair =
                    |&example_index: &u32| pairs[example_index as usize].1.map(|node| node.0);
                step.seed_pairs.extend(supervision.seed_example_indices.iter().map(get_pair));
            }
            Some(EdgeExclusion::None) | None => {}
        }
        SamplerInput {
            supervision: Some(Arc::new(Supervision { input_indices: item_indices, ..supervision })),
            ..step
        }
    }
}
