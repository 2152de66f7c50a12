//! Summarizes a dataset's schema and statistics.

use std::collections::BTreeMap;
use std::fmt;

use bpb_format::Manifest;
use bpb_wire::{Column, InputColumn, NodeTypeId, Role, Split, StoreStats};
use bytesize::ByteSize;
use serde::Serialize;

use crate::partition::StoreGroups;

/// The text output abbreviates a longer list of feature names; JSON has them all.
const MAX_PRINTED_FEATURES: usize = 64;

/// The sizes, columns and degree distribution of a dataset, and optionally its placement.
#[derive(Debug, Serialize)]
pub struct Overview {
    #[serde(rename = "identity")]
    dataset_id: String,
    #[serde(rename = "nodes")]
    node_count: u64,
    #[serde(rename = "edges")]
    edge_count: u64,
    /// The number of features per node, or 0 if there are none.
    feature_width: usize,
    /// The number of classes, or 0 if the labels are not classes.
    #[serde(rename = "classes")]
    class_count: u32,
    #[serde(rename = "pieces")]
    partition_count: usize,
    bytes: u64,
    splits: BTreeMap<&'static str, u64>,
    columns: Vec<ColumnSummary>,
    node_types: Vec<TypeSummary>,
    edge_types: Vec<TypeSummary>,
    max_degree: u64,
    /// The histogram of in-degrees.
    degrees: Vec<DegreeBucket>,
    notes: BTreeMap<String, String>,
    #[serde(flatten)]
    placement: Option<Placement>,
    /// Each store's statistics, or `None` for a store that is unreachable.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "live")]
    live_stats: Vec<Option<StoreStats>>,
}

#[derive(Debug, Serialize)]
struct ColumnSummary {
    name: String,
    dtype: String,
    width: usize,
    /// The named input columns of the features, in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    inputs: Vec<InputColumn>,
}

#[derive(Debug, Serialize)]
struct TypeSummary {
    name: String,
    count: u64,
    columns: Vec<ColumnSummary>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reverse: Option<String>,
}

fn summarize_columns(columns: &[Column]) -> Vec<ColumnSummary> {
    let summary = |column: &Column| ColumnSummary {
        name: column.name.clone(),
        dtype: column.dtype.name(),
        width: column.width,
        inputs: column.inputs.clone(),
    };
    columns.iter().map(summary).collect()
}

fn format_columns(columns: &[ColumnSummary]) -> impl Iterator<Item = String> {
    columns.iter().map(|column| format!("{} {}[{}]", column.name, column.dtype, column.width))
}

/// Lists the feature names among `columns`, with a vector's width in brackets.
fn list_feature_names(columns: &[ColumnSummary]) -> Vec<String> {
    let describe = |input: &InputColumn| match (&input.name[..], input.width) {
        ("", width) => format!("({width} unnamed)"),
        (name, 1) => name.to_owned(),
        (name, width) => format!("{name}[{width}]"),
    };
    let mut names = Vec::from_iter(columns.iter().flat_map(|column| &column.inputs).map(describe));
    if names.len() > MAX_PRINTED_FEATURES {
        let omitted = MAX_PRINTED_FEATURES / 2..names.len() - MAX_PRINTED_FEATURES / 4;
        names.splice(omitted.clone(), [format!("... {} more ...", omitted.len())]);
    }
    names
}

#[derive(Debug, Serialize)]
struct DegreeBucket {
    from: u64,
    to: u64,
    nodes: u64,
}

#[derive(Debug, Serialize)]
struct Placement {
    edge_cut: f64,
    imbalance: f64,
    stores: Vec<StoreSummary>,
}

#[derive(Debug, Serialize)]
struct StoreSummary {
    #[serde(rename = "pieces")]
    partition_count: usize,
    bytes: u64,
    nodes: u64,
    edges: u64,
    seeds: u64,
    edge_cut: f64,
}

impl Overview {
    /// Adds the statistics of running stores, indexed by store id.
    pub fn with_live_stats(self, live_stats: Vec<Option<StoreStats>>) -> Self {
        Self { live_stats, ..self }
    }

    /// Summarizes `manifest`, and the placement `groups` if given. Totals cover every type. The
    /// other fields describe the first node type with labels, and the first edge type.
    pub fn new(manifest: &Manifest, groups: Option<&StoreGroups>) -> Self {
        let schema = manifest.schema();
        let nodes = schema
            .node_types
            .iter()
            .find(|nodes| nodes.find_column(Role::Label).is_some())
            .unwrap_or(&schema.node_types[NodeTypeId::FIRST]);
        let edges = schema.edge_types.first();
        let format_edge_type = |edge_type| schema.get_canonical_edge_type(edge_type).join(":");
        let create_bucket = |(bits, &nodes): (usize, &u64)| {
            let to = (1u64 << bits.min(63)) - 1;
            DegreeBucket { from: to.div_ceil(2), to, nodes }
        };
        let store = |groups: &StoreGroups, store: usize| {
            let sum = |count: &dyn Fn(usize) -> u64| {
                groups.partitions[store].iter().copied().map(count).sum()
            };
            StoreSummary {
                partition_count: groups.partitions[store].len(),
                bytes: sum(&|partition| manifest.partition_bytes(partition)),
                nodes: sum(&|partition| schema.partition_node_count(partition)),
                edges: groups.edge_counts[store],
                seeds: sum(&|partition| {
                    nodes.partition_split_counts[partition][Split::Train.index()]
                }),
                edge_cut: groups.cut_edge_counts[store] as f64
                    / groups.edge_counts[store].max(1) as f64,
            }
        };
        Self {
            dataset_id: manifest.content_hash().to_owned(),
            node_count: schema.node_count(),
            edge_count: schema.edge_count(),
            feature_width: nodes.find_column(Role::Features).map_or(0, |column| column.width),
            class_count: nodes
                .find_column(Role::Label)
                .and_then(|column| column.classes.as_ref())
                .map_or(0, |classes| classes.count),
            partition_count: schema.partition_count,
            bytes: (0..schema.partition_count)
                .map(|partition| manifest.partition_bytes(partition))
                .sum(),
            splits: Split::ALL
                .into_iter()
                .map(|split| (split.name(), nodes.split_count(split)))
                .collect(),
            columns: summarize_columns(&nodes.columns),
            node_types: schema
                .node_types
                .iter()
                .map(|nodes| TypeSummary {
                    name: nodes.name.clone(),
                    count: nodes.node_count(),
                    columns: summarize_columns(&nodes.columns),
                    reverse: None,
                })
                .collect(),
            edge_types: schema
                .iter_edge_types()
                .map(|(index, edges)| TypeSummary {
                    name: format_edge_type(index),
                    count: edges.edge_count(),
                    columns: summarize_columns(&edges.columns),
                    reverse: edges.reverse.map(format_edge_type),
                })
                .collect(),
            max_degree: edges.map_or(0, |edges| edges.max_degree),
            degrees: edges
                .iter()
                .flat_map(|edges| edges.degree_histogram.iter().enumerate().map(create_bucket))
                .filter(|bucket| bucket.nodes > 0)
                .collect(),
            notes: manifest.notes().clone(),
            live_stats: Vec::new(),
            placement: groups.map(|groups| Placement {
                edge_cut: groups.compute_edge_cut(),
                imbalance: groups.compute_imbalance(),
                stores: (0..groups.partitions.len()).map(|index| store(groups, index)).collect(),
            }),
        }
    }
}

impl fmt::Display for Overview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} nodes, {} edges, {} in {} partitions",
            self.node_count,
            self.edge_count,
            ByteSize(self.bytes),
            self.partition_count
        )?;
        let mut write_line = |topic: &str, parts: Vec<String>| {
            write!(f, "\n{:<15} {}", format!("{topic}:"), parts.join(", "))
        };
        let is_heterogeneous = self.node_types.len() > 1 || self.edge_types.len() > 1;
        if is_heterogeneous {
            for TypeSummary { name, count, columns, .. } in
                self.node_types.iter().chain(&self.edge_types)
            {
                write_line(
                    name,
                    [count.to_string()].into_iter().chain(format_columns(columns)).collect(),
                )?;
            }
        } else {
            write_line("columns", format_columns(&self.columns).collect())?;
            self.edge_types.iter().filter(|edges| edges.columns.len() > 1).try_for_each(
                |edges| write_line("edge columns", format_columns(&edges.columns).collect()),
            )?;
        }
        for TypeSummary { name, columns, .. } in &self.node_types {
            let names = list_feature_names(columns);
            if !names.is_empty() {
                write_line(
                    &if is_heterogeneous { format!("{name} features") } else { "features".into() },
                    names,
                )?;
            }
        }
        write_line("classes", vec![self.class_count.to_string()])?;
        write_line(
            "splits",
            Split::ALL
                .map(|split| format!("{} {}", self.splits[split.name()], split.name()))
                .into(),
        )?;
        for (topic, note) in &self.notes {
            write_line(topic, vec![note.clone()])?;
        }
        if !is_heterogeneous {
            write!(f, "\n\n{:>19} {:>12}", "incoming edges", "nodes")?;
        }
        for DegreeBucket { from, to, nodes } in self.degrees.iter().filter(|_| !is_heterogeneous) {
            let to = to.min(&self.max_degree);
            write!(
                f,
                "\n{:>19} {nodes:>12}",
                if from == to { from.to_string() } else { format!("{from} to {to}") }
            )?;
        }
        let Some(Placement { edge_cut, imbalance, stores }) = &self.placement else {
            return Ok(());
        };
        write!(f, "\n\nstore pieces      bytes        nodes        edges      seeds    cut")?;
        for (id, StoreSummary { partition_count, bytes, nodes, edges, seeds, edge_cut }) in
            stores.iter().enumerate()
        {
            let bytes = ByteSize(*bytes).to_string();
            let cut = 100.0 * edge_cut;
            write!(
                f,
                "\n{id:>5} {partition_count:>6} {bytes:>10} {nodes:>12} {edges:>12} {seeds:>10} {cut:>5.1}%"
            )?;
        }
        write!(f, "\nedge cut {:.2}%, imbalance {imbalance:.3}", 100.0 * edge_cut)?;
        self.live_stats.iter().enumerate().try_for_each(|(id, stats)| match stats {
            Some(stats) => write!(f, "\n\nstore {id}: {stats}"),
            None => write!(f, "\n\nstore {id}: no answer"),
        })
    }
}
