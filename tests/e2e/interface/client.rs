//! Calls to the API server.

use http::Method;
use serde_json::{Value, json};

use super::{Exercise, assert_refused};
use crate::support::rule;

const ALL_VERBS: &str = "get create update patch delete deletecollection";

/// Makes the calls in one sync. Each must give its value, or an error with that reason.
async fn assert_calls(exercise: &Exercise, calls: &[(Value, Value)]) {
    let results = exercise
        .run(
            "calls",
            calls
                .iter()
                .map(|(call, _)| json!({"call": call}))
                .collect(),
        )
        .await;
    for (position, (call, expected)) in calls.iter().enumerate() {
        let result = &results[position];
        assert_eq!(
            result.get("error").unwrap_or(result),
            expected,
            "{call} gave {result}"
        );
        assert!(
            result.get("error").is_none_or(Value::is_string),
            "{call} gave {result}"
        );
    }
}

#[tokio::test]
async fn every_verb_patch_type_and_option_reaches_the_server() {
    let Some(exercise) = Exercise::start(ALL_VERBS).await else {
        return;
    };
    for name in ["x", "y", "z"] {
        exercise.put(name, json!({"set": "1"}), json!({})).await;
    }
    let write = |verb, body, options| {
        json!({
            "verb": verb,
            "name": "a",
            "body": body,
            "options": options,
            "show": "/data",
        })
    };
    let data = |value| json!({"data": {"v": value}});
    let applied = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"v": "6"}});
    let (none, get) = (
        || json!({}),
        || json!({"verb": "get", "name": "a", "show": "/data"}),
    );
    let list = || json!({"verb": "list", "options": {"labels": "set", "limit": "2"}, "show": ""});
    let calls = [
        (
            write("create", data("0"), json!({"dryRun": ""})),
            json!({"v": "0"}),
        ),
        (get(), json!("NotFound")),
        (
            write("create", json!({"typo": 1}), json!({"strict": ""})),
            json!("BadRequest"),
        ),
        (write("create", data("1"), none()), json!({"v": "1"})),
        (write("create", data("1"), none()), json!("AlreadyExists")),
        (write("update", data("2"), none()), json!({"v": "2"})),
        (write("merge", data("3"), none()), json!({"v": "3"})),
        (
            write(
                "json",
                json!([{"op": "replace", "path": "/data/v", "value": "4"}]),
                none(),
            ),
            json!({"v": "4"}),
        ),
        (
            write(
                "strategic",
                json!({"data": {"$patch": "replace", "v": "5"}}),
                none(),
            ),
            json!({"v": "5"}),
        ),
        (
            write(
                "apply",
                applied.clone(),
                json!({"manager": "old controller"}),
            ),
            json!("Conflict"),
        ),
        (
            write(
                "apply",
                applied,
                json!({"manager": "old controller", "force": ""}),
            ),
            json!({"v": "6"}),
        ),
        (
            json!({"verb": "get", "name": "a", "show": "/metadata/managedFields/0/manager"}),
            json!("old controller"),
        ),
        (
            json!({"verb": "delete", "name": "a", "options": {"uid": "another"}}),
            json!("Conflict"),
        ),
        (
            json!({"verb": "delete", "name": "a", "options": {"dryRun": ""}}),
            Value::Null,
        ),
        (get(), json!({"v": "6"})),
        (json!({"verb": "delete", "name": "a"}), Value::Null),
        (get(), json!("NotFound")),
        (
            json!({"verb": "deleteCollection", "options": {"labels": "set", "dryRun": ""}}),
            Value::Null,
        ),
        (list(), json!(["x", "y", "z"])),
        (
            json!({"verb": "deleteCollection", "options": {"labels": "set"}}),
            Value::Null,
        ),
        (list(), json!([])),
        (
            json!({"verb": "delete", "name": "kept", "options": {"foreground": ""}}),
            Value::Null,
        ),
    ];
    exercise.put("kept", json!({}), json!({})).await;
    assert_calls(&exercise, &calls).await;
    assert_eq!(
        exercise
            .proxy
            .requests(|request| request.parameter("limit") == Some("2")
                && request.parameter("continue").is_some())
            .len(),
        1
    );
    let deletion = exercise
        .proxy
        .requests(|request| request.path.ends_with("/kept"))
        .remove(0);
    assert_eq!(
        serde_json::from_slice::<Value>(&deletion.body).unwrap()["propagationPolicy"],
        "Foreground"
    );
}

#[tokio::test]
async fn a_warning_of_the_api_server_is_logged_once() {
    let Some(exercise) = Exercise::start("patch").await else {
        return;
    };
    let typo = json!({"call": {"verb": "merge", "name": "a", "body": {"dta": {}}}});
    exercise.run("a", json!([typo, typo])).await;
    let warnings = exercise.host.logged(&["the API server warns"]);
    assert_eq!(
        warnings
            .iter()
            .map(|line| &line["warning"])
            .collect::<Vec<_>>(),
        [r#"unknown field "dta""#]
    );
}

#[tokio::test]
async fn subresources_are_read_written_and_posted_to() {
    let rules = [
        rule(
            "apps",
            "deployments/status deployments/scale",
            "get update patch",
        ),
        rule("", "pods/eviction", "create"),
    ];
    let Some(scenario) = Exercise::scenario("", &rules).await else {
        return;
    };
    let (deployments, pods) = (
        scenario.objects("apps/v1", "deployments"),
        scenario.objects("v1", "pods"),
    );
    let pod = json!({
        "metadata": {"name": "a", "labels": {"app": "a"}},
        "spec": {"containers": [{"name": "a", "image": "a"}]},
    });
    let spec = json!({"selector": {"matchLabels": {"app": "a"}}, "template": pod});
    deployments
        .create(json!({"metadata": {"name": "a"}, "spec": spec}))
        .await;
    pods.create(pod).await;
    let exercise = Exercise::start_in(scenario, json!({}), &[]).await;

    let call = |verb, subresource, body, show| {
        let kind = ["apps/v1", "Deployment", "deployments"];
        json!({
            "verb": verb,
            "kind": kind,
            "name": "a",
            "subresource": subresource,
            "body": body,
            "show": show,
        })
    };
    let scale = json!({"apiVersion": "autoscaling/v1", "kind": "Scale", "spec": {"replicas": 3}});
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction"});
    let kind = ["v1", "Pod", "pods"];
    let calls = [
        (call("get", "scale", json!({}), "/spec/replicas"), json!(1)),
        (call("update", "scale", scale, "/spec/replicas"), json!(3)),
        (
            call(
                "merge",
                "scale",
                json!({"spec": {"replicas": 4}}),
                "/spec/replicas",
            ),
            json!(4),
        ),
        (
            call(
                "merge",
                "status",
                json!({"status": {"replicas": 2}}),
                "/status/replicas",
            ),
            json!(2),
        ),
        // Granted by the host, but not by RBAC.
        (call("get", "", json!({}), ""), json!("Forbidden")),
        (
            json!({
                "verb": "post",
                "kind": kind,
                "name": "a",
                "subresource": "eviction",
                "body": eviction,
                "show": "/code",
            }),
            json!(201),
        ),
    ];
    assert_calls(&exercise, &calls).await;
    assert_eq!(deployments.get("a").await["spec"]["replicas"], 4);
    pods.until("a", Value::is_null).await;
}

#[tokio::test]
async fn text_arrives_unchanged_by_every_verb() {
    let Some(exercise) = Exercise::start(ALL_VERBS).await else {
        return;
    };
    let odd = [
        '\u{2028}', ' ', '\u{2029}', '\u{feff}', '\u{fffe}', '\u{ffff}', '😀',
    ];
    let text: String = ('\0'..='\u{ff}').chain(odd).collect();
    let data = json!({"k": text});
    let verbs = ["create", "apply", "update", "merge", "strategic", "json"];
    for existing in &verbs[2..] {
        exercise.put(existing, json!({}), json!({"k": ""})).await;
    }
    let calls = verbs.map(|verb| {
        let body = match verb {
            "json" => json!([{"op": "replace", "path": "/data", "value": data}]),
            _ => json!({
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": {"name": verb, "namespace": exercise.scenario.namespace},
                "data": data,
            }),
        };
        let call = json!({
            "verb": verb,
            "name": verb,
            "body": body,
            "options": {"manager": "m"},
            "show": "/kind",
        });
        (call, json!("ConfigMap"))
    });
    assert_calls(&exercise, &calls).await;
    for verb in verbs {
        assert_eq!(exercise.config_maps.get(verb).await["data"], data, "{verb}");
    }
}

#[tokio::test]
async fn an_apply_may_be_any_json() {
    let Some(scenario) = Exercise::scenario("", &[]).await else {
        return;
    };
    let key = "k".repeat(2000);
    let data = format!(r#"{{"{key}": 1.5e2, "<<": {{"a": "\ud83d\ude00\/"}}, "no": "null"}}"#);
    let head = r#""kind":"ControllerRevision","metadata":{"name":"a"}"#;
    let body = format!("\t{{\"apiVersion\"\n:\"apps/v1\",{head},\"data\":{data}}}");
    let path = format!(
        "/apis/apps/v1/namespaces/{}/controllerrevisions/a?fieldManager=m",
        scenario.namespace
    );
    let request = http::Request::patch(path).header("content-type", "application/apply-patch+yaml");
    let request = request.body(body.into()).unwrap();
    let stored = scenario.cluster.admin().send(request, None).await.unwrap();
    assert_eq!(
        serde_json::from_slice::<Value>(&stored).unwrap()["data"],
        json!({key: 150, "<<": {"a": "😀/"}, "no": "null"})
    );
}

#[tokio::test]
async fn a_name_with_the_punctuation_of_a_url_stays_a_name() {
    let Some(exercise) = Exercise::start(ALL_VERBS).await else {
        return;
    };
    exercise.put("a", json!({}), json!({})).await;
    let not_found = |name| (json!({"verb": "get", "name": name}), json!("NotFound"));
    assert_calls(&exercise, &["a?watch=true", "a#b"].map(not_found)).await;

    let cluster = exercise.scenario.cluster;
    let name = format!("{}#b?c d+é{}", exercise.scenario.namespace, "x".repeat(300));
    let rbac = "rbac.authorization.k8s.io/v1";
    let roles = davit_core::ResourceType::cluster_scoped(rbac, "ClusterRole", "clusterroles");
    let path = |name: &str| davit_cluster::resource_path(&roles, "", name, "");
    let role = cluster
        .create(&path(""), json!({"metadata": {"name": name}}))
        .await;
    assert_eq!(cluster.admin().get::<Value>(&path(&name)).await, Ok(role));
}

#[tokio::test]
async fn a_malformed_oversized_or_ungranted_call_is_refused_before_it_is_sent() {
    let Some(scenario) = Exercise::scenario(ALL_VERBS, &[rule("", "secrets", ALL_VERBS)]).await
    else {
        return;
    };
    let elsewhere = scenario.cluster.namespace().await;
    let exercise = Exercise::start_in(scenario, json!({}), &[]).await;
    let (get, merge) = (
        |name| json!({"verb": "get", "name": name}),
        |body| json!({"verb": "merge", "name": "a", "body": body}),
    );
    let invalid = "InvalidArgument";
    let cases = [
        (get("../secrets/a"), invalid, "name"),
        (get("a/status"), invalid, "name"),
        (get(".."), invalid, "name"),
        (get("a%2Fstatus"), invalid, "name"),
        (
            json!({"verb": "get", "namespace": "a/secrets/b?", "name": "a"}),
            invalid,
            "namespace",
        ),
        (
            json!({"verb": "get", "name": "a", "subresource": "../../secrets/a"}),
            invalid,
            "subresource",
        ),
        (
            json!({"verb": "create", "name": "a", "body": {"apiVersion": "v1", "kind": "Secret"}}),
            invalid,
            "the body's kind",
        ),
        (
            merge(json!({"metadata": {"namespace": elsewhere}})),
            invalid,
            "the body's namespace",
        ),
        (
            merge(json!({"metadata": {"name": "b"}})),
            invalid,
            "the body's name",
        ),
        (
            json!({"verb": "get", "name": "a", "options": {"force": ""}}),
            invalid,
            "unknown option \"force\"",
        ),
        (
            json!({"verb": "apply", "name": "a", "body": {}}),
            invalid,
            "fieldManager",
        ),
        (
            json!({"verb": "create", "name": "a", "pad": 3 << 20}),
            "LimitExceeded",
            "bytes",
        ),
        (
            json!({"verb": "get", "name": "a", "kind": ["v1", "Secret", "secrets"]}),
            "NotGranted",
            "permissions",
        ),
        (
            json!({"verb": "get", "name": "a", "namespace": elsewhere}),
            "NotGranted",
            "namespaces",
        ),
        (
            json!({"verb": "list", "namespace": "", "options": {"labels": "ours"}}),
            "NotGranted",
            "all namespaces",
        ),
    ];
    let results = exercise
        .run(
            "bad",
            cases
                .iter()
                .map(|(call, ..)| json!({"call": call}))
                .collect(),
        )
        .await;
    for (position, (_, reason, complaint)) in cases.iter().enumerate() {
        assert_refused(&results[position], reason, complaint);
    }
    assert_eq!(exercise.count("get"), 0);
    let sent = exercise.proxy.requests(|request| {
        request.path.contains("secrets")
            || request.query.contains("ours")
            || (request.method != Method::GET && request.resource() != "events")
    });
    assert!(sent.is_empty(), "{sent:?}");
}
