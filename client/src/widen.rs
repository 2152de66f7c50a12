//! Converts reduced-precision feature rows to `f32`.

use bpb_wire::{Column, Dtype};
use bytemuck::cast_slice;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::{Error, Result};

/// Converts `rows` of `column` to `f32` in `output`, and applies the column's scale and offset.
/// Fails unless the dtype is `f32`, `f16`, `bf16` or `i8`.
pub fn convert_rows_to_f32(column: &Column, rows: &[u8], output: &mut [f32]) -> Result<()> {
    match column.dtype {
        Dtype::F32 => output.copy_from_slice(cast_slice(rows)),
        Dtype::F16 => cast_slice::<_, f16>(rows).convert_to_f32_slice(output),
        Dtype::Bf16 => cast_slice::<_, bf16>(rows).convert_to_f32_slice(output),
        Dtype::I8 => {
            for (value, &byte) in output.iter_mut().zip(rows) {
                *value = (byte as i8).into();
            }
        }
        dtype => {
            return Err(Error::BadRequest(format!(
                "column {:?} has dtype {}, expected f32, f16, bf16 or i8",
                column.name,
                dtype.name()
            )));
        }
    }
    if let Some(scaling) = &column.scaling {
        for row in output.chunks_exact_mut(column.width) {
            for ((value, scale), offset) in row.iter_mut().zip(&scaling.scale).zip(&scaling.offset)
            {
                *value = *value * scale + offset;
            }
        }
    }
    Ok(())
}
