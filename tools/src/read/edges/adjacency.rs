//! Detects adjacency lists and dense adjacency matrices, whose first two columns are not edges.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Result, bail};
use bpb_tabular::files::{FilePrefix, PREFIX_BYTES, get_uncompressed_name};

const LIST_HELP: &str = "write one edge per line: a source id and a destination id";

fn is_delimiter(character: char) -> bool {
    character.is_whitespace() || ",;:|[](){}\"'".contains(character)
}

fn is_integer(token: &str) -> bool {
    token.bytes().all(|byte| byte.is_ascii_digit())
}

/// A line near the start of a text file, split at any delimiter.
struct Line<'a> {
    text: &'a str,
    /// The line's tokens. It is never empty.
    tokens: Vec<&'a str>,
}

impl Line<'_> {
    /// Returns the number of times that `delimiter` occurs outside quotes and brackets.
    fn count_separators(&self, delimiter: char) -> usize {
        let segments = self.text.trim_matches(' ').split('"').step_by(2);
        let segments = segments.flat_map(|segment| segment.split(['[', ']', '{', '}']).step_by(2));
        segments.map(|segment| segment.matches(delimiter).count()).sum()
    }

    /// Returns the delimiter that follows the first token.
    fn get_first_delimiter(&self) -> Option<char> {
        let after_quote = self.text.trim_start_matches(is_delimiter).chars();
        after_quote.filter(|character| !"\"'".contains(*character)).find(|&c| is_delimiter(c))
    }
}

/// The complete lines at the start of a text file, without comments and a header.
struct LineSample<'a> {
    lines: Vec<Line<'a>>,
    has_header: bool,
    is_truncated: bool,
}

impl<'a> LineSample<'a> {
    fn new(prefix: &FilePrefix, text: &'a str) -> Self {
        let is_truncated = prefix.bytes.len() == PREFIX_BYTES;
        let mut lines = Vec::new();
        for text in text.lines().filter(|line| !line.starts_with(['#', '%'])) {
            let tokens = text.split(is_delimiter).filter(|token| !matches!(*token, "" | "->"));
            let tokens = Vec::from_iter(tokens);
            if !tokens.is_empty() {
                lines.push(Line { text, tokens });
            }
        }
        if is_truncated {
            lines.pop();
        }
        let has_header = matches!(&lines[..], [first, second, ..]
            if !is_integer(first.tokens[0]) && is_integer(second.tokens[0]));
        lines.drain(..usize::from(has_header));
        Self { lines, has_header, is_truncated }
    }

    /// Returns the number of lines whose token count differs from the most common one.
    fn count_irregular_lines(&self) -> usize {
        let mut line_counts = BTreeMap::new();
        for line in &self.lines {
            *line_counts.entry(line.tokens.len()).or_insert(0) += 1;
        }
        self.lines.len() - line_counts.into_values().max().unwrap_or(0)
    }

    fn list_tokens(&self, first_column: usize) -> impl Iterator<Item = &'a str> {
        self.lines.iter().flat_map(move |line| line.tokens.iter().skip(first_column).copied())
    }

    fn is_dense_matrix(&self) -> bool {
        let width = self.lines.first().map_or(0, |line| line.tokens.len());
        let row_count = self.lines.len();
        let is_binary = |token: &str| token.parse().is_ok_and(|x: f64| x == 0.0 || x == 1.0);
        width > 2
            && !self.has_header
            && (width == row_count || (self.is_truncated && width > row_count))
            && self.count_irregular_lines() == 0
            && self.list_tokens(0).all(is_binary)
    }

    /// Returns whether each line is a distinct node, followed by its neighbors.
    fn is_adjacency_list(&self) -> bool {
        let nodes = HashSet::<&str>::from_iter(self.lines.iter().map(|line| line.tokens[0]));
        let delimiters = HashSet::<char>::from_iter(
            self.lines.iter().filter_map(|line| line.get_first_delimiter()),
        );
        let Some(&delimiter) = delimiters.iter().next().filter(|_| delimiters.len() == 1) else {
            return false;
        };
        let max_width = self.lines.iter().map(|line| line.tokens.len()).max().unwrap_or(0);
        if nodes.len() < self.lines.len().max(2) || max_width < 3 {
            return false;
        }
        let are_neighbors_nodes = self.list_tokens(1).all(|token| nodes.contains(token));
        let are_ids = are_neighbors_nodes || self.list_tokens(0).all(is_integer);
        let delimiter_counts = HashSet::<usize>::from_iter(
            self.lines.iter().map(|line| line.count_separators(delimiter)),
        );
        // The neighbors share one cell, as in `1: 2 3` or `1<tab>2,3`.
        if delimiter_counts.iter().all(|&count| count <= 1) {
            // After a semicolon, `2,0` may be one id with a decimal comma.
            return if delimiter == ';' { are_neighbors_nodes } else { are_ids };
        }
        if self.count_irregular_lines() > 0 {
            // A constant count means a table with some empty cells.
            return are_neighbors_nodes && delimiter_counts.len() > 1;
        }
        // With a constant degree, every column holds many different nodes, which weights do not.
        let is_diverse = |column: usize| {
            let values = self.lines.iter().map(|line| line.tokens[column]);
            2 * HashSet::<&str>::from_iter(values).len() > self.lines.len()
        };
        !self.has_header && max_width > 3 && are_neighbors_nodes && (1..max_width).all(is_diverse)
    }
}

/// Fails if the text file at `path` is an adjacency list or a dense adjacency matrix.
pub fn check_edge_list(path: &Path) -> Result<()> {
    let prefix = FilePrefix::read(path);
    let text = prefix.to_text();
    let sample = LineSample::new(&prefix, &text);
    let override_help = "if it is an edge list, pass --source-column and --destination-column";
    if sample.is_dense_matrix() {
        bail!(
            "{}: the file is a dense adjacency matrix, which is not supported\n  help: save it with scipy.sparse.save_npz; {override_help}",
            path.display()
        );
    }
    // NetworkX's `write_adjlist` puts the time in its second comment line.
    let has_networkx_header = text.lines().nth(1).is_some_and(|line| line.starts_with("# GMT "));
    let has_extension =
        [".adjlist", ".metis"].iter().any(|end| get_uncompressed_name(path).ends_with(end));
    if has_networkx_header || has_extension || sample.is_adjacency_list() {
        bail!(
            "{}: the file is an adjacency list, which is not supported\n  help: {LIST_HELP}; {override_help}",
            path.display()
        );
    }
    Ok(())
}

/// Adds a likely cause to `error`, from reading `path` as edges, if its lines differ in length.
pub fn explain_ragged_file(path: &Path, error: anyhow::Error) -> anyhow::Error {
    let prefix = FilePrefix::read(path);
    let text = prefix.to_text();
    let sample = LineSample::new(&prefix, &text);
    let has_only_ids = sample.list_tokens(0).all(is_integer)
        || sample.lines.iter().all(|line| !line.text.contains([',', ';', '\t']));
    if !has_only_ids || 5 * sample.count_irregular_lines() <= sample.lines.len() {
        return error;
    }
    anyhow::anyhow!(
        "{error:#}\n  help: the lines differ in length, as in an adjacency list, which is not supported; {LIST_HELP}"
    )
}
