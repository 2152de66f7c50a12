//! Determines which edges of a list are hidden because their pair is held out.

use bpb_wire::{EdgeTypeId, Role, SamplingOptions, Schema, SiblingSplits, TargetEdgeFilter};

use crate::PairSplitter;

/// The predicate that hides the held-out edges of one edge type.
#[derive(Clone, Copy)]
pub(crate) struct HeldOutFilter {
    visible_splits: u8,
    /// Whether the type's stored splits apply.
    pub reads_splits: bool,
    /// Whether the type's [`Role::SiblingSplits`] column applies.
    pub reads_sibling_splits: bool,
    /// The split by a hash of the pair, if one applies.
    hashed_split: Option<PairSplitter>,
    /// Whether `hashed_split` applies to every edge, and not only to the pairs that a sibling
    /// links.
    hashes_every_edge: bool,
}

impl HeldOutFilter {
    /// Returns `None` if `options` hide no split in the lists of `edge_type`.
    pub fn new(schema: &Schema, edge_type: EdgeTypeId, options: &SamplingOptions) -> Option<Self> {
        let filter = options.get_target_edge_filter(schema, edge_type)?;
        if filter.visible_splits == TargetEdgeFilter::ALL_SPLITS {
            return None;
        }
        let has_column =
            |type_id: EdgeTypeId, role| schema.edge_types[type_id].find_column(role).is_some();
        let is_target = filter.is_target(schema, edge_type);
        let reads_splits = is_target && has_column(edge_type, Role::Split);
        let reads_sibling_splits =
            filter.is_sibling(schema, edge_type) && has_column(edge_type, Role::SiblingSplits);
        let is_target_hashed =
            filter.edge_type.is_none_or(|target| !has_column(target, Role::Split));
        let hashed_split = filter.hashed_split.filter(|_| is_target_hashed);
        // Without the column, any pair may be linked in the target type.
        let hashes_every_edge = if is_target { !reads_splits } else { !reads_sibling_splits };
        (reads_splits || reads_sibling_splits || hashed_split.is_some()).then_some(Self {
            visible_splits: filter.visible_splits,
            reads_splits,
            reads_sibling_splits,
            hashed_split: hashed_split.map(|thresholds| PairSplitter::new(thresholds, 0)),
            hashes_every_edge,
        })
    }

    /// Returns whether [`Self::is_visible`] may need an edge's endpoints.
    pub fn reads_sources(&self) -> bool {
        self.hashed_split.is_some()
    }

    /// Returns whether the edge at `index` of a list is visible. `get_pair` gives its endpoints.
    #[inline(always)]
    pub fn is_visible(
        &self,
        splits: &[u8],
        sibling_splits: &[u8],
        index: usize,
        has_seed_time: bool,
        get_pair: impl Fn() -> [u64; 2],
    ) -> bool {
        let is_split_visible = |split: u8| self.visible_splits >> (split & 3) & 1 == 1;
        let siblings = if self.reads_sibling_splits { sibling_splits[index] } else { 0 };
        let is_hash_visible = match self.hashed_split {
            Some(splitter) if self.hashes_every_edge || siblings & SiblingSplits::HASHED.0 != 0 => {
                let [destination, source] = get_pair();
                is_split_visible(splitter.get_split(destination, source))
            }
            _ => true,
        };
        is_hash_visible
            & (!self.reads_splits || is_split_visible(splits[index]))
            & (siblings & SiblingSplits::get_hiding_bits(self.visible_splits, has_seed_time) == 0)
    }
}
