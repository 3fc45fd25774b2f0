//! The replicator at scale.

use std::time::{Duration, Instant};

use davit_testkit::apply_yaml;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};
use kube::api::{Api, ListParams, ObjectMeta, PostParams};

use super::{own_cluster, read, settle, writes};
use crate::support::{Host, Proxy, apply_generated_rbac, args, eventually, guest};

#[tokio::test]
async fn one_source_reaches_a_hundred_later_namespaces_with_one_write_each() -> anyhow::Result<()> {
    let Some(bed) = own_cluster().await else {
        return Ok(());
    };
    let targets: Vec<_> = (0..100).map(|number| format!("later-{number}")).collect();
    let source =
        read("guests/replicator/samples/source.yaml").replace("team-a,team-b", &targets.join(","));
    apply_yaml(&bed.client(), &source).await?;
    apply_generated_rbac(
        bed.cluster().kubeconfig(),
        &args!["--component", guest("replicator")],
    );
    let proxy = Proxy::start(&bed.kubeconfig_for("default", "davit").await?).await;
    let start = || {
        Host::spawn(args![
            "--kubeconfig",
            proxy.kubeconfig(),
            "--component",
            guest("replicator")
        ])
    };
    let host = start();
    host.ready().await;
    settle(&host, 1.0).await;

    for name in &targets {
        let metadata = ObjectMeta {
            name: Some(name.clone()),
            ..Default::default()
        };
        Api::all(bed.client())
            .create(
                &PostParams::default(),
                &Namespace {
                    metadata,
                    ..Default::default()
                },
            )
            .await?;
    }
    let (last_made, all) = (Instant::now(), Api::<ConfigMap>::all(bed.client()));
    let copies = eventually("100 copies", async || {
        let named = all
            .list(&ListParams::default().fields("metadata.name=shared"))
            .await
            .unwrap()
            .items;
        (named.len() == 101).then_some(named)
    })
    .await;
    let took = last_made.elapsed();
    eprintln!("the last copy came {took:?} after the last namespace");
    assert!(took < Duration::from_secs(20), "{took:?}");
    assert!(
        copies
            .iter()
            .all(|copy| copy.data.as_ref().unwrap()["greeting"] == "hello")
    );

    // Each copy is synced too, and a new host syncs them all again.
    settle(&host, 101.0).await;
    assert!(host.stop().await.success());
    let (host, objects) = (
        start(),
        all.list_metadata(&ListParams::default()).await?.items.len(),
    );
    settle(&host, objects as f64).await;
    let writes = writes(&proxy);
    assert_eq!(
        (
            writes.len(),
            writes
                .iter()
                .filter(|request| request.is("create", "configmaps"))
                .count()
        ),
        (100, 100)
    );

    // A Secret waits for its namespace too.
    let secret = "{apiVersion: v1, kind: Secret, metadata: {name: key, annotations: \
        {davit.example/replicate-to: last}}}";
    apply_yaml(&bed.client(), secret).await?;
    settle(&host, objects as f64 + 1.0).await;
    apply_yaml(
        &bed.client(),
        "{apiVersion: v1, kind: Namespace, metadata: {name: last}}",
    )
    .await?;
    eventually("its copy", async || {
        Api::<Secret>::namespaced(bed.client(), "last")
            .get_opt("key")
            .await
            .unwrap()
    })
    .await;
    Ok(())
}
