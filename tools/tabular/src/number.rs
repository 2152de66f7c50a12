//! Parses numbers with locale-dependent decimal and thousands separators.

use anyhow::{Result, bail};
use serde::Deserialize;
use smallvec::SmallVec;

use crate::cell::{Cell, is_missing_marker};
use crate::table::ColumnKind;

/// The decimal separator of a text table. The other character separates thousands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DecimalSeparator {
    /// A decimal point, as in 1,234.5.
    Point,
    /// A decimal comma, as in 1.234,5.
    Comma,
}

/// Returns whether `text` is digits in groups of three, such as `1,234,567` for a comma
/// `separator`.
fn is_grouped(text: &[u8], separator: u8) -> bool {
    let mut groups = text.strip_prefix(b"-").unwrap_or(text).split(|&byte| byte == separator);
    let is_digits = |group: &[u8]| group.iter().all(u8::is_ascii_digit);
    text.contains(&separator)
        && groups.next().is_some_and(|first| {
            matches!(first, [b'1'..=b'9', ..]) && first.len() <= 3 && is_digits(first)
        })
        && groups.all(|group| group.len() == 3 && is_digits(group))
}

impl DecimalSeparator {
    /// Returns the decimal separator and the thousands separator.
    fn get_separators(self) -> (u8, u8) {
        if self == Self::Point { (b'.', b',') } else { (b',', b'.') }
    }

    fn parse(self, text: &[u8]) -> Option<f64> {
        fast_float2::parse(self.normalize(text)?).ok()
    }

    /// Rewrites `text` with a decimal point and without grouping, if its separators are valid.
    pub(crate) fn normalize(self, text: &[u8]) -> Option<SmallVec<u8, 32>> {
        let (separator, grouping) = self.get_separators();
        let (integer_part, fraction_part) =
            text.split_at(text.iter().position(|&byte| byte == separator).unwrap_or(text.len()));
        if fraction_part.contains(&grouping)
            || (integer_part.contains(&grouping) && !is_grouped(integer_part, grouping))
        {
            return None;
        }
        let mut normalized = SmallVec::new();
        normalized.extend(
            text.iter()
                .filter(|&&byte| byte != grouping)
                .map(|&byte| if byte == separator { b'.' } else { byte }),
        );
        Some(normalized)
    }
}

/// Parses `text` as a number. If `decimal` is `None`, only a decimal point without grouping is
/// accepted. `true` and `false` are 1 and 0.
#[inline]
pub fn parse(text: &[u8], decimal: Option<DecimalSeparator>) -> Option<f64> {
    let standard =
        if decimal == Some(DecimalSeparator::Comma) { None } else { fast_float2::parse(text).ok() };
    standard
        .or_else(|| decimal?.parse(text))
        .or_else(|| Cell::Text(text).parse_bool().filter(|_| !text.contains(&b'.')).map(f64::from))
}

/// Returns whether `text` is a number with either decimal separator.
pub fn is_number(text: &[u8]) -> bool {
    !is_missing_marker(text)
        && [DecimalSeparator::Point, DecimalSeparator::Comma]
            .into_iter()
            .any(|decimal| parse(text, Some(decimal)).is_some())
}

/// Returns the elements of a vector cell such as `[0.5, 1]` or `0.5 1`.
pub fn split_vector(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|byte| b"[](), ;\t\r\n".contains(byte)).filter(|item| !item.is_empty())
}

/// Returns the decimal separator of `cells`, if they show one. Fails if a comma is ambiguous.
pub fn detect_decimal_separator<'a>(
    cells: impl Iterator<Item = &'a [u8]>,
) -> Result<Option<DecimalSeparator>> {
    let mut votes = [0usize; 2];
    let mut ambiguous_cell = None;
    for text in cells.filter(|text| text.contains(&b',') || text.contains(&b'.')) {
        match [DecimalSeparator::Point, DecimalSeparator::Comma]
            .map(|decimal| decimal.parse(text).is_some())
        {
            [true, true] => {
                ambiguous_cell = ambiguous_cell.or(text.contains(&b',').then_some(text))
            }
            is_valid => {
                for (votes, is_valid) in votes.iter_mut().zip(is_valid) {
                    *votes += usize::from(is_valid);
                }
            }
        }
    }
    Ok(match (votes, ambiguous_cell) {
        ([0, 0], Some(text)) => {
            bail!(
                "the comma in {} may be a decimal separator or a thousands separator\n  help: pass --decimal comma or --decimal point",
                Cell::Text(text)
            )
        }
        ([0, 0], None) => None,
        ([points, commas], _) => {
            Some(if commas > points { DecimalSeparator::Comma } else { DecimalSeparator::Point })
        }
    })
}

/// Returns the type of the majority of `cells`. Currency amounts and percentages count as numbers,
/// so that such a column causes an error that names it instead of being skipped.
pub fn infer_column_kind<'a>(
    cells: impl Iterator<Item = &'a [u8]>,
    decimal: Option<DecimalSeparator>,
) -> ColumnKind {
    let kind = |text: &[u8]| {
        let is_numeric_character =
            |c: char| c.is_ascii_digit() || c.is_whitespace() || ".,%$€£'’".contains(c);
        let is_grouped_by_spaces = text.windows(2).all(|pair| pair != b", ")
            && is_grouped(text.split(|byte| b".,".contains(byte)).next().unwrap_or(text), b' ');
        let width = split_vector(text).count();
        if parse(text, decimal).is_some() || is_grouped_by_spaces {
            ColumnKind::Number
        } else if (width > 1 || text.starts_with(b"["))
            && split_vector(text).all(|item| parse(item, None).is_some())
            && (decimal != Some(DecimalSeparator::Comma) || text.starts_with(b"["))
        {
            ColumnKind::Vector(width)
        } else if text.iter().any(u8::is_ascii_digit)
// Dates, versions and addresses have several points, and no groups of three.
&& (text.iter().filter(|&&byte| byte == b'.').count() < 2 || DecimalSeparator::Comma.parse(text).is_some())
&& String::from_utf8_lossy(text)
                .trim_start_matches(['-', '+', '−', '('])
                .trim_end_matches(')')
                .chars()
                .all(is_numeric_character)
        {
            ColumnKind::Number
        } else {
            ColumnKind::Other
        }
    };
    let cells = Vec::from_iter(cells.filter(|text| !is_missing_marker(text)));
    let kinds = Vec::from_iter(cells.iter().copied().map(kind));
    let scalar_count =
        cells.iter().filter(|text| split_vector(text).count() == 1 && is_number(text)).count();
    let numeric_count = kinds.iter().filter(|&&kind| kind != ColumnKind::Other).count();
    let vector = kinds.iter().copied().find(|kind| matches!(kind, ColumnKind::Vector(_)));
    match (2 * numeric_count >= kinds.len().max(1), vector) {
        (false, _) => ColumnKind::Other,
        (true, Some(vector)) if 2 * scalar_count < numeric_count => vector,
        (true, _) => ColumnKind::Number,
    }
}
