//! Exports the batches that `bpb_gpu` builds on a device, with PyG's attribute names and dtypes.
#![allow(unsafe_code)]

use std::sync::{Arc, Weak};

use bpb_client::{BatchOptions, Error, Graph, Plan, Result};
use bpb_engine::UserId;
use bpb_gpu::runtime::{Address, Device, MemoryPool, Stream};
use bpb_gpu::{
    CacheOptions, CostEstimator, DeviceBatch, Format, GraphCache, LoaderConfig, WorkloadProfiler,
};
use bpb_wire::{BatchShape, BatchSpec, Dtype, EdgeTypeId, NodeTypeId};
use bytemuck::Pod;
use bytesize::ByteSize;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::attributes::{BatchAttributes, list_edge_attributes};
use crate::dlpack::{DataType, DeviceArray};
use crate::ids;

/// Maximum fraction of the free device memory that the default cache uses. The rest is for the
/// model.
const DEFAULT_CACHE_FRACTION: f64 = 0.5;

/// The device settings that `bpb_gnn.NeighborLoader` passes. Field names are dictionary keys.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct DeviceSettings {
    /// The CUDA device index, or `None` for the emulator.
    cuda_ordinal: Option<usize>,
    /// The `device_cache` argument, a size or "auto", if the user passed it.
    pub cache_size: Option<String>,
}

struct SharedCache {
    /// The lookup key: the cache's options with `device_bytes` set to 0.
    options: CacheOptions,
    has_default_size: bool,
    cache: Weak<GraphCache>,
}

/// The device caches of one graph. Without sharing, each loader would allocate half of the memory
/// that the previous one left free.
#[derive(Default)]
pub struct SharedCaches(Mutex<Vec<SharedCache>>);

impl SharedCaches {
    /// Returns an existing cache of the same data if it holds all of that data within `size_bytes`,
    /// or if neither it nor this request has an explicit size. Otherwise it builds a new cache.
    fn get_or_build(
        &self,
        device: &Device,
        profiler: &WorkloadProfiler<'_>,
        options: CacheOptions,
        size_bytes: Option<u64>,
    ) -> Result<Arc<GraphCache>> {
        let key = CacheOptions { device_bytes: 0, ..options.clone() };
        let mut entries = self.0.lock();
        entries.retain(|entry| entry.cache.strong_count() > 0);
        for entry in entries.iter().filter(|entry| entry.options == key) {
            let Some(cache) = entry.cache.upgrade() else { continue };
            let fits = size_bytes.is_none_or(|size_bytes| cache.device_bytes() <= size_bytes);
            let is_suitable = (cache.is_all_on_device() && fits)
                || (entry.has_default_size && size_bytes.is_none());
            if is_suitable && cache.device().cuda_ordinal() == device.cuda_ordinal() {
                return Ok(cache);
            }
        }
        let cache = Arc::new(GraphCache::new(device, profiler, &options)?);
        entries.push(SharedCache {
            options: key,
            has_default_size: size_bytes.is_none(),
            cache: Arc::downgrade(&cache),
        });
        Ok(cache)
    }
}

/// The device state that all epochs of one loader share.
pub struct DevicePipeline {
    /// The configuration of each epoch's device loader.
    pub config: LoaderConfig,
    /// The cached rows and adjacency lists.
    pub cache: Arc<GraphCache>,
    pool: Arc<MemoryPool>,
}

/// One batch's device arrays, with its host-side metadata.
pub struct ExportedBatch {
    arrays: Vec<(&'static str, DeviceArray)>,
    shape: BatchShape,
    user_ids: Option<Vec<UserId>>,
    /// Whether this is the last micro-batch of its step.
    pub ends_step: bool,
}

impl DevicePipeline {
    /// Creates the pipeline for batches with the columns of `spec`. Also returns `plan`, changed to
    /// estimate batch costs on the device if that is supported.
    pub fn new(
        graph: &Graph,
        options: &BatchOptions,
        plan: &Plan,
        spec: &BatchSpec,
        settings: &DeviceSettings,
        caches: &SharedCaches,
    ) -> Result<(Self, Plan)> {
        let parse_size = |text: &str| {
            let error = |_| {
                Error::BadRequest(format!(
                    "device_cache is {text:?}, not \"auto\" or a size such as 2GiB"
                ))
            };
            text.parse::<ByteSize>().map(|size| size.0).map_err(error)
        };
        let size_bytes =
            settings.cache_size.as_deref().filter(|text| !text.eq_ignore_ascii_case("auto"));
        let size_bytes = size_bytes.map(parse_size).transpose()?;
        let device = settings
            .cuda_ordinal
            .map_or_else(|| Ok(Device::create_emulator()), Device::open_cuda)?;
        let _compilation = device.compile_in_background(&bpb_gpu::PROGRAM)?;
        let profiler = WorkloadProfiler::run(graph, options, plan)?;
        let free_bytes = device.get_free_bytes()?;
        let cache_options = CacheOptions {
            columns: spec.columns.iter().map(|&(column, _)| column).collect(),
            edge_data: spec.edge_attribute_set,
            has_lists: LoaderConfig::can_sample_on_device(options, spec)
                && spec.max_step_bytes.is_none(),
            device_bytes: size_bytes
                .map_or((DEFAULT_CACHE_FRACTION * free_bytes as f64) as u64, |size_bytes| {
                    size_bytes.min(free_bytes)
                }),
            list_fraction: None,
            has_pinned_tier: true,
        };
        let cache = caches.get_or_build(&device, &profiler, cache_options, size_bytes)?;
        // `batch_memory` includes the rows, which the host-side part of a device batch omits.
        let row_bytes: usize = cache.columns().iter().map(|entry| entry.column.row_bytes()).sum();
        let mut spec = spec.clone();
        spec.footprint.node_bytes = vec![row_bytes as u64; spec.fanouts.len() + 1];
        let plan = CostEstimator::attach(&profiler, &cache)?;
        let config = LoaderConfig::new(&profiler, cache.clone(), &spec);
        Ok((Self { config, cache, pool: MemoryPool::new(&device)? }, plan))
    }

    /// Wraps the torch stream that has `handle`.
    pub fn get_stream(&self, handle: usize) -> Stream {
        // SAFETY: `bpb_gnn` passes torch's current stream of this device, which is never destroyed.
        unsafe { Stream::from_external(self.cache.device(), handle) }
    }

    /// Allocates an array on `stream`, and passes its address to `fill`, which enqueues its values.
    fn create_array(
        &self,
        stream: &Stream,
        data_type: DataType,
        shape: Vec<usize>,
        fill: impl FnOnce(Address) -> Result<()>,
    ) -> Result<DeviceArray> {
        // SAFETY: `stream` comes from `get_stream`.
        let buffer = unsafe {
            self.pool.allocate(stream, shape.iter().product::<usize>() * data_type.size_bytes())
        }?;
        fill(buffer.address())?;
        Ok(DeviceArray { buffer, data_type, shape, cuda_ordinal: stream.device().cuda_ordinal() })
    }

    fn upload_array<T: Pod>(
        &self,
        stream: &Stream,
        data_type: DataType,
        values: &[T],
    ) -> Result<DeviceArray> {
        assert_eq!(data_type.size_bytes(), size_of::<T>());
        // SAFETY: the array has the size of `values`, which are not pinned.
        self.create_array(stream, data_type, vec![values.len()], |output| unsafe {
            stream.upload(output, values)
        })
    }

    /// Enqueues on `stream` the copies that export `batch` into separately allocated arrays.
    pub fn export_batch(
        &self,
        stream: &Stream,
        attributes: &BatchAttributes,
        batch: &DeviceBatch<'_>,
        input_ids: &[i64],
        loss_weights: Option<Vec<f32>>,
    ) -> Result<ExportedBatch> {
        let node_count = batch.shape.node_count();
        let edge_count = batch.shape.edge_count();
        let mut arrays = vec![("input_id", self.upload_array(stream, DataType::I64, input_ids)?)];
        if let Some(weights) = loss_weights {
            arrays.push(("loss_weight", self.upload_array(stream, DataType::F32, &weights)?));
        }
        let mut add_array = |name, data_type, shape, fill: &dyn Fn(Address) -> Result<()>| {
            arrays.push((name, self.create_array(stream, data_type, shape, fill)?));
            Ok::<_, Error>(())
        };
        // SAFETY: each array has the dtype and the shape of what is gathered into it, and is freed
        // in the order of `stream`.
        unsafe {
            add_array("edge_index", DataType::I64, vec![2, edge_count], &|output| {
                batch.gather_edge_index(stream, output)
            })?;
            for attribute in attributes.get_node_attributes(NodeTypeId::FIRST) {
                let format = attribute.get_format();
                let data_type = match format {
                    Format::Integer => DataType::I64,
                    Format::Equals(_) => DataType::BOOL,
                    _ => DataType::F32,
                };
                let gather = |output| {
                    batch.gather_column(
                        stream,
                        attributes.get_column_index(attribute),
                        format,
                        output,
                    )
                };
                add_array(attribute.name, data_type, attribute.get_shape(node_count), &gather)?;
            }
            for name in attributes.get_storage_order_names(NodeTypeId::FIRST) {
                add_array(name, DataType::I64, vec![node_count], &|output| {
                    batch.gather_node_ids(stream, output)
                })?;
            }
            for (name, column, shape) in list_edge_attributes(
                &attributes.graph.schema().edge_types[EdgeTypeId::FIRST],
                edge_count,
            ) {
                let data_type = match column.dtype {
                    Dtype::F32 => DataType::F32,
                    Dtype::F64 => DataType::F64,
                    _ => DataType::I64,
                };
                if attributes.edge_data.roles().any(|role| role == column.role) {
                    add_array(name, data_type, shape, &|output| {
                        batch.gather_edge_column(stream, column.role, output)
                    })?;
                }
            }
        }
        let get_user_ids = || attributes.graph.read_user_ids(&batch.download_subgraph()?.nodes);
        let user_ids = attributes.has_user_ids.then(get_user_ids).transpose()?;
        Ok(ExportedBatch {
            arrays,
            shape: batch.shape.clone(),
            user_ids,
            ends_step: batch.ends_step,
        })
    }
}

impl ExportedBatch {
    /// Returns the attributes of PyG's `Data`, with a DLPack capsule for each array.
    pub fn into_dictionary(self, py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
        let dictionary = PyDict::new(py);
        for (name, array) in self.arrays {
            dictionary.set_item(name, array.into_capsule(py)?)?;
        }
        if let Some(user_ids) = self.user_ids {
            dictionary.set_item("user_id", ids::to_python_list(py, user_ids)?)?;
        }
        dictionary.set_item("batch_size", self.shape.seed_count())?;
        dictionary.set_item("num_nodes", self.shape.node_count())?;
        dictionary.set_item("num_sampled_nodes", self.shape.nodes_per_hop)?;
        dictionary.set_item("num_sampled_edges", self.shape.edges_per_hop)?;
        Ok(dictionary)
    }
}

/// Returns whether the CUDA driver and NVRTC can be loaded. torch loads its NVRTC when it is
/// imported.
#[pyfunction]
pub fn is_cuda_available() -> bool {
    Device::is_cuda_available()
}
