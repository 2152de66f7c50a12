//! Reads and writes frames on a stream, and classifies the stream's errors.

use bpb_core::TransportError;
use bpb_wire::frame::{self, Message, PREFIX_BYTES, Record};
use bpb_wire::limits::MAX_FRAME_BYTES;
use bpb_wire::{ArchivedReply, Reply};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::with_io_timeout;

/// Reads one record, or returns `None` if the stream ends before it. The caller sets the timeout.
pub async fn read_record<T: Message>(
    stream: &mut (impl AsyncRead + Unpin),
    max_bytes: usize,
) -> Result<Option<Record<T>>, TransportError> {
    match read_length(stream, max_bytes).await? {
        Some(length) => read_body(stream, length).await.map(Some),
        None => Ok(None),
    }
}

/// Reads a frame's prefix and returns the length of its body, so that the caller can reserve memory
/// before [`read_body`]. Returns `None` if the stream ends before the frame.
pub async fn read_length(
    stream: &mut (impl AsyncRead + Unpin),
    max_bytes: usize,
) -> Result<Option<usize>, TransportError> {
    let mut prefix = [0; PREFIX_BYTES];
    let read_bytes = stream.read(&mut prefix).await?;
    if read_bytes == 0 {
        return Ok(None);
    }
    stream.read_exact(&mut prefix[read_bytes..]).await?;
    Ok(Some(frame::parse_body_length(prefix, max_bytes)?))
}

/// Reads and validates a frame's body of `length` bytes.
pub async fn read_body<T: Message>(
    stream: &mut (impl AsyncRead + Unpin),
    length: usize,
) -> Result<Record<T>, TransportError> {
    let mut body = frame::allocate_body_buffer(length);
    stream.read_exact(&mut body).await?;
    Ok(Record::new(body)?)
}

/// Converts a reply that reports a failure into an error.
pub fn check_reply(reply: Record<Reply>) -> Result<Record<Reply>, TransportError> {
    match &*reply {
        ArchivedReply::Rejected(reason) => Err(TransportError::Rejected(reason.to_string())),
        ArchivedReply::Unavailable(reason) => Err(TransportError::Unavailable(reason.to_string())),
        _ => Ok(reply),
    }
}

/// Reads one reply within [`IO_TIMEOUT`](super::IO_TIMEOUT). A failure reply becomes an error.
pub async fn read_reply(
    stream: &mut (impl AsyncRead + Unpin),
) -> Result<Record<Reply>, TransportError> {
    let reply = with_io_timeout(read_record(stream, MAX_FRAME_BYTES)).await?;
    check_reply(reply.ok_or_else(|| {
        TransportError::ConnectionLost("the store stopped before it answered".into())
    })?)
}

/// Writes `message` as one frame within [`IO_TIMEOUT`](super::IO_TIMEOUT).
pub async fn write_record(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Message,
) -> Result<(), TransportError> {
    with_io_timeout(async { Ok(stream.write_all(&message.to_frame()).await?) }).await
}
