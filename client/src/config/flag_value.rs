//! A serde `with` module that writes an option as the text of its flag.

use std::fmt::{self, Display};
use std::num::{NonZeroU64, NonZeroUsize};

use bpb_engine::Task;
use bpb_engine::config::{IoBackend, PolicyKind, TypeFanouts};
use bpb_wire::Fanout;
use bytesize::ByteSize;
use serde::de::value::StrDeserializer;
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// The type of an option, which has a text form.
pub(super) trait FlagValue: Sized {
    /// Parses `text`. The error states the requirement that `text` violates.
    fn parse_flag(text: &str) -> Result<Self, String>;

    /// Returns the text, or `None` if the flag would be omitted.
    fn format_flag(&self) -> Option<String>;

    /// Returns the value of an omitted flag, if the type has one.
    fn create_unset() -> Option<Self> {
        None
    }
}

/// Serializes the text of `value`, or a null if its flag would be omitted.
pub(super) fn serialize<S: Serializer>(
    value: &impl FlagValue,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    value.format_flag().serialize(serializer)
}

/// Deserializes a flag's text, or a number, boolean or list that is equivalent to it.
pub(super) fn deserialize<'de, T: FlagValue, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Null => T::create_unset().ok_or_else(|| de::Error::custom("expected a value")),
        value => T::parse_flag(&convert_to_text(&value)).map_err(de::Error::custom),
    }
}

/// Returns `value` as it would be written on a command line.
pub(super) fn convert_to_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(values) => Vec::from_iter(values.iter().map(convert_to_text)).join(","),
        value => value.to_string(),
    }
}

/// A deserialization error that lists an enum's variants without serde's terminology.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct VariantError(String);

impl de::Error for VariantError {
    fn custom<T: Display>(message: T) -> Self {
        Self(message.to_string())
    }

    fn unknown_variant(_: &str, expected: &'static [&'static str]) -> Self {
        Self(format!("choose from {}", expected.join(", ")))
    }
}

/// Returns the variant whose serde name or alias is `text`, ignoring case.
pub(super) fn parse_variant<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let name = text.to_ascii_lowercase();
    T::deserialize(StrDeserializer::<VariantError>::new(&name)).map_err(|error| error.0)
}

/// Implements [`FlagValue`] with `FromStr` and `Display`.
macro_rules! impl_with_from_str {
    ($($name:ty),*) => {$(
        impl $crate::config::flag_value::FlagValue for $name {
            fn parse_flag(text: &str) -> Result<Self, String> {
                text.parse::<Self>().map_err(|error| error.to_string())
            }

            fn format_flag(&self) -> Option<String> {
                Some(self.to_string())
            }
        }
    )*};
}
pub(super) use impl_with_from_str;

/// Implements [`FlagValue`] with the serde names of an enum's variants.
macro_rules! impl_with_variant_names {
    ($($name:ty),*) => {$(
        impl FlagValue for $name {
            fn parse_flag(text: &str) -> Result<Self, String> {
                parse_variant(text)
            }

            fn format_flag(&self) -> Option<String> {
                Some(fmt::from_fn(|formatter| self.serialize(formatter)).to_string())
            }
        }
    )*};
}

impl_with_from_str!(u16, u32, u64, f64, NonZeroU64, NonZeroUsize, Fanout, TypeFanouts);
impl_with_variant_names!(IoBackend, PolicyKind, Task);

impl FlagValue for bool {
    fn parse_flag(text: &str) -> Result<Self, String> {
        text.to_ascii_lowercase().parse().map_err(|_| "choose from true, false".into())
    }

    fn format_flag(&self) -> Option<String> {
        Some(self.to_string())
    }
}

impl FlagValue for String {
    fn parse_flag(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }

    fn format_flag(&self) -> Option<String> {
        Some(self.clone())
    }
}

impl FlagValue for ByteSize {
    fn parse_flag(text: &str) -> Result<Self, String> {
        text.parse()
    }

    /// Returns the number of bytes, because the `Display` form is rounded.
    fn format_flag(&self) -> Option<String> {
        Some(self.0.to_string())
    }
}

impl<T: FlagValue> FlagValue for Option<T> {
    fn parse_flag(text: &str) -> Result<Self, String> {
        T::parse_flag(text).map(Some)
    }

    fn format_flag(&self) -> Option<String> {
        self.as_ref()?.format_flag()
    }

    fn create_unset() -> Option<Self> {
        Some(None)
    }
}

impl<T: FlagValue> FlagValue for Vec<T> {
    fn parse_flag(text: &str) -> Result<Self, String> {
        text.split_terminator(',').map(T::parse_flag).collect()
    }

    fn format_flag(&self) -> Option<String> {
        let texts = Vec::from_iter(self.iter().filter_map(T::format_flag));
        (!texts.is_empty()).then(|| texts.join(","))
    }

    fn create_unset() -> Option<Self> {
        Some(Vec::new())
    }
}
