//! Parses the command line of `bpb`, converts it to plain options, and runs the subcommand. No
//! other module depends on clap.

mod choice;
mod cluster;
mod ingest;
mod reports;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use bpb_cli::format_report;
use bpb_client::DataSource;
use bpb_format::Dataset;
use clap::Parser;

use cluster::{InitArgs, ResizeArgs};
use ingest::{GenerateArgs, IngestArgs};
use reports::{BenchArgs, InspectArgs, PlanArgs, PoliciesArgs};

use crate::bench::run_benchmark;
use crate::cluster::{init_cluster, resize_cluster};
use crate::generate::generate_dataset;
use crate::ingest::ingest_dataset;
use crate::inspect::{NodeReport, Overview, build_overview};
use crate::plan::compute_forecast;
use crate::policies::compare_policies;
use crate::verify::verify_dataset;

const EXAMPLES: &str = "Examples:
  bpb ingest graph --edges edges.csv --nodes nodes.parquet --label-column topic --split 0.6,0.2,0.2
  bpb inspect graph --stores 4
  bpb cluster init cluster --dataset graph --stores host0:7700,host1:7700
  bpb bench graph --sampler labor --batches 200";

/// Ingests, inspects and benchmarks graphs for training graph neural networks.
#[derive(Parser)]
#[command(name = "bpb", version, after_help = EXAMPLES)]
enum Command {
    /// Generate a synthetic dataset that is ready for training
    Generate(GenerateArgs),
    /// Convert input files into a dataset
    Ingest(Box<IngestArgs>),
    /// Show the statistics of a dataset or cluster, or one node
    Inspect(InspectArgs),
    /// Verify every file of a dataset against its checksums
    Verify {
        /// The dataset's directory
        dataset: PathBuf,
    },
    /// Create or resize a cluster of stores
    #[command(subcommand)]
    Cluster(ClusterCommand),
    /// Predict a cluster's hit rates, traffic and bottleneck, without running it
    Plan(Box<PlanArgs>),
    /// Measure the throughput of batch loading, without a model
    Bench(Box<BenchArgs>),
    /// Compare the cache policies on one trace of batches
    Policies(Box<PoliciesArgs>),
}

#[derive(clap::Subcommand)]
enum ClusterCommand {
    /// Write a cluster file and its keys
    Init(InitArgs),
    /// Change the stores or the replication factor, moving as few partitions as possible
    Resize(ResizeArgs),
}

fn run_command(command: Command) -> Result<()> {
    let describe = |dataset: Dataset| Overview::new(dataset.manifest(), None).to_string();
    let text = match command {
        Command::Generate(GenerateArgs { output, nodes, seed }) => {
            describe(generate_dataset(&output.into(), nodes, seed)?)
        }
        Command::Ingest(args) => describe(ingest_dataset(&args.input.into(), &args.output.into())?),
        Command::Inspect(InspectArgs { source, stores, node, node_type, json }) => {
            let source = DataSource::open(&source)?;
            match node {
                Some(id) => {
                    format_report(NodeReport::find(source, node_type.as_deref(), &id)?, json)
                }
                None => format_report(build_overview(source, stores)?, json),
            }
        }
        Command::Verify { dataset } => verify_dataset(&dataset)?,
        Command::Cluster(ClusterCommand::Init(args)) => init_cluster(&args.into())?,
        Command::Cluster(ClusterCommand::Resize(args)) => resize_cluster(&args.into())?,
        Command::Plan(args) => {
            let as_json = args.json;
            format_report(compute_forecast(&(*args).into())?, as_json)
        }
        Command::Policies(args) => {
            let as_json = args.json;
            format_report(compare_policies(&(*args).into())?, as_json)
        }
        Command::Bench(args) => {
            let as_json = args.json;
            format_report(run_benchmark(&(*args).into())?, as_json)
        }
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

/// Runs `bpb` with `arguments`, which start with the program name, and returns the exit status.
pub fn main(arguments: &[OsString]) -> u8 {
    bpb_cli::run_command(arguments, run_command)
}
