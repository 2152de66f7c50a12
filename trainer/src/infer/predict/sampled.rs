//! Prediction on batches that are sampled as training's were.
//!
//! Ranks take the batches of a single process in turn, so the output does not depend on their
//! number.

use std::time::Instant;

use anyhow::Result;
use bpb_client::{
    BatchOptions, BatchingMode, EdgeExclusion, ItemSet, NegativeSamplingOptions, Plan, Rank,
};
use bpb_wire::Time;
use tch::{Kind, Tensor};

use super::request::{OutputWriter, Request, broadcast_values};
use super::{Job, Outcome};
use crate::data::{DegreeSource, InputBuilder};
use crate::infer::sampled::SampledInference;
use crate::ops::layout::get_row_bytes;
use crate::torch::copy_elements;

/// Computes the request of `job` with training's `options`. Only rank 0 has a `writer`.
pub(super) fn run(
    job: &Job<'_>,
    options: &BatchOptions,
    mut writer: Option<&mut OutputWriter<'_>>,
) -> Result<Outcome> {
    let &Job { group, graph, model, request, layer_count, .. } = job;
    let start = Instant::now();
    let inputs = InputBuilder::new(graph, model.config.architecture, DegreeSource::Batch, None)?;
    let inference = SampledInference::new(model, &inputs, options);
    let (plan, width) = match request {
        Request::Nodes { node_type, nodes, .. } => {
            let width = model.get_layers(layer_count - 1)[*node_type].output_width;
            (inference.plan_nodes(&broadcast_values(group, nodes)?, Rank::SINGLE_PROCESS)?, width)
        }
        Request::Pairs { edge_type, pairs, .. } => {
            let mut pairs = ItemSet {
                sources: broadcast_values(group, &pairs.sources)?,
                nodes: broadcast_values(group, &pairs.nodes)?,
                times: broadcast_values(
                    group,
                    &Vec::from_iter(pairs.times.iter().map(|time| time.0)),
                )?
                .into_iter()
                .map(Time)
                .collect(),
            };
            // A time gives each pair a subgraph of its own, which lacks only its own edge.
            pairs.times.resize(pairs.nodes.len(), Time::UNLIMITED);
            let pairing = NegativeSamplingOptions {
                ratio: 0.0,
                exclusion: EdgeExclusion::Link,
                ..NegativeSamplingOptions::from_options(options, *edge_type)
            };
            let plan = Plan::for_items(
                graph,
                &inference.options,
                pairs,
                Some(pairing),
                BatchingMode::Count,
                Rank::SINGLE_PROCESS,
            )?;
            (plan.with_fixed_samples(), 1)
        }
    };

    let rank = group.get_logical_rank();
    let mut remaining_rounds = plan.steps_per_epoch().div_ceil(rank.count);
    let mut gather_round = |outputs: &[u8]| {
        let mut messages = vec![Vec::new(); rank.count];
        messages[group.to_logical_rank(0)] = outputs.into();
        for bytes in group.all_to_all(messages)?.iter().filter(|bytes| !bytes.is_empty()) {
            let shape = [(bytes.len() as u64 / get_row_bytes(width)) as i64, width as i64];
            let writer = writer.as_mut().expect("only rank 0 receives outputs");
            writer.write_outputs(Tensor::f_from_data_size(bytes, &shape, Kind::Float)?)?;
        }
        anyhow::Ok(())
    };
    let mut row_count = 0;
    let steps = plan.epoch(0).skip(rank.index).step_by(rank.count);
    inference.visit_batches(request.get_link_filter(), steps, |batch| {
        let outputs = match request {
            Request::Nodes { .. } => inference.compute_seed_rows(batch, layer_count)?,
            Request::Pairs { edge_type, .. } => {
                inference.compute_pair_embeddings(batch, *edge_type)?.compute_logits()?
            }
        };
        row_count += outputs.size()[0] as usize;
        remaining_rounds -= 1;
        gather_round(&copy_elements(&outputs))
    })?;
    // The last round may have no batch for this rank.
    for _ in 0..remaining_rounds {
        gather_round(&[])?;
    }
    Ok(Outcome { row_count, inference_seconds: start.elapsed().as_secs_f64(), spilled_bytes: 0 })
}
