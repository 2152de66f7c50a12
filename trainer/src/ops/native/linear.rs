//! Linear maps on the CPU. Each tile of rows is aggregated, multiplied and activated while it is
//! in the cache, and no row is copied for each edge.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use multiversion::multiversion;
use tch::Tensor;

use super::aggregate::aggregate_tile;
use super::kernels::{Heads, Rows, add_weighted_rows};
use super::matrix::Matrix;
use super::tiles;
use crate::ops::adjacency::ReversedEdges;
use crate::ops::{Adjacency, Linear, NodeDropout, Operand, Precision};
use crate::torch::{Buffer, get_elements, needs_gradient, set_backward};

/// The one-byte mask entries that fit in one value of a [`Buffer`].
const MASKS_PER_VALUE: usize = size_of::<f32>();

#[derive(Clone, Copy)]
struct Shape {
    source_count: usize,
    target_count: usize,
    input_width: usize,
    /// The width of the left operand, which is twice the input's if it includes the root row.
    operand_width: usize,
    output_width: usize,
    group_count: usize,
}

/// Implements `Backend::apply_linear`.
pub fn forward(linear: &Linear<'_>, input: &Tensor, precision: Precision) -> Result<Tensor> {
    let input = input.f_contiguous()?;
    let weight = linear.weight.f_contiguous()?;
    // SAFETY: this kernel writes only to buffers that it allocates.
    let rows = unsafe { Rows::from_tensor(&input) };
    let source_count = input.size2()?.0 as usize;
    let input_width = rows.width;
    let operand_width = weight.size2()?.0 as usize;
    let group_width = weight.size2()?.1 as usize;
    let (adjacency, target_count, group_count, root) = match linear.operand {
        Operand::Rows { group_count } => (None, source_count, group_count, None),
        Operand::Aggregate { edges, with_root } => {
            (Some(edges.adjacency), edges.target_ids.len(), 1, with_root.then_some(rows))
        }
    };
    assert_eq!(operand_width, input_width + root.map_or(0, |root| root.width));
    let output_width = group_count * group_width;
    let shape =
        Shape { source_count, target_count, input_width, operand_width, output_width, group_count };

    let bias = match linear.bias {
        Some(bias) => bias.shallow_clone(),
        None => Tensor::f_zeros([output_width as i64], tch::kind::FLOAT_CPU)?,
    };
    let inputs = [&input, &weight, &bias];
    let is_recorded = inputs.into_iter().any(needs_gradient);
    // SAFETY: this kernel writes only to buffers that it allocates.
    let [weights, biases] = unsafe { [get_elements::<f32>(&weight), get_elements(&bias)] };
    let activation = linear.activation;
    let saved_width = if is_recorded && adjacency.is_some() { operand_width } else { 0 };
    let mask_width = activation.map_or(0, |_| output_width.div_ceil(MASKS_PER_VALUE));
    let mut output = Buffer::new(target_count * output_width)?;
    let mut saved_operand = Buffer::new(target_count * saved_width)?;
    let mut masks = Buffer::new(target_count * mask_width)?;
    let tiles = tiles::split_into_tiles(
        target_count,
        [
            (&mut output, &|row| row * output_width),
            (&mut saved_operand, &|row| row * saved_width),
            (&mut masks, &|row| row * mask_width),
        ],
    );
    tiles::process_tiles(tiles, |tile, [output, saved_operand, masks]| {
        let mut scratch;
        let operand = match adjacency {
            None => &rows.values[tile.start * input_width..tile.end * input_width],
            Some(adjacency) => {
                let operand = if is_recorded {
                    saved_operand
                } else {
                    scratch = Buffer::new(tile.len() * operand_width)?;
                    &mut scratch[..]
                };
                aggregate_tile(adjacency, tile.clone(), rows, None, root, operand);
                operand
            }
        };
        for (group, weight) in weights.chunks_exact(weights.len() / group_count).enumerate() {
            Matrix::new(operand, operand_width).select_group(group, group_count).multiply(
                Matrix::new(weight, group_width),
                &mut output[group * group_width..],
                output_width,
                false,
                precision,
            )?;
        }
        let activation = activation
            .map(|activation| NodeDropout { node_ids: &activation.node_ids[tile], ..activation });
        apply_bias_relu_dropout(output, biases, activation, cast_slice_mut(masks));
        Ok(())
    })?;

    let output = output.into_tensor(output_width);
    if is_recorded {
        let saved = Saved {
            shape,
            precision,
            adjacency: adjacency.cloned(),
            needs_input_gradient: needs_gradient(&input),
            scale: activation.map(|activation| activation.dropout.get_scale()),
            operand: match adjacency {
                Some(_) => saved_operand.into_tensor(operand_width),
                None => input.f_detach()?,
            },
            weight: weight.f_detach()?,
            masks,
        };
        set_backward(&output, inputs, move |gradient| {
            // SAFETY: the backward kernel writes only to buffers that it allocates.
            saved.backward(unsafe { get_elements(gradient) })
        });
    }
    Ok(output)
}

/// Adds `bias` to each row of `output`. With `activation`, applies ReLU and dropout, and records
/// in `masks` which values were kept.
#[multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
fn apply_bias_relu_dropout(
    output: &mut [f32],
    bias: &[f32],
    activation: Option<NodeDropout<'_>>,
    masks: &mut [u8],
) {
    for (index, row) in output.chunks_exact_mut(bias.len()).enumerate() {
        let Some(NodeDropout { dropout, node_ids }) = activation else {
            for (value, bias) in row.iter_mut().zip(bias) {
                *value += bias;
            }
            continue;
        };
        let mask = dropout.get_mask(node_ids[index]);
        let masks = &mut masks[index * bias.len().next_multiple_of(MASKS_PER_VALUE)..];
        for (column, ((value, bias), is_kept)) in row.iter_mut().zip(bias).zip(masks).enumerate() {
            *value = mask.activate(column, *value + bias);
            *is_kept = u8::from(*value != 0.0);
        }
    }
}

/// The backward pass of [`apply_bias_relu_dropout`]. It fills `input_gradient`, and adds its rows
/// to `bias_gradient`.
#[multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
fn bias_relu_dropout_backward(
    gradient: &[f32],
    masks: &[u8],
    scale: Option<f32>,
    input_gradient: &mut [f32],
    bias_gradient: &mut [f32],
) {
    match scale {
        Some(scale) => {
            let width = bias_gradient.len();
            let rows = input_gradient.chunks_exact_mut(width).zip(gradient.chunks_exact(width));
            for ((input_gradient, gradient), masks) in
                rows.zip(masks.chunks_exact(width.next_multiple_of(MASKS_PER_VALUE)))
            {
                for ((input_gradient, &gradient), &mask) in
                    input_gradient.iter_mut().zip(gradient).zip(masks)
                {
                    *input_gradient = if mask == 0 { 0.0 } else { gradient * scale };
                }
            }
        }
        None => input_gradient.copy_from_slice(gradient),
    }
    for row in input_gradient.chunks_exact(bias_gradient.len()) {
        for (sum, value) in bias_gradient.iter_mut().zip(row) {
            *sum += value;
        }
    }
}

/// What the forward pass saves for the backward pass. With aggregation that excludes the input, so
/// a batch's slot is free once the first layer has run.
struct Saved {
    shape: Shape,
    precision: Precision,
    adjacency: Option<Arc<Adjacency>>,
    needs_input_gradient: bool,
    /// Dropout's scale, or `None` if the output was not activated.
    scale: Option<f32>,
    operand: Tensor,
    weight: Tensor,
    /// If the output was activated: one byte for each value, which is 1 if it was kept. Each row
    /// starts at a multiple of [`MASKS_PER_VALUE`].
    masks: Buffer,
}

impl Saved {
    /// Returns the gradients of the input, the weight and the bias.
    fn backward(&self, gradient: &[f32]) -> Result<[Option<Tensor>; 3]> {
        let Self { shape, precision, scale, needs_input_gradient, .. } = *self;
        let Shape { target_count, operand_width, output_width, group_count, .. } = shape;
        let group_input_width = operand_width / group_count;
        let group_output_width = output_width / group_count;
        let masks = &self.masks[..];
        // SAFETY: this kernel writes only to buffers that it allocates.
        let operand = unsafe { get_elements::<f32>(&self.operand) };
        let by_group = self
            .weight
            .f_view([group_count, group_input_width, group_output_width].map(|size| size as i64))?;
        let transposed_weights =
            needs_input_gradient.then(|| by_group.f_transpose(1, 2)?.f_contiguous()).transpose()?;
        // SAFETY: this kernel writes only to buffers that it allocates.
        let transposed_weights = transposed_weights
            .as_ref()
            .map_or(&[][..], |weights| unsafe { get_elements::<f32>(weights) });

        let gradient_width = if needs_input_gradient { operand_width } else { 0 };
        let mut operand_gradient = Buffer::new(target_count * gradient_width)?;
        let tiles = tiles::split_into_tiles(
            target_count,
            [(&mut operand_gradient, &|row| row * gradient_width)],
        );
        // `sums` has the weight's gradient, followed by the bias's as further rows.
        let sums = tiles::reduce_tiles(
            tiles,
            (operand_width + group_count) * group_output_width,
            |tile, [operand_gradient], sums| {
                let get_range = |width| tile.start * width..tile.end * width;
                let (weight_sums, bias_sum) = sums.split_at_mut(operand_width * group_output_width);
                let mut product_gradient = Buffer::new(tile.len() * output_width)?;
                bias_relu_dropout_backward(
                    &gradient[get_range(output_width)],
                    cast_slice(&masks[get_range(masks.len() / target_count)]),
                    scale,
                    &mut product_gradient,
                    bias_sum,
                );
                let mut transposed_weights =
                    transposed_weights.chunks_exact(group_input_width * group_output_width);
                for (group, weight_sum) in
                    weight_sums.chunks_exact_mut(group_input_width * group_output_width).enumerate()
                {
                    let product_gradient = Matrix::new(&product_gradient, output_width)
                        .select_group(group, group_count);
                    let operand = Matrix::new(&operand[get_range(operand_width)], operand_width)
                        .select_group(group, group_count);
                    operand.transposed().multiply(
                        product_gradient,
                        weight_sum,
                        group_output_width,
                        true,
                        precision,
                    )?;
                    if let Some(transposed_weight) = transposed_weights.next() {
                        product_gradient.multiply(
                            Matrix::new(transposed_weight, group_input_width),
                            &mut operand_gradient[group * group_input_width..],
                            operand_width,
                            false,
                            precision,
                        )?;
                    }
                }
                Ok(())
            },
        )?;
        let sums = sums
            .into_tensor(group_output_width)
            .f_split_with_sizes([operand_width as i64, group_count as i64], 0)?;

        let input = match self.adjacency.as_deref() {
            _ if !needs_input_gradient => None,
            None => Some(operand_gradient),
            Some(adjacency) => {
                let reversed = adjacency.reverse_edges(target_count, shape.source_count);
                let operand_gradient = Rows {
                    stride: operand_width,
                    ..Rows::new(&operand_gradient, shape.input_width)
                };
                Some(tiles::fill_matrix(
                    shape.source_count,
                    shape.input_width,
                    |sources, output| {
                        aggregate_backward(
                            &reversed,
                            &adjacency.weights,
                            sources,
                            operand_gradient,
                            output,
                        );
                        Ok(())
                    },
                )?)
            }
        };
        Ok([
            input.map(|input| input.into_tensor(shape.input_width)),
            Some(sums[0].shallow_clone()),
            Some(sums[1].f_view([-1])?),
        ])
    }
}

/// Computes the input's gradient from the operand's. Each of `sources` gathers its terms over the
/// reversed edges, so no two threads write to the same row.
#[multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
fn aggregate_backward(
    reversed: &ReversedEdges,
    weights: &[f32],
    sources: Range<usize>,
    operand: Rows<'_>,
    output: &mut [f32],
) {
    for (source, sum) in sources.zip(output.chunks_exact_mut(operand.width)) {
        let root = operand
            .values
            .get(source * operand.stride + operand.width..(source + 1) * operand.stride);
        match root.filter(|root| !root.is_empty()) {
            Some(root) => sum.copy_from_slice(root),
            None => sum.fill(0.0),
        }
        let get_weight = |edge: usize, _| weights[reversed.edge_indices[edge] as usize];
        add_weighted_rows(
            sum,
            operand,
            Heads::single(operand.width),
            &reversed.targets,
            reversed.get_edge_range(source),
            get_weight,
        );
    }
}
