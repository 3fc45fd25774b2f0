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

/// Whether the process has finished its `exec`. `spawn` can return a moment earlier, while the
/// process still has the host's address space.
fn runs_own_program(pid: u32) -> bool {
    /// `PF_FORKNOEXEC`, which the kernel clears after it has replaced the address space.
    const FORKED_WITHOUT_EXEC: u64 = 0x40;

    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    // The flags are the seventh field after the program's name, which may hold any character.
    stat.rsplit_once(')')
        .and_then(|(_, fields)| fields.split_whitespace().nth(6)?.parse::<u64>().ok())
        .is_some_and(|flags| flags & FORKED_WITHOUT_EXEC == 0)
}

/// Counts the memory of the compiler against `lease`, until the budget stops the compiler.
async fn count_memory(pid: u32, lease: &Lease) -> Shortage {
    let mut has_started = false;
    loop {
        // A lease never shrinks, so one measurement of the host's memory would count to the end.
        has_started = has_started || runs_own_program(pid);
        let resident = has_started.then(|| resident_bytes(Some(pid)));
        let resident = resident.flatten().unwrap_or(0);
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

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use davit_core::memory::Budget;
    use tokio::io::{AsyncBufReadExt, BufReader};

    use super::*;

    #[tokio::test]
    async fn a_compiler_is_not_charged_for_the_memory_that_it_has_before_its_exec() {
        // The subshell is a fork, and runs another program only after a line of input.
        let script = "exec 3<&0; (read line; exec cat) <&3 & echo $!; wait";
        let mut shell = tokio::process::Command::new("sh")
            .args(["-c", script])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(shell.stdout.take().unwrap()).lines();
        let pid = lines.next_line().await.unwrap().unwrap().parse().unwrap();
        let lease = Budget::default().compiler().lease().await;
        let mut counting = std::pin::pin!(count_memory(pid, &lease));
        assert!(resident_bytes(Some(pid)).unwrap() > 0);
        assert!(futures::poll!(&mut counting).is_pending());
        assert_eq!(lease.bytes(), 0);

        let stdin = shell.stdin.as_mut().unwrap();
        stdin.write_all(b"\n").await.unwrap();
        let charged = async {
            while lease.bytes() == 0 {
                let _ = tokio::time::timeout(MEASURE_INTERVAL, &mut counting).await;
            }
        };
        let charged = tokio::time::timeout(Duration::from_secs(60), charged).await;
        charged.expect("the running program is measured");
        shell.wait().await.unwrap();
    }
}
