//! Writes the incoming edges of each partition.

use anyhow::Result;
use bpb_engine::PartitionMap;
use bpb_format::{ArrayId, DatasetWriter, Table};
use bpb_tabular::progress::Progress;
use bpb_wire::{Column, Dtype, EdgeType, EdgeTypeId, NodeId, Role};
use rayon::prelude::*;

use super::relation::Relation;
use crate::partition::NodeOrdering;
use crate::spill::{Buckets, Workspace, group_by_key};

/// The source, the low 32 bits of the edge id, and a word that holds the destination's offset in
/// its bucket above the remaining `HIGH_ID_BITS` of the id.
type Record = [u32; 3];
const HIGH_ID_BITS: u32 = 32 - Buckets::NODE_OFFSET_BITS;

/// The schema and statistics of an edge type that has been written.
pub struct Topology {
    /// The schema entry of the edge type.
    pub edge_type: EdgeType,
    /// Each destination's in-degree excluding self-loops, indexed by new id.
    pub degrees: Vec<f32>,
    /// The number of edges with the same endpoints as an earlier edge.
    pub duplicate_count: u64,
}

/// Writes the neighbor lists and edge columns of `relation` as the edge type `edge_type_id`.
/// `new_ids[node_type][input_index]` is a node's new id, and `orderings` holds the inverse.
pub fn write_topology(
    writer: &DatasetWriter,
    edge_type_id: EdgeTypeId,
    relation: Relation,
    orderings: &[NodeOrdering],
    new_ids: &[Vec<u32>],
    workspace: Workspace<'_>,
) -> Result<Topology> {
    let Relation { name, endpoint_types, edges, stats, reverse, inputs, .. } = relation;
    let NodeOrdering { order, partition_starts } = &orderings[endpoint_types[1]];
    let in_degrees = { stats }.in_degrees;
    let new_ids = endpoint_types.map(|endpoint| &new_ids[endpoint][..]);
    let layout = edges.layout;
    let width = edges.layout.row_width();
    let partition_count = partition_starts.len() - 1;
    let buckets = Buckets::new(
        partition_starts,
        workspace.get_chunk_len(size_of::<Record>() + 4 * width),
        |node| in_degrees[order[node] as usize] as usize,
    )?;
    let [runs, rows] =
        edges.sort_by_bucket("sorting edges", &buckets, workspace, |pair, id, buffer| {
            let [source, destination] =
                [0, 1].map(|endpoint| new_ids[endpoint][pair[endpoint] as usize]);
            let bucket = buckets.get_bucket_index(destination);
            let node_offset = destination - buckets.get_node_range(bucket).start as u32;
            buffer
                .push(bucket, [source, id as u32, node_offset << HIGH_ID_BITS | (id >> 32) as u32]);
        })?;
    let has_wide_ids = u32::try_from(edges.id_limit).is_err();
    let progress = Progress::new("writing edges", edges.len() as u64);
    drop(edges);

    let partition_map = PartitionMap::new(&orderings[endpoint_types[0]].partition_starts);
    let mut degrees = vec![0.0; order.len()];
    let mut remaining = &mut degrees[..];
    let partition_degrees = Vec::from_iter(partition_starts.windows(2).map(|bounds| {
        remaining
            .split_off_mut(..(bounds[1] - bounds[0]) as usize)
            .expect("the partitions cover all nodes")
    }));
    let write_partition = |(partition, degrees): (usize, &mut [f32])| {
        let mut offsets_file =
            writer.create_array(partition, ArrayId::ListOffsets(edge_type_id))?;
        let mut sources_file = writer.create_array(partition, ArrayId::Sources(edge_type_id))?;
        let mut ids_file =
            writer.create_array(partition, ArrayId::Values(Table::Edges(edge_type_id), 0))?;
        let columns = layout.list_columns();
        let files = (1..=columns.len()).map(|column| {
            writer.create_array(partition, ArrayId::Values(Table::Edges(edge_type_id), column))
        });
        let mut files = files.collect::<Result<Vec<_>, _>>()?;
        let mut edge_counts = vec![0u64; partition_count];
        let mut duplicate_count = 0;
        let mut written_count = 0;
        for bucket in
            buckets.get_bucket_range(partition_starts[partition]..partition_starts[partition + 1])
        {
            let nodes = buckets.get_node_range(bucket);
            let records = runs.read_bucket::<Record>(bucket)?;
            let rows = rows.read_bucket::<u32>(bucket)?;
            // A key has the source in its high bits and the record's index in its low bits, so
            // sorting orders a list by source and keeps duplicates in input order.
            let key = |index: usize, record: &Record| u64::from(record[0]) << 32 | index as u64;
            let (starts, mut keys) = group_by_key(
                &records,
                nodes.len(),
                |record| (record[2] >> HIGH_ID_BITS) as usize,
                key,
            );
            for (node, bounds) in nodes.zip(starts.windows(2)) {
                let list = &mut keys[bounds[0]..bounds[1]];
                list.sort_unstable();
                duplicate_count += list
                    .windows(2)
                    .filter(|adjacent| adjacent[0] >> 32 == adjacent[1] >> 32)
                    .count() as u64;
                degrees[node - partition_starts[partition] as usize] =
                    list.iter()
                        .filter(|&key| {
                            endpoint_types[0] != endpoint_types[1] || key >> 32 != node as u64
                        })
                        .count() as f32;
                if layout.time_dtype.is_some() {
                    list.sort_by_key(|&key| layout.get_time(&rows, key as u32 as usize));
                }
            }
            for key in keys.iter() {
                edge_counts[partition_map.get_partition(NodeId(key >> 32))] += 1;
            }
            offsets_file.write(&Vec::from_iter(
                starts[1..].iter().map(|end| (written_count + end) as u64),
            ))?;
            sources_file.write(&Vec::from_iter(keys.iter().map(|key| (key >> 32) as u32)))?;
            let ids = keys
                .iter()
                .map(|&key| records[key as u32 as usize])
                .map(|[_, low, high]| [low, high & ((1 << HIGH_ID_BITS) - 1)]);
            if has_wide_ids {
                ids_file.write(&Vec::from_iter(ids))?;
            } else {
                ids_file.write(&Vec::from_iter(ids.map(|[low, _]| low)))?;
            }
            for ((column, words), file) in columns.iter().zip(&mut files) {
                let mut values = Vec::with_capacity(keys.len() * column.row_bytes());
                for &key in keys.iter() {
                    layout.encode_value(
                        column,
                        &rows[key as u32 as usize * width..][words.clone()],
                        &mut values,
                    )
                }
                file.write(&values)?;
            }
            written_count += keys.len();
            progress.advance(keys.len() as u64);
        }
        for file in [offsets_file, sources_file, ids_file].into_iter().chain(files) {
            file.finish()?;
        }
        Ok((edge_counts, duplicate_count))
    };
    let (edge_counts, duplicate_counts): (Vec<_>, Vec<u64>) = partition_degrees
        .into_par_iter()
        .enumerate()
        .with_max_len(1)
        .map(write_partition)
        .collect::<Result<_>>()?;

    let max_degree = in_degrees.iter().copied().max().unwrap_or(0);
    let get_bit_width = |degree: u32| degree.bit_width() as usize;
    let mut degree_histogram = vec![0; get_bit_width(max_degree) + 1];
    for &degree in in_degrees.iter() {
        degree_histogram[get_bit_width(degree)] += 1;
    }
    let add_inputs = |mut column: Column| {
        let role_inputs = inputs.iter().filter(|(role, _)| *role == column.role);
        let role_inputs = Vec::from_iter(role_inputs.map(|(_, input)| input.clone()));
        let is_complete =
            role_inputs.iter().map(|input| input.width).sum::<usize>() == column.width;
        if is_complete && role_inputs.iter().any(|input| !input.name.is_empty()) {
            column.inputs = role_inputs;
        }
        column
    };
    let edge_type = EdgeType {
        name,
        source: endpoint_types[0],
        destination: endpoint_types[1],
        reverse,
        partition_edge_counts: edge_counts,
        degree_histogram,
        max_degree: max_degree.into(),
        columns: [Column::new(
            "id",
            Role::Id,
            if has_wide_ids { Dtype::U64 } else { Dtype::U32 },
            1,
        )]
        .into_iter()
        .chain(layout.list_columns().into_iter().map(|(column, _)| add_inputs(column)))
        .collect(),
    };
    Ok(Topology { edge_type, degrees, duplicate_count: duplicate_counts.iter().sum() })
}
