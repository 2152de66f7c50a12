//! The flags of `bpb-train`, their conversion to configuration, and the progress display.

mod command;
mod predict;
mod progress;
mod train;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;

pub use command::Command;
pub use predict::PredictOptions;
use progress::TerminalReporter;
pub use train::TrainOptions;

use crate::distributed::{CollectiveBackend, ProcessGroup};
use crate::infer::InferenceConfig;
use crate::infer::predict::{PredictionReport, predict};
use crate::summary::Summary;

/// The flags that evaluation and prediction share.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Inference", about = None, long_about = None)]
pub struct InferenceOptions {
    /// Memory for evaluation and prediction, such as 4GiB; the rest spills to disk [default: 60% of the available memory]
    #[arg(long, value_name = "SIZE")]
    pub inference_memory: Option<ByteSize>,
    /// The directory to spill to [default: that of the run or of the output, else $TMPDIR or /var/tmp]
    #[arg(long, value_name = "DIR")]
    pub scratch: Option<PathBuf>,
}

impl InferenceOptions {
    fn to_config(&self) -> InferenceConfig {
        InferenceConfig {
            memory_bytes: self.inference_memory.map(|size| size.0),
            scratch_directory: self.scratch.clone(),
        }
    }
}
/// The flags for communication between ranks.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Ranks", about = None, long_about = None)]
pub struct RankOptions {
    /// With RANK and WORLD_SIZE set: how long to wait for the other ranks to start
    #[arg(long, value_name = "SECONDS", default_value_t = 25, value_parser = clap::value_parser!(u64).range(1..=86400))]
    pub start_timeout: u64,
    /// The backend that transfers gradients and boundary rows
    #[arg(long, value_enum, default_value = "auto", ignore_case = true)]
    pub exchange: CollectiveBackend,
}

/// Joins the other ranks, if there are any, and trains as `options` say.
pub fn run_train(options: &TrainOptions) -> Result<Summary> {
    let start_timeout = Duration::from_secs(options.ranks.start_timeout);
    ProcessGroup::run_distributed(options.get_source()?, start_timeout, |group| {
        let progress = TerminalReporter::new(
            "{wide_bar} {pos}/{len} steps, {eta} left {msg}",
            group.is_leader(),
        )?;
        crate::train::train(&options.to_config()?, group, &progress)
    })
}

/// Joins the other ranks, if there are any, and predicts as `options` say.
pub fn run_predict(options: &PredictOptions) -> Result<PredictionReport> {
    let start_timeout = Duration::from_secs(options.ranks.start_timeout);
    ProcessGroup::run_distributed(&options.source, start_timeout, |group| {
        let progress =
            TerminalReporter::new("{wide_bar} {percent}%, {eta} left", group.is_leader())?;
        predict(&options.to_config(), group, &progress)
    })
}
