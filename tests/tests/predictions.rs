//! End-to-end tests from input tables to a prediction file, for every kind of label.

use std::collections::BTreeMap;
use std::fs::{self, File};

use arrow_array::cast::AsArray;
use arrow_array::types::Float32Type;
use bpb_sampling::random::uniform_index;
use bpb_tests::reports::{PredictionReport, TrainingReport};
use bpb_tests::{Fixture, ReferenceGraph, TestCluster, TestDirectory, run_bpb, run_trainer};
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

const NODE_COUNT: u64 = 600;

fn format_id(node: u64) -> String {
    if node == 1 { "=1+1".into() } else { format!("user {}", node * 7919 % 10007) }
}

/// Returns two features between -1 and 1.
fn compute_features(node: u64) -> [f32; 2] {
    [0, 1].map(|column| uniform_index(node, column, 2001) as f32 / 1000.0 - 1.0)
}

/// Trains to `run/` on labels that are a function of the features. Every tenth node is unlabeled.
fn train_model(
    format_label: impl Fn([f32; 2]) -> String,
    options: &str,
) -> (TestDirectory, TrainingReport) {
    let format_node = |node| {
        let [x, y] = compute_features(node);
        let split = ["train", "train", "train", "valid", "test"][node as usize / 10 % 5];
        format!(
            "{},{x},{y},{},{split}\n",
            format_id(node),
            if node % 10 == 0 { String::new() } else { format_label([x, y]) }
        )
    };
    let format_edge = |edge| {
        format!(
            "{},{}\n",
            format_id(uniform_index(1, edge, NODE_COUNT)),
            format_id(uniform_index(2, edge, NODE_COUNT))
        )
    };
    let directory = TestDirectory::default();
    directory.write(
        "nodes.csv",
        "id,x,y,label,split\n".to_owned() + &String::from_iter((0..NODE_COUNT).map(format_node)),
    );
    directory.write(
        "edges.csv",
        "source,target\n".to_owned() + &String::from_iter((0..3 * NODE_COUNT).map(format_edge)),
    );
    directory.ingest(&format!("--nodes nodes.csv --edges edges.csv {options}")).assert_success();
    let job = "dataset --fanouts 3,3 --hidden 32 --dropout 0 --lr 0.02 --batch-size 64 --epochs 40 --out run --json";
    let report = run_trainer(&directory, job).into_training_report();
    (directory, report)
}

/// Runs `predict`, and returns the output's header and the remaining cells of each id's row.
fn run_prediction(
    directory: impl AsRef<std::path::Path>,
    arguments: &str,
) -> (String, BTreeMap<String, Vec<String>>) {
    run_trainer(&directory, &format!("predict {arguments} --model-dir run --output out.csv"))
        .assert_success();
    let text = fs::read_to_string(directory.as_ref().join("out.csv")).unwrap();
    let (header, rows) = text.split_once('\n').unwrap();
    let parse_row = |line: &str| {
        let mut cells = line.split(',').map(String::from);
        (cells.next().unwrap().trim_start_matches('\'').to_owned(), cells.collect())
    };
    (header.into(), rows.lines().map(parse_row).collect())
}

/// Returns the labeled test nodes.
fn list_test_nodes() -> impl Iterator<Item = u64> {
    (0..NODE_COUNT).filter(|node| node / 10 % 5 == 4 && node % 10 != 0)
}

/// Returns an npy file's header, without spaces, and its data.
fn read_npy(directory: impl AsRef<std::path::Path>, name: &str) -> (String, Vec<u8>) {
    let bytes = fs::read(directory.as_ref().join(name)).unwrap();
    let (header, data) = bytes[10..].split_at(u16::from_le_bytes([bytes[8], bytes[9]]).into());
    (String::from_utf8(header.into()).unwrap().replace(' ', ""), data.into())
}

#[test]
fn predictions_use_class_names_and_user_ids_in_every_format() {
    let get_class = |[x, y]: [f32; 2]| {
        if x > 0.3 {
            "east"
        } else if y > 0.0 {
            "north"
        } else {
            "south"
        }
        .to_owned()
    };
    let (directory, report) = train_model(get_class, "");
    let (header, rows) = run_prediction(&directory, "dataset --scores");
    assert_eq!(
        (header.as_str(), rows.len()),
        ("id,class,score_east,score_north,score_south", NODE_COUNT as usize)
    );
    let correct_count = list_test_nodes()
        .filter(|&node| rows[&format_id(node)][0] == get_class(compute_features(node)))
        .count();
    assert_eq!(
        correct_count as f64 / list_test_nodes().count() as f64,
        report.get_metric("test_accuracy")
    );
    assert!(
        correct_count > 90
            && fs::read_to_string(directory.path("out.csv")).unwrap().contains("\n'=1+1,")
    );
    for store_count in [1, 3] {
        let _stores = TestCluster::start(&directory, &format!("of{store_count}"), store_count);
        assert_eq!(run_prediction(&directory, &format!("of{store_count} --scores")).1, rows);
    }

    run_trainer(&directory, "predict dataset --model-dir run --output out.PARQUET --scores")
        .assert_success();
    let table =
        ParquetRecordBatchReader::try_new(File::open(directory.path("out.PARQUET")).unwrap(), 1000)
            .unwrap()
            .next()
            .unwrap()
            .unwrap();
    assert_eq!(table.num_rows(), rows.len());
    for row in 0..table.num_rows() {
        let expected = &rows[table["id"].as_string::<i32>().value(row)];
        assert_eq!(table["class"].as_string::<i32>().value(row), expected[0]);
        assert_eq!(
            table["score_south"].as_primitive::<Float32Type>().value(row),
            expected[3].parse::<f32>().unwrap()
        );
    }

    let requested_ids = [format_id(5), format_id(1), format_id(300), format_id(5)];
    for list in [
        requested_ids.join("\n"),
        format!("Nodes to score\r\n\r\nID;note\r\n{};x\r\n", requested_ids.join(";x\r\n")),
    ] {
        directory.write("list.csv", list);
        run_trainer(
            &directory,
            "predict dataset --model-dir run --output out.npy --nodes list.csv",
        )
        .assert_success();
        let read_strings = |name, length: usize| {
            let (header, data) = read_npy(&directory, name);
            assert!(header.contains(&format!("<U{length}")) && header.contains("(4,)"), "{header}");
            let decode = |code_units: &[u8]| {
                String::from_iter(
                    code_units.iter().filter(|&&byte| byte != 0).map(|&byte| char::from(byte)),
                )
            };
            Vec::from_iter(data.chunks(4 * length).map(decode))
        };
        assert_eq!(read_strings("out.ids.npy", 9), requested_ids);
        assert_eq!(
            read_strings("out.npy", 5),
            requested_ids.each_ref().map(|id| rows[id][0].clone())
        );
    }
    assert_eq!(run_prediction(&directory, "dataset --split test").1.len(), 120);
    directory.write("list.csv", format!("{}\nnobody\n", format_id(5)));
    run_trainer(&directory, "predict dataset --model-dir run --output out.csv --nodes list.csv")
        .assert_error_contains(&["list.csv", "line 2", "nobody"]);
}

#[test]
fn binary_label_auc_matches_the_predicted_logits() {
    let (directory, report) = train_model(|[x, y]| u8::from(x + y > 0.8).to_string(), "");
    let rows = run_prediction(&directory, "dataset --logits").1;
    let list_scores = |is_positive| {
        let nodes = list_test_nodes()
            .filter(move |&node| (compute_features(node).iter().sum::<f32>() > 0.8) == is_positive);
        Vec::from_iter(nodes.map(|node| {
            rows[&format_id(node)][1].parse::<f32>().unwrap()
                - rows[&format_id(node)][0].parse::<f32>().unwrap()
        }))
    };
    let positive_scores = list_scores(true);
    let negative_scores = list_scores(false);
    let ordered_pair_count = positive_scores
        .iter()
        .map(|positive| negative_scores.iter().filter(|negative| positive > negative).count())
        .sum::<usize>();
    assert!(
        (report.get_metric("test_auc")
            - ordered_pair_count as f64 / (positive_scores.len() * negative_scores.len()) as f64)
            .abs()
            < 1e-9
    );
    assert!(report.get_metric("test_auc") > 0.97 && report.get_metric("test_accuracy") > 0.9);
}

#[test]
fn multilabel_task_reports_its_f1_score() {
    let get_classes = |[x, y]: [f32; 2]| {
        Vec::from_iter(
            [(x > 0.0, "east"), (y > 0.0, "north"), (x < 0.5, "west")]
                .into_iter()
                .filter(|pair| pair.0)
                .map(|pair| pair.1),
        )
        .join("|")
    };
    let (directory, report) = train_model(get_classes, "--label-separator |");
    let (header, rows) = run_prediction(&directory, "dataset");
    assert_eq!(header, "id,classes");
    assert!(
        report.get_metric("test_f1") > 0.95
            && list_test_nodes()
                .filter(|&node| rows[&format_id(node)][0] == get_classes(compute_features(node)))
                .count()
                > 85
    );
}

#[test]
fn regression_predicts_in_the_units_of_its_labels() {
    let get_price = |[x, y]: [f32; 2]| 50_000.5 + 3000.0 * x - 1000.0 * y;
    let (directory, report) = train_model(|features| get_price(features).to_string(), "");
    let (header, rows) = run_prediction(&directory, "dataset");
    let squared_error: f32 = list_test_nodes()
        .map(|node| {
            (rows[&format_id(node)][0].parse::<f32>().unwrap() - get_price(compute_features(node)))
                .powi(2)
        })
        .sum();
    let error = f64::from(squared_error / list_test_nodes().count() as f32).sqrt();
    assert!(
        header == "id,value"
            && error < 150.0
            && (error - report.get_metric("test_rmse")).abs() < 0.1,
        "{error}, {report:?}"
    );
}

#[test]
fn unlabeled_nodes_do_not_affect_loss_or_metrics() {
    let mut reference = ReferenceGraph::random(600, 7, 1);
    let compute_metrics = |reference: &ReferenceGraph| {
        let directory = TestDirectory::default();
        reference.write_arrays(&directory.path("input"));
        directory
            .write("pieces", "0\n".repeat(600))
            .ingest("--from input --assignment pieces")
            .assert_success();
        let report = run_trainer(
            &directory,
            "dataset --fanouts=-1,-1 --dropout 0 --hidden 8 --epochs 5 --device cpu --json",
        )
        .into_training_report();
        [report.last_loss, report.get_metric("valid_accuracy"), report.get_metric("test_accuracy")]
            .map(|value| (value * 1e4).round())
    };
    let expected = compute_metrics(&reference);
    for split in reference.splits.iter_mut() {
        split.retain(|&node| reference.labels[node as usize] >= 0);
    }
    assert_eq!(compute_metrics(&reference), expected);
}

#[test]
fn featureless_graph_trains_on_structural_features() {
    let mut reference = ReferenceGraph::random(600, 1, 1);
    reference.labels =
        (0..600).map(|node| i64::from(reference.list_in_neighbors(node).len() > 5)).collect();
    let directory = TestDirectory::default();
    reference.write_arrays(&directory.path("input"));
    fs::remove_file(directory.path("input/features.npy")).unwrap();
    directory.ingest("--from input").assert_success();
    let output = run_trainer(
        &directory,
        "dataset --fanouts 3,3 --hidden 32 --dropout 0 --lr 0.02 --epochs 200 --out run --json",
    );
    assert!(output.stderr.contains("structural"));
    let accuracy = output.into_training_report().get_metric("test_accuracy");
    assert!(accuracy > 0.9, "{accuracy}");
    assert_eq!(run_prediction(&directory, "dataset").1.len(), 600);
}

#[test]
fn node_with_a_million_neighbors_is_predicted_exactly_within_the_budget() {
    // Every leaf has an edge to the hub. All leaves have the same features and no in-edges.
    let node_count = 1_000_001;
    let build_star = |node_count: usize| ReferenceGraph {
        node_count,
        edges: (1..node_count as i64).map(|leaf| [leaf, 0]).collect(),
        feature_width: 2,
        features: (0..2 * node_count)
            .map(|value| [0.5, -1.0, 1.0, 0.25][if value < 2 { value } else { 2 + value % 2 }])
            .collect(),
        labels: (0..node_count as i64).map(|node| node % 2).collect(),
        splits: [vec![0, 1], vec![], vec![]],
    };
    let small = Fixture::new(build_star(2));
    let large = Fixture::new(build_star(node_count));
    run_trainer(&small, "dataset --fanouts 1,1,1 --hidden 128 --max-steps 2 --out run")
        .assert_success();
    std::os::unix::fs::symlink(small.path("run"), large.path("run")).unwrap();
    large.directory.write("hub", "0\n");
    run_trainer(&large, "predict dataset --model-dir run --output out.csv")
        .assert_error_contains(&["was trained on dataset", "--other-dataset"]);
    let baseline: PredictionReport =
        run_trainer(&small, "predict dataset --model-dir run --output out.npy --embeddings --json")
            .parse_report();
    let options =
        "--other-dataset --nodes hub --embeddings --inference-memory 96MiB --threads 2 --json";
    let report: PredictionReport =
        run_trainer(&large, &format!("predict dataset --model-dir run --output out.npy {options}"))
            .parse_report();
    // The hidden rows of the hub's neighbors alone take 488 MiB.
    assert!(
        report.spilled_mb > 480.0 && report.peak_rss_mb < baseline.peak_rss_mb + 160.0,
        "{report:?}, baseline: {baseline:?}"
    );
    let [mean_of_one, mean_of_all] = [&small, &large].map(|fixture| {
        bytemuck::pod_collect_to_vec::<u8, f32>(&read_npy(fixture, "out.npy").1[..512])
    });
    assert!(mean_of_one.iter().any(|&value| value > 0.01));
    assert!(
        mean_of_one
            .iter()
            .zip(&mean_of_all)
            .all(|(expected, actual)| (expected - actual).abs() < 1e-4),
        "{mean_of_one:?} {mean_of_all:?}"
    );
    run_trainer(
        &large,
        "predict dataset --model-dir run --output out.csv --other-dataset --inference-memory 8MiB",
    )
    .assert_error_contains(&["needs at least", "--inference-memory"]);
}

#[test]
fn npy_predictions_are_ordered_by_node_id() {
    let fixture = Fixture::small();
    run_trainer(&fixture, "dataset --hidden 8 --max-steps 2 --out run").assert_success();
    let rows = run_prediction(&fixture, "dataset --embeddings").1;
    run_trainer(
        &fixture,
        "predict dataset --model-dir run --output out.npy --embeddings --inference-memory 48KiB",
    )
    .assert_success();
    assert_eq!(
        bytemuck::pod_collect_to_vec::<u8, i64>(&read_npy(&fixture, "out.ids.npy").1),
        Vec::from_iter(0..600)
    );
    let (header, data) = read_npy(&fixture, "out.npy");
    let expected =
        (0..600).flat_map(|node| &rows[&node.to_string()]).map(|cell| cell.parse::<f32>().unwrap());
    assert!(
        header.contains("(600,8")
            && bytemuck::pod_collect_to_vec::<u8, f32>(&data)
                .into_iter()
                .zip(expected)
                .all(|(a, b)| (a - b).abs() < 1e-5)
    );
}

#[test]
fn invalid_prediction_arguments_are_named_in_the_error() {
    let fixture = Fixture::small();
    run_trainer(&fixture, "dataset --hidden 8 --max-steps 2 --out run").assert_success();
    run_bpb(&fixture, "generate wider --nodes 100").assert_success();
    for (arguments, fragment) in [
        ("dataset --model-dir run --output out.txt", ".csv, .parquet or .npy"),
        ("dataset --model-dir input --output out.csv", "there is no model in input"),
        ("dataset --model-dir run --output missing/out.csv", "missing"),
        (
            "wider --model-dir run --output out.csv --other-dataset",
            "7 features, and this one has 64",
        ),
    ] {
        run_trainer(&fixture, &format!("predict {arguments}")).assert_error_contains(&[fragment]);
    }
}

#[test]
fn node_prediction_is_independent_of_request_or_memory_options() {
    let fixture = Fixture::new(ReferenceGraph::random(3000, 7, 2));
    fixture.directory.write("one.csv", "id\n0\n").write("some.csv", "id\n2999\n1\n0\n2\n1\n77\n");
    // Attention scores cannot spill, so GAT needs the larger budget.
    for (model, budget_kib) in [("sage --norm --residual", 256), ("gcn", 256), ("gat", 576)] {
        let job = format!("dataset --model {model} --hidden 16 --fanouts 2,2 --max-steps 3");
        run_trainer(&fixture, &format!("{job} --out run --overwrite")).assert_success();
        let expected = run_prediction(&fixture, "dataset --logits").1;
        for (arguments, row_count) in [
            ("--nodes one.csv", 1),
            ("--nodes some.csv --threads 1", 5),
            ("--split test", 749),
            (&format!("--inference-memory {budget_kib}KiB --threads 3"), 3000),
        ] {
            let actual = run_prediction(&fixture, &format!("dataset --logits {arguments}")).1;
            assert_eq!(actual.len(), row_count);
            for (id, row) in &actual {
                for cells in row.iter().zip(&expected[id]) {
                    // A spilled table is summed in windows, which changes the rounding.
                    let error = cells.0.parse::<f32>().unwrap() - cells.1.parse::<f32>().unwrap();
                    assert!(error.abs() < 1e-5, "{model} {arguments}: node {id} has {cells:?}");
                }
            }
        }
    }
}
