//! The mapping from user ids to dense node indices.

use std::hash::BuildHasher;

use anyhow::{Result, bail, ensure};
use bpb_tabular::cell::{Cell, IntegralFloat};
use bpb_wire::limits::MAX_TEXT_BYTES;
use hashbrown::DefaultHashBuilder;

use super::hash_index::HashIndex;
use crate::input::UserIds;

/// Calls `visit` with `value` as a cell in canonical form.
pub fn with_integer_id<T>(value: i64, visit: impl FnOnce(Cell<'_>) -> T) -> T {
    match u64::try_from(value) {
        Ok(value) => visit(Cell::Integer(value)),
        Err(_) => visit(Cell::Text(value.to_string().as_bytes())),
    }
}

/// Fails if `id` is a float that several integer ids may have been rounded to.
pub fn check_id_is_exact(id: Cell<'_>) -> Result<()> {
    ensure!(
        id.parse_integral_float() != Some(IntegralFloat::Inexact),
        "the id {id} is a float that is too large for its precision, so distinct ids may have been rounded to it\n  help: save the ids as integers or as text"
    );
    Ok(())
}

/// Fails if `id` is a fragment of a tuple, a list, a quoted string or JSON.
pub fn check_id_syntax(id: Cell<'_>) -> Result<()> {
    let Cell::Text(text @ ([first, .., last] | [first @ last])) = id else { return Ok(()) };
    let count = |symbol: u8| text.iter().filter(|&&byte| byte == symbol).count();
    let is_unbalanced = |[open, close]: [u8; 2]| {
        (*first == open || *last == close || open == b'{') && count(open) != count(close)
    };
    let has_symbols = text.iter().any(|byte| b"()[]{}\"'".contains(byte));
    let is_fragment = has_symbols
        && ([*b"()", *b"[]", *b"{}"].into_iter().any(is_unbalanced)
            || ((*first == b'"' || *last == b'"') && count(b'"') % 2 == 1)
            || text.windows(2).any(|pair| matches!(pair, b"\":" | b"':" | b"{}"))
            || matches!(text, [b'\'', .., b'\''] | [b'[', b'0'..=b'9' | b'"' | b'\'', .., b']']));
    ensure!(
        !is_fragment,
        "the id {id} has stray brackets, quotes or JSON\n  help: save the file as a plain table, or pass --separator; if this is the real id, list it in a --nodes table with a header"
    );
    Ok(())
}

/// Assigns node indices to user ids in order of first appearance.
pub struct IdMap {
    /// The user id of each node.
    pub ids: UserIds,
    /// The nodes with integer ids that are outside the initial run of consecutive ids.
    integer_index: HashIndex,
    /// The nodes with text ids, keyed by the hash of the text.
    text_index: HashIndex,
    hasher: DefaultHashBuilder,
}

impl IdMap {
    /// Creates an empty map.
    pub fn new() -> Result<Self> {
        let (ids, hasher) = Default::default();
        Ok(Self { ids, integer_index: HashIndex::new()?, text_index: HashIndex::new()?, hasher })
    }

    /// Prefetches the hash table slot of `id` into the CPU cache.
    #[inline]
    pub fn prefetch(&self, id: Cell<'_>) {
        match id {
            Cell::Integer(id) if self.len() > self.ids.run_length => {
                self.integer_index.prefetch(id)
            }
            Cell::Text(text) => self.text_index.prefetch(self.hasher.hash_one(text)),
            _ => {}
        }
    }

    /// Returns the number of nodes.
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    /// Returns the node whose id is exactly `id`.
    #[inline]
    pub fn get(&self, id: Cell<'_>) -> Option<u32> {
        match id {
            Cell::Integer(id) => match id.wrapping_sub(self.ids.first_id) {
                node if node < self.ids.run_length as u64 => Some(node as u32),
                _ => self.integer_index.find(id, |_| true),
            },
            Cell::Text(text) => self.text_index.find(self.hasher.hash_one(text), |node| {
                self.ids.get_explicit_id(node as usize) == text
            }),
            Cell::Missing | Cell::Float(_) | Cell::Timestamp { .. } => None,
        }
    }

    /// Like [`Self::get`], except that `7.0` also matches the node `7`.
    #[inline]
    pub fn resolve(&self, id: Cell<'_>) -> Option<u32> {
        self.get(id).or_else(|| match id.parse_integral_float()? {
            IntegralFloat::Exact(value) => with_integer_id(value, |id| self.get(id)),
            IntegralFloat::Inexact => None,
        })
    }

    /// Adds an id that [`Self::resolve`] does not find, and returns its node. `7.0` is added as
    /// `7`.
    pub fn insert(&mut self, id: Cell<'_>) -> Result<u32> {
        match id.parse_integral_float() {
            Some(IntegralFloat::Exact(value)) => {
                return with_integer_id(value, |id| self.insert(id));
            }
            Some(IntegralFloat::Inexact) => check_id_is_exact(id)?,
            None => {}
        }
        let node = self.len() as u32;
        let ids = &mut self.ids;
        match id {
            Cell::Integer(id)
                if ids.run_length == node as usize && id == ids.first_id + u64::from(node) =>
            {
                ids.run_length += 1
            }
            Cell::Integer(id) => {
                ids.push(id.to_string().as_bytes());
                self.integer_index.insert(id, node)?;
            }
            Cell::Text(text) if !matches!(text, b"nan" | b"NaN") => {
                ensure!(
                    text.len() <= MAX_TEXT_BYTES,
                    "the id {id} is longer than {MAX_TEXT_BYTES} bytes"
                );
                ensure!(
                    str::from_utf8(text).is_ok(),
                    "the id {id} is not UTF-8\n  help: save the file as UTF-8"
                );
                ensure!(
                    !text.contains(&b'\n'),
                    "the id {id} spans several lines\n  help: check the file for an unclosed quote"
                );
                ensure!(!text.contains(&0), "the id {id} has a NUL byte");
                ids.push(text);
                self.text_index.insert(self.hasher.hash_one(text), node)?;
            }
            _ => bail!("{id} cannot be a node's id"),
        }
        Ok(node)
    }
}
