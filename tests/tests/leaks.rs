//! Random graphs with random labels, on which only a leak can beat chance.

use std::collections::BTreeSet;
use std::fmt::Write;

use bpb_tests::{TestDirectory, get_seed_range, run_trainer, write_npy};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

const NODE_COUNT: u32 = 1000;
const EDGE_COUNT: usize = 2000;
const FEATURE_COUNT: usize = 32;
const JOB: &str =
    "--fanouts 5,5 --hidden 32 --batch-size 128 --lr 0.01 --epochs 4 --threads 1 --json";
/// The default split tests 200 links, so this is over three standard deviations of the AUC.
const MAX_CHANCE_AUC: f64 = 0.6;

/// An additional edge type that repeats the predicted type's edges.
#[derive(Clone, Copy, Debug)]
struct EdgeCopy {
    name: &'static str,
    is_reversed: bool,
    /// The index of the first edge that is copied.
    first_edge: usize,
}

impl EdgeCopy {
    const fn forward(name: &'static str, first_edge: usize) -> Self {
        Self { name, is_reversed: false, first_edge }
    }

    const fn reversed(name: &'static str, first_edge: usize) -> Self {
        Self { name, is_reversed: true, first_edge }
    }
}

/// The edge types of a dataset: the predicted `target`, and copies of its edges under other names.
#[derive(Clone, Copy, Debug)]
struct EdgeSchema {
    target: &'static str,
    is_undirected: bool,
    copies: &'static [EdgeCopy],
}

const SCHEMAS: [EdgeSchema; 6] = [
    EdgeSchema { target: "a:links:a", is_undirected: false, copies: &[] },
    EdgeSchema { target: "a:links:a", is_undirected: true, copies: &[] },
    EdgeSchema {
        target: "a:links:a",
        is_undirected: false,
        copies: &[EdgeCopy::reversed("a:mentions:a", 1), EdgeCopy::forward("a:cites:a", 2)],
    },
    EdgeSchema {
        target: "a:links:b",
        is_undirected: false,
        copies: &[EdgeCopy::reversed("b:by:a", 0), EdgeCopy::reversed("b:rev_links:a", 0)],
    },
    EdgeSchema {
        target: "a:links:b",
        is_undirected: false,
        copies: &[EdgeCopy::reversed("b:by:a", 1)],
    },
    EdgeSchema {
        target: "a:links:b",
        is_undirected: true,
        copies: &[EdgeCopy::forward("a:views:b", 1)],
    },
];

/// How the predicted edge type is split, and which edge types have timestamps.
#[derive(Clone, Copy, Debug)]
struct SplitConfig {
    /// The keys to add to the predicted type's section of the schema file.
    keys: &'static str,
    target_has_times: bool,
    copies_have_times: bool,
}

const RANDOM_SPLIT: &str = "edge-split = '0.7,0.1,0.2'";
const TIME_SPLIT: &str = "edge-split = '0.7,0.1,0.2'\nedge-split-by = 'time'";
const SPLITS: [SplitConfig; 5] = [
    SplitConfig { keys: "", target_has_times: false, copies_have_times: false },
    SplitConfig { keys: RANDOM_SPLIT, target_has_times: false, copies_have_times: false },
    SplitConfig { keys: "", target_has_times: true, copies_have_times: true },
    SplitConfig { keys: TIME_SPLIT, target_has_times: true, copies_have_times: true },
    SplitConfig { keys: TIME_SPLIT, target_has_times: true, copies_have_times: false },
];

/// Ingests distinct random edges with random times, between nodes with random features and labels.
fn create_dataset(edge_schema: EdgeSchema, split: SplitConfig, seed: u64) -> TestDirectory {
    let EdgeSchema { target, is_undirected, copies } = edge_schema;
    let directory = TestDirectory::default();
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut schema = String::new();
    for name in BTreeSet::from([&target[..1], &target[target.len() - 1..]]) {
        let features =
            (0..NODE_COUNT as usize * FEATURE_COUNT).map(|_| rng.random_range(-2f32..2.0));
        let shape = [NODE_COUNT as usize, FEATURE_COUNT];
        write_npy(directory.path(&format!("{name}.npy")), &shape, &Vec::from_iter(features));
        writeln!(schema, "[nodes.{name}]\nfeatures = '{name}.npy'").unwrap();
        if name == "a" {
            let labels = Vec::from_iter((0..NODE_COUNT).map(|_| rng.random_range(0..4i64)));
            write_npy(directory.path("labels.npy"), &shape[..1], &labels);
            schema += "labels = 'labels.npy'\nsplit = '0.5,0.1,0.4'\n";
        }
    }
    let mut pairs = BTreeSet::new();
    let mut edges = Vec::new();
    while edges.len() < EDGE_COUNT {
        let [source, destination] = [0; 2].map(|_| rng.random_range(0..NODE_COUNT));
        if source != destination && pairs.insert((source.min(destination), source.max(destination)))
        {
            edges.push([source, destination, rng.random_range(0..1_000_000)]);
        }
    }
    for (index, copy) in [EdgeCopy::forward(target, 0)].iter().chain(copies).enumerate() {
        let &EdgeCopy { name, is_reversed, first_edge } = copy;
        // A type and its exact reverse must both have times, or neither.
        let has_times =
            if first_edge > 0 { split.copies_have_times } else { split.target_has_times };
        let mut text = format!("source,target{}\n", if has_times { ",time" } else { "" });
        for edge in &edges[first_edge..] {
            let [source, destination] =
                [is_reversed, !is_reversed].map(|end| edge[usize::from(end)]);
            let time = if has_times { format!(",{}", edge[2]) } else { String::new() };
            writeln!(text, "{source},{destination}{time}").unwrap();
        }
        directory.write(&format!("{index}.csv"), text);
        let keys = if index == 0 { split.keys } else { "" };
        writeln!(
            schema,
            "[edges.'{name}']\nfile = '{index}.csv'\nundirected = {is_undirected}\n{keys}"
        )
        .unwrap();
    }
    directory.write("schema.toml", schema).ingest("--from schema.toml").assert_success();
    directory
}

/// Returns the rows of the CSV file that `predict` writes with `options`, without its header.
fn run_prediction(directory: &TestDirectory, options: &str) -> Vec<Vec<f64>> {
    run_trainer(directory, &format!("predict dataset --model-dir run --output out.csv {options}"))
        .assert_success();
    let text = std::fs::read_to_string(directory.path("out.csv")).unwrap();
    let parse_row = |line: &str| line.split(',').map(|cell| cell.parse().unwrap()).collect();
    text.lines().skip(1).map(parse_row).collect()
}

fn compute_auc(positives: &[f64], negatives: &[f64]) -> f64 {
    let count_lower = |score: &f64| negatives.iter().filter(|negative| *negative < score).count();
    positives.iter().map(count_lower).sum::<usize>() as f64
        / (positives.len() * negatives.len()) as f64
}

/// Returns the test AUC as training reports it, and as `--pairs` and exported embeddings give it.
fn measure_link_aucs(directory: &TestDirectory, is_bipartite: bool, options: &str) -> [f64; 3] {
    let job =
        format!("dataset {JOB} --task link --edge-type links --out run --overwrite {options}");
    let reported_auc = run_trainer(directory, &job).into_training_report().get_metric("test_auc");
    let links = run_prediction(directory, "--split test");
    let mut pairs = Vec::from_iter(links.iter().map(|row| [row[0] as usize, row[1] as usize]));
    pairs.extend(
        (0..links.len())
            .map(|index| [pairs[index][0], index * 7 % NODE_COUNT as usize])
            .collect::<Vec<_>>(),
    );
    let lines = pairs.iter().map(|[source, target]| format!("{source},{target}\n"));
    directory.write("pairs.csv", "source,target\n".to_owned() + &String::from_iter(lines));
    let pair_scores =
        Vec::from_iter(run_prediction(directory, "--pairs pairs.csv").iter().map(|row| row[2]));

    let export = |name| run_prediction(directory, &format!("--embeddings --node-type {name}"));
    let sources = export("a");
    let destinations = if is_bipartite { export("b") } else { sources.clone() };
    let compute_dot_product = |&[source, destination]: &[usize; 2]| {
        sources[source].iter().zip(&destinations[destination]).skip(1).map(|(a, b)| a * b).sum()
    };
    let embedding_scores: Vec<f64> = pairs.iter().map(compute_dot_product).collect();
    let [pair_auc, embedding_auc] = [pair_scores, embedding_scores]
        .map(|scores| compute_auc(&scores[..links.len()], &scores[links.len()..]));
    [reported_auc, pair_auc, embedding_auc]
}

#[test]
fn link_scores_are_at_chance_for_every_schema_and_split() {
    let check_schema = |edge_schema: EdgeSchema, seed| {
        for split in SPLITS {
            let directory = create_dataset(edge_schema, split, seed);
            let aucs = measure_link_aucs(&directory, edge_schema.target.ends_with('b'), "");
            assert!(
                aucs.iter().all(|auc| (auc - 0.5).abs() < MAX_CHANCE_AUC - 0.5),
                "{aucs:?} for {edge_schema:?} and {split:?}, seed {seed}"
            );
        }
    };
    for seed in get_seed_range(1) {
        for edge_schemas in SCHEMAS.chunks(2) {
            std::thread::scope(|scope| {
                for &edge_schema in edge_schemas {
                    scope.spawn(move || check_schema(edge_schema, seed));
                }
            });
        }
    }
}

#[test]
fn kept_sibling_type_leaks_through_every_interface() {
    let directory = create_dataset(SCHEMAS[5], SPLITS[1], 0);
    let aucs = measure_link_aucs(&directory, true, "--keep-edge-types views");
    assert!(aucs.iter().all(|&auc| auc > 0.8), "{aucs:?}");
    let export =
        |visible| run_prediction(&directory, &format!("--embeddings --node-type a {visible}"));
    assert!(export("") == export("--visible-edges train"));
    assert!(export("") != export("--visible-edges all"));
    run_trainer(&directory, "dataset --task link --edge-type links --keep-edge-types links")
        .assert_error_contains(&["links is the predicted edge type"]);
}

#[test]
fn node_accuracy_on_random_labels_is_at_chance() {
    for seed in get_seed_range(1) {
        for (index, edge_schema) in SCHEMAS.into_iter().enumerate() {
            let directory = create_dataset(edge_schema, SPLITS[index % 2 * 2], seed);
            let is_timed = index % 2 == 1;
            if is_timed {
                run_trainer(&directory, &format!("dataset {JOB}"))
                    .assert_error_contains(&["--temporal off"]);
            }
            let options = if is_timed { "--temporal off" } else { "" };
            let report =
                run_trainer(&directory, &format!("dataset {JOB} {options}")).into_training_report();
            let accuracy = report.get_metric("test_accuracy");
            assert!(
                (0.17..0.33).contains(&accuracy),
                "{accuracy} for {edge_schema:?}, seed {seed}"
            );
        }
    }
}
