//! The two tiers that kernels can read, and the index of which one holds each node's item.
#![allow(unsafe_code)]

use bpb_engine::Result;
use bpb_wire::NodeId;
use bytemuck::{Pod, Zeroable};

use crate::runtime::{Address, Buffer, Device, PinnedBuffer, Stream};

/// The location of an item that only the store has.
const STORE_LOCATION: u32 = u32::MAX;

/// The memory of one tier.
pub(super) enum TierMemory {
    Device(Buffer),
    Pinned(PinnedBuffer<u8>),
}

impl TierMemory {
    /// Allocates `bytes` of device memory.
    pub fn allocate_on_device(device: &Device, bytes: usize) -> Result<Self> {
        Buffer::new(device, bytes).map(Self::Device)
    }

    /// Allocates `bytes` of pinned host memory.
    pub fn allocate_pinned(device: &Device, bytes: usize) -> Result<Self> {
        PinnedBuffer::new(device, bytes).map(Self::Pinned)
    }

    /// Returns the address at which kernels access the memory.
    pub fn address(&self) -> Address {
        match self {
            Self::Device(buffer) => buffer.address(),
            Self::Pinned(buffer) => buffer.address(),
        }
    }

    /// Returns the size of the memory.
    pub fn size_bytes(&self) -> usize {
        match self {
            Self::Device(buffer) => buffer.size_bytes(),
            Self::Pinned(buffer) => buffer.len(),
        }
    }

    /// Writes `values`, which must not be pinned, from index `start` on. Device memory has them
    /// once `stream` is synchronized.
    pub fn write<T: Pod>(&mut self, stream: &Stream, start: usize, values: &[T]) -> Result<()> {
        let range = start * size_of::<T>()..(start + values.len()) * size_of::<T>();
        assert!(range.end <= self.size_bytes());
        match self {
            // SAFETY: the range is within the buffer.
            Self::Device(buffer) => unsafe {
                stream.upload(buffer.address() + range.start as u64, values)?
            },
            Self::Pinned(buffer) => buffer[range].copy_from_slice(bytemuck::cast_slice(values)),
        }
        Ok(())
    }
}

/// `Tiers` of `sampling.h`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Tiers {
    locations: Address,
    /// Locations below this value are in the device tier.
    pub device_end: u64,
    /// Locations from `device_end` up to this value are in the pinned tier.
    pub pinned_end: u64,
}

/// The nodes whose items each tier holds, in storage order.
#[derive(Default)]
pub(super) struct TierAssignment {
    /// The nodes of the device tier.
    pub device: Vec<NodeId>,
    /// The nodes of the pinned tier.
    pub pinned: Vec<NodeId>,
    /// Whether the device budget covers a copy of the index.
    pub is_index_on_device: bool,
}

/// Maps each node to the location of its item.
pub(crate) struct TierIndex {
    /// The kernel argument that describes this index.
    pub tiers: Tiers,
    node_count: u64,
    /// The location of each node. It is empty if every node's id is its location.
    locations: PinnedBuffer<u32>,
    device_copy: Option<Buffer>,
}

impl TierIndex {
    pub(super) fn new(
        stream: &Stream,
        node_count: u64,
        placement: &TierAssignment,
    ) -> Result<Self> {
        let placed = placement.device.iter().chain(&placement.pinned);
        let is_identity = placed.clone().zip(0..).all(|(node, location)| node.0 == location);
        let length = if is_identity { 0 } else { node_count as usize };
        let mut locations = PinnedBuffer::new(stream.device(), length)?;
        let mut device_copy = None;
        if !is_identity {
            locations.fill(STORE_LOCATION);
            for (node, location) in placed.zip(0..) {
                locations[node.0 as usize] = location;
            }
            if placement.is_index_on_device {
                device_copy = Some(Buffer::from_slice(stream, &locations)?);
            }
        }
        let tiers = Tiers {
            locations: device_copy.as_ref().map_or(locations.address(), Buffer::address),
            device_end: placement.device.len() as u64,
            pinned_end: (placement.device.len() + placement.pinned.len()) as u64,
        };
        Ok(Self { tiers, node_count, locations, device_copy })
    }

    fn get_location(&self, node: NodeId) -> u64 {
        self.locations.get(node.0 as usize).map_or(node.0, |&location| location.into())
    }

    /// Returns whether the device tier holds the item of `node`.
    pub fn is_on_device(&self, node: NodeId) -> bool {
        self.get_location(node) < self.tiers.device_end
    }

    /// Returns whether neither tier holds the item of `node`.
    pub fn is_only_in_store(&self, node: NodeId) -> bool {
        self.get_location(node) >= self.tiers.pinned_end
    }

    /// Returns whether the device holds every node's item, at the node's id.
    pub fn is_all_on_device(&self) -> bool {
        self.tiers.device_end == self.node_count && self.locations.is_empty()
    }

    /// Returns whether kernels can read every node's item.
    pub fn is_complete(&self) -> bool {
        self.tiers.pinned_end == self.node_count
    }

    /// Returns the pinned memory of the index.
    pub fn pinned_bytes(&self) -> usize {
        size_of_val(&self.locations[..])
    }

    /// Returns the device memory of the index.
    pub fn device_bytes(&self) -> usize {
        self.device_copy.as_ref().map_or(0, Buffer::size_bytes)
    }
}
