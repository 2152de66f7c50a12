//! Dense matrix products of slices, on the calling thread.
#![allow(unsafe_code)]

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::ops::Precision;

/// A strided view of a matrix.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    values: &'a [f32],
    rows: usize,
    columns: usize,
    row_stride: usize,
    column_stride: usize,
}

impl<'a> Matrix<'a> {
    /// Returns a view of `values` as contiguous rows of `columns` values.
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        Self {
            values,
            rows: values.len() / columns,
            columns,
            row_stride: columns,
            column_stride: 1,
        }
    }

    /// Returns the transpose, without copying.
    pub fn transposed(self) -> Self {
        let Self { values, rows, columns, row_stride, column_stride } = self;
        Self {
            values,
            rows: columns,
            columns: rows,
            row_stride: column_stride,
            column_stride: row_stride,
        }
    }

    /// Returns the column group with index `group`, of `group_count` equal groups.
    pub fn select_group(self, group: usize, group_count: usize) -> Self {
        assert!(group < group_count);
        let columns = self.columns / group_count;
        Self { values: &self.values[group * columns * self.column_stride..], columns, ..self }
    }

    /// Writes `self · right` to `output`, whose row stride is `output_stride`. If `accumulates`,
    /// it adds the product to the current values.
    pub fn multiply(
        self,
        right: Self,
        output: &mut [f32],
        output_stride: usize,
        accumulates: bool,
        precision: Precision,
    ) -> Result<()> {
        assert!(self.columns == right.rows && right.columns <= output_stride && self.rows > 0);
        assert!((self.rows - 1) * output_stride + right.columns <= output.len());
        if precision == Precision::Bf16 {
            let to_bf16 = |matrix: Self| {
                let Self { values, rows, columns, row_stride, column_stride } = matrix;
                // SAFETY: a matrix's strides stay within its slice, which is only read.
                unsafe { view(values.as_ptr(), [rows, columns], [row_stride, column_stride]) }?
                    .f_to_kind(Kind::BFloat16)
            };
            let product = to_bf16(self)?.f_mm(&to_bf16(right)?)?;
            // SAFETY: the shape was checked above, and `output` is borrowed exclusively.
            let mut output = unsafe {
                view(output.as_mut_ptr(), [self.rows, right.columns], [output_stride, 1])
            }?;
            return Ok(if accumulates {
                output.f_add_(&product).map(drop)
            } else {
                output.f_copy_(&product)
            }?);
        }
        // SAFETY: each matrix's strides stay within its slice, the shapes were checked above, and
        // `output` is borrowed exclusively.
        unsafe {
            gemm::gemm(
                self.rows,
                right.columns,
                self.columns,
                output.as_mut_ptr(),
                1,
                output_stride as isize,
                accumulates,
                self.values.as_ptr(),
                self.column_stride as isize,
                self.row_stride as isize,
                right.values.as_ptr(),
                right.column_stride as isize,
                right.row_stride as isize,
                1.0,
                1.0,
                false,
                false,
                false,
                gemm::Parallelism::None,
            );
        }
        Ok(())
    }
}

/// Replaces each value by its exponential, with libtorch's vectorized code.
pub fn exponentiate(values: &mut [f32]) -> Result<()> {
    // SAFETY: the shape is the slice's, which is borrowed exclusively.
    let _ = unsafe { view(values.as_mut_ptr(), [1, values.len()], [values.len(), 1]) }?.f_exp_()?;
    Ok(())
}

/// Returns a tensor that aliases `values`.
///
/// # Safety
/// `shape` and `strides` must stay within memory that outlives the tensor.
unsafe fn view(
    values: *const f32,
    shape: [usize; 2],
    strides: [usize; 2],
) -> Result<Tensor, tch::TchError> {
    let [shape, strides] = [shape, strides].map(|sizes| sizes.map(|size| size as i64));
    // SAFETY: the caller guarantees it.
    unsafe { Tensor::f_from_blob(values.cast(), &shape, &strides, Kind::Float, Device::Cpu) }
}
