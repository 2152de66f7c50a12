//! Writes predictions keyed by the user's node ids, and reads the nodes and pairs to predict.

mod id_list;
mod nodes;

use std::path::{Path, PathBuf};

use anyhow::Result;
use bpb_client::Graph;
use bpb_engine::UserId;
use bpb_tabular::write::{Field, FieldType, FieldValues, Format, TableWriter};
use bpb_wire::{Dtype, NodeId, Role};

pub use nodes::{read_listed_nodes, read_listed_pairs, sort_by_user_id};

/// Returns the field type that holds the user ids of `graph`.
pub fn get_id_type(graph: &Graph) -> Result<FieldType> {
    Ok(match graph.column(Role::Id)?.1.dtype {
        Dtype::Text => FieldType::Text(0),
        Dtype::U64 => FieldType::Unsigned,
        _ => FieldType::Integer,
    })
}

/// Reads the user ids of `nodes` as the values of a field.
pub fn read_id_values(graph: &Graph, nodes: &[NodeId]) -> Result<FieldValues> {
    let ids = graph.read_user_ids(nodes)?;
    let integers = ids
        .iter()
        .map(|id| if let UserId::Integer(id) = id { Some(*id) } else { None })
        .collect::<Option<_>>();
    Ok(integers.map_or_else(
        || FieldValues::Texts(ids.iter().map(UserId::to_string).collect()),
        FieldValues::Integers,
    ))
}

/// Writes a table with one row per node, whose first column holds the node's user id.
pub struct ExportWriter<'a> {
    graph: &'a Graph,
    /// The nodes whose rows have not been written yet.
    remaining_nodes: &'a [NodeId],
    table: TableWriter,
}

impl<'a> ExportWriter<'a> {
    /// Starts an export to `path` with a row for each of `nodes`. The first column is called
    /// `id_name` and holds their user ids, and `fields` follow it.
    pub fn create(
        path: &Path,
        graph: &'a Graph,
        id_name: &str,
        nodes: &'a [NodeId],
        mut fields: Vec<Field>,
    ) -> Result<Self> {
        let format = Format::from_path(path)?;
        let id_type = match get_id_type(graph)? {
            FieldType::Text(_) if format == Format::Npy => {
                FieldType::Text(nodes::compute_max_id_length(graph, nodes)?)
            }
            id_type => id_type,
        };
        fields.insert(0, Field::new(id_name, id_type));
        let table = TableWriter::create(path, &fields, nodes.len())?;
        Ok(Self { graph, remaining_nodes: nodes, table })
    }

    /// Returns the directory that the export is written to.
    pub fn get_directory(&self) -> &Path {
        self.table.get_directory()
    }

    /// Writes the rows of the next `row_count` nodes. `values` has one entry per field.
    pub fn write_rows(&mut self, row_count: usize, mut values: Vec<FieldValues>) -> Result<()> {
        let nodes = self
            .remaining_nodes
            .split_off(..row_count)
            .expect("row_count does not exceed the remaining nodes");
        values.insert(0, read_id_values(self.graph, nodes)?);
        self.table.write_rows(row_count, values)
    }

    /// Completes the files, and returns their paths.
    pub fn finish(self) -> Result<Vec<PathBuf>> {
        self.table.finish()
    }
}
