//! The replicator at scale.

use std::time::{Duration, Instant};

use davit_testkit::apply_yaml;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use kube::api::{Api, ListParams, ObjectMeta, PostParams};

use super::{own_cluster, read, settle, writes};
use crate::support::{Host, Proxy, args, eventually, guest};

const RBAC: &str = r#"
{apiVersion: v1, kind: ServiceAccount, metadata: {name: replicator}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: replicator}
rules:
  - {apiGroups: [""], resources: [configmaps, secrets, namespaces], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps, secrets], verbs: [create, update, delete]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: replicator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: replicator}
subjects: [{kind: ServiceAccount, namespace: default, name: replicator}]
"#;

#[tokio::test]
async fn one_source_reaches_a_hundred_later_namespaces_with_one_write_each() -> anyhow::Result<()> {
    let Some(bed) = own_cluster().await else { return Ok(()) };
    let targets: Vec<_> = (0..100).map(|number| format!("later-{number}")).collect();
    let source = read("guests/replicator/samples/source.yaml").replace("team-a,team-b", &targets.join(","));
    apply_yaml(&bed.client(), &format!("{RBAC}---\n{source}")).await?;
    let proxy = Proxy::start(&bed.kubeconfig_for("default", "replicator").await?).await;
    let start = || Host::spawn(args!["--kubeconfig", proxy.kubeconfig(), "--component", guest("replicator")]);
    let host = start();
    host.ready().await;
    settle(&host, 1.0).await;

    for name in &targets {
        let metadata = ObjectMeta { name: Some(name.clone()), ..Default::default() };
        Api::all(bed.client()).create(&PostParams::default(), &Namespace { metadata, ..Default::default() }).await?;
    }
    let (last_made, all) = (Instant::now(), Api::<ConfigMap>::all(bed.client()));
    let copies = eventually("100 copies", async || {
        let named = all.list(&ListParams::default().fields("metadata.name=shared")).await.unwrap().items;
        (named.len() == 101).then_some(named)
    })
    .await;
    let took = last_made.elapsed();
    eprintln!("the last copy came {took:?} after the last namespace");
    assert!(took < Duration::from_secs(20), "{took:?}");
    assert!(copies.iter().all(|it| it.data.as_ref().unwrap()["greeting"] == "hello"));

    // Each copy is synced too, and a new host syncs them all again.
    settle(&host, 101.0).await;
    assert!(host.stop().await.success());
    let (host, objects) = (start(), all.list_metadata(&ListParams::default()).await?.items.len());
    settle(&host, objects as f64).await;
    let writes = writes(&proxy);
    assert_eq!((writes.len(), writes.iter().filter(|it| it.is("create", "configmaps")).count()), (100, 100));
    Ok(())
}
