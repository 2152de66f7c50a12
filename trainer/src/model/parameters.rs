//! A model's named tensors.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use tch::{Device, Kind, Tensor};

use crate::ops::layout::get_row_bytes;
use crate::torch::copy_elements;

/// Tensors with their names, as in a safetensors file.
pub type NamedTensors = Vec<(String, Tensor)>;

/// The trainable tensors of a model.
pub struct Parameters {
    device: Device,
    /// In the order of their creation, which is the same in every run.
    named: NamedTensors,
}

impl Parameters {
    /// Creates an empty set, whose tensors will be on `device`.
    pub fn new(device: Device) -> Self {
        Self { device, named: Vec::new() }
    }

    /// Adds a tensor that is uniform in `range`, and returns it. The values are drawn on the CPU,
    /// so that a seed gives the same initialization on every device.
    pub fn add_uniform(
        &mut self,
        name: String,
        shape: &[i64],
        range: Range<f64>,
    ) -> Result<Tensor> {
        let values = Tensor::f_empty(shape, (Kind::Float, Device::Cpu))?
            .f_uniform_(range.start, range.end)?;
        let tensor = values.f_to_device(self.device)?.f_set_requires_grad(true)?;
        self.named.push((name, tensor.shallow_clone()));
        Ok(tensor)
    }

    /// Returns the tensors with their names, in the order of their creation.
    pub fn named(&self) -> &[(String, Tensor)] {
        &self.named
    }

    /// Returns the tensors in the same order.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.named.iter().map(|(_, tensor)| tensor)
    }

    /// Returns the bytes of all values.
    pub fn memory_bytes(&self) -> u64 {
        self.tensors().map(|tensor| get_row_bytes(tensor.numel())).sum()
    }

    /// Returns the gradient of `loss` for each tensor. It is zero if `loss` does not depend on it.
    pub fn compute_gradients(&self, loss: &Tensor) -> Result<Vec<Tensor>> {
        let tensors = Vec::from_iter(self.tensors());
        let mut gradients = Tensor::f_run_backward(&[loss], &tensors, false, false)?;
        for (gradient, tensor) in gradients.iter_mut().zip(tensors) {
            if !gradient.defined() {
                *gradient = tensor.f_zeros_like()?;
            }
        }
        Ok(gradients)
    }

    /// Returns a copy of the current values, on the CPU.
    pub fn copy_to_cpu(&self) -> Result<NamedTensors> {
        let copy = |(name, tensor): &(String, Tensor)| {
            Ok((
                name.clone(),
                tensor.f_detach()?.f_to_device_(Device::Cpu, Kind::Float, false, true)?,
            ))
        };
        self.named.iter().map(copy).collect()
    }

    /// Returns the BLAKE3 hash of the names and the values, in hexadecimal.
    pub fn compute_digest(&self) -> Result<String> {
        let mut hasher = blake3::Hasher::new();
        for (name, tensor) in &self.named {
            hasher
                .update(name.as_bytes())
                .update(&copy_elements(&tensor.f_to_device(Device::Cpu)?));
        }
        Ok(hasher.finalize().to_hex().to_string())
    }
}

/// Returns whether every value of `tensors`, which are on the CPU, is finite.
pub fn are_finite(tensors: &[(String, Tensor)]) -> bool {
    tensors
        .iter()
        .all(|(_, tensor)| copy_elements::<f32>(tensor).iter().all(|value| value.is_finite()))
}

/// Overwrites each of `tensors` with the one of `values` whose name is `prefix` plus its own.
///
/// # Errors
/// Fails if that value is missing, or has another shape.
pub fn assign_tensors(
    tensors: &[(String, Tensor)],
    values: &[(String, Tensor)],
    prefix: &str,
) -> Result<()> {
    let values: HashMap<_, _> = values
        .iter()
        .filter_map(|(name, value)| Some((name.strip_prefix(prefix)?, value)))
        .collect();
    for (name, tensor) in tensors {
        let value = values
            .get(name.as_str())
            .with_context(|| format!("tensor {prefix}{name} is missing"))?;
        ensure!(
            value.size() == tensor.size(),
            "tensor {prefix}{name} has shape {:?}, expected {:?}",
            value.size(),
            tensor.size()
        );
        tensor.f_detach()?.f_copy_(value)?;
    }
    Ok(())
}
