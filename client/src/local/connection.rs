//! The client side of the Unix-socket connection to a store on the same host.

use std::io::{self, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use bpb_net::{IDLE_TIMEOUT, TransportError, frames};
use bpb_wire::frame::{self, Message, PREFIX_BYTES, Record};
use bpb_wire::limits::MAX_FRAME_BYTES;
use bpb_wire::{BatchShape, BatchSpec, BuildTimings, LocalEndpoint, Reply, Request, SamplerInput};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

/// A connection to the local store. Each connection has one shared-memory slot.
pub(crate) struct LocalConnection(UnixStream);

/// Connects to the Unix socket of `endpoint`. Fails unless the store runs on this host.
pub(super) fn connect_local(endpoint: &LocalEndpoint) -> io::Result<UnixStream> {
    let socket = socket2::Socket::new(socket2::Domain::UNIX, socket2::Type::STREAM, None)?;
    socket.set_read_timeout(Some(IDLE_TIMEOUT))?;
    // The write timeout also bounds `connect`, which blocks while a stopped store's backlog is
    // full.
    socket.set_write_timeout(Some(IDLE_TIMEOUT))?;
    socket.connect(&socket2::SockAddr::unix(format!("\0{}", endpoint.socket_name))?)?;
    Ok(socket.into())
}

impl LocalConnection {
    /// Connects to `endpoint`, and returns the connection and the file descriptor of its slot.
    pub fn open(endpoint: &LocalEndpoint) -> Result<(Self, OwnedFd), TransportError> {
        let mut connection = Self(connect_local(endpoint)?);
        if connection.send_request(&Request::Attach { secret: endpoint.secret })? != Reply::Attached
        {
            return Err(TransportError::UnexpectedReply);
        }
        let mut control_buffer = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut control_buffer);
        rustix::io::retry_on_intr(|| {
            rustix::net::recvmsg(
                &connection.0,
                &mut [IoSliceMut::new(&mut [0])],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
        })
        .map_err(io::Error::from)?;
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Ok((connection, descriptor.ok_or(TransportError::UnexpectedReply)?))
    }

    /// Requests that the store build the batch of `step`, starting at index `first_seed` of its
    /// seeds, in this connection's slot.
    pub fn build_batch(
        &mut self,
        spec: &BatchSpec,
        step: &SamplerInput,
        first_seed: usize,
    ) -> Result<(BatchShape, BuildTimings), TransportError> {
        match self.send_request(&Request::Build {
            spec: spec.clone().into(),
            step: Box::new(step.into()),
            first_seed: first_seed as u32,
        })? {
            Reply::Built(shape, timings) => Ok((shape, timings)),
            _ => Err(TransportError::UnexpectedReply),
        }
    }

    /// Requests that the store prefetch a window, and returns the length of the prefix of `steps`
    /// that it accepted.
    pub fn submit_prefetch(
        &mut self,
        spec: &BatchSpec,
        steps: &[SamplerInput],
    ) -> Result<usize, TransportError> {
        match self.send_request(&Request::Prefetch {
            spec: spec.clone().into(),
            steps: steps.iter().map(Into::into).collect(),
        })? {
            Reply::Prefetched(step_count) if (1..=steps.len()).contains(&(step_count as usize)) => {
                Ok(step_count as usize)
            }
            _ => Err(TransportError::UnexpectedReply),
        }
    }

    /// Sends `request` and returns its reply, skipping the keep-alive replies before it.
    fn send_request(&mut self, request: &Request) -> Result<Reply, TransportError> {
        self.0.write_all(&request.to_frame())?;
        loop {
            let mut prefix = [0; PREFIX_BYTES];
            self.0.read_exact(&mut prefix).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => TransportError::ConnectionLost(
                    "the store closed the connection before it replied".into(),
                ),
                _ => error.into(),
            })?;
            let mut body =
                frame::allocate_body_buffer(frame::parse_body_length(prefix, MAX_FRAME_BYTES)?);
            self.0.read_exact(&mut body)?;
            // These replies are small control structures.
            match frame::deserialize::<Reply>(&*frames::check_reply(Record::new(body)?)?) {
                Reply::Heartbeat => {}
                reply => return Ok(reply),
            }
        }
    }
}
