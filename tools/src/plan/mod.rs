//! Implements `bpb plan`, which predicts a cluster's performance by replaying its stores' batches.

mod replay;

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use bpb_client::{BatchOptions, DataSource, Graph, StoreChoice, build_workload, init_thread_pool};
use bpb_engine::{ReplicaOptions, Settings};
use bpb_format::Dataset;
use bpb_tabular::progress::Progress;
use bpb_wire::Role;
use serde::{Deserialize, Serialize};

use replay::StoreForecast;

use crate::cluster::RedundancyOptions;
use crate::partition::place_partitions;

/// The maximum number of stores to replay. The others are assumed to behave like them.
const MAX_REPLAYED_STORES: usize = 4;
/// The factor that packet headers and acknowledgements add to a payload, at an MTU of 1,500.
const PACKET_OVERHEAD: f64 = 1.05;

/// The options of [`compute_forecast`].
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct PlanOptions {
    /// The dataset's directory.
    pub dataset: PathBuf,
    /// The number of stores, each with one trainer; `--dram` and `--staging` apply to each store.
    pub store_count: u16,
    /// The replication settings of the planned cluster.
    pub redundancy: RedundancyOptions,
    /// Each host's network bandwidth.
    pub link_bytes_per_second: f64,
    /// Random reads per second that each host's disk sustains.
    pub disk_reads_per_second: NonZeroUsize,
    /// The model's time per step, in milliseconds; `bpb-train` reports it as compute.
    pub step_ms: u32,
    /// The number of model parameters. Default: that of bpb-train's default model.
    pub parameter_count: Option<u64>,
    /// The number of batches to replay for each store.
    pub batch_count: NonZeroUsize,
    /// The options that select the boundary replicas.
    pub replicas: ReplicaOptions,
    /// The sampling and loading options.
    pub batches: BatchOptions,
}

/// A cluster's predicted performance. Values are per batch, averaged over the replayed stores.
#[derive(Debug, Serialize)]
pub struct Forecast {
    rows_per_batch: f64,
    remote_rows_per_batch: f64,
    /// The fractions of the remote rows that the replicas and the prefetch window serve.
    replica_hit_rate: f64,
    window_hit_rate: f64,
    /// The fraction of a store's local and replicated rows that it reads from DRAM.
    dram_hit_rate: f64,
    /// The network traffic of loading alone, and of training including its gradients.
    bytes_per_batch: f64,
    training_bytes_per_batch: f64,
    /// The time per step of each resource, on the slowest store.
    network_ms: f64,
    disk_ms: f64,
    compute_ms: f64,
    bottleneck: &'static str,
    /// The combined throughput of all trainers.
    seeds_per_s: f64,
    stores: Vec<StoreForecast>,
}

/// Returns the parameter count of GraphSAGE with `layer_count` layers and a hidden width of 256.
fn count_default_parameters(graph: &Graph, layer_count: usize) -> u64 {
    let column = |role| graph.column(role).ok().map(|(_, column)| column);
    let input_width = column(Role::Features).map_or(16, |column| column.width as u64);
    let output_width = column(Role::Label).map_or(1, |column| {
        column.classes.as_ref().map_or(column.width as u64, |classes| classes.count.into())
    });
    let widths =
        [vec![input_width], vec![256; layer_count.saturating_sub(1)], vec![output_width]].concat();
    widths.windows(2).map(|layer| (2 * layer[0] + 1) * layer[1]).sum()
}

/// Predicts the performance of `options.store_count` stores. Fails if no replayed store has a seed.
pub fn compute_forecast(options: &PlanOptions) -> Result<Forecast> {
    let core_limiter = init_thread_pool(options.batches.threads)?;
    let dataset = Dataset::open(&options.dataset)?;
    let store_count = usize::from(options.store_count);
    options.batches.require_homogeneous_node_task(dataset.schema(), "bpb plan")?;
    let members = place_partitions(dataset.schema(), store_count, options.redundancy.copies, &[])?;
    // Only neighbor lists are read, so on a large graph they get the whole memory budget.
    let workload = build_workload(&options.batches, &[], None);
    let settings = Settings { workload: Some(workload), ..Settings::default() };
    let graph = Graph::from_source(DataSource::Dataset(dataset), StoreChoice::None, &settings)?
        .with_core_limiter(core_limiter);

    let nonempty_stores =
        Vec::from_iter((0..store_count).filter(|&id| !members[id].primary_partitions.is_empty()));
    let sampled_stores =
        nonempty_stores.iter().step_by(nonempty_stores.len().div_ceil(MAX_REPLAYED_STORES));
    let progress =
        Progress::new("replaying", (sampled_stores.len() * options.batch_count.get()) as u64);
    let replay = |&id: &usize| {
        replay::replay_store(&graph, options, id, &members[id], &progress).transpose()
    };
    let replayed = sampled_stores.filter_map(replay).collect::<Result<Vec<_>>>()?;
    ensure!(
        !replayed.is_empty(),
        "none of the stores that were replayed has a training node\n  help: try fewer --stores"
    );

    let mean = |get_metric: fn(&StoreForecast) -> f64| {
        replayed.iter().map(get_metric).sum::<f64>() / replayed.len() as f64
    };
    let max =
        |get_metric: fn(&StoreForecast) -> f64| replayed.iter().map(get_metric).fold(0.0, f64::max);
    let parameter_count = options
        .parameter_count
        .unwrap_or_else(|| count_default_parameters(&graph, options.batches.fanouts.len()));
    let gradient_bytes = 8.0 * parameter_count as f64 * (1.0 - 1.0 / store_count as f64);
    let rows = mean(|store| store.rows);
    let remote_rows = mean(|store| store.remote_rows);
    let disk_rows = mean(|store| store.disk_rows);
    let unreplicated_rows = remote_rows - mean(|store| store.replica_rows);
    let stage_times_ms = [
        ("compute", f64::from(options.step_ms)),
        (
            "network",
            1e3 * PACKET_OVERHEAD * (max(|store| store.payload_bytes) + gradient_bytes)
                / options.link_bytes_per_second,
        ),
        (
            "disk",
            1e3 * max(|store| store.disk_rows + store.disk_lists)
                / options.disk_reads_per_second.get() as f64,
        ),
    ];
    let (bottleneck, step_ms) = stage_times_ms
        .into_iter()
        .fold(stage_times_ms[0], |slowest, time| if time.1 > slowest.1 { time } else { slowest });
    Ok(Forecast {
        rows_per_batch: rows,
        remote_rows_per_batch: remote_rows,
        replica_hit_rate: (remote_rows - unreplicated_rows) / remote_rows.max(1.0),
        window_hit_rate: (unreplicated_rows - mean(|store| store.fetched_rows))
            / remote_rows.max(1.0),
        dram_hit_rate: 1.0 - disk_rows / (rows - unreplicated_rows).max(1.0),
        bytes_per_batch: PACKET_OVERHEAD * mean(|store| store.payload_bytes),
        training_bytes_per_batch: PACKET_OVERHEAD
            * (mean(|store| store.payload_bytes) + gradient_bytes),
        compute_ms: stage_times_ms[0].1,
        network_ms: stage_times_ms[1].1,
        disk_ms: stage_times_ms[2].1,
        bottleneck,
        seeds_per_s: 1e3 * store_count as f64 * mean(|store| store.seeds) / step_ms.max(1e-3),
        stores: replayed,
    })
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            rows_per_batch,
            remote_rows_per_batch,
            network_ms,
            disk_ms,
            compute_ms,
            bottleneck,
            seeds_per_s,
            ..
        } = self;
        let [replicas, window, dram] =
            [self.replica_hit_rate, self.window_hit_rate, self.dram_hit_rate]
                .map(|rate| 100.0 * rate);
        let [loading, training] =
            [self.bytes_per_batch, self.training_bytes_per_batch].map(|bytes| bytes / 1e6);
        writeln!(
            f,
            "{rows_per_batch:.0} rows per batch, {remote_rows_per_batch:.0} of them remote"
        )?;
        writeln!(
            f,
            "remote rows: {replicas:.1}% from replicas, {window:.1}% reused by the window"
        )?;
        writeln!(f, "local rows:  {dram:.1}% in DRAM")?;
        writeln!(f, "on the wire: {loading:.2} MB per batch, {training:.2} with gradients")?;
        writeln!(
            f,
            "ms a step:   network {network_ms:.1}, disk {disk_ms:.1}, compute {compute_ms:.1}"
        )?;
        write!(
            f,
            "the bottleneck is {bottleneck}, at {seeds_per_s:.0} seeds/s in all, from a replay of {} stores",
            self.stores.len()
        )
    }
}
