//! Exchanges tensors through NCCL, on a dedicated stream. Without a GPU, the tests preload a mock
//! that blocks and matches calls as NCCL does.
//!
//! NCCL has no tags, and a send waits for its receive. All ranks therefore make their calls in the
//! same order, and each round's sends and receives form one group. NCCL has no timeouts either: a
//! watchdog thread polls the other ranks and NCCL's asynchronous error, and aborts the communicator
//! if either fails. Otherwise the communicator lasts as long as the process, since destroying it
//! waits for the other ranks, which do not know yet whether this one has failed.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bpb_net::Mesh;
use cudarc::nccl::sys::{ncclComm_t, ncclRedOp_t, ncclResult_t, ncclUniqueId};
use parking_lot::Mutex;
use tch::{Device, Kind, Tensor};

use super::communicator::{Communicator, MessageId, PendingReduction};
use super::nccl_api::{NcclApi, get_data_type};
use crate::torch::{Event, Stream};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The maximum time that a call may block inside NCCL after a failure, before the process exits.
const ABORT_TIMEOUT: Duration = Duration::from_secs(5);
/// The maximum time for all ranks to initialize the communicator.
const INIT_TIMEOUT: Duration = Duration::from_secs(300);

/// The state that the communicator shares with its watchdog thread.
struct CommunicatorState {
    api: NcclApi,
    /// The handle's address, which is locked during each call. It is `None` before init and after an abort.
    communicator: Mutex<Option<usize>>,
    mesh: Arc<Mesh>,
    /// A copy of the handle, for polling while a blocked call holds the lock.
    poll_handle: OnceLock<usize>,
    abort_reason: Arc<OnceLock<String>>,
}

/// Fails with `abort_reason`, if the watchdog thread has set it.
pub fn check_not_aborted(abort_reason: &OnceLock<String>) -> Result<()> {
    abort_reason.get().map_or(Ok(()), |reason| bail!("{reason}"))
}

impl CommunicatorState {
    /// Fails if the communicator must be aborted. Only the watchdog thread calls this.
    fn poll_errors(&self, started: Instant) -> Result<()> {
        self.mesh.check_connections()?;
        let Some(&communicator) = self.poll_handle.get() else {
            ensure!(
                started.elapsed() <= INIT_TIMEOUT,
                "NCCL initialization timed out waiting for the other ranks\n  help: set NCCL_SOCKET_IFNAME, or pass --exchange quic"
            );
            return Ok(());
        };
        let mut state = ncclResult_t::ncclSuccess;
        // SAFETY: the communicator is valid until this thread has it aborted, and NCCL allows
        // this query during another thread's call.
        self.api.check_result(unsafe {
            (self.api.get_async_error)(communicator as ncclComm_t, &mut state)
        })?;
        if state == ncclResult_t::ncclInProgress {
            return Ok(());
        }
        self.api.check_result(state).context("ncclCommGetAsyncError reports an asynchronous error")
    }

    fn abort(&self) {
        let mut communicator = self.communicator.lock();
        if let Some(handle) = communicator.take() {
            // SAFETY: the lock excludes concurrent calls, and `take` prevents later ones.
            unsafe { (self.api.abort)(handle as ncclComm_t) };
        }
    }
}

/// Polls for failures until `state` is dropped. On a failure, aborts the communicator, and exits
/// the process if the abort does not finish within `ABORT_TIMEOUT`.
fn run_watchdog(state: &Weak<CommunicatorState>) {
    let started = Instant::now();
    while let Some(state) = state.upgrade() {
        if let Err(error) = state.poll_errors(started) {
            let cause = state.abort_reason.get_or_init(|| format!("{error:#}")).clone();
            let abort_thread = std::thread::spawn(move || state.abort());
            std::thread::sleep(ABORT_TIMEOUT);
            if !abort_thread.is_finished() {
                eprintln!("error: {cause}\nNCCL does not return, so nothing more is saved");
                signal_hook::low_level::exit(1);
            }
            return;
        }
        drop(state);
        std::thread::sleep(POLL_INTERVAL);
    }
}

enum PendingTransfer {
    Outgoing(Tensor),
    Incoming([usize; 2]),
}

/// A communicator that uses NCCL.
pub struct NcclCommunicator {
    state: Arc<CommunicatorState>,
    device: Device,
    stream: Stream,
    /// The transfers whose rounds have not ended, keyed by id and by whether they are incoming.
    pending: RefCell<BTreeMap<(MessageId, bool), PendingTransfer>>,
    /// The enqueued receives, each with the event that signals its completion.
    in_flight: RefCell<BTreeMap<MessageId, (Tensor, Event)>>,
}

impl NcclCommunicator {
    /// Initializes the communicator and starts its watchdog, which sets `abort_reason` on failure.
    /// Every rank calls this with the same `id`, and `logical_rank` becomes its NCCL rank.
    pub fn join(
        api: NcclApi,
        id: &[u8],
        logical_rank: bpb_client::Rank,
        mesh: Arc<Mesh>,
        abort_reason: Arc<OnceLock<String>>,
        device: Device,
    ) -> Result<Self> {
        let state = Arc::new(CommunicatorState {
            api,
            communicator: Mutex::default(),
            mesh,
            poll_handle: OnceLock::new(),
            abort_reason,
        });
        let id = ncclUniqueId { internal: bytemuck::cast_slice(id).try_into()? };
        let stream = Stream::new(device)?;
        let weak = Arc::downgrade(&state);
        let mut communicator = state.communicator.lock();
        std::thread::Builder::new()
            .name("bpb-nccl-watch".into())
            .spawn(move || run_watchdog(&weak))?;
        let mut handle = std::ptr::null_mut();
        stream.run_in_scope(|| {
            // SAFETY: `handle` is writable, and receives a communicator for the current device.
            api.check_result(unsafe {
                (api.init_rank)(
                    &mut handle,
                    logical_rank.count as c_int,
                    id,
                    logical_rank.index as c_int,
                )
            })
        })?;
        *communicator = Some(handle as usize);
        drop(communicator);
        state.poll_handle.get_or_init(|| handle as usize);
        Ok(Self {
            state,
            device,
            stream,
            pending: RefCell::default(),
            in_flight: RefCell::default(),
        })
    }

    /// Runs `call_nccl` on the communicator's stream, ordered after the current stream's work, and
    /// keeps the memory of `tensors` from being reused until those calls complete.
    fn enqueue_calls<'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a Tensor>,
        call_nccl: impl FnOnce(&NcclApi, ncclComm_t) -> Result<()>,
    ) -> Result<()> {
        let communicator = self.state.communicator.lock();
        check_not_aborted(&self.state.abort_reason)?;
        self.state.mesh.check_connections()?;
        let communicator = communicator.context("NCCL was aborted")? as ncclComm_t;
        self.stream.wait_event(&Stream::current(self.device)?.record_event()?)?;
        tensors.into_iter().try_for_each(|tensor| self.stream.record_stream(tensor))?;
        self.stream.run_in_scope(|| call_nccl(&self.state.api, communicator))
    }
}

impl Communicator for NcclCommunicator {
    fn all_reduce(&self, _: u64, tensor: &Tensor) -> Result<PendingReduction> {
        self.end_round(u64::MAX)?;
        let input = tensor.f_contiguous()?;
        let nccl_type = get_data_type(tensor)?;
        let sum = input.f_empty_like()?;
        let device = self.device;
        self.enqueue_calls([&input, &sum], |api, communicator| {
            // SAFETY: both tensors have `input.numel()` values, on the communicator's device.
            api.check_result(unsafe {
                (api.all_reduce)(
                    input.data_ptr(),
                    sum.data_ptr(),
                    input.numel(),
                    nccl_type,
                    ncclRedOp_t::ncclSum,
                    communicator,
                    self.stream.handle as _,
                )
            })
        })?;
        let event = self.stream.record_event()?;
        Ok(Box::new(move || Stream::current(device)?.wait_event(&event).map(|()| sum)))
    }

    fn post_receive(&self, message_id: MessageId, shape: [usize; 2]) {
        self.pending.borrow_mut().insert((message_id, true), PendingTransfer::Incoming(shape));
    }

    fn send_rows(&self, message_id: MessageId, rows: &Tensor) -> Result<()> {
        self.pending
            .borrow_mut()
            .insert((message_id, false), PendingTransfer::Outgoing(rows.f_contiguous()?));
        Ok(())
    }

    fn end_round(&self, last_round: u64) -> Result<()> {
        let pending = &mut *self.pending.borrow_mut();
        while let Some(round) = pending
            .keys()
            .next()
            .map(|(message_id, _)| message_id.round)
            .filter(|&round| round <= last_round)
        {
            let allocate_tensor = |(key, transfer)| match transfer {
                PendingTransfer::Outgoing(rows) => Ok((key, rows)),
                PendingTransfer::Incoming(shape) => Ok((
                    key,
                    Tensor::f_empty(shape.map(|size| size as i64), (Kind::Float, self.device))?,
                )),
            };
            let group = pending
                .extract_if(.., |(message_id, _), _| message_id.round == round)
                .map(allocate_tensor)
                .collect::<Result<Vec<_>>>()?;
            self.enqueue_calls(group.iter().map(|(_, rows)| rows), |api, communicator| {
                // SAFETY: each tensor has `numel()` values, on the communicator's device.
                unsafe {
                    api.check_result((api.start_group)())?;
                    let result = group.iter().try_for_each(|((message_id, is_incoming), rows)| {
                        let data = rows.data_ptr();
                        let count = rows.numel();
                        let data_type = get_data_type(rows)?;
                        let peer = message_id.peer_rank as c_int;
                        let stream = self.stream.handle as _;
                        api.check_result(if *is_incoming {
                            (api.receive)(data, count, data_type, peer, communicator, stream)
                        } else {
                            (api.send)(data, count, data_type, peer, communicator, stream)
                        })
                    });
                    result.and(api.check_result((api.end_group)()))
                }
            })?;
            for ((message_id, _), rows) in
                group.into_iter().filter(|((_, is_incoming), _)| *is_incoming)
            {
                self.in_flight.borrow_mut().insert(message_id, (rows, self.stream.record_event()?));
            }
        }
        Ok(())
    }

    fn has_arrived(&self, message_id: MessageId) -> Result<bool> {
        self.in_flight.borrow().get(&message_id).map_or(Ok(false), |(_, event)| event.is_complete())
    }

    fn receive_rows(&self, message_id: MessageId, _: usize) -> Result<Tensor> {
        let (rows, event) =
            self.in_flight.borrow_mut().remove(&message_id).expect("its round has ended");
        event.synchronize()?;
        // An abort also ends the wait, and leaves the rows incomplete.
        check_not_aborted(&self.state.abort_reason)?;
        Ok(rows)
    }
}
