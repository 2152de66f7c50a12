//! The id types.

use std::fmt;
use std::ops::{Index, IndexMut};

use bytemuck::{Pod, Zeroable};

/// A node's global id, which ingestion assigns. The ids of each node type follow those of the
/// previous type. The user's ids are stored as a column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct NodeId(pub u64);

/// A store's index in the cluster file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct StoreId(pub u32);

impl StoreId {
    /// Returns the id as an index into per-store arrays.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for StoreId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "store {}", self.0)
    }
}

/// A column's index among the columns of all node types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct ColumnId(pub u32);

/// Defines the id of a node type or an edge type. The id indexes slices and vectors that have one
/// element per type, and is formatted and serialized as its number.
macro_rules! define_type_id {
    ($(#[$attribute:meta])* $name:ident) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u32);

        impl $name {
            /// The id of the first type, which is the only type of a homogeneous graph.
            pub const FIRST: Self = Self(0);

            /// Creates the id of the type at `index`, which must be less than 2³².
            #[inline]
            pub const fn new(index: usize) -> Self {
                debug_assert!(index <= u32::MAX as usize);
                Self(index as u32)
            }

            /// Returns the id as an index into per-type arrays.
            #[inline]
            pub const fn index(self) -> usize {
                self.0 as usize
            }

            /// Iterates over the ids of the first `type_count` types.
            #[inline]
            pub fn range(
                type_count: usize,
            ) -> impl DoubleEndedIterator<Item = Self> + ExactSizeIterator + Clone {
                (0..type_count).map(Self::new)
            }

            /// Pairs each of `items`, which has one element per type, with the id of its type.
            #[inline]
            pub fn enumerate<I: IntoIterator>(items: I) -> impl Iterator<Item = (Self, I::Item)> {
                items.into_iter().enumerate().map(|(index, item)| (Self::new(index), item))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.0, f)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.0, f)
            }
        }

        define_type_id!(@index $name, [T]);
        define_type_id!(@index $name, Vec<T>);
    };
    (@index $name:ident, $container:ty) => {
        impl<T> Index<$name> for $container {
            type Output = T;

            #[inline]
            fn index(&self, id: $name) -> &T {
                &self[id.index()]
            }
        }

        impl<T> IndexMut<$name> for $container {
            #[inline]
            fn index_mut(&mut self, id: $name) -> &mut T {
                &mut self[id.index()]
            }
        }
    };
}

define_type_id! {
    /// A node type's index in [`Schema::node_types`](crate::Schema::node_types).
    NodeTypeId
}

define_type_id! {
    /// An edge type's index in [`Schema::edge_types`](crate::Schema::edge_types).
    EdgeTypeId
}

/// The serialized form of node ids, which takes four bytes per id if every id fits.
#[derive(Clone, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum PackedIds {
    /// Every id is less than 2³².
    U32(Vec<u32>),
    /// The ids at full width.
    U64(Vec<u64>),
}

impl PackedIds {
    /// Packs `nodes` into the narrowest variant that can represent them.
    pub fn new(nodes: &[NodeId]) -> Self {
        if nodes.iter().fold(0, |bits, node| bits | node.0) <= u64::from(u32::MAX) {
            Self::U32(nodes.iter().map(|node| node.0 as u32).collect())
        } else {
            Self::U64(nodes.iter().map(|node| node.0).collect())
        }
    }
}

impl ArchivedPackedIds {
    /// Returns the 32-bit and the 64-bit ids, of which at least one slice is empty.
    #[inline]
    fn as_slices(&self) -> (&[u32], &[u64]) {
        match self {
            Self::U32(ids) => (bytemuck::cast_slice(ids), &[]),
            Self::U64(ids) => (&[], bytemuck::cast_slice(ids)),
        }
    }

    /// Returns the number of ids.
    pub fn len(&self) -> usize {
        let (narrow_ids, wide_ids) = self.as_slices();
        narrow_ids.len() + wide_ids.len()
    }

    /// Returns whether there are no ids.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Iterates over the ids in their original order, reading them in place.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = NodeId> {
        let (narrow_ids, wide_ids) = self.as_slices();
        narrow_ids.iter().map(|&id| id.into()).chain(wide_ids.iter().copied()).map(NodeId)
    }
}

#[cfg(test)]
mod tests {
    use rkyv::rancor::Failure;

    use super::*;

    #[test]
    fn packing_preserves_ids_above_32_bits() {
        let narrow = [NodeId(0), NodeId(u32::MAX.into())];
        assert_eq!(PackedIds::new(&narrow), PackedIds::U32(vec![0, u32::MAX]));
        let wide = [NodeId(7), NodeId(1 << 32)];
        for ids in [narrow, wide] {
            let bytes = rkyv::to_bytes::<Failure>(&PackedIds::new(&ids)).unwrap();
            let archived = rkyv::access::<ArchivedPackedIds, Failure>(&bytes).unwrap();
            assert_eq!(archived.len(), ids.len());
            assert_eq!(Vec::from_iter(archived.iter()), ids);
        }
    }
}
