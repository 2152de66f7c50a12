//! Copies one column of a set of rows into an array, with an optional dtype conversion.
#![allow(unsafe_code)]

use bpb_engine::{Error, Result};
use bpb_wire::Dtype;
use bytemuck::{Pod, Zeroable};

use crate::runtime::{Address, Stream};
use crate::{RowColumn, Rows};

crate::kernels! { crate::PROGRAM: GATHER_COLUMN = bpb_gather_column(Gather); }

/// The output format of a gathered column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// The stored bytes.
    Stored,
    /// `f32`, dequantized if the column is quantized.
    Float,
    /// `i64`.
    Integer,
    /// `f32` from `i8` flags, with NaN for a negative flag.
    Flags,
    /// One byte: whether a `u8` equals this value.
    Equals(u8),
}

/// `Conversion` of `rows.cpp`.
#[derive(Clone, Copy)]
enum Conversion {
    Copy16Bytes,
    Copy4Bytes,
    CopyByte,
    F16ToF32,
    Bf16ToF32,
    I8ToF32,
    I32ToI64,
    U32ToI64,
    FlagToF32,
    EqualsOperand,
}

/// `Gather` of `rows.cpp`. Each constructor's result copies to `output`, whose rows are contiguous.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Gather {
    rows: Rows,
    /// The `u32` index of each output row in `rows`, or null for the identity mapping.
    pub indices: Address,
    row_count: u64,
    offset: u64,
    width: u64,
    conversion: u64,
    operand: u64,
    scales: Address,
    offsets: Address,
    output: Address,
    output_stride: u64,
}

impl Gather {
    /// Copies `bytes` from `offset` in each of `rows`, to rows that are `output_stride` apart.
    pub fn copy_bytes(
        rows: Rows,
        offset: usize,
        bytes: usize,
        output: Address,
        output_stride: usize,
    ) -> Self {
        let sizes = rows.cached
            | rows.staged
            | rows.stride
            | output
            | (offset | bytes | output_stride) as u64;
        let (conversion, unit_bytes) = match sizes.trailing_zeros() {
            4.. => (Conversion::Copy16Bytes, 16),
            2.. => (Conversion::Copy4Bytes, 4),
            _ => (Conversion::CopyByte, 1),
        };
        Self {
            rows,
            offset: offset as u64,
            width: (bytes / unit_bytes) as u64,
            conversion: conversion as u64,
            output,
            output_stride: output_stride as u64,
            ..Self::zeroed()
        }
    }

    /// Extends the `u32` array at `input` to `i64`.
    pub fn extend_indices(input: Address, output: Address) -> Self {
        let conversion = Conversion::U32ToI64 as u64;
        Self {
            rows: Rows::from_array(input, 4),
            width: 1,
            conversion,
            output,
            output_stride: 8,
            ..Self::zeroed()
        }
    }

    /// Converts `entry` of `rows` to `format`.
    pub fn convert_column(
        rows: Rows,
        entry: &RowColumn,
        format: Format,
        output: Address,
    ) -> Result<Self> {
        let RowColumn { column, offset, .. } = entry;
        let (conversion, output_bytes) = match (format, column.dtype) {
            (Format::Stored, _)
            | (Format::Float, Dtype::F32)
            | (Format::Integer, Dtype::I64 | Dtype::U64) => {
                return Ok(Self::copy_bytes(
                    rows,
                    *offset,
                    column.row_bytes(),
                    output,
                    column.row_bytes(),
                ));
            }
            (Format::Float, Dtype::F16) => (Conversion::F16ToF32, 4),
            (Format::Float, Dtype::Bf16) => (Conversion::Bf16ToF32, 4),
            (Format::Float, Dtype::I8) => (Conversion::I8ToF32, 4),
            (Format::Integer, Dtype::I32) => (Conversion::I32ToI64, 8),
            (Format::Integer, Dtype::U32) => (Conversion::U32ToI64, 8),
            (Format::Flags, Dtype::I8) => (Conversion::FlagToF32, 4),
            (Format::Equals(_), Dtype::U8) => (Conversion::EqualsOperand, 1),
            (format, dtype) => {
                return Err(Error::BadRequest(format!(
                    "column {:?} has dtype {}, which has no conversion to {format:?}",
                    column.name,
                    dtype.name()
                )));
            }
        };
        let [scales, offsets] = entry.get_scaling();
        Ok(Self {
            rows,
            offset: *offset as u64,
            width: column.width as u64,
            conversion: conversion as u64,
            operand: if let Format::Equals(value) = format { value.into() } else { 0 },
            scales,
            offsets,
            output,
            output_stride: (output_bytes * column.width) as u64,
            ..Self::zeroed()
        })
    }

    /// Enqueues the copy of `row_count` rows on `stream`.
    ///
    /// # Safety
    /// The input and the output both have `row_count` rows, and outlive the work.
    pub unsafe fn enqueue(self, stream: &Stream, row_count: usize) -> Result<()> {
        let arguments = Self { row_count: row_count as u64, ..self };
        // SAFETY: the caller's contract.
        unsafe { stream.launch(&GATHER_COLUMN, row_count * self.width as usize, &arguments) }
    }
}
