//! The throwaway control plane.

use std::time::{Duration, Instant};

use davit_cluster::{Client, ClientOptions, LocalCluster};
use davit_core::{guest::imports::ApiError, metrics::Metrics};
use http::Method;
use serde_json::{Value, json};

use crate::support::{Cluster, OwnCluster, config_from, eventually, rule};

fn client(config: kube::Config) -> Client {
    Client::new(config, ClientOptions::default(), &Metrics::default()).unwrap()
}

#[tokio::test]
async fn a_dropped_cluster_is_gone_at_once_and_its_clients_say_where_it_was() {
    let Some(_installed) = Cluster::shared() else {
        return;
    };
    let cluster = LocalCluster::start().await.unwrap();
    let (url, folder) = (
        cluster.url().to_owned(),
        cluster.kubeconfig().parent().unwrap().to_owned(),
    );
    let client = client(config_from(cluster.kubeconfig()));
    client
        .get::<Value>("/api/v1/namespaces/default")
        .await
        .unwrap();

    let started = Instant::now();
    drop(cluster);
    assert!(started.elapsed() < Duration::from_secs(5));
    assert!(!folder.exists());
    let error = client.get::<Value>("/version").await.unwrap_err();
    assert_eq!(error.reason, ApiError::UNREACHABLE);
    assert!(
        error.message.contains(&url) && error.message.contains("Connection refused"),
        "{error}"
    );
}

#[tokio::test]
async fn a_restarted_api_server_keeps_its_address_its_objects_and_its_tokens() {
    let Some(own) = OwnCluster::start().await else {
        return;
    };
    let user = own.cluster().user(&[rule("", "configmaps", "get")]).await;
    let path = "/api/v1/namespaces/default/configmaps";
    let created = own
        .cluster()
        .create(path, json!({"metadata": {"name": "kept"}}))
        .await;
    let (client, admin) = (
        client(config_from(user.kubeconfig())),
        own.cluster().admin(),
    );

    let outage = eventually("an outage", async || {
        admin
            .json::<Value>(Method::POST, path, Some(&json!({})))
            .await
            .is_err_and(|error| error.reason == ApiError::UNREACHABLE)
    });
    tokio::join!(own.restart_api_server(), outage);
    assert_eq!(
        client.get::<Value>(&format!("{path}/kept")).await.unwrap(),
        created
    );
}

#[tokio::test]
async fn only_known_tokens_pass_and_only_as_far_as_rbac_allows() {
    let Some(cluster) = Cluster::shared() else {
        return;
    };
    let user = cluster.user(&[]).await;
    let review = json!({"spec": {"token": user.token()}});
    let review = cluster
        .create("/apis/authentication.k8s.io/v1/tokenreviews", review)
        .await;
    assert_eq!(review["status"]["user"]["username"], user.username());

    let mut config = config_from(user.kubeconfig());
    assert!(config.root_cert.is_some() && !config.accept_invalid_certs);
    assert_eq!(
        client(config.clone())
            .get::<Value>("/api/v1/secrets")
            .await
            .unwrap_err()
            .code,
        403
    );
    config.auth_info.token = Some("unknown".into());
    assert_eq!(
        client(config)
            .get::<Value>("/api/v1/secrets")
            .await
            .unwrap_err()
            .code,
        401
    );
}

#[tokio::test]
async fn the_garbage_collector_removes_what_a_deleted_object_owned() {
    let Some(cluster) = Cluster::shared().and_then(Cluster::with_garbage_collector) else {
        return;
    };
    let (admin, path) = (
        cluster.admin(),
        format!(
            "/api/v1/namespaces/{}/configmaps",
            cluster.namespace().await
        ),
    );
    let owner = cluster
        .create(&path, json!({"metadata": {"name": "owner"}}))
        .await;
    let reference = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "name": "owner",
        "uid": owner["metadata"]["uid"],
    });
    cluster
        .create(
            &path,
            json!({"metadata": {"name": "child", "ownerReferences": [reference]}}),
        )
        .await;
    admin
        .json::<Value>(Method::DELETE, &format!("{path}/owner"), None::<&()>)
        .await
        .unwrap();
    let child = format!("{path}/child");
    eventually("the child to go", async || {
        admin
            .get::<Value>(&child)
            .await
            .is_err_and(|error| error.is_not_found())
    })
    .await;
}
