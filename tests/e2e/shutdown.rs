//! How the built host stops, and what it leaves behind.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use davit_cluster::{Client, ClientOptions};
use davit_core::metrics::Metrics;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{
    Cluster, Fault, Host, Process, Proxy, Scenario, args, config_from, eventually, guest,
};

/// The extra time that a stop may take on a busy machine.
const SLACK: Duration = Duration::from_secs(5);

async fn in_mid_sync(order: Value, grace: &str) -> Option<(Scenario, Host)> {
    let scenario = Scenario::for_misbehave().await?;
    let host = scenario
        .misbehave(["--graceful-shutdown-timeout", grace, "--sync-timeout", "1h"])
        .await;
    scenario.tell("busy", order).await;
    host.wait_for_active_syncs(1).await;
    Some((scenario, host))
}

async fn timed_stop(host: &Host) -> (Option<i32>, Duration) {
    let started = Instant::now();
    (host.stop().await.code(), started.elapsed())
}

#[tokio::test]
async fn a_slow_sync_finishes_with_its_write_while_liveness_answers_and_no_new_key_starts() {
    let Some((scenario, host)) = in_mid_sync(json!({"do": "slow", "ms": "8000"}), "1m").await
    else {
        return;
    };
    host.signal(Signal::TERM);
    host.wait_for_log(&[r#""message":"stopping""#]).await;
    assert_eq!(host.probe("/livez").await.status, 200);
    assert_eq!(scenario.synced_by("busy").await, None);
    scenario.tell("late", json!({"do": "ok"})).await;

    assert_eq!(host.wait().await.code(), Some(0));
    assert_eq!(
        scenario.synced_by("busy").await,
        Some(scenario.revision("misbehave"))
    );
    assert_eq!(scenario.synced_by("late").await, None);
}

async fn misses_the_grace_period(what: &str) {
    const GRACE: Duration = Duration::from_secs(1);
    let Some((scenario, host)) = in_mid_sync(json!({"do": what}), "1s").await else {
        return;
    };
    let (code, took) = timed_stop(&host).await;
    println!("{what}: exited after {took:?}");
    assert_eq!(code, Some(1));
    assert!((GRACE..GRACE + SLACK).contains(&took), "{took:?}");
    let culprit = format!(
        "had to stop the sync of {}/busy by misbehave/main",
        scenario.namespace
    );
    host.wait_for_log(&["the grace period of 1s ran out", &culprit])
        .await;
}

#[tokio::test]
async fn a_spinning_sync_is_stopped_and_named_when_the_grace_period_ends() {
    misses_the_grace_period("spin").await;
}

#[tokio::test]
async fn a_sleeping_sync_is_stopped_and_named_when_the_grace_period_ends() {
    misses_the_grace_period("sleep").await;
}

#[tokio::test]
async fn a_grace_period_of_zero_does_not_wait_and_is_no_failure() {
    let Some((_scenario, host)) = in_mid_sync(json!({"do": "spin"}), "0s").await else {
        return;
    };
    let (code, took) = timed_stop(&host).await;
    assert!(code == Some(0) && took < SLACK, "{code:?} after {took:?}");
}

#[tokio::test]
async fn a_second_signal_exits_at_once() {
    let Some((_scenario, host)) = in_mid_sync(json!({"do": "sleep"}), "1h").await else {
        return;
    };
    host.signal(Signal::INT);
    host.wait_for_log(&[r#""message":"stopping""#]).await;
    let (code, took) = timed_stop(&host).await;
    assert!(code == Some(1) && took < SLACK, "{code:?} after {took:?}");
    host.wait_for_log(&["a second signal"]).await;
}

#[tokio::test]
async fn a_host_that_awaits_its_caches_is_alive_but_not_ready_and_stops_cleanly() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let stall = proxy.on(|request| request.is("list", "configmaps"), Fault::Stall);
    let host = scenario.host(
        &[scenario.component("misbehave")],
        args!["--kubeconfig", proxy.kubeconfig()],
    );
    stall.hit().await;
    assert_eq!(
        (
            host.probe("/livez").await.status,
            host.probe("/readyz").await.status
        ),
        (200, 500)
    );
    assert_eq!(host.component("misbehave").await["state"], "waiting");
    let (code, took) = timed_stop(&host).await;
    assert!(code == Some(0) && took < SLACK, "{code:?} after {took:?}");
}

#[tokio::test]
async fn a_stop_during_a_compile_is_clean_and_ends_the_compiler() {
    let empty_cache = tempfile::tempdir().unwrap();
    let host = Host::spawn(args![
        "--component",
        guest("webapp"),
        "--cache-dir",
        empty_cache.path()
    ]);
    let find = async || {
        Process::children_of(host.pid())
            .into_iter()
            .find(|child| child.command.contains("__compile"))
    };
    let compiler = eventually("the compiler to start", find).await;
    // Now it cannot end by itself.
    kill_process(Pid::from_raw(compiler.pid as i32).unwrap(), Signal::STOP).unwrap();
    assert_eq!(
        (
            host.probe("/livez").await.status,
            host.probe("/readyz").await.status
        ),
        (200, 500)
    );
    let (code, took) = timed_stop(&host).await;
    assert!(code == Some(0) && took < SLACK, "{code:?} after {took:?}");
    eventually("the compiler to end", async || !compiler.is_alive()).await;
}

/// Returns the exit code, once the cluster's processes and files are gone.
async fn end_a_local_cluster_with(signal: Signal) -> Option<i32> {
    let temporary = tempfile::tempdir().unwrap();
    let host =
        Host::from_command(Host::command(["--local-cluster"]).env("TMPDIR", temporary.path()));
    let printed = async || {
        host.log()
            .lines()
            .map(PathBuf::from)
            .find(|path| path.starts_with(temporary.path()))
    };
    let config =
        config_from(&eventually("the kubeconfig's path, on a line of its own", printed).await);
    assert_eq!(config.cluster_url.host(), Some("127.0.0.1"));
    let client = Client::new(config, ClientOptions::default(), &Metrics::default()).unwrap();
    client
        .get::<Value>("/api/v1/namespaces/default")
        .await
        .unwrap();
    host.ready().await;
    let children = Process::children_of(host.pid());
    for program in ["etcd", "kube-apiserver"] {
        assert!(
            children.iter().any(|child| child.command.contains(program)),
            "{children:?}"
        );
    }

    host.signal(signal);
    let code = host.wait().await.code();
    let is_gone = || {
        !children.iter().any(Process::is_alive)
            && temporary.path().read_dir().unwrap().next().is_none()
    };
    assert!(
        signal == Signal::KILL || is_gone(),
        "the host exited before its cluster was gone"
    );
    eventually("the cluster to be gone", async || is_gone()).await;
    code
}

#[tokio::test]
async fn a_local_cluster_is_gone_when_its_host_has_stopped() {
    let Some(_installed) = Cluster::shared() else {
        return;
    };
    assert_eq!(end_a_local_cluster_with(Signal::TERM).await, Some(0));
}

#[tokio::test]
async fn a_local_cluster_goes_even_if_its_host_is_killed() {
    let Some(_installed) = Cluster::shared() else {
        return;
    };
    assert_eq!(end_a_local_cluster_with(Signal::KILL).await, None);
}
