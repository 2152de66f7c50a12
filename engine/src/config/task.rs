//! The prediction task, and the options that name edge types.

use std::fmt;
use std::str::FromStr;

use bpb_core::{Error, Result};
use bpb_wire::{EdgeTypeId, Fanout, SamplingOptions, Schema};
use serde::{Deserialize, Serialize};

/// The kind of prediction, which determines the seeds of a batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    /// Node prediction: the seeds are nodes.
    #[default]
    Node,
    /// Link prediction: the seeds are the endpoints of edges and of negative pairs.
    Link,
}

/// Pairs of an edge type's name and its fanouts, parsed from `cites=10,5;writes=2,0`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct TypeFanouts(pub Vec<(String, Vec<Fanout>)>);

impl FromStr for TypeFanouts {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse_entry = |entry: &str| {
            let (name, fanouts) =
                entry.rsplit_once('=').ok_or("expected TYPE=FANOUTS, such as cites=10,5")?;
            Ok((name.trim().into(), fanouts.split(',').map(str::parse).collect::<Result<_, _>>()?))
        };
        text.split(';').map(parse_entry).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for TypeFanouts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.0.iter().map(|(name, fanouts)| {
            format!("{name}={}", Vec::from_iter(fanouts.iter().map(Fanout::to_string)).join(","))
        });
        f.write_str(&Vec::from_iter(entries).join(";"))
    }
}

impl TryFrom<String> for TypeFanouts {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<TypeFanouts> for String {
    fn from(fanouts: TypeFanouts) -> Self {
        fanouts.to_string()
    }
}

/// The task, its target edge type, and the fanouts of individual edge types.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TaskOptions {
    /// The prediction task.
    pub task: Task,
    /// The target edge type of a link task, as `NAME` or `SOURCE:NAME:DESTINATION`. It may be
    /// `None` if the graph has one edge type.
    pub edge_type: Option<String>,
    /// The fanouts of individual edge types, which override the fanouts of the hops.
    pub type_fanouts: Option<TypeFanouts>,
}

impl TaskOptions {
    /// Resolves `type_fanouts` against `schema`. Fails if an edge type is unknown, or does not have
    /// `hop_count` fanouts.
    pub fn resolve_sampling_options(
        &self,
        schema: &Schema,
        hop_count: usize,
    ) -> Result<SamplingOptions> {
        let resolve = |(name, fanouts): &(String, Vec<Fanout>)| match fanouts.len() == hop_count {
            true => Ok((schema.find_edge_type(Some(name))?, fanouts.clone())),
            false => Err(format!(
                "edge type {name:?} has {} fanouts, expected {hop_count} (one per hop)",
                fanouts.len()
            )),
        };
        let entries = self.type_fanouts.iter().flat_map(|list| &list.0);
        let mut type_fanouts =
            entries.map(resolve).collect::<Result<Vec<_>, _>>().map_err(Error::BadRequest)?;
        type_fanouts.sort_by_key(|(edge_type, _)| *edge_type);
        Ok(SamplingOptions { type_fanouts, ..SamplingOptions::NONE })
    }

    /// Returns the target edge type, or `None` for a node task. Fails if `schema` has no match.
    pub fn find_target_edge_type(&self, schema: &Schema) -> Result<Option<EdgeTypeId>> {
        let find = || schema.find_edge_type(self.edge_type.as_deref()).map_err(Error::BadRequest);
        (self.task == Task::Link).then(find).transpose()
    }
}
