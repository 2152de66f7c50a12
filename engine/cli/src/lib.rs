//! Command-line handling that the three binaries share.

use std::ffi::OsString;
use std::fmt::{self, Display};

use clap::{Arg, ArgMatches, Command, Parser};
use clap_complete::Shell;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// Formats an event as `[2027-01-01T00:00:00Z WARN ] message`, with further lines indented.
struct LineFormat;

impl<S, N> FormatEvent<S, N> for LineFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        let time = jiff::Timestamp::now();
        let level = event.metadata().level().as_str();
        writeln!(writer, "[{time:.0} {level:<5}] {}", message.replace('\n', "\n    "))
    }
}

/// Logs to standard error at `default_level`, unless `RUST_LOG` has valid directives such as
/// `warn,bpb_engine=debug`. Records of the `log` crate are included. Only the first call has an
/// effect.
pub fn init_logging(default_level: &str) {
    let directives = std::env::var("RUST_LOG").ok().and_then(|text| text.parse::<Targets>().ok());
    let mut filter = directives.or_else(|| default_level.parse().ok()).unwrap_or_default();
    // quinn warns of failures that BPB reports itself or recovers from, so it is opt-in.
    if !filter.iter().any(|(target, _)| target.starts_with("quinn")) {
        filter = filter.with_target("quinn", LevelFilter::OFF);
    }
    let output =
        tracing_subscriber::fmt::layer().event_format(LineFormat).with_writer(std::io::stderr);
    let _ = tracing_subscriber::registry().with(output).with(filter).try_init();
}

/// Initializes logging and parses `arguments`. The process exits on a usage error, and after
/// `--help` or `--completions`.
pub fn parse_arguments(command: Command, arguments: &[OsString]) -> ArgMatches {
    init_logging("info");
    let completions = Arg::new("completions")
        .long("completions")
        .value_name("SHELL")
        .value_parser(clap::value_parser!(Shell));
    let mut command = command
        .next_help_heading(None)
        .arg(completions.help("Print a shell completion script for this command"));
    let lenient_matches = command.clone().ignore_errors(true).try_get_matches_from(arguments).ok();
    if let Some(&shell) =
        lenient_matches.as_ref().and_then(|matches| matches.get_one::<Shell>("completions"))
    {
        let name = command.get_name().to_owned();
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, name, &mut script);
        std::process::exit(
            std::io::Write::write_all(&mut std::io::stdout(), &script).is_err().into(),
        );
    }
    command.get_matches_from(arguments)
}

/// Parses `arguments` with [`parse_arguments`], runs `command`, and returns the exit status.
pub fn run_command<T: Parser, E: Display>(
    arguments: &[OsString],
    command: impl FnOnce(T) -> Result<(), E>,
) -> u8 {
    let options = T::from_arg_matches(&parse_arguments(T::command(), arguments))
        .unwrap_or_else(|error| error.exit());
    command(options).inspect_err(|error| eprintln!("error: {error:#}")).is_err().into()
}

/// Formats a command's result as text, or with `as_json` as one line of JSON.
pub fn format_report(value: impl Display + serde::Serialize, as_json: bool) -> String {
    if as_json {
        serde_json::to_string(&value).expect("all keys are strings")
    } else {
        value.to_string()
    }
}
