//! The cluster file: the dataset, the stores, and the assignment of partitions to stores.

mod keys;
mod update;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bpb_core::{Error, PathContext, Result};
use bpb_wire::{HandshakeRequest, StoreId};
use serde::{Deserialize, Serialize};

pub use keys::Credentials;
pub(crate) use keys::format_store_name;
use update::{StagedFiles, TEMPORARY_PREFIX};

/// The name of the cluster file in a cluster's directory.
pub const FILE_NAME: &str = "cluster.toml";
/// The default of [`Cluster::replica_fraction`].
pub const DEFAULT_REPLICA_FRACTION: f64 = 0.25;
const VERSION: u32 = 1;
const HEADER: &str = "# Written by `bpb cluster init`. Addresses, the dataset's path and `replicas` may be edited.\n";

/// The validated contents of a cluster file.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    #[serde(skip)]
    path: PathBuf,
    version: u32,
    /// The number of placements that this cluster has had, including the current one.
    generation: u64,
    /// The dataset that stores copy their partitions from. A relative path starts at this file.
    dataset: PathBuf,
    /// The dataset's content hash.
    #[serde(rename = "identity")]
    pub dataset_id: String,
    /// Each store's budget for boundary replicas, as a fraction of the size of its own partitions.
    #[serde(default = "get_default_replica_fraction")]
    #[serde(rename = "replicas")]
    pub replica_fraction: f64,
    /// The stores, indexed by [`StoreId`].
    #[serde(rename = "store")]
    pub stores: Vec<StoreConfig>,
}

fn get_default_replica_fraction() -> f64 {
    DEFAULT_REPLICA_FRACTION
}

/// One store's entry in the cluster file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoreConfig {
    /// The UDP address, as `HOST:PORT`.
    pub address: String,
    /// The partitions that the store owns. Requests go to it first, and seeds to its host's ranks.
    #[serde(rename = "pieces")]
    pub primary_partitions: Vec<usize>,
    /// The partitions that the store replicates for failover.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "copies")]
    pub replica_partitions: Vec<usize>,
    /// Whether the store is being removed. It then only transfers its partitions to other stores.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub leaving: bool,
}

impl StoreConfig {
    /// Returns the store's primary and replica partitions, sorted.
    pub fn list_partitions(&self) -> Vec<usize> {
        let mut partitions = [&self.primary_partitions[..], &self.replica_partitions].concat();
        partitions.sort_unstable();
        partitions
    }
}

impl Cluster {
    /// Writes a cluster file and new keys into `directory`. `dataset_id` is the content hash of
    /// the dataset in `dataset_directory`. A failure leaves no files behind.
    pub fn init(
        directory: &Path,
        dataset_directory: &Path,
        dataset_id: &str,
        stores: Vec<StoreConfig>,
        replica_fraction: f64,
    ) -> Result<Self> {
        let mut cluster = Self {
            path: directory.join(FILE_NAME),
            version: VERSION,
            generation: 1,
            dataset: fs::canonicalize(dataset_directory).with_path(dataset_directory)?,
            dataset_id: dataset_id.to_owned(),
            replica_fraction,
            stores,
        };
        if let Some(path) =
            [cluster.path.clone(), cluster.keys_directory()].iter().find(|path| path.exists())
        {
            return Err(Error::invalid_path(
                path,
                "it exists, and new keys would lock out its stores\n  help: choose another directory, or remove this one first",
            ));
        }
        cluster.normalize_and_validate()?;
        let new_directories =
            Vec::from_iter(directory.ancestors().take_while(|path| !path.exists()));
        cluster.create_files(directory).inspect_err(|_| {
            for path in new_directories {
                let _ = fs::remove_dir(path);
            }
        })?;
        Ok(cluster)
    }

    /// Writes everything under temporary names, then renames the keys and last the cluster file.
    fn create_files(&self, directory: &Path) -> Result<()> {
        fs::create_dir_all(directory).with_path(directory)?;
        let staged_keys = tempfile::Builder::new()
            .prefix(TEMPORARY_PREFIX)
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(directory)
            .with_path(directory)?;
        let mut update = StagedFiles::default();
        keys::stage_initial_keys(&mut update, staged_keys.path(), self.store_ids())?;
        update.commit()?;
        let mut update = StagedFiles::default();
        self.stage_file(&mut update)?;
        let keys_directory = self.keys_directory();
        fs::rename(&staged_keys, &keys_directory).with_path(&keys_directory)?;
        update.commit().inspect_err(|_| {
            let _ = fs::remove_file(&self.path);
            let _ = fs::remove_dir_all(&keys_directory);
        })
    }

    /// Rewrites the file with the placement `stores`, and adds keys for store ids that have none.
    /// Existing keys stay valid, and a failure leaves the old cluster usable.
    pub fn update_placement(mut self, stores: Vec<StoreConfig>) -> Result<Self> {
        let old_store_count = self.stores.len();
        self.generation += 1;
        self.stores = stores;
        self.normalize_and_validate()?;
        let directory = self.keys_directory();
        // The keys of existing stores may be on their hosts only.
        let added_stores = Vec::from_iter(
            self.store_ids()
                .skip(old_store_count)
                .filter(|&id| !keys::has_store_key(&directory, id)),
        );
        let mut update = StagedFiles::default();
        if !added_stores.is_empty() {
            keys::stage_added_keys(&mut update, &directory, &added_stores)?;
        }
        self.stage_file(&mut update)?;
        update.commit()?;
        Ok(self)
    }

    fn stage_file(&self, update: &mut StagedFiles) -> Result<()> {
        let text =
            toml::to_string(self).map_err(|error| self.build_file_error(error.to_string()))?;
        update.stage_file(&self.path, &(HEADER.to_owned() + &text), 0o666)
    }

    /// Reads and validates the cluster file at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let text = fs::read_to_string(path).with_path(path)?;
        let mut cluster: Self = toml::from_str(&text)
            .map_err(|error| Error::invalid_path(path, format!("not a cluster file: {error}")))?;
        cluster.path = path.to_owned();
        if cluster.version != VERSION {
            return Err(cluster.build_file_error(format!(
                "version {} is unknown to this release",
                cluster.version
            )));
        }
        cluster.normalize_and_validate()?;
        Ok(cluster)
    }

    /// Sorts each store's partitions, and performs the checks that do not need the dataset.
    fn normalize_and_validate(&mut self) -> Result<()> {
        for store in &mut self.stores {
            store.primary_partitions.sort_unstable();
            store.replica_partitions.sort_unstable();
        }
        if self.active_stores().is_empty() {
            return Err(self.build_file_error("no active store is listed"));
        }
        if self.stores[self.active_stores().len()..]
            .iter()
            .any(|store| !store.leaving || !store.list_partitions().is_empty())
        {
            return Err(self
                .build_file_error("stores with `leaving` must come last, and have no partitions"));
        }
        if !(0.0..f64::INFINITY).contains(&self.replica_fraction) {
            return Err(self.build_file_error(format!(
                "`replicas` is {}, expected a finite fraction of 0 or more",
                self.replica_fraction
            )));
        }
        let mut primaries =
            Vec::from_iter(self.stores.iter().flat_map(|store| &store.primary_partitions).copied());
        primaries.sort_unstable();
        if !primaries.iter().copied().eq(0..primaries.len()) {
            return Err(self.build_file_error("each partition needs exactly one owner in `pieces`"));
        }
        let has_valid_replicas = |partitions: Vec<usize>| {
            partitions.is_sorted_by(|left, right| left < right)
                && partitions.last() < Some(&primaries.len())
        };
        if !self.stores.iter().map(StoreConfig::list_partitions).all(has_valid_replicas) {
            return Err(self
                .build_file_error("`copies` must list distinct partitions that other stores own"));
        }
        if self.dataset_id.len() != 32
            || !self.dataset_id.bytes().all(|byte| byte.is_ascii_hexdigit())
        {
            return Err(self.build_file_error(format!(
                "`identity` is {:?}, expected 32 hexadecimal digits",
                self.dataset_id
            )));
        }
        for (index, StoreConfig { address, .. }) in self.stores.iter().enumerate() {
            let is_valid = |(host, port): (&str, &str)| {
                !host.is_empty() && port.parse::<u16>().is_ok_and(|port| port > 0)
            };
            if !address.rsplit_once(':').is_some_and(is_valid) {
                return Err(
                    self.build_file_error(format!("the address {address:?} is not HOST:PORT"))
                );
            }
            if self.stores[..index].iter().any(|other| other.address == *address) {
                return Err(self.build_file_error(format!("two stores have the address {address}")));
            }
        }
        Ok(())
    }

    fn build_file_error(&self, reason: impl Into<String>) -> Error {
        Error::invalid_path(&self.path, reason)
    }

    /// Returns the path of the cluster file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn keys_directory(&self) -> PathBuf {
        self.path.with_file_name("keys")
    }

    /// Iterates over the ids of all stores, including those that are leaving.
    pub fn store_ids(&self) -> impl Iterator<Item = StoreId> + use<> {
        (0..self.stores.len() as u32).map(StoreId)
    }

    /// Returns the entry of store `id`, or an error if `id` is out of range.
    pub fn get_store(&self, id: StoreId) -> Result<&StoreConfig> {
        let last_id = self.stores.len() - 1;
        self.stores.get(id.index()).ok_or_else(|| {
            self.build_file_error(format!("there is no {id}: the ids are 0 to {last_id}"))
        })
    }

    /// Returns the stores that are not leaving, which are a prefix of `stores`.
    pub fn active_stores(&self) -> &[StoreConfig] {
        &self.stores[..self.stores.iter().take_while(|store| !store.leaving).count()]
    }

    /// Returns the stores that have each partition, with its owner first.
    pub fn compute_replica_sets(&self) -> Vec<Vec<StoreId>> {
        let mut replica_sets =
            vec![Vec::new(); self.stores.iter().map(|store| store.primary_partitions.len()).sum()];
        let stores = || self.store_ids().zip(&self.stores);
        let primaries = stores().map(|(id, store)| (id, &store.primary_partitions));
        for (id, partitions) in
            primaries.chain(stores().map(|(id, store)| (id, &store.replica_partitions)))
        {
            for &partition in partitions.iter() {
                replica_sets[partition].push(id);
            }
        }
        replica_sets
    }

    /// Returns the directory of the dataset that stores copy their partitions from.
    pub fn dataset_directory(&self) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(&self.dataset)
    }

    /// Loads the key of `store`, or with `None` the clients' key.
    pub fn load_credentials(&self, store: Option<StoreId>) -> Result<Credentials> {
        Credentials::load(&self.keys_directory(), store)
    }

    /// Returns a string that is the same on every host and for every placement of this cluster, and
    /// differs for every other cluster.
    pub fn read_id(&self) -> Result<String> {
        keys::read_cluster_id(&self.keys_directory())
    }

    /// Reads the clients' key file, for use as a secret that all clients of the cluster share.
    pub fn read_client_secret(&self) -> Result<Vec<u8>> {
        keys::read_client_secret(&self.keys_directory())
    }

    /// Returns the handshake that a client with this file sends to `store`, and that `store`
    /// expects.
    pub fn build_handshake(&self, store: StoreId) -> HandshakeRequest {
        let assignment: Vec<_> = self
            .stores
            .iter()
            .map(|store| (&store.primary_partitions, &store.replica_partitions))
            .collect();
        let placement =
            serde_json::to_vec(&(self.generation, assignment)).expect("numbers serialise");
        HandshakeRequest {
            store,
            dataset_id: self.dataset_id.clone(),
            placement_hash: blake3::hash(&placement).into(),
        }
    }
}
