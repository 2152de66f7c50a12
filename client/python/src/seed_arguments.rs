//! Resolves a loader's seed arguments to nodes or links, with optional times.

use bpb_client::{
    BatchOptions, EdgeExclusion, Error, Graph, ItemSet, NegativeSamplingOptions, Result,
    Supervision,
};
use bpb_wire::{EdgeTypeId, Role, Schema, Split, SplitThresholds, TargetEdgeFilter, Time};
use pyo3::prelude::*;

use crate::array::Array;
use crate::attributes::StorageKey;
use crate::graph::{GraphState, NodeQuery, NodeSelection, find_nonzero_indices, parse_split};
use crate::times::{ReportedTimes, TimeArgument};

/// The seed arguments that the loaders of `bpb_gnn` pass. Field names are dictionary keys.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct SeedArguments {
    /// The seeds of a node loader, or `None` for a link loader.
    nodes: Option<NodeQuery>,
    /// The links' sources and destinations. Without them, the links are those of `split`, or else
    /// all that may be used for training.
    pairs: Option<(NodeSelection, NodeSelection)>,
    split: Option<String>,
    /// The edge splits that are visible to sampling: "train", "valid" (train and valid), or "all".
    visible: Option<String>,
    /// The split fractions passed to `open`, for the edge types that have no stored split.
    edge_split: Option<[f64; 3]>,
    /// Whether each step's links are excluded from its subgraph.
    excludes: bool,
    times: Option<TimeArgument>,
    disjoint: bool,
}

/// The information about the seeds or links that is attached to each batch.
#[derive(Clone)]
pub struct SeedMetadata {
    /// The node type of the seeds, or the edge type of the links.
    pub storage_key: StorageKey,
    times: Option<ReportedTimes>,
}

/// The validated inputs of a loader.
pub struct ResolvedSeeds {
    /// The graph, with the seeds' node type selected.
    pub graph: Graph,
    /// The seed nodes or links.
    pub items: ItemSet,
    /// PyG's `input_id` for each item.
    pub input_ids: Vec<i64>,
    /// The negative sampling options of a link loader.
    pub negative_sampling: Option<NegativeSamplingOptions>,
    /// The target edge type and the visible splits, if any edges are filtered.
    pub target_filter: Option<TargetEdgeFilter>,
    /// The information that is attached to each batch.
    pub seed_metadata: SeedMetadata,
}

impl SeedArguments {
    /// Looks up the seeds or links in `state`. Fails if a node, type or split is unknown, or if the
    /// number of times differs from the number of items.
    pub fn resolve_seeds(
        &self,
        state: &GraphState,
        options: &BatchOptions,
    ) -> Result<ResolvedSeeds> {
        let schema = state.graph.schema();
        let edge_type_name = options.task_options.edge_type.as_deref();
        let edge_type = (self.nodes.is_none() || edge_type_name.is_some())
            .then(|| schema.find_edge_type(edge_type_name));
        let edge_type = edge_type.transpose().map_err(Error::BadRequest)?;
        let split = self.get_split(schema, edge_type)?;
        let (graph, mut items) = match (&self.nodes, edge_type) {
            (None, Some(edge_type)) => {
                (state.graph.clone(), self.list_links(state, options, edge_type, split)?)
            }
            (nodes, _) => {
                let (graph, nodes) = state.resolve_query(
                    nodes.as_ref().expect("a loader without nodes has an edge type"),
                )?;
                (graph, ItemSet { nodes, ..ItemSet::default() })
            }
        };
        let item_count = items.nodes.len();
        let scale = schema.get_time_scale().unwrap_or_default();
        let reported_times = match &self.times {
            Some(argument) => {
                let (times, reported) = argument.convert_to_scale(scale)?;
                if times.len() != item_count {
                    return Err(Error::BadRequest(format!(
                        "each of the {item_count} seeds or links needs a time, but {} times were passed",
                        times.len()
                    )));
                }
                items.times = times;
                Some(reported)
            }
            None => (!items.times.is_empty()).then(|| ReportedTimes::new(&items.times, scale)),
        };
        if self.disjoint {
            items.times.resize(item_count, Time::UNLIMITED);
        }
        // As in PyG, a mask's input ids are the indices of its set entries.
        let input_ids = match &self.nodes {
            Some((_, NodeSelection::Mask { mask })) => find_nonzero_indices(mask),
            _ => (0..item_count as i64).collect(),
        };
        let exclusion = if self.excludes { EdgeExclusion::Step } else { EdgeExclusion::None };
        let negative_sampling =
            edge_type.filter(|_| self.nodes.is_none()).map(|edge_type| NegativeSamplingOptions {
                exclusion,
                ..NegativeSamplingOptions::from_options(options, edge_type)
            });
        let visible = self.get_visible_splits(split)?;
        let target_filter = (negative_sampling.is_some()
            || visible != TargetEdgeFilter::ALL_SPLITS)
            .then(|| TargetEdgeFilter {
                edge_type,
                visible_splits: visible,
                hashed_split: self.edge_split.map(SplitThresholds::from_fractions),
            });
        let storage_key = negative_sampling
            .map_or(StorageKey::Nodes(graph.node_type()), |negative_sampling| {
                StorageKey::Edges(negative_sampling.edge_type)
            });
        let seed_metadata = SeedMetadata { storage_key, times: reported_times };
        Ok(ResolvedSeeds {
            graph,
            items,
            input_ids,
            negative_sampling,
            target_filter,
            seed_metadata,
        })
    }

    /// Returns the split whose links are predicted. Fails if an argument names a split but
    /// `edge_type` has none. Without `edge_type`, it fails if no type has one.
    fn get_split(&self, schema: &Schema, edge_type: Option<EdgeTypeId>) -> Result<Option<Split>> {
        let is_stored =
            |type_id: EdgeTypeId| schema.edge_types[type_id].find_column(Role::Split).is_some();
        let has_split = self.edge_split.is_some()
            || edge_type.map_or_else(|| schema.edge_type_ids().any(is_stored), is_stored);
        let requested_split = self.split.as_deref().map(parse_split).transpose()?;
        let hides_splits = self.get_visible_splits(None)? != TargetEdgeFilter::ALL_SPLITS;
        if !has_split && (requested_split.is_some() || hides_splits) {
            return Err(Error::BadRequest(
                "the edges have no train, valid and test splits\n  help: pass edge_split=[0.85, 0.05, 0.1] to bpb_gnn.open or to bpb_gnn.ingest".into(),
            ));
        }
        Ok(requested_split.or((has_split && self.nodes.is_none()).then_some(Split::Train)))
    }

    /// Returns the bit set of visible splits, by default those that are visible when predicting
    /// `split`.
    fn get_visible_splits(&self, split: Option<Split>) -> Result<u8> {
        match self.visible.as_deref() {
            None => {
                Ok(split.map_or(TargetEdgeFilter::ALL_SPLITS, TargetEdgeFilter::get_visible_splits))
            }
            Some(name) => TargetEdgeFilter::parse_visible_splits(name)
                .map_err(|cause| Error::BadRequest(format!("visible_edges: {cause}"))),
        }
    }

    fn list_links(
        &self,
        state: &GraphState,
        options: &BatchOptions,
        edge_type: EdgeTypeId,
        split: Option<Split>,
    ) -> Result<ItemSet> {
        let edges = &state.graph.schema().edge_types[edge_type];
        match &self.pairs {
            Some((sources, destinations)) => Ok(ItemSet {
                sources: state.with_node_type(edges.source).select_nodes(sources)?,
                nodes: state.with_node_type(edges.destination).select_nodes(destinations)?,
                times: Vec::new(),
            }),
            None => {
                let thresholds = self
                    .edge_split
                    .map_or(SplitThresholds::DEFAULT, SplitThresholds::from_fractions);
                state.graph.list_links(edge_type, split, thresholds, options.uses_times())
            }
        }
    }
}

impl SeedMetadata {
    /// Returns `edge_label_index` for links, positives first, and the times of the pairs or seeds.
    pub fn create_arrays(
        &self,
        supervision: &Supervision,
    ) -> impl Iterator<Item = (StorageKey, &'static str, Array)> {
        let is_link_task = matches!(self.storage_key, StorageKey::Edges(_));
        let pairs = &supervision.pairs;
        let label_index = is_link_task.then(|| {
            let endpoints = Vec::from_iter(
                (0..2).flat_map(|side| pairs.iter().map(move |pair| i64::from(pair[side]))),
            );
            (
                "edge_label_index",
                Array::from_owner(endpoints, |endpoints| endpoints, vec![2, pairs.len()]),
            )
        });
        let (name, example_indices) = if is_link_task {
            ("edge_label_time", &supervision.pair_example_indices)
        } else {
            ("seed_time", &supervision.seed_example_indices)
        };
        let indices = example_indices
            .iter()
            .map(|&example_index| supervision.input_indices[example_index as usize]);
        let times = self.times.as_ref().map(|times| (name, times.gather_times(indices)));
        label_index
            .into_iter()
            .chain(times)
            .map(move |(name, array)| (self.storage_key, name, array))
    }
}
