//! The `host` binary: flags in, exit status out.

mod flags;
mod logging;

use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use davit_host::Error;
use tokio::signal::unix::{SignalKind, signal};

use self::flags::{COMPILE_COMMAND, Flags};

fn main() -> ExitCode {
    // Before the flags are parsed, since the compiler inherits `DAVIT_*` and has no use for them.
    if std::env::args_os().nth(1).is_some_and(|argument| argument == COMPILE_COMMAND) {
        return davit_host::wasm::compile_as_child();
    }
    let flags = Flags::parse();
    logging::init(flags.log_format, &flags.log_level);
    match run_on_new_runtime(flags) {
        Ok(()) => {
            tracing::info!("stopped");
            ExitCode::SUCCESS
        }
        Err(error) => {
            logging::last_words(&davit_host::core::text::chain(&*error));
            ExitCode::from(error.downcast_ref::<Error>().map_or(1, Error::exit_code))
        }
    }
}

fn run_on_new_runtime(flags: Flags) -> anyhow::Result<()> {
    // Guests have threads of their own, and one is the cheapest way to do the rest.
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start the runtime")?;
    let result = runtime.block_on(run(flags));
    // Drops the tasks, and so kills any child process, but does not wait for a thread that is stuck.
    runtime.shutdown_background();
    result
}

async fn run(flags: Flags) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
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
    host.manager().stop_on_signals().map_err(Error::from)?;
    Ok(host.serve().await?)
}
