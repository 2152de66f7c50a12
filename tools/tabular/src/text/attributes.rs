//! NetworkX edge lists, whose rows end in a dictionary: `1 2 {'weight': 3}`.
//!
//! They are rewritten line by line as tab-separated text with one column per attribute.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use super::dialect;

/// The name of the placeholder column for the attributes that only some rows have.
const REMAINDER_COLUMN: &[u8] = b"other attributes";

/// Splits `line` into its two endpoints and the text between its braces.
fn parse_line(line: &[u8]) -> Option<([&[u8]; 2], &[u8])> {
    let line = line.trim_ascii().strip_suffix(b"}")?;
    let (prefix, dictionary) = line.split_at(memchr::memchr(b'{', line)?);
    let dictionary = &dictionary[1..];
    let (&separator, prefix) = match prefix.trim_ascii_end().split_last()? {
        trimmed @ (b',' | b';' | b'|', _) => trimmed,
        _ => prefix.split_last().filter(|(last, _)| last.is_ascii_whitespace())?,
    };
    let mut cells = prefix
        .split(|&byte| byte == separator)
        .map(<[u8]>::trim_ascii)
        .filter(|cell| !cell.is_empty());
    let endpoints = [cells.next()?, cells.next()?];
    let is_dictionary = matches!(dictionary, [] | [b'\'' | b'"', ..]);
    (is_dictionary && cells.next().is_none()).then_some((endpoints, dictionary))
}

/// Splits `text` at the first `delimiter` outside quotes and brackets.
fn split_top_level(text: &[u8], delimiter: u8) -> (&[u8], &[u8]) {
    let mut depth = 0usize;
    let mut quote = None;
    let mut is_escaped = false;
    for (index, &byte) in text.iter().enumerate() {
        match (quote, byte) {
            _ if is_escaped => is_escaped = false,
            (Some(_), b'\\') => is_escaped = true,
            (Some(open), _) => quote = (byte != open).then_some(open),
            (None, b'\'' | b'"') => quote = Some(byte),
            (None, b'(' | b'[' | b'{') => depth += 1,
            (None, b')' | b']' | b'}') => depth = depth.saturating_sub(1),
            (None, _) if byte == delimiter && depth == 0 => {
                return (&text[..index], &text[index + 1..]);
            }
            (None, _) => {}
        }
    }
    (text, &[])
}

/// Removes the quotes of a string literal, and the constructor in `np.float64(0.5)`.
fn unwrap_literal(text: &[u8]) -> &[u8] {
    match text.trim_ascii() {
        [b'\'', inner @ .., b'\''] | [b'"', inner @ .., b'"'] => inner,
        [b'n', b'p', b'.', call @ .., b')'] => {
            memchr::memchr(b'(', call).map_or(text, |open| &call[open + 1..])
        }
        text => text,
    }
}

fn parse_entries(mut dictionary: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        let (entry, rest) = split_top_level(dictionary, b',');
        dictionary = rest;
        let (key, value) = split_top_level(entry, b':');
        (!entry.is_empty()).then(|| (unwrap_literal(key), unwrap_literal(value)))
    })
}

fn find_value<'a>(dictionary: &'a [u8], key: &[u8]) -> Option<&'a [u8]> {
    parse_entries(dictionary).find(|entry| entry.0 == key).map(|entry| entry.1)
}

fn is_data_line(line: &[u8]) -> bool {
    !line.trim_ascii().is_empty() && !dialect::is_comment(line)
}

/// Returns the keys that every row of `sample` has, or `None` if it is not such an edge list.
pub fn find_common_keys(sample: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut lines = sample.split(|&byte| byte == b'\n').filter(|line| is_data_line(line));
    let (_, first) = parse_line(lines.next()?)?;
    let mut keys = Vec::from_iter(parse_entries(first).map(|(key, _)| key.to_vec()));
    for line in lines {
        let (_, dictionary) = parse_line(line)?;
        keys.retain(|key| find_value(dictionary, key).is_some());
    }
    Some(keys)
}

/// Returns the names of the columns that [`AttributeReader`] writes for `keys`.
pub fn list_column_names(keys: &[Vec<u8>]) -> Vec<Vec<u8>> {
    [&[b"source".to_vec(), b"target".to_vec()], keys, &[REMAINDER_COLUMN.to_vec()]].concat()
}

/// Rewrites an edge list as tab-separated text with the same line numbers.
pub struct AttributeReader<R> {
    input: BufReader<R>,
    keys: Vec<Vec<u8>>,
    line: Vec<u8>,
    output: Cursor<Vec<u8>>,
}

impl<R: Read> AttributeReader<R> {
    /// Creates a reader that writes one column for each of `keys`.
    pub fn new(input: R, keys: Vec<Vec<u8>>) -> Self {
        Self { input: BufReader::new(input), keys, line: Vec::new(), output: Cursor::default() }
    }

    fn rewrite_next_line(&mut self) -> io::Result<()> {
        self.line.clear();
        self.input.read_until(b'\n', &mut self.line)?;
        self.output.set_position(0);
        let output = self.output.get_mut();
        output.clear();
        let Some((endpoints, dictionary)) = parse_line(&self.line) else {
            // The table's decoder skips a comment, and reports any other line as ragged.
            output.extend_from_slice(&self.line);
            return Ok(());
        };
        let values = self.keys.iter().map(|key| find_value(dictionary, key).unwrap_or_default());
        for cell in endpoints.into_iter().chain(values) {
            output.extend_from_slice(cell);
            output.push(b'\t');
        }
        output.extend_from_slice(b"{}\n");
        Ok(())
    }
}

impl<R: Read> Read for AttributeReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.output.fill_buf()?.is_empty() {
            self.rewrite_next_line()?;
        }
        self.output.read(buffer)
    }
}
