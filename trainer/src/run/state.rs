//! Defines a run's state apart from its tensors. The JSON forms are part of the checkpoint format.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use bpb_client::{BatchSizeStats, StageTimings};
use serde::{Deserialize, Serialize};

use crate::model::{FeatureSchema, GraphTypes, ModelConfig, Target};
use crate::summary::Evaluation;

/// The settings that earlier releases did not record, each with the value that their runs had.
const ADDED_SETTINGS: [(&str, &str); 1] = [("keep-edge-types", "")];

/// The metadata that is needed to interpret a model's weights.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelMetadata {
    /// The content hash of the dataset that the model was trained on.
    #[serde(rename = "dataset")]
    pub dataset_id: String,
    /// The architecture and its hyperparameters.
    #[serde(flatten)]
    pub config: ModelConfig,
    /// The quantity that the model predicts.
    pub target: Target,
    /// Whether the inputs are derived from the graph's structure instead of stored features.
    pub structural_features: bool,
    /// The schema of the input features. It is `None` in files of releases that did not record it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub features: Option<FeatureSchema>,
    /// The node and edge types of a heterogeneous model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub types: Option<GraphTypes>,
    /// For a heterogeneous or link model, the batch options that prediction samples with.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sampling: BTreeMap<String, String>,
}

/// A line of `metrics.jsonl`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum MetricsRecord {
    /// The means over the steps since the last such record.
    Steps {
        /// The number of steps completed.
        step: usize,
        /// The mean loss per seed.
        loss: f64,
        /// The mean number of seeds per batch.
        seeds: f64,
        /// The mean number of rows per batch.
        rows: f64,
        /// The maximum number of rows in a batch.
        rows_max: usize,
    },
    /// The results of one epoch.
    Epoch(Box<EpochRecord>),
}

/// The training loss, evaluation metrics and timings of one epoch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EpochRecord {
    /// The epoch's number.
    pub epoch: usize,
    /// The number of steps completed at the end of the epoch.
    pub step: usize,
    /// The mean training loss per seed.
    pub loss: f64,
    /// The metrics of the evaluated splits.
    #[serde(flatten)]
    pub evaluation: Evaluation,
    /// The duration of the evaluation.
    pub evaluation_seconds: f64,
    /// The time that a step spent in each stage.
    #[serde(flatten)]
    pub stages: StageTimings,
}

/// Accumulates the batch sizes and the loss of consecutive steps.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LossAccumulator {
    /// The batch size statistics.
    pub sizes: BatchSizeStats,
    /// The sum of the seeds' losses.
    #[serde(rename = "loss")]
    pub loss_sum: f64,
}

impl LossAccumulator {
    /// Returns the mean loss per seed, or 0 if there are no seeds.
    pub fn mean_loss(&self) -> f64 {
        self.loss_sum / self.sizes.seed_count.max(1) as f64
    }

    /// Adds the steps of `other`.
    pub fn merge(&mut self, other: &Self) {
        self.sizes.merge(&other.sizes);
        self.loss_sum += other.loss_sum;
    }
}

/// The progress of a run, which a checkpoint stores beside the tensors.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunState {
    /// The metadata of the model.
    #[serde(rename = "description")]
    pub metadata: ModelMetadata,
    /// The options that determine the sequence of steps, keyed by name.
    pub plan: BTreeMap<String, String>,
    /// The number of steps completed. The next batch and its dropout are functions of it.
    pub step: usize,
    /// The most recent training loss.
    pub last_loss: f64,
    /// The steps since the last [`MetricsRecord::Steps`].
    #[serde(rename = "unrecorded")]
    pub unrecorded_steps: LossAccumulator,
    /// The steps since the last [`MetricsRecord::Epoch`].
    #[serde(rename = "epoch")]
    pub epoch_steps: LossAccumulator,
    /// The epoch with the best selection score so far.
    #[serde(rename = "best")]
    pub best_epoch: Option<EpochRecord>,
    /// All records so far, in order.
    pub history: Vec<MetricsRecord>,
}

impl RunState {
    /// Creates the state of a run that has taken no step.
    pub fn new(metadata: ModelMetadata, plan: BTreeMap<String, String>) -> Self {
        Self {
            metadata,
            plan,
            step: 0,
            last_loss: 0.0,
            unrecorded_steps: LossAccumulator::default(),
            epoch_steps: LossAccumulator::default(),
            best_epoch: None,
            history: Vec::new(),
        }
    }

    /// Returns the epoch records in `history`, in order.
    pub fn iter_epochs(&self) -> impl DoubleEndedIterator<Item = &EpochRecord> {
        self.history.iter().filter_map(|record| {
            if let MetricsRecord::Epoch(epoch) = record { Some(&**epoch) } else { None }
        })
    }

    /// Returns the name and value of each setting that determines the run's results.
    pub fn list_settings(&self) -> Result<Vec<(String, String)>> {
        let ModelMetadata { dataset_id: dataset, config, sampling, .. } = &self.metadata;
        let config: BTreeMap<String, serde_json::Value> =
            serde_json::from_value(serde_json::to_value(config)?)?;
        let config =
            config.into_iter().map(|(name, value)| (name, value.to_string().replace('"', "")));
        Ok([("dataset".into(), dataset.clone())]
            .into_iter()
            .chain(config)
            .chain(self.plan.clone())
            .chain(sampling.clone())
            .collect())
    }

    /// Fails unless this run can resume with the settings of `requested`, naming each difference.
    pub fn check_resumable(&self, requested: &Self) -> Result<()> {
        let differences = list_differences(
            self.list_settings()?,
            BTreeMap::from_iter(requested.list_settings()?),
        );
        ensure!(
            differences.is_empty(),
            "{}\n  help: resume it with its own dataset and options, or choose another --out",
            differences.join("; ")
        );
        Ok(())
    }
}

/// Describes each setting that differs between a `saved` and a `requested` run. A setting that
/// only one of them has is a difference, unless [`ADDED_SETTINGS`] accounts for it.
fn list_differences(
    saved: Vec<(String, String)>,
    mut requested: BTreeMap<String, String>,
) -> Vec<String> {
    let mut differences = Vec::new();
    let mut compared_names = BTreeSet::new();
    for (name, saved_value) in saved {
        if !compared_names.insert(name.clone()) {
            continue;
        }
        match requested.remove(&name) {
            Some(value) if value == saved_value => {}
            Some(value) => differences.push(format!("its {name} is {saved_value}, not {value}")),
            None => differences
                .push(format!("its {name} is {saved_value}, but this run has no such setting")),
        }
    }
    for (name, value) in requested {
        if !ADDED_SETTINGS.contains(&(&name, &value)) {
            differences.push(format!("it has no {name} setting, but this run's is {value}"));
        }
    }
    differences
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compare(saved: &[(&str, &str)], requested: &[(&str, &str)]) -> Vec<String> {
        let to_owned = |&(name, value): &(&str, &str)| (name.to_owned(), value.to_owned());
        list_differences(
            saved.iter().map(to_owned).collect(),
            requested.iter().map(to_owned).collect(),
        )
    }

    #[test]
    fn renamed_setting_is_a_difference() {
        let expected = [
            "its seed is 1, but this run has no such setting",
            "it has no rng-seed setting, but this run's is 1",
        ];
        assert_eq!(compare(&[("seed", "1")], &[("rng-seed", "1")]), expected);
    }

    #[test]
    fn added_setting_must_have_its_earlier_value() {
        assert_eq!(compare(&[], &[("keep-edge-types", "")]), [""; 0]);
        let expected = ["it has no keep-edge-types setting, but this run's is buys"];
        assert_eq!(compare(&[], &[("keep-edge-types", "buys")]), expected);
    }
}
