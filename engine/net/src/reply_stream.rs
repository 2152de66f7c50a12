//! The stream on which the replies to one request arrive.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bpb_core::TransportError;
use bpb_wire::frame::{FrameError, Record};
use bpb_wire::limits::MAX_FRAME_BYTES;
use bpb_wire::{ArchivedReply, Reply};
use bytes::Bytes;
use quinn::RecvStream;
use tokio::io::{AsyncRead, ReadBuf};

use super::{Payload, frames, with_io_timeout};

/// The number of chunks that one read takes from QUIC. Each read locks the connection.
const CHUNKS_PER_READ: usize = 32;

/// Reads a store's replies: frames into aligned buffers, and raw rows without a copy.
pub struct ReplyStream {
    stream: RecvStream,
    /// The chunks that a read took from `stream` beyond the end of a payload. None is empty.
    pending_chunks: VecDeque<Bytes>,
}

impl ReplyStream {
    pub(super) fn new(stream: RecvStream) -> Self {
        Self { stream, pending_chunks: VecDeque::new() }
    }

    /// Reads one reply within [`IO_TIMEOUT`](super::IO_TIMEOUT). A failure reply becomes an error.
    pub async fn read_reply(&mut self) -> Result<Record<Reply>, TransportError> {
        frames::read_reply(self).await
    }

    /// Reads a [`Reply::Rows`] frame and its payload of 1 to `max_items` items of `item_bytes`,
    /// each within [`IO_TIMEOUT`](super::IO_TIMEOUT). A payload is returned only when it is
    /// complete, so a failure never delivers part of an item.
    pub async fn read_payload(
        &mut self,
        item_bytes: usize,
        max_items: usize,
    ) -> Result<Payload, TransportError> {
        let ArchivedReply::Rows { bytes } = *self.read_reply().await? else {
            return Err(TransportError::UnexpectedReply);
        };
        let payload_bytes = bytes.to_native() as usize;
        let valid_sizes = 1..=MAX_FRAME_BYTES.min(max_items * item_bytes);
        if !valid_sizes.contains(&payload_bytes) || !payload_bytes.is_multiple_of(item_bytes) {
            return Err(TransportError::UnexpectedReply);
        }
        with_io_timeout(self.read_chunks(payload_bytes)).await
    }

    /// Reads exactly `payload_bytes`, as the chunks in which they arrived.
    async fn read_chunks(&mut self, payload_bytes: usize) -> Result<Payload, TransportError> {
        let mut payload = Payload::default();
        let mut chunks = [const { Bytes::new() }; CHUNKS_PER_READ];
        while payload.total_bytes() < payload_bytes {
            if let Some(chunk) = self.take_pending_chunk(payload_bytes - payload.total_bytes()) {
                payload.push(chunk);
                continue;
            }
            let chunk_count =
                self.stream.read_chunks(&mut chunks).await.map_err(io::Error::from)?;
            let received = &mut chunks[..chunk_count.ok_or(FrameError::Truncated)?];
            self.pending_chunks
                .extend(received.iter_mut().map(std::mem::take).filter(|chunk| !chunk.is_empty()));
        }
        Ok(payload)
    }

    /// Removes at most `max_bytes` of the first pending chunk, and returns them.
    fn take_pending_chunk(&mut self, max_bytes: usize) -> Option<Bytes> {
        match self.pending_chunks.front_mut()? {
            chunk if chunk.len() > max_bytes => Some(chunk.split_to(max_bytes)),
            _ => self.pending_chunks.pop_front(),
        }
    }
}

impl AsyncRead for ReplyStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match self.take_pending_chunk(buffer.remaining()) {
            Some(chunk) => {
                buffer.put_slice(&chunk);
                Poll::Ready(Ok(()))
            }
            None => AsyncRead::poll_read(Pin::new(&mut self.stream), context, buffer),
        }
    }
}

#[cfg(test)]
mod tests {
    use bpb_wire::frame::Message;

    use super::*;
    use crate::cluster::Credentials;
    use crate::transport::{self, TransportLimits};

    const ROW_BYTES: usize = 1001;

    /// Sends `bytes` over a loopback connection, and returns the stream on which they arrive.
    async fn receive_over_loopback(bytes: Vec<u8>) -> ReplyStream {
        let credentials = Credentials::from_secret(b"secret", "store");
        let address = "127.0.0.1:0".parse().unwrap();
        let server = transport::bind_server(address, &credentials, TransportLimits::STORE).unwrap();
        let address = server.local_addr().unwrap();
        tokio::spawn(async move {
            let connection = server.accept().await.unwrap().await.unwrap();
            let (mut send, _receive) = connection.accept_bi().await.unwrap();
            send.write_all(&bytes).await.unwrap();
            drop(send);
            connection.closed().await;
        });
        let limits = TransportLimits::CLIENT;
        let connection = transport::connect_to_server(None, address, "store", &credentials, limits);
        let (_send, receive) = connection.await.unwrap().open_bi().await.unwrap();
        ReplyStream::new(receive)
    }

    fn encode_rows(rows: &[u8]) -> Vec<u8> {
        [&Reply::Rows { bytes: rows.len() as u64 }.to_frame(), rows].concat()
    }

    #[tokio::test]
    async fn complete_payloads_are_delivered_before_a_truncated_one_fails() {
        let payloads = [1, 300, 2, 1, 70].map(|row_count| {
            Vec::from_iter((0..row_count * ROW_BYTES).map(|index| (index % 251 + row_count) as u8))
        });
        let mut bytes = Vec::from_iter(payloads.iter().flat_map(|rows| encode_rows(rows)));
        bytes.truncate(bytes.len() - ROW_BYTES / 2);
        let mut stream = receive_over_loopback(bytes).await;
        for expected in &payloads[..4] {
            let payload = stream.read_payload(ROW_BYTES, 300).await.unwrap();
            assert_eq!(payload.chunks().concat(), *expected);
        }
        let error = stream.read_payload(ROW_BYTES, 300).await.err();
        std::assert_matches!(error, Some(TransportError::Frame(FrameError::Truncated)));
    }

    #[tokio::test]
    async fn payload_of_an_unexpected_size_is_rejected() {
        for payload_bytes in [0, ROW_BYTES + 1, 3 * ROW_BYTES] {
            let mut stream = receive_over_loopback(encode_rows(&vec![0; payload_bytes])).await;
            let error = stream.read_payload(ROW_BYTES, 2).await.err();
            std::assert_matches!(error, Some(TransportError::UnexpectedReply));
        }
    }
}
