//! Segments of an epoch: ranges of consecutive steps that are planned independently.

use std::collections::VecDeque;
use std::iter::{from_fn, once, once_with};
use std::ops::Range;

use super::StepIterator;
use crate::Error;

/// A range of an epoch's steps, which are planned on demand.
pub(super) struct Segment {
    /// The indices of the steps within the epoch.
    pub step_range: Range<usize>,
    /// Yields one step per index in `step_range`.
    pub steps: StepIterator,
}

impl Segment {
    /// Returns the steps whose indices are in `requested`, or `None` if there are none. The
    /// segment's earlier steps are still planned, and then discarded.
    pub fn select_range(self, requested: Range<usize>) -> Option<StepIterator> {
        let step_range = self.step_range.start..self.step_range.end.min(requested.end);
        (step_range.end > step_range.start.max(requested.start)).then(|| {
            let steps = step_range.zip(self.steps);
            let steps =
                steps.filter(move |(index, step)| *index >= requested.start || step.is_err());
            Box::new(steps.map(|(_, step)| step)) as StepIterator
        })
    }
}

/// Concatenates `segments`, with `thread_count` of them planned ahead of the one being consumed.
pub(super) fn plan_in_parallel(
    segments: impl Iterator<Item = StepIterator> + Send + 'static,
    thread_count: usize,
) -> StepIterator {
    let mut segments = segments.map(spawn_planner);
    let mut started_segments = VecDeque::from_iter(segments.by_ref().take(thread_count));
    let next_segment = move || {
        started_segments.extend(segments.next());
        started_segments.pop_front()
    };
    Box::new(from_fn(next_segment).flatten())
}

/// Evaluates `steps` on a new thread, which exits when they end or the returned iterator is
/// dropped.
fn spawn_planner(mut steps: StepIterator) -> StepIterator {
    let (sender, receiver) = crossbeam_channel::unbounded();
    let thread = std::thread::Builder::new().name("bpb-plans".into());
    let to_error = |cause| Err(Error::system("plan steps on a thread")(cause));
    match thread.spawn(move || steps.all(|step| sender.send(step).is_ok())) {
        Ok(thread) => {
            let get_panic_error =
                move || thread.join().err().map(|_| std::io::Error::other("the thread panicked"));
            Box::new(receiver.into_iter().chain(once_with(get_panic_error).flatten().map(to_error)))
        }
        Err(cause) => Box::new(once(to_error(cause))),
    }
}
