//! Tests of the uniform, LABOR and block samplers against reference implementations.

use std::collections::{HashMap, HashSet};

use bpb_sampling::random::{fmix32, fold_in, uniform_index};
use bpb_sampling::{ListSampler, UniformSampler};
use bpb_wire::{Fanout, NodeId, SamplingMethod};

fn sample_uniform(
    sampler: &mut UniformSampler,
    rng_key: u64,
    node: u64,
    degree: u64,
    count: u32,
) -> Vec<u64> {
    // The offsets exceed 32 bits, as in a partition of a very large graph.
    let first_edge = 5 << 32;
    let mut selected = Vec::new();
    sampler.sample_edges(
        Fanout::AtMost(count),
        rng_key,
        NodeId(node),
        first_edge,
        degree,
        &mut selected,
    );
    selected.into_iter().map(|edge| edge - first_edge).collect()
}

/// The textbook form of Floyd's algorithm.
fn sample_floyd_reference(rng_key: u64, node: u64, degree: u64, count: u64) -> Vec<u64> {
    if count >= degree {
        return (0..degree).collect();
    }
    let mut selected = Vec::new();
    for last in degree - count..degree {
        let edge = uniform_index(fold_in(rng_key, node), last, last + 1);
        selected.push(if selected.contains(&edge) { last } else { edge });
    }
    selected
}

/// Asserts that the chi-square statistic of `counts` is within five standard deviations of its
/// mean.
#[track_caller]
fn assert_uniform(counts: &[u64], variance_factor: f64) {
    let expected = counts.iter().sum::<u64>() as f64 / counts.len() as f64;
    let chi_square =
        counts.iter().map(|&count| (count as f64 - expected).powi(2) / expected).sum::<f64>()
            / variance_factor;
    let degrees_of_freedom = counts.len() as f64 - 1.0;
    assert!(
        (chi_square - degrees_of_freedom).abs() < 5.0 * (2.0 * degrees_of_freedom).sqrt(),
        "{chi_square} on {degrees_of_freedom} degrees of freedom"
    );
}

#[test]
fn uniform_sample_matches_floyd_reference_without_duplicates() {
    let mut sampler = UniformSampler::default();
    for case in 0..3000 {
        let degree = uniform_index(case, 0, 300);
        let count = uniform_index(case, 1, 100);
        let selected = sample_uniform(&mut sampler, case, case * 7, degree, count as u32);
        assert_eq!(selected, sample_floyd_reference(case, case * 7, degree, count));
        assert_eq!(HashSet::<&u64>::from_iter(&selected).len() as u64, count.min(degree));
        assert!(selected.iter().all(|&edge| edge < degree));
    }
}

#[test]
fn uniform_subsets_are_equally_likely_across_batches_and_nodes() {
    let mut sampler = UniformSampler::default();
    for across_nodes in [false, true] {
        let mut counts = HashMap::new();
        for trial in 0..120_000 {
            let (rng_key, node) = if across_nodes { (9, trial) } else { (fold_in(9, trial), 4) };
            let subset: u64 = sample_uniform(&mut sampler, rng_key, node, 10, 3)
                .iter()
                .map(|edge| 1 << edge)
                .sum();
            *counts.entry(subset).or_insert(0) += 1;
        }
        assert_eq!(counts.len(), 120);
        assert_uniform(&Vec::from_iter(counts.into_values()), 1.0);
    }
}

#[test]
fn edges_of_high_degree_node_are_equally_likely() {
    let mut sampler = UniformSampler::default();
    for count in [5, 200] {
        let mut counts = vec![0; 1000];
        for trial in 0..20_000 {
            for edge in sample_uniform(&mut sampler, fold_in(1, trial), 4, 1000, count) {
                counts[edge as usize] += 1;
            }
        }
        assert_uniform(&counts, 1.0 - f64::from(count) / 1000.0);
    }
}

fn sample_from_list(method: SamplingMethod, rng_key: u64, count: u32, list: &[u64]) -> Vec<u64> {
    let mut selected = Vec::new();
    ListSampler::new(&method, Fanout::AtMost(count), rng_key, 0).sample_list(
        NodeId(4),
        list,
        &mut selected,
        |index| NodeId(list[index]),
    );
    selected.into_iter().map(|node| node.0).collect()
}

/// Returns a sorted list with duplicates and with ids above 32 bits.
fn generate_neighbor_list(case: u64, degree: u64) -> Vec<u64> {
    let mut list = Vec::from_iter(
        (0..degree)
            .map(|edge| uniform_index(fold_in(case, 9), edge, 4 * degree) << (case % 3 * 14)),
    );
    list.sort_unstable();
    list
}

/// Computes every edge's variate, sorts the edges by it, and returns the first `count`.
fn sample_labor_reference(rng_key: u64, age: u64, count: usize, list: &[u64]) -> Vec<u64> {
    const GOLDEN_RATIO: u32 = 0x9E37_79B9;
    if count >= list.len() {
        return list.into();
    }
    let get_rank = |&index: &usize| {
        let mut id = list[index] as u32 ^ fmix32((list[index] >> 32) as u32);
        if index > 0 && list[index] == list[index - 1] {
            id ^= (index as u32).wrapping_mul(GOLDEN_RATIO);
        }
        let generation = (age >> 32) + u64::from(id.wrapping_mul(GOLDEN_RATIO) < age as u32);
        let variate = fmix32(id ^ fold_in(rng_key, generation) as u32);
        if list.len() <= 4096 && count <= 32 { variate >> 12 } else { variate }
    };
    let mut indices = Vec::from_iter(0..list.len());
    indices.sort_by_key(get_rank);
    indices[..count].iter().map(|&index| list[index]).collect()
}

#[test]
fn labor_selects_smallest_variates() {
    for case in 0..1500 {
        let degree = if case % 50 == 0 { 4090 + case / 50 } else { uniform_index(case, 0, 300) };
        let list = generate_neighbor_list(case, degree);
        let count = uniform_index(case, 1, 48);
        let age = fold_in(case, 2) >> 20;
        assert_eq!(
            sample_from_list(SamplingMethod::Labor { age }, case, count as u32, &list),
            sample_labor_reference(case, age, count as usize, &list)
        );
    }
}

#[test]
fn labor_subsets_and_parallel_edges_are_equally_likely() {
    let list = Vec::from_iter(100..110);
    let mut subsets = HashMap::new();
    let mut repeated_count = 0;
    for trial in 0..120_000 {
        let method = || SamplingMethod::Labor { age: (trial << 32) + (1 << 31) };
        let subset: u64 =
            sample_from_list(method(), 9, 3, &list).iter().map(|id| 1 << (id - 100)).sum();
        *subsets.entry(subset).or_insert(0) += 1;
        repeated_count += u64::from(sample_from_list(method(), trial, 1, &[7, 7, 7, 8]) == [7]);
    }
    assert_eq!(subsets.len(), 120);
    assert_uniform(&Vec::from_iter(subsets.into_values()), 1.0);
    assert!(repeated_count.abs_diff(90_000) < 750, "{repeated_count}");
}

#[test]
fn labor_overlap_decays_with_age_until_independent_after_one_generation() {
    let list = Vec::from_iter(0..4000);
    let sample_at_age = |generations: f64| {
        HashSet::<u64>::from_iter(sample_from_list(
            SamplingMethod::Labor { age: (generations * 2f64.powi(32)) as u64 },
            3,
            400,
            &list,
        ))
    };
    for (later_age, expected) in [(0.7, 400), (0.8, 364), (1.2, 220), (1.7, 40)] {
        let overlap_count = sample_at_age(0.7).intersection(&sample_at_age(later_age)).count();
        assert!(overlap_count.abs_diff(expected) < 30, "{overlap_count} of 400 after {later_age}");
    }
}

#[test]
fn block_sample_matches_floyd_reference_on_neighbors_in_blocks() {
    for case in (0..900).step_by(3) {
        let list = generate_neighbor_list(case, uniform_index(case, 0, 200));
        let count = uniform_index(case, 1, 40);
        let blocks = vec![0..20, 90..91, 91..150, 400..400, 500..700];
        let block_neighbors = Vec::from_iter(
            list.iter().copied().filter(|id| blocks.iter().any(|block| block.contains(id))),
        );
        let expected = sample_floyd_reference(case, 4, block_neighbors.len() as u64, count)
            .into_iter()
            .map(|edge| block_neighbors[edge as usize]);
        assert_eq!(
            sample_from_list(SamplingMethod::Block { blocks }, case, count as u32, &list),
            Vec::from_iter(expected)
        );
    }
}
