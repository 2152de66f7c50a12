//! The configuration of batches, as plain data. `bpb-client-cli` has the matching flags.

mod choices;
mod flag_value;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::num::{NonZeroU64, NonZeroUsize};
use std::ops::RangeInclusive;

use bpb_engine::config::{IoBackend, PolicyKind, TypeFanouts};
use bpb_engine::{StorageOptions, Task, TaskOptions, Workload};
use bpb_wire::limits::MAX_BLOCKS;
use bpb_wire::{Fanout, Schema};
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use choices::{
    BatchingMode, NegativeMode, SamplerKind, SeedOrder, StoreChoice, TemporalStrategy,
};

use crate::{Error, Result};

/// The options that determine how batches are planned, sampled and built.
///
/// The serde form is a flat map from each flag's name to its text, as checkpoints store it.
/// Deserialization also accepts numbers, booleans and lists, and gives absent keys their defaults.
///
/// ```
/// use bpb_client::{BatchOptions, SamplerKind};
///
/// let options = BatchOptions { sampler: SamplerKind::Labor, seed: 7, ..BatchOptions::default() };
/// assert_eq!(options, BatchOptions::from_entries([("sampler", "labor"), ("seed", "7")])?);
/// assert_eq!(options.to_entries()["fanouts"], "15,10,5");
/// # Ok::<(), bpb_client::OptionError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct BatchOptions {
    /// The number of neighbors sampled at each hop, starting from the seeds.
    #[serde(with = "flag_value")]
    pub fanouts: Vec<Fanout>,
    /// The number of seeds per batch, or their mean number with balanced batching.
    #[serde(with = "flag_value")]
    pub batch_size: NonZeroUsize,
    /// How seeds are divided into batches. The plan's creator supplies the default.
    #[serde(with = "flag_value")]
    pub batching: Option<BatchingMode>,
    /// The order of an epoch's seeds.
    #[serde(with = "flag_value")]
    pub order: SeedOrder,
    /// The number of sequences that proximity order interleaves. The default is the minimum that
    /// keeps each batch's classes mixed.
    #[serde(with = "flag_value")]
    pub sequences: Option<NonZeroUsize>,
    /// The neighbor sampling algorithm.
    #[serde(with = "flag_value")]
    pub sampler: SamplerKind,
    /// The number of steps after which LABOR's samples are independent. The default is three
    /// epochs, and at most 256 steps.
    #[serde(with = "flag_value")]
    pub dependency: Option<u32>,
    /// The number of node id ranges in a batch of the block sampler.
    #[serde(with = "flag_value")]
    pub blocks: u16,
    /// The total number of nodes in those ranges.
    #[serde(with = "flag_value")]
    pub block_nodes: NonZeroU64,
    /// The memory limit of one step. A larger batch is split into micro-batches.
    #[serde(with = "flag_value")]
    pub batch_memory: Option<ByteSize>,
    /// The random seed.
    #[serde(with = "flag_value")]
    pub seed: u64,
    /// The number of worker threads. The default is this rank's fraction of the host's cores.
    #[serde(with = "flag_value")]
    pub threads: Option<u16>,
    /// The store on this host that builds the batches. The default is [`StoreChoice::Auto`].
    #[serde(with = "flag_value")]
    pub store: Option<StoreChoice>,
    /// The memory budget and the storage tiers.
    #[serde(flatten, with = "StorageEntries")]
    pub storage: StorageOptions,
    /// The task, the target edge type and the per-type fanouts.
    #[serde(flatten, with = "TaskEntries")]
    pub task_options: TaskOptions,
    /// The node type of the seeds. The default is the type that has training nodes.
    #[serde(with = "flag_value")]
    pub node_type: Option<String>,
    /// Whether edges are sampled with probability proportional to their weights.
    #[serde(with = "flag_value")]
    pub weighted: bool,
    /// The edge types in which the target and held-out pairs stay visible. Those pairs are hidden
    /// in every other type between the same node types.
    #[serde(with = "flag_value")]
    pub keep_edge_types: Vec<String>,
    /// How edge times constrain sampling.
    #[serde(with = "flag_value")]
    pub temporal: TemporalStrategy,
    /// The number of negative samples per link.
    #[serde(with = "flag_value")]
    pub negatives: f64,
    /// How negative samples are generated.
    #[serde(with = "flag_value")]
    pub negative_mode: NegativeMode,
}

/// The serde form of [`StorageOptions`] within [`BatchOptions`].
#[derive(Serialize, Deserialize)]
#[serde(remote = "StorageOptions", default = "StorageOptions::default")]
struct StorageEntries {
    #[serde(with = "flag_value")]
    dram: Option<ByteSize>,
    #[serde(with = "flag_value")]
    policy: PolicyKind,
    #[serde(with = "flag_value")]
    staging: Option<ByteSize>,
    #[serde(with = "flag_value")]
    io: IoBackend,
}

/// The serde form of [`TaskOptions`] within [`BatchOptions`].
#[derive(Serialize, Deserialize)]
#[serde(remote = "TaskOptions", default = "TaskOptions::default", rename_all = "kebab-case")]
struct TaskEntries {
    #[serde(with = "flag_value")]
    task: Task,
    #[serde(with = "flag_value")]
    edge_type: Option<String>,
    #[serde(with = "flag_value")]
    type_fanouts: Option<TypeFanouts>,
}

/// An entry that is not a valid batch option.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum OptionError {
    /// No option has this name.
    #[error("unknown batch option {0:?}")]
    UnknownName(String),
    /// The value is malformed or out of range.
    #[error("{name} cannot be {value:?}: {reason}")]
    InvalidValue {
        /// The option's name.
        name: String,
        /// The value, as text.
        value: String,
        /// The requirement that the value violates.
        reason: String,
    },
}

impl Default for BatchOptions {
    fn default() -> Self {
        let workload = Workload::default();
        Self {
            fanouts: workload.fanouts,
            batch_size: workload.batch_size.try_into().expect("the default batch size is positive"),
            batching: None,
            order: SeedOrder::Random,
            sequences: None,
            sampler: SamplerKind::Neighbor,
            dependency: None,
            blocks: 4,
            block_nodes: const { NonZeroU64::new(1 << 18).unwrap() },
            batch_memory: None,
            seed: 0,
            threads: None,
            store: None,
            storage: StorageOptions::default(),
            task_options: workload.task_options,
            node_type: None,
            weighted: false,
            keep_edge_types: Vec::new(),
            temporal: TemporalStrategy::Uniform,
            negatives: 1.0,
            negative_mode: NegativeMode::Triplet,
        }
    }
}

impl BatchOptions {
    /// Returns the default options, overridden by `entries` and validated.
    ///
    /// An entry's name is that of a flag, with hyphens or underscores. Its value is the flag's
    /// text, a number, a boolean or a list.
    pub fn from_entries(
        entries: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value>)>,
    ) -> Result<Self, OptionError> {
        let defaults = Self::default().to_map();
        let mut map = Map::new();
        for (name, value) in entries {
            let name = name.as_ref();
            let key = name.replace('_', "-");
            if !defaults.contains_key(&key) {
                return Err(OptionError::UnknownName(name.into()));
            }
            let value = value.into();
            // A serde error does not name its key, so each entry is checked alone.
            let entry = Map::from_iter([(key, value.clone())]);
            Self::deserialize(&entry).map_err(|error| OptionError::InvalidValue {
                name: name.into(),
                value: flag_value::convert_to_text(&value),
                reason: error.to_string(),
            })?;
            map.extend(entry);
        }
        let options = Self::deserialize(&map).expect("every entry is valid");
        options.validate()?;
        Ok(options)
    }

    /// Returns each flag's name and text, except for unset options and empty lists.
    pub fn to_entries(&self) -> BTreeMap<String, String> {
        let entries = self.to_map().into_iter();
        entries.filter_map(|(name, value)| Some((name, value.as_str()?.into()))).collect()
    }

    fn to_map(&self) -> Map<String, Value> {
        match serde_json::to_value(self) {
            Ok(Value::Object(map)) => map,
            _ => unreachable!("the options serialize to a map of strings"),
        }
    }

    /// Fails if an option is out of range. The checks that depend on the graph or on several
    /// options are made when a spec or a plan is built.
    pub fn validate(&self) -> Result<(), OptionError> {
        if self.fanouts.is_empty() {
            return Err(OptionError::InvalidValue {
                name: "fanouts".into(),
                value: String::new(),
                reason: "expected one fanout per hop".into(),
            });
        }
        check_range("dependency", self.dependency, 1..=u32::MAX)?;
        check_range("blocks", Some(self.blocks.into()), 1..=MAX_BLOCKS)?;
        check_range("threads", self.threads, 1..=1024)?;
        check_range("negatives", Some(self.negatives), 0.0..=1024.0)
    }

    /// Returns whether edge times constrain the sampling of links.
    pub fn uses_times(&self) -> bool {
        self.temporal != TemporalStrategy::Off
    }

    /// Fails unless the task is on nodes and `schema` is homogeneous. The error names
    /// `feature_name`.
    pub fn require_homogeneous_node_task(&self, schema: &Schema, feature_name: &str) -> Result<()> {
        if schema.is_heterogeneous() || self.task_options.task == Task::Link {
            return Err(Error::BadRequest(format!(
                "{feature_name} supports only a node task, in a graph with one node type and one edge type"
            )));
        }
        Ok(())
    }
}

/// Fails if the option `name` has a `value` outside `range`.
fn check_range<T: PartialOrd + Display>(
    name: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Result<(), OptionError> {
    match value {
        Some(value) if !range.contains(&value) => Err(OptionError::InvalidValue {
            name: name.into(),
            value: value.to_string(),
            reason: format!("expected a number from {} to {}", range.start(), range.end()),
        }),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn entries_round_trip_with_flag_spellings() {
        let entries = [
            ("batch-memory", "1000001"),
            ("batch-size", "64"),
            ("batching", "count"),
            ("block-nodes", "9"),
            ("blocks", "2"),
            ("dependency", "3"),
            ("dram", "1073741825"),
            ("edge-type", "user:rates:item"),
            ("fanouts", "10,-1"),
            ("io", "pread"),
            ("keep-edge-types", "views,buys"),
            ("negative-mode", "binary"),
            ("negatives", "0.5"),
            ("node-type", "user"),
            ("order", "proximity"),
            ("policy", "lru"),
            ("sampler", "labor"),
            ("seed", "18446744073709551615"),
            ("sequences", "5"),
            ("staging", "0"),
            ("store", "1"),
            ("task", "link"),
            ("temporal", "latest"),
            ("threads", "2"),
            ("type-fanouts", "views=3,0;buys=1,1"),
            ("weighted", "true"),
        ];
        let options = BatchOptions::from_entries(entries).unwrap();
        let expected = entries.map(|(name, text)| (name.to_owned(), text.to_owned()));
        assert_eq!(options.to_entries(), BTreeMap::from(expected));

        for options in [options, BatchOptions::default()] {
            let text = serde_json::to_string(&options).unwrap();
            assert_eq!(serde_json::from_str::<BatchOptions>(&text).unwrap(), options);
        }
    }

    #[test]
    fn typed_values_aliases_and_any_case_equal_flag_text() {
        let from_values = BatchOptions::from_entries([
            ("fanouts", json!([10, -1])),
            ("batch_size", json!(64)),
            ("weighted", json!(true)),
            ("dram", json!(2048)),
            ("temporal", json!("LAST")),
            ("io", json!("IO_URING")),
        ]);
        let from_text = BatchOptions::from_entries([
            ("fanouts", "10,-1"),
            ("batch-size", "64"),
            ("weighted", "true"),
            ("dram", "2KiB"),
            ("temporal", "latest"),
            ("io", "uring"),
        ]);
        assert_eq!(from_values.unwrap(), from_text.unwrap());
    }

    #[test]
    fn invalid_entry_error_names_option_and_value() {
        for (name, text, expected) in [
            ("batch_sise", "4", "unknown batch option \"batch_sise\""),
            ("batch_size", "0", "batch_size cannot be \"0\""),
            ("fanouts", "3,-2", "fanouts cannot be \"3,-2\": a fanout must be"),
            ("fanouts", "", "fanouts cannot be \"\""),
            ("order", "given", "order cannot be \"given\": choose from random, proximity"),
            ("policy", "lfu", "policy cannot be \"lfu\": choose from priority, fifo, lru"),
            ("threads", "0", "threads cannot be \"0\": expected a number from 1 to 1024"),
            ("negatives", "nan", "negatives cannot be \"NaN\""),
        ] {
            let message = BatchOptions::from_entries([(name, text)]).unwrap_err().to_string();
            assert!(message.starts_with(expected), "{message}");
        }
        assert!(serde_json::from_str::<BatchOptions>(r#"{"batch-sise": 4}"#).is_err());
    }
}
