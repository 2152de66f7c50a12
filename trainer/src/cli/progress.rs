//! Shows progress on standard error.

use std::cell::OnceCell;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

use crate::progress::ProgressReporter;

/// Prints log lines, and on a terminal draws a progress bar below them.
pub struct TerminalReporter {
    /// `None` if this process draws no bar.
    style: Option<ProgressStyle>,
    bar: OnceCell<ProgressBar>,
}

impl TerminalReporter {
    /// If `has_bar`, the bar has the indicatif `template`.
    pub fn new(template: &str, has_bar: bool) -> Result<Self> {
        Ok(Self {
            style: has_bar.then_some(ProgressStyle::with_template(template)?),
            bar: OnceCell::new(),
        })
    }
}

impl ProgressReporter for TerminalReporter {
    fn log(&self, line: &str) {
        match self.bar.get() {
            Some(bar) => bar.suspend(|| eprintln!("{line}")),
            None => eprintln!("{line}"),
        }
    }

    fn start(&self, total: u64, completed: u64) {
        if let Some(style) = &self.style {
            self.bar.get_or_init(|| {
                ProgressBar::new(total).with_style(style.clone()).with_position(completed)
            });
        }
    }

    fn advance(&self, count: u64) {
        if let Some(bar) = self.bar.get() {
            bar.inc(count);
        }
    }

    fn set_status(&self, status: String) {
        if let Some(bar) = self.bar.get() {
            bar.set_message(status);
        }
    }

    fn finish(&self) {
        if let Some(bar) = self.bar.get() {
            bar.finish_and_clear();
        }
    }
}
