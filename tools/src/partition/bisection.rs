//! Creates a bisection of an in-memory graph, and refines it with Fiduccia-Mattheyses passes.

use std::collections::BinaryHeap;

use bpb_sampling::random::{fold_in, uniform_index};

use super::graph::{AdjacencyChunk, Graph};
use super::load::{self, PENALTY_WEIGHTS, TotalLoad};

const MAX_PASSES: usize = 8;

/// The weighted load in excess of the limits, then the weight of the cut edges. Lower is better.
pub type Score = (f64, i64);

/// A heap of (priority, tie-breaker, node). Entries with a stale priority are skipped lazily.
type MoveQueue = BinaryHeap<(i64, u32, u32)>;

/// An assignment of a graph's nodes to two sides.
pub struct Bisection<'a> {
    graph: &'a Graph,
    adjacency: AdjacencyChunk<'a>,
    /// The side of each node: `false` for the first and `true` for the second.
    pub sides: Vec<bool>,
    /// The reduction in the cut weight if each node changed sides.
    gains: Vec<i64>,
    cut_weight: i64,
    loads: [TotalLoad; 2],
    limits: [TotalLoad; 2],
    /// The score penalty per unit of excess load, for each kind of load.
    penalties: TotalLoad,
    rng_key: u64,
}

impl<'a> Bisection<'a> {
    /// Creates the bisection `sides`. `limits` are the sides' maximum loads; `rng_key` breaks ties.
    pub fn new(graph: &'a Graph, sides: Vec<bool>, limits: [TotalLoad; 2], rng_key: u64) -> Self {
        let adjacency = graph.as_chunk();
        let mut loads = [[0.0; 3]; 2];
        let mut crossing_weight = 0;
        let gains = (0..graph.node_count())
            .map(|node| {
                let side = usize::from(sides[node]);
                loads[side] = load::add_load(loads[side], graph.loads[node]);
                let mut total_weight = 0;
                let mut external_weight = 0;
                for edge in adjacency.get_edges(node) {
                    total_weight += i64::from(edge.weight);
                    external_weight += i64::from(edge.weight)
                        * i64::from(sides[edge.target as usize] != sides[node]);
                }
                crossing_weight += external_weight;
                2 * external_weight - total_weight
            })
            .collect();
        let penalties = std::array::from_fn(|kind| {
            PENALTY_WEIGHTS[kind] / (loads[0][kind] + loads[1][kind]).max(1.0)
        });
        Self {
            graph,
            adjacency,
            sides,
            gains,
            cut_weight: crossing_weight / 2,
            loads,
            limits,
            penalties,
            rng_key,
        }
    }

    /// Returns the current excess load and cut weight.
    pub fn compute_score(&self) -> Score {
        (self.compute_excess(self.loads), self.cut_weight)
    }

    fn compute_excess(&self, loads: [TotalLoad; 2]) -> f64 {
        let get_excess =
            |side: usize, kind: usize| (loads[side][kind] - self.limits[side][kind]).max(0.0);
        (0..3).map(|kind| (get_excess(0, kind) + get_excess(1, kind)) * self.penalties[kind]).sum()
    }

    fn compute_loads_after_move(&self, node: usize) -> [TotalLoad; 2] {
        let from = usize::from(self.sides[node]);
        let load = self.graph.loads[node];
        let mut loads = self.loads;
        (loads[from], loads[1 - from]) =
            (load::subtract_load(loads[from], load), load::add_load(loads[1 - from], load));
        loads
    }

    /// Returns how much moving `node` would lower the excess load.
    fn compute_excess_reduction(&self, node: usize) -> f64 {
        self.compute_excess(self.loads) - self.compute_excess(self.compute_loads_after_move(node))
    }

    fn move_node(&mut self, node: usize) {
        self.loads = self.compute_loads_after_move(node);
        self.cut_weight -= self.gains[node];
        self.gains[node] = -self.gains[node];
        self.sides[node] = !self.sides[node];
        for edge in self.adjacency.get_edges(node) {
            let is_same_side = self.sides[edge.target as usize] == self.sides[node];
            self.gains[edge.target as usize] +=
                i64::from(edge.weight) * if is_same_side { -2 } else { 2 };
        }
    }

    fn create_queue_entry(&self, priority: i64, node: usize) -> (i64, u32, u32) {
        (priority, fold_in(self.rng_key, node as u64) as u32, node as u32)
    }

    /// Starts with every node on the second side, and grows the first from a random node.
    pub fn grow_greedily(graph: &'a Graph, limits: [TotalLoad; 2], rng_key: u64) -> Self {
        let mut bisection = Self::new(graph, vec![true; graph.node_count()], limits, rng_key);
        let start = uniform_index(rng_key, 0, graph.node_count() as u64) as usize;
        let mut queue = MoveQueue::new();
        let mut unvisited = (start..graph.node_count()).chain(0..start);
        while let Some(node) =
            queue.pop().map(|entry| entry.2 as usize).or_else(|| unvisited.next())
        {
            if bisection.sides[node] && bisection.compute_excess_reduction(node) > 0.0 {
                bisection.move_node(node);
                let neighbors =
                    bisection.adjacency.get_edges(node).iter().map(|edge| edge.target as usize);
                queue.extend(neighbors.filter(|&neighbor| bisection.sides[neighbor]).map(
                    |neighbor| bisection.create_queue_entry(bisection.gains[neighbor], neighbor),
                ));
            }
        }
        bisection
    }

    /// Rebalances the sides, then runs passes until one lowers the cut by at most 0.05%.
    pub fn refine_cut(&mut self) {
        self.rebalance();
        for _ in 0..MAX_PASSES {
            let (excess, cut) = self.compute_score();
            self.run_fm_pass();
            if self.compute_score() >= (excess, cut - cut / 2000) {
                break;
            }
        }
    }

    /// Moves the nodes that reduce the excess load at the lowest cut cost, while any node does.
    fn rebalance(&mut self) {
        let get_priority = |bisection: &Self, node: usize| {
            let excess_reduction = bisection.compute_excess_reduction(node);
            (excess_reduction > 0.0)
                .then(|| (bisection.gains[node] as f64 / excess_reduction) as i64)
        };
        // Reducing one kind of excess load can make other nodes' moves beneficial.
        for _ in 0..3 {
            if self.compute_score().0 == 0.0 {
                return;
            }
            let mut queue =
                MoveQueue::from_iter((0..self.graph.node_count()).filter_map(|node| {
                    Some(self.create_queue_entry(get_priority(self, node)?, node))
                }));
            let mut moved = vec![false; self.graph.node_count()];
            while let Some((queued_priority, _, node)) =
                queue.pop().filter(|_| self.compute_score().0 > 0.0)
            {
                let node = node as usize;
                match get_priority(self, node).filter(|_| !moved[node]) {
                    Some(priority) if priority < queued_priority => {
                        queue.push(self.create_queue_entry(priority, node))
                    }
                    Some(_) => {
                        self.move_node(node);
                        moved[node] = true;
                        let neighbors =
                            self.adjacency.get_edges(node).iter().map(|edge| edge.target as usize);
                        queue.extend(neighbors.filter_map(|neighbor| {
                            Some(self.create_queue_entry(get_priority(self, neighbor)?, neighbor))
                        }));
                    }
                    None => {}
                }
            }
        }
    }

    /// Runs one Fiduccia-Mattheyses pass: moves the best node even at a negative gain, each node at
    /// most once, then rolls back to the best state.
    fn run_fm_pass(&mut self) {
        self.rng_key = fold_in(self.rng_key, 0);
        let node_count = self.graph.node_count();
        let mut queues = [MoveQueue::new(), MoveQueue::new()];
        for node in 0..node_count {
            let edges = self.adjacency.get_edges(node);
            if edges.is_empty()
                || edges.iter().any(|edge| self.sides[edge.target as usize] != self.sides[node])
            {
                queues[usize::from(self.sides[node])]
                    .push(self.create_queue_entry(self.gains[node], node));
            }
        }
        let max_unimproved_moves = (node_count / 50).clamp(24, 1000);
        let mut locked = vec![false; node_count];
        let mut moved = Vec::new();
        let mut best = self.compute_score();
        let mut best_move_count = 0;
        while moved.len() < best_move_count + max_unimproved_moves {
            let candidates = queues.each_mut().map(|queue| {
                while queue.peek().is_some_and(|&(gain, _, node)| {
                    locked[node as usize] || gain != self.gains[node as usize]
                }) {
                    queue.pop();
                }
                queue.peek().map(|entry| entry.2 as usize)
            });
            // A move may exceed the limits only if neither candidate stays within them, and the
            // next move must then reduce the excess.
            let is_allowed = |node: usize| {
                self.compute_excess_reduction(node) > 0.0
                    || self.compute_excess(self.compute_loads_after_move(node)) <= best.0
            };
            let Some(node) = candidates
                .into_iter()
                .flatten()
                .max_by_key(|&node| (is_allowed(node), self.gains[node]))
            else {
                break;
            };
            locked[node] = true;
            if !is_allowed(node) && self.compute_score().0 > best.0 {
                continue;
            }
            self.move_node(node);
            moved.push(node);
            for neighbor in self
                .adjacency
                .get_edges(node)
                .iter()
                .map(|edge| edge.target as usize)
                .filter(|&neighbor| !locked[neighbor])
            {
                queues[usize::from(self.sides[neighbor])]
                    .push(self.create_queue_entry(self.gains[neighbor], neighbor));
            }
            if self.compute_score() < best {
                (best, best_move_count) = (self.compute_score(), moved.len());
            }
        }
        for node in moved.drain(best_move_count..).rev() {
            self.move_node(node);
        }
    }
}
