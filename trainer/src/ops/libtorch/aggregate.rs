//! The sparse-dense product on a device, in one kernel that reads rows in their stored dtype.
//! One thread computes each sum in the order of its edges, so results are deterministic.
#![allow(unsafe_code)]

use anyhow::{Result, bail};
use bpb_gpu::runtime::Address;
use bytemuck::{Pod, Zeroable};
use tch::{Device, Kind, Tensor};

use crate::ops::Adjacency;
use crate::torch::{PROGRAM, get_address, launch_kernel};

/// The number of values that a thread loads at once, if the widths and addresses allow it.
pub const VECTOR_LANES: i64 = 4;

/// Asserts that a kernel's argument struct has the word count that its C++ source asserts too.
macro_rules! kernel_arguments {
    ($name:ident, $word_count:literal) => {
        const _: () = assert!(size_of::<$name>() == $word_count * size_of::<u64>());

        impl AsRef<[u64]> for $name {
            fn as_ref(&self) -> &[u64] {
                bytemuck::cast_slice(std::slice::from_ref(self))
            }
        }
    };
}
pub(super) use kernel_arguments;

bpb_gpu::kernels! { PROGRAM: AGGREGATE = bpb_spmm(Arguments); }

/// Mirrors `Spmm` in `kernels/sum.cpp`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arguments {
    item_count: u64,
    width: u64,
    lane_count: u64,
    dtype: u64,
    table_stride: u64,
    table: Address,
    scale: Address,
    offset: Address,
    offsets: Address,
    sources: Address,
    weights: Address,
    initial_row_count: u64,
    initial_stride: u64,
    initial: Address,
    output_stride: u64,
    output: Address,
}
kernel_arguments!(Arguments, 16);

/// The first rows of an adjacency on a device.
pub struct DeviceCsr {
    /// Each row's first edge. The storage also has the end of the last row.
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    /// Every source is below this bound.
    source_bound: usize,
}

impl DeviceCsr {
    /// Returns the first `row_count` rows of `adjacency` on `device`.
    pub fn new(adjacency: &Adjacency, row_count: usize, device: Device) -> Result<Self> {
        let edge_count = adjacency.get_edge_range(0..row_count).len();
        let source_bound = adjacency.get_source_bound(row_count);
        assert!(edge_count.max(source_bound) <= i32::MAX as usize, "the kernel's indices are i32");
        let [offsets, sources, weights] = adjacency.upload(device)?;
        Ok(Self {
            offsets: offsets.f_narrow(0, 0, row_count as i64)?,
            sources: sources.f_narrow(0, 0, edge_count as i64)?,
            weights: weights.f_narrow(0, 0, edge_count as i64)?,
            source_bound,
        })
    }

    /// Returns the index of each row's first edge.
    pub fn offsets(&self) -> &Tensor {
        &self.offsets
    }

    /// Returns the source of each edge.
    pub fn sources(&self) -> &Tensor {
        &self.sources
    }

    /// Returns the same edges with other `weights`.
    pub fn with_weights(&self, weights: &Tensor) -> Self {
        assert!(weights.is_contiguous() && weights.size() == self.weights.size());
        assert!(weights.kind() == Kind::Float && weights.device() == self.weights.device());
        Self {
            offsets: self.offsets.shallow_clone(),
            sources: self.sources.shallow_clone(),
            weights: weights.shallow_clone(),
            source_bound: self.source_bound,
        }
    }
}

/// A matrix of finite `f32`, `f16`, `bf16` or `i8` values that kernels read as `f32`.
pub struct FeatureView {
    /// The stored rows.
    pub table: Tensor,
    /// For `i8`: the scale and the offset of each column.
    pub scaling: Option<[Tensor; 2]>,
}

/// Returns the row stride of `matrix`, whose column stride must be 1.
fn get_row_stride(matrix: &Tensor) -> Result<i64> {
    let (row_count, width) = matrix.size2()?;
    let (row_stride, column_stride) = matrix.stride2()?;
    assert!(column_stride == 1 || width == 1 || row_count == 0);
    Ok(row_stride)
}

impl FeatureView {
    /// Returns a view of `table` without scaling.
    pub fn new(table: &Tensor) -> Self {
        Self { table: table.shallow_clone(), scaling: None }
    }

    fn allocate_output(&self, row_count: usize, width: i64) -> Result<Tensor> {
        Ok(Tensor::f_empty([row_count as i64, width], (Kind::Float, self.table.device()))?)
    }

    /// Fills `output` with `csr · table`, or without `csr` with the first rows of the table, and
    /// adds `initial` to its first rows.
    ///
    /// # Panics
    /// Panics if a source is not a row of the table, or if the shapes or the devices differ.
    pub(super) fn aggregate_into(
        &self,
        output: &Tensor,
        csr: Option<&DeviceCsr>,
        initial: Option<&Tensor>,
    ) -> Result<()> {
        let Self { table, scaling } = self;
        let (row_count, width) = output.size2()?;
        let (table_row_count, table_width) = table.size2()?;
        assert_eq!(width, table_width);
        assert!(row_count <= csr.map_or(Ok(table_row_count), |csr| csr.offsets.size1())?);
        let source_bound = csr.map_or(0, |csr| csr.source_bound as i64);
        assert!(
            source_bound <= table_row_count,
            "an edge has source {}, but the table has {table_row_count} rows",
            source_bound - 1
        );
        for tensor in [output].into_iter().chain(initial).chain(scaling.iter().flatten()) {
            assert!(tensor.kind() == Kind::Float && tensor.device() == table.device());
            assert_eq!(tensor.size().last(), Some(&width));
        }
        let dtype = match table.kind() {
            Kind::Float => 0,
            Kind::Half => 1,
            Kind::BFloat16 => 2,
            Kind::Int8 => 3,
            kind => bail!("cannot aggregate rows of dtype {kind:?}, expected f32, f16, bf16 or i8"),
        };
        let mut lane_count = if width % VECTOR_LANES == 0 { VECTOR_LANES } else { 1 };
        for matrix in [table, output].into_iter().chain(initial) {
            let vector_bytes = VECTOR_LANES as u64 * matrix.kind().elt_size_in_bytes() as u64;
            if get_row_stride(matrix)? % VECTOR_LANES != 0
                || get_address(matrix) % vector_bytes != 0
            {
                lane_count = 1;
            }
        }
        let arguments = Arguments {
            item_count: (row_count * width / lane_count) as u64,
            width: width as u64,
            lane_count: lane_count as u64,
            dtype,
            table_stride: get_row_stride(table)? as u64,
            table: get_address(table),
            scale: get_address(scaling.as_ref().map(|[scale, _]| scale)),
            offset: get_address(scaling.as_ref().map(|[_, offset]| offset)),
            offsets: get_address(csr.map(|csr| &csr.offsets)),
            sources: get_address(csr.map(|csr| &csr.sources)),
            weights: get_address(csr.map(|csr| &csr.weights)),
            initial_row_count: initial.map_or(0, |initial| initial.size()[0] as u64),
            initial_stride: initial.map_or(Ok(0), get_row_stride)? as u64,
            initial: get_address(initial),
            output_stride: get_row_stride(output)? as u64,
            output: get_address(output),
        };
        // SAFETY: each item is `lane_count` values of `output`. The shapes, the dtypes and the
        // largest source were checked above.
        unsafe { launch_kernel(&AGGREGATE, output.device(), arguments) }
    }

    /// Returns the first `row_count` rows as `f32`.
    pub fn convert_to_f32(&self, row_count: usize) -> Result<Tensor> {
        if self.table.kind() == Kind::Float && self.scaling.is_none() {
            return Ok(self.table.f_narrow(0, 0, row_count as i64)?);
        }
        let output = self.allocate_output(row_count, self.table.size2()?.1)?;
        self.aggregate_into(&output, None, None)?;
        Ok(output)
    }

    /// Returns the first `row_count` rows of `[initial + adjacency · table | root]`.
    pub(super) fn aggregate_concat(
        &self,
        adjacency: &Adjacency,
        row_count: usize,
        initial: Option<&Tensor>,
        root: Option<&Self>,
    ) -> Result<Tensor> {
        let width = self.table.size2()?.1;
        let root_width = root.map_or(0, |root| root.table.size()[1]);
        let output = self.allocate_output(row_count, width + root_width)?;
        let csr = DeviceCsr::new(adjacency, row_count, self.table.device())?;
        self.aggregate_into(&output.f_narrow(1, 0, width)?, Some(&csr), initial)?;
        if let Some(root) = root {
            root.aggregate_into(&output.f_narrow(1, width, root_width)?, None, None)?;
        }
        Ok(output)
    }
}
