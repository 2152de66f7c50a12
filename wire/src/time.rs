//! Exact times, and their conversion to the scale of a graph's edge times.

use rkyv::Archive;
use serde::{Deserialize, Serialize};

use crate::{Dtype, Role, Schema};

const NANOSECONDS_PER_SECOND: i128 = 1_000_000_000;

/// A time on a graph's [`TimeScale`]. Times of one graph compare as their integers do.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct Time(pub i64);

impl Time {
    /// A time later than every edge, which represents a seed without a time.
    pub const UNLIMITED: Self = Self(i64::MAX);

    /// Maps the floats to integers in the same order. The map is its own inverse.
    #[inline]
    fn flip_negative(bits: i64) -> i64 {
        bits ^ ((bits >> 63) as u64 >> 1) as i64
    }

    #[inline]
    fn from_float(value: f64) -> Self {
        // Adding zero normalizes -0 to 0.
        Self(Self::flip_negative((value + 0.0).to_bits() as i64))
    }

    fn to_float(self) -> f64 {
        f64::from_bits(Self::flip_negative(self.0) as u64)
    }
}

/// A time as the user supplied it, before conversion to a [`TimeScale`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TimeValue {
    /// An integer of unspecified unit.
    Integer(i64),
    /// A float of unspecified unit.
    Float(f64),
    /// Nanoseconds since 1970 in UTC.
    Timestamp(i128),
}

impl TimeValue {
    /// Creates a timestamp from `seconds` since 1970 in UTC plus `nanoseconds`.
    pub fn from_seconds(seconds: i64, nanoseconds: u32) -> Self {
        Self::Timestamp(i128::from(seconds) * NANOSECONDS_PER_SECOND + i128::from(nanoseconds))
    }
}

/// The unit of a time column's values. Timestamps count from 1970 in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum TimeUnit {
    /// The input had numbers, whose unit is unknown.
    #[serde(rename = "number")]
    Number,
    /// Timestamps in seconds.
    #[serde(rename = "s")]
    Second,
    /// Timestamps in milliseconds.
    #[serde(rename = "ms")]
    Millisecond,
    /// Timestamps in microseconds.
    #[serde(rename = "us")]
    Microsecond,
    /// Timestamps in nanoseconds.
    #[serde(rename = "ns")]
    Nanosecond,
}

impl TimeUnit {
    /// The units of timestamps, from the longest, with their symbols and lengths in nanoseconds.
    const TIMESTAMP_UNITS: [(Self, &str, u32); 4] = [
        (Self::Second, "s", 1_000_000_000),
        (Self::Millisecond, "ms", 1_000_000),
        (Self::Microsecond, "us", 1_000),
        (Self::Nanosecond, "ns", 1),
    ];

    /// Returns the coarsest unit that represents a fraction of a second, `nanoseconds`, exactly.
    pub fn from_subsecond(nanoseconds: u32) -> Self {
        let found = Self::TIMESTAMP_UNITS.iter().find(|unit| nanoseconds.is_multiple_of(unit.2));
        found.expect("1 divides every integer").0
    }

    /// Returns NumPy's symbol for the unit and its length in nanoseconds, or `None` for numbers.
    pub fn describe_tick(self) -> Option<(&'static str, u32)> {
        let found = Self::TIMESTAMP_UNITS.iter().find(|unit| unit.0 == self);
        found.map(|&(_, symbol, nanoseconds)| (symbol, nanoseconds))
    }
}

/// The common representation in which all edge times of a graph are compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TimeScale {
    /// Whether some edge type stores floats. The other types' integers are then exact as floats.
    pub is_float: bool,
    /// The unit, or `None` if the dataset has none recorded: times are numbers or seconds since
    /// 1970.
    pub unit: Option<TimeUnit>,
}

impl TimeScale {
    /// Returns the time of the stored `bits` of a column whose type is `dtype`.
    #[inline]
    pub fn load_time(self, dtype: Dtype, bits: u64) -> Time {
        match (dtype, self.is_float) {
            (Dtype::F64, _) => Time::from_float(f64::from_bits(bits)),
            (_, true) => Time::from_float(bits as i64 as f64),
            (_, false) => Time(bits as i64),
        }
    }

    /// Returns the stored bits of `time` in a column of `dtype`. It inverts [`Self::load_time`].
    #[inline]
    pub fn store_time(self, dtype: Dtype, time: Time) -> u64 {
        match (dtype, self.is_float) {
            (Dtype::F64, _) => time.to_float().to_bits(),
            (_, true) => time.to_float() as i64 as u64,
            (_, false) => time.0 as u64,
        }
    }

    /// Returns the latest time on this scale that is not after `value`.
    ///
    /// Fails for NaN, for a number if the edges have timestamps, and for a timestamp if they have
    /// numbers, because the unit of a number is unknown.
    pub fn convert(self, value: TimeValue) -> Result<Time, String> {
        let tick = self.unit.and_then(TimeUnit::describe_tick);
        match (value, tick) {
            (TimeValue::Float(value), _) if value.is_nan() => Err("a time is NaN".into()),
            (TimeValue::Float(f64::INFINITY), _) => Ok(Time::UNLIMITED),
            (TimeValue::Timestamp(nanoseconds), Some((_, tick_nanoseconds))) => {
                Ok(clamp_ticks(nanoseconds.div_euclid(tick_nanoseconds.into())))
            }
            (_, Some((symbol, _))) => Err(format!(
                "the graph's edge times are timestamps, but a seed's time is a number, whose unit is unknown\n  help: give dates or datetime64 values; a batch's times count {symbol} since 1970"
            )),
            (TimeValue::Timestamp(_), None) if self.unit.is_some() => Err(
                "a seed's time is a timestamp, but the graph's edge times are numbers, whose unit is unknown\n  help: give numbers in the edges' unit, or ingest seconds since 1970 with --time-format %s".into(),
            ),
            (TimeValue::Timestamp(nanoseconds), None) => {
                let seconds = nanoseconds.div_euclid(NANOSECONDS_PER_SECOND);
                let fraction = nanoseconds.rem_euclid(NANOSECONDS_PER_SECOND) as f64 / 1e9;
                Ok(match self.is_float {
                    true => Time::from_float(seconds as f64 + fraction),
                    false => clamp_ticks(seconds),
                })
            }
            (TimeValue::Integer(value), None) if self.is_float => {
                let nearest = value as f64;
                let is_later = nearest as i128 > value.into();
                Ok(Time::from_float(if is_later { nearest.next_down() } else { nearest }))
            }
            (TimeValue::Integer(value), None) => Ok(Time(value)),
            (TimeValue::Float(value), None) if self.is_float => Ok(Time::from_float(value)),
            (TimeValue::Float(value), None) => Ok(clamp_ticks(value.floor() as i128)),
        }
    }
}

/// Ingestion stores no time at either bound, so clamping keeps every comparison with an edge.
fn clamp_ticks(ticks: i128) -> Time {
    Time(ticks.clamp(i64::MIN.into(), (i64::MAX - 1).into()) as i64)
}

impl Schema {
    /// Returns the scale of the graph's edge times, or `None` if no edge type has times.
    pub fn get_time_scale(&self) -> Option<TimeScale> {
        let mut columns = self
            .edge_types
            .iter()
            .filter_map(|edges| Some(edges.find_column(Role::Time)?.1))
            .peekable();
        let unit = columns.peek()?.time_unit;
        Some(TimeScale { unit, is_float: columns.any(|column| column.dtype == Dtype::F64) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conversion_rounds_down_and_keeps_order() {
        let float_scale = TimeScale { is_float: true, unit: Some(TimeUnit::Number) };
        let sorted_values = [-1e300, -2.5, -1e-300, 0.0, 0.5, 1e300];
        let times =
            sorted_values.map(|value| float_scale.convert(TimeValue::Float(value)).unwrap());
        assert!(times.is_sorted_by(|earlier, later| earlier < later));
        assert_eq!(
            times.map(|time| f64::from_bits(float_scale.store_time(Dtype::F64, time))),
            sorted_values
        );
        let odd = float_scale.convert(TimeValue::Integer((1 << 53) + 3)).unwrap();
        assert_eq!(float_scale.store_time(Dtype::I64, odd), (1 << 53) + 2);

        let convert = |unit, value| TimeScale { is_float: false, unit }.convert(value);
        assert_eq!(convert(None, TimeValue::Float(-0.5)), Ok(Time(-1)));
        assert_eq!(convert(None, TimeValue::from_seconds(7, 999_999_999)), Ok(Time(7)));
        assert_eq!(convert(Some(TimeUnit::Millisecond), TimeValue::Timestamp(-1)), Ok(Time(-1)));
        let year_9999 = TimeValue::from_seconds(253_402_214_400, 0);
        assert_eq!(convert(Some(TimeUnit::Nanosecond), year_9999), Ok(Time(i64::MAX - 1)));
        assert!(convert(Some(TimeUnit::Second), TimeValue::Integer(7)).is_err());
        assert!(convert(Some(TimeUnit::Number), year_9999).is_err());
    }
}
