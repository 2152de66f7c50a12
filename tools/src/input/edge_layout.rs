//! The layout of the row of 32-bit words in which an edge's attributes pass through every sort.

use std::ops::Range;

use bpb_wire::{Column, Dtype, Role, Time, TimeScale};

/// The layout of an attribute row: time, weight, features, split, then sibling splits.
#[derive(Clone, Copy, Default)]
pub struct EdgeAttributeLayout {
    /// The stored data type of the times, if there are any. A row holds a [`Time`].
    pub time_dtype: Option<Dtype>,
    /// The scale of the times.
    pub time_scale: TimeScale,
    /// Whether a row has a weight.
    pub(super) has_weights: bool,
    /// Whether any weight is negative.
    pub(super) has_negative_weights: bool,
    /// The number of features in a row.
    pub(super) feature_width: usize,
    /// Whether a row has the edge's split.
    pub has_splits: bool,
    /// Whether a row has the splits of the edge's node pair in sibling edge types.
    pub has_sibling_splits: bool,
    /// The number of edges in no split and in each split, if a `SplitRule` assigned them.
    pub split_counts: [u64; 4],
}

impl EdgeAttributeLayout {
    fn get_column_widths(self) -> [usize; 5] {
        [
            2 * usize::from(self.time_dtype.is_some()),
            self.has_weights.into(),
            self.feature_width,
            self.has_splits.into(),
            self.has_sibling_splits.into(),
        ]
    }

    /// Returns the number of 32-bit words in a row.
    pub fn row_width(self) -> usize {
        self.get_column_widths().iter().sum()
    }

    /// Returns the time of row `index`, or 0 if there are no times.
    #[inline]
    pub fn get_time(self, rows: &[u32], index: usize) -> Time {
        let offset = index * self.row_width();
        Time(self.time_dtype.map_or(0, |_| bytemuck::cast([rows[offset], rows[offset + 1]])))
    }

    /// Returns the split of row `index`, or 0 if there are no splits.
    pub fn get_split(self, rows: &[u32], index: usize) -> u8 {
        let offset: usize = self.get_column_widths()[..3].iter().sum();
        if self.has_splits { rows[index * self.row_width() + offset] as u8 } else { 0 }
    }

    /// Returns each column that is present, with its range of words in a row.
    pub fn list_columns(self) -> Vec<(Column, Range<usize>)> {
        let columns = [
            Column {
                time_unit: self.time_scale.unit,
                ..Column::new("time", Role::Time, self.time_dtype.unwrap_or(Dtype::I64), 1)
            },
            Column {
                has_negative_values: self.has_negative_weights,
                ..Column::new("weight", Role::Weight, Dtype::F32, 1)
            },
            Column::new("features", Role::Features, Dtype::F32, self.feature_width),
            Column::new("split", Role::Split, Dtype::U8, 1),
            Column::new("sibling_splits", Role::SiblingSplits, Dtype::U8, 1),
        ];
        let mut end = 0;
        let with_ranges =
            columns.into_iter().zip(self.get_column_widths()).map(|(column, width)| {
                end += width;
                (column, end - width..end)
            });
        with_ranges.filter(|(_, words)| !words.is_empty()).collect()
    }

    /// Appends `words`, which are one edge's value of `column`, to `output` in the stored format.
    #[inline]
    pub fn encode_value(self, column: &Column, words: &[u32], output: &mut Vec<u8>) {
        match column.dtype {
            Dtype::I64 | Dtype::F64 => {
                let time = Time(bytemuck::cast([words[0], words[1]]));
                output.extend(self.time_scale.store_time(column.dtype, time).to_le_bytes())
            }
            Dtype::U8 => output.push(words[0] as u8),
            _ => output.extend_from_slice(bytemuck::cast_slice(words)),
        }
    }
}
