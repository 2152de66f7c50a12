//! The flags of [`BatchOptions`], which `bpb` and `bpb-train` share.

mod values;

use std::collections::BTreeMap;
use std::num::{NonZeroU64, NonZeroUsize};
use std::sync::LazyLock;

use bpb_client::{
    BatchOptions, BatchingMode, NegativeMode, OptionError, SamplerKind, SeedOrder, StoreChoice,
    TemporalStrategy,
};
use bpb_engine::args::{StorageArgs, TaskArgs};
use bpb_wire::Fanout;
use bytesize::ByteSize;
use clap::ArgAction;

use values::{
    BATCHING_VALUES, NEGATIVE_MODE_VALUES, ORDER_VALUES, SAMPLER_VALUES, TEMPORAL_VALUES,
    create_enum_parser,
};

/// Returns the text of `flag` in [`BatchOptions::default`].
fn get_default(flag: &str) -> &'static str {
    static DEFAULTS: LazyLock<BTreeMap<String, String>> =
        LazyLock::new(|| BatchOptions::default().to_entries());
    &DEFAULTS[flag]
}

/// Returns the default options with `flag` set to `text`, which applies their range checks.
fn parse_option(flag: &str, text: &str) -> Result<BatchOptions, String> {
    BatchOptions::from_entries([(flag, text)]).map_err(|error| match error {
        // clap's message already has the flag and the value.
        OptionError::InvalidValue { reason, .. } => reason,
        error => error.to_string(),
    })
}

/// The flags of [`BatchOptions`].
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Batch options")]
pub struct BatchArgs {
    /// Number of neighbors sampled at each hop, starting from the seeds; -1 takes all neighbors
    #[arg(long, value_delimiter = ',', default_value = get_default("fanouts"), allow_hyphen_values = true, action = ArgAction::Set)]
    fanouts: Vec<Fanout>,
    /// Number of seeds per batch; the mean number with balanced batching
    #[arg(long, value_name = "N", default_value = get_default("batch-size"))]
    batch_size: NonZeroUsize,
    /// How seeds are divided into batches [default: balanced for training, otherwise count]
    #[arg(long, value_parser = create_enum_parser::<BatchingMode>(BATCHING_VALUES), ignore_case = true)]
    batching: Option<BatchingMode>,
    /// The order of an epoch's seeds
    #[arg(long, value_parser = create_enum_parser::<SeedOrder>(ORDER_VALUES), default_value = get_default("order"), ignore_case = true)]
    order: SeedOrder,
    /// For proximity order: number of sequences to interleave; fewer are faster but lower accuracy [default: the minimum that keeps each batch's classes mixed]
    #[arg(long, value_name = "N")]
    sequences: Option<NonZeroUsize>,
    /// The neighbor sampling algorithm
    #[arg(long, value_parser = create_enum_parser::<SamplerKind>(SAMPLER_VALUES), default_value = get_default("sampler"), ignore_case = true)]
    sampler: SamplerKind,
    /// For the labor sampler: number of batches after which samples are independent; 1 makes every batch independent [default: three epochs, at most 256]
    #[arg(long, value_name = "N", value_parser = |text: &str| parse_option("dependency", text).map(|options| options.dependency.unwrap_or_default()))]
    dependency: Option<u32>,
    /// For the block sampler: number of node id ranges per batch
    #[arg(long, value_name = "N", default_value = get_default("blocks"), value_parser = |text: &str| parse_option("blocks", text).map(|options| options.blocks))]
    blocks: u16,
    /// For the block sampler: total number of nodes in a batch's ranges
    #[arg(long, value_name = "N", default_value = get_default("block-nodes"))]
    block_nodes: NonZeroU64,
    /// Memory limit for one step, such as 2GiB; a larger batch is split into micro-batches, with the same result
    #[arg(long, value_name = "SIZE")]
    batch_memory: Option<ByteSize>,
    /// The random seed
    #[arg(long, value_name = "N", default_value = get_default("seed"))]
    seed: u64,
    /// Number of worker threads [default: one per core, divided among the ranks on this host; fewer build batches if --dram is small]
    #[arg(long, value_name = "N", value_parser = |text: &str| parse_option("threads", text).map(|options| options.threads.unwrap_or_default()))]
    threads: Option<u16>,
    /// The store on this host that builds the batches [default: the first found, if any]
    #[arg(long, value_name = "N|none")]
    store: Option<StoreChoice>,
    /// The memory budget and the storage tiers.
    #[command(flatten)]
    storage: StorageArgs,
    /// The task, the target edge type and the per-type fanouts.
    #[command(flatten)]
    task_options: TaskArgs,
    /// The node type of the seeds [default: the type that has training nodes]
    #[arg(long, value_name = "TYPE")]
    node_type: Option<String>,
    /// Sample edges with probability proportional to their weights
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value = get_default("weighted"), default_missing_value = "true", hide_possible_values = true, hide_default_value = true, value_name = "BOOL")]
    weighted: bool,
    /// Edge types in which the target and held-out pairs stay visible [default: they are hidden in every type between the same node types]
    #[arg(long, value_name = "TYPE,...", value_delimiter = ',', action = ArgAction::Set)]
    keep_edge_types: Vec<String>,
    /// How edge times constrain sampling for a link with a time; off is required to train on nodes if edges have times
    #[arg(long, value_parser = create_enum_parser::<TemporalStrategy>(TEMPORAL_VALUES), default_value = get_default("temporal"), ignore_case = true)]
    temporal: TemporalStrategy,
    /// Number of negative samples per link
    #[arg(long, value_name = "N", default_value = get_default("negatives"), value_parser = |text: &str| parse_option("negatives", text).map(|options| options.negatives))]
    negatives: f64,
    /// How negative samples are generated
    #[arg(long, value_parser = create_enum_parser::<NegativeMode>(NEGATIVE_MODE_VALUES), default_value = get_default("negative-mode"), ignore_case = true)]
    negative_mode: NegativeMode,
}

impl From<BatchArgs> for BatchOptions {
    fn from(args: BatchArgs) -> Self {
        Self {
            fanouts: args.fanouts,
            batch_size: args.batch_size,
            batching: args.batching,
            order: args.order,
            sequences: args.sequences,
            sampler: args.sampler,
            dependency: args.dependency,
            blocks: args.blocks,
            block_nodes: args.block_nodes,
            batch_memory: args.batch_memory,
            seed: args.seed,
            threads: args.threads,
            store: args.store,
            storage: args.storage.into(),
            task_options: args.task_options.into(),
            node_type: args.node_type,
            weighted: args.weighted,
            keep_edge_types: args.keep_edge_types,
            temporal: args.temporal,
            negatives: args.negatives,
            negative_mode: args.negative_mode,
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::*;

    #[derive(Parser)]
    #[command(no_binary_name = true)]
    struct CommandLine {
        #[command(flatten)]
        batches: BatchArgs,
    }

    fn parse_flags(flags: &str) -> Result<BatchOptions, clap::Error> {
        Ok(CommandLine::try_parse_from(flags.split_whitespace())?.batches.into())
    }

    #[test]
    fn absent_flags_give_default_options() {
        assert_eq!(parse_flags("").unwrap(), BatchOptions::default());
    }

    #[test]
    fn every_listed_value_equals_its_entry() {
        for argument in CommandLine::command().get_arguments() {
            let flag = argument.get_long().unwrap();
            for value in argument.get_possible_values() {
                for text in value.get_name_and_aliases() {
                    let expected = BatchOptions::from_entries([(flag, text)]).unwrap();
                    assert_eq!(parse_flags(&format!("--{flag}={text}")).unwrap(), expected);
                }
            }
        }
    }

    #[test]
    fn range_checked_flags_reject_only_values_out_of_range() {
        for flag in ["dependency", "blocks", "threads", "negatives"] {
            let expected = BatchOptions::from_entries([(flag, 3)]).unwrap();
            assert_eq!(parse_flags(&format!("--{flag}=3")).unwrap(), expected);
        }
        for flags in ["--dependency=0", "--blocks=65", "--threads=0", "--negatives=-1"] {
            let message = parse_flags(flags).unwrap_err().to_string();
            assert!(message.contains("expected a number from"), "{message}");
        }
    }
}
