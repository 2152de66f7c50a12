//! Sampling options other than the fanouts, and the attributes that are returned for each edge.

use rkyv::{Archive, Deserialize, Serialize};

use crate::{EdgeTypeId, Fanout, Role, Schema, TargetEdgeFilter};

/// How edges are selected. An edge type without the required column is sampled uniformly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum SamplingStrategy {
    /// Every edge is equally likely.
    #[default]
    Uniform,
    /// Edges are drawn successively, with probabilities proportional to their weights.
    Weighted,
    /// The most recent edges are selected.
    Latest,
}

/// The options that constrain sampling, in addition to the default fanouts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct SamplingOptions {
    /// Fanout overrides: an edge type, and its fanout at each hop.
    pub type_fanouts: Vec<(EdgeTypeId, Vec<Fanout>)>,
    /// How edges are selected.
    pub strategy: SamplingStrategy,
    /// For link prediction, the filter that hides held-out edges.
    pub target_edge_filter: Option<TargetEdgeFilter>,
    /// The edge types to which neither `target_edge_filter` nor a step's excluded pairs apply.
    pub unfiltered_edge_types: Vec<EdgeTypeId>,
}

impl SamplingOptions {
    /// Uniform sampling without overrides or filters.
    pub const NONE: Self = Self {
        type_fanouts: Vec::new(),
        strategy: SamplingStrategy::Uniform,
        target_edge_filter: None,
        unfiltered_edge_types: Vec::new(),
    };

    /// Returns `target_edge_filter` if it applies to the neighbor lists of `edge_type`.
    pub fn get_target_edge_filter(
        &self,
        schema: &Schema,
        edge_type: EdgeTypeId,
    ) -> Option<TargetEdgeFilter> {
        self.target_edge_filter.filter(|filter| {
            (filter.is_target(schema, edge_type) || filter.is_sibling(schema, edge_type))
                && !self.unfiltered_edge_types.contains(&edge_type)
        })
    }

    /// Returns the fanout override for `edge_type` at `hop`, or `default_fanout` if there is none.
    pub fn get_fanout(&self, edge_type: EdgeTypeId, hop: usize, default_fanout: Fanout) -> Fanout {
        let entry = self.type_fanouts.iter().find(|(entry_type, _)| *entry_type == edge_type);
        entry.and_then(|(_, fanouts)| fanouts.get(hop)).copied().unwrap_or(default_fanout)
    }

    /// Returns the options of `hop` alone, in which it is hop 0.
    pub fn select_hop(&self, hop: usize) -> Self {
        let select_fanout = |(edge_type, fanouts): &(EdgeTypeId, Vec<Fanout>)| {
            (*edge_type, Vec::from_iter(fanouts.get(hop).copied()))
        };
        Self {
            type_fanouts: self.type_fanouts.iter().map(select_fanout).collect(),
            unfiltered_edge_types: self.unfiltered_edge_types.clone(),
            ..*self
        }
    }

    /// Returns the maximum number of edges, of all types, that `hop` samples from one node.
    pub fn compute_max_edges_per_node(
        &self,
        schema: &Schema,
        hop: usize,
        default_fanout: Fanout,
    ) -> u64 {
        let get_max_edges = |edge_type: EdgeTypeId| {
            self.get_fanout(edge_type, hop, default_fanout)
                .get_sample_size(schema.edge_types[edge_type].max_degree)
        };
        schema
            .node_type_ids()
            .map(|node_type| schema.incoming_edge_types(node_type).map(get_max_edges).sum())
            .max()
            .unwrap_or(0)
    }
}

/// The attributes that are requested for each sampled edge.
///
/// During sampling and between stores, an edge's attributes are packed into 64-bit words. The first
/// word has the edge type in its high bits and the edge id in its low bits. Every other attribute
/// starts at a word boundary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct EdgeAttributeSet {
    /// Whether [`Role::Id`] is requested.
    pub ids: bool,
    /// Whether [`Role::Weight`] is requested.
    pub weights: bool,
    /// Whether [`Role::Time`] is requested.
    pub times: bool,
    /// Whether [`Role::Features`] is requested.
    pub features: bool,
    /// Whether [`Role::Split`] is requested.
    pub splits: bool,
    /// Whether [`Role::SiblingSplits`] is requested.
    pub sibling_splits: bool,
}

/// The word offset of each requested attribute, and the number of words per edge.
pub type EdgeAttributeLayout = (Vec<(Role, usize)>, usize);

impl EdgeAttributeSet {
    /// The empty set.
    pub const NONE: Self = Self {
        ids: false,
        weights: false,
        times: false,
        features: false,
        splits: false,
        sibling_splits: false,
    };
    /// The set of edge ids alone.
    pub const IDS: Self = Self { ids: true, ..Self::NONE };
    /// The role of every edge attribute, in the order in which they are packed.
    pub const ROLES: [Role; 6] =
        [Role::Id, Role::Weight, Role::Time, Role::Features, Role::Split, Role::SiblingSplits];
    /// The number of low bits of the first word that hold the edge id.
    pub const ID_BITS: u32 = 48;

    /// Returns the edge type in `first_word`, the first of an edge's packed words.
    #[inline]
    pub fn unpack_edge_type(first_word: u64) -> EdgeTypeId {
        EdgeTypeId((first_word >> Self::ID_BITS) as u32)
    }

    /// Creates the set of the roles for which `is_requested` returns `true`.
    pub fn from_predicate(is_requested: impl Fn(Role) -> bool) -> Self {
        let [ids, weights, times, features, splits, sibling_splits] = Self::ROLES.map(is_requested);
        Self { ids, weights, times, features, splits, sibling_splits }
    }

    /// Iterates over the requested roles, in the order of [`Self::ROLES`].
    pub fn roles(self) -> impl Iterator<Item = Role> {
        let flags =
            [self.ids, self.weights, self.times, self.features, self.splits, self.sibling_splits];
        Self::ROLES
            .into_iter()
            .zip(flags)
            .filter_map(|(role, is_requested)| is_requested.then_some(role))
    }

    /// Computes the packed layout of the requested attributes that some edge type of `schema` has.
    pub fn compute_layout(self, schema: &Schema) -> EdgeAttributeLayout {
        let mut word_count = usize::from(schema.is_heterogeneous() || self != Self::NONE);
        let allocate_words = |role| {
            let widths = schema
                .edge_types
                .iter()
                .filter_map(|edges| Some(edges.find_column(role)?.1.row_bytes()));
            let start = if role == Role::Id { 0 } else { word_count };
            word_count = word_count.max(start + widths.max()?.div_ceil(8));
            Some((role, start))
        };
        (self.roles().filter_map(allocate_words).collect(), word_count)
    }
}
