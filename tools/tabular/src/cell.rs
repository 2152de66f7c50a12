//! Uninterpreted table values, from which ids, labels and times are parsed.

use std::fmt;

use anyhow::{Context, Result};

/// The strings that denote a missing value, in lower case.
const MISSING_VALUE_MARKERS: [&str; 11] =
    ["nan", "na", "n/a", "#n/a", "#div/0!", "#ref!", "#value!", "<na>", "null", "none", "\\n"];
/// From this magnitude on, an `f64` does not distinguish consecutive integers.
pub const F64_INTEGER_LIMIT: u64 = 1 << f64::MANTISSA_DIGITS;
/// From this magnitude on, an `f32` does not distinguish consecutive integers.
pub const F32_INTEGER_LIMIT: u64 = 1 << f32::MANTISSA_DIGITS;
/// The number of nanoseconds in one second.
pub const NANOSECONDS_PER_SECOND: i64 = 1_000_000_000;

/// One value of a table or an array.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cell<'a> {
    /// An empty string, a null, NaN or NaT.
    Missing,
    /// A non-negative integer in canonical form: `7`, but not `007`, `+7` or `-7`.
    Integer(u64),
    /// A float from a binary file that has a fraction, or is too large to be an exact integer.
    Float(f64),
    /// Any other text, including negative integers. It may not be valid UTF-8.
    Text(&'a [u8]),
    /// A date or timestamp from a binary file.
    Timestamp {
        /// Seconds since the Unix epoch, rounded down.
        seconds: i64,
        /// The subsecond part, less than 10⁹.
        nanoseconds: u32,
    },
}

/// Returns whether `text` is empty or a missing-value marker such as `NaN` or `null`.
#[inline]
pub fn is_missing_marker(text: &[u8]) -> bool {
    text.is_empty()
        || MISSING_VALUE_MARKERS.iter().any(|marker| marker.as_bytes().eq_ignore_ascii_case(text))
}

impl<'a> Cell<'a> {
    /// Classifies `text` as missing, a canonical integer or other text.
    #[inline]
    pub fn from_text(text: &'a [u8]) -> Self {
        let append_digit = |sum: u64, byte: &u8| {
            byte.is_ascii_digit().then(|| sum.checked_mul(10)?.checked_add((byte - b'0').into()))?
        };
        match text {
            [] => Self::Missing,
            [b'0', _, ..] => Self::Text(text),
            _ => text.iter().try_fold(0, append_digit).map_or(Self::Text(text), Self::Integer),
        }
    }

    /// Converts a count of ticks since 1970, each `tick_nanoseconds` long.
    #[inline]
    pub fn from_ticks(ticks: i64, tick_nanoseconds: i64) -> Result<Self> {
        if tick_nanoseconds >= NANOSECONDS_PER_SECOND {
            let seconds = ticks.checked_mul(tick_nanoseconds / NANOSECONDS_PER_SECOND);
            let seconds = seconds.context("a date is more than 2^63 seconds from 1970")?;
            return Ok(Self::Timestamp { seconds, nanoseconds: 0 });
        }
        let ticks_per_second = NANOSECONDS_PER_SECOND / tick_nanoseconds;
        Ok(Self::Timestamp {
            seconds: ticks.div_euclid(ticks_per_second),
            nanoseconds: (ticks.rem_euclid(ticks_per_second) * tick_nanoseconds) as u32,
        })
    }

    /// Parses an integer that is formatted as a float, as pandas, R and `numpy.savetxt` write them:
    /// `7.0`, `1e+05` or `1.01e+02`.
    #[inline]
    pub fn parse_integral_float(self) -> Option<IntegralFloat> {
        match self {
            Self::Text(text) => IntegralFloat::parse(text),
            Self::Float(value) if value.fract() == 0.0 => Some(IntegralFloat::Inexact),
            _ => None,
        }
    }

    /// Returns the result of [`Self::parse_integral_float`] if it is exact and non-negative.
    #[inline]
    pub fn parse_float_as_integer(self) -> Option<u64> {
        match self.parse_integral_float()? {
            IntegralFloat::Exact(value) => value.try_into().ok(),
            IntegralFloat::Inexact => None,
        }
    }

    /// Returns whether the cell is formatted as an integer that `f32` cannot represent exactly.
    pub fn is_rounded_by_f32(self) -> bool {
        match self {
            Self::Integer(value) => is_rounded_by_f32(value.into()),
            Self::Text([b'-' | b'+', digits @ ..] | digits) => {
                !digits.is_empty()
                    && digits.iter().all(u8::is_ascii_digit)
                    && String::from_utf8_lossy(digits).parse().ok().is_none_or(is_rounded_by_f32)
            }
            _ => false,
        }
    }

    /// Returns whether the cell is text in floating-point notation, such as `1.5`, `7.0` or `inf`.
    #[inline]
    pub fn is_decimal(self) -> bool {
        let has_float_syntax = |text: &[u8]| text.contains(&b'.') || text.ends_with(b"inf");
        matches!(self, Self::Text(text) if has_float_syntax(text) && fast_float2::parse::<f64, _>(text).is_ok())
    }

    /// Parses `true`, `false`, 0 or 1, as in a mask. Returns `None` for any other value.
    #[inline]
    pub fn parse_bool(self) -> Option<bool> {
        match self {
            Self::Text(text) if text.eq_ignore_ascii_case(b"true") => Some(true),
            Self::Text(text) if text.eq_ignore_ascii_case(b"false") => Some(false),
            Self::Integer(value) => (value < 2).then_some(value == 1),
            _ => Self::Integer(self.parse_float_as_integer()?).parse_bool(),
        }
    }
}

/// A float whose value is an integer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IntegralFloat {
    /// The float identifies exactly this integer.
    Exact(i64),
    /// Several integers may have been rounded to the float.
    Inexact,
}

impl IntegralFloat {
    fn parse(text: &[u8]) -> Option<Self> {
        let unsigned = text.strip_prefix(b"-").unwrap_or(text);
        // A leading zero marks a code, as in `007`.
        if !matches!(unsigned, [b'1'..=b'9', ..] | [b'0', b'.' | b'e' | b'E', ..]) {
            return None;
        }
        let exponent_start = unsigned.iter().position(|byte| matches!(byte, b'e' | b'E'));
        let (mantissa, suffix) = unsigned.split_at(exponent_start.unwrap_or(unsigned.len()));
        let point = mantissa.iter().position(|&byte| byte == b'.');
        let has_plus = suffix.get(1) == Some(&b'+');
        // Without a point or a sign, `12e3` may be hexadecimal.
        if point.is_none() && !has_plus {
            return None;
        }
        let exponent: i16 = match suffix {
            [] => 0,
            [_, digits @ ..] => str::from_utf8(digits).ok()?.parse().ok()?,
        };
        let (integer, fraction) = match point {
            Some(point) => (&mantissa[..point], &mantissa[point + 1..]),
            None => (mantissa, &[][..]),
        };
        // `7.` is an ordinal as often as a number.
        if point.is_some() && fraction.is_empty() && suffix.is_empty() {
            return None;
        }
        let integer_digits = integer.len().saturating_add_signed(exponent.into());
        let mut value = 0u64;
        for (index, &digit) in integer.iter().chain(fraction).enumerate() {
            match digit {
                b'0'..=b'9' if index < integer_digits => {
                    value = value.saturating_mul(10).saturating_add((digit - b'0').into());
                }
                b'0' => {}
                _ => return None,
            }
        }
        let written_digits = integer.len() + fraction.len();
        let implied_zeros = integer_digits.saturating_sub(written_digits);
        let value = value.saturating_mul(10u64.saturating_pow(implied_zeros as u32));
        // `%g` writes `1.23457e+06` and spreadsheets write `1.23E+11` after dropping digits.
        // R's `1e+05` and Java's `1.0E7` drop only zeros.
        let is_truncated =
            implied_zeros > 0 && has_plus && (written_digits >= 6 || suffix[0] == b'E');
        Some(match value {
            F64_INTEGER_LIMIT.. => Self::Inexact,
            _ if is_truncated => Self::Inexact,
            _ if unsigned.len() < text.len() => Self::Exact(-(value as i64)),
            _ => Self::Exact(value as i64),
        })
    }
}

fn is_rounded_by_f32(magnitude: u128) -> bool {
    magnitude > F32_INTEGER_LIMIT.into()
        && (magnitude >> magnitude.trailing_zeros()) > F32_INTEGER_LIMIT.into()
}

/// Returns the index and the digits of the first integer in `values` that `f32` rounds.
pub fn find_rounded_integer<T: Numeric>(values: &[T]) -> Option<(usize, String)> {
    values.iter().enumerate().find_map(|(index, value)| match value.to_number() {
        Number::Integer(integer) if is_rounded_by_f32(integer.unsigned_abs()) => {
            Some((index, integer.to_string()))
        }
        _ => None,
    })
}

/// Returns the error message for an integer that `f32` rounds.
pub fn describe_rounding(digits: &str) -> String {
    format!("f32 would round the integer {digits}\n  help: pass --dtype f32 to allow that")
}

impl fmt::Display for Cell<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing => f.write_str("(empty or NaN)"),
            Self::Integer(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value}"),
            Self::Timestamp { seconds, nanoseconds } => {
                match jiff::Timestamp::new(*seconds, *nanoseconds as i32) {
                    Ok(timestamp) => write!(f, "{timestamp}"),
                    Err(_) => write!(f, "{seconds} s and {nanoseconds} ns after 1970"),
                }
            }
            Self::Text(text) => {
                write!(f, "{:?}", String::from_utf8_lossy(&text[..text.len().min(80)]))
            }
        }
    }
}

#[derive(Clone, Copy)]
enum StoredCell {
    Missing,
    Integer(u64),
    Float(f64),
    Text { start: u32, end: u32 },
    Timestamp { seconds: i64, nanoseconds: u32 },
}

/// A sequence of cells that owns their text.
#[derive(Default)]
pub struct CellBuffer {
    cells: Vec<StoredCell>,
    text: Vec<u8>,
}

impl CellBuffer {
    /// Creates an empty buffer with capacity for `cell_count` cells.
    pub fn with_capacity(cell_count: usize) -> Self {
        Self { cells: Vec::with_capacity(cell_count), text: Vec::new() }
    }

    /// Returns the number of cells.
    #[inline]
    pub fn len(&self) -> usize {
        self.cells.len()
    }

    /// Returns whether the buffer has no cells.
    pub fn is_empty(&self) -> bool {
        self.cells.is_empty()
    }

    /// Returns the cell at `index`. Panics if `index` is out of bounds.
    #[inline]
    pub fn get(&self, index: usize) -> Cell<'_> {
        match self.cells[index] {
            StoredCell::Missing => Cell::Missing,
            StoredCell::Integer(value) => Cell::Integer(value),
            StoredCell::Float(value) => Cell::Float(value),
            StoredCell::Timestamp { seconds, nanoseconds } => {
                Cell::Timestamp { seconds, nanoseconds }
            }
            StoredCell::Text { start, end } => Cell::Text(&self.text[start as usize..end as usize]),
        }
    }

    /// Appends `cell`, copying its text.
    #[inline]
    pub fn push(&mut self, cell: Cell<'_>) {
        self.cells.push(match cell {
            Cell::Missing => StoredCell::Missing,
            Cell::Integer(value) => StoredCell::Integer(value),
            Cell::Float(value) => StoredCell::Float(value),
            Cell::Timestamp { seconds, nanoseconds } => {
                StoredCell::Timestamp { seconds, nanoseconds }
            }
            Cell::Text(text) => {
                let start = self.text.len() as u32;
                self.text.extend_from_slice(text);
                StoredCell::Text { start, end: self.text.len() as u32 }
            }
        });
    }

    /// Appends `number`. NaN becomes a missing value, and an exactly integral float an integer.
    #[inline]
    pub fn push_number(&mut self, number: Number) {
        let integer = match number {
            Number::Integer(integer) => integer,
            Number::Float(value) if value.is_nan() => return self.push(Cell::Missing),
            Number::Float(value) if value.fract() != 0.0 => {
                return self.push(Cell::Float(value));
            }
            Number::LargeFloat(value) => return self.push(Cell::Float(value)),
            Number::Float(value) => (value as i64).into(),
        };
        match u64::try_from(integer) {
            Ok(integer) => self.push(Cell::Integer(integer)),
            Err(_) => self.push(Cell::Text(integer.to_string().as_bytes())),
        }
    }
}

/// A lossless representation of any number in a binary file.
#[derive(Clone, Copy)]
pub enum Number {
    /// A value of an integer type.
    Integer(i128),
    /// A float in the range where its type represents every integer, or NaN.
    Float(f64),
    /// A float so large that its type does not distinguish consecutive integers.
    LargeFloat(f64),
}

/// A numeric element type of binary files.
pub trait Numeric: Copy {
    /// Converts the value without loss.
    fn to_number(self) -> Number;

    /// Converts the value to the nearest `f32`.
    fn to_f32(self) -> f32;
}

macro_rules! numeric {
    (|$value:ident| $number:expr; $($type:ty),*) => {$(
        impl Numeric for $type {
            #[inline]
            fn to_number(self) -> Number {
                let $value = self;
                $number
            }

            #[inline]
            fn to_f32(self) -> f32 {
                num_traits::AsPrimitive::as_(self)
            }
        }
    )*};
}

#[inline]
fn classify_float(value: impl Into<f64>, mantissa_digits: u32) -> Number {
    let value = value.into();
    if value.abs() >= (1u64 << mantissa_digits) as f64 {
        Number::LargeFloat(value)
    } else {
        Number::Float(value)
    }
}

numeric!(|value| Number::Integer(value.into()); u8, i8, u16, i16, u32, i32, u64, i64);
numeric!(|value| classify_float(value, Self::MANTISSA_DIGITS); half::f16, f32, f64);
