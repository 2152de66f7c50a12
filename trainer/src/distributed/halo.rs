//! The halo exchange: each rank sends the rows that it computes to the ranks that read them.
//!
//! A rank produces its rows in rounds, and sends each round's rows as soon as they exist, so they
//! travel while it computes the next round. Full-batch training and layer-wise inference both use
//! it.

use anyhow::{Result, ensure};
use bpb_wire::NodeId;
use bytemuck::{cast_slice, pod_collect_to_vec};
use tch::{Kind, Tensor};

use super::communicator::{Communicator, MessageId};
use super::group::ProcessGroup;
use crate::ops::layout::get_row_bytes;
use crate::torch::copy_elements;

/// The bits of a label that hold the round, and those that hold the wave.
const ROUND_BITS: u32 = 24;
const WAVE_BITS: u32 = 8;
/// A request is its wave, its round and its node count, followed by the node ids.
const HEADER_WORDS: usize = 3;

/// One message of an exchange, from the point of view of one of its two ranks.
pub struct Transfer<Rows> {
    /// The logical rank at the other end.
    pub peer: usize,
    /// The round in which the sender produces the rows.
    pub round: usize,
    /// The receiver's priority, below 256. It needs lower waves first.
    pub wave: u32,
    /// The number of rows.
    pub row_count: usize,
    /// Identifies the rows at this end.
    pub rows: Rows,
}

impl<Rows> Transfer<Rows> {
    /// Returns the same message with its rows identified by `rows`.
    pub fn with_rows<Other>(&self, rows: Other) -> Transfer<Other> {
        let Self { peer, round, wave, row_count, .. } = *self;
        Transfer { peer, round, wave, row_count, rows }
    }
}

/// The messages of one rank in an exchange.
pub struct HaloPlan<Sent, Received> {
    /// The messages that it sends in each round. Every rank has the same number of rounds.
    pub sends: Vec<Vec<Transfer<Sent>>>,
    /// The messages that it receives, in the order in which it needs them.
    pub receives: Vec<Transfer<Received>>,
}

impl HaloPlan<Vec<NodeId>, Vec<NodeId>> {
    /// Tells each peer which of its nodes this rank `requests`, and learns what they request of
    /// this one. Every rank must call it at the same point.
    pub fn negotiate(group: &ProcessGroup, requests: Vec<Transfer<Vec<NodeId>>>) -> Result<Self> {
        let round_count = requests.iter().map(|request| request.round + 1).max().unwrap_or(0);
        let round_count = group.all_gather(&round_count)?.into_iter().max().unwrap_or(0);
        let mut messages = vec![Vec::new(); group.rank.count];
        for request in &requests {
            let header: [u64; HEADER_WORDS] =
                [request.wave.into(), request.round as u64, request.row_count as u64];
            messages[request.peer].extend_from_slice(cast_slice(&header));
            messages[request.peer].extend_from_slice(cast_slice(&request.rows));
        }
        let mut sends = Vec::from_iter((0..round_count).map(|_| Vec::new()));
        for (peer, message) in group.all_to_all(messages)?.into_iter().enumerate() {
            let words = pod_collect_to_vec::<_, u64>(&message);
            let mut remaining = &words[..];
            while let Some((&[wave, round, row_count], rest)) =
                remaining.split_first_chunk::<HEADER_WORDS>()
            {
                let round = round as usize;
                let row_count = row_count as usize;
                ensure!(
                    round < round_count && row_count <= rest.len(),
                    "a peer sent an invalid halo request"
                );
                let rows = cast_slice(&rest[..row_count]).to_vec();
                sends[round].push(Transfer { peer, round, wave: wave as u32, row_count, rows });
                remaining = &rest[row_count..];
            }
        }
        Ok(Self { sends, receives: requests })
    }
}

impl<Sent, Received> HaloPlan<Sent, Received> {
    /// Returns the same messages with their rows identified in other ways, such as by row index.
    pub fn locate_rows<NewSent, NewReceived>(
        self,
        mut locate_sent: impl FnMut(&Transfer<Sent>) -> Result<NewSent>,
        mut locate_received: impl FnMut(&Transfer<Received>) -> NewReceived,
    ) -> Result<HaloPlan<NewSent, NewReceived>> {
        let mut sends = Vec::new();
        for round in self.sends {
            let located =
                round.iter().map(|transfer| Ok(transfer.with_rows(locate_sent(transfer)?)));
            sends.push(located.collect::<Result<_>>()?);
        }
        let receives =
            self.receives.iter().map(|transfer| transfer.with_rows(locate_received(transfer)));
        Ok(HaloPlan { sends, receives: receives.collect() })
    }

    /// Returns the number of rows that this rank sends or receives.
    pub fn count_rows(&self) -> usize {
        let sent = self.sends.iter().flatten().map(|transfer| transfer.row_count);
        sent.chain(self.receives.iter().map(|transfer| transfer.row_count)).sum()
    }
}

/// One execution of a [`HaloPlan`], for rows of one width.
pub struct HaloExchange<'a> {
    group: &'a ProcessGroup,
    communicator: Option<&'a dyn Communicator>,
    /// Distinguishes its messages from those of other exchanges.
    id: u64,
    width: usize,
    outbox: Vec<(MessageId, Tensor)>,
    /// Without a communicator: each peer's message of the last round.
    inbox: Vec<Vec<u8>>,
}

impl<'a> HaloExchange<'a> {
    /// Starts an exchange. Every rank must call it at the same point.
    ///
    /// A `communicator` sends asynchronously. Without one, each [`Self::flush`] is an all-to-all
    /// of `group` on the CPU: every rank then flushes every round, has at most one message for a
    /// peer in it, and receives it before the next.
    pub fn start<Sent, Received>(
        group: &'a ProcessGroup,
        communicator: Option<&'a dyn Communicator>,
        plan: &HaloPlan<Sent, Received>,
        width: usize,
    ) -> Self {
        let id = group.next_sequence_number();
        let exchange =
            Self { group, communicator, id, width, outbox: Vec::new(), inbox: Vec::new() };
        if let Some(communicator) = communicator {
            for transfer in &plan.receives {
                communicator
                    .post_receive(exchange.get_label(transfer), [transfer.row_count, width]);
            }
        }
        exchange
    }

    /// Lower tags are sent first, so a tag orders by exchange, then by wave, then by round.
    fn get_label<Rows>(&self, transfer: &Transfer<Rows>) -> MessageId {
        let round = transfer.round as u64;
        let tag = (self.id << WAVE_BITS | u64::from(transfer.wave)) << ROUND_BITS | round;
        MessageId { round: self.id << ROUND_BITS | round, peer_rank: transfer.peer, tag }
    }

    /// Queues the contiguous `rows` of `transfer` until the next flush.
    pub fn enqueue<Rows>(&mut self, transfer: &Transfer<Rows>, rows: Tensor) {
        self.outbox.push((self.get_label(transfer), rows));
    }

    /// Sends the queued messages, which complete every round up to `round`, or with `None` all
    /// rounds. Returns the number of bytes sent.
    pub fn flush(&mut self, round: Option<usize>) -> Result<u64> {
        let sent_bytes = self.outbox.iter().map(|(_, rows)| get_row_bytes(rows.numel())).sum();
        if let Some(communicator) = self.communicator {
            for (label, rows) in self.outbox.drain(..) {
                communicator.send_rows(label, &rows)?;
            }
            let round = round.map_or((1 << ROUND_BITS) - 1, |round| round as u64);
            communicator.end_round(self.id << ROUND_BITS | round)?;
        } else if !self.group.is_single_process() {
            let mut messages = vec![Vec::new(); self.group.rank.count];
            for (label, rows) in self.outbox.drain(..) {
                messages[label.peer_rank] = copy_elements(&rows);
            }
            self.inbox = self.group.all_to_all(messages)?;
        }
        self.group.check_health()?;
        Ok(sent_bytes)
    }

    /// Returns whether [`Self::receive`] would return `transfer` without waiting.
    pub fn has_arrived<Rows>(&self, transfer: &Transfer<Rows>) -> Result<bool> {
        self.communicator
            .map_or(Ok(true), |communicator| communicator.has_arrived(self.get_label(transfer)))
    }

    /// Waits for the `[rows, width]` matrix of `transfer`, which must not be written to.
    pub fn receive<Rows>(&mut self, transfer: &Transfer<Rows>) -> Result<Tensor> {
        if let Some(communicator) = self.communicator {
            return communicator.receive_rows(self.get_label(transfer), self.width);
        }
        let bytes = std::mem::take(&mut self.inbox[transfer.peer]);
        let expected_bytes = transfer.row_count as u64 * get_row_bytes(self.width);
        ensure!(
            bytes.len() as u64 == expected_bytes,
            "a peer sent {} bytes of halo rows, expected {expected_bytes}",
            bytes.len()
        );
        Ok(Tensor::f_from_data_size(
            &bytes,
            &[transfer.row_count as i64, self.width as i64],
            Kind::Float,
        )?)
    }
}
