//! A store's start-up, from an empty directory to the ready stage.
//!
//! Stores need each other's partitions to create their boundary replicas, and may start in any
//! order. A store without its replicas therefore first serves its partitions directly from disk,
//! and loads them only when the replicas can be loaded with them.
//!
//! The `ready` line guarantees that the store keeps running. Every check that can abort the
//! start-up precedes it, and a later failure only disables the replicas.

use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

use bpb_core::{Error, PathContext, Result};
use bpb_format::Dataset;
use bpb_net::{HEARTBEAT_INTERVAL, Peers};
use bpb_wire::{LocalEndpoint, StartupStage};
use bytesize::ByteSize;
use parking_lot::RwLock;

use super::StoreDirectory;
use super::ownership::REPLICAS_NAME;
use crate::Engine;
use crate::config::{ReplicaOptions, Settings};
use crate::memory_pool::MemoryClaim;
use crate::planner::{AccessProbabilities, ReplicaPlanner};
use crate::remote::fetch_replicas;
use crate::storage::{BoundaryReplicas, ShardAssignment};

/// The state that a store's services share.
pub(super) struct ServerState {
    socket_name: String,
    secret: [u8; 32],
    current: RwLock<(StartupStage, Option<Arc<Engine>>)>,
}

impl Default for ServerState {
    fn default() -> Self {
        let socket_name = format!("bpb-store-{:032x}", rand::random::<u128>());
        Self {
            socket_name,
            secret: rand::random(),
            current: RwLock::new((StartupStage::Loading, None)),
        }
    }
}

impl ServerState {
    fn get_snapshot(&self) -> (StartupStage, Option<Arc<Engine>>) {
        self.current.read().clone()
    }

    /// Returns the current engine, or `None` while the store is loading.
    pub fn get_engine(&self) -> Option<Arc<Engine>> {
        self.get_snapshot().1
    }

    /// Returns the engine if the store is ready, after which the engine is never replaced.
    pub fn get_ready_engine(&self) -> Option<Arc<Engine>> {
        let (stage, engine) = self.get_snapshot();
        engine.filter(|_| stage == StartupStage::Ready)
    }

    /// Returns the store's reply to a handshake.
    pub fn get_local_endpoint(&self) -> LocalEndpoint {
        let (stage, engine) = self.get_snapshot();
        let uses_prefetch = stage != StartupStage::Ready
            || engine.is_some_and(|engine| engine.benefits_from_prefetch());
        LocalEndpoint {
            socket_name: self.socket_name.clone(),
            secret: self.secret,
            uses_prefetch,
            stage,
        }
    }
}

/// The task that loads a store's partitions and boundary replicas.
pub(super) struct Bootstrap {
    /// The state in which the engine is published.
    pub state: Arc<ServerState>,
    /// The store's data directory.
    pub directory: Arc<StoreDirectory>,
    /// The connections to the other stores.
    pub peers: Peers,
    /// The settings of the final engine.
    pub settings: Settings,
    /// The options of the boundary replicas.
    pub replica_options: ReplicaOptions,
    /// The store's claim on the host's memory.
    pub claim: Arc<MemoryClaim>,
    /// The beginning of the `ready` line.
    pub ready_message_prefix: String,
}

impl Bootstrap {
    /// Brings the store to the ready stage, and then removes the partitions that have migrated.
    pub fn run(self) -> Result<()> {
        let engine = self.directory.load_with_repair(&self.peers, |dataset| {
            self.claim
                .shrink_to(self.directory.estimate_demand(dataset.manifest(), &self.settings));
            let replicas = self.prepare_replicas(dataset)?;
            match self.open_engine(dataset, &replicas, &self.settings) {
                Err(error) if replicas.total_bytes() > 0 => {
                    drop(replicas);
                    let engine =
                        self.open_engine(dataset, &BoundaryReplicas::default(), &self.settings)?;
                    tracing::warn!("going on without replicas: {error}");
                    Ok(engine)
                }
                result => result,
            }
        })?;
        let storage = engine.get_stats().storage;
        if !self.publish_engine(StartupStage::Ready, engine, &storage) {
            tracing::info!("building batches, with the data {storage}");
        }
        if let Err(error) = self.directory.remove_migrated_partitions(&self.peers) {
            tracing::warn!("keeping the partitions of earlier placements: {error}");
        }
        Ok(())
    }

    fn open_engine(
        &self,
        dataset: &Dataset,
        replicas: &BoundaryReplicas,
        settings: &Settings,
    ) -> Result<Arc<Engine>> {
        let config = &self.directory.config;
        let assignment = ShardAssignment {
            dataset,
            partitions: &config.list_partitions(),
            owned_partitions: &config.primary_partitions,
            replicas,
        };
        Engine::open_store(
            &assignment,
            self.peers.clone(),
            self.replica_options.cold_replicas,
            settings,
        )
        .map(Arc::new)
    }

    /// Makes `engine` serve requests. The first call prints the `ready` line and returns `true`.
    fn publish_engine(
        &self,
        stage: StartupStage,
        engine: Arc<Engine>,
        storage_description: &str,
    ) -> bool {
        let current = &mut *self.state.current.write();
        let is_first = std::mem::replace(current, (stage, Some(engine))).0 == StartupStage::Loading;
        if is_first {
            // The parent process may have closed standard output, which must not stop the store.
            let _ = writeln!(
                std::io::stdout(),
                "{} with {} partitions: {storage_description}",
                self.ready_message_prefix,
                self.directory.config.list_partitions().len()
            );
        }
        is_first
    }

    /// Opens or copies the boundary replicas. If copying fails, it logs the error and returns none.
    fn prepare_replicas(&self, dataset: &Dataset) -> Result<BoundaryReplicas> {
        let budget_bytes = self.settings.budget_bytes();
        let workload = self.settings.workload.clone().unwrap_or_default();
        let planner = ReplicaPlanner::new(
            dataset.manifest(),
            &self.directory.config,
            self.peers.cluster().replica_fraction,
            &self.replica_options,
            workload.task_options.task,
            budget_bytes,
        );
        let directory = self.directory.path.join(REPLICAS_NAME);
        let fingerprint = planner.format_fingerprint(&workload);
        if let Some(replicas) = BoundaryReplicas::open(&directory, &fingerprint) {
            return Ok(replicas);
        }
        if directory.exists() {
            std::fs::remove_dir_all(&directory).with_path(&directory)?;
        }
        if planner.budget_bytes == 0 {
            return Ok(BoundaryReplicas::default());
        }
        // The engine for lookups checks neither the workload nor the budget for it, so the final
        // engine is opened once, without replicas, before the `ready` line.
        let stateless_settings = Settings { state_directory: None, ..self.settings.clone() };
        drop(self.open_engine(dataset, &BoundaryReplicas::default(), &stateless_settings)?);
        let lookup_settings = Settings { workload: None, ..stateless_settings };
        let engine = self.open_engine(dataset, &BoundaryReplicas::default(), &lookup_settings)?;
        self.publish_engine(
            StartupStage::Replicating,
            engine.clone(),
            "on disk, until its replicas are copied",
        );
        let source = &**engine.source();
        let try_replicate = || {
            self.peers.wait_for_partitions()?;
            let started = Instant::now();
            let probabilities = AccessProbabilities::new(
                source,
                &planner.compute_seed_probabilities(source, &workload)?,
                &workload,
                budget_bytes,
            )?;
            let selection = planner.select_replicas(source, &probabilities)?;
            let selection_time = started.elapsed();
            drop(probabilities);
            let replicas = fetch_replicas(
                source,
                &selection,
                planner.is_on_disk.then_some(&directory),
                fingerprint.clone(),
            )?;
            tracing::info!(
                "replicated {} rows and {} lists in {}: {selection_time:.1?} to choose, {:.1?} to copy",
                selection.rows.len(),
                selection.lists.len(),
                ByteSize(replicas.total_bytes()),
                started.elapsed() - selection_time
            );
            Ok(replicas)
        };
        // No job can run while a partition is unavailable, so waiting for it delays no job.
        let mut awaited_store = None;
        loop {
            match try_replicate() {
                Err(Error::Store { store, address, cause })
                    if cause.is_retryable() || !self.peers.is_serving(store) =>
                {
                    if awaited_store.replace(store) != Some(store) {
                        tracing::info!("replication is waiting for {store} at {address}");
                    }
                    std::thread::sleep(HEARTBEAT_INTERVAL / 10);
                }
                Err(error) => {
                    tracing::warn!("going on without replicas: {error}");
                    let _ = std::fs::remove_dir_all(&directory);
                    return Ok(BoundaryReplicas::default());
                }
                result => return result,
            }
        }
    }
}
