//! Detects feature columns that duplicate the labels of a separate file under another name.

use std::ops::Range;

use anyhow::Result;
use bpb_tabular::parallel::split_range;

use crate::input::{Labels, RowSource};
use crate::read::matrix::list_input_offsets;

/// With fewer labels, or with a constant one, a feature may equal them by coincidence.
const MIN_LABEL_COUNT: usize = 32;

/// Returns the labels of `nodes` as numbers, with NaN for unknown. It is empty if they are vectors.
fn read_scalar_labels(labels: &Labels, nodes: Range<usize>) -> Result<Vec<f32>> {
    Ok(match labels {
        Labels::MultiClass { classes, names } => {
            let to_number = |&class: &i32| match names.get(class as usize) {
                Some(name) => name.parse().unwrap_or(f32::NAN),
                None if class < 0 => f32::NAN,
                None => class as f32,
            };
            classes[nodes].iter().map(to_number).collect()
        }
        Labels::Regression(rows) if rows.width() == 1 => rows.read_rows(nodes)?,
        Labels::Regression(_) | Labels::MultiLabel { .. } => Vec::new(),
    })
}

/// Returns the names of the scalar inputs of `features` that equal the label of every labelled
/// node.
pub fn find_label_copies(
    features: &dyn RowSource,
    labels: &Labels,
    node_count: usize,
) -> Result<Vec<String>> {
    let mut candidates = list_input_offsets(features);
    candidates.retain(|(_, input)| input.width == 1 && !input.name.is_empty());
    let mut label_count = 0;
    let mut first_label = None;
    let mut is_constant = true;
    for nodes in split_range(0..node_count, (1usize << 14).div_ceil(features.width())) {
        if candidates.is_empty() {
            break;
        }
        let labels = read_scalar_labels(labels, nodes.clone())?;
        if labels.iter().all(|label| label.is_nan()) {
            continue;
        }
        let rows = features.read_rows(nodes)?;
        for (row, label) in
            rows.chunks_exact(features.width()).zip(labels).filter(|pair| !pair.1.is_nan())
        {
            candidates.retain(|(offset, _)| row[*offset] == label);
            is_constant &= *first_label.get_or_insert(label) == label;
            label_count += 1;
        }
    }
    candidates.retain(|_| label_count >= MIN_LABEL_COUNT && !is_constant);
    Ok(candidates.into_iter().map(|(_, input)| input.name).collect())
}
