//! Weighted edges in CSR form, with one row for each target node.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use bytemuck::{Pod, Zeroable, cast_slice};
use parking_lot::Mutex;
use tch::{Device, Tensor};

use super::layout::{EDGE_BYTES, INDEX_BYTES};
use crate::torch::{copy_to_device, stage_on_host};

/// A sparse matrix in CSR form. Row `t` has the entries `offsets[t]..offsets[t + 1]`.
pub struct Adjacency {
    pub(super) offsets: Vec<u32>,
    pub(super) sources: Vec<u32>,
    pub(super) weights: Vec<f32>,
    /// Adding a row clears it.
    cache: Mutex<Option<Cache>>,
}

/// What the libtorch backend derives from an adjacency, once.
#[derive(Default)]
struct Cache {
    /// The offsets, sources and weights, in pinned memory or on the device.
    tensors: Option<[Tensor; 3]>,
    /// Each row count with the result of [`Adjacency::get_source_bound`].
    source_bounds: Vec<(usize, usize)>,
    /// Each shape with the result of [`Adjacency::get_transpose`].
    transposes: Vec<([usize; 2], Arc<Adjacency>)>,
}

/// The edges of an adjacency, grouped by source.
pub(super) struct ReversedEdges {
    offsets: Vec<u32>,
    /// Each edge's row in the adjacency.
    pub targets: Vec<u32>,
    /// Each edge's index in the adjacency.
    pub edge_indices: Vec<u32>,
}

impl Adjacency {
    /// Creates a matrix without rows, with capacity for `row_count` rows and `edge_count` edges.
    pub fn with_capacity(row_count: usize, edge_count: usize) -> Self {
        let mut offsets = Vec::with_capacity(row_count + 1);
        offsets.push(0);
        Self {
            offsets,
            sources: Vec::with_capacity(edge_count),
            weights: Vec::with_capacity(edge_count),
            cache: Mutex::default(),
        }
    }

    /// Adds an edge to the current row.
    #[inline]
    pub fn push(&mut self, source: u32, weight: f32) {
        self.sources.push(source);
        self.weights.push(weight);
    }

    /// Adds an edge of `weight` from each of `sources` to the current row.
    #[inline]
    pub fn extend(&mut self, sources: &[u32], weight: f32) {
        self.sources.extend_from_slice(sources);
        self.weights.resize(self.sources.len(), weight);
    }

    /// Completes the current row, and starts the next.
    #[inline]
    pub fn end_row(&mut self) {
        self.offsets.push(self.sources.len() as u32);
        self.cache.get_mut().take();
    }

    /// Returns the number of complete rows.
    pub fn row_count(&self) -> usize {
        self.offsets.len() - 1
    }

    /// Returns the index of each row's first edge, and then the number of edges.
    pub fn offsets(&self) -> &[u32] {
        &self.offsets
    }

    /// Returns the source of each edge.
    pub fn sources(&self) -> &[u32] {
        &self.sources
    }

    /// Returns the weight of each edge.
    pub fn weights(&self) -> &[f32] {
        &self.weights
    }

    /// Returns the indices of the edges of `rows`.
    #[inline]
    pub fn get_edge_range(&self, rows: Range<usize>) -> Range<usize> {
        self.offsets[rows.start] as usize..self.offsets[rows.end] as usize
    }

    /// Returns the bytes of the offsets, the sources and the weights.
    pub fn memory_bytes(&self) -> u64 {
        INDEX_BYTES * self.offsets.len() as u64 + EDGE_BYTES * self.sources.len() as u64
    }

    /// Returns the largest source of the first `row_count` rows plus one, or 0 without edges.
    pub(super) fn get_source_bound(&self, row_count: usize) -> usize {
        let mut cache = self.cache.lock();
        let bounds = &mut cache.get_or_insert_default().source_bounds;
        if let Some(&(_, bound)) = bounds.iter().find(|entry| entry.0 == row_count) {
            return bound;
        }
        let sources = &self.sources[self.get_edge_range(0..row_count)];
        let bound = sources.iter().copied().max().map_or(0, |source| source as usize + 1);
        bounds.push((row_count, bound));
        bound
    }

    fn copy_to_pinned(&self, device: Device) -> Result<[Tensor; 3]> {
        let stage_indices = |values| stage_on_host::<i32>(cast_slice(values), device);
        Ok([
            stage_indices(&self.offsets)?,
            stage_indices(&self.sources)?,
            stage_on_host(&self.weights, device)?,
        ])
    }

    /// Does the host's part of [`Self::upload`] in advance, on the calling thread.
    pub(crate) fn prepare_upload(&self, device: Device) -> Result<()> {
        self.get_source_bound(self.row_count());
        self.cache.lock().get_or_insert_default().tensors = Some(self.copy_to_pinned(device)?);
        Ok(())
    }

    /// Returns the offsets, the sources and the weights on `device`. They are copied only once.
    pub(super) fn upload(&self, device: Device) -> Result<[Tensor; 3]> {
        let mut cache = self.cache.lock();
        let cached = &mut cache.get_or_insert_default().tensors;
        let mut tensors = cached.take().map_or_else(|| self.copy_to_pinned(device), Ok)?;
        for tensor in tensors.iter_mut().filter(|tensor| tensor.device() != device) {
            *tensor = copy_to_device(tensor, device)?;
        }
        Ok(cached.insert(tensors).each_ref().map(Tensor::shallow_clone))
    }

    /// Returns the transpose of the first `row_count` rows, whose sources are below `source_count`.
    pub(super) fn get_transpose(&self, row_count: usize, source_count: usize) -> Arc<Self> {
        let mut cache = self.cache.lock();
        let transposes = &mut cache.get_or_insert_default().transposes;
        let shape = [row_count, source_count];
        if let Some((_, transpose)) = transposes.iter().find(|entry| entry.0 == shape) {
            return transpose.clone();
        }
        let ReversedEdges { offsets, targets, edge_indices } =
            self.reverse_edges(row_count, source_count);
        let weights = edge_indices.into_iter().map(|edge| self.weights[edge as usize]).collect();
        let transpose = Self { offsets, sources: targets, weights, cache: Mutex::default() };
        transposes.push_mut((shape, Arc::new(transpose))).1.clone()
    }

    /// Groups the edges of the first `row_count` rows by source. Each is below `source_count`.
    pub(super) fn reverse_edges(&self, row_count: usize, source_count: usize) -> ReversedEdges {
        let sources = &self.sources[self.get_edge_range(0..row_count)];
        // This is a counting sort. The count of source `s` is stored at `s + 2`, so after the prefix
        // sum its write cursor is at `s + 1`, where the last write leaves its end offset.
        let mut offsets = vec![0u32; source_count + 2];
        for &source in sources {
            offsets[source as usize + 2] += 1;
        }
        for index in 2..offsets.len() {
            offsets[index] += offsets[index - 1];
        }
        let mut targets = vec![0; sources.len()];
        let mut edge_indices = vec![0; sources.len()];
        for row in 0..row_count {
            for edge in self.get_edge_range(row..row + 1) {
                let cursor = &mut offsets[sources[edge] as usize + 1];
                targets[*cursor as usize] = row as u32;
                edge_indices[*cursor as usize] = edge as u32;
                *cursor += 1;
            }
        }
        offsets.pop();
        ReversedEdges { offsets, targets, edge_indices }
    }
}

impl ReversedEdges {
    /// Returns the indices in `targets` and `edge_indices` of the edges from `source`.
    #[inline]
    pub fn get_edge_range(&self, source: usize) -> Range<usize> {
        self.offsets[source] as usize..self.offsets[source + 1] as usize
    }
}

/// Identifies an edge for attention dropout, in both directions and on every rank.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct EdgeKey {
    /// The global id of the edge's target.
    pub target: u32,
    /// The edge's index among the edges of that target.
    pub index: u32,
}

/// Edges that stay the same from step to step, from the rows of a table to some nodes.
pub struct StaticCsr {
    /// The weighted edges.
    pub adjacency: Adjacency,
    /// The key of each edge. It is empty without attention.
    pub edge_keys: Vec<EdgeKey>,
}

impl StaticCsr {
    /// Returns the edges of the first `row_count` rows for whose source `relabel` returns a new
    /// index, with that index as their source.
    pub fn filter_sources(&self, row_count: usize, relabel: impl Fn(u32) -> Option<u32>) -> Self {
        let Adjacency { sources, weights, .. } = &self.adjacency;
        let candidates = &sources[self.adjacency.get_edge_range(0..row_count)];
        let edge_count = candidates.iter().filter_map(|&source| relabel(source)).count();
        let mut adjacency = Adjacency::with_capacity(row_count, edge_count);
        let mut edge_keys = Vec::with_capacity(edge_count.min(self.edge_keys.len()));
        for row in 0..row_count {
            for edge in self.adjacency.get_edge_range(row..row + 1) {
                if let Some(source) = relabel(sources[edge]) {
                    adjacency.push(source, weights[edge]);
                    edge_keys.extend(self.edge_keys.get(edge));
                }
            }
            adjacency.end_row();
        }
        Self { adjacency, edge_keys }
    }
}
