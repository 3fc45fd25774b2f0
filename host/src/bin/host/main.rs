//! The `host` binary: flags in, exit status out.

mod commands;
mod descriptors;
mod flags;
mod log_buffer;
mod logging;
#[cfg(target_os = "linux")]
mod memory;

use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use davit_core::text;
use davit_host::Error;
use tokio::signal::unix::{SignalKind, signal};

use self::{
    commands::Command,
    flags::{COMPILE_COMMAND, Flags},
};

/// Runs Kubernetes controllers that are compiled as WebAssembly components.
///
/// Replace a component's file while the host runs, and the new code takes over.
#[derive(Parser)]
#[command(
    name = "host",
    version,
    max_term_width = 110,
    args_conflicts_with_subcommands = true
)]
#[command(after_help = "Example:\n  host --local-cluster --component \
        target/wasm32-wasip2/release/replicator.wasm")]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    flags: Flags,
}

fn main() -> ExitCode {
    // Checked before the flags are parsed: the compiler process inherits the `DAVIT_*` variables,
    // and must ignore them.
    if std::env::args_os()
        .nth(1)
        .is_some_and(|argument| argument == COMPILE_COMMAND)
    {
        return davit_host::wasm::compile_as_child();
    }
    descriptors::raise_limit();
    let Cli { command, flags } = Cli::parse();
    if let Some(command) = command {
        return on_new_runtime(command.run()).unwrap_or_else(|error| {
            eprintln!("error: {}", text::printable(&text::chain(&*error)));
            exit_code(&error)
        });
    }
    let _flush_log = FlushLog;
    let logging = logging::init_buffered(flags.log_format, &flags.log_level)
        .context("cannot start the log's thread");
    match logging.and_then(|()| on_new_runtime(run(flags))) {
        Ok(()) => {
            tracing::info!("stopped");
            ExitCode::SUCCESS
        }
        Err(error) => {
            logging::report_fatal_error(&text::chain(&*error));
            exit_code(&error)
        }
    }
}

/// Flushes the log when dropped, so also if the main thread panics.
struct FlushLog;

impl Drop for FlushLog {
    fn drop(&mut self) {
        logging::flush();
    }
}

fn exit_code(error: &anyhow::Error) -> ExitCode {
    ExitCode::from(error.downcast_ref::<Error>().map_or(1, Error::exit_code))
}

fn on_new_runtime<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    // Guests, the Lease and the probes have their own threads. One thread is cheapest for the rest.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the runtime")?;
    let result = runtime.block_on(work);
    // Dropping the tasks kills any child process. Do not wait for a thread that may be stuck.
    runtime.shutdown_background();
    result
}

async fn run(flags: Flags) -> anyhow::Result<()> {
    if !flags.has_components() {
        tracing::warn!("there is no component to run; see --component and --config");
    }
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let signalled = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let host = tokio::select! {
        biased;
        () = signalled => return Ok(()),
        host = flags.into_builder()?.build() => host?,
    };
    let manager = host.manager();
    logging::register_metrics(manager.metrics().registry());
    manager
        .stop_on_signals_with(logging::flush)
        .map_err(Error::from)?;
    #[cfg(target_os = "linux")]
    let _trimming =
        davit_core::task::spawn(memory::measure_and_trim_regularly(host.memory_budget()));
    Ok(host.serve().await?)
}
