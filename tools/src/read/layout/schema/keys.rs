//! Converts the entries of a schema's section to the serde form of [`InputOptions`].
//!
//! A schema accepts whatever the flag of the same name does: one value for a list, a
//! comma-separated list, a number for a column, or `yes` for `true`.

use anyhow::{Context, Result, bail, ensure};
use bpb_tabular::parse_separator;
use serde::Deserialize;
use serde_json::{Map, json};
use toml::Value;

use crate::read::options::InputOptions;

/// The valid keys of a node section. `file` is an alias for the first.
pub const NODE_KEYS: &str = "nodes count features labels train valid test split split-name assignment id-column label-column feature-columns ignore-columns label-kind label-separator";
/// The valid keys of an edge section. `file` is an alias for the first.
pub const EDGE_KEYS: &str = "edges undirected drop-dangling source-column destination-column edge-layout time-column weight-column edge-feature-columns time-format edge-times edge-weights edge-features edge-split edge-split-by";
const COMMON_KEYS: &str = "seed separator header decimal";

/// The fields of [`InputOptions`] that a section sets, by their canonical keys.
pub type Fields = Map<String, serde_json::Value>;

/// Returns the canonical form of `key`, in which case, `_` and an `edge-` prefix do not matter.
fn resolve_key(key: &str, valid_keys: &'static str) -> Result<&'static str> {
    let valid_keys = Vec::from_iter(valid_keys.split(' ').chain(COMMON_KEYS.split(' ')));
    let key = key.to_lowercase().replace('_', "-");
    let is_match = |candidate: &&str| {
        key == "file" || *candidate == key || candidate.strip_prefix("edge-") == Some(&key)
    };
    valid_keys.iter().copied().find(is_match).with_context(|| {
        format!("unknown key {key:?}; expected one of file, {}", valid_keys.join(", "))
    })
}

fn parse_boolean(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "y" | "yes" | "t" | "true" | "on" | "1" => Ok(true),
        "n" | "no" | "f" | "false" | "off" | "0" => Ok(false),
        _ => bail!("expected true or false"),
    }
}

/// Converts `value` to the type of the field `key`.
fn convert_value(key: &str, value: &Value) -> Result<serde_json::Value> {
    let to_text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let texts = Vec::from_iter(items.iter().map(to_text));
    Ok(match (key, &texts[..]) {
        ("nodes" | "features" | "labels" | "train" | "valid" | "test", _)
        | ("edges" | "edge-times" | "edge-weights" | "edge-features", _) => json!(texts),
        ("label-column" | "feature-columns" | "ignore-columns" | "edge-feature-columns", _) => {
            texts.iter().flat_map(|text| text.split(',')).collect()
        }
        ("split" | "edge-split", _) => json!(texts.join(",")),
        ("undirected" | "drop-dangling" | "header", [text]) => json!(parse_boolean(text)?),
        ("seed", [text]) => json!(text.parse::<u64>()?),
        ("separator", [text]) => json!(parse_separator(text).map_err(anyhow::Error::msg)?),
        ("edge-split-by", [text]) => json!(text.to_lowercase()),
        (_, [text]) => json!(text),
        _ => bail!("expected one value"),
    })
}

/// Validates the entry `key = value` of a section that has `valid_keys`, and adds it to `fields`.
/// The lists of two spellings of one key are concatenated.
pub fn insert_field(
    fields: &mut Fields,
    key: &str,
    value: &Value,
    valid_keys: &'static str,
) -> Result<()> {
    let key = resolve_key(key, valid_keys)?;
    if key == "count" || (value.as_array().is_some_and(Vec::is_empty) && !key.ends_with("split")) {
        return Ok(());
    }
    let describe_error = || format!("invalid value {value} for {key}");
    let field = convert_value(key, value).with_context(describe_error)?;
    InputOptions::deserialize(json!({ key: &field })).with_context(describe_error)?;
    match (fields.get_mut(key), field) {
        (None, field) => _ = fields.insert(key.into(), field),
        (Some(serde_json::Value::Array(items)), serde_json::Value::Array(more_items)) => {
            items.extend(more_items)
        }
        (Some(_), _) => bail!("the key {key} appears twice"),
    }
    Ok(())
}

/// Fails if `fields` has keys that exclude each other, or lacks one that another requires.
pub fn check_key_combinations(fields: &Fields) -> Result<()> {
    for key in ["train", "valid", "test", "split-name"] {
        ensure!(
            !(fields.contains_key("split") && fields.contains_key(key)),
            "the key split cannot be used with {key}"
        );
    }
    ensure!(
        !fields.contains_key("edge-split-by") || fields.contains_key("edge-split"),
        "the key edge-split-by requires edge-split"
    );
    Ok(())
}
