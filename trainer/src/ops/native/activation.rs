//! Bias, layer norm, ReLU, dropout and a residual connection on the CPU, in one pass over a row.
//! The backward pass recomputes each row, so only the input is saved.
#![allow(unsafe_code)]

use std::ops::Range;

use anyhow::Result;
use bpb_wire::NodeId;
use multiversion::multiversion;
use tch::Tensor;

use super::kernels::{Rows, dot, keep_if, sum_by};
use super::tiles;
use crate::ops::{Activation, Dropout, NORM_EPSILON};
use crate::torch::{Buffer, get_elements, needs_gradient, set_backward};

/// The operands, as slices that threads can share.
#[derive(Clone, Copy)]
struct Operands<'a> {
    input: Rows<'a>,
    /// The bias, then the norm's weight and bias.
    vectors: [&'a [f32]; 3],
    has_norm: bool,
    dropout: Dropout,
    node_ids: &'a [NodeId],
}

impl<'a> Operands<'a> {
    /// `tensors` has the input, then the three vectors.
    fn new(
        tensors: &'a [Tensor; 4],
        has_norm: bool,
        dropout: Dropout,
        node_ids: &'a [NodeId],
    ) -> Self {
        // SAFETY: operands last for one call of a kernel of this module, which writes only to
        // buffers that it allocates.
        let [input, vectors @ ..] =
            tensors.each_ref().map(|tensor| unsafe { get_elements(tensor) });
        Self { input: Rows::new(input, vectors[0].len()), vectors, has_norm, dropout, node_ids }
    }

    /// Fills `output` with `row` plus the bias, normalized if there is a norm. Returns the
    /// reciprocal of the standard deviation, or 1 without a norm.
    #[inline(always)]
    fn normalize_row(&self, row: usize, output: &mut [f32]) -> f32 {
        for ((output, value), bias) in
            output.iter_mut().zip(self.input.row(row)).zip(self.vectors[0])
        {
            *output = value + bias;
        }
        if !self.has_norm {
            return 1.0;
        }
        let mean = sum_by(output, output, |value, _| value) / output.len() as f32;
        let variance = sum_by(output, output, |value, _| (value - mean) * (value - mean))
            / output.len() as f32;
        let scale = (variance + NORM_EPSILON).sqrt().recip();
        for value in output.iter_mut() {
            *value = (*value - mean) * scale;
        }
        scale
    }
}

/// Implements `Backend::apply_activation`.
pub fn forward(activation: &Activation<'_>, input: &Tensor) -> Result<Tensor> {
    let Activation { bias, norm, dropout, node_ids, residual } = *activation;
    let [weight, shift] = match norm {
        Some(norm) => norm.each_ref().map(Tensor::shallow_clone),
        None => [bias.f_ones_like()?, bias.f_zeros_like()?],
    };
    let inputs = [input.f_contiguous()?, bias.shallow_clone(), weight, shift];
    let width = bias.numel();
    let operands = Operands::new(&inputs, norm.is_some(), dropout, node_ids);
    // SAFETY: this kernel writes only to buffers that it allocates.
    let residual_rows =
        residual.map(|residual| Rows::new(unsafe { get_elements(residual) }, width));
    let output = tiles::fill_matrix(node_ids.len(), width, |tile, output| {
        forward_tile(operands, residual_rows, tile, output);
        Ok(())
    })?;
    let output = output.into_tensor(width);

    if inputs.iter().any(needs_gradient) {
        let saved = inputs.each_ref().map(Tensor::detach);
        let has_norm = norm.is_some();
        let node_ids = node_ids.to_vec();
        let residual_row_count = residual
            .filter(|residual| needs_gradient(residual))
            .map(|residual| residual.numel() / width);
        let [input, bias, weight, shift] = &inputs;
        set_backward(
            &output,
            [input, bias, weight, shift, residual.unwrap_or(input)],
            move |gradient| {
                // SAFETY: the backward kernel writes only to buffers that it allocates.
                let gradient = unsafe { get_elements(gradient) };
                backward(
                    Operands::new(&saved, has_norm, dropout, &node_ids),
                    residual_row_count,
                    gradient,
                )
            },
        );
    }
    Ok(output)
}

#[multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
fn forward_tile(
    operands: Operands<'_>,
    residual: Option<Rows<'_>>,
    tile: Range<usize>,
    output: &mut [f32],
) {
    let [_, weight, shift] = operands.vectors;
    for (row, output) in tile.zip(output.chunks_exact_mut(operands.input.width)) {
        operands.normalize_row(row, output);
        let mask = operands.dropout.get_mask(operands.node_ids[row]);
        for (column, ((value, weight), shift)) in
            output.iter_mut().zip(weight).zip(shift).enumerate()
        {
            *value = mask.activate(column, *value * weight + shift);
        }
        if let Some(residual) = residual {
            for (value, addend) in output.iter_mut().zip(residual.row(row)) {
                *value += addend;
            }
        }
    }
}

/// Returns the gradients of the input, the three vectors and the residual.
fn backward(
    operands: Operands<'_>,
    residual_row_count: Option<usize>,
    gradient: &[f32],
) -> Result<[Option<Tensor>; 5]> {
    let row_count = operands.node_ids.len();
    let width = operands.input.width;
    let mut input = Buffer::new(row_count * width)?;
    let sums = tiles::reduce_tiles(
        tiles::split_into_tiles(row_count, [(&mut input, &|row| row * width)]),
        3 * width,
        |tile, [output], sums| {
            backward_tile(operands, Rows::new(gradient, width), tile, output, sums);
            Ok(())
        },
    )?;
    let sums = sums.into_tensor(width);
    let residual = residual_row_count.map(|row_count| {
        tiles::fill_matrix(row_count, width, |tile, output| {
            let remaining = gradient.get(tile.start * width..).unwrap_or_default();
            let (copied, rest) = output.split_at_mut(remaining.len().min(output.len()));
            copied.copy_from_slice(&remaining[..copied.len()]);
            rest.fill(0.0);
            Ok(())
        })
    });
    let residual = residual.transpose()?.map(|residual| residual.into_tensor(width));
    Ok([
        Some(input.into_tensor(width)),
        Some(sums.f_get(0)?),
        Some(sums.f_get(1)?),
        Some(sums.f_get(2)?),
        residual,
    ])
}

/// Fills `output` with the input's gradient, and adds the three vectors' gradients to `sums`.
#[multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
fn backward_tile(
    operands: Operands<'_>,
    gradient: Rows<'_>,
    tile: Range<usize>,
    output: &mut [f32],
    sums: &mut [f32],
) {
    let width = operands.input.width;
    let [weight, shift] = [1, 2].map(|index| &operands.vectors[index][..width]);
    let (bias_sum, sums) = sums.split_at_mut(width);
    let (weight_sum, shift_sum) = sums[..2 * width].split_at_mut(width);
    let mut normalized = vec![0.0; width];
    for (row, output) in tile.zip(output.chunks_exact_mut(width)) {
        let scale = operands.normalize_row(row, &mut normalized);
        let mask = operands.dropout.get_mask(operands.node_ids[row]);
        let gradient = gradient.row(row);
        for (column, (output, (((normalized, weight), shift), &gradient))) in output
            .iter_mut()
            .zip(normalized.iter().zip(weight).zip(shift).zip(gradient))
            .enumerate()
        {
            *output = mask.apply(column, keep_if(normalized * weight + shift > 0.0, gradient));
        }
        for (sum, gradient) in shift_sum.iter_mut().zip(&*output) {
            *sum += gradient;
        }
        for (sum, (gradient, normalized)) in
            weight_sum.iter_mut().zip(output.iter().zip(&normalized))
        {
            *sum += gradient * normalized;
        }
        for (gradient, weight) in output.iter_mut().zip(weight) {
            *gradient *= weight;
        }
        if operands.has_norm {
            let [mean, projection] =
                [sum_by(output, output, |value, _| value), dot(output, &normalized)]
                    .map(|sum| sum / width as f32);
            for (value, normalized) in output.iter_mut().zip(&normalized) {
                *value = scale * (*value - mean - normalized * projection)
            }
        }
        for (sum, value) in bias_sum.iter_mut().zip(&*output) {
            *sum += value;
        }
    }
}
