//! Whatever a sync does, only that sync fails.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::{Fault, Host, Proxy, Scenario, args, eventually, rule};

const MAIN: [(&str, &str); 1] = [("controller", "misbehave/main")];
const FAILED: &str = "the sync failed";

async fn start(flags: &[&str]) -> Option<(Scenario, Host)> {
    let scenario = Scenario::for_misbehave().await?;
    let host = scenario.misbehave(flags).await;
    Some((scenario, host))
}

/// Checks that a sync that does `what` fails with `cause`, that another key still syncs, and that
/// the first key recovers. Returns the logged error.
async fn assert_recovers(scenario: &Scenario, host: &Host, what: &str, cause: &str) -> Value {
    let revision = scenario.revision("misbehave");
    scenario.tell("bad", json!({"do": what})).await;
    let failure = host
        .wait_for_log(&[FAILED, &format!("{}/bad", scenario.namespace), cause])
        .await;
    scenario.tell("good", json!({"do": "ok"})).await;
    scenario.wait_synced_by("good", &revision).await;
    assert_eq!(scenario.synced_by("bad").await, None);
    assert_eq!(
        (
            host.probe("/livez").await.status,
            host.probe("/readyz").await.status
        ),
        (200, 200)
    );
    scenario.tell("bad", json!({"do": "ok"})).await;
    scenario.wait_synced_by("bad", &revision).await;
    failure
}

#[tokio::test]
async fn a_failing_key_backs_off_until_a_success_resets_it() {
    let Some((scenario, host)) = start(&[]).await else {
        return;
    };
    let started = Instant::now();
    scenario.tell("bad", json!({"do": "fail"})).await;
    host.wait_for_log(&[FAILED, "told to fail", r#""attempt":10,"#])
        .await;
    // Nine waits that double from 5 ms.
    assert!(
        started.elapsed() >= Duration::from_millis(5 * 511),
        "{:?}",
        started.elapsed()
    );
    assert!(
        host.metric("controller_runtime_reconcile_errors_total", &MAIN)
            .await
            >= Some(10.0)
    );

    scenario.tell("bad", json!({"do": "ok"})).await;
    scenario
        .wait_synced_by("bad", &scenario.revision("misbehave"))
        .await;
    scenario.tell("bad", json!({"do": "fail"})).await;
    eventually("the count to start again", async || {
        host.logged(&[FAILED, r#""attempt":1,"#]).len() == 2
    })
    .await;
}

#[tokio::test]
async fn a_terminal_error_is_not_retried() {
    let Some((scenario, host)) = start(&[]).await else {
        return;
    };
    assert_recovers(&scenario, &host, "nonsense", "it is not retried").await;
    assert_eq!(
        host.metric("controller_runtime_terminal_reconcile_errors_total", &MAIN)
            .await,
        Some(1.0)
    );
    assert_eq!(
        host.metric("workqueue_retries_total", &MAIN).await,
        Some(0.0)
    );
}

#[tokio::test]
async fn a_panic_is_logged_with_its_message_and_counted() {
    let Some((scenario, host)) = start(&[]).await else {
        return;
    };
    assert_recovers(&scenario, &host, "panic", "told to panic").await;
    assert!(
        host.metric("controller_runtime_reconcile_panics_total", &MAIN)
            .await
            >= Some(1.0)
    );
    assert_eq!(scenario.event("SyncPanicked").await["type"], "Warning");
}

#[tokio::test]
async fn a_flood_of_output_is_cut_and_the_panic_after_it_is_still_logged_with_a_backtrace() {
    let Some((scenario, host)) = start(&[]).await else {
        return;
    };
    let failure = assert_recovers(
        &scenario,
        &host,
        "noisy",
        "told to panic after printing 10 MiB",
    )
    .await;
    let error = failure["error"].as_str().unwrap();
    assert!(
        error.contains("backtrace") && error.contains("misbehave.wasm!davit:controller/reconciler"),
        "{error}"
    );
    let log = host.log();
    let first_sync = &log[..log.find(FAILED).unwrap()];
    assert!(first_sync.contains("xxxx") && first_sync.contains("output is cut"));
    assert!(first_sync.len() < 1 << 20, "{} bytes", first_sync.len());
}

#[tokio::test]
async fn a_spinning_sync_ends_at_its_deadline() {
    let Some((scenario, host)) = start(&["--sync-timeout", "2s"]).await else {
        return;
    };
    assert_recovers(
        &scenario,
        &host,
        "spin",
        "past its deadline: the syncTimeout limit of 2s",
    )
    .await;
    assert!(host.limit_hits("syncTimeout").await >= 1.0);
    assert!(
        host.metric("controller_runtime_reconcile_timeouts_total", &MAIN)
            .await
            >= Some(1.0)
    );
}

#[tokio::test]
async fn a_sleeping_sync_ends_at_its_deadline() {
    let Some((scenario, host)) = start(&["--sync-timeout", "2s"]).await else {
        return;
    };
    assert_recovers(&scenario, &host, "sleep", "past its deadline").await;
    assert!(
        host.metric("controller_runtime_reconcile_timeouts_total", &MAIN)
            .await
            >= Some(1.0)
    );
}

#[tokio::test]
async fn a_sync_that_waits_on_a_stalled_call_ends_at_its_deadline() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let flags = args![
        "--kubeconfig",
        proxy.kubeconfig(),
        "--sync-timeout=3s",
        "--request-timeout=1h"
    ];
    let host = scenario.misbehave(flags).await;
    let stall = proxy.on(
        |request| request.is("patch", "configmaps") && request.path.ends_with("/stuck"),
        Fault::Stall,
    );
    scenario.tell("stuck", json!({"do": "ok"})).await;
    stall.hit().await;
    scenario.tell("good", json!({"do": "ok"})).await;
    scenario
        .wait_synced_by("good", &scenario.revision("misbehave"))
        .await;
    host.wait_for_log(&[FAILED, "/stuck", "syncTimeout limit of 3s"])
        .await;
    drop(stall);
    scenario
        .wait_synced_by("stuck", &scenario.revision("misbehave"))
        .await;
}

#[tokio::test]
async fn output_past_the_log_rate_is_dropped_and_the_panic_after_it_is_still_logged() {
    let Some((scenario, host)) = start(&["--limit", "logRate=4Ki,logPerCall=1Gi"]).await else {
        return;
    };
    let started = Instant::now();
    assert_recovers(
        &scenario,
        &host,
        "noisy",
        "told to panic after printing 10 MiB",
    )
    .await;
    host.wait_for_log(&["output is dropped", "logRate limit of 4Ki"])
        .await;
    let lines_of_one_kibibyte = host.logged(&["xxxx"]).len() as u64;
    assert!(
        (30..=44 + 4 * started.elapsed().as_secs()).contains(&lines_of_one_kibibyte),
        "{lines_of_one_kibibyte}"
    );
    assert!(host.limit_hits("logRate").await > 5000.0);
}

#[tokio::test]
async fn endless_allocation_ends_at_the_memory_limit() {
    let Some((scenario, host)) = start(&["--memory-limit", "16Mi"]).await else {
        return;
    };
    assert_recovers(&scenario, &host, "alloc", "memory limit of 16Mi is reached").await;
    assert!(host.limit_hits("memory").await >= 1.0);
}

#[tokio::test]
async fn endless_recursion_ends_at_the_stack_limit() {
    let Some((scenario, host)) = start(&["--limit", "stack=2Mi"]).await else {
        return;
    };
    assert_recovers(&scenario, &host, "recurse", "stack limit of 2Mi is reached").await;
    assert!(host.limit_hits("stack").await >= 1.0);
}

#[tokio::test]
async fn the_last_free_worker_syncs_while_the_others_spin_and_sleep() {
    let Some((scenario, host)) = start(&["--sync-timeout", "1h"]).await else {
        return;
    };
    for (name, what) in [("a", "spin"), ("b", "spin"), ("c", "sleep")] {
        scenario.tell(name, json!({"do": what})).await;
    }
    host.wait_for_active_syncs(3).await;
    scenario.tell("good", json!({"do": "ok"})).await;
    scenario
        .wait_synced_by("good", &scenario.revision("misbehave"))
        .await;
    host.wait_for_active_syncs(3).await;
    assert_eq!(host.probe("/livez").await.status, 200);
}

#[tokio::test]
async fn an_undeclared_call_never_leaves_the_host_even_if_rbac_allows_it() {
    let rules = [
        rule("", "configmaps", "list watch patch"),
        rule("", "secrets", "get"),
    ];
    let Some(scenario) = Scenario::new(&rules).await else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let host = scenario
        .misbehave(args!["--kubeconfig", proxy.kubeconfig()])
        .await;
    scenario.tell("nosy", json!({"do": "forbidden"})).await;
    scenario
        .wait_synced_by("nosy", &scenario.revision("misbehave"))
        .await;
    assert!(
        proxy
            .requests(|request| request.resource() == "secrets")
            .is_empty()
    );
    assert!(host.metric("davit_grant_refusals_total", &[]).await >= Some(1.0));
}
