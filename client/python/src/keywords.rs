//! Converts Python keyword arguments to [`BatchOptions`].

use bpb_client::{BatchOptions, OptionError};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyList};
use serde_json::Value;

/// Returns the default options, overridden by `keywords`. Raises `TypeError` for an unknown keyword
/// and `ValueError` for an invalid value.
pub fn extract_batch_options(keywords: &Bound<'_, PyDict>) -> PyResult<BatchOptions> {
    let mut entries = Vec::new();
    for (name, value) in keywords {
        entries.push((name.extract::<String>()?, extract_value(&value)?));
    }
    BatchOptions::from_entries(entries).map_err(|error| match error {
        OptionError::UnknownName(name) => {
            PyTypeError::new_err(format!("unexpected keyword argument {name:?}"))
        }
        OptionError::InvalidValue { .. } => PyValueError::new_err(error.to_string()),
    })
}

/// Converts a boolean, an integer or a list. Any other `value` is represented by its `str`, which
/// keeps the decimal digits of a NumPy float of any width.
fn extract_value(value: &Bound<'_, PyAny>) -> PyResult<Value> {
    if let Ok(flag) = value.cast::<PyBool>() {
        Ok(flag.is_true().into())
    } else if let Ok(list) = value.cast::<PyList>() {
        list.iter().map(|item| extract_value(&item)).collect()
    } else if let Ok(integer) = value.extract::<i64>() {
        Ok(integer.into())
    } else {
        Ok(value.str()?.to_cow()?.into())
    }
}
