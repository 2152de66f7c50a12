//! Hive-style partition directories, `key=value`, as Spark, Hive, Arrow and DuckDB write them.
//!
//! Only directories below the table's root are partitions: `runs/lr=0.1/nodes.csv` has no column
//! `lr`. A part's path shows that root by a `.` component, as in `edges/./day=1/part-0.csv`, which
//! is the notation of `rsync --relative`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use percent_encoding::percent_decode;

const NULL_VALUE: &[u8] = b"__HIVE_DEFAULT_PARTITION__";
const ROOT_MARKER: &[u8] = b"/./";

/// One `key=value` directory.
pub struct HivePartition {
    /// The path of the directory.
    pub directory: PathBuf,
    /// The percent-decoded column name.
    pub key: String,
    /// The percent-decoded column value, which is empty for a null.
    pub value: Vec<u8>,
}

impl HivePartition {
    /// Decodes the name of `directory`, if it has the form `key=value`.
    pub fn parse(directory: &Path) -> Option<Self> {
        let name = directory.file_name()?.as_bytes();
        let key_length = memchr::memchr(b'=', name).filter(|&length| length > 0)?;
        let value = &name[key_length + 1..];
        Some(Self {
            directory: directory.into(),
            key: percent_decode(&name[..key_length]).decode_utf8_lossy().into(),
            value: if value == NULL_VALUE { Vec::new() } else { percent_decode(value).collect() },
        })
    }
}

/// Returns the components of `path` without a leading `.`, which `glob` drops.
fn list_components(path: &Path) -> impl Iterator<Item = Component<'_>> {
    path.components().filter(|component| *component != Component::CurDir)
}

/// Returns the components of `path` below `root`, which is one of its ancestors.
pub(super) fn strip_root<'a>(path: &'a Path, root: &Path) -> impl Iterator<Item = Component<'a>> {
    list_components(path).skip(list_components(root).count())
}

/// Marks the table's root in each of `parts` that has partition directories. The root is the
/// common ancestor of `prefixes`, the paths that the user gave without their wildcards.
pub(super) fn mark_table_root(parts: &mut [PathBuf], prefixes: &[PathBuf]) {
    let normalize = |path: &Path| PathBuf::from_iter(list_components(path));
    let Some(mut root) = prefixes.first().map(|prefix| normalize(prefix)) else { return };
    for prefix in prefixes {
        while !normalize(prefix).starts_with(&root) && root.pop() {}
    }
    for part in parts {
        let relative = PathBuf::from_iter(strip_root(part, &root));
        let has_partitions =
            relative.ancestors().skip(1).any(|directory| HivePartition::parse(directory).is_some());
        *part = if has_partitions {
            let root = if root.as_os_str().is_empty() { Path::new(".") } else { &root };
            root.join(".").join(relative)
        } else {
            PathBuf::from_iter(part.components())
        };
    }
}

/// Returns the partitions between the marked root of `part` and the file, outermost first.
pub fn list_partitions(part: &Path) -> Vec<HivePartition> {
    let bytes = part.as_os_str().as_bytes();
    let Some(offset) = memchr::memmem::rfind(bytes, ROOT_MARKER) else { return Vec::new() };
    let depth = Path::new(OsStr::from_bytes(&bytes[offset + ROOT_MARKER.len()..])).iter().count();
    let directories = part.ancestors().take(depth).skip(1);
    let mut partitions = Vec::from_iter(directories.filter_map(HivePartition::parse));
    partitions.reverse();
    partitions
}
