//! The values of the flags that take an enum, with their help text.

use std::str::FromStr;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

/// One value of a flag that takes an enum.
pub struct FlagChoice {
    name: &'static str,
    aliases: &'static [&'static str],
    help: &'static str,
}

/// Returns a parser that accepts `choices`, and lists them in help text and completions.
pub fn create_enum_parser<T>(choices: &[FlagChoice]) -> impl TypedValueParser<Value = T> + use<T>
where
    T: FromStr<Err = String> + Clone + Send + Sync + 'static,
{
    let values = choices.iter().map(|choice| {
        PossibleValue::new(choice.name).aliases(choice.aliases.iter().copied()).help(choice.help)
    });
    PossibleValuesParser::new(values).try_map(|text| text.parse::<T>())
}

/// The values of `--batching`.
pub const BATCHING_VALUES: &[FlagChoice] = &[
    FlagChoice {
        name: "balanced",
        aliases: &[],
        help: "Batches of equal sampled size, with --batch-size seeds on average",
    },
    FlagChoice { name: "count", aliases: &[], help: "Batches of --batch-size seeds" },
];

/// The values of `--order`.
pub const ORDER_VALUES: &[FlagChoice] = &[
    FlagChoice { name: "random", aliases: &[], help: "Shuffled" },
    FlagChoice {
        name: "proximity",
        aliases: &[],
        help: "Nearby seeds are batched together, so that fewer rows are read from disk or from other stores",
    },
];

/// The values of `--sampler`.
pub const SAMPLER_VALUES: &[FlagChoice] = &[
    FlagChoice {
        name: "neighbor",
        aliases: &["neighbour"],
        help: "Each node samples its neighbors independently",
    },
    FlagChoice {
        name: "labor",
        aliases: &[],
        help: "Nodes tend to sample the same neighbors (LABOR), so batches are smaller",
    },
    FlagChoice {
        name: "block",
        aliases: &[],
        help: "Seeds and neighbors all come from a few node id ranges, which are read sequentially",
    },
];

/// The values of `--temporal`.
pub const TEMPORAL_VALUES: &[FlagChoice] = &[
    FlagChoice {
        name: "uniform",
        aliases: &[],
        help: "Sample uniformly from the edges up to the seed's time",
    },
    FlagChoice {
        name: "latest",
        aliases: &["last"],
        help: "Take the latest edges up to the seed's time",
    },
    FlagChoice {
        name: "off",
        aliases: &[],
        help: "Ignore times, so that later edges are sampled too",
    },
];

/// The values of `--negative-mode`.
pub const NEGATIVE_MODE_VALUES: &[FlagChoice] = &[
    FlagChoice {
        name: "triplet",
        aliases: &[],
        help: "A link's source, with a random destination",
    },
    FlagChoice { name: "binary", aliases: &[], help: "Two random nodes" },
];
