//! The flags of `bpb-train` for training.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bpb_client::{BatchOptions, SamplerKind};
use bpb_client_cli::BatchArgs;
use bpb_engine::Task;
use bpb_sampling::random::fold_in;
use bpb_wire::Fanout;
use bpb_wire::limits::MAX_HOPS;
use bytesize::ByteSize;
use clap::builder::PossibleValue;
use clap::{ArgAction, ValueEnum};

use super::{InferenceOptions, RankOptions};
use crate::distributed::CollectiveBackend;
use crate::model::{Architecture, DropoutConfig};
use crate::ops::{BackendKind, Precision};
use crate::train::{
    AdamConfig, ComputeConfig, DEFAULT_BATCHING, DeviceChoice, DeviceFraction,
    DevicePipelineConfig, FullBatchConfig, ModelOptions, OutputConfig, RecordedOptions, Schedule,
    TrainConfig,
};

const DEFAULT_FULL_BATCH_LAYERS: usize = 2;
/// The options of the plan that `predict` needs to sample as training did.
const SAMPLING_FLAGS: [&str; 7] =
    ["fanouts", "batch-size", "task", "weighted", "temporal", "keep-edge-types", "type-fanouts"];

/// Gives the variants of a configuration enum their spellings and their help.
macro_rules! flag_values {
    ($name:ident { $($variant:ident => $spelling:literal $(: $help:literal)?,)+ }) => {
        impl ValueEnum for $name {
            fn value_variants<'a>() -> &'a [Self] {
                &[$(Self::$variant),+]
            }

            fn to_possible_value(&self) -> Option<PossibleValue> {
                Some(match self {
                    $(Self::$variant => PossibleValue::new($spelling)$(.help($help))?,)+
                })
            }
        }
    };
}

flag_values!(Architecture {
    Sage => "sage": "GraphSAGE with mean aggregation",
    Gcn => "gcn": "The graph convolutional network of Kipf and Welling",
    Gat => "gat": "The graph attention network",
});
flag_values!(Precision {
    Auto => "auto": "tf32 on a GPU, and f32 on a CPU",
    F32 => "f32": "Full single precision",
    Tf32 => "tf32": "On a GPU, products round their inputs to 10 bits of mantissa",
    Bf16 => "bf16": "Products take bfloat16, and on a GPU sage and gcn store their activations in it",
});
flag_values!(BackendKind { NativeCpu => "fused", Torch => "portable", });
flag_values!(DeviceChoice { Auto => "auto", Cpu => "cpu", Cuda => "cuda", });
flag_values!(CollectiveBackend {
    Auto => "auto": "NCCL if every rank has a GPU of its own, and otherwise QUIC",
    Quic => "quic",
    Nccl => "nccl",
});

/// The flags of a training run.
#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct TrainOptions {
    /// A dataset directory or a cluster.toml
    pub source: Option<PathBuf>,
    /// A TOML file of options, such as `hidden = 64`; flags override it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The device of the model; auto selects a GPU if there is one
    #[arg(long, value_enum, default_value = "auto", ignore_case = true)]
    pub device: DeviceChoice,
    /// The CPU's backend; portable runs the operations that a GPU does
    #[arg(long, value_enum, default_value = "fused", hide = true)]
    pub kernels: BackendKind,
    /// Print the results as one JSON object
    #[arg(long)]
    pub json: bool,

    /// The kind of convolution
    #[arg(long, value_enum, default_value = "sage", ignore_case = true, help_heading = "Model")]
    pub model: Architecture,
    /// Width of the hidden layers; for gat, of all heads together
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(i64).range(1..=65536), help_heading = "Model")]
    pub hidden: i64,
    /// Number of attention heads, for gat
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(i64).range(1..=256), help_heading = "Model")]
    pub heads: i64,
    /// Apply layer norm before each ReLU
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", hide_possible_values = true, hide_default_value = true, value_name = "BOOL", help_heading = "Model")]
    pub norm: bool,
    /// Add each hidden layer's input to its output, if their widths are equal
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", hide_possible_values = true, hide_default_value = true, value_name = "BOOL", help_heading = "Model")]
    pub residual: bool,
    /// Dropout probability for the hidden layers
    #[arg(long, value_name = "PROBABILITY", default_value_t = 0.5, value_parser = parse_probability, help_heading = "Model")]
    pub dropout: f64,
    /// Dropout probability for the features
    #[arg(long, value_name = "PROBABILITY", default_value_t = 0.0, value_parser = parse_probability, help_heading = "Model")]
    pub input_dropout: f64,
    /// Dropout probability for gat's attention weights [default: --dropout]
    #[arg(long, value_name = "PROBABILITY", value_parser = parse_probability, help_heading = "Model")]
    pub attention_dropout: Option<f64>,
    /// The precision of training's matrix products
    #[arg(long, value_enum, default_value = "auto", ignore_case = true, help_heading = "Model")]
    pub precision: Precision,

    /// Adam's learning rate
    #[arg(long, value_name = "RATE", default_value_t = 0.003, value_parser = parse_non_negative, help_heading = "Training")]
    pub lr: f64,
    /// L2 penalty, as in torch.optim.Adam
    #[arg(long, value_name = "RATE", default_value_t = 0.0, value_parser = parse_non_negative, help_heading = "Training")]
    pub weight_decay: f64,
    /// Passes over the training nodes or links [default: 10, 200 with --full-batch, or as many as --max-steps needs]
    #[arg(long, value_name = "N", help_heading = "Training")]
    pub epochs: Option<NonZeroUsize>,
    /// Stop after this many batches
    #[arg(long, value_name = "N", help_heading = "Training")]
    pub max_steps: Option<NonZeroUsize>,
    /// Stop after this many epochs without a better validation metric
    #[arg(long, value_name = "N", help_heading = "Training")]
    pub patience: Option<NonZeroUsize>,
    /// Skip validation and test metrics
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", hide_possible_values = true, hide_default_value = true, value_name = "BOOL", help_heading = "Training")]
    pub no_eval: bool,

    /// The directory for the checkpoint, the best model, the metrics and a report
    #[arg(long, value_name = "DIR", help_heading = "Saving")]
    pub out: Option<PathBuf>,
    /// Continue the run in --out, with its options unless others are given
    #[arg(long, conflicts_with = "overwrite", help_heading = "Saving")]
    pub resume: bool,
    /// Replace the run in --out
    #[arg(long, help_heading = "Saving")]
    pub overwrite: bool,
    /// Steps between checkpoints [default: as often as takes 2% of the time]
    #[arg(long, value_name = "N", help_heading = "Saving")]
    pub checkpoint_every: Option<NonZeroUsize>,

    /// The flags of full-batch training.
    #[command(flatten)]
    pub full: FullBatchOptions,
    /// The flags of the device pipeline.
    #[command(flatten)]
    pub device_pipeline: DeviceOptions,
    /// The resources of evaluation.
    #[command(flatten)]
    pub inference: InferenceOptions,
    /// How batches are planned, sampled and stored.
    #[command(flatten)]
    pub batches: BatchArgs,
    /// How the ranks connect.
    #[command(flatten)]
    pub ranks: RankOptions,
    /// These options as a file for `--config`.
    #[arg(skip)]
    pub recorded: String,
}

/// The flags of full-batch training.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Full batch", about = None, long_about = None)]
pub struct FullBatchOptions {
    /// Take every step on the whole graph, without sampling
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", hide_possible_values = true, hide_default_value = true, value_name = "BOOL")]
    pub full_batch: bool,
    /// Number of layers [default: 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=MAX_HOPS as i64))]
    pub layers: Option<u8>,
    /// Send each partition's halo rows while the next partition is computed
    #[arg(long, action = ArgAction::Set, default_value = "true", value_name = "BOOL")]
    pub pipeline: bool,
    /// Move partitions away from ranks that stay slower
    #[arg(long, action = ArgAction::Set, default_value = "true", value_name = "BOOL")]
    pub balance: bool,
}

/// The flags of the device pipeline.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "GPU", about = None, long_about = None)]
pub struct DeviceOptions {
    /// Device memory for rows and adjacency lists [default: what the steps leave free]
    #[arg(long, value_name = "SIZE")]
    pub device_cache: Option<ByteSize>,
    /// The adjacency lists' fraction of that memory
    #[arg(long, value_name = "FRACTION", default_value = "auto", value_parser = parse_fraction)]
    pub list_share: Fraction,
    /// The fraction of the steps that the device samples [default: auto on a GPU]
    #[arg(long, value_name = "FRACTION", value_parser = parse_fraction)]
    pub device_share: Option<Fraction>,
    /// Keep what the device lacks in pinned host memory, which its kernels read directly
    #[arg(long, action = ArgAction::Set, default_value = "true", value_name = "BOOL")]
    pub pinned: bool,
}

/// A number from 0 to 1, or `None` for `auto`.
#[derive(Clone, Copy, Debug)]
pub struct Fraction(Option<f64>);

fn parse_fraction(text: &str) -> Result<Fraction, &'static str> {
    match text.parse() {
        _ if text.eq_ignore_ascii_case("auto") => Ok(Fraction(None)),
        Ok(fraction @ 0.0..=1.0) => Ok(Fraction(Some(fraction))),
        _ => Err("give a number from 0 to 1, or auto"),
    }
}

fn parse_non_negative(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..f64::INFINITY).contains(value))
        .ok_or("give a number, 0 or more")
}

fn parse_probability(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..1.0).contains(value))
        .ok_or("give a number from 0 to below 1")
}

fn get_spelling(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

fn format_fanouts(fanouts: &[Fanout]) -> String {
    Vec::from_iter(fanouts.iter().map(Fanout::to_string)).join(",")
}

fn format_or_auto(value: Option<impl ToString>) -> String {
    value.map_or("auto".into(), |value| value.to_string())
}

fn to_string_map<'a>(
    entries: impl IntoIterator<Item = (&'a str, String)>,
) -> BTreeMap<String, String> {
    entries.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

impl TrainOptions {
    pub(super) fn get_source(&self) -> Result<&Path> {
        self.source
            .as_deref()
            .context("no SOURCE was given\n  help: run `bpb-train DATASET`, or see --help")
    }

    fn get_layer_count(&self, fanouts: &[Fanout]) -> usize {
        match self.full.layers {
            Some(layer_count) => layer_count.into(),
            None if self.full.full_batch && fanouts.iter().any(|&fanout| fanout != Fanout::All) => {
                DEFAULT_FULL_BATCH_LAYERS
            }
            None => fanouts.len(),
        }
    }

    /// Fails if some options contradict each other.
    fn check_consistency(&self, batches: &BatchOptions) -> Result<()> {
        let layer_count = self.get_layer_count(&batches.fanouts);
        let hop_count = batches.fanouts.len();
        ensure!(
            self.full.full_batch || layer_count == hop_count,
            "--layers is {layer_count}, but a sampled model has a layer for each of its {hop_count} fanouts\n  help: give {layer_count} --fanouts, or pass --full-batch"
        );
        ensure!(
            layer_count <= MAX_HOPS,
            "a model has at most {MAX_HOPS} layers, one for each of its hops"
        );
        ensure!(
            batches.negatives > 0.0,
            "a model learns links from --negatives, so that must be more than 0"
        );
        let link_flags = [
            ("--edge-type", batches.task_options.edge_type.is_some()),
            ("--keep-edge-types", !batches.keep_edge_types.is_empty()),
        ];
        for (flag, is_given) in link_flags {
            ensure!(
                !is_given || batches.task_options.task == Task::Link,
                "{flag} needs --task link"
            );
        }
        Ok(())
    }

    /// Returns the options that determine the steps. Their names and values are stored in checkpoints.
    fn record_plan(&self, batches: &BatchOptions) -> BTreeMap<String, String> {
        if self.full.full_batch {
            return to_string_map([
                ("seed", batches.seed.to_string()),
                ("sampler", "full-batch".into()),
            ]);
        }
        let type_fanouts = batches.task_options.type_fanouts.iter().flat_map(|by_type| &by_type.0);
        let type_fanouts =
            type_fanouts.map(|(name, fanouts)| format!("{name}={}", format_fanouts(fanouts)));
        let mut plan = vec![
            ("fanouts", format_fanouts(&batches.fanouts)),
            ("batch-size", batches.batch_size.to_string()),
            ("seed", batches.seed.to_string()),
            ("batching", batches.batching.unwrap_or(DEFAULT_BATCHING).to_string()),
            ("order", batches.order.to_string()),
            ("sequences", format_or_auto(batches.sequences)),
            ("sampler", batches.sampler.to_string()),
            ("task", get_spelling(batches.task_options.task)),
            ("weighted", batches.weighted.to_string()),
            ("temporal", batches.temporal.to_string()),
            ("type-fanouts", Vec::from_iter(type_fanouts).join(";")),
            ("keep-edge-types", batches.keep_edge_types.join(",")),
            ("negatives", format!("{} {}", batches.negatives, batches.negative_mode)),
        ];
        match batches.sampler {
            SamplerKind::Neighbor => {}
            SamplerKind::Labor => plan.push(("dependency", format_or_auto(batches.dependency))),
            SamplerKind::Block => plan.extend([
                ("blocks", batches.blocks.to_string()),
                ("block-nodes", batches.block_nodes.to_string()),
            ]),
        }
        to_string_map(plan)
    }

    fn record_options(&self, batches: &BatchOptions, dropout: DropoutConfig) -> RecordedOptions {
        let plan = self.record_plan(batches);
        let mut sampling = plan.clone();
        sampling.retain(|name, value| SAMPLING_FLAGS.contains(&name.as_str()) && !value.is_empty());
        let get_limit = |limit: Option<NonZeroUsize>| limit.map_or(0, NonZeroUsize::get);
        let shared = to_string_map([
            ("lr", format!("{:?}", self.lr)),
            ("weight-decay", format!("{:?}", self.weight_decay)),
            ("dropout", format!("{:?}", [dropout.hidden, dropout.input, dropout.attention])),
            ("epochs and max-steps", format!("{:?}", [self.epochs, self.max_steps].map(get_limit))),
            ("patience", get_limit(self.patience).to_string()),
            ("no-eval", self.no_eval.to_string()),
            ("balance", self.full.balance.to_string()),
            ("exchange", get_spelling(self.ranks.exchange)),
        ]);
        RecordedOptions { plan, sampling, shared }
    }

    /// Returns the configuration that these flags describe, or an error if they are inconsistent.
    pub(super) fn to_config(&self) -> Result<TrainConfig> {
        let batches = BatchOptions::from(self.batches.clone());
        self.check_consistency(&batches)?;
        let dropout = DropoutConfig {
            input: self.input_dropout,
            hidden: self.dropout,
            attention: self.attention_dropout.unwrap_or(self.dropout),
            key: fold_in(batches.seed, 1),
        };
        let DeviceOptions { device_cache, list_share, device_share, pinned } = self.device_pipeline;
        Ok(TrainConfig {
            source: self.get_source()?.into(),
            compute: ComputeConfig {
                device: self.device,
                cpu_backend: self.kernels,
                precision: self.precision,
                collective_backend: self.ranks.exchange,
            },
            model: ModelOptions {
                architecture: self.model,
                layer_count: self.get_layer_count(&batches.fanouts),
                hidden_width: self.hidden,
                head_count: self.heads,
                has_norm: self.norm,
                has_residual: self.residual,
            },
            dropout,
            optimizer: AdamConfig { learning_rate: self.lr, weight_decay: self.weight_decay },
            schedule: Schedule {
                max_epochs: self.epochs,
                max_steps: self.max_steps,
                patience: self.patience,
                evaluates: !self.no_eval,
            },
            output: self.out.clone().map(|directory| OutputConfig {
                directory,
                resumes: self.resume,
                overwrites: self.overwrite,
                checkpoint_interval: self.checkpoint_every,
                config_path: self.config.clone(),
                options_text: self.recorded.clone(),
            }),
            full_batch: self.full.full_batch.then_some(FullBatchConfig {
                is_pipelined: self.full.pipeline,
                rebalances: self.full.balance,
            }),
            device_pipeline: DevicePipelineConfig {
                is_requested: device_cache.is_some() || device_share.is_some(),
                cache_bytes: device_cache.map(|size| size.0),
                list_fraction: list_share.0,
                device_fraction: match device_share {
                    None => DeviceFraction::Default,
                    Some(Fraction(fraction)) => {
                        fraction.map_or(DeviceFraction::Auto, DeviceFraction::Fixed)
                    }
                },
                has_pinned_tier: pinned,
            },
            inference: self.inference.to_config(),
            recorded: self.record_options(&batches, dropout),
            batches,
        })
    }
}
