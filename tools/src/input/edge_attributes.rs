//! Defines the attributes and the split of an edge type, as a reader returns them.

use std::ops::Range;

use anyhow::{Result, bail};
use bpb_sampling::PairSplitter;
use bpb_wire::{InputColumn, Role, Split, TimeScale};
use serde::Deserialize;

use super::edge_layout::EdgeAttributeLayout;
use super::edges::{EdgeList, NodePair, SKIPPED_EDGE};
use super::rows::RowSource;
use super::times::{SplitTimes, TimeList};
use crate::spill::{Spool, Workspace};

/// The attributes of one edge type as they were read, with one entry per input edge.
#[derive(Default)]
pub struct EdgeAttributes {
    /// The time of each edge.
    pub times: Option<TimeList>,
    /// The weight of each edge.
    pub weights: Option<Spool<f32>>,
    /// The feature row of each edge.
    pub features: Option<Box<dyn RowSource>>,
    /// The input columns of the times, the weights and the features.
    pub inputs: Vec<(Role, InputColumn)>,
    /// The pairs that the input assigns to a split.
    pub listed_splits: Vec<(Split, EdgeList)>,
}

/// The method that assigns edges to splits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SplitMethod {
    /// Each pair of nodes falls in one split.
    #[default]
    Random,
    /// Each edge falls in the split of its own time, and the earliest are for training.
    Time,
}

impl SplitMethod {
    /// Returns the name that the manifest's notes store.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Random => "random",
            Self::Time => "time",
        }
    }
}

/// The requested split of an edge type, for link prediction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EdgeSplit {
    /// The fractions of the edges for training, validation and test.
    pub fractions: [f64; 3],
    /// The method that assigns edges to splits.
    pub method: SplitMethod,
    /// The seed of a random split.
    pub seed: u64,
}

/// The rule that computes an edge's split.
#[derive(Clone, Copy)]
pub enum SplitRule {
    /// By a hash of the edge's endpoints.
    Pair(PairSplitter),
    /// By the edge's time.
    Time(SplitTimes),
}

impl EdgeAttributes {
    /// Returns the row layout for these attributes, with a split column if `has_splits`.
    pub fn create_layout(&self, has_splits: bool) -> EdgeAttributeLayout {
        EdgeAttributeLayout {
            time_dtype: self.times.as_ref().map(TimeList::get_dtype),
            has_weights: self.weights.is_some(),
            feature_width: self.features.as_ref().map_or(0, |rows| rows.width()),
            has_splits,
            ..EdgeAttributeLayout::default()
        }
    }

    /// Builds the attribute row of each of `edges`. `rule` assigns splits.
    pub fn attach_to(
        &self,
        edges: &mut EdgeList,
        time_scale: TimeScale,
        rule: Option<SplitRule>,
        workspace: Workspace<'_>,
    ) -> Result<()> {
        let layout = EdgeAttributeLayout { time_scale, ..self.create_layout(rule.is_some()) };
        edges.attach_rows(layout, workspace, |range, pairs, layout| {
            self.build_rows(range, pairs, rule, layout)
        })
    }

    /// Returns the rows of the edges at `range`, whose endpoints are `pairs`, and updates the
    /// statistics in `layout`. Fails on a feature that is not finite.
    fn build_rows(
        &self,
        range: Range<usize>,
        pairs: &[NodePair],
        rule: Option<SplitRule>,
        layout: &mut EdgeAttributeLayout,
    ) -> Result<Vec<u32>> {
        let times =
            self.times.as_ref().map(|times| times.read_times(range.clone(), layout.time_scale));
        let times = times.transpose()?.unwrap_or_default();
        let weights = self.weights.as_ref().map(|weights| weights.read_range(range.clone()));
        let weights = weights.transpose()?.unwrap_or_default();
        let features = self.features.as_ref().map(|rows| rows.read_rows(range.clone()));
        let features = features.transpose()?.unwrap_or_default();
        if let Some((value_index, rows)) =
            features.iter().position(|value| !value.is_finite()).zip(self.features.as_ref())
        {
            bail!(
                "{}: a feature is {}",
                rows.describe_location(range.start + value_index / layout.feature_width),
                features[value_index]
            );
        }
        let mut rows = Vec::with_capacity(pairs.len() * layout.row_width());
        for (index, &pair) in pairs.iter().enumerate() {
            let is_kept = pair != SKIPPED_EDGE;
            if let Some(time) = times.get(index) {
                rows.extend(bytemuck::cast::<_, [u32; 2]>(time.0));
            }
            if let Some(&weight) = weights.get(index) {
                layout.has_negative_weights |= is_kept && weight < 0.0;
                rows.push(weight.to_bits());
            }
            rows.extend_from_slice(bytemuck::cast_slice(
                &features[index * layout.feature_width..][..layout.feature_width],
            ));
            if let Some(rule) = rule {
                let split = match rule {
                    SplitRule::Pair(split) => split.get_split(pair[0].into(), pair[1].into()),
                    SplitRule::Time(split_times) => split_times.get_split(times[index]),
                };
                layout.split_counts[usize::from(split)] += u64::from(is_kept);
                rows.push(split.into());
            }
        }
        Ok(rows)
    }
}
