//! Detects a file's format and compression from its content, and reports unsupported formats.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::IgnoredAny;

use super::get_uncompressed_name;
use crate::progress::Progress;

/// The maximum number of bytes that are examined at the start of a file.
pub const PREFIX_BYTES: usize = 1 << 16;

/// A supported file format.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// Delimited text, optionally compressed with gzip or zstd.
    Text,
    /// An Apache Parquet table.
    Parquet,
    /// A NumPy array.
    Npy,
    /// A zip archive of NumPy arrays, such as a SciPy sparse matrix.
    Npz,
    /// A Matrix Market matrix.
    MatrixMarket,
}

/// The description of an unsupported format, and advice on how to convert it.
#[derive(Clone, Copy)]
struct UnsupportedFormat(&'static str, &'static str);

type DetectedFormat = Result<Format, UnsupportedFormat>;

const DECOMPRESS_HELP: &str = "decompress it; text may be compressed with gzip or zstd";
const EXTRACT_HELP: &str = "extract it, and pass the extracted files";
const EXPORT_TABLE_HELP: &str = "save the table as CSV or Parquet";
const EXPORT_GRAPH_HELP: &str = "save the edges and the nodes as CSV or Parquet tables";
const PICKLE: UnsupportedFormat =
    UnsupportedFormat("a pickle", "pickles can run code, so save the arrays with numpy.save");
const TAR: UnsupportedFormat = UnsupportedFormat("a tar archive", EXTRACT_HELP);

/// The magic numbers that start binary files.
const SIGNATURES: &[(&[u8], DetectedFormat)] = &[
    (b"PAR1", Ok(Format::Parquet)),
    (b"\x93NUMPY", Ok(Format::Npy)),
    (b"PK\x03\x04", Ok(Format::Npz)),
    (b"\x80\x02", Err(PICKLE)),
    (b"\x80\x03", Err(PICKLE)),
    (b"\x80\x04", Err(PICKLE)),
    (b"\x80\x05", Err(PICKLE)),
    (b"\x1f\x8b", Err(UnsupportedFormat("compressed twice", DECOMPRESS_HELP))),
    (b"BZh", Err(UnsupportedFormat("compressed with bzip2", DECOMPRESS_HELP))),
    (b"\xfd7zXZ\0", Err(UnsupportedFormat("compressed with xz", DECOMPRESS_HELP))),
    (b"\x04\x22\x4d\x18", Err(UnsupportedFormat("compressed with LZ4", DECOMPRESS_HELP))),
    (b"\x89LZO", Err(UnsupportedFormat("compressed with LZO", DECOMPRESS_HELP))),
    (b"\xff\x06\0\0sNaPpY", Err(UnsupportedFormat("compressed with Snappy", DECOMPRESS_HELP))),
    (b"\x78\x9c", Err(UnsupportedFormat("compressed with zlib", DECOMPRESS_HELP))),
    (b"7z\xbc\xaf\x27\x1c", Err(UnsupportedFormat("a 7z archive", EXTRACT_HELP))),
    (b"Rar!\x1a\x07", Err(UnsupportedFormat("a RAR archive", EXTRACT_HELP))),
    (b"ORC", Err(UnsupportedFormat("an ORC file", EXPORT_TABLE_HELP))),
    (b"Obj\x01", Err(UnsupportedFormat("an Avro file", EXPORT_TABLE_HELP))),
    (b"ARROW1", Err(UnsupportedFormat("an Arrow IPC (Feather) file", EXPORT_TABLE_HELP))),
    (b"SQLite format 3", Err(UnsupportedFormat("an SQLite database", EXPORT_TABLE_HELP))),
    (b"\xd0\xcf\x11\xe0", Err(UnsupportedFormat("an Excel workbook", EXPORT_TABLE_HELP))),
    (b"\x89HDF", Err(UnsupportedFormat("an HDF5 file", EXPORT_GRAPH_HELP))),
    (b"MATLAB ", Err(UnsupportedFormat("a MATLAB file", EXPORT_GRAPH_HELP))),
];

type Reader = Box<dyn Read + Send>;

/// Returns `reader`, decompressed if it starts with the magic number of gzip or zstd, and whether
/// it does. It never seeks, so `reader` may be a pipe.
fn decompress(mut reader: impl Read + Send + 'static) -> io::Result<(Reader, bool)> {
    let mut magic = Vec::new();
    reader.by_ref().take(4).read_to_end(&mut magic)?;
    let reader = Cursor::new(magic.clone()).chain(reader);
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => (Box::new(flate2::read::MultiGzDecoder::new(reader)), true),
        // The second is a skippable frame, which pzstd writes first.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            (Box::new(zstd::Decoder::new(reader)?), true)
        }
        _ => (Box::new(reader), false),
    })
}

fn decode_text<R: Read>(bytes: R) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// Opens a text file as UTF-8, decompressed, showing progress as it is read.
pub fn open_text(path: &Path) -> Result<Reader> {
    let open = || -> io::Result<Reader> {
        let file = File::open(path)?;
        let progress = Progress::new(format!("reading {}", path.display()), file.metadata()?.len());
        Ok(Box::new(decode_text(decompress(progress.wrap_reader(file))?.0)))
    };
    open().with_context(|| path.display().to_string())
}

/// The first [`PREFIX_BYTES`] of a file, decompressed.
#[derive(Default)]
pub struct FilePrefix {
    /// The decompressed bytes.
    pub bytes: Vec<u8>,
    is_compressed: bool,
}

impl FilePrefix {
    /// Reads the prefix of `path`. It is empty unless `path` is a regular file, because a pipe can
    /// be read only once. I/O errors shorten the prefix; the file's reader reports them.
    pub fn read(path: &Path) -> Self {
        let mut prefix = Self::default();
        if path.is_file()
            && let Ok((reader, is_compressed)) = File::open(path).and_then(decompress)
        {
            let _ = reader.take(PREFIX_BYTES as u64).read_to_end(&mut prefix.bytes);
            prefix.is_compressed = is_compressed;
        }
        prefix
    }

    /// Decodes the prefix as text, replacing invalid sequences.
    pub fn to_text(&self) -> String {
        let mut decoded = Vec::new();
        let _ = decode_text(&self.bytes[..]).read_to_end(&mut decoded);
        String::from_utf8_lossy(&decoded).into_owned()
    }

    fn detect_binary(&self) -> Option<DetectedFormat> {
        // Text has no such control characters, and may start with an id such as `PAR1` or `ORC1`.
        if !self.bytes.iter().any(|byte| matches!(byte, 0..=8 | 14..=25)) {
            return None;
        }
        let signature = SIGNATURES.iter().find(|(magic, _)| self.bytes.starts_with(magic));
        match signature.map(|&(_, detected)| detected) {
            _ if self.bytes.get(257..262) == Some(b"ustar") => Some(Err(TAR)),
            Some(Ok(_)) if self.is_compressed => Some(Err(UnsupportedFormat(
                "a compressed Parquet, npy or npz file",
                DECOMPRESS_HELP,
            ))),
            detected => detected,
        }
    }
}

/// Distinguishes an npz file from the other formats that are zip archives.
fn detect_zip(path: &Path) -> DetectedFormat {
    let archive = File::open(path).map(|file| zip::ZipArchive::new(BufReader::new(file)));
    // The npz reader reports a corrupt archive.
    let Ok(Ok(archive)) = archive else { return Ok(Format::Npz) };
    let has_member = |suffix| archive.file_names().flatten().any(|name| name.ends_with(suffix));
    if has_member("data.pkl") {
        Err(PICKLE)
    } else if has_member("workbook.xml") {
        Err(UnsupportedFormat("an Excel workbook", EXPORT_TABLE_HELP))
    } else if has_member(".npy") {
        Ok(Format::Npz)
    } else {
        Err(UnsupportedFormat("a zip archive", EXTRACT_HELP))
    }
}

/// Detects the formats that have no magic number, and corrupt files of those that have one.
fn detect_extension(path: &Path) -> Option<DetectedFormat> {
    Some(match get_uncompressed_name(path).rsplit_once('.')?.1 {
        "parquet" | "pq" => Ok(Format::Parquet),
        "npy" => Ok(Format::Npy),
        "npz" => Ok(Format::Npz),
        "mtx" => Ok(Format::MatrixMarket),
        "pt" | "pth" | "pkl" | "pickle" | "gpickle" | "joblib" => Err(PICKLE),
        "snappy" => Err(UnsupportedFormat("compressed with Snappy", DECOMPRESS_HELP)),
        "lz4" => Err(UnsupportedFormat("compressed with LZ4", DECOMPRESS_HELP)),
        "lzma" => Err(UnsupportedFormat("compressed with LZMA", DECOMPRESS_HELP)),
        "br" => Err(UnsupportedFormat("compressed with Brotli", DECOMPRESS_HELP)),
        _ => return None,
    })
}

/// Returns whether `text` starts with a JSON object or array that is alone on its last line. A
/// table may start with a cell such as `[1, 2]` or `{6F9619FF-8B86}`.
fn is_json(text: &str) -> bool {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    match (text.strip_prefix(['{', '[']), values.next()) {
        (None, _) | (_, None) => false,
        (_, Some(Ok(_))) => {
            let line_end = text[values.byte_offset()..].lines().next().unwrap_or_default();
            matches!(line_end.trim(), "" | ",")
        }
        // Python writes `NaN` and single quotes, which are not valid JSON.
        (Some(body), Some(Err(error))) => {
            error.is_eof()
                || body.trim_start().starts_with('{')
                || (text.starts_with('{') && body.trim_start().starts_with(['"', '\'']))
        }
    }
}

fn detect_text(text: &str) -> DetectedFormat {
    let text = text.trim_start();
    if text.get(..14).is_some_and(|banner| banner.eq_ignore_ascii_case("%%MatrixMarket")) {
        return Ok(Format::MatrixMarket);
    }
    if is_json(text) {
        return Err(UnsupportedFormat("JSON or JSON Lines", EXPORT_TABLE_HELP));
    }
    let is_comment = |line: &&str| {
        line.trim().is_empty() || line.starts_with(['#', '%']) || line.starts_with("//")
    };
    let mut lines = text.lines().filter(|line| !is_comment(line));
    let first_line = lines.clone().next().unwrap_or_default().trim().to_lowercase();
    let words = Vec::from_iter(lines.clone().flat_map(str::split_whitespace).take(4));
    let is_xml = ["<?xml", "<!doctype", "<html", "<graphml", "<gexf"]
        .iter()
        .any(|tag| first_line.starts_with(tag));
    let is_dimacs_problem = |line: &str| {
        ["p edge ", "p sp ", "p col ", "p max ", "p tw "].iter().any(|kind| line.starts_with(kind))
    };
    let name = match words[..] {
        ["(dp0" | "(dp1" | "(lp0" | "(lp1" | "ccopy_reg", ..] => return Err(PICKLE),
        ["version", "https://git-lfs.github.com/spec/v1", ..] => {
            return Err(UnsupportedFormat(
                "a Git LFS pointer",
                "run `git lfs pull` to get the data",
            ));
        }
        _ if is_xml && text.contains("<graphml") => "GraphML",
        _ if is_xml && text.contains("<gexf") => "GEXF",
        _ if is_xml => "XML or HTML",
        ["graph", "[", ..] | ["graph[", ..] => "GML",
        ["Creator", quoted, ..] if quoted.starts_with('"') => "GML",
        ["graph" | "digraph" | "strict", ..] if words.iter().any(|word| word.ends_with('{')) => {
            "Graphviz DOT"
        }
        _ if first_line.starts_with("*vertices") || first_line.starts_with("*network") => {
            "a Pajek network"
        }
        ["@prefix" | "@base", ..] => "RDF",
        _ if first_line.starts_with('<') && first_line.ends_with(" .") => "RDF",
        _ if lines
            .find(|line| *line != "c" && !line.starts_with("c "))
            .is_some_and(is_dimacs_problem) =>
        {
            "a DIMACS graph"
        }
        _ => return Ok(Format::Text),
    };
    Err(UnsupportedFormat(name, EXPORT_GRAPH_HELP))
}

/// Returns the format of the file at `path`, by its content or else by its extension. Fails, naming
/// the format, if it is not supported.
pub fn detect_format(path: &Path) -> Result<Format> {
    let prefix = FilePrefix::read(path);
    let detected = match prefix.detect_binary() {
        Some(Ok(Format::Npz)) => detect_zip(path),
        Some(detected) => detected,
        None => match detect_text(&prefix.to_text()) {
            Ok(Format::Text) => detect_extension(path).unwrap_or(Ok(Format::Text)),
            detected => detected,
        },
    };
    match detected {
        Ok(format) => Ok(format),
        Err(UnsupportedFormat(name, help)) => {
            bail!("{}: the file is {name}, which is not supported\n  help: {help}", path.display())
        }
    }
}

/// Returns whether the file at `path` is regular and holds only white space.
pub fn is_blank(path: &Path) -> bool {
    path.is_file()
        && open_text(path).is_ok_and(|reader| {
            BufReader::new(reader).bytes().all(|byte| byte.is_ok_and(|b| b.is_ascii_whitespace()))
        })
}
