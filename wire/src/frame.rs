//! Framing: `"BP"`, the protocol version (`u16`), the body's length (`u32`), then an rkyv archive.
//!
//! A received body is validated once, and then read in place through a [`Record`].

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use rkyv::api::high::{HighDeserializer, HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::{Failure, Panic, ResultExt};
use rkyv::ser::allocator::ArenaHandle;
use rkyv::ser::writer::IoWriter;
use rkyv::util::AlignedVec;
use rkyv::{Archive, Deserialize, Serialize};

pub use rkyv::Archived;

/// The protocol version. It precedes the archive, because rkyv cannot read another layout.
pub const PROTOCOL_VERSION: u16 = 5;
/// The size of the magic, the version and the length that precede a frame's body.
pub const PREFIX_BYTES: usize = 8;
const MAGIC: [u8; 2] = *b"BP";
/// A frame without arrays fits in this size, so its buffer is allocated once.
const INITIAL_FRAME_CAPACITY_BYTES: usize = 256;

type FrameSerializer<'a> = HighSerializer<IoWriter<Vec<u8>>, ArenaHandle<'a>, Panic>;

/// The reason why a frame could not be decoded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    /// The frame does not start with `"BP"`.
    #[error("malformed frame: it does not start with the magic bytes \"BP\"")]
    BadMagic,
    /// The frame has this protocol version, which differs from [`PROTOCOL_VERSION`].
    #[error("protocol version {0} is not version {PROTOCOL_VERSION}; run one release on all hosts")]
    VersionMismatch(u16),
    /// The length of the body (first value) exceeds the receiver's limit (second value).
    #[error("oversized frame: {0} bytes, and the limit is {1}")]
    Oversized(usize, usize),
    /// The body failed rkyv's validation.
    #[error("malformed frame: its body is not a valid record")]
    Malformed,
    /// The stream ended inside the frame.
    #[error("malformed frame: it ends before its stated length")]
    Truncated,
}

/// A type that can be sent in a frame.
pub trait Message: Archive + private::Sealed {
    /// Serializes `self` directly after its prefix. The size limit is enforced by the receiver.
    fn to_frame(&self) -> Vec<u8>;

    /// Validates a frame's `body`, and returns the archived value in it.
    fn access_body(body: &[u8]) -> Result<&Self::Archived, FrameError>;
}

impl<T> Message for T
where
    T: Archive + for<'a> Serialize<FrameSerializer<'a>>,
    T::Archived: for<'a> CheckBytes<HighValidator<'a, Failure>>,
{
    fn to_frame(&self) -> Vec<u8> {
        let mut frame = Vec::with_capacity(INITIAL_FRAME_CAPACITY_BYTES);
        frame.extend(MAGIC);
        frame.extend(PROTOCOL_VERSION.to_le_bytes());
        let length_offset = frame.len();
        frame.resize(PREFIX_BYTES, 0);
        // An `IoWriter` counts from zero, so the archive is aligned relative to the body.
        let writer = rkyv::api::high::to_bytes_in::<_, Panic>(self, IoWriter::new(frame));
        let mut frame = writer.always_ok().into_inner();
        let length = u32::try_from(frame.len() - PREFIX_BYTES).unwrap_or(u32::MAX);
        frame[length_offset..PREFIX_BYTES].copy_from_slice(&length.to_le_bytes());
        frame
    }

    fn access_body(body: &[u8]) -> Result<&T::Archived, FrameError> {
        rkyv::access::<T::Archived, Failure>(body).map_err(|_| FrameError::Malformed)
    }
}

/// A validated frame body, which dereferences to the archived `T` in it without a copy.
pub struct Record<T> {
    body: AlignedVec,
    message: PhantomData<T>,
}

impl<T: Message> Record<T> {
    /// Validates `body`. Fails with [`FrameError::Malformed`] unless it is an archived `T`.
    pub fn new(body: AlignedVec) -> Result<Self, FrameError> {
        T::access_body(&body)?;
        Ok(Self { body, message: PhantomData })
    }
}

impl<T: Message> Deref for Record<T> {
    type Target = T::Archived;

    #[allow(unsafe_code)]
    fn deref(&self) -> &T::Archived {
        // SAFETY: `new` validated these bytes with `rkyv::access`, since `Message` is sealed. They
        // are on the heap and are never modified, so they keep their address and their contents.
        unsafe { rkyv::access_unchecked::<T::Archived>(&self.body) }
    }
}

impl<T> fmt::Debug for Record<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Record").field("body_bytes", &self.body.len()).finish()
    }
}

mod private {
    /// Prevents other implementations of `Message`, on whose validation `Record` relies.
    pub trait Sealed {}

    impl<T> Sealed for T
    where
        T: rkyv::Archive + for<'a> rkyv::Serialize<super::FrameSerializer<'a>>,
        T::Archived: for<'a> super::CheckBytes<super::HighValidator<'a, super::Failure>>,
    {
    }
}

/// Copies a field of a [`Record`] into an owned value. It is meant for small control structures:
/// read arrays in place instead.
pub fn deserialize<T: Archive>(archived: &T::Archived) -> T
where
    T::Archived: Deserialize<T, HighDeserializer<Panic>>,
{
    rkyv::deserialize::<T, Panic>(archived).always_ok()
}

/// Validates a frame's `prefix`, and returns the length of its body, which is at most `max_bytes`.
pub fn parse_body_length(
    prefix: [u8; PREFIX_BYTES],
    max_bytes: usize,
) -> Result<usize, FrameError> {
    let [m0, m1, v0, v1, length @ ..] = prefix;
    let version = u16::from_le_bytes([v0, v1]);
    let length = u32::from_le_bytes(length) as usize;
    if [m0, m1] != MAGIC {
        return Err(FrameError::BadMagic);
    }
    if version != PROTOCOL_VERSION {
        return Err(FrameError::VersionMismatch(version));
    }
    if length > max_bytes {
        return Err(FrameError::Oversized(length, max_bytes));
    }
    Ok(length)
}

/// Allocates a zeroed buffer of `length` bytes with the alignment that rkyv requires.
pub fn allocate_body_buffer(length: usize) -> AlignedVec {
    let mut body = AlignedVec::with_capacity(length);
    body.resize(length, 0);
    body
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ArchivedPackedIds, ArchivedRequest, ColumnId, PackedIds, Request};

    fn decode_request(frame: &[u8]) -> Result<Request, FrameError> {
        let (prefix, rest) = frame.split_first_chunk().unwrap();
        let mut body = allocate_body_buffer(parse_body_length(*prefix, 1024)?);
        let length = body.len();
        body.copy_from_slice(rest.get(..length).ok_or(FrameError::Truncated)?);
        Ok(deserialize(&*Record::<Request>::new(body)?))
    }

    fn build_rows_request() -> Request {
        Request::Rows { nodes: PackedIds::U32(vec![5, 6]), column: ColumnId(1) }
    }

    /// A failure means that the layout of the records changed: increment `PROTOCOL_VERSION`.
    #[test]
    fn encoded_frame_matches_golden_bytes() {
        let frame = build_rows_request().to_frame();
        let expected = b"BP\x05\0\x38\0\0\0\x05\0\0\0\x06\0\0\0\x03\0\0\0\0\0\0\0\xf0\xff\xff\xff\x02\0\0\0\x01";
        assert_eq!(frame[..expected.len()], expected[..]);
        assert_eq!(decode_request(&frame), Ok(build_rows_request()));
    }

    #[test]
    fn frame_body_equals_a_standalone_archive() {
        for id_count in 0..5 {
            let request =
                Request::Rows { nodes: PackedIds::U64(vec![7; id_count]), column: ColumnId(1) };
            let archive = rkyv::to_bytes::<Panic>(&request).always_ok();
            assert_eq!(request.to_frame()[PREFIX_BYTES..], archive[..]);
        }
    }

    #[test]
    fn record_reads_ids_in_the_received_buffer() {
        let mut body = AlignedVec::new();
        body.extend_from_slice(&build_rows_request().to_frame()[PREFIX_BYTES..]);
        let body_addresses = body.as_ptr_range();
        let record = Record::<Request>::new(body).unwrap();
        let ArchivedRequest::Rows { nodes: ArchivedPackedIds::U32(ids), .. } = &*record else {
            panic!("expected a request for rows with 32-bit ids");
        };
        assert_eq!(ids[..], [5, 6]);
        assert!(body_addresses.contains(&ids.as_ptr().cast()));
    }

    #[test]
    fn corrupted_frame_returns_the_specific_error() {
        let decode_corrupted = |offset: usize, byte| {
            let mut frame = build_rows_request().to_frame();
            frame[offset] = byte;
            decode_request(&frame).unwrap_err()
        };
        assert_eq!(decode_corrupted(0, b'G'), FrameError::BadMagic);
        assert_eq!(decode_corrupted(2, 9), FrameError::VersionMismatch(9));
        std::assert_matches!(decode_corrupted(7, 1), FrameError::Oversized(_, 1024));
        assert_eq!(decode_corrupted(16, 200), FrameError::Malformed, "an unknown request");
        assert_eq!(
            decode_corrupted(28, 200),
            FrameError::Malformed,
            "a list longer than the frame"
        );
    }
}
