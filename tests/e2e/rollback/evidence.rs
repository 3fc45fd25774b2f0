//! Probation passes on what a revision has synced, and never on the clock alone.

use kube::api::DeleteParams;
use serde_json::json;

use super::{Rollout, first_revision, tagged, wait_until_idle};
use crate::support::{Fault, Host, Proxy, Scenario, args, eventually, rule};

#[tokio::test]
async fn a_revision_that_hangs_on_a_third_of_the_keys_is_rolled_back_with_one_worker() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    for number in 0..30 {
        let what = if number % 3 == 2 { "sleep" } else { "ok" };
        let data = json!({"do": what, "only": tagged("b")});
        scenario.tell(&format!("object-{number:02}"), data).await;
    }
    // The component's own probation is over before the first deadline.
    let settings = json!({"workers": 1, "probation": "1s"});
    let rollout = Rollout::configured(scenario, "ok", settings, &["--sync-timeout", "3s"]).await;
    rollout.put("b");
    assert_eq!(rollout.rolled_back().await["history"][0]["cause"], "traps");
    assert!(rollout.host.logged(&["passed probation"]).is_empty());
}

#[tokio::test]
async fn a_crashed_key_is_retried_until_the_rollback_even_without_retries() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let settings = json!({"config": {"maxRetries": 0}, "probation": "1s"});
    let rollout = Rollout::configured(scenario, "panic", settings, &[]).await;
    rollout.put("b");
    assert_eq!(rollout.rolled_back().await["history"][0]["cause"], "traps");
}

#[tokio::test]
async fn while_the_cluster_fails_its_writes_a_revision_neither_passes_nor_is_rolled_back() {
    for (fault, is_good) in [
        (Fault::status(503, "ServiceUnavailable"), false),
        (Fault::Stall, true),
    ] {
        let Some(scenario) = Scenario::for_misbehave().await else {
            return;
        };
        let proxy = Proxy::start(scenario.user.kubeconfig()).await;
        let kubeconfig = proxy.kubeconfig().to_str().unwrap();
        let flags = [
            "--probation=1s",
            "--sync-timeout=2s",
            "--kubeconfig",
            kubeconfig,
        ];
        let rollout = Rollout::start(scenario, "ok", &flags).await;
        let outage = proxy.on(|seen| seen.is("patch", "configmaps"), fault);
        rollout.put("b");
        rollout.waits_for("object of main").await;
        // Backoff or deadlines make these attempts take longer than the probation.
        let attempts = if is_good { 3 } else { 10 };
        eventually("several attempts", async || outage.hits() >= attempts).await;
        assert_eq!(rollout.host.component("misbehave").await["probation"], true);

        if is_good {
            drop(outage);
            rollout
                .host
                .wait_for_log(&["passed probation", &rollout.bad])
                .await;
            assert_eq!(rollout.changes("rolledBack").await, Some(0.0));
        } else {
            let data = json!({"do": "fail", "only": rollout.bad});
            rollout.scenario.tell("object", data).await;
            drop(outage);
            // Edits stand in for the retries, whose backoff has grown during the outage.
            for edit in 0..3 {
                let data = json!({"do": "fail", "only": rollout.bad, "edit": edit.to_string()});
                let failures = rollout.host.logged(&["told to fail"]).len();
                rollout.scenario.tell("object", data).await;
                eventually("a failure", async || {
                    rollout.host.logged(&["told to fail"]).len() > failures
                        || rollout.changes("rolledBack").await == Some(1.0)
                })
                .await;
            }
            assert_eq!(rollout.rolled_back().await["revision"], rollout.good);
        }
    }
}

#[tokio::test]
async fn time_does_not_count_while_a_cache_is_stale_or_the_server_is_silent() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let kubeconfig = proxy.kubeconfig().to_str().unwrap();
    let rollout = Rollout::start(
        scenario,
        "fail",
        &["--probation=1s", "--kubeconfig", kubeconfig],
    )
    .await;
    let silence = proxy.on(|seen| seen.path == "/readyz", Fault::Stall);
    let forbidden = Fault::status(403, "Forbidden");
    let stale = proxy.on(
        |seen| seen.resource() == "configmaps" && seen.verb() != "patch",
        forbidden,
    );
    proxy.cut(|seen| seen.is("watch", "configmaps")).await;
    rollout.host.wait_for_log(&["an informer is failing"]).await;
    rollout.put("b");
    rollout
        .host
        .wait_for_log(&["told to fail", r#""attempt":4"#])
        .await;
    assert_eq!(
        rollout.waits_for("a cache is stale").await["secondsLeft"],
        1.0
    );

    rollout.scenario.tell("object", json!({"do": "ok"})).await;
    drop(stale);
    assert_eq!(
        rollout.waits_for("does not answer").await["secondsLeft"],
        1.0
    );
    drop(silence);
    rollout
        .host
        .wait_for_log(&["passed probation", &rollout.bad])
        .await;
    assert_eq!(rollout.changes("rolledBack").await, Some(0.0));
}

#[tokio::test]
async fn time_does_not_count_after_the_lease_is_lost() {
    let leases = rule(
        "coordination.k8s.io",
        "leases",
        "get list watch create update",
    );
    let Some(scenario) = Scenario::new(&[rule("", "configmaps", "list watch patch"), leases]).await
    else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let flags = [
        "--leader-elect",
        "--leader-election-lease-duration=5s",
        "--leader-election-renew-deadline=4s",
        "--leader-election-retry-period=500ms",
        "--kubeconfig",
        proxy.kubeconfig().to_str().unwrap(),
    ];
    let rollout = Rollout::start(scenario, "ok", &flags).await;
    rollout.put("b");
    rollout
        .scenario
        .wait_synced_by("object", &rollout.bad)
        .await;
    let blocked = proxy.on(
        |seen| seen.resource() == "leases",
        Fault::status(503, "ServiceUnavailable"),
    );
    let stopped = rollout.waits_for("this host is not syncing").await;
    let attempts = blocked.hits();
    eventually("more attempts", async || blocked.hits() > attempts + 3).await;
    assert_eq!(
        rollout.waits_for("not syncing").await["secondsLeft"],
        stopped["secondsLeft"]
    );
}

#[tokio::test]
async fn syncs_of_deleted_objects_are_no_evidence_on_a_leader_or_after_a_failover() {
    for fails_over in [false, true] {
        let leases = rule(
            "coordination.k8s.io",
            "leases",
            "get list watch create update",
        );
        let Some(scenario) =
            Scenario::new(&[rule("", "configmaps", "list watch patch"), leases]).await
        else {
            return;
        };
        let (kubeconfig, namespace) = (scenario.user.kubeconfig(), &scenario.namespace);
        let mut rival = None;
        if fails_over {
            let leader = Host::spawn(args![
                "--kubeconfig",
                kubeconfig,
                "--namespace",
                namespace,
                "--leader-elect"
            ]);
            eventually("a leader", async || leader.status().await["leader"] == true).await;
            rival = Some(leader);
        }
        for name in ["live", "gone-1", "gone-2"] {
            let data = json!({"do": "fail", "only": tagged("b"), "again": "3600000"});
            scenario.tell(name, data).await;
        }
        let host = scenario
            .misbehave(["--leader-elect", "--probation=1s"])
            .await;
        if !fails_over {
            wait_until_idle(&host).await;
        }
        for name in ["gone-1", "gone-2"] {
            scenario
                .config_maps()
                .delete(name, &DeleteParams::default())
                .await
                .unwrap();
        }
        eventually("the deletions", async || {
            host.status().await["informers"][0]["objects"] == 1
        })
        .await;
        let bad = super::push(&scenario, "b");
        if let Some(rival) = rival {
            host.wait_for_revision("misbehave", &bad).await;
            rival.stop().await;
        }
        let status = super::wait_for_rollback(&host).await;
        assert!(
            status["error"].to_string().contains("on 1 of 1 keys"),
            "{status}"
        );
    }
}

#[tokio::test]
async fn a_healthy_controller_does_not_cover_for_a_failing_one() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let config_maps = scenario.objects("v1", "configmaps");
    for name in ["healthy-1", "healthy-2"] {
        let metadata = json!({"name": name, "labels": {"davit.example/misbehave-second": ""}});
        config_maps
            .create(json!({"metadata": metadata, "data": {"do": "ok"}}))
            .await;
    }
    let settings = json!({"config": {"second": true}, "probation": "1s"});
    let rollout = Rollout::configured(scenario, "fail", settings, &[]).await;
    rollout
        .scenario
        .wait_synced_by("healthy-2", &rollout.good)
        .await;
    rollout.put("b");
    let status = rollout.rolled_back().await;
    assert!(
        status["error"].to_string().contains("on 1 of 1 keys"),
        "{status}"
    );
}

#[tokio::test]
async fn a_renamed_controller_is_judged_on_the_keys_of_the_old_one() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let rollout = Rollout::start(scenario, "ok", &[]).await;
    let mut component = rollout.scenario.component("misbehave");
    component["config"] = json!({"name": "renamed", "panic": true});
    rollout.scenario.configure(&[component]);
    let status = rollout.rolled_back().await;
    assert!(
        status["error"]
            .to_string()
            .contains("with its new settings"),
        "{status}"
    );
    rollout.scenario.tell("later", json!({"do": "ok"})).await;
    rollout
        .scenario
        .wait_synced_by("later", &first_revision())
        .await;
}

#[tokio::test]
async fn a_revision_that_only_requeues_never_passes_and_the_status_command_says_why() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let rollout = Rollout::start(scenario, "wait", &["--probation=1s"]).await;
    rollout.put("b");
    eventually("the time to be up", async || {
        rollout.waits_for("object of main").await["secondsLeft"] == 0.0
    })
    .await;
    let address = rollout.host.address("metrics").await.to_string();
    let (succeeded, output) = super::overrule::run(args!["status", address]).await;
    assert!(succeeded && output.contains("object of main"), "{output}");
    assert_eq!(
        rollout.host.component("misbehave").await["rollout"]["lastGood"],
        rollout.good
    );
}

#[tokio::test]
async fn crashes_on_new_objects_count_unless_the_previous_revision_crashes_too() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let rollout = Rollout::start(scenario, "ok", &["--probation=10m"]).await;
    let Rollout {
        scenario,
        host,
        bad,
        ..
    } = &rollout;
    host.wait_for_revision("misbehave", &rollout.put("b")).await;
    scenario.tell("poison", json!({"do": "panic"})).await;
    eventually("many crashes", async || {
        host.metric("controller_runtime_reconcile_panics_total", &[])
            .await
            >= Some(9.0)
    })
    .await;
    assert_eq!(host.component("misbehave").await["revision"], *bad);

    scenario
        .tell("new", json!({"do": "panic", "only": bad}))
        .await;
    assert_eq!(rollout.rolled_back().await["revision"], rollout.good);
}
