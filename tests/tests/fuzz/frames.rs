//! Mutated request frames, sent to a running store over QUIC and over its Unix socket.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use bpb_tests::{HeteroFixture, TestCluster, run_bpb};
use bpb_wire::frame::{Message, PREFIX_BYTES};
use bpb_wire::{
    BatchSpec, ColumnId, EdgeAttributeSet, EdgeTypeId, Extent, Fanout, HopSamplingParams,
    NodeFilter, NodeId, PackedIds, Request, SamplerInput, SamplingMethod, SamplingOptions,
    SamplingStrategy, Split, StoreId, TargetEdgeFilter, Time,
};
use proptest::prelude::*;
use proptest::sample::select;

use crate::mutation::{generate_byte_mutations, mutate_bytes};
use crate::{MAX_MEMORY_MIB, RejectionCounter, TIMEOUT, check_property};

const NODE_COUNT: usize = 4;

#[derive(Clone, Copy, Debug)]
enum RequestKind {
    Sample,
    Rows,
    Texts,
    Find,
    PropagateProbabilities,
    File,
    Prefetch,
    Build,
}

/// The values from which a well-formed request is built.
#[derive(Clone, Debug)]
struct RequestParams {
    kind: RequestKind,
    node_ids: [u64; NODE_COUNT],
    column: ColumnId,
    sampling: SamplingMethod,
    strategy: SamplingStrategy,
    has_target_edge_filter: bool,
    has_edge_data: bool,
    has_times: bool,
    has_byte_limit: bool,
    skips_first_seed: bool,
}

prop_compose! {
    fn generate_request_params()(
        kind in prop_oneof![
            5 => select(&[RequestKind::Sample, RequestKind::Build]),
            6 => select(&[
                RequestKind::Rows,
                RequestKind::Texts,
                RequestKind::Find,
                RequestKind::PropagateProbabilities,
                RequestKind::File,
                RequestKind::Prefetch,
            ]),
        ],
        node_ids in proptest::array::uniform(0..30u64),
        column_index in 0..9u8,
        sampling in select(vec![
            SamplingMethod::Neighbor,
            SamplingMethod::Labor { age: 9 },
            SamplingMethod::Block { blocks: vec![0..9, 12..30] },
        ]),
        strategy in select(&[SamplingStrategy::Uniform, SamplingStrategy::Weighted, SamplingStrategy::Latest]),
        has_target_edge_filter in any::<bool>(),
        has_edge_data in any::<bool>(),
        has_times in any::<bool>(),
        has_byte_limit in any::<bool>(),
        skips_first_seed in any::<bool>(),
    ) -> RequestParams {
        RequestParams {
            kind,
            node_ids,
            column: ColumnId(column_index.into()),
            sampling,
            strategy,
            has_target_edge_filter,
            has_edge_data,
            has_times,
            has_byte_limit,
            skips_first_seed,
        }
    }
}

impl RequestParams {
    /// Returns whether the store accepts this kind of request only on its Unix socket.
    fn is_local(&self) -> bool {
        matches!(self.kind, RequestKind::Prefetch | RequestKind::Build)
    }

    fn to_request(&self) -> Request {
        let column = self.column;
        let nodes = PackedIds::U64(self.node_ids.into());
        let options = SamplingOptions {
            type_fanouts: vec![(EdgeTypeId(1), vec![Fanout::AtMost(2); 2])],
            strategy: self.strategy,
            target_edge_filter: self
                .has_target_edge_filter
                .then(|| TargetEdgeFilter::for_prediction(EdgeTypeId::FIRST, Split::Test)),
            unfiltered_edge_types: vec![EdgeTypeId(1)],
        };
        let edge_data = if self.has_edge_data {
            EdgeAttributeSet::from_predicate(|_| true)
        } else {
            EdgeAttributeSet::NONE
        };
        let times = vec![Time(90); if self.has_times { NODE_COUNT } else { 0 }];
        let excluded = vec![[1, 22], [22, 1]];
        let hop = HopSamplingParams {
            method: self.sampling.clone(),
            edge_attribute_set: edge_data,
            options: options.clone(),
            excluded_pairs: excluded.clone(),
            node_filters: times
                .iter()
                .map(|&time| NodeFilter { time, excluded_source: 22 })
                .collect(),
            ..HopSamplingParams::new(Fanout::AtMost(3), 5)
        };
        let spec = BatchSpec {
            edge_attribute_set: edge_data,
            sampling_options: options,
            max_step_bytes: self.has_byte_limit.then_some(4000),
            ..BatchSpec::new(vec![Fanout::AtMost(3), Fanout::All], vec![(column, Extent::AllNodes)])
        };
        let seeds = self.node_ids.map(NodeId).into();
        let step = (&SamplerInput {
            method: self.sampling.clone(),
            times,
            excluded_pairs: excluded,
            ..SamplerInput::new(seeds, 7)
        })
            .into();
        match self.kind {
            RequestKind::Sample => {
                Request::Sample { hops: vec![(nodes, hop)], columns: vec![column] }
            }
            RequestKind::Rows => Request::Rows { nodes, column },
            RequestKind::Texts => Request::Texts { nodes, column },
            RequestKind::Find => Request::Find { column, value: vec![1] },
            RequestKind::PropagateProbabilities => Request::PropagateProbabilities {
                nodes,
                probabilities: vec![0.5; NODE_COUNT],
                params: hop.into(),
            },
            RequestKind::File => Request::File { partition: 1, array: 2 },
            RequestKind::Prefetch => Request::Prefetch { spec: spec.into(), steps: vec![step] },
            RequestKind::Build => Request::Build {
                spec: spec.into(),
                step: step.into(),
                first_seed: self.skips_first_seed.into(),
            },
        }
    }
}

#[test]
fn store_keeps_serving_after_mutated_frames() {
    let directory = HeteroFixture::new(20, 0).ingest("--pieces 2").directory;
    let stores = TestCluster::init(&directory, "cluster", 1)
        .start_stores(&format!("--dram {MAX_MEMORY_MIB}MiB"));
    let runtime = bpb_net::build_runtime().unwrap();
    let peers = stores.connect_peers(&runtime);
    let endpoint = peers.get_connection(StoreId(0)).get_local_endpoint().unwrap();
    let send_local = |frame: Vec<u8>| -> std::io::Result<Vec<u8>> {
        let mut stream =
            UnixStream::connect_addr(&SocketAddr::from_abstract_name(&endpoint.socket_name)?)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream
            .write_all(&[Request::Attach { secret: endpoint.secret }.to_frame(), frame].concat())?;
        stream.shutdown(std::net::Shutdown::Write)?;
        let mut replies = Vec::new();
        stream.read_to_end(&mut replies)?;
        Ok(replies)
    };
    let send_remote = async |frame: Vec<u8>| {
        let (mut sender, mut receiver) =
            peers.get_connection(StoreId(0)).open_stream().await.unwrap();
        sender.write_all(&frame).await.unwrap();
        drop(sender);
        tokio::time::timeout(TIMEOUT, receiver.read_to_end(1 << 20)).await.unwrap().unwrap()
    };

    let rejections = RejectionCounter::default();
    let strategy = (generate_request_params(), generate_byte_mutations());
    let case_count = check_property(3000, strategy, |(params, mutations)| {
        // The prefix stays valid, so that the store reads the body.
        let mut frame = params.to_request().to_frame();
        let frame_length = frame.len();
        let mut body = frame.split_off(PREFIX_BYTES);
        mutate_bytes(&mut body, &mutations);
        frame.extend(body);
        frame.resize(frame_length, 0);
        let replies = if params.is_local() {
            send_local(frame)?
        } else {
            runtime.block_on(send_remote(frame))
        };
        let text = String::from_utf8_lossy(&replies);
        prop_assert!(!text.contains("panicked"), "{text}");
        rejections.record(text.contains("malformed"));
        Ok(())
    });
    rejections.assert_both_outcomes_occur(case_count);

    let store = &stores.processes[0];
    let output = store.read_output();
    let panics = Vec::from_iter(output.lines().filter(|line| line.contains("panicked")));
    assert!(panics.is_empty(), "{}", panics.join("\n"));
    assert!(store.read_memory_mib("VmHWM").unwrap() < MAX_MEMORY_MIB as f64);
    let compute_digest = |source: &str| {
        let arguments = format!("bench {source} --batches 3 --digest --json");
        run_bpb(&directory, &arguments).into_bench_report().batch_digest
    };
    assert_eq!(compute_digest("cluster"), compute_digest("dataset"));
}
