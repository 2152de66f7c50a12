//! The native CPU backend: Rust kernels that process one cache-sized tile of rows at a time.

mod activation;
mod aggregate;
mod attention;
mod kernels;
mod linear;
mod matrix;
mod softmax;
mod static_attention;
mod threads;
mod tiles;

use anyhow::Result;
use bpb_wire::NodeId;
use tch::{Device, Tensor};

pub use aggregate::aggregate_window;
pub use kernels::{Heads, Rows, apply_dropout};
pub use matrix::Matrix;
pub use softmax::{Scores, compute_edge_softmax};
pub use threads::{acquire_core, init_compute_threads};
pub use tiles::fill_matrix;

use super::{
    Activation, Adjacency, Attention, AttentionInput, AttentionOutput, Backend, BackendKind,
    Dropout, Linear, MemoryModel, Precision,
};

pub(super) struct NativeBackend {
    pub precision: Precision,
}

#[allow(unsafe_code)]
impl Backend for NativeBackend {
    fn kind(&self) -> BackendKind {
        BackendKind::NativeCpu
    }

    fn device(&self) -> Device {
        Device::Cpu
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn get_memory_model(&self) -> MemoryModel {
        MemoryModel {
            copy_count: 1,
            partial_sum_count: tiles::get_max_partial_sum_count() as u64,
            scratch_row_count: (rayon::current_num_threads() * tiles::MAX_TILE_ROWS) as u64,
            has_edge_scratch: false,
        }
    }

    fn apply_linear(&self, linear: &Linear<'_>, input: &Tensor) -> Result<Tensor> {
        linear::forward(linear, input, self.precision)
    }

    fn apply_attention(&self, attention: &Attention<'_>, values: &Tensor) -> Result<Tensor> {
        attention::forward(attention, values)
    }

    fn apply_activation(&self, activation: &Activation<'_>, input: &Tensor) -> Result<Tensor> {
        activation::forward(activation, input)
    }

    fn apply_dropout(
        &self,
        input: &Tensor,
        dropout: Dropout,
        node_ids: &[NodeId],
    ) -> Result<Tensor> {
        if dropout.probability == 0.0 {
            return Ok(input.shallow_clone());
        }
        // SAFETY: this kernel writes only to buffers that it allocates.
        let Rows { values, width, .. } = unsafe { Rows::from_tensor(input) };
        let output = fill_matrix(node_ids.len(), width, |tile, output| {
            output.copy_from_slice(&values[tile.start * width..tile.end * width]);
            apply_dropout(output, &node_ids[tile], dropout);
            Ok(())
        })?;
        Ok(output.into_tensor(width))
    }

    fn aggregate(
        &self,
        adjacency: &Adjacency,
        table: &Tensor,
        initial: Option<&Tensor>,
        root: Option<&Tensor>,
    ) -> Result<Tensor> {
        // SAFETY: this kernel writes only to buffers that it allocates.
        let view_rows = |tensor| unsafe { Rows::from_tensor(tensor) };
        let table = view_rows(table);
        let initial = initial.map(view_rows);
        let root = root.map(view_rows);
        let width = table.width + root.map_or(0, |rows| rows.width);
        let output = fill_matrix(adjacency.row_count(), width, |tile, output| {
            aggregate::aggregate_tile(adjacency, tile, table, initial, root, output);
            Ok(())
        })?;
        Ok(output.into_tensor(width))
    }

    fn apply_static_attention(&self, input: &AttentionInput<'_>) -> Result<AttentionOutput> {
        static_attention::compute_sums(input)
    }
}
