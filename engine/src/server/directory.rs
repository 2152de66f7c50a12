//! A store's local copy of its partitions: it is filled from the dataset or from peers, and served
//! to peers after a change of placement.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use bpb_core::{Error, PathContext, Result};
use bpb_format::{ArrayId, ArraySource, Dataset, FileReader, Manifest};
use bpb_net::cluster::{Cluster, StoreConfig};
use bpb_net::{FAILOVER_TIMEOUT, HEARTBEAT_INTERVAL, Peers, compute_poll_interval};
use bpb_wire::StoreId;
use bytesize::ByteSize;
use parking_lot::Mutex;
use rayon::prelude::*;

use super::ownership::acquire_directory;
use crate::config::Settings;
use crate::planner::estimate_demand;
use crate::remote::{PeerArraySource, check_manifest, open_dataset};

/// A store's locked data directory.
pub(super) struct StoreDirectory {
    /// A subdirectory of `--data`, so that nothing else there is ever modified.
    pub path: PathBuf,
    /// The store's entry in the cluster file.
    pub config: StoreConfig,
    id: StoreId,
    cluster: Cluster,
    /// The local copy and the cluster's dataset, each opened on first use.
    sources: [OnceLock<Dataset>; 2],
    open_lock: Mutex<()>,
    _lock: File,
}

impl StoreDirectory {
    /// Creates and locks the directory of store `id` in `data_directory`.
    pub fn acquire(cluster: &Cluster, id: StoreId, data_directory: &Path) -> Result<Self> {
        let config = cluster.get_store(id)?.clone();
        let (path, _lock) = acquire_directory(cluster, id, data_directory)?;
        Ok(Self {
            path,
            config,
            id,
            cluster: cluster.clone(),
            sources: Default::default(),
            open_lock: Mutex::default(),
            _lock,
        })
    }

    /// Applies `read` to the local copy, and if that fails, to the cluster's dataset.
    fn read_with_fallback<T>(&self, read: impl Fn(&Dataset) -> Result<T>) -> Result<T> {
        let read_source =
            |cell: &OnceLock<Dataset>, open: &dyn Fn() -> Result<Dataset>| match cell.get() {
                Some(source) => read(source),
                None => {
                    // Concurrent requests would otherwise each parse the manifest.
                    let guard = self.open_lock.lock();
                    if cell.get().is_none() {
                        let _ = cell.set(open()?);
                    }
                    drop(guard);
                    read(cell.get().expect("it was just set"))
                }
            };
        let [local_copy, dataset] = &self.sources;
        read_source(local_copy, &|| Dataset::open(&self.path))
            .or_else(|error| read_source(dataset, &|| open_dataset(&self.cluster)).or(Err(error)))
    }

    /// Returns the manifest of the local copy, or otherwise that of the cluster's dataset.
    pub fn load_manifest(&self) -> Result<Arc<Manifest>> {
        self.read_with_fallback(|source| Ok(source.manifest().clone()))
    }

    /// Returns the memory that this store could use with an unlimited budget.
    pub fn estimate_demand(&self, manifest: &Manifest, settings: &Settings) -> u64 {
        let partition_bytes: u64 = self
            .config
            .list_partitions()
            .into_iter()
            .map(|partition| manifest.partition_bytes(partition))
            .sum();
        let replica_bytes = (partition_bytes as f64 * self.cluster.replica_fraction) as u64;
        estimate_demand(partition_bytes.saturating_add(replica_bytes), manifest, settings)
    }

    /// Opens the file of `partition` whose index among all arrays is `array`.
    pub fn open_array(&self, partition: usize, array: usize) -> Result<FileReader> {
        self.read_with_fallback(|source| match ArrayId::list_all(source.schema()).get(array) {
            Some(&array) if partition < source.schema().partition_count => {
                source.open_array(partition, array)
            }
            _ => Err(Error::BadRequest(format!(
                "there is no array {array} of partition {partition}"
            ))),
        })
    }

    /// Runs `load` on the local copy, which is first repaired if it is missing, partial or damaged.
    pub fn load_with_repair<T>(
        &self,
        peers: &Peers,
        load: impl Fn(&Dataset) -> Result<T>,
    ) -> Result<T> {
        let is_complete = |local_copy: &Dataset| {
            let arrays = ArrayId::list_all(local_copy.schema());
            check_manifest(&self.cluster, local_copy.manifest()).is_ok()
                && self.config.list_partitions().iter().all(|&partition| {
                    arrays.iter().all(|&array| local_copy.array_path(partition, array).exists())
                })
        };
        if let Some(local_copy) = Dataset::open(&self.path).ok().filter(is_complete) {
            match load(&local_copy) {
                Err(error @ (Error::File { .. } | Error::Damaged { .. })) => {
                    tracing::warn!("{error}\ncopying the damaged files again")
                }
                result => return result,
            }
        }
        load(&self.sync_partitions(peers)?)
    }

    /// Copies every missing or damaged array of the store's partitions, from the dataset or a peer.
    fn sync_partitions(&self, peers: &Peers) -> Result<Dataset> {
        let dataset = open_dataset(&self.cluster);
        let manifest = match &dataset {
            Ok(dataset) => dataset.manifest().clone(),
            Err(open_error) => match self.load_manifest() {
                Ok(manifest) => manifest,
                Err(_) => {
                    tracing::warn!("{open_error}\nasking the other stores instead");
                    let Some(manifest) =
                        self.request_from_any_peer(peers, &[], |source| source.read_manifest())?
                    else {
                        return dataset;
                    };
                    manifest
                }
            },
        };
        check_manifest(&self.cluster, &manifest)?;
        let local_copy = Dataset::create_copy(manifest, &self.path)?;
        let replica_sets = self.cluster.compute_replica_sets();
        let arrays = ArrayId::list_all(local_copy.schema());
        let copy_array = |partition: usize, array: ArrayId| {
            // These files are not synced: one that a crash corrupts is copied from the dataset
            // again.
            let result = match &dataset {
                Ok(dataset) => local_copy.import_array(partition, array, dataset),
                Err(open_error) => Err(Error::BadRequest(open_error.to_string())),
            };
            let Err(cause) = result else { return Ok(()) };
            let fetch =
                |source: &dyn ArraySource| local_copy.import_array(partition, array, source);
            if self.request_from_any_peer(peers, &replica_sets[partition], fetch)?.is_none() {
                if self.cluster.stores.len() == 1 {
                    return Err(cause);
                }
                return Err(Error::BadRequest(format!(
                    "cannot copy partition {partition} from another store or from the dataset: \
                     {cause}"
                )));
            }
            // The file is synced, because the peer may now remove its own copy.
            let path = local_copy.array_path(partition, array);
            [&*path, path.parent().unwrap_or(&path)].iter().try_for_each(|path| {
                File::open(path).and_then(|file| file.sync_all()).with_path(path)
            })
        };
        let sync_partition =
            |&partition: &usize| {
                let invalid_arrays =
                    Vec::from_iter(arrays.iter().copied().filter(|&array| {
                        local_copy.scan_array(partition, array, |_| Ok(())).is_err()
                    }));
                invalid_arrays.iter().try_for_each(|&array| copy_array(partition, array))?;
                Ok(invalid_arrays
                    .iter()
                    .map(|&array| local_copy.manifest().array_bytes(partition, array))
                    .reduce(|total, bytes| total + bytes))
            };
        let partitions = self.config.list_partitions();
        let copied_bytes = Vec::from_iter(
            partitions
                .par_iter()
                .map(sync_partition)
                .collect::<Result<Vec<_>>>()?
                .into_iter()
                .flatten(),
        );
        tracing::info!(
            "copied {} of {} partitions, {}",
            copied_bytes.len(),
            partitions.len(),
            ByteSize(copied_bytes.iter().sum())
        );
        Ok(local_copy)
    }

    /// Returns the first successful result of `request` at another store, trying `preferred_stores`
    /// first. Returns `None` if every store rejects it or is unavailable until the failover
    /// timeout.
    fn request_from_any_peer<T>(
        &self,
        peers: &Peers,
        preferred_stores: &[StoreId],
        request: impl Fn(&dyn ArraySource) -> Result<T>,
    ) -> Result<Option<T>> {
        let mut stores = Vec::from_iter(self.cluster.store_ids().filter(|&id| id != self.id));
        let started = Instant::now();
        stores.sort_by_key(|store| !preferred_stores.contains(store));
        while !stores.is_empty() && started.elapsed() < FAILOVER_TIMEOUT {
            for store in std::mem::take(&mut stores) {
                match request(&PeerArraySource { peers, store }) {
                    // A store that is not connected may still be restarted with this placement.
                    Err(Error::Store { cause: error, .. })
                        if error.is_retryable()
                            || peers.get_connection(store).get_local_endpoint().is_none() =>
                    {
                        stores.push(store)
                    }
                    Err(Error::Store { .. } | Error::Damaged { .. }) => {}
                    result => return result.map(Some),
                }
            }
            std::thread::sleep(compute_poll_interval(started));
        }
        Ok(None)
    }

    /// Removes the partitions of earlier placements, each once all of its new stores serve it.
    pub fn remove_migrated_partitions(&self, peers: &Peers) -> Result<()> {
        let local_copy = Dataset::open(&self.path)?;
        let partitions = self.config.list_partitions();
        let arrays = ArrayId::list_all(local_copy.schema());
        let list_files = |partition| {
            Vec::from_iter(
                arrays
                    .iter()
                    .map(|&array| local_copy.array_path(partition, array))
                    .filter(|path| path.exists()),
            )
        };
        let migrated =
            Vec::from_iter((0..local_copy.schema().partition_count).filter(|partition| {
                !partitions.contains(partition) && !list_files(*partition).is_empty()
            }));
        for &partition in &migrated {
            while !peers.is_fully_replicated(partition) {
                std::thread::sleep(HEARTBEAT_INTERVAL / 10);
            }
            for path in list_files(partition) {
                if let Err(error) = fs::remove_file(&path).with_path(&path) {
                    tracing::warn!("{error}");
                }
            }
        }
        if !migrated.is_empty() || self.config.leaving {
            tracing::info!(
                "handed over {} partitions{}",
                migrated.len(),
                if self.config.leaving { "; this store may be stopped" } else { "" }
            );
        }
        Ok(())
    }
}
