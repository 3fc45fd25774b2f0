//! What 0.2.0 has added to the things that users keep.

use std::{fs, path::PathBuf};

use serde_json::{Value, json};

use super::of_release;
use crate::support::{Answer, Scenario, args, documents, eventually, repository, revision};

fn released(path: &str) -> PathBuf {
    of_release("0.2.0", path)
}

fn text(path: &str) -> String {
    fs::read_to_string(released(path)).unwrap()
}

fn record_in(config_map: &Value) -> Value {
    let text = config_map["data"]
        .as_object()
        .unwrap()
        .values()
        .next()
        .unwrap();
    serde_json::from_str(text.as_str().unwrap()).unwrap()
}

#[test]
fn the_configuration_and_the_declaration_are_still_read() {
    let report = Answer::of(
        "check",
        args![
            "--offline",
            "--output=json",
            "--config",
            released("config.yaml")
        ],
    )
    .json();
    assert_eq!(report["ok"], true, "{report}");
    let declaration =
        davit_core::guest::declaration::Declaration::parse(text("declaration.json").as_bytes())
            .unwrap();
    assert_eq!(
        [
            declaration.webhooks.len(),
            declaration.conversions.len(),
            declaration.crds.len()
        ],
        [1; 3]
    );
}

#[test]
fn the_recording_replays_alike_on_the_released_guest() {
    let replayed = Answer::of(
        "replay",
        args![
            released("recording.json"),
            "--component",
            released("misbehave.wasm")
        ],
    )
    .success();
    assert!(replayed.contains("patch configmaps"), "{replayed}");
}

#[tokio::test]
async fn the_rollout_record_still_keeps_its_rolled_back_revision_out() {
    let Some(scenario) = Scenario::for_replicas().await else {
        return;
    };
    // The record's key comes from this path, which is the same on every machine.
    let entry = json!({"name": "misbehave", "source": "/proc/self/cwd/misbehave.wasm", "namespaces": [scenario.namespace]});
    let stored = documents(&text("rollouts.yaml")).remove(0);
    let record = record_in(&stored);
    scenario.objects("v1", "configmaps").create(stored).await;
    scenario.configure(&[entry]);
    let mut command = crate::support::Host::command(args![
        "--leader-elect",
        "--config",
        scenario.path("config.yaml"),
        "--namespace",
        scenario.namespace,
        "--kubeconfig",
        scenario.user.kubeconfig(),
        "--cache-dir",
        crate::rollback::own_cache(&scenario, "cache"),
    ]);
    let host = crate::support::Host::from_command(command.current_dir(released("")));
    let rolled_back = revision(&fs::read(released("misbehave.wasm")).unwrap());
    let status = host
        .wait_for_trouble("misbehave", "failed", &[&rolled_back, "was rolled back"])
        .await;
    assert_eq!(status["rollout"]["lastGood"], record["lastGood"]["digest"]);
}

#[tokio::test]
async fn a_stored_hold_can_be_approved_and_keeps_its_diff() {
    let Some(scenario) = Scenario::for_replicas().await else {
        return;
    };
    let (maps, stored) = (
        scenario.objects("v1", "configmaps"),
        documents(&text("held.yaml")).remove(0),
    );
    let held = record_in(&stored)["shadowVerdicts"][0].take();
    maps.create(stored).await;
    Answer::of(
        "approve",
        args![
            "misbehave",
            held["digest"].as_str().unwrap(),
            "--namespace",
            scenario.namespace,
            "--kubeconfig",
            scenario.user.kubeconfig()
        ],
    )
    .success();
    let verdict = record_in(&maps.get("davit-rollouts").await)["shadowVerdicts"][0].take();
    assert_eq!(verdict["released"], true);
    assert_eq!(verdict["hold"], held["hold"]);
}

#[tokio::test]
async fn the_component_is_stored_whole_and_its_guest_runs() {
    let tenant = documents(&text("config.yaml")).remove(0)["tenants"][0].take();
    let edit = |own: &mut Value| {
        ["grants", "crds"]
            .into_iter()
            .for_each(|key| own[key] = tenant[key].clone())
    };
    let Some(platform) = crate::tenants::Platform::new(edit).await else {
        return;
    };
    platform
        .registry
        .push(
            "team/app:main",
            &fs::read(released("misbehave.wasm")).unwrap(),
        )
        .await;
    let mut component = documents(
        &text("component.yaml").replace("[shop]", &format!("[{}]", platform.team.namespace)),
    )
    .remove(0);
    component["spec"]["source"] = platform.source("app:main").into();
    let secret = json!({"name": "login", "labels": {"davit.example/component-secret": "true"}});
    let data = json!({"token": "secret", ".dockerconfigjson": "{}"});
    platform
        .team
        .objects("v1", "secrets")
        .create(json!({"metadata": secret, "stringData": data}))
        .await;
    assert_eq!(
        platform.components().create(component.clone()).await["spec"],
        component["spec"]
    );
    platform
        .components()
        .merge("app/status", json!({"status": component["status"]}))
        .await;
    assert_eq!(
        platform.components().get("app").await["status"],
        component["status"]
    );

    let _host = platform
        .host("one", &["--sharding", "--local-webhooks"])
        .await;
    platform.team.tell("object", json!({"do": "ok"})).await;
    let digest = component["spec"]["digest"].as_str().unwrap();
    platform.team.wait_synced_by("object", digest).await;
    eventually("a new status", async || {
        platform.components().get("app").await["status"]["state"] == "Running"
    })
    .await;
    assert_eq!(
        platform.components().get("app").await["status"]["lastRollback"],
        component["status"]["lastRollback"]
    );
}

#[test]
fn the_charts_values_still_render() {
    let Some(helm) = crate::support::program("helm") else {
        return;
    };
    let mut command = std::process::Command::new(helm);
    command.args(args![
        "template",
        repository("examples/deploy/chart"),
        "--values",
        released("values.yaml")
    ]);
    assert!(
        Answer::of_command(&mut command)
            .success()
            .contains("kind: Deployment")
    );
}
