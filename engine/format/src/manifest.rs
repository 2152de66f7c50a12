//! The manifest: the schema, and a record of every file.

use std::collections::BTreeMap;
use std::path::Path;

use bpb_core::{Error, Result};
use bpb_wire::Schema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{ArrayId, FORMAT_VERSION, FileRecord};

const FORMAT: &str = "bpb-dataset";

/// The outer JSON object, which is the same in every version of the format.
#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: &'a str,
    version: u32,
    identity: &'a str,
    #[serde(borrow)]
    dataset: &'a RawValue,
}

/// The contents of the manifest that its hash covers.
#[derive(Serialize, Deserialize)]
pub(crate) struct ManifestBody {
    /// The dataset's schema.
    pub schema: Schema,
    /// Ingestion's decisions, by topic.
    pub notes: BTreeMap<String, String>,
    /// The record of each array file, by file name.
    pub files: BTreeMap<String, FileRecord>,
}

/// A parsed and validated manifest.
pub struct Manifest {
    text: String,
    content_hash: String,
    body: ManifestBody,
}

fn compute_content_hash(dataset: &RawValue) -> String {
    blake3::hash(dataset.get().as_bytes()).to_hex()[..32].to_owned()
}

impl ManifestBody {
    pub(crate) fn to_text(&self) -> String {
        let dataset = serde_json::value::to_raw_value(self).expect("all keys are strings");
        let identity = &compute_content_hash(&dataset);
        let envelope =
            Envelope { format: FORMAT, version: FORMAT_VERSION, identity, dataset: &dataset };
        serde_json::to_string(&envelope).expect("all keys are strings") + "\n"
    }
}

impl Manifest {
    /// Parses and validates `bytes`. Errors name `origin` as the manifest's path.
    pub fn parse(bytes: &[u8], origin: &Path) -> Result<Self> {
        let damaged = |reason: String| Error::damaged(origin, reason);
        let convert_json_error = |error: serde_json::Error| {
            damaged(if error.is_eof() { "the file is truncated".into() } else { error.to_string() })
        };
        let envelope: Envelope = serde_json::from_slice(bytes).map_err(convert_json_error)?;
        if envelope.format != FORMAT {
            return Err(Error::invalid_path(origin, "this is not the manifest of a BPB dataset"));
        }
        if envelope.version != FORMAT_VERSION {
            let version = envelope.version;
            return Err(Error::invalid_path(
                origin,
                format!(
                    "format version {version} is unknown to this release, which reads version {FORMAT_VERSION}\n  help: upgrade BPB"
                ),
            ));
        }
        if compute_content_hash(envelope.dataset) != envelope.identity {
            return Err(damaged(
                "checksum mismatch: the file was modified after it was written".into(),
            ));
        }
        let body: ManifestBody =
            serde_json::from_str(envelope.dataset.get()).map_err(convert_json_error)?;
        body.schema.validate().map_err(damaged)?;
        for array in ArrayId::list_all(&body.schema) {
            for partition in 0..body.schema.partition_count {
                let name = array.file_name(partition);
                let Some(&FileRecord { bytes, .. }) = body.files.get(&name) else {
                    return Err(damaged(format!("there is no entry for {name}")));
                };
                if let Some(expected_bytes) = array.compute_expected_bytes(&body.schema, partition)
                    && bytes != expected_bytes
                {
                    return Err(damaged(format!(
                        "the entry for {name} has the wrong length: {bytes} bytes, expected {expected_bytes}"
                    )));
                }
            }
        }
        let text = String::from_utf8_lossy(bytes).into_owned();
        Ok(Self { text, content_hash: envelope.identity.to_owned(), body })
    }

    /// Returns the JSON text that was parsed.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Returns a hash of the dataset's entire contents, as 32 hexadecimal digits.
    pub fn content_hash(&self) -> &str {
        &self.content_hash
    }

    /// Returns the dataset's schema.
    pub fn schema(&self) -> &Schema {
        &self.body.schema
    }

    /// Returns the decisions that ingestion recorded, by topic.
    pub fn notes(&self) -> &BTreeMap<String, String> {
        &self.body.notes
    }

    /// Returns the payload size of `array` in `partition`.
    pub fn array_bytes(&self, partition: usize, array: ArrayId) -> u64 {
        self.get_file_record(partition, array).bytes
    }

    /// Returns the payload size of all arrays of all partitions.
    pub fn total_bytes(&self) -> u64 {
        (0..self.schema().partition_count).map(|partition| self.partition_bytes(partition)).sum()
    }

    /// Returns the payload size of all arrays of `partition`.
    pub fn partition_bytes(&self, partition: usize) -> u64 {
        ArrayId::list_all(self.schema())
            .into_iter()
            .map(|array| self.array_bytes(partition, array))
            .sum()
    }

    pub(crate) fn get_file_record(&self, partition: usize, array: ArrayId) -> &FileRecord {
        &self.body.files[&array.file_name(partition)]
    }
}
