//! Computes evaluation metrics for node and link predictions.

mod auc;

use std::fmt;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use auc::ScoreSet;
pub use auc::SpillOptions;

use crate::distributed::ProcessGroup;
use crate::model::{Target, find_best_class};

const HITS_THRESHOLDS: [(&str, f64); 3] =
    [("hits_at_1", 1.0), ("hits_at_10", 10.0), ("hits_at_50", 50.0)];

/// The metrics of one split. Those that do not apply to the target are `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Metrics {
    /// The fraction of correct predictions. For multi-label targets, each label counts separately.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
    /// The ROC-AUC. For multi-label targets, the mean over the labels that have both classes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auc: Option<f64>,
    /// The micro-averaged F1 score.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub f1: Option<f64>,
    /// The root mean squared error of a regression, in the labels' units.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rmse: Option<f64>,
    /// The mean reciprocal rank of each link among its ranking negatives.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mrr: Option<f64>,
    /// The fractions of links that rank within the top 1, 10 and 50.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hits: Option<[f64; 3]>,
}

impl Metrics {
    /// Returns the name and value of each metric that is present.
    pub fn iter_named(&self) -> impl Iterator<Item = (&'static str, f64)> + use<> {
        let scalars = [
            ("accuracy", self.accuracy),
            ("auc", self.auc),
            ("f1", self.f1),
            ("rmse", self.rmse),
            ("mrr", self.mrr),
        ];
        let hits = HITS_THRESHOLDS
            .into_iter()
            .zip(self.hits.into_iter().flatten())
            .map(|((name, _), fraction)| (name, fraction));
        scalars.into_iter().filter_map(|(name, value)| Some((name, value?))).chain(hits)
    }

    /// Returns the score that selects the best epoch, where higher is better. Accuracy breaks ties,
    /// since a model can rank every node correctly long before its threshold is calibrated.
    pub fn get_selection_score(&self, target: &Target) -> Option<(f64, Option<f64>)> {
        let score = match target {
            Target::Classes { count: 2.., .. } => self.f1.or(self.accuracy),
            _ => self.auc.or(self.accuracy).or(self.rmse.map(|error| -error)),
        };
        Some((score?, self.accuracy))
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format_metric = |(name, value): (&str, f64)| match name {
            "accuracy" => format!("accuracy {:.2}%", 100.0 * value),
            "auc" => format!("ROC-AUC {value:.4}"),
            _ => format!("{} {value:.4}", name.to_uppercase().replace("_AT_", "@")),
        };
        f.write_str(&Vec::from_iter(self.iter_named().map(format_metric)).join(", "))
    }
}

/// Accumulates the statistics of predictions, from which [`Metrics`] are computed.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct MetricAccumulator {
    #[serde(rename = "known")]
    label_count: u64,
    #[serde(rename = "right")]
    correct_count: u64,
    true_positives: u64,
    squared_error: f64,
    reciprocal_ranks: f64,
    hits: [u64; 3],
    /// The scores of binary decisions, which ranks exchange separately from the counts.
    #[serde(skip)]
    scores: ScoreSet,
}

impl MetricAccumulator {
    /// Creates an empty accumulator whose node scores spill according to `spill_options`.
    pub fn new(spill_options: SpillOptions) -> Self {
        Self { scores: ScoreSet::new(spill_options), ..Self::default() }
    }

    /// Adds one node's `outputs` and `label`. Label values that are NaN are unknown and skipped.
    pub fn add_node(&mut self, target: &Target, outputs: &[f32], label: &[f32]) -> Result<()> {
        self.scores.reserve(label.len())?;
        for (column, &expected) in
            label.iter().enumerate().filter(|(_, expected)| !expected.is_nan())
        {
            self.label_count += 1;
            let score = match target {
                Target::Class { count: 2, .. } => outputs[1] - outputs[0],
                Target::Classes { .. } | Target::Link { .. } => outputs[column],
                Target::Class { .. } => {
                    self.correct_count += u64::from(find_best_class(outputs) == expected as usize);
                    continue;
                }
                Target::Values { mean, deviation } => {
                    let value = f64::from(outputs[column]) * f64::from(deviation[column])
                        + f64::from(mean[column]);
                    self.squared_error += (value - f64::from(expected)).powi(2);
                    continue;
                }
            };
            self.correct_count += u64::from((score > 0.0) == (expected > 0.0));
            self.true_positives += u64::from(score > 0.0 && expected > 0.0);
            self.scores.push(column, score, expected > 0.0);
        }
        Ok(())
    }

    /// Adds the scores of links. `negative_scores` are those of random pairs, for ROC-AUC.
    /// `ranking_scores` has an equal number of ranking negatives for each link. A tie counts half.
    pub fn add_links(
        &mut self,
        positive_scores: &[f32],
        negative_scores: &[f32],
        ranking_scores: &[f32],
    ) {
        for (positive_score, ranking_scores) in positive_scores
            .iter()
            .zip(ranking_scores.chunks(ranking_scores.len() / positive_scores.len()))
        {
            let rank = 1.0
                + ranking_scores
                    .iter()
                    .map(|ranking_score| {
                        f64::from(
                            u8::from(ranking_score > positive_score)
                                + u8::from(ranking_score >= positive_score),
                        ) / 2.0
                    })
                    .sum::<f64>();
            (self.label_count, self.reciprocal_ranks) =
                (self.label_count + 1, self.reciprocal_ranks + rank.recip());
            for (hits, (_, max_rank)) in self.hits.iter_mut().zip(HITS_THRESHOLDS) {
                *hits += u64::from(rank <= max_rank);
            }
        }
        for (scores, is_positive) in [(negative_scores, false), (positive_scores, true)] {
            for &score in scores {
                self.scores.push(0, score, is_positive);
            }
        }
    }

    /// Adds another rank's counts.
    fn merge(mut self, other: Self) -> Self {
        (self.label_count, self.correct_count) =
            (self.label_count + other.label_count, self.correct_count + other.correct_count);
        self.true_positives += other.true_positives;
        self.squared_error += other.squared_error;
        self.reciprocal_ranks += other.reciprocal_ranks;
        for (hits, other_hits) in self.hits.iter_mut().zip(other.hits) {
            *hits += other_hits;
        }
        self
    }

    /// Returns the metrics of all ranks' predictions, or `None` if no label was seen. Every rank
    /// calls this, and keeps the scores that it receives within `spill_options`.
    pub fn compute_metrics(
        mut self,
        target: &Target,
        group: &ProcessGroup,
        spill_options: &SpillOptions,
    ) -> Result<Option<Metrics>> {
        let mut scores = std::mem::take(&mut self.scores);
        if !group.is_single_process() {
            scores = scores.partition_by_column(group, spill_options.clone())?;
        }
        let mut areas = group.all_gather(&scores.compute_areas()?)?.concat();
        // The mean must not depend on which rank had which column.
        areas.sort_unstable_by_key(|&(column, _)| column);
        let areas = Vec::from_iter(areas.into_iter().map(|(_, area)| area));
        let total = if group.is_single_process() {
            self
        } else {
            group.all_gather(&self)?.into_iter().fold(Self::default(), Self::merge)
        };
        Ok(total.summarize(target, &areas))
    }

    /// `areas` has the ROC-AUC of each label column that has both classes.
    fn summarize(&self, target: &Target, areas: &[f64]) -> Option<Metrics> {
        let label_count = (self.label_count > 0).then_some(self.label_count as f64)?;
        if let Target::Values { .. } = target {
            return Some(Metrics {
                rmse: Some((self.squared_error / label_count).sqrt()),
                ..Metrics::default()
            });
        }
        if let Target::Link { .. } = target {
            let mrr = self.reciprocal_ranks / label_count;
            let hits = self.hits.map(|hits| hits as f64 / label_count);
            return Some(Metrics {
                auc: areas.first().copied(),
                mrr: Some(mrr),
                hits: Some(hits),
                ..Metrics::default()
            });
        }
        let is_binary = matches!(target, Target::Class { count: 2, .. } | Target::Classes { .. });
        let f1_divisor = 2 * self.true_positives + self.label_count - self.correct_count;
        Some(Metrics {
            accuracy: Some(self.correct_count as f64 / label_count),
            auc: (!areas.is_empty()).then(|| areas.iter().sum::<f64>() / areas.len() as f64),
            f1: (is_binary && f1_divisor > 0)
                .then(|| 2.0 * self.true_positives as f64 / f1_divisor as f64),
            ..Metrics::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNKNOWN: f32 = f32::NAN;

    fn compute_node_metrics(target: Target, nodes: &[(&[f32], &[f32])]) -> Metrics {
        let mut accumulator = MetricAccumulator::default();
        for (outputs, label) in nodes {
            accumulator.add_node(&target, outputs, label).unwrap();
        }
        compute_metrics(accumulator, &target)
    }

    fn compute_metrics(accumulator: MetricAccumulator, target: &Target) -> Metrics {
        let spill_options = SpillOptions { buffer_bytes: 0, directory: std::env::temp_dir() };
        accumulator
            .compute_metrics(target, &ProcessGroup::single_process(), &spill_options)
            .unwrap()
            .unwrap()
    }

    #[test]
    fn metrics_match_their_definitions_and_skip_unknown_labels() {
        let class = |count| Target::Class { count, names: Vec::new() };
        let multi_class = compute_node_metrics(
            class(3),
            &[
                (&[0.0, 2.0, 1.0], &[1.0]),
                (&[3.0, 2.0, 1.0], &[2.0]),
                (&[3.0, 0.0, 0.0], &[UNKNOWN]),
            ],
        );
        assert_eq!(multi_class, Metrics { accuracy: Some(0.5), ..Metrics::default() });

        // Positives score 2 and -1, and negatives -1 and -3: three ordered pairs and one tie.
        let binary = compute_node_metrics(
            class(2),
            &[
                (&[0.0, 2.0], &[1.0]),
                (&[1.0, 0.0], &[1.0]),
                (&[1.0, 0.0], &[0.0]),
                (&[3.0, 0.0], &[0.0]),
            ],
        );
        assert_eq!(
            binary,
            Metrics {
                accuracy: Some(0.75),
                auc: Some(0.875),
                f1: Some(2.0 / 3.0),
                ..Metrics::default()
            }
        );

        let multi_label = Target::Classes { count: 2, names: Vec::new() };
        let multi_label = compute_node_metrics(
            multi_label,
            &[
                (&[1.0, 1.0], &[1.0, UNKNOWN]),
                (&[2.0, 1.0], &[0.0, 1.0]),
                (&[-1.0, -1.0], &[0.0, 1.0]),
            ],
        );
        assert_eq!(
            multi_label,
            Metrics {
                accuracy: Some(0.6),
                auc: Some(0.5),
                f1: Some(2.0 / 3.0),
                ..Metrics::default()
            }
        );

        // The first link outranks its negatives. The second is below one and tied with two.
        let mut links = MetricAccumulator::default();
        links.add_links(&[5.0, 1.0], &[0.0, 2.0], &[4.0, 3.0, 2.0, 1.0, 1.0, 2.0]);
        let links = compute_metrics(links, &Target::Link { width: 1 });
        assert_eq!(
            (links.auc, links.mrr, links.hits),
            (Some(0.75), Some(2.0 / 3.0), Some([0.5, 1.0, 1.0]))
        );

        let regression = Target::Values { mean: vec![10.0], deviation: vec![2.0] };
        assert_eq!(
            compute_node_metrics(
                regression,
                &[(&[1.0], &[13.0]), (&[0.0], &[3.0]), (&[9.0], &[UNKNOWN])]
            )
            .rmse,
            Some(5.0)
        );
    }
}
