//! A bitset of nodes with rank and select. A member's rank is its index in order of id.

use std::ops::Range;

use bpb_wire::NodeId;

/// A bitset of nodes with constant-time rank queries. It takes two bits per node of the graph.
#[derive(Clone, Default)]
pub struct NodeSet {
    /// Each 64-bit word of the bitset, with the number of bits that are set in the earlier words.
    words: Vec<(u64, u64)>,
    len: usize,
}

impl NodeSet {
    /// Creates a set in which bit `i` of `words[w]` represents node `64 * w + i`.
    pub fn from_words(words: impl IntoIterator<Item = u64>) -> Self {
        let mut len = 0;
        let attach_rank = |word: u64| {
            let rank = len;
            len += word.count_ones() as usize;
            (word, rank as u64)
        };
        Self { words: words.into_iter().map(attach_rank).collect(), len }
    }

    /// Creates the set of `nodes`, which may be unsorted and contain duplicates.
    pub fn new(nodes: &[NodeId]) -> Self {
        Self::default().with_nodes(nodes)
    }

    /// Returns the union of this set and `nodes`.
    pub fn with_nodes(&self, nodes: &[NodeId]) -> Self {
        let mut words = Vec::from_iter(self.words());
        words.resize(
            nodes.iter().fold(words.len(), |len, node| len.max(node.0 as usize / 64 + 1)),
            0,
        );
        for &node in nodes.iter() {
            Self::set_bit(&mut words, node);
        }
        Self::from_words(words)
    }

    /// Sets the bit of `node` in `words`, in the layout that [`Self::from_words`] takes.
    #[inline]
    pub fn set_bit(words: &mut [u64], node: NodeId) {
        words[(node.0 / 64) as usize] |= 1 << (node.0 % 64);
    }

    /// Iterates over the words of the bitset.
    pub fn words(&self) -> impl Iterator<Item = u64> {
        self.words.iter().map(|word| word.0)
    }

    /// Returns the number of members.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether the set has no members.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the heap memory that the set uses.
    pub fn memory_bytes(&self) -> u64 {
        size_of_val(&self.words[..]) as u64
    }

    /// Returns whether `node` is a member.
    #[inline]
    pub fn contains(&self, node: NodeId) -> bool {
        self.words
            .get((node.0 / 64) as usize)
            .is_some_and(|(word, _)| word >> (node.0 % 64) & 1 == 1)
    }

    /// Returns the number of members with a smaller id than `node`, or `None` if it is not a
    /// member.
    #[inline]
    pub fn get_rank(&self, node: NodeId) -> Option<usize> {
        let &(word, rank) = self.words.get((node.0 / 64) as usize)?;
        let bit = 1 << (node.0 % 64);
        (word & bit != 0).then(|| rank as usize + (word & (bit - 1)).count_ones() as usize)
    }

    /// Returns the number of members whose id is less than `id`.
    pub fn count_below(&self, id: u64) -> usize {
        let count_in_word = |&(word, rank): &(u64, u64)| {
            rank as usize + (word & ((1 << (id % 64)) - 1)).count_ones() as usize
        };
        self.words.get((id / 64) as usize).map_or(self.len, count_in_word)
    }

    /// Returns the members whose ranks are in `ranks`, sorted by id.
    pub fn select_nodes(&self, ranks: Range<usize>) -> Vec<NodeId> {
        let word_count = self.words.partition_point(|&(_, rank)| rank <= ranks.start as u64);
        let Some(first_word) = word_count.checked_sub(1) else { return Vec::new() };
        let ids =
            (first_word as u64..).zip(&self.words[first_word..]).flat_map(|(index, &(word, _))| {
                let remainders =
                    std::iter::successors(Some(word), |bits| Some(bits & bits.wrapping_sub(1)));
                remainders
                    .take_while(|&bits| bits != 0)
                    .map(move |bits| NodeId(64 * index + u64::from(bits.trailing_zeros())))
            });
        ids.skip(ranks.start - self.words[first_word].1 as usize).take(ranks.len()).collect()
    }
}

/// Returns the subslice of the sorted `nodes` whose ids are in `id_range`.
pub(crate) fn slice_by_id_range(nodes: &[NodeId], id_range: Range<u64>) -> &[NodeId] {
    let [start, end] =
        [id_range.start, id_range.end].map(|id| nodes.partition_point(|node| node.0 < id));
    &nodes[start..end]
}
