//! `bpb-train predict`: loads a model, computes its outputs on all ranks, and writes them on rank 0.

mod config;
mod export;
mod layerwise;
mod matching;
mod presentation;
mod request;
mod sampled;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bpb_client::{BatchOptions, DataSource, Graph, StoreChoice, build_workload, read_peak_rss_mb};
use bpb_engine::{EdgeIds, Settings, Workload};
use bpb_tabular::write::Format;
use tch::Device;

pub use config::{OutputKind, PredictConfig, PredictionReport};
use matching::{InputMapping, match_inputs};
use request::{OutputWriter, Request};

use crate::distributed::ProcessGroup;
use crate::infer::InferenceBudget;
use crate::model::parameters::assign_tensors;
use crate::model::{Model, Target};
use crate::ops::native::init_compute_threads;
use crate::ops::{BackendKind, Precision, create_backend};
use crate::progress::ProgressReporter;
use crate::run::{self, Inputs, ModelMetadata, read_model};

/// The memory that the default `--dram` leaves for libtorch and a typical model's activations.
pub const MODEL_BYTES: u64 = 768 << 20;

/// What both kinds of inference need.
struct Job<'a> {
    config: &'a PredictConfig,
    group: &'a ProcessGroup,
    graph: &'a Graph,
    model: &'a Model,
    request: &'a Request,
    /// The number of layers to run.
    layer_count: usize,
}

/// What one rank has computed.
struct Outcome {
    row_count: usize,
    inference_seconds: f64,
    spilled_bytes: u64,
}

/// Computes and writes the predictions that `config` requests. Every rank of `group` calls it.
pub fn predict(
    config: &PredictConfig,
    group: &mut ProcessGroup,
    progress: &dyn ProgressReporter,
) -> Result<PredictionReport> {
    let start = Instant::now();
    let format = Format::from_path(&config.output_path)?;
    if group.is_leader() {
        check_outputs(config, format)?;
    }
    let (metadata, weights) = read_model(group, &config.model_directory)?;
    let core_limiter = init_compute_threads(config.thread_count)?;
    let is_link_model = matches!(metadata.target, Target::Link { .. });
    for (flag, is_given) in [
        ("--pairs", config.pairs_path.is_some()),
        ("--visible-edges", config.visible_splits.is_some()),
        ("--keep-edge-types", !config.kept_edge_types.is_empty()),
    ] {
        ensure!(
            !is_given || is_link_model,
            "{flag} needs a model that was trained with --task link"
        );
    }
    // Only heterogeneous and link models record how their batches were sampled.
    let mut sampling = (!metadata.sampling.is_empty())
        .then(|| BatchOptions::from_entries(metadata.sampling.clone()))
        .transpose()?;
    if let Some(options) = &mut sampling {
        options.keep_edge_types.extend_from_slice(&config.kept_edge_types);
    }
    let sampled_options = sampling.as_ref().filter(|_| !config.is_exact);
    let graph = &open_graph(config, group, sampled_options)?.with_core_limiter(core_limiter);
    group.assign_logical_ranks(graph)?;

    let mapping = match_dataset(config, &metadata, graph)?;
    let backend = create_backend(BackendKind::NativeCpu, Device::Cpu, Precision::F32);
    let mut model = Model::new(metadata.config, mapping.types.as_ref(), backend)?;
    model.set_feature_orders(&mapping.feature_orders);
    assign_tensors(model.parameters.named(), &weights, "")
        .with_context(|| format!("cannot use the model in {}", config.model_directory.display()))?;

    let shared_options = [
        ("the output", format!("{:?}", config.output_kind)),
        ("--exact", config.is_exact.to_string()),
        ("--split", format!("{:?}", config.split_name)),
        ("--node-type", format!("{:?}", config.node_type)),
        ("--visible-edges", format!("{:?}", config.visible_splits)),
        ("--keep-edge-types", format!("{:?}", config.kept_edge_types)),
    ];
    group.check_consistent(&shared_options.map(|(name, value)| (name.into(), value)).into())?;
    let request = &Request::read(config, group, graph, sampling.as_ref(), format)?;
    let id_graph = &graph.with_node_type(request.get_id_type(graph));
    let create_writer = || OutputWriter::create(config, id_graph, &metadata, request, format);
    let mut writer = group.is_leader().then(create_writer).transpose()?;
    let skips_last_layer = config.output_kind == OutputKind::Embeddings && !is_link_model;
    let layer_count = (model.config.layer_count - usize::from(skips_last_layer)).max(1);
    let job = Job { config, group, graph, model: &model, request, layer_count };
    let outcome = match sampled_options {
        Some(options) => sampled::run(&job, options, writer.as_mut())?,
        None => layerwise::run(&job, sampling.as_ref(), writer.as_mut(), progress)?,
    };
    Ok(PredictionReport {
        row_count: if group.is_leader() { request.len() } else { outcome.row_count },
        files: writer.map(OutputWriter::finish).transpose()?.unwrap_or_default(),
        inference_seconds: outcome.inference_seconds,
        seconds: start.elapsed().as_secs_f64(),
        spilled_mb: outcome.spilled_bytes.div_ceil(1 << 20),
        peak_rss_mb: read_peak_rss_mb(),
    })
}

/// Opens the graph with caches for batches of `sampled_options`, or for layer-wise inference.
fn open_graph(
    config: &PredictConfig,
    group: &ProcessGroup,
    sampled_options: Option<&BatchOptions>,
) -> Result<Graph> {
    let source = DataSource::open(&config.source)?;
    // Layer-wise inference reads sequentially, so only a small dataset is worth keeping in memory.
    let window_bytes = InferenceBudget::new(&config.inference, None).get_window_bytes();
    let is_small = matches!(&source, DataSource::Dataset(dataset) if dataset.manifest().total_bytes() <= window_bytes);
    let workload = match sampled_options {
        Some(options) => Some(build_workload(options, &Workload::DEFAULT_COLUMNS, None)),
        None => is_small.then(|| Workload {
            fanouts: Vec::new(),
            edge_ids: EdgeIds::Never,
            ..Workload::default()
        }),
    };
    let settings = match workload {
        Some(_) => Settings { workload, reserve_bytes: MODEL_BYTES, ..Settings::default() },
        None => Settings::for_lookups(),
    };
    let store = if group.is_single_process() {
        StoreChoice::None
    } else {
        StoreChoice::PreferredByRank(group.rank)
    };
    Ok(Graph::from_source(source, store, &settings)?)
}

/// Fails if a file that the command writes is one of its inputs.
fn check_outputs(config: &PredictConfig, format: Format) -> Result<()> {
    let mut inputs = Inputs::default();
    inputs.add_source(&config.source)?;
    inputs.add_paths("--model-dir", run::list_files(&config.model_directory));
    inputs.add_paths("--nodes", &config.nodes_path);
    inputs.add_paths("--pairs", &config.pairs_path);
    for output in format.list_outputs(&config.output_path) {
        inputs.check_output("--output", &output)?;
    }
    Ok(())
}

/// Returns how the model reads `graph`. Fails if it cannot, or if it needs `--other-dataset`.
fn match_dataset(
    config: &PredictConfig,
    metadata: &ModelMetadata,
    graph: &Graph,
) -> Result<InputMapping> {
    let dataset_id = graph.manifest().content_hash();
    let directory = config.model_directory.display();
    let mapping = match_inputs(metadata, graph).with_context(|| {
        format!("the model in {directory} does not fit {}", config.source.display())
    })?;
    ensure!(
        config.allows_other_dataset || metadata.dataset_id == dataset_id,
        "the model in {directory} was trained on dataset {}, and this is dataset {dataset_id}\n  help: if its features mean the same, pass --other-dataset",
        metadata.dataset_id
    );
    Ok(mapping)
}
