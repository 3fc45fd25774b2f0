//! The embedder's protobuf client, against a real API server.

use davit_host::{
    Builder,
    core::ApiError,
    protobuf::{
        Event,
        k8s_pb::{
            api::core::v1::{ConfigMap, Namespace, Secret},
            apimachinery::pkg::apis::meta::v1::ObjectMeta,
        },
    },
};
use futures::{StreamExt, TryStreamExt};
use kube::api::{DeleteParams, ListParams, Preconditions, WatchParams};
use serde_json::{Value, json};

use crate::{
    builder::{context, options},
    support::{PATIENCE, Scenario, rule},
};

fn config_map(name: &str, value: &str) -> ConfigMap {
    ConfigMap {
        metadata: Some(ObjectMeta {
            name: Some(name.into()),
            ..ObjectMeta::default()
        }),
        data: [("key".into(), value.into())].into(),
        ..ConfigMap::default()
    }
}

fn cause<T: std::fmt::Debug>(result: Result<T, ApiError>) -> (u16, String) {
    result
        .map_err(|error| (error.code, error.reason))
        .unwrap_err()
}

#[tokio::test]
async fn objects_are_created_listed_watched_updated_and_deleted_and_errors_are_decoded() {
    let rules = [
        rule("", "configmaps", "get list watch create update delete"),
        rule("", "namespaces", "get"),
    ];
    let Some(scenario) = Scenario::new(&rules).await else {
        return;
    };
    let (cx, _run) = context(Builder::new(options(&scenario, false))).await;
    let api = cx.protobuf_api::<ConfigMap>(&scenario.namespace).unwrap();
    let (one, two) = (
        api.create(&config_map("one", "é")).await.unwrap(),
        api.create(&config_map("two", "")).await.unwrap(),
    );
    assert_eq!(api.get("one").await.unwrap(), one);
    assert_eq!(
        scenario.objects("v1", "configmaps").get("one").await["data"],
        json!({"key": "é"})
    );
    let first = api.list(&ListParams::default().limit(1)).await.unwrap();
    let second = api
        .list(&ListParams::default().continue_token(first.metadata.r#continue()))
        .await
        .unwrap();
    assert_eq!([first.items, second.items], [[one.clone()], [two]]);

    let events = api
        .watch(&WatchParams::default(), first.metadata.resource_version())
        .await
        .unwrap();
    // Larger than a frame of HTTP/2.
    let large = ConfigMap {
        data: config_map("", &"x".repeat(500_000)).data,
        ..one.clone()
    };
    let (updated, three) = (
        api.update(&large).await.unwrap(),
        api.create(&config_map("three", "")).await.unwrap(),
    );
    let stale = Preconditions {
        uid: Some("other".into()),
        resource_version: None,
    };
    assert_eq!(
        cause(
            api.delete("three", &DeleteParams::default().preconditions(stale))
                .await
        )
        .0,
        409
    );
    api.delete("three", &DeleteParams::default()).await.unwrap();
    let changes =
        events.try_filter(|event| std::future::ready(!matches!(event, Event::Bookmark(_))));
    let changes: Vec<_> = tokio::time::timeout(PATIENCE, changes.take(3).try_collect())
        .await
        .unwrap()
        .unwrap();
    assert!(changes[..2] == [Event::Modified(updated), Event::Added(three.clone())]);
    assert!(matches!(&changes[2], Event::Deleted(last) if last.data == three.data));

    assert_eq!(cause(api.get("three").await), (404, "NotFound".into()));
    assert_eq!(cause(api.update(&one).await), (409, "Conflict".into()));
    assert_eq!(
        cause(api.create(&config_map("one", "")).await),
        (409, "AlreadyExists".into())
    );
    assert_eq!(
        cause(api.delete("", &DeleteParams::default()).await),
        (0, ApiError::INVALID_ARGUMENT.into())
    );
    assert_eq!(
        cause(
            cx.protobuf_api::<Secret>("")
                .unwrap()
                .list(&ListParams::default())
                .await
        ),
        (403, "Forbidden".into())
    );
    assert_eq!(
        cause(cx.protobuf_api::<ConfigMap>("").unwrap().get("one").await),
        (0, ApiError::INVALID_ARGUMENT.into())
    );
    let invalid = api.create(&config_map("Not a name", "")).await.unwrap_err();
    let status: Value = serde_json::from_slice(&invalid.status.unwrap()).unwrap();
    assert_eq!(
        (invalid.code, &status["details"]["causes"][0]["field"]),
        (422, &json!("metadata.name"))
    );
    let namespaces = cx.protobuf_api::<Namespace>(&scenario.namespace).unwrap();
    assert_eq!(
        namespaces
            .get("default")
            .await
            .unwrap()
            .status
            .unwrap()
            .phase(),
        "Active"
    );
}

#[tokio::test]
async fn a_watch_from_an_expired_version_ends_with_410_and_a_standby_does_not_write() {
    let Some(own) = crate::support::OwnCluster::start().await else {
        return;
    };
    // Without access to Leases, it never leads.
    let scenario = Scenario::on(own.cluster(), &[rule("", "configmaps", "watch create")]).await;
    own.restart_api_server().await;
    let (cx, _run) = context(Builder::new(options(&scenario, true))).await;
    let api = cx.protobuf_api::<ConfigMap>(&scenario.namespace).unwrap();
    let mut events = api.watch(&WatchParams::default(), "1").await.unwrap();
    assert_eq!(cause(events.next().await.unwrap()), (410, "Expired".into()));
    assert!(events.next().await.is_none());
    assert_eq!(
        cause(api.create(&config_map("one", "")).await),
        (0, ApiError::INTERRUPTED.into())
    );
}
