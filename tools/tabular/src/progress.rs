//! Reports the progress of a stage on standard error.

use std::io::{self, Read};
use std::sync::atomic::{AtomicU64, Ordering};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

const LOG_INTERVAL_SECONDS: u64 = 10;

/// Shows a progress bar on a terminal, and otherwise logs a line every `LOG_INTERVAL_SECONDS`.
/// When dropped, it prints the duration of a stage that took at least a second.
pub struct Progress {
    bar: ProgressBar,
    logged_line_count: AtomicU64,
}

impl Progress {
    /// Starts reporting the stage named `stage`, which consists of `total` units of work.
    pub fn new(stage: impl Into<String>, total: u64) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left")
            .expect("a valid template");
        let bar = ProgressBar::new(total).with_style(style).with_message(stage.into());
        Self { bar, logged_line_count: AtomicU64::new(0) }
    }

    /// Returns a reader that advances the progress by the number of bytes read from `reader`.
    pub fn wrap_reader<R: Read>(self, reader: R) -> ProgressReader<R> {
        ProgressReader { reader, progress: self }
    }

    /// Records that `amount` more units of work are complete.
    pub fn advance(&self, amount: u64) {
        self.bar.inc(amount);
        let expected_lines = self.bar.elapsed().as_secs() / LOG_INTERVAL_SECONDS;
        if self.bar.is_hidden()
            && self.logged_line_count.fetch_max(expected_lines, Ordering::Relaxed) < expected_lines
        {
            let percent = 100 * self.bar.position() / self.bar.length().unwrap_or(1).max(1);
            eprintln!("{}: {percent}%, {} left", self.bar.message(), HumanDuration(self.bar.eta()));
        }
    }
}

/// A reader that advances a [`Progress`] by the number of bytes read.
pub struct ProgressReader<R> {
    reader: R,
    progress: Progress,
}

impl<R: Read> Read for ProgressReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reader.read(buffer).inspect(|&bytes| self.progress.advance(bytes as u64))
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
        if self.bar.elapsed().as_secs() > 0 {
            eprintln!("{}: {:.1} s", self.bar.message(), self.bar.elapsed().as_secs_f64());
        }
    }
}
