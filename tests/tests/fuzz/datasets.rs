//! Datasets with a mutated schema or array, and valid checksums.

use bpb_tests::{CorruptDatasetBuilder, HeteroFixture, run_bpb};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::mutation::{
    ByteMutation, JsonMutation, generate_byte_mutations, generate_json_mutation, mutate_bytes,
};
use crate::{MAX_MEMORY_MIB, RejectionCounter, check_property, run_with_limits};

/// A valid dataset, and the options that exercise it.
#[derive(Clone, Copy, Debug)]
struct BaseDataset {
    name: &'static str,
    node_options: &'static str,
    bench_options: &'static str,
}

const BASE_DATASETS: &[BaseDataset] = &[
    BaseDataset {
        name: "homogeneous",
        node_options: "--node a",
        bench_options: "--order proximity",
    },
    BaseDataset {
        name: "dataset",
        node_options: "--node 1 --node-type user",
        bench_options: "--task link --edge-type buys --weighted",
    },
];

#[derive(Clone, Debug)]
enum Corruption {
    Schema { pointer: &'static str, mutation: JsonMutation },
    Array { file_index: Index, mutations: Vec<ByteMutation> },
}

fn generate_corruption() -> impl Strategy<Value = Corruption> {
    let pointer = prop_oneof![
        2 => select(&["/node_types", "/edge_types"]),
        1 => select(&["/pieces", "/id_bytes"]),
    ];
    prop_oneof![
        2 => (pointer, generate_json_mutation()).prop_map(|(pointer, mutation)| Corruption::Schema { pointer, mutation }),
        1 => (any::<Index>(), generate_byte_mutations()).prop_map(|(file_index, mutations)| Corruption::Array { file_index, mutations }),
    ]
}

impl Corruption {
    fn apply(&self, builder: &mut CorruptDatasetBuilder) {
        match self {
            Self::Schema { pointer, mutation } => mutation.apply(builder.get_schema_mut(pointer)),
            Self::Array { file_index, mutations } => {
                let name = file_index.get(&builder.list_arrays()).clone();
                let mut bytes = builder.read_array(&name);
                let original_length = bytes.len();
                mutate_bytes(&mut bytes, mutations);
                bytes.resize(original_length, 0);
                builder.write_array(&name, 0, &bytes);
            }
        }
    }
}

#[test]
fn corrupt_dataset_with_valid_checksums_gives_a_result_or_an_error() {
    let directory = &HeteroFixture::new(20, 0).ingest("--pieces 2").directory;
    directory
        .write("e.csv", "a,b\nb,c\nc,a\nd,a\n")
        .write("n.csv", "id,label,split,f\na,x,train,1\nb,y,train,2\nc,x,valid,3\nd,y,test,4\n");
    run_bpb(directory, "ingest homogeneous --edges e.csv --nodes n.csv --dtype int8 --pieces 2")
        .assert_success();
    let rejections = RejectionCounter::default();
    // The trainer starts slowly, so only one case in 16 runs it.
    let strategy =
        (select(BASE_DATASETS), generate_corruption(), proptest::bool::weighted(1.0 / 16.0));
    let case_count = check_property(100, strategy, |(base, corruption, runs_trainer)| {
        let mut builder =
            CorruptDatasetBuilder::new(&directory.path(base.name), &directory.path("corrupt"));
        corruption.apply(&mut builder);
        builder.publish();
        let is_opened = run_with_limits("bpb", directory, "inspect corrupt --stores 2")?;
        rejections.record(!is_opened);
        if !is_opened {
            return Ok(());
        }
        let bench = format!("bench corrupt --batches 2 --threads 1 --dram {MAX_MEMORY_MIB}MiB");
        for command in [
            "verify corrupt".into(),
            format!("inspect corrupt {}", base.node_options),
            format!("{bench} --batching balanced"),
            format!("{bench} {}", base.bench_options),
        ] {
            run_with_limits("bpb", directory, &command)?;
        }
        if runs_trainer {
            let arguments = "corrupt --max-steps 1 --hidden 4 --threads 1 --device cpu";
            run_with_limits("bpb-train", directory, arguments)?;
        }
        Ok(())
    });
    rejections.assert_both_outcomes_occur(case_count);
}
