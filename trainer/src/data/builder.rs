//! Converts a batch into a model's input.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Result;
use bpb_client::{Batch, Graph};
use bpb_engine::Workload;
use bpb_wire::{ColumnId, EdgeTypeId, Extent, MemoryFootprint, NodeId, NodeTypeId, Role, Schema};

use super::{Features, Labels, STRUCTURAL_WIDTH, compute_structural_features};
use crate::model::{AdjacencyBuilder, Architecture, DropoutConfig, Model, ModelInput};
use crate::ops::Adjacency;
use crate::ops::layout::get_row_bytes;

/// The origin of the degrees that GCN and structural features read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DegreeSource {
    /// The dataset's degree column, for a node task on a homogeneous graph.
    Stored,
    /// The edges in the batch. Stored degrees would reveal held-out and later edges.
    Batch,
}

/// Selects the columns that a model's batches carry, and converts those batches.
pub struct InputBuilder {
    graph: Graph,
    /// The labels if there are any, the stored degrees if they are read, and the features.
    columns: Vec<(ColumnId, Extent)>,
    /// For each node type that has features: those, and their index in `columns`.
    features: Vec<Option<(Features, usize)>>,
    needs_degrees: bool,
    /// The index of the stored degrees in `columns`.
    degree_column: Option<usize>,
}

impl InputBuilder {
    /// Returns the columns that the store should plan its caches for, before the graph is open.
    pub fn list_roles(architecture: Architecture) -> Vec<(Role, Extent)> {
        let degrees = architecture
            .needs_degrees()
            .then_some((Role::Degree(EdgeTypeId::FIRST), Extent::AllNodes));
        Workload::DEFAULT_COLUMNS.into_iter().chain(degrees).collect()
    }

    /// Creates a builder for batches of `graph`. With `labels`, the batches carry their seeds'.
    pub fn new(
        graph: &Graph,
        architecture: Architecture,
        degree_source: DegreeSource,
        labels: Option<&Labels>,
    ) -> Result<Self> {
        let node_types = graph.schema().node_type_ids();
        let features = Vec::from_iter(node_types.map(|node_type| Features::find(graph, node_type)));
        let needs_degrees = architecture.needs_degrees() || features.iter().any(Option::is_none);
        let mut columns = Vec::from_iter(labels.map(|labels| (labels.column_id, Extent::Seeds)));
        let mut add_column = |column_id| {
            columns.push((column_id, Extent::AllNodes));
            columns.len() - 1
        };
        let degree_column = match degree_source {
            DegreeSource::Stored if needs_degrees => {
                Some(add_column(graph.column(Role::Degree(EdgeTypeId::FIRST))?.0))
            }
            _ => None,
        };
        let features = Vec::from_iter(features.into_iter().map(|features| {
            let column_index = add_column(features.as_ref()?.column_id);
            Some((features?, column_index))
        }));
        Ok(Self { graph: graph.clone(), columns, features, needs_degrees, degree_column })
    }

    /// Returns the graph.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Returns the columns that batches must have.
    pub fn columns(&self) -> &[(ColumnId, Extent)] {
        &self.columns
    }

    /// Returns whether the model reads degrees that are counted in the batch. It must then be
    /// trained on layered batches: in others, a node's count depends on the other seeds.
    pub fn counts_degrees(&self) -> bool {
        self.needs_degrees && self.degree_column.is_none()
    }

    /// Returns the memory of a step of `model`, including the conversion of its batch.
    pub fn estimate_footprint(&self, model: &Model, input_dropout: f64) -> MemoryFootprint {
        let copy_bytes = self.features.iter().map(|features| match features {
            Some((features, _)) => features.get_copy_bytes(input_dropout),
            None => get_row_bytes(STRUCTURAL_WIDTH),
        });
        let degree_bytes = get_row_bytes(self.counts_degrees().into());
        model.estimate_footprint(copy_bytes.max().unwrap_or(0) + degree_bytes)
    }

    /// Returns the decoded labels of the seeds of `batch`. `labels` were given to [`Self::new`].
    pub fn decode_labels(&self, labels: &Labels, batch: &Batch) -> Vec<f32> {
        labels.decode(batch.column(0))
    }

    /// Returns the input of `model` for `batch`, after input dropout.
    pub fn build_input(
        &self,
        model: &Model,
        batch: Batch,
        dropout: DropoutConfig,
    ) -> Result<ModelInput> {
        let batch = Arc::new(batch);
        let schema = self.graph.schema();
        let mut degrees = Vec::<Cow<'_, [f32]>>::new();
        let mut features = Vec::new();
        let mut target_ids = Vec::new();
        for (node_type, stored) in NodeTypeId::enumerate(&self.features) {
            let nodes = batch.get_nodes(node_type);
            degrees.push(match self.degree_column {
                Some(column_index) => batch.column(column_index).into(),
                None if stored.is_none() || model.config.architecture.needs_degrees() => {
                    count_degrees(schema, &batch, node_type).into()
                }
                None => Cow::default(),
            });
            features.push(match stored {
                _ if nodes.is_empty() => None,
                Some((stored, column_index)) => Some(stored.convert_batch(
                    &batch,
                    *column_index,
                    dropout.for_input(),
                    &*model.backend,
                )?),
                None => Some(compute_structural_features(
                    &degrees[node_type],
                    nodes,
                    dropout.for_input(),
                    model.backend.device(),
                )?),
            });
            target_ids.push(
                nodes[..batch.shape().count_expanded_nodes(node_type, batch.shape().hop_count())]
                    .to_vec(),
            );
        }
        let seeds = if model.is_homogeneous() { batch.seeds() } else { &[] };
        let adjacencies = schema.iter_edge_types().map(|(index, edge_type)| {
            let builder = AdjacencyBuilder::new(
                model,
                &degrees[edge_type.source],
                &degrees[edge_type.destination],
            );
            build_batch_adjacency(
                builder,
                seeds,
                batch.get_offsets(index),
                batch.get_sources(index),
            )
        });
        Ok(ModelInput {
            shape: batch.shape().clone(),
            features,
            adjacencies: adjacencies.collect(),
            target_ids,
        })
    }
}

/// Returns the number of edges in `batch` from other nodes to each node of `node_type`.
fn count_degrees(schema: &Schema, batch: &Batch, node_type: NodeTypeId) -> Vec<f32> {
    let mut degrees = vec![0.0; batch.get_nodes(node_type).len()];
    for edge_type in schema.incoming_edge_types(node_type) {
        let sources = batch.get_sources(edge_type);
        let may_have_loops = schema.edge_types[edge_type].source == node_type;
        for ((target, offsets), degree) in
            (0..).zip(batch.get_offsets(edge_type).windows(2)).zip(&mut degrees)
        {
            let sources = sources[offsets[0] as usize..offsets[1] as usize].iter();
            *degree +=
                sources.filter(|&&source| !may_have_loops || source != target).count() as f32;
        }
    }
    degrees
}

/// Returns the normalized adjacency of a batch's CSR arrays `offsets` and `sources`. `seeds` are
/// the first nodes of a homogeneous batch, and empty otherwise.
pub(crate) fn build_batch_adjacency(
    builder: AdjacencyBuilder<'_>,
    seeds: &[NodeId],
    offsets: &[u32],
    sources: &[u32],
) -> Arc<Adjacency> {
    let mut adjacency = Adjacency::with_capacity(offsets.len(), sources.len() + offsets.len());
    for (row, offsets) in offsets.windows(2).enumerate() {
        let sources = &sources[offsets[0] as usize..offsets[1] as usize];
        // The self-loop of a repeated seed starts from that seed's first row.
        let loop_source = seeds.get(row).and_then(|seed| {
            sources.iter().find(|&&source| seeds.get(source as usize) == Some(seed))
        });
        builder.push_row(&mut adjacency, loop_source.copied().unwrap_or(row as u32), sources);
    }
    Arc::new(adjacency)
}
