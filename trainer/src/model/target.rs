//! What a model predicts, and its loss.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tch::{Kind, Reduction, Tensor};

use crate::torch::upload_slice;

/// The meaning of a model's outputs. Its JSON form is part of the checkpoint format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Target {
    /// Single-label classification. With two classes, the second is the positive one.
    Class {
        /// The number of classes.
        count: usize,
        /// The classes' names, or none if the labels are integers.
        names: Vec<String>,
    },
    /// Multi-label classification: a binary decision for each class.
    Classes {
        /// The number of classes.
        count: usize,
        /// The classes' names, or none.
        names: Vec<String>,
    },
    /// Regression. Output `j` represents `output · deviation[j] + mean[j]`.
    Values {
        /// The mean of each label column over the training nodes.
        mean: Vec<f32>,
        /// The standard deviation of each.
        deviation: Vec<f32>,
    },
    /// Link prediction from the dot product of two nodes' embeddings.
    Link {
        /// The width of an embedding.
        width: usize,
    },
}

impl Target {
    /// Returns the width of the model's last layer.
    pub fn output_width(&self) -> usize {
        match self {
            Self::Class { count, .. } | Self::Classes { count, .. } => *count,
            Self::Values { mean, .. } => mean.len(),
            Self::Link { width } => *width,
        }
    }

    /// Returns a phrase for messages, such as "one of 7 classes".
    pub fn describe(&self) -> String {
        match self {
            Self::Class { count, .. } => format!("one of {count} classes"),
            Self::Classes { count, .. } => format!("any of {count} classes"),
            Self::Link { .. } => "links".into(),
            Self::Values { mean, .. } if mean.len() == 1 => "a number".into(),
            Self::Values { mean, .. } => format!("{} numbers", mean.len()),
        }
    }

    /// Returns the loss of each row of `outputs`: the mean over its `labels`, where a NaN label is
    /// unknown and contributes 0.
    pub fn compute_losses(&self, outputs: &Tensor, labels: &[f32]) -> Result<Tensor> {
        let to_device = |values: &[f32]| upload_slice(values, outputs.device());
        let labels = to_device(labels)?.f_view([outputs.size()[0], -1])?;
        let is_unknown = labels.f_isnan()?;
        let labels = labels.f_masked_fill(&is_unknown, 0.0)?;
        let losses = match self {
            Self::Class { .. } => outputs
                .f_log_softmax(1, None)?
                .f_gather(1, &labels.f_to_kind(Kind::Int64)?, false)?
                .f_neg()?,
            Self::Classes { .. } | Self::Link { .. } => outputs
                .f_binary_cross_entropy_with_logits::<Tensor>(
                    &labels,
                    None,
                    None,
                    Reduction::None,
                )?,
            Self::Values { mean, deviation } => outputs
                .f_sub(&labels.f_sub(&to_device(mean)?)?.f_div(&to_device(deviation)?)?)?
                .f_square()?,
        };
        Ok(losses.f_masked_fill(&is_unknown, 0.0)?.f_mean_dim(1, false, None)?)
    }

    /// Converts `outputs` to probabilities, or to values in the labels' units.
    pub fn compute_scores(&self, outputs: &Tensor) -> Result<Tensor> {
        Ok(match self {
            Self::Class { .. } => outputs.f_softmax(1, None)?,
            Self::Classes { .. } | Self::Link { .. } => outputs.f_sigmoid()?,
            Self::Values { mean, deviation } => outputs
                .f_mul(&Tensor::f_from_slice(deviation)?)?
                .f_add_(&Tensor::f_from_slice(mean)?)?,
        })
    }
}

/// Returns the index of the first largest of `scores`.
pub fn find_best_class(scores: &[f32]) -> usize {
    (1..scores.len()).fold(0, |best, class| if scores[class] > scores[best] { class } else { best })
}
