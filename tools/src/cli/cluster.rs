//! The flags of `bpb cluster`.

use std::path::PathBuf;

use anyhow::Result;
use bpb_net::cluster::DEFAULT_REPLICA_FRACTION;

use crate::cluster::{InitOptions, RedundancyOptions, ResizeOptions};

/// The arguments of `bpb cluster init`.
#[derive(Debug, clap::Args)]
pub struct InitArgs {
    /// The output directory for cluster.toml and keys/
    #[arg(value_name = "DIR")]
    pub output_directory: PathBuf,
    /// The dataset to serve
    #[arg(long)]
    pub dataset: PathBuf,
    /// Each store's address, in the order of their ids
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',', required = true)]
    pub stores: Vec<String>,
    /// The replication settings.
    #[command(flatten)]
    pub redundancy: RedundancyArgs,
}

impl From<InitArgs> for InitOptions {
    fn from(args: InitArgs) -> Self {
        Self {
            output_directory: args.output_directory,
            dataset: args.dataset,
            stores: args.stores,
            redundancy: args.redundancy.into(),
        }
    }
}

/// The options that control how much data is held by more than one store.
#[derive(Debug, clap::Args)]
pub struct RedundancyArgs {
    /// The number of stores that hold each partition; with 2, jobs survive the failure of any one store
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub copies: usize,
    /// Each store's budget for replicas of remote feature rows and neighbor lists, as a fraction of its own bytes
    #[arg(long, value_name = "FRACTION", default_value_t = DEFAULT_REPLICA_FRACTION, value_parser = parse_fraction)]
    pub replicas: f64,
}

impl From<RedundancyArgs> for RedundancyOptions {
    fn from(args: RedundancyArgs) -> Self {
        Self { copies: args.copies, replicas: args.replicas }
    }
}

/// The arguments of `bpb cluster resize`.
#[derive(Debug, clap::Args)]
pub struct ResizeArgs {
    /// The cluster's directory, or its cluster.toml
    #[arg(value_name = "DIR")]
    pub cluster: PathBuf,
    /// Each store's address, in the order of their ids; stores are added and removed at the end
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',', required = true)]
    pub stores: Vec<String>,
    /// The number of stores that hold each partition [default: unchanged]
    #[arg(long, value_name = "N")]
    pub copies: Option<usize>,
}

impl From<ResizeArgs> for ResizeOptions {
    fn from(args: ResizeArgs) -> Self {
        Self { cluster: args.cluster, stores: args.stores, copies: args.copies }
    }
}

fn parse_fraction(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|fraction| (0.0..f64::INFINITY).contains(fraction))
        .ok_or("expected a non-negative fraction, such as 0.25")
}
