//! Fork safety. A forked child inherits its parent's memory but none of its threads.

use std::sync::atomic::{AtomicU64, Ordering};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

/// A value that is dropped only in the process that created it. In a forked child, its destructor
/// could block forever on a missing thread, or on a lock that such a thread held.
pub struct ProcessLocal<T> {
    value: Option<T>,
    process_id: u32,
}

impl<T> ProcessLocal<T> {
    /// Binds `value` to the current process.
    pub fn new(value: T) -> Self {
        Self { value: Some(value), process_id: std::process::id() }
    }

    /// Returns whether the value was created by another process, before a fork.
    pub fn is_inherited(&self) -> bool {
        self.process_id != std::process::id()
    }

    /// Returns the value even in a forked child, where the caller must not use locks or threads.
    pub fn get_in_any_process(&self) -> &T {
        self.value.as_ref().expect("the value is present until it is dropped")
    }

    /// Returns the value. Raises `RuntimeError` in a forked child.
    pub fn get(&self) -> PyResult<&T> {
        if self.is_inherited() {
            return Err(PyRuntimeError::new_err(
                "this iterator was started before a fork, and its threads exist only in the parent process\n  help: iterate over the loader again",
            ));
        }
        Ok(self.get_in_any_process())
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.value.take());
        }
    }
}

/// The number of calls to [`before_fork`]. A fork affects every loader of the process.
static FORK_COUNT: AtomicU64 = AtomicU64::new(0);

/// Returns the number of times that the process has forked.
pub fn get_fork_count() -> u64 {
    FORK_COUNT.load(Ordering::Relaxed)
}

/// Counts a fork, so that loaders do not reuse the shared slots that hold batches. It is a hook for
/// `os.register_at_fork`.
#[pyfunction]
pub fn before_fork() {
    FORK_COUNT.fetch_add(1, Ordering::Relaxed);
}
