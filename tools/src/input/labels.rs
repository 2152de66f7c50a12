//! Defines the kinds of node label.

use anyhow::Result;
use bpb_tabular::parallel::split_range;

use super::rows::RowSource;

/// The labels of one node type.
pub enum Labels {
    /// One class per node.
    MultiClass {
        /// Each node's class index, or -1 if it is unknown.
        classes: Vec<i32>,
        /// The class names. It is empty if the classes were given as numbers.
        names: Vec<String>,
    },
    /// Any number of classes per node.
    MultiLabel {
        /// For each node and class: 1, 0, or -1 or NaN if it is unknown.
        rows: Box<dyn RowSource>,
        /// The class names. It is empty if the classes were given as numbers.
        names: Vec<String>,
    },
    /// Regression targets, with NaN for an unknown value.
    Regression(Box<dyn RowSource>),
}

impl Labels {
    /// Classifies the `node_count` rows of a matrix: as multi-label if every value is 1, 0, -1 or
    /// NaN, and otherwise as regression targets.
    pub fn from_rows(rows: Box<dyn RowSource>, node_count: usize) -> Result<Self> {
        for range in split_range(0..node_count, (1usize << 16).div_ceil(rows.width())) {
            if !rows
                .read_rows(range)?
                .iter()
                .all(|value| value.is_nan() || [-1.0, 0.0, 1.0].contains(value))
            {
                return Ok(Self::Regression(rows));
            }
        }
        Ok(Self::MultiLabel { rows, names: Vec::new() })
    }
}
