//! Exposes a loader's epochs as Python iterators.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;

use bpb_client::{
    Batch, BatchOptions, BatchingMode, Error, LoaderHooks, MAX_RANKS, Plan, Prefetch, Rank, Result,
    SamplerKind, SeedOrder, build_spec, find_kept_types,
};
use bpb_gpu::runtime::Device;
use bpb_gpu::{DeviceLoader, GraphCache};
use bpb_wire::BatchSpec;
use crossbeam_channel::Receiver;
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::Array;
use crate::attributes::{BatchAttributes, ConvertedArrays, StorageKey};
use crate::call::{SIGNAL_CHECK_INTERVAL, run_interruptible, to_python_exception};
use crate::device::{DevicePipeline, DeviceSettings, ExportedBatch};
use crate::fork::{self, ProcessLocal};
use crate::graph::Graph;
use crate::input_ids::InputIds;
use crate::keywords::extract_batch_options;
use crate::seed_arguments::{ResolvedSeeds, SeedArguments, SeedMetadata};

/// By default, a loader keeps its slots between epochs if they use at most the budget's available
/// bytes divided by this value. Faulting in new memory takes longer than building a batch.
const AVAILABLE_MEMORY_DIVISOR: u64 = 8;

/// The settings that `bpb_gnn.ArrayLoader` passes. Field names are dictionary keys.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct LoaderSettings {
    seed_arguments: SeedArguments,
    columns: Vec<String>,
    user_ids: bool,
    node_index: bool,
    /// Requests heterogeneous batches, even from a graph with one node type and one edge type.
    heterogeneous: bool,
    shuffle: bool,
    drop_last: bool,
    persistent: Option<bool>,
    device: Option<DeviceSettings>,
    /// The rank and the world size that the seeds are sharded by.
    rank: (usize, usize),
}

/// The state that all epochs of one loader share.
struct LoaderState {
    graph: bpb_client::Graph,
    options: BatchOptions,
    attributes: Arc<BatchAttributes>,
    spec: BatchSpec,
    seed_metadata: SeedMetadata,
    rank: Rank,
    /// `None` if an epoch has no step.
    plan: Option<(Plan, InputIds)>,
    /// `None` if the host builds the batches.
    device_pipeline: Option<DevicePipeline>,
    persistent: Option<bool>,
    max_batch_bytes: AtomicU64,
    /// An epoch number, and a persistent stream that has already started to build that epoch.
    next_epoch_stream: Mutex<Option<(u64, BatchStream)>>,
}

enum LoaderBackend {
    Host(Box<bpb_client::Loader>),
    Device(Box<DeviceLoader>),
}

/// A running loader, with the input ids of its steps.
struct BatchStream {
    backend: LoaderBackend,
    input_ids: InputIdQueue,
    is_persistent: bool,
}

/// The `input_id` values of the planned steps, in step order.
struct InputIdQueue {
    later_steps: Receiver<Vec<i64>>,
    /// The unconsumed values of the current step.
    current_step: VecDeque<i64>,
}

impl InputIdQueue {
    /// Returns the input ids of the next `count` seeds, which must all belong to one step.
    fn take(&mut self, count: usize) -> Vec<i64> {
        if self.current_step.is_empty() {
            self.current_step =
                self.later_steps.try_recv().expect("input ids are sent before their step").into();
        }
        self.current_step.drain(..count).collect()
    }
}

impl LoaderState {
    fn new(
        graph_state: &crate::graph::GraphState,
        mut options: BatchOptions,
        settings: LoaderSettings,
    ) -> Result<Self> {
        let rank = Rank { index: settings.rank.0, count: settings.rank.1 };
        if rank.index >= rank.count || rank.count > MAX_RANKS {
            return Err(Error::BadRequest(format!(
                "rank {} must be below world_size {}, and world_size must be at most {MAX_RANKS}",
                rank.index, rank.count
            )));
        }
        if !settings.shuffle && options.order == SeedOrder::Random {
            options.order = SeedOrder::Given;
        }
        let ResolvedSeeds {
            graph,
            items,
            input_ids,
            negative_sampling,
            target_filter,
            seed_metadata,
        } = settings.seed_arguments.resolve_seeds(graph_state, &options)?;
        let supports_device = GraphCache::supports_schema(graph.schema())
            && !settings.heterogeneous
            && target_filter.is_none()
            && items.times.is_empty();
        if !supports_device
            && settings.device.as_ref().is_some_and(|device| device.cache_size.is_some())
        {
            return Err(Error::BadRequest(
                "device_cache needs node seeds without times or visible_edges, in a homogeneous graph of under 2^32 nodes".into(),
            ));
        }
        let mut attributes = BatchAttributes::new(&graph, &settings.columns, settings.user_ids)?;
        attributes.is_heterogeneous |= settings.heterogeneous;
        if settings.node_index {
            for node_type in graph.schema().node_type_ids() {
                attributes.add_node_index(node_type, graph_state.get_index_role(node_type)?);
            }
        }
        let mut spec = attributes.extend_spec(build_spec(graph.schema(), &options, Vec::new())?);
        spec.sampling_options.target_edge_filter = target_filter;
        spec.sampling_options.unfiltered_edge_types =
            find_kept_types(graph.schema(), &options, target_filter)?;
        graph.check_spec(&spec)?;
        let drops_last = settings.drop_last
            && options.batching != Some(BatchingMode::Balanced)
            && options.sampler != SamplerKind::Block;
        let min_seed_count =
            if drops_last { rank.count.saturating_mul(options.batch_size.get()) } else { 1 };
        let has_steps = items.nodes.len() >= min_seed_count;
        let create_plan = || {
            let (plan, input_ids) = if negative_sampling.is_some() || !items.times.is_empty() {
                (
                    Plan::for_items(
                        &graph,
                        &options,
                        items,
                        negative_sampling,
                        BatchingMode::Count,
                        rank,
                    )?,
                    InputIds::ByItem(input_ids.into()),
                )
            } else {
                let plan = Plan::for_nodes(
                    &graph,
                    &options,
                    items.nodes.clone(),
                    BatchingMode::Count,
                    rank,
                )?;
                let input_ids = InputIds::new(&plan, rank, &items.nodes, input_ids);
                (plan, input_ids)
            };
            Ok::<_, Error>((if drops_last { plan.with_drop_last() } else { plan }, input_ids))
        };
        let mut plan = has_steps.then(create_plan).transpose()?;
        let mut device_pipeline = None;
        if let Some(((plan, _), device)) =
            plan.as_mut().zip(settings.device).filter(|_| supports_device)
        {
            let pipeline;
            (pipeline, *plan) = DevicePipeline::new(
                &graph,
                &options,
                plan,
                &spec,
                &device,
                &graph_state.device_caches,
            )?;
            device_pipeline = Some(pipeline);
        }
        Ok(Self {
            device_pipeline,
            plan,
            graph,
            options,
            attributes: Arc::new(attributes),
            spec,
            seed_metadata,
            rank,
            persistent: settings.persistent,
            max_batch_bytes: AtomicU64::new(0),
            next_epoch_stream: Mutex::default(),
        })
    }

    fn steps_per_epoch(&self) -> usize {
        self.plan.as_ref().map_or(0, |(plan, _)| plan.steps_per_epoch())
    }

    /// Returns whether seeds need loss weights, because steps differ in size or are split.
    fn needs_loss_weights(&self) -> bool {
        let BatchOptions { batching, sampler, batch_memory, .. } = &self.options;
        *batching == Some(BatchingMode::Balanced)
            || *sampler == SamplerKind::Block
            || batch_memory.is_some()
    }

    /// Returns the loss weight of each seed or link, if they need any.
    fn get_loss_weights(
        &self,
        get_plan_weights: impl FnOnce(&Plan) -> Vec<f32>,
    ) -> Option<Vec<f32>> {
        let (plan, _) = self.plan.as_ref().filter(|_| self.needs_loss_weights())?;
        // DistributedDataParallel takes the mean of the ranks' gradients, not their sum.
        Some(get_plan_weights(plan).iter().map(|weight| weight * self.rank.count as f32).collect())
    }

    /// Returns the stream of `epoch` from `first_step` on, or `None` if no step remains. With
    /// `pinning_gpu`, host batches are placed in pinned memory that this GPU can copy directly.
    fn open_stream(
        &self,
        epoch: u64,
        first_step: usize,
        pinning_gpu: Option<usize>,
    ) -> Result<Option<BatchStream>> {
        let Some((plan, input_id_map)) =
            self.plan.clone().filter(|_| first_step < self.steps_per_epoch())
        else {
            return Ok(None);
        };
        let saved_stream = self.next_epoch_stream.lock().take();
        if let Some((_, stream)) =
            saved_stream.filter(|&(saved_epoch, _)| (saved_epoch, 0) == (epoch, first_step))
        {
            return Ok(Some(stream));
        }
        let slot_bytes = Prefetch::from_options(&self.options).slot_count as u64
            * self.max_batch_bytes.load(Ordering::Relaxed);
        let is_persistence_cheap = || {
            (slot_bytes > 0 || self.device_pipeline.is_some())
                && !self.graph.uses_prefetch()
                && slot_bytes <= self.graph.get_available_bytes() / AVAILABLE_MEMORY_DIVISOR
        };
        let is_persistent = self.persistent.unwrap_or_else(is_persistence_cheap);
        let epochs =
            (epoch..=if is_persistent { u64::MAX } else { epoch }).flat_map(move |epoch| {
                let mut get_input_ids = input_id_map.create_epoch_mapper();
                plan.epoch(epoch).map(move |step| step.map(|step| (get_input_ids(&step), step)))
            });
        let (input_id_sender, input_id_receiver) = crossbeam_channel::unbounded();
        let requested_steps =
            epochs.enumerate().filter(move |(index, step)| *index >= first_step || step.is_err());
        let steps = requested_steps.map(move |(_, step)| {
            let (step_input_ids, step) = step?;
            let _ = input_id_sender.send(step_input_ids);
            Ok(step)
        });
        let input_ids =
            InputIdQueue { later_steps: input_id_receiver, current_step: VecDeque::new() };
        if let Some(pipeline) = &self.device_pipeline {
            let loader = DeviceLoader::new(pipeline.config.clone(), Box::new(steps))?;
            return Ok(Some(BatchStream {
                backend: LoaderBackend::Device(loader.into()),
                input_ids,
                is_persistent,
            }));
        }
        let pin = pinning_gpu
            .map(Device::open_cuda)
            .transpose()?
            .and_then(|gpu| gpu.create_fenced_pinner());
        let mut prefetch = Prefetch::from_options(&self.options);
        // A pinned slot is busy until the GPU has copied it, which may be a step after its release.
        prefetch.slot_count += usize::from(pin.is_some());
        let attributes = self.attributes.clone();
        let seed_metadata = self.seed_metadata.clone();
        let array_pin = pin.clone();
        let prepare = move |batch: &Batch| {
            let mut converted = attributes.convert_batch(batch, array_pin.as_deref())?;
            converted.arrays.extend(
                batch
                    .supervision()
                    .into_iter()
                    .flat_map(|supervision| seed_metadata.create_arrays(supervision)),
            );
            Ok(Box::new(converted) as _)
        };
        let hooks = LoaderHooks {
            prepare: Some(Arc::new(prepare)),
            pin,
            get_fork_count: Some(fork::get_fork_count),
            ..LoaderHooks::default()
        };
        let loader =
            bpb_client::Loader::with_hooks(&self.graph, self.spec.clone(), steps, prefetch, hooks)?;
        Ok(Some(BatchStream {
            backend: LoaderBackend::Host(loader.into()),
            input_ids,
            is_persistent,
        }))
    }
}

/// Returns the rank and the world size from the launcher's environment variables.
#[pyfunction]
pub fn read_environment_rank() -> PyResult<(usize, usize)> {
    let rank = Rank::from_environment().map_err(to_python_exception)?;
    Ok((rank.index, rank.count))
}

/// A source of epochs over a fixed set of seeds or links.
#[pyclass(frozen)]
pub struct Loader(ProcessLocal<Arc<LoaderState>>);

#[pymethods]
impl Loader {
    /// Validates `settings` and the batch options in `keywords`, and plans the epochs over `graph`.
    #[new]
    fn new(
        py: Python<'_>,
        graph: &Graph,
        settings: LoaderSettings,
        keywords: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let graph_state = graph.0.get()?.clone();
        let options = extract_batch_options(keywords)?;
        let loader_state =
            run_interruptible(py, move || LoaderState::new(&graph_state, options, settings))?;
        Ok(Self(ProcessLocal::new(Arc::new(loader_state))))
    }

    /// Whether the loader was created by another process, before a fork.
    #[getter]
    fn is_inherited(&self) -> bool {
        self.0.is_inherited()
    }

    /// The number of steps per epoch.
    #[getter]
    fn steps(&self) -> usize {
        self.0.get_in_any_process().steps_per_epoch()
    }

    /// The size of the device cache in bytes, or `None` if the host builds the batches.
    #[getter]
    fn device_cache_bytes(&self) -> Option<u64> {
        let cache = &self.0.get_in_any_process().device_pipeline.as_ref()?.cache;
        Some(cache.device_bytes())
    }

    /// Starts epoch `number` at `first_step`. With `pinning_gpu`, host batches use pinned memory.
    fn epoch(
        &self,
        py: Python<'_>,
        number: u64,
        first_step: usize,
        pinning_gpu: Option<usize>,
    ) -> PyResult<Epoch> {
        let loader_state = self.0.get()?.clone();
        let stream = py
            .detach(|| loader_state.open_stream(number, first_step, pinning_gpu))
            .map_err(to_python_exception)?;
        let progress = Mutex::new((stream, first_step));
        Ok(Epoch(ProcessLocal::new(EpochState { loader_state, epoch: number, progress })))
    }
}

struct EpochState {
    loader_state: Arc<LoaderState>,
    epoch: u64,
    /// The stream, which is `None` after the epoch ends, and the number of completed steps.
    progress: Mutex<(Option<BatchStream>, usize)>,
}

/// A batch that is ready to be converted to a Python dictionary.
enum LoadedBatch {
    /// A host batch and its `input_id` values.
    Host(Box<Batch>, Vec<i64>),
    Device(ExportedBatch),
}

impl LoadedBatch {
    fn ends_step(&self) -> bool {
        match self {
            Self::Host(batch, _) => batch.ends_step(),
            Self::Device(batch) => batch.ends_step,
        }
    }

    fn into_dictionary<'py>(
        self,
        py: Python<'py>,
        loader_state: &LoaderState,
    ) -> PyResult<Bound<'py, PyDict>> {
        let (mut batch, input_ids) = match self {
            Self::Device(batch) => return batch.into_dictionary(py),
            Self::Host(batch, input_ids) => (*batch, input_ids),
        };
        let weights = loader_state.get_loss_weights(|plan| plan.compute_batch_loss_weights(&batch));
        let converted = batch
            .take_prepared::<ConvertedArrays>()
            .expect("the prepare hook converts every batch");
        let dictionary = loader_state.attributes.build_dictionary(py, batch, converted)?;
        let storage = loader_state
            .attributes
            .get_storage(&dictionary, loader_state.seed_metadata.storage_key)?;
        if let StorageKey::Nodes(_) = loader_state.seed_metadata.storage_key {
            storage.set_item("batch_size", input_ids.len())?;
        }
        storage.set_item("input_id", Array::from_vec(input_ids).into_numpy(py)?)?;
        if let Some(weights) = weights {
            storage.set_item("loss_weight", Array::from_vec(weights).into_numpy(py)?)?;
        }
        Ok(dictionary)
    }
}

impl BatchStream {
    /// Polls for the next batch. A device batch is written on the stream with handle `cuda_stream`.
    fn poll(
        &mut self,
        loader_state: &LoaderState,
        cuda_stream: usize,
    ) -> Poll<Option<Result<LoadedBatch>>> {
        let loader = match &mut self.backend {
            LoaderBackend::Device(loader) => loader,
            LoaderBackend::Host(loader) => {
                return loader.poll(SIGNAL_CHECK_INTERVAL).map_ok(|batch| {
                    loader_state.max_batch_bytes.fetch_max(batch.memory_bytes(), Ordering::Relaxed);
                    let input_ids = self.input_ids.take(batch.to_micro_batch().seed_count);
                    LoadedBatch::Host(batch.into(), input_ids)
                });
            }
        };
        if !std::task::ready!(loader.poll(SIGNAL_CHECK_INTERVAL)?) {
            return Poll::Ready(None);
        }
        let pipeline =
            loader_state.device_pipeline.as_ref().expect("a device loader has a pipeline");
        let stream = pipeline.get_stream(cuda_stream);
        Poll::Ready(Some(loader.consume(&stream, |batch| {
            let input_ids = self.input_ids.take(batch.seeds.len());
            let weights =
                loader_state.get_loss_weights(|plan| plan.compute_loss_weights(batch.seeds));
            pipeline
                .export_batch(&stream, &loader_state.attributes, batch, &input_ids, weights)
                .map(LoadedBatch::Device)
        })))
    }
}

impl EpochState {
    /// Polls for the next batch, and returns it with the number of steps completed including it.
    fn poll(&self, cuda_stream: usize) -> Poll<Option<PyResult<(LoadedBatch, usize)>>> {
        let Some(mut progress) = self.progress.try_lock() else {
            return Poll::Ready(Some(Err(PyValueError::new_err(
                "another thread is using this iterator",
            ))));
        };
        let (active_stream, completed_steps) = &mut *progress;
        let Some(stream) = active_stream else { return Poll::Ready(None) };
        let batch = match std::task::ready!(stream.poll(&self.loader_state, cuda_stream)) {
            Some(Ok(batch)) => batch,
            end_or_error => {
                *active_stream = None;
                return Poll::Ready(
                    end_or_error.and_then(Result::err).map(|error| Err(to_python_exception(error))),
                );
            }
        };
        *completed_steps += usize::from(batch.ends_step());
        if *completed_steps == self.loader_state.steps_per_epoch() {
            let next_epoch_stream = active_stream
                .take()
                .filter(|stream| stream.is_persistent)
                .map(|stream| (self.epoch + 1, stream));
            *self.loader_state.next_epoch_stream.lock() = next_epoch_stream;
        }
        Poll::Ready(Some(Ok((batch, *completed_steps))))
    }
}

/// An iterator over the batches of one epoch.
#[pyclass(frozen)]
pub struct Epoch(ProcessLocal<EpochState>);

#[pymethods]
impl Epoch {
    /// Returns a batch and the number of steps completed including it, or `None` at the end.
    /// A device batch is ready in the order of the CUDA stream with handle `cuda_stream`.
    fn load_batch<'py>(
        &self,
        py: Python<'py>,
        cuda_stream: usize,
    ) -> PyResult<Option<(Bound<'py, PyDict>, usize)>> {
        let epoch_state = self.0.get()?;
        let result = loop {
            match py.detach(|| epoch_state.poll(cuda_stream)) {
                Poll::Ready(result) => break result,
                Poll::Pending => py.check_signals()?,
            }
        };
        let Some((batch, completed_steps)) = result.transpose()? else { return Ok(None) };
        let ends_step = batch.ends_step();
        let dictionary = batch.into_dictionary(py, &epoch_state.loader_state)?;
        if epoch_state.loader_state.options.batch_memory.is_some() {
            dictionary.set_item("ends_step", ends_step)?;
        }
        Ok(Some((dictionary, completed_steps)))
    }
}
