//! The files in `examples/deploy`. No kubelet runs here, so the tests do its part: they lay out the
//! pod's volumes, and start the host with the container's arguments and the service account's
//! token.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use base64::prelude::*;
use davit_cluster::LocalCluster;
use davit_host::{ManagerOptions, units::parse_duration};
use davit_testkit::{Testbed, apply_yaml};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use serde_json::{Value, json};

use crate::{
    controllers::{own_cluster, read},
    secure_metrics::scrape,
    support::{
        Answer, Host, Registry, args, documents, eventually, guest, metric_in, repository, skip,
        wait_for_rbac,
    },
};

const NAMESPACE: &str = "davit-system";

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

fn shipped_pod() -> Value {
    documents(&read("examples/deploy/base/deployment.yaml"))[0]["spec"]["template"]["spec"].take()
}

/// A user's copy of the folder, with the replicator put where the docs say.
struct Checkout {
    dir: tempfile::TempDir,
    kubectl: PathBuf,
    bed: Testbed,
}

impl Checkout {
    async fn new() -> Option<Self> {
        let Some(kubectl) = LocalCluster::find_program("kubectl") else {
            skip("kubectl is not installed; examples/setup.sh installs it");
            return None;
        };
        let (bed, dir) = (own_cluster().await?, tempfile::tempdir().unwrap());
        Answer::of_command(
            Command::new("cp")
                .arg("-R")
                .arg(repository("examples/deploy"))
                .arg(dir.path()),
        )
        .success();
        fs::copy(
            guest("replicator"),
            dir.path().join("deploy/from-volume/replicator.wasm"),
        )
        .unwrap();
        Some(Self { dir, kubectl, bed })
    }

    /// A warning, such as one of Pod Security, is a failure.
    fn kubectl(&self, arguments: &str) -> String {
        let mut command = Command::new(&self.kubectl);
        command
            .env_clear()
            .env("HOME", self.dir.path())
            .env("KUBECONFIG", self.bed.cluster().kubeconfig());
        command
            .current_dir(&self.dir)
            .arg("--warnings-as-errors")
            .args(arguments.split(' '));
        Answer::of_command(&mut command).success()
    }

    fn get(&self, object: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!(
            "get {object} --namespace {NAMESPACE} --output json"
        )))
        .unwrap()
    }

    /// Has the API server admit a pod of the stored Deployment, and returns the command that its
    /// container would run.
    async fn pod(&self, name: &str) -> Command {
        let spec = self.get("deployment/davit")["spec"]["template"]["spec"].take();
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "namespace": NAMESPACE},
            "spec": spec,
        });
        apply_yaml(&self.bed.client(), &pod.to_string())
            .await
            .unwrap();

        let (root, container) = (self.dir.path().join(name), &spec["containers"][0]);
        for mount in items(&container["volumeMounts"]) {
            let volume = items(&spec["volumes"])
                .iter()
                .find(|volume| volume["name"] == mount["name"])
                .unwrap();
            self.lay_out(volume, &root.join(&text(&mount["mountPath"])[1..]));
        }
        let kubeconfig = self
            .bed
            .kubeconfig_for(NAMESPACE, text(&spec["serviceAccountName"]))
            .await
            .unwrap();
        let in_root = format!("={}/", root.display());
        let arguments = items(&container["args"])
            .iter()
            .map(|argument| OsString::from(text(argument).replace("=/", &in_root)));
        // In a pod, the namespace comes with the token.
        let mut command = Host::command(arguments.chain(args![
            "--kubeconfig",
            kubeconfig,
            "--namespace",
            NAMESPACE
        ]));
        // As under a read-only root, the usual places cannot be written.
        command.envs(
            ["HOME", "TMPDIR", "XDG_CACHE_HOME"].map(|variable| (variable, "/dev/null/none")),
        );
        command.env(text(&container["env"][0]["name"]), name);
        command
    }

    fn lay_out(&self, volume: &Value, folder: &Path) {
        fs::create_dir_all(folder).unwrap();
        let Some(name) = volume["configMap"]["name"].as_str() else {
            // The mode of an emptyDir, in which the host would not trust compiled code.
            return fs::set_permissions(folder, fs::Permissions::from_mode(0o777)).unwrap();
        };
        let stored = self.get(&format!("configmap/{name}"));
        for (file, content) in stored["data"].as_object().unwrap() {
            fs::write(folder.join(file), text(content)).unwrap();
        }
        for (file, content) in stored["binaryData"].as_object().into_iter().flatten() {
            fs::write(
                folder.join(file),
                BASE64_STANDARD.decode(text(content)).unwrap(),
            )
            .unwrap();
        }
    }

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

async fn passes_its_probes(host: &Host) {
    host.ready().await;
    for probe in ["livenessProbe", "readinessProbe"] {
        assert_eq!(
            host.probe(text(
                &shipped_pod()["containers"][0][probe]["httpGet"]["path"]
            ))
            .await
            .status,
            200
        );
    }
}

/// Each metric that an alert selects, except Prometheus's own.
fn alerted_metrics() -> BTreeSet<String> {
    let rules = read("examples/deploy/alerts.yaml");
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && !"_{".contains(c));
    words
        .filter_map(|word| word.split_once('{'))
        .map(|(name, _)| name.into())
        .filter(|name: &String| name.contains('_'))
        .collect()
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
    wait_for_rbac(
        checkout.bed.cluster().kubeconfig(),
        &documents(&read("examples/deploy/base/rbac.yaml")),
    )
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
fn the_shipped_rbac_is_what_host_rbac_prints_for_the_deployments_arguments() {
    let dir = tempfile::tempdir().unwrap();
    let config = read("examples/deploy/from-volume/config.yaml");
    let pulled = read("examples/deploy/from-registry/config.yaml");
    assert_eq!(
        pulled.replace(
            "oci://registry.example/davit/replicator:stable",
            "replicator.wasm"
        ),
        config
    );
    fs::write(dir.path().join("config.yaml"), config).unwrap();
    fs::copy(guest("replicator"), dir.path().join("replicator.wasm")).unwrap();
    let pod = shipped_pod();
    let arguments = items(&pod["containers"][0]["args"])
        .iter()
        .map(text)
        .filter(|argument| !argument.starts_with("--cache-dir"));
    let arguments =
        arguments.map(|argument| argument.replace("/etc/davit", dir.path().to_str().unwrap()));
    let own = [
        "--namespace",
        NAMESPACE,
        "--service-account",
        text(&pod["serviceAccountName"]),
    ]
    .map(String::from);
    let printed = Answer::of("rbac", arguments.chain(own)).success();
    assert_eq!(
        read("examples/deploy/base/rbac.yaml"),
        printed,
        "generate it again, as docs/deploying.md says"
    );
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
fn each_alert_fires_and_keeps_quiet_as_its_test_says() {
    let Some(promtool) = LocalCluster::find_program("promtool") else {
        return skip("promtool is not on PATH; tests/tools.sh installs it");
    };
    let mut command = Command::new(promtool);
    command
        .current_dir(repository("examples/deploy"))
        .args(["test", "rules", "alerts.test.yaml"]);
    Answer::of_command(&mut command).success();
    let tests = read("examples/deploy/alerts.test.yaml");
    for rule in items(&documents(&read("examples/deploy/alerts.yaml"))[0]["groups"][0]["rules"]) {
        assert!(
            tests.contains(&format!("alertname: {}\n", text(&rule["alert"]))),
            "{} has no test",
            rule["alert"]
        );
    }
}
