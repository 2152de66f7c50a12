//! Batches match a reference builder's, in every way that a client can open a graph.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use bpb_client::{Batch, Graph, Loader, LoaderHooks, Plan, Prefetch, SamplerInput, StoreChoice};
use bpb_sampling::random::fold_in;
use bpb_sampling::{AdjacencyLists, UniformSampler};
use bpb_tests::{Fixture, ReferenceGraph, TestCluster, run_bpb};
use bpb_wire::{BatchSpec, Extent, Fanout, HopSamplingParams, NodeId, Role, Split};

#[derive(Debug, Default, PartialEq)]
struct ReferenceBatch {
    nodes: Vec<NodeId>,
    nodes_per_hop: Vec<u32>,
    edges_per_hop: Vec<u32>,
    offsets: Vec<u32>,
    sources: Vec<u32>,
    features: Vec<f32>,
    labels: Vec<i32>,
}

impl From<&Batch> for ReferenceBatch {
    fn from(batch: &Batch) -> Self {
        Self {
            nodes: batch.nodes().into(),
            nodes_per_hop: batch.shape().nodes_per_hop.clone(),
            edges_per_hop: batch.shape().edges_per_hop.clone(),
            offsets: batch.offsets().into(),
            sources: batch.sources().into(),
            features: batch.column(0).into(),
            labels: batch.column(1).into(),
        }
    }
}

/// Builds batches directly from the input's edge list and feature rows, one edge at a time.
struct ReferenceBuilder<'a> {
    graph: &'a ReferenceGraph,
    ids: Vec<usize>,
    nodes: Vec<NodeId>,
}

impl<'a> ReferenceBuilder<'a> {
    fn new(fixture: &'a Fixture) -> Self {
        let (ids, nodes) = fixture.read_id_maps(&fixture.open());
        Self { graph: &fixture.reference, ids, nodes }
    }

    fn sample_neighbors(&self, node: NodeId, params: &HopSamplingParams) -> Vec<NodeId> {
        let mut neighbors = Vec::from_iter(
            self.graph
                .list_in_neighbors(self.ids[node.0 as usize])
                .into_iter()
                .map(|id| self.nodes[id]),
        );
        neighbors.sort();
        let mut chosen = Vec::new();
        UniformSampler::default().sample_edges(
            params.fanout,
            params.rng_key,
            node,
            0,
            neighbors.len() as u64,
            &mut chosen,
        );
        chosen.into_iter().map(|edge| neighbors[edge as usize]).collect()
    }

    fn build_batch(&self, fanouts: &[Fanout], step: &SamplerInput) -> ReferenceBatch {
        let seed_count = step.seeds.len();
        let mut batch = ReferenceBatch {
            nodes: step.seeds.clone(),
            nodes_per_hop: vec![seed_count as u32],
            offsets: vec![0],
            ..Default::default()
        };
        let mut positions: HashMap<_, _> =
            (0..seed_count).rev().map(|index| (step.seeds[index], index as u32)).collect();
        let mut frontier = 0..seed_count;
        for (hop, &fanout) in (0..).zip(fanouts) {
            let previous_edge_count = batch.sources.len();
            for target in frontier.clone() {
                for source in self.sample_neighbors(
                    batch.nodes[target],
                    &HopSamplingParams::new(fanout, fold_in(step.rng_key, hop)),
                ) {
                    batch.sources.push(*positions.entry(source).or_insert_with(|| {
                        batch.nodes.push(source);
                        batch.nodes.len() as u32 - 1
                    }));
                }
                batch.offsets.push(batch.sources.len() as u32);
            }
            frontier = frontier.end..batch.nodes.len();
            batch.nodes_per_hop.push(frontier.len() as u32);
            batch.edges_per_hop.push((batch.sources.len() - previous_edge_count) as u32);
        }
        batch.features = batch
            .nodes
            .iter()
            .flat_map(|node| self.graph.get_features(self.ids[node.0 as usize]))
            .copied()
            .collect();
        batch.labels = step
            .seeds
            .iter()
            .map(|node| self.graph.labels[self.ids[node.0 as usize]] as i32)
            .collect();
        batch
    }
}

fn build_spec(graph: &Graph, fanouts: &[Fanout]) -> BatchSpec {
    let get_column = |role| graph.column(role).unwrap().0;
    BatchSpec::new(
        fanouts.into(),
        vec![
            (get_column(Role::Features), Extent::AllNodes),
            (get_column(Role::Label), Extent::Seeds),
        ],
    )
}

/// Opens the graph embedded, through a local store, and as a remote client of the stores.
fn open_in_all_modes(fixture: &Fixture, stores: &TestCluster) -> [Graph; 3] {
    let open_cluster = |choice| Graph::open(&stores.config_path(), choice).unwrap();
    let graphs = [fixture.open(), open_cluster(StoreChoice::Auto), open_cluster(StoreChoice::None)];
    let locations = graphs.each_ref().map(Graph::describe_builder_location);
    assert_eq!(
        locations,
        [
            "in this process, with the data all in DRAM",
            "in store 0, through shared memory",
            "in this process, from the stores"
        ]
    );
    graphs
}

#[test]
fn batches_match_the_reference_builder_for_edge_case_seeds() {
    let fixture = Fixture::small();
    let reference = ReferenceBuilder::new(&fixture);
    let stores = TestCluster::start(&fixture, "cluster", 3);
    let [hub, isolated, self_looped] =
        [ReferenceGraph::HUB, ReferenceGraph::ISOLATED, ReferenceGraph::SELF_LOOPED]
            .map(|id| reference.nodes[id as usize]);
    let edge_case_seeds = [
        vec![isolated],
        vec![self_looped],
        vec![hub, self_looped, hub, isolated, self_looped, hub],
    ];
    let mut steps = Vec::from_iter(
        edge_case_seeds.into_iter().zip(0..).map(|(seeds, key)| SamplerInput::new(seeds, key)),
    );
    steps.extend(
        Plan::new(fixture.open().split(Split::Train).unwrap(), 128, 0)
            .unwrap()
            .epoch(0)
            .map(Result::unwrap),
    );
    assert_eq!(steps.last().unwrap().seeds.len(), 300 % 128);

    for graph in open_in_all_modes(&fixture, &stores) {
        for fanouts in ["4,3,2", "-1,-1", "50,0,1", "1"] {
            let fanouts = Vec::from_iter(fanouts.split(',').map(|text| text.parse().unwrap()));
            let loader = Loader::new(
                &graph,
                build_spec(&graph, &fanouts),
                steps.clone().into_iter().map(Ok),
                Prefetch::with_threads(2),
            )
            .unwrap();
            let actual = Vec::from_iter(loader.map(|batch| ReferenceBatch::from(&batch.unwrap())));
            assert_eq!(
                actual,
                Vec::from_iter(steps.iter().map(|step| reference.build_batch(&fanouts, step)))
            );
        }
    }
}

#[test]
fn engine_lookups_preserve_the_order_of_duplicate_nodes() {
    let fixture = Fixture::small();
    let reference = ReferenceBuilder::new(&fixture);
    let stores = TestCluster::start(&fixture, "cluster", 2);
    let nodes = Vec::from_iter((0..1500).map(|index| NodeId(fold_in(0, index) % 600)));
    let params = &HopSamplingParams::new(Fanout::AtMost(3), 5);
    let sample_reference = |params: &HopSamplingParams| {
        Vec::from_iter(nodes.iter().map(|&node| reference.sample_neighbors(node, params)))
    };
    for graph in open_in_all_modes(&fixture, &stores) {
        let engine = graph.engine();
        let mut adjacency = AdjacencyLists::default();
        engine.sample_neighbors(&nodes, params, &mut adjacency).unwrap();
        assert_eq!(Vec::from_iter(adjacency.iter()), sample_reference(params));
        engine.read_neighbors(&nodes, &mut adjacency).unwrap();
        assert_eq!(Vec::from_iter(adjacency.iter()), sample_reference(&HopSamplingParams::ALL));
        let features = graph.column(Role::Features).unwrap().0;
        let rows = Vec::from_iter(
            nodes
                .iter()
                .flat_map(|node| fixture.reference.get_features(reference.ids[node.0 as usize]))
                .copied(),
        );
        assert_eq!(graph.read_rows::<f32>(features, &nodes).unwrap(), rows);
        assert!(graph.read_rows::<f32>(features, &[]).unwrap().is_empty());
        assert!(
            graph
                .read_rows::<f32>(features, &[NodeId(600)])
                .unwrap_err()
                .to_string()
                .contains("no node 600")
        );
    }
}

#[test]
fn messages_longer_than_a_frame_are_reassembled() {
    let mut reference = ReferenceGraph::random(64, 1, 2);
    reference.edges.extend((0..1_200_000).map(|index| [index % 64, ReferenceGraph::HUB]));
    let fixture = Fixture::new(reference);
    let stores = TestCluster::start(&fixture, "cluster", 2);
    let [embedded, _, remote] = open_in_all_modes(&fixture, &stores);
    let all_nodes = Vec::from_iter((0..64).map(NodeId));
    let repeated_nodes = Vec::from_iter((0..1_100_000).map(|index| NodeId(index % 64)));
    let results = [embedded, remote].map(|graph| {
        let mut adjacency = AdjacencyLists::default();
        let mut sampled = AdjacencyLists::default();
        graph.read_neighbors(&all_nodes, &mut adjacency).unwrap();
        graph
            .sample_neighbors(
                &repeated_nodes,
                &HopSamplingParams::new(Fanout::AtMost(1), 1),
                &mut sampled,
            )
            .unwrap();
        (
            adjacency,
            sampled,
            graph
                .read_rows::<f32>(graph.column(Role::Features).unwrap().0, &repeated_nodes)
                .unwrap(),
        )
    });
    assert_eq!(results[0].0.neighbors.len(), fixture.reference.edges.len());
    assert!(results[0] == results[1]);
}

#[test]
fn collected_batches_stay_valid_after_their_loader_is_dropped() {
    let fixture = Fixture::small();
    let reference = ReferenceBuilder::new(&fixture);
    let stores = TestCluster::start(&fixture, "cluster", 1);
    let fanouts = [Fanout::AtMost(3); 2];
    for graph in open_in_all_modes(&fixture, &stores) {
        let plan = Plan::new(graph.split(Split::Train).unwrap(), 20, 0).unwrap();
        for prefetch in
            [Prefetch { slot_count: 1, ..Prefetch::with_threads(1) }, Prefetch::with_threads(3)]
        {
            let batches = Vec::from_iter(
                Loader::new(&graph, build_spec(&graph, &fanouts), plan.epoch(0), prefetch).unwrap(),
            );
            assert_eq!(batches.len(), 15);
            for (batch, step) in batches.into_iter().zip(plan.epoch(0)) {
                assert_eq!(
                    ReferenceBatch::from(&batch.unwrap()),
                    reference.build_batch(&fanouts, &step.unwrap())
                );
            }
        }
    }
}

#[test]
fn retained_batch_does_not_stall_builder_threads() {
    let fixture = Fixture::small();
    let (sender, receiver) = mpsc::channel();
    let graph = fixture.open();
    let threads = 2;
    let consumed_count = 40;
    let plan = Plan::new(graph.split(Split::Train).unwrap(), 20, 0).unwrap();
    let notify = move |_: &Batch| Ok(Box::new(sender.send(())) as _);
    let spec = build_spec(&graph, &[Fanout::AtMost(3)]);
    let prefetch = Prefetch::with_threads(threads);
    let hooks = LoaderHooks { prepare: Some(Arc::new(notify)), ..LoaderHooks::default() };
    let mut loader = Loader::with_hooks(&graph, spec, plan.iter_steps(), prefetch, hooks).unwrap();
    let _retained = loader.next();
    let _last = loader.by_ref().take(consumed_count - 1).last();
    for count in 0..consumed_count + threads {
        assert!(
            receiver.recv_timeout(Duration::from_secs(30)).is_ok(),
            "only {count} batches were built"
        );
    }
}

#[test]
fn batches_example_visits_every_training_node() {
    let output = bpb_tests::run_binary("examples/batches", Fixture::small(), "dataset")
        .assert_success()
        .stdout;
    assert!(output.starts_with("300 seeds, ") && output.lines().count() == 1, "{output}");
}

#[test]
fn batch_digest_is_independent_of_thread_and_store_counts() {
    let directory = tempfile::TempDir::new().unwrap();
    run_bpb(&directory, "generate dataset --nodes 5000").assert_success();
    let compute_digest = |arguments: &str| {
        let report = run_bpb(
            &directory,
            &format!("bench {arguments} --batch-size 96 --batches 25 --digest --json"),
        )
        .into_bench_report();
        report.batch_digest
    };
    let expected = compute_digest("dataset --threads 1");
    assert_eq!(compute_digest("dataset --threads 4"), expected);
    assert_ne!(compute_digest("dataset --seed 1"), expected);
    for store_count in [1, 2, 4] {
        let _stores = TestCluster::start(&directory, &format!("of{store_count}"), store_count);
        for options in [
            "--threads 1".into(),
            format!("--threads 4 --store {}", store_count - 1),
            "--store none".into(),
        ] {
            assert_eq!(
                compute_digest(&format!("of{store_count}/cluster.toml {options}")),
                expected,
                "{store_count} stores, {options}"
            );
        }
    }
}

#[test]
fn store_without_partitions_builds_correct_batches() {
    let fixture = Fixture::new(ReferenceGraph::random(12, 2, 0));
    let _stores = TestCluster::start(&fixture, "cluster", 3);
    let compute_digest = |source: &str| {
        run_bpb(&fixture, &format!("bench {source} --batch-size 1 --batches 9 --digest --json"))
            .into_bench_report()
            .batch_digest
    };
    assert_eq!(compute_digest("cluster/cluster.toml --store 2"), compute_digest("dataset"));
}

/// Formats the sampled tree of the node at `position`, with each node's first feature.
fn format_tree(batch: &ReferenceBatch, position: usize, hops: usize) -> String {
    let width = batch.features.len() / batch.nodes.len();
    let root = format!("{}:{}", batch.nodes[position].0, batch.features[position * width]);
    let Some(hops) = hops.checked_sub(1) else { return root };
    let sources =
        &batch.sources[batch.offsets[position] as usize..batch.offsets[position + 1] as usize];
    root + &format!(
        "{:?}",
        Vec::from_iter(sources.iter().map(|&source| format_tree(batch, source as usize, hops)))
    )
}

#[test]
fn micro_batches_preserve_each_seeds_subgraph_within_the_byte_limit() {
    let fixture = Fixture::small();
    let reference = ReferenceBuilder::new(&fixture);
    let stores = TestCluster::start(&fixture, "cluster", 2);
    let fanouts = [4, 3, 2].map(Fanout::AtMost);
    let list_trees = |batch: &ReferenceBatch| {
        Vec::from_iter(
            batch
                .labels
                .iter()
                .enumerate()
                .map(|(seed, label)| (*label, format_tree(batch, seed, 3))),
        )
    };
    for graph in open_in_all_modes(&fixture, &stores) {
        let plan = Plan::new(graph.split(Split::Train).unwrap(), 70, 0).unwrap();
        let spec = BatchSpec { max_step_bytes: Some(9000), ..build_spec(&graph, &fanouts) };
        for is_collected in [false, true] {
            let loader =
                Loader::new(&graph, spec.clone(), plan.epoch(0), Prefetch::with_threads(3))
                    .unwrap();
            let mut micro_batches: Box<dyn Iterator<Item = _>> = if is_collected {
                Box::new(Vec::from_iter(loader).into_iter())
            } else {
                Box::new(loader)
            };
            for step in plan.epoch(0) {
                let mut actual = Vec::new();
                let mut micro_batch_count = 0;
                for micro_batch in micro_batches.by_ref().map(Result::unwrap) {
                    assert!(micro_batch.memory_bytes() <= 9000);
                    actual.extend(list_trees(&ReferenceBatch::from(&micro_batch)));
                    micro_batch_count += 1;
                    if micro_batch.ends_step() {
                        break;
                    }
                }
                assert!(
                    micro_batch_count > 1
                        && actual == list_trees(&reference.build_batch(&fanouts, &step.unwrap()))
                );
            }
            assert!(micro_batches.next().is_none());
        }
    }
}
