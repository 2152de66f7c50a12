//! Layer-wise aggregation on the CPU, over tables that may spill to disk.
//!
//! The sums of a block of targets stay in memory while the messages pass by in row order. A node
//! may therefore have any number of neighbors, and a spilled table is read sequentially.

use std::ops::Range;

use anyhow::Result;
use bpb_sampling::AdjacencyLists;
use bpb_wire::NodeId;
use rayon::prelude::*;
use tch::Tensor;

use super::aggregate::{Aggregation, Aggregator, ReadFeatures, Relation, TableHalo};
use super::table::Table;
use super::{InferenceBudget, LayerNodeSet, Sink};
use crate::distributed::{HaloExchange, ProcessGroup};
use crate::ops::Adjacency;
use crate::ops::layout::{EDGE_BYTES, INDEX_BYTES, TARGET_BYTES, get_row_bytes};
use crate::ops::native::{Heads, Scores, acquire_core, aggregate_window, compute_edge_softmax};
use crate::torch::Buffer;

/// Without spilling, a larger block of targets only falls out of the processor's cache.
const IN_MEMORY_BLOCK_BYTES: u64 = 48 << 20;
/// The approximate number of edges in a tile, which is one request for neighbor lists.
const TILE_EDGES: f64 = (1 << 17) as f64;
const MIN_TILES_PER_THREAD: usize = 8;
/// A target of a block also has a cursor and a row index.
const BLOCK_TARGET_BYTES: u64 = TARGET_BYTES + 2 * INDEX_BYTES;

pub(super) struct HostAggregator<'a> {
    pub group: &'a ProcessGroup,
    pub budget: &'a mut InferenceBudget,
    /// The number of rows that pass through a layer's dense operations at a time.
    pub chunk_rows: usize,
}

/// Consecutive targets whose sums are in memory together.
struct Block<'a> {
    nodes: &'a [NodeId],
    /// Their row indices in the tables of their type.
    input_rows: &'a [u32],
    /// Ranges of `nodes`, each of which one thread processes.
    tiles: Vec<Range<usize>>,
}

/// The edges of one type into a tile.
struct TileEdges {
    adjacency: Adjacency,
    /// With attention: the weight of each edge and head.
    attention_weights: Option<Vec<f32>>,
    /// Each target's first edge that has not been summed.
    cursors: Vec<u32>,
}

/// Fills in the rows of `table` that other ranks have computed, one bounded round at a time.
pub(super) fn exchange_table_halo(
    group: &ProcessGroup,
    halo: &TableHalo,
    table: &mut Table,
    window_bytes: u64,
) -> Result<()> {
    let width = table.width;
    let mut exchange = HaloExchange::start(group, None, halo, width);
    let mut receives = halo.receives.iter().peekable();
    for (round, sends) in halo.sends.iter().enumerate() {
        for transfer in sends {
            let mut rows = Buffer::new(transfer.row_count * width)?;
            table.gather_rows(&transfer.rows, window_bytes, &mut rows, width)?;
            exchange.enqueue(transfer, rows.into_tensor(width));
        }
        exchange.flush(Some(round))?;
        while let Some(transfer) = receives.next_if(|transfer| transfer.round == round) {
            table.write_tensor(&transfer.rows, &exchange.receive(transfer)?)?;
        }
    }
    Ok(())
}

impl HostAggregator<'_> {
    /// Writes the sums of `relation` to `columns` of `joined`, which has a row for each target.
    fn aggregate_relation(
        &self,
        relation: &Relation<'_, Table>,
        block: &Block<'_>,
        joined: &mut [f32],
        columns: Range<usize>,
    ) -> Result<()> {
        let scores = relation.scores.as_ref().map(|tables| {
            let [source, target] = [tables.source, tables.target]
                .map(|table| table.as_rows().expect("scores stay in memory"));
            Scores {
                source: source.select_columns(0..tables.head_count),
                target: target.select_columns(target.width - tables.head_count..target.width),
                target_indices: None,
            }
        });
        let reader = relation.edges;
        let read_tile = |lists: &mut AdjacencyLists, tile: &Range<usize>| {
            reader.read_neighbors(&block.nodes[tile.clone()], lists)?;
            let _core = acquire_core();
            let target_rows = &block.input_rows[tile.clone()];
            let adjacency = reader.build_adjacency(lists, target_rows);
            let mut attention_weights = None;
            if let Some(scores) = scores {
                let weights =
                    attention_weights
                        .insert(vec![0.0; adjacency.sources().len() * scores.source.width]);
                let scores = Scores { target_indices: Some(target_rows), ..scores };
                compute_edge_softmax(&adjacency, 0..tile.len(), scores, weights, None)?;
            }
            Ok(TileEdges {
                cursors: adjacency.offsets()[..tile.len()].into(),
                attention_weights,
                adjacency,
            })
        };
        let mut tiles = block
            .tiles
            .par_iter()
            .map_init(AdjacencyLists::default, read_tile)
            .collect::<Result<Vec<_>>>()?;

        let width = joined.len() / block.nodes.len();
        let heads = Heads::split(columns.len(), scores.map_or(1, |scores| scores.source.width));
        let mut remaining = joined;
        let mut outputs = Vec::from_iter(block.tiles.iter().map(|tile| {
            let rows =
                remaining.split_off_mut(..tile.len() * width).expect("each target has a row");
            &mut rows[columns.start..]
        }));
        outputs.par_iter_mut().for_each(|output| {
            for row in output.chunks_mut(width) {
                row[..columns.len()].fill(0.0);
            }
        });
        let (edges, mut cursors): (Vec<_>, Vec<_>) = tiles
            .iter_mut()
            .map(|tile| {
                let weights = tile.attention_weights.as_deref().unwrap_or(tile.adjacency.weights());
                ((&tile.adjacency, weights), &mut tile.cursors)
            })
            .unzip();
        let source_rows =
            edges.iter().flat_map(|(adjacency, _)| adjacency.sources().iter().copied());
        relation.messages.scan_rows(source_rows, self.budget.get_window_bytes(), |window, _| {
            let tiles = (&edges, &mut cursors, &mut outputs).into_par_iter().with_max_len(1);
            tiles.for_each(|(&(adjacency, weights), cursors, output)| {
                let _core = acquire_core();
                aggregate_window(
                    adjacency,
                    weights,
                    cursors,
                    window,
                    heads,
                    output.chunks_mut(width),
                );
            });
            Ok(())
        })
    }
}

impl Aggregator for HostAggregator<'_> {
    type Table = Table;

    fn create_table(&mut self, row_count: usize, width: usize, is_resident: bool) -> Result<Table> {
        if is_resident {
            Table::new(row_count, width, None)
        } else {
            self.budget.create_table(row_count, width)
        }
    }

    fn release_table(&mut self, table: Table, is_resident: bool) {
        if !is_resident {
            self.budget.release_table(table);
        }
        // The memory of a large block must not count against the next layer's tables.
        self.budget.release_idle_buffers();
    }

    fn write_rows(table: &mut Table, rows: &[u32], values: &Tensor) -> Result<()> {
        table.write_tensor(rows, values)
    }

    fn exchange_halo(&self, halo: &TableHalo, table: &mut Table) -> Result<()> {
        exchange_table_halo(self.group, halo, table, self.budget.get_window_bytes())
    }

    fn read_features(
        &self,
        nodes: &LayerNodeSet,
        read: ReadFeatures<'_>,
        sink: Sink<'_>,
    ) -> Result<()> {
        for start in (0..nodes.len()).step_by(self.chunk_rows) {
            let rows = start..nodes.len().min(start + self.chunk_rows);
            let chunk = nodes.list_nodes(rows.clone());
            sink(&chunk, read(rows, &chunk)?)?;
        }
        Ok(())
    }

    fn aggregate(&self, aggregation: &Aggregation<'_, Table>, sink: Sink<'_>) -> Result<()> {
        let &Aggregation { layer, targets, target_inputs, ref relations, root } = aggregation;
        let width = layer.joined_width();
        let head_count =
            relations.iter().find_map(|relation| Some(relation.scores.as_ref()?.head_count));
        let target_bytes = (get_row_bytes(width) + BLOCK_TARGET_BYTES) as f64;
        let edge_bytes = (EDGE_BYTES + get_row_bytes(head_count.unwrap_or(0))) as f64;
        let mut block_bytes = self.budget.get_free_bytes();
        if relations.iter().all(|relation| relation.messages.as_rows().is_some()) {
            block_bytes = block_bytes.min(IN_MEMORY_BLOCK_BYTES);
        }
        // A target may get a self-loop.
        let get_bytes = |degree| target_bytes + (degree + 1.0) * edge_bytes;
        for rows in targets.split_rows(0..targets.len(), block_bytes as f64, get_bytes) {
            let nodes = &targets.list_nodes(rows.clone());
            let max_tile_rows =
                nodes.len().div_ceil(MIN_TILES_PER_THREAD * rayon::current_num_threads());
            let tiles = targets.split_rows(rows.clone(), TILE_EDGES, |degree| {
                degree.max(TILE_EDGES / max_tile_rows as f64)
            });
            let tiles = tiles.map(|tile| tile.start - rows.start..tile.end - rows.start).collect();
            let block = Block { nodes, input_rows: &target_inputs.get_rows(nodes), tiles };
            let mut joined = Buffer::new(nodes.len() * width)?;
            let mut column = 0;
            for relation in relations {
                let columns = column..column + relation.messages.width;
                column = columns.end;
                self.aggregate_relation(relation, &block, &mut joined, columns)?;
            }
            if let Some(root) = root {
                root.gather_rows(
                    block.input_rows,
                    self.budget.get_window_bytes(),
                    &mut joined[column..],
                    width,
                )?;
            }
            let chunks = joined.into_tensor(width).f_split(self.chunk_rows as i64, 0)?;
            for (nodes, joined) in nodes.chunks(self.chunk_rows).zip(chunks) {
                sink(nodes, joined)?;
            }
        }
        Ok(())
    }
}
