//! The built `host` binary, as a child process.

use std::{
    ffi::{OsStr, OsString},
    io::{BufRead, BufReader, Read},
    net::SocketAddr,
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    sync::Arc,
    thread::JoinHandle,
};

use davit_cluster::LocalCluster;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{Reply, binary, eventually, http_get};

const DEFAULT_FLAGS: [(&str, &str); 3] = [
    ("--health-probe-bind-address", "127.0.0.1:0"),
    ("--metrics-bind-address", "127.0.0.1:0"),
    ("--log-format", "json"),
];

/// A running host. It is killed when this is dropped, and its log is printed if the test failed.
pub struct Host {
    child: Mutex<Child>,
    lines: Arc<Mutex<Vec<String>>>,
    readers: [JoinHandle<()>; 2],
    /// The readers wait while a test holds this.
    reading: Arc<tokio::sync::Mutex<()>>,
}

impl Host {
    /// Starts the host with `args`. Unless they say otherwise, it logs JSON and listens on free
    /// ports.
    pub fn spawn(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        Self::from_command(&mut Self::command(args))
    }

    /// The command that [`spawn`](Self::spawn) runs. It cannot find the developer's own cluster,
    /// and all hosts share one cache of compiled code.
    pub fn command(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let args: Vec<OsString> = args.into_iter().map(|arg| arg.as_ref().into()).collect();
        let scratch = super::scratch();
        let mut command = Command::new(binary("host"));
        command.args(&args);
        for (flag, value) in DEFAULT_FLAGS {
            if !args
                .iter()
                .any(|arg| arg.to_string_lossy().split('=').next() == Some(flag))
            {
                command.args([flag, value]);
            }
        }
        let inherited = std::env::vars_os().map(|(name, _)| name);
        for name in inherited.filter(|variable| variable.to_string_lossy().starts_with("DAVIT_")) {
            command.env_remove(name);
        }
        command
            .env_remove("KUBECONFIG")
            .env_remove("KUBERNETES_SERVICE_HOST")
            .env_remove("RUST_LOG");
        command
            .env("HOME", scratch.join("home"))
            .env("XDG_CACHE_HOME", scratch.join("cache"));
        if let Some(folder) = LocalCluster::find_program("kube-apiserver")
            .as_deref()
            .and_then(Path::parent)
        {
            command.env("KUBEBUILDER_ASSETS", folder);
        }
        command
    }

    /// Starts an altered [`command`](Self::command), or a program that embeds the host.
    pub fn from_command(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let (lines, reading) = (Arc::default(), Arc::default());
        let readers = [
            capture(child.stdout.take().unwrap(), &lines, &reading),
            capture(child.stderr.take().unwrap(), &lines, &reading),
        ];
        Self {
            child: child.into(),
            lines,
            readers,
            reading,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.lock().id()
    }

    /// Leaves the host's stdout and stderr unread until the result is dropped.
    pub async fn stop_reading_output(&self) -> tokio::sync::OwnedMutexGuard<()> {
        self.reading.clone().lock_owned().await
    }

    /// Everything that the host has printed, on either stream.
    pub fn log(&self) -> String {
        self.lines.lock().join("\n")
    }

    /// The lines that hold all of `parts`. One that is not JSON is returned as a string.
    pub fn logged(&self, parts: &[&str]) -> Vec<Value> {
        let lines = self.lines.lock();
        let matching = lines
            .iter()
            .filter(|line| parts.iter().all(|part| line.contains(part)));
        matching
            .map(|line| serde_json::from_str(line).unwrap_or_else(|_| line.as_str().into()))
            .collect()
    }

    /// Waits for a line that holds all of `parts`, and returns the first.
    pub async fn wait_for_log(&self, parts: &[&str]) -> Value {
        eventually(&format!("a log line with {parts:?}"), async || {
            let ended = self.output_has_ended();
            let line = self.logged(parts).into_iter().next();
            assert!(
                line.is_some() || !ended,
                "the host ended without logging {parts:?}"
            );
            line
        })
        .await
    }

    /// Where the server `probes` or `metrics` listens.
    pub async fn address(&self, server: &str) -> SocketAddr {
        let line = self
            .wait_for_log(&[
                r#""message":"listening""#,
                &format!(r#""server":"{server}""#),
            ])
            .await;
        line["address"].as_str().unwrap().parse().unwrap()
    }

    /// A GET on the probe listener.
    pub async fn probe(&self, path: &str) -> Reply {
        http_get(self.address("probes").await, path).await.unwrap()
    }

    /// Waits until `/readyz` passes.
    pub async fn ready(&self) {
        eventually("the host to be ready", async || {
            let reply = self.probe("/readyz?verbose").await;
            if reply.status == 200 {
                Ok(())
            } else {
                Err(reply.body)
            }
        })
        .await;
    }

    /// `/status`.
    pub async fn status(&self) -> Value {
        serde_json::from_str(&self.read("/status").await).unwrap()
    }

    /// One component's entry in `/status`, or null.
    pub async fn component(&self, name: &str) -> Value {
        let status = self.status().await;
        status["components"]
            .as_array()
            .unwrap()
            .iter()
            .find(|entry| entry["name"] == name)
            .cloned()
            .unwrap_or_default()
    }

    /// Waits until a component serves this revision.
    pub async fn wait_for_revision(&self, name: &str, revision: &str) {
        eventually(&format!("{name} to serve {revision}"), async || {
            let status = self.component(name).await;
            if status["revision"] == revision {
                Ok(())
            } else {
                Err(status)
            }
        })
        .await;
    }

    /// Waits until a component is in `state`, with an error that holds all of `parts`. Returns its
    /// entry.
    pub async fn wait_for_trouble(&self, name: &str, state: &str, parts: &[&str]) -> Value {
        eventually(
            &format!("{name} to be {state} with {parts:?}"),
            async || {
                let status = self.component(name).await;
                let named = status["error"]
                    .as_str()
                    .is_some_and(|error| parts.iter().all(|part| error.contains(part)));
                if named && status["state"] == state {
                    Ok(status)
                } else {
                    Err(status)
                }
            },
        )
        .await
    }

    /// How many syncs of `COMPONENT/CONTROLLER` have succeeded.
    pub async fn successes(&self, controller: &str) -> u32 {
        let labels = [("controller", controller), ("result", "success")];
        self.metric("controller_runtime_reconcile_total", &labels)
            .await
            .unwrap_or(0.0) as u32
    }

    pub async fn wait_for_successes(&self, controller: &str, count: u32) {
        eventually(&format!("{count} syncs by {controller}"), async || {
            self.successes(controller).await >= count
        })
        .await;
    }

    /// How often any component has hit `limit`.
    pub async fn limit_hits(&self, limit: &str) -> f64 {
        self.metric("davit_limit_hits_total", &[("limit", limit)])
            .await
            .unwrap()
    }

    /// Waits until exactly `count` syncs are running.
    pub async fn wait_for_active_syncs(&self, count: u32) {
        let active = async || {
            self.metric("controller_runtime_active_workers", &[]).await == Some(count.into())
        };
        eventually(&format!("{count} syncs to be running"), active).await;
    }

    /// `/metrics`.
    pub async fn metrics(&self) -> String {
        self.read("/metrics").await
    }

    /// The sum of the series of `name` that have `labels`, if there are any.
    pub async fn metric(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        metric_in(&self.metrics().await, name, labels)
    }

    async fn read(&self, path: &str) -> String {
        let reply = http_get(self.address("metrics").await, path).await.unwrap();
        assert_eq!(reply.status, 200, "{path}: {}", reply.body);
        reply.body
    }

    pub fn signal(&self, signal: Signal) {
        assert!(self.is_running(), "the host has exited");
        kill_process(Pid::from_child(&self.child.lock()), signal).unwrap();
    }

    pub fn is_running(&self) -> bool {
        self.child.lock().try_wait().unwrap().is_none()
    }

    /// Waits until the host has exited and its log is complete.
    pub async fn wait(&self) -> ExitStatus {
        let status = eventually("the host to exit", async || {
            self.child.lock().try_wait().unwrap()
        })
        .await;
        eventually("the host's children to close its output", async || {
            self.output_has_ended()
        })
        .await;
        status
    }

    /// Sends SIGTERM and waits.
    pub async fn stop(&self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait().await
    }

    fn output_has_ended(&self) -> bool {
        self.readers.iter().all(JoinHandle::is_finished)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.child.get_mut().kill();
        let _ = self.child.get_mut().wait();
        if std::thread::panicking() {
            eprintln!("--- log of host {} ---\n{}\n---", self.pid(), self.log());
        }
    }
}

fn capture(
    stream: impl Read + Send + 'static,
    lines: &Arc<Mutex<Vec<String>>>,
    reading: &Arc<tokio::sync::Mutex<()>>,
) -> JoinHandle<()> {
    let (lines, reading) = (lines.clone(), reading.clone());
    std::thread::spawn(move || {
        for line in BufReader::new(stream).split(b'\n').map_while(Result::ok) {
            drop(reading.blocking_lock());
            lines
                .lock()
                .push(String::from_utf8_lossy(&line).into_owned());
        }
    })
}

/// The sum of the series of `name` that have `labels`, in Prometheus's text format.
pub fn metric_in(text: &str, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
    let value = |line: &str| {
        let (series, value) = line.strip_prefix(name)?.rsplit_once(' ')?;
        let has = |(label, value): &(&str, &str)| {
            ["{", ","]
                .iter()
                .any(|separator| series.contains(&format!("{separator}{label}={value:?}")))
        };
        ((series.is_empty() || series.starts_with('{')) && labels.iter().all(has))
            .then(|| value.parse::<f64>().unwrap())
    };
    text.lines()
        .filter_map(value)
        .reduce(|sum, value| sum + value)
}
