//! A model's input rows: the dataset's features, or structural features if it has none.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail};
use bpb_client::{Batch, Graph, convert_rows_to_f32};
use bpb_wire::{Column, ColumnId, Dtype, NodeId, NodeTypeId, Role};
use tch::{Kind, Tensor};

use crate::model::{FeatureSchema, GraphTypes};
use crate::ops::layout::{VALUE_BYTES, get_row_bytes};
use crate::ops::libtorch::FeatureView;
use crate::ops::native::{apply_dropout, fill_matrix};
use crate::ops::{Backend, Dropout};
use crate::torch::{Buffer, copy_to_device, stage_tensor, upload_slice, wrap_shared_as_tensor};

/// The number of structural features, which are derived from a node's degree.
pub const STRUCTURAL_WIDTH: usize = 16;

/// Returns the meaning of the features of `graph`.
pub fn read_feature_schema(graph: &Graph) -> FeatureSchema {
    let inputs = Vec::from_iter(graph.schema().node_types.iter().map(|node_type| {
        let features = node_type.columns.iter().find(|column| column.role == Role::Features);
        features.map(|column| column.inputs.clone())
    }));
    let l1_normalized = inputs.iter().any(Option::is_some)
        && graph.manifest().notes().contains_key("normalization");
    FeatureSchema { inputs, l1_normalized }
}

/// Returns the types of `graph`, or `None` if it is homogeneous.
pub fn read_graph_types(graph: &Graph) -> Option<GraphTypes> {
    let schema = graph.schema();
    let nodes = schema.iter_node_types().map(|(index, node_type)| {
        (node_type.name.clone(), Features::get_input_width(graph, index) as i64)
    });
    let edges =
        schema.edge_types.iter().map(|edges| (edges.source, edges.name.clone(), edges.destination));
    schema.is_heterogeneous().then(|| GraphTypes { nodes: nodes.collect(), edges: edges.collect() })
}

/// The stored feature column of one node type.
pub struct Features {
    /// The column's id.
    pub column_id: ColumnId,
    column: Column,
    node_type: NodeTypeId,
}

impl Features {
    /// Returns the features of `node_type`, or `None` if it has none.
    pub fn find(graph: &Graph, node_type: NodeTypeId) -> Option<Self> {
        let (column_id, column) = graph.schema().find_node_column(node_type, Role::Features)?;
        Some(Self { column_id, column: column.clone(), node_type })
    }

    /// Returns the width of a model's input rows for `node_type`, stored or structural.
    pub fn get_input_width(graph: &Graph, node_type: NodeTypeId) -> usize {
        Self::find(graph, node_type).map_or(STRUCTURAL_WIDTH, |features| features.width())
    }

    /// Returns the number of features.
    pub fn width(&self) -> usize {
        self.column.width
    }

    /// Returns whether a model reads the stored rows in place.
    fn is_zero_copy(&self, dropout_probability: f64) -> bool {
        self.column.dtype == Dtype::F32 && dropout_probability == 0.0
    }

    /// Returns the bytes that each node's input row takes besides the stored one.
    pub fn get_copy_bytes(&self, dropout_probability: f64) -> u64 {
        if self.is_zero_copy(dropout_probability) { 0 } else { get_row_bytes(self.width()) }
    }

    /// Returns the `[nodes, width]` rows in column `column_index` of `batch`, on the device of
    /// `backend`. On the CPU, `f32` rows stay in the batch's memory, and the tensor holds its lease.
    pub fn convert_batch(
        &self,
        batch: &Arc<Batch>,
        column_index: usize,
        dropout: Dropout,
        backend: &dyn Backend,
    ) -> Result<Tensor> {
        let nodes = batch.get_nodes(self.node_type);
        if backend.device().is_cuda() {
            let stored = upload_slice(batch.column::<u8>(column_index), backend.device())?;
            let rows = self.view_bytes(&stored)?.convert_to_f32(nodes.len())?;
            return backend.apply_dropout(&rows, dropout, nodes);
        }
        if self.is_zero_copy(dropout.probability) {
            // SAFETY: the tensor is a model's input, which no layer writes to: their in-place
            // operations apply only to their own results.
            return Ok(unsafe {
                wrap_shared_as_tensor(
                    batch.clone(),
                    |batch| batch.column(column_index),
                    self.width(),
                )
            });
        }
        self.convert_rows(batch.column(column_index), nodes, dropout)
    }

    /// Returns the stored rows in `bytes`, of which there is at least one, as a matrix of their dtype.
    fn view_bytes(&self, bytes: &Tensor) -> Result<FeatureView> {
        let kind = match self.column.dtype {
            Dtype::F32 => Kind::Float,
            Dtype::F16 => Kind::Half,
            Dtype::Bf16 => Kind::BFloat16,
            Dtype::I8 => Kind::Int8,
            dtype => {
                bail!("the features have dtype {}, expected f32, f16, bf16 or i8", dtype.name())
            }
        };
        let scaling = match &self.column.scaling {
            Some(scaling) => Some([
                upload_slice(&scaling.scale, bytes.device())?,
                upload_slice(&scaling.offset, bytes.device())?,
            ]),
            None => None,
        };
        Ok(FeatureView {
            table: bytes.f_view_dtype(kind)?.f_view([-1, self.width() as i64])?,
            scaling,
        })
    }

    /// Reads the `[nodes, width]` rows of `nodes` from `graph`, as `f32` on the CPU.
    pub fn read_rows(&self, graph: &Graph, nodes: &[NodeId]) -> Result<Tensor> {
        let byte_count = nodes.len() * self.column.row_bytes();
        let mut buffer = Buffer::new(byte_count.div_ceil(VALUE_BYTES as usize))?;
        let stored = &mut bytemuck::cast_slice_mut(&mut buffer)[..byte_count];
        graph.read_rows_into(self.column_id, nodes, stored)?;
        if self.is_zero_copy(0.0) {
            return Ok(buffer.into_tensor(self.width()));
        }
        self.convert_rows(stored, nodes, Dropout::default())
    }

    fn convert_rows(&self, stored: &[u8], nodes: &[NodeId], dropout: Dropout) -> Result<Tensor> {
        let row_bytes = self.column.row_bytes();
        create_rows(nodes, self.width(), dropout, |tile, output| {
            Ok(convert_rows_to_f32(
                &self.column,
                &stored[tile.start * row_bytes..tile.end * row_bytes],
                output,
            )?)
        })
    }
}

/// Returns a row for each of `nodes`, which `fill` writes one tile at a time, after `dropout`.
fn create_rows(
    nodes: &[NodeId],
    width: usize,
    dropout: Dropout,
    fill: impl Fn(Range<usize>, &mut [f32]) -> Result<()> + Sync,
) -> Result<Tensor> {
    let rows = fill_matrix(nodes.len(), width, |tile, output| {
        fill(tile.clone(), output)?;
        if dropout.probability > 0.0 {
            apply_dropout(output, &nodes[tile], dropout);
        }
        Ok(())
    })?;
    Ok(rows.into_tensor(width))
}

/// Returns the structural features of `nodes`, which have `degrees`, on `device`.
pub fn compute_structural_features(
    degrees: &[f32],
    nodes: &[NodeId],
    dropout: Dropout,
    device: tch::Device,
) -> Result<Tensor> {
    let rows = create_rows(nodes, STRUCTURAL_WIDTH, dropout, |tile, output| {
        for (row, &degree) in output.as_chunks_mut().0.iter_mut().zip(&degrees[tile]) {
            *row = encode_degree(degree);
        }
        Ok(())
    })?;
    Ok(if device.is_cuda() {
        copy_to_device(&stage_tensor(&rows, device)?, device)?.f_view_as(&rows)?
    } else {
        rows
    })
}

/// With `b = log2(1 + degree)`, returns `b / 8`, then `max(0, 1 - |min(b, 14) - k|)` for `k` from 0
/// to 14.
fn encode_degree(degree: f32) -> [f32; STRUCTURAL_WIDTH] {
    let bits = (1.0 + degree).log2();
    std::array::from_fn(|column| match column {
        0 => bits / 8.0,
        _ => (1.0 - (bits.min(STRUCTURAL_WIDTH as f32 - 2.0) - (column - 1) as f32).abs()).max(0.0),
    })
}
