//! The resources and the timers of one pass over the graph.

use std::time::Instant;

use anyhow::Result;

use crate::distributed::{Communicator, ProcessGroup};
use crate::ops::Backend;
use crate::torch::Stream;

/// How one pass over the graph computes and communicates, and where its time goes.
pub struct PassContext<'a> {
    pub group: &'a ProcessGroup,
    pub communicator: Option<&'a dyn Communicator>,
    pub backend: &'a dyn Backend,
    pub is_pipelined: bool,
    /// The compute time of each local partition.
    pub compute_seconds: Vec<f64>,
    pub waiting_seconds: f64,
    pub sent_bytes: u64,
    /// The end of the time that has been attributed.
    pub attributed_until: Instant,
}

impl PassContext<'_> {
    fn take_elapsed_seconds(&mut self) -> Result<f64> {
        if self.communicator.is_some() {
            Stream::current(self.backend.device())?.record_event()?.synchronize()?;
        }
        let start = std::mem::replace(&mut self.attributed_until, Instant::now());
        Ok((self.attributed_until - start).as_secs_f64())
    }

    /// Attributes the time since the last attribution to the local partition `index`.
    pub fn record_compute(&mut self, index: usize) -> Result<()> {
        self.compute_seconds.resize(self.compute_seconds.len().max(index + 1), 0.0);
        self.compute_seconds[index] += self.take_elapsed_seconds()?;
        Ok(())
    }

    /// Attributes the time since the last attribution to waiting for other ranks.
    pub fn record_waiting(&mut self) -> Result<()> {
        self.waiting_seconds += self.take_elapsed_seconds()?;
        Ok(())
    }
}
