//! The reader for npz archives. Each member is extracted to a scratch file for random access.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufReader, Seek};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use zip::ZipArchive;

use crate::npy::NpyArray;
use crate::progress::Progress;

/// The maximum size of a member that is read as strings.
const MAX_NAMES_BYTES: u64 = 16 << 20;

/// The directory into which the members of an archive are extracted.
#[derive(Clone, Copy)]
pub struct ScratchSpace<'a> {
    /// The directory for unnamed temporary files.
    pub directory: &'a Path,
    /// Fails unless the given directory has free space for the given number of bytes.
    pub check_free_space: fn(&Path, u64) -> Result<()>,
}

/// An open npz file, which tracks the members that have been read.
pub struct NpzArchive<'a> {
    /// The path, for error messages.
    pub name: String,
    archive: ZipArchive<BufReader<File>>,
    scratch: ScratchSpace<'a>,
    read_keys: HashSet<String>,
}

impl<'a> NpzArchive<'a> {
    /// Opens the archive at `path`. Its members are extracted to `scratch` when they are opened.
    pub fn open(path: &Path, scratch: ScratchSpace<'a>) -> Result<Self> {
        let name = path.display().to_string();
        let file = BufReader::new(File::open(path).context(name.clone())?);
        let archive = ZipArchive::new(file)
            .with_context(|| format!("{name}: not an npz file, or the archive is corrupt"))?;
        Ok(Self { name, archive, scratch, read_keys: HashSet::new() })
    }

    /// Returns whether the archive has the member `{key}.npy`.
    pub fn contains_key(&self, key: &str) -> bool {
        self.archive.index_for_name(&format!("{key}.npy")).is_some()
    }

    /// Returns the names of the arrays, without `.npy`, in ascending order.
    pub fn list_keys(&self) -> Vec<String> {
        let mut keys = Vec::from_iter(
            self.archive
                .file_names()
                .filter_map(|name| Some(name.ok()?.strip_suffix(".npy")?.to_owned())),
        );
        keys.sort_unstable();
        keys
    }

    /// Returns the members that have not been read, without `.npy`.
    pub fn list_unread_members(&self) -> Vec<String> {
        let names = self.archive.file_names().flatten();
        let mut keys = Vec::from_iter(names.map(|name| name.trim_end_matches(".npy").to_owned()));
        // SciPy's `_is_array` only selects the Python class.
        keys.retain(|key| !self.read_keys.contains(key) && key != "_is_array");
        keys
    }

    /// Returns the error for an archive that lacks the `expected` members. It names pickled
    /// members, since `numpy.savez` pickles a SciPy matrix or a dictionary without a warning.
    pub fn build_missing_member_error(&mut self, expected: &str) -> anyhow::Error {
        let keys = self.list_keys();
        match keys.iter().find(|key| self.is_pickle(key)) {
            Some(key) => anyhow!(
                "{}[{key}]: this member is a pickle, which is not supported, and the file has no {expected}\n  help: save a sparse matrix with scipy.sparse.save_npz, and arrays with a numeric dtype",
                self.name
            ),
            None => anyhow!("{}: the file has no {expected}; its arrays are {keys:?}", self.name),
        }
    }

    fn is_pickle(&mut self, key: &str) -> bool {
        let member = self.archive.by_name(&format!("{key}.npy")).ok();
        let header = member.and_then(|member| npyz::NpyHeader::from_reader(member).ok());
        header.is_some_and(|header| {
            matches!(header.dtype(), npyz::DType::Plain(dtype) if dtype.type_char() == npyz::TypeChar::Object)
        })
    }

    /// Opens the first of `keys` that the archive contains.
    pub fn open_first_array(&mut self, keys: &[&str]) -> Result<Option<NpyArray>> {
        keys.iter().find(|key| self.contains_key(key)).map(|key| self.open_array(key)).transpose()
    }

    /// Extracts and opens the array `key`. Fails if it is missing or invalid.
    pub fn open_array(&mut self, key: &str) -> Result<NpyArray> {
        let name = format!("{}[{key}]", self.name);
        let mut unpack = || {
            let member = self.archive.by_name(&format!("{key}.npy"))?;
            (self.scratch.check_free_space)(self.scratch.directory, member.size())?;
            let mut file = tempfile::tempfile_in(self.scratch.directory)?;
            let mut member =
                Progress::new(format!("unpacking {name}"), member.size()).wrap_reader(member);
            std::io::copy(&mut BufReader::with_capacity(1 << 20, &mut member), &mut file)?;
            file.rewind()?;
            anyhow::Ok(file)
        };
        let file = unpack().context(name.clone())?;
        self.read_keys.insert(key.into());
        NpyArray::from_file(file, name)
    }

    /// Reads the string array `key`. Returns `None` for any other member, such as a pickle.
    pub fn read_strings(&mut self, key: &str) -> Option<Vec<String>> {
        let member = self
            .archive
            .by_name(&format!("{key}.npy"))
            .ok()
            .filter(|member| member.size() <= MAX_NAMES_BYTES)?;
        let member_bytes = member.size();
        let file = npyz::NpyFile::new(member).ok()?;
        let npyz::DType::Plain(dtype) = file.dtype() else { return None };
        let is_size_valid = dtype.size_field().max(1).saturating_mul(file.len()) <= member_bytes;
        let strings = is_size_valid.then(|| file.into_vec().ok())??;
        self.read_keys.insert(key.into());
        Some(strings)
    }
}
