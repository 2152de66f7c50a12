//! Converts a host batch to arrays with PyG's attribute names and dtypes.
//!
//! Only `x` and the edge columns alias the batch's slot. The other arrays are copies, so that
//! retaining every batch's labels does not retain every batch.

use std::collections::BTreeSet;

use bpb_client::{Batch, BatchColumn, Error, Graph, Result, convert_rows_to_f32};
use bpb_core::memory::Arena;
use bpb_engine::{PinFn, UserId};
use bpb_gpu::Format;
use bpb_wire::{
    BatchSpec, Column, ColumnId, Dtype, EdgeAttributeSet, EdgeType, EdgeTypeId, Extent, NodeId,
    NodeTypeId, Role, Split,
};
use bytemuck::{cast_slice, cast_slice_mut};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::{Array, ArraySlice, BufferPool};
use crate::ids;

/// Each node attribute that Python may request: its name, its column's role, and for a mask, its
/// split.
const NODE_ATTRIBUTES: [(&str, Role, Option<Split>); 6] = [
    ("x", Role::Features, None),
    ("y", Role::Label, None),
    ("degree", Role::Degree(EdgeTypeId::FIRST), None),
    ("train_mask", Role::Split, Some(Split::Train)),
    ("val_mask", Role::Split, Some(Split::Valid)),
    ("test_mask", Role::Split, Some(Split::Test)),
];

/// Each edge attribute that Python may request: its name and its column's role.
const EDGE_ATTRIBUTES: [(&str, Role); 4] = [
    ("e_id", Role::Id),
    ("edge_attr", Role::Features),
    ("edge_weight", Role::Weight),
    ("edge_time", Role::Time),
];

/// Returns the shape of one row of `column`, which is empty for a scalar.
fn get_row_shape(column: &Column) -> Vec<usize> {
    let is_vector = column.width > 1 || column.has_unit_axis || column.role == Role::Features;
    Vec::from_iter(is_vector.then_some(column.width))
}

/// Returns the shape of an array with `row_count` rows of `column`.
fn get_array_shape(column: &Column, row_count: usize) -> Vec<usize> {
    [row_count].into_iter().chain(get_row_shape(column)).collect()
}

/// Returns the name, the column and the array shape for `edge_count` edges of each attribute that
/// `edges` has.
pub fn list_edge_attributes(
    edges: &EdgeType,
    edge_count: usize,
) -> impl Iterator<Item = (&'static str, &Column, Vec<usize>)> {
    EDGE_ATTRIBUTES.into_iter().filter_map(move |(name, role)| {
        let (_, column) = edges.find_column(role)?;
        Some((name, column, get_array_shape(column, edge_count)))
    })
}

fn unknown_column_error(name: &str, known_names: impl IntoIterator<Item = &'static str>) -> Error {
    Error::BadRequest(format!(
        "there is no column {name:?}: the graph has {}",
        Vec::from_iter(known_names).join(", ")
    ))
}

/// A node attribute: an array with one row per node.
pub struct NodeAttribute {
    /// The attribute's name in PyG.
    pub name: &'static str,
    /// The column that stores the attribute.
    pub column_id: ColumnId,
    column: Column,
    split: Option<Split>,
    buffer_pool: BufferPool,
}

impl NodeAttribute {
    fn from_role(
        graph: &Graph,
        name: &'static str,
        role: Role,
        split: Option<Split>,
    ) -> Option<Self> {
        let (id, column) = graph
            .column(role)
            .ok()
            .filter(|_| name != "degree" || !graph.schema().is_heterogeneous())?;
        Some(Self {
            name,
            column_id: id,
            column: column.clone(),
            split,
            buffer_pool: BufferPool::default(),
        })
    }

    /// Returns the attributes that the selected node type of `graph` has.
    pub fn list_available(graph: &Graph) -> impl Iterator<Item = Self> {
        NODE_ATTRIBUTES
            .into_iter()
            .filter_map(|(name, role, split)| Self::from_role(graph, name, role, split))
    }

    /// Returns the attribute `name`. Fails if the selected node type of `graph` lacks it.
    pub fn from_name(graph: &Graph, name: &str) -> Result<Self> {
        Self::list_available(graph).find(|attribute| attribute.name == name).ok_or_else(|| {
            unknown_column_error(name, Self::list_available(graph).map(|attribute| attribute.name))
        })
    }

    /// Returns the `n_id` attribute, or `None` if `n_id` is the storage order.
    pub fn find_id_attribute(graph: &Graph) -> Option<Self> {
        Self::from_role(graph, "n_id", ids::find_id_role(graph)?, None)
    }

    /// Returns the shape of the array with `row_count` rows.
    pub fn get_shape(&self, row_count: usize) -> Vec<usize> {
        get_array_shape(&self.column, row_count)
    }

    fn is_zero_copy(&self) -> bool {
        let Column { role, dtype, scaling, .. } = &self.column;
        (*role, *dtype) == (Role::Features, Dtype::F32) && scaling.is_none()
    }

    /// Reads the rows of `nodes` from `graph` into a new array.
    pub fn read_array(&self, graph: &Graph, nodes: &[NodeId]) -> Result<Array> {
        if self.is_zero_copy() {
            let mut rows = Arena::<f32>::new(nodes.len() * self.column.width)?;
            graph.read_rows_into(self.column_id, nodes, cast_slice_mut(&mut rows))?;
            return Ok(Array::from_owner(rows, |rows| rows, self.get_shape(nodes.len())));
        }
        // Allocate `u64` words, so that the buffer is aligned for any dtype.
        let size_bytes = nodes.len() * self.column.row_bytes();
        let mut words = vec![0u64; size_bytes.div_ceil(8)];
        let rows = &mut cast_slice_mut(&mut words)[..size_bytes];
        graph.read_rows_into(self.column_id, nodes, rows)?;
        self.convert_rows(rows, None)
    }

    /// Returns the output format: classes and ids become `int64`, splits become masks, and all
    /// other columns become `float32`.
    pub fn get_format(&self) -> Format {
        match (self.column.dtype, self.split) {
            (_, Some(split)) => Format::Equals(split as u8),
            (Dtype::I32 | Dtype::U32 | Dtype::I64 | Dtype::U64, _) => Format::Integer,
            (Dtype::I8, _) if self.column.classes.is_some() => Format::Flags,
            _ => Format::Float,
        }
    }

    fn convert_rows(&self, rows: &[u8], pin: Option<&PinFn>) -> Result<Array> {
        let pool = &self.buffer_pool;
        let shape = self.get_shape(rows.len() / self.column.row_bytes());
        match (self.get_format(), self.column.dtype) {
            (Format::Equals(split), _) => {
                pool.create_mapped_array(pin, rows, shape, |value| u8::from(value == split))
            }
            (Format::Integer, Dtype::I32) => {
                pool.create_mapped_array(pin, cast_slice::<_, i32>(rows), shape, i64::from)
            }
            (Format::Integer, Dtype::U32) => {
                pool.create_mapped_array(pin, cast_slice::<_, u32>(rows), shape, i64::from)
            }
            (Format::Integer, _) => {
                pool.create_mapped_array(pin, cast_slice::<_, i64>(rows), shape, |id| id)
            }
            (Format::Flags, _) => {
                pool.create_mapped_array(pin, cast_slice::<_, i8>(rows), shape, |flag| {
                    if flag < 0 { f32::NAN } else { flag.into() }
                })
            }
            (Format::Float | Format::Stored, _) => {
                let mut result = Ok(());
                let array = pool.create_array(pin, shape, |output| {
                    result = convert_rows_to_f32(&self.column, rows, output)
                });
                result.and(array)
            }
        }
    }
}

/// The node type or edge type that an array belongs to, as PyG's `HeteroData` keys its storages.
#[derive(Clone, Copy)]
pub enum StorageKey {
    /// The node type with this index.
    Nodes(NodeTypeId),
    /// The edge type with this index.
    Edges(EdgeTypeId),
}

/// The attributes of a loader's batches, and the buffer pools for converting them.
pub struct BatchAttributes {
    /// The graph that the batches are sampled from.
    pub graph: Graph,
    /// The requested attributes, indexed by node type.
    node_attributes: Vec<Vec<NodeAttribute>>,
    /// The columns of the batch's spec, sorted. The three masks share one column.
    columns: Vec<ColumnId>,
    /// The requested edge attributes.
    pub edge_data: EdgeAttributeSet,
    /// Whether batches have the `user_id` attribute.
    pub has_user_ids: bool,
    /// Whether a batch's dictionary has an entry for each type.
    pub is_heterogeneous: bool,
    has_node_index: bool,
    /// The pool for each edge type's `edge_index`.
    edge_pools: Vec<BufferPool>,
    /// The pools for each node type's storage order and its `batch` attribute.
    node_pools: Vec<[BufferPool; 2]>,
}

/// The part of a batch that was converted on a builder thread.
#[derive(Default)]
pub struct ConvertedArrays {
    /// Each array, with its storage and its attribute name.
    pub arrays: Vec<(StorageKey, &'static str, Array)>,
    user_ids: Vec<Vec<UserId>>,
}

/// A column of a batch that is exported without a copy.
struct AliasedColumn {
    storage_key: StorageKey,
    name: &'static str,
    column: BatchColumn,
    /// The stored dtype. A column that is not of floats has 64-bit integers in a batch.
    dtype: Dtype,
    shape: Vec<usize>,
}

/// Returns an array for each of `columns`. The arrays together own `batch`.
fn export_columns(batch: Batch, columns: &[AliasedColumn]) -> Vec<Array> {
    Array::split_owner(batch, |batch| {
        let sections =
            batch.get_columns_mut(&Vec::from_iter(columns.iter().map(|entry| entry.column)));
        let slices = columns.iter().zip(sections).map(|(entry, bytes)| {
            let shape = entry.shape.clone();
            match entry.dtype {
                Dtype::F32 => ArraySlice::new::<f32>(cast_slice_mut(bytes), shape),
                Dtype::F64 => ArraySlice::new::<f64>(cast_slice_mut(bytes), shape),
                _ => ArraySlice::new::<i64>(cast_slice_mut(bytes), shape),
            }
        });
        slices.collect()
    })
}

impl BatchAttributes {
    /// Selects each attribute in `names` for every type that has it. Fails if no type has one of
    /// them.
    pub fn new(graph: &Graph, names: &[String], has_user_ids: bool) -> Result<Self> {
        let schema = graph.schema();
        let is_requested = |name| names.iter().any(|requested| requested == name);
        let type_graphs = schema.node_type_ids().map(|index| graph.with_node_type(index));
        let edge_names = schema
            .edge_types
            .iter()
            .flat_map(|edges| list_edge_attributes(edges, 0))
            .map(|(name, ..)| name);
        let known_names = BTreeSet::from_iter(
            type_graphs
                .clone()
                .flat_map(|graph| {
                    Vec::from_iter(
                        NodeAttribute::list_available(&graph).map(|attribute| attribute.name),
                    )
                })
                .chain(edge_names),
        );
        if let Some(name) = names.iter().find(|name| !known_names.contains(name.as_str())) {
            return Err(unknown_column_error(name, known_names));
        }
        let attributes: Vec<Vec<_>> = type_graphs
            .map(|graph| {
                NodeAttribute::list_available(&graph)
                    .filter(|attribute| is_requested(attribute.name))
                    .chain(NodeAttribute::find_id_attribute(&graph))
                    .collect()
            })
            .collect();
        let mut columns =
            Vec::from_iter(attributes.iter().flatten().map(|attribute| attribute.column_id));
        columns.sort_unstable_by_key(|column| column.0);
        columns.dedup();
        Ok(Self {
            edge_data: EdgeAttributeSet::from_predicate(|role| {
                EDGE_ATTRIBUTES
                    .iter()
                    .any(|&(name, attribute_role)| attribute_role == role && is_requested(name))
            }),
            edge_pools: schema.edge_types.iter().map(|_| BufferPool::default()).collect(),
            node_pools: attributes.iter().map(|_| Default::default()).collect(),
            graph: graph.clone(),
            node_attributes: attributes,
            columns,
            has_user_ids,
            is_heterogeneous: schema.is_heterogeneous(),
            has_node_index: false,
        })
    }

    /// Gives batches the `node_index` of `node_type`: its column with `role`, or its storage order.
    pub fn add_node_index(&mut self, node_type: NodeTypeId, role: Option<Role>) {
        self.has_node_index = true;
        let graph = self.graph.with_node_type(node_type);
        if let Some(attribute) =
            role.and_then(|role| NodeAttribute::from_role(&graph, "node_index", role, None))
        {
            if let Err(index) =
                self.columns.binary_search_by_key(&attribute.column_id.0, |column| column.0)
            {
                self.columns.insert(index, attribute.column_id);
            }
            self.node_attributes[node_type].push(attribute);
        }
    }

    /// Returns the attributes of `node_type` that no column holds, and that are its storage order.
    pub fn get_storage_order_names(
        &self,
        node_type: NodeTypeId,
    ) -> impl Iterator<Item = &'static str> {
        let names = ["n_id"].into_iter().chain(self.has_node_index.then_some("node_index"));
        names.filter(move |&name| {
            self.node_attributes[node_type].iter().all(|attribute| attribute.name != name)
        })
    }

    /// Returns `spec` with the node columns and the edge data that these attributes require.
    pub fn extend_spec(&self, spec: BatchSpec) -> BatchSpec {
        let columns = self.columns.iter().map(|&column| (column, Extent::AllNodes)).collect();
        BatchSpec { columns, edge_attribute_set: self.edge_data, ..spec }
    }

    /// Returns the attributes of `node_type` that are read from columns.
    pub fn get_node_attributes(&self, node_type: NodeTypeId) -> &[NodeAttribute] {
        &self.node_attributes[node_type]
    }

    /// Returns the index of the column of `attribute` in the spec.
    pub fn get_column_index(&self, attribute: &NodeAttribute) -> usize {
        self.columns
            .iter()
            .position(|&column| column == attribute.column_id)
            .expect("every attribute's column is in the spec")
    }

    /// Creates the arrays of `batch` that require a copy. It does not need the GIL.
    pub fn convert_batch(&self, batch: &Batch, pin: Option<&PinFn>) -> Result<ConvertedArrays> {
        let mut converted = ConvertedArrays::default();
        for (edge_type, pool) in EdgeTypeId::enumerate(&self.edge_pools) {
            let batch_sources = batch.get_sources(edge_type);
            let fill = |output: &mut [i64]| {
                let (sources, targets) = output.split_at_mut(batch_sources.len());
                for (output, &source) in sources.iter_mut().zip(batch_sources) {
                    *output = source.into();
                }
                for (target, edge_range) in (0..).zip(batch.get_offsets(edge_type).windows(2)) {
                    targets[edge_range[0] as usize..edge_range[1] as usize].fill(target);
                }
            };
            converted.arrays.push((
                StorageKey::Edges(edge_type),
                "edge_index",
                pool.create_array(pin, vec![2, batch_sources.len()], fill)?,
            ));
        }
        for (node_type, (attributes, [node_id_pool, seed_index_pool])) in
            NodeTypeId::enumerate(self.node_attributes.iter().zip(&self.node_pools))
        {
            let mut add_array =
                |name, array| converted.arrays.push((StorageKey::Nodes(node_type), name, array));
            for attribute in attributes.iter().filter(|attribute| !attribute.is_zero_copy()) {
                add_array(
                    attribute.name,
                    attribute.convert_rows(batch.column(self.get_column_index(attribute)), pin)?,
                );
            }
            let nodes = batch.get_nodes(node_type);
            let first_id = self.graph.schema().node_id_range(node_type).start;
            for name in self.get_storage_order_names(node_type) {
                let get_offset = |node: NodeId| (node.0 - first_id) as i64;
                add_array(
                    name,
                    node_id_pool.create_mapped_array(pin, nodes, vec![nodes.len()], get_offset)?,
                );
            }
            if let Some(supervision) = batch.supervision().filter(|_| batch.shape().is_disjoint) {
                add_array(
                    "batch",
                    seed_index_pool.create_mapped_array(
                        pin,
                        batch.get_seed_indices(node_type),
                        vec![nodes.len()],
                        |seed| i64::from(supervision.seed_example_indices[seed as usize]),
                    )?,
                );
            }
            converted
                .user_ids
                .extend(self.has_user_ids.then(|| self.graph.read_user_ids(nodes)).transpose()?);
        }
        Ok(converted)
    }

    /// Returns the nested dictionary for `storage_key`, or `dictionary` itself for a homogeneous
    /// batch.
    pub fn get_storage<'py>(
        &self,
        dictionary: &Bound<'py, PyDict>,
        storage_key: StorageKey,
    ) -> PyResult<Bound<'py, PyDict>> {
        let py = dictionary.py();
        let schema = self.graph.schema();
        let key = match storage_key {
            _ if !self.is_heterogeneous => return Ok(dictionary.clone()),
            StorageKey::Nodes(node_type) => {
                (&schema.node_types[node_type].name).into_bound_py_any(py)?
            }
            StorageKey::Edges(edge_type) => {
                <(_, _, _)>::from(schema.get_canonical_edge_type(edge_type))
                    .into_bound_py_any(py)?
            }
        };
        Ok(dictionary.call_method1("setdefault", (key, PyDict::new(py)))?.cast_into()?)
    }

    /// Returns the attributes of PyG's `Data` or `HeteroData`: the `converted` arrays, and those
    /// that alias `batch`.
    pub fn build_dictionary<'py>(
        &self,
        py: Python<'py>,
        batch: Batch,
        mut converted: ConvertedArrays,
    ) -> PyResult<Bound<'py, PyDict>> {
        let dictionary = PyDict::new(py);
        let mut aliased_columns = Vec::new();
        let mut user_ids = converted.user_ids.into_iter();
        for (node_type, attributes) in NodeTypeId::enumerate(&self.node_attributes) {
            let storage = self.get_storage(&dictionary, StorageKey::Nodes(node_type))?;
            let node_count = batch.get_nodes(node_type).len();
            for attribute in attributes.iter().filter(|attribute| attribute.is_zero_copy()) {
                aliased_columns.push(AliasedColumn {
                    storage_key: StorageKey::Nodes(node_type),
                    name: attribute.name,
                    column: BatchColumn::Node(self.get_column_index(attribute)),
                    dtype: Dtype::F32,
                    shape: attribute.get_shape(node_count),
                });
            }
            if let Some(type_user_ids) = user_ids.next() {
                storage.set_item("user_id", ids::to_python_list(py, type_user_ids)?)?;
            }
            storage.set_item("num_nodes", node_count)?;
            storage.set_item("num_sampled_nodes", batch.shape().get_nodes_per_hop(node_type))?;
        }
        for (edge_type, edges) in self.graph.schema().iter_edge_types() {
            let edge_attributes = list_edge_attributes(edges, batch.get_sources(edge_type).len());
            for (name, column, shape) in edge_attributes
                .filter(|(_, column, _)| self.edge_data.roles().any(|role| role == column.role))
            {
                aliased_columns.push(AliasedColumn {
                    storage_key: StorageKey::Edges(edge_type),
                    name,
                    column: BatchColumn::Edge(edge_type, column.role),
                    dtype: column.dtype,
                    shape,
                });
            }
            self.get_storage(&dictionary, StorageKey::Edges(edge_type))?
                .set_item("num_sampled_edges", batch.shape().get_edges_per_hop(edge_type))?;
        }
        let aliased_arrays = export_columns(batch, &aliased_columns);
        for (column, array) in aliased_columns.iter().zip(aliased_arrays) {
            converted.arrays.push((column.storage_key, column.name, array));
        }
        for (storage_key, name, array) in converted.arrays {
            self.get_storage(&dictionary, storage_key)?.set_item(name, array.into_numpy(py)?)?;
        }
        Ok(dictionary)
    }
}
