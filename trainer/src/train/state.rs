//! A model with its optimizer and its task.

use anyhow::{Result, ensure};
use bpb_client::Graph;
use bpb_wire::{EdgeTypeId, NodeId, NodeTypeId, Split};
use tch::{Device, Kind, Tensor};

use super::{Adam, TrainConfig};
use crate::data::{
    DegreeSource, Features, InputBuilder, Labels, STRUCTURAL_WIDTH, read_feature_schema,
    read_graph_types,
};
use crate::model::{DropoutConfig, Model, ModelConfig, Target};
use crate::ops::{BackendKind, Precision, create_backend};
use crate::progress::ProgressReporter;
use crate::run::ModelMetadata;
use crate::torch::PeakMemoryTracker;

/// What a model is trained to predict.
pub enum Task {
    /// The labels of some nodes of the graph's selected type.
    Nodes { labels: Labels, training_nodes: Vec<NodeId> },
    /// The edges of one type.
    Links { edge_type: EdgeTypeId },
}

impl Task {
    /// Returns the task of `config`, with `graph` after selecting the type of its seeds.
    pub fn find(config: &TrainConfig, graph: Graph) -> Result<(Self, Graph)> {
        let options = &config.batches;
        if config.full_batch.is_some() {
            options.require_homogeneous_node_task(graph.schema(), "--full-batch")?;
        }
        if let Some(edge_type) = options.task_options.find_target_edge_type(graph.schema())? {
            return Ok((Self::Links { edge_type }, graph));
        }
        let graph = graph.select_seed_type(options.node_type.as_deref())?;
        let labels = Labels::new(&graph)?;
        let training_nodes = labels.list_labeled_nodes(&graph, Split::Train)?;
        ensure!(
            !training_nodes.is_empty(),
            "the dataset has no training node with a label\n  help: ingest it with --train or --split"
        );
        Ok((Self::Nodes { labels, training_nodes }, graph))
    }
}

/// Everything that a training step reads or updates, besides its batch.
pub struct TrainState {
    pub model: Model,
    pub optimizer: Adam,
    pub task: Task,
    /// Converts the graph's batches.
    pub inputs: InputBuilder,
    /// `Stored` exactly if the task is on the nodes of a homogeneous graph.
    pub degree_source: DegreeSource,
    /// What is saved with the weights.
    pub metadata: ModelMetadata,
    /// Its key is the run's.
    pub dropout: DropoutConfig,
}

impl TrainState {
    /// Creates a model for `task` on `device`, with weights that follow from the random seed.
    pub fn new(
        config: &TrainConfig,
        graph: &Graph,
        task: Task,
        device: Device,
        progress: &dyn ProgressReporter,
    ) -> Result<Self> {
        let types = read_graph_types(graph);
        let (labels, target) = match &task {
            Task::Nodes { labels, training_nodes } => {
                (Some(labels), labels.infer_target(graph, training_nodes)?)
            }
            Task::Links { .. } => {
                (None, Target::Link { width: config.model.hidden_width as usize })
            }
        };
        let structural_features =
            types.is_none() && Features::find(graph, NodeTypeId::FIRST).is_none();
        if structural_features {
            progress.log(&format!("the dataset has no features, so the model reads structural ones: {STRUCTURAL_WIDTH} numbers from each node's degree"));
        }
        let requested = config.compute.precision;
        let precision = requested.resolve(config.compute.cpu_backend, device);
        if ![precision, Precision::Auto].contains(&requested) {
            progress.log(&format!(
                "this processor has no {} instructions, so products are in f32",
                requested.name()
            ));
        }
        let model_config = ModelConfig {
            architecture: config.model.architecture,
            layer_count: config.model.layer_count,
            input_width: if types.is_none() {
                Features::get_input_width(graph, NodeTypeId::FIRST) as i64
            } else {
                0
            },
            hidden_width: config.model.hidden_width,
            output_width: target.output_width() as i64,
            head_count: config.model.head_count,
            has_norm: config.model.has_norm,
            has_residual: config.model.has_residual,
        };
        tch::manual_seed(config.batches.seed as i64);
        let model = Model::new(
            model_config,
            types.as_ref(),
            create_backend(config.compute.cpu_backend, device, precision),
        )?;

        let degree_source = if types.is_none() && labels.is_some() {
            DegreeSource::Stored
        } else {
            DegreeSource::Batch
        };
        let mut sampling = Default::default();
        if degree_source == DegreeSource::Batch {
            sampling = config.recorded.sampling.clone();
            let schema = graph.schema();
            match task {
                Task::Links { edge_type } => sampling.insert(
                    "edge-type".into(),
                    schema.get_canonical_edge_type(edge_type).join(":"),
                ),
                Task::Nodes { .. } => sampling
                    .insert("node-type".into(), schema.node_types[graph.node_type()].name.clone()),
            };
        }
        Ok(Self {
            optimizer: Adam::new(&model.parameters, config.optimizer)?,
            inputs: InputBuilder::new(graph, model_config.architecture, degree_source, labels)?,
            metadata: ModelMetadata {
                dataset_id: graph.manifest().content_hash().into(),
                config: model_config,
                target,
                structural_features,
                features: Some(read_feature_schema(graph)),
                types,
                sampling,
            },
            model,
            task,
            degree_source,
            dropout: config.dropout,
        })
    }

    /// Returns the graph, with the type of the seeds selected.
    pub fn graph(&self) -> &Graph {
        self.inputs.graph()
    }

    /// Returns the device of the model.
    pub fn device(&self) -> Device {
        self.model.backend.device()
    }

    /// Returns what the model predicts.
    pub fn target(&self) -> &Target {
        &self.metadata.target
    }

    /// Returns the label column.
    ///
    /// # Panics
    /// Panics if the task is on links.
    pub fn labels(&self) -> &Labels {
        let Task::Nodes { labels, .. } = &self.task else { unreachable!("links have no labels") };
        labels
    }

    /// Applies the optimizer's step `step_number`, with one of `gradients` for each parameter.
    pub fn apply_gradients(&mut self, step_number: usize, gradients: &[Tensor]) -> Result<()> {
        self.optimizer.apply_step(step_number, &self.model.parameters, gradients)
    }

    /// Starts measuring libtorch's memory. Returns `None` for the native backend, whose buffers
    /// are counted anyway.
    pub fn create_memory_tracker(&self) -> Result<Option<PeakMemoryTracker>> {
        if self.model.backend.kind() == BackendKind::NativeCpu {
            return Ok(None);
        }
        // The first forward and backward products allocate cuBLAS workspaces, which belong to no step.
        let matrix =
            Tensor::f_ones([8, 8], (Kind::Float, self.device()))?.f_set_requires_grad(true)?;
        matrix.f_mm(&matrix)?.f_sum(None)?.f_backward()?;
        let mut tracker = PeakMemoryTracker::new(self.device());
        tracker.reset_baseline()?;
        Ok(Some(tracker))
    }
}
