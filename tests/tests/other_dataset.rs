//! `predict --other-dataset` matches features and types by name.

use std::fmt::Write;
use std::fs;

use bpb_sampling::random::uniform_index;
use bpb_tests::{CorruptDatasetBuilder, HeteroFixture, TestDirectory, run_bpb, run_trainer};
use serde_json::{Value, json};

const NODE_COUNT: u64 = 200;
const JOB: &str = "--fanouts=-1,-1 --max-steps 3 --threads 1 --device cpu --out run --overwrite";

/// Copies the dataset `ingested` to `name`, setting the names of each node type's features.
fn set_feature_names(
    directory: &TestDirectory,
    name: &str,
    get_names: impl Fn(&str) -> Vec<String>,
) {
    let mut builder =
        CorruptDatasetBuilder::new(&directory.path("ingested"), &directory.path(name));
    for node_type in builder.get_schema_mut("/node_types").as_array_mut().unwrap() {
        let node_type = node_type.as_object_mut().unwrap();
        let names = get_names(node_type["name"].as_str().unwrap());
        let inputs = Value::from_iter(names.iter().map(|name| json!({"name": name, "width": 1})));
        let columns = node_type["columns"].as_array_mut().unwrap();
        let mut columns = columns.iter_mut().map(|column| column.as_object_mut().unwrap());
        let features = columns.find(|column| column["role"] == "features").unwrap();
        features.insert("inputs".into(), inputs);
    }
    builder.publish();
}

/// Ingests a graph whose feature columns are the letters of `columns`. Each letter has fixed
/// values. With `has_names` false, the dataset does not record the names.
fn ingest_graph(
    directory: &TestDirectory,
    name: &str,
    columns: &str,
    has_names: bool,
    arguments: &str,
) {
    let names = Vec::from_iter(columns.chars().map(|letter| format!("f{letter}")));
    let mut nodes = format!("id,label,{}\n", names.join(","));
    let mut edges = "source,target\n".to_owned();
    for node in 0..NODE_COUNT {
        // Only the dataset `train` has the class that sorts first.
        let class = if name == "train" && node % 3 == 0 { "ant" } else { "bee" };
        write!(nodes, "{node},{}", if node % 2 == 0 { class } else { "cat" }).unwrap();
        for letter in columns.bytes() {
            write!(nodes, ",{}", uniform_index(letter.into(), node, 1000) as f32 / 100.0).unwrap();
        }
        nodes.push('\n');
        for hop in 0..3 {
            writeln!(edges, "{},{node}", uniform_index(hop, node, NODE_COUNT)).unwrap();
        }
    }
    directory.write("nodes.csv", nodes).write("edges.csv", edges);
    let inputs = "--nodes nodes.csv --edges edges.csv --split 0.6,0.2,0.2";
    run_bpb(directory, &format!("ingest ingested --overwrite {inputs} {arguments}"))
        .assert_success();
    set_feature_names(directory, name, |_| if has_names { names.clone() } else { Vec::new() });
}

fn run_prediction(directory: &TestDirectory, dataset: &str, arguments: &str) -> String {
    let command = format!("predict {dataset} --model-dir run --other-dataset --output out.csv");
    run_trainer(directory, &format!("{command} {arguments}")).assert_success();
    fs::read_to_string(directory.path("out.csv")).unwrap()
}

fn assert_rejected(directory: &TestDirectory, dataset: &str, fragments: &[&str]) {
    run_trainer(
        directory,
        &format!("predict {dataset} --model-dir run --other-dataset --output out.csv"),
    )
    .assert_error_contains(fragments);
}

#[test]
fn feature_order_does_not_change_predictions() {
    let directory = TestDirectory::default();
    ingest_graph(&directory, "train", "abcd", true, "");
    ingest_graph(&directory, "reordered", "cadb", true, "");
    // With `--hidden 4`, the first layer's residual adds the features themselves.
    for (model, output) in [
        ("--model sage --hidden 4 --residual", "--scores"),
        ("--model gcn --hidden 8", "--scores"),
        ("--model gat --hidden 4 --heads 2 --residual", "--scores"),
        ("--task link --hidden 8", "--embeddings"),
    ] {
        run_trainer(&directory, &format!("train {JOB} {model}")).assert_success();
        let expected = run_prediction(&directory, "train", output);
        assert!(run_prediction(&directory, "reordered", output) == expected, "{model}");
    }
}

#[test]
fn mismatched_features_are_named_in_the_error() {
    let directory = TestDirectory::default();
    ingest_graph(&directory, "train", "abcd", true, "");
    run_trainer(&directory, &format!("train {JOB} --hidden 4")).assert_success();
    for (columns, has_names, arguments, fragment) in [
        ("abce", true, "", r#"lacks the features "fd", and has the extra features "fe""#),
        ("abc", true, "", r#"lacks the features "fd""#),
        ("abcde", true, "", r#"has the extra features "fe""#),
        ("abc", false, "", "4 features, and this one has 3"),
        ("abcd", true, "--normalize l1", "without --normalize l1"),
    ] {
        ingest_graph(&directory, "other", columns, has_names, arguments);
        assert_rejected(&directory, "other", &[fragment]);
    }
    ingest_graph(&directory, "unnamed", "abcd", false, "");
    assert_eq!(
        run_prediction(&directory, "unnamed", "--logits"),
        run_prediction(&directory, "train", "--logits")
    );
}

#[test]
fn heterogeneous_types_and_features_are_matched_by_name() {
    let directory = HeteroFixture::new(100, 1).directory;
    let ingest_shop = |name: &str, schema: &str, item_features: [&str; 3]| {
        directory.write("shop.toml", schema);
        run_bpb(&directory, "ingest ingested --overwrite --from shop.toml --pieces 1")
            .assert_success();
        set_feature_names(&directory, name, |node_type| match node_type {
            "item" => item_features.map(String::from).into(),
            _ => vec!["a".into()],
        });
    };
    let predict_numbers = |dataset| {
        let text = run_prediction(&directory, dataset, "--logits");
        Vec::from_iter(text.split([',', '\n']).filter_map(|cell| cell.parse::<f32>().ok()))
    };
    ingest_shop("train", HeteroFixture::SCHEMA, ["a", "b", "c"]);
    run_trainer(&directory, &format!("train {JOB} --hidden 8 --temporal off")).assert_success();
    let expected = predict_numbers("train");

    let items = fs::read_to_string(directory.path("items.csv")).unwrap();
    let rotate_features = |line: &str| {
        let mut cells = Vec::from_iter(line.split(','));
        cells[1..].rotate_left(1);
        cells.join(",") + "\n"
    };
    directory.write("items.csv", String::from_iter(items.lines().map(rotate_features)));
    let reordered_schema = "[nodes.item]\nfile = 'items.csv'\n[nodes.user]\nfile = 'users.csv'\n\
        [edges.'user:follows:user']\nfile = 'follows.csv'\n\
        [edges.'user:buys:item']\nfile = 'buys.csv'\nundirected = true\n";
    ingest_shop("reordered", reordered_schema, ["b", "c", "a"]);
    let actual = predict_numbers("reordered");
    assert_eq!([actual.len(), expected.len()], [300; 2]);
    assert!(
        actual.iter().zip(&expected).all(|(actual, expected)| (actual - expected).abs() < 1e-4)
    );

    ingest_shop("other", HeteroFixture::SCHEMA, ["b", "c", "price"]);
    assert_rejected(&directory, "other", &[r#"node type "item""#, r#"extra features "price""#]);
    ingest_shop("other", &HeteroFixture::SCHEMA.replace(":follows:", ":blocks:"), ["b", "c", "a"]);
    assert_rejected(&directory, "other", &[r#"lacks the edge types "user:follows:user""#]);
}
