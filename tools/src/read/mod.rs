//! Readers for the input files of `bpb ingest`. Each file is decoded as a table, an array or a
//! sparse matrix, and its contents are added to a `GraphBuilder`.

mod context;
mod edges;
mod graph_builder;
mod layout;
mod matrix;
mod node_set;
mod nodes;
mod notes;
mod option_targets;
mod options;
mod paths;
mod split_names;

use anyhow::{Result, ensure};

use crate::input::{GraphInput, HOMOGENEOUS_TYPE_NAMES, IngestResources};
use context::ReadContext;
use graph_builder::GraphBuilder;

pub(crate) use option_targets::FeatureConversions;
pub use options::{EdgeLayout, InputOptions, LabelKind, SplitFractions, TableHints};

pub use crate::input::SplitMethod;

/// Reads the graph that `options` describes. Fails if the input has nothing that `conversions`
/// could apply to.
pub(crate) fn read_input(
    options: &InputOptions,
    conversions: FeatureConversions,
    resources: IngestResources<'_>,
) -> Result<GraphInput> {
    let context =
        ReadContext { options: options.clone(), is_exact: !conversions.has_dtype, resources };
    let mut graph_builder = GraphBuilder::new(context);
    let unread = match &options.from {
        Some(path) => layout::read_layout(path, &mut graph_builder)?,
        None => {
            options.check_targets(|_| false)?;
            graph_builder.read_homogeneous(|graph_builder| {
                graph_builder.get_homogeneous_nodes().read_node_files()?;
                graph_builder
                    .add_edge_type(HOMOGENEOUS_TYPE_NAMES, |builder| builder.read_edge_files())
            })?;
            None
        }
    };
    ensure!(
        graph_builder.iter_node_types().len() == 1
            || ([&options.train, &options.valid, &options.test]
                .iter()
                .all(|paths| paths.is_empty())
                && options.assignment.is_none()),
        "--train, --valid, --test and --assignment are ambiguous for a graph with several node types\n  help: set them in the node type's section of a TOML schema"
    );
    for builder in graph_builder.iter_node_types() {
        builder.read_split_files()?;
    }
    let has_node_split =
        graph_builder.iter_node_types().any(|builder| builder.options().split.is_some());
    let mut input = graph_builder.finish()?;
    options.check_contents(&input, conversions)?;
    ensure!(
        options.seed == 0
            || has_node_split
            || input.edges.iter().any(|(edges, _)| edges.split.is_some()),
        "--seed cannot apply: nothing is split at random\n  help: pass --split or --edge-split, or remove the option"
    );
    input.notes.extend(unread.map(|items| ("unread".into(), items)));
    Ok(input)
}
