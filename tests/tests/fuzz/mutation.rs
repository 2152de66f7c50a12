//! Strategies that generate mutations of byte strings and of JSON values.

use std::ops::Range;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::Value;

/// Integers at which lengths and offsets tend to overflow.
const BOUNDARY_INTEGERS: &[u64] = &[
    0,
    1,
    2,
    3,
    17,
    255,
    65_536,
    1 << 24,
    (1 << 31) - 1,
    (1 << 32) - 1,
    1 << 32,
    (1 << 40) - 1,
    i64::MAX as u64,
    u64::MAX,
];
/// Tokens that text parsers treat specially.
const SPECIAL_TOKENS: &[&str] = &[
    "",
    "-1",
    "nan",
    "1e999",
    "0.5",
    "\"",
    "\n",
    ",",
    "é",
    "\0",
    "()",
    "[]",
    "null",
    "True",
    "0000-00-00",
    "9999-12-31",
];
/// Dtypes, roles and type names that a schema may contain.
const SCHEMA_NAMES: &[&str] = &[
    "u8", "i8", "u16", "u32", "i32", "u64", "i64", "f16", "f32", "f64", "text", "id", "features",
    "label", "split", "weight", "time", "other", "user", "buys", "",
];
/// The bytes at each end of a file that are mutated more often, since they hold its metadata.
const METADATA_BYTES: usize = 128;
/// An upper bound on the nesting depth of a schema.
const MAX_JSON_DEPTH: usize = 10;

/// One edit of a byte string of any length.
#[derive(Clone, Debug)]
pub struct ByteMutation {
    region: Region,
    offset: Index,
    edit: Edit,
}

#[derive(Clone, Copy, Debug)]
enum Region {
    Header,
    Footer,
    Anywhere,
}

#[derive(Clone, Debug)]
enum Edit {
    FlipBit(u8),
    /// Overwrites an aligned little-endian integer.
    WriteInteger {
        value: u64,
        width: usize,
    },
    /// Replaces the next alphanumeric token.
    ReplaceToken(String),
    /// Replaces the next token and removes the line's padding, so an npy header keeps its length.
    ReplaceTokenInPaddedLine(String),
    Delete {
        length: usize,
    },
    Duplicate {
        length: usize,
    },
    Truncate,
}

/// Generates one to four edits, usually one.
pub fn generate_byte_mutations() -> impl Strategy<Value = Vec<ByteMutation>> {
    let integer_token = select(BOUNDARY_INTEGERS).prop_map(|value| value.to_string());
    let edit = prop_oneof![
        1 => (0..8u8).prop_map(Edit::FlipBit),
        2 => (select(BOUNDARY_INTEGERS), select(&[1, 4, 8])).prop_map(|(value, width)| Edit::WriteInteger { value, width }),
        1 => integer_token.clone().prop_map(Edit::ReplaceToken),
        1 => select(SPECIAL_TOKENS).prop_map(|token| Edit::ReplaceToken(token.into())),
        1 => integer_token.prop_map(Edit::ReplaceTokenInPaddedLine),
        1 => (1..24usize).prop_map(|length| Edit::Delete { length }),
        1 => (1..24usize).prop_map(|length| Edit::Duplicate { length }),
        1 => Just(Edit::Truncate),
    ];
    let region = select(&[Region::Header, Region::Footer, Region::Anywhere]);
    let mutation = (region, any::<Index>(), edit).prop_map(|(region, offset, edit)| ByteMutation {
        region,
        offset,
        edit,
    });
    prop_oneof![3 => vec(mutation.clone(), 1), 2 => vec(mutation, 2..=4)]
}

/// Applies `mutations` to `bytes`, in order.
pub fn mutate_bytes(bytes: &mut Vec<u8>, mutations: &[ByteMutation]) {
    for mutation in mutations {
        mutation.apply(bytes);
    }
}

impl ByteMutation {
    fn apply(&self, bytes: &mut Vec<u8>) {
        let byte_count = bytes.len();
        let metadata_offset = self.offset.index(byte_count.min(METADATA_BYTES) + 1);
        let offset = match self.region {
            Region::Header => metadata_offset,
            Region::Footer => byte_count - metadata_offset,
            Region::Anywhere => self.offset.index(byte_count + 1),
        };
        match &self.edit {
            Edit::FlipBit(bit) => {
                if let Some(byte) = bytes.get_mut(offset) {
                    *byte ^= 1 << bit;
                }
            }
            &Edit::WriteInteger { value, width } => {
                let start = offset / width * width;
                let end = byte_count.min(start + width);
                bytes[start..end].copy_from_slice(&value.to_le_bytes()[..end - start]);
            }
            Edit::ReplaceToken(text) => {
                bytes.splice(find_next_token(bytes, offset), text.bytes());
            }
            Edit::ReplaceTokenInPaddedLine(text) => {
                let token = find_next_token(bytes, offset);
                let line_end = skip_while(bytes, token.end, |byte| *byte != b'\n');
                let added_bytes = text.len().saturating_sub(token.len());
                bytes.drain(line_end.saturating_sub(added_bytes).max(token.end)..line_end);
                bytes.splice(token, text.bytes());
            }
            Edit::Delete { length } => {
                bytes.drain(offset..byte_count.min(offset + length));
            }
            Edit::Duplicate { length } => {
                let copy = bytes[offset..byte_count.min(offset + length)].to_vec();
                bytes.splice(offset..offset, copy);
            }
            Edit::Truncate => bytes.truncate(offset),
        }
    }
}

/// Returns the offset of the first byte at or after `start` that fails `predicate`, or the length.
fn skip_while(bytes: &[u8], start: usize, predicate: impl Fn(&u8) -> bool) -> usize {
    start + bytes[start..].iter().take_while(|byte| predicate(byte)).count()
}

/// Returns the first run of alphanumeric bytes at or after `offset`, which may be empty.
fn find_next_token(bytes: &[u8], offset: usize) -> Range<usize> {
    let start = skip_while(bytes, offset, |byte| !byte.is_ascii_alphanumeric());
    start..skip_while(bytes, start, u8::is_ascii_alphanumeric)
}

/// A change of one value at any depth of a JSON document. The value's type selects the edit.
#[derive(Clone, Debug)]
pub struct JsonMutation {
    /// The child to select at each depth.
    path: [Index; MAX_JSON_DEPTH],
    /// The depth at which an array is resized instead of entered.
    resize_depth: usize,
    /// Whether a resized array grows by a duplicate element. Otherwise it is truncated.
    is_growing: bool,
    /// If set, the amount to add to a number. Otherwise `integer` replaces the number.
    delta: Option<i64>,
    integer: u64,
    /// The replacement of a string.
    name: &'static str,
}

/// Generates a mutation that resizes one in eight of the arrays on its path.
pub fn generate_json_mutation() -> impl Strategy<Value = JsonMutation> {
    let delta = proptest::option::of(-2..=2i64);
    (
        any::<[Index; MAX_JSON_DEPTH]>(),
        0..8usize,
        any::<bool>(),
        delta,
        select(BOUNDARY_INTEGERS),
        select(SCHEMA_NAMES),
    )
        .prop_map(|(path, resize_depth, is_growing, delta, integer, name)| JsonMutation {
            path,
            resize_depth,
            is_growing,
            delta,
            integer,
            name,
        })
}

impl JsonMutation {
    /// Changes one value within `value`.
    pub fn apply(&self, value: &mut Value) {
        self.apply_at_depth(value, 0);
    }

    fn apply_at_depth(&self, value: &mut Value, depth: usize) {
        let child = self.path[depth];
        match value {
            Value::Array(items) if items.is_empty() => {}
            Value::Array(items) if depth == self.resize_depth => {
                if self.is_growing {
                    items.push(child.get(items).clone());
                } else {
                    items.truncate(child.index(items.len()));
                }
            }
            Value::Array(items) => self.apply_at_depth(child.get_mut(items), depth + 1),
            Value::Object(fields) => {
                let index = child.index(fields.len());
                self.apply_at_depth(fields.values_mut().nth(index).unwrap(), depth + 1);
            }
            Value::Number(number) if let Some(delta) = self.delta => {
                *value = number.as_u64().unwrap_or(0).saturating_add_signed(delta).into();
            }
            Value::String(_) => *value = self.name.into(),
            _ => *value = self.integer.into(),
        }
    }
}
