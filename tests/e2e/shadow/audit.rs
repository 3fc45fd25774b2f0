//! What the API server's audit log shows of captured writes, and of real ones.

use std::{collections::BTreeSet, fs, path::Path};

use serde_json::{Value, json};

use super::{call, listed, order, wait_for_hold};
use crate::support::{OwnCluster, Scenario, args, eventually, guest, rule};

const CHANGES: [&str; 12] = [
    "delete ConfigMap doomed",
    "delete ConfigMap of-a-kind",
    "delete Pod evicted",
    "create ConfigMap applied-anew",
    "create ConfigMap made",
    "update ConfigMap applied",
    "update ConfigMap json",
    "update ConfigMap merged",
    "update ConfigMap replaced",
    "update ConfigMap strategic",
    "update Deployment scaled",
    "update Deployment web",
];

/// Makes the objects, and an order that writes them with every verb and patch type.
async fn prepare(scenario: &Scenario) {
    let config_maps = scenario.objects("v1", "configmaps");
    for name in [
        "doomed",
        "of-a-kind",
        "applied",
        "json",
        "merged",
        "replaced",
        "strategic",
    ] {
        let metadata = json!({"name": name, "labels": {"kind": name}});
        config_maps
            .create(json!({"metadata": metadata, "data": {"a": "1"}}))
            .await;
    }
    let pod = json!({"containers": [{"name": "a", "image": "a"}, {"name": "b", "image": "b"}]});
    let labels = json!({"app": "web"});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    for name in ["web", "scaled", "reported"] {
        let deployment = json!({"metadata": {"name": name}, "spec": spec});
        scenario
            .objects("apps/v1", "deployments")
            .create(deployment)
            .await;
    }
    scenario
        .objects("v1", "pods")
        .create(json!({"metadata": {"name": "evicted"}, "spec": pod}))
        .await;

    let data = json!({"data": {"b": "2"}});
    let apply = |name: &str| {
        let body = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"b": "2"}});
        json!({"call": {"verb": "apply", "name": name, "body": body, "options": {"manager": "me"}}})
    };
    let on_deployment = |verb, name, subresource, body: Value| {
        let kind = ["apps/v1", "Deployment", "deployments"];
        json!({"call": {"verb": verb, "kind": kind, "name": name, "subresource": subresource, "body": body}})
    };
    let containers =
        json!({"spec": {"template": {"spec": {"containers": [{"name": "b", "image": "c"}]}}}});
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "evicted"}});
    let steps = json!([
        call("create", "made", data.clone()),
        // A dry run alone would not find the object.
        call("merge", "made", json!({"data": {"chained": "yes"}})),
        call("update", "replaced", data.clone()),
        call("merge", "merged", data.clone()),
        call("json", "json", json!([{"op": "remove", "path": "/data/a"}, {"op": "add", "path": "/data/c", "value": "3"}])),
        call("strategic", "strategic", data),
        apply("applied"),
        apply("applied-anew"),
        call("delete", "doomed", Value::Null),
        {"call": {"verb": "deleteCollection", "options": {"labels": "kind=of-a-kind"}}},
        on_deployment("strategic", "web", "", containers),
        on_deployment("merge", "scaled", "scale", json!({"spec": {"replicas": 3}})),
        on_deployment("merge", "reported", "status", json!({"status": {"observedGeneration": 1}})),
        {"call": {"verb": "post", "kind": ["v1", "Pod", "pods"], "name": "evicted", "subresource": "eviction", "body": eviction}},
    ]);
    order(scenario, "everything", steps, None).await;
}

/// Every object of the kinds that the order writes, and Leases, with its version.
async fn contents(scenario: &Scenario) -> Vec<Value> {
    let mut all = Vec::new();
    for (version, plural) in [
        ("v1", "configmaps"),
        ("v1", "pods"),
        ("apps/v1", "deployments"),
        ("coordination.k8s.io/v1", "leases"),
    ] {
        all.push(scenario.objects(version, plural).get("").await["items"].take());
    }
    all
}

/// The writes that the audit log shows of `user`.
fn writes(log: &Path, user: &str) -> Vec<Value> {
    let text = fs::read_to_string(log).unwrap();
    let events = text
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    events
        .filter(|event| event["user"]["username"] == user)
        .collect()
}

fn is_dry_run(event: &Value) -> bool {
    match event["verb"].as_str().unwrap() {
        // With a body, the server ignores the URL's options.
        "delete" | "deletecollection" => event["requestObject"]["dryRun"] == json!(["All"]),
        _ => event["requestURI"].as_str().unwrap().contains("dryRun=All"),
    }
}

#[tokio::test]
async fn a_diff_and_a_held_shadow_run_store_nothing_and_real_writes_name_their_author() {
    let dir = tempfile::tempdir().unwrap();
    let (policy, log) = (dir.path().join("policy.json"), dir.path().join("audit.log"));
    let verbs = ["create", "update", "patch", "delete", "deletecollection"];
    let rules =
        json!([{"level": "Request", "verbs": verbs, "userGroups": ["system:serviceaccounts"]}]);
    let text = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": rules});
    fs::write(&policy, text.to_string()).unwrap();
    let flags = args!["--audit-policy-file", policy, "--audit-log-path", log];
    let Some(own) = OwnCluster::start_with_flags(&flags).await else {
        return;
    };
    let scenario = Scenario::on(own.cluster(), &[rule("*", "*", "*")]).await;
    let (user, component) = (scenario.user.username(), scenario.component("exercise"));
    prepare(&scenario).await;
    let before = contents(&scenario).await;

    scenario.configure(std::slice::from_ref(&component));
    let exact = scenario
        .diff(scenario.user.kubeconfig(), &["--leader-elect", "-o=json"])
        .await;
    assert_eq!(
        (exact.code, listed(&exact.json()["changes"])),
        (Some(1), CHANGES.map(String::from).into()),
        "{exact:#?}"
    );
    let exact = exact.json();
    assert_eq!(
        listed(&exact["statusChanges"]),
        ["update Deployment reported"]
    );
    assert!(
        exact["changes"][4]["diff"]
            .as_str()
            .unwrap()
            .contains("+  chained:")
    );
    assert!(writes(&log, &user).iter().all(is_dry_run));

    let reader = scenario
        .cluster
        .user(&[rule("*", "*", "get list watch")])
        .await;
    let estimated = scenario
        .diff(reader.kubeconfig(), &["-o=json"])
        .await
        .json();
    assert_eq!(
        (&exact["estimated"], &estimated["estimated"]),
        (&json!(false), &json!(true))
    );
    let diffs = |found: &Value| {
        Vec::from_iter(
            found["changes"]
                .as_array()
                .unwrap()
                .iter()
                .map(|change| change["diff"].clone()),
        )
    };
    assert_eq!(diffs(&estimated), diffs(&exact));

    scenario.put("exercise.wasm", fs::read(guest("misbehave")).unwrap());
    let host = scenario.host(
        std::slice::from_ref(&component),
        ["--shadow", "--user-agent=our-operator"],
    );
    host.ready().await;
    scenario.put("exercise.wasm", fs::read(guest("exercise")).unwrap());
    let revision = scenario.revision("exercise");
    let counts = wait_for_hold(&host, "exercise", &revision).await["held"]["counts"].take();
    assert_eq!(
        (&counts["deleted"], &counts["changed"]),
        (&json!(3), &json!(9))
    );
    let mut sent = writes(&log, &user);
    // The host's own event tells of the hold.
    sent.retain(|event| event["requestObject"]["reason"] != "Held");
    assert!(sent.iter().all(is_dry_run), "{sent:#?}");
    let sent_verbs: BTreeSet<_> = sent
        .iter()
        .map(|event| event["verb"].as_str().unwrap())
        .collect();
    assert_eq!(sent_verbs, verbs.into());
    assert_eq!(contents(&scenario).await, before);

    let mut unguarded = component;
    unguarded["shadow"] = false.into();
    scenario.configure(&[unguarded]);
    let delete = eventually("the real delete", async || {
        writes(&log, &user)
            .into_iter()
            .find(|event| event["verb"] == "delete" && !is_dry_run(event))
    })
    .await;
    let author = format!(
        "component=exercise revision={revision} controller=main key={}/everything",
        scenario.namespace
    );
    assert_eq!(delete["userAgent"], format!("our-operator/davit {author}"));
    let made = scenario.objects("v1", "configmaps").get("made").await;
    assert_eq!(
        made["metadata"]["managedFields"][0]["manager"],
        "our-operator"
    );
}
