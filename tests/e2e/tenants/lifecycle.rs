//! A Component from its creation to its deletion.

use serde_json::{Value, json};

use super::{Platform, argo_cd_health};
use crate::{
    rollback::{first_revision, tagged},
    sharding::TIMINGS,
    support::{Format, Signer, another_build, eventually, guest, program},
};

impl Platform {
    async fn push(&self, tag: &str) -> String {
        self.registry
            .push("team/app:main", &another_build("misbehave", tag))
            .await;
        tagged(tag)
    }

    async fn annotate(&self, annotation: &str, digest: &str) {
        let annotations = json!({format!("davit.example/{annotation}"): digest});
        self.components()
            .merge("app", json!({"metadata": {"annotations": annotations}}))
            .await;
    }

    async fn wait_for_status(&self, wanted: impl Fn(&Value) -> bool) -> Value {
        self.components()
            .until("app", |component| wanted(&component["status"]))
            .await
    }
}

#[tokio::test]
async fn a_component_is_added_edited_paused_and_removed_beside_the_hosts_own() {
    let (Some(platform), Some(_)) = (Platform::new(|_| ()).await, program("lua5.1")) else {
        return;
    };
    let (team, components) = (&platform.team, platform.components());
    assert_eq!(
        argo_cd_health(&platform.create("app", json!({})).await),
        "Progressing"
    );
    let own = format!("own={}", guest("stepper").display());
    let host = platform
        .host("one", &["--component", &own, "--probation=0s"])
        .await;
    let ready = platform.wait_for("app", "Serving", &[]).await;
    assert_eq!(
        ready["status"]["rights"]["requested"],
        json!([r#"{"resource":"configmaps","verbs":["list","watch","patch","delete"]}"#])
    );
    assert_eq!(
        team.event("Started").await["involvedObject"]["uid"],
        ready["metadata"]["uid"]
    );
    team.tell("object", json!({"do": "fail"})).await;
    platform
        .wait_for_status(|status| status["failingKeys"] == 1)
        .await;

    platform
        .registry
        .push("team/app:next", &another_build("misbehave", "good"))
        .await;
    components
        .merge(
            "app",
            json!({"spec": {"source": platform.source("app:next"), "paused": true}}),
        )
        .await;
    let paused = platform
        .wait_for_status(|status| {
            status["state"] == "Paused" && status["revision"] == tagged("good")
        })
        .await;
    assert_eq!(argo_cd_health(&paused), "Suspended");
    team.tell("object", json!({"do": "ok"})).await;
    components
        .merge("app", json!({"spec": {"paused": null}}))
        .await;
    team.wait_synced_by("object", &tagged("good")).await;

    // A refused edit leaves what runs alone.
    components
        .merge("app", json!({"spec": {"probation": "soon"}}))
        .await;
    let refused = platform
        .wait_for("app", "InvalidSpec", &["spec.probation"])
        .await;
    assert_eq!(refused["status"]["conditions"][1]["status"], "True");
    team.tell("later", json!({"do": "ok"})).await;
    team.wait_synced_by("later", &tagged("good")).await;

    components.delete("app").await;
    eventually("only the host's own to be left", async || {
        host.status().await["components"].as_array().unwrap().len() == 1
    })
    .await;
    assert_eq!(host.component("own").await["state"], "running");
}

#[tokio::test]
async fn annotations_decide_on_all_replicas_and_one_status_sums_them_up() {
    let Some(platform) = Platform::new(|_| ()).await else {
        return;
    };
    let (team, flags) = (
        &platform.team,
        [&TIMINGS[..], &["--sharding", "--shadow", "--probation=1s"]].concat(),
    );
    let hosts = [
        platform.host("one", &flags).await,
        platform.host("two", &flags).await,
    ];
    let name = format!("{}.app", team.namespace);
    platform.create("app", json!({"shards": 2})).await;
    for host in &hosts {
        eventually("a shard each", async || {
            host.status().await["components"][0]["shards"]["held"] == 1
        })
        .await;
    }
    for number in 0..24 {
        team.tell(&format!("key-{number}"), json!({"do": "fail"}))
            .await;
    }
    let counted = platform
        .wait_for_status(|status| status["failingKeys"] == 24)
        .await;
    assert_eq!(
        counted["status"]["failingKeysByReplica"]
            .as_object()
            .unwrap()
            .len(),
        1
    );
    // Syncs go on failing on both replicas, and that is no news.
    for host in &hosts {
        let errors = async || {
            host.metric("controller_runtime_reconcile_errors_total", &[])
                .await
                .unwrap()
        };
        let before = errors().await;
        eventually("more failures", async || errors().await > before).await;
    }
    assert_eq!(platform.components().get("app").await, counted);
    for number in 0..24 {
        team.tell(&format!("key-{number}"), json!({"do": "noop"}))
            .await;
    }
    platform
        .wait_for_status(|status| status["failingKeys"] == 0)
        .await;

    team.tell("doomed", json!({"do": "delete", "only": tagged("wrong")}))
        .await;
    team.wait_synced_by("doomed", &first_revision()).await;
    let wrong = platform.push("wrong").await;
    assert_eq!(
        platform
            .wait_for("app", "Held", &["davit.example/approve"])
            .await["status"]["held"]["revision"],
        wrong
    );
    platform.annotate("approve", &wrong).await;
    platform
        .wait_for_status(|status| status["revision"] == wrong && status["probation"] == false)
        .await;
    team.objects("v1", "configmaps")
        .until("doomed", Value::is_null)
        .await;

    platform.annotate("rollback", &wrong).await;
    assert_eq!(
        platform.wait_for("app", "RolledBack", &[]).await["status"]["lastRollback"]["revision"],
        wrong
    );
    for host in &hosts {
        host.wait_for_revision(&name, &first_revision()).await;
    }

    // New pods know of the rollback, and the annotations, which are still there, do nothing more.
    for host in hosts {
        assert!(host.stop().await.success());
    }
    let host = platform.host("three", &flags).await;
    team.tell("afterwards", json!({"do": "ok"})).await;
    team.wait_synced_by("afterwards", &first_revision()).await;
    assert_eq!(
        host.logged(&["davit.example/approve"])
            .iter()
            .filter(|line| line["annotation"].is_string())
            .count(),
        0
    );

    platform.components().delete("app").await;
    let records = format!("davit-rollouts.tenant.{}", team.namespace);
    platform
        .home
        .objects("v1", "configmaps")
        .until(&records, |map| {
            map.is_object() && map["data"].as_object().is_none_or(|data| data.is_empty())
        })
        .await;
}

#[tokio::test]
async fn code_without_a_trusted_signature_is_neither_called_ready_nor_rolled_back_to() {
    let (Some(old), Some(new)) = (Signer::new(), Signer::new()) else {
        return;
    };
    let trust = |signers: &[&Signer]| json!({"keys": Vec::from_iter(signers.iter().map(|signer| signer.public_key()))});
    let Some(platform) = Platform::new(|tenant| tenant["verify"] = trust(&[&old, &new])).await
    else {
        return;
    };
    let ship = async |tag, signer: &Signer| {
        let manifest = platform
            .registry
            .push("team/app:main", &another_build("misbehave", tag))
            .await;
        signer.sign(
            &format!("{}/team/app@{manifest}", platform.registry.address),
            Format::Bundle,
        );
        platform
            .wait_for_status(|status| {
                status["revision"] == tagged(tag) && status["state"] == "Running"
            })
            .await;
    };
    let host = platform.host("one", &["--probation=0s"]).await;
    platform.create("app", json!({})).await;
    ship("first", &old).await;
    ship("good", &new).await;
    platform.push("wrong").await;
    platform.wait_for("app", "Refused", &["not signed"]).await;

    assert!(host.stop().await.success());
    platform.configure(|tenant| tenant["verify"] = trust(&[&new]));
    platform
        .components()
        .merge("app", json!({"spec": {"logLevel": "debug"}}))
        .await;
    platform.create("other", json!({})).await;
    let _host = platform.host("one", &["--probation=0s"]).await;
    assert_eq!(
        platform.wait_for("other", "Refused", &["not signed"]).await["status"]["state"],
        "Failed"
    );
    platform.wait_for("app", "Refused", &["not signed"]).await;
    platform.team.tell("object", json!({"do": "ok"})).await;
    platform
        .team
        .wait_synced_by("object", &tagged("good"))
        .await;

    platform.annotate("rollback", &tagged("good")).await;
    let answered = platform
        .wait_for_status(|status| status["requests"]["davit.example/rollback"]["done"] == true)
        .await;
    assert!(
        answered["status"]["requests"]
            .to_string()
            .contains("nothing was rolled back"),
        "{answered}"
    );
    assert_eq!(answered["status"]["revision"], tagged("good"));
}
