//! Implements `bpb policies`, which replays one trace under each cache policy and Belady's optimum.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use bpb_client::{
    Batch, BatchOptions, BatchingMode, DataSource, Graph, Loader, Plan, Prefetch, Rank,
    StoreChoice, build_workload, resolve_builder_count,
};
use bpb_engine::planner::AccessTracer;
use bpb_engine::storage::{InitialCacheState, PageLayout};
use bpb_engine::{PolicyKind, Settings, Workload};
use bpb_format::Dataset;
use bpb_tabular::progress::Progress;
use bpb_wire::{BatchSpec, NodeId, SamplerInput};
use bytesize::ByteSize;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

/// The options of [`compare_policies`].
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct PoliciesOptions {
    /// The dataset's directory.
    pub dataset: PathBuf,
    /// The cache capacity.
    pub cache: ByteSize,
    /// The number of epochs to replay.
    pub epochs: NonZeroUsize,
    /// Take the seeds from a different id range than the one that the cache was planned for.
    pub move_seeds: bool,
    /// The sampling and loading options.
    pub batches: BatchOptions,
}

/// The results of `bpb policies`. Each vector of counts has the number of pages for each epoch.
#[derive(Debug, Serialize)]
pub struct Report {
    #[serde(rename = "unit_bytes")]
    page_bytes: usize,
    #[serde(rename = "cached_share")]
    cached_fraction: f64,
    reads: Vec<usize>,
    policies: Vec<PolicyResult>,
}

#[derive(Debug, Serialize)]
struct PolicyResult {
    policy: String,
    misses: Vec<usize>,
    migrations: Vec<usize>,
}

/// The distinct pages that each batch reads.
type Trace = Vec<Vec<u32>>;

/// Returns each batch's number of misses, and the number of pages that migrate into the cache of
/// `capacity` pages after it. Migration is modeled as instantaneous.
fn replay_policy(
    kind: PolicyKind,
    layout: &PageLayout,
    initial_state: InitialCacheState,
    capacity: usize,
    trace: &Trace,
) -> Result<Vec<[usize; 2]>> {
    let mut policy = kind.create_policy(layout, initial_state, capacity)?;
    let costs = vec![1.0; layout.tables.len()];
    policy.update_target(capacity, &costs);
    let replay_batch = |batch: &Vec<u32>| {
        let previous_resident = policy.target_resident_set().clone();
        policy.record_accesses(batch);
        policy.update_target(capacity, &costs);
        [
            batch.iter().filter(|&&page| !previous_resident[page as usize]).count(),
            policy.target_resident_set().difference_count(&previous_resident),
        ]
    };
    Ok(trace.iter().map(replay_batch).collect())
}

/// Returns the counts of [`replay_policy`] for Belady's optimal policy, which keeps the pages that
/// are read again soonest. It also chooses the initial cache contents.
fn replay_belady(page_count: usize, capacity: usize, trace: &Trace) -> Vec<[usize; 2]> {
    let mut next_read = vec![trace.len() as u32; page_count];
    // Pages that the same batch reads next are interchangeable, so only their counts are kept.
    let count_by_time = |mut times: Vec<u32>| {
        times.sort_unstable();
        Vec::from_iter(times.chunk_by(PartialEq::eq).map(|run| (run[0], run.len())))
    };
    let mut reuses = Vec::from_iter(trace.iter().enumerate().rev().map(|(time, batch)| {
        let swap_next_read =
            |&page: &u32| std::mem::replace(&mut next_read[page as usize], time as u32);
        count_by_time(batch.iter().map(swap_next_read).collect())
    }));
    let mut resident = BTreeMap::from_iter(count_by_time(next_read));
    let mut resident_count = page_count;
    let replay_batch = |(time, batch): (u32, &Vec<u32>)| {
        while let Some(mut latest) = resident.last_entry().filter(|_| resident_count > capacity) {
            let evicted_count = *latest.get().min(&(resident_count - capacity));
            *latest.get_mut() -= evicted_count;
            resident_count -= evicted_count;
            if *latest.get() == 0 {
                latest.remove();
            }
        }
        let misses = batch.len() - resident.remove(&time).unwrap_or(0);
        for (next_time, count) in reuses.pop().expect("reuses has one entry per batch") {
            *resident.entry(next_time).or_default() += count;
        }
        resident_count += misses;
        [misses; 2]
    };
    (0..).zip(trace).map(replay_batch).collect()
}

/// Returns `seeds.len()` new seeds from the id range that has the fewest of the sorted `seeds`.
fn shift_seeds(seeds: &[NodeId], node_count: u64) -> Vec<NodeId> {
    let count = seeds.len() as u64;
    let stride = (node_count / count / 2).clamp(1, 4);
    let count_seeds_in_range = |first: u64| {
        seeds.partition_point(|seed| seed.0 < first + stride * count)
            - seeds.partition_point(|seed| seed.0 < first)
    };
    let starts = (0..=64).map(|index| (node_count - stride * count) / 64 * index);
    let first = starts.min_by_key(|&first| count_seeds_in_range(first)).unwrap_or(0);
    (0..count).map(|index| NodeId(first + index * stride)).collect()
}

/// Samples `options.epochs` epochs of batches, and replays their page accesses under each policy.
pub fn compare_policies(options: &PoliciesOptions) -> Result<Report> {
    let dataset = Dataset::open(&options.dataset)?;
    let workload = build_workload(&options.batches, &Workload::DEFAULT_COLUMNS, None);
    options.batches.require_homogeneous_node_task(dataset.schema(), "bpb policies")?;
    let settings = Settings {
        storage: options.batches.storage.clone(),
        workload: Some(workload.clone()),
        ..Settings::default()
    };
    let graph = Graph::from_source(
        DataSource::Dataset(Dataset::open(&options.dataset)?),
        StoreChoice::None,
        &settings,
    )?;
    let tracer = AccessTracer::new(&dataset, &workload)?;
    let training_seeds = graph.list_training_or_all_nodes()?;
    let layout = &tracer.layout;
    let capacity =
        (options.cache.0 as usize / tracer.layout.page_bytes).min(tracer.layout.page_count);
    ensure!(capacity > 0, "--cache must hold at least one page of {} bytes", layout.page_bytes);
    let seeds = if options.move_seeds {
        shift_seeds(&training_seeds, graph.schema().node_count())
    } else {
        training_seeds.clone()
    };

    let plan = Plan::for_nodes(
        &graph,
        &options.batches,
        seeds.clone(),
        BatchingMode::Count,
        Rank::SINGLE_PROCESS,
    )?;
    let batch_count = plan.steps_per_epoch().saturating_mul(options.epochs.get());
    let spec = BatchSpec::new(workload.fanouts.clone(), Vec::new());
    let loader = Loader::new(
        &graph,
        spec,
        plan.iter_steps().take(batch_count),
        Prefetch::with_threads(resolve_builder_count(options.batches.threads)),
    )?;
    let progress = Progress::new("tracing", batch_count as u64);
    let trace_batch =
        |(step, batch): (bpb_client::Result<SamplerInput>, bpb_client::Result<Batch>)| {
            progress.advance(1);
            let batch = batch?;
            Ok(tracer.list_accessed_pages(&step?, batch.nodes(), &batch.shape().nodes_per_hop))
        };
    let trace = plan.iter_steps().zip(loader).map(trace_batch).collect::<Result<Trace>>()?;
    drop((progress, graph));

    let mut runs = vec![
        (PolicyKind::Priority, &training_seeds, ""),
        (PolicyKind::Fifo, &training_seeds, ""),
        (PolicyKind::Lru, &training_seeds, ""),
    ];
    runs.extend(options.move_seeds.then_some((PolicyKind::Priority, &seeds, ", planned afresh")));
    let sum_by_epoch = |counts: Vec<usize>| {
        counts.chunks(plan.steps_per_epoch()).map(|epoch| epoch.iter().sum()).collect()
    };
    let create_result = |policy, counts: Vec<[usize; 2]>| {
        let [misses, migrations] =
            [0, 1].map(|index| sum_by_epoch(counts.iter().map(|count| count[index]).collect()));
        PolicyResult { policy, misses, migrations }
    };
    let run_policy = |(kind, seeds, name_suffix): (PolicyKind, &Vec<NodeId>, &str)| {
        Ok(create_result(
            kind.name() + name_suffix,
            replay_policy(kind, layout, tracer.plan_initial_state(seeds)?, capacity, &trace)?,
        ))
    };
    let mut policies = runs.into_par_iter().map(run_policy).collect::<Result<Vec<_>>>()?;
    policies
        .push(create_result("belady".into(), replay_belady(layout.page_count, capacity, &trace)));
    Ok(Report {
        page_bytes: layout.page_bytes,
        cached_fraction: capacity as f64 / layout.page_count as f64,
        reads: sum_by_epoch(trace.iter().map(Vec::len).collect()),
        policies,
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{:.1}% of the pages of {} bytes are cached",
            100.0 * self.cached_fraction,
            self.page_bytes
        )?;
        write!(f, "miss rate and (migrations) per epoch:")?;
        for PolicyResult { policy, misses, migrations } in &self.policies {
            write!(f, "\n{policy:<25}")?;
            for ((misses, migrations), reads) in misses.iter().zip(migrations).zip(&self.reads) {
                write!(
                    f,
                    " {:>6.2}% {:<11}",
                    100.0 * *misses as f64 / *reads as f64,
                    format!("({migrations})")
                )?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use bpb_sampling::random::uniform_index;

    use super::*;

    #[test]
    fn belady_replay_matches_naive_implementation() {
        for case in 0..50 {
            let trace: Trace = (0..30)
                .map(|time| {
                    (0..40)
                        .filter(|&page| uniform_index(case, time * 40 + u64::from(page), 4) == 0)
                        .collect()
                })
                .collect();
            let capacity = 1 + case as usize % 25;
            let mut resident = Vec::from_iter(0..40);
            let expected = (0..trace.len()).map(|time| {
                resident.sort_by_key(|page| {
                    trace[time..]
                        .iter()
                        .position(|batch| batch.contains(page))
                        .unwrap_or(usize::MAX)
                });
                resident.truncate(capacity);
                let missed = Vec::from_iter(
                    trace[time].iter().copied().filter(|page| !resident.contains(page)),
                );
                resident.extend(&missed);
                [missed.len(); 2]
            });
            assert_eq!(Vec::from_iter(expected), replay_belady(40, capacity, &trace));
        }
    }
}
