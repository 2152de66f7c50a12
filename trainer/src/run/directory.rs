//! Owns a run's output directory.
//!
//! A run that overwrites another writes to [`PENDING_DIRECTORY`], and its files replace the old
//! ones only in [`RunDirectory::commit`]. Until then, the old run is complete and unchanged.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use bpb_client::DataSource;
use bpb_engine::PathContext;
use bpb_format::{remove_temporary_files, write_atomically};
use tch::Tensor;

use super::inputs::Inputs;
use super::{
    BEST_WEIGHTS_PREFIX, CHECKPOINT_FILE, METRICS_FILE, MODEL_FILE, MetricsRecord, ModelMetadata,
    OPTIONS_FILE, REPORT_FILE, RUN_FILES, RunState, WEIGHTS_PREFIX, report, tensors,
};
use crate::model::parameters::NamedTensors;
use crate::summary::Summary;

const PENDING_DIRECTORY: &str = "pending-run";

/// The action to take if the output directory already contains a run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExistingRunPolicy {
    /// Fails without changing the directory.
    Refuse,
    /// Continues the run from its checkpoint.
    Resume,
    /// Starts a new run, which replaces the old one when it commits.
    Replace,
}

/// A locked output directory, to which a run writes its files.
pub struct RunDirectory {
    root: PathBuf,
    /// The directory that this run writes to: `root`, or its [`PENDING_DIRECTORY`].
    path: PathBuf,
    /// The lock on `root`, which is held until the process ends.
    _lock: File,
    /// The contents of [`OPTIONS_FILE`].
    options: String,
    /// Whether the run continues the checkpoint in `path`.
    pub is_resumed: bool,
    /// Whether this process has written a checkpoint. It writes no other file before that.
    has_checkpoint: bool,
    /// The number of records in the metrics file, once this run has written it.
    written_record_count: Option<usize>,
}

/// Returns the directory of an uncommitted run in `root` that has a checkpoint.
pub fn find_pending_run(root: &Path) -> Option<PathBuf> {
    Some(root.join(PENDING_DIRECTORY)).filter(|path| path.join(CHECKPOINT_FILE).exists())
}

/// Returns the path of the file `name` of the run that `--resume` continues in `root`.
pub fn find_resumed_file(root: &Path, name: &str) -> PathBuf {
    // An interrupted commit has already moved some of the files.
    let pending_file = find_pending_run(root).map(|path| path.join(name));
    pending_file.filter(|path| path.exists()).unwrap_or_else(|| root.join(name))
}

/// Returns whether `bpb-train` wrote a checkpoint or a model in `root`. Other programs use the
/// same file names, so the contents decide; those of a damaged checkpoint cannot.
fn contains_run(root: &Path) -> bool {
    [CHECKPOINT_FILE, MODEL_FILE].iter().any(|name| tensors::has_bpb_metadata(&root.join(name)))
        || (root.join(CHECKPOINT_FILE).exists() && has_recorded_options(root))
}

fn has_recorded_options(root: &Path) -> bool {
    let text = fs::read_to_string(root.join(OPTIONS_FILE)).unwrap_or_default();
    let options: toml::Table = text.parse().unwrap_or_default();
    ["source", "kernels", "start-timeout"].iter().all(|key| options.contains_key(*key))
}

/// Returns an entry of `root` that neither the file system nor a run without a checkpoint created.
fn find_unrelated_entry(root: &Path) -> Result<Option<String>> {
    for entry in fs::read_dir(root).with_path(root)? {
        let name = entry.with_path(root)?.file_name().to_string_lossy().into_owned();
        let is_related = name == "lost+found"
            || name.starts_with(".bpb-temporary")
            || (name == OPTIONS_FILE && has_recorded_options(root));
        if !is_related {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

fn remove_if_present(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => Ok(result.with_path(path)?),
    }
}

fn add_prefix<'a>(
    prefix: &'a str,
    tensors: &'a [(String, Tensor)],
) -> impl Iterator<Item = (String, Tensor)> {
    tensors.iter().map(move |(name, tensor)| (format!("{prefix}{name}"), tensor.shallow_clone()))
}

impl RunDirectory {
    /// Locks `root` and checks that the run may write there, without changing its contents.
    /// `options` is the text of the run's options file.
    pub fn open(
        root: &Path,
        existing: ExistingRunPolicy,
        inputs: &Inputs,
        options: &str,
    ) -> Result<Self> {
        let root_name = root.display();
        ensure!(
            !root.is_dir() || DataSource::open(root).is_err(),
            "--out: {root_name} is the directory of a dataset or cluster\n  help: choose another --out"
        );
        for name in RUN_FILES {
            inputs.check_output("--out", &root.join(name))?;
            inputs.check_output("--out", &root.join(PENDING_DIRECTORY).join(name))?;
        }
        fs::create_dir_all(root).with_path(root)?;
        let lock = File::open(root).with_path(root)?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!("{root_name} is in use by another bpb-train");
        }
        // Reports a read-only directory before any step is taken.
        tempfile::tempfile_in(root).with_path(root)?;

        let has_run = contains_run(root) || find_pending_run(root).is_some();
        if existing == ExistingRunPolicy::Refuse {
            let mut names = RUN_FILES.into_iter().chain(has_run.then_some(PENDING_DIRECTORY));
            if let Some(name) = names.find(|name| root.join(name).exists()) {
                ensure!(
                    has_run || find_unrelated_entry(root)?.is_none(),
                    "{root_name} holds no run, and a run would replace its {name}\n  help: choose a new or empty --out"
                );
                bail!(
                    "{root_name} already holds a run: it has {name}\n  help: pass --resume to continue it, or --overwrite to replace it"
                );
            }
        } else if !has_run && let Some(name) = find_unrelated_entry(root)? {
            bail!(
                "{root_name} holds no run, but other files such as {name}\n  help: choose a new or empty --out"
            );
        }
        let is_resumed = has_run && existing == ExistingRunPolicy::Resume;
        let path = match existing {
            ExistingRunPolicy::Replace if has_run => root.join(PENDING_DIRECTORY),
            ExistingRunPolicy::Resume => find_pending_run(root).unwrap_or_else(|| root.into()),
            _ => root.into(),
        };
        ensure!(
            !is_resumed || path.join(CHECKPOINT_FILE).exists(),
            "{root_name} has a model, but no {CHECKPOINT_FILE} to resume from\n  help: choose another --out"
        );
        Ok(Self {
            root: root.into(),
            path,
            _lock: lock,
            options: options.into(),
            is_resumed,
            has_checkpoint: false,
            written_record_count: None,
        })
    }

    /// Returns the directory that this run writes to.
    pub fn get_path(&self) -> &Path {
        &self.path
    }

    /// Returns whether this run has yet to replace an older one.
    pub fn is_pending(&self) -> bool {
        self.path != self.root
    }

    /// Returns whether this process has written a checkpoint.
    pub fn has_checkpoint(&self) -> bool {
        self.has_checkpoint
    }

    /// Updates the metrics file to match `history`. The first call discards any records that a
    /// killed run wrote after its checkpoint.
    pub fn write_metrics(&mut self, history: &[MetricsRecord]) -> Result<()> {
        if !self.has_checkpoint {
            return Ok(());
        }
        let path = self.path.join(METRICS_FILE);
        let mut lines = Vec::new();
        for record in &history[self.written_record_count.unwrap_or(0)..] {
            writeln!(lines, "{}", serde_json::to_string(record)?)?;
        }
        match self.written_record_count.replace(history.len()) {
            None => write_atomically(&path, &lines)?,
            Some(_) => File::options()
                .append(true)
                .create(true)
                .open(&path)
                .and_then(|mut file| file.write_all(&lines))
                .with_path(&path)?,
        }
        Ok(())
    }

    /// Writes the checkpoint, from which every other file of the run can be written again.
    pub fn write_checkpoint(
        &mut self,
        state: &RunState,
        weights: &NamedTensors,
        moments: &NamedTensors,
        best: Option<&NamedTensors>,
    ) -> Result<()> {
        // A pending run that has no trained weights must not take over the old run's `--resume`.
        if self.is_pending() && state.step == 0 {
            return Ok(());
        }
        if !self.has_checkpoint {
            fs::create_dir_all(&self.path).with_path(&self.path)?;
            remove_temporary_files(&self.path)?;
            if !self.is_resumed {
                for name in RUN_FILES.iter().rev() {
                    remove_if_present(&self.path.join(name))?;
                }
            }
            write_atomically(&self.path.join(OPTIONS_FILE), self.options.as_bytes())?;
        }
        let tensors = add_prefix(WEIGHTS_PREFIX, weights)
            .chain(add_prefix("", moments))
            .chain(best.into_iter().flat_map(|best| add_prefix(BEST_WEIGHTS_PREFIX, best)));
        tensors::write_tensors(&self.path.join(CHECKPOINT_FILE), state, tensors)?;
        self.has_checkpoint = true;
        self.write_metrics(&state.history)
    }

    /// Writes the model. `weights` must be trained, and known to give finite outputs.
    pub fn write_model(&self, metadata: &ModelMetadata, weights: &NamedTensors) -> Result<()> {
        tensors::write_tensors(&self.path.join(MODEL_FILE), metadata, add_prefix("", weights))
    }

    /// Removes the model that this run has written, if there is one.
    pub fn remove_model(&self) -> Result<()> {
        if self.has_checkpoint { remove_if_present(&self.path.join(MODEL_FILE)) } else { Ok(()) }
    }

    /// Writes the report, unless this process has written no checkpoint.
    pub fn write_report(&self, state: &RunState, summary: &Summary) -> Result<()> {
        if self.has_checkpoint {
            let page = report::render_page(state, summary, &self.options)?;
            write_atomically(&self.path.join(REPORT_FILE), page.as_bytes())?;
        }
        Ok(())
    }

    /// Replaces the old run with this one, if this one is pending and has a model.
    pub fn commit(&mut self) -> Result<()> {
        if !self.is_pending() || !self.has_checkpoint || !self.path.join(MODEL_FILE).exists() {
            return Ok(());
        }
        // The checkpoint moves last, so that `--resume` completes a commit that was interrupted.
        for name in RUN_FILES {
            let path = self.path.join(name);
            fs::rename(&path, self.root.join(name)).with_path(&path)?;
        }
        File::open(&self.root).and_then(|root| root.sync_all()).with_path(&self.root)?;
        // The subdirectory stays if the user has added files to it.
        let _ = fs::remove_dir(&self.path);
        self.path = self.root.clone();
        Ok(remove_temporary_files(&self.root)?)
    }
}
