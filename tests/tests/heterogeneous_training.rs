//! Training and prediction on heterogeneous graphs, and link prediction.

use bpb_tests::{
    HeteroFixture, TestCluster, TestDirectory, get_test_data_path, run_trainer, start_ranks,
    wait_for_all,
};

const SMALL_MODEL_OPTIONS: &str =
    "--fanouts 5,5 --hidden 16 --lr 0.02 --batch-size 128 --threads 1 --json";

fn run_prediction(directory: &TestDirectory, options: &str) -> Vec<Vec<String>> {
    run_trainer(directory, &format!("predict dataset --model-dir run --output out.csv {options}"))
        .assert_success();
    let text = std::fs::read_to_string(directory.path("out.csv")).unwrap();
    text.lines().map(|line| line.split(',').map(String::from).collect()).collect()
}

#[test]
fn heterogeneous_model_learns_from_another_node_type_in_every_setup() {
    let HeteroFixture { directory, .. } = HeteroFixture::new(1000, 0).ingest("");
    let job = format!("{SMALL_MODEL_OPTIONS} --epochs 8 --temporal off");
    let report =
        run_trainer(&directory, &format!("dataset {job} --out run")).into_training_report();
    assert!(report.get_metric("test_accuracy") > 0.97, "{report:?}");
    let without_items =
        run_trainer(&directory, &format!("dataset {job} --type-fanouts rev_buys=0,0"))
            .into_training_report();
    assert!(without_items.get_metric("test_accuracy") < 0.65, "{without_items:?}");
    let losses = ["fused", "portable"].map(|kernels| {
        let options =
            format!("--max-steps 4 --norm --residual --no-eval --temporal off --kernels {kernels}");
        run_trainer(&directory, &format!("dataset {SMALL_MODEL_OPTIONS} {options}"))
            .into_training_report()
            .last_loss
    });
    assert!((losses[0] - losses[1]).abs() < 1e-4, "{losses:?}");

    let rows = run_prediction(&directory, "--split test");
    let correct_count = rows[1..]
        .iter()
        .filter(|row| (row[0].parse::<u64>().unwrap() % 2).to_string() == row[1])
        .count();
    assert!(rows.len() == 201 && correct_count > 194, "{correct_count}");
    let rows = run_prediction(&directory, "--embeddings --node-type item");
    assert_eq!((rows.len(), rows[1].len(), &rows[1][0][..]), (501, 17, "1000000"));

    let _stores = TestCluster::start(&directory, "cluster", 2);
    assert_eq!(
        run_trainer(&directory, &format!("cluster {job}")).into_training_report().weights_digest,
        report.weights_digest
    );
    let [first, second] =
        wait_for_all(start_ranks("bpb-train", &directory, 0..2, 2, &format!("cluster {job}")))
            .try_into()
            .ok()
            .unwrap();
    let first = first.into_training_report();
    let second = second.into_training_report();
    assert!(
        first.weights_digest == second.weights_digest && first.get_metric("test_accuracy") > 0.95,
        "{first:?}"
    );
}

#[test]
fn unsupported_heterogeneous_options_are_named_in_the_error() {
    let directory = HeteroFixture::new(1000, 0).ingest("").directory;
    for (flags, fragment) in [
        ("--full-batch", "one node type"),
        ("--node-type item", "no label"),
        ("--task link", "several edge types"),
    ] {
        run_trainer(&directory, &format!("dataset {flags}")).assert_error_contains(&[fragment]);
    }
}

#[test]
fn resumed_link_model_matches_an_uninterrupted_one() {
    let HeteroFixture { directory, .. } =
        HeteroFixture::new(1000, 1).ingest("--edge-split 0.8,0.1,0.1 --edge-split-by time");
    let job = format!("{SMALL_MODEL_OPTIONS} --task link --edge-type buys");
    let uninterrupted =
        run_trainer(&directory, &format!("dataset {job} --epochs 3")).into_training_report();
    run_trainer(&directory, &format!("dataset {job} --max-steps 50 --out run")).assert_success();
    run_trainer(&directory, "--out run --resume --negatives 2")
        .assert_error_contains(&["negatives"]);
    assert_eq!(
        run_trainer(&directory, "--out run --resume --epochs 3 --json")
            .into_training_report()
            .weights_digest,
        uninterrupted.weights_digest
    );
    let hits =
        [1, 10, 50].map(|cutoff| uninterrupted.get_metric(&format!("test_hits_at_{cutoff}")));
    assert!(
        uninterrupted.get_metric("test_auc") > 0.72
            && uninterrupted.get_metric("valid_mrr") > 0.08
            && hits.is_sorted()
            && hits[2] > 0.8,
        "{uninterrupted:?}"
    );

    // Users buy only items of their own parity.
    let format_pair = |user: u64| {
        format!("{},{user}\n", HeteroFixture::FIRST_ITEM_ID + 20 + (user + user / 100) % 2)
    };
    directory.write(
        "pairs.csv",
        "target,source\n".to_owned() + &String::from_iter((0..200).map(format_pair)),
    );
    let rows = run_prediction(&directory, "--pairs pairs.csv");
    assert_eq!(
        [&rows[0][..], &rows[2][..2]].concat(),
        ["source", "target", "score", "1", "1000021"]
    );
    let compute_mean_score = |rows: &[Vec<String>]| {
        rows.iter().map(|row| row[2].parse::<f64>().unwrap()).sum::<f64>() / rows.len() as f64
    };
    assert!(
        compute_mean_score(&rows[1..101]) > 0.55 && compute_mean_score(&rows[101..]) < 0.4,
        "{rows:?}"
    );
    assert!(compute_mean_score(&run_prediction(&directory, "--split test")[1..]) > 0.5);
    directory.write("pairs.csv", "source,target\n1,1000001\n1,2\n");
    run_trainer(&directory, "predict dataset --model-dir run --output out.csv --pairs pairs.csv")
        .assert_error_contains(&["pairs.csv, line 3", "no node 2"]);

    let ranks = wait_for_all(start_ranks(
        "bpb-train",
        &directory,
        0..2,
        2,
        &format!("dataset {job} --epochs 3"),
    ));
    assert!(
        ranks.into_iter().all(|rank| rank.into_training_report().get_metric("test_auc") > 0.72)
    );
}

#[test]
fn random_links_are_predicted_at_chance() {
    // If a held-out edge were visible, a model could match the random features of its endpoints.
    let directory = TestDirectory::default();
    let derive_id = |rng_key, counter| bpb_sampling::random::fold_in(rng_key, counter) % 2000;
    let format_row = |node| {
        Vec::from_iter(
            (2..18).map(|counter| (derive_id(node, counter) as f32 / 500.0 - 2.0).to_string()),
        )
        .join(",")
            + "\n"
    };
    directory.write("x.csv", String::from_iter((0..2000).map(format_row)));
    directory.write(
        "edges.csv",
        String::from_iter(
            (0..4000).map(|edge| format!("{},{}\n", derive_id(edge, 0), derive_id(edge, 1))),
        ),
    );
    directory
        .ingest("--edges edges.csv --features x.csv --undirected --edge-split 0.5,0,0.5")
        .assert_success();
    for model in ["sage", "gcn", "gat"] {
        let arguments =
            format!("dataset {SMALL_MODEL_OPTIONS} --task link --epochs 3 --model {model}");
        let auc = run_trainer(&directory, &arguments).into_training_report().get_metric("test_auc");
        assert!((0.46..0.54).contains(&auc), "{model}: {auc}");
    }
}

#[test]
fn edge_times_do_not_change_node_predictions() {
    let HeteroFixture { directory, .. } = HeteroFixture::new(300, 2);
    let logits = ["none", "time"].map(|column| {
        directory
            .ingest(&format!("--nodes users.csv --edges follows.csv --time-column {column}"))
            .assert_success();
        if column == "none" {
            run_trainer(
                &directory,
                &format!("dataset {SMALL_MODEL_OPTIONS} --model gcn --epochs 1 --out run"),
            )
            .assert_success();
        }
        run_prediction(&directory, "--logits --other-dataset")
    });
    assert_eq!(logits[0], logits[1]);
}

#[test]
#[cfg_attr(not(has_test_data), ignore = "needs BPB_TEST_DATA")]
fn cora_link_prediction_reaches_the_expected_auc() {
    let cora = get_test_data_path("cora");
    let directory = TestDirectory::default();
    directory.ingest(&format!("--from {}", cora.display())).assert_success();
    let report = run_trainer(
        &directory,
        "dataset --task link --fanouts 10,10 --hidden 64 --epochs 12 --json",
    )
    .into_training_report();
    assert!(report.get_metric("test_auc") > 0.85, "{report:?}");
}
