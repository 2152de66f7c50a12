//! The JSON that the binaries print and store, as structs.
//!
//! Indexing a `serde_json::Value` with a missing key yields `Null`, so two reports that both lack a
//! key would compare equal. Here a missing key fails deserialization, or panics in its accessor.
//! These types are independent of the product's, so they also pin the spelling of each key.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A JSON object. Unlike a [`Value`], it panics when it is indexed with a missing key.
pub type JsonObject = BTreeMap<String, Value>;

/// The output of `bpb bench --digest --json`.
#[derive(Clone, Debug, Deserialize)]
pub struct BenchReport {
    /// The hash of every batch's contents.
    pub batch_digest: String,
    /// The coefficient of variation of the row count per batch.
    pub rows_cv: f64,
    /// The counters of the engine that built the batches.
    pub storage: StorageStats,
}

/// The output of `bpb-train --json`.
#[derive(Clone, Debug, Deserialize)]
pub struct TrainingReport {
    /// The hash of the final weights.
    pub weights_digest: String,
    /// The step count since the run first started.
    pub steps: u64,
    /// The checkpoint's step, if the run was resumed.
    pub resumed_from_step: Option<u64>,
    /// Whether `--patience` ended the run.
    pub stopped_early: bool,
    /// The mean loss over the last step's seeds.
    pub last_loss: f64,
    /// The peak resident memory in MiB.
    pub peak_rss_mb: f64,
    /// The name of the slowest stage.
    pub bottleneck: String,
    /// The mean milliseconds per step of each stage, such as `sampling_ms`.
    pub stages: BTreeMap<String, f64>,
    /// The counters of the engine that built the batches.
    pub storage: StorageStats,
    #[serde(flatten)]
    other_keys: JsonObject,
}

impl TrainingReport {
    /// Returns a number whose presence depends on the task or the options, such as `test_accuracy`
    /// or `best_epoch`. Panics if `key` is missing.
    #[track_caller]
    pub fn get_metric(&self, key: &str) -> f64 {
        match self.other_keys.get(key).and_then(Value::as_f64) {
            Some(value) => value,
            None => panic!("no numeric key {key:?} in {self:?}"),
        }
    }

    /// Returns whether the report has the metric `key`.
    pub fn has_metric(&self, key: &str) -> bool {
        self.other_keys.contains_key(key)
    }
}

/// One line of a run's `metrics.jsonl`, without its timings.
#[derive(Debug, Deserialize, PartialEq)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum MetricsRecord {
    /// The record of consecutive steps.
    Steps {
        /// The last of the steps.
        step: u64,
        /// Their mean loss.
        loss: f64,
    },
    /// The record of an evaluated epoch.
    Epoch {
        /// The epoch's last step.
        step: u64,
        /// The epoch's mean loss.
        loss: f64,
        /// The validation metrics by name.
        valid: BTreeMap<String, f64>,
    },
}

/// The output of `bpb-train predict --json`.
#[derive(Debug, Deserialize)]
pub struct PredictionReport {
    /// The MiB of intermediate rows that were written to disk.
    pub spilled_mb: f64,
    /// The peak resident memory in MiB.
    pub peak_rss_mb: f64,
}

/// The counters of a store or of an embedded engine.
#[derive(Clone, Debug, Deserialize, PartialEq)]
pub struct StorageStats {
    /// Where the data resides, such as `all in DRAM`.
    #[serde(rename = "storage")]
    pub description: String,
    /// The reads of feature rows.
    pub rows: TierHits,
    /// The reads of neighbor lists.
    #[serde(rename = "lists")]
    pub neighbor_lists: TierHits,
    /// The reads of other stores' partitions.
    pub traffic: TrafficStats,
    /// The number of pages read from disk.
    #[serde(rename = "disk_units")]
    pub disk_pages: u64,
    /// The number of bytes read from disk.
    pub disk_bytes: u64,
    /// The number of failed disk reads.
    pub disk_errors: u64,
    /// The number of pages that moved into the DRAM cache.
    pub migrations: u64,
    /// The memory budget.
    pub dram_bytes: u64,
    /// The reserved bytes by memory category.
    pub memory_bytes: BTreeMap<String, u64>,
}

/// Read counts by the tier that served them.
#[derive(Clone, Debug, Deserialize, PartialEq)]
pub struct TierHits {
    /// The reads served from DRAM.
    pub dram: u64,
    /// The reads served from the prefetch window.
    pub window: u64,
    /// The reads that waited for the disk.
    pub disk: u64,
}

/// The counters of reads from other stores' partitions.
#[derive(Clone, Debug, Deserialize, PartialEq)]
pub struct TrafficStats {
    /// The number of requested rows that another store owns.
    pub remote_rows: u64,
    /// The number of rows fetched over the network.
    pub fetched_rows: u64,
    /// The number of rows read from boundary replicas on disk.
    pub replica_rows_from_disk: u64,
    /// The number of neighbor lists read from boundary replicas.
    pub replica_lists: u64,
    /// The size of the boundary replicas.
    pub replica_bytes: u64,
    /// The number of requests to other stores.
    pub requests: u64,
}

/// The output of `bpb inspect --json` for a dataset. Equality covers every key.
#[derive(Clone, Debug, Deserialize, PartialEq)]
pub struct DatasetReport {
    /// The hash of the manifest.
    #[serde(rename = "identity")]
    pub content_hash: String,
    /// The node count over all types.
    #[serde(rename = "nodes")]
    pub node_count: usize,
    /// The edge count over all types.
    #[serde(rename = "edges")]
    pub edge_count: usize,
    /// The number of features per node.
    pub feature_width: usize,
    /// The number of label classes, or 0 if the labels are not classes.
    #[serde(rename = "classes")]
    pub class_count: usize,
    /// The number of partitions.
    #[serde(rename = "pieces")]
    pub partition_count: u64,
    /// The size of all arrays.
    pub bytes: u64,
    /// The node columns.
    pub columns: Vec<ColumnReport>,
    /// The node types, in schema order.
    pub node_types: Vec<TypeReport>,
    /// The edge types, in schema order.
    pub edge_types: Vec<TypeReport>,
    /// The decisions of ingestion, by topic.
    pub notes: BTreeMap<String, String>,
    #[serde(flatten)]
    other_keys: JsonObject,
}

/// A node type or an edge type of a [`DatasetReport`].
#[derive(Clone, Debug, Deserialize, PartialEq)]
pub struct TypeReport {
    /// The type's name.
    pub name: String,
    /// The number of nodes or edges.
    pub count: usize,
    /// The type's columns.
    pub columns: Vec<ColumnReport>,
    #[serde(flatten)]
    other_keys: JsonObject,
}

/// A column of a [`DatasetReport`].
#[derive(Clone, Debug, Deserialize, PartialEq)]
pub struct ColumnReport {
    /// The column's name.
    pub name: String,
    /// The `name` and `width` of each input column. Only tables with a header have any.
    #[serde(default)]
    pub inputs: Vec<JsonObject>,
    #[serde(flatten)]
    other_keys: JsonObject,
}

/// The output of `bpb inspect --stores N --json`.
#[derive(Debug, Deserialize, PartialEq)]
pub struct PlacementReport {
    /// The fraction of edges whose endpoints are on different stores.
    pub edge_cut: f64,
    /// The largest store's edge count divided by the mean.
    pub imbalance: f64,
    /// The load of each store.
    pub stores: Vec<StoreLoad>,
    /// The keys that do not depend on the placement.
    #[serde(flatten)]
    pub dataset: DatasetReport,
}

/// The partitions of one store in a [`PlacementReport`].
#[derive(Debug, Deserialize, PartialEq)]
pub struct StoreLoad {
    /// The size of their arrays.
    pub bytes: u64,
    /// Their node count.
    #[serde(rename = "nodes")]
    pub node_count: u64,
    /// Their training node count.
    #[serde(rename = "seeds")]
    pub seed_count: u64,
    #[serde(flatten)]
    other_keys: JsonObject,
}

/// The output of `bpb inspect --json` for a running cluster.
#[derive(Debug, Deserialize)]
pub struct ClusterReport {
    /// The counters of each store.
    #[serde(rename = "live")]
    pub store_stats: Vec<StorageStats>,
    /// The keys that do not depend on the running stores.
    #[serde(flatten)]
    pub placement: PlacementReport,
}

/// The output of `bpb inspect --node ID --json`.
#[derive(Debug, Deserialize, PartialEq)]
pub struct NodeReport {
    /// The user's id: a number or a string.
    pub id: Value,
    /// The array of the in-neighbors' ids.
    pub neighbors: Value,
    /// The array of features.
    pub features: Value,
    /// The label, which is `Null` for an unlabeled node.
    pub label: Value,
    /// The name of the split, or `Null`.
    pub split: Value,
}

/// The output of `bpb plan --json`.
#[derive(Debug, Deserialize)]
pub struct PlanReport {
    /// The name of the slowest resource.
    pub bottleneck: String,
    /// The estimates of each store.
    pub stores: Vec<StoreEstimate>,
}

/// The per-batch estimates of one store in a [`PlanReport`].
#[derive(Debug, Deserialize)]
pub struct StoreEstimate {
    /// The number of rows that another store owns.
    pub remote_rows: f64,
    /// The number of rows fetched over the network.
    pub fetched_rows: f64,
}

/// The output of `bpb policies --json`.
#[derive(Debug, Deserialize)]
pub struct PolicyReport {
    policies: Vec<PolicySimulation>,
}

#[derive(Debug, Deserialize)]
struct PolicySimulation {
    policy: String,
    misses: Vec<u64>,
}

impl PolicyReport {
    /// Returns the cache misses of `policy` in `epoch`, which counts from 0.
    pub fn get_miss_count(&self, policy: &str, epoch: usize) -> u64 {
        let simulation = self.policies.iter().find(|simulation| simulation.policy == policy);
        simulation.unwrap_or_else(|| panic!("no policy {policy:?} in {self:?}")).misses[epoch]
    }
}

/// A dataset's `manifest.json`.
#[derive(Debug, Deserialize)]
pub struct ManifestFile {
    /// The hash of `dataset`.
    #[serde(rename = "identity")]
    pub content_hash: String,
    /// The hashed part.
    pub dataset: ManifestBody,
}

impl ManifestFile {
    /// Reads the manifest in `dataset_directory`.
    pub fn read(dataset_directory: &Path) -> Self {
        let bytes = std::fs::read(dataset_directory.join("manifest.json")).unwrap();
        serde_json::from_slice(&bytes).unwrap()
    }
}

/// The `dataset` object of a [`ManifestFile`].
#[derive(Debug, Deserialize, Serialize)]
pub struct ManifestBody {
    /// The schema. Read it with [`Value::pointer`], which returns `None` for a missing key.
    pub schema: Value,
    /// The size and checksum of each array file, by file name.
    pub files: BTreeMap<String, ArrayChecksum>,
    #[serde(flatten)]
    other_keys: JsonObject,
}

/// An array file's entry in a [`ManifestBody`].
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct ArrayChecksum {
    /// The size of the data, without the footer.
    pub bytes: u64,
    /// The hash of the footer, which contains the block checksums.
    pub digest: String,
}
