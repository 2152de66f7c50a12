//! The interface between the layer-wise driver and the memory that holds its tables.

use std::ops::Range;

use anyhow::Result;
use bpb_sampling::AdjacencyLists;
use bpb_wire::{EdgeTypeId, NodeId};
use tch::Tensor;

use super::{LayerNodeSet, Sink, Topology};
use crate::distributed::HaloPlan;
use crate::model::{AdjacencyBuilder, Layer};
use crate::ops::Adjacency;

/// A halo exchange whose rows are identified by their indices in a table.
pub(super) type TableHalo = HaloPlan<Vec<u32>, Vec<u32>>;

/// Returns the input rows, on the CPU, of some nodes with the given row indices.
pub(super) type ReadFeatures<'a> = &'a (dyn Fn(Range<usize>, &[NodeId]) -> Result<Tensor> + Sync);

/// Stores tables with one row for each node of a [`LayerNodeSet`], and aggregates over them. The
/// rows that its methods give to a sink are on the model's device.
pub(super) trait Aggregator {
    type Table;

    /// Creates a table. If `is_resident`, it stays in memory, which was reserved for it.
    fn create_table(
        &mut self,
        row_count: usize,
        width: usize,
        is_resident: bool,
    ) -> Result<Self::Table>;

    /// Drops a table that was created with `is_resident`.
    fn release_table(&mut self, table: Self::Table, is_resident: bool);

    /// Writes row `i` of `values` to row `rows[i]` of `table`.
    fn write_rows(table: &mut Self::Table, rows: &[u32], values: &Tensor) -> Result<()>;

    /// Fills in the rows of `table` that other ranks have computed.
    fn exchange_halo(&self, halo: &TableHalo, table: &mut Self::Table) -> Result<()>;

    /// Gives `sink` the input rows of each chunk of `nodes`, in order.
    fn read_features(
        &self,
        nodes: &LayerNodeSet,
        read: ReadFeatures<'_>,
        sink: Sink<'_>,
    ) -> Result<()>;

    /// Gives `sink` the rows that [`Layer::update_from_sums`] takes, for each chunk of the targets
    /// in order.
    fn aggregate(&self, aggregation: &Aggregation<'_, Self::Table>, sink: Sink<'_>) -> Result<()>;
}

/// The inputs of one layer for one node type.
pub(super) struct Aggregation<'a, Table> {
    pub layer: &'a Layer,
    /// The nodes to compute.
    pub targets: &'a LayerNodeSet,
    /// The superset of them that has rows in `root` and in the target scores.
    pub target_inputs: &'a LayerNodeSet,
    /// One for each convolution of `layer`.
    pub relations: Vec<Relation<'a, Table>>,
    pub root: Option<&'a Table>,
}

/// The inputs of one convolution.
pub(super) struct Relation<'a, Table> {
    pub edges: AdjacencyReader<'a>,
    pub messages: &'a Table,
    pub scores: Option<ScoreTables<'a, Table>>,
}

/// The sources' scores are the first `head_count` columns of `source`, and the targets' scores the
/// last ones of `target`.
pub(super) struct ScoreTables<'a, Table> {
    pub source: &'a Table,
    pub target: &'a Table,
    pub head_count: usize,
}

/// Reads the normalized edges of one type, on any thread.
#[derive(Clone, Copy)]
pub(super) struct AdjacencyReader<'a> {
    pub topology: &'a Topology,
    pub edge_type: EdgeTypeId,
    /// The nodes whose row indices the edges' sources are.
    pub sources: &'a LayerNodeSet,
    pub builder: AdjacencyBuilder<'a>,
}

impl AdjacencyReader<'_> {
    /// Replaces `lists` by the neighbors of `nodes`.
    pub fn read_neighbors(&self, nodes: &[NodeId], lists: &mut AdjacencyLists) -> Result<()> {
        self.topology.read_neighbors(self.edge_type, nodes, lists)
    }

    /// Returns the adjacency of `lists`, with sorted sources. Their nodes have `target_rows`.
    pub fn build_adjacency(&self, lists: &AdjacencyLists, target_rows: &[u32]) -> Adjacency {
        let mut adjacency =
            Adjacency::with_capacity(target_rows.len(), lists.neighbors.len() + target_rows.len());
        let mut sources = Vec::new();
        for (list, &target) in lists.iter().zip(target_rows) {
            sources.clear();
            sources.extend(list.iter().map(|&node| self.sources.get_row(node)));
            // Edges with times are stored in the order of their times.
            sources.sort_unstable();
            self.builder.with_sorted_sources().push_row(&mut adjacency, target, &sources);
        }
        adjacency
    }
}
