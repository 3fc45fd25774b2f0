//! The log, on stderr.

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    io::{self, IsTerminal},
    sync::{Arc, OnceLock},
    time::Duration,
};

use davit_wasm::OWN_LEVEL_TARGET;
use prometheus::Registry;
use tracing_subscriber::{EnvFilter, fmt::MakeWriter};

use crate::log_buffer::LogBuffer;

/// How long an exit waits for a reader of stderr.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static BUFFER: OnceLock<Arc<LogBuffer>> = OnceLock::new();

/// How lines are written.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum LogFormat {
    /// For people.
    Text,
    /// One object a line.
    Json,
}

/// These libraries repeat what the host reports, or log details that no operator needs.
const QUIET_LIBRARIES: &str = "kube_client=off,cranelift=warn,regalloc2=warn,wasmtime=warn,\
    hyper_util=warn,rustls=warn,tower=warn,hickory=warn";

pub(crate) fn parse_level(text: &str) -> Result<String, String> {
    // `EnvFilter` reads an unknown word as a target, so a misspelt level would silence the log.
    let bad_word = text.split(',').any(|directive| {
        !directive.contains('=')
            && directive
                .parse::<tracing::level_filters::LevelFilter>()
                .is_err()
    });
    if text.is_empty() || bad_word || EnvFilter::try_new(text).is_err() {
        return Err(
            "write error, warn, info, debug or trace, optionally with targets, \
            as in info,guest=debug"
                .into(),
        );
    }
    Ok(text.into())
}

/// For a command, whose lines must keep their place among its other output.
pub(crate) fn init(format: LogFormat, level: &str) {
    install(format, level, io::stderr);
}

/// For a running host, none of whose threads may wait for stderr. Call [`flush`] before an exit.
pub(crate) fn init_buffered(format: LogFormat, level: &str) -> io::Result<()> {
    let buffer = LogBuffer::start()?;
    install(format, level, BUFFER.get_or_init(|| buffer).clone());
    // The default hook would wait for stderr too.
    std::panic::set_hook(Box::new(|panic| {
        let (thread, backtrace) = (std::thread::current(), Backtrace::capture());
        let mut text = format!("thread '{}' {panic}", thread.name().unwrap_or_default());
        if backtrace.status() == BacktraceStatus::Captured {
            text += &format!("\n{backtrace}");
        }
        print(&text);
    }));
    Ok(())
}

/// Exports the count of dropped lines.
pub(crate) fn register_metrics(registry: &Registry) {
    if let Some(buffer) = BUFFER.get() {
        // Cannot fail: nothing else has this name yet.
        let _ = registry.register(Box::new(buffer.dropped_lines().clone()));
    }
}

/// Waits a moment for the buffered lines to be written.
pub(crate) fn flush() {
    if let Some(buffer) = BUFFER.get() {
        buffer.wait_until_written(FLUSH_TIMEOUT);
    }
}

/// Writes a line whatever the log's level and format.
fn print(line: &str) {
    match BUFFER.get() {
        Some(buffer) => buffer.push(format!("{line}\n").as_bytes()),
        None => eprintln!("{line}"),
    }
}

fn install<W>(format: LogFormat, level: &str, writer: W)
where
    W: for<'a> MakeWriter<'a> + Send + Sync + 'static,
{
    // A filter that only names targets would turn all other targets off.
    let default = if level.split(',').all(|directive| directive.contains('=')) {
        "info,"
    } else {
        ""
    };
    let filter = EnvFilter::new(format!(
        "{default}{QUIET_LIBRARIES},{level},{OWN_LEVEL_TARGET}=trace"
    ));
    let subscriber = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(writer)
        .log_internal_errors(false);
    match format {
        LogFormat::Text => subscriber
            .with_target(false)
            .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
            .init(),
        LogFormat::Json => subscriber
            .json()
            .flatten_event(true)
            .with_span_list(false)
            .init(),
    }
}

/// Says why the host exits, even if the log is off.
pub(crate) fn report_fatal_error(error: &str) {
    if tracing::enabled!(tracing::Level::ERROR) {
        tracing::error!("{error}");
    } else {
        print(&format!("error: {error}"));
    }
}
