//! The compiler process and the cache of compiled code.

use serde_json::json;

use crate::support::{Scenario, another_build, args, eventually, revision};

#[tokio::test]
async fn hosts_share_a_cache_and_a_warm_start_compiles_nothing() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let start = || {
        scenario.host(
            &[scenario.component("misbehave")],
            args!["--cache-dir", scenario.path("cache")],
        )
    };
    let cold = [start(), start()];
    for host in &cold {
        host.ready().await;
    }
    let warm = start();
    warm.ready().await;
    assert_eq!(warm.metric("davit_compiles_total", &[]).await, Some(0.0));
    assert_eq!(
        std::fs::read_dir(scenario.path("cache/compiled"))
            .unwrap()
            .count(),
        1
    );
}

#[tokio::test]
async fn the_host_works_without_a_cache_folder() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    scenario.put("file", "");
    let host = scenario.host(
        &[scenario.component("misbehave")],
        args!["--cache-dir", scenario.path("file/cache")],
    );
    host.ready().await;
    assert_eq!(host.logged(&["compiled code is not cached"]).len(), 1);
}

#[tokio::test]
async fn a_compile_has_a_deadline() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let host = scenario.host(
        &[scenario.component("misbehave")],
        args![
            "--cache-dir",
            scenario.path("cache"),
            "--compile-timeout",
            "1ms"
        ],
    );
    assert_eq!(host.wait().await.code(), Some(1));
    assert!(host.log().contains("a longer --compile-timeout"));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_crashed_compiler_is_only_a_refused_candidate_and_is_tried_again() {
    use rustix::process::{Pid, Signal, getpriority_process, kill_process};

    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let host = scenario.host(
        &[scenario.component("misbehave")],
        args!["--cache-dir", scenario.path("cache")],
    );
    scenario.tell("object", json!({"do": "ok"})).await;
    host.ready().await;
    let wasm = another_build("misbehave", "b");
    scenario.put("misbehave.wasm", &wasm);

    let own_priority = getpriority_process(None).unwrap();
    let is_polite = |pid: &Pid| {
        getpriority_process(Some(*pid))
            .is_ok_and(|priority| priority > own_priority || own_priority == 19)
    };
    let compiler = eventually("a compiler at low priority", async || {
        let children =
            std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", host.pid())).unwrap();
        children
            .split_whitespace()
            .filter_map(|pid| Pid::from_raw(pid.parse().ok()?))
            .find(is_polite)
    })
    .await;
    kill_process(compiler, Signal::KILL).unwrap();

    host.wait_for_log(&["not loaded", "the compiler failed", "SIGKILL"])
        .await;
    assert_eq!(host.probe("/readyz").await.status, 200);
    scenario.wait_synced_by("object", &revision(&wasm)).await;
}
