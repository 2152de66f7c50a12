//! The `bpb-train` command.

use std::io::Write;

use bpb_cli::format_report;
use bpb_trainer::Interrupted;
use bpb_trainer::cli::{Command, run_predict, run_train};

fn run_command() -> anyhow::Result<()> {
    let text = match Command::parse()? {
        Command::Train(options) => format_report(run_train(&options)?, options.json),
        Command::Predict(options) => format_report(run_predict(&options)?, options.json),
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

/// Prints `error`, and returns the exit status for it.
fn report_error(error: anyhow::Error) -> i32 {
    // libtorch follows its messages with a C++ stack trace.
    let text = format!("{error:#}");
    eprintln!("error: {}", text.split("\nException raised from").next().unwrap_or_default());
    error.downcast_ref().map_or(1, |Interrupted(signal)| 128 + signal)
}

fn main() {
    // A loader's threads may still be inside libtorch or CUDA, so no destructors run.
    signal_hook::low_level::exit(run_command().map_or_else(report_error, |()| 0))
}
