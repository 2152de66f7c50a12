//! The flags of the commands that print a report: `inspect`, `plan`, `bench` and `policies`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use bpb_client_cli::BatchArgs;
use bpb_engine::args::ReplicaArgs;
use bpb_wire::limits::MAX_PARTITIONS;
use bytesize::ByteSize;

use super::cluster::RedundancyArgs;
use crate::bench::BenchOptions;
use crate::plan::PlanOptions;
use crate::policies::PoliciesOptions;

/// The arguments of `bpb inspect`.
#[derive(Debug, clap::Args)]
pub struct InspectArgs {
    /// A dataset's directory, or the cluster.toml of running stores
    pub source: PathBuf,
    /// Show how the partitions would be placed on this many stores
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u16).range(1..=MAX_PARTITIONS as i64))]
    pub stores: Option<u16>,
    /// Show one node, by the id that it had in the input
    #[arg(long, value_name = "ID", conflicts_with = "stores", allow_hyphen_values = true)]
    pub node: Option<String>,
    /// The node type of --node
    #[arg(long, value_name = "TYPE", requires = "node")]
    pub node_type: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

/// The arguments of `bpb plan`.
#[derive(Debug, clap::Args)]
pub struct PlanArgs {
    /// The dataset's directory
    pub dataset: PathBuf,
    /// The number of stores, each with one trainer; --dram and --staging apply to each store
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u16).range(1..=MAX_PARTITIONS as i64))]
    pub stores: u16,
    /// The replication settings of the planned cluster.
    #[command(flatten)]
    pub redundancy: RedundancyArgs,
    /// Each host's network bandwidth, such as 100mbit or 10gbit
    #[arg(long, value_name = "RATE", default_value = "10gbit", value_parser = parse_bandwidth)]
    pub link: f64,
    /// Random reads per second that each host's disk sustains
    #[arg(long, value_name = "N", default_value = "100000")]
    pub disk_reads: NonZeroUsize,
    /// The model's time per step, in milliseconds; `bpb-train` reports it as compute
    #[arg(long, value_name = "MS", default_value_t = 100)]
    pub step_ms: u32,
    /// The number of model parameters [default: that of bpb-train's default model]
    #[arg(long, value_name = "N")]
    pub parameters: Option<u64>,
    /// The number of batches to replay for each store
    #[arg(long = "batches", value_name = "N", default_value = "96")]
    pub count: NonZeroUsize,
    /// Print the results as one JSON object
    #[arg(long)]
    pub json: bool,
    /// The options that select the boundary replicas.
    #[command(flatten)]
    pub replicas: ReplicaArgs,
    /// The sampling and loading options.
    #[command(flatten)]
    pub batches: BatchArgs,
}

impl From<PlanArgs> for PlanOptions {
    fn from(args: PlanArgs) -> Self {
        Self {
            dataset: args.dataset,
            store_count: args.stores,
            redundancy: args.redundancy.into(),
            link_bytes_per_second: args.link,
            disk_reads_per_second: args.disk_reads,
            step_ms: args.step_ms,
            parameter_count: args.parameters,
            batch_count: args.count,
            replicas: args.replicas.into(),
            batches: args.batches.into(),
        }
    }
}

/// The arguments of `bpb bench`.
#[derive(Debug, clap::Args)]
pub struct BenchArgs {
    /// A dataset's directory, or a cluster.toml
    pub source: PathBuf,
    /// The number of batches to time, after three warm-up batches
    #[arg(long = "batches", value_name = "N", default_value = "100")]
    pub count: NonZeroUsize,
    /// Also hash every batch; the measured time includes the hashing
    #[arg(long)]
    pub digest: bool,
    /// Print the results as one JSON object
    #[arg(long)]
    pub json: bool,
    /// The sampling and loading options.
    #[command(flatten)]
    pub batches: BatchArgs,
}

impl From<BenchArgs> for BenchOptions {
    fn from(args: BenchArgs) -> Self {
        Self {
            source: args.source,
            batch_count: args.count,
            digest: args.digest,
            batches: args.batches.into(),
        }
    }
}

/// The arguments of `bpb policies`.
#[derive(Debug, clap::Args)]
pub struct PoliciesArgs {
    /// The dataset's directory
    pub dataset: PathBuf,
    /// The cache capacity
    #[arg(long, value_name = "SIZE")]
    pub cache: ByteSize,
    /// The number of epochs to replay
    #[arg(long, value_name = "N", default_value = "3")]
    pub epochs: NonZeroUsize,
    /// Take the seeds from a different id range than the one that the cache was planned for
    #[arg(long)]
    pub move_seeds: bool,
    /// Print the results as one JSON object
    #[arg(long)]
    pub json: bool,
    /// The sampling and loading options.
    #[command(flatten)]
    pub batches: BatchArgs,
}

impl From<PoliciesArgs> for PoliciesOptions {
    fn from(args: PoliciesArgs) -> Self {
        Self {
            dataset: args.dataset,
            cache: args.cache,
            epochs: args.epochs,
            move_seeds: args.move_seeds,
            batches: args.batches.into(),
        }
    }
}

/// Parses a bit rate, such as `10gbit`, into bytes per second.
fn parse_bandwidth(text: &str) -> Result<f64, &'static str> {
    let text = text.to_ascii_lowercase();
    let size = ["bit/s", "bit", "bps"].into_iter().find_map(|unit| text.strip_suffix(unit));
    let bits = size.and_then(|size| size.trim().parse::<ByteSize>().ok()).filter(|bits| bits.0 > 0);
    Ok(bits.ok_or("expected a bit rate, such as 100mbit or 10gbit")?.0 as f64 / 8.0)
}
