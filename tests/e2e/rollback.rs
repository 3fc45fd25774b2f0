//! Probation: a bad revision removes itself, and a good one is not blamed for others' faults.

use serde_json::{Value, json};

use crate::support::{
    Fault, Host, Proxy, Scenario, another_build, args, eventually, guest, revision, rule,
};

const CONTROLLER: (&str, &str) = ("controller", "misbehave/main");

/// A host whose first revision, `good`, has synced `object`, which makes the revision `bad` do `what`.
struct Trial {
    scenario: Scenario,
    host: Host,
    good: String,
    bad: String,
}

impl Trial {
    async fn start(scenario: Scenario, what: &str, flags: &[&str]) -> Self {
        let good = revision(&std::fs::read(guest("misbehave")).unwrap());
        let bad = revision(&another_build("misbehave", "b"));
        scenario
            .tell("object", json!({"do": what, "only": bad}))
            .await;
        let host = scenario.host(&[scenario.component("misbehave")], flags);
        scenario.wait_synced_by("object", &good).await;
        // The write's own echo is the last sync.
        eventually("the syncs to end", async || {
            host.metric("controller_runtime_reconcile_total", &[CONTROLLER])
                .await
                >= Some(2.0)
        })
        .await;
        Self {
            scenario,
            host,
            good,
            bad,
        }
    }

    fn put(&self, tag: &str) -> String {
        let wasm = another_build("misbehave", tag);
        self.scenario.put("misbehave.wasm", &wasm);
        revision(&wasm)
    }

    async fn changes(&self, outcome: &str) -> Option<f64> {
        self.host
            .metric(
                "davit_revision_changes_total",
                &[("component", "misbehave"), ("outcome", outcome)],
            )
            .await
    }

    async fn rolled_back(&self) -> Value {
        eventually("a rollback", async || {
            self.changes("rolledBack").await == Some(1.0)
        })
        .await;
        self.host.component("misbehave").await
    }
}

#[tokio::test]
async fn a_trapping_revision_is_rolled_back_and_everyone_is_told() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    scenario.tell("bystander", json!({"do": "ok"})).await;
    let trial = Trial::start(scenario, "panic", &[]).await;
    let Trial {
        scenario,
        host,
        good,
        bad,
    } = &trial;
    trial.put("b");

    let status = trial.rolled_back().await;
    assert_eq!(
        (&status["state"], &status["revision"], &status["probation"]),
        (&json!("running"), &json!(good), &json!(false))
    );
    let error = status["error"].as_str().unwrap();
    assert!(
        error.contains(bad) && error.contains("told to panic"),
        "{error}"
    );
    let history: Vec<_> = status["history"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["outcome"], it["from"], it["to"]]))
        .collect();
    assert_eq!(
        history,
        [
            json!(["rolledBack", bad, good]),
            json!(["swapped", good, bad])
        ]
    );
    host.wait_for_log(&["rolled back", good, bad, "told to panic"])
        .await;
    for (reason, kind) in [("Swapped", "Normal"), ("RolledBack", "Warning")] {
        let event = scenario.event(reason).await;
        let message = event["message"].as_str().unwrap();
        assert!(
            event["type"] == kind && message.contains(good) && message.contains(bad),
            "{event}"
        );
    }
    let labels = [
        ("outcome", "rolledBack"),
        ("from", bad),
        ("to", good),
        ("cause", "traps"),
    ];
    assert_eq!(
        host.metric("davit_revision_last_change_info", &labels)
            .await,
        Some(1.0)
    );
    assert_eq!(
        host.metric("davit_component_info", &[("revision", good)])
            .await,
        Some(1.0)
    );
    assert!(
        host.metric("controller_runtime_reconcile_panics_total", &[CONTROLLER])
            .await
            >= Some(3.0)
    );
    scenario.wait_synced_by("bystander", good).await;
    assert_eq!(host.probe("/readyz").await.status, 200);

    // A refusal comes between, to show that the same bytes were read again and not tried.
    scenario.put("misbehave.wasm", "");
    assert!(
        scenario.event("SwapRefused").await["message"]
            .as_str()
            .unwrap()
            .contains("empty")
    );
    trial.put("b");
    eventually("the rollback to be the error again", async || {
        host.component("misbehave").await["error"] == error
    })
    .await;
    assert_eq!(trial.changes("swapped").await, Some(1.0));

    let mended = trial.put("c");
    scenario.wait_synced_by("object", &mended).await;
    assert_eq!(host.component("misbehave").await["error"], Value::Null);
}

#[tokio::test]
async fn deadlines_roll_back() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let trial = Trial::start(scenario, "sleep", &["--sync-timeout", "2s"]).await;
    trial.put("b");
    let status = trial.rolled_back().await;
    assert_eq!(status["revision"], trial.good);
    assert!(
        status["error"]
            .as_str()
            .unwrap()
            .contains("past its deadline"),
        "{status}"
    );
}

#[tokio::test]
async fn lasting_errors_roll_back_when_probation_ends() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let trial = Trial::start(scenario, "fail", &["--probation", "2s"]).await;
    trial.put("b");
    let status = trial.rolled_back().await;
    assert_eq!(status["revision"], trial.good);
    assert!(
        status["error"]
            .as_str()
            .unwrap()
            .contains("lasting errors on 1 of 1 keys"),
        "{status}"
    );
}

#[tokio::test]
async fn an_object_that_breaks_every_revision_causes_no_rollback() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    scenario.tell("poison", json!({"do": "panic"})).await;
    let trial = Trial::start(scenario, "ok", &["--probation", "2s"]).await;
    trial.put("b");
    trial
        .host
        .wait_for_log(&["passed probation", &trial.bad])
        .await;
    assert_eq!(trial.changes("rolledBack").await, Some(0.0));
}

#[tokio::test]
async fn the_clusters_failures_cause_no_rollback() {
    for fault in [Fault::status(503, "ServiceUnavailable"), Fault::Stall] {
        let Some(scenario) = Scenario::for_misbehave().await else {
            return;
        };
        let proxy = Proxy::start(scenario.user.kubeconfig()).await;
        let flags = [
            "--probation",
            "7s",
            "--sync-timeout",
            "2s",
            "--kubeconfig",
            proxy.kubeconfig().to_str().unwrap(),
        ];
        let trial = Trial::start(scenario, "ok", &flags).await;
        let failing = proxy.on(|seen| seen.is("patch", "configmaps"), fault);
        trial.put("b");
        trial
            .host
            .wait_for_log(&["passed probation", &trial.bad])
            .await;
        assert!(failing.hits() >= 2);
        assert_eq!(trial.changes("rolledBack").await, Some(0.0));
    }
}

#[tokio::test]
async fn errors_on_a_stale_cache_cause_no_rollback() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let flags = [
        "--probation",
        "3s",
        "--kubeconfig",
        proxy.kubeconfig().to_str().unwrap(),
    ];
    let trial = Trial::start(scenario, "fail", &flags).await;
    let reads = ["list", "watch"].map(|verb| {
        proxy.on(
            move |it| it.is(verb, "configmaps"),
            Fault::status(403, "Forbidden"),
        )
    });
    proxy.cut(|it| it.is("watch", "configmaps")).await;
    trial.host.wait_for_log(&["an informer is failing"]).await;
    trial.put("b");
    trial
        .host
        .wait_for_log(&["passed probation", &trial.bad])
        .await;
    trial.host.wait_for_log(&["told to fail"]).await;
    assert_eq!(trial.changes("rolledBack").await, Some(0.0));
    drop(reads);
}

#[tokio::test]
async fn a_revision_comes_back_when_the_restored_one_fails_on_the_same_keys() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let trial = Trial::start(scenario, "ok", &[]).await;
    trial.put("b");
    trial.scenario.wait_synced_by("object", &trial.bad).await;
    trial.scenario.tell("object", json!({"do": "panic"})).await;
    eventually("the second swap", async || {
        trial.changes("swapped").await == Some(2.0)
    })
    .await;
    trial.scenario.tell("object", json!({"do": "ok"})).await;
    trial.scenario.wait_synced_by("object", &trial.bad).await;
    assert_eq!(trial.changes("rolledBack").await, Some(1.0));
}

#[tokio::test]
async fn a_failing_revision_is_never_the_one_to_fall_back_on() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let worse = revision(&another_build("misbehave", "c"));
    scenario
        .tell("second", json!({"do": "panic", "only": worse}))
        .await;
    let trial = Trial::start(scenario, "fail", &[]).await;
    trial.scenario.wait_synced_by("second", &trial.good).await;
    trial.put("b");
    trial.host.wait_for_log(&["told to fail"]).await;
    trial.put("c");
    assert_eq!(trial.rolled_back().await["revision"], trial.good);
}

#[tokio::test]
async fn new_settings_reach_the_serving_code_whatever_the_source_holds() {
    for source_is_condemned in [true, false] {
        let Some(scenario) = Scenario::for_misbehave().await else {
            return;
        };
        let Some(elsewhere) = Scenario::for_misbehave().await else {
            return;
        };
        let trial = Trial::start(scenario, "panic", &[]).await;
        let error = if source_is_condemned {
            trial.put("b");
            trial.rolled_back().await;
            "was rolled back"
        } else {
            trial.scenario.put("misbehave.wasm", "junk");
            trial.host.wait_for_log(&["not loaded"]).await;
            "not WebAssembly"
        };
        let mut component = trial.scenario.component("misbehave");
        component["namespaces"] = json!([elsewhere.namespace]);
        trial.scenario.configure(&[component]);
        elsewhere.tell("object", json!({"do": "ok"})).await;
        elsewhere.wait_synced_by("object", &trial.good).await;
        eventually("the source's trouble to show", async || {
            trial.host.component("misbehave").await["error"]
                .to_string()
                .contains(error)
        })
        .await;
        assert_eq!(
            trial.host.component("misbehave").await["revision"],
            trial.good
        );
    }
}

#[tokio::test]
async fn a_pause_does_not_use_probation_up() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let trial = Trial::start(scenario, "ok", &["--probation", "8s"]).await;
    let Trial {
        scenario,
        host,
        good,
        bad,
    } = &trial;
    let mut component = scenario.component("misbehave");
    trial.put("b");
    scenario.wait_synced_by("object", bad).await;
    let unpaused_end = tokio::time::Instant::now() + std::time::Duration::from_secs(9);
    component["paused"] = true.into();
    scenario.configure(std::slice::from_ref(&component));
    host.wait_for_log(&[r#""message":"paused""#]).await;
    scenario
        .tell("object", json!({"do": "panic", "only": bad}))
        .await;
    // What is tested is that this much time changes nothing.
    tokio::time::sleep_until(unpaused_end).await;
    component["paused"] = false.into();
    scenario.configure(&[component]);
    assert_eq!(trial.rolled_back().await["revision"], *good);
}

#[tokio::test]
async fn a_standby_swaps_and_judges_the_new_code_when_it_leads() {
    let rules = [
        rule("", "configmaps", "list watch patch"),
        rule(
            "coordination.k8s.io",
            "leases",
            "get list watch create update",
        ),
    ];
    let Some(scenario) = Scenario::new(&rules).await else {
        return;
    };
    let leader = Host::spawn(args![
        "--kubeconfig",
        scenario.user.kubeconfig(),
        "--namespace",
        scenario.namespace,
        "--leader-elect"
    ]);
    eventually("a leader", async || leader.status().await["leader"] == true).await;
    let (good, bad) = (
        std::fs::read(guest("misbehave")).unwrap(),
        another_build("misbehave", "b"),
    );
    scenario
        .tell("object", json!({"do": "panic", "only": revision(&bad)}))
        .await;
    let standby = scenario.host(&[scenario.component("misbehave")], ["--leader-elect"]);
    standby.ready().await;

    scenario.put("misbehave.wasm", &bad);
    eventually("the swap", async || {
        standby.component("misbehave").await["revision"] == revision(&bad)
    })
    .await;
    assert_eq!(standby.component("misbehave").await["state"], "standby");
    assert_eq!(
        standby
            .metric("controller_runtime_reconcile_total", &[])
            .await,
        Some(0.0)
    );
    leader.stop().await;
    scenario.wait_synced_by("object", &revision(&good)).await;
    assert_eq!(
        standby.component("misbehave").await["history"][0]["outcome"],
        "rolledBack"
    );
}
