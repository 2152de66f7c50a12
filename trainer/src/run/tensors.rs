//! Reads and writes safetensors files that include JSON metadata and a checksum.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bpb_format::write_atomically;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tch::{Device, Kind, Tensor};

use crate::distributed::ProcessGroup;
use crate::model::parameters::NamedTensors;
use crate::torch::get_elements;

const FORMAT_VERSION: &str = "1";

/// Sorts `tensors` by name, and returns the BLAKE3 hash of `metadata_json` and of the tensors.
fn compute_digest(metadata_json: &str, tensors: &mut [(String, TensorView<'_>)]) -> String {
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let mut hasher = blake3::Hasher::new();
    hasher.update(metadata_json.as_bytes());
    for (name, tensor) in tensors {
        hasher.update(name.as_bytes()).update(tensor.data());
    }
    hasher.finalize().to_hex().to_string()
}

/// Writes the `f32` `tensors` and their `description` to `path` atomically, so that a crash leaves
/// either the old file or the new one.
pub fn write_tensors(
    path: &Path,
    description: &impl Serialize,
    tensors: impl Iterator<Item = (String, Tensor)>,
) -> Result<()> {
    let move_to_cpu =
        |(name, tensor): (String, Tensor)| Ok((name, tensor.f_detach()?.f_to_device(Device::Cpu)?));
    let tensors: NamedTensors = tensors.map(move_to_cpu).collect::<Result<_>>()?;
    let views = tensors.iter().map(|(name, tensor)| {
        let shape = tensor.size().into_iter().map(|size| size as usize).collect();
        // SAFETY: the views are serialized in this function, which writes to no tensor.
        let bytes = unsafe { get_elements(tensor) };
        Ok((name.clone(), TensorView::new(Dtype::F32, shape, bytes)?))
    });
    let mut views = views.collect::<Result<Vec<_>>>()?;
    let description = serde_json::to_string(description)?;
    let digest = compute_digest(&description, &mut views);
    let metadata = [
        ("format", "pt".into()),
        ("bpb.version", FORMAT_VERSION.into()),
        ("bpb.digest", digest),
        ("bpb", description),
    ];
    let metadata = HashMap::from(metadata.map(|(key, value)| (key.to_owned(), value)));
    Ok(write_atomically(path, &safetensors::serialize(views, Some(metadata))?)?)
}

/// Returns whether the header of the file at `path` has the metadata that [`write_tensors`] adds.
pub fn has_bpb_metadata(path: &Path) -> bool {
    let read_header = || {
        let mut file = File::open(path)?;
        let mut header_bytes = [0; 8];
        file.read_exact(&mut header_bytes)?;
        let header = std::io::BufReader::new(file.take(u64::from_le_bytes(header_bytes)));
        anyhow::Ok(serde_json::from_reader::<_, serde_json::Value>(header)?)
    };
    read_header().is_ok_and(|header| header["__metadata__"]["bpb.version"].is_string())
}

/// Reads the description and tensors of the leader's file `path`, which it broadcasts to the other
/// ranks. Fails if the format version is unknown or the checksum does not match.
pub fn read_tensors<T: DeserializeOwned>(
    group: &ProcessGroup,
    path: &Path,
) -> Result<(T, NamedTensors)> {
    let read = || {
        let bytes = group.broadcast(|| Ok(std::fs::read(path)?))?;
        let parse_error = "it is damaged, or is not a safetensors file";
        let (_, header) = SafeTensors::read_metadata(&bytes).context(parse_error)?;
        let get_metadata = |key| {
            header
                .metadata()
                .as_ref()
                .and_then(|metadata| metadata.get(key))
                .context("bpb-train did not write it")
        };
        let version = get_metadata("bpb.version")?;
        ensure!(
            version == FORMAT_VERSION,
            "its version {version:?} is unknown to this release\n  help: upgrade BPB"
        );
        let mut views = SafeTensors::deserialize(&bytes).context(parse_error)?.tensors();
        ensure!(
            compute_digest(get_metadata("bpb")?, &mut views) == *get_metadata("bpb.digest")?,
            "it is damaged: its checksum does not match"
        );
        let convert_view = |(name, view): (String, TensorView<'_>)| {
            ensure!(
                view.dtype() == Dtype::F32,
                "tensor {name} has type {}, expected F32",
                view.dtype()
            );
            let shape = Vec::from_iter(view.shape().iter().map(|&size| size as i64));
            Ok((name, Tensor::f_from_data_size(view.data(), &shape, Kind::Float)?))
        };
        Ok((
            serde_json::from_str(get_metadata("bpb")?)?,
            views.into_iter().map(convert_view).collect::<Result<_>>()?,
        ))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
