//! Layer-wise aggregation on a device that has memory for two layers' tables, in a single process.
//! The host only reads features and normalizes edges.

use std::ops::Range;

use anyhow::Result;
use bpb_sampling::AdjacencyLists;
use bpb_wire::NodeId;
use rayon::prelude::*;
use tch::{Kind, Tensor};

use super::aggregate::{Aggregation, Aggregator, ReadFeatures, Relation, TableHalo};
use super::{LayerNodeSet, Sink};
use crate::ops::layout::{EDGE_BYTES, get_row_bytes};
use crate::ops::libtorch::aggregate_with_attention;
use crate::ops::{Adjacency, Backend};
use crate::torch::{copy_to_device, stage_tensor, upload_indices};

/// The approximate device memory of a tile's rows and edges, and the copies that exist at once.
const TILE_BYTES: u64 = 16 << 20;
const TILE_COPIES: u64 = 16;

pub(super) struct DeviceAggregator<'a> {
    pub backend: &'a dyn Backend,
    /// The width of the widest row of any layer.
    pub max_width: usize,
    /// The number of attention heads, or 0.
    pub head_count: usize,
}

impl DeviceAggregator<'_> {
    fn get_edge_bytes(&self) -> u64 {
        EDGE_BYTES + get_row_bytes(self.head_count)
    }

    /// Returns the device memory besides the tables, if no node has more than `max_degree` edges.
    pub fn estimate_scratch_bytes(&self, max_degree: u64) -> u64 {
        TILE_COPIES * TILE_BYTES.max(max_degree * self.get_edge_bytes())
    }

    /// Calls `prepare` on each tile of `nodes` in parallel, and `consume` on the results in order.
    fn process_tiles<T: Send>(
        &self,
        nodes: &LayerNodeSet,
        edge_bytes: u64,
        prepare: impl Fn(&mut AdjacencyLists, Range<usize>, &[NodeId]) -> Result<T> + Sync,
        mut consume: impl FnMut(&[NodeId], T) -> Result<()>,
    ) -> Result<()> {
        let get_bytes = |degree| get_row_bytes(self.max_width) as f64 + edge_bytes as f64 * degree;
        let tiles = Vec::from_iter(nodes.split_rows(0..nodes.len(), TILE_BYTES as f64, get_bytes));
        let mut lists = vec![AdjacencyLists::default(); rayon::current_num_threads()];
        for tiles in tiles.chunks(lists.len()) {
            let prepared = tiles.par_iter().zip(&mut lists).map(|(rows, lists)| {
                let tile_nodes = nodes.list_nodes(rows.clone());
                Ok((prepare(lists, rows.clone(), &tile_nodes)?, tile_nodes))
            });
            for (prepared, tile_nodes) in prepared.collect::<Result<Vec<_>>>()? {
                consume(&tile_nodes, prepared)?;
            }
        }
        Ok(())
    }

    /// Returns the sums of `relation` over `adjacency`, whose targets have `target_rows`, followed
    /// by `root`.
    fn aggregate_relation(
        &self,
        relation: &Relation<'_, Tensor>,
        adjacency: &Adjacency,
        target_rows: &Tensor,
        root: Option<&Tensor>,
    ) -> Result<Tensor> {
        let Some(scores) = relation.scores.as_ref().filter(|_| !adjacency.sources().is_empty())
        else {
            return self.backend.aggregate(adjacency, relation.messages, None, root);
        };
        let head_count = scores.head_count as i64;
        let source_scores = scores.source.f_narrow(1, 0, head_count)?;
        let target_scores =
            scores.target.f_narrow(1, -head_count, head_count)?.f_index_select(0, target_rows)?;
        let sums =
            aggregate_with_attention(adjacency, &source_scores, &target_scores, relation.messages)?;
        Ok(match root {
            Some(root) => Tensor::f_cat(&[&sums, root], 1)?,
            None => sums,
        })
    }
}

impl Aggregator for DeviceAggregator<'_> {
    type Table = Tensor;

    fn create_table(&mut self, row_count: usize, width: usize, _: bool) -> Result<Tensor> {
        Ok(Tensor::f_empty([row_count as i64, width as i64], (Kind::Float, self.backend.device()))?)
    }

    fn release_table(&mut self, _: Tensor, _: bool) {}

    fn write_rows(table: &mut Tensor, rows: &[u32], values: &Tensor) -> Result<()> {
        // In a single process, a layer's targets are exactly the next layer's sources.
        assert_eq!((rows[rows.len() - 1] - rows[0]) as usize, rows.len() - 1);
        Ok(table.f_narrow(0, rows[0].into(), rows.len() as i64)?.f_copy_(values)?)
    }

    fn exchange_halo(&self, _: &TableHalo, _: &mut Tensor) -> Result<()> {
        anyhow::bail!("layer-wise inference on several ranks needs the native CPU backend")
    }

    fn read_features(
        &self,
        nodes: &LayerNodeSet,
        read: ReadFeatures<'_>,
        sink: Sink<'_>,
    ) -> Result<()> {
        let device = self.backend.device();
        let prepare = |_: &mut AdjacencyLists, rows, nodes: &[NodeId]| {
            stage_tensor(&read(rows, nodes)?, device)
        };
        self.process_tiles(nodes, 0, prepare, |nodes, values| {
            sink(nodes, copy_to_device(&values, device)?.f_view([nodes.len() as i64, -1])?)
        })
    }

    fn aggregate(&self, aggregation: &Aggregation<'_, Tensor>, sink: Sink<'_>) -> Result<()> {
        let &Aggregation { targets, target_inputs, ref relations, root, .. } = aggregation;
        let device = self.backend.device();
        let readers = Vec::from_iter(relations.iter().map(|relation| relation.edges));
        let prepare = |lists: &mut AdjacencyLists, _, nodes: &[NodeId]| {
            let target_rows = target_inputs.get_rows(nodes);
            let mut adjacencies = Vec::new();
            for reader in &readers {
                reader.read_neighbors(nodes, lists)?;
                adjacencies
                    .push_mut(reader.build_adjacency(lists, &target_rows))
                    .prepare_upload(device)?;
            }
            Ok((adjacencies, target_rows))
        };
        self.process_tiles(
            targets,
            self.get_edge_bytes(),
            prepare,
            |nodes, (adjacencies, target_rows)| {
                let target_rows = upload_indices(&target_rows, device)?;
                let mut root =
                    root.map(|table| table.f_index_select(0, &target_rows)).transpose()?;
                let mut blocks = Vec::new();
                for (relation, adjacency) in relations.iter().zip(&adjacencies) {
                    // The kernel appends the root to the last sums, which saves a copy if they are the only ones.
                    let root = root.take_if(|_| blocks.len() + 1 == relations.len());
                    blocks.push(self.aggregate_relation(
                        relation,
                        adjacency,
                        &target_rows,
                        root.as_ref(),
                    )?);
                }
                blocks.extend(root);
                sink(
                    nodes,
                    if blocks.len() == 1 { blocks.remove(0) } else { Tensor::f_cat(&blocks, 1)? },
                )
            },
        )
    }
}
