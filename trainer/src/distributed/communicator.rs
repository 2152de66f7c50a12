//! Defines point-to-point transfers and all-reduce of tensors, and implements them over QUIC.
#![allow(unsafe_code)]

use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use bpb_net::Mesh;
use bytemuck::cast_slice_mut;
use tch::{Device, Kind, Tensor};
use tokio::runtime::Handle;

use crate::torch::{copy_elements, get_elements, wrap_as_tensor};

/// These bits separate the tags of reductions and of rows from each other and from the group's.
const REDUCTION_TAG_BIT: u64 = 1 << 63;
const ROWS_TAG_BIT: u64 = 1 << 62;

/// A function that waits for an all-reduce in progress, and returns the sum.
pub type PendingReduction = Box<dyn FnOnce() -> Result<Tensor> + Send>;

/// Identifies a matrix that is transferred between this rank and a peer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct MessageId {
    /// The round. Every rank produces all matrices of one round before those of the next.
    pub round: u64,
    /// The logical rank of the peer.
    pub peer_rank: usize,
    /// The message tag. Among pending matrices, the one with the lowest tag is needed first.
    pub tag: u64,
}

/// Transfers and reduces tensors among the ranks.
pub trait Communicator: Send {
    /// Starts summing `tensor` over all ranks, each of which gets a bit-identical result. All ranks
    /// start their reductions in the same order, each with the same unique `sequence_number`.
    fn all_reduce(&self, sequence_number: u64, tensor: &Tensor) -> Result<PendingReduction>;

    /// Declares a matrix that will be received. Call it before sending any matrix of that round.
    fn post_receive(&self, _message_id: MessageId, _shape: [usize; 2]) {}

    /// Starts sending the matrix `rows` to the peer of `message_id`.
    fn send_rows(&self, message_id: MessageId, rows: &Tensor) -> Result<()>;

    /// Declares that all sends up to this round were made. None of them may arrive before that.
    fn end_round(&self, _round: u64) -> Result<()> {
        Ok(())
    }

    /// Returns whether the matrix `message_id` can be received without blocking.
    fn has_arrived(&self, message_id: MessageId) -> Result<bool>;

    /// Waits for the matrix `message_id`, which has `width` columns, and returns it.
    fn receive_rows(&self, message_id: MessageId, width: usize) -> Result<Tensor>;
}

/// A communicator that uses the QUIC mesh. In an all-reduce, each rank sums one slice and sends it
/// to the others, so it sends less than twice the tensor for any number of ranks. Tensors on a GPU
/// are copied through the host.
#[derive(Clone)]
pub(super) struct QuicCommunicator {
    /// The connections to the other ranks.
    pub mesh: Arc<Mesh>,
    /// The runtime that drives `mesh`.
    pub runtime: Handle,
    /// The launcher rank of each logical rank.
    pub rank_order: Arc<[usize]>,
    /// This process's launcher rank.
    pub rank: usize,
}

/// Sends `messages[i]` to each other logical rank `i`, and replaces it with that rank's message.
/// `rank_order` maps logical ranks to launcher ranks, and `local_rank` is a launcher rank.
pub(super) async fn all_to_all(
    mesh: &Mesh,
    rank_order: &[usize],
    local_rank: usize,
    tag: u64,
    messages: &mut [Vec<u8>],
) -> Result<()> {
    let iter_peers =
        || rank_order.iter().copied().enumerate().filter(|&(_, rank)| rank != local_rank);
    for (logical_rank, rank) in iter_peers() {
        mesh.send(rank, tag, std::mem::take(&mut messages[logical_rank]))
    }
    for (logical_rank, rank) in iter_peers() {
        messages[logical_rank] = mesh.receive(rank, tag).await?;
    }
    Ok(())
}

fn create_tensor(bytes: &[u8], kind: Kind) -> Result<Tensor> {
    Ok(Tensor::f_from_data_size(bytes, &[(bytes.len() / kind.elt_size_in_bytes()) as i64], kind)?)
}

impl QuicCommunicator {
    async fn all_reduce_slices(
        self,
        sequence_number: u64,
        kind: Kind,
        mut slices: Vec<Vec<u8>>,
    ) -> Result<Tensor> {
        let tag = REDUCTION_TAG_BIT | sequence_number << 1;
        all_to_all(&self.mesh, &self.rank_order, self.rank, tag, &mut slices).await?;
        let mut sum = create_tensor(&slices[0], kind)?;
        for slice in &slices[1..] {
            ensure!(slice.len() == slices[0].len(), "the ranks' tensors differ in size");
            sum = sum.f_add_(&create_tensor(slice, kind)?)?;
        }
        slices.fill(copy_elements(&sum));
        all_to_all(&self.mesh, &self.rank_order, self.rank, tag | 1, &mut slices).await?;
        create_tensor(&slices.concat(), kind)
    }
}

impl Communicator for QuicCommunicator {
    fn all_reduce(&self, sequence_number: u64, tensor: &Tensor) -> Result<PendingReduction> {
        let shape = tensor.size();
        let kind = tensor.kind();
        let device = tensor.device();
        let host_tensor = tensor.f_to_device(Device::Cpu)?.f_contiguous()?;
        // SAFETY: no tensor is written until the slices below have been copied.
        let bytes = unsafe { get_elements::<u8>(&host_tensor) };
        let rank_count = self.rank_order.len();
        let get_slice_offset = |logical_rank: usize| {
            logical_rank * host_tensor.numel() / rank_count * kind.elt_size_in_bytes()
        };
        let slices = (0..rank_count)
            .map(|logical_rank| {
                bytes[get_slice_offset(logical_rank)..get_slice_offset(logical_rank + 1)].into()
            })
            .collect();
        let task =
            self.runtime.spawn(self.clone().all_reduce_slices(sequence_number, kind, slices));
        let runtime = self.runtime.clone();
        Ok(Box::new(move || {
            Ok(runtime.block_on(task)??.f_view(&shape[..])?.f_to_device(device)?)
        }))
    }

    fn send_rows(&self, message_id: MessageId, rows: &Tensor) -> Result<()> {
        let host_tensor = rows.f_to_device(Device::Cpu)?;
        let _entered = self.runtime.enter();
        self.mesh.send(
            self.rank_order[message_id.peer_rank],
            ROWS_TAG_BIT | message_id.tag,
            copy_elements(&host_tensor),
        );
        Ok(())
    }

    fn has_arrived(&self, message_id: MessageId) -> Result<bool> {
        Ok(self
            .mesh
            .has_arrived(self.rank_order[message_id.peer_rank], ROWS_TAG_BIT | message_id.tag))
    }

    fn receive_rows(&self, message_id: MessageId, width: usize) -> Result<Tensor> {
        let peer = self.rank_order[message_id.peer_rank];
        let bytes =
            self.runtime.block_on(self.mesh.receive(peer, ROWS_TAG_BIT | message_id.tag))?;
        bytemuck::try_cast_slice::<_, f32>(&bytes).map_err(|_| {
            anyhow!("rank {peer} sent {} bytes, which are not an f32 array", bytes.len())
        })?;
        Ok(wrap_as_tensor(bytes, |bytes| cast_slice_mut(bytes), width))
    }
}
