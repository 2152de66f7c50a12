//! Derives the engine's requests from [`BatchOptions`]: the batch spec and the workload.

use bpb_engine::{EdgeIds, Workload};
use bpb_wire::{
    BatchSpec, ColumnId, EdgeTypeId, Extent, Role, SamplingStrategy, Schema, Split,
    TargetEdgeFilter,
};

use crate::{BatchOptions, Error, Prefetch, Result, SamplerKind, TemporalStrategy};

/// Returns the spec of batches with `columns`. For link prediction, it is the training spec. Fails
/// if `options` name an unknown edge type, or combine incompatible sampling strategies.
pub fn build_spec(
    schema: &Schema,
    options: &BatchOptions,
    columns: Vec<(ColumnId, Extent)>,
) -> Result<BatchSpec> {
    let task_options = &options.task_options;
    let mut sampling_options =
        task_options.resolve_sampling_options(schema, options.fanouts.len())?;
    sampling_options.target_edge_filter = task_options
        .find_target_edge_type(schema)?
        .map(|edge_type| TargetEdgeFilter::for_prediction(edge_type, Split::Train));
    sampling_options.unfiltered_edge_types =
        find_kept_types(schema, options, sampling_options.target_edge_filter)?;
    sampling_options.strategy =
        select_strategy(options).map_err(|reason| Error::BadRequest(reason.into()))?;
    Ok(BatchSpec {
        max_step_bytes: options.batch_memory.map(|size| size.0),
        sampling_options,
        ..BatchSpec::new(options.fanouts.clone(), columns)
    })
}

fn select_strategy(options: &BatchOptions) -> Result<SamplingStrategy, &'static str> {
    match (options.weighted, options.temporal == TemporalStrategy::Latest) {
        (false, false) => Ok(SamplingStrategy::Uniform),
        _ if options.sampler == SamplerKind::Labor => {
            Err("the labor sampler supports neither weighted nor latest-edge sampling")
        }
        (true, true) => Err("weighted sampling and latest-edge sampling are mutually exclusive"),
        (true, false) => Ok(SamplingStrategy::Weighted),
        (false, true) => Ok(SamplingStrategy::Latest),
    }
}

/// Returns the edge types of `options.keep_edge_types` and their reverses, which `target_filter`
/// does not filter. Fails if one is unknown or is the predicted type.
pub fn find_kept_types(
    schema: &Schema,
    options: &BatchOptions,
    target_filter: Option<TargetEdgeFilter>,
) -> Result<Vec<EdgeTypeId>> {
    let mut kept_types = Vec::new();
    for name in &options.keep_edge_types {
        let edge_type = schema.find_edge_type(Some(name)).map_err(Error::BadRequest)?;
        if target_filter.is_some_and(|target_filter| target_filter.edge_type == Some(edge_type)) {
            return Err(Error::BadRequest(format!(
                "--keep-edge-types: {name} is the predicted edge type"
            )));
        }
        kept_types.push(edge_type);
        // The reverse type has the same pairs, so it is kept too, unless it is the predicted
        // type.
        let reverse = schema.edge_types[edge_type].reverse;
        kept_types.extend(reverse.filter(|_| {
            reverse != target_filter.and_then(|target_filter| target_filter.edge_type)
        }));
    }
    Ok(kept_types)
}

/// Describes the batches to plan memory for. With `options.threads`, the budget must hold
/// `prefetch.slot_count` slots. Without it, the engine may lower the count to that of one thread.
pub fn build_workload(
    options: &BatchOptions,
    columns: &[(Role, Extent)],
    prefetch: Option<Prefetch>,
) -> Workload {
    let slots = prefetch.map(|prefetch| match options.threads {
        Some(_) => prefetch.slot_count..=prefetch.slot_count,
        None => prefetch.min_slots()..=prefetch.slot_count,
    });
    Workload {
        fanouts: options.fanouts.clone(),
        batch_size: options.batch_size.get(),
        columns: columns.into(),
        edge_ids: EdgeIds::Never,
        task_options: options.task_options.clone(),
        slots,
    }
}
