//! Batch digests that every release must reproduce: the same seed gives the same batches.
//!
//! The digests hold on any machine. `bpb generate` calls `exp`, whose rounding depends on the math
//! library, so the inputs come from the fixtures. With at most four partitions, the partitioner's
//! one call of `powf` has the exponent 1. Batches do not depend on the thread count.

use bpb_tests::{HeteroFixture, ReferenceGraph, TestDirectory, run_bpb};

const BENCH_OPTIONS: &str = "--fanouts 4,3 --batch-size 32 --batches 12 --digest --json";
/// The number of leading hexadecimal digits of a digest that are compared.
const DIGEST_LENGTH: usize = 16;

/// Runs `bpb bench` with `common_options` and each case's options, and reports every mismatch.
#[track_caller]
fn assert_digests(directory: &TestDirectory, common_options: &str, cases: &[(&str, &str)]) {
    let mut mismatches = Vec::new();
    for &(options, expected) in cases {
        let arguments = format!("bench dataset {BENCH_OPTIONS} {common_options} {options}");
        let report = run_bpb(directory, &arguments).into_bench_report();
        let actual = &report.batch_digest[..DIGEST_LENGTH];
        if actual != expected {
            mismatches.push(format!("{options}: {actual}, expected {expected}"));
        }
    }
    assert!(mismatches.is_empty(), "batch digests changed:\n{}", mismatches.join("\n"));
}

#[test]
fn homogeneous_batches_match_the_recorded_digests() {
    let directory = TestDirectory::default();
    ReferenceGraph::random(3000, 7, 1).write_arrays(&directory.path("input"));
    directory.ingest("--from input --pieces 4").assert_success();
    let cases = [
        ("--batching count", "8c339fa28f3355a1"),
        ("--batching balanced", "ca311930dfbd6dab"),
        ("--order proximity", "4691f4d370f3d07c"),
        ("--order proximity --batching balanced", "420c7dd60e1e34df"),
        ("--sampler labor", "369e6efeb2a0a652"),
        ("--sampler labor --dependency 4 --batching balanced", "0c0accf6e021efbb"),
        ("--sampler block --block-nodes 500", "f6d966e996467652"),
        ("--seed 1", "20c7ea1ede677711"),
        ("--task link", "60218b472a7a44d2"),
        ("--task link --negative-mode binary --negatives 2", "ef650bbb0cd22f45"),
        ("--task link --sampler labor", "7e97d684913c6dad"),
    ];
    assert_digests(&directory, "", &cases);
}

#[test]
fn heterogeneous_node_batches_match_the_recorded_digests() {
    let directory = HeteroFixture::new(1000, 0).ingest("--pieces 4").directory;
    let cases = [
        ("--batching count", "1bb861def9b35056"),
        ("--batching balanced", "fdfec23e06f31b92"),
        ("--order proximity", "efc0e631e8ac8692"),
        ("--sampler labor", "0879093fbaf960c9"),
        ("--weighted", "0170af7d393bc719"),
        ("--type-fanouts buys=0,2;follows=-1,1", "5500f1770983c95c"),
        ("--node-type item", "36137b82e9957e2f"),
    ];
    assert_digests(&directory, "", &cases);
}

#[test]
fn heterogeneous_link_batches_match_the_recorded_digests() {
    let directory = HeteroFixture::new(1000, 0).ingest("--pieces 4").directory;
    let cases = [
        ("--edge-type buys --temporal uniform", "2eff32e55e319501"),
        ("--edge-type buys --temporal latest", "7f92abcfd2146787"),
        ("--edge-type buys --temporal off", "906583b50a719b49"),
        ("--edge-type buys --temporal off --batching balanced", "e551b7d450001b43"),
        ("--edge-type buys --weighted", "9224148ac5718dfd"),
        ("--edge-type buys --sampler labor", "a389098dd3b05668"),
        ("--edge-type buys --negative-mode binary", "d9518600a16a335c"),
        ("--edge-type follows --temporal latest --negatives 3", "aad664a132971ff6"),
    ];
    assert_digests(&directory, "--task link", &cases);
}

#[test]
fn link_batches_of_a_time_split_match_the_recorded_digests() {
    let options = "--pieces 4 --edge-split 0.6,0.2,0.2 --edge-split-by time";
    let directory = HeteroFixture::new(1000, 0).ingest(options).directory;
    let cases = [
        ("--temporal uniform", "9fec6df355b39544"),
        ("--temporal latest", "812caf27be4e872f"),
        ("--temporal off --weighted", "e618b9d6ea9fe03a"),
    ];
    assert_digests(&directory, "--task link --edge-type buys", &cases);
}
