//! Compares the device pipeline with the engine. The device is the emulator, or a GPU under
//! `make test-gpu`.
#![allow(unsafe_code)]

use std::sync::Arc;

use bpb_client::{
    BatchOptions, BatchingMode, Error, Graph, Loader, Plan, Prefetch, Rank, SamplerInput,
    StepIterator, StoreChoice, build_spec, convert_rows_to_f32,
};
use bpb_gpu::runtime::{Address, Buffer, Counters, Device, Stream};
use bpb_gpu::{
    CacheOptions, Capacity, CostEstimator, DeviceBatch, DeviceLoader, Format, GraphCache,
    LoaderConfig, LoaderStats, WorkloadProfiler,
};
use bpb_tests::{Fixture, ReferenceGraph, TestCluster, TestDirectory, is_gpu_required, run_bpb};
use bpb_wire::{BatchSpec, EdgeAttributeSet, Extent, NodeId, Role};
use bytemuck::{Pod, cast_slice};

/// A cache size that holds every row and adjacency list of the test graphs.
const FULL_CACHE_BYTES: u64 = 64 << 20;

fn open_device() -> Device {
    if is_gpu_required() { Device::open_cuda(0).unwrap() } else { Device::create_emulator() }
}

fn copy_steps(steps: &[SamplerInput]) -> StepIterator {
    Box::new(Vec::from_iter(steps.iter().cloned().map(Ok)).into_iter())
}

struct PipelineFixture {
    graph: Graph,
    options: BatchOptions,
    plan: Plan,
    /// Requests the features, the labels and the splits of every node.
    spec: BatchSpec,
}

/// The cache and scheduler settings of one test case.
#[derive(Clone, Copy, Debug)]
struct DeviceSetup {
    device_bytes: u64,
    has_pinned_tier: bool,
    device_fraction: Option<f64>,
}

impl DeviceSetup {
    fn on_device(device_bytes: u64) -> Self {
        Self { device_bytes, has_pinned_tier: true, device_fraction: Some(1.0) }
    }
}

fn read_array<T: Pod>(
    stream: &Stream,
    length: usize,
    fill: impl FnOnce(Address) -> bpb_client::Result<()>,
) -> Vec<T> {
    let buffer = Buffer::new(stream.device(), length * size_of::<T>()).unwrap();
    fill(buffer.address()).unwrap();
    // SAFETY: the buffer has this length.
    unsafe { stream.download(buffer.address(), length) }.unwrap()
}

/// Hashes `batch` as `Batch::hash_into` does, and checks its `edge_index` against its offsets.
fn hash_batch(
    stream: &Stream,
    batch: &DeviceBatch<'_>,
    edge_data: EdgeAttributeSet,
) -> blake3::Hash {
    let subgraph = batch.download_subgraph().unwrap();
    let edge_count = batch.shape.edge_count();
    let mut hasher = blake3::Hasher::new();
    hasher
        .update(cast_slice(&batch.shape.nodes_per_hop))
        .update(cast_slice(&batch.shape.edges_per_hop));
    hasher.update(cast_slice(&subgraph.nodes)).update(cast_slice(&subgraph.offsets));
    hasher.update(cast_slice(&subgraph.sources));
    // SAFETY: each array has the size of what is gathered into it.
    unsafe {
        if edge_data.ids {
            let gather = |output| batch.gather_edge_column(stream, Role::Id, output);
            hasher.update(&read_array(stream, 8 * edge_count, gather));
        }
        for (index, entry) in batch.cache.columns().iter().enumerate() {
            let gather = |output| batch.gather_column(stream, index, Format::Stored, output);
            let stored_rows = read_array::<u8>(
                stream,
                batch.shape.node_count() * entry.column.row_bytes(),
                gather,
            );
            hasher.update(&stored_rows);
            if entry.column.role == Role::Features && !stored_rows.is_empty() {
                let mut expected = vec![0.0; batch.shape.node_count() * entry.column.width];
                convert_rows_to_f32(&entry.column, &stored_rows, &mut expected).unwrap();
                let gather = |output| batch.gather_column(stream, index, Format::Float, output);
                assert!(read_array::<f32>(stream, expected.len(), gather) == expected);
            }
        }
        let edge_index = read_array::<i64>(stream, 2 * edge_count, |output| {
            batch.gather_edge_index(stream, output)
        });
        let degrees = subgraph.offsets.windows(2).map(|range| (range[1] - range[0]) as usize);
        let targets =
            (0..).zip(degrees).flat_map(|(target, degree)| std::iter::repeat_n(target, degree));
        assert!(
            edge_index.into_iter().eq(subgraph
                .sources
                .iter()
                .map(|&source| source.into())
                .chain(targets))
        );
    }
    hasher.finalize()
}

impl PipelineFixture {
    fn new(graph: Graph, flags: &str) -> Self {
        let flags = flags.split(' ').chain(["threads=2"]).map(|flag| flag.split_once('=').unwrap());
        let options = BatchOptions::from_entries(flags).unwrap();
        let seeds = graph.list_training_or_all_nodes().unwrap();
        let plan =
            Plan::for_nodes(&graph, &options, seeds, BatchingMode::Count, Rank::SINGLE_PROCESS)
                .unwrap();
        let columns = [Role::Label, Role::Features, Role::Split];
        let columns = columns.map(|role| (graph.column(role).unwrap().0, Extent::AllNodes));
        let spec = build_spec(graph.schema(), &options, columns.into()).unwrap();
        Self { graph, options, plan, spec }
    }

    fn plan_steps(&self, step_count: usize) -> Vec<SamplerInput> {
        self.plan.iter_steps().take(step_count).map(Result::unwrap).collect()
    }

    fn create_config(&self, setup: DeviceSetup) -> (LoaderConfig, Arc<GraphCache>) {
        let profiler = WorkloadProfiler::run(&self.graph, &self.options, &self.plan).unwrap();
        let options = CacheOptions {
            columns: self.spec.columns.iter().map(|&(column, _)| column).collect(),
            edge_data: self.spec.edge_attribute_set,
            has_lists: setup.device_fraction != Some(0.0),
            device_bytes: setup.device_bytes,
            list_fraction: None,
            has_pinned_tier: setup.has_pinned_tier,
        };
        let cache = Arc::new(GraphCache::new(&open_device(), &profiler, &options).unwrap());
        assert!(cache.row_bytes() + cache.list_bytes() <= setup.device_bytes, "{setup:?}");
        let mut config = LoaderConfig::new(&profiler, cache.clone(), &self.spec);
        config.device_fraction = setup.device_fraction;
        (config, cache)
    }

    fn hash_on_host(&self, steps: &[SamplerInput]) -> Vec<blake3::Hash> {
        let steps = copy_steps(steps);
        let loader =
            Loader::new(&self.graph, self.spec.clone(), steps, Prefetch::with_threads(1)).unwrap();
        let compute_hash = |batch: bpb_client::Result<bpb_client::Batch>| {
            let mut hasher = blake3::Hasher::new();
            batch.unwrap().hash_into(&mut hasher);
            hasher.finalize()
        };
        loader.map(compute_hash).collect()
    }

    #[track_caller]
    fn assert_config_matches_engine(
        &self,
        config: LoaderConfig,
        cache: &GraphCache,
        steps: &[SamplerInput],
    ) -> LoaderStats {
        let stream = Stream::new(cache.device()).unwrap();
        let mut loader = DeviceLoader::new(config, copy_steps(steps)).unwrap();
        let mut hashes = Vec::new();
        while loader.wait_for_next_batch().unwrap() {
            let compute_hash = |batch: &DeviceBatch<'_>| {
                Ok::<_, Error>(hash_batch(&stream, batch, self.spec.edge_attribute_set))
            };
            hashes.push(loader.consume(&stream, compute_hash).unwrap());
        }
        assert_eq!(hashes, self.hash_on_host(steps), "fanouts {:?}", self.spec.fanouts);
        loader.get_stats()
    }

    #[track_caller]
    fn assert_matches_engine(&self, setup: DeviceSetup, steps: &[SamplerInput]) -> LoaderStats {
        let (config, cache) = self.create_config(setup);
        self.assert_config_matches_engine(config, &cache, steps)
    }
}

/// Steps with a hub, an isolated node, repeated seeds, no seed, and far more seeds than planned.
fn create_edge_case_steps(fixture: &Fixture, graph: &Graph) -> Vec<SamplerInput> {
    let (_, nodes) = fixture.read_id_maps(graph);
    let [hub, isolated, self_looped] =
        [ReferenceGraph::HUB, ReferenceGraph::ISOLATED, ReferenceGraph::SELF_LOOPED]
            .map(|id| nodes[id as usize]);
    let seeds = [
        vec![isolated],
        vec![hub, self_looped, hub, isolated, self_looped],
        Vec::new(),
        nodes[..900].into(),
        vec![hub],
    ];
    (0..).zip(seeds).map(|(rng_key, seeds)| SamplerInput::new(seeds, rng_key)).collect()
}

#[test]
fn batches_match_engine_for_every_fanout_cache_size_and_device_fraction() {
    let fixture = Fixture::new(ReferenceGraph::random(3000, 12, 5));
    for fanouts in ["4,3,2", "-1,-1", "0,3", "3,0,2", "70,1", "999", "2,2,2,2,2"] {
        let pipeline =
            PipelineFixture::new(fixture.open(), &format!("fanouts={fanouts} batch_size=40"));
        let steps = [
            pipeline.plan_steps(4),
            create_edge_case_steps(&fixture, &pipeline.graph),
            pipeline.plan_steps(2),
        ]
        .concat();
        for device_bytes in [0, 8 << 10, 120 << 10, FULL_CACHE_BYTES] {
            for (has_pinned_tier, fraction) in
                [(true, 1.0), (true, 0.5), (false, 0.0), (false, 0.7)]
            {
                let setup =
                    DeviceSetup { device_bytes, has_pinned_tier, device_fraction: Some(fraction) };
                let stats = pipeline.assert_matches_engine(setup, &steps);
                assert!(stats.overflow_count > 0, "{setup:?}");
                assert!(
                    (stats.device_step_count as f64 - fraction * steps.len() as f64).abs() <= 1.0,
                    "{stats:?}"
                );
            }
        }
        pipeline.assert_matches_engine(
            DeviceSetup { device_fraction: None, ..DeviceSetup::on_device(40 << 10) },
            &steps,
        );
    }
}

#[test]
fn batches_match_engine_for_every_dtype_and_with_edge_ids() {
    for width in [1, 7, 70] {
        let fixture = Fixture::new(ReferenceGraph::random(1500, width, 2));
        for dtype in ["f32", "f16", "bf16", "int8"] {
            run_bpb(&fixture, &format!("ingest {dtype} --from input --dtype {dtype}"))
                .assert_success();
            let graph = Graph::open(&fixture.path(dtype), StoreChoice::Auto).unwrap();
            let mut pipeline = PipelineFixture::new(graph, "fanouts=5,3 batch_size=50");
            pipeline.spec.edge_attribute_set = EdgeAttributeSet::IDS;
            let steps = pipeline.plan_steps(4);
            for setup in [
                DeviceSetup::on_device(FULL_CACHE_BYTES),
                DeviceSetup { device_fraction: Some(0.5), ..DeviceSetup::on_device(12 << 10) },
                DeviceSetup {
                    device_bytes: 12 << 10,
                    has_pinned_tier: false,
                    device_fraction: Some(0.0),
                },
            ] {
                pipeline.assert_matches_engine(setup, &steps);
            }
        }
    }
}

#[test]
fn buffers_grow_from_zero_capacity_and_large_batches_span_many_blocks() {
    let directory = TestDirectory::with_generated_dataset(40_000);
    let graph = Graph::open(&directory.path("dataset"), StoreChoice::Auto).unwrap();
    let pipeline = PipelineFixture::new(graph, "fanouts=15,10,8 batch_size=2000");
    for device_bytes in [2 << 20, FULL_CACHE_BYTES] {
        let (mut config, cache) = pipeline.create_config(DeviceSetup::on_device(device_bytes));
        config.capacity = Capacity::empty(3);
        let stats = pipeline.assert_config_matches_engine(config, &cache, &pipeline.plan_steps(3));
        assert!(stats.overflow_count >= 6, "{stats:?}");
    }
}

#[test]
fn batches_from_stores_match_engine() {
    let fixture = Fixture::new(ReferenceGraph::random(3000, 12, 5));
    let stores = TestCluster::init_with(&fixture, "cluster", 2, "--replicas 0").start_stores("");
    for store in ["0", "none"] {
        let graph = Graph::open(&stores.config_path(), store.parse().unwrap()).unwrap();
        let pipeline = PipelineFixture::new(graph, "fanouts=4,3 batch_size=40");
        for has_pinned_tier in [true, false] {
            let setup =
                DeviceSetup { device_bytes: 60 << 10, has_pinned_tier, device_fraction: Some(0.5) };
            pipeline.assert_matches_engine(setup, &pipeline.plan_steps(8));
        }
    }
}

#[test]
fn unrelabeled_last_hop_matches_engine_shape_and_neighbors() {
    let fixture = Fixture::new(ReferenceGraph::random(3000, 12, 5));
    for fanouts in ["4", "4,3,2", "-1,-1"] {
        let pipeline =
            PipelineFixture::new(fixture.open(), &format!("fanouts={fanouts} batch_size=40"));
        let steps =
            [pipeline.plan_steps(4), create_edge_case_steps(&fixture, &pipeline.graph)].concat();
        let (mut config, cache) = pipeline.create_config(DeviceSetup::on_device(FULL_CACHE_BYTES));
        config.reads_rows_by_edge = true;
        let stream = Stream::new(cache.device()).unwrap();
        let mut loader = DeviceLoader::new(config, copy_steps(&steps)).unwrap();
        for step in steps {
            let expected = pipeline.graph.build_batch(&pipeline.spec, &step).unwrap();
            let expected_rows =
                expected.sources().iter().map(|&source| expected.nodes()[source as usize].0 as u32);
            assert!(loader.wait_for_next_batch().unwrap());
            let read_rows = |batch: &DeviceBatch<'_>| {
                assert_eq!(&batch.shape, expected.shape());
                // SAFETY: the array has an entry for each edge.
                unsafe { stream.download::<u32>(batch.edge_rows(), batch.shape.edge_count()) }
            };
            assert!(loader.consume(&stream, read_rows).unwrap().into_iter().eq(expected_rows));
        }
    }
}

#[test]
fn plan_balanced_on_device_equals_host_plan() {
    // The second graph has more nodes than the planner's bitmap has bits for these batches.
    for (node_count, flags) in [
        (3000, "fanouts=4,3,2 batch_size=40"),
        (40_000, "fanouts=3,2 batch_size=8"),
        (3000, "fanouts=-1 batch_size=20"),
    ] {
        let fixture = Fixture::new(ReferenceGraph::random(node_count, 2, 5));
        let pipeline = PipelineFixture::new(fixture.open(), &format!("{flags} batching=balanced"));
        let profiler =
            WorkloadProfiler::run(&pipeline.graph, &pipeline.options, &pipeline.plan).unwrap();
        for device_bytes in [0, FULL_CACHE_BYTES] {
            let plan = CostEstimator::attach(
                &profiler,
                &pipeline.create_config(DeviceSetup::on_device(device_bytes)).1,
            )
            .unwrap();
            assert!(plan.has_cost_estimator());
            assert!(
                plan.iter_steps().take(90).map(Result::unwrap).eq(pipeline.plan_steps(90)),
                "{flags}"
            );
        }
    }
}

#[test]
fn steady_state_step_is_one_launch_and_transfers_only_cache_misses() {
    const WARMUP_STEP_COUNT: usize = 4;
    const STEP_COUNT: u64 = 12;
    /// The bytes transferred to read the request's counts.
    const MAX_FIXED_BYTES: u64 = 512;
    let directory = TestDirectory::with_generated_dataset(20_000);
    let graph = Graph::open(&directory.path("dataset"), StoreChoice::Auto).unwrap();
    let pipeline = PipelineFixture::new(graph, "fanouts=5,4 batch_size=100");
    let mut staged_row_counts = Vec::new();
    for (device_bytes, list_fraction) in [(FULL_CACHE_BYTES, None), (4 << 20, Some(0.0)), (0, None)]
    {
        let profiler =
            WorkloadProfiler::run(&pipeline.graph, &pipeline.options, &pipeline.plan).unwrap();
        let options = CacheOptions {
            columns: vec![pipeline.graph.column(Role::Features).unwrap().0],
            edge_data: EdgeAttributeSet::NONE,
            has_lists: true,
            device_bytes,
            list_fraction,
            has_pinned_tier: true,
        };
        let cache = Arc::new(GraphCache::new(&open_device(), &profiler, &options).unwrap());
        let mut config = LoaderConfig::new(&profiler, cache.clone(), &pipeline.spec);
        config.device_fraction = Some(1.0);
        config.capacity = profiler.get_upper_bound();
        // Every step is the same, so a prefetched batch has the same cost as a consumed one.
        let step = pipeline.plan_steps(1).remove(0);
        let expected = pipeline.graph.build_batch(&pipeline.spec, &step).unwrap();
        let mut loader =
            DeviceLoader::new(config, Box::new(std::iter::repeat(step).map(Ok))).unwrap();
        let stream = Stream::new(cache.device()).unwrap();
        let mut run_steps = |step_count| {
            for _ in 0..step_count {
                assert!(loader.wait_for_next_batch().unwrap());
                loader.consume(&stream, |_| Ok::<_, Error>(())).unwrap();
            }
            assert!(loader.wait_for_next_batch().unwrap());
            (Counters::read_current_thread(), loader.get_stats().staged_row_count)
        };
        let (start_counters, initial_staged_count) = run_steps(WARMUP_STEP_COUNT);
        let (end_counters, staged_count) = run_steps(STEP_COUNT as usize);
        let counters = end_counters.since(start_counters);
        assert_eq!(
            (counters.launches, counters.allocations, counters.synchronizations),
            (STEP_COUNT, 0, 0)
        );

        let staged_count = (staged_count - initial_staged_count) / STEP_COUNT;
        staged_row_counts.push(staged_count);
        let shape = expected.shape();
        // Uncached lists cost two offsets and the sampled edges. Only the emulator counts those.
        let list_bytes = if cache.list_bytes() > 0 {
            0
        } else {
            16 * shape.target_count() + 4 * shape.edge_count()
        };
        let required_bytes =
            staged_count * cache.row_stride() + (list_bytes + 4 * shape.seed_count()) as u64;
        let bus_bytes = counters.bus_bytes / STEP_COUNT;
        assert!(
            is_gpu_required()
                || (required_bytes..required_bytes + MAX_FIXED_BYTES).contains(&bus_bytes),
            "{bus_bytes} bytes were transferred, expected about {required_bytes}"
        );
        assert!(device_bytes > 0 || staged_count == shape.node_count() as u64);
    }
    assert!(
        staged_row_counts[0] == 0 && (1..staged_row_counts[2] / 2).contains(&staged_row_counts[1]),
        "{staged_row_counts:?}"
    );
}

#[test]
fn unknown_seed_fails_after_earlier_batches_are_delivered() {
    let fixture = Fixture::small();
    let pipeline = PipelineFixture::new(fixture.open(), "fanouts=3 batch_size=10");
    let (config, cache) = pipeline.create_config(DeviceSetup::on_device(FULL_CACHE_BYTES));
    let steps = [0, 600].map(|node| Ok(SamplerInput::new(vec![NodeId(node)], 0)));
    let mut loader = DeviceLoader::new(config, Box::new(steps.into_iter())).unwrap();
    assert!(loader.wait_for_next_batch().unwrap());
    loader.consume(&Stream::new(cache.device()).unwrap(), |_| Ok::<_, Error>(())).unwrap();
    assert!(loader.wait_for_next_batch().unwrap_err().to_string().contains("600"));
}
