//! The models equal their dense `f64` references on a homogeneous graph.

mod reference;

use std::sync::Arc;

use bpb_client::{Graph, Loader, Prefetch, SamplerInput};
use bpb_tests::{Fixture, ReferenceGraph};
use bpb_trainer::ProcessGroup;
use bpb_trainer::data::{DegreeSource, InputBuilder};
use bpb_trainer::infer::{
    InferenceBudget, InferenceConfig, LayerwiseInference, NodeSelection, Topology,
};
use bpb_trainer::model::parameters::Parameters;
use bpb_trainer::model::{Architecture, DropoutConfig, Model, ModelConfig};
use bpb_trainer::ops::{
    Adjacency, Backend, BackendKind, Dropout, Edges, Linear, NodeDropout, Operand, Precision,
    create_backend,
};
use bpb_trainer::train::{Adam, AdamConfig};
use bpb_wire::{BatchSpec, Fanout, NodeId, NodeTypeId};
use reference::{
    WIDTH, assert_within, compute_dense_outputs, count_all_edges, count_edges, list_model_configs,
};
use tch::nn::OptimizerConfig;
use tch::{Device, Kind, Tensor};

const FLOAT: (Kind, Device) = (Kind::Float, Device::Cpu);
const DROPOUT: DropoutConfig = DropoutConfig { input: 0.2, hidden: 0.4, attention: 0.3, key: 7 };

#[track_caller]
fn assert_close(actual: &Tensor, expected: &Tensor, context: &str) {
    assert_within(3e-5, actual, expected, context)
}

/// Tests share libtorch's generator, so the weights are fixed values. No bias stays zero.
fn create_model(config: ModelConfig, backend: Arc<dyn Backend>) -> Model {
    let model = Model::new(config, None, backend).unwrap();
    for (index, tensor) in model.parameters.tensors().enumerate() {
        let values =
            (Tensor::arange(tensor.numel() as i64, FLOAT).square() * 0.37 + 1.0 + index as f64)
                .sin()
                * 0.3;
        tensor.detach().copy_(&values.view_as(tensor));
    }
    model
}

fn create_native_backend() -> Arc<dyn Backend> {
    create_backend(BackendKind::NativeCpu, Device::Cpu, Precision::F32)
}

/// Returns the native backend, then the libtorch backend on each available device.
fn list_backends(precision: Precision) -> impl Iterator<Item = Arc<dyn Backend>> {
    let gpu = tch::Cuda::is_available().then_some((BackendKind::Torch, Device::Cuda(0)));
    let backends = [(BackendKind::NativeCpu, Device::Cpu), (BackendKind::Torch, Device::Cpu)];
    backends
        .into_iter()
        .chain(gpu)
        .map(move |(kind, device)| create_backend(kind, device, precision))
}

fn compute_loss(outputs: &Tensor) -> Tensor {
    outputs.logsumexp(1, false).sum(None)
}

fn create_input_builder(graph: &Graph, model: &Model) -> InputBuilder {
    InputBuilder::new(graph, model.config.architecture, DegreeSource::Stored, None).unwrap()
}

fn run_forward(
    inputs: &InputBuilder,
    model: &Model,
    batch: bpb_client::Batch,
    dropout: DropoutConfig,
) -> Tensor {
    let input = inputs.build_input(model, batch, dropout).unwrap();
    model.forward(input, model.config.layer_count, dropout).unwrap().swap_remove(0).unwrap()
}

/// The seeds' outputs and the parameters' gradients.
struct StepResult {
    outputs: Tensor,
    gradients: Vec<Tensor>,
}

/// Runs `step` in micro-batches of at most `max_bytes`.
fn run_step(
    graph: &Graph,
    model: &Model,
    fanouts: &[Fanout],
    step: &SamplerInput,
    dropout: DropoutConfig,
    max_bytes: Option<u64>,
) -> StepResult {
    let inputs = create_input_builder(graph, model);
    let spec = BatchSpec {
        max_step_bytes: max_bytes,
        ..BatchSpec::new(fanouts.into(), inputs.columns().into())
    };
    let mut outputs = Vec::new();
    let mut sums = Vec::<Tensor>::new();
    for batch in
        Loader::new(graph, spec, [Ok(step.clone())].into_iter(), Prefetch::with_threads(1)).unwrap()
    {
        let rows = run_forward(&inputs, model, batch.unwrap(), dropout);
        let gradients = model
            .parameters
            .compute_gradients(&compute_loss(&rows))
            .unwrap()
            .into_iter()
            .enumerate();
        sums = gradients
            .map(|(index, gradient)| sums.get(index).map_or(gradient.copy(), |sum| sum + &gradient))
            .collect();
        outputs.push(rows.detach());
    }
    assert_eq!(outputs.len() > 1, max_bytes.is_some());
    StepResult { outputs: Tensor::cat(&outputs, 0), gradients: sums }
}

#[track_caller]
fn assert_same_step(tolerance: f64, model: &Model, actual: &StepResult, expected: &StepResult) {
    assert_within(
        tolerance,
        &actual.outputs,
        &expected.outputs,
        &format!("{:?}: the outputs", model.config),
    );
    for (((name, _), actual), expected) in
        model.parameters.named().iter().zip(&actual.gradients).zip(&expected.gradients)
    {
        // A target's score shifts its whole softmax, so only the leaky ReLU gives it a gradient.
        let tolerance = if name.ends_with("att_dst") { 30.0 * tolerance } else { tolerance };
        assert_within(
            tolerance,
            actual,
            expected,
            &format!("{:?}: the gradient of {name}", model.config),
        );
    }
}

struct Case {
    fixture: Fixture,
    graph: Graph,
    /// The user ids of the seeds, of which one is repeated.
    seeds: Vec<i64>,
    step: SamplerInput,
}

impl Case {
    fn new() -> Self {
        let fixture = Fixture::new(ReferenceGraph::random(400, WIDTH as usize, 3));
        let graph = fixture.open();
        let seeds = Vec::from_iter(
            [
                ReferenceGraph::SELF_LOOPED,
                ReferenceGraph::ISOLATED,
                ReferenceGraph::HUB,
                ReferenceGraph::SELF_LOOPED,
            ]
            .into_iter()
            .chain(3..70),
        );
        let nodes = fixture.read_id_maps(&graph).1;
        let step = SamplerInput::new(seeds.iter().map(|&seed| nodes[seed as usize]).collect(), 1);
        Self { fixture, graph, seeds, step }
    }

    fn assert_equals_dense(&self, config: ModelConfig, fanouts: &[Fanout], counts: &Tensor) {
        let (outputs, parameters) = compute_dense_outputs(
            &create_model(config, create_native_backend()),
            counts,
            &self.fixture.reference,
        );
        let outputs = outputs.index_select(0, &Tensor::from_slice(&self.seeds));
        let gradients = Tensor::run_backward(&[compute_loss(&outputs)], &parameters, false, false);
        let expected = StepResult { outputs, gradients };
        for backend in list_backends(Precision::F32) {
            let model = create_model(config, backend);
            let actual =
                run_step(&self.graph, &model, fanouts, &self.step, DropoutConfig::default(), None);
            assert_same_step(3e-5, &model, &actual, &expected);
        }
    }
}

#[test]
fn sampling_every_neighbor_gives_the_dense_outputs_and_gradients() {
    let case = Case::new();
    let counts = count_all_edges(&case.fixture.reference);
    for config in list_model_configs() {
        case.assert_equals_dense(config, &vec![Fanout::All; config.layer_count], &counts);
    }
}

#[test]
fn sampled_model_equals_the_dense_model_on_the_sampled_edges() {
    let case = Case::new();
    let fanouts = [4, 3, 2].map(Fanout::AtMost);
    let batch =
        case.graph.build_batch(&BatchSpec::new(fanouts.into(), Vec::new()), &case.step).unwrap();
    let ids = case.fixture.read_id_maps(&case.graph).0;
    let id = |position: usize| ids[batch.nodes()[position].0 as usize];
    // The repeated seed's second row holds the same edges as its first.
    let lists = batch.offsets().windows(2).enumerate().filter(|&(target, _)| target != 3);
    let edges = lists
        .flat_map(|(target, span)| (span[0]..span[1]).map(move |edge| (edge as usize, target)));
    let counts = count_edges(
        case.fixture.reference.node_count,
        edges.map(|(edge, target)| [id(batch.sources()[edge] as usize), id(target)]),
    );
    for config in list_model_configs()
        .filter(|config| config.layer_count == 3 && config.architecture != Architecture::Gcn)
    {
        case.assert_equals_dense(config, &fanouts, &counts);
    }
}

#[test]
fn dropout_is_the_same_on_every_backend_and_in_every_micro_batch() {
    let mut case = Case::new();
    case.step.seeds.remove(0);
    for config in list_model_configs() {
        let fanouts = vec![Fanout::AtMost(3); config.layer_count];
        let reference = create_model(config, create_native_backend());
        let run = |model: &Model, dropout, max_bytes| {
            run_step(&case.graph, model, &fanouts, &case.step, dropout, max_bytes)
        };
        let expected = run(&reference, DROPOUT, None);
        let with_other_key = run(&reference, DropoutConfig { key: 8, ..DROPOUT }, None);
        assert!(!expected.outputs.allclose(&with_other_key.outputs, 0.01, 0.0, false));
        for backend in list_backends(Precision::F32) {
            assert_same_step(
                3e-5,
                &reference,
                &run(&create_model(config, backend), DROPOUT, Some(12_000)),
                &expected,
            );
        }
    }
}

#[test]
fn bf16_products_are_near_the_f32_ones_but_not_equal() {
    let case = Case::new();
    for config in list_model_configs().filter(|config| config.layer_count == 1) {
        let run = |model: &Model| {
            run_step(&case.graph, model, &[Fanout::All], &case.step, DropoutConfig::default(), None)
        };
        let reference = create_model(config, create_native_backend());
        let expected = run(&reference);
        for backend in list_backends(Precision::Bf16) {
            let actual = run(&create_model(config, backend));
            assert_same_step(0.05, &reference, &actual, &expected);
            assert!(!actual.outputs.to_device(Device::Cpu).allclose(
                &expected.outputs,
                1e-4,
                1e-6,
                false
            ));
        }
    }
}

#[test]
fn layerwise_inference_gives_the_dense_outputs_for_any_nodes_and_memory() {
    // The graph is sparse enough that a few nodes reach only part of it.
    let mut reference_graph = ReferenceGraph::random(700, WIDTH as usize, 3);
    reference_graph.edges.truncate(1500);
    let fixture = Fixture::new(reference_graph);
    let graph = fixture.open();
    let counts = count_all_edges(&fixture.reference);
    let (ids, nodes) = fixture.read_id_maps(&graph);
    let few_nodes = [9, 2, 1, 500].map(|id| nodes[id]);
    for config in list_model_configs() {
        let expected = compute_dense_outputs(
            &create_model(config, create_native_backend()),
            &counts,
            &fixture.reference,
        )
        .0;
        // It returns the spilled bytes.
        let check = |backend, requested: Option<&[NodeId]>, memory_bytes: u64| {
            let model = create_model(config, backend);
            let group = ProcessGroup::single_process();
            let selection = requested
                .map_or(NodeSelection::AllOfType(NodeTypeId::FIRST), NodeSelection::Listed);
            let inference = LayerwiseInference::new(
                &Topology::complete(&graph),
                &group,
                &model,
                selection,
                config.layer_count,
            )
            .unwrap();
            let mut budget = InferenceBudget::new(
                &InferenceConfig {
                    memory_bytes: Some(memory_bytes),
                    scratch_directory: Some(fixture.path("")),
                },
                None,
            );
            let mut output_ids = Vec::new();
            let mut rows = Vec::new();
            let mut sink = |nodes: &[NodeId], outputs: Tensor| {
                output_ids.extend(nodes.iter().map(|node| ids[node.0 as usize] as i64));
                rows.push(outputs);
                Ok(())
            };
            inference.run(&group, &model, &mut budget, &mut |_| Ok(()), &mut sink).unwrap();
            assert_eq!(output_ids.len(), requested.map_or(700, <[_]>::len));
            let context =
                format!("{config:?} on {:?} in {memory_bytes} bytes", model.backend.kind());
            assert_close(
                &Tensor::cat(&rows, 0),
                &expected.index_select(0, &Tensor::from_slice(&output_ids)),
                &context,
            );
            budget.spilled_bytes()
        };
        for backend in list_backends(Precision::F32) {
            for requested in [None, Some(&few_nodes[..])] {
                assert_eq!(check(backend.clone(), requested, 1 << 30), 0);
            }
        }
        for requested in [None, Some(&nodes[..40])] {
            assert!(
                check(create_native_backend(), requested, 110 << 10) > 0
                    || config.hidden_width < WIDTH
            );
        }
    }
}

#[test]
#[should_panic(expected = "an edge has source 3, but the table has 3 rows")]
fn libtorch_aggregation_rejects_a_source_outside_the_table() {
    let mut adjacency = Adjacency::with_capacity(1, 1);
    adjacency.push(3, 1.0);
    adjacency.end_row();
    let backend = create_backend(BackendKind::Torch, Device::Cpu, Precision::F32);
    let _ = backend.aggregate(&adjacency, &Tensor::ones([3, 4], FLOAT), None, None);
}

#[test]
fn sampled_gcn_layer_is_an_unbiased_estimate_of_the_full_one() {
    let mut reference_graph = ReferenceGraph::random(300, WIDTH as usize, 5);
    for value in reference_graph.features.iter_mut() {
        *value += 1.0;
    }
    let fixture = Fixture::new(reference_graph);
    let graph = fixture.open();
    let config =
        list_model_configs().find(|config| config.architecture == Architecture::Gcn).unwrap();
    let model = create_model(config, create_native_backend());
    let inputs = create_input_builder(&graph, &model);
    let hub = fixture.read_id_maps(&graph).1[ReferenceGraph::HUB as usize];
    let outputs = |fanout, key| {
        let batch = graph
            .build_batch(
                &BatchSpec::new(vec![fanout], inputs.columns().into()),
                &SamplerInput::new(vec![hub], key),
            )
            .unwrap();
        tch::no_grad(|| run_forward(&inputs, &model, batch, DropoutConfig::default()))
    };
    let mean = (0..2000).map(|key| outputs(Fanout::AtMost(10), key)).sum::<Tensor>() / 2000.0;
    let full = outputs(Fanout::All, 0);
    assert!(((mean - &full).norm() / full.norm()).double_value(&[]) < 0.05);
}

#[test]
fn dropout_zeroes_values_independently_and_gradients_follow_the_mask() {
    let rows = 2000;
    let width = 64;
    let mut adjacency = Adjacency::with_capacity(rows, rows);
    for row in 0..rows as u32 {
        adjacency.push(row, 1.0);
        adjacency.end_row();
    }
    let adjacency = &Arc::new(adjacency);
    let targets = &Vec::from_iter((0..rows as u64).map(NodeId));
    let x = Tensor::ones([rows as i64, width], FLOAT).requires_grad_(true);
    let apply = |key| {
        let operand = Operand::Aggregate {
            edges: Edges { adjacency, target_ids: targets },
            with_root: false,
        };
        let activation =
            Some(NodeDropout { dropout: Dropout { probability: 0.25, key }, node_ids: targets });
        create_native_backend()
            .apply_linear(
                &Linear { operand, weight: Tensor::eye(width, FLOAT), bias: None, activation },
                &x,
            )
            .unwrap()
    };
    let out = apply(1);
    let dropped = |out: &Tensor| out.eq(0.0).to_kind(Kind::Float);
    let mask = dropped(&out);
    assert_close(&out, &((1.0 - &mask) / 0.75), "kept values are scaled up");
    assert_close(
        &Tensor::run_backward(&[out.sum(None)], &[&x], false, false)[0],
        &out,
        "the gradient",
    );
    assert!((mask.mean(None).double_value(&[]) - 0.25).abs() < 0.005);
    for other in [mask.roll(1, 0), mask.roll(1, 1), dropped(&apply(2))] {
        assert!(((&mask * other).mean(None).double_value(&[]) - 0.0625).abs() < 0.004);
    }
}

#[test]
fn adam_equals_the_libtorch_optimizer() {
    let mut parameters = Parameters::new(Device::Cpu);
    let actual = parameters.add_uniform("w".into(), &[5, 7], -1.0..1.0).unwrap();
    let mut adam =
        Adam::new(&parameters, AdamConfig { learning_rate: 0.01, weight_decay: 0.1 }).unwrap();
    let store = tch::nn::VarStore::new(Device::Cpu);
    let expected = store.root().var_copy("w", &actual);
    let mut reference = tch::nn::adam(0.9, 0.999, 0.1).build(&store, 0.01).unwrap();
    for step in 1..50 {
        let loss = |tensor: &Tensor| (tensor - (step % 3) as f64).square().sum(None);
        adam.apply_step(step, &parameters, &parameters.compute_gradients(&loss(&actual)).unwrap())
            .unwrap();
        reference.backward_step(&loss(&expected));
    }
    assert_close(&actual, &expected, "the weights");
}
