//! Prevents a command's outputs from replacing its inputs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use bpb_client::DataSource;
use bpb_format::{ArrayId, Dataset};
use bpb_wire::EdgeTypeId;

/// The files and directories that a command reads, each with the argument that names it.
#[derive(Default)]
pub struct Inputs(Vec<(&'static str, PathBuf)>);

/// Returns the device and inode of `path`, which every link to a file shares.
fn get_file_id(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Returns whether `input` is the file `file_id`, or is a directory that directly contains it.
fn contains_file(input: &Path, file_id: (u64, u64)) -> bool {
    let entries = fs::read_dir(input).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.chain([input.into()]).any(|path| get_file_id(&path) == Some(file_id))
}

/// Returns whether `output`, which need not exist, is at any depth below the directory `input`.
fn is_below(output: &Path, input: &Path) -> bool {
    let parent = output.ancestors().skip(1).find_map(|path| path.canonicalize().ok());
    let input_id = get_file_id(input).filter(|_| input.is_dir());
    input_id.is_some()
        && parent.is_some_and(|parent| parent.ancestors().any(|path| get_file_id(path) == input_id))
}

impl Inputs {
    /// Adds the files or directories that `argument` names. A directory includes all its contents.
    pub fn add_paths(
        &mut self,
        argument: &'static str,
        paths: impl IntoIterator<Item = impl Into<PathBuf>>,
    ) {
        self.0.extend(paths.into_iter().map(|path| (argument, path.into())));
    }

    /// Adds the files of the dataset or cluster at `path`, including a cluster's keys and dataset.
    pub fn add_source(&mut self, path: &Path) -> Result<()> {
        let dataset: Option<Dataset> = match DataSource::open(path)? {
            DataSource::Dataset(dataset) => Some(dataset),
            DataSource::Cluster(cluster) => {
                self.add_paths("SOURCE", [cluster.path(), &cluster.path().with_file_name("keys")]);
                // A trainer's host need not have the dataset that the stores copy from.
                bpb_engine::remote::open_dataset(&cluster).ok()
            }
        };
        if let Some(dataset) = dataset {
            let mut partitions = dataset.array_path(0, ArrayId::Sources(EdgeTypeId::FIRST));
            partitions.pop();
            self.add_paths("SOURCE", [partitions.with_file_name("manifest.json"), partitions]);
        }
        Ok(())
    }

    /// Fails if the file `output`, which `flag` names, is an input or is in an input directory.
    pub fn check_output(&self, flag: &str, output: &Path) -> Result<()> {
        ensure!(!output.is_dir(), "{flag}: {} is a directory, expected a file", output.display());
        let absolute_output = std::path::absolute(output)?;
        let output_id = get_file_id(output);
        for (argument, input) in &self.0 {
            if output_id.is_some_and(|file_id| contains_file(input, file_id))
                || is_below(&absolute_output, input)
            {
                bail!(
                    "{flag}: writing {} would modify {}, which is an input of this command ({argument})\n  help: choose another {flag}",
                    output.display(),
                    input.display()
                );
            }
        }
        Ok(())
    }
}
