//! Sampling local adjacency lists. A node's sampled edges are grouped by edge type.

use bpb_core::Result;
use bpb_sampling::{
    AdjacencyLists, ConstrainedSampler, ListSampler, TopologySource, UniformSampler,
    create_batch_size_error,
};
use bpb_wire::{
    EdgeAttributeLayout, EdgeTypeId, Fanout, HopSamplingParams, NodeFilter, NodeId, Role,
    SamplingMethod, Schema,
};
use bytemuck::Pod;
use hashbrown::HashSet;

use super::MAX_ITEMS_PER_PASS;
use super::adjacency::LIST_ROLES;
use super::index::{ListLocator, ShardIndex};
use crate::storage::{ReadAheadBuffer, Shard, TieredStorage};

/// Edges per lookup in resident tables, so that their positions stay in the CPU cache.
const RESIDENT_CHUNK_EDGES: usize = 1 << 14;
/// Nodes per chunk in a heterogeneous graph, whose per-type lists are sampled and then merged.
const HETEROGENEOUS_CHUNK_NODES: usize = 4096;
/// A longer list is not read ahead if a sample takes only a few of its edges.
const MAX_READ_AHEAD_PAGES: usize = 8;
/// A longer list is never read ahead: its reads are sequential, and each step would list its pages.
const MAX_FULL_LIST_READ_AHEAD_PAGES: usize = 1 << 13;

/// The nodes to expand in one call.
#[derive(Clone, Copy)]
pub(crate) struct Frontier<'a> {
    /// The destination nodes.
    pub nodes: &'a [NodeId],
    /// One filter for each of `nodes`, or empty.
    pub filters: &'a [NodeFilter],
}

/// The arguments of [`Shard::sample_edge_type`] that all edge types share.
#[derive(Clone, Copy)]
struct SampleRequest<'a> {
    params: &'a HopSamplingParams,
    attribute_layout: &'a EdgeAttributeLayout,
    max_edges: usize,
    read_ahead: Option<&'a ReadAheadBuffer>,
}

/// Returns the fanout and the RNG key for sampling `edge_type`.
pub(crate) fn get_fanout_and_key(
    params: &HopSamplingParams,
    edge_type: EdgeTypeId,
) -> (Fanout, u64) {
    (
        params.get_fanout(edge_type),
        params.rng_key ^ u64::from(edge_type.0).wrapping_mul(0xD1B5_4A32_D192_ED03),
    )
}

/// Returns whether `params` reads complete lists of `edge_type`, even without constraints.
pub(crate) fn reads_full_lists(params: &HopSamplingParams, edge_type: EdgeTypeId) -> bool {
    params.get_fanout(edge_type) == Fanout::All || params.method != SamplingMethod::Neighbor
}

/// Samples each node's list uniformly. Appends the edge positions to `edges`, and each node's end
/// to `end_offsets`. Stops early once `edges` is longer than `max_edges`.
pub(crate) fn sample_edge_positions(
    locator: ListLocator<'_>,
    nodes: &[NodeId],
    fanout: Fanout,
    rng_key: u64,
    max_edges: usize,
    end_offsets: &mut Vec<usize>,
    edges: &mut Vec<u64>,
) {
    let mut sampler = UniformSampler::default();
    for (position, &node) in nodes.iter().enumerate() {
        let edge_range = locator.get_edge_range(nodes, position);
        sampler.sample_edges(
            fanout,
            rng_key,
            node,
            edge_range.start as u64,
            edge_range.len() as u64,
            edges,
        );
        end_offsets.push(edges.len());
        if edges.len() > max_edges {
            break;
        }
    }
}

impl TopologySource for Shard {
    type HopContext<'a> = Option<&'a ReadAheadBuffer>;

    fn schema(&self) -> &Schema {
        self.manifest.schema()
    }

    fn has_edge_ids(&self) -> bool {
        self.index.has_edge_ids
    }

    /// The list of a node that is neither local nor replicated is empty.
    fn sample_lists(
        &self,
        nodes: &[NodeId],
        params: &HopSamplingParams,
        max_edges: usize,
        read_ahead: Option<&ReadAheadBuffer>,
        output: &mut AdjacencyLists,
    ) -> Result<()> {
        output.end_offsets.clear();
        output.neighbors.clear();
        let frontier = Frontier { nodes, filters: &params.node_filters };
        self.sample_neighbors(frontier, params, max_edges, read_ahead, output)?;
        if output.neighbors.len() > max_edges {
            return Err(create_batch_size_error());
        }
        Ok(())
    }
}

impl Shard {
    /// Returns the largest number of edges that `params` samples from one of `nodes`.
    pub(crate) fn count_max_sampled_edges(
        &self,
        nodes: &[NodeId],
        params: &HopSamplingParams,
    ) -> u64 {
        let schema = self.manifest.schema();
        let count_edges = |&node: &NodeId| {
            let count_of_type = |edge_type: EdgeTypeId| {
                let degree =
                    self.index.get_list_locator(edge_type).get_edge_range(&[node], 0).len();
                params.get_fanout(edge_type).get_sample_size(degree as u64)
            };
            schema
                .incoming_edge_types(self.index.node_map.get_node_type(node))
                .map(count_of_type)
                .sum()
        };
        nodes.iter().map(count_edges).max().unwrap_or(0)
    }

    /// Appends a sampled list for each node of `frontier`. A remote node's list is empty. Stops
    /// early once `output` has more than `max_edges` neighbors. Returns the number of lists added.
    pub(crate) fn sample_neighbors(
        &self,
        frontier: Frontier<'_>,
        params: &HopSamplingParams,
        max_edges: usize,
        read_ahead: Option<&ReadAheadBuffer>,
        output: &mut AdjacencyLists,
    ) -> Result<usize> {
        let schema = self.manifest.schema();
        let first_list = output.end_offsets.len();
        let sample_edge_type = if schema.id_bytes == 4 {
            Self::sample_edge_type::<u32>
        } else {
            Self::sample_edge_type::<u64>
        };
        let attribute_layout = &params.edge_attribute_set.compute_layout(schema);
        output.words_per_edge = attribute_layout.1;
        let request = SampleRequest { params, attribute_layout, max_edges, read_ahead };
        if !schema.is_heterogeneous() {
            sample_edge_type(self, EdgeTypeId::FIRST, frontier, request, output)?;
            return Ok(output.end_offsets.len() - first_list);
        }
        let is_followed =
            |&edge_type: &EdgeTypeId| params.get_fanout(edge_type) != Fanout::AtMost(0);
        let node_types = schema.node_type_ids();
        let followed_edge_types =
            Vec::from_iter(node_types.clone().map(|index| {
                Vec::from_iter(schema.incoming_edge_types(index).filter(is_followed))
            }));
        let mut lists =
            vec![
                AdjacencyLists { words_per_edge: attribute_layout.1, ..AdjacencyLists::default() };
                schema.edge_types.len()
            ];
        let mut frontiers_by_type = vec![(Vec::new(), Vec::new()); node_types.len()];
        let mut locations = Vec::new();
        while output.end_offsets.len() - first_list < frontier.nodes.len()
            && output.neighbors.len() <= max_edges
        {
            let first_node = output.end_offsets.len() - first_list;
            for (nodes, filters) in frontiers_by_type.iter_mut() {
                nodes.clear();
                filters.clear();
            }
            locations.clear();
            for (position, &node) in
                frontier.nodes.iter().enumerate().skip(first_node).take(HETEROGENEOUS_CHUNK_NODES)
            {
                let node_type = self.index.node_map.get_node_type(node);
                let (nodes, filters) = &mut frontiers_by_type[node_type];
                locations.push((node_type, nodes.len()));
                nodes.push(node);
                filters.extend(frontier.filters.get(position));
            }
            for ((nodes, filters), followed_edge_types) in
                frontiers_by_type.iter().zip(&followed_edge_types)
            {
                for &edge_type in followed_edge_types {
                    lists[edge_type].clear();
                    let type_frontier = Frontier { nodes, filters };
                    sample_edge_type(
                        self,
                        edge_type,
                        type_frontier,
                        request,
                        &mut lists[edge_type],
                    )?;
                }
            }
            for &(node_type, index) in &locations {
                if followed_edge_types[node_type]
                    .iter()
                    .any(|&edge_type| index >= lists[edge_type].end_offsets.len())
                {
                    break;
                }
                for &edge_type in followed_edge_types[node_type].iter() {
                    output.append_edges_from(&lists[edge_type], index);
                }
                output.end_offsets.push(output.neighbors.len());
            }
        }
        Ok(output.end_offsets.len() - first_list)
    }

    /// Samples one `edge_type` for `frontier`. `T` is the type in which source ids are stored.
    fn sample_edge_type<T: Pod + Into<u64>>(
        &self,
        edge_type: EdgeTypeId,
        frontier: Frontier<'_>,
        request: SampleRequest<'_>,
        output: &mut AdjacencyLists,
    ) -> Result<()> {
        let Frontier { nodes, filters } = frontier;
        let SampleRequest { params, attribute_layout, max_edges, read_ahead } = request;
        let schema = self.manifest.schema();
        let (fanout, rng_key) = get_fanout_and_key(params, edge_type);
        let base = schema.node_id_range(schema.edge_types[edge_type].source).start;
        let mut constrained_sampler = ConstrainedSampler::new(schema, edge_type, params, rng_key);
        let chunk_edges =
            if self.tiered_storage().is_some() { MAX_ITEMS_PER_PASS } else { RESIDENT_CHUNK_EDGES };
        let first_list = output.end_offsets.len();
        let first_edge = output.neighbors.len();
        let requested_roles = LIST_ROLES.map(|role| {
            constrained_sampler.as_ref().is_some_and(|sampler| sampler.reads_column(role))
        });
        let get_filter =
            |position: usize| filters.get(position).copied().unwrap_or(NodeFilter::NONE);
        // A list on disk is read only once, so its sources are copied while it is in memory.
        if constrained_sampler
            .as_ref()
            .map_or(reads_full_lists(params, edge_type), |_| self.tiered_storage().is_some())
        {
            let mut filter = ListSampler::new(&params.method, fanout, rng_key, base);
            let mut edges = Vec::new();
            self.visit_lists::<T>(
                edge_type,
                nodes,
                true,
                requested_roles,
                read_ahead,
                |first_edge_position, list| {
                    let position = output.end_offsets.len() - first_list;
                    let node = nodes[position];
                    let get_source = |index: usize| NodeId(base + list.sources[index].into());
                    let mut record_edge = |index: usize| {
                        edges.extend(
                            (attribute_layout.1 > 0)
                                .then_some((first_edge_position + index) as u64),
                        );
                        get_source(index)
                    };
                    match &mut constrained_sampler {
                        Some(sampler) => output.neighbors.extend(
                            sampler
                                .sample_edges(node, get_filter(position), list)
                                .iter()
                                .map(|&index| record_edge(index as usize)),
                        ),
                        None if attribute_layout.1 == 0 => filter.sample_list(
                            node,
                            list.sources,
                            &mut output.neighbors,
                            get_source,
                        ),
                        None => filter.sample_list(
                            node,
                            list.sources,
                            &mut output.neighbors,
                            record_edge,
                        ),
                    }
                    output.end_offsets.push(output.neighbors.len());
                    output.neighbors.len() <= max_edges
                },
            )?;
            return edges.chunks(chunk_edges).try_for_each(|edges| {
                self.append_edge_attributes(
                    edge_type,
                    edges,
                    attribute_layout,
                    read_ahead,
                    &mut output.edge_attributes,
                )
            });
        }
        // The buffer first contains edge positions, which are then overwritten by their sources.
        let mut buffer: Vec<u64> = bytemuck::cast_vec(std::mem::take(&mut output.neighbors));
        match &mut constrained_sampler {
            None => sample_edge_positions(
                self.index.get_list_locator(edge_type),
                nodes,
                fanout,
                rng_key,
                max_edges,
                &mut output.end_offsets,
                &mut buffer,
            ),
            Some(sampler) => self.visit_lists::<T>(
                edge_type,
                nodes,
                sampler.reads_sources(),
                requested_roles,
                read_ahead,
                |first_edge_position, list| {
                    let position = output.end_offsets.len() - first_list;
                    buffer.extend(
                        sampler
                            .sample_edges(nodes[position], get_filter(position), list)
                            .iter()
                            .map(|index| first_edge_position as u64 + index),
                    );
                    output.end_offsets.push(buffer.len());
                    buffer.len() <= max_edges
                },
            )?,
        }
        for edges in buffer[first_edge..].chunks_mut(chunk_edges) {
            self.append_edge_attributes(
                edge_type,
                edges,
                attribute_layout,
                read_ahead,
                &mut output.edge_attributes,
            )?;
            let sources_table = ShardIndex::get_sources_table(edge_type);
            let sources = self.gather_edge_items::<T>(sources_table, edges, read_ahead)?;
            if self.tiered_storage().is_some() {
                self.check_sources(edge_type, &sources)?;
            }
            for (edge, source) in edges.iter_mut().zip(sources) {
                *edge = base + source.into();
            }
        }
        output.neighbors = bytemuck::cast_vec(buffer);
        Ok(())
    }

    /// Returns the number of edges in the local lists of `nodes` that `params` takes in full.
    pub(crate) fn count_full_list_edges(
        &self,
        nodes: &[NodeId],
        params: &HopSamplingParams,
    ) -> usize {
        let schema = self.manifest.schema();
        let mut edge_count = 0;
        for (edge_type, edges) in schema.iter_edge_types() {
            if params.get_fanout(edge_type) == Fanout::All
                && params.method == SamplingMethod::Neighbor
                && ConstrainedSampler::new(schema, edge_type, params, 0).is_none()
            {
                let ids = schema.node_id_range(edges.destination);
                let locator = self.index.get_list_locator(edge_type);
                for node in nodes.iter().filter(|node| ids.contains(&node.0)) {
                    edge_count += locator.get_edge_range(&[*node], 0).len();
                }
            }
        }
        edge_count
    }

    /// Returns the uncached pages that sampling the local lists of `nodes` may read.
    pub(crate) fn list_uncached_adjacency_pages(
        &self,
        storage: &TieredStorage,
        nodes: &[NodeId],
        params: &HopSamplingParams,
    ) -> Vec<u32> {
        let schema = self.manifest.schema();
        let mut pages = Vec::new();
        for (edge_type, edges) in schema.iter_edge_types() {
            let constrained_sampler = ConstrainedSampler::new(schema, edge_type, params, 0);
            let ids = schema.node_id_range(edges.destination);
            let constraint_roles = LIST_ROLES.into_iter().filter(|&role| {
                constrained_sampler.as_ref().is_some_and(|sampler| sampler.reads_column(role))
            });
            let attribute_roles = params
                .edge_attribute_set
                .roles()
                .filter(|&role| role != Role::Features)
                .chain(constraint_roles);
            let tables = [ShardIndex::get_sources_table(edge_type)].into_iter().chain(
                attribute_roles.filter_map(|role| self.index.find_edge_table(edge_type, role)),
            );
            let tables = Vec::from_iter(tables.map(|table| storage.layout().tables[table]));
            let max_list_length = match params.get_fanout(edge_type) {
                Fanout::AtMost(0) => continue,
                _ if constrained_sampler.is_some() || reads_full_lists(params, edge_type) => {
                    MAX_FULL_LIST_READ_AHEAD_PAGES * tables[0].items_per_page
                }
                _ => MAX_READ_AHEAD_PAGES * tables[0].items_per_page,
            };
            let nodes = Vec::from_iter(nodes.iter().copied().filter(|node| ids.contains(&node.0)));
            let edge_ranges = (0..nodes.len()).map(|position| {
                self.index.get_list_locator(edge_type).get_edge_range(&nodes, position)
            });
            // A disjoint batch has a hub once for each seed that reaches it.
            let mut long_list_starts = HashSet::new();
            for edge_range in
                edge_ranges.filter(|edge_range| (1..=max_list_length).contains(&edge_range.len()))
            {
                let is_long = edge_range.len() > MAX_READ_AHEAD_PAGES * tables[0].items_per_page;
                if is_long && !long_list_starts.insert(edge_range.start) {
                    continue;
                }
                for table in tables.iter() {
                    pages.extend(
                        table.locate_item(edge_range.start).0
                            ..table.locate_item(edge_range.end - 1).0 + 1,
                    )
                }
            }
        }
        storage.filter_uncached(&pages)
    }
}
