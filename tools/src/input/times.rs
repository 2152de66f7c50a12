//! Stores edge times as they were read, and chooses a scale that represents all of them exactly.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use bpb_tabular::parallel::split_range;
use bpb_wire::{Dtype, Split, Time, TimeScale, TimeUnit, TimeValue};

use crate::spill::Spool;

/// The maximum number of times that are sampled to find the split boundaries.
const SAMPLED_TIME_COUNT: usize = 1 << 18;
const NANOSECONDS_PER_SECOND: i128 = 1_000_000_000;
/// A spooled time is a value and a tag. Any other tag is a timestamp's nanoseconds.
const INTEGER_TAG: i64 = -1;
const FLOAT_TAG: i64 = -2;

/// The time of each input edge of one type.
pub struct TimeList {
    values: Spool<[i64; 2]>,
    has_numbers: bool,
    has_fractions: bool,
    /// An integer that a 64-bit float would round.
    inexact_integer: Option<i64>,
    /// The coarsest unit that represents every timestamp exactly, if there are timestamps.
    timestamp_unit: Option<TimeUnit>,
    /// The timestamp that is farthest from 1970.
    farthest_timestamp: i128,
}

/// The last time of each split.
#[derive(Clone, Copy)]
pub struct SplitTimes([Time; 3]);

impl SplitTimes {
    /// Returns the [`Split`] of `time` as `u8`, or 0 if it is after the last split.
    pub fn get_split(self, time: Time) -> u8 {
        let split = Split::ALL.into_iter().find(|split| time <= self.0[split.index()]);
        split.map_or(0, |split| split as u8)
    }
}

impl TimeList {
    /// Creates an empty list in `scratch_directory`.
    pub fn new(scratch_directory: &Path) -> Result<Self> {
        Ok(Self {
            values: Spool::new(scratch_directory)?,
            has_numbers: false,
            has_fractions: false,
            inexact_integer: None,
            timestamp_unit: None,
            farthest_timestamp: 0,
        })
    }

    /// Returns the number of times.
    pub fn len(&self) -> usize {
        self.values.len()
    }

    /// Returns the data type in which these times are stored.
    pub fn get_dtype(&self) -> Dtype {
        if self.has_fractions { Dtype::F64 } else { Dtype::I64 }
    }

    /// Appends `times`.
    pub fn append(&mut self, times: &[TimeValue]) -> Result<()> {
        let packed = Vec::from_iter(times.iter().map(|&time| self.pack_time(time)));
        self.values.append(&packed)
    }

    /// Encodes `time` as a value and a tag, and records its requirements on the scale.
    fn pack_time(&mut self, time: TimeValue) -> [i64; 2] {
        self.has_numbers |= !matches!(time, TimeValue::Timestamp(_));
        match time {
            TimeValue::Integer(value) => {
                if value as f64 as i128 != i128::from(value) {
                    self.inexact_integer = Some(value);
                }
                [value, INTEGER_TAG]
            }
            TimeValue::Float(value) => {
                self.has_fractions = true;
                [value.to_bits() as i64, FLOAT_TAG]
            }
            TimeValue::Timestamp(value) => {
                let seconds = value.div_euclid(NANOSECONDS_PER_SECOND);
                let nanoseconds = (value - seconds * NANOSECONDS_PER_SECOND) as u32;
                let unit = TimeUnit::from_subsecond(nanoseconds);
                self.timestamp_unit = self.timestamp_unit.max(Some(unit));
                if value.abs() > self.farthest_timestamp.abs() {
                    self.farthest_timestamp = value;
                }
                [seconds as i64, nanoseconds.into()]
            }
        }
    }

    /// Reads the times at `indices`. `scale` must come from [`choose_scale`] for this list.
    pub fn read_times(&self, indices: Range<usize>, scale: TimeScale) -> Result<Vec<Time>> {
        let convert = |[value, tag]: [i64; 2]| {
            scale.convert(match tag {
                INTEGER_TAG => TimeValue::Integer(value),
                FLOAT_TAG => TimeValue::Float(f64::from_bits(value as u64)),
                nanoseconds => TimeValue::from_seconds(value, nanoseconds as u32),
            })
        };
        let times: Result<_, _> =
            self.values.read_range(indices)?.into_iter().map(convert).collect();
        times.map_err(anyhow::Error::msg)
    }

    /// Returns the times at which the splits have reached their `fractions` of the edges.
    pub fn find_split_times(&self, fractions: [f64; 3], scale: TimeScale) -> Result<SplitTimes> {
        let stride = self.len().div_ceil(SAMPLED_TIME_COUNT);
        let mut sample = Vec::new();
        for indices in split_range(0..self.len(), 1 << 16) {
            let times = indices.clone().zip(self.read_times(indices, scale)?);
            sample.extend(times.filter(|(index, _)| index % stride == 0).map(|(_, time)| time));
        }
        sample.sort_unstable();
        Ok(SplitTimes([1, 2, 3].map(|split_count| {
            let fraction: f64 = fractions[..split_count].iter().sum();
            match (fraction * sample.len() as f64).round() as usize {
                count if count >= sample.len() => Time::UNLIMITED,
                0 => Time(i64::MIN),
                count => sample[count - 1],
            }
        })))
    }
}

/// Returns the scale that holds every time of `lists` exactly, and fails if there is none.
pub fn choose_scale(lists: &[&TimeList]) -> Result<TimeScale> {
    let timestamp_unit = lists.iter().filter_map(|list| list.timestamp_unit).max();
    let Some((symbol, tick_nanoseconds)) = timestamp_unit.and_then(TimeUnit::describe_tick) else {
        let is_float = lists.iter().any(|list| list.has_fractions);
        if is_float && let Some(value) = lists.iter().find_map(|list| list.inexact_integer) {
            bail!(
                "some edge times have fractions, and a 64-bit float would round the time {value}\n  help: give every time as an integer"
            );
        }
        return Ok(TimeScale { is_float, unit: Some(TimeUnit::Number) });
    };
    ensure!(
        !lists.iter().any(|list| list.has_numbers),
        "some edge times are dates, and others are numbers, whose unit is unknown\n  help: use one format for all times; --time-format %s reads a number as seconds since 1970"
    );
    for list in lists {
        ensure!(
            list.farthest_timestamp.abs() / i128::from(tick_nanoseconds) < i128::from(i64::MAX),
            "the edge times need the unit {symbol}, in which {} s from 1970 overflows a 64-bit integer\n  help: round the times to a coarser unit, or replace the outlying dates",
            list.farthest_timestamp / NANOSECONDS_PER_SECOND
        );
    }
    Ok(TimeScale { is_float: false, unit: timestamp_unit })
}
