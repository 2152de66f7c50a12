//! How the library reports progress. The caller decides where it is shown.

/// Receives the progress of training or prediction.
pub trait ProgressReporter {
    /// Reports an event, as one line of text.
    fn log(&self, line: &str);

    /// Announces `total` units of work, of which `completed` are already done.
    fn start(&self, total: u64, completed: u64);

    /// Reports that `count` more units are done.
    fn advance(&self, count: u64);

    /// Replaces the short text that describes the current state.
    fn set_status(&self, status: String);

    /// Reports that no more work follows.
    fn finish(&self);
}
