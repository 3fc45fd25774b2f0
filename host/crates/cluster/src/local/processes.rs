//! Child processes and a private folder that do not outlive their owner, however it ends.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Seek, SeekFrom, Write},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::TempDir;

use super::LocalClusterError;

/// The cleanup process reads a line of the running children's ids after each change. Its input ends
/// only if the owner dies.
const CLEANUP_SCRIPT: &str = r#"
trap '' HUP INT TERM
children=
while read -r line; do children=$line; done
[ -z "$children" ] || kill -9 $children
rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }
"#;
const LOG_TAIL_BYTES: u64 = 2048;

/// Needs no async runtime, so it may outlive the runtime that created it.
pub(super) struct Processes {
    dir: TempDir,
    cleanup: Child,
    children: Vec<(&'static str, Child)>,
}

impl Processes {
    pub(super) fn new() -> io::Result<Self> {
        let dir = tempfile::Builder::new()
            .prefix("davit-cluster-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()?;
        let cleanup = Command::new("/bin/sh")
            .args(["-c", CLEANUP_SCRIPT, "davit-cleanup"])
            .arg(dir.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        Ok(Self {
            dir,
            cleanup,
            children: Vec::new(),
        })
    }

    pub(super) fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.children.iter().any(|(known, _)| *known == name)
    }

    /// Starts a child in a process group of its own, where a terminal's Ctrl-C does not reach it.
    pub(super) fn spawn(&mut self, name: &'static str, command: &mut Command) -> io::Result<()> {
        let log = File::create(self.log_path(name))?;
        let child = command
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .process_group(0)
            .spawn()?;
        self.children.push((name, child));
        self.report_children()
    }

    /// Ends a child, if there is one of that name, and forgets it.
    pub(super) fn kill(&mut self, name: &str) {
        let Some(index) = self.children.iter().position(|(known, _)| *known == name) else {
            return;
        };
        let (_, mut child) = self.children.remove(index);
        let _ = child.kill();
        // Report before reaping the child, or the cleanup process could kill another process with
        // the same id.
        let _ = self.report_children();
        let _ = child.wait();
    }

    /// Runs `work` while a child is stopped, so that the child's files do not change.
    pub(super) fn while_stopped(
        &mut self,
        name: &str,
        work: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let child = self.children.iter_mut().find(|(known, _)| *known == name);
        let running = child.and_then(|(_, child)| {
            matches!(child.try_wait(), Ok(None)).then(|| Pid::from_child(child))
        });
        let id = running.ok_or_else(|| io::Error::other(format!("{name} is not running")))?;
        kill_process(id, Signal::STOP)?;
        let stopped = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let waited = waitid(WaitId::Pid(id), stopped).map_err(io::Error::from);
        let outcome = waited.and_then(|_| work());
        kill_process(id, Signal::CONT)?;
        outcome
    }

    /// The first child that has exited, as an error.
    pub(super) fn find_exited(&mut self) -> Option<LocalClusterError> {
        let (program, status) = self
            .children
            .iter_mut()
            .find_map(|(name, child)| Some((*name, child.try_wait().ok()??)))?;
        // The child's id may now be reused by another process.
        let _ = self.report_children();
        Some(LocalClusterError::Exited {
            program,
            status,
            log: self.log_tail(program),
        })
    }

    fn report_children(&mut self) -> io::Result<()> {
        let living = self
            .children
            .iter_mut()
            .filter_map(|(_, child)| matches!(child.try_wait(), Ok(None)).then(|| child.id()));
        let line = living
            .map(|id| id.to_string())
            .collect::<Vec<_>>()
            .join(" ")
            + "\n";
        self.cleanup
            .stdin
            .as_mut()
            .map_or(Ok(()), |pipe| pipe.write_all(line.as_bytes()))
    }

    pub(super) fn log_tail(&self, name: &str) -> String {
        let read = || {
            let (mut file, mut tail) = (File::open(self.log_path(name))?, Vec::new());
            file.seek(SeekFrom::Start(
                file.metadata()?.len().saturating_sub(LOG_TAIL_BYTES),
            ))?;
            file.take(LOG_TAIL_BYTES).read_to_end(&mut tail)?;
            io::Result::Ok(String::from_utf8_lossy(&tail).trim().to_owned())
        };
        read().unwrap_or_else(|error| format!("(unreadable: {error})"))
    }

    fn log_path(&self, name: &str) -> PathBuf {
        self.dir().join(format!("{name}.log"))
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        for (_, child) in &mut self.children {
            let _ = child.kill();
        }
        // End the cleanup process before reaping the children, or it could kill other processes
        // with the same ids.
        let _ = self.cleanup.kill();
        let _ = self.cleanup.wait();
        for (_, child) in &mut self.children {
            let _ = child.wait();
        }
        if let Err(error) = fs::remove_dir_all(self.dir.path()) {
            tracing::warn!(
                path = %self.dir.path().display(),
                %error,
                "cannot remove the local cluster's folder"
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        os::unix::process::ExitStatusExt,
        time::{Duration, Instant},
    };

    use rustix::process::{Pid, getpgid, test_kill_process};

    use super::*;

    fn running(script: &str) -> Processes {
        let mut processes = Processes::new().unwrap();
        processes
            .spawn("child", Command::new("/bin/sh").args(["-c", script]))
            .unwrap();
        processes
    }

    fn exit_of(processes: &mut Processes) -> LocalClusterError {
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            if let Some(exit) = processes.find_exited() {
                return exit;
            }
            assert!(Instant::now() < deadline, "the child still runs");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    #[test]
    fn a_drop_leaves_no_process_and_no_folder() {
        let processes = running("exec sleep 600");
        let (dir, ids) = (
            processes.dir().to_owned(),
            [&processes.cleanup, &processes.children[0].1].map(Pid::from_child),
        );
        assert_eq!(dir.metadata().unwrap().permissions().mode() & 0o777, 0o700);
        assert!(
            ids.iter().all(|&id| getpgid(Some(id)) == Ok(id)),
            "each leads its own group"
        );
        drop(processes);
        assert!(!dir.exists());
        assert!(ids.iter().all(|&id| test_kill_process(id).is_err()));
    }

    #[test]
    fn the_cleanup_process_runs_when_its_owners_pipe_closes() {
        let mut processes = running("exec sleep 600");
        drop(processes.cleanup.stdin.take());
        let exit = exit_of(&mut processes);
        assert!(
            matches!(exit, LocalClusterError::Exited { status, .. } if status.signal() == Some(9)),
            "{exit}"
        );
        processes.cleanup.wait().unwrap();
        assert!(!processes.dir().exists());
    }

    #[test]
    fn an_exit_is_reported_with_the_end_of_the_log() {
        let exit = exit_of(&mut running(
            "echo first words; seq 5000; echo last words >&2; exit 3",
        ))
        .to_string();
        assert!(
            exit.contains("exit status: 3")
                && exit.ends_with("last words")
                && !exit.contains("first"),
            "{exit}"
        );
    }
}
