//! The list of components changes while the host runs.

use serde_json::{Value, json};

use crate::support::{Host, Proxy, Scenario, another_build, args, eventually, guest, revision};

fn misbehave_revision() -> String {
    revision(&std::fs::read(guest("misbehave")).unwrap())
}

fn with(mut component: Value, key: &str, value: Value) -> Value {
    component[key] = value;
    component
}

async fn wait_for_names(host: &Host, expected: &[&str]) {
    eventually(&format!("{expected:?} to run"), async || {
        let status = host.status().await;
        let components = status["components"].as_array().unwrap();
        let running = components.iter().all(|it| it["state"] == "running")
            && components.iter().map(|it| &it["name"]).eq(expected);
        if running { Ok(()) } else { Err(status) }
    })
    .await;
}

#[tokio::test]
async fn components_come_and_go_without_disturbing_the_others() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let Some(other) = Scenario::for_misbehave().await else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let first = scenario.component("misbehave");
    let second = with(
        with(first.clone(), "name", json!("second")),
        "namespaces",
        json!([other.namespace]),
    );
    let host = scenario.host(
        std::slice::from_ref(&first),
        args!["--kubeconfig", proxy.kubeconfig()],
    );
    other.tell("theirs", json!({"do": "ok"})).await;
    wait_for_names(&host, &["misbehave"]).await;

    scenario.configure(&[first.clone(), second]);
    other.wait_synced_by("theirs", &misbehave_revision()).await;
    assert_eq!(host.probe("/readyz/second/mood").await.status, 200);

    scenario.configure(&[first]);
    wait_for_names(&host, &["misbehave"]).await;
    eventually("its watch to close", async || {
        proxy.open(|seen| seen.path.contains(&other.namespace)) == 0
    })
    .await;
    eventually("its checks to go", async || {
        !host.probe("/readyz?verbose").await.body.contains("second")
    })
    .await;

    scenario.tell("ours", json!({"do": "ok"})).await;
    scenario.wait_synced_by("ours", &misbehave_revision()).await;
    assert_eq!(
        proxy
            .requests(
                |seen| seen.is("list", "configmaps") && seen.path.contains(&scenario.namespace)
            )
            .len(),
        1
    );
    assert_eq!(host.component("misbehave").await["history"], json!([]));
}

#[tokio::test]
async fn a_paused_component_syncs_nothing_and_loses_nothing() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let component = scenario.component("misbehave");
    let host = scenario.host(std::slice::from_ref(&component), [""; 0]);
    host.ready().await;
    scenario.configure(&[with(component.clone(), "paused", json!(true))]);
    host.wait_for_log(&[r#""message":"paused""#]).await;

    scenario.tell("object", json!({"do": "ok"})).await;
    eventually("the key to be queued", async || {
        host.metric("workqueue_depth", &[]).await == Some(1.0)
    })
    .await;
    let status = host.component("misbehave").await;
    assert_eq!(
        (&status["state"], &status["paused"]),
        (&json!("standby"), &json!(true))
    );
    assert_eq!(host.probe("/readyz").await.status, 200);
    assert_eq!(
        host.metric("controller_runtime_reconcile_total", &[]).await,
        Some(0.0)
    );

    scenario.configure(&[component]);
    scenario
        .wait_synced_by("object", &misbehave_revision())
        .await;
}

#[tokio::test]
async fn a_namespace_that_is_taken_away_is_left_alone_even_if_the_edit_is_refused() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let component = scenario.component("misbehave");
    let host = scenario.host(std::slice::from_ref(&component), [""; 0]);
    host.ready().await;
    let elsewhere = with(
        component.clone(),
        "namespaces",
        json!([scenario.cluster.namespace().await]),
    );
    scenario.configure(&[with(elsewhere, "workers", json!(100))]);
    host.wait_for_log(&["need 100 instances"]).await;

    scenario.tell("object", json!({"do": "ok"})).await;
    eventually("the key to be queued", async || {
        host.metric("workqueue_depth", &[]).await == Some(1.0)
    })
    .await;
    let status = host.component("misbehave").await;
    assert!(
        status["state"] == "standby" && status["error"].to_string().contains("starts no syncs"),
        "{status}"
    );
    assert_eq!(
        host.metric("controller_runtime_reconcile_total", &[]).await,
        Some(0.0)
    );

    scenario.configure(&[component]);
    scenario
        .wait_synced_by("object", &misbehave_revision())
        .await;
}

#[tokio::test]
async fn new_settings_make_a_new_revision_and_unused_watches_go_after_probation() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let extra = scenario.cluster.namespace().await;
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let component = scenario.component("misbehave");
    let host = scenario.host(
        std::slice::from_ref(&component),
        args!["--kubeconfig", proxy.kubeconfig(), "--probation", "1s"],
    );
    scenario
        .tell("object", json!({"do": "slow", "ms": "1"}))
        .await;
    scenario
        .wait_synced_by("object", &misbehave_revision())
        .await;
    assert_eq!(host.logged(&["dozing off"]), [] as [Value; 0]);

    let changed = with(
        with(component, "workers", json!(2)),
        "logLevel",
        json!("debug"),
    );
    scenario.configure(&[with(
        changed,
        "namespaces",
        json!([scenario.namespace, extra]),
    )]);
    host.wait_for_log(&["dozing off"]).await;
    host.wait_for_log(&["passed probation"]).await;
    assert_eq!(
        host.metric("controller_runtime_max_concurrent_reconciles", &[])
            .await,
        Some(2.0)
    );
    assert_eq!(
        host.component("misbehave").await["history"][0]["cause"],
        "configuration"
    );
    assert_eq!(
        proxy.requests(|seen| seen.is("list", "configmaps")).len(),
        2
    );
    assert_eq!(
        host.logged(&["DEBUG", "synced"]),
        [] as [Value; 0],
        "the host's own level is unchanged"
    );
}

#[tokio::test]
async fn another_guest_under_the_same_name_brings_its_own_controllers_checks_and_watches() {
    let Some(scenario) = Scenario::with_generated_rbac().await else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let host = scenario.host(
        &[scenario.component("misbehave")],
        args!["--kubeconfig", proxy.kubeconfig(), "--probation", "5s"],
    );
    scenario.tell("object", json!({"do": "noop"})).await;
    eventually("a sync", async || {
        host.metric("controller_runtime_reconcile_total", &[]).await > Some(0.0)
    })
    .await;
    let old_watches = || {
        proxy.open(|seen| {
            seen.is("watch", "configmaps") && seen.parameter("labelSelector").is_some()
        })
    };

    scenario.generate_rbac(
        &[
            scenario.component("misbehave"),
            scenario.component("replicator"),
        ],
        &[],
    );
    scenario.put(
        "misbehave.wasm",
        std::fs::read(guest("replicator")).unwrap(),
    );
    host.wait_for_log(&[r#""message":"swapped""#]).await;
    assert_eq!(old_watches(), 1, "a rollback would need it");
    assert_eq!(host.probe("/readyz/misbehave/mood").await.status, 404);
    host.wait_for_log(&["passed probation"]).await;
    eventually("the old watch to close", async || old_watches() == 0).await;
    assert!(
        host.metric(
            "controller_runtime_reconcile_total",
            &[("controller", "misbehave/configmaps")]
        )
        .await
            > Some(0.0)
    );
}

#[tokio::test]
async fn a_rollback_never_gives_back_a_namespace() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let elsewhere = scenario.cluster.namespace().await;
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let component = scenario.component("misbehave");
    let host = scenario.host(
        std::slice::from_ref(&component),
        args!["--kubeconfig", proxy.kubeconfig()],
    );
    scenario.tell("clean", json!({"do": "ok"})).await;
    scenario.tell("failing", json!({"do": "fail"})).await;
    scenario
        .wait_synced_by("clean", &misbehave_revision())
        .await;
    host.wait_for_log(&["told to fail"]).await;

    scenario.configure(&[with(component, "namespaces", json!([elsewhere]))]);
    host.wait_for_log(&["was refused", "outside the component's `namespaces`"])
        .await;
    assert_eq!(host.component("misbehave").await["probation"], false);
    eventually("the old watch to close", async || {
        proxy.open(|seen| seen.path.contains(&scenario.namespace)) == 0
    })
    .await;
}

#[tokio::test]
async fn a_broken_edit_changes_nothing_and_is_reported() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let component = scenario.component("misbehave");
    let host = scenario.host(std::slice::from_ref(&component), [""; 0]);
    host.ready().await;
    scenario.configure(&[with(component.clone(), "wrokers", json!(2))]);
    assert!(
        scenario.event("ConfigRefused").await["message"]
            .as_str()
            .unwrap()
            .contains("wrokers")
    );
    assert!(
        host.status().await["configError"]
            .as_str()
            .unwrap()
            .contains("workers")
    );
    assert_eq!(
        host.metric("davit_config_reloads_total", &[("result", "refused")])
            .await,
        Some(1.0)
    );
    scenario.tell("object", json!({"do": "ok"})).await;
    scenario
        .wait_synced_by("object", &misbehave_revision())
        .await;

    scenario.configure(&[component]);
    eventually("the error to clear", async || {
        host.status().await["configError"].is_null()
    })
    .await;
    assert_eq!(host.component("misbehave").await["history"], json!([]));
}

#[tokio::test]
async fn the_files_of_a_directory_come_and_go_as_a_kubernetes_volume_replaces_them() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let volume = scenario.path("volume");
    let link = |target: String, name: &str| {
        std::os::unix::fs::symlink(target, volume.join("..next")).unwrap();
        std::fs::rename(volume.join("..next"), volume.join(name)).unwrap();
    };
    let publish = |version: &str, files: &[(&str, &str)]| {
        std::fs::create_dir_all(volume.join(version)).unwrap();
        for (name, tag) in files {
            std::fs::write(
                volume.join(version).join(name),
                another_build("misbehave", tag),
            )
            .unwrap();
        }
        link(version.into(), "..data");
        files
            .iter()
            .for_each(|(name, _)| link(format!("..data/{name}"), name));
    };
    publish("..1", &[("a.wasm", "b")]);
    let host = scenario.host(
        &[json!({"name": "team", "source": "volume", "namespaces": [scenario.namespace]})],
        [""; 0],
    );
    wait_for_names(&host, &["team-a"]).await;

    publish("..2", &[("a.wasm", "c"), ("b.wasm", "b")]);
    wait_for_names(&host, &["team-a", "team-b"]).await;
    eventually("the swap", async || {
        host.component("team-a").await["revision"] == revision(&another_build("misbehave", "c"))
    })
    .await;

    publish("..3", &[("b.wasm", "b")]);
    std::fs::remove_file(volume.join("a.wasm")).unwrap();
    wait_for_names(&host, &["team-b"]).await;
}
