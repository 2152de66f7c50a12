//! How ingestion interprets table columns. This file has the helpers that its modules share.

mod joins;
mod roles;
mod values;

use std::sync::Arc;

use arrow_array::types::{ArrowPrimitiveType, Decimal256Type};
use arrow_array::{
    ArrayRef, Date32Array, Date64Array, Decimal128Array, Decimal256Array, Float32Array,
    Float64Array, Int64Array, RecordBatch, TimestampMicrosecondArray, TimestampNanosecondArray,
    TimestampSecondArray, UInt64Array,
};
use bpb_tests::reports::ManifestFile;
use bpb_tests::{DatasetContents, TestDirectory, run_bpb, write_npy, write_npy_bytes};
use parquet::arrow::ArrowWriter;
use parquet::data_type::{Int96, Int96Type};
use parquet::file::metadata::KeyValue;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use serde_json::{Value, json};

const TABLES: &str = "--edges edges.csv --nodes nodes.csv";

/// Returns a directory whose `edges.csv` is the path 1, 2, 3.
fn create_directory() -> TestDirectory {
    let directory = TestDirectory::default();
    directory.write("edges.csv", "src,dst\n1,2\n2,3\n");
    directory
}

fn describe_edges(contents: &DatasetContents) -> String {
    bpb_tests::list_edges(contents).join(" ")
}

fn list_features(contents: &DatasetContents) -> Vec<f32> {
    contents.values().flat_map(|node| node.features.clone()).collect()
}

fn list_classes(contents: &DatasetContents) -> Vec<&str> {
    contents.values().map(|node| node.class.as_deref().unwrap_or("")).collect()
}

fn get_feature_names(directory: &TestDirectory) -> Vec<String> {
    let columns = directory.inspect_dataset().columns;
    let inputs = columns.iter().flat_map(|column| &column.inputs);
    inputs.map(|input| input["name"].as_str().unwrap().to_owned()).collect()
}

fn get_note(directory: &TestDirectory, topic: &str) -> String {
    directory.inspect_dataset().notes[topic].clone()
}

fn build_integers(values: &[i64]) -> ArrayRef {
    Arc::new(Int64Array::from(values.to_vec()))
}

fn build_floats(values: &[f64]) -> ArrayRef {
    Arc::new(Float64Array::from(values.to_vec()))
}

/// Writes `columns` with `index` as the only level of the pandas index.
fn write_dataframe(
    directory: &TestDirectory,
    name: &str,
    index: Value,
    columns: Vec<(&str, ArrayRef)>,
) {
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    writer.write(&batch).unwrap();
    let metadata = json!({"index_columns": [index]}).to_string();
    writer.append_key_value_metadata(KeyValue::new("pandas".into(), metadata));
    directory.write(name, writer.into_inner().unwrap());
}
