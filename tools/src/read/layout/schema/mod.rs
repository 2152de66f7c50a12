//! A TOML schema: a section for each node type and each edge type, whose keys are `bpb ingest`'s
//! flags.

mod keys;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bpb_tabular::files;
use serde::Deserialize;
use toml::{Spanned, Value};

use crate::read::graph_builder::{GraphBuilder, parse_edge_type};
use crate::read::nodes::EdgeDeclaration;
use crate::read::option_targets::OptionTarget;
use crate::read::options::InputOptions;
use keys::{EDGE_KEYS, Fields, NODE_KEYS, check_key_combinations, insert_field};

type Section = BTreeMap<Spanned<String>, Value>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Schema {
    nodes: BTreeMap<Spanned<String>, Section>,
    edges: BTreeMap<Spanned<String>, Section>,
}

struct SchemaFile<'a> {
    path: &'a Path,
    text: String,
    /// The command-line options.
    user_options: InputOptions,
}

impl SchemaFile<'_> {
    fn describe_location(&self, span: Range<usize>) -> String {
        format!(
            "{}, line {}",
            self.path.display(),
            1 + self.text[..span.start].matches('\n').count()
        )
    }

    /// Deserializes `section`, and fills in unset values from the command-line options.
    fn parse_section(
        &self,
        name: &Spanned<String>,
        section: &Section,
        valid_keys: &'static str,
    ) -> Result<InputOptions> {
        let mut fields = Fields::new();
        for (key, value) in section {
            insert_field(&mut fields, key.get_ref(), value, valid_keys)
                .with_context(|| self.describe_location(key.span()))?;
        }
        check_key_combinations(&fields).with_context(|| self.describe_location(name.span()))?;
        let mut options = InputOptions::deserialize(&fields)?;
        let user_options = &self.user_options;
        let InputOptions {
            edges,
            nodes,
            features,
            labels,
            train,
            valid,
            test,
            edge_times,
            edge_weights,
            edge_features,
            assignment,
            ..
        } = &mut options;
        let paths = [
            edges,
            nodes,
            features,
            labels,
            train,
            valid,
            test,
            edge_times,
            edge_weights,
            edge_features,
        ];
        for path in paths.into_iter().flatten().chain(assignment) {
            *path = self.path.with_file_name("").join(&path);
        }

        // The other targets are checked as the files are read, or may be another section's.
        options
            .check_targets(|target| target != OptionTarget::TextTable)
            .with_context(|| self.describe_location(name.span()))?;

        options.undirected |= user_options.undirected;
        options.drop_dangling |= user_options.drop_dangling;
        options.seed = if options.seed == 0 { user_options.seed } else { options.seed };
        options.split = options.split.or(user_options.split.filter(|_| options.train.is_empty()));
        options.split_name = options.split_name.or(user_options.split_name.clone());
        if options.edge_split.is_none() {
            options.edge_split = user_options.edge_split;
            options.edge_split_by = user_options.edge_split_by;
        }
        let hints = &mut options.hints;
        let user_options = &user_options.hints;
        hints.separator = hints.separator.or(user_options.separator);
        hints.header = hints.header.or(user_options.header);
        hints.decimal = hints.decimal.or(user_options.decimal);
        hints.label_kind = hints.label_kind.or(user_options.label_kind);
        hints.label_separator = hints.label_separator.or(user_options.label_separator);
        hints.edge_layout = hints.edge_layout.or(user_options.edge_layout);
        hints.time_format = hints.time_format.take().or(user_options.time_format.clone());
        Ok(options)
    }
}

/// Reads the graph that the TOML schema at `path` describes. Returns the targets of the
/// command-line options that some section has.
pub fn read_schema(path: &Path, graph_builder: &mut GraphBuilder<'_>) -> Result<Vec<OptionTarget>> {
    let text = std::io::read_to_string(files::open_text(path)?)
        .with_context(|| path.display().to_string())?;
    let schema: Schema = toml::from_str(&text).with_context(|| path.display().to_string())?;
    let file = SchemaFile { path, text, user_options: graph_builder.options().clone() };
    ensure!(
        !file.user_options.has_per_type_options(),
        "{}: column options, split files and edge attribute files apply to a single type\n  help: set them in its section of the schema, not as flags",
        path.display()
    );
    // The whole schema is validated before any data file is read.
    for (name, section) in &schema.nodes {
        let builder = graph_builder
            .add_node_type(name.get_ref())
            .with_context(|| file.describe_location(name.span()))?;
        *builder.options_mut() = file.parse_section(name, section, NODE_KEYS)?;
        if let Some((key, count)) =
            section.iter().find(|(key, _)| key.get_ref().eq_ignore_ascii_case("count"))
        {
            let Some(count @ 1..) =
                count.as_integer().filter(|_| builder.options().nodes.is_empty())
            else {
                bail!(
                    "{}: count must be a positive integer, and is allowed only for a node type without a file",
                    file.describe_location(key.span())
                )
            };
            builder.set_node_count(&file.describe_location(key.span()), count as usize)?;
        }
    }
    let mut edge_sections = Vec::new();
    for (name, section) in &schema.edges {
        let options = file.parse_section(name, section, EDGE_KEYS)?;
        let names = parse_edge_type(name.get_ref(), ":").and_then(|names| {
            ensure!(!options.edges.is_empty(), "the edge type has no file");
            graph_builder.check_endpoint_types(names).map(|()| names)
        });
        edge_sections.push((names.with_context(|| file.describe_location(name.span()))?, options));
    }
    let edge_types =
        Vec::from_iter(edge_sections.iter().map(|([source, _, destination], options)| {
            EdgeDeclaration::new(options, [source, destination])
        }));
    for builder in graph_builder.iter_node_types() {
        builder.declare_edge_types(edge_types.clone());
        builder.read_node_files()?;
    }
    edge_sections.sort_by_key(|edge_section| edge_section.0);
    for (names, options) in &edge_sections {
        graph_builder.add_edge_type(*names, |builder| {
            *builder.options_mut() = options.clone();
            builder.read_edge_files()
        })?;
    }
    let node_sections = graph_builder.iter_node_types().map(|builder| builder.options());
    let sections =
        Vec::from_iter(node_sections.chain(edge_sections.iter().map(|(_, options)| options)));
    let mut targets = Vec::new();
    for (_, target) in file.user_options.list_dependent_flags() {
        for options in &sections {
            if options.has_target(target)? {
                targets.push(target);
                break;
            }
        }
    }
    Ok(targets)
}
