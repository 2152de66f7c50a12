//! Stores the id that each node has in the user's input.

use std::borrow::Cow;
use std::str::FromStr;

/// A run of consecutive integer ids, which uses no memory, followed by any other ids as text.
#[derive(Default)]
pub struct UserIds {
    /// The id of node 0, if `run_length` is positive.
    pub first_id: u64,
    /// The number of leading nodes whose id is `first_id` plus their index.
    pub run_length: usize,
    text: Vec<u8>,
    text_offsets: Vec<usize>,
}

impl UserIds {
    /// Creates the ids `0..count`.
    pub fn from_row_count(count: usize) -> Self {
        Self { run_length: count, ..Self::default() }
    }

    /// Returns the number of nodes.
    pub fn len(&self) -> usize {
        self.run_length + self.text_offsets.len()
    }

    /// Returns the memory that the text ids use.
    pub fn memory_bytes(&self) -> u64 {
        (self.text.len() + size_of_val(&self.text_offsets[..])) as u64
    }

    /// Appends a node whose id is the text `id`.
    pub fn push(&mut self, id: &[u8]) {
        self.text.extend_from_slice(id);
        self.text_offsets.push(self.text.len());
    }

    /// Returns the id of `node`, which must be at least `run_length`.
    #[inline]
    pub fn get_explicit_id(&self, node: usize) -> &[u8] {
        let index = node - self.run_length;
        &self.text[index.checked_sub(1).map_or(0, |previous| self.text_offsets[previous])
            ..self.text_offsets[index]]
    }

    /// Returns the id of `node` as text.
    pub fn get_text(&self, node: usize) -> Cow<'_, [u8]> {
        if node < self.run_length {
            Cow::Owned((self.first_id + node as u64).to_string().into())
        } else {
            Cow::Borrowed(self.get_explicit_id(node))
        }
    }

    /// Returns the id of `node` as a `T`, if formatting that integer reproduces the id exactly.
    pub fn parse_integer<T: FromStr + TryFrom<u64>>(&self, node: usize) -> Option<T> {
        if node < self.run_length {
            return (self.first_id + node as u64).try_into().ok();
        }
        match self.get_explicit_id(node) {
            [b'+', ..] | [b'0', _, ..] | [b'-', b'0', ..] => None,
            text => str::from_utf8(text).ok()?.parse().ok(),
        }
    }
}
