//! What the operator's `grants` keep from a running guest, and what the host keeps from its own
//! output.

use serde_json::{Value, json};

use super::{Exercise, assert_refused};
use crate::support::{eventually, rule};

/// All that `exercise` declares, with ConfigMaps narrowed to `config_maps`.
fn grants(config_maps: &[Value]) -> Value {
    let others = [
        json!({"group": "apps", "resource": "deployments", "subresource": "*", "verbs": ["*"]}),
        json!({"resource": "pods", "subresource": "eviction", "verbs": ["create"]}),
        json!({"group": "extensions.gardener.cloud", "resource": "dnsrecords", "verbs": ["get"]}),
    ];
    json!([config_maps, &others].concat())
}

#[tokio::test]
async fn calls_caches_indexes_and_filters_reach_only_what_is_granted_though_the_informer_is_there()
{
    let Some(scenario) = Exercise::scenario("get patch", &[]).await else {
        return;
    };
    let (ours, theirs) = (
        scenario.namespace.clone(),
        scenario.cluster.namespace().await,
    );
    for (name, labels) in [
        ("their-input", json!({"input": ""})),
        ("their-signal", json!({"signal": ""})),
    ] {
        let object = json!({
            "metadata": {"name": name, "labels": labels},
            "data": {"colour": "red", "wake": "theirs"},
        });
        scenario
            .cluster
            .create(&format!("/api/v1/namespaces/{theirs}/configmaps"), object)
            .await;
    }
    let lines = [
        json!({"resource": "configmaps", "verbs": ["list", "watch"], "namespaces": [ours]}),
        json!({"resource": "configmaps", "verbs": ["*"], "names": ["mine"], "namespaces": [ours]}),
    ];
    let settings = json!({"namespaces": [ours, theirs], "grants": grants(&lines)});
    let exercise = Exercise::start_in(scenario, settings.clone(), &[]).await;
    // A neighbour in the same host that may see the other namespace.
    let (mut own, mut neighbour) = (
        exercise.scenario.component("exercise"),
        exercise.scenario.component("exercise"),
    );
    own.as_object_mut()
        .unwrap()
        .extend(settings.as_object().unwrap().clone());
    (neighbour["name"], neighbour["namespaces"]) = (json!("neighbour"), json!([theirs]));
    exercise.scenario.configure(&[own, neighbour]);
    exercise
        .host
        .wait_for_log(&["filtered: added theirs", "neighbour"])
        .await;
    exercise
        .put("mine", json!({"input": ""}), json!({"colour": "red"}))
        .await;

    let get = |namespace: &str, name| {
        json!({
            "call": {"verb": "get", "namespace": namespace, "name": name, "show": "/data"},
        })
    };
    let steps = json!([
        get(&ours, "mine"),
        get(&ours, "a"),
        get(&theirs, "their-input"),
        {"rawList": ["inputs", [["namespace", theirs]]]},
        {"rawList": ["inputs", []]},
        {"list": ["inputs", "", "red"]},
    ]);
    exercise.order("main", "a", steps).await;
    let results = exercise
        .until("a", |results| {
            results[5] == json!(["mine"]) && results[4] == 1
        })
        .await["results"]
        .take();
    assert_eq!(results[0], json!({"colour": "red"}));
    assert_refused(
        &results[1],
        "NotGranted",
        &format!(r#""names":["a"],"namespaces":["{ours}"]}} to its `grants`"#),
    );
    assert_refused(&results[2], "NotGranted", "to its `grants`");
    assert_refused(&results[3], "NotGranted", "line in `grants`");
    assert!(
        exercise
            .host
            .metric("davit_grant_refusals_total", &[("component", "exercise")])
            .await
            >= Some(3.0)
    );
    exercise
        .host
        .wait_for_log(&["a call was refused", "their-input", "to its `grants`"])
        .await;
    let filtered = exercise.host.logged(&["filtered: added theirs"]);
    assert!(
        filtered
            .iter()
            .all(|line| line.to_string().contains("neighbour")),
        "{filtered:?}"
    );
}

#[tokio::test]
async fn a_secrets_values_stay_out_of_the_log_events_metrics_and_status_when_the_api_server_quotes_them()
 {
    const STORED: [&str; 2] = ["stored-value", "c3RvcmVkLXZhbHVl"];
    let Some(scenario) = Exercise::scenario("", &[rule("", "secrets", "create patch")]).await
    else {
        return;
    };
    let secret = json!({"metadata": {"name": "s"}, "stringData": {"key": STORED[0]}});
    scenario.objects("v1", "secrets").create(secret).await;
    let exercise = Exercise::start_in(
        scenario,
        json!({"config": {"secrets": true}}),
        &["--log-level", "trace"],
    )
    .await;

    let call = |verb, body| {
        let options = if verb == "apply" {
            json!({"manager": "m"})
        } else {
            json!({})
        };
        json!({
            "call": {
                "verb": verb,
                "kind": ["v1", "Secret", "secrets"],
                "name": "s",
                "body": body,
                "options": options,
            },
        })
    };
    let steps = json!([
        call("merge", json!({"data": {"new": "sent value"}})),
        call("strategic", json!({"data": {"new": "sent value"}})),
        call(
            "json",
            json!([{"op": "add", "path": "/data/new", "value": "sent value"}])
        ),
        call(
            "apply",
            json!({"apiVersion": "v1", "kind": "Secret", "stringData": {"pin": 8_675_309_123_u64}})
        ),
        call("merge", json!({"stringData": {"new": "sent value"}})),
    ]);
    let results = exercise.run("a", steps).await;
    assert!(
        (0..4).all(|step| results[step]["code"].as_u64() >= Some(400)) && results[4].is_null(),
        "{results}"
    );
    assert_refused(&results[0], "Invalid", "(withheld): illegal base64 data");

    let events = exercise
        .scenario
        .objects("v1", "events")
        .get("")
        .await
        .to_string();
    let output = [
        exercise.host.log(),
        events,
        exercise.host.metrics().await,
        exercise.host.status().await.to_string(),
    ]
    .concat();
    for value in [
        STORED[0],
        STORED[1],
        "sent value",
        "8675309123",
        exercise.scenario.user.token(),
    ] {
        assert_eq!(
            output.lines().find(|line| line.contains(value)),
            None,
            "{value}"
        );
    }
}

#[tokio::test]
async fn no_grant_lets_a_guest_write_the_rollout_record() {
    let leases = rule(
        "coordination.k8s.io",
        "leases",
        "get list watch create update",
    );
    let verbs = "get create patch delete deletecollection";
    let Some(scenario) = Exercise::scenario(verbs, &[leases]).await else {
        return;
    };
    let exercise = Exercise::start_in(scenario, json!({}), &["--leader-elect"]).await;
    let config_maps = exercise.scenario.config_maps();
    let find = async |name| config_maps.get_opt(name).await.unwrap();
    let record = eventually("the record", async || find("davit-rollouts").await).await;
    exercise.put("other", json!({}), json!({})).await;

    let steps = json!([
        {"call": {"verb": "delete", "name": "davit-rollouts"}},
        {"call": {"verb": "deleteCollection", "options": {"labels": "!order"}}},
    ]);
    let results = exercise.run("vandal", steps).await;
    assert!(results[0].to_string().contains("NotGranted"), "{results}");
    assert_eq!(find("other").await, None, "{results}");
    assert_eq!(
        find("davit-rollouts").await.unwrap().metadata.uid,
        record.metadata.uid
    );
}
