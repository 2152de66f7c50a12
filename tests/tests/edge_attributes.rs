//! Edge timestamps, weights and features.

use bpb_client::{Graph, SamplerInput, StoreChoice};
use bpb_engine::UserId;
use bpb_tests::{TestDirectory, get_test_data_path, run_bpb};
use bpb_wire::{BatchSpec, EdgeTypeId, Fanout, Split, Time, TimeUnit, TimeValue};

/// Ingests edges from the nodes 1, 2 and so on to node 0, which have the given `times`.
fn ingest_star(
    directory: &TestDirectory,
    times: &[&str],
    options: &str,
) -> bpb_tests::ProcessOutput {
    let lines = (1..).zip(times).map(|(source, time)| format!("{source},0,{time}\n"));
    directory.write("edges.csv", "src,dst,time\n".to_owned() + &String::from_iter(lines));
    directory.ingest(&format!("--edges edges.csv {options}"))
}

fn open_graph(directory: &TestDirectory) -> Graph {
    Graph::open(&directory.path("dataset"), StoreChoice::None).unwrap()
}

/// Returns the ids of the neighbors that the star's center has at `time`.
fn find_neighbors(graph: &Graph, time: TimeValue) -> Vec<i128> {
    let center = graph.list_default_links(EdgeTypeId::FIRST, None).unwrap().nodes[0];
    let times = vec![graph.schema().get_time_scale().unwrap().convert(time).unwrap()];
    let step = SamplerInput { times, ..SamplerInput::new(vec![center], 0) };
    let batch = graph.build_batch(&BatchSpec::new(vec![Fanout::All], vec![]), &step).unwrap();
    let ids = graph.read_user_ids(&batch.nodes()[1..]).unwrap().into_iter();
    ids.map(|id| if let UserId::Integer(id) = id { id } else { unreachable!() }).collect()
}

#[test]
fn edge_one_nanosecond_after_the_seed_is_hidden() {
    let directory = TestDirectory::default();
    let seed_time = 1_700_000_000_000_000_001;
    for (times, options, seed_time) in [
        (
            ["1700000000000000002", "1700000000000000001", "-1700000000000000001"],
            "",
            TimeValue::Integer(seed_time),
        ),
        (
            ["2023-11-14T22:13:20.000000002Z", "2023-11-14 23:13:20.000000001+01:00", "1900-01-01"],
            "",
            TimeValue::Timestamp(seed_time.into()),
        ),
        (
            ["1700000000.000000002", "1700000000.000000001", "-5.5"],
            "--time-format %s%.f",
            TimeValue::Timestamp(seed_time.into()),
        ),
    ] {
        ingest_star(&directory, &times, options).assert_success();
        assert_eq!(find_neighbors(&open_graph(&directory), seed_time), [3, 2], "{times:?}");
    }
}

#[test]
fn negative_fractional_seconds_are_before_1970() {
    let directory = TestDirectory::default();
    ingest_star(&directory, &["-0.25", "-5.5"], "--time-format %s%.f").assert_success();
    assert_eq!(
        open_graph(&directory).list_default_links(EdgeTypeId::FIRST, None).unwrap().times,
        [Time(-5500), Time(-250)]
    );
}

#[test]
fn far_dates_keep_their_order_in_the_longest_exact_unit() {
    let directory = TestDirectory::default();
    for (recent_date, unit) in
        [("2020-01-01", TimeUnit::Second), ("2020-01-01 00:00:00.000001", TimeUnit::Microsecond)]
    {
        ingest_star(&directory, &["9999-12-31 23:59:59", recent_date, "0001-01-01"], "")
            .assert_success();
        let graph = open_graph(&directory);
        assert_eq!(graph.schema().get_time_scale().unwrap().unit, Some(unit));
        assert_eq!(find_neighbors(&graph, TimeValue::from_seconds(1_700_000_000, 0)), [3, 2]);
    }
}

#[test]
fn times_without_a_common_exact_scale_are_rejected() {
    let directory = TestDirectory::default();
    for (times, fragment) in [
        (["9999-12-31", "2020-01-01 00:00:00.000000001"], "need the unit ns"),
        (["1700000000000000001", "0.5"], "would round the time 1700000000000000001"),
        (["1700000000.000000001", "1"], "--time-format %s%.f"),
        (["18446744073709551615", "1"], "outside the range"),
        (["2020-01-01", "1600000000"], "some edge times are dates"),
    ] {
        ingest_star(&directory, &times, "").assert_error_contains(&[fragment]);
    }
    // These are all the digits of 64-bit floats, as Python and NumPy print them.
    ingest_star(&directory, &["1700000000.1234567", "1.000000000000000056e-01"], "")
        .assert_success();
}

#[test]
fn time_split_that_leaves_a_split_empty_is_rejected() {
    let directory = TestDirectory::default();
    let times = ["1", "1", "1", "1", "1", "1", "1", "1", "1", "2"];
    let ingest_with_split = |fractions| {
        ingest_star(&directory, &times, &format!("--edge-split {fractions} --edge-split-by time"))
    };
    ingest_with_split("0.6,0.2,0.2").assert_error_contains(&["the valid split empty", "[9, 0, 1]"]);
    ingest_with_split("0.8,0,0.2").assert_success();
}

#[test]
#[cfg_attr(not(has_test_data), ignore = "needs BPB_TEST_DATA")]
fn college_msg_time_split_has_every_message() {
    let path = get_test_data_path("snap/CollegeMsg.txt");
    let directory = TestDirectory::default();
    let options = "--time-column 2 --edge-split 0.7,0.15,0.15 --edge-split-by time";
    directory.ingest(&format!("--edges {} {options}", path.display())).assert_success();
    let graph = open_graph(&directory);
    let times = Split::ALL
        .map(|split| graph.list_default_links(EdgeTypeId::FIRST, Some(split)).unwrap().times);
    assert_eq!(times.iter().map(Vec::len).sum::<usize>(), 59_835);
    assert!(times.windows(2).all(|pair| pair[0].iter().max() < pair[1].iter().min()));
}

#[test]
fn edge_features_have_no_id_label_or_rounded_integer() {
    let directory = TestDirectory::default();
    directory.write("edges.csv", "src,dst,amount\n1,2,70000001\n2,3,5\n");
    directory
        .ingest("--edges edges.csv --edge-feature-columns amount")
        .assert_error_contains(&["70000001"]);
    let ingest = |table: &str| {
        directory
            .write("features.csv", table)
            .ingest("--edges edges.csv --edge-features features.csv")
    };
    ingest("src,dst,size\n2,3,0.5\n1,2,1.5\n")
        .assert_error_contains(&["\"src\" is named like an id"]);
    ingest("label,size\n1,0.5\n0,1.5\n").assert_success();
    let graph = open_graph(&directory);
    let (_, features) =
        graph.schema().edge_types[EdgeTypeId::FIRST].find_column(bpb_wire::Role::Features).unwrap();
    assert_eq!(Vec::from_iter(features.inputs.iter().map(|input| &input.name)), ["size"]);
}

#[test]
fn negative_weights_are_rejected_only_by_weighted_sampling() {
    let directory = TestDirectory::default();
    directory.write("edges.csv", "source,target,weight\n1,2,4\n2,3,-1\n3,1,2\n");
    directory.ingest("--edges edges.csv").assert_success();
    assert_eq!(open_graph(&directory).schema().edge_count(), 3);
    run_bpb(&directory, "bench dataset --batches 1").assert_success();
    run_bpb(&directory, "bench dataset --batches 1 --weighted")
        .assert_error_contains(&["has negative ones"]);
}
