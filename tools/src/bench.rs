//! Implements `bpb bench`, which measures batch loading throughput without a model.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use bpb_client::{
    BatchOptions, BatchingMode, Graph, Loader, Plan, Prefetch, Rank, ThroughputMeter,
    ThroughputReport, WARM_UP_STEPS, build_spec, build_workload, init_thread_pool,
};
use bpb_engine::Workload;
use bpb_wire::{Role, StoreStats};
use serde::{Deserialize, Serialize};

/// The options of [`run_benchmark`].
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct BenchOptions {
    /// A dataset's directory, or a cluster.toml.
    pub source: PathBuf,
    /// The number of batches to time, after three warm-up batches.
    pub batch_count: NonZeroUsize,
    /// Also hash every batch; the measured time includes the hashing.
    pub digest: bool,
    /// The sampling and loading options.
    pub batches: BatchOptions,
}

/// The results of `bpb bench`.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The throughput and the time spent in each stage.
    #[serde(flatten)]
    pub throughput: ThroughputReport,
    /// The number of sequences of nearby seeds, if the seed order uses them.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "sequences")]
    pub sequence_count: Option<usize>,
    /// The BLAKE3 hash of all batches, if `--digest` was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch_digest: Option<String>,
    /// The storage statistics of the engine that built the batches.
    pub storage: StoreStats,
}

/// Loads and times `options.batch_count` batches. The seeds are the training links or nodes, or
/// every node if there are none, and each rank loads its own shard of them.
pub fn run_benchmark(options: &BenchOptions) -> Result<Report> {
    let core_limiter = init_thread_pool(options.batches.threads)?;
    let prefetch = Prefetch::from_options(&options.batches);
    let graph = Graph::open_with_options(
        &options.source,
        &options.batches,
        Some(build_workload(&options.batches, &Workload::DEFAULT_COLUMNS, Some(prefetch))),
        0,
    )?
    .with_core_limiter(core_limiter);
    let batches = &options.batches;
    let rank = Rank::from_environment()?;
    let target_edge_type = batches.task_options.find_target_edge_type(graph.schema())?;
    let roles = Workload::DEFAULT_COLUMNS
        .into_iter()
        .filter(|&(role, _)| target_edge_type.is_none() || role != Role::Label);
    let columns = roles.flat_map(|(role, scope)| {
        graph
            .schema()
            .node_columns()
            .filter(move |entry| entry.2.role == role)
            .map(move |entry| (entry.0, scope))
    });
    let spec = build_spec(graph.schema(), batches, columns.collect())?;
    eprintln!("batches are built {}", graph.describe_builder_location());
    let plan = match target_edge_type {
        Some(edge_type) => {
            Plan::for_training_links(&graph, batches, edge_type, BatchingMode::Count, rank)?
        }
        None => {
            let graph = graph.select_seed_type(batches.node_type.as_deref())?;
            Plan::for_nodes(
                &graph,
                batches,
                graph.list_training_or_all_nodes()?,
                BatchingMode::Count,
                rank,
            )?
        }
    };
    // The plan is infinite, so the prefetch queue is as full when timing stops as when it starts.
    let mut loader = Loader::new(&graph, spec, plan.iter_steps(), prefetch)?;

    let mut meter = ThroughputMeter::default();
    let mut hasher = options.digest.then(blake3::Hasher::new);
    while loader.get_profile().step_count < options.batch_count.get().saturating_add(WARM_UP_STEPS)
    {
        let batch = loader.next().expect("the plan is infinite")?;
        meter.begin_batch(batch.to_micro_batch());
        if let Some(hasher) = &mut hasher {
            batch.hash_into(hasher);
        }
        meter.end_batch(loader.pause_timing(), batch.memory_bytes());
    }
    Ok(Report {
        throughput: meter.create_report(loader.builder_count()),
        sequence_count: plan.sequence_count(),
        storage: graph.fetch_builder_stats(),
        batch_digest: hasher.map(|hasher| hasher.finalize().to_hex().to_string()),
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.throughput.fmt(f)?;
        if let Some(count) = self.sequence_count {
            write!(f, "\n{count} sequences of nearby seeds")?;
        }
        write!(f, "\n{}", self.storage)?;
        if let Some(digest) = &self.batch_digest {
            write!(f, "\ndigest {digest}")?;
        }
        Ok(())
    }
}
