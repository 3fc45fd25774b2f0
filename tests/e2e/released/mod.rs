//! What users of a release have kept still works: see tests/released.

mod v0_2;
mod wit;

use std::{fs, path::PathBuf};

use serde_json::{Value, json};

use crate::support::{
    Host, SYNCED_BY, Scenario, args, eventually, http_get, repository, revision, rule,
};

const REPLICATE_TO: &str = "davit.example/replicate-to";

const RELEASES: [&str; 2] = ["0.1.0", "0.2.0"];

fn of_release(release: &str, path: &str) -> PathBuf {
    repository("tests/released").join(release).join(path)
}

/// The lines that the releases have in this file.
fn of_all_releases(path: &str) -> String {
    RELEASES
        .map(|release| fs::read_to_string(of_release(release, path)).unwrap())
        .concat()
}

fn released(path: &str) -> PathBuf {
    of_release(RELEASES[0], path)
}

#[tokio::test]
async fn the_released_configuration_runs_the_released_guests() {
    let writable = rule(
        "",
        "configmaps secrets",
        "list watch create update patch delete",
    );
    let Some(scenario) = Scenario::new(&[writable, rule("", "namespaces", "list watch")]).await
    else {
        return;
    };
    for name in ["released-home", "released-copies"] {
        scenario
            .cluster
            .create("/api/v1/namespaces", json!({"metadata": {"name": name}}))
            .await;
    }
    let path = |namespace: &str, name: &str| {
        format!("/api/v1/namespaces/released-{namespace}/configmaps{name}")
    };
    let labels = json!({"davit.example/misbehave": ""});
    for object in [
        json!({
            "metadata": {"name": "source", "annotations": {REPLICATE_TO: "released-copies"}},
            "data": {"a": "1"},
        }),
        json!({"metadata": {"name": "panics", "labels": labels}, "data": {"do": "panic"}}),
        json!({"metadata": {"name": "order", "labels": labels}, "data": {"do": "forbidden"}}),
    ] {
        scenario.cluster.create(&path("home", ""), object).await;
    }
    let host = Host::spawn(args![
        "--config",
        released("config.yaml"),
        "--kubeconfig",
        scenario.user.kubeconfig()
    ]);

    let admin = scenario.cluster.admin();
    let copy: Value = eventually("the copy", async || {
        admin.get(&path("copies", "/source")).await
    })
    .await;
    assert_eq!(copy["data"], json!({"a": "1"}));
    let misbehave = revision(&fs::read(released("plugins/misbehave.wasm")).unwrap());
    eventually("misbehave's write", async || {
        admin.get::<Value>(&path("home", "/order")).await.unwrap()["metadata"]["annotations"]
            [SYNCED_BY]
            == misbehave
    })
    .await;
    host.wait_for_log(&["misbehave/main", "told to panic"])
        .await;
    assert_eq!(host.component("webapp").await["paused"], true);
}

#[tokio::test]
async fn todays_replicator_takes_over_the_copies_of_the_released_one() {
    let Some(scenario) = Scenario::with_generated_rbac().await else {
        return;
    };
    let other = Scenario::on(scenario.cluster, &[]).await;
    let (sources, copies) = (
        scenario.objects("v1", "configmaps"),
        other.objects("v1", "configmaps"),
    );
    for name in ["edited", "deleted"] {
        sources
            .create(
                json!({"metadata": {"name": name, "annotations": {REPLICATE_TO: other.namespace}}}),
            )
            .await;
    }
    let mut component = scenario.component("replicator");
    component["namespaces"] = json!([scenario.namespace, other.namespace]);
    let todays = component.clone();
    component["source"] = json!(released("replicator.wasm"));
    let host = scenario.host(&[component], [""; 0]);
    let before = copies.until("edited", Value::is_object).await;
    copies.until("deleted", Value::is_object).await;
    assert!(host.stop().await.success());

    sources.merge("edited", json!({"data": {"a": "2"}})).await;
    sources.delete("deleted").await;
    let _host = scenario.host(&[todays], [""; 0]);
    let after = copies
        .until("edited", |copy| copy["data"]["a"] == "2")
        .await;
    assert_eq!(after["metadata"]["uid"], before["metadata"]["uid"]);
    copies.until("deleted", Value::is_null).await;
}

#[test]
fn a_declaration_with_every_released_key_is_still_read() {
    let declaration = davit_core::guest::declaration::Declaration::parse(
        &fs::read(released("declaration.json")).unwrap(),
    );
    assert_eq!(
        declaration.unwrap().controllers[0].watches[0]
            .triggers
            .len(),
        5
    );
}

/// Other tests check that these pages match the host.
#[test]
fn every_released_command_flag_and_metric_is_still_in_the_reference() {
    let is_documented = |entry: &&str| {
        let (page, names) = entry.split_once(' ').unwrap();
        let page = if page == "flags" { "commands" } else { page };
        fs::read_to_string(repository(&format!("docs/{page}.md")))
            .unwrap()
            .lines()
            .any(|line| {
                let words: Vec<_> = line
                    .split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c))
                    .collect();
                names.split(' ').all(|name| words.contains(&name))
            })
    };
    let entries = of_all_releases("names.txt");
    assert!(entries.lines().count() > 100);
    assert_eq!(
        entries
            .lines()
            .filter(|entry| !is_documented(entry))
            .collect::<Vec<_>>(),
        [""; 0]
    );
}

#[tokio::test]
async fn every_released_route_and_status_field_is_still_served() {
    let Some(scenario) = Scenario::new(&[rule("", "configmaps", "list watch patch")]).await else {
        return;
    };
    scenario.tell("failing", json!({"do": "fail"})).await;
    scenario.tell("in-flight", json!({"do": "sleep"})).await;
    let host = scenario.host(&[scenario.component("misbehave")], [""; 0]);
    host.ready().await;
    for (server, routes) in [
        ("probes", ["/livez", "/healthz", "/readyz"]),
        ("metrics", ["/", "/metrics", "/status"]),
    ] {
        for route in routes {
            assert_eq!(
                http_get(host.address(server).await, route)
                    .await
                    .unwrap()
                    .status,
                200,
                "{route}"
            );
        }
    }

    // A refusal fills the history.
    scenario.put("misbehave.wasm", "no component");
    let fields = of_all_releases("status-fields.txt");
    eventually("every released field", async || {
        let status = host.status().await;
        let missing: Vec<_> = fields
            .lines()
            .filter(|field| !has_field(&status, field))
            .collect();
        if missing.is_empty() {
            Ok(())
        } else {
            Err(format!("{missing:?}"))
        }
    })
    .await;
}

/// `path` has dots between its names, and leads through any item of a list.
fn has_field(value: &Value, path: &str) -> bool {
    match (value, path.split_once('.')) {
        (Value::Array(items), _) => items.iter().any(|item| has_field(item, path)),
        (_, Some((name, rest))) => has_field(&value[name], rest),
        (_, None) => value.get(path).is_some(),
    }
}
