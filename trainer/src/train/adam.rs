//! Adam as `torch.optim.Adam` defines it. tch's optimizer does not expose its moments.

use anyhow::Result;
use tch::Tensor;

use super::AdamConfig;
use crate::model::parameters::{NamedTensors, Parameters};
use crate::torch::{AdamHyperparameters, AdamTensors, run_fused_adam};

pub(super) const BETAS: (f64, f64) = (0.9, 0.999);
pub(super) const EPSILON: f64 = 1e-8;

/// The state of the optimizer.
pub struct Adam {
    /// The hyperparameters.
    pub config: AdamConfig,
    /// For each parameter: the running mean of its gradient, and then that of its square.
    pub moments: NamedTensors,
}

impl Adam {
    /// Creates an optimizer for `parameters`, with zero moments.
    pub fn new(parameters: &Parameters, config: AdamConfig) -> Result<Self> {
        let mut moments = Vec::new();
        for (name, tensor) in parameters.named() {
            for moment in ["exp_avg", "exp_avg_sq"] {
                moments.push((format!("{moment}.{name}"), tensor.f_zeros_like()?));
            }
        }
        Ok(Self { config, moments })
    }

    /// Returns, for `step_number`, the learning rate divided by the first moment's bias correction,
    /// and the square root of the second moment's.
    pub(super) fn get_bias_corrections(&self, step_number: usize) -> (f64, f64) {
        let get_correction = |beta: f64| 1.0 - beta.powf(step_number as f64);
        (self.config.learning_rate / get_correction(BETAS.0), get_correction(BETAS.1).sqrt())
    }

    /// Updates `parameters` with their `gradients`. `step_number` counts from 1.
    pub fn apply_step(
        &mut self,
        step_number: usize,
        parameters: &Parameters,
        gradients: &[Tensor],
    ) -> Result<()> {
        let _no_grad = tch::no_grad_guard();
        let gradients =
            gradients.iter().map(Tensor::f_contiguous).collect::<Result<Vec<_>, _>>()?;
        let list_moments =
            |order| self.moments.iter().skip(order).step_by(2).map(|(_, moment)| moment).collect();
        let tensors = AdamTensors {
            parameters: parameters.tensors().collect(),
            gradients: gradients.iter().collect(),
            first_moments: list_moments(0),
            second_moments: list_moments(1),
        };
        let AdamConfig { learning_rate, weight_decay } = self.config;
        let hyperparameters = AdamHyperparameters {
            learning_rate,
            beta1: BETAS.0,
            beta2: BETAS.1,
            weight_decay,
            epsilon: EPSILON,
        };
        run_fused_adam(tensors, step_number, hyperparameters)
    }
}
