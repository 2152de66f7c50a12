//! Reads and writes a run's files: its options, checkpoint, best model, metrics and report.

mod directory;
mod inputs;
mod report;
mod state;
mod tensors;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub use directory::{ExistingRunPolicy, RunDirectory, find_resumed_file};
pub use inputs::Inputs;
pub use state::{EpochRecord, LossAccumulator, MetricsRecord, ModelMetadata, RunState};

use crate::distributed::ProcessGroup;
use crate::model::parameters::{NamedTensors, are_finite};

/// The name of the file that records a run's options.
pub const OPTIONS_FILE: &str = "options.toml";
const CHECKPOINT_FILE: &str = "checkpoint.safetensors";
const MODEL_FILE: &str = "model.safetensors";
const METRICS_FILE: &str = "metrics.jsonl";
const REPORT_FILE: &str = "report.html";
/// The checkpoint must be last: see [`RunDirectory::commit`].
const RUN_FILES: [&str; 5] = [MODEL_FILE, METRICS_FILE, REPORT_FILE, OPTIONS_FILE, CHECKPOINT_FILE];

/// The name prefix of a checkpoint's current weights. Adam's moments have their own prefixes.
pub const WEIGHTS_PREFIX: &str = "weights.";
/// The name prefix of the best epoch's weights in a checkpoint.
pub const BEST_WEIGHTS_PREFIX: &str = "best.";

/// Reads the checkpoint that `--resume` continues in the directory `path`.
pub fn read_checkpoint(group: &ProcessGroup, path: &Path) -> Result<(RunState, NamedTensors)> {
    tensors::read_tensors(group, &find_resumed_file(path, CHECKPOINT_FILE))
}

/// Returns the files of the run in the directory `path`, or `path` if it is a model file.
pub fn list_files(path: &Path) -> Vec<PathBuf> {
    if path.is_file() { vec![path.into()] } else { RUN_FILES.map(|name| path.join(name)).into() }
}

/// Reads the model of the run in the directory `path`, or the model file `path`. Fails if a weight
/// is not finite.
pub fn read_model(group: &ProcessGroup, path: &Path) -> Result<(ModelMetadata, NamedTensors)> {
    let file = if path.is_file() { path.into() } else { path.join(MODEL_FILE) };
    if group.is_leader() {
        file.metadata().with_context(|| {
            format!("there is no model in {}; `bpb-train --out` writes one", path.display())
        })?;
        if let Some(pending) = directory::find_pending_run(path) {
            eprintln!(
                "using {}; the run in {} has not finished, so it has not replaced that model",
                file.display(),
                pending.display()
            );
        }
    }
    let (metadata, weights) = tensors::read_tensors(group, &file)?;
    ensure!(
        are_finite(&weights),
        "the weights in {} are not finite\n  help: train again with a lower --lr",
        file.display()
    );
    Ok((metadata, weights))
}
