//! The log, on stderr.

use std::io::IsTerminal;

use davit_wasm::OWN_LEVEL_TARGET;
use tracing_subscriber::EnvFilter;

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

pub(crate) fn init(format: LogFormat, level: &str) {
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
        .with_writer(std::io::stderr)
        .log_internal_errors(false);
    match format {
        LogFormat::Text => subscriber
            .with_target(false)
            .with_ansi(std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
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
        eprintln!("error: {error}");
    }
}
