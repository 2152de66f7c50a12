//! Handles Ctrl-C and SIGTERM, so that a run can save a checkpoint before it stops.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};

/// Signals within this period of the first are one request: a launcher such as torchrun forwards
/// a signal that its workers may also have received directly.
const GRACE_PERIOD: Duration = Duration::from_secs(1);

/// The error of a run that was stopped by the signal with this number.
#[derive(Debug, thiserror::Error)]
#[error("stopped by {}", if *.0 == SIGINT { "Ctrl-C" } else { "SIGTERM" })]
pub struct Interrupted(pub i32);

/// Records the signal that requested the run to stop. The default installs no handler.
#[derive(Default)]
pub struct Signals {
    /// The signal's number, or 0.
    received: Arc<AtomicUsize>,
    has_grace_expired: Arc<AtomicBool>,
    is_leader: bool,
}

impl Signals {
    /// Records SIGINT and SIGTERM. After [`GRACE_PERIOD`], another SIGINT ends the process at
    /// once. Another SIGTERM never does, because launchers escalate with SIGKILL.
    pub fn install_handlers(is_leader: bool) -> Result<Self> {
        let signals = Self { is_leader, ..Self::default() };
        let has_grace_expired = signals.has_grace_expired.clone();
        let (mut reader, writer) = UnixStream::pair()?;
        signal_hook::flag::register_conditional_default(SIGINT, has_grace_expired.clone())?;
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_usize(signal, signals.received.clone(), signal as usize)?;
            signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
        }
        std::thread::Builder::new().name("bpb-signals".into()).spawn(move || {
            if reader.read_exact(&mut [0]).is_ok() {
                std::thread::sleep(GRACE_PERIOD);
                has_grace_expired.store(true, Ordering::SeqCst);
            }
        })?;
        Ok(signals)
    }

    /// Returns the signal that was received, if any.
    pub fn get_received(&self) -> Option<Interrupted> {
        let signal = self.received.load(Ordering::Relaxed);
        (signal != 0).then_some(Interrupted(signal as i32))
    }

    /// Fails with [`Interrupted`] if this rank must stop. Other ranks than the leader continue
    /// during [`GRACE_PERIOD`], so that the leader can complete its steps and save them.
    pub fn check_cancelled(&self) -> Result<()> {
        let must_stop = self.is_leader || self.has_grace_expired.load(Ordering::Relaxed);
        self.get_received().filter(|_| must_stop).map_or(Ok(()), |signal| Err(signal.into()))
    }
}
