//! Writes the label column.

use anyhow::{Result, bail};
use bpb_wire::{Classes, Column, Dtype, Role};

use super::columns::ColumnWriter;
use crate::input::Labels;

/// Writes the label column, and returns a description of the labels for the manifest's notes.
/// `has_unit_axis` records that the input had shape `[N, 1]`. Fails on an infinite target.
pub fn write_labels(
    labels: Labels,
    columns: &mut ColumnWriter<'_>,
    has_unit_axis: bool,
) -> Result<&'static str> {
    let column = |dtype, width, classes| Column {
        classes,
        has_unit_axis,
        ..Column::new("label", Role::Label, dtype, width)
    };
    match labels {
        Labels::MultiClass { classes, names } => {
            let count = classes
                .iter()
                .map(|&class| (class + 1) as u32)
                .fold(names.len().max(1) as u32, u32::max);
            columns.write_scalars(
                column(Dtype::I32, 1, Some(Classes { count, names })),
                |_, node| classes[node],
            )?;
            Ok("one class for each node")
        }
        Labels::MultiLabel { rows, names } => {
            let column = column(
                Dtype::I8,
                rows.width(),
                Some(Classes { count: rows.width() as u32, names }),
            );
            columns.write_rows(column, |range| {
                Ok(rows
                    .read_rows(range)?
                    .into_iter()
                    .map(|value| if value.is_nan() { -1 } else { value as i8 })
                    .collect())
            })?;
            Ok("several classes for each node")
        }
        Labels::Regression(rows) => {
            columns.write_rows(column(Dtype::F32, rows.width(), None), |range| {
                let values = rows.read_rows(range.clone())?;
                if let Some(index) = values.iter().position(|value| value.is_infinite()) {
                    bail!(
                        "{}: a label is infinite",
                        rows.describe_location(range.start + index / rows.width())
                    );
                }
                // Every NaN is stored with the same bit pattern.
                Ok(values
                    .into_iter()
                    .map(|value| if value.is_nan() { f32::NAN } else { value })
                    .collect())
            })?;
            Ok("numbers to predict")
        }
    }
}
