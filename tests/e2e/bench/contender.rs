//! Starts either program, and reads both in the same way.

use std::{
    collections::BTreeMap,
    fs,
    net::SocketAddr,
    process::Command,
    time::{Duration, Instant},
};

use serde_json::Value;
use tokio::time::sleep;

use super::{Arena, NO_THROTTLE};
use crate::support::{Host, args, binary, http_get, metric_in};

/// Compiling a hundred components takes minutes.
const TIMEOUT: Duration = Duration::from_secs(900);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    Davit,
    /// The kube-rs controller, with the value of its `--form` flag.
    Peer(&'static str),
    ControllerRuntime,
}

impl Contender {
    pub const ALL: [Self; 4] = [
        Self::Davit,
        Self::Peer("default"),
        Self::Peer("paged"),
        Self::Peer("unpaged"),
    ];
    pub const PAIR: [Self; 2] = [Self::Davit, Self::Peer("default")];

    pub fn name(self) -> String {
        match self {
            Self::Davit => "Davit".into(),
            Self::Peer("default") => "kube-rs".into(),
            Self::Peer(form) => format!("kube-rs {form}"),
            Self::ControllerRuntime => "controller-runtime".into(),
        }
    }

    /// Starts the guest `misbehave`, or its kube-rs equivalent. With no `workers`, each program
    /// uses its default.
    pub async fn start(self, arena: &Arena, workers: Option<u32>) -> Running {
        match self {
            Self::Davit => {
                let mut component = arena.scenario.component("misbehave");
                component["workers"] = workers.into();
                Running::davit(arena, &[component], &[]).await
            }
            Self::Peer(form) => {
                Running::peer(
                    arena,
                    form,
                    &["--workers", &workers.unwrap_or(0).to_string()],
                )
                .await
            }
            Self::ControllerRuntime => unreachable!("that peer has no controller of ConfigMaps"),
        }
    }

    /// Starts the guest `work`, or a peer's equivalent, with four workers.
    pub async fn start_work(self, arena: &Arena, work: &str) -> Running {
        let scenario = &arena.scenario;
        match self {
            Self::Davit => {
                Running::davit(
                    arena,
                    &[scenario.component(work)],
                    &["--cache-sync-timeout=15m"],
                )
                .await
            }
            Self::Peer(form) => Running::peer(arena, form, &["--workers=4", "--work", work]).await,
            Self::ControllerRuntime => {
                let (mut command, metrics) = (
                    Command::new(binary("controller-runtime-peer")),
                    free_address(),
                );
                command
                    .env_clear()
                    .env("KUBECONFIG", scenario.user.kubeconfig());
                command.args([
                    "-work",
                    work,
                    "-namespace",
                    &scenario.namespace,
                    "-metrics",
                    &metrics.to_string(),
                ]);
                Running::at(&mut command, metrics).await
            }
        }
    }
}

pub fn free_address() -> SocketAddr {
    std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
}

pub struct Running {
    pub process: Host,
    pub started: Instant,
    metrics: SocketAddr,
}

impl Running {
    pub async fn davit(arena: &Arena, components: &[Value], flags: &[&str]) -> Self {
        let scenario = &arena.scenario;
        scenario.configure(components);
        let mut command = Host::command(args!["--config", scenario.path("config.yaml")]);
        Self::spawn(
            command
                .arg("--kubeconfig")
                .arg(scenario.user.kubeconfig())
                .arg(NO_THROTTLE)
                .args(flags),
        )
        .await
    }

    pub async fn peer(arena: &Arena, form: &str, flags: &[&str]) -> Self {
        let mut command = Command::new(binary("kube-rs-peer"));
        command
            .env_clear()
            .env("KUBECONFIG", arena.scenario.user.kubeconfig());
        Self::spawn(
            command
                .args(["--namespace", &arena.scenario.namespace, "--form", form])
                .args(flags),
        )
        .await
    }

    pub async fn spawn(command: &mut Command) -> Self {
        let (started, process) = (Instant::now(), Host::from_command(command));
        Self {
            metrics: process.address("metrics").await,
            process,
            started,
        }
    }

    /// Starts a program that is told where to serve its metrics.
    pub async fn at(command: &mut Command, metrics: SocketAddr) -> Self {
        let (started, process) = (Instant::now(), Host::from_command(command));
        crate::support::eventually("the metrics", async || http_get(metrics, "/metrics").await)
            .await;
        Self {
            process,
            started,
            metrics,
        }
    }

    /// The time on a CPU of the threads that are still there.
    pub fn cpu_seconds(&self) -> f64 {
        let threads = fs::read_dir(format!("/proc/{}/task", self.process.pid())).unwrap();
        let nanoseconds = |thread: std::io::Result<fs::DirEntry>| {
            fs::read_to_string(thread.ok()?.path().join("schedstat"))
                .ok()?
                .split(' ')
                .next()?
                .parse::<f64>()
                .ok()
        };
        threads.filter_map(nanoseconds).sum::<f64>() / 1e9
    }

    pub async fn count(&self, name: &str, labels: &[(&str, &str)]) -> usize {
        let metrics = http_get(self.metrics, "/metrics").await.unwrap().body;
        metric_in(&metrics, name, labels).unwrap_or_default() as usize
    }

    pub async fn syncs(&self) -> usize {
        self.count("controller_runtime_reconcile_total", &[]).await
    }

    pub async fn successes(&self) -> usize {
        self.count(
            "controller_runtime_reconcile_total",
            &[("result", "success")],
        )
        .await
    }

    /// As [`Self::reaches`], for a measurement of CPU time: each scrape costs the programs some, and not alike.
    pub async fn reaches_undisturbed(
        &self,
        wanted: usize,
        count: impl AsyncFn(&Self) -> usize,
    ) -> usize {
        let rarely = async |running: &Self| {
            sleep(Duration::from_millis(100)).await;
            count(running).await
        };
        self.reaches(wanted, rarely).await.1
    }

    pub async fn patches(&self) -> usize {
        self.count(
            "rest_client_requests_total",
            &[("method", "PATCH"), ("code", "200")],
        )
        .await
    }

    /// Polls until `count` gives at least `wanted`, and returns that moment and the count.
    pub async fn reaches(
        &self,
        wanted: usize,
        count: impl AsyncFn(&Self) -> usize,
    ) -> (Instant, usize) {
        let began = Instant::now();
        loop {
            let asked = Instant::now();
            match count(self).await {
                count if count >= wanted => return (Instant::now(), count),
                count => assert!(
                    began.elapsed() < TIMEOUT,
                    "the count is stuck at {count} of {wanted}"
                ),
            }
            // Scraping a hundred components is slow. Poll less often, so as not to skew the result.
            sleep(POLL_INTERVAL.max(4 * asked.elapsed())).await;
        }
    }

    /// Checks that the program has cached the arena's objects, and has made exactly `syncs` syncs,
    /// all successful.
    pub async fn confirm(&self, arena: &Arena, syncs: usize) {
        assert_eq!([self.syncs().await, self.successes().await], [syncs; 2]);
        assert!(self.count("davit_informer_objects", &[]).await >= arena.objects);
    }

    /// In MiB: `VmRSS`, `VmHWM` or `RssAnon` of `status`, or `Pss` of `smaps_rollup`.
    pub fn memory(&self, file: &str, field: &str) -> f64 {
        number_in(
            &fs::read_to_string(format!("/proc/{}/{file}", self.process.pid())).unwrap(),
            field,
        ) / 1024.0
    }

    /// How often each thread has slept so far, by the thread's name and id.
    pub fn sleeps(&self) -> BTreeMap<String, f64> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.process.pid()))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let read = |thread: std::path::PathBuf| {
            let [name, status] =
                ["comm", "status"].map(|file| fs::read_to_string(thread.join(file)).ok());
            Some((
                format!("{} {}", name?.trim(), thread.display()),
                number_in(&status?, "voluntary_ctxt_switches"),
            ))
        };
        threads.filter_map(read).collect()
    }
}

fn number_in(text: &str, field: &str) -> f64 {
    let value = text.lines().find_map(|line| {
        line.strip_prefix(field)?
            .strip_prefix(':')?
            .split_whitespace()
            .next()
    });
    value.expect(field).parse().unwrap()
}

/// Leaves a program idle before its memory is read. The fixed time is part of the method.
pub async fn settle() {
    sleep(Duration::from_secs(2)).await;
}
