//! The guest in `examples/python`, which uses the WIT without the Rust SDK.

use std::{path::Path, time::Duration};

use k8s_openapi::{api::core::v1::ConfigMap, jiff::Timestamp};
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use crate::support::{Fault, Proxy, Scenario, Seen, args, eventually, skip};

const EXPIRES_AT: &str = "davit.example/expires-at";
const PAST: &str = "2020-01-01T00:00:00Z";
const FUTURE: &str = "9999-12-31T23:59:59-08:00";

/// Says that the test is skipped if a Python guest is missing.
pub(crate) fn is_built(name: &str) -> bool {
    let file = Path::new(env!("CARGO_TARGET_TMPDIR"))
        .with_file_name(format!("wasm32-wasip2/release/{name}.wasm"));
    if !file.exists() {
        skip(&format!(
            "the Python guest {name} is not built; tests/run.sh builds it"
        ));
    }
    file.exists()
}

#[tokio::test]
async fn a_python_guest_deletes_config_maps_when_they_expire_and_no_others() {
    if !is_built("expirer") {
        return;
    }
    let Some(scenario) = Scenario::with_generated_rbac().await else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let api = scenario.config_maps();
    let exists = async |name| api.get_opt(name).await.unwrap().is_some();
    let gone =
        async |name| eventually(&format!("{name} to expire"), async || !exists(name).await).await;

    put(&scenario, "plain", None).await;
    put(&scenario, "lasting", Some(FUTURE)).await;
    let host = scenario.host(
        &[scenario.component("expirer")],
        args!["--kubeconfig", proxy.kubeconfig()],
    );
    host.ready().await;

    scenario.assert_empty_diff().await;

    // A malformed time is explained.
    put(&scenario, "malformed", Some("next Tuesday")).await;
    put(&scenario, "zoneless", Some("2020-01-01T00:00:00")).await;

    host.wait_for_log(&[
        "/malformed",
        "is 'next Tuesday'; write a time with its zone",
    ])
    .await;
    host.wait_for_log(&["/zoneless", "write a time with its zone"])
        .await;
    assert_eq!(scenario.event("InvalidExpiry").await["type"], "Warning");

    let (file, key) = (
        scenario.path("sync.json"),
        format!("{}/malformed", scenario.namespace),
    );
    let record = ["--key", &key, "--record", file.to_str().unwrap()];
    let recorded = scenario.diff(scenario.user.kubeconfig(), &record).await;
    assert_eq!(recorded.code, Some(2));
    let replay = crate::shadow::replay(&file, &scenario.path("expirer.wasm")).success();
    assert!(
        replay.contains("write a time with its zone") && !replay.contains("departs"),
        "{replay}"
    );

    // The exception is not caught, so the sync fails and is retried.
    let refusal = proxy.on(
        |request| request.is("delete", "configmaps"),
        Fault::status(403, "Forbidden"),
    );
    let expired = put(&scenario, "expired", Some(PAST)).await;
    for name in ["replaced", "extended"] {
        put(&scenario, name, Some(PAST)).await;
        host.wait_for_log(&[
            name,
            "Traceback",
            "expirer.py",
            "client.delete(key",
            "ApiError: Forbidden",
        ])
        .await;
    }
    assert_eq!(scenario.event("DeleteFailed").await["type"], "Warning");

    // With the watch frozen, the retries act on objects that have changed since.
    let watch = |request: &Seen| request.is("watch", "configmaps");
    proxy.freeze(watch).await;
    api.delete("replaced", &Default::default()).await.unwrap();
    put(&scenario, "replaced", None).await;
    put(&scenario, "extended", Some(FUTURE)).await;
    drop(refusal);
    for name in ["replaced", "extended"] {
        host.wait_for_log(&[name, "not deleted, since it has changed (Conflict)"])
            .await;
    }
    gone("expired").await;
    let subject = &scenario.event("Expired").await["involvedObject"];
    assert_eq!(
        (&subject["kind"], &subject["uid"]),
        (&json!("ConfigMap"), &json!(expired.metadata.uid))
    );
    let deletes = proxy.requests(|request| {
        request.is("delete", "configmaps") && request.path.ends_with("/expired")
    });
    let options: Value = serde_json::from_slice(&deletes[0].body).unwrap();
    assert_eq!(options["preconditions"]["uid"], subject["uid"]);
    proxy.cut(watch).await;

    // A time that is fixed takes effect.
    put(&scenario, "malformed", Some(PAST)).await;
    gone("malformed").await;

    // Nothing but the guest's timer queues this one again, and its clock is not that of the build.
    let expiry = Timestamp::now() + Duration::from_secs(5);
    put(&scenario, "soon", Some(&expiry.to_string())).await;
    gone("soon").await;
    assert!(Timestamp::now() >= expiry, "deleted before {expiry}");

    assert!(host.stop().await.success());
    for name in ["plain", "lasting", "zoneless", "replaced", "extended"] {
        assert!(exists(name).await, "{name} was deleted");
    }
    assert_eq!(
        host.logged(&["/zoneless", "write a time with its zone"])
            .len(),
        1,
        "a terminal error was retried"
    );

    // An object that expires while no host runs is deleted at the next start.
    put(&scenario, "lasting", Some(PAST)).await;
    let host = scenario.host(
        &[scenario.component("expirer")],
        args!["--kubeconfig", proxy.kubeconfig()],
    );
    host.ready().await;
    gone("lasting").await;
}

async fn put(scenario: &Scenario, name: &str, expires_at: Option<&str>) -> ConfigMap {
    let annotations = expires_at.map_or(json!({}), |time| json!({EXPIRES_AT: time}));
    let metadata = json!({"name": name, "annotations": annotations});
    let object =
        Patch::Apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}));
    scenario
        .config_maps()
        .patch(name, &PatchParams::apply("tests"), &object)
        .await
        .unwrap()
}
