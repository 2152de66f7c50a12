//! Defines the partitioner's weighted graph, at any level of coarsening.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

use super::accumulator::WeightAccumulator;
use super::edge::Edge;
use super::load::Load;
use crate::spill::Spool;

/// A sweep applies its moves in this many rounds, so that few neighbors move on stale state.
const ROUNDS_PER_SWEEP: u64 = 32;
/// The number of nodes plus edges that one task processes.
const TASK_COST: u64 = 1 << 15;
/// A round's moves are buffered in memory, so a huge graph has more rounds instead of longer ones.
const MAX_TASKS_PER_ROUND: u64 = 64;

/// An undirected graph without self-loops. Each edge is listed at both of its endpoints.
pub struct Graph {
    /// The load of each node.
    pub loads: Vec<Load>,
    /// Node `n` has the edges `offsets[n]..offsets[n + 1]`.
    pub offsets: Vec<u64>,
    /// The concatenated neighbor lists.
    pub edges: EdgeStorage,
}

/// The storage of a graph's neighbor lists.
pub enum EdgeStorage {
    /// The edges are in memory.
    Memory(Vec<Edge>),
    /// The edges are in a scratch file.
    Spilled(Spool<Edge>),
    /// The input graph. An edge has weight 2 if either endpoint is `near`, and otherwise 1.
    Input {
        /// The target of each edge.
        targets: Spool<u32>,
        /// Whether each node is a training node or adjacent to one.
        near: Vec<bool>,
    },
}

/// The neighbor lists of consecutive nodes, in memory.
pub struct AdjacencyChunk<'a> {
    first_node: usize,
    offsets: &'a [u64],
    edges: Cow<'a, [Edge]>,
}

impl AdjacencyChunk<'_> {
    /// Returns the edges of `node`, which must be in this chunk.
    #[inline]
    pub fn get_edges(&self, node: usize) -> &[Edge] {
        let get_offset =
            |node: usize| (self.offsets[node - self.first_node] - self.offsets[0]) as usize;
        &self.edges[get_offset(node)..get_offset(node + 1)]
    }
}

impl Graph {
    /// Builds an in-memory graph. `push_edges` is called for each node and appends its edges.
    pub fn from_lists(loads: Vec<Load>, mut push_edges: impl FnMut(usize, &mut Vec<Edge>)) -> Self {
        let mut offsets = vec![0];
        let mut edges = Vec::new();
        for node in 0..loads.len() {
            push_edges(node, &mut edges);
            offsets.push(edges.len() as u64);
        }
        Self { loads, offsets, edges: EdgeStorage::Memory(edges) }
    }

    /// Returns the number of nodes.
    pub fn node_count(&self) -> usize {
        self.loads.len()
    }

    /// Returns the number of neighbor list entries, which is two per undirected edge.
    pub fn entry_count(&self) -> u64 {
        self.offsets[self.node_count()]
    }

    /// Returns the number of edges of `node`.
    pub fn get_degree(&self, node: usize) -> usize {
        (self.offsets[node + 1] - self.offsets[node]) as usize
    }

    /// Returns all neighbor lists. Panics unless the graph is in memory.
    pub fn as_chunk(&self) -> AdjacencyChunk<'_> {
        let EdgeStorage::Memory(edges) = &self.edges else {
            unreachable!("the graph is in memory")
        };
        AdjacencyChunk { first_node: 0, offsets: &self.offsets, edges: Cow::Borrowed(edges) }
    }

    /// Reads the neighbor lists of `nodes`.
    pub fn read_chunk(&self, nodes: Range<usize>) -> Result<AdjacencyChunk<'_>> {
        let offsets = &self.offsets[nodes.start..=nodes.end];
        let edge_range = offsets[0] as usize..offsets[nodes.len()] as usize;
        let edges = match &self.edges {
            EdgeStorage::Memory(edges) => Cow::Borrowed(&edges[edge_range]),
            EdgeStorage::Spilled(edges) => Cow::Owned(edges.read_range(edge_range)?),
            EdgeStorage::Input { targets, near } => {
                let mut edges: Vec<_> = targets
                    .read_range(edge_range)?
                    .into_iter()
                    .map(|target| Edge { target, weight: 2 })
                    .collect();
                for node in nodes.clone().filter(|&node| !near[node]) {
                    let node_edges = &mut edges[(self.offsets[node] - offsets[0]) as usize..]
                        [..self.get_degree(node)];
                    for edge in node_edges.iter_mut() {
                        edge.weight = 1 + u32::from(near[edge.target as usize]);
                    }
                }
                Cow::Owned(edges)
            }
        };
        Ok(AdjacencyChunk { first_node: nodes.start, offsets, edges })
    }

    /// Splits all nodes into consecutive ranges of about `cost` nodes plus edges.
    pub fn split_nodes(&self, cost: u64) -> Vec<Range<usize>> {
        let mut ranges = Vec::new();
        let mut start = 0;
        for end in 1..=self.node_count() {
            if self.offsets[end] - self.offsets[start] + (end - start) as u64 >= cost
                || end == self.node_count()
            {
                ranges.push(std::mem::replace(&mut start, end)..end);
            }
        }
        ranges
    }

    /// Makes one pass over the nodes. In each round, threads call `propose` on the same `state`,
    /// and `apply` then receives the proposals in node order, so the result is deterministic.
    pub fn run_sweep<S: Sync, P: Send>(
        &self,
        state: &mut S,
        propose: impl Fn(&S, usize, &[Edge], &mut WeightAccumulator) -> Option<P> + Sync,
        mut apply: impl FnMut(&mut S, usize, P),
    ) -> Result<()> {
        let round_cost =
            (self.entry_count() + self.node_count() as u64).div_ceil(ROUNDS_PER_SWEEP).max(1);
        let task_count = round_cost.div_ceil(TASK_COST).min(MAX_TASKS_PER_ROUND);
        for round in
            self.split_nodes((round_cost / task_count).min(TASK_COST)).chunks(task_count as usize)
        {
            let snapshot = &*state;
            let proposals =
                round.par_iter().map_init(WeightAccumulator::default, |accumulator, nodes| {
                    let chunk = self.read_chunk(nodes.clone())?;
                    let proposal = |node| {
                        Some((node, propose(snapshot, node, chunk.get_edges(node), accumulator)?))
                    };
                    Ok(Vec::from_iter(nodes.clone().filter_map(proposal)))
                });
            for (node, proposal) in proposals.collect::<Result<Vec<_>>>()?.into_iter().flatten() {
                apply(state, node, proposal);
            }
        }
        Ok(())
    }
}
