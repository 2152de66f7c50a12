//! Lists a graph's edges as the targets of link prediction.

use bpb_sampling::AdjacencyLists;
use bpb_sampling::random::fold_in;
use bpb_wire::{
    EdgeAttributeSet, EdgeTypeId, Fanout, HopSamplingParams, NodeId, Role, SamplingOptions, Split,
    SplitThresholds, TargetEdgeFilter, Time,
};

use crate::{Graph, Result};

/// Number of destination nodes per request.
const CHUNK_NODES: usize = 1 << 13;

/// The links, or the seed nodes, that a plan iterates over.
#[derive(Clone, Debug, Default)]
pub struct ItemSet {
    /// The source of each link. It is empty if the items are nodes.
    pub sources: Vec<NodeId>,
    /// The destination of each link, or each seed node.
    pub nodes: Vec<NodeId>,
    /// Empty, or one time per item. An item with a time has a disjoint subgraph with no later edge.
    pub times: Vec<Time>,
}

impl Graph {
    /// Returns the edges of `edge_type` in `split`, or all of them, with their times if they have
    /// any.
    ///
    /// Within a split, an edge and its reverse of the same type count as one link. An edge type
    /// that was ingested without a split gets a pseudorandom one.
    pub fn list_default_links(
        &self,
        edge_type: EdgeTypeId,
        split: Option<Split>,
    ) -> Result<ItemSet> {
        self.list_links(edge_type, split, SplitThresholds::DEFAULT, true)
    }

    /// Like [`Self::list_default_links`], but `thresholds` define the splits of a type that has no
    /// stored split, and times are read only if `with_times` is set.
    pub fn list_links(
        &self,
        edge_type: EdgeTypeId,
        split: Option<Split>,
        thresholds: SplitThresholds,
        with_times: bool,
    ) -> Result<ItemSet> {
        let schema = self.schema();
        let edges = &schema.edge_types[edge_type];
        let time_dtype =
            edges.find_column(Role::Time).filter(|_| with_times).map(|(_, column)| column.dtype);
        let times = schema.get_time_scale().zip(time_dtype);
        let options = SamplingOptions {
            type_fanouts: vec![(edge_type, vec![Fanout::All])],
            target_edge_filter: split.map(|split| TargetEdgeFilter {
                edge_type: Some(edge_type),
                visible_splits: 1 << split as u8,
                hashed_split: Some(thresholds),
            }),
            // The other edge types are not traversed, so they need no filtering.
            unfiltered_edge_types: schema
                .edge_type_ids()
                .filter(|&other_type| other_type != edge_type)
                .collect(),
            ..SamplingOptions::NONE
        };
        let edge_data = EdgeAttributeSet { times: times.is_some(), ..EdgeAttributeSet::NONE };
        let hop_params = HopSamplingParams {
            options,
            edge_attribute_set: edge_data,
            ..HopSamplingParams::new(Fanout::AtMost(0), 0)
        };
        let is_symmetric = split.is_some() && edges.reverse == Some(edge_type);
        let mut items = ItemSet::default();
        let mut adjacency = AdjacencyLists::default();
        let ids = schema.node_id_range(edges.destination);
        for chunk_start in ids.clone().step_by(CHUNK_NODES) {
            let nodes = Vec::from_iter((chunk_start..ids.end).take(CHUNK_NODES).map(NodeId));
            adjacency.clear();
            self.sample_neighbors(&nodes, &hop_params, &mut adjacency)?;
            for (index, &node) in nodes.iter().enumerate() {
                for (edge_index, &source) in adjacency.get_neighbors(index).iter().enumerate() {
                    // A hash picks the direction to keep. Otherwise the lower id would always be
                    // the source.
                    let keeps_ascending = fold_in(source.min(node).0, source.max(node).0) & 1 == 1;
                    if is_symmetric && source != node && keeps_ascending != (source < node) {
                        continue;
                    }
                    items.sources.push(source);
                    items.nodes.push(node);
                    items.times.extend(times.map(|(scale, dtype)| {
                        scale.load_time(
                            dtype,
                            adjacency.get_edge_attributes(index)
                                [edge_index * adjacency.words_per_edge + 1],
                        )
                    }));
                }
            }
        }
        Ok(items)
    }
}
