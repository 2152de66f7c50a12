//! Link, weighted and temporal batches, checked against the input's edge rows.

use std::collections::{HashMap, HashSet};

use bpb_client::{
    Batch, BatchOptions, BatchingMode, Graph, Loader, NegativeSamplingOptions, Plan, Prefetch,
    Rank, SamplerInput, StoreChoice, build_spec,
};
use bpb_engine::{EdgeIds, Settings, UserId, Workload};
use bpb_tests::reports::BenchReport;
use bpb_tests::{
    HeteroFixture, InputEdge, TestCluster, TestDirectory, get_test_data_path, run_bpb,
};
use bpb_wire::{
    BatchSpec, EdgeAttributeSet, EdgeTypeId, Fanout, NodeId, NodeTypeId, Role, SamplingStrategy,
    Split, SplitThresholds, TargetEdgeFilter,
};

fn parse_options(flags: &str) -> BatchOptions {
    let flags = flags.split_whitespace().map(|flag| flag.split_once('=').unwrap());
    BatchOptions::from_entries(flags).unwrap()
}

fn open_graph(directory: &TestDirectory) -> Graph {
    let workload = Some(Workload { edge_ids: EdgeIds::Expected, ..Workload::default() });
    let source = bpb_client::DataSource::open(&directory.path("dataset")).unwrap();
    Graph::from_source(source, StoreChoice::None, &Settings { workload, ..Settings::default() })
        .unwrap()
}

fn get_user_ids(graph: &Graph, nodes: &[NodeId]) -> Vec<u64> {
    let to_integer = |id| if let UserId::Integer(id) = id { id as u64 } else { unreachable!() };
    graph.read_user_ids(nodes).unwrap().into_iter().map(to_integer).collect()
}

fn sort_endpoints([a, b]: [u64; 2]) -> [u64; 2] {
    [a.min(b), a.max(b)]
}

/// Returns the endpoints of each link in `split`.
fn list_links(graph: &Graph, edge_type: EdgeTypeId, split: Split) -> Vec<[u64; 2]> {
    let links = graph.list_default_links(edge_type, Some(split)).unwrap();
    get_user_ids(graph, &links.sources)
        .into_iter()
        .zip(get_user_ids(graph, &links.nodes))
        .map(Into::into)
        .collect()
}

/// The input rows of one edge type and their splits, from which the visible edges are derived.
struct EdgeOracle<'a> {
    graph: &'a Graph,
    edge_type: EdgeTypeId,
    rows: &'a [InputEdge],
    /// For each node id, the indices of the rows that have it as an endpoint.
    incident_rows: HashMap<u64, Vec<usize>>,
    splits: Vec<Split>,
    /// The last timestamp of each split, if edges are split by time.
    split_times: Option<[f64; 3]>,
    /// The rows of another type between the same node types.
    sibling: Option<(EdgeTypeId, &'a [InputEdge])>,
}

fn get_split_at(split_times: [f64; 3], time: f64) -> Split {
    Split::ALL[split_times.partition_point(|&end| end < time)]
}

impl<'a> EdgeOracle<'a> {
    fn new(graph: &'a Graph, name: &str, rows: &'a [InputEdge], is_by_time: bool) -> Self {
        let edge_type = graph.schema().find_edge_type(Some(name)).unwrap();
        let listed = Split::ALL.map(|split| {
            let mut pairs =
                Vec::from_iter(list_links(graph, edge_type, split).into_iter().map(sort_endpoints));
            pairs.sort_unstable();
            pairs
        });
        let mut times = Vec::from_iter(rows.iter().map(|row| row.time));
        times.sort_by(f64::total_cmp);
        let get_quantile =
            |fraction: f64| times[(fraction * times.len() as f64).round() as usize - 1];
        let split_times = is_by_time.then(|| [get_quantile(0.6), get_quantile(0.8), f64::INFINITY]);
        let get_split = |row: &InputEdge| {
            let lists_pair = |split: &Split| {
                listed[split.index()].binary_search(&sort_endpoints(row.endpoints)).is_ok()
            };
            let matching_splits = Vec::from_iter(Split::ALL.into_iter().filter(lists_pair));
            match (split_times, &matching_splits[..]) {
                (Some(split_times), _) => get_split_at(split_times, row.time),
                (None, &[only]) => only,
                _ => panic!("{row:?} is in the splits {matching_splits:?}"),
            }
        };
        let splits = Vec::from_iter(rows.iter().map(get_split));
        // Every row is a link of its split, unless its reverse row represents it.
        if graph.schema().edge_types[edge_type].reverse != Some(edge_type) {
            for split in Split::ALL {
                let split_rows = rows.iter().zip(&splits).filter(|row| *row.1 == split);
                let mut expected =
                    Vec::from_iter(split_rows.map(|(row, _)| sort_endpoints(row.endpoints)));
                expected.sort_unstable();
                assert!(listed[split.index()] == expected, "the {split:?} links differ");
            }
        }
        let mut incident_rows = HashMap::<_, Vec<_>>::new();
        for (index, row) in rows.iter().enumerate() {
            for end in HashSet::from(row.endpoints) {
                incident_rows.entry(end).or_default().push(index);
            }
        }
        Self { graph, edge_type, rows, incident_rows, splits, split_times, sibling: None }
    }

    /// Returns whether `edge` of the sibling type is hidden from a batch of `split`'s links.
    fn is_sibling_held_out(&self, edge: InputEdge, split: Split, has_seed_time: bool) -> bool {
        let is_hidden = |edge_split: Split| edge_split.index() >= split.index().max(1);
        let candidates = self.incident_rows.get(&edge.endpoints[0]).into_iter().flatten();
        let mut held_out = candidates.filter(|&&id| {
            sort_endpoints(self.rows[id].endpoints) == sort_endpoints(edge.endpoints)
                && self.splits[id] != Split::Train
        });
        match self.split_times {
            None => held_out.any(|&id| is_hidden(self.splits[id])),
            Some(split_times) => {
                is_hidden(get_split_at(split_times, edge.time))
                    && held_out.any(|&id| !has_seed_time || self.rows[id].time == edge.time)
            }
        }
    }

    /// Checks the neighbor lists of the type, its reverse and its sibling. Returns the edge count.
    fn check_batch(
        &self,
        batch: &Batch,
        split: Split,
        fanout: Fanout,
        strategy: SamplingStrategy,
    ) -> usize {
        let schema = self.graph.schema();
        let examples = batch.supervision().unwrap();
        let mut edge_count = 0;
        let target_type = &schema.edge_types[self.edge_type];
        let nodes = Vec::from_iter(
            schema.node_type_ids().map(|index| get_user_ids(self.graph, batch.get_nodes(index))),
        );
        let get_endpoints = |&[a, b]: &[u32; 2]| {
            [nodes[target_type.source][a as usize], nodes[target_type.destination][b as usize]]
        };
        let targets: HashSet<_> = examples.pairs[..examples.input_indices.len()]
            .iter()
            .map(get_endpoints)
            .map(sort_endpoints)
            .collect();
        let get_seed_time = |node_type: NodeTypeId, target: usize| {
            let seed = *batch.get_seed_indices(node_type).get(target)?;
            Some(examples.times[examples.seed_example_indices[seed as usize] as usize].0 as f64)
        };
        // A target pair's earlier edges are visible to a seed that has a time.
        let is_in_scope = |row: InputEdge, seed_time: Option<f64>| match targets
            .contains(&sort_endpoints(row.endpoints))
        {
            true => seed_time.is_some_and(|seed_time| row.time < seed_time),
            false => seed_time.is_none_or(|seed_time| row.time <= seed_time),
        };

        if let Some((edge_type, rows)) = self.sibling.filter(|_| fanout == Fanout::All) {
            let node_type = schema.edge_types[edge_type].destination;
            let edge_ids = batch.get_edge_column::<u64>(edge_type, Role::Id).unwrap();
            for (target, range) in batch.get_offsets(edge_type).windows(2).enumerate() {
                let seed_time = get_seed_time(node_type, target);
                let expected = (0u64..).zip(rows).filter(|&(_, &row)| {
                    row.endpoints[1] == nodes[node_type][target]
                        && is_in_scope(row, seed_time)
                        && !self.is_sibling_held_out(row, split, seed_time.is_some())
                });
                let mut actual = edge_ids[range[0] as usize..range[1] as usize].to_vec();
                actual.sort_unstable();
                assert_eq!(
                    actual,
                    Vec::from_iter(expected.map(|(id, _)| id)),
                    "{split:?} {seed_time:?}"
                );
            }
        }

        for edge_type in
            HashSet::from([self.edge_type, target_type.reverse.unwrap_or(self.edge_type)])
        {
            let edges = &schema.edge_types[edge_type];
            let edge_ids = batch.get_edge_column::<u64>(edge_type, Role::Id).unwrap();
            let features = batch.get_edge_column::<[f32; 2]>(edge_type, Role::Features);
            assert!(features.is_none_or(|rows| {
                rows.iter().zip(edge_ids).all(|(row, &id)| *row == [id as f32, 1.0])
            }));
            for (target, range) in batch.get_offsets(edge_type).windows(2).enumerate() {
                let node = nodes[edges.destination][target];
                let seed_index = batch.get_seed_indices(edges.destination).get(target);
                let is_allowed = |&id: &usize| {
                    let row = self.rows[id];
                    (target_type.reverse.is_some() || row.endpoints[1] == node)
                        && is_in_scope(row, get_seed_time(edges.destination, target))
                        && self.splits[id].index() < split.index().max(1)
                        && (strategy != SamplingStrategy::Weighted
                            || fanout == Fanout::All
                            || row.weight > 0.0)
                };
                let allowed = Vec::from_iter(
                    self.incident_rows.get(&node).into_iter().flatten().copied().filter(is_allowed),
                );
                let sampled = Vec::from_iter(
                    edge_ids[range[0] as usize..range[1] as usize].iter().map(|&id| id as usize),
                );
                assert!(
                    sampled.iter().all(|id| allowed.contains(id)),
                    "node {node}: sampled edges {sampled:?}, allowed {allowed:?}"
                );
                assert_eq!(HashSet::<&usize>::from_iter(&sampled).len(), sampled.len());
                // Two rows that are each other's reverses give a node only one edge.
                if target_type.reverse != Some(self.edge_type) {
                    assert_eq!(sampled.len() as u64, fanout.get_sample_size(allowed.len() as u64));
                    let earliest =
                        sampled.iter().map(|&id| self.rows[id].time).fold(f64::INFINITY, f64::min);
                    let mut unsampled = allowed.iter().filter(|id| !sampled.contains(id));
                    assert!(
                        strategy != SamplingStrategy::Latest
                            || unsampled.all(|&id| self.rows[id].time <= earliest)
                    );
                }
                for (&id, &source) in
                    sampled.iter().zip(&batch.get_sources(edge_type)[range[0] as usize..])
                {
                    assert_eq!(
                        sort_endpoints([nodes[edges.source][source as usize], node]),
                        sort_endpoints(self.rows[id].endpoints)
                    );
                    assert_eq!(
                        batch.get_seed_indices(edges.source).get(source as usize),
                        seed_index
                    );
                }
                edge_count += sampled.len();
            }
        }
        edge_count
    }

    /// Checks up to `step_count` batches of each split.
    fn check_batches(&self, flags: &str, step_count: usize) {
        let graph = self.graph;
        let options = parse_options(flags);
        for split in Split::ALL {
            let mut spec = BatchSpec {
                edge_attribute_set: EdgeAttributeSet {
                    ids: true,
                    features: true,
                    ..EdgeAttributeSet::NONE
                },
                ..build_spec(graph.schema(), &options, vec![]).unwrap()
            };
            spec.sampling_options.target_edge_filter =
                Some(TargetEdgeFilter::for_prediction(self.edge_type, split));
            spec.is_layered = split == Split::Valid;
            let links = graph
                .list_links(
                    self.edge_type,
                    Some(split),
                    SplitThresholds::DEFAULT,
                    options.uses_times(),
                )
                .unwrap();
            let strategy = spec.sampling_options.strategy;
            let plan = Plan::for_items(
                graph,
                &options,
                links,
                Some(NegativeSamplingOptions::from_options(&options, self.edge_type)),
                BatchingMode::Balanced,
                Rank::SINGLE_PROCESS,
            )
            .unwrap();
            let batches =
                Loader::new(graph, spec, plan.epoch(0).take(step_count), Prefetch::with_threads(2))
                    .unwrap();
            let edge_count: usize = batches
                .map(|batch| self.check_batch(&batch.unwrap(), split, options.fanouts[0], strategy))
                .sum();
            assert!(edge_count > 0, "{flags}");
        }
    }
}

const SAMPLING_OPTIONS: [&str; 6] = [
    "fanouts=-1,-1 temporal=off",
    "fanouts=3,3,3 temporal=off negative-mode=binary negatives=1.5",
    "fanouts=-1,-1",
    "fanouts=2,2 negative-mode=binary",
    "fanouts=3,3 temporal=latest negatives=2",
    "fanouts=2,2 weighted=true",
];

#[test]
fn link_batches_contain_exactly_the_visible_edges() {
    let splits = [
        "",
        "--edge-split 0.6,0.2,0.2 --undirected",
        "--edge-split 0.6,0.2,0.2 --edge-split-by time",
    ];
    for (seed, ingest_options) in (0..).zip(splits) {
        let fixture = HeteroFixture::new(300, seed).ingest(ingest_options);
        let graph = open_graph(&fixture.directory);
        for (name, rows) in [("buys", &fixture.buys), ("follows", &fixture.follows)] {
            let oracle = EdgeOracle::new(&graph, name, rows, ingest_options.ends_with("time"));
            for flags in SAMPLING_OPTIONS.iter() {
                oracle.check_batches(&format!("{flags} batch-size=24 seed={seed}"), 3)
            }
        }
    }
}

#[test]
#[cfg_attr(not(has_test_data), ignore = "needs BPB_TEST_DATA")]
fn college_msg_batches_exclude_target_and_future_edges() {
    let path = get_test_data_path("snap/CollegeMsg.txt");
    let parse_row = |line: &str| {
        let cells = Vec::from_iter(line.split(' ').map(|cell| cell.parse::<u64>().unwrap()));
        InputEdge { endpoints: [cells[0], cells[1]], time: cells[2] as f64, weight: 1.0 }
    };
    let rows = Vec::from_iter(std::fs::read_to_string(&path).unwrap().lines().map(parse_row));
    let directory = TestDirectory::default();
    for extra_options in ["--undirected", "--edge-split-by time"] {
        directory
            .ingest(&format!(
                "--edges {} --time-column 2 --edge-split 0.6,0.2,0.2 {extra_options}",
                path.display()
            ))
            .assert_success();
        let graph = open_graph(&directory);
        let oracle = EdgeOracle::new(&graph, "edge", &rows, extra_options.ends_with("time"));
        for flags in SAMPLING_OPTIONS[1..5].iter() {
            oracle.check_batches(&format!("{flags} batch-size=8"), 3);
        }
    }
}

/// Adds an edge type `name` with some of `rows`, optionally reversed, at equal or shifted times.
fn add_sibling(
    fixture: &HeteroFixture,
    name: &str,
    rows: &[InputEdge],
    is_reversed: bool,
) -> Vec<InputEdge> {
    let mut sibling = Vec::new();
    for (index, row) in rows.iter().enumerate().filter(|(index, _)| index % 5 != 0) {
        let other_row = &rows[(index + usize::from(index % 4 == 0) * 50) % rows.len()];
        let mut ends = [row.endpoints[0], other_row.endpoints[1]];
        if is_reversed {
            ends.reverse();
        }
        sibling.push(InputEdge {
            endpoints: ends,
            time: row.time + [0.0, -9.0, 70.0][index % 3],
            weight: 1.0,
        });
    }
    let lines = sibling
        .iter()
        .map(|row| format!("{},{},{}\n", row.endpoints[0], row.endpoints[1], row.time));
    fixture
        .directory
        .write("sibling.csv", "source,target,time\n".to_owned() + &String::from_iter(lines));
    fixture.directory.write(
        "shop.toml",
        format!("{}[edges.'{name}']\nfile = 'sibling.csv'\n", HeteroFixture::SCHEMA),
    );
    sibling
}

#[test]
fn sibling_types_hide_exactly_the_target_and_held_out_pairs() {
    let splits = ["", "--edge-split 0.6,0.2,0.2", "--edge-split 0.6,0.2,0.2 --edge-split-by time"];
    let siblings = [
        ("buys", "user:views:item", false),
        ("buys", "item:shown:user", true),
        ("follows", "user:blocks:user", true),
    ];
    for (seed, ingest_options) in (0..).zip(splits) {
        for (target, name, is_reversed) in siblings {
            let fixture = HeteroFixture::new(200, seed);
            let rows =
                if target == "buys" { fixture.buys.clone() } else { fixture.follows.clone() };
            let sibling_rows = add_sibling(&fixture, name, &rows, is_reversed);
            let fixture = fixture.ingest(ingest_options);
            let graph = open_graph(&fixture.directory);
            let oracle = EdgeOracle {
                sibling: Some((graph.schema().find_edge_type(Some(name)).unwrap(), &sibling_rows)),
                ..EdgeOracle::new(&graph, target, &rows, ingest_options.ends_with("time"))
            };
            for flags in ["fanouts=-1,-1 temporal=off", "fanouts=-1,-1"] {
                oracle.check_batches(&format!("{flags} batch-size=12 seed={seed}"), 2);
            }
        }
    }
}

#[test]
fn link_epoch_visits_each_link_once_with_fresh_negatives() {
    let fixture = HeteroFixture::new(300, 5).ingest("");
    let graph = open_graph(&fixture.directory);
    let edge_type = graph.schema().find_edge_type(Some("buys")).unwrap();
    for (flags, world_size) in [("temporal=off", 1), ("sampler=labor", 3)] {
        let options = parse_options(&format!("fanouts=2 batch-size=100 negatives=3 {flags}"));
        let mut positions = Vec::new();
        for index in 0..world_size {
            let plan = Plan::for_training_links(
                &graph,
                &options,
                edge_type,
                BatchingMode::Balanced,
                Rank { index, count: world_size },
            )
            .unwrap();
            let list_negatives = |epoch| {
                let list_step_negatives = |step: SamplerInput| {
                    let batch = graph.build_batch(&BatchSpec::new(vec![], vec![]), &step).unwrap();
                    let examples = step.supervision.unwrap();
                    assert_eq!(examples.pairs.len(), 4 * examples.input_indices.len());
                    let get_item =
                        |pair: &[u32; 2]| batch.get_nodes(NodeTypeId::FIRST)[pair[1] as usize];
                    let negative_pairs = examples
                        .pairs
                        .iter()
                        .zip(&examples.pair_example_indices)
                        .skip(examples.input_indices.len());
                    Vec::from_iter(negative_pairs.map(|(pair, &owner)| {
                        (examples.input_indices[owner as usize], get_item(pair))
                    }))
                };
                HashSet::<_>::from_iter(
                    plan.epoch(epoch).map(Result::unwrap).flat_map(list_step_negatives),
                )
            };
            let [first, second] = [0, 1].map(list_negatives);
            assert!(first.intersection(&second).count() < first.len() / 20);
            assert!(
                HashSet::<_>::from_iter(first.iter().map(|negative| negative.1)).len() > 140,
                "negatives must cover nearly all 150 items"
            );
            positions.extend(
                plan.epoch(0)
                    .flat_map(|step| step.unwrap().supervision.unwrap().input_indices.clone()),
            );
        }
        positions.sort_unstable();
        assert_eq!(positions, Vec::from_iter(0..list_links(&graph, edge_type, Split::Train).len()));
    }
}

/// Creates a star whose 100 leaves have edges to node 0, with the weights 0, 1, 2 and 5 in turn.
fn create_weighted_star() -> TestDirectory {
    let directory = TestDirectory::default();
    let rows = (1..=100).map(|source| format!("{source},0,{}\n", [0, 1, 2, 5][source % 4]));
    directory
        .write("edges.csv", "src,dst,weight\n".to_owned() + &String::from_iter(rows))
        .ingest("--edges edges.csv")
        .assert_success();
    directory
}

/// Samples the star's center 4000 times with `flags`, and returns the sample count of each leaf.
fn count_samples(graph: &Graph, flags: &str) -> [f64; 101] {
    let spec = build_spec(graph.schema(), &parse_options(flags), vec![]).unwrap();
    let hub = graph.list_default_links(EdgeTypeId::FIRST, None).unwrap().nodes[0];
    let mut counts = [0.0; 101];
    for rng_key in 0..4000 {
        let batch = graph.build_batch(&spec, &SamplerInput::new(vec![hub], rng_key)).unwrap();
        for id in get_user_ids(graph, &batch.nodes()[1..]) {
            counts[id as usize] += 1.0;
        }
    }
    counts
}

#[test]
fn weighted_sampling_is_proportional_to_edge_weights() {
    let directory = create_weighted_star();
    let counts = count_samples(&open_graph(&directory), "fanouts=1 weighted=true");
    for (first_id, weight) in [0.0f64, 1.0, 2.0, 5.0].into_iter().enumerate() {
        let actual: f64 = counts[first_id..].iter().step_by(4).sum();
        let expected = 4000.0 * weight / 8.0;
        assert!(
            (actual - expected).abs() <= 4.0 * expected.sqrt(),
            "{actual} samples, expected {expected}"
        );
    }
}

#[test]
fn link_sampling_is_uniform_over_the_visible_edges() {
    let directory = create_weighted_star();
    let graph = open_graph(&directory);
    let visible = list_links(&graph, EdgeTypeId::FIRST, Split::Train);
    let counts = count_samples(&graph, "fanouts=5 task=link");
    let expected = 4000.0 * 5.0 / visible.len() as f64;
    assert!(
        visible
            .iter()
            .all(|pair| (counts[pair[0] as usize] - expected).abs() < 4.5 * expected.sqrt()),
        "{counts:?}"
    );
}

#[test]
fn hub_with_few_visible_edges_is_sampled_uniformly_without_replacement() {
    let directory = TestDirectory::default();
    let rows = (1..=40_000).map(|source| format!("{source},0,1\n"));
    directory.write("edges.csv", "src,dst,weight\n".to_owned() + &String::from_iter(rows));
    directory.ingest("--edges edges.csv --edge-split 0.0005,0,0.9995").assert_success();
    let graph = open_graph(&directory);
    let visible = graph.list_default_links(EdgeTypeId::FIRST, Some(Split::Train)).unwrap();
    for flags in ["", "weighted=true"] {
        let options = parse_options(&format!("fanouts=5 task=link {flags}"));
        let spec = build_spec(graph.schema(), &options, vec![]).unwrap();
        let mut counts =
            HashMap::<_, f64>::from_iter(visible.sources.iter().map(|&source| (source, 0.0)));
        for key in 0..400 {
            let batch =
                graph.build_batch(&spec, &SamplerInput::new(vec![visible.nodes[0]], key)).unwrap();
            assert_eq!(batch.nodes().len(), 6);
            for source in &batch.nodes()[1..] {
                *counts.get_mut(source).expect("the edge is visible") += 1.0;
            }
        }
        let expected = 400.0 * 5.0 / counts.len() as f64;
        assert!(
            counts.values().all(|count| (count - expected).abs() < 4.5 * expected.sqrt()),
            "{counts:?}"
        );
    }
}

#[test]
fn link_and_weighted_digests_are_independent_of_storage() {
    let fixture = HeteroFixture::new(40_000, 1);
    add_sibling(&fixture, "item:shown:user", &fixture.buys[..40_000], true);
    let fixture = fixture.ingest("--edge-split 0.8,0.1,0.1 --pieces 8");
    let jobs = [
        "--type-fanouts buys=0,2;follows=-1,1",
        "--weighted",
        "--task link --edge-type buys --temporal off --batching balanced",
        "--task link --edge-type follows --temporal latest",
        "--task link --edge-type buys --sampler labor",
    ];
    let run_jobs = |source: &str| {
        jobs.map(|job| run_bpb(&fixture.directory, &format!("bench {source} {job} --fanouts 4,3 --batch-size 32 --batches 12 --digest --json")).into_bench_report())
    };
    let get_digests = |reports: [BenchReport; 5]| reports.map(|report| report.batch_digest);
    let expected = get_digests(run_jobs("dataset"));
    assert_eq!(HashSet::<_>::from_iter(&expected).len(), jobs.len());

    let tiered = run_jobs("dataset --dram 9MiB");
    assert!(tiered.iter().all(|report| report.storage.disk_pages > 0), "{tiered:?}");
    assert_eq!(get_digests(tiered), expected);
    for (name, store_count, cluster_options, store_options) in [
        ("one", 1, "", ""),
        ("three", 3, "--replicas 0", ""),
        ("copied", 2, "--replicas 4", "--task link --edge-type buys --dram 40MiB"),
    ] {
        let _stores =
            TestCluster::init_with(&fixture.directory, name, store_count, cluster_options)
                .start_stores(&format!("--fanouts 4,3 --batch-size 32 {store_options}"));
        let local = run_jobs(name);
        assert!(
            name != "copied" || local.iter().all(|report| report.storage.traffic.replica_lists > 0),
            "{local:?}"
        );
        assert_eq!(get_digests(local), expected, "{name}");
        assert_eq!(get_digests(run_jobs(&format!("{name} --store none"))), expected, "{name}");
    }
}
