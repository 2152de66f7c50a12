//! Builds batches for trainers on this host.
//!
//! Each connection to the Unix socket has one shared-memory slot, and one build at a time. The
//! trainer requests the next batch only after it releases the previous one, so the slot needs no
//! lock.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::linux::net::SocketAddrExt;
use std::sync::Arc;

use bpb_core::{Error, Result, TransportError};
use bpb_net::{HEARTBEAT_INTERVAL, frames, with_io_timeout};
use bpb_wire::frame::{Record, deserialize};
use bpb_wire::limits::{MAX_FRAME_BYTES, MAX_WINDOW_STEPS};
use bpb_wire::{
    ArchivedPackedSamplerInput, ArchivedRequest, BatchSpec, Reply, Request, SamplerInput,
};
use parking_lot::Mutex;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;

use super::{RequestError, ServerState, unpack_nodes};
use crate::Engine;
use crate::batch::{BatchBuilder, Lookahead, Slot};

/// The limit on the first frame. Until it presents the secret, a client may be any local process.
const MAX_ATTACH_FRAME_BYTES: usize = 1024;
const MAX_SAMPLING_THREADS: usize = 4;

/// The server of the store's Unix socket.
pub(super) struct LocalService {
    state: Arc<ServerState>,
    /// The FIFO semaphore that limits concurrent builds.
    build_permits: Arc<Semaphore>,
    /// The FIFO semaphore that limits concurrent prefetches. It is separate because a prefetch
    /// mostly waits, and must not block the builds of the previous window.
    prefetch_permits: Arc<Semaphore>,
    idle_builders: Mutex<Vec<BatchBuilder>>,
    /// The number of threads that sample one prefetch window.
    sampling_thread_count: usize,
}

/// The state that a connection keeps between requests.
struct Session {
    engine: Arc<Engine>,
    slot: Slot,
    prefetcher: Option<Lookahead>,
}

impl LocalService {
    /// Binds the socket. It is abstract, so it has no file and is visible in this network namespace
    /// only.
    pub fn bind(state: Arc<ServerState>, thread_count: usize) -> Result<(Self, UnixListener)> {
        let local_endpoint = state.get_local_endpoint();
        let listen = || -> io::Result<_> {
            let address =
                std::os::unix::net::SocketAddr::from_abstract_name(&local_endpoint.socket_name)?;
            let listener = std::os::unix::net::UnixListener::bind_addr(&address)?;
            listener.set_nonblocking(true)?;
            UnixListener::from_std(listener)
        };
        let listener = listen().map_err(Error::system("listen for local trainers"))?;
        let create_semaphore =
            || Arc::new(Semaphore::new(thread_count.min(Semaphore::MAX_PERMITS)));
        Ok((
            Self {
                state,
                build_permits: create_semaphore(),
                prefetch_permits: create_semaphore(),
                idle_builders: Mutex::default(),
                sampling_thread_count: thread_count.min(MAX_SAMPLING_THREADS),
            },
            listener,
        ))
    }

    /// Accepts connections from `listener`, and handles each in a task. It never returns.
    pub async fn serve(self: Arc<Self>, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((mut stream, _)) => {
                    let service = self.clone();
                    tokio::spawn(async move {
                        if let Err(error) = service.handle_connection(&mut stream).await {
                            error.report_to_client("a local trainer", &mut stream).await;
                        }
                    });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a local trainer: {error}");
                    tokio::time::sleep(HEARTBEAT_INTERVAL).await;
                }
            }
        }
    }

    async fn handle_connection(
        self: Arc<Self>,
        stream: &mut UnixStream,
    ) -> Result<(), RequestError> {
        let request = frames::read_record::<Request>(stream, MAX_ATTACH_FRAME_BYTES);
        match with_io_timeout(request).await?.as_deref() {
            // A client that probes for a store on its host connects and disconnects immediately.
            None => return Ok(()),
            Some(ArchivedRequest::Attach { secret })
                if constant_time_eq::constant_time_eq_32(
                    secret,
                    &self.state.get_local_endpoint().secret,
                ) => {}
            Some(_) => Err(Error::BadRequest(
                "wrong key: a local connection must start with the store's secret".into(),
            ))?,
        }
        let engine = self.state.get_ready_engine().ok_or_else(RequestError::not_ready)?;
        let mut session = Session { engine, slot: Slot::new_shared()?, prefetcher: None };
        frames::write_record(stream, &Reply::Attached).await?;
        with_io_timeout(send_descriptor(
            stream,
            session.slot.descriptor().expect("the slot is shared"),
        ))
        .await?;

        // There is no timeout: a trainer may hold a batch indefinitely, and its exit closes the
        // socket.
        while let Some(request) = frames::read_record(stream, MAX_FRAME_BYTES).await? {
            let engine = session.engine.clone();
            let mut task = std::pin::pin!(self.clone().handle_request(request, session));
            let reply;
            (reply, session) = loop {
                match tokio::time::timeout(HEARTBEAT_INTERVAL, &mut task).await {
                    Ok(result) => break result.map_err(|error| classify_error(&engine, error))?,
                    Err(_) => frames::write_record(stream, &Reply::Heartbeat).await?,
                }
            };
            frames::write_record(stream, &reply).await?;
        }
        Ok(())
    }

    async fn handle_request(
        self: Arc<Self>,
        request: Record<Request>,
        mut session: Session,
    ) -> Result<(Reply, Session)> {
        let task_permits = match *request {
            ArchivedRequest::Build { .. } => &self.build_permits,
            _ => &self.prefetch_permits,
        };
        let permit = task_permits.clone().acquire_owned().await;
        let task = move || {
            let reply = match &*request {
                ArchivedRequest::Build { spec, step, first_seed } => self.build_batch(
                    &deserialize::<BatchSpec>(spec),
                    &unpack_step(step)?,
                    first_seed.to_native() as usize,
                    &mut session,
                )?,
                ArchivedRequest::Prefetch { spec, steps } => {
                    let spec = deserialize::<BatchSpec>(spec);
                    let steps = steps
                        .iter()
                        .take(MAX_WINDOW_STEPS)
                        .map(unpack_step)
                        .collect::<Result<Vec<_>>>()?;
                    let prefetcher = session.prefetcher.take().map_or_else(
                        || {
                            Lookahead::new(
                                session.engine.batch_context().clone(),
                                self.sampling_thread_count,
                            )
                        },
                        Ok,
                    )?;
                    Reply::Prefetched(
                        session.prefetcher.insert(prefetcher).prepare_window(&spec, &steps)? as u32,
                    )
                }
                _ => {
                    return Err(Error::BadRequest("a local connection only builds batches".into()));
                }
            };
            drop(permit);
            Ok((reply, session))
        };
        tokio::task::spawn_blocking(task).await.map_err(Error::system("finish a batch"))?
    }

    fn build_batch(
        &self,
        spec: &BatchSpec,
        step: &SamplerInput,
        first_seed: usize,
        session: &mut Session,
    ) -> Result<Reply> {
        let idle_builder = {
            let mut idle = self.idle_builders.lock();
            let index = idle.iter().position(|builder| builder.has_sampled(spec, step));
            index.or(idle.len().checked_sub(1)).map(|index| idle.remove(index))
        };
        let mut builder = idle_builder
            .map_or_else(|| BatchBuilder::new(session.engine.batch_context().clone()), Ok)?;
        let (shape, timings) = builder.build_batch(spec, step, first_seed, &mut session.slot)?;
        self.idle_builders.lock().push(builder);
        Ok(Reply::Built(shape, timings))
    }
}

/// Converts a request's `step` to the owned input that a builder or a prefetch window retains.
fn unpack_step(step: &ArchivedPackedSamplerInput) -> Result<SamplerInput> {
    Ok(SamplerInput {
        seeds: unpack_nodes(&step.seeds)?,
        rng_key: step.rng_key.to_native(),
        method: deserialize(&step.method),
        times: deserialize(&step.times),
        excluded_pairs: deserialize(&step.excluded_pairs),
        seed_pairs: deserialize(&step.seed_pairs),
        supervision: None,
    })
}

/// Maps `error` to [`RequestError::Unavailable`] if the trainer should build the batch itself.
fn classify_error(engine: &Engine, error: Error) -> RequestError {
    let has_replica_partitions = || {
        engine.peers().is_some_and(|peers| {
            peers.cluster().stores.iter().any(|store| !store.replica_partitions.is_empty())
        })
    };
    let should_fall_back = match &error {
        Error::Store { cause, .. } => cause.is_retryable(),
        Error::OverBudget { needed, budget, transient_bytes } => {
            needed - transient_bytes <= *budget
        }
        Error::File { .. } | Error::Damaged { .. } => has_replica_partitions(),
        _ => false,
    };
    if should_fall_back { RequestError::Unavailable(error.to_string()) } else { error.into() }
}

async fn send_descriptor(
    stream: &UnixStream,
    descriptor: BorrowedFd<'_>,
) -> Result<(), TransportError> {
    let send = || {
        let descriptors = [descriptor];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        Ok(rustix::net::sendmsg(stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?)
    };
    stream.async_io(Interest::WRITABLE, send).await?;
    Ok(())
}
