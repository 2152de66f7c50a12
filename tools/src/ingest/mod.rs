//! Converts input files into a dataset: reads the graph, partitions it, and writes the partitions.

mod columns;
mod features;
mod ids;
mod labels;
mod link_splits;
mod pair_join;
mod relation;
mod relations;
mod reverse_edges;
mod topology;

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use bpb_format::{Dataset, DatasetWriter};
use bpb_wire::{Column, Dtype, EdgeTypeId, NodeType, NodeTypeId, Role, Schema, Split};
use bytesize::ByteSize;
use fixedbitset::FixedBitSet;
use serde::Deserialize;

use columns::ColumnWriter;
use features::FeatureWriter;
pub use features::{FeatureDtype, Normalization};
use ids::{write_ids, write_input_indices};
use labels::write_labels;
use relation::Relation;

use crate::input::{
    Budget, EdgeInput, EdgeStats, GraphInput, GraphSize, IngestResources, NodeInput, Notes,
};
use crate::output_directory::{check_inputs_outside_staging, check_no_foreign_files};
use crate::partition::{self, NodeOrdering};
use crate::read::{FeatureConversions, InputOptions, read_input};
use crate::spill::Workspace;

/// The location and storage format of a dataset, and the resources for writing it.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct OutputOptions {
    /// The dataset's output directory.
    #[serde(rename = "out")]
    pub directory: PathBuf,
    /// Replace the dataset in `directory`, once the new one is complete.
    #[serde(default)]
    pub overwrite: bool,
    /// Normalize each node's feature vector.
    pub normalize: Option<Normalization>,
    /// The data type of features on disk, in memory and on the network. Default: f32.
    pub dtype: Option<FeatureDtype>,
    /// The number of partitions. Default: 64; fewer for a very small graph, more for a very large
    /// one.
    #[serde(rename = "pieces")]
    pub partition_count: Option<u16>,
    /// The memory limit, such as 4GiB. Default: three quarters of the available memory.
    pub memory: Option<ByteSize>,
    /// The maximum number of threads. Default: one per core.
    pub threads: Option<u16>,
}

/// Reads the files of `input` and writes them as a dataset.
pub fn ingest_dataset(input: &InputOptions, output: &OutputOptions) -> Result<Dataset> {
    let input_paths = input.list_path_groups().into_iter().flatten().chain(&input.from);
    check_inputs_outside_staging(&output.directory, input_paths)?;
    let conversions = FeatureConversions {
        has_dtype: output.dtype.is_some(),
        has_normalization: output.normalize.is_some(),
    };
    build_dataset(output, |resources| read_input(input, conversions, resources))
}

/// Writes the graph that `read_graph` returns as a dataset, within the limits of `output`.
pub(crate) fn build_dataset(
    output: &OutputOptions,
    read_graph: impl FnOnce(IngestResources<'_>) -> Result<GraphInput> + Send,
) -> Result<Dataset> {
    check_no_foreign_files(&output.directory)?;
    let budget = Budget::new(output.memory, output.threads);
    budget.check_size(GraphSize::default())?;
    let writer = DatasetWriter::create(&output.directory, output.overwrite)?;
    let resources = IngestResources { scratch_directory: writer.scratch_directory(), budget };
    let create_pool =
        |thread_count| rayon::ThreadPoolBuilder::new().num_threads(thread_count).build();

    // Each stage uses as many threads as the remaining memory budget allows.
    let GraphInput { nodes, edges, mut notes } =
        create_pool(budget.get_reader_thread_count())?.install(|| read_graph(resources))?;
    let node_counts = Vec::from_iter(nodes.iter().map(|nodes| nodes.ids.len()));
    if let Some(empty) = nodes.iter().find(|nodes| nodes.ids.len() == 0) {
        bail!(
            "the graph has no nodes{}",
            if nodes.len() > 1 { format!(" of type {:?}", empty.name) } else { String::new() }
        );
    }
    let node_count = node_counts.iter().sum::<usize>() as u64;
    let feature_bytes = nodes.iter().map(|nodes| {
        nodes.features.as_ref().map_or(0, |rows| 4 * (rows.width() * nodes.ids.len()) as u64)
    });
    // Each additional edge type, and its reverse, holds degree arrays for both endpoint types.
    let degree_bytes = edges
        .iter()
        .skip(usize::from(nodes.len() == 1))
        .flat_map(|(edges, _)| edges.endpoint_types)
        .map(|node_type| 12 * node_counts[node_type] as u64);
    let size = GraphSize {
        node_count,
        row_bytes: feature_bytes.sum::<u64>().div_ceil(node_count),
        edge_bytes: edges
            .iter()
            .map(|(edges, _)| {
                4 * edges.attributes.create_layout(edges.split.is_some()).row_width() as u64
            })
            .max()
            .unwrap_or(0),
        reader_bytes: nodes
            .iter()
            .map(|nodes| nodes.ids.memory_bytes() + nodes.extra_label_bytes)
            .chain(degree_bytes)
            .sum(),
        ..GraphSize::default()
    };
    let check_size = |edges: usize, max_degree| {
        let size = GraphSize { edge_count: edges as u64, max_degree, ..size };
        // The edge spool is already on disk, so its bytes are subtracted.
        budget
            .check_size(size)
            .and_then(|()| resources.check_disk(size.estimate_disk_bytes() - 8 * size.edge_count))
            .map(|()| size)
    };
    let plan_stage = |relations: &[Relation]| {
        let edges = relations.iter().map(|relation| relation.edges.len()).sum();
        let size = check_size(
            edges,
            relations.iter().map(|relation| relation.stats.compute_max_degree()).max().unwrap_or(0),
        )?;
        let (thread_count, chunk_bytes) = budget.allocate_chunks(size);
        anyhow::Ok((
            size,
            create_pool(thread_count)?,
            Workspace { scratch_directory: writer.scratch_directory(), chunk_bytes },
        ))
    };

    check_size(edges.iter().map(|(_, list)| list.len()).sum(), 0)?;
    let create_relation = |(edges, list): (EdgeInput, _)| {
        Ok((Relation::new(edges.name.clone(), edges.endpoint_types, list, &node_counts)?, edges))
    };
    let (mut relations, edge_inputs): (Vec<_>, Vec<_>) =
        create_pool(budget.get_reader_thread_count())?
            .install(|| edges.into_iter().map(create_relation).collect::<Result<_>>())?;
    let (_, thread_pool, workspace) = plan_stage(&relations)?;
    thread_pool.install(|| {
        relations::finalize_relations(
            &mut relations,
            edge_inputs,
            &node_counts,
            &mut notes,
            workspace,
        )
    })?;
    let (size, thread_pool, workspace) = plan_stage(&relations)?;
    let schema = thread_pool.install(|| {
        write_dataset(&writer, nodes, relations, size, output, &mut notes, workspace)
    })?;
    Ok(writer.publish(schema, notes)?)
}

fn choose_partition_count(size: GraphSize) -> usize {
    let bytes = size.node_count * size.row_bytes + size.edge_count * 8;
    let by_bytes = (bytes >> 30).next_power_of_two().clamp(64, 256);
    by_bytes.min((size.node_count / 16).next_power_of_two()) as usize
}

/// Partitions the nodes of all types together, and returns the ordering of each node type.
fn compute_orderings(
    nodes: &mut [NodeInput],
    relations: &[Relation],
    partition_count: usize,
    workspace: Workspace<'_>,
) -> Result<Vec<NodeOrdering>> {
    let type_offsets = Vec::from_iter(
        (0..=nodes.len()).map(|types| nodes[..types].iter().map(|nodes| nodes.ids.len()).sum()),
    );
    let assignments = Vec::from_iter(nodes.iter_mut().filter_map(|nodes| nodes.assignment.take()));
    ensure!(
        assignments.is_empty() || assignments.len() == nodes.len(),
        "a partition assignment is needed for every node type, or for none"
    );
    let partition_count =
        assignments.iter().flatten().max().map_or(partition_count, |&last| last as usize + 1);
    let mut is_training = FixedBitSet::with_capacity(type_offsets[nodes.len()]);
    for (nodes, &type_offset) in nodes.iter().zip(&type_offsets) {
        is_training.extend(
            (type_offset..)
                .zip(nodes.splits.iter().flatten())
                .filter(|entry| *entry.1 == Split::Train as u8)
                .map(|entry| entry.0),
        );
    }
    let graph = relations::build_undirected_graph(
        relations,
        &type_offsets,
        |node| is_training[node],
        workspace,
    )?;
    let combined = partition::partition_graph(
        graph,
        partition_count,
        assignments.into_iter().reduce(|combined, assignment| [combined, assignment].concat()),
        workspace,
    )?;
    let extract_type_ordering = |bounds: &[usize]| {
        let mut type_ordering = NodeOrdering {
            order: Vec::with_capacity(bounds[1] - bounds[0]),
            partition_starts: vec![0],
        };
        for partition in combined
            .partition_starts
            .windows(2)
            .map(|partition| &combined.order[partition[0] as usize..partition[1] as usize])
        {
            type_ordering.order.extend(
                partition
                    .iter()
                    .filter(|&&node| (bounds[0]..bounds[1]).contains(&(node as usize)))
                    .map(|node| node - bounds[0] as u32),
            );
            type_ordering.partition_starts.push(type_ordering.order.len() as u64);
        }
        type_ordering
    };
    Ok(type_offsets.windows(2).map(extract_type_ordering).collect())
}

/// Partitions the graph, writes its topology and node columns, and returns the schema.
fn write_dataset(
    writer: &DatasetWriter,
    mut nodes: Vec<NodeInput>,
    relations: Vec<Relation>,
    size: GraphSize,
    output: &OutputOptions,
    notes: &mut Notes,
    workspace: Workspace<'_>,
) -> Result<Schema> {
    let orderings = compute_orderings(
        &mut nodes,
        &relations,
        output.partition_count.map_or_else(|| choose_partition_count(size), usize::from),
        workspace,
    )?;
    let new_ids = Vec::from_iter(
        orderings.iter().map(|type_ordering| partition::invert_permutation(&type_ordering.order)),
    );
    let [self_loops, skipped] =
        [|stats: &EdgeStats| stats.self_loop_count, |stats: &EdgeStats| stats.skipped_count]
            .map(|count| relations.iter().map(|relation| count(&relation.stats)).sum::<u64>());
    let write_relation = |(edge_type, relation)| {
        topology::write_topology(writer, edge_type, relation, &orderings, &new_ids, workspace)
    };
    let topologies =
        EdgeTypeId::enumerate(relations).map(write_relation).collect::<Result<Vec<_>>>()?;

    let is_heterogeneous = nodes.len() > 1 || topologies.len() > 1;
    let mut node_types = Vec::new();
    for (node_type, NodeInput { name, ids, features, labels, has_label_axis, splits, .. }) in
        NodeTypeId::enumerate(nodes)
    {
        let ordering = &orderings[node_type];
        let get_split = |node: usize| splits.as_ref().map_or(0, |splits| splits[node]);
        let mut columns = ColumnWriter {
            writer,
            node_type,
            ordering,
            new_ids: &new_ids[node_type],
            workspace,
            columns: Vec::new(),
        };
        write_ids(&ids, &mut columns)?;
        write_input_indices(&ids, &mut columns)?;
        for (edge_type, topology) in EdgeTypeId::enumerate(&topologies)
            .filter(|(_, topology)| topology.edge_type.destination == node_type)
        {
            let name =
                if is_heterogeneous { format!("degree{edge_type}") } else { "degree".into() };
            columns.write_scalars(
                Column::new(&name, Role::Degree(edge_type), Dtype::F32, 1),
                |id, _| topology.degrees[id],
            )?;
        }
        if splits.is_some() {
            columns.write_scalars(Column::new("split", Role::Split, Dtype::U8, 1), |_, node| {
                get_split(node)
            })?;
        }
        if let Some(labels) = labels {
            notes.insert(
                if is_heterogeneous { format!("{name} labels") } else { "labels".into() },
                write_labels(labels, &mut columns, has_label_axis)?.into(),
            );
        }
        if let Some(rows) = &features {
            FeatureWriter { rows: &**rows, normalization: output.normalize }
                .write_column(&mut columns, output.dtype.unwrap_or_default())?;
        }
        let count_splits = |bounds: &[u64]| {
            let nodes = &ordering.order[bounds[0] as usize..bounds[1] as usize];
            Split::ALL.map(|split| {
                nodes.iter().filter(|&&node| get_split(node as usize) == split as u8).count() as u64
            })
        };
        let partition_splits = ordering.partition_starts.windows(2).map(count_splits).collect();
        node_types.push(NodeType {
            name,
            partition_offsets: ordering.partition_starts.clone(),
            partition_split_counts: partition_splits,
            columns: columns.columns,
        });
    }

    let duplicate_count: u64 = topologies.iter().map(|topology| topology.duplicate_count).sum();
    notes.extend(
        (skipped > 0)
            .then(|| ("dropped".into(), format!("{skipped} edges with a missing or unknown end"))),
    );
    notes.insert("duplicates".into(), format!("{duplicate_count} repeated edges, kept"));
    notes.insert("self-loops".into(), format!("{self_loops}, kept"));
    notes.extend(output.normalize.map(|_| {
        ("normalization".into(), "each row of features was divided by its L1 norm".into())
    }));
    let edge_types = topologies.into_iter().map(|topology| topology.edge_type).collect();
    Ok(Schema {
        partition_count: orderings[0].partition_starts.len() - 1,
        id_bytes: 4,
        node_types,
        edge_types,
    })
}
