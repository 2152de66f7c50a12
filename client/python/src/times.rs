//! Converts seed times between NumPy arrays and the graph's time scale.

use std::sync::Arc;

use bpb_client::{Error, Result};
use bpb_wire::{Dtype, Time, TimeScale, TimeValue};
use bytemuck::pod_collect_to_vec;
use pyo3::prelude::*;

use crate::array::Array;

/// The bytes of an array of times, as `bpb_gnn._times.encode_times` returns them.
#[derive(FromPyObject)]
pub enum TimeArgument {
    /// An `int64` array.
    #[pyo3(from_item_all)]
    Integers { integers: Vec<u8> },
    /// A `float64` array.
    #[pyo3(from_item_all)]
    Floats { floats: Vec<u8> },
    /// An `int64` array of timestamps, in units of `tick_nanoseconds`.
    #[pyo3(from_item_all)]
    Timestamps { ticks: Vec<u8>, tick_nanoseconds: i64 },
}

/// The time of each seed or link, in the form in which batches report it.
#[derive(Clone)]
pub enum ReportedTimes {
    /// Times that are exported as `int64`.
    Integers(Arc<[i64]>),
    /// Times that are exported as `float64`.
    Floats(Arc<[f64]>),
}

impl TimeArgument {
    /// Returns the times on `scale`, and their reported form. Numbers are reported unchanged, and
    /// timestamps in the unit of the edge times.
    pub fn convert_to_scale(&self, scale: TimeScale) -> Result<(Vec<Time>, ReportedTimes)> {
        fn convert_all(
            scale: TimeScale,
            values: impl Iterator<Item = TimeValue>,
        ) -> Result<Vec<Time>> {
            values.map(|value| scale.convert(value).map_err(Error::BadRequest)).collect()
        }
        Ok(match self {
            Self::Integers { integers } => {
                let values: Vec<i64> = pod_collect_to_vec(integers);
                let times = convert_all(scale, values.iter().copied().map(TimeValue::Integer))?;
                (times, ReportedTimes::Integers(values.into()))
            }
            Self::Floats { floats } => {
                let values: Vec<f64> = pod_collect_to_vec(floats);
                let times = convert_all(scale, values.iter().copied().map(TimeValue::Float))?;
                (times, ReportedTimes::Floats(values.into()))
            }
            Self::Timestamps { ticks, tick_nanoseconds } => {
                let values = pod_collect_to_vec::<u8, i64>(ticks).into_iter().map(|tick_count| {
                    TimeValue::Timestamp(i128::from(tick_count) * i128::from(*tick_nanoseconds))
                });
                let times = convert_all(scale, values)?;
                let reported = ReportedTimes::new(&times, scale);
                (times, reported)
            }
        })
    }
}

impl ReportedTimes {
    /// Reports `times` in the unit of the graph's edges.
    pub fn new(times: &[Time], scale: TimeScale) -> Self {
        if scale.is_float {
            let to_float = |&time| f64::from_bits(scale.store_time(Dtype::F64, time));
            Self::Floats(times.iter().map(to_float).collect())
        } else {
            Self::Integers(times.iter().map(|time| time.0).collect())
        }
    }

    /// Returns an array of the times at `indices`.
    pub fn gather_times(&self, indices: impl Iterator<Item = usize>) -> Array {
        match self {
            Self::Integers(times) => Array::from_vec(indices.map(|index| times[index]).collect()),
            Self::Floats(times) => Array::from_vec(indices.map(|index| times[index]).collect()),
        }
    }
}
