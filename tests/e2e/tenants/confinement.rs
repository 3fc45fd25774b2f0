//! What a tenant cannot do.

use std::fs;

use base64::prelude::*;
use serde_json::{Value, json};

use super::Platform;
use crate::{
    oci::{HTPASSWD, LOGIN},
    rollback::first_revision,
    support::{eventually, guest},
};

#[tokio::test]
async fn a_component_that_asks_for_too_much_fails_alone_and_says_why() {
    let Some(platform) = Platform::new(|tenant| tenant["limits"] = json!({"memory": "64Mi"})).await
    else {
        return;
    };
    let (team, address) = (&platform.team, platform.registry.address);
    let host = platform.host("one", &[]).await;
    platform
        .registry
        .push("team/greedy:main", &fs::read(guest("replicator")).unwrap())
        .await;
    platform.registry.push("team/broken:main", b"\0asm").await;
    let cases = [
        (
            json!({"source": guest("misbehave")}),
            "InvalidSpec",
            "not among this namespace's sources",
        ),
        (
            json!({"source": format!("oci://{address}/team-b/app:main")}),
            "InvalidSpec",
            "not among this namespace's sources",
        ),
        (
            json!({"namespaces": [platform.home.namespace]}),
            "InvalidSpec",
            "actsIn",
        ),
        (json!({"namespaces": ["*"]}), "InvalidSpec", "actsIn"),
        (
            json!({"grants": [{"resource": "secrets", "verbs": ["get"]}]}),
            "InvalidSpec",
            "more than the tenant's",
        ),
        (
            json!({"limits": {"memory": "1Gi"}}),
            "InvalidSpec",
            "at most 64Mi",
        ),
        (
            json!({"applyCrds": true}),
            "InvalidSpec",
            "may install no CRDs",
        ),
        (
            json!({"secrets": {"token": {"name": "../../etc", "key": "passwd"}}}),
            "InvalidSpec",
            "spec.secrets.token",
        ),
        (
            json!({"source": platform.source("greedy:main")}),
            "Refused",
            "secrets",
        ),
        (
            json!({"source": platform.source("broken:main")}),
            "Refused",
            "component",
        ),
        (
            json!({"source": platform.source("absent:main")}),
            "Refused",
            "absent",
        ),
    ];
    for (number, (spec, ..)) in cases.iter().enumerate() {
        platform
            .create(&format!("case-{number}"), spec.clone())
            .await;
    }
    platform.create("app", json!({})).await;
    for (number, (_, reason, cause)) in cases.into_iter().enumerate() {
        let component = platform
            .wait_for(&format!("case-{number}"), reason, &[cause])
            .await;
        assert_eq!(component["status"]["state"], "Failed");
    }

    // Neither another namespace nor the pod's probes are within its reach.
    platform.home.tell("elsewhere", json!({"do": "ok"})).await;
    team.tell("object", json!({"do": "unready"})).await;
    team.wait_synced_by("object", &first_revision()).await;
    platform
        .components()
        .until("app", |component| {
            component["status"]["failingChecks"][0].is_string()
        })
        .await;
    assert_eq!(
        (
            host.probe("/readyz").await.status,
            platform.home.synced_by("elsewhere").await
        ),
        (200, None)
    );

    platform
        .components()
        .merge(
            "app",
            json!({"spec": {"secrets": {"token": {"name": "login", "key": "token"}}}}),
        )
        .await;
    platform
        .wait_for("app", "SecretMissing", &["spec.secrets.token", "label"])
        .await;
    let metadata = json!({"name": "login", "labels": {"davit.example/component-secret": "true"}});
    team.objects("v1", "secrets")
        .create(json!({"metadata": metadata, "stringData": {"token": "secret"}}))
        .await;
    platform.wait_for("app", "Serving", &[]).await;

    // What the platform takes away is gone at once.
    platform.configure(|tenant| tenant["grants"] = json!([]));
    platform
        .components()
        .until("app", |component| component["status"]["state"] == "Failed")
        .await;
}

#[tokio::test]
async fn the_oldest_components_keep_their_places() {
    let Some(platform) = Platform::new(|tenant| tenant["maxComponents"] = 1.into()).await else {
        return;
    };
    let _host = platform.host("one", &[]).await;
    platform.create("a", json!({})).await;
    platform.create("b", json!({})).await;
    platform
        .wait_for("b", "InvalidSpec", &["maxComponents"])
        .await;
    platform.wait_for("a", "Serving", &[]).await;
    platform.components().delete("a").await;
    platform.wait_for("b", "Serving", &[]).await;
}

#[tokio::test]
async fn a_pull_needs_a_labelled_secret_of_the_tenant_whatever_the_host_has_or_has_cached() {
    let Some(mut platform) = Platform::new(|_| ()).await else {
        return;
    };
    let manifest = platform
        .registry
        .push("team/app:main", &fs::read(guest("misbehave")).unwrap())
        .await;
    platform.home.put("htpasswd", HTPASSWD);
    let auth = json!({"htpasswd": {"realm": "tests", "path": platform.home.path("htpasswd")}});
    platform.registry.restart(auth, Value::Null).await;
    platform.configure(|_| ());
    let login = json!({"auths": {platform.registry.address.to_string(): {"auth": BASE64_STANDARD.encode(LOGIN)}}}).to_string();
    platform.home.put("config.json", &login);
    let source = platform.source(&format!("app@{manifest}"));
    let host = platform.host("one", &[]).await;
    let mut config: Value =
        serde_json::from_slice(&fs::read(platform.home.path("config.yaml")).unwrap()).unwrap();
    config["components"] =
        json!([{"name": "own", "source": source, "namespaces": [platform.team.namespace]}]);
    platform.home.put("config.yaml", config.to_string());
    host.wait_for_revision("own", &first_revision()).await;

    platform.create("app", json!({"source": source})).await;
    platform
        .wait_for("app", "Refused", &["refused access"])
        .await;
    let secrets = platform.team.objects("v1", "secrets");
    secrets.create(json!({"metadata": {"name": "login"}, "type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": login}})).await;
    platform
        .components()
        .merge("app", json!({"spec": {"pullSecrets": ["login"]}}))
        .await;
    platform
        .wait_for("app", "Refused", &["davit.example/component-secret=true"])
        .await;
    secrets
        .merge(
            "login",
            json!({"metadata": {"labels": {"davit.example/component-secret": "true"}}}),
        )
        .await;
    platform.wait_for("app", "Serving", &[]).await;
}

#[tokio::test]
async fn a_tenants_webhooks_see_only_its_namespace_and_go_with_it() {
    let Some(platform) = Platform::new(|_| ()).await else {
        return;
    };
    let _host = platform.host("one", &["--local-webhooks"]).await;
    platform
        .create("app", json!({"config": {"admission": true}}))
        .await;
    platform.wait_for("app", "Serving", &[]).await;
    let admin = platform.home.cluster.admin();
    let is_denied = async |namespace: &str| {
        let object = json!({"metadata": {"name": "tried", "labels": {"davit.example/admit": "true"}}, "data": {"admit": "deny"}});
        let path = format!("/api/v1/namespaces/{namespace}/configmaps?dryRun=All");
        let answer = admin
            .json::<Value>(http::Method::POST, &path, Some(&object))
            .await;
        answer.map(|_| false).or_else(|error| {
            error
                .to_string()
                .contains("told to deny")
                .then_some(true)
                .ok_or(error)
        })
    };
    eventually("a denial", async || {
        is_denied(&platform.team.namespace).await == Ok(true)
    })
    .await;
    assert_eq!(is_denied(&platform.home.namespace).await, Ok(false));
    platform.components().delete("app").await;
    eventually("the webhook to go", async || {
        is_denied(&platform.team.namespace).await == Ok(false)
    })
    .await;
}
