//! A sampled subgraph in device memory, and the pinned memory that starts it.
#![allow(unsafe_code)]

use bpb_engine::Result;
use bpb_sampling::SampledSubgraph;
use bpb_wire::{BatchShape, NodeId, SamplerInput};
use bytemuck::{Pod, Zeroable};

use crate::runtime::{Address, Device, Layout, PinnedBuffer, Stream};
use crate::{Capacity, Counts};

crate::kernels! { crate::PROGRAM: PUBLISH_COUNTS = bpb_publish_counts([Address; 2]); }

/// `Subgraph` of `batch.h`: the addresses of one [`Counts`] and of `u32` arrays.
///
/// If the last hop is not relabeled, `nodes`, `sources` and `targets` lack that hop.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Subgraph {
    /// The subgraph's [`Counts`].
    pub counts: Address,
    /// The dataset id of each node.
    pub nodes: Address,
    /// The CSR offsets of the expanded nodes' edges.
    pub offsets: Address,
    /// The dataset id of each edge's source.
    pub neighbors: Address,
    /// The index in `nodes` of each edge's source.
    pub sources: Address,
    /// The index in `nodes` of each edge's target.
    pub targets: Address,
}

impl Subgraph {
    /// `sources` covers `relabeled_hop_count` hops, and `targets` covers `target_hop_count`.
    pub(crate) fn new(
        layout: &mut Layout,
        capacity: &Capacity,
        relabeled_hop_count: usize,
        target_hop_count: usize,
    ) -> Self {
        let hop_count = capacity.hop_count();
        Self {
            counts: layout.add_array::<Counts>(1),
            nodes: layout.add_array::<u32>(capacity.nodes[relabeled_hop_count]),
            offsets: layout.add_array::<u32>(capacity.nodes[hop_count - 1] + 1),
            neighbors: layout.add_array::<u32>(capacity.edges[hop_count]),
            sources: layout.add_array::<u32>(capacity.edges[relabeled_hop_count]),
            targets: layout.add_array::<u32>(capacity.edges[target_hop_count]),
        }
    }

    /// Copies the subgraph to the host, and waits for `stream`.
    ///
    /// # Safety
    /// It is complete, has `shape`, and every hop of it is relabeled.
    pub(crate) unsafe fn download(
        &self,
        stream: &Stream,
        shape: BatchShape,
    ) -> Result<SampledSubgraph> {
        // SAFETY: the caller's contract.
        unsafe {
            let nodes = stream.download::<u32>(self.nodes, shape.node_count())?;
            Ok(SampledSubgraph {
                nodes: nodes.into_iter().map(|node| NodeId(node.into())).collect(),
                offsets: stream.download(self.offsets, shape.target_count() + 1)?,
                sources: stream.download(self.sources, shape.edge_count())?,
                shape,
            })
        }
    }
}

/// The pinned memory through which the host starts a batch and reads its counts. Kernels access it
/// directly, so a captured graph needs no copy with a fixed length.
pub(crate) struct Mailbox {
    /// The request, then the response.
    counts: PinnedBuffer<Counts>,
    seeds: PinnedBuffer<u32>,
}

impl Mailbox {
    /// Allocates a mailbox for up to `seed_capacity` seeds.
    pub fn new(device: &Device, seed_capacity: usize) -> Result<Self> {
        Ok(Self {
            counts: PinnedBuffer::new(device, 2)?,
            seeds: PinnedBuffer::new(device, seed_capacity.max(1))?,
        })
    }

    /// Returns the maximum seed count of a request.
    pub fn seed_capacity(&self) -> usize {
        self.seeds.len()
    }

    /// Returns the address of the request's [`Counts`].
    pub fn request_address(&self) -> Address {
        self.counts.address()
    }

    /// Returns the address of the request's `u32` seeds.
    pub fn seeds_address(&self) -> Address {
        self.seeds.address()
    }

    /// Requests that the device samples `step`, whose seeds must fit.
    pub fn write_step(&mut self, step: &SamplerInput) {
        self.counts[0] = Counts { key: step.rng_key, ..Counts::zeroed() };
        self.counts[0].node_ends[1] = step.seeds.len() as u64;
        for (seed, &NodeId(node)) in self.seeds[..step.seeds.len()].iter_mut().zip(&step.seeds) {
            *seed = node as u32;
        }
    }

    /// Writes the counts of a subgraph that the host has sampled into the request.
    pub fn write_shape(&mut self, shape: &BatchShape) {
        let Capacity { nodes, edges, .. } = Capacity::from_shape(shape);
        let request = &mut self.counts[0];
        *request = Counts::zeroed();
        for hop in 0..=shape.hop_count() {
            request.node_ends[hop + 1] = nodes[hop] as u64;
            request.edge_ends[hop] = edges[hop] as u64;
        }
    }

    /// Enqueues a copy of the counts of `subgraph` into the response.
    ///
    /// # Safety
    /// `subgraph` and `self` outlive that work.
    pub unsafe fn publish_counts(&self, stream: &Stream, subgraph: &Subgraph) -> Result<()> {
        let response = self.counts.address() + size_of::<Counts>() as u64;
        // SAFETY: both addresses hold a `Counts`.
        unsafe { stream.launch(&PUBLISH_COUNTS, 1, &[subgraph.counts, response]) }
    }

    /// Returns the response. Call it only after the work of [`Self::publish_counts`] is complete.
    pub fn read_response(&self) -> Counts {
        self.counts[1]
    }
}
