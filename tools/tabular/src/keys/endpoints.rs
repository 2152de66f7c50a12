//! Detects the source and destination columns of an edge table.

use anyhow::{Result, bail, ensure};

use crate::names;
use crate::table::Table;

/// The context for detecting a table's source and destination columns.
#[derive(Default)]
pub struct EndpointColumnFinder<'a> {
    /// The value of `--source-column`: a name or an index.
    pub source_column: Option<&'a str>,
    /// The value of `--destination-column`: a name or an index.
    pub destination_column: Option<&'a str>,
    /// The type names of the two endpoints. If they differ, a column may be named after its type.
    pub node_types: [&'a str; 2],
}

impl EndpointColumnFinder<'_> {
    /// Returns the source and destination columns of `table`. Fails if they are ambiguous.
    pub fn find_columns(&self, table: &Table) -> Result<[usize; 2]> {
        let node_types = self.node_types;
        let select = |option: Option<&str>| option.map(|name| table.resolve_column(name));
        let requested =
            [select(self.source_column).transpose()?, select(self.destination_column).transpose()?];
        let by_type = node_types.map(|name| {
            table
                .find_column(&[name, &format!("{name}id")])
                .filter(|_| node_types[0] != node_types[1])
        });
        let by_pair = names::ENDPOINT_PAIRS.iter().find_map(|[source, destination]| {
            Some([table.find_column(&[source])?, table.find_column(&[destination])?])
        });
        let by_name = by_pair.map_or_else(
            || [table.find_column(names::SOURCE), table.find_column(names::DESTINATION)],
            |pair| pair.map(Some),
        );

        let mut endpoints = requested;
        for found in [by_type, by_name] {
            for endpoint in 0..2 {
                endpoints[endpoint] = endpoints[endpoint]
                    .or(found[endpoint].filter(|_| found[endpoint] != endpoints[1 - endpoint]));
            }
        }
        if endpoints.contains(&None) {
            ensure!(
                table.allows_positional_roles(),
                "{}: cannot identify the source and destination columns; {}\n  help: pass --source-column and --destination-column, or name them \"source\" and \"target\"",
                table.name,
                table.describe_columns()
            );
            // A named index is the frame's first column, although Parquet stores it last.
            let is_named = |column: &usize| !names::is_unnamed_index(&table.fields[*column].name);
            let mut others = Vec::from_iter(table.index.columns.iter().copied().filter(is_named));
            others.extend(table.list_data_columns());
            others.retain(|&column| !endpoints.contains(&Some(column)));
            let mut others = others.into_iter();
            endpoints = endpoints.map(|column| column.or_else(|| others.next()));
        }
        let [Some(source), Some(destination)] = endpoints else {
            bail!(
                "{}: an edge table needs two columns, but only one was found\n  help: if the delimiter was not detected, pass --separator",
                table.name
            )
        };
        ensure!(
            source != destination,
            "{}: --source-column and --destination-column are both column {}",
            table.name,
            table.describe_column(source)
        );
        Ok([source, destination])
    }
}
