//! A prediction depends on its own node or pair, and not on the rest of the request.

use std::collections::HashMap;

use bpb_tests::{HeteroFixture, TestDirectory, run_trainer};

/// The header of a request file, and the `predict` options that precede its path.
#[derive(Clone, Copy, Debug)]
struct RequestFormat {
    header: &'static str,
    options: &'static str,
}

const PAIR_LOGITS: RequestFormat =
    RequestFormat { header: "source,target", options: "--logits --pairs" };
const TIMED_PAIR_LOGITS: RequestFormat =
    RequestFormat { header: "source,target,time", options: "--logits --pairs" };
const NODE_EMBEDDINGS: RequestFormat =
    RequestFormat { header: "id", options: "--embeddings --nodes" };
const NODE_LOGITS: RequestFormat = RequestFormat { header: "id", options: "--logits --nodes" };

/// Predicts for the `lines` of a request file, and returns the outputs by their leading ids.
fn run_prediction(
    directory: &TestDirectory,
    request: RequestFormat,
    lines: &[String],
) -> HashMap<String, Vec<f64>> {
    let RequestFormat { header, options } = request;
    directory.write("request.csv", format!("{header}\n{}\n", lines.join("\n")));
    run_trainer(
        directory,
        &format!("predict dataset --model-dir run --output out.csv {options} request.csv"),
    )
    .assert_success();
    let text = std::fs::read_to_string(directory.path("out.csv")).unwrap();
    let id_count = header.split(',').count().min(2);
    let parse_row =
        |line: &str| line.split(',').skip(id_count).map(|cell| cell.parse().unwrap()).collect();
    let outputs = Vec::from_iter(text.lines().skip(1).map(parse_row));
    assert_eq!(outputs.len(), lines.len());
    lines.iter().cloned().zip(outputs).collect()
}

/// Compares a request of several batches with a few of its lines, in another order.
fn assert_independent(directory: &TestDirectory, request: RequestFormat, lines: &[String]) {
    let expected = run_prediction(directory, request, lines);
    let subset = Vec::from_iter(lines.iter().rev().step_by(23).cloned());
    for (line, actual) in run_prediction(directory, request, &subset) {
        assert!(
            actual
                .iter()
                .zip(&expected[&line])
                .all(|(actual, expected)| (actual - expected).abs() < 1e-4),
            "{request:?} for {line}: {actual:?}, expected {:?}",
            expected[&line]
        );
    }
    let first = &expected[&lines[0]];
    assert!(expected.values().any(|output| output != first), "the outputs are constant");
}

const JOB: &str =
    "--fanouts 3,2 --hidden 8 --batch-size 64 --max-steps 5 --no-eval --out run --overwrite";

#[test]
fn link_model_outputs_do_not_depend_on_the_request() {
    let HeteroFixture { directory, follows, .. } = HeteroFixture::new(300, 3);
    // Even indices give edges, whose own pair is hidden. Odd indices mostly give non-edges.
    let get_pair = |index: usize| {
        format!("{},{}", follows[index].endpoints[0], follows[index + index % 2 * 9].endpoints[1])
    };
    let pairs = Vec::from_iter((0..300).map(get_pair));
    let timed_pairs =
        Vec::from_iter((0..300).map(|index| format!("{},{}", pairs[index], follows[index].time)));
    let nodes = Vec::from_iter((0..250).map(|index| follows[index].endpoints[0].to_string()));
    for (ingest_options, options) in [
        ("--nodes users.csv --time-column none", "--model sage"),
        ("--nodes users.csv --time-column none", "--model gcn --weighted"),
        ("--time-column none", "--model gat"),
        ("--nodes users.csv", "--model gcn"),
    ] {
        directory
            .ingest(&format!("--edges follows.csv --undirected {ingest_options}"))
            .assert_success();
        run_trainer(&directory, &format!("dataset --task link {JOB} {options}")).assert_success();
        assert_independent(&directory, PAIR_LOGITS, &pairs);
        assert_independent(&directory, NODE_EMBEDDINGS, &nodes);
        if !ingest_options.ends_with("none") {
            assert_independent(&directory, TIMED_PAIR_LOGITS, &timed_pairs);
        }
    }
}

#[test]
fn heterogeneous_node_predictions_do_not_depend_on_the_request() {
    let HeteroFixture { directory, .. } = HeteroFixture::new(300, 4);
    let nodes = Vec::from_iter((0..300).map(|node| node.to_string()));
    for schema in
        [HeteroFixture::SCHEMA.into(), HeteroFixture::SCHEMA.replace("file = 'items.csv'\n", "")]
    {
        directory.write("shop.toml", schema).ingest("--from shop.toml").assert_success();
        run_trainer(&directory, &format!("dataset {JOB} --temporal off")).assert_success();
        assert_independent(&directory, NODE_LOGITS, &nodes);
    }
}
