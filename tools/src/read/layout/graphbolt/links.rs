//! Converts the sets of a link prediction task to edge splits.

use std::io::{BufWriter, Seek};
use std::path::Path;

use anyhow::{Result, ensure};
use bpb_tabular::cell::Cell;
use bpb_tabular::npy::NpyArray;
use bpb_tabular::parallel::split_range;
use npyz::WriterBuilder;

use super::metadata::Task;
use crate::read::edges::EdgeTypeBuilder;
use crate::read::layout::inventory::Inventory;

const BLOCK_ROWS: usize = 1 << 16;

/// Returns the number of zeros in `labels`, or `None` unless it is one column of zeros and ones.
fn count_negatives(labels: &NpyArray) -> Result<Option<usize>> {
    if labels.column_count() != 1 {
        return Ok(None);
    }
    let mut negative_count = 0;
    for rows in split_range(0..labels.row_count(), BLOCK_ROWS) {
        let cells = labels.read_cells(rows)?;
        for index in 0..cells.len() {
            let Cell::Integer(label @ (0 | 1)) = cells.get(index) else { return Ok(None) };
            negative_count += usize::from(label == 0);
        }
    }
    Ok(Some(negative_count))
}

/// Copies the `positive_count` rows of `pairs` whose label is 1 to an array in `scratch`.
fn select_positives(
    pairs: &NpyArray,
    labels: &NpyArray,
    positive_count: usize,
    scratch: &Path,
) -> Result<NpyArray> {
    let mut file = tempfile::tempfile_in(scratch)?;
    let mut writer = npyz::WriteOptions::<u64>::new()
        .default_dtype()
        .shape(&[positive_count as u64, 2])
        .writer(BufWriter::new(&file))
        .begin_nd()?;
    for rows in split_range(0..pairs.row_count(), BLOCK_ROWS) {
        let cells = labels.read_cells(rows.clone())?;
        for (index, pair) in pairs.read_indices(rows)?.as_chunks::<2>().0.iter().enumerate() {
            if cells.get(index) == Cell::Integer(1) {
                writer.extend(*pair)?;
            }
        }
    }
    writer.finish()?;
    file.rewind()?;
    NpyArray::from_file(file, format!("the positive pairs of {}", pairs.name))
}

/// Reads the sets of `task` that belong to the current edge type, `type_name`, as its splits.
pub fn read_link_splits(
    metadata_path: &Path,
    task: &Task,
    type_name: &Option<String>,
    builder: &mut EdgeTypeBuilder<'_>,
    inventory: &mut Inventory,
) -> Result<()> {
    let sets = Vec::from_iter(task.list_sets().filter(|(_, set)| set.has_type(type_name)));
    let mut negative_counts = Vec::new();
    for (_, set) in &sets {
        negative_counts.push(match set.get_labels() {
            Some(labels) => count_negatives(&labels.open(metadata_path)?)?,
            None => Some(0),
        });
    }
    // Other labels are the edges' classes or values, among which 0 marks no negative pair.
    let negative_counts: Option<Vec<usize>> = negative_counts.into_iter().collect();
    for (index, (split, set)) in sets.into_iter().enumerate() {
        let Some(seeds) = set.get_seeds() else { continue };
        let mut pairs = seeds.open_and_mark_read(metadata_path)?;
        ensure!(
            pairs.column_count() == 2,
            "{}: the seeds of a link task have shape {:?}; expected [N, 2]",
            pairs.name,
            pairs.shape
        );
        if let (Some(labels), Some(negative_counts)) = (set.get_labels(), &negative_counts) {
            let labels = labels.open_and_mark_read(metadata_path)?;
            super::check_row_counts(&pairs, &labels)?;
            let negative_count = negative_counts[index];
            if negative_count > 0 {
                let positive_count = pairs.row_count() - negative_count;
                pairs =
                    select_positives(&pairs, &labels, positive_count, builder.scratch_directory())?;
                let path = seeds.path.display();
                inventory.add_unread(format!("{path} ({negative_count} negative pairs)"));
            }
        }
        builder.read_edge_split(split, pairs)?;
    }
    Ok(())
}
