//! Opening a dataset or cluster, and querying its nodes and columns.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bpb_engine::remote::fetch_stats;
use bpb_engine::{BatchBuilder, Engine, NodeMap, Settings, Slot, UserId, Workload};
use bpb_format::{Dataset, Manifest};
use bpb_net::Peers;
use bpb_net::cluster::{self, Cluster};
use bpb_sampling::AdjacencyLists;
use bpb_wire::{
    BatchSpec, Column, ColumnId, HopSamplingParams, NodeId, NodeTypeId, Role, Schema, Split,
    StoreId, StoreStats,
};
use bytemuck::Pod;
use bytesize::ByteSize;

use crate::batch::BatchMemory;
use crate::local::LocalStores;
use crate::{Batch, BatchOptions, CoreLimiter, Error, Rank, Result, SamplerInput, StoreChoice};

/// The dataset or cluster that a path refers to.
pub enum DataSource {
    /// A dataset directory, read by an engine in this process.
    Dataset(Dataset),
    /// A cluster file, whose stores serve the data.
    Cluster(Cluster),
}

impl DataSource {
    /// Opens `path`: a dataset directory, a cluster file, or a directory that contains a cluster
    /// file. It reads no rows.
    pub fn open(path: &Path) -> Result<Self> {
        let cluster_file = path.join(cluster::FILE_NAME);
        match Dataset::open(path) {
            Err(Error::InvalidPath { .. }) if path.is_file() => {
                Cluster::open(path).map(Self::Cluster)
            }
            Err(Error::InvalidPath { .. }) if cluster_file.is_file() => {
                Cluster::open(&cluster_file).map(Self::Cluster)
            }
            dataset => dataset.map(Self::Dataset),
        }
    }
}

/// A shared handle to an open dataset or cluster.
///
/// Column and split queries refer to the handle's [selected node type](Self::with_node_type), which
/// is initially type 0.
///
/// ```no_run
/// use bpb_client::{Graph, StoreChoice};
/// use bpb_wire::{Role, Split};
///
/// let graph = Graph::open("cluster.toml".as_ref(), StoreChoice::Auto)?;
/// let papers = graph.select_seed_type(Some("paper"))?;
/// let nodes = papers.split(Split::Test)?;
/// let (column_id, column) = papers.column(Role::Features)?;
/// let features: Vec<f32> = papers.read_rows(column_id, &nodes)?;
/// assert_eq!(features.len(), nodes.len() * column.width);
/// # Ok::<(), bpb_client::Error>(())
/// ```
#[derive(Clone)]
pub struct Graph {
    engine: Arc<Engine>,
    node_type: NodeTypeId,
    local_stores: Arc<LocalStores>,
    core_limiter: Option<CoreLimiter>,
    /// Declared last, so that it is dropped after the engine's connections.
    _runtime: Option<Arc<tokio::runtime::Runtime>>,
}

impl Graph {
    /// Opens the [`DataSource`] at `path` with default settings.
    pub fn open(path: &Path, store: StoreChoice) -> Result<Self> {
        Self::from_source(DataSource::open(path)?, store, &Settings::default())
    }

    /// Opens the dataset or cluster at `source` with the storage and the store of `options`, and
    /// plans its memory for `workload`. The default budget leaves `reserve_bytes` for the rest of
    /// the process.
    pub fn open_with_options(
        source: &Path,
        options: &BatchOptions,
        workload: Option<Workload>,
        reserve_bytes: u64,
    ) -> Result<Self> {
        let local_rank_count = Rank::read_local_rank().count as u64;
        let mut settings = Settings {
            storage: options.storage.clone(),
            workload,
            reserve_bytes: reserve_bytes * local_rank_count,
            state_directory: None,
        };
        // With one rank, the engine picks the default and divides it among concurrent starters.
        if local_rank_count > 1 && options.storage.dram.is_none() {
            settings.storage.dram = Some(ByteSize(settings.budget_bytes() / local_rank_count));
        }
        let store = match options.store.unwrap_or_default() {
            StoreChoice::Auto => StoreChoice::PreferredByRank(Rank::from_environment()?),
            store => store,
        };
        Self::from_source(DataSource::open(source)?, store, &settings)
    }

    /// Starts an embedded engine for a dataset, or connects to a cluster. Fails if `store` names a
    /// store and `source` is a dataset, or if that store runs on another host.
    pub fn from_source(
        source: DataSource,
        store: StoreChoice,
        settings: &Settings,
    ) -> Result<Self> {
        match (source, store) {
            (DataSource::Dataset(_), StoreChoice::Store(id)) => Err(Error::BadRequest(format!(
                "a dataset directory has no {id}\n  help: pass a cluster.toml, or omit --store"
            ))),
            (DataSource::Dataset(dataset), _) => {
                Engine::open_embedded(&dataset, settings).map(Self::from_embedded_engine)
            }
            (DataSource::Cluster(cluster), _) => {
                let runtime = Arc::new(bpb_net::build_runtime()?);
                let peers = Peers::new(cluster, None, runtime.handle().clone())?;
                let mut local_stores = LocalStores::new(peers.clone(), store)?;
                let engine = Arc::new(Engine::open_client(peers, settings)?);
                local_stores.select_store(store)?;
                Ok(Self {
                    engine,
                    node_type: NodeTypeId::FIRST,
                    local_stores: Arc::new(local_stores),
                    core_limiter: None,
                    _runtime: Some(runtime),
                })
            }
        }
    }

    /// Returns a graph that a forked child can use, or `None` if the child must reopen the source.
    pub fn clone_after_fork(&self) -> Option<Self> {
        self.engine.clone_after_fork().map(Self::from_embedded_engine)
    }

    fn from_embedded_engine(engine: Engine) -> Self {
        Self {
            engine: Arc::new(engine),
            node_type: NodeTypeId::FIRST,
            local_stores: Arc::default(),
            core_limiter: None,
            _runtime: None,
        }
    }

    /// Returns whether the batch-building engine prefetches, and so needs steps ahead of time.
    pub fn uses_prefetch(&self) -> bool {
        self.local_store().map_or(self.engine.benefits_from_prefetch(), |id| {
            self.local_stores.get_endpoint(id).is_none_or(|endpoint| endpoint.uses_prefetch)
        })
    }

    /// Returns a handle whose loaders share the cores with the other users of `limiter`.
    pub fn with_core_limiter(self, limiter: CoreLimiter) -> Self {
        Self { core_limiter: Some(limiter), ..self }
    }

    /// Returns the limiter that was passed to [`Self::with_core_limiter`], if any.
    pub fn core_limiter(&self) -> Option<&CoreLimiter> {
        self.core_limiter.as_ref()
    }

    /// Returns this process's engine, for memory planning and statistics. Queries are methods of
    /// the graph.
    pub fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    /// Returns the dataset's node types, edge types and columns.
    pub fn schema(&self) -> &Schema {
        self.engine.schema()
    }

    /// Returns the dataset's manifest, which has its content hash and its partitions.
    pub fn manifest(&self) -> &Arc<Manifest> {
        self.engine.manifest()
    }

    /// Returns the map from node ids to partitions.
    pub fn node_map(&self) -> &NodeMap {
        self.engine.node_map()
    }

    /// Returns the connections to the cluster's stores, or `None` for a dataset.
    pub fn peers(&self) -> Option<&Peers> {
        self.engine.peers()
    }

    /// Returns a handle to the same graph with `node_type` selected.
    pub fn with_node_type(&self, node_type: NodeTypeId) -> Self {
        Self { node_type, ..self.clone() }
    }

    /// Returns a handle with the node type `name` selected.
    ///
    /// Without `name`, it selects the only type that has training nodes, or else the only one that
    /// has labels. Fails if `name` is unknown or the default is ambiguous.
    pub fn select_seed_type(&self, name: Option<&str>) -> Result<Self> {
        let node_types = &self.schema().node_types;
        let get_priority = |index: &NodeTypeId| {
            (
                node_types[*index].split_count(Split::Train) > 0,
                node_types[*index].find_column(Role::Label).is_some(),
            )
        };
        let max_priority = self.schema().node_type_ids().map(|index| get_priority(&index)).max();
        let node_type_result = match (
            name,
            &Vec::from_iter(
                self.schema()
                    .node_type_ids()
                    .filter(|index| Some(get_priority(index)) == max_priority),
            )[..],
        ) {
            (Some(name), _) => self.schema().find_node_type(name),
            (None, &[node_type]) => Ok(node_type),
            (None, _) => Err(format!(
                "the graph has several node types\n  help: specify one of {}",
                Vec::from_iter(node_types.iter().map(|nodes| &nodes.name[..])).join(", ")
            )),
        };
        node_type_result.map(|node_type| self.with_node_type(node_type)).map_err(Error::BadRequest)
    }

    /// Returns the index of the selected node type.
    pub fn node_type(&self) -> NodeTypeId {
        self.node_type
    }

    /// Returns the range of dataset ids of the selected node type.
    pub fn get_id_range(&self) -> Range<u64> {
        self.schema().node_id_range(self.node_type)
    }

    /// Returns the store on this host that was selected to build the batches, if any.
    pub fn local_store(&self) -> Option<StoreId> {
        self.local_stores.selected
    }

    /// Returns the index of each partition's primary store, and the store count. A dataset counts
    /// as one store.
    pub fn get_partition_owners(&self) -> (Vec<usize>, usize) {
        match self.engine.peers().map(Peers::cluster) {
            Some(cluster) => (
                cluster
                    .compute_replica_sets()
                    .iter()
                    .map(|replica_set| replica_set[0].index())
                    .collect(),
                cluster.active_stores().len(),
            ),
            None => (vec![0; self.engine.manifest().schema().partition_count], 1),
        }
    }

    pub(crate) fn local_stores(&self) -> &LocalStores {
        &self.local_stores
    }

    /// Returns a phrase for reports that says where the batches are built.
    pub fn describe_builder_location(&self) -> String {
        match (self.local_store(), self.engine.peers()) {
            (Some(id), _) => format!("in {id}, through shared memory"),
            (None, Some(_)) => "in this process, from the stores".into(),
            (None, None) => {
                format!("in this process, with the data {}", self.engine.get_stats().storage)
            }
        }
    }

    /// Returns the selected node type's column with `role`. Fails if it has none.
    pub fn column(&self, role: Role) -> Result<(ColumnId, &Column)> {
        let missing_column_error = || {
            Error::BadRequest(format!(
                "the dataset has no {} column",
                format!("{role:?}").to_lowercase()
            ))
        };
        self.schema().find_node_column(self.node_type, role).ok_or_else(missing_column_error)
    }

    /// Returns the node column with the id `column`, of any node type. Fails if there is none.
    pub fn get_column(&self, column: ColumnId) -> Result<&Column> {
        self.engine.get_column(column)
    }

    /// Returns the size of one row of `column`. Fails if it is unknown or holds text.
    pub fn get_row_bytes(&self, column: ColumnId) -> Result<usize> {
        self.engine.get_row_bytes(column)
    }

    /// Returns the nodes in `split`, sorted by id. The list is empty if there is no split column.
    pub fn split(&self, split: Split) -> Result<Vec<NodeId>> {
        match self.schema().find_node_column(self.node_type, Role::Split) {
            Some((column, _)) => self.engine.find_nodes(column, &[split as u8]),
            None => Ok(Vec::new()),
        }
    }

    /// Returns the training nodes, or every node of the selected type if there are none.
    pub fn list_training_or_all_nodes(&self) -> Result<Vec<NodeId>> {
        let seeds = self.split(Split::Train)?;
        Ok(if seeds.is_empty() { self.get_id_range().map(NodeId).collect() } else { seeds })
    }

    /// Returns the current statistics of the batch-building engine: the local store's, or this
    /// process's if there is no local store or it is unreachable.
    pub fn fetch_builder_stats(&self) -> StoreStats {
        let store_stats = self
            .engine
            .peers()
            .zip(self.local_store())
            .and_then(|(peers, id)| fetch_stats(peers, id).ok());
        store_stats.unwrap_or_else(|| self.engine.get_stats())
    }

    /// Returns the batch-building engine's `dram_bytes` minus every reservation except
    /// `MemoryCategory::Cache`.
    pub fn get_available_bytes(&self) -> u64 {
        let stats = self.fetch_builder_stats();
        let fixed_reservations =
            stats.memory_bytes.iter().filter(|(category, _)| category != "cache");
        stats.dram_bytes.saturating_sub(fixed_reservations.map(|(_, bytes)| bytes).sum())
    }

    /// Returns the concatenated rows of `nodes` in `column`. `T` is its dtype, or `u8` for raw
    /// bytes.
    pub fn read_rows<T: Pod>(&self, column: ColumnId, nodes: &[NodeId]) -> Result<Vec<T>> {
        let mut rows =
            vec![T::zeroed(); nodes.len() * self.engine.get_row_bytes(column)? / size_of::<T>()];
        self.engine.read_rows(column, nodes, bytemuck::cast_slice_mut(&mut rows))?;
        Ok(rows)
    }

    /// Like [`Self::read_rows`], but writes the bytes to `output`, which holds one row per node.
    pub fn read_rows_into(
        &self,
        column: ColumnId,
        nodes: &[NodeId],
        output: &mut [u8],
    ) -> Result<()> {
        self.engine.read_rows(column, nodes, output)
    }

    /// Returns the values of `nodes` in the text column `column`.
    pub fn read_texts(&self, column: ColumnId, nodes: &[NodeId]) -> Result<Vec<String>> {
        self.engine.read_texts(column, nodes)
    }

    /// Returns the id that each of `nodes` was ingested with.
    pub fn read_user_ids(&self, nodes: &[NodeId]) -> Result<Vec<UserId>> {
        self.engine.read_user_ids(nodes)
    }

    /// Scans `column`, and returns the nodes whose stored bytes equal `value`, sorted by id.
    pub fn find_nodes(&self, column: ColumnId, value: &[u8]) -> Result<Vec<NodeId>> {
        self.engine.find_nodes(column, value)
    }

    /// Replaces `output` with all incoming neighbors of each of `nodes`.
    pub fn read_neighbors(&self, nodes: &[NodeId], output: &mut AdjacencyLists) -> Result<()> {
        self.engine.read_neighbors(nodes, output)
    }

    /// Replaces `output` with the incoming neighbors that `params` samples for each of `nodes`.
    pub fn sample_neighbors(
        &self,
        nodes: &[NodeId],
        params: &HopSamplingParams,
        output: &mut AdjacencyLists,
    ) -> Result<()> {
        self.engine.sample_neighbors(nodes, params, output)
    }

    /// Fails if the graph cannot build batches of `spec`.
    pub fn check_spec(&self, spec: &BatchSpec) -> Result<()> {
        self.engine.check_spec(spec)
    }

    /// Builds one batch in this process, in a private slot that is not charged to the memory
    /// budget.
    pub fn build_batch(&self, spec: &BatchSpec, step: &SamplerInput) -> Result<Batch> {
        let mut slot = Slot::new_private()?;
        let (shape, timings) = BatchBuilder::new_unbudgeted(self.engine.batch_context().clone())?
            .build_batch(spec, step, 0, &mut slot)?;
        let ends_step = shape.seed_count() == step.seeds.len();
        Ok(Batch::new(
            self.schema(),
            spec,
            step,
            shape,
            timings,
            ends_step,
            BatchMemory::Owned(slot),
        ))
    }
}
