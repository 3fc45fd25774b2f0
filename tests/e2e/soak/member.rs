//! One host process, and the record of what its proxy saw.

use std::{collections::HashMap, net::SocketAddr, path::Path, time::Duration};

use http::Method;
use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::Value;
use tokio::time::Instant;

use super::terms::{History, Span, Write};
use crate::support::{Host, Proxy, Scenario, Seen, args, eventually, http_get};

pub const RENEW_DEADLINE: Duration = Duration::from_secs(4);
/// Less than the host and the rogue's four instances want together.
pub const MEMORY_BUDGET: u64 = 144 << 20;
const LEASE_DURATION: &str = "6s";

pub struct Member {
    pub name: String,
    pub host: Host,
    pub proxy: Proxy,
    /// Looked up once, since that searches the log.
    metrics: SocketAddr,
    run_began: Instant,
    history: Mutex<History>,
}

pub fn is_lease_call(seen: &Seen) -> bool {
    seen.resource() == "leases"
}

/// Events are sent later than their sync, and a standby has some of its own. A standby also stores its verdicts
/// in the rollout record.
pub fn is_guests_write(seen: &Seen) -> bool {
    seen.method != Method::GET
        && !["leases", "events"].contains(&seen.resource())
        && !seen.path.ends_with("/davit-rollouts")
}

impl Member {
    /// Starts a host on the scenario's configuration file.
    pub async fn start(scenario: &Scenario, name: &str, run_began: Instant) -> Self {
        let proxy = Proxy::start(scenario.user.kubeconfig()).await;
        let mut command = Host::command(Self::flags(scenario));
        command.args(args![
            "--kubeconfig",
            proxy.kubeconfig(),
            "--identity",
            name,
            "--probation",
            "8s"
        ]);
        command.args([
            "--leader-election-lease-duration",
            LEASE_DURATION,
            "--leader-election-retry-period",
            "500ms",
        ]);
        command.arg(format!("--memory-budget={MEMORY_BUDGET}"));
        command.args([
            "--leader-election-renew-deadline",
            &format!("{RENEW_DEADLINE:?}"),
        ]);
        let host = Host::from_command(&mut command);
        let history = History {
            host: name.into(),
            ..History::default()
        };
        Self {
            name: name.into(),
            metrics: host.address("metrics").await,
            host,
            proxy,
            run_began,
            history: history.into(),
        }
    }

    /// The flags that decide what RBAC the host needs.
    pub fn flags(scenario: &Scenario) -> [std::ffi::OsString; 5] {
        args![
            "--config",
            scenario.path("config.yaml"),
            "--namespace",
            scenario.namespace,
            "--leader-elect"
        ]
    }

    /// Moves the requests that have ended from the proxy, which would keep them whole, into the
    /// history.
    pub fn record_ended_requests(&self) {
        self.note(self.proxy.take_ended());
    }

    fn note(&self, requests: Vec<Seen>) {
        let mut history = self.history.lock();
        for seen in requests {
            let arrived = seen.at - self.run_began;
            if is_guests_write(&seen) {
                let what = format!("{} {}", seen.method, seen.path);
                history.writes.push(Write {
                    what,
                    arrived,
                    not_before: Duration::ZERO,
                });
            } else if is_lease_call(&seen)
                && seen.method != Method::GET
                && let Some((_, at)) = seen.answer.get().filter(|(status, _)| status.is_success())
            {
                history.renewals.push(Span {
                    from: arrived,
                    to: *at - self.run_began,
                });
            }
        }
    }

    pub fn leads(&self) -> bool {
        self.record_ended_requests();
        self.history
            .lock()
            .renewals
            .last()
            .is_some_and(|renewal| self.run_began.elapsed() < renewal.from + RENEW_DEADLINE)
    }

    /// Keeps the process stopped while `meanwhile` runs.
    pub async fn freeze(&self, meanwhile: impl Future<Output = ()>) {
        self.host.signal(Signal::STOP);
        let from = self.run_began.elapsed();
        meanwhile.await;
        self.host.signal(Signal::CONT);
        self.history.lock().freezes.push(Span {
            from,
            to: self.run_began.elapsed(),
        });
    }

    /// The host's history so far. `sleepers` are the names of objects whose sync sleeps until a
    /// given time.
    pub fn history(&self, sleepers: &HashMap<String, Duration>) -> History {
        let mut history = self.history.lock().clone();
        for write in &mut history.writes {
            write.not_before = write
                .what
                .rsplit('/')
                .next()
                .and_then(|name| sleepers.get(name))
                .copied()
                .unwrap_or_default();
        }
        history
    }

    /// Kills the host, completes its history, and saves its log.
    pub async fn end(&self, logs: &Path) {
        if self.host.is_running() {
            self.host.signal(Signal::KILL);
        }
        self.host.wait().await;
        self.record_ended_requests();
        self.note(self.proxy.requests(|_| true));
        std::fs::write(
            logs.join(format!("{}.log", self.name)),
            self.host.log() + "\n",
        )
        .unwrap();
    }

    pub async fn read(&self, path: &str) -> String {
        let reply = http_get(self.metrics, path).await;
        reply
            .unwrap_or_else(|error| panic!("{} does not answer {path}: {error:#}", self.name))
            .body
    }

    /// Waits until a component's entry in `/status` is as wanted.
    pub async fn wait_until(&self, component: &str, what: &str, wanted: impl Fn(&Value) -> bool) {
        eventually(
            &format!("{component} on {} to {what}", self.name),
            async || {
                let status: Value = serde_json::from_str(&self.read("/status").await).unwrap();
                let entry = status["components"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .find(|entry| entry["name"] == component);
                if entry.is_some_and(&wanted) {
                    Ok(())
                } else {
                    Err(entry.map(Value::to_string))
                }
            },
        )
        .await;
    }
}
