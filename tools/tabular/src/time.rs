//! Parses times: numbers, dates and timestamps.

use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bpb_wire::TimeValue;
use jiff::civil::{self, DateTime};
use jiff::fmt::strtime;
use jiff::fmt::temporal::Pieces;
use jiff::tz::Offset;

use crate::cell::{Cell, is_missing_marker};

/// Accepted in addition to ISO 8601. `1/2/2020` is excluded, because its meaning depends on locale.
const DATE_FORMATS: [&str; 7] =
    ["%Y/%m/%d", "%Y-%m-%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"];
const TIME_OF_DAY_FORMATS: [&str; 3] = ["", " %H:%M", " %H:%M:%S%.f"];
const FORMAT_HELP: &str = "help: pass the date format with --time-format, such as %d/%m/%Y";

/// Returns nanoseconds since 1970. Unlike `jiff::Timestamp`, it reaches the end of the year 9999.
fn count_nanoseconds(datetime: DateTime, offset: Option<Offset>) -> i128 {
    let since_epoch = datetime.duration_since(civil::datetime(1970, 1, 1, 0, 0, 0, 0));
    since_epoch.as_nanos() - i128::from(offset.map_or(0, Offset::seconds)) * 1_000_000_000
}

fn parse_with_format(format: &str, text: &[u8]) -> Result<i128, jiff::Error> {
    let fields = strtime::parse(format, text)?;
    if let Some(timestamp) = fields.timestamp() {
        // jiff adds the fraction of `%s%.f`, even to a negative number of seconds.
        let fraction = i128::from(fields.subsec_nanosecond().unwrap_or(0));
        return Ok(timestamp.as_nanosecond() - if text[0] == b'-' { 2 * fraction } else { 0 });
    }
    let time = fields.hour().map_or(Ok(civil::Time::MIN), |_| fields.to_time())?;
    Ok(count_nanoseconds(fields.to_date()?.to_datetime(time), fields.offset()))
}

fn parse_iso(text: &[u8]) -> Result<i128, jiff::Error> {
    let components = Pieces::parse(text)?;
    let datetime = components.date().to_datetime(components.time().unwrap_or(civil::Time::MIN));
    Ok(count_nanoseconds(datetime, components.to_numeric_offset()))
}

fn parse_date(text: &[u8]) -> Option<i128> {
    static FORMATS: LazyLock<Vec<String>> = LazyLock::new(|| {
        let add_time_formats = |date| TIME_OF_DAY_FORMATS.map(|time| format!("{date}{time}"));
        DATE_FORMATS.into_iter().flat_map(add_time_formats).collect()
    });
    thread_local! {
    /// The format that matched last, which is tried first. The formats never disagree on a text.
            static LAST: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
        }
    let text = text.strip_suffix(b" UTC").unwrap_or(text);
    [LAST.get()].into_iter().chain(0..=FORMATS.len()).find_map(|format_index| {
        let parsed = format_index
            .checked_sub(1)
            .map_or_else(|| parse_iso(text), |index| parse_with_format(&FORMATS[index], text));
        parsed.ok().inspect(|_| LAST.set(format_index))
    })
}

fn convert_float(value: f64) -> Result<TimeValue> {
    ensure!(value.is_finite(), "the time {value} is not finite");
    let is_integer = value.fract() == 0.0 && value.abs() < 2f64.powi(63);
    Ok(if is_integer { TimeValue::Integer(value as i64) } else { TimeValue::Float(value) })
}

fn convert_integer(value: i128) -> Result<TimeValue> {
    // `i64::MIN` and `i64::MAX` are reserved for seed times before and after every edge.
    let value = i64::try_from(value)
        .ok()
        .filter(|value| (i64::MIN + 1..i64::MAX).contains(value))
        .with_context(|| format!("the time {value} is outside the range of a 64-bit integer"))?;
    Ok(TimeValue::Integer(value))
}

/// Converts `numeral`, whose nearest float is `value`. Fails if that float loses any of its digits.
fn convert_numeral(numeral: &str, value: f64) -> Result<TimeValue> {
    let integer_part =
        numeral.split_once('.').filter(|(_, fraction)| fraction.bytes().all(|digit| digit == b'0'));
    if let Ok(integer) = integer_part.map_or(numeral, |(integer, _)| integer).parse() {
        return convert_integer(integer);
    }
    fn list_digits(numeral: &str) -> impl Iterator<Item = u8> {
        let mantissa = numeral.bytes().take_while(|byte| !b"eE".contains(byte));
        mantissa.filter(u8::is_ascii_digit).skip_while(|&digit| digit == b'0')
    }
    let last_digit = list_digits(numeral).enumerate().filter(|&(_, digit)| digit != b'0').last();
    let digit_count = last_digit.map_or(0, |(index, _)| index + 1);
    // A longer numeral is accepted if it is what printing the float to that many digits gives.
    let is_float = || {
        let printed = format!("{value:.*e}", digit_count.min(usize::from(u8::MAX)) - 1);
        list_digits(&printed).eq(list_digits(numeral).take(digit_count))
            || list_digits(&format!("{value:e}")).eq(list_digits(numeral).take(digit_count))
    };
    ensure!(
        digit_count <= f64::DIGITS as usize || is_float(),
        "the time {numeral} has more digits than a 64-bit float can represent\n  help: use integer times, or parse Unix timestamps with --time-format %s%.f"
    );
    convert_float(value)
}

/// Parses `cell` as a number or a date, without loss. `format` is a strptime format for dates. A
/// date without an offset is in UTC.
pub fn parse_time(cell: Cell<'_>, format: Option<&str>) -> Result<TimeValue> {
    match (cell, format) {
        (Cell::Missing, _) => bail!("the time is missing"),
        (Cell::Text(text), _) if is_missing_marker(text) => bail!("the time is missing"),
        (Cell::Timestamp { seconds, nanoseconds }, _) => {
            Ok(TimeValue::from_seconds(seconds, nanoseconds))
        }
        (Cell::Text(text), Some(format)) => {
            parse_with_format(format, text).map(TimeValue::Timestamp).map_err(|_| {
                anyhow!("the time {cell} does not match the format {format}\n  {FORMAT_HELP}")
            })
        }
        (_, Some(_)) => parse_time(Cell::Text(cell.to_string().as_bytes()), format),
        (Cell::Integer(value), None) => convert_integer(value.into()),
        (Cell::Float(value), None) => convert_float(value),
        (Cell::Text(text), None) => match fast_float2::parse(text) {
            Ok(value) => convert_numeral(str::from_utf8(text)?, value),
            Err(_) => parse_date(text).map(TimeValue::Timestamp).with_context(|| {
                format!("the time {cell} is not a number or an unambiguous date\n  {FORMAT_HELP}")
            }),
        },
    }
}
