//! Builds the normalized adjacency of an edge type, for every driver.

use std::borrow::Cow;

use super::Model;
use crate::ops::Adjacency;

/// A target node and the sources of its edges of one type, as row indices.
pub(super) struct Neighborhood<'a> {
    pub target: u32,
    pub sources: &'a [u32],
    /// The number of incoming edges from other nodes. Both are unset unless the architecture
    /// needs degrees.
    pub target_degree: f32,
    pub source_degrees: &'a [f32],
    pub is_homogeneous: bool,
    is_sorted: bool,
}

impl<'a> Neighborhood<'a> {
    /// Returns the sources other than the target: those that precede an added self-loop, and those
    /// that follow it. Unless the sources are sorted, the self-loop is last, so that the order of
    /// the edges does not depend on row indices.
    pub fn split_at_self_loop(&self) -> [Cow<'a, [u32]>; 2] {
        let index = self.sources.partition_point(|&source| !self.is_sorted || source < self.target);
        <[_; 2]>::from(self.sources.split_at(index)).map(|sources| {
            if sources.contains(&self.target) {
                sources.iter().copied().filter(|&source| source != self.target).collect()
            } else {
                sources.into()
            }
        })
    }
}

/// Adds rows to an adjacency, with the edge weights and the self-loops of a model's architecture.
#[derive(Clone, Copy)]
pub(crate) struct AdjacencyBuilder<'a> {
    add_edges: fn(&Neighborhood<'_>, &mut Adjacency),
    is_homogeneous: bool,
    is_sorted: bool,
    source_degrees: &'a [f32],
    target_degrees: &'a [f32],
}

impl<'a> AdjacencyBuilder<'a> {
    /// The degrees are by row index, and count incoming edges from other nodes. They may be empty
    /// unless the architecture of `model` needs them.
    pub fn new(model: &Model, source_degrees: &'a [f32], target_degrees: &'a [f32]) -> Self {
        Self {
            add_edges: model.config.architecture.get_spec().add_edges,
            is_homogeneous: model.is_homogeneous(),
            is_sorted: false,
            source_degrees,
            target_degrees,
        }
    }

    /// Declares that each row's sources are sorted, and keeps them so.
    pub fn with_sorted_sources(self) -> Self {
        Self { is_sorted: true, ..self }
    }

    /// Adds the row of `target` to `adjacency`. It has at most one edge more than `sources`.
    #[inline]
    pub fn push_row(&self, adjacency: &mut Adjacency, target: u32, sources: &[u32]) {
        let Self { is_homogeneous, is_sorted, source_degrees, .. } = *self;
        let target_degree = self.target_degrees.get(target as usize).copied().unwrap_or(f32::NAN);
        let neighborhood = Neighborhood {
            target,
            sources,
            target_degree,
            source_degrees,
            is_homogeneous,
            is_sorted,
        };
        (self.add_edges)(&neighborhood, adjacency);
        adjacency.end_row();
    }
}
