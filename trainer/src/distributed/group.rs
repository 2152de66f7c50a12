//! Coordinates the processes that train or predict together.
//!
//! Work is divided among logical ranks, and each process takes a logical rank whose store is on
//! its host. Reductions sum in logical rank order, so results do not depend on how the launcher
//! assigned ranks to hosts.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bpb_client::{DataSource, Graph, Rank};
use bpb_net::{Mesh, Rendezvous};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tch::Device;
use tokio::runtime::Runtime;

use super::communicator::{self, Communicator};
use super::{nccl, nccl_api};
use crate::ops::BackendKind;
use crate::torch::get_runtime_device;

/// The backend that transfers tensors between ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CollectiveBackend {
    /// NCCL if every rank has a GPU of its own, and otherwise QUIC.
    Auto,
    /// The QUIC mesh, which copies a GPU's tensors through the host.
    Quic,
    /// NCCL, which needs a GPU for every rank.
    Nccl,
}

/// The ranks of a job, with collective operations that every rank must call in the same order.
pub struct ProcessGroup {
    /// This process's rank, as the launcher assigned it.
    pub rank: Rank,
    /// The launcher rank of each logical rank.
    rank_order: Vec<usize>,
    network: Option<(Arc<Mesh>, Runtime)>,
    /// The number of sequence numbers issued, which advances identically on every rank.
    collective_count: Cell<u64>,
    /// The reason that NCCL was aborted, which leaves its pending reductions incomplete.
    abort_reason: Arc<OnceLock<String>>,
}

impl ProcessGroup {
    /// Creates a group that contains only this process.
    pub fn single_process() -> Self {
        Self {
            rank: Rank::SINGLE_PROCESS,
            rank_order: vec![0],
            network: None,
            collective_count: Cell::new(0),
            abort_reason: Arc::default(),
        }
    }

    /// Joins the other ranks, if there are any, within `start_timeout`. Then runs `work`, and
    /// notifies them if it fails.
    pub fn run_distributed<T>(
        source: &Path,
        start_timeout: Duration,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut group = Self::join(source, start_timeout)?;
        let result = work(&mut group).and_then(|value| group.all_gather(&()).map(|_| value));
        if let Some((mesh, runtime)) = &group.network {
            let reason = result
                .as_ref()
                .map_or_else(|error| format!("{error:#}"), |_| "its work is done".into());
            runtime.block_on(mesh.close(&reason));
        }
        result
    }

    fn join(source: &Path, start_timeout: Duration) -> Result<Self> {
        let rank = Rank::from_environment()?;
        if rank.count == 1 {
            return Ok(Self::single_process());
        }
        let read_variable = |name| {
            std::env::var(name)
                .with_context(|| format!("WORLD_SIZE is above 1, so {name} must be set"))
        };
        let mut host = read_variable("MASTER_ADDR")?;
        let port = read_variable("MASTER_PORT")?;
        let port: u16 = port
            .trim()
            .parse()
            .with_context(|| format!("MASTER_PORT is {port:?}, which is not a port"))?;
        if Rank::read_local_rank().count == rank.count {
            host = "127.0.0.1".into();
        }
        let ip = host.parse::<IpAddr>();
        let is_local = host == "localhost" || ip.as_ref().is_ok_and(IpAddr::is_loopback);
        let user_secret = std::env::var("BPB_SECRET").unwrap_or_default();
        let source_secret = match DataSource::open(source)? {
            DataSource::Cluster(cluster) => cluster.read_client_secret()?,
            DataSource::Dataset(_) if user_secret.is_empty() && !is_local => bail!(
                "ranks on several hosts need a shared secret to authenticate each other, and a dataset has no keys\n  help: set BPB_SECRET to the same random string on every rank"
            ),
            DataSource::Dataset(dataset) => dataset.manifest().content_hash().into(),
        };
        let rendezvous = Rendezvous {
            rank: rank.index,
            world_size: rank.count,
            address: &if matches!(ip, Ok(IpAddr::V6(_))) {
                format!("[{host}]:{port}")
            } else {
                format!("{host}:{port}")
            },
            secret: &[source_secret, user_secret.into()].concat(),
            timeout: start_timeout,
        };
        let runtime = bpb_net::build_runtime()?;
        let mesh = Arc::new(runtime.block_on(rendezvous.join_mesh(is_local))?);
        Ok(Self {
            rank,
            rank_order: (0..rank.count).collect(),
            network: Some((mesh, runtime)),
            ..Self::single_process()
        })
    }

    /// Assigns logical ranks so that, where possible, each reads the store on its own host.
    pub(crate) fn assign_logical_ranks(&mut self, graph: &Graph) -> Result<()> {
        self.rank_order = compute_rank_order(
            &self.all_gather(&graph.local_store().map(|store| store.index()))?,
            graph.get_partition_owners().1,
        );
        Ok(())
    }

    /// Returns this process's logical rank, which selects its shard of the work.
    pub fn get_logical_rank(&self) -> Rank {
        Rank { index: self.to_logical_rank(self.rank.index), ..self.rank }
    }

    /// Returns the launcher rank of the process that has `logical_rank`.
    pub(crate) fn to_launcher_rank(&self, logical_rank: usize) -> usize {
        self.rank_order[logical_rank]
    }

    /// Returns a new sequence number. Every rank gets the same sequence.
    pub(crate) fn next_sequence_number(&self) -> u64 {
        self.collective_count.replace(self.collective_count.get() + 1)
    }

    /// Returns the logical rank of the process with the launcher rank `rank`.
    pub(crate) fn to_logical_rank(&self, rank: usize) -> usize {
        self.rank_order
            .iter()
            .position(|&launcher_rank| launcher_rank == rank)
            .expect("every rank has a logical rank")
    }

    /// Returns whether the group contains only this process.
    pub fn is_single_process(&self) -> bool {
        self.network.is_none()
    }

    /// Returns whether this is rank 0, which reads and writes the job's files.
    pub fn is_leader(&self) -> bool {
        self.rank.index == 0
    }

    /// Fails if a rank has disconnected, or NCCL was aborted.
    pub(crate) fn check_health(&self) -> Result<()> {
        self.check_reductions()?;
        Ok(self.network.iter().try_for_each(|(mesh, _)| mesh.check_connections())?)
    }

    /// Fails if NCCL was aborted, because a completed reduction may then be incorrect.
    pub(crate) fn check_reductions(&self) -> Result<()> {
        nccl::check_not_aborted(&self.abort_reason)
    }

    /// Sends `messages[i]` to logical rank `i`, and returns the message from each logical rank.
    pub(crate) fn all_to_all(&self, mut messages: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let Some((mesh, runtime)) = &self.network else { return Ok(messages) };
        let tag = self.next_sequence_number();
        runtime.block_on(communicator::all_to_all(
            mesh,
            &self.rank_order,
            self.rank.index,
            tag,
            &mut messages,
        ))?;
        Ok(messages)
    }

    /// Returns every rank's `value`, in logical rank order.
    pub(crate) fn all_gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let values = self.all_to_all(vec![serde_json::to_vec(value)?; self.rank.count])?;
        Ok(values.iter().map(|value| serde_json::from_slice(value)).collect::<Result<_, _>>()?)
    }

    /// Calls `read` on the leader, and returns its bytes on every rank.
    pub(crate) fn broadcast(&self, read: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let message = if self.is_leader() { read()? } else { Vec::new() };
        Ok(self.all_to_all(vec![message; self.rank.count])?.swap_remove(self.to_logical_rank(0)))
    }

    /// Fails unless all ranks have the same `settings`. The error names the first difference.
    pub(crate) fn check_consistent(&self, settings: &BTreeMap<String, String>) -> Result<()> {
        for (remote_settings, rank) in self.all_gather(settings)?.iter().zip(&self.rank_order) {
            for (name, local_value) in settings {
                let remote_value = remote_settings.get(name).map_or("not given", String::as_str);
                ensure!(
                    local_value == remote_value,
                    "{name} is {local_value} on rank {}, and {remote_value} on rank {rank}\n  help: give every rank the same options",
                    self.rank.index
                );
            }
        }
        Ok(())
    }

    /// Creates the communicator for tensors on `device`, or returns `None` for a single process.
    /// Every rank must call this at the same point. On the CPU, NCCL (a mock, in tests) is accepted
    /// only if `cpu_backend` runs a GPU's operations.
    pub(crate) fn create_communicator(
        &self,
        backend: CollectiveBackend,
        device: Device,
        cpu_backend: BackendKind,
    ) -> Result<Option<Box<dyn Communicator>>> {
        let Some((mesh, runtime)) = &self.network else { return Ok(None) };
        let api = nccl_api::NcclApi::load();
        let gpu_uuid = if let (Device::Cuda(_), Ok(_)) = (device, &api) {
            get_runtime_device(device)?.cuda_uuid()
        } else {
            None
        };
        let gpus = std::collections::BTreeSet::from_iter(
            self.all_gather(&gpu_uuid)?.into_iter().flatten(),
        );
        if backend == CollectiveBackend::Nccl
            || (backend == CollectiveBackend::Auto && gpus.len() == self.rank.count)
        {
            ensure!(
                device.is_cuda() || cpu_backend == BackendKind::Torch,
                "--exchange nccl needs a GPU for every rank"
            );
            let api = api?;
            let id = self.broadcast(|| api.create_unique_id())?;
            let abort_reason = self.abort_reason.clone();
            let nccl = nccl::NcclCommunicator::join(
                api,
                &id,
                self.get_logical_rank(),
                mesh.clone(),
                abort_reason,
                device,
            )?;
            return Ok(Some(Box::new(nccl)));
        }
        let mesh = mesh.clone();
        let runtime = runtime.handle().clone();
        let rank_order = self.rank_order.clone().into();
        Ok(Some(Box::new(communicator::QuicCommunicator {
            mesh,
            runtime,
            rank_order,
            rank: self.rank.index,
        })))
    }
}

/// Returns the launcher rank of each logical rank, given the store on each launcher rank's host.
fn compute_rank_order(local_stores: &[Option<usize>], store_count: usize) -> Vec<usize> {
    let rank_count = local_stores.len();
    let reads_local_store = |rank: usize, index| {
        local_stores[rank].is_some_and(|store| {
            Rank { index, count: rank_count }.get_preferred_stores(store_count).contains(&store)
        })
    };
    let mut rank_order = vec![None; rank_count];
    let passes: [&dyn Fn(usize, usize) -> bool; 2] = [&reads_local_store, &|_, _| true];
    for is_eligible in passes {
        for rank in 0..rank_count {
            let free_slot = (0..rank_count).find(|&logical_rank| {
                rank_order[logical_rank].is_none() && is_eligible(rank, logical_rank)
            });
            if let Some(logical_rank) = free_slot.filter(|_| !rank_order.contains(&Some(rank))) {
                rank_order[logical_rank] = Some(rank);
            }
        }
    }
    rank_order.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_rank_gets_the_logical_rank_that_reads_its_local_store() {
        assert_eq!(super::compute_rank_order(&[Some(2), None, Some(0), Some(1)], 4), [2, 3, 0, 1]);
        assert_eq!(
            super::compute_rank_order(&[Some(1), Some(1), Some(0), Some(0)], 2),
            [2, 3, 0, 1]
        );
        assert_eq!(super::compute_rank_order(&[Some(3), Some(3)], 4), [1, 0]);
    }
}
