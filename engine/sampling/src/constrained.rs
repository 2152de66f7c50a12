//! Temporal sampling, weighted sampling, and sampling with hidden edges.

use std::ops::Range;

use bpb_wire::{
    Dtype, EdgeTypeId, Fanout, HopSamplingParams, NodeFilter, NodeId, Role, SamplingMethod,
    SamplingStrategy, Schema, Time, TimeScale,
};

use super::labor::{LaborSampler, SmallestValues};
use super::visibility::HeldOutFilter;
use crate::random::fold_in;
use crate::{ListSampler, UniformSampler};

/// A list that exceeds the number of candidates by at most this much is scanned completely.
const MAX_SCAN_OVERHEAD: u64 = 32;
/// The indices of the visible edges of a longer list are not buffered.
const MAX_BUFFERED_EDGES: u64 = 1 << 14;

/// One node's edges of one type. Columns that the [`ConstrainedSampler`] does not read are empty.
pub struct NeighborListView<'a, T> {
    /// The source of each edge, relative to the first id of the source type.
    pub sources: &'a [T],
    /// The stored bits of each edge's time, sorted by time.
    pub times: &'a [u64],
    /// The weight of each edge.
    pub weights: &'a [f32],
    /// The stored split of each edge.
    pub splits: &'a [u8],
    /// The [`SiblingSplits`](bpb_wire::SiblingSplits) of each edge.
    pub sibling_splits: &'a [u8],
}

/// The predicate that determines which of one node's edges are visible.
struct EdgeMask<'a, T> {
    list: &'a NeighborListView<'a, T>,
    node: NodeId,
    first_source_id: u64,
    held_out: Option<HeldOutFilter>,
    has_seed_time: bool,
    /// The step's excluded pairs whose destination is `node`.
    excluded_pairs: &'a [[u64; 2]],
    /// The source that the pair of the node's seed excludes.
    excluded_source: Option<u64>,
    /// Edges before this index are earlier than the seed's time, and are never excluded.
    first_excludable: u64,
    blocks: Option<&'a [Range<u64>]>,
}

impl<T: Copy + Into<u64>> EdgeMask<'_, T> {
    #[inline(always)]
    fn is_visible(&self, index: u64) -> bool {
        let get_source = || self.first_source_id + self.list.sources[index as usize].into();
        let is_excluded = || {
            self.excluded_source.is_some_and(|excluded| excluded == get_source())
                || (!self.excluded_pairs.is_empty()
                    && self
                        .excluded_pairs
                        .binary_search_by_key(&get_source(), |pair| pair[1])
                        .is_ok())
        };
        self.held_out.as_ref().is_none_or(|held_out| {
            held_out.is_visible(
                self.list.splits,
                self.list.sibling_splits,
                index as usize,
                self.has_seed_time,
                || [self.node.0, get_source()],
            )
        }) & (index < self.first_excludable || !is_excluded())
            & self
                .blocks
                .is_none_or(|blocks| blocks.iter().any(|block| block.contains(&get_source())))
    }

    /// Removes the hidden edges from `indices`, like `Vec::retain` but without an unpredictable
    /// branch.
    #[inline]
    fn retain_visible(&self, indices: &mut Vec<u64>) {
        let mut visible_count = 0;
        for index in 0..indices.len() {
            indices[visible_count] = indices[index];
            visible_count += usize::from(self.is_visible(indices[visible_count]));
        }
        indices.truncate(visible_count);
    }
}

/// Samples the lists of one edge type by time or by weight, or with some edges hidden.
pub struct ConstrainedSampler<'a> {
    method: &'a SamplingMethod,
    fanout: Fanout,
    rng_key: u64,
    /// The global id of the first node of the source type. Lists store ids relative to it.
    first_source_id: u64,
    strategy: SamplingStrategy,
    /// The time scale and the dtype of the time column, if both the seeds and the edges have times.
    times: Option<(TimeScale, Dtype)>,
    held_out: Option<HeldOutFilter>,
    /// The step's excluded pairs, if exclusion applies to this type.
    excluded_pairs: Option<&'a [[u64; 2]]>,
    list_sampler: ListSampler<'a>,
    uniform_sampler: UniformSampler,
    visible_indices: Vec<u64>,
    selected: Vec<u64>,
    smallest_arrivals: SmallestValues<(u32, u64)>,
}

impl<'a> ConstrainedSampler<'a> {
    /// Returns `None` if `params` place no constraint on the lists of `edge_type`.
    pub fn new(
        schema: &Schema,
        edge_type: EdgeTypeId,
        params: &'a HopSamplingParams,
        rng_key: u64,
    ) -> Option<Self> {
        let edges = &schema.edge_types[edge_type];
        let fanout = params.get_fanout(edge_type);
        let time_dtype = edges.find_column(Role::Time).map(|(_, column)| column.dtype);
        let strategy = match params.options.strategy {
            _ if fanout == Fanout::All => SamplingStrategy::Uniform,
            SamplingStrategy::Weighted if edges.find_column(Role::Weight).is_some() => {
                SamplingStrategy::Weighted
            }
            SamplingStrategy::Latest if time_dtype.is_some() => SamplingStrategy::Latest,
            _ => SamplingStrategy::Uniform,
        };
        let held_out = HeldOutFilter::new(schema, edge_type, &params.options);
        let excluded_pairs = params
            .options
            .get_target_edge_filter(schema, edge_type)
            .map(|_| &params.excluded_pairs[..]);
        let times = time_dtype
            .filter(|_| !params.node_filters.is_empty())
            .and_then(|dtype| Some((schema.get_time_scale()?, dtype)));
        // Block sampling normally uses binary search by id, but these lists are sorted by time.
        let is_unordered =
            time_dtype.is_some() && matches!(params.method, SamplingMethod::Block { .. });
        let is_needed = strategy != SamplingStrategy::Uniform
            || held_out.is_some()
            || excluded_pairs
                .is_some_and(|pairs| !pairs.is_empty() || !params.node_filters.is_empty())
            || times.is_some()
            || is_unordered;
        let first_source_id = schema.node_id_range(edges.source).start;
        let (uniform_sampler, visible_indices, selected, smallest_arrivals) = Default::default();
        is_needed.then(|| Self {
            list_sampler: ListSampler::new(&params.method, fanout, rng_key, first_source_id),
            method: &params.method,
            fanout,
            rng_key,
            first_source_id,
            strategy,
            times,
            held_out,
            excluded_pairs,
            uniform_sampler,
            visible_indices,
            selected,
            smallest_arrivals,
        })
    }

    /// Returns whether sampling reads the edge column with `role`.
    pub fn reads_column(&self, role: Role) -> bool {
        match role {
            Role::Time => self.times.is_some(),
            Role::Weight => self.strategy == SamplingStrategy::Weighted,
            Role::Split => self.held_out.is_some_and(|held_out| held_out.reads_splits),
            Role::SiblingSplits => {
                self.held_out.is_some_and(|held_out| held_out.reads_sibling_splits)
            }
            _ => false,
        }
    }

    /// Returns whether sampling reads the sources of most lists.
    pub fn reads_sources(&self) -> bool {
        self.held_out.is_some_and(|held_out| held_out.reads_sources())
            || *self.method != SamplingMethod::Neighbor
    }

    /// Returns the indices of the edges sampled from the `list` of `node`, subject to
    /// `node_filter`.
    #[inline]
    pub fn sample_edges<T: Copy + Into<u64>>(
        &mut self,
        node: NodeId,
        node_filter: NodeFilter,
        list: &NeighborListView<'_, T>,
    ) -> &[u64] {
        let Self {
            fanout,
            first_source_id,
            held_out,
            uniform_sampler,
            visible_indices,
            selected,
            smallest_arrivals,
            ..
        } = self;
        let time = node_filter.time;
        let times = self.times.filter(|_| time != Time::UNLIMITED);
        let (first_excludable, end) = match times {
            Some((scale, dtype)) => {
                let load_time = |&bits: &u64| scale.load_time(dtype, bits);
                let end = list.times.partition_point(|bits| load_time(bits) <= time);
                let is_tied = list.times[..end].last().is_some_and(|bits| load_time(bits) == time);
                let count_earlier =
                    || list.times[..end].partition_point(|bits| load_time(bits) < time);
                (if is_tied { count_earlier() } else { end } as u64, end as u64)
            }
            None => (0, list.sources.len() as u64),
        };
        let step_pairs = self.excluded_pairs.filter(|_| first_excludable < end);
        let excluded_source = step_pairs
            .map(|_| node_filter.excluded_source)
            .filter(|&source| source != NodeFilter::NONE.excluded_source);
        let excluded_pairs = step_pairs.unwrap_or_default();
        let excluded_pairs =
            &excluded_pairs[excluded_pairs.partition_point(|pair| pair[0] < node.0)..];
        let excluded_pairs =
            &excluded_pairs[..excluded_pairs.iter().take_while(|pair| pair[0] == node.0).count()];
        let may_exclude = !excluded_pairs.is_empty() || excluded_source.is_some();
        let blocks = if let SamplingMethod::Block { blocks } = self.method {
            Some(&blocks[..])
        } else {
            None
        };
        let mask = EdgeMask {
            list,
            node,
            first_source_id: *first_source_id,
            held_out: *held_out,
            has_seed_time: times.is_some(),
            excluded_pairs,
            excluded_source,
            first_excludable,
            blocks,
        };
        let is_visible = |&index: &u64| mask.is_visible(index);
        let rng_key = self.rng_key.wrapping_add(times.map_or(0, |_| time.0 as u64));
        let sample_size = fanout.get_sample_size(end);
        visible_indices.clear();
        selected.clear();
        match (self.strategy, self.method) {
            (SamplingStrategy::Latest, _) => {
                selected.extend((0..end).rev().filter(is_visible).take(sample_size as usize));
                selected.reverse();
            }
            (SamplingStrategy::Weighted, _) => {
                // Efraimidis-Spirakis: the earliest exponential arrivals, with the weights as
                // rates.
                let rng_key = fold_in(rng_key, node.0);
                let get_weight = |index: u64| list.weights[index as usize];
                let get_arrival = |index| {
                    (
                        (sample_exponential(fold_in(rng_key, index)) / get_weight(index)).to_bits(),
                        index,
                    )
                };
                let arrivals = (0..end)
                    .filter(|&index| get_weight(index) > 0.0)
                    .filter(is_visible)
                    .map(get_arrival);
                selected.extend(
                    smallest_arrivals
                        .select(sample_size as usize, arrivals)
                        .iter()
                        .map(|&(_, index)| index),
                );
                selected.sort_unstable();
            }
            (_, SamplingMethod::Labor { .. }) => {
                let visible_edges = (0..end).filter(is_visible);
                let max_count = LaborSampler::MAX_BUFFERED_EDGES.max(sample_size as usize);
                visible_indices.extend(visible_edges.clone().take(max_count + 1));
                if let ListSampler::Labor(labor) = &mut self.list_sampler
                    && visible_indices.len() > max_count
                {
                    let edges = visible_edges
                        .map(|index| (index as usize, list.sources[index as usize].into()));
                    selected
                        .extend(labor.sample_streaming(edges).iter().map(|&index| index as u64));
                } else {
                    let sources = Vec::from_iter(
                        visible_indices.iter().map(|&index| list.sources[index as usize]),
                    );
                    self.list_sampler
                        .sample_list(node, &sources, selected, |index| visible_indices[index]);
                }
            }
            _ if held_out.is_none() && !may_exclude && blocks.is_none() => {
                uniform_sampler.sample_edges(*fanout, rng_key, node, 0, end, selected)
            }
            _ => {
                // A uniform sample of the visible edges of a uniform sample is also uniform.
                let candidate_count = sample_size + sample_size / 2 + 4;
                if end > candidate_count + MAX_SCAN_OVERHEAD {
                    uniform_sampler.sample_edges(
                        Fanout::AtMost(candidate_count as u32),
                        !rng_key,
                        node,
                        0,
                        end,
                        visible_indices,
                    );
                    mask.retain_visible(visible_indices);
                }
                if visible_indices.len() < sample_size as usize
                    && end > MAX_BUFFERED_EDGES.max(2 * sample_size)
                {
                    // One pass counts the visible edges, and a second finds the selected ones.
                    let mut visible_edges = (0..end).filter(is_visible);
                    let visible_count = visible_edges.clone().count() as u64;
                    uniform_sampler.sample_edges(
                        *fanout,
                        rng_key,
                        node,
                        0,
                        visible_count,
                        selected,
                    );
                    let mut sorted_edges = Vec::from_iter(selected.iter_mut());
                    sorted_edges.sort_unstable();
                    let mut next_index = 0;
                    for edge in sorted_edges {
                        let skip_count = *edge - next_index;
                        next_index = *edge + 1;
                        *edge = visible_edges.nth(skip_count as usize).expect("it was counted");
                    }
                    return selected;
                }
                if visible_indices.len() < sample_size as usize {
                    visible_indices.clear();
                    visible_indices.extend(0..end);
                    mask.retain_visible(visible_indices);
                }
                uniform_sampler.sample_edges(
                    *fanout,
                    rng_key,
                    node,
                    0,
                    visible_indices.len() as u64,
                    selected,
                );
                for edge in selected.iter_mut() {
                    *edge = visible_indices[*edge as usize];
                }
            }
        }
        selected
    }
}

/// Returns `-log2` of the uniform variate that `bits` determine. The system's logarithm may round
/// differently on another host, so this uses only basic arithmetic.
#[inline]
fn sample_exponential(bits: u64) -> f32 {
    let uniform = ((bits >> 40) as f32 + 0.5) / (1 << 24) as f32;
    // The mantissa is normalized to between √½ and √2, where the series converges quickly.
    let exponent =
        (uniform.to_bits() as i32 - std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let mantissa = f32::from_bits((uniform.to_bits() as i32 - (exponent << 23)) as u32);
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let series = ratio * (2.0 + ratio * ratio * (2.0 / 3.0 + ratio * ratio * 0.4));
    (-(exponent as f32) - series * std::f32::consts::LOG2_E).abs()
}

#[cfg(test)]
mod tests {
    #[test]
    fn exponential_variate_matches_standard_log2() {
        for bits in (0..2000).map(|index| crate::random::fold_in(1, index)).chain([0, u64::MAX]) {
            let expected = -(((bits >> 40) as f64 + 0.5) / f64::from(1 << 24)).log2();
            assert!((f64::from(super::sample_exponential(bits)) - expected).abs() < 1e-5, "{bits}");
        }
    }
}
