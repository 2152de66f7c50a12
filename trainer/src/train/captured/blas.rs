//! Matrix products that a graph can capture: cuBLAS with a workspace of our own, or its emulation.
#![allow(unsafe_code)]

use std::ffi::c_int;

use anyhow::{Context, Result, ensure};
use bpb_gpu::runtime::{Address, Buffer, Device, Stream};
use half::bf16;
use libloading::os::unix::Library;

use crate::ops::Precision;
use crate::ops::native::Matrix as HostMatrix;

/// `cudaDataType`, `cublasComputeType_t` and `cublasGemmAlgo_t`.
const CUDA_R_32F: c_int = 0;
const CUDA_R_16BF: c_int = 14;
const CUBLAS_COMPUTE_32F: c_int = 68;
const CUBLAS_COMPUTE_32F_FAST_TF32: c_int = 77;
const CUBLAS_GEMM_DEFAULT: c_int = -1;

/// A row-major matrix of `f32` or `bf16` in device memory.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub address: Address,
    pub element_bytes: usize,
    /// In elements.
    pub stride: usize,
    pub is_transposed: bool,
}

impl Matrix {
    /// Returns the transposed view of the same memory.
    pub fn transpose(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    fn get_data_type(self) -> c_int {
        if self.element_bytes == 4 { CUDA_R_32F } else { CUDA_R_16BF }
    }

    fn get_element(self, row: usize, column: usize) -> *mut u8 {
        let (row, column) = if self.is_transposed { (column, row) } else { (row, column) };
        (self.address as usize + (row * self.stride + column) * self.element_bytes) as *mut u8
    }

    /// # Safety
    /// The matrix is in host memory, and has this shape.
    unsafe fn read(self, row_count: usize, column_count: usize) -> Vec<f32> {
        let read = |index| {
            let element = self.get_element(index / column_count, index % column_count);
            // SAFETY: the caller's contract.
            unsafe {
                if self.element_bytes == 4 {
                    *element.cast::<f32>()
                } else {
                    (*element.cast::<bf16>()).into()
                }
            }
        };
        (0..row_count * column_count).map(read).collect()
    }
}

/// `output = left · right`, or `output += left · right`. `left` is `row_count` by `depth`.
#[derive(Clone, Copy)]
pub struct Product {
    pub left: Matrix,
    pub right: Matrix,
    pub output: Matrix,
    pub row_count: usize,
    pub column_count: usize,
    pub depth: usize,
    pub accumulates: bool,
}

impl Product {
    /// # Safety
    /// The matrices are in host memory, and have these shapes.
    unsafe fn compute_on_host(self) {
        let Self { left, right, output, row_count, column_count, depth, accumulates } = self;
        // SAFETY: the caller's contract.
        unsafe {
            let left = left.read(row_count, depth);
            let right = right.read(depth, column_count);
            let mut values = match accumulates {
                true => output.read(row_count, column_count),
                false => vec![0.0; row_count * column_count],
            };
            HostMatrix::new(&left, depth)
                .multiply(
                    HostMatrix::new(&right, column_count),
                    &mut values,
                    column_count,
                    true,
                    Precision::F32,
                )
                .expect("a product in f32 cannot fail");
            for (index, value) in values.into_iter().enumerate() {
                let element = output.get_element(index / column_count, index % column_count);
                match output.element_bytes {
                    4 => *element.cast() = value,
                    _ => *element.cast() = bf16::from_f32(value),
                }
            }
        }
    }
}

type GemmEx = unsafe extern "C" fn(
    handle: usize,
    transposes_a: c_int,
    transposes_b: c_int,
    m: c_int,
    n: c_int,
    k: c_int,
    alpha: &f32,
    a: Address,
    a_type: c_int,
    a_stride: c_int,
    b: Address,
    b_type: c_int,
    b_stride: c_int,
    beta: &f32,
    c: Address,
    c_type: c_int,
    c_stride: c_int,
    compute_type: c_int,
    algorithm: c_int,
) -> c_int;

/// The cuBLAS that libtorch has loaded. Its handle lasts as long as the process.
struct Cublas {
    handle: usize,
    set_stream: unsafe extern "C" fn(handle: usize, stream: usize) -> c_int,
    set_workspace: unsafe extern "C" fn(handle: usize, Address, bytes: usize) -> c_int,
    gemm: GemmEx,
}

fn check(status: c_int) -> Result<()> {
    ensure!(status == 0, "cuBLAS fails with cublasStatus_t {status}");
    Ok(())
}

impl Cublas {
    fn new() -> Result<Self> {
        let library = Library::this();
        let mut handle = 0;
        // SAFETY: these are the types of `cublas_api.h`, and libtorch keeps the library loaded.
        unsafe {
            let create =
                library.get::<unsafe extern "C" fn(&mut usize) -> c_int>("cublasCreate_v2");
            check(create.context("this libtorch has not loaded cuBLAS")?(&mut handle))?;
            Ok(Self {
                handle,
                set_stream: *library.get("cublasSetStream_v2")?,
                set_workspace: *library.get("cublasSetWorkspace_v2")?,
                gemm: *library.get("cublasGemmEx")?,
            })
        }
    }
}

/// A product's bits depend only on its shape, its operands and the size of the workspace.
pub struct Blas {
    /// `None` for the emulator.
    cublas: Option<Cublas>,
    workspace: Buffer,
    precision: Precision,
}

impl Blas {
    /// Call it on the thread whose current GPU is `device`.
    pub fn new(device: &Device, precision: Precision, workspace_bytes: usize) -> Result<Self> {
        let cublas = device.cuda_ordinal().map(|_| Cublas::new()).transpose()?;
        Ok(Self { cublas, workspace: Buffer::new(device, workspace_bytes)?, precision })
    }

    /// # Safety
    /// The matrices have the product's shapes and outlive the work. No two products overlap in time.
    pub unsafe fn enqueue(&self, stream: &Stream, product: Product) -> Result<()> {
        let Some(cublas) = &self.cublas else {
            // SAFETY: the emulator's memory is the host's.
            return Ok(stream.emulate(move || unsafe { product.compute_on_host() })?);
        };
        let Product { left, right, output, row_count, column_count, depth, accumulates } = product;
        let is_tf32 = self.precision == Precision::Tf32;
        stream.count_launch();
        // SAFETY: the caller's contract. cuBLAS is column-major, so it computes the transpose.
        unsafe {
            check((cublas.set_stream)(cublas.handle, stream.handle()))?;
            // Setting the stream resets the workspace.
            check((cublas.set_workspace)(
                cublas.handle,
                self.workspace.address(),
                self.workspace.size_bytes(),
            ))?;
            check((cublas.gemm)(
                cublas.handle,
                right.is_transposed.into(),
                left.is_transposed.into(),
                column_count as c_int,
                row_count as c_int,
                depth as c_int,
                &1.0,
                right.address,
                right.get_data_type(),
                right.stride as c_int,
                left.address,
                left.get_data_type(),
                left.stride as c_int,
                &f32::from(accumulates),
                output.address,
                output.get_data_type(),
                output.stride as c_int,
                if is_tf32 { CUBLAS_COMPUTE_32F_FAST_TF32 } else { CUBLAS_COMPUTE_32F },
                CUBLAS_GEMM_DEFAULT,
            ))
        }
    }
}
