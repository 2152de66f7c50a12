//! The nodes or pairs to predict for, and the file that receives their outputs.
#![allow(unsafe_code)]

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use bpb_client::{BatchOptions, Graph, ItemSet, TemporalStrategy};
use bpb_tabular::write::{Field, FieldType, FieldValues, Format};
use bpb_wire::{EdgeTypeId, NodeId, NodeTypeId, Split, TargetEdgeFilter};
use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use tch::Tensor;

use super::export::{self, ExportWriter};
use super::presentation::NodeColumns;
use super::{OutputKind, PredictConfig};
use crate::distributed::ProcessGroup;
use crate::model::Target;
use crate::run::ModelMetadata;
use crate::torch::{copy_elements, get_elements};

/// The rows of the output, in order. Only rank 0 reads the lists; other ranks' are empty.
pub enum Request {
    Nodes {
        node_type: NodeTypeId,
        nodes: Vec<NodeId>,
        /// Whether they are all nodes of the type.
        is_complete: bool,
        /// For a link model: the filter that hides held-out pairs.
        link_filter: Option<TargetEdgeFilter>,
    },
    Pairs {
        edge_type: EdgeTypeId,
        pairs: ItemSet,
        link_filter: TargetEdgeFilter,
    },
}

/// Returns rank 0's `values` on every rank.
pub fn broadcast_values<T: Pod>(group: &ProcessGroup, values: &[T]) -> Result<Vec<T>> {
    Ok(pod_collect_to_vec(&group.broadcast(|| Ok(cast_slice(values).into()))?))
}

impl Request {
    /// `sampling` has the batch options of a heterogeneous or link model.
    pub fn read(
        config: &PredictConfig,
        group: &ProcessGroup,
        graph: &Graph,
        sampling: Option<&BatchOptions>,
        format: Format,
    ) -> Result<Self> {
        let linked_type = sampling
            .map(|options| options.task_options.find_target_edge_type(graph.schema()))
            .transpose()?
            .flatten();
        if let Some((edge_type, options)) = linked_type.zip(sampling)
            && config.output_kind != OutputKind::Embeddings
        {
            ensure!(format != Format::Npy, "pairs are written as .csv or .parquet");
            return Self::read_pairs(config, group, graph, options, edge_type);
        }
        let graph = &match sampling {
            Some(options) => graph
                .select_seed_type(config.node_type.as_deref().or(options.node_type.as_deref()))?,
            None => graph.clone(),
        };
        let nodes = match (&config.nodes_path, config.get_split()) {
            _ if !group.is_leader() => Vec::new(),
            (Some(path), _) => export::read_listed_nodes(graph, path)?,
            (_, Some(split)) => export::sort_by_user_id(graph, graph.split(split)?)?,
            _ => export::sort_by_user_id(graph, graph.get_id_range().map(NodeId).collect())?,
        };
        ensure!(
            !group.is_leader() || !nodes.is_empty(),
            "there are no nodes to predict for: the list or the split is empty"
        );
        Ok(Self::Nodes {
            node_type: graph.node_type(),
            nodes,
            is_complete: config.nodes_path.is_none() && config.split_name.is_none(),
            link_filter: linked_type.map(|edge_type| {
                config.choose_link_filter(TargetEdgeFilter::for_prediction(edge_type, Split::Train))
            }),
        })
    }

    fn read_pairs(
        config: &PredictConfig,
        group: &ProcessGroup,
        graph: &Graph,
        options: &BatchOptions,
        edge_type: EdgeTypeId,
    ) -> Result<Self> {
        let default_filter = match (&config.pairs_path, config.get_split()) {
            (Some(_), _) => TargetEdgeFilter::unrestricted(edge_type),
            (_, Some(split)) => TargetEdgeFilter::for_prediction(edge_type, split),
            _ => bail!(
                "this model predicts links\n  help: pass --pairs FILE, --split NAME or --embeddings"
            ),
        };
        let mut pairs = match &config.pairs_path {
            _ if !group.is_leader() => ItemSet::default(),
            Some(path) => {
                export::read_listed_pairs(&select_endpoint_types(graph, edge_type), path)?
            }
            None => graph.list_default_links(edge_type, config.get_split())?,
        };
        ensure!(
            !group.is_leader() || !pairs.nodes.is_empty(),
            "there are no pairs to predict for: the list or the split is empty"
        );
        if options.temporal == TemporalStrategy::Off {
            pairs.times.clear();
        }
        Ok(Self::Pairs { edge_type, pairs, link_filter: config.choose_link_filter(default_filter) })
    }

    /// Returns the number of nodes or pairs.
    pub fn len(&self) -> usize {
        match self {
            Self::Nodes { nodes, .. } => nodes.len(),
            Self::Pairs { pairs, .. } => pairs.nodes.len(),
        }
    }

    /// Returns the node type of the output's first column.
    pub fn get_id_type(&self, graph: &Graph) -> NodeTypeId {
        match *self {
            Self::Nodes { node_type, .. } => node_type,
            Self::Pairs { edge_type, .. } => graph.schema().edge_types[edge_type].source,
        }
    }

    /// Returns the filter that hides pairs from a link model.
    pub fn get_link_filter(&self) -> Option<TargetEdgeFilter> {
        match *self {
            Self::Nodes { link_filter, .. } => link_filter,
            Self::Pairs { link_filter, .. } => Some(link_filter),
        }
    }
}

/// Returns `graph` with the source type of `edge_type` selected, and with its destination type.
fn select_endpoint_types(graph: &Graph, edge_type: EdgeTypeId) -> [Graph; 2] {
    let edges = &graph.schema().edge_types[edge_type];
    [edges.source, edges.destination].map(|node_type| graph.with_node_type(node_type))
}

enum Columns<'a> {
    Nodes(NodeColumns<'a>),
    /// With the destinations that have not been written.
    Pairs(&'a [NodeId]),
}

/// Writes the model's outputs for a [`Request`], in its order.
pub struct OutputWriter<'a> {
    graph: &'a Graph,
    export: ExportWriter<'a>,
    columns: Columns<'a>,
    /// What converts logits to scores, unless the raw outputs are written.
    target: Option<&'a Target>,
}

impl<'a> OutputWriter<'a> {
    /// Creates a temporary file beside the output path. `graph` has selected the type that
    /// [`Request::get_id_type`] returns.
    pub fn create(
        config: &PredictConfig,
        graph: &'a Graph,
        metadata: &'a ModelMetadata,
        request: &'a Request,
        format: Format,
    ) -> Result<Self> {
        let is_raw = matches!(config.output_kind, OutputKind::Logits | OutputKind::Embeddings);
        let (export, columns) = match request {
            Request::Nodes { nodes, .. } => {
                let columns =
                    NodeColumns::new(config.output_kind, &metadata.target, format, metadata.config);
                let export = ExportWriter::create(
                    &config.output_path,
                    graph,
                    "id",
                    nodes,
                    columns.list_fields(),
                )?;
                (export, Columns::Nodes(columns))
            }
            Request::Pairs { edge_type, pairs, .. } => {
                let [_, destination_graph] = select_endpoint_types(graph, *edge_type);
                let fields = vec![
                    Field::new("target", export::get_id_type(&destination_graph)?),
                    Field::new(if is_raw { "logit" } else { "score" }, FieldType::Floats(1)),
                ];
                let export = ExportWriter::create(
                    &config.output_path,
                    graph,
                    "source",
                    &pairs.sources,
                    fields,
                )?;
                (export, Columns::Pairs(&pairs.nodes))
            }
        };
        Ok(Self { graph, export, columns, target: (!is_raw).then_some(&metadata.target) })
    }

    /// Returns the directory of the output.
    pub fn get_directory(&self) -> &Path {
        self.export.get_directory()
    }

    /// Writes the next rows: the model's `[nodes, width]` outputs, or the logit of each pair.
    pub fn write_outputs(&mut self, outputs: Tensor) -> Result<()> {
        let row_count = outputs.size()[0] as usize;
        let outputs = match self.target {
            Some(target) => target.compute_scores(&outputs)?,
            None => outputs,
        };
        let values = match &mut self.columns {
            Columns::Nodes(columns) => {
                // SAFETY: the conversion runs no tensor operation.
                columns.convert_rows(unsafe { get_elements(&outputs) })
            }
            Columns::Pairs(remaining) => {
                let destinations =
                    remaining.split_off(..row_count).expect("each pair has one score");
                vec![
                    export::read_id_values(self.graph, destinations)?,
                    FieldValues::Floats(copy_elements(&outputs)),
                ]
            }
        };
        self.export.write_rows(row_count, values)
    }

    /// Moves the complete files to their paths, and returns those.
    pub fn finish(self) -> Result<Vec<PathBuf>> {
        self.export.finish()
    }
}
