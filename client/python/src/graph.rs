//! The Python handle to an open dataset or cluster, and its node queries.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use bpb_client::{
    Error, Rank, Result, SamplerInput, StoreChoice, build_spec, build_workload,
    resolve_thread_count,
};
use bpb_engine::{EdgeIds, Workload};
use bpb_wire::{EdgeType, Extent, NodeId, NodeTypeId, Role, Split};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::Array;
use crate::attributes::{BatchAttributes, NodeAttribute, list_edge_attributes};
use crate::call::run_interruptible;
use crate::device::SharedCaches;
use crate::fork::ProcessLocal;
use crate::ids::{self, NodeLookup};
use crate::keywords::extract_batch_options;

/// Memory that the default budget leaves for Python, torch and the model.
const RESERVE_BYTES: u64 = 2 << 30;
/// The columns that memory planning assumes batches will read.
const DEFAULT_COLUMNS: [(Role, Extent); 4] = [
    (Role::Features, Extent::AllNodes),
    (Role::Label, Extent::AllNodes),
    (Role::Id, Extent::AllNodes),
    (Role::InputIndex, Extent::AllNodes),
];

/// A set of nodes, as the `bpb_gnn._graph` module encodes it. Field names are dictionary keys.
#[derive(FromPyObject)]
pub enum NodeSelection {
    /// The nodes of the split with this name.
    Split {
        #[pyo3(item)]
        split: String,
    },
    /// The nodes with these user ids, formatted as text.
    Texts {
        #[pyo3(item)]
        texts: Vec<String>,
    },
    /// The nodes with these `node_index` values, as the bytes of an `int64` array.
    Indices {
        #[pyo3(item)]
        node_index: Vec<u8>,
    },
    /// The nodes with these `n_id` values, as the bytes of an `int64` array.
    Ids {
        #[pyo3(item)]
        ids: Vec<u8>,
    },
    /// The nodes whose entries are set in a `bool` array that is indexed by `n_id`.
    Mask {
        #[pyo3(item)]
        mask: Vec<u8>,
    },
    /// Every node of the type.
    All {
        #[pyo3(item("all"))]
        _all: bool,
    },
}

/// The name of a node type, if the user specified one, and a selection of its nodes.
pub type NodeQuery = (Option<String>, NodeSelection);

/// An open graph with its lazily built lookup tables. Clones share the tables.
#[derive(Clone)]
pub struct GraphState {
    /// The graph, with one node type selected.
    pub graph: bpb_client::Graph,
    /// The device caches that the graph's loaders share.
    pub device_caches: Arc<SharedCaches>,
    /// The lookup by `n_id`. Like the next two fields, it is indexed by node type.
    id_lookups: Arc<[OnceLock<NodeLookup>]>,
    index_roles: Arc<[OnceLock<Option<Role>>]>,
    index_lookups: Arc<[OnceLock<NodeLookup>]>,
}

/// Like `OnceLock::get_or_init`, but computes outside the lock, so that a fork cannot inherit it
/// locked.
fn get_or_compute<T>(cell: &OnceLock<T>, compute: impl FnOnce() -> Result<T>) -> Result<&T> {
    if cell.get().is_none() {
        let _ = cell.set(compute()?);
    }
    Ok(cell.get().expect("the cell was set above"))
}

impl GraphState {
    fn new(graph: bpb_client::Graph) -> Self {
        Self {
            id_lookups: graph.schema().node_types.iter().map(|_| OnceLock::new()).collect(),
            index_roles: graph.schema().node_types.iter().map(|_| OnceLock::new()).collect(),
            index_lookups: graph.schema().node_types.iter().map(|_| OnceLock::new()).collect(),
            device_caches: Arc::default(),
            graph,
        }
    }

    /// Returns a clone with `node_type` selected.
    pub fn with_node_type(&self, node_type: NodeTypeId) -> Self {
        Self { graph: self.graph.with_node_type(node_type), ..self.clone() }
    }

    /// Returns the graph with the node type of `query` selected, and the nodes that `query`
    /// selects.
    pub fn resolve_query(&self, query: &NodeQuery) -> Result<(bpb_client::Graph, Vec<NodeId>)> {
        let (node_type, selection) = query;
        let state =
            self.with_node_type(self.graph.select_seed_type(node_type.as_deref())?.node_type());
        state.select_nodes(selection).map(|nodes| (state.graph, nodes))
    }

    fn get_id_lookup(&self) -> Result<&NodeLookup> {
        let graph = &self.graph;
        get_or_compute(&self.id_lookups[graph.node_type()], || {
            NodeLookup::new(graph, ids::find_id_role(graph))
        })
    }

    /// Returns the cached result of [`ids::find_index_role`] for `node_type`.
    pub fn get_index_role(&self, node_type: NodeTypeId) -> Result<Option<Role>> {
        let find_role = || ids::find_index_role(&self.graph.with_node_type(node_type));
        get_or_compute(&self.index_roles[node_type], find_role).copied()
    }

    /// Returns the node with each `node_index` in `indices`.
    fn find_by_index(&self, indices: &[i64]) -> Result<Vec<NodeId>> {
        let node_type = self.graph.node_type();
        let node_count = self.graph.schema().node_types[node_type].node_count();
        if let Some(index) = indices.iter().find(|&&index| index as u64 >= node_count) {
            return Err(Error::BadRequest(format!(
                "node_index {index} is out of range for {node_count} nodes"
            )));
        }
        let role = self.get_index_role(node_type)?;
        let lookup = match role == ids::find_id_role(&self.graph) {
            true => self.get_id_lookup()?,
            false => get_or_compute(&self.index_lookups[node_type], || {
                NodeLookup::new(&self.graph, role)
            })?,
        };
        lookup.find_nodes(indices)
    }

    /// Returns the nodes of `selection` in input order. A split, or all nodes, is sorted by `n_id`.
    pub fn select_nodes(&self, selection: &NodeSelection) -> Result<Vec<NodeId>> {
        match selection {
            NodeSelection::Split { split } => self.list_split_nodes(split),
            NodeSelection::Texts { texts } => ids::find_by_text(&self.graph, texts),
            NodeSelection::Indices { node_index } => {
                self.find_by_index(&bytemuck::pod_collect_to_vec(node_index))
            }
            NodeSelection::Ids { ids } => self.find_by_id(&bytemuck::pod_collect_to_vec(ids)),
            NodeSelection::All { .. } => Ok(self.get_id_lookup()?.list_nodes()),
            NodeSelection::Mask { mask } => self.find_by_mask(mask),
        }
    }

    /// Returns the node with each `n_id` in `node_ids`.
    fn find_by_id(&self, node_ids: &[i64]) -> Result<Vec<NodeId>> {
        if !node_ids.is_empty() && !ids::has_integer_ids(&self.graph) {
            return Err(Error::BadRequest(
"the node ids are text, so integers cannot select nodes\n  help: pass the ids as strings, or wrap values of batch.node_index or batch.n_id in bpb_gnn.NodeIndex(...)".into(),
));
        }
        self.get_id_lookup()?.find_nodes(node_ids)
    }

    /// Returns the nodes whose entries are nonzero in `mask`, which is indexed by `n_id`.
    fn find_by_mask(&self, mask: &[u8]) -> Result<Vec<NodeId>> {
        let lookup = self.get_id_lookup()?;
        if matches!(lookup, NodeLookup::Sparse(_)) || !ids::has_integer_ids(&self.graph) {
            return Err(Error::BadRequest(
"the node ids are not row numbers, so a mask cannot select nodes\n  help: pass the ids, or bpb_gnn.NodeIndex(mask) for a mask in the order of node_index".into(),
));
        }
        let node_count = self.graph.get_id_range().count();
        if mask.len() != node_count {
            return Err(Error::BadRequest(format!(
                "the mask has {} entries, and the graph has {node_count} nodes",
                mask.len()
            )));
        }
        lookup.find_nodes(&find_nonzero_indices(mask))
    }

    fn list_split_nodes(&self, name: &str) -> Result<Vec<NodeId>> {
        let split = parse_split(name)?;
        let nodes = self.graph.split(split)?;
        if nodes.is_empty() {
            return Err(Error::BadRequest(format!(
                "the graph has no {} nodes\n  help: ingest it with splits",
                split.name()
            )));
        }
        let mut pairs =
            Vec::from_iter(ids::read_n_ids(&self.graph, &nodes)?.into_iter().zip(nodes));
        pairs.sort_unstable();
        Ok(pairs.into_iter().map(|(_, node)| node).collect())
    }
}

/// Parses the case-insensitive `name` of a split.
pub fn parse_split(name: &str) -> Result<Split> {
    match name.to_lowercase().as_str() {
        "train" | "training" => Ok(Split::Train),
        "valid" | "val" | "validation" => Ok(Split::Valid),
        "test" => Ok(Split::Test),
        _ => Err(Error::BadRequest(format!(
            "there is no split {name:?}: the splits are train, valid and test"
        ))),
    }
}

/// Returns the indices of the nonzero entries of `mask`.
pub fn find_nonzero_indices(mask: &[u8]) -> Vec<i64> {
    (0..).zip(mask).filter(|&(_, &is_set)| is_set != 0).map(|(index, _)| index).collect()
}

/// An open dataset or cluster.
#[pyclass(frozen)]
pub struct Graph(pub ProcessLocal<GraphState>);

impl Graph {
    /// Runs `query` on the graph's state, interruptibly and without the GIL.
    fn run_query<T: Send + 'static>(
        &self,
        py: Python<'_>,
        query: impl FnOnce(GraphState) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let state = self.0.get()?.clone();
        run_interruptible(py, move || query(state))
    }
}

#[pymethods]
impl Graph {
    /// Opens `source` with the options in `keywords`. `edge_ids` says whether batches will need
    /// `e_id`.
    #[new]
    fn open(
        py: Python<'_>,
        source: PathBuf,
        edge_ids: bool,
        keywords: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let mut options = extract_batch_options(keywords)?;
        if matches!(options.store, None | Some(StoreChoice::Auto)) {
            // The rank only orders the local stores, so incomplete launcher variables are no error.
            let rank = Rank::from_environment().unwrap_or(Rank::SINGLE_PROCESS);
            options.store = Some(StoreChoice::PreferredByRank(rank));
        }
        bpb_cli::init_logging("warn");
        let edge_ids = if edge_ids { EdgeIds::Expected } else { EdgeIds::Never };
        let workload = Workload { edge_ids, ..build_workload(&options, &DEFAULT_COLUMNS, None) };
        let graph = run_interruptible(py, move || {
            // The global pool would not survive a fork.
            let pool = rayon::ThreadPoolBuilder::new()
                .num_threads(resolve_thread_count(options.threads))
                .build();
            pool.map_err(|error| Error::system("start threads")(std::io::Error::other(error)))?
                .install(|| {
                    bpb_client::Graph::open_with_options(
                        &source,
                        &options,
                        Some(workload),
                        RESERVE_BYTES,
                    )
                })
        })?;
        Ok(Self(ProcessLocal::new(GraphState::new(graph))))
    }

    /// Whether the graph was opened by another process, before a fork.
    #[getter]
    fn is_inherited(&self) -> bool {
        self.0.is_inherited()
    }

    /// In a forked child, returns a graph that shares this one's memory, or `None` if the source
    /// must be reopened.
    fn adopt(&self) -> Option<Self> {
        let GraphState { graph, id_lookups, .. } = self.0.get_in_any_process();
        let child_state = GraphState::new(graph.clone_after_fork()?);
        let are_lookups_built = id_lookups.iter().all(|lookup| lookup.get().is_some());
        Some(Self(ProcessLocal::new(if are_lookups_built {
            GraphState { id_lookups: id_lookups.clone(), ..child_state }
        } else {
            child_state
        })))
    }

    /// Returns the graph's metadata: its content hash, counts, classes, types and attribute shapes.
    fn describe<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let graph = &self.0.get()?.graph;
        let metadata = PyDict::new(py);
        let schema = graph.schema();
        let seed_graph = graph.select_seed_type(None).unwrap_or_else(|_| graph.clone());
        let classes =
            seed_graph.column(Role::Label).ok().and_then(|(_, column)| column.classes.as_ref());
        metadata.set_item("identity", graph.manifest().content_hash())?;
        metadata.set_item("nodes", schema.node_count())?;
        metadata.set_item("edges", schema.edge_count())?;
        metadata.set_item("classes", classes.map_or(0, |classes| classes.count))?;
        metadata.set_item(
            "class_names",
            classes.map(|classes| classes.names.clone()).unwrap_or_default(),
        )?;
        let node_types = schema.iter_node_types().map(|(index, nodes)| {
            (
                &nodes.name,
                Vec::from_iter(NodeAttribute::list_available(&graph.with_node_type(index)).map(
                    |attribute| (attribute.name, attribute.get_shape(nodes.node_count() as usize)),
                )),
            )
        });
        let mut text_id_types = Vec::new();
        let mut feature_inputs = Vec::new();
        for (index, nodes) in schema.iter_node_types() {
            if !ids::has_integer_ids(&graph.with_node_type(index)) {
                text_id_types.push(&nodes.name);
            }
            let inputs =
                nodes.find_column(Role::Features).into_iter().flat_map(|column| &column.inputs);
            feature_inputs.push(Vec::from_iter(inputs.map(|input| (&input.name, input.width))));
        }
        let unit = schema.get_time_scale().and_then(|scale| scale.unit?.describe_tick());
        metadata.set_item("time_unit", unit.map(|(symbol, _)| symbol))?;
        let has_split = |edges: &EdgeType| edges.find_column(Role::Split).is_some();
        metadata.set_item("are_all_edges_split", schema.edge_types.iter().all(has_split))?;
        for (key, role) in [("time_inputs", Role::Time), ("weight_inputs", Role::Weight)] {
            let columns = schema.edge_types.iter().filter_map(|edges| edges.find_column(role));
            let names =
                columns.map(|(_, column)| column.inputs.first().map_or("", |input| &input.name));
            metadata.set_item(key, Vec::from_iter(names))?;
        }
        metadata.set_item("text_id_types", text_id_types)?;
        metadata.set_item("feature_inputs", feature_inputs)?;
        metadata.set_item("node_types", Vec::from_iter(node_types))?;
        let edge_types = schema.iter_edge_types().map(|(index, edges)| {
            (
                <(_, _, _)>::from(schema.get_canonical_edge_type(index)),
                Vec::from_iter(
                    list_edge_attributes(edges, edges.edge_count() as usize)
                        .map(|(name, _, shape)| (name, shape)),
                ),
            )
        });
        metadata.set_item("edge_types", Vec::from_iter(edge_types))?;
        Ok(metadata)
    }

    /// Returns the `n_id` of each node, and whether the ids of their type are text.
    fn ids<'py>(&self, py: Python<'py>, nodes: NodeQuery) -> PyResult<(Bound<'py, PyAny>, bool)> {
        let (ids, are_text) = self.run_query(py, move |state| {
            let (graph, nodes) = state.resolve_query(&nodes)?;
            Ok((ids::read_n_ids(&graph, &nodes)?, !ids::has_integer_ids(&graph)))
        })?;
        Ok((Array::from_vec(ids).into_numpy(py)?, are_text))
    }

    /// Returns whether any id of the first node type is text that parses as an integer.
    fn has_numeric_text_ids(&self, py: Python<'_>) -> PyResult<bool> {
        self.run_query(py, |state| ids::has_numeric_text(&state.graph))
    }

    /// Returns the user id of each node.
    fn user_ids(&self, py: Python<'_>, nodes: NodeQuery) -> PyResult<Vec<Py<PyAny>>> {
        ids::to_python_list(
            py,
            self.run_query(py, move |state| {
                state.graph.read_user_ids(&state.resolve_query(&nodes)?.1)
            })?,
        )
    }

    /// Returns one array per attribute in `names`, with one row per node.
    fn rows<'py>(
        &self,
        py: Python<'py>,
        names: Vec<String>,
        nodes: NodeQuery,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let arrays = self.run_query(py, move |state| {
            let (graph, nodes) = state.resolve_query(&nodes)?;
            names
                .iter()
                .map(|name| NodeAttribute::from_name(&graph, name)?.read_array(&graph, &nodes))
                .collect::<Result<Vec<_>>>()
        })?;
        arrays.into_iter().map(|array| array.into_numpy(py)).collect()
    }

    /// Samples one batch around `seeds` with the RNG key `key`. `keywords` includes the fanouts.
    fn sample<'py>(
        &self,
        py: Python<'py>,
        seeds: NodeQuery,
        key: u64,
        columns: Vec<String>,
        keywords: &Bound<'_, PyDict>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let options = extract_batch_options(keywords)?;
        let (attributes, batch, converted) = self.run_query(py, move |state| {
            let (graph, seeds) = state.resolve_query(&seeds)?;
            let attributes = BatchAttributes::new(&state.graph, &columns, false)?;
            let batch = graph.build_batch(
                &attributes.extend_spec(build_spec(graph.schema(), &options, Vec::new())?),
                &SamplerInput::new(seeds, key),
            )?;
            attributes.convert_batch(&batch, None).map(|converted| (attributes, batch, converted))
        })?;
        attributes.build_dictionary(py, batch, converted)
    }
}
