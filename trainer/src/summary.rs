//! The report of a training run. Its JSON form is the output of `bpb-train --json`.

use std::collections::BTreeMap;
use std::fmt;

use bpb_client::ThroughputReport;
use bpb_wire::StoreStats;
use serde::{Deserialize, Serialize};

use crate::metrics::Metrics;

/// The results and the throughput of a run.
#[derive(Debug, Serialize)]
pub struct Summary {
    /// The throughput of this rank.
    #[serde(flatten)]
    pub speed: ThroughputReport,
    /// The index of this rank.
    pub rank: usize,
    /// The number of ranks.
    #[serde(rename = "ranks")]
    pub rank_count: usize,
    /// The mean time that a step waited for the other ranks' gradients, which counts as compute.
    pub exchange_ms: f64,
    /// How full-batch training was divided among the ranks.
    #[serde(flatten)]
    pub full_batch: Option<FullBatchStats>,
    /// The number of steps since the run first started.
    #[serde(rename = "steps")]
    pub step_count: usize,
    /// The step of the checkpoint that this process continued.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resumed_from_step: Option<usize>,
    /// Whether early stopping ended the run.
    pub stopped_early: bool,
    /// The mean loss of the last step's seeds.
    pub last_loss: f64,
    /// `cpu` or `cuda`.
    pub device: &'static str,
    /// The precision of training's matrix products.
    pub precision: &'static str,
    /// The peak memory of libtorch's tensors and of the device pipeline, if it was measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_device_mb: Option<u64>,
    /// The statistics of the device pipeline, if it was used.
    #[serde(rename = "feeding", skip_serializing_if = "Option::is_none")]
    pub device_loader: Option<DeviceLoaderStats>,
    /// The statistics of the engine that built the batches.
    pub storage: StoreStats,
    /// A hash of the final weights.
    pub weights_digest: String,
    /// The epoch with the best validation metric.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_epoch: Option<usize>,
    /// The metrics of that epoch.
    #[serde(flatten, serialize_with = "serialize_by_split_and_metric")]
    pub best: Evaluation,
}

/// The metrics of the held-out splits. A split without a labeled node or a link has `None`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Evaluation {
    /// The metrics of the validation split.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub valid: Option<Metrics>,
    /// The metrics of the test split.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test: Option<Metrics>,
}

impl Evaluation {
    /// Returns the name and the metrics of each split that has any.
    pub fn splits(&self) -> impl Iterator<Item = (&'static str, Metrics)> + use<> {
        [("valid", self.valid), ("test", self.test)]
            .into_iter()
            .filter_map(|(name, metrics)| Some((name, metrics?)))
    }
}

impl fmt::Display for Evaluation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.splits().try_for_each(|(split, metrics)| write!(f, "; {split} {metrics}"))
    }
}

/// The load of each rank in full-batch training. Times and sizes are the means of a step since the
/// last remapping.
#[derive(Debug, Serialize)]
pub struct FullBatchStats {
    /// The number of partitions of each rank.
    #[serde(rename = "pieces_by_rank")]
    pub partitions_by_rank: Vec<usize>,
    /// The time that each rank computed.
    pub compute_ms_by_rank: Vec<f64>,
    /// The time that each rank waited for the others.
    pub waiting_ms_by_rank: Vec<f64>,
    /// The halo rows that all ranks sent.
    pub sent_mb_per_step: f64,
    /// The number of times that partitions were moved.
    #[serde(rename = "remappings")]
    pub remapping_count: usize,
}

/// The caches and the work of the device pipeline.
#[derive(Debug, Serialize)]
pub struct DeviceLoaderStats {
    /// The feature rows in device memory.
    pub row_cache_mb: f64,
    /// The adjacency lists in device memory.
    pub list_cache_mb: f64,
    /// The rows and lists in pinned host memory.
    pub pinned_mb: f64,
    /// The fraction of the batches' rows that did not have to be staged.
    pub row_hit_rate: f64,
    /// The fraction of the sampled adjacency lists that were cached.
    pub list_hit_rate: f64,
    /// The fraction of the steps that the device sampled.
    #[serde(rename = "device_share")]
    pub device_fraction: f64,
    /// The rows that missed the device cache, in a mean step.
    pub staged_mb_per_step: f64,
    /// The number of batches that exceeded the buffers' capacity.
    pub overflows: u64,
    /// The training thread's kernel and graph launches, over the whole run.
    pub launches: u64,
    /// Its device allocations.
    pub allocations: u64,
    /// Its waits for the device.
    pub synchronizations: u64,
}

/// Writes keys such as `valid_accuracy` and `test_auc`.
fn serialize_by_split_and_metric<S: serde::Serializer>(
    evaluation: &Evaluation,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let entries = evaluation.splits().flat_map(|(split, metrics)| {
        metrics.iter_named().map(move |(name, value)| (format!("{split}_{name}"), value))
    });
    BTreeMap::from_iter(entries).serialize(serializer)
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step_count, last_loss, speed, rank, rank_count, exchange_ms, .. } = self;
        let ending = if self.stopped_early { ", stopped early" } else { "" };
        write!(f, "{step_count} steps{ending}, last loss {last_loss:.4}\n{speed}")?;
        if let Some(peak_mb) = self.peak_device_mb {
            let variation = 100.0 * speed.step_memory_cv;
            write!(f, "\npeak device memory {peak_mb} MiB; step memory varies by {variation:.1}%")?;
        }
        if let Some(stats) = &self.device_loader {
            write!(
                f,
                "\ndevice cache: {:.0} MiB of rows, {:.0} MiB of adjacency lists, row hit rate {:.1}%; the device sampled {:.0}% of the steps",
                stats.row_cache_mb,
                stats.list_cache_mb,
                100.0 * stats.row_hit_rate,
                100.0 * stats.device_fraction
            )?;
        }
        if *rank_count > 1 {
            write!(
                f,
                "\nrank {rank} of {rank_count} waited {exchange_ms:.1} ms per step for the others"
            )?;
            if let Some(FullBatchStats {
                partitions_by_rank,
                compute_ms_by_rank,
                remapping_count,
                ..
            }) = &self.full_batch
            {
                write!(
                    f,
                    "\nafter {remapping_count} remappings, the ranks have {partitions_by_rank:?} partitions and compute for {compute_ms_by_rank:.0?} ms"
                )?;
            }
        }
        if let Some(epoch) = self.best_epoch {
            write!(f, "\nbest epoch {epoch}{}", self.best)?;
        }
        Ok(())
    }
}
