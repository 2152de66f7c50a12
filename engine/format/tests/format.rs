//! Tests of the dataset format. The datasets are written directly, to cover what no reader
//! produces.

mod fixture;

use std::fs;
use std::path::Path;

use bpb_format::{ArrayId, ArraySource, Dataset, DatasetWriter, Table};
use bpb_wire::{EdgeTypeId, NodeTypeId};
use tempfile::TempDir;

use fixture::write_dataset;

fn collect_errors(directory: &Path) -> Vec<String> {
    let errors = Dataset::open(directory)
        .map_or_else(|error| vec![error], |dataset| dataset.verify_arrays(|_| ()));
    errors.iter().map(ToString::to_string).collect()
}

#[test]
fn heterogeneous_schema_and_edge_columns_round_trip() {
    let directory = TempDir::new().unwrap();
    let written = write_dataset(directory.path(), true, 0);
    let dataset = Dataset::open(directory.path()).unwrap();
    assert_eq!(dataset.schema(), written.schema());
    assert_eq!(collect_errors(directory.path()), [""; 0]);
    let mut id = [0u64];
    dataset
        .read_array(
            1,
            ArrayId::Values(Table::Edges(EdgeTypeId(1)), 0),
            bytemuck::cast_slice_mut(&mut id),
        )
        .unwrap();
    assert_eq!(id, [(1 << 33) + 1]);
}

/// A failure means that the format changed, and that existing datasets will not open.
#[test]
fn written_files_match_golden_bytes() {
    let directory = TempDir::new().unwrap();
    let dataset = write_dataset(directory.path(), true, 0);
    let file = fs::read(dataset.array_path(1, ArrayId::Values(Table::Nodes(NodeTypeId::FIRST), 0)))
        .unwrap();
    assert_eq!(file, b"7\x0b\x7e\x54\xb6\x01\0\0\0\0\0\0\0\0\x10\0\0\x01\0\0\0BPBARRAY");
    assert_eq!(dataset.manifest().content_hash(), "2150e544fa9eb24891636df27fc23e47");
}

#[test]
fn corrupted_or_resized_file_is_detected_and_named() {
    let directory = TempDir::new().unwrap();
    let dataset = write_dataset(directory.path(), true, 0);
    let arrays =
        ArrayId::list_all(dataset.schema()).into_iter().map(|array| dataset.array_path(0, array));
    for path in arrays.chain([directory.path().join("manifest.json")]) {
        let original = fs::read(&path).unwrap();
        let assert_detected = |bytes: &[u8]| {
            fs::write(&path, bytes).unwrap();
            let errors = collect_errors(directory.path());
            assert!(
                errors.len() == 1 && errors[0].contains(path.to_str().unwrap()),
                "{}: {errors:?}",
                path.display()
            );
        };
        for offset in
            (0..original.len()).filter(|offset| offset % 61 == 0 || offset + 40 > original.len())
        {
            let mut corrupted = original.clone();
            corrupted[offset] ^= 1;
            assert_detected(&corrupted);
        }
        assert_detected(&original[..original.len() - 2]);
        assert_detected(&[&original[..], b"x"].concat());
        fs::write(&path, original).unwrap();
    }
}

#[test]
fn valid_file_of_another_partition_is_rejected() {
    let directory = TempDir::new().unwrap();
    let dataset = write_dataset(directory.path(), true, 0);
    fs::copy(
        dataset.array_path(0, ArrayId::Sources(EdgeTypeId(1))),
        dataset.array_path(1, ArrayId::Sources(EdgeTypeId(1))),
    )
    .unwrap();
    assert!(collect_errors(directory.path())[0].contains("0001.edges1.sources is damaged"));
}

#[test]
fn newer_format_version_is_rejected() {
    let directory = TempDir::new().unwrap();
    let text = write_dataset(directory.path(), false, 0)
        .manifest()
        .text()
        .replace("\"version\":1", "\"version\":2");
    fs::write(directory.path().join("manifest.json"), text).unwrap();
    assert!(collect_errors(directory.path())[0].contains("format version 2"));
}

#[test]
fn dataset_is_replaced_only_when_new_one_is_published() {
    let directory = TempDir::new().unwrap();
    let first = write_dataset(directory.path(), false, 0);
    let abandoned = DatasetWriter::create(directory.path(), true).unwrap();
    abandoned.write_array(0, ArrayId::Sources(EdgeTypeId::FIRST), &[9u64]).unwrap();
    assert!(
        DatasetWriter::create(directory.path(), true)
            .err()
            .unwrap()
            .to_string()
            .contains("another process")
    );
    drop(abandoned);
    assert_eq!(
        Dataset::open(directory.path()).unwrap().manifest().content_hash(),
        first.manifest().content_hash()
    );
    assert_eq!(collect_errors(directory.path()), [""; 0]);

    write_dataset(directory.path(), true, 0);
    assert_eq!(collect_errors(directory.path()), [""; 0]);
    assert_eq!(
        fs::read_dir(directory.path()).unwrap().count(),
        2,
        "expected the manifest and one directory of partitions"
    );
}

#[test]
fn import_accepts_only_arrays_that_match_the_manifest() {
    let directory = TempDir::new().unwrap();
    let original = write_dataset(&directory.path().join("original"), false, 0);
    let different = write_dataset(&directory.path().join("different"), false, 1);
    let manifest = original.read_manifest().unwrap();
    let copy = Dataset::create_copy(manifest, &directory.path().join("copy")).unwrap();
    let array = ArrayId::Sources(EdgeTypeId::FIRST);

    let error = copy.import_array(1, array, &different).unwrap_err().to_string();
    assert!(error.contains("does not match the manifest"), "{error}");
    assert!(!copy.array_path(1, array).exists());

    copy.import_array(1, array, &original).unwrap();
    let read_file = |dataset: &Dataset| fs::read(dataset.array_path(1, array)).unwrap();
    assert_eq!(read_file(&copy), read_file(&original));
}
