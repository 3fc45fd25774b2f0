//! What further replicas add, with `--sharding`.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use futures::future::join_all;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    Arena, Size,
    contender::{Running, settle},
    report::Report,
};
use crate::support::{Cluster, Host, args, eventually, rule};

const SYNC_TIME: Duration = Duration::from_millis(20);
const SHARDS: u64 = 64;

pub async fn measure(report: &mut Report, cluster: Cluster, size: Size) {
    let mut arena = arena(cluster).await;
    arena.grow_to(size.objects / 10).await;
    arena
        .scenario
        .objects("v1", "secrets")
        .create(json!({"metadata": {"name": "shared"}}))
        .await;

    let mut computing = arena.bench("compute");
    computing["config"]["rounds"] = rounds_for_sync_time(&arena, &computing).await.into();
    for (name, component, replicas, is_pinned) in [
        (
            "compute for 20 ms, a core for each replica",
            computing,
            2,
            true,
        ),
        (
            "wait for 20 ms, a worker for each replica",
            arena.bench("wait"),
            4,
            false,
        ),
    ] {
        let row = report.row(&format!("{} syncs that {name}", arena.objects), "s");
        for (who, count) in [("Davit", replicas), ("one replica", 1)] {
            let hosts = start(
                &arena,
                std::slice::from_ref(&component),
                count,
                SHARDS,
                is_pinned,
            )
            .await;
            for _ in 0..size.rounds.min(3) {
                report.add(&row, who, sync_all(&arena, &hosts).await.as_secs_f64());
            }
            stop(hosts).await;
        }
    }
    hand_over(report, &arena, size).await;
    cache_memory(report, cluster, size).await;
}

async fn arena(cluster: Cluster) -> Arena {
    let arena = Arena::new(cluster, "noop").await;
    let rules = [
        rule(
            "coordination.k8s.io",
            "leases",
            "get list watch create update delete",
        ),
        rule("", "configmaps", "get create"),
    ];
    arena.scenario.user.grant(None, &rules).await;
    arena
}

/// A fixed amount of work, since a sync that watched the clock would not notice a shared core.
async fn rounds_for_sync_time(arena: &Arena, component: &Value) -> u64 {
    const TRIAL: u64 = 2_000_000;
    let mut component = component.clone();
    component["config"]["rounds"] = TRIAL.into();
    let hosts = start(arena, &[component], 1, 1, true).await;
    let each = sync_all(arena, &hosts).await / arena.objects as u32;
    stop(hosts).await;
    (TRIAL as f64 * SYNC_TIME.div_duration_f64(each)) as u64
}

/// Returns once the shards are spread evenly, and all first syncs have ended.
async fn start(
    arena: &Arena,
    components: &[Value],
    count: u64,
    shards: u64,
    is_pinned: bool,
) -> Vec<Running> {
    let (scenario, mut hosts) = (&arena.scenario, Vec::new());
    scenario.configure(components);
    for core in 0..count {
        let mut command = Host::command(args![
            "--config",
            scenario.path("config.yaml"),
            "--kubeconfig",
            scenario.user.kubeconfig(),
            "--namespace",
            scenario.namespace,
            "--sharding",
            format!("--shards={shards}"),
            "--probation=0s",
        ]);
        if is_pinned {
            command = pinned(&command, core);
        }
        hosts.push(Running::spawn(&mut command).await);
    }
    let share = (shards * components.len() as u64).div_ceil(count) as usize;
    eventually("even shares", async || {
        let held = join_all(
            hosts
                .iter()
                .map(|host| host.count("davit_shards_held", &[])),
        )
        .await;
        held.iter().all(|held| *held <= share)
            && held.iter().sum::<usize>() == shards as usize * components.len()
    })
    .await;
    settle().await;
    for host in &hosts {
        eventually("the first syncs", async || {
            host.count("workqueue_depth", &[]).await == 0
        })
        .await;
    }
    settle().await;
    hosts
}

fn pinned(host: &Command, core: u64) -> Command {
    let mut command = Command::new("taskset");
    command
        .args(["--cpu-list", &core.to_string()])
        .arg(host.get_program())
        .args(host.get_args());
    for (name, value) in host.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command
}

async fn stop(hosts: Vec<Running>) {
    for host in hosts {
        assert!(host.process.stop().await.success());
    }
}

/// Edits the Secret that every key has read, and returns how long the syncs of all keys took.
async fn sync_all(arena: &Arena, hosts: &[Running]) -> Duration {
    let syncs = async || {
        join_all(hosts.iter().map(Running::syncs))
            .await
            .into_iter()
            .sum::<usize>()
    };
    let (wanted, began) = (syncs().await + arena.objects, Instant::now());
    let edit = json!({"metadata": {"annotations": {"edit": fastrand::u64(..).to_string()}}});
    arena
        .scenario
        .objects("v1", "secrets")
        .merge("shared", edit)
        .await;
    eventually("every key to be synced", async || syncs().await >= wanted).await;
    began.elapsed()
}

async fn hand_over(report: &mut Report, arena: &Arena, size: Size) {
    for (name, signal) in [
        ("stopped", rustix::process::Signal::TERM),
        ("killed", rustix::process::Signal::KILL),
    ] {
        let row = report.row(
            &format!("From the signal until the shards of a {name} replica are held"),
            "s",
        );
        for _ in 0..size.rounds.min(3) {
            let mut hosts = start(arena, &[arena.bench("read")], 2, SHARDS, false).await;
            // So that the signal does not always come at the same point between renewals.
            sleep(Duration::from_millis(fastrand::u64(..2000))).await;
            let (leaving, began) = (hosts.remove(0), Instant::now());
            leaving.process.signal(signal);
            let (held, _) = hosts[0]
                .reaches(SHARDS as usize, async |host| {
                    host.count("davit_shards_held", &[]).await
                })
                .await;
            report.add(&row, "Davit", (held - began).as_secs_f64());
            stop(hosts).await;
        }
    }
}

async fn cache_memory(report: &mut Report, cluster: Cluster, size: Size) {
    let (home, mut components) = (arena(cluster).await, Vec::new());
    let (count, replicas) = (size.components * 2 / 5, size.components.div_ceil(13) as u64);
    for number in 0..count {
        let mut own = Arena::new(cluster, "noop").await;
        own.grow_to(size.objects / 20).await;
        let mut component = home.scenario.component("misbehave");
        (component["name"], component["namespaces"]) =
            (json!(format!("c{number}")), json!([own.scenario.namespace]));
        components.push(component);
    }
    let what = format!("of the fullest of {replicas} replicas, with {count} components");
    let rows = [
        report.row(&format!("Caches {what}"), "MiB"),
        report.row(&format!("Anonymous memory {what}"), "MiB"),
    ];
    for (who, count) in [("Davit", replicas), ("one replica", 1)] {
        let hosts = start(&home, &components, count, 1, false).await;
        // The host returns freed memory to the system this often.
        sleep(Duration::from_secs(12)).await;
        let mut most = [0.0_f64; 2];
        for host in &hosts {
            let caches = host.process.status().await["memory"]["cacheBytes"]
                .as_f64()
                .unwrap()
                / f64::from(1 << 20);
            most = [
                most[0].max(caches),
                most[1].max(host.memory("status", "RssAnon")),
            ];
        }
        rows.iter()
            .zip(most)
            .for_each(|(row, most)| report.add(row, who, most));
        stop(hosts).await;
    }
}
