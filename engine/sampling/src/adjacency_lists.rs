//! The result of sampling one hop.

use std::ops::Range;

use bpb_wire::NodeId;
use bytemuck::Pod;

/// The neighbor lists of a sequence of nodes, in CSR form.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AdjacencyLists {
    /// The end offset of each node's list in `neighbors`.
    pub end_offsets: Vec<usize>,
    /// The concatenated lists.
    pub neighbors: Vec<NodeId>,
    /// The packed attributes of each edge. Those of a batch's earlier hops may precede them, which
    /// avoids a copy.
    pub edge_attributes: Vec<u64>,
    /// The number of words that each edge has in `edge_attributes`.
    pub words_per_edge: usize,
}

impl AdjacencyLists {
    /// Removes every list, and keeps the allocated capacity.
    pub fn clear(&mut self) {
        self.end_offsets.clear();
        self.neighbors.clear();
        self.edge_attributes.clear();
    }

    #[inline]
    fn edge_range(&self, index: usize) -> Range<usize> {
        index.checked_sub(1).map_or(0, |previous| self.end_offsets[previous])
            ..self.end_offsets[index]
    }

    /// Returns the list at `index`.
    #[inline]
    pub fn get_neighbors(&self, index: usize) -> &[NodeId] {
        &self.neighbors[self.edge_range(index)]
    }

    /// Iterates over the lists in order.
    pub fn iter(&self) -> impl Iterator<Item = &[NodeId]> {
        (0..self.end_offsets.len()).map(|index| self.get_neighbors(index))
    }

    /// Returns the packed attributes of the list at `index`. No earlier hop's may precede them.
    #[inline]
    pub fn get_edge_attributes(&self, index: usize) -> &[u64] {
        let range = self.edge_range(index);
        &self.edge_attributes[range.start * self.words_per_edge..range.end * self.words_per_edge]
    }

    /// Appends the edges of list `index` of `other` to the list that is being written.
    #[inline]
    pub fn append_edges_from(&mut self, other: &Self, index: usize) {
        self.neighbors.extend_from_slice(other.get_neighbors(index));
        self.edge_attributes.extend_from_slice(other.get_edge_attributes(index));
    }

    /// Replaces the empty list at each of the sorted `list_indices` with the next list of `other`.
    pub fn insert_lists(&mut self, list_indices: &[u32], other: &Self) {
        /// Works from the back, so that each run of lists moves once and overwrites nothing.
        fn insert_runs<T: Pod>(
            values: &mut Vec<T>,
            inserted: &[T],
            gaps: impl Iterator<Item = (usize, Range<usize>)>,
        ) {
            let mut run_end = values.len();
            values.resize(run_end + inserted.len(), T::zeroed());
            for (start, range) in gaps.filter(|_| !inserted.is_empty()) {
                values.copy_within(start..run_end, start + range.end);
                values[start + range.start..start + range.end].copy_from_slice(&inserted[range]);
                run_end = start;
            }
        }
        let words_per_edge = self.words_per_edge;
        let earlier_word_count =
            self.edge_attributes.len() - self.neighbors.len() * self.words_per_edge;
        let reversed = list_indices.iter().enumerate().rev();
        let gaps = reversed.clone().map(|(index, &list_index)| {
            (self.end_offsets[list_index as usize], other.edge_range(index))
        });
        insert_runs(&mut self.neighbors, &other.neighbors, gaps.clone());
        insert_runs(
            &mut self.edge_attributes,
            &other.edge_attributes,
            gaps.map(|(start, range)| {
                (
                    earlier_word_count + start * words_per_edge,
                    range.start * words_per_edge..range.end * words_per_edge,
                )
            }),
        );
        let mut next_list = self.end_offsets.len();
        for (index, &list_index) in reversed {
            for end in self.end_offsets[list_index as usize..next_list].iter_mut() {
                *end += other.end_offsets[index];
            }
            next_list = list_index as usize;
        }
    }
}
