//! The edges that layer-wise inference may read.

use anyhow::Result;
use bpb_client::Graph;
use bpb_sampling::AdjacencyLists;
use bpb_wire::{
    BatchSpec, EdgeTypeId, Fanout, HopSamplingParams, NodeId, NodeTypeId, Role, SamplingOptions,
};

/// The visible edges of a graph, by edge type.
#[derive(Clone)]
pub struct Topology {
    graph: Graph,
    /// For each edge type: the request for all of its visible edges, or `None` if none is read.
    requests: Vec<Option<HopSamplingParams>>,
    hides_edges: bool,
}

impl Topology {
    /// Returns every edge of `graph`.
    pub fn complete(graph: &Graph) -> Self {
        Self::from_spec(graph, &BatchSpec::new(vec![Fanout::All], Vec::new()))
    }

    /// Returns the edges that batches of `spec` may sample: none that its link filter hides, and
    /// none of a type whose fanouts are all 0.
    pub fn from_spec(graph: &Graph, spec: &BatchSpec) -> Self {
        let schema = graph.schema();
        let create_request = |edge_type: EdgeTypeId| {
            let mut fanouts = spec.fanouts.iter().enumerate();
            fanouts.find(|&(hop, &fanout)| {
                spec.sampling_options.get_fanout(edge_type, hop, fanout) != Fanout::AtMost(0)
            })?;
            let mut request = HopSamplingParams::ALL;
            request.options = SamplingOptions {
                target_edge_filter: spec.sampling_options.target_edge_filter,
                unfiltered_edge_types: spec.sampling_options.unfiltered_edge_types.clone(),
                ..SamplingOptions::NONE
            };
            if schema.is_heterogeneous() {
                request.fanout = Fanout::AtMost(0);
                request.options.type_fanouts = vec![(edge_type, vec![Fanout::All])];
            }
            Some(request)
        };
        Self {
            graph: graph.clone(),
            requests: schema.edge_type_ids().map(create_request).collect(),
            hides_edges: spec.sampling_options.target_edge_filter.is_some(),
        }
    }

    /// Returns the graph.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Returns whether a link filter applies, so that the stored degrees count hidden edges.
    pub(super) fn hides_edges(&self) -> bool {
        self.hides_edges
    }

    /// Returns the edge types that end at `node_type` and are read.
    pub(super) fn list_incoming_types(
        &self,
        node_type: NodeTypeId,
    ) -> impl Iterator<Item = EdgeTypeId> {
        self.graph
            .schema()
            .incoming_edge_types(node_type)
            .filter(|&edge_type| self.requests[edge_type].is_some())
    }

    /// Replaces `lists` by the sources of the visible edges of `edge_type` into each of `nodes`.
    pub(super) fn read_neighbors(
        &self,
        edge_type: EdgeTypeId,
        nodes: &[NodeId],
        lists: &mut AdjacencyLists,
    ) -> Result<()> {
        match &self.requests[edge_type] {
            Some(request) => self.graph.sample_neighbors(nodes, request, lists)?,
            None => {
                lists.clear();
                lists.end_offsets.resize(nodes.len(), 0);
            }
        }
        Ok(())
    }

    /// Adds to `degrees` the stored number of edges from other nodes into each of `nodes`, which
    /// are of `node_type`. It includes the edges that the link filter hides.
    pub(super) fn add_stored_degrees(
        &self,
        node_type: NodeTypeId,
        nodes: &[NodeId],
        degrees: &mut [f32],
    ) -> Result<()> {
        for edge_type in self.list_incoming_types(node_type) {
            let column_id = self.graph.with_node_type(node_type).column(Role::Degree(edge_type))?.0;
            for (total, degree) in
                degrees.iter_mut().zip(self.graph.read_rows::<f32>(column_id, nodes)?)
            {
                *total += degree;
            }
        }
        Ok(())
    }
}
