//! Starts the ranks of a job with the environment variables that torchrun sets.

use std::path::Path;

use crate::{Process, ProcessOutput, find_free_addresses};

/// Starts `binary` once for each of `ranks`, in a job of `world_size` ranks. `{rank}` in
/// `arguments` is replaced with the process's rank.
pub fn start_ranks(
    binary: &str,
    directory: impl AsRef<Path>,
    ranks: impl IntoIterator<Item = usize>,
    world_size: usize,
    arguments: &str,
) -> Vec<Process> {
    start_ranks_with_environment("", binary, directory, ranks, world_size, arguments)
}

/// Like [`start_ranks`], with additional environment `variables` of the form `NAME=VALUE`.
pub fn start_ranks_with_environment(
    variables: &str,
    binary: &str,
    directory: impl AsRef<Path>,
    ranks: impl IntoIterator<Item = usize>,
    world_size: usize,
    arguments: &str,
) -> Vec<Process> {
    let address = find_free_addresses(1).remove(0);
    let (host, port) = address.split_once(':').unwrap();
    let start_rank = |rank: usize| {
        let variables = format!(
            "/usr/bin/env RANK={rank} WORLD_SIZE={world_size} MASTER_ADDR={host} MASTER_PORT={port} {}",
            variables.replace("{rank}", &rank.to_string())
        );
        let arguments = arguments.replace("{rank}", &rank.to_string());
        Process::start_with_wrapper(
            &Vec::from_iter(variables.split_whitespace()),
            binary,
            directory.as_ref(),
            &arguments,
        )
    };
    ranks.into_iter().map(start_rank).collect()
}

/// Waits for all `processes` to exit, and returns their outputs in order.
pub fn wait_for_all(processes: Vec<Process>) -> Vec<ProcessOutput> {
    processes.into_iter().map(Process::wait_for_exit).collect()
}
