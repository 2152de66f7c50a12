//! Validates, normalizes and quantizes node features.

use std::ops::Range;

use anyhow::{Result, bail};
use bpb_tabular::parallel::{map_in_order, split_range};
use bpb_wire::{Column, Dtype, Role, Scaling};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use serde::Deserialize;

use super::columns::ColumnWriter;
use crate::input::RowSource;

/// A normalization that is applied to each feature row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Normalization {
    /// Divide each row by the sum of its absolute values.
    L1,
}

/// The data type in which features are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FeatureDtype {
    /// A 32-bit float.
    #[default]
    F32,
    /// An IEEE 754 16-bit float.
    F16,
    /// A bfloat16.
    Bf16,
    /// Quantized to 255 steps over each feature's range.
    Int8,
}

/// Writes the feature column of one node type.
pub struct FeatureWriter<'a> {
    /// The feature rows, in input order.
    pub rows: &'a dyn RowSource,
    /// The normalization to apply to each row, if any.
    pub normalization: Option<Normalization>,
}

impl FeatureWriter<'_> {
    /// Reads and optionally normalizes `rows`. Fails on a value that is NaN or exceeds
    /// `max_magnitude`, which is the limit of the type named `dtype`.
    fn read_checked_rows(
        &self,
        rows: Range<usize>,
        max_magnitude: f32,
        dtype: &str,
    ) -> Result<Vec<f32>> {
        let mut values = self.rows.read_rows(rows.clone())?;
        let width = self.rows.width();
        if let Some(Normalization::L1) = self.normalization {
            for row in values.chunks_exact_mut(width) {
                let sum: f64 = row.iter().map(|value| f64::from(value.abs())).sum();
                if sum.is_normal() {
                    for value in row.iter_mut() {
                        *value = (f64::from(*value) / sum) as f32;
                    }
                }
            }
        }
        let is_in_range = |value: &f32| value.abs() <= max_magnitude;
        if !values.iter().fold(true, |all, value| all & is_in_range(value)) {
            let index = values
                .iter()
                .position(|value| !is_in_range(value))
                .expect("a value is out of range");
            let location = self.rows.describe_location(rows.start + index / width);
            bail!(
                "{location}: feature {} is {}, which is not a finite {dtype} number",
                index % width,
                values[index]
            );
        }
        Ok(values)
    }

    fn read_half_precision<T: bytemuck::Pod>(
        &self,
        rows: Range<usize>,
        max_magnitude: f32,
        dtype: &str,
    ) -> Result<Vec<T>>
    where
        [T]: HalfFloatSliceExt,
    {
        let values = self.read_checked_rows(rows, max_magnitude, dtype)?;
        let mut halves = bytemuck::zeroed_vec(values.len());
        halves.convert_from_f32_slice(&values);
        Ok(halves)
    }

    /// Converts the features to `dtype` and writes them. Fails on a value that is not finite in it.
    pub fn write_column(&self, columns: &mut ColumnWriter<'_>, dtype: FeatureDtype) -> Result<()> {
        let mut inputs = self.rows.list_inputs();
        if inputs.iter().all(|input| input.name.is_empty()) {
            inputs.clear();
        }
        let column = |dtype| Column {
            inputs: inputs.clone(),
            ..Column::new("features", Role::Features, dtype, self.rows.width())
        };
        match dtype {
            FeatureDtype::F32 => columns.write_rows(column(Dtype::F32), |rows| {
                self.read_checked_rows(rows, f32::MAX, "f32")
            }),
            FeatureDtype::F16 => columns.write_rows(column(Dtype::F16), |rows| {
                self.read_half_precision::<f16>(rows, f16::MAX.into(), "f16")
            }),
            FeatureDtype::Bf16 => columns.write_rows(column(Dtype::Bf16), |rows| {
                self.read_half_precision::<bf16>(rows, bf16::MAX.into(), "bf16")
            }),
            FeatureDtype::Int8 => {
                let scaling = self.compute_scaling(columns)?;
                columns.write_rows(
                    Column { scaling: Some(scaling.clone()), ..column(Dtype::I8) },
                    |rows| {
                        let parameters = scaling.scale.iter().zip(&scaling.offset).cycle();
                        let quantize = |(value, (scale, offset)): (f32, (&f32, &f32))| {
                            ((value - offset) / scale).round_ties_even() as i8
                        };
                        Ok(self
                            .read_checked_rows(rows, f32::MAX, "f32")?
                            .into_iter()
                            .zip(parameters)
                            .map(quantize)
                            .collect())
                    },
                )
            }
        }
    }

    /// Computes each feature's quantization scale and offset, in one pass over all rows.
    fn compute_scaling(&self, columns: &ColumnWriter<'_>) -> Result<Scaling> {
        let width = self.rows.width();
        let compute_ranges = |rows| {
            let mut ranges = vec![ValueRange::EMPTY; width];
            for row in self.read_checked_rows(rows, f32::MAX, "f32")?.chunks_exact(width) {
                for (range, &value) in ranges.iter_mut().zip(row) {
                    range.merge(ValueRange {
                        min: value,
                        max: value,
                        is_integer: value.fract() == 0.0,
                    })
                }
            }
            Ok(ranges)
        };
        let mut ranges = vec![ValueRange::EMPTY; width];
        map_in_order(
            split_range(0..columns.new_ids.len(), columns.workspace.get_chunk_len(4 * width)),
            compute_ranges,
            |chunk_ranges| {
                for (range, chunk_range) in ranges.iter_mut().zip(chunk_ranges) {
                    range.merge(chunk_range);
                }
                Ok(())
            },
        )?;
        let (scale, offset) = ranges.into_iter().map(ValueRange::compute_quantization).unzip();
        Ok(Scaling { scale, offset })
    }
}

/// The range of the values of one feature.
#[derive(Clone, Copy)]
struct ValueRange {
    min: f32,
    max: f32,
    is_integer: bool,
}

impl ValueRange {
    const EMPTY: Self = Self { min: f32::MAX, max: f32::MIN, is_integer: true };

    fn merge(&mut self, other: Self) {
        *self = Self {
            min: self.min.min(other.min),
            max: self.max.max(other.max),
            is_integer: self.is_integer && other.is_integer,
        };
    }

    /// Returns the scale and the offset. Integers that fit, constants and zero round-trip exactly.
    fn compute_quantization(self) -> (f32, f32) {
        // Adding zero converts -0 to 0, so the result does not depend on which came first.
        let min = self.min + 0.0;
        let max = self.max + 0.0;
        if min == max {
            return (1.0, min);
        }
        if self.is_integer && max - min <= 255.0 {
            return (1.0, if min >= -128.0 && max <= 127.0 { 0.0 } else { min + 128.0 });
        }
        let scale = (max / 254.0 - min / 254.0).max(f32::MIN_POSITIVE);
        let midpoint = min / 2.0 + max / 2.0;
        (
            scale,
            if (min..=max).contains(&0.0) { (midpoint / scale).round() * scale } else { midpoint },
        )
    }
}
