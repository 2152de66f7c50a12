//! The layer-wise driver: a model's outputs on complete neighborhoods.
//!
//! For each layer it stores the messages of every node that can reach a requested one in tables,
//! aggregates them for the layer's targets, and updates those, which gives the next layer's
//! messages. An [`Aggregator`] decides where the tables are.

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::Result;
use bpb_engine::NodeSet;
use bpb_wire::{EdgeTypeId, NodeId, NodeTypeId};
use tch::{Device, Tensor};

use super::aggregate::{
    AdjacencyReader, Aggregation, Aggregator, Relation, ScoreTables, TableHalo,
};
use super::assignment::RankAssignment;
use super::device::DeviceAggregator;
use super::host::HostAggregator;
use super::{InferenceBudget, LayerNodeSet, Sink, Topology};
use crate::data::{Features, compute_structural_features};
use crate::distributed::{HaloPlan, ProcessGroup};
use crate::model::{AdjacencyBuilder, Convolution, Layer, Model};
use crate::ops::layout::{EDGE_BYTES, INDEX_BYTES, NODE_ID_BYTES, get_row_bytes};
use crate::ops::{BackendKind, Dropout, NodeDropout};

/// Above this fraction of a type's nodes, listing the reached ones costs more than computing all.
const DENSE_FRACTION: f64 = 0.75;
/// While a neighbor list is read, an edge is an id in a growing vector, and then a weighted edge.
const READ_EDGE_BYTES: u64 = 2 * NODE_ID_BYTES + EDGE_BYTES;

/// The nodes whose outputs are requested.
#[derive(Clone, Copy)]
pub enum NodeSelection<'a> {
    /// Every node of this type.
    AllOfType(NodeTypeId),
    /// These nodes, which may repeat and may be of several types.
    Listed(&'a [NodeId]),
}

/// What a table has for each node of a type.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Content {
    /// The layer's input row, for every use that does not project it first.
    Input,
    /// The projected message along this edge type.
    Projected(EdgeTypeId),
    /// The projected root row.
    Root,
    /// The attention scores for this edge type.
    Scores(EdgeTypeId),
}

impl Content {
    fn for_messages(convolution: &Convolution) -> Self {
        if convolution.projects_first {
            Self::Projected(convolution.edge_type)
        } else {
            Self::Input
        }
    }

    fn for_root(layer: &Layer) -> Option<Self> {
        (layer.root_width() > 0).then_some(if layer.projects_root {
            Self::Root
        } else {
            Self::Input
        })
    }

    /// Scores are read in random order, so they cannot spill.
    fn is_resident(self) -> bool {
        matches!(self, Self::Scores(_))
    }
}

#[derive(Clone, Copy)]
struct TableSpec {
    width: usize,
    /// Whether it is read for sources, whose rows may come from other ranks.
    has_halo: bool,
}

/// For each node type: a value for each of its tables in one layer.
type Tables<T> = Vec<BTreeMap<Content, T>>;
/// A set for each node type.
type NodeSets = Vec<Rc<LayerNodeSet>>;

/// The work of one layer on this rank.
struct Stage {
    sources: NodeSets,
    targets: NodeSets,
    /// For each node type: the sources that other ranks compute, if there are any ranks.
    halos: Vec<Option<TableHalo>>,
    /// Whether any rank may have targets of each node type.
    has_targets: Vec<bool>,
    tables: Tables<TableSpec>,
}

/// The plan of one rank for computing some nodes' outputs.
pub struct LayerwiseInference {
    topology: Topology,
    stages: Vec<Stage>,
}

/// Returns the tables that `layers` read for the node types that `has_targets`.
fn list_tables(layers: &[Layer], has_targets: &[bool]) -> Tables<TableSpec> {
    let mut tables = vec![BTreeMap::new(); layers.len()];
    let mut add_table = |node_type: NodeTypeId, content, width, has_halo| {
        tables[node_type].entry(content).or_insert(TableSpec { width, has_halo }).has_halo |=
            has_halo;
    };
    for (node_type, layer) in
        NodeTypeId::enumerate(layers).filter(|&(node_type, _)| has_targets[node_type])
    {
        if let Some(content) = Content::for_root(layer) {
            add_table(node_type, content, layer.root_width(), false);
        }
        for convolution in &layer.convolutions {
            let source_type = convolution.source_type;
            add_table(
                source_type,
                Content::for_messages(convolution),
                convolution.message_width(),
                true,
            );
            if convolution.head_count().is_some() {
                let content = Content::Scores(convolution.edge_type);
                add_table(source_type, content, convolution.get_score_width(source_type), true);
                add_table(node_type, content, convolution.get_score_width(node_type), false);
            }
        }
    }
    tables
}

/// Returns the rows of `content` for nodes of `node_type` whose input to `layers` is `input`.
fn compute_content(
    layers: &[Layer],
    node_type: NodeTypeId,
    content: Content,
    input: &Tensor,
) -> Result<Tensor> {
    let find_convolution = |edge_type| {
        let mut convolutions = layers.iter().flat_map(|layer| &layer.convolutions);
        convolutions
            .find(|convolution| convolution.edge_type == edge_type)
            .expect("each edge type has one")
    };
    match content {
        Content::Input => Ok(input.shallow_clone()),
        Content::Projected(edge_type) => find_convolution(edge_type).compute_messages(input),
        Content::Root => layers[node_type].compute_root(input),
        Content::Scores(edge_type) => find_convolution(edge_type).compute_scores(node_type, input),
    }
}

/// Returns those of `nodes` that are of `node_type`, with ids relative to its first.
pub(super) fn to_relative_ids(
    topology: &Topology,
    node_type: NodeTypeId,
    nodes: &[NodeId],
) -> Vec<NodeId> {
    let ids = topology.graph().schema().node_id_range(node_type);
    nodes
        .iter()
        .filter(|node| ids.contains(&node.0))
        .map(|node| NodeId(node.0 - ids.start))
        .collect()
}

/// Returns the nodes of `node_type` that are `targets` or their neighbors, with relative ids, or
/// `None` for all of the type if some complete set of targets reads it.
fn find_sources(
    topology: &Topology,
    targets: &NodeSets,
    node_type: NodeTypeId,
) -> Result<Option<NodeSet>> {
    let schema = topology.graph().schema();
    let ids = schema.node_id_range(node_type);
    let Some(members) = targets[node_type].members() else { return Ok(None) };
    let mut words = Vec::from_iter(members.words());
    words.resize((ids.end - ids.start).div_ceil(u64::BITS.into()) as usize, 0);
    for (target_type, targets) in NodeTypeId::enumerate(targets) {
        for edge_type in topology.list_incoming_types(target_type) {
            if schema.edge_types[edge_type].source != node_type {
                continue;
            }
            if targets.is_complete() {
                return Ok(None);
            }
            targets.visit_neighbors(topology, edge_type, |_, _, lists| {
                for node in &lists.neighbors {
                    NodeSet::set_bit(&mut words, NodeId(node.0 - ids.start));
                }
            })?;
        }
    }
    Ok(Some(NodeSet::from_words(words)))
}

/// Returns `halo` with its nodes replaced by their rows in `nodes`.
pub(super) fn locate_halo(
    halo: HaloPlan<Vec<NodeId>, Vec<NodeId>>,
    nodes: &LayerNodeSet,
) -> Result<TableHalo> {
    halo.locate_rows(
        |transfer| Ok(nodes.get_rows(&transfer.rows)),
        |transfer| nodes.get_rows(&transfer.rows),
    )
}

impl LayerwiseInference {
    /// Plans the outputs of the first `layer_count` layers of `model` for this rank's part of
    /// `selection`. Every rank must call it with the same arguments.
    pub fn new(
        topology: &Topology,
        group: &ProcessGroup,
        model: &Model,
        selection: NodeSelection<'_>,
        layer_count: usize,
    ) -> Result<Self> {
        let graph = topology.graph();
        let node_types = graph.schema().node_type_ids();
        let assignment = RankAssignment::new(graph, group);
        let create_set = |node_type, members| {
            let mut set = LayerNodeSet::new(topology, node_type, members)?;
            // The model must not learn of hidden edges through a degree.
            let reads_degrees = model.config.architecture.needs_degrees()
                || Features::find(graph, node_type).is_none();
            if topology.hides_edges() && reads_degrees {
                set.count_visible_degrees(topology)?;
            }
            anyhow::Ok(Rc::new(set))
        };
        let create_listed_set = |node_type, nodes: &[NodeId]| {
            create_set(node_type, Some(NodeSet::new(&to_relative_ids(topology, node_type, nodes))))
        };

        let mut targets = NodeSets::new();
        let mut has_targets = Vec::new();
        for node_type in node_types.clone() {
            let ids = graph.schema().node_id_range(node_type);
            let (is_selected, set) = match selection {
                NodeSelection::AllOfType(selected) if selected != node_type => {
                    (false, create_listed_set(node_type, &[])?)
                }
                NodeSelection::AllOfType(_) if group.is_single_process() => {
                    (true, create_set(node_type, None)?)
                }
                NodeSelection::AllOfType(_) => {
                    (true, create_listed_set(node_type, &assignment.list_local_nodes(node_type))?)
                }
                NodeSelection::Listed(nodes) => {
                    let get_rank = assignment.get_rank_lookup(node_type);
                    let local_rank = group.get_logical_rank().index;
                    let mut nodes =
                        Vec::from_iter(nodes.iter().copied().filter(|node| ids.contains(&node.0)));
                    let is_selected = !nodes.is_empty();
                    nodes.retain(|&node| get_rank(node) == local_rank);
                    (is_selected, create_listed_set(node_type, &nodes)?)
                }
            };
            has_targets.push(is_selected);
            targets.push(set);
        }

        let mut stages = Vec::new();
        for depth in (0..layer_count).rev() {
            let tables = list_tables(model.get_layers(depth), &has_targets);
            let mut sources = NodeSets::new();
            let mut halos = Vec::new();
            let mut previous_targets = NodeSets::new();
            for node_type in node_types.clone() {
                let ids = graph.schema().node_id_range(node_type);
                let needed = find_sources(topology, &targets, node_type)?;
                let halo_widths = tables[node_type]
                    .values()
                    .filter(|table| table.has_halo)
                    .map(|table| table.width);
                // The first layer's sources are features, which every rank can read.
                if group.is_single_process() || depth == 0 {
                    let max_count = DENSE_FRACTION * (ids.end - ids.start) as f64;
                    let set = match targets[node_type].is_complete() {
                        true => targets[node_type].clone(),
                        false => create_set(
                            node_type,
                            needed.filter(|members| (members.len() as f64) < max_count),
                        )?,
                    };
                    previous_targets.push(set.clone());
                    sources.push(set);
                    halos.push(None);
                    continue;
                }
                let needed = needed.expect("each rank's targets are listed");
                let nodes = Vec::from_iter(
                    needed
                        .select_nodes(0..needed.len())
                        .into_iter()
                        .map(|node| NodeId(ids.start + node.0)),
                );
                let requests =
                    assignment.request_rows(node_type, &nodes, halo_widths.max().unwrap_or(1))?;
                let computed = to_relative_ids(topology, node_type, &requests.computed_nodes);
                let set = create_set(node_type, Some(needed.with_nodes(&computed)))?;
                halos.push(Some(locate_halo(requests.plan, &set)?));
                sources.push(set);
                previous_targets.push(create_set(node_type, Some(NodeSet::new(&computed)))?);
            }
            let previous_has_targets = tables.iter().map(|tables| !tables.is_empty()).collect();
            stages.push(Stage {
                sources,
                targets: std::mem::replace(&mut targets, previous_targets),
                halos,
                has_targets: std::mem::replace(&mut has_targets, previous_has_targets),
                tables,
            });
        }
        stages.reverse();
        Ok(Self { topology: topology.clone(), stages })
    }

    /// Returns the nodes of `node_type` whose outputs this rank computes.
    pub(super) fn get_output_nodes(&self, node_type: NodeTypeId) -> Rc<LayerNodeSet> {
        self.stages[self.stages.len() - 1].targets[node_type].clone()
    }

    /// Returns the total of the counts that [`Self::run`] reports.
    pub fn count_rows(&self) -> usize {
        let targets = self.stages.iter().flat_map(|stage| &stage.targets);
        self.stages[0].sources.iter().chain(targets).map(|nodes| nodes.len()).sum()
    }

    /// Gives `sink` the outputs of this rank's nodes, in the order of their ids.
    ///
    /// With the native backend, the tables stay within `budget`. With the libtorch backend they
    /// are on its device, and there must be one rank. `on_progress` receives the row count of each
    /// computed chunk, and can cancel the pass with an error.
    pub fn run(
        &self,
        group: &ProcessGroup,
        model: &Model,
        budget: &mut InferenceBudget,
        on_progress: &mut dyn FnMut(usize) -> Result<()>,
        sink: Sink<'_>,
    ) -> Result<()> {
        let _no_grad = tch::no_grad_guard();
        let on_progress =
            &mut |row_count| group.check_health().and_then(|()| on_progress(row_count));
        if model.backend.kind() == BackendKind::Torch {
            return self.run_layers(self.create_device_aggregator(model), model, on_progress, sink);
        }
        budget.reserve_fixed(self.estimate_fixed_bytes(model))?;
        let chunk_rows = budget.get_chunk_rows(self.get_max_width(model));
        self.run_layers(HostAggregator { group, budget, chunk_rows }, model, on_progress, sink)
    }

    fn run_layers<A: Aggregator>(
        &self,
        mut aggregator: A,
        model: &Model,
        on_progress: &mut dyn FnMut(usize) -> Result<()>,
        sink: Sink<'_>,
    ) -> Result<()> {
        let graph = self.topology.graph();
        let write_messages = |depth: usize,
                              node_type: NodeTypeId,
                              tables: &mut Tables<A::Table>,
                              nodes: &[NodeId],
                              input: &Tensor| {
            let rows = self.stages[depth].sources[node_type].get_rows(nodes);
            for (&content, table) in &mut tables[node_type] {
                A::write_rows(
                    table,
                    &rows,
                    &compute_content(model.get_layers(depth), node_type, content, input)?,
                )?;
            }
            anyhow::Ok(())
        };

        let mut tables = self.create_tables(&mut aggregator, 0)?;
        for (node_type, inputs) in NodeTypeId::enumerate(&self.stages[0].sources) {
            let features = Features::find(graph, node_type);
            let degrees = &inputs.degrees;
            let read = |rows, nodes: &[NodeId]| match &features {
                Some(features) => features.read_rows(graph, nodes),
                None => compute_structural_features(
                    &degrees[rows],
                    nodes,
                    Dropout::default(),
                    Device::Cpu,
                ),
            };
            aggregator.read_features(inputs, &read, &mut |nodes, rows| {
                write_messages(
                    0,
                    node_type,
                    &mut tables,
                    nodes,
                    &model.reorder_features(node_type, rows)?,
                )?;
                on_progress(nodes.len())
            })?;
        }

        for (depth, stage) in self.stages.iter().enumerate() {
            for (node_type, halo) in NodeTypeId::enumerate(&stage.halos) {
                for (content, table) in &mut tables[node_type] {
                    if let Some(halo) =
                        halo.as_ref().filter(|_| stage.tables[node_type][content].has_halo)
                    {
                        aggregator.exchange_halo(halo, table)?;
                    }
                }
            }
            let is_last = depth + 1 == self.stages.len();
            let mut next_tables = if is_last {
                Tables::new()
            } else {
                self.create_tables(&mut aggregator, depth + 1)?
            };
            for node_type in
                NodeTypeId::range(tables.len()).filter(|&node_type| stage.has_targets[node_type])
            {
                let aggregation = self.describe_aggregation(model, depth, node_type, &tables);
                aggregator.aggregate(&aggregation, &mut |node_ids, joined| {
                    let dropout = NodeDropout { dropout: Dropout::default(), node_ids };
                    let output = aggregation.layer.update_from_sums(&joined, dropout)?;
                    if is_last {
                        sink(node_ids, output.f_to_device(Device::Cpu)?.f_contiguous()?)?;
                    } else {
                        write_messages(depth + 1, node_type, &mut next_tables, node_ids, &output)?;
                    }
                    on_progress(node_ids.len())
                })?;
            }
            for (content, table) in
                std::mem::replace(&mut tables, next_tables).into_iter().flatten()
            {
                aggregator.release_table(table, content.is_resident());
            }
        }
        Ok(())
    }

    fn create_tables<A: Aggregator>(
        &self,
        aggregator: &mut A,
        depth: usize,
    ) -> Result<Tables<A::Table>> {
        let Stage { sources, tables: specs, .. } = &self.stages[depth];
        let mut tables = Tables::new();
        for (specs, nodes) in specs.iter().zip(sources) {
            let create_table = |(&content, spec): (&Content, &TableSpec)| {
                Ok((
                    content,
                    aggregator.create_table(nodes.len(), spec.width, content.is_resident())?,
                ))
            };
            tables.push(specs.iter().map(create_table).collect::<Result<_>>()?);
        }
        Ok(tables)
    }

    fn describe_aggregation<'a, Table>(
        &'a self,
        model: &'a Model,
        depth: usize,
        node_type: NodeTypeId,
        tables: &'a Tables<Table>,
    ) -> Aggregation<'a, Table> {
        let Stage { sources, targets, .. } = &self.stages[depth];
        let layer = &model.get_layers(depth)[node_type];
        let relations = layer.convolutions.iter().map(|convolution| {
            let &Convolution { edge_type, source_type, .. } = convolution;
            let builder = AdjacencyBuilder::new(
                model,
                &sources[source_type].degrees,
                &sources[node_type].degrees,
            );
            Relation {
                edges: AdjacencyReader {
                    topology: &self.topology,
                    edge_type,
                    sources: &sources[source_type],
                    builder,
                },
                messages: &tables[source_type][&Content::for_messages(convolution)],
                scores: convolution.head_count().map(|head_count| ScoreTables {
                    source: &tables[source_type][&Content::Scores(edge_type)],
                    target: &tables[node_type][&Content::Scores(edge_type)],
                    head_count,
                }),
            }
        });
        Aggregation {
            layer,
            targets: &targets[node_type],
            target_inputs: &sources[node_type],
            relations: relations.collect(),
            root: Content::for_root(layer).map(|content| &tables[node_type][&content]),
        }
    }

    /// Returns the width of the widest row that a layer reads, aggregates or writes.
    fn get_max_width(&self, model: &Model) -> usize {
        let layers = (0..self.stages.len()).flat_map(|depth| model.get_layers(depth));
        layers
            .map(|layer| layer.input_width.max(layer.joined_width()).max(layer.output_width))
            .max()
            .unwrap_or(1)
    }

    fn get_max_degree(&self) -> u64 {
        self.topology
            .graph()
            .schema()
            .edge_types
            .iter()
            .map(|edges| edges.max_degree)
            .max()
            .unwrap_or(0)
    }

    fn get_head_count(model: &Model) -> usize {
        if model.config.architecture.has_attention() { model.config.head_count as usize } else { 0 }
    }

    /// Returns the bytes of the tables of each stage whose content `is_counted`.
    fn measure_tables(&self, is_counted: fn(Content) -> bool) -> Vec<u64> {
        let measure_stage = |stage: &Stage| {
            let by_type = stage.tables.iter().zip(&stage.sources).map(|(tables, nodes)| {
                let widths = tables
                    .iter()
                    .filter(|&(&content, _)| is_counted(content))
                    .map(|(_, table)| table.width);
                nodes.len() as u64 * get_row_bytes(widths.sum())
            });
            by_type.sum()
        };
        self.stages.iter().map(measure_stage).collect()
    }

    /// Returns the host memory that cannot spill: a few values for each node, and the longest list.
    fn estimate_fixed_bytes(&self, model: &Model) -> u64 {
        let mut sets = Vec::from_iter(
            self.stages.iter().flat_map(|stage| stage.sources.iter().chain(&stage.targets)),
        );
        sets.sort_by_key(|set| Rc::as_ptr(set));
        sets.dedup_by_key(|set| Rc::as_ptr(set));
        let halos = self.stages.iter().flat_map(|stage| stage.halos.iter().flatten());
        // The tables of two consecutive layers exist at once.
        let score_bytes = self.measure_tables(Content::is_resident);
        let score_bytes =
            score_bytes.windows(2).map(|pair| pair[0] + pair[1]).fold(score_bytes[0], u64::max);
        sets.iter().map(|set| set.memory_bytes()).sum::<u64>()
            + halos.map(|halo| INDEX_BYTES * halo.count_rows() as u64).sum::<u64>()
            + score_bytes
            + self.get_max_degree() * (READ_EDGE_BYTES + get_row_bytes(Self::get_head_count(model)))
    }

    fn create_device_aggregator<'a>(&self, model: &'a Model) -> DeviceAggregator<'a> {
        DeviceAggregator {
            backend: &*model.backend,
            max_width: self.get_max_width(model),
            head_count: Self::get_head_count(model),
        }
    }

    /// Returns the device memory that [`Self::run`] needs with the libtorch backend.
    pub fn estimate_device_bytes(&self, model: &Model) -> u64 {
        // The allocator may keep the memory of one layer's tables without reusing it for the next.
        let table_bytes: u64 = self.measure_tables(|_| true).into_iter().sum();
        table_bytes
            + self.create_device_aggregator(model).estimate_scratch_bytes(self.get_max_degree())
    }
}
