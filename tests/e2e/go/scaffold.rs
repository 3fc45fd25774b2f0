//! A project from the real kubebuilder, with only its bodies filled in.

use http::Method;
use serde_json::json;

use super::Operator;
use crate::{
    support::{OwnCluster, Scenario, eventually},
    webhooks::send,
};

#[tokio::test]
async fn a_scaffolded_operator_reconciles_defaults_denies_and_converts() {
    let (Some(shop), Some(own)) = (Operator::built("shop"), OwnCluster::start().await) else {
        return;
    };
    assert!(shop.file(".wasm").metadata().unwrap().len() <= 45 << 20);
    let scenario = Scenario::with_generated_rbac_on(own.cluster()).await;
    let host = scenario.host(
        &[shop.component()],
        ["--local-webhooks".into()].into_iter().chain(shop.cache()),
    );
    host.ready().await;

    let (client, path) = (
        own.cluster().client(),
        format!(
            "/apis/shop.example.com/v1/namespaces/{}/orders",
            scenario.namespace
        ),
    );
    let order = |version, name, spec| json!({"apiVersion": format!("shop.example.com/{version}"), "kind": "Order", "metadata": {"name": name}, "spec": spec});
    let denial = eventually("a denial", async || {
        let reply = send(
            &client,
            Method::POST,
            &format!("{path}?dryRun=All"),
            &order("v1", "a", json!({"foo": "moon"})),
        )
        .await;
        if reply.status == 403 {
            Ok(reply)
        } else {
            Err(reply)
        }
    })
    .await;
    assert!(
        denial.body.contains("the moon is not for sale"),
        "{denial:?}"
    );
    assert!(
        denial.headers["warning"]
            .to_str()
            .unwrap()
            .contains("try apples")
    );

    let (v1, v2) = (
        scenario.objects("shop.example.com/v1", "orders"),
        scenario.objects("shop.example.com/v2", "orders"),
    );
    assert_eq!(
        v1.create(order("v1", "plain", json!({}))).await["spec"]["foo"],
        "apples"
    );
    v2.until("plain", |order| order["spec"]["foo"] == "v2:apples")
        .await;
    v2.create(order("v2", "new", json!({"foo": "v2:pears"})))
        .await;
    let packed = v1
        .until("new", |order| {
            order["metadata"]["annotations"]["packed"] == "yes"
        })
        .await;
    assert_eq!(packed["spec"]["foo"], "pears");

    let cache = shop.file("-cache");
    let diff = scenario
        .diff(
            own.cluster().kubeconfig(),
            &["--cache-dir", cache.to_str().unwrap()],
        )
        .await;
    assert_eq!(diff.code, Some(0), "{diff:#?}");
    assert_eq!(host.metric("davit_compiles_total", &[]).await, Some(0.0));
}
