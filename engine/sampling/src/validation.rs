//! Validation of requests, before any of their values is used as an index.

use bpb_core::{Error, Result, require};
use bpb_wire::limits::{MAX_BATCH_COLUMNS, MAX_BLOCKS, MAX_HOPS};
use bpb_wire::{
    BatchSpec, Column, ColumnId, Dtype, EdgeAttributeSet, EdgeTypeId, Fanout, HopSamplingParams,
    NodeId, NodeTypeId, Role, SamplerInput, SamplingMethod, SamplingOptions, SamplingStrategy,
    Schema, TargetEdgeFilter,
};

/// Validates requests against a graph's schema. Each failure is an [`Error::BadRequest`].
#[derive(Clone, Copy)]
pub struct RequestValidator<'a> {
    schema: &'a Schema,
    has_edge_ids: bool,
}

impl<'a> RequestValidator<'a> {
    /// Creates a validator that accepts requests for edge ids and features only with
    /// `has_edge_ids`.
    pub fn new(schema: &'a Schema, has_edge_ids: bool) -> Self {
        Self { schema, has_edge_ids }
    }

    /// Fails if one of `nodes` is not in the graph.
    pub fn check_nodes(&self, nodes: &[NodeId]) -> Result<()> {
        let node_count = self.schema.node_count();
        let max_id = nodes.iter().map(|node| node.0).max();
        match max_id.filter(|&node| node >= node_count) {
            Some(node) => Err(Error::BadRequest(format!(
                "there is no node {node}: the graph has {node_count} nodes"
            ))),
            None => Ok(()),
        }
    }

    /// Validates the seeds, times, excluded pairs and blocks of `step`.
    pub fn check_step(&self, step: &SamplerInput) -> Result<()> {
        check_length("times", step.times.len(), step.seeds.len())?;
        check_length("seed_pairs", step.seed_pairs.len(), step.times.len())?;
        check_excluded(&step.excluded_pairs)?;
        self.check_nodes(&step.seeds).and(check_sampling_method(&step.method))
    }

    /// Validates `params` for a hop from `node_count` nodes.
    pub fn check_hop_params(&self, params: &HopSamplingParams, node_count: usize) -> Result<()> {
        check_length("filters", params.node_filters.len(), node_count)?;
        check_excluded(&params.excluded_pairs)?;
        self.check_sampling_options(&params.options, params.edge_attribute_set)
            .and(check_sampling_method(&params.method))
    }

    fn check_sampling_options(
        &self,
        options: &SamplingOptions,
        attributes: EdgeAttributeSet,
    ) -> Result<()> {
        let edge_types = &self.schema.edge_types;
        let referenced_types =
            options.type_fanouts.iter().map(|entry| entry.0).chain(
                options.target_edge_filter.and_then(|target_filter| target_filter.edge_type),
            );
        if let Some(edge_type) = referenced_types.max() {
            require(edge_type.index() < edge_types.len(), || {
                format!(
                    "edge type {edge_type} is out of range: there are only {} edge types",
                    edge_types.len()
                )
            })?;
        }
        for (strategy, role, flag) in [
            (SamplingStrategy::Weighted, Role::Weight, "weight"),
            (SamplingStrategy::Latest, Role::Time, "time"),
        ] {
            require(
                options.strategy != strategy
                    || edge_types.iter().any(|edges| edges.find_column(role).is_some()),
                || {
                    format!(
                        "the graph's edges have no {flag}s\n  help: ingest it with --{flag}-column"
                    )
                },
            )?;
        }
        check_weights(self.schema, options)?;
        check_siblings(self.schema, options)?;
        require(self.has_edge_ids || !(attributes.ids || attributes.features), || {
            "the graph was opened without its edges' ids and features".into()
        })
    }

    /// Fails unless `column` has a row for each of `nodes`.
    pub fn check_rows(&self, column: ColumnId, nodes: &[NodeId]) -> Result<()> {
        self.check_nodes(nodes)?;
        let (node_type, _) = self.get_column_with_node_type(column)?;
        let schema = self.schema;
        let ids = self.schema.node_id_range(node_type);
        require(
            !schema.is_heterogeneous() || nodes.iter().all(|node| ids.contains(&node.0)),
            || {
                format!(
                    "column {} has rows only for nodes of type {:?}",
                    column.0, schema.node_types[node_type].name
                )
            },
        )
    }

    /// Validates the hops, columns and sampling options of `spec`.
    pub fn check_spec(&self, spec: &BatchSpec) -> Result<()> {
        require(spec.fanouts.len() <= MAX_HOPS, || {
            format!(
                "fanouts has length {}, but a batch has at most {MAX_HOPS} hops",
                spec.fanouts.len()
            )
        })?;
        require(spec.columns.len() <= MAX_BATCH_COLUMNS, || {
            let count = spec.columns.len();
            format!(
                "columns has length {count}, but a batch has at most {MAX_BATCH_COLUMNS} columns"
            )
        })?;
        self.check_sampling_options(&spec.sampling_options, spec.edge_attribute_set)?;
        spec.columns.iter().try_for_each(|&(column, _)| self.get_row_bytes(column).map(drop))
    }

    /// Returns the schema of the node column `column`. Fails if there is no such column.
    pub fn get_column(&self, column: ColumnId) -> Result<&'a Column> {
        Ok(self.get_column_with_node_type(column)?.1)
    }

    /// Like [`Self::get_column`], and also returns the node type that the column belongs to.
    pub fn get_column_with_node_type(&self, column: ColumnId) -> Result<(NodeTypeId, &'a Column)> {
        let found = self.schema.get_node_column(column);
        found.ok_or_else(|| Error::BadRequest(format!("there is no column {}", column.0)))
    }

    /// Returns the size of one row of `column`. Fails for a text column, whose rows vary in length.
    pub fn get_row_bytes(&self, column: ColumnId) -> Result<usize> {
        let column = self.get_column(column)?;
        require(column.dtype != Dtype::Text, || {
            format!("column {:?} holds text, not rows of numbers", column.name)
        })?;
        Ok(column.row_bytes())
    }

    /// Fails unless `output` has exactly the size of `row_count` rows of `column`.
    pub fn check_row_output(
        &self,
        column: ColumnId,
        row_count: usize,
        output: &[u8],
    ) -> Result<()> {
        let row_bytes = self.get_row_bytes(column)?;
        require(output.len() == row_count * row_bytes, || {
            format!(
                "output has {} bytes, expected {row_count} rows of {row_bytes} bytes",
                output.len()
            )
        })
    }

    /// Fails unless `column` is a text column.
    pub fn check_text_column(&self, column: ColumnId) -> Result<()> {
        let column = self.get_column(column)?;
        require(column.dtype == Dtype::Text, || {
            format!("column {:?} holds numbers, not text", column.name)
        })
    }
}

fn check_length(name: &str, length: usize, expected: usize) -> Result<()> {
    require(length == 0 || length == expected, || {
        format!("{name} has length {length}, expected 0 or {expected}")
    })
}

fn check_excluded(excluded: &[[u64; 2]]) -> Result<()> {
    require(excluded.is_sorted(), || "the excluded pairs must be in ascending order".into())
}

fn check_weights(schema: &Schema, options: &SamplingOptions) -> Result<()> {
    if options.strategy != SamplingStrategy::Weighted {
        return Ok(());
    }
    for (index, edges) in schema.iter_edge_types() {
        let is_signed =
            edges.find_column(Role::Weight).is_some_and(|found| found.1.has_negative_values);
        // An edge type whose edges are all taken, or all skipped, is not sampled by weight.
        let is_sampled = options.type_fanouts.iter().find(|entry| entry.0 == index).is_none_or(
            |(_, fanouts)| fanouts.iter().any(|fanout| matches!(fanout, Fanout::AtMost(1..))),
        );
        require(!(is_signed && is_sampled), || {
            format!(
                "weighted sampling needs weights of 0 or more, and edge type {} has negative ones\n  help: sample uniformly, or ingest another --weight-column",
                schema.get_canonical_edge_type(index).join(":")
            )
        })?;
    }
    Ok(())
}

/// Held-out pairs can be hidden in a sibling edge type only if it has a sibling splits column.
fn check_siblings(schema: &Schema, options: &SamplingOptions) -> Result<()> {
    let Some(target_filter) = options
        .target_edge_filter
        .filter(|target_filter| target_filter.visible_splits != TargetEdgeFilter::ALL_SPLITS)
    else {
        return Ok(());
    };
    let has_column = |index: EdgeTypeId, role| schema.edge_types[index].find_column(role).is_some();
    let edge_types = schema.edge_type_ids();
    for index in edge_types.clone().filter(|&index| !has_column(index, Role::SiblingSplits)) {
        let target = edge_types.clone().find(|&target| {
            schema.are_siblings(target, index)
                && target_filter.is_target(schema, target)
                && has_column(target, Role::Split)
        });
        if let Some(target) = target.filter(|_| !options.unfiltered_edge_types.contains(&index)) {
            let [target, sibling] =
                [target, index].map(|index| schema.get_canonical_edge_type(index).join(":"));
            return Err(Error::BadRequest(format!(
                "the dataset does not record which edges of {sibling} join the held-out pairs of {target}\n  help: ingest it again, or leave them visible with --keep-edge-types {sibling}"
            )));
        }
    }
    Ok(())
}

fn check_sampling_method(method: &SamplingMethod) -> Result<()> {
    let SamplingMethod::Block { blocks } = method else { return Ok(()) };
    require(blocks.len() <= MAX_BLOCKS, || {
        format!("blocks has length {}, but a step has at most {MAX_BLOCKS} blocks", blocks.len())
    })?;
    let is_sorted = blocks.iter().flat_map(|block| [block.start, block.end]).is_sorted();
    require(is_sorted, || "blocks must be in ascending order and must not overlap".into())
}
