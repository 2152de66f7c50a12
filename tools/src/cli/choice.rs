//! Parses flags into enums that do not depend on clap.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

/// One accepted value of a flag.
pub struct Choice<T> {
    name: &'static str,
    value: T,
    help: Option<&'static str>,
}

impl<T: Copy> Choice<T> {
    /// Creates the choice that is spelled `name` and selects `value`.
    pub const fn new(name: &'static str, value: T) -> Self {
        Self { name, value, help: None }
    }

    /// Adds the description that `--help` shows.
    pub const fn with_help(self, help: &'static str) -> Self {
        Self { help: Some(help), ..self }
    }
}

/// Returns a parser that accepts the names of `choices`, and lists them in `--help`.
pub fn build_choice_parser<T: Copy + Send + Sync>(
    choices: &'static [Choice<T>],
) -> impl TypedValueParser<Value = T> {
    let names = choices.iter().map(|choice| match choice.help {
        Some(help) => PossibleValue::new(choice.name).help(help),
        None => PossibleValue::new(choice.name),
    });
    PossibleValuesParser::new(names).map(move |name| {
        // The case differs only if the flag sets `ignore_case`.
        let choice = choices.iter().find(|choice| choice.name.eq_ignore_ascii_case(&name));
        choice.expect("clap accepts only the listed names").value
    })
}
