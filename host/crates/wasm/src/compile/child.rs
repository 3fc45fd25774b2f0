//! Both ends of the compiler process: Wasm goes in on stdin, and machine code comes out on stdout.

use std::{
    ffi::OsString,
    io::{Read, Write},
    path::Path,
    process::{ExitCode, Stdio},
};

use bytes::Bytes;
use davit_core::text::truncate;
use tokio::io::AsyncWriteExt;

use super::describe;
use crate::{LoadError, MAX_COMPONENT_BYTES, engine::wasmtime_engine};

/// The exit status that blames the input.
const INVALID_INPUT: u8 = 65;
/// Low, yet with a fair share beside spinning guests, which the new code may have come to mend.
const NICENESS: i32 = 5;

/// The whole of a compiler process. Call it from `main`, before any thread is started.
pub fn compile_as_child() -> ExitCode {
    // Both are niceties: without them the compile is only less polite.
    let _ = rustix::process::nice(NICENESS);
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));

    let compile = || -> wasmtime::Result<ExitCode> {
        let mut wasm = Vec::new();
        std::io::stdin()
            .take(MAX_COMPONENT_BYTES)
            .read_to_end(&mut wasm)?;
        match wasmtime_engine()?.precompile_component(&wasm) {
            Ok(machine_code) => {
                let mut stdout = std::io::stdout();
                stdout
                    .write_all(&machine_code)
                    .and_then(|()| stdout.flush())?;
                Ok(ExitCode::SUCCESS)
            }
            Err(error) => {
                eprintln!("{}", describe(&error));
                Ok(ExitCode::from(INVALID_INPUT))
            }
        }
    };
    compile().unwrap_or_else(|error| {
        eprintln!("{error:#}");
        ExitCode::FAILURE
    })
}

/// Dropping the future kills the process.
pub(super) async fn run(
    program: &Path,
    arguments: &[OsString],
    wasm: Bytes,
) -> Result<Vec<u8>, LoadError> {
    let failed = |error| LoadError::Compiler(format!("cannot run {}: {error}", program.display()));
    let mut command = tokio::process::Command::new(program);
    // Its own process group keeps Ctrl-C from passing for a crash of the compiler.
    command
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0)
        .kill_on_drop(true);
    let mut child = command.spawn().map_err(failed)?;
    let stdin = child.stdin.take();
    let feed = async move {
        if let Some(mut stdin) = stdin {
            // If it stops reading, its exit status says why.
            let _ = stdin.write_all(&wasm).await;
        }
    };
    let ((), output) = tokio::join!(feed, child.wait_with_output());
    let output = output.map_err(failed)?;
    let complaint = truncate(String::from_utf8_lossy(&output.stderr).trim(), 512).to_owned();
    match output.status.code() {
        Some(0) => Ok(output.stdout),
        Some(code) if code == i32::from(INVALID_INPUT) => Err(LoadError::Invalid(complaint)),
        _ => Err(LoadError::Compiler(
            format!(
                "it ended with {}, as it does when memory runs out {complaint}",
                output.status
            )
            .trim()
            .into(),
        )),
    }
}
