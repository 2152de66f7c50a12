//! The raw bytes of a reply, kept in the buffers in which QUIC received them.

use bytes::Bytes;

/// The bytes that follow a [`bpb_wire::Reply::Rows`] frame. They are split into chunks at arbitrary
/// offsets, so a row may span several chunks.
#[derive(Default)]
pub struct Payload {
    chunks: Vec<Bytes>,
    total_bytes: usize,
}

/// A cursor over a [`Payload`].
pub struct PayloadReader<'a> {
    /// The unread part of the current chunk.
    current_chunk: &'a [u8],
    later_chunks: std::slice::Iter<'a, Bytes>,
}

impl Payload {
    /// Appends `chunk` without copying its bytes.
    pub fn push(&mut self, chunk: Bytes) {
        self.total_bytes += chunk.len();
        self.chunks.push(chunk);
    }

    /// Returns the sum of the chunks' lengths.
    pub fn total_bytes(&self) -> usize {
        self.total_bytes
    }

    /// Returns the chunks in order.
    pub fn chunks(&self) -> &[Bytes] {
        &self.chunks
    }

    /// Returns a cursor at the first byte.
    pub fn to_reader(&self) -> PayloadReader<'_> {
        PayloadReader { current_chunk: &[], later_chunks: self.chunks.iter() }
    }

    /// Copies each row of `row_bytes` to the row of `output` that `row_indices` yields for it.
    ///
    /// # Panics
    /// If there are more indices than rows, or an index is outside `output`.
    pub fn scatter_rows(
        &self,
        row_bytes: usize,
        row_indices: impl Iterator<Item = usize>,
        output: &mut [u8],
    ) {
        let mut reader = self.to_reader();
        for row_index in row_indices {
            reader.copy_to(&mut output[row_index * row_bytes..][..row_bytes]);
        }
    }
}

impl FromIterator<Bytes> for Payload {
    fn from_iter<I: IntoIterator<Item = Bytes>>(chunks: I) -> Self {
        let chunks = Vec::from_iter(chunks);
        Self { total_bytes: chunks.iter().map(Bytes::len).sum(), chunks }
    }
}

impl<'a> PayloadReader<'a> {
    /// Consumes at most `max_bytes` of one chunk, and returns them.
    #[inline]
    fn read_fragment(&mut self, max_bytes: usize) -> &'a [u8] {
        if self.current_chunk.is_empty() {
            self.current_chunk = self.later_chunks.next().expect("the payload has unread bytes");
        }
        let fragment;
        (fragment, self.current_chunk) =
            self.current_chunk.split_at(max_bytes.min(self.current_chunk.len()));
        fragment
    }

    /// Fills `output` with the next bytes. Panics if fewer remain.
    #[inline]
    pub fn copy_to(&mut self, mut output: &mut [u8]) {
        while !output.is_empty() {
            let fragment = self.read_fragment(output.len());
            output[..fragment.len()].copy_from_slice(fragment);
            output = &mut output[fragment.len()..];
        }
    }

    /// Skips the next `byte_count` bytes. Panics if fewer remain.
    #[inline]
    pub fn skip_bytes(&mut self, mut byte_count: usize) {
        while byte_count > 0 {
            byte_count -= self.read_fragment(byte_count).len();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const ROW_COUNT: usize = 24;

    /// Splits `bytes` into chunks of `chunk_lengths`, and a last chunk with the remainder.
    fn split_into_chunks(bytes: &[u8], chunk_lengths: &[usize]) -> Payload {
        let mut remaining = Bytes::copy_from_slice(bytes);
        let mut payload = Payload::default();
        for &length in chunk_lengths {
            payload.push(remaining.split_to(length.min(remaining.len())));
        }
        payload.push(remaining);
        payload
    }

    fn generate_rows() -> impl Strategy<Value = Vec<u8>> {
        (1..40usize).prop_flat_map(|row_bytes| vec(any::<u8>(), row_bytes * ROW_COUNT))
    }

    proptest! {
        #[test]
        fn scatter_equals_a_plain_copy_for_any_chunk_boundaries(
            rows in generate_rows(),
            chunk_lengths in vec(0..70usize, 0..60),
            row_indices in vec(0..2 * ROW_COUNT, ROW_COUNT),
        ) {
            let row_bytes = rows.len() / ROW_COUNT;
            let mut expected = vec![0; 2 * rows.len()];
            let mut output = expected.clone();
            for (row_index, row) in row_indices.iter().zip(rows.chunks(row_bytes)) {
                expected[row_index * row_bytes..][..row_bytes].copy_from_slice(row);
            }
            let payload = split_into_chunks(&rows, &chunk_lengths);
            payload.scatter_rows(row_bytes, row_indices.into_iter(), &mut output);
            prop_assert_eq!(output, expected);
        }

        #[test]
        fn skipping_rows_keeps_later_rows_aligned(
            rows in generate_rows(),
            chunk_lengths in vec(0..70usize, 0..60),
            skip_flags in vec(any::<bool>(), ROW_COUNT),
        ) {
            let row_bytes = rows.len() / ROW_COUNT;
            let payload = split_into_chunks(&rows, &chunk_lengths);
            let mut reader = payload.to_reader();
            let mut row = vec![0; row_bytes];
            for (expected, is_skipped) in rows.chunks(row_bytes).zip(skip_flags) {
                if is_skipped {
                    reader.skip_bytes(row_bytes);
                } else {
                    reader.copy_to(&mut row);
                    prop_assert_eq!(&row[..], expected);
                }
            }
        }
    }
}
