//! The `bpb-store` daemon.

mod addresses;
mod admission;
mod bootstrap;
mod directory;
mod http;
mod local;
mod ownership;
mod remote;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bpb_core::{Error, Result, TransportError, require};
use bpb_net::cluster::Cluster;
use bpb_net::transport::{self, TransportLimits};
use bpb_net::{Peers, frames};
use bpb_wire::limits::MAX_REQUEST_NODES;
use bpb_wire::{ArchivedPackedIds, Fanout, NodeId, Reply, StoreId};
use bytesize::ByteSize;
use tokio::io::AsyncWrite;
use tokio::signal::unix::{SignalKind, signal};

use addresses::{choose_listen_address, count_colocated_stores};
use admission::AdmissionController;
use bootstrap::ServerState;
use directory::StoreDirectory;

use crate::args::{ReplicaArgs, StorageArgs, TaskArgs};
use crate::config::{Settings, Workload};
use crate::memory_pool::{MemoryClaim, SiblingGroup};
use crate::planner::RemoteMemoryBudget;
use crate::remote::check_manifest;

const EXAMPLES: &str = "Examples:
  bpb-store cluster/cluster.toml --id 0 --data /nvme/bpb
  bpb-store cluster/cluster.toml --id 1 --data /nvme/bpb --dram 64GiB --metrics 127.0.0.1:9100";

/// Serves a cluster's partitions to its peers, and builds batches for trainers on this host.
#[derive(Debug, clap::Parser)]
#[command(name = "bpb-store", version, after_help = EXAMPLES)]
pub struct Options {
    /// The cluster.toml written by `bpb cluster init`
    pub cluster: PathBuf,
    /// Zero-based index of this store in the cluster file
    #[arg(long)]
    pub id: u32,
    /// The store copies its partitions into a subdirectory of this one on its first start
    #[arg(long, value_name = "DIR")]
    pub data: PathBuf,
    /// Address to listen on [default: this store's address in the cluster file]
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: Option<String>,
    /// Number of batches to build concurrently [default: one per core]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// Address on which to serve /metrics for Prometheus and /health, over plain HTTP
    #[arg(long, value_name = "HOST:PORT")]
    pub metrics: Option<String>,
    /// The memory budget and the storage tiers.
    #[command(flatten)]
    pub storage: StorageArgs,
    /// Expected fanouts, used to plan the boundary replicas and the initial contents of DRAM
    #[arg(long, value_delimiter = ',', default_value = "15,10,5", allow_hyphen_values = true, action = clap::ArgAction::Set)]
    pub fanouts: Vec<Fanout>,
    /// Expected batch size, used to plan the boundary replicas and the initial contents of DRAM
    #[arg(long, value_name = "N", default_value = "1024")]
    pub batch_size: NonZeroUsize,
    /// The task that the store plans for.
    #[command(flatten)]
    pub task: TaskArgs,
    /// The selection and storage of the boundary replicas.
    #[command(flatten)]
    pub replicas: ReplicaArgs,
}

impl Options {
    fn build_settings(&self, directory: &StoreDirectory) -> Settings {
        Settings {
            storage: self.storage.clone().into(),
            workload: Some(Workload {
                fanouts: self.fanouts.clone(),
                batch_size: self.batch_size.get(),
                task_options: self.task.clone().into(),
                ..Workload::default()
            }),
            reserve_bytes: 0,
            state_directory: Some(directory.path.join(ownership::PRIORITIES_NAME)),
        }
    }
}

/// Serves until SIGTERM or SIGINT, and returns the exit status.
pub fn main(arguments: &[OsString]) -> u8 {
    bpb_cli::run_command(arguments, |options| run_store(&options))
}

fn run_store(options: &Options) -> Result<()> {
    let id = StoreId(options.id);
    let cluster = Cluster::open(&options.cluster)?;
    let address = options.listen.as_ref().unwrap_or(&cluster.get_store(id)?.address);
    cluster.get_store(id)?;
    let credentials = cluster.load_credentials(Some(id))?;
    let thread_count =
        options.threads.or(std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
    bpb_core::memory::configure_allocator();

    let runtime = bpb_net::build_runtime()?;
    let state = Arc::new(ServerState::default());
    let result = runtime.block_on(async {
        let register_signal = |kind| signal(kind).map_err(Error::system("watch for signals"));
        let mut terminate = register_signal(SignalKind::terminate())?;
        let mut interrupt = register_signal(SignalKind::interrupt())?;
        let listen_error = || Error::system(format!("listen on {address}"));
        let listen_address =
            choose_listen_address(address, &cluster, id).await.map_err(listen_error())?;
        let endpoint = transport::bind_server(listen_address, &credentials, TransportLimits::STORE)
            .map_err(listen_error())?;
        if let Some(address) = &options.metrics {
            let listener = tokio::net::TcpListener::bind(address).await;
            let listener =
                listener.map_err(Error::system(format!("serve metrics on {address}")))?;
            tokio::spawn(http::serve_http(listener, state.clone()));
        }
        let (local, listener) = local::LocalService::bind(state.clone(), thread_count)?;
        let directory = Arc::new(StoreDirectory::acquire(&cluster, id, &options.data)?);
        let mut settings = options.build_settings(&directory);
        let demand_bytes = match directory.load_manifest() {
            Ok(manifest) if check_manifest(&cluster, &manifest).is_ok() => {
                directory.estimate_demand(&manifest, &settings)
            }
            _ => u64::MAX,
        };
        let store_count = match options.storage.dram {
            Some(_) => 1,
            None => count_colocated_stores(&cluster, id).await,
        };
        let group = SiblingGroup { name: cluster.read_id()?, size: store_count };
        let claim = Arc::new(MemoryClaim::acquire(&settings, demand_bytes, group));
        settings.storage.dram = Some(ByteSize(claim.budget_bytes()));
        let admission = AdmissionController::new(RemoteMemoryBudget::compute_network_bytes(
            claim.budget_bytes(),
        ));
        let remote = remote::RemoteService {
            state: state.clone(),
            directory: directory.clone(),
            admission,
            expected_handshake: cluster.build_handshake(id),
        };
        let bootstrap = bootstrap::Bootstrap {
            peers: Peers::new(cluster.clone(), Some(id), runtime.handle().clone())?,
            ready_message_prefix: format!("{id} ready on {listen_address}"),
            state: state.clone(),
            replica_options: options.replicas.clone().into(),
            claim: claim.clone(),
            directory,
            settings,
        };
        let bootstrap_task = tokio::task::spawn_blocking(move || bootstrap.run());
        let bootstrap_failure = async {
            bootstrap_task.await.map_err(Error::system("load the partitions"))??;
            std::future::pending().await
        };
        let result = tokio::select! {
            () = Arc::new(remote).serve(&endpoint) => Ok(()),
            () = Arc::new(local).serve(listener) => Ok(()),
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
            failure = bootstrap_failure => failure,
        };
        endpoint.close(0u32.into(), b"the store is shutting down");
        let _ = tokio::time::timeout(Duration::from_secs(1), endpoint.wait_idle()).await;
        result
    });
    for (_, tier) in state.get_engine().iter().flat_map(|engine| engine.source().get_tiered_shard())
    {
        tier.save_warm_state();
    }
    // Dropping the runtime would remove timers that running threads use, and the process is
    // exiting.
    std::mem::forget(runtime);
    result
}

/// The reason why a request failed.
#[derive(Debug, thiserror::Error)]
enum RequestError {
    #[error(transparent)]
    Engine(#[from] Error),
    #[error(transparent)]
    Transport(#[from] TransportError),
    /// A transient failure: the client should retry, or fail over to another store.
    #[error("{0}")]
    Unavailable(String),
}

impl RequestError {
    fn not_ready() -> Self {
        Self::Unavailable("it is still loading".into())
    }

    /// Sends the error to `client` and logs a permanent one. It does nothing if `client`
    /// disconnected.
    async fn report_to_client(
        self,
        client: impl std::fmt::Display,
        stream: &mut (impl AsyncWrite + Unpin),
    ) {
        let reply = match self {
            Self::Transport(TransportError::ConnectionLost(_) | TransportError::TimedOut(_)) => {
                return;
            }
            Self::Unavailable(reason) => Reply::Unavailable(reason),
            _ => {
                tracing::warn!("refused {client}: {self}");
                Reply::Rejected(self.to_string())
            }
        };
        let _ = frames::write_record(stream, &reply).await;
    }
}

/// Widens a request's node ids to the slice that a shard reads. Fails if there are more than
/// [`MAX_REQUEST_NODES`].
fn unpack_nodes(nodes: &ArchivedPackedIds) -> Result<Vec<NodeId>> {
    require(nodes.len() <= MAX_REQUEST_NODES, || {
        format!("the request names {} nodes, and the limit is {MAX_REQUEST_NODES}", nodes.len())
    })?;
    Ok(nodes.iter().collect())
}
