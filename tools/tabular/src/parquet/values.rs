//! Converts Arrow arrays to cells and to features.

use anyhow::{Result, bail};
use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, PrimitiveArray};
use arrow_schema::{DataType, TimeUnit};

use crate::cell::{
    Cell, CellBuffer, NANOSECONDS_PER_SECOND, Number, Numeric, find_rounded_integer,
};
use crate::number;

/// Evaluates `body` with `values` bound to the numbers of `array`; `otherwise` if it has none.
macro_rules! with_numbers {
    ($array:expr, |$values:ident| $body:expr, $otherwise:expr) => {
        with_numbers!(@each $array, $values, $body, $otherwise, Int8 => Int8Type, Int16 => Int16Type, Int32 => Int32Type,
            Int64 => Int64Type, UInt8 => UInt8Type, UInt16 => UInt16Type, UInt32 => UInt32Type, UInt64 => UInt64Type,
            Float16 => Float16Type, Float32 => Float32Type, Float64 => Float64Type)
    };
    (@each $array:expr, $values:ident, $body:expr, $otherwise:expr, $($variant:ident => $type:ty),*) => {
        match $array.data_type() {
            $(DataType::$variant => {
                let $values = &$array.as_primitive::<$type>().values()[..];
                $body
            })*
            DataType::Boolean => {
                let $values = &Vec::from_iter($array.as_boolean().values().iter().map(u8::from))[..];
                $body
            }
            _ => $otherwise,
        }
    };
}

/// Returns whether `data_type` is a number or a boolean.
pub fn is_numeric(data_type: &DataType) -> bool {
    data_type.is_numeric() || *data_type == DataType::Boolean
}

/// Whether [`convert_to_cells`] accepts the type, although it is not numeric.
pub fn is_text_or_date(data_type: &DataType) -> bool {
    use DataType::*;
    matches!(data_type, Utf8 | Binary | Date32 | Date64 | Timestamp(..) | Null)
}

fn push_timestamps<T: ArrowPrimitiveType<Native: Into<i64>>>(
    array: &dyn Array,
    tick_nanoseconds: i64,
    cells: &mut CellBuffer,
) -> Result<()> {
    for ticks in array.as_primitive::<T>() {
        let convert = |ticks: T::Native| Cell::from_ticks(ticks.into(), tick_nanoseconds);
        cells.push(ticks.map_or(Ok(Cell::Missing), convert)?);
    }
    Ok(())
}

/// Pushes integers as such, and other decimals as their exact text.
fn push_decimals<T: DecimalType>(
    array: &PrimitiveArray<T>,
    to_i128: impl Fn(T::Native) -> Option<i128>,
    cells: &mut CellBuffer,
) {
    let unit = 10i128.checked_pow(array.scale().unsigned_abs().into());
    for (row, value) in array.iter().enumerate() {
        match (value, value.and_then(&to_i128).zip(unit)) {
            (None, _) => cells.push(Cell::Missing),
            (_, Some((scaled, unit))) if scaled % unit == 0 => {
                cells.push_number(Number::Integer(scaled / unit));
            }
            _ => {
                let text = array.value_as_string(row);
                let integer = text
                    .split_once('.')
                    .filter(|(_, fraction)| fraction.bytes().all(|digit| digit == b'0'));
                cells.push(Cell::from_text(integer.map_or(&text[..], |parts| parts.0).as_bytes()));
            }
        }
    }
}

/// Converts every value of `array` exactly.
pub fn convert_to_cells(array: &dyn Array) -> Result<CellBuffer> {
    let mut cells = CellBuffer::with_capacity(array.len());
    with_numbers!(
        array,
        |values| for (row, value) in values.iter().enumerate() {
            cells.push_number(if array.is_null(row) {
                Number::Float(f64::NAN)
            } else {
                value.to_number()
            });
        },
        push_other_values(array, &mut cells)?
    );
    Ok(cells)
}

fn push_other_values(array: &dyn Array, cells: &mut CellBuffer) -> Result<()> {
    match array.data_type() {
        DataType::Utf8 => {
            for text in array.as_string::<i32>() {
                cells.push(Cell::from_text(text.unwrap_or_default().as_bytes()));
            }
        }
        DataType::Binary => {
            for text in array.as_binary::<i32>() {
                cells.push(Cell::from_text(text.unwrap_or_default()));
            }
        }
        DataType::Decimal128(..) => {
            push_decimals::<Decimal128Type>(array.as_primitive(), Some, cells)
        }
        DataType::Decimal256(..) => {
            push_decimals::<Decimal256Type>(array.as_primitive(), |value| value.to_i128(), cells);
        }
        DataType::Date32 => {
            push_timestamps::<Date32Type>(array, 86_400 * NANOSECONDS_PER_SECOND, cells)?;
        }
        DataType::Date64 => push_timestamps::<Date64Type>(array, 1_000_000, cells)?,
        DataType::Timestamp(TimeUnit::Second, _) => {
            push_timestamps::<TimestampSecondType>(array, NANOSECONDS_PER_SECOND, cells)?;
        }
        DataType::Timestamp(TimeUnit::Millisecond, _) => {
            push_timestamps::<TimestampMillisecondType>(array, 1_000_000, cells)?;
        }
        DataType::Timestamp(TimeUnit::Microsecond, _) => {
            push_timestamps::<TimestampMicrosecondType>(array, 1_000, cells)?;
        }
        DataType::Timestamp(TimeUnit::Nanosecond, _) => {
            push_timestamps::<TimestampNanosecondType>(array, 1, cells)?;
        }
        DataType::Null => {
            for _ in 0..array.len() {
                cells.push(Cell::Missing);
            }
        }
        other => bail!("type {other} is not supported; expected numbers, text or dates"),
    }
    Ok(())
}

/// Converts an INT96 column that was decoded twice: as `nanoseconds`, which wrap around outside the
/// years 1677 to 2262, and as `seconds`, which do not. Their difference is exact either way.
pub fn convert_int96_to_cells(nanoseconds: &dyn Array, seconds: &dyn Array) -> CellBuffer {
    let mut cells = CellBuffer::with_capacity(seconds.len());
    let nanoseconds = nanoseconds.as_primitive::<TimestampNanosecondType>().values();
    for (seconds, total) in seconds.as_primitive::<TimestampSecondType>().iter().zip(nanoseconds) {
        cells.push(seconds.map_or(Cell::Missing, |seconds| {
            let remainder = total.wrapping_sub(seconds.wrapping_mul(NANOSECONDS_PER_SECOND));
            Cell::Timestamp {
                seconds: seconds + remainder.div_euclid(NANOSECONDS_PER_SECOND),
                nanoseconds: remainder.rem_euclid(NANOSECONDS_PER_SECOND) as u32,
            }
        }));
    }
    cells
}

/// A numeric array as `f32`, with NaN for a null.
pub struct FloatColumn {
    /// The converted values.
    pub values: Vec<f32>,
    /// The index and the digits of the first integer that was rounded.
    pub first_rounded: Option<(usize, String)>,
}

impl FloatColumn {
    /// Converts `array`. Fails if its type is not supported.
    pub fn from_array(array: &dyn Array) -> Result<Self> {
        let mut floats = with_numbers!(
            array,
            |values| Self {
                values: values.iter().map(|value| value.to_f32()).collect(),
                first_rounded: find_rounded_integer(values),
            },
            Self::from_cells(&convert_to_cells(array)?)
        );
        if array.null_count() > 0 {
            for index in (0..array.len()).filter(|&index| array.is_null(index)) {
                floats.values[index] = f32::NAN;
            }
        }
        Ok(floats)
    }

    /// Converts integers and numeric text in `cells`. Any other cell becomes NaN.
    pub fn from_cells(cells: &CellBuffer) -> Self {
        let cells = (0..cells.len()).map(|index| cells.get(index));
        let convert = |cell| match cell {
            Cell::Integer(value) => value as f32,
            Cell::Text(text) => number::parse(text, None).map_or(f32::NAN, |value| value as f32),
            _ => f32::NAN,
        };
        let rounded = cells.clone().enumerate().find(|(_, cell)| cell.is_rounded_by_f32());
        Self {
            values: cells.map(convert).collect(),
            first_rounded: rounded.map(|(index, cell)| (index, cell.to_string())),
        }
    }
}
