//! Validation that rejects options which do not apply to the input.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use bpb_tabular::files::{self, Format};
use bpb_tabular::npy::NpyArray;

use super::options::InputOptions;
use super::paths::list_parts;
use crate::input::{GraphInput, Labels};

/// The conversions of the features that the output options request.
#[derive(Clone, Copy)]
pub struct FeatureConversions {
    /// Whether `--dtype` is set, which allows `f32` to round integers.
    pub has_dtype: bool,
    /// Whether `--normalize` is set.
    pub has_normalization: bool,
}

/// A kind of input that some options need.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OptionTarget {
    /// A node table, or a table or array of node features.
    FeatureTable,
    /// A table that may have a label column.
    LabelTable,
    /// A [`Self::LabelTable`] of any node type.
    AnyLabelTable,
    /// A table that may have a node id column.
    IdTable,
    /// A text or Parquet table of edges.
    EdgeTable,
    /// An [`Self::EdgeTable`], or an array whose columns are selected by index.
    EdgeColumns,
    /// An edge array whose layout, `[2, E]` or `[E, 2]`, is not fixed by its format.
    EdgeArray,
    /// A text table whose delimiter, header and decimal separator are not fixed by its format.
    TextTable,
    /// Several predefined splits, of which `--split-name` selects one.
    NamedSplits,
}

/// The targets of the options that select columns. A TOML schema sets these options per type.
pub const COLUMN_TARGETS: [OptionTarget; 5] = [
    OptionTarget::FeatureTable,
    OptionTarget::LabelTable,
    OptionTarget::IdTable,
    OptionTarget::EdgeTable,
    OptionTarget::EdgeColumns,
];

impl OptionTarget {
    fn describe(self) -> &'static str {
        match self {
            Self::FeatureTable => "table of nodes or features",
            Self::LabelTable | Self::AnyLabelTable => "table of nodes or labels",
            Self::IdTable => "table of nodes, features, labels or splits",
            Self::EdgeTable | Self::EdgeColumns => "table of edges",
            Self::EdgeArray => "array of edges with a configurable layout",
            Self::TextTable => {
                "text table with a configurable delimiter, header or decimal separator"
            }
            Self::NamedSplits => "named splits or array of several masks",
        }
    }
}

/// Returns whether any file of the `groups` of paths has one of `formats`.
fn has_format(groups: &[&[PathBuf]], formats: &[Format]) -> Result<bool> {
    for paths in groups {
        for part in list_parts(paths)? {
            if formats.contains(&files::detect_format(&part)?) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

fn has_several_masks(paths: &[PathBuf]) -> Result<bool> {
    for part in list_parts(paths)? {
        if files::detect_format(&part)? == Format::Npy && is_mask_matrix(&NpyArray::open(&part)?) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns whether the split `array` holds several masks, of which `--split-name` selects one.
pub fn is_mask_matrix(array: &NpyArray) -> bool {
    array.row_count() > 1 && array.column_count() > 1
}

impl InputOptions {
    /// Returns each flag that is set and requires a kind of input, paired with that kind.
    pub(super) fn list_dependent_flags(
        &self,
    ) -> impl Iterator<Item = (&'static str, OptionTarget)> {
        let hints = &self.hints;
        // The value `none` selects no column, so it is valid for any input.
        let selects_column = |columns: &[String]| columns.iter().any(|column| column != "none");
        let flags = [
            ("--id-column", hints.id_column.is_some(), OptionTarget::IdTable),
            ("--label-column", selects_column(&hints.label_column), OptionTarget::LabelTable),
            ("--label-separator", hints.label_separator.is_some(), OptionTarget::AnyLabelTable),
            (
                "--feature-columns",
                selects_column(&hints.feature_columns),
                OptionTarget::FeatureTable,
            ),
            ("--ignore-columns", !hints.ignore_columns.is_empty(), OptionTarget::LabelTable),
            ("--source-column", hints.source_column.is_some(), OptionTarget::EdgeColumns),
            ("--destination-column", hints.destination_column.is_some(), OptionTarget::EdgeColumns),
            (
                "--time-column",
                selects_column(hints.time_column.as_slice()),
                OptionTarget::EdgeTable,
            ),
            (
                "--weight-column",
                selects_column(hints.weight_column.as_slice()),
                OptionTarget::EdgeTable,
            ),
            (
                "--edge-feature-columns",
                selects_column(&hints.edge_feature_columns),
                OptionTarget::EdgeTable,
            ),
            ("--edge-layout", hints.edge_layout.is_some(), OptionTarget::EdgeArray),
            ("--separator", hints.separator.is_some(), OptionTarget::TextTable),
            ("--header", hints.header.is_some(), OptionTarget::TextTable),
            ("--decimal", hints.decimal.is_some(), OptionTarget::TextTable),
            ("--split-name", self.split_name.is_some(), OptionTarget::NamedSplits),
        ];
        flags.into_iter().filter_map(|(flag, is_set, target)| is_set.then_some((flag, target)))
    }

    /// Returns whether the files that these options name include `target`.
    pub(super) fn has_target(&self, target: OptionTarget) -> Result<bool> {
        const TABLES: &[Format] = &[Format::Text, Format::Parquet];
        let Self { edges, nodes, features, labels, train, valid, test, .. } = self;
        match target {
            // `--nodes` reads an array as a table too.
            OptionTarget::FeatureTable
            | OptionTarget::LabelTable
            | OptionTarget::AnyLabelTable
            | OptionTarget::IdTable
                if !nodes.is_empty() =>
            {
                Ok(true)
            }
            // An array's columns are selected by index.
            OptionTarget::FeatureTable => {
                has_format(&[features], &[Format::Npy, Format::Text, Format::Parquet])
            }
            OptionTarget::LabelTable | OptionTarget::AnyLabelTable => {
                has_format(&[features, labels], TABLES)
            }
            OptionTarget::IdTable => has_format(&[features, labels, train, valid, test], TABLES),
            OptionTarget::EdgeTable => has_format(&[edges], TABLES),
            // An array may have been saved as a table: the Python client does so for string ids.
            OptionTarget::EdgeArray | OptionTarget::EdgeColumns => {
                has_format(&[edges], &[Format::Npy, Format::Text, Format::Parquet])
            }
            OptionTarget::TextTable => has_format(&self.list_path_groups(), &[Format::Text]),
            OptionTarget::NamedSplits => has_several_masks(&[&train[..], valid, test].concat()),
        }
    }

    /// Fails for the first option whose target is absent from the input, unless `is_exempt` accepts
    /// it.
    pub(super) fn check_targets(&self, is_exempt: impl Fn(OptionTarget) -> bool) -> Result<()> {
        for (flag, target) in self.list_dependent_flags() {
            ensure!(
                is_exempt(target) || self.has_target(target)?,
                "{flag} cannot apply: the input has no {}\n  help: remove the option",
                target.describe()
            );
        }
        Ok(())
    }

    /// Fails if a column option is set but there is no table that it could apply to.
    pub(super) fn check_column_targets(&self) -> Result<()> {
        self.check_targets(|target| !COLUMN_TARGETS.contains(&target))
    }

    /// Fails if any of `flags` is set. The dataset format named `layout` determines their values.
    pub(super) fn check_flags_unset(&self, flags: &[&str], layout: &str) -> Result<()> {
        match self.list_dependent_flags().find(|(flag, _)| flags.contains(flag)) {
            Some((flag, _)) => {
                bail!(
                    "{flag} cannot apply: the {layout} format determines this setting\n  help: remove the option"
                )
            }
            None => Ok(()),
        }
    }

    /// Fails for the first option that requires data which `input` does not contain.
    pub(super) fn check_contents(
        &self,
        input: &GraphInput,
        conversions: FeatureConversions,
    ) -> Result<()> {
        let has_labels = input.nodes.iter().any(|nodes| nodes.labels.is_some());
        let has_features = input.nodes.iter().any(|nodes| nodes.features.is_some());
        let has_times = input.edges.iter().any(|(edges, _)| edges.attributes.times.is_some());
        // `--dtype` also permits rounding the integers in edge features and regression targets.
        let has_other_floats = input
            .edges
            .iter()
            .any(|(edges, _)| edges.attributes.features.is_some())
            || input.nodes.iter().any(|nodes| matches!(nodes.labels, Some(Labels::Regression(_))));
        let hints = &self.hints;
        for (flag, is_set, is_present, contents) in [
            ("--label-kind", hints.label_kind.is_some(), has_labels, "labels"),
            ("--label-separator", hints.label_separator.is_some(), has_labels, "labels"),
            ("--time-format", hints.time_format.is_some(), has_times, "edge times"),
            ("--normalize", conversions.has_normalization, has_features, "node features"),
            ("--dtype", conversions.has_dtype, has_features || has_other_floats, "node features"),
        ] {
            ensure!(
                is_present || !is_set,
                "{flag} cannot apply: the input has no {contents}\n  help: remove the option"
            );
        }
        Ok(())
    }
}
