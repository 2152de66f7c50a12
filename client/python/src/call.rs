//! Support for calls from Python: interruptible waits and exception mapping.

use std::time::Duration;

use bpb_client::{Error, Result};
use crossbeam_channel::RecvTimeoutError;
use pyo3::exceptions::{PyConnectionError, PyMemoryError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

/// Interval between checks for signals such as Ctrl-C during a blocking call.
pub const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Converts `error` to the Python exception of the matching class.
pub fn to_python_exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::File { cause, .. } => std::io::Error::new(cause.kind(), message).into(),
        Error::Damaged { .. } | Error::System { .. } => PyOSError::new_err(message),
        Error::InvalidPath { .. } | Error::BadRequest(_) => PyValueError::new_err(message),
        Error::Memory { .. }
        | Error::OverBudget { .. }
        | Error::OverDeviceLimit { .. }
        | Error::SeedTooLarge { .. } => PyMemoryError::new_err(message),
        Error::Store { .. } | Error::Rank { .. } => PyConnectionError::new_err(message),
    }
}

/// Runs `task` on a new thread and waits for it without the GIL. After Ctrl-C, the task continues
/// until it completes or times out, and its result is discarded.
pub fn run_interruptible<T: Send + 'static>(
    py: Python<'_>,
    task: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let (result_sender, result_receiver) = crossbeam_channel::bounded(1);
    std::thread::Builder::new()
        .name("bpb-call".into())
        .spawn(move || drop(result_sender.send(task())))?;
    loop {
        match py.detach(|| result_receiver.recv_timeout(SIGNAL_CHECK_INTERVAL)) {
            Ok(result) => return result.map_err(to_python_exception),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(PyRuntimeError::new_err("a bpb_gnn worker thread panicked"));
            }
        }
    }
}
