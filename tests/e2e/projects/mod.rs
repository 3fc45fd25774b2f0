//! `host new` and `host dev`, typed into a shell.

mod dev;
mod new;
mod tutorial;

use std::{
    cell::Cell,
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Output},
    time::{Duration, Instant},
};

use tempfile::TempDir;

use crate::support::{Host, binary, eventually, repository};

/// A build may have to compile k8s-openapi, after waiting for another that does.
const BUILD_PATIENCE: Duration = Duration::from_secs(1200);

/// An empty folder outside the checkout, and a shell with `host` on its `PATH` and no cluster.
struct Shell(TempDir);

impl Shell {
    fn new() -> Self {
        let shell = Self(tempfile::tempdir().unwrap());
        fs::create_dir(shell.path("")).unwrap();
        shell.write(
            "../.cargo/config.toml",
            fs::read(repository("tests/shared-build.toml")).unwrap(),
        );
        shell
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join("Ada's shell").join(path)
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), content).unwrap();
    }

    fn edit(&self, path: &str, old: &str, new: &str) {
        let text = self.read(path);
        assert_eq!(text.matches(old).count(), 1, "{old:?} in {path}");
        self.write(path, text.replace(old, new));
    }

    fn shell(&self, script: &str) -> Command {
        let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let mut command = Command::new("bash");
        command.args(["-ec", script]).current_dir(self.path(""));
        for (name, _) in
            env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"DAVIT_"))
        {
            command.env_remove(name);
        }
        let path = env::var_os("PATH").unwrap();
        command.env(
            "PATH",
            env::join_paths([binary("")].into_iter().chain(env::split_paths(&path))).unwrap(),
        );
        // The home folder stays, for rustup and cargo, so a missing file hides its kubeconfig.
        command
            .env("KUBECONFIG", self.path("no-kubeconfig"))
            .env("KUBECACHEDIR", self.0.path().join("kubectl"));
        command
            .env_remove("KUBERNETES_SERVICE_HOST")
            .env("CARGO_TERM_COLOR", "never");
        command
            .env("CARGO_TARGET_DIR", scratch.parent().unwrap())
            .env("DAVIT_CACHE_DIR", scratch.join("cache/davit"));
        command.envs(
            [
                "DAVIT_HEALTH_PROBE_BIND_ADDRESS",
                "DAVIT_METRICS_BIND_ADDRESS",
            ]
            .map(|variable| (variable, "127.0.0.1:0")),
        );
        command
    }

    async fn output(&self, script: &str) -> Output {
        let mut command = tokio::process::Command::from(self.shell(script));
        tokio::time::timeout(BUILD_PATIENCE, command.kill_on_drop(true).output())
            .await
            .expect(script)
            .unwrap()
    }

    /// Runs a script that must succeed, and returns what it printed.
    async fn run(&self, script: &str) -> String {
        let Output {
            status,
            stdout,
            stderr,
        } = self.output(script).await;
        let (stdout, stderr) = (
            String::from_utf8_lossy(&stdout),
            String::from_utf8_lossy(&stderr),
        );
        assert!(status.success(), "{script}\n{stdout}{stderr}");
        stdout.into()
    }

    /// Repeats a script until it prints a line like `pattern`, which may be an error.
    async fn prints(&self, script: &str, pattern: &str) {
        // The first run has no short deadline, since it may have to build.
        let shows = |Output { stdout, stderr, .. }| {
            let output = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
            if output.lines().any(|line| is_like(line, pattern)) {
                Ok(())
            } else {
                Err(output)
            }
        };
        if shows(self.output(script).await).is_err() {
            eventually(&format!("{script} to print {pattern}"), async || {
                shows(self.output(script).await)
            })
            .await;
        }
    }

    /// Runs a script that must fail with one line that holds all of `words`.
    async fn refuses(&self, script: &str, code: i32, words: &[&str]) {
        let Output { status, stderr, .. } = self.output(script).await;
        let said = String::from_utf8_lossy(&stderr);
        let errors: Vec<_> = said
            .lines()
            .filter(|line| line.starts_with("error: "))
            .collect();
        assert!(
            matches!(errors[..], [error] if words.iter().all(|word| error.contains(word))),
            "{script}: {said}"
        );
        assert_eq!(status.code(), Some(code), "{script}: {said}");
    }

    /// Starts a command that keeps running, with both its streams in the order in which it writes
    /// them.
    fn start(&self, command: &str) -> Terminal {
        Terminal {
            host: Host::from_command(&mut self.shell(&format!("exec {command} 2>&1"))),
            read: Cell::new(0),
        }
    }
}

struct Terminal {
    host: Host,
    read: Cell<usize>,
}

impl Terminal {
    /// Waits for a line like `pattern`, below the last one that was waited for.
    async fn shows(&self, pattern: &str) {
        let deadline = Instant::now() + BUILD_PATIENCE;
        loop {
            let log = self.host.log();
            let mut unread = log.lines().enumerate().skip(self.read.get());
            if let Some((number, _)) = unread.find(|(_, line)| is_like(line, pattern)) {
                return self.read.set(number + 1);
            }
            // After such a line, nothing more is printed until a file is saved.
            let is_stuck = log
                .lines()
                .skip(self.read.get())
                .any(|line| line.ends_with("Waiting for the next save"));
            assert!(
                self.host.is_running() && !is_stuck && Instant::now() < deadline,
                "no line like {pattern:?}"
            );
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    async fn press_control_c(&self) {
        self.host.signal(rustix::process::Signal::INT);
        assert!(self.host.wait().await.success());
    }
}

/// In `pattern`, `…` stands for any text.
fn is_like(line: &str, pattern: &str) -> bool {
    match pattern.split_once('…') {
        None => line == pattern,
        Some((start, more)) => line.strip_prefix(start).is_some_and(|rest| {
            (0..=rest.len())
                .filter_map(|at| rest.get(at..))
                .any(|tail| is_like(tail, more))
        }),
    }
}
