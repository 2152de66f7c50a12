//! How plans assign seeds to batches.

use std::collections::{HashMap, HashSet};

use bpb_client::{Graph, Plan, SamplerInput};
use bpb_tests::{Fixture, TestDirectory, get_test_data_path, run_bpb};
use bpb_wire::{BatchSpec, Fanout, NodeId, Role, SamplingMethod, Split};

const FANOUTS: [Fanout; 2] = [Fanout::AtMost(10), Fanout::AtMost(5)];

fn generate_graph() -> (TestDirectory, Graph, Vec<NodeId>) {
    let directory = TestDirectory::with_generated_dataset(100000);
    let graph = Graph::open(&directory.path("dataset"), Default::default()).unwrap();
    let seeds = graph.split(Split::Train).unwrap();
    (directory, graph, seeds)
}

fn collect_steps(plan: &Plan, epoch: u64) -> Vec<SamplerInput> {
    plan.epoch(epoch).map(Result::unwrap).collect()
}

#[test]
fn every_plan_visits_each_seed_once_per_epoch() {
    let graph = Fixture::small().open();
    for seed_count in [1, 2, 7, 300] {
        let seeds = &graph.split(Split::Train).unwrap()[..seed_count];
        for batch_size in [1, 2, 16, 299, 1024] {
            let shuffled = Plan::new(seeds.into(), batch_size, 3).unwrap();
            let proximity = shuffled.clone().with_proximity_order(&graph, None).unwrap();
            let balanced = [shuffled.clone(), shuffled.clone().with_labor(4), proximity.clone()]
                .map(|plan| plan.balanced(&graph, &BatchSpec::new(FANOUTS.into(), vec![])));
            for plan in [shuffled, proximity].into_iter().chain(balanced) {
                let epochs = [collect_steps(&plan, 0), collect_steps(&plan, 1)];
                for epoch in &epochs {
                    let mut seen = Vec::from_iter(epoch.iter().flat_map(|step| step.seeds.clone()));
                    seen.sort();
                    assert_eq!((&seen[..], epoch.len()), (seeds, seed_count.div_ceil(batch_size)));
                    assert!(epoch.iter().all(|step| !step.seeds.is_empty()));
                }
                assert!(
                    seed_count < 300 || batch_size > 16 || epochs[0][0].seeds != epochs[1][0].seeds
                );
                let step_count = plan.steps_per_epoch();
                assert_eq!(
                    plan.compute_loss_weights(seeds),
                    vec![(step_count as f64 / seed_count as f64) as f32; seed_count]
                );
                let resumed = plan
                    .iter_steps_from(step_count / 2)
                    .take(step_count + step_count.div_ceil(2))
                    .map(Result::unwrap);
                assert_eq!(Vec::from_iter(resumed), epochs.concat()[step_count / 2..]);
                let step_range = step_count / 2..2 * step_count - step_count / 3;
                let prefetched = plan.iter_step_range(step_range.clone(), 2).map(Result::unwrap);
                assert_eq!(Vec::from_iter(prefetched), epochs.concat()[step_range]);
            }
        }
    }
}

#[test]
fn plan_rejects_no_seeds_or_a_zero_batch_size() {
    assert!(Plan::new(Vec::new(), 8, 0).is_err() && Plan::new(vec![NodeId(0)], 0, 0).is_err());
}

/// Asserts that balanced batching has at most a third of count batching's variation in row count.
/// `batch_count` must exclude the epoch's short last batch, which would inflate the latter.
fn assert_balancing_cuts_variation(directory: &TestDirectory, batch_count: usize) {
    let [count_cv, balanced_cv] = ["count", "balanced"].map(|batching| {
        let report = run_bpb(
            directory,
            &format!(
                "bench dataset --batch-size 256 --batches {batch_count} --batching {batching} --digest --json"
            ),
        )
        .into_bench_report();
        report.rows_cv
    });
    assert!(
        3.0 * balanced_cv <= count_cv,
        "rows_cv is {balanced_cv} when balanced, {count_cv} by count"
    );
}

#[test]
#[cfg_attr(not(has_test_data), ignore = "needs BPB_TEST_DATA")]
fn balancing_cuts_row_variation_to_a_third_on_public_graphs() {
    for path in ["snap/dblp-2010.tsv.gz", "snap/soc-Epinions1.txt.gz"].map(get_test_data_path) {
        let directory = TestDirectory::default();
        std::os::unix::fs::symlink(&path, directory.path("edges.gz")).unwrap();
        directory.ingest("--edges edges.gz --undirected").assert_success();
        assert_balancing_cuts_variation(&directory, 280);
    }
}

#[test]
fn balancing_cuts_row_variation_to_a_third_on_a_graph_with_hubs() {
    let directory = TestDirectory::default();
    // A node's in-degree is the square of its id's number of trailing zero bits.
    let edges = (1..40_000u64).flat_map(|node| {
        (0..node.trailing_zeros().pow(2)).map(move |edge| (node, u64::from(edge)))
    });
    let lines = edges.map(|(node, edge)| {
        format!("{},{node}\n", bpb_sampling::random::uniform_index(node, edge, 40_000))
    });
    directory
        .write("edges.csv", String::from_iter(lines))
        .ingest("--edges edges.csv")
        .assert_success();
    assert_balancing_cuts_variation(&directory, 100);
}

#[test]
fn proximity_order_shrinks_batches_while_classes_stay_mixed() {
    let (_directory, graph, seeds) = generate_graph();
    let shuffled = Plan::new(seeds.clone(), 256, 0).unwrap();
    let compute_class_fractions = |seeds: &[NodeId]| {
        let mut fractions = [0.0; 16];
        for class in graph.read_rows::<i32>(graph.column(Role::Label).unwrap().0, seeds).unwrap() {
            fractions[class as usize] += 1.0 / seeds.len() as f64;
        }
        fractions
    };
    // Returns a batch's mean row count, and its mean total variation distance from all the classes.
    let measure_plan = |plan: Plan| {
        let spec = BatchSpec::new(FANOUTS.into(), Vec::new());
        let overall_fractions = compute_class_fractions(&seeds);
        collect_steps(&plan, 1)[..40].iter().fold((0.0, 0.0), |(rows, distance), step| {
            let batch_distance: f64 = compute_class_fractions(&step.seeds)
                .iter()
                .zip(overall_fractions)
                .map(|(fraction, overall)| (fraction - overall).abs() / 2.0)
                .sum();
            (
                rows + graph.build_batch(&spec, step).unwrap().nodes().len() as f64 / 40.0,
                distance + batch_distance / 40.0,
            )
        })
    };
    let [automatic, one_sequence] = [None, Some(1)].map(|sequences| {
        measure_plan(shuffled.clone().with_proximity_order(&graph, sequences).unwrap())
    });
    let random_order = measure_plan(shuffled);
    assert!(
        one_sequence.0 < 0.6 * random_order.0 && one_sequence.1 > 2.0 * random_order.1,
        "{one_sequence:?}, random order: {random_order:?}"
    );
    assert!(
        automatic.0 < random_order.0 && automatic.1 < random_order.1 + 0.03,
        "{automatic:?}, random order: {random_order:?}"
    );
}

#[test]
fn block_loss_weights_are_inverse_inclusion_probabilities() {
    // Dense, sparse and isolated seeds have very different inclusion probabilities.
    let seeds = Vec::from_iter((0..300).chain((1000..4000).step_by(30)).chain([9000]).map(NodeId));
    for (block_nodes, batch_size) in [(300, 40), (3000, 40), (60, 200), (1 << 20, 1024)] {
        let plan =
            Plan::new(seeds.clone(), batch_size, 0).unwrap().with_block_sampling(3, block_nodes);
        let trial_count = 20_000;
        let mut counts = HashMap::new();
        for seed in plan.iter_steps().take(trial_count).flat_map(|step| step.unwrap().seeds) {
            *counts.entry(seed).or_insert(0.0) += 1.0;
        }
        for (seed, weight) in seeds.iter().zip(plan.compute_loss_weights(&seeds)) {
            let expected = trial_count as f64 / (f64::from(weight) * seeds.len() as f64);
            assert!(
                (counts[seed] - expected).abs() < 5.0 * expected.sqrt(),
                "{seed:?}: {} samples, expected {expected}",
                counts[seed]
            );
        }
    }
}

#[test]
fn block_batch_is_the_subgraph_induced_by_its_blocks() {
    let fixture = Fixture::small();
    let graph = fixture.open();
    let (ids, nodes) = fixture.read_id_maps(&graph);
    let plan =
        Plan::new(graph.split(Split::Train).unwrap(), 50, 0).unwrap().with_block_sampling(4, 200);
    for step in collect_steps(&plan, 0) {
        let SamplingMethod::Block { blocks } = &step.method else { panic!("{step:?}") };
        let block_nodes = HashSet::<u64>::from_iter(blocks.iter().cloned().flatten());
        let batch =
            graph.build_batch(&BatchSpec::new(vec![Fanout::All; 2], Vec::new()), &step).unwrap();
        assert!(
            block_nodes.len() <= 204
                && batch.nodes().iter().all(|node| block_nodes.contains(&node.0))
        );
        for (target, edges) in batch.nodes().iter().zip(batch.offsets().windows(2)) {
            let neighbors = fixture
                .reference
                .list_in_neighbors(ids[target.0 as usize])
                .into_iter()
                .map(|id| nodes[id]);
            let mut expected =
                Vec::from_iter(neighbors.filter(|node| block_nodes.contains(&node.0)));
            expected.sort();
            let sources = &batch.sources()[edges[0] as usize..edges[1] as usize];
            assert_eq!(
                Vec::from_iter(sources.iter().map(|&source| batch.nodes()[source as usize])),
                expected
            );
        }
    }
}

#[test]
fn balanced_batches_covering_most_nodes_stay_near_the_batch_size() {
    let graph = Fixture::small().open();
    let plan = Plan::new(graph.split(Split::Train).unwrap(), 60, 0)
        .unwrap()
        .balanced(&graph, &BatchSpec::new(FANOUTS.into(), vec![]));
    let counts = Vec::from_iter(plan.iter_steps().take(200).map(|step| step.unwrap().seeds.len()));
    let total_deviation = counts.iter().map(|count| count.abs_diff(60)).sum::<usize>();
    assert!(
        total_deviation < 200 * 6 && counts.iter().all(|count| (30..=100).contains(count)),
        "{counts:?}"
    );
}
