//! Both ends of the compiler process: Wasm goes in on stdin, and machine code comes out on stdout.

use std::{
    ffi::OsString,
    io::{Read, Write},
    path::Path,
    process::{ExitCode, Stdio},
    time::Duration,
};

use bytes::Bytes;
use davit_core::{
    memory::{Lease, Shortage, resident_bytes},
    text::truncate,
};
use tokio::io::AsyncWriteExt;

use super::describe;
use crate::{LoadError, MAX_COMPONENT_BYTES, engine::wasmtime_engine};

/// The exit status for a component that does not validate.
const INVALID_INPUT: u8 = 65;
/// A low priority, but not the lowest. The compiler must make progress while guests are stuck in
/// busy loops, because the new code may be the fix.
const NICENESS: i32 = 5;
const MEASURE_INTERVAL: Duration = Duration::from_millis(10);

/// Does all the work of a compiler process. Call this from `main`, before any thread is started.
pub fn compile_as_child() -> ExitCode {
    // Ignore failures: the compile also works at normal priority and without the death signal.
    let _ = rustix::process::nice(NICENESS);
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));

    // If the kernel must kill a single process for lack of memory, it should choose this one.
    #[cfg(target_os = "linux")]
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");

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

/// Makes the kernel refuse the compiler much more than `room` bytes, in case the host is too slow
/// to measure the compiler. The kernel counts pages that were never touched, so the bound is loose.
#[cfg(target_os = "linux")]
fn cap_allocations(pid: u32, room: u64) {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

    let inherited = getrlimit(Resource::Data);
    let cap = room + room / 2 + (64 << 20);
    let limit = Rlimit {
        current: Some(inherited.current.map_or(cap, |current| current.min(cap))),
        ..inherited
    };
    if let Some(pid) = Pid::from_raw(pid as i32) {
        let _ = prlimit(Some(pid), Resource::Data, limit);
    }
}

/// Counts the memory of the compiler against `lease`, until the budget stops the compiler.
async fn count_memory(pid: u32, lease: &Lease) -> Shortage {
    loop {
        let resident = resident_bytes(Some(pid)).unwrap_or(0);
        if let Err(shortage) = lease.grow(resident.saturating_sub(lease.bytes())).await {
            return shortage;
        }
        if let Ok(shortage) = tokio::time::timeout(MEASURE_INTERVAL, lease.stopped()).await {
            return shortage;
        }
    }
}

/// Dropping the future kills the process. `room` is the most memory that `lease` could get.
pub(super) async fn run(
    program: &Path,
    arguments: &[OsString],
    wasm: Bytes,
    threads: usize,
    room: u64,
    lease: &Lease,
) -> Result<Vec<u8>, LoadError> {
    let failed = |error| LoadError::Compiler(format!("cannot run {}: {error}", program.display()));
    let mut command = tokio::process::Command::new(program);
    // In its own process group, the compiler gets no Ctrl-C, which would look like a crash.
    command
        .args(arguments)
        .env("RAYON_NUM_THREADS", threads.to_string())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0)
        .kill_on_drop(true);
    let mut child = command.spawn().map_err(failed)?;
    let pid = child.id().unwrap_or_default();
    #[cfg(target_os = "linux")]
    cap_allocations(pid, room);
    let stdin = child.stdin.take();
    let feed = async move {
        if let Some(mut stdin) = stdin {
            // If the compiler stops reading, its exit status says why.
            let _ = stdin.write_all(&wasm).await;
        }
    };
    let ((), output) = tokio::select! {
        biased;
        ended = async { tokio::join!(feed, child.wait_with_output()) } => ended,
        shortage = count_memory(pid, lease) => return Err(LoadError::CompileMemory(shortage)),
    };
    let output = output.map_err(failed)?;
    let stderr = truncate(String::from_utf8_lossy(&output.stderr).trim(), 512).to_owned();
    match output.status.code() {
        Some(0) => Ok(output.stdout),
        Some(code) if code == i32::from(INVALID_INPUT) => Err(LoadError::Invalid(stderr)),
        // Rust's last words when an allocation fails.
        None if stderr.contains("memory allocation of") => {
            Err(LoadError::CompileMemory(lease.too_large(room)))
        }
        _ => Err(LoadError::Compiler(
            format!(
                "its process ended with {}, perhaps for lack of memory {stderr}",
                output.status
            )
            .trim()
            .into(),
        )),
    }
}
