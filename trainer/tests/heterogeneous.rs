//! Every architecture on a heterogeneous graph and on links: against a dense `f64` reference, and
//! across memory limits, backends and rank counts.

mod report;

use std::collections::HashMap;

use bpb_tests::{HeteroFixture, TestDirectory, run_trainer};
use report::{TrainReport, run_ranks};
use tch::{Device, Kind, Tensor};

const USER_COUNT: i64 = 300;
const ARCHITECTURES: [&str; 3] = ["sage", "gcn", "gat"];
const HEAD_COUNT: i64 = 2;
const JOB: &str =
    "dataset --hidden 8 --heads 2 --threads 1 --device cpu --json --out run --overwrite";
const NODES: &str = "--temporal off";
const LINKS: &str = "--task link --edge-type buys";

fn create_shop() -> HeteroFixture {
    HeteroFixture::new(USER_COUNT as u64, 0).ingest("--edge-split 0.6,0.2,0.2 --edge-split-by time")
}

fn read_tensors(directory: &TestDirectory, name: &str) -> HashMap<String, Tensor> {
    Tensor::read_safetensors(directory.path(&format!("run/{name}.safetensors")))
        .unwrap()
        .into_iter()
        .collect()
}

/// Returns the output file of `predict` on `rank_count` ranks.
fn predict_text(directory: &TestDirectory, rank_count: usize, flags: &str) -> String {
    run_ranks(
        rank_count,
        directory,
        &format!("predict dataset --model-dir run --output out.csv --threads 1 {flags}"),
    );
    std::fs::read_to_string(directory.path("out.csv")).unwrap()
}

/// Returns the rows of that file as a matrix, including their ids.
fn predict_matrix(directory: &TestDirectory, rank_count: usize, flags: &str) -> Tensor {
    let text = predict_text(directory, rank_count, flags);
    let cells = text.lines().skip(1).flat_map(|line| line.split(','));
    let values = Vec::from_iter(cells.map(|cell| cell.parse::<f64>().unwrap()));
    Tensor::from_slice(&values).view([text.lines().count() as i64 - 1, -1])
}

fn drop_ids(rows: &Tensor, id_column_count: i64) -> Tensor {
    rows.slice(1, id_column_count, None, 1)
}

#[track_caller]
fn assert_close(tolerance: f64, actual: &Tensor, expected: &Tensor, context: &str) {
    assert_eq!(actual.size(), expected.size(), "{context}");
    let error = (actual - expected).abs().max().double_value(&[]);
    let scale = expected.abs().max().double_value(&[]);
    assert!(error <= tolerance * scale + 1e-9, "{context}: error {error} at scale {scale}");
}

/// Returns the `[targets, sources]` edge counts of `edges`, which have the dataset's user ids.
fn count_edges(shape: [i64; 2], edges: impl Iterator<Item = [u64; 2]>) -> Tensor {
    let mut counts = vec![0.0f64; (shape[0] * shape[1]) as usize];
    for edge in edges {
        let [source, target] = edge.map(|id| id % HeteroFixture::FIRST_ITEM_ID);
        counts[(target * shape[1] as u64 + source) as usize] += 1.0;
    }
    Tensor::from_slice(&counts).view(shape)
}

/// Returns the outputs of all users and all items, for a two-layer model of `weights` with a norm,
/// on a graph with `shop`'s `follows` edges and the edges `buys`.
fn compute_dense_outputs(
    architecture: &str,
    weights: &HashMap<String, Tensor>,
    shop: &HeteroFixture,
    buys: impl Iterator<Item = [u64; 2]>,
) -> [Tensor; 2] {
    let buys = count_edges([USER_COUNT / 2, USER_COUNT], buys);
    let follows = count_edges([USER_COUNT; 2], shop.follows.iter().map(|edge| edge.endpoints));
    let sum_rows = |matrix: &Tensor| matrix.sum_dim_intlist(1, true, None);
    let degrees =
        [sum_rows(&buys.tr()) + sum_rows(&follows) - follows.diag(0).unsqueeze(1), sum_rows(&buys)];
    let edge_types = [
        ("user__buys__item", 0, 1, buys.copy()),
        ("item__rev_buys__user", 1, 0, buys.tr()),
        ("user__follows__user", 0, 0, follows),
    ];
    let ids = Tensor::arange(USER_COUNT, (Kind::Double, Device::Cpu)).unsqueeze(1);
    let item_ids = ids.narrow(0, 0, USER_COUNT / 2);
    let parity = item_ids.remainder(2);
    let mut rows =
        [ids.remainder(3), Tensor::cat(&[&parity, &(1.0 - &parity), &item_ids.remainder(5)], 1)];
    for depth in 0..2 {
        let mut sums = [0.0, 0.0].map(Tensor::from);
        for (name, source, target, counts) in &edge_types {
            let get = |parameter| &weights[&format!("convs.{depth}.{name}.{parameter}")];
            let project = |node_type: usize, parameter| rows[node_type].mm(&get(parameter).tr());
            let term = match architecture {
                "sage" => {
                    (counts / sum_rows(counts).clamp_min(1.0)).mm(&project(*source, "lin_l.weight"))
                        + get("lin_l.bias")
                        + project(*target, "lin_r.weight")
                }
                "gcn" => {
                    let [source_factors, target_factors] =
                        [source, target].map(|&node_type| (&degrees[node_type] + 1.0).rsqrt());
                    (target_factors * counts * source_factors.tr())
                        .mm(&project(*source, "lin_rel.weight"))
                        + get("lin_rel.bias")
                        + project(*target, "lin_root.weight")
                }
                _ => {
                    let messages =
                        project(*source, "lin_src.weight").unflatten(1, [HEAD_COUNT, -1]);
                    let queries = project(*target, "lin_dst.weight").unflatten(1, [HEAD_COUNT, -1]);
                    let score = |rows: &Tensor, parameter| {
                        (rows * get(parameter)).sum_dim_intlist(2, false, None).tr()
                    };
                    let logits = score(&queries, "att_dst").unsqueeze(2)
                        + score(&messages, "att_src").unsqueeze(1);
                    let exponentials = logits.maximum(&(&logits * 0.2)).exp() * counts;
                    let attention = &exponentials
                        / exponentials.sum_dim_intlist(2, true, None).clamp_min(1e-100);
                    let heads = attention.bmm(&messages.transpose(0, 1)).transpose(0, 1);
                    let merged = if depth == 1 {
                        heads.mean_dim(1, false, None)
                    } else {
                        heads.flatten(1, 2)
                    };
                    merged + get("bias") + project(*target, "res.weight")
                }
            };
            sums[*target] = &sums[*target] + term;
        }
        rows = sums;
        for (rows, node_type) in rows.iter_mut().zip(["user", "item"]).filter(|_| depth == 0) {
            let [weight, bias] =
                ["weight", "bias"].map(|name| &weights[&format!("norms.0.{node_type}.{name}")]);
            *rows = rows.layer_norm(weight.size(), Some(weight), Some(bias), 1e-5, false).relu();
        }
    }
    rows
}

fn read_dense_weights(directory: &TestDirectory) -> HashMap<String, Tensor> {
    let weights = read_tensors(directory, "model").into_iter();
    weights
        .map(|(name, tensor)| (name, tensor.to_kind(Kind::Double).requires_grad_(true)))
        .collect()
}

#[test]
fn exact_node_predictions_equal_the_dense_reference_for_any_memory_and_ranks() {
    let shop = create_shop();
    let directory = &shop.directory;
    for architecture in ARCHITECTURES {
        run_trainer(
            directory,
            &format!(
                "{JOB} {NODES} --model {architecture} --norm --fanouts 3,3 --epochs 3 --lr 0.05"
            ),
        )
        .assert_success();
        let buys = shop.buys.iter().map(|edge| edge.endpoints);
        let [expected, _] =
            compute_dense_outputs(architecture, &read_dense_weights(directory), &shop, buys);
        for (rank_count, flags) in
            [(1, ""), (1, "--split test"), (1, "--inference-memory 60KiB"), (3, "")]
        {
            let rows = predict_matrix(directory, rank_count, &format!("--exact --logits {flags}"));
            let expected = expected.index_select(0, &rows.select(1, 0).to_kind(Kind::Int64));
            assert_close(
                1e-4,
                &drop_ids(&rows, 1),
                &expected,
                &format!("{architecture} {flags} on {rank_count} ranks"),
            );
        }
    }
}

#[test]
fn gradients_on_complete_neighborhoods_equal_the_dense_reference() {
    let shop = create_shop();
    let directory = &shop.directory;
    let users = Vec::from_iter((0..USER_COUNT).filter(|user| [0, 1, 4].contains(&(user % 5))));
    let users = Tensor::from_slice(&users);
    // GCN counts degrees in the batch, where the last hop has none, so it has no dense equivalent.
    for (architecture, backend) in [("sage", "fused"), ("gat", "fused"), ("gat", "portable")] {
        let flags = format!(
            "--model {architecture} --kernels {backend} --norm --fanouts=-1,-1 --dropout 0 --lr 0 --max-steps 1"
        );
        run_trainer(directory, &format!("{JOB} {NODES} {flags}")).assert_success();
        let weights = read_dense_weights(directory);
        let [outputs, _] = compute_dense_outputs(
            architecture,
            &weights,
            &shop,
            shop.buys.iter().map(|edge| edge.endpoints),
        );
        outputs.index_select(0, &users).cross_entropy_for_logits(&users.remainder(2)).backward();
        let checkpoint = read_tensors(directory, "checkpoint");
        for (name, weight) in weights.iter().filter(|(_, weight)| weight.grad().defined()) {
            // After one step, Adam's first moment is a tenth of the gradient.
            let gradient = &checkpoint[&format!("exp_avg.{name}")] * 10.0;
            assert_close(3e-3, &gradient, &weight.grad(), &format!("{name} with {flags}"));
        }
    }
}

#[test]
fn exact_link_predictions_see_only_the_training_edges() {
    let shop = create_shop();
    let directory = &shop.directory;
    for architecture in ARCHITECTURES {
        run_trainer(directory, &format!("{JOB} {LINKS} --temporal off --model {architecture} --norm --fanouts 3,3 --max-steps 3")).assert_success();
        let training_links = predict_matrix(directory, 1, "--split train");
        let link_count = training_links.size()[0];
        assert!(link_count < shop.buys.len() as i64 * 7 / 10);
        let buys = (0..link_count)
            .map(|row| [0, 1].map(|column| training_links.double_value(&[row, column]) as u64));
        let embeddings =
            compute_dense_outputs(architecture, &read_dense_weights(directory), &shop, buys);
        for (node_type, expected) in ["user", "item"].into_iter().zip(&embeddings) {
            let rows = predict_matrix(
                directory,
                1,
                &format!("--exact --embeddings --node-type {node_type}"),
            );
            assert_close(
                1e-4,
                &drop_ids(&rows, 1),
                expected,
                &format!("{architecture} for {node_type}"),
            );
        }
        // Hiding the pairs that also occur in training would need a subgraph for each.
        run_trainer(
            directory,
            "predict dataset --model-dir run --output out.csv --exact --split train",
        )
        .assert_error_contains(&["own edge is visible"]);

        let is_bought = |pair: &[u64; 2]| shop.buys.iter().any(|edge| edge.endpoints == *pair);
        let pairs = (0..USER_COUNT as u64)
            .map(|user| [user, HeteroFixture::FIRST_ITEM_ID + user / 3])
            .filter(|pair| !is_bought(pair));
        directory.write(
            "pairs.csv",
            "source,target\n".to_owned()
                + &String::from_iter(pairs.map(|[user, item]| format!("{user},{item}\n"))),
        );
        let rows = predict_matrix(
            directory,
            2,
            "--exact --logits --pairs pairs.csv --visible-edges train",
        );
        let [users, items] = [0, 1].map(|column| {
            embeddings[column].index_select(
                0,
                &rows
                    .select(1, column as i64)
                    .remainder(HeteroFixture::FIRST_ITEM_ID as i64)
                    .to_kind(Kind::Int64),
            )
        });
        assert_close(
            1e-4,
            &drop_ids(&rows, 2),
            &(users * items).sum_dim_intlist(1, true, None),
            architecture,
        );
    }
}

#[test]
fn exact_prediction_refuses_pairs_with_times() {
    let directory = &create_shop().directory;
    run_trainer(directory, &format!("{JOB} {LINKS} --fanouts 2 --max-steps 1")).assert_success();
    run_trainer(directory, "predict dataset --model-dir run --output out.csv --exact --split test")
        .assert_error_contains(&["pairs that have times"]);
}

#[test]
fn exact_prediction_of_homogeneous_links_equals_sampling_every_neighbor() {
    let directory = &TestDirectory::with_generated_dataset(600);
    for architecture in ["sage", "gat"] {
        run_trainer(
            directory,
            &format!(
                "{JOB} --task link --model {architecture} --fanouts=-1,-1 --max-steps 2 --no-eval"
            ),
        )
        .assert_success();
        let [exact, sampled] = ["--exact", ""].map(|flag| {
            drop_ids(&predict_matrix(directory, 1, &format!("--split test --logits {flag}")), 2)
        });
        assert_close(1e-4, &exact, &sampled, architecture);
    }
}

#[test]
fn sampled_predictions_are_identical_on_any_number_of_ranks() {
    let directory = &create_shop().directory;
    for (task, output) in
        [(NODES, "--scores"), (LINKS, "--split test"), (LINKS, "--embeddings --node-type item")]
    {
        run_trainer(
            directory,
            &format!("{JOB} {task} --model gcn --fanouts 3,3 --batch-size 70 --max-steps 2"),
        )
        .assert_success();
        assert_eq!(
            predict_text(directory, 3, output),
            predict_text(directory, 1, output),
            "{task} {output}"
        );
    }
}

/// Asserts that `--batch-memory` splits the steps, holds, and changes no gradient.
fn assert_same_update_in_micro_batches(task: &str, architecture: &str, rank_count: usize) {
    // The batches must be much larger than the scratch memory of the kernels.
    let directory = &HeteroFixture::new(6000, 0).ingest("").directory;
    let job = format!(
        "{JOB} {task} --fanouts 4,4 --batch-size 1000 --model {architecture} --no-eval --batching count --lr 0.0001 --max-steps 2"
    );
    let run = |flags: &str| {
        let report =
            TrainReport::parse(run_ranks(rank_count, directory, &format!("{job} {flags}")));
        (report, read_tensors(directory, "checkpoint"))
    };
    let (unsplit, expected) = run("");
    let limit_mb = 0.7 * unsplit.peak_step_mb;
    let (split, actual) =
        run(&format!("--batch-memory {}", (limit_mb * f64::from(1 << 20)) as u64));
    assert!(
        split.parts_per_batch >= 2.0 && split.peak_step_mb <= limit_mb,
        "{job}: limit {limit_mb}, {split:?}"
    );
    assert!((split.last_loss - unsplit.last_loss).abs() < 1e-4 * unsplit.last_loss, "{job}");
    for (name, moment) in expected.iter().filter(|(name, _)| name.starts_with("exp_avg.")) {
        assert_close(3e-3, &actual[name], moment, &format!("{name} with {job}"));
    }
    if architecture.starts_with("gcn") {
        assert_eq!(run("--batch-memory 1GiB").0.weights_digest, unsplit.weights_digest, "{job}");
    }
}

#[test]
fn node_micro_batches_give_the_same_update_within_the_memory_limit() {
    assert_same_update_in_micro_batches(NODES, "gcn --input-dropout 0.2", 1);
    assert_same_update_in_micro_batches(NODES, "gat --norm --residual --fanouts 2,2,2", 1);
}

#[test]
fn temporal_link_micro_batches_give_the_same_update_on_two_ranks() {
    assert_same_update_in_micro_batches(LINKS, "sage --batch-size 200", 2);
}

#[test]
fn link_micro_batches_give_the_same_update_within_the_memory_limit() {
    assert_same_update_in_micro_batches(LINKS, "gcn --temporal off --batch-size 300", 1);
}
