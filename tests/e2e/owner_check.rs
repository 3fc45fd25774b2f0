//! Gardener's owner check, with a real API server and a DNS server on loopback.

use std::{path::Path, sync::Arc, time::Duration};

use davit_cluster::{Client, ClientOptions, OwnerCheck};
use davit_core::{
    gate::{Gate, Interruption, Permit},
    metrics::Metrics,
    task::after,
    watchdog::{CheckerFactory, WatchdogError, WatchdogOptions, Watchdogs},
};
use http::Method;
use serde_json::{Value, json};

use crate::{
    dns::DnsServer,
    support::{Cluster, PATIENCE, config_from, eventually, rule},
};

const GROUP: &str = "extensions.gardener.cloud";
const NAME: &str = "owner.shoot.test";

/// Creates the DNSRecord `OWNER-owner` in `namespace`, and its kind if the cluster lacks that.
pub async fn create_owner_record(
    cluster: Cluster,
    namespace: &str,
    owner: &str,
    name: &str,
    values: &[&str],
) {
    let schema = json!({
        "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
    });
    let definition = json!({
        "metadata": {"name": format!("dnsrecords.{GROUP}")},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": "DNSRecord", "plural": "dnsrecords"},
            "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": schema}],
        },
    });
    let (admin, path) = (
        cluster.admin(),
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
    );
    if let Err(error) = admin
        .json::<Value>(Method::POST, path, Some(&definition))
        .await
    {
        assert_eq!(error.reason, "AlreadyExists");
    }
    let record = json!({
        "apiVersion": format!("{GROUP}/v1alpha1"),
        "kind": "DNSRecord",
        "metadata": {"name": format!("{owner}-owner")},
        "spec": {"name": name, "recordType": "TXT", "values": values},
    });
    let path = format!("/apis/{GROUP}/v1alpha1/namespaces/{namespace}/dnsrecords");
    eventually("DNSRecords to be served", async || {
        admin
            .json::<Value>(Method::POST, &path, Some(&record))
            .await
    })
    .await;
}

fn owner_check(kubeconfig: &Path, dns: &DnsServer) -> OwnerCheck {
    let client = Client::new(
        config_from(kubeconfig),
        ClientOptions::default(),
        &Metrics::default(),
    )
    .unwrap();
    OwnerCheck::new(client, Some(dns.address))
}

#[tokio::test]
async fn a_change_of_owner_in_dns_revokes_guarded_work_and_refuses_more_until_it_is_undone() {
    let Some(cluster) = Cluster::shared() else {
        return;
    };
    let (namespace, dns) = (cluster.namespace().await, DnsServer::start().await.unwrap());
    create_owner_record(cluster, &namespace, "shoot", NAME, &["us"]).await;
    dns.set_txt(NAME, &["us"]);
    let user = cluster.user(&[rule(GROUP, "dnsrecords", "get")]).await;
    let mut options = WatchdogOptions::default();
    options.interval = Duration::from_millis(50);
    let watchdogs = Watchdogs::new(Arc::new(owner_check(user.kubeconfig(), &dns)), options);
    let work = async || {
        let permit = Permit::new(Gate::always_open().term().unwrap(), after(PATIENCE));
        watchdogs
            .guard(&namespace, "shoot", "key", &permit)
            .await
            .map(|guard| (guard, permit))
    };

    let (_guard, permit) = work().await.unwrap();
    dns.set_txt(NAME, &["them"]);
    let interruption = permit.ended().await;
    let refusal = work().await.err().expect("new work is refused");
    assert!(
        matches!(&refusal, WatchdogError::CheckFalse { namespace: refused, .. } if *refused == namespace)
    );
    assert_eq!(interruption, Interruption::Watchdog(refusal.to_string()));
    dns.set_txt(NAME, &["us"]);
    let (_guard, permit) = eventually("work to be allowed again", work).await;
    assert_eq!(permit.check(), Ok(()));
}

#[tokio::test]
async fn only_the_first_text_counts_exactly_and_a_missing_name_is_an_error() {
    let Some(cluster) = Cluster::shared() else {
        return;
    };
    let (namespace, dns, id) = (
        cluster.namespace().await,
        DnsServer::start().await.unwrap(),
        "a".repeat(300),
    );
    create_owner_record(cluster, &namespace, "shoot", NAME, &[&id, "b"]).await;
    let checker = owner_check(cluster.kubeconfig(), &dns)
        .checker(&namespace, "shoot")
        .await
        .unwrap()
        .unwrap();
    for (texts, owned) in [
        ([&*id, "b"], true),
        (["b", &id], false),
        ([&id.to_uppercase(), "b"], false),
    ] {
        dns.set_txt(NAME, &texts);
        assert_eq!(checker.check().await.unwrap(), owned);
    }
    dns.set_txt(NAME, &[]);
    assert_eq!(
        checker.check().await.unwrap_err().to_string(),
        format!("cannot look up the TXT record of {NAME}.")
    );
}

#[tokio::test]
async fn only_a_missing_record_leaves_work_unguarded() {
    let Some(cluster) = Cluster::shared() else {
        return;
    };
    let (namespace, dns) = (cluster.namespace().await, DnsServer::start().await.unwrap());
    create_owner_record(cluster, &namespace, "empty", NAME, &[]).await;
    let (allowed, denied) = (cluster.kubeconfig(), cluster.user(&[]).await);
    assert!(
        owner_check(allowed, &dns)
            .checker(&namespace, "absent")
            .await
            .unwrap()
            .is_none()
    );
    for (kubeconfig, owner, complaint) in [
        (allowed, "empty", "spec.values"),
        (allowed, "a/b", "DNS names"),
        (denied.kubeconfig(), "absent", "cannot read"),
    ] {
        let error = owner_check(kubeconfig, &dns)
            .checker(&namespace, owner)
            .await
            .err()
            .unwrap();
        assert!(error.to_string().contains(complaint), "{error}");
    }
}
