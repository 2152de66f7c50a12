//! Parses the command line of `bpb-train`, and the TOML files that supply the same options.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use toml::{Table, Value};

use super::{PredictOptions, TrainOptions};
use crate::run;

const EXAMPLES: &str = "Examples:
  bpb-train graph --out run                  train GraphSAGE, and keep the best model
  bpb-train graph --out run --resume         continue after an interruption or a crash
  bpb-train cluster/cluster.toml --model gat --hidden 64 --heads 8 --epochs 200 --patience 20
  bpb-train graph --task link --fanouts 10,10
  bpb-train --config run/options.toml --seed 1 --out again
  bpb-train predict graph --model-dir run --output classes.csv";

/// The options that apply to one invocation, which the run directory does not record.
const UNRECORDED_OPTIONS: [&str; 5] = ["config", "json", "out", "resume", "overwrite"];
/// Options that only earlier releases wrote to `options.toml`. Neither affected any result.
const REMOVED_OPTIONS: [&str; 2] = ["device-sampler", "recent-share"];
/// The options that limit a run's length. Setting either overrides both from an earlier source.
const LIMIT_OPTIONS: [&str; 2] = ["epochs", "max-steps"];

/// Trains a graph neural network on the nodes' labels, or on links. The model has one layer per fanout.
#[derive(clap::Parser)]
#[command(name = "bpb-train", version, after_help = EXAMPLES, args_conflicts_with_subcommands = true, args_override_self = true, disable_help_subcommand = true)]
struct CommandLine {
    #[command(subcommand)]
    action: Option<TrainerSubcommand>,
    #[command(flatten)]
    options: TrainOptions,
}

#[derive(clap::Subcommand)]
enum TrainerSubcommand {
    /// Write a trained model's classes, scores or embeddings
    Predict(PredictOptions),
}

/// A parsed invocation of `bpb-train`.
pub enum Command {
    /// Trains a model.
    Train(Box<TrainOptions>),
    /// Writes a trained model's predictions.
    Predict(Box<PredictOptions>),
}

impl Command {
    /// Parses the process's arguments. Flags override `--config`, which overrides the recorded
    /// options of a resumed run.
    pub fn parse() -> Result<Self> {
        let arguments = Vec::from_iter(std::env::args_os());
        let matches = bpb_cli::parse_arguments(CommandLine::command(), &arguments);
        let CommandLine { action, mut options } = CommandLine::from_arg_matches(&matches)?;
        if let Some(TrainerSubcommand::Predict(options)) = action {
            return Ok(Self::Predict(options.into()));
        }
        let mut config_tables =
            Vec::from_iter(options.config.as_deref().map(read_config).transpose()?);
        let apply_configs = |config_tables: &[Table], options: &mut TrainOptions| {
            let matches = merge_configs(config_tables, &arguments, &matches)?;
            *options = CommandLine::from_arg_matches(&matches)?.options;
            options.recorded = serialize_options(&matches)?;
            anyhow::Ok(())
        };
        apply_configs(&config_tables, &mut options)?;
        ensure!(
            options.out.is_some() || !options.resume,
            "--resume needs the run's directory\n  help: pass --out DIR"
        );
        let saved_path = options
            .out
            .as_ref()
            .map(|out| run::find_resumed_file(out, run::OPTIONS_FILE))
            .filter(|path| options.resume && path.exists());
        if let Some(path) = saved_path {
            config_tables.insert(0, read_config(&path)?);
            apply_configs(&config_tables, &mut options)?;
        }
        Ok(Self::Train(Box::new(options)))
    }
}

/// Reads and validates the options file `path`, and returns its values keyed by flag name.
fn read_config(path: &Path) -> Result<Table> {
    let read = || {
        let table: Table = std::fs::read_to_string(path)?.parse()?;
        let mut table = Table::from_iter(
            table.into_iter().map(|(key, value)| (key.to_lowercase().replace('_', "-"), value)),
        );
        table.retain(|key, _| !REMOVED_OPTIONS.contains(&key));
        let command = CommandLine::command()
            .no_binary_name(true)
            .disable_help_flag(true)
            .disable_version_flag(true);
        if let Err(error) = command.try_get_matches_from(convert_to_flags(&table)?) {
            // The first paragraphs have the error and any suggestion, and the rest is usage text.
            let text = error.render().to_string();
            let lines = text
                .lines()
                .take_while(|line| !line.starts_with("Usage") && !line.starts_with("For more"));
            bail!(
                "{}",
                Vec::from_iter(lines.filter(|line| !line.is_empty()))
                    .join("\n")
                    .trim_start_matches("error: ")
            );
        }
        Ok(table)
    };
    read().with_context(|| path.display().to_string())
}

/// Converts the options in `table` into command-line arguments.
fn convert_to_flags(table: &Table) -> Result<Vec<OsString>> {
    fn format_value(value: &Value) -> Option<String> {
        match value {
            Value::String(text) => Some(text.clone()),
            Value::Array(values) => {
                Some(values.iter().map(format_value).collect::<Option<Vec<_>>>()?.join(","))
            }
            Value::Table(_) => None,
            value => Some(value.to_string()),
        }
    }
    let mut flags = Vec::new();
    for (key, value) in table {
        let text = format_value(value)
            .ok_or_else(|| anyhow!("[{key}] is a table, but options must be top-level keys"))?;
        flags.extend(match (key.as_str(), value) {
            ("source", _) => Some(text),
            ("config", _) => bail!("an options file cannot contain the key config"),
            ("json" | "resume" | "overwrite", Value::Boolean(is_enabled)) => {
                is_enabled.then(|| format!("--{key}"))
            }
            _ => Some(format!("--{key}={text}")),
        });
    }
    Ok(flags.into_iter().map(Into::into).collect())
}

/// Parses `arguments`, taking each absent option from the last of `config_tables` that has it.
fn merge_configs(
    config_tables: &[Table],
    arguments: &[OsString],
    matches: &ArgMatches,
) -> Result<ArgMatches> {
    let is_given = |name: &str| {
        matches.value_source(&name.replace('-', "_")) == Some(ValueSource::CommandLine)
    };
    let mut table = Table::new();
    for config_table in config_tables {
        table.retain(|key, _| {
            !LIMIT_OPTIONS.contains(&key)
                || !LIMIT_OPTIONS.iter().any(|limit| config_table.contains_key(*limit))
        });
        table.extend(config_table.clone());
    }
    table.retain(|key, _| {
        if LIMIT_OPTIONS.contains(&key) {
            !LIMIT_OPTIONS.into_iter().any(is_given)
        } else {
            !is_given(key)
        }
    });
    Ok(CommandLine::command()
        .get_matches_from([&arguments[..1], &convert_to_flags(&table)?, &arguments[1..]].concat()))
}

/// Serializes every option that has a value into a TOML file that reproduces the run.
fn serialize_options(matches: &ArgMatches) -> Result<String> {
    let mut table = Table::new();
    for argument in CommandLine::command().get_arguments() {
        let id = argument.get_id().as_str();
        let name = argument.get_long().unwrap_or("source");
        let Some(values) = matches.get_raw(id).filter(|_| !UNRECORDED_OPTIONS.contains(&name))
        else {
            continue;
        };
        let is_path = matches.try_get_one::<std::path::PathBuf>(id).is_ok();
        let parse_value = |text: &std::ffi::OsStr| {
            let text = if is_path {
                std::path::absolute(text)?.to_string_lossy().into_owned()
            } else {
                text.to_string_lossy().into_owned()
            };
            let integer_or_boolean =
                text.parse().map(Value::Integer).ok().or(text.parse().map(Value::Boolean).ok());
            // A seed above 2^63 would lose digits as a float.
            let float =
                text.parse().ok().filter(|_| text.parse::<u64>().is_err()).map(Value::Float);
            anyhow::Ok(integer_or_boolean.or(float).unwrap_or(Value::String(text)))
        };
        let mut values = values.map(parse_value).collect::<Result<Vec<_>>>()?;
        table.insert(
            name.into(),
            if argument.get_value_delimiter().is_some() {
                values.into()
            } else {
                values.swap_remove(0)
            },
        );
    }
    Ok(table.to_string())
}
