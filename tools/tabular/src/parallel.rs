//! Processes chunks in parallel with a deterministic result.

use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

/// Splits `range` into consecutive ranges of `chunk_len` indices. The last may be shorter.
pub fn split_range(
    range: Range<usize>,
    chunk_len: usize,
) -> impl Iterator<Item = Range<usize>> + Send {
    range.clone().step_by(chunk_len).map(move |start| start..range.end.min(start + chunk_len))
}

/// Applies `map` to `inputs` in parallel, and passes the results to `consume` in input order, so
/// neither the output nor the first error depends on thread scheduling. While one group of inputs
/// is mapped, the previous group is consumed and the next is read.
pub fn map_in_order<I: Send, T: Send>(
    mut inputs: impl Iterator<Item = I> + Send,
    map: impl Fn(I) -> Result<T> + Sync,
    mut consume: impl FnMut(T) -> Result<()> + Send,
) -> Result<()> {
    let thread_count = rayon::current_num_threads();
    let mut pending = Vec::from_iter(inputs.by_ref().take(thread_count));
    let mut mapped = Vec::<Result<T>>::new();
    while !(pending.is_empty() && mapped.is_empty()) {
        let read_count = if pending.len() == thread_count { thread_count } else { 0 };
        let (next, results) = rayon::join(
            || {
                mapped.into_iter().try_for_each(|result| consume(result?))?;
                anyhow::Ok(Vec::from_iter(inputs.by_ref().take(read_count)))
            },
            || pending.into_par_iter().map(&map).collect(),
        );
        (pending, mapped) = (next?, results);
    }
    Ok(())
}
