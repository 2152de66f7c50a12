//! Collects node labels, and infers their type after all of them have been read.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use bpb_tabular::cell::{Cell, IntegralFloat, describe_rounding, is_missing_marker};
use bpb_wire::limits::{MAX_CLASSES, MAX_TEXT_BYTES};
use hashbrown::HashMap;

use crate::input::{Labels, RowSource};
use crate::read::options::LabelKind;

/// One label: a number (NaN if missing), or the index of an interned class name.
#[derive(Clone, Copy, PartialEq)]
enum Label {
    Number(f32),
    Name(u32),
}

const UNSET: Range<u32> = u32::MAX..u32::MAX;

/// Accumulates the labels of one node type.
pub struct LabelsBuilder {
    kind: Option<LabelKind>,
    /// Whether each of a node's labels comes from a separate column, so that their order matters.
    pub has_multiple_columns: bool,
    /// Names for classes that are given as numbers.
    pub class_names: Vec<String>,
    labels: Vec<Label>,
    /// Each node's range in `labels`.
    spans: Vec<Range<u32>>,
    name_indices: HashMap<Vec<u8>, u32>,
    name_bytes: usize,
    /// The location and value of the first number that is out of range for a class index.
    first_invalid_class: Option<String>,
    /// The location and the digits of the first integer that `f32` rounded.
    first_rounded: Option<(String, String)>,
}

impl LabelsBuilder {
    /// Creates an empty builder. If `kind` is `None`, it is inferred from the labels.
    pub fn new(kind: Option<LabelKind>) -> Self {
        Self {
            kind,
            has_multiple_columns: false,
            class_names: Vec::new(),
            labels: Vec::new(),
            spans: Vec::new(),
            name_indices: HashMap::new(),
            name_bytes: 0,
            first_invalid_class: None,
            first_rounded: None,
        }
    }

    /// Returns whether no label has been set.
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// Returns the memory used beyond the one label per node that the budget already includes.
    pub fn extra_bytes(&self) -> u64 {
        (self.labels.len().saturating_sub(self.spans.len()) * size_of::<Label>() + self.name_bytes)
            as u64
    }

    /// Sets the labels of `node` to `cells`. Fails if they were already set.
    ///
    /// `describe_location` locates the cells for errors that only [`Self::finish`] can detect.
    pub fn set_labels<'a>(
        &mut self,
        node: usize,
        cells: impl Iterator<Item = Cell<'a>>,
        describe_location: impl Fn() -> String,
    ) -> Result<()> {
        self.spans.resize(self.spans.len().max(node + 1), UNSET);
        ensure!(self.spans[node] == UNSET, "duplicate node id: this node already has a label");
        let start = self.labels.len() as u32;
        for cell in cells {
            let label = self.parse_label(cell)?;
            if matches!(label, Label::Number(number) if number < -1.0 || number >= MAX_CLASSES as f32)
            {
                self.first_invalid_class
                    .get_or_insert_with(|| format!("{}: the label {cell}", describe_location()));
                if self.first_rounded.is_none() && cell.is_rounded_by_f32() {
                    self.first_rounded = Some((describe_location(), cell.to_string()));
                }
            }
            self.labels.push(label);
        }
        self.spans[node] =
            start..u32::try_from(self.labels.len()).context("there are more than 2^32 labels")?;
        Ok(())
    }

    fn parse_label(&mut self, cell: Cell<'_>) -> Result<Label> {
        let (number, text) = match cell {
            Cell::Missing => return Ok(Label::Number(f32::NAN)),
            // "NA" and "None" may be class names; `finish` decides.
            Cell::Text(text) if text.eq_ignore_ascii_case(b"nan") => {
                return Ok(Label::Number(f32::NAN));
            }
            Cell::Integer(integer) => (Some(integer as f64), None),
            Cell::Float(value) => (Some(value), None),
            Cell::Timestamp { seconds, nanoseconds } => {
                (Some(seconds as f64 + f64::from(nanoseconds) / 1e9), None)
            }
            Cell::Text(text @ [b'0', b'0'..=b'9', ..]) if !text.contains(&b'.') => {
                (None, Some(text))
            }
            Cell::Text(text) => {
                (fast_float2::parse(text).ok().or(cell.parse_bool().map(f64::from)), Some(text))
            }
        };
        match (self.kind, number) {
            (Some(LabelKind::Name), _) | (None, None) => {
                match (cell.parse_integral_float(), text) {
                    (Some(IntegralFloat::Exact(value)), _) => {
                        self.intern_name(value.to_string().as_bytes())
                    }
                    (_, Some(text)) => self.intern_name(text),
                    (_, None) => self.intern_name(cell.to_string().as_bytes()),
                }
            }
            (_, Some(number)) => {
                ensure!(
                    (number as f32).is_finite(),
                    "the label {cell} is not a finite 32-bit number"
                );
                Ok(Label::Number(number as f32))
            }
            (_, None) if text.is_some_and(is_missing_marker) => Ok(Label::Number(f32::NAN)),
            (_, None) => bail!("the label {cell} is not a number"),
        }
    }

    fn intern_name(&mut self, text: &[u8]) -> Result<Label> {
        if let Some(&name_index) = self.name_indices.get(text) {
            return Ok(Label::Name(name_index));
        }
        let name_index = self.name_indices.len() as u32;
        let cell = Cell::Text(text);
        ensure!(
            name_index < MAX_CLASSES,
            "there are more than {MAX_CLASSES} distinct labels\n  help: check that the right column is used as the label"
        );
        ensure!(
            text.len() <= MAX_TEXT_BYTES,
            "the label {cell} is too long: the limit is {MAX_TEXT_BYTES} bytes"
        );
        ensure!(!text.contains(&b'\n'), "the label {cell} spans several lines");
        ensure!(
            str::from_utf8(text).is_ok(),
            "the label {cell} is not UTF-8\n  help: save the file as UTF-8"
        );
        ensure!(!text.contains(&0), "the label {cell} has a NUL byte");
        self.name_indices.insert(text.into(), name_index);
        self.name_bytes += 2 * text.len() + 96;
        Ok(Label::Name(name_index))
    }

    /// Replaces each class name with its index in sorted order, and returns the sorted names.
    fn encode_class_names(&mut self) -> Result<Vec<String>> {
        if self.kind != Some(LabelKind::Name)
            && self.name_indices.keys().all(|name| is_missing_marker(name))
        {
            let named = self.labels.iter_mut().filter(|label| matches!(label, Label::Name(_)));
            for label in named {
                *label = Label::Number(f32::NAN);
            }
            return Ok(Vec::new());
        }
        if let Some((location, digits)) = &self.first_rounded {
            bail!(
                "{location}: the label {digits} is a large integer among class names\n  help: pass --label-kind name"
            );
        }
        // If any label is a name, numbers are names too, except that -1 still means unlabelled.
        for index in 0..self.labels.len() {
            self.labels[index] = match self.labels[index] {
                Label::Number(number) if number.is_nan() || number == -1.0 => {
                    Label::Number(f32::NAN)
                }
                Label::Number(number) if number.fract() == 0.0 => {
                    self.intern_name(format!("{number:.0}").as_bytes())?
                }
                Label::Number(number) => self.intern_name(number.to_string().as_bytes())?,
                name => name,
            };
        }
        // "None" is more likely a class than a missing value, unlike the other markers.
        let is_missing = |name: &[u8]| {
            self.kind.is_none() && is_missing_marker(name) && !name.eq_ignore_ascii_case(b"none")
        };
        let mut names =
            Vec::from_iter(self.name_indices.iter().filter(|(name, _)| !is_missing(name)));
        names.sort_unstable();
        let mut normalized_names = HashMap::new();
        for (name, _) in names.iter().filter(|_| self.kind.is_none()) {
            if let Some(other) = normalized_names
                .insert(String::from_utf8_lossy(name).trim_end_matches('.').to_lowercase(), name)
            {
                bail!(
                    "the labels {} and {} differ only in case or trailing periods\n  help: use one spelling, or pass --label-kind name to keep them as separate classes",
                    Cell::Text(other),
                    Cell::Text(name)
                );
            }
        }
        let mut classes = vec![f32::NAN; self.name_indices.len()];
        for (class, name) in names.iter().enumerate() {
            classes[*name.1 as usize] = class as f32;
        }
        for label in &mut self.labels {
            if let Label::Name(name_index) = *label {
                *label = Label::Number(classes[name_index as usize]);
            }
        }
        Ok(names.iter().map(|(name, _)| String::from_utf8_lossy(name).into_owned()).collect())
    }

    /// Returns the labels of `node_count` nodes, or `None` if no label was set. If `is_exact` is
    /// set, an integer target that `f32` would round is an error.
    pub fn finish(mut self, node_count: usize, is_exact: bool) -> Result<Option<Labels>> {
        if self.spans.is_empty() {
            return Ok(None);
        }
        let mut names = self.encode_class_names()?;
        let to_number = |label| {
            if let Label::Number(number) = label {
                number
            } else {
                unreachable!("encode_class_names replaces every name")
            }
        };
        let numbers = Vec::from_iter(self.labels.into_iter().map(to_number));
        self.spans.resize(node_count, UNSET);
        let width = self.spans.iter().map(Range::len).max().unwrap_or(0).max(1);
        let present_values = numbers.iter().copied().filter(|number| !number.is_nan());
        let is_regression = self.kind == Some(LabelKind::Value)
            || present_values.clone().any(|number| number.fract() != 0.0);
        let has_uniform_width =
            self.spans.iter().all(|span| span.is_empty() || span.len() == width);
        let is_matrix = width > 1
            && names.is_empty()
            && has_uniform_width
            && (self.has_multiple_columns
                || present_values.clone().all(|number| number.abs() <= 1.0));
        if is_regression || is_matrix {
            if let Some((location, digits)) = self.first_rounded.filter(|_| is_exact) {
                bail!("{location}: {}", describe_rounding(&digits));
            }
            ensure!(
                has_uniform_width,
                "regression targets must have the same number of values for every node"
            );
            let rows =
                Box::new(LabelRows { numbers, spans: self.spans, width, is_multi_hot: false });
            return Ok(Some(if is_regression {
                Labels::Regression(rows)
            } else {
                Labels::from_rows(rows, node_count)?
            }));
        }

        if let Some(label) = self.first_invalid_class.filter(|_| names.is_empty()) {
            bail!(
                "{label} is not a class index: expected an integer from 0 to less than {MAX_CLASSES}, or -1 or NaN for no label\n  help: pass --label-kind name or --label-kind value"
            );
        }
        let class_count = numbers.iter().copied().fold(0.0, f32::max) as usize + 1;
        if names.is_empty() && self.class_names.len() >= class_count {
            names = self.class_names;
        }
        if width > 1 {
            let width = class_count.max(names.len());
            return Ok(Some(Labels::MultiLabel {
                rows: Box::new(LabelRows { numbers, spans: self.spans, width, is_multi_hot: true }),
                names,
            }));
        }
        let class = |span: &Range<u32>| {
            span.clone()
                .next()
                .map(|index| numbers[index as usize])
                .filter(|number| !number.is_nan())
                .map_or(-1, |number| number as i32)
        };
        Ok(Some(Labels::MultiClass { classes: self.spans.iter().map(class).collect(), names }))
    }
}

/// Each node's labels as one row: either the values themselves, or their multi-hot encoding.
struct LabelRows {
    numbers: Vec<f32>,
    spans: Vec<Range<u32>>,
    width: usize,
    is_multi_hot: bool,
}

impl RowSource for LabelRows {
    fn width(&self) -> usize {
        self.width
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let mut values = vec![f32::NAN; rows.len() * self.width];
        for (row, span) in values.chunks_exact_mut(self.width).zip(&self.spans[rows]) {
            let labels =
                self.numbers.get(span.start as usize..span.end as usize).unwrap_or_default();
            if !self.is_multi_hot {
                row[..labels.len()].copy_from_slice(labels);
            } else if labels.iter().any(|&class| class >= 0.0) {
                row.fill(0.0);
                for &class in labels.iter().filter(|&&class| class >= 0.0) {
                    row[class as usize] = 1.0;
                }
            }
        }
        Ok(values)
    }

    fn describe_location(&self, row: usize) -> String {
        format!("the labels, row {row}")
    }
}
