//! Webhooks through the host's library, the test kit, and the Python SDK.

use davit_core::{ResourceType, task};
use davit_host::{
    prelude::*,
    webhook::{
        AdmissionOperation, AdmissionRequest, Verdict, WebhookDeclaration, WebhookOptions,
        WebhookRule, WebhookType,
    },
};
use davit_testkit::HostOptions;
use http::Method;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::{Rig, assert_refused, send, wait_for_check};
use crate::{
    controllers::own_cluster,
    manager::on_loopback,
    python::is_built,
    support::{OwnCluster, args, binary, eventually, guest},
};

#[tokio::test]
async fn an_embedders_webhook_answers_until_its_start_function_has_returned() {
    let Some(own) = OwnCluster::start().await else {
        return;
    };
    let mut options = Options::default();
    (options.manager, options.webhooks) = (on_loopback(), Some(WebhookOptions::local()));
    options.connect.kubeconfig = Some(own.cluster().kubeconfig().into());
    let rule = WebhookRule::new(
        ResourceType::namespaced("v1", "Secret", "secrets"),
        &[AdmissionOperation::Create],
    );
    let declaration = WebhookDeclaration::new("closed", WebhookType::Validating, vec![rule]);
    let deny =
        async |request: AdmissionRequest| Ok(Verdict::deny(format!("no {}", request.name())));
    let host = Builder::new(options)
        .admission_webhook(declaration, deny)
        .build()
        .await
        .unwrap();

    let (manager, (stopping, is_stopping), (release, released)) = (
        host.manager().clone(),
        oneshot::channel(),
        oneshot::channel::<()>(),
    );
    let run = task::spawn(host.run(async |cx: StartContext| {
        cx.stopping().await;
        stopping.send(()).ok();
        Ok(released.await?)
    }));
    let (client, secret) = (
        own.cluster().client(),
        json!({"metadata": {"name": "entry"}}),
    );
    let create = async || {
        send(
            &client,
            Method::POST,
            "/api/v1/namespaces/default/secrets?dryRun=All",
            &secret,
        )
        .await
    };
    eventually("a denial", async || create().await.status == 403).await;
    manager.stop();
    is_stopping.await.unwrap();
    assert_refused(&create().await, 403, "no entry");
    release.send(()).unwrap();
    run.await.unwrap().unwrap();
    assert_refused(&create().await, 500, "failed calling webhook");
}

#[tokio::test]
async fn the_test_kit_serves_webhooks_and_applies_crds() {
    let Some(mut bed) = own_cluster().await else {
        return;
    };
    let config = tempfile::NamedTempFile::new().unwrap();
    let component = json!({"source": guest("webapp"), "config": {"webhooks": true}});
    std::fs::write(&config, json!({"components": [component]}).to_string()).unwrap();
    let mut options = HostOptions::default();
    options.program = Some(binary("host"));
    options.args = args!["--local-webhooks", "--config", config.path()].into();
    bed.run_with(options).await.unwrap();

    // A test must not have to wait for anything once the host is ready.
    let app = json!({"apiVersion": "davit.example/v2", "kind": "WebApp", "metadata": {"name": "a"}, "spec": {"container": {"image": "a b"}}});
    let reply = send(
        &bed.client(),
        Method::POST,
        "/apis/davit.example/v2/namespaces/default/webapps",
        &app,
    )
    .await;
    assert_refused(&reply, 422, "has white space");
}

#[tokio::test]
async fn a_python_guest_defaults_and_validates() {
    let Some(rig) = Rig::new().await.filter(|_| is_built("expirer")) else {
        return;
    };
    let mut component = rig.scenario.component("expirer");
    component["config"] = json!({"webhooks": true});
    let host = rig.pod("a", &[component], &[]).await;
    wait_for_check(&host, "expirer").await;
    let create = async |annotation: &str, value: &str| {
        let object = json!({"metadata": {"name": "a", "annotations": {annotation: value}}});
        rig.send(Method::POST, &(rig.config_maps() + "?dryRun=All"), &object)
            .await
    };
    eventually("a lifetime to become a time", async || {
        let reply = create("davit.example/expires-in-seconds", "60").await;
        if reply.body.contains("davit.example/expires-at") {
            Ok(())
        } else {
            Err(reply)
        }
    })
    .await;
    eventually("a field error", async || {
        let reply = create("davit.example/expires-at", "next Tuesday").await;
        if reply.status == 422 && reply.body.contains("write a time with its zone") {
            Ok(())
        } else {
            Err(reply)
        }
    })
    .await;
}

#[tokio::test]
async fn a_python_guest_with_no_controller_converts_and_a_diff_finds_what_its_conversion_loses() {
    let Some(own) = OwnCluster::start().await.filter(|_| is_built("lamps")) else {
        return;
    };
    let rig = Rig::on(own.cluster()).await;
    let host = rig
        .pod("a", &[json!({"source": guest("lamps")})], &["--apply-crds"])
        .await;
    wait_for_check(&host, "lamps").await;
    let lamps = |version| {
        format!(
            "/apis/a.example/{version}/namespaces/{}/lamps",
            rig.scenario.namespace
        )
    };
    let lamp = json!({"apiVersion": "a.example/v2", "kind": "Lamp", "metadata": {"name": "desk"}, "spec": {"v2": 40, "colour": "red"}});
    eventually("a Lamp to be created", async || {
        let reply = rig.send(Method::POST, &lamps("v2"), &lamp).await;
        if reply.status == 201 {
            Ok(())
        } else {
            Err(reply)
        }
    })
    .await;
    let converted: Value = own
        .cluster()
        .admin()
        .get(&(lamps("v3") + "/desk"))
        .await
        .unwrap();
    assert_eq!(converted["spec"], json!({"v3": 40, "colour": "red"}));
    assert_eq!(
        rig.scenario
            .diff(own.cluster().kubeconfig(), &[])
            .await
            .code,
        Some(0)
    );

    rig.scenario.put(
        "lossy.yaml",
        json!({"components": [{"source": guest("lamps"), "config": {"loses": "colour"}}]})
            .to_string(),
    );
    let diff = rig.command("diff", args!["--config", rig.scenario.path("lossy.yaml")]);
    assert!(
        diff.code == Some(2) && diff.stdout.contains(".spec.colour is lost or changed"),
        "{diff:#?}"
    );
}
