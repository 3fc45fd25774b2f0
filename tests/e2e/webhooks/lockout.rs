//! Webhooks that are down, or on their way down, block no more than they must.

use http::Method;
use serde_json::{Value, json};

use super::{Rig, assert_refused, order, traffic::Traffic, wait_for_check};
use crate::support::{Host, OwnCluster, args, eventually, wat_guests::WatGuest};

#[tokio::test]
async fn a_rolling_update_fails_no_request() {
    let Some(rig) = Rig::new().await else { return };
    let component = rig.misbehave(json!({}));
    let old = rig.replicas(component.clone(), &[]).await;
    let traffic = Traffic::start(&rig).await;
    let mut new = Vec::new();
    for (old, name) in old.iter().zip(["c", "d"]) {
        new.push(
            rig.admitting(name, std::slice::from_ref(&component), &["--leader-elect"])
                .await,
        );
        assert!(old.stop().await.success());
    }
    traffic.finish().await;
}

#[tokio::test]
async fn the_hosts_own_objects_pass_while_it_is_down_and_unregistering_frees_the_rest() {
    let Some(rig) = Rig::new().await else { return };
    let host = rig
        .admitting("a", &[rig.misbehave(json!({}))], &["--leader-elect"])
        .await;
    let objects = rig.scenario.objects("v1", "configmaps");
    objects.until("davit-rollouts", Value::is_object).await;
    drop(host);

    assert_refused(&rig.dry_run(json!({})).await, 500, "failed calling webhook");
    objects
        .merge("davit-rollouts", order("davit-rollouts", json!({})))
        .await;

    let done = rig.command("unregister", [""; 0]).success();
    assert_eq!(done.matches("deleted").count(), 3, "{done}");
    eventually("requests to pass", async || {
        rig.dry_run(json!({"admit": "deny"})).await.status == 201
    })
    .await;
    assert!(
        rig.command("unregister", [""; 0])
            .success()
            .contains("nothing is registered")
    );
}

#[tokio::test]
async fn a_component_that_waits_takes_no_webhook_down_and_a_removed_one_is_unregistered() {
    let Some(rig) = Rig::new().await else { return };
    rig.scenario.put(
        "waiting.wasm",
        WatGuest::watching("absent.example", "Ghost", "ghosts").build(),
    );
    let waiting = rig.scenario.component("waiting");
    let host = rig
        .admitting("a", &[rig.misbehave(json!({})), waiting.clone()], &[])
        .await;
    assert_ne!(host.probe("/readyz/waiting").await.status, 200);

    rig.scenario.configure(&[waiting]);
    for type_ in ["mutating", "validating"] {
        eventually("the registration to go", async || {
            rig.configuration(type_).await.is_null()
        })
        .await;
    }
    assert_eq!(rig.dry_run(json!({"admit": "deny"})).await.status, 201);
}

#[tokio::test]
async fn registrations_are_repaired_and_webhooks_outlast_a_restart_of_the_api_server() {
    let Some(own) = OwnCluster::start().await else {
        return;
    };
    let rig = Rig::on(own.cluster()).await;
    let host = rig.admitting("a", &[rig.misbehave(json!({}))], &[]).await;
    own.restart_api_server().await;

    let name = rig.configuration("validating").await["metadata"]["name"].take();
    let path = format!(
        "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/{}",
        name.as_str().unwrap()
    );
    assert_eq!(
        rig.send(Method::DELETE, &path, &json!({})).await.status,
        200
    );
    eventually("the registration to be back", async || {
        rig.configuration("validating").await.is_object()
    })
    .await;
    eventually("a denial", async || {
        rig.dry_run(json!({"admit": "deny"})).await.status == 403
    })
    .await;
    wait_for_check(&host, "misbehave").await;
}

#[tokio::test]
async fn a_pod_that_can_answer_no_webhook_stays_out_of_the_service() {
    let Some(rig) = Rig::new().await else { return };
    let host = rig.admitting("a", &[rig.misbehave(json!({}))], &[]).await;
    let mut component = rig.misbehave(json!({}));
    component["grants"] = json!([]);
    rig.scenario.configure(&[component]);
    eventually("the pod to turn unready", async || {
        host.probe("/readyz/webhook-server")
            .await
            .body
            .contains("no revision of misbehave can answer")
    })
    .await;
}

#[tokio::test]
async fn a_new_replica_that_lacks_a_registered_webhook_admits_nothing_unchecked() {
    let Some(rig) = Rig::new().await else { return };
    let flags = ["--leader-elect"];
    let leader = rig
        .admitting("a", &[rig.misbehave(json!({}))], &flags)
        .await;
    rig.scenario.put("empty.yaml", "components: []");
    let own = args![
        "--config",
        rig.scenario.path("empty.yaml"),
        "--namespace",
        rig.scenario.namespace,
        "--kubeconfig",
        rig.scenario.user.kubeconfig(),
        flags[0]
    ];
    let empty = Host::spawn(own.into_iter().chain(rig.flags()));
    empty
        .wait_for_log(&["WARN", "/validate/misbehave/obey is registered"])
        .await;
    rig.service.add(&empty).await;
    rig.service.wait_for(&empty).await;
    rig.service.remove(&leader).await;
    eventually("the failure policy to decide", async || {
        let reply = rig.dry_run(json!({"admit": "deny"})).await;
        assert_ne!(reply.status, 201);
        if reply.body.contains("unable to handle the request") {
            Ok(())
        } else {
            Err(reply)
        }
    })
    .await;
}
