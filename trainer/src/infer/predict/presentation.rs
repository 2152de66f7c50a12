//! The columns of a file of predictions for nodes.

use bpb_tabular::write::{Field, FieldType, FieldValues, Format};

use super::OutputKind;
use crate::model::{ModelConfig, Target, find_best_class};

/// The probability above which a multi-label class is predicted.
const THRESHOLD: f32 = 0.5;

/// Converts rows of scores, logits or embeddings to the columns of the file.
pub struct NodeColumns<'a> {
    target: &'a Target,
    /// The classes' names, or none.
    class_names: &'a [String],
    width: usize,
    has_class_column: bool,
    /// The name of the column that has the rows themselves, if they are written.
    value_column: Option<&'static str>,
    /// An npy file has a single array, in which multi-label classes are 0 or 1.
    is_array: bool,
}

impl<'a> NodeColumns<'a> {
    /// Returns the columns that `kind` selects for a model of `config` that predicts `target`.
    pub fn new(kind: OutputKind, target: &'a Target, format: Format, config: ModelConfig) -> Self {
        let is_array = format == Format::Npy;
        let value_column = match (kind, target) {
            (OutputKind::Embeddings, _) => Some("embedding"),
            (OutputKind::Logits, _) => Some("logit"),
            (_, Target::Values { .. }) => Some("value"),
            (OutputKind::Scores, _) => Some("score"),
            (OutputKind::Prediction, _) => None,
        };
        let is_embedding = kind == OutputKind::Embeddings;
        let width = if is_embedding && config.layer_count > 1 {
            config.hidden_width
        } else {
            config.output_width
        };
        let class_names = match target {
            Target::Class { names, .. } | Target::Classes { names, .. } if !is_embedding => {
                &names[..]
            }
            _ => &[],
        };
        let has_class_column =
            value_column.is_none() || (value_column == Some("score") && !is_array);
        Self {
            target,
            class_names,
            width: width as usize,
            has_class_column,
            value_column,
            is_array,
        }
    }

    /// Returns the columns that follow the ids.
    pub fn list_fields(&self) -> Vec<Field> {
        let class_field = match self.target {
            Target::Classes { .. } if self.is_array => {
                Field::new("classes", FieldType::Floats(self.width))
            }
            Target::Classes { .. } => Field::new("classes", FieldType::Text(0)),
            _ => match self.class_names.iter().map(|name| name.chars().count()).max() {
                Some(max_length) => Field::new("class", FieldType::Text(max_length)),
                None => Field::new("class", FieldType::Integer),
            },
        };
        let value_field = self.value_column.map(|name| Field {
            component_names: self.class_names.into(),
            ..Field::new(name, FieldType::Floats(self.width))
        });
        self.has_class_column.then_some(class_field).into_iter().chain(value_field).collect()
    }

    /// Returns the values of those columns for the rows in `values`.
    pub fn convert_rows(&self, values: &[f32]) -> Vec<FieldValues> {
        let get_name = |class: usize| {
            self.class_names.get(class).cloned().unwrap_or_else(|| class.to_string())
        };
        let rows = values.chunks(self.width);
        let classes = self.has_class_column.then(|| match self.target {
            Target::Classes { .. } if self.is_array => FieldValues::Floats(
                values.iter().map(|&score| f32::from(score > THRESHOLD)).collect(),
            ),
            Target::Classes { .. } => {
                let join_names = |row: &[f32]| {
                    Vec::from_iter(
                        (0..row.len()).filter(|&class| row[class] > THRESHOLD).map(get_name),
                    )
                    .join("|")
                };
                FieldValues::Texts(rows.map(join_names).collect())
            }
            _ if self.class_names.is_empty() => {
                FieldValues::Integers(rows.map(|row| find_best_class(row) as i128).collect())
            }
            _ => FieldValues::Texts(rows.map(|row| get_name(find_best_class(row))).collect()),
        });
        classes
            .into_iter()
            .chain(self.value_column.map(|_| FieldValues::Floats(values.into())))
            .collect()
    }
}
