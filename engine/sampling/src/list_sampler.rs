//! Samplers that need the complete neighbor list.

use std::ops::Range;

use bpb_wire::{Fanout, NodeId, SamplingMethod};

use super::labor::LaborSampler;
use crate::UniformSampler;

/// Selects edges from the complete neighbor lists of one edge type.
pub enum ListSampler<'a> {
    /// Selects every edge.
    All,
    /// Selects the neighbors with the smallest LABOR variates.
    Labor(LaborSampler),
    /// Samples uniformly among the neighbors that are in the step's blocks.
    Block(BlockSampler<'a>),
}

/// The state of block sampling.
pub struct BlockSampler<'a> {
    fanout: Fanout,
    rng_key: u64,
    /// The global id of the first node of the source type. Lists store ids relative to it.
    first_source_id: u64,
    blocks: &'a [Range<u64>],
    uniform_sampler: UniformSampler,
    /// The range of the list that is in each block.
    block_ranges: Vec<Range<usize>>,
    /// The selected indices into the concatenation of `block_ranges`.
    selected: Vec<u64>,
}

impl<'a> ListSampler<'a> {
    /// Creates the sampler for `method`. With uniform sampling, it selects every edge.
    pub fn new(
        method: &'a SamplingMethod,
        fanout: Fanout,
        rng_key: u64,
        first_source_id: u64,
    ) -> Self {
        match (method, fanout) {
            (SamplingMethod::Block { blocks }, _) => {
                let (uniform_sampler, block_ranges, selected) = Default::default();
                Self::Block(BlockSampler {
                    fanout,
                    rng_key,
                    first_source_id,
                    blocks,
                    uniform_sampler,
                    block_ranges,
                    selected,
                })
            }
            (&SamplingMethod::Labor { age }, Fanout::AtMost(count)) => {
                Self::Labor(LaborSampler::new(rng_key, age, count as usize))
            }
            _ => Self::All,
        }
    }

    /// Appends `make_item(index)` to `output` for each edge selected from the sorted `list` of
    /// `node`.
    #[inline]
    pub fn sample_list<T: Copy + Into<u64>, I>(
        &mut self,
        node: NodeId,
        list: &[T],
        output: &mut Vec<I>,
        make_item: impl FnMut(usize) -> I,
    ) {
        match self {
            Self::Labor(labor) if labor.sample_size < list.len() => {
                output.extend(labor.sample_edges(list).iter().copied().map(make_item))
            }
            Self::Block(BlockSampler {
                fanout,
                rng_key,
                first_source_id,
                blocks,
                uniform_sampler,
                block_ranges,
                selected,
            }) => {
                let find_lower_bound =
                    |id| list.partition_point(|&source| *first_source_id + source.into() < id);
                block_ranges.clear();
                block_ranges.extend(
                    blocks
                        .iter()
                        .map(|block| find_lower_bound(block.start)..find_lower_bound(block.end)),
                );
                selected.clear();
                uniform_sampler.sample_edges(
                    *fanout,
                    *rng_key,
                    node,
                    0,
                    block_ranges.iter().map(|range| range.len() as u64).sum(),
                    selected,
                );
                let get_list_index = |&edge: &u64| {
                    let mut offset = edge as usize;
                    let mut remaining_ranges = block_ranges.iter().skip_while(|range| {
                        offset
                            .checked_sub(range.len())
                            .map(|remainder| offset = remainder)
                            .is_some()
                    });
                    remaining_ranges.next().expect("the edge is in some block").start + offset
                };
                output.extend(selected.iter().map(get_list_index).map(make_item));
            }
            _ => output.extend((0..list.len()).map(make_item)),
        }
    }
}
