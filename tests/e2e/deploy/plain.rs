//! The plain manifests.

use std::{fs, process::Command, time::Duration};

use davit_host::{ManagerOptions, units::parse_duration};
use davit_testkit::apply_yaml;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;

use super::{Checkout, items, monitoring::alerted_metrics, passes_its_probes, shipped_pod, text};
use crate::{
    controllers::read,
    secure_metrics::scrape,
    support::{
        Answer, Host, Registry, documents, eventually, guest, metric_in, program, repository,
    },
};

impl Checkout {
    async fn replicates_into(&self, namespace: &str) {
        self.kubectl(&format!("create namespace {namespace}"));
        let source = read("guests/replicator/samples/source.yaml");
        apply_yaml(&self.bed.client(), &source).await.unwrap();
        let copies = Api::<ConfigMap>::namespaced(self.bed.client(), namespace);
        eventually("a copy", async || copies.get_opt("shared").await.unwrap()).await;
    }

    /// The token of a Prometheus that is bound to the shipped role.
    fn scraper(&self) -> String {
        self.kubectl("create serviceaccount prometheus");
        self.kubectl(
            "create clusterrolebinding scrape --clusterrole davit-metrics-reader --serviceaccount \
             default:prometheus",
        );
        self.kubectl("create token prometheus").trim().into()
    }
}

#[tokio::test]
async fn the_manifests_run_the_replicator_from_a_volume_and_from_a_registry_and_fail_over() {
    let Some(checkout) = Checkout::new().await else {
        return;
    };
    let Some(registry) = Registry::start().await else {
        return;
    };
    checkout.kubectl("apply --server-side -k deploy/from-volume");
    checkout
        .wait_for_rbac(&read("examples/deploy/base/manifests.yaml"))
        .await;
    let token = checkout.scraper();
    let first = Host::from_command(&mut checkout.pod("first").await);
    passes_its_probes(&first).await;
    checkout.replicates_into("team-a").await;

    let (status, metrics) = scrape(&first, Some(&token)).await;
    let alerted = alerted_metrics();
    let absent: Vec<_> = alerted
        .iter()
        .filter(|name| metric_in(&metrics, name, &[]).is_none())
        .collect();
    assert!(
        status == 200 && alerted.len() > 10 && absent.is_empty(),
        "{status}: {absent:?} of {alerted:?}"
    );

    registry
        .push(
            "davit/replicator:stable",
            &fs::read(guest("replicator")).unwrap(),
        )
        .await;
    let (config, address) = (
        checkout.dir.path().join("deploy/from-registry/config.yaml"),
        registry.address.to_string(),
    );
    fs::write(
        &config,
        fs::read_to_string(&config)
            .unwrap()
            .replace("registry.example", &address),
    )
    .unwrap();
    checkout.kubectl("apply --server-side -k deploy/from-registry");
    let second = Host::from_command(
        checkout
            .pod("second")
            .await
            .env("DAVIT_OCI_PLAIN_HTTP", &address),
    );
    passes_its_probes(&second).await;
    assert!(first.stop().await.success());
    checkout.replicates_into("team-b").await;
    assert!(
        checkout
            .dir
            .path()
            .join("second/var/cache/davit/host/oci")
            .is_dir()
    );
    for host in [first, second] {
        assert!(!host.log().contains("forbidden") && !host.log().contains("not cached"));
    }
}

#[test]
fn the_pod_has_the_hosts_ports_and_outwaits_its_stop() {
    let (pod, defaults) = (shipped_pod(), ManagerOptions::default());
    let container = &pod["containers"][0];
    for (name, address) in [
        ("probes", defaults.probe_address),
        ("metrics", defaults.metrics_address),
    ] {
        let port = items(&container["ports"])
            .iter()
            .find(|port| port["name"] == name)
            .unwrap();
        assert_eq!(
            address.unwrap().to_string(),
            format!(":{}", port["containerPort"])
        );
    }
    let grace = items(&container["args"])
        .iter()
        .find_map(|argument| text(argument).strip_prefix("--graceful-shutdown-timeout="));
    let longest_stop = parse_duration(grace.unwrap()).unwrap() + 3 * Duration::from_secs(10);
    assert!(
        Duration::from_secs(pod["terminationGracePeriodSeconds"].as_u64().unwrap()) > longest_stop
    );
}

#[test]
fn the_manifests_are_what_the_chart_renders() {
    if program("helm").is_none() {
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    Answer::of_command(
        Command::new("cp")
            .arg("-R")
            .arg(repository("examples/deploy/."))
            .arg(dir.path()),
    )
    .success();
    Answer::of_command(&mut Command::new(dir.path().join("render.sh"))).success();
    assert_eq!(
        documents(&fs::read_to_string(dir.path().join("base/manifests.yaml")).unwrap()),
        documents(&read("examples/deploy/base/manifests.yaml")),
        "run examples/deploy/render.sh"
    );
    // The RBAC comes from one of the two.
    assert_eq!(
        read("examples/deploy/from-registry/config.yaml").replace(
            "oci://registry.example/davit/replicator:stable",
            "replicator.wasm"
        ),
        read("examples/deploy/from-volume/config.yaml")
    );
}
