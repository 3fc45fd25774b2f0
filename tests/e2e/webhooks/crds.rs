//! `webapp` with its webhooks and its second version. Each test has a cluster of its own, since a
//! CRD belongs to the whole cluster.

use davit_testkit::apply_yaml;
use http::Method;
use serde_json::{Value, json};

use super::{Rig, assert_refused, wait_for_check};
use crate::{
    controllers::read,
    support::{Answer, Host, OwnCluster, Reply, args, eventually, wat_guests::WatGuest},
};

const CRD: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/webapps.davit.example";

impl Rig {
    fn webapp(&self, config: Value) -> Value {
        json!({"source": self.scenario.component("webapp")["source"], "config": config})
    }

    async fn crd(&self) -> Value {
        self.scenario
            .cluster
            .admin()
            .get(CRD)
            .await
            .unwrap_or_default()
    }

    /// Waits until the CRD serves these versions, and stores the one that ends in `*`.
    async fn wait_for_versions(&self, wanted: &[&str]) {
        eventually(&format!("the versions {wanted:?}"), async || {
            let versions = self.versions().await;
            if versions == wanted {
                Ok(())
            } else {
                Err(versions)
            }
        })
        .await;
    }

    async fn versions(&self) -> Vec<String> {
        let crd = self.crd().await;
        let served = crd["spec"]["versions"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|version| version["served"] == true);
        let name = |version: &Value| {
            format!(
                "{}{}",
                version["name"].as_str().unwrap(),
                if version["storage"] == true { "*" } else { "" }
            )
        };
        served.map(name).collect()
    }

    fn webapps(&self, version: &str) -> String {
        format!(
            "/apis/davit.example/{version}/namespaces/{}/webapps",
            self.scenario.namespace
        )
    }

    async fn post_webapp(&self, version: &str, name: &str, spec: Value, query: &str) -> Reply {
        let api_version = format!("davit.example/{version}");
        let app = json!({"apiVersion": api_version, "kind": "WebApp", "metadata": {"name": name}, "spec": spec});
        self.send(Method::POST, &(self.webapps(version) + query), &app)
            .await
    }

    /// Tries until the API server serves the version.
    async fn create_webapp(&self, version: &str, name: &str, spec: Value) {
        eventually("a WebApp to be created", async || {
            let reply = self.post_webapp(version, name, spec.clone(), "").await;
            if reply.status == 201 {
                Ok(())
            } else {
                Err(reply)
            }
        })
        .await;
    }

    async fn spec_in(&self, version: &str, name: &str) -> Value {
        let path = format!("{}/{name}", self.webapps(version));
        let admin = self.scenario.cluster.admin();
        eventually("a WebApp to be read", async || {
            admin.get::<Value>(&path).await
        })
        .await["spec"]
            .take()
    }

    async fn wait_for_deployment(&self, name: &str) {
        self.scenario
            .objects("apps/v1", "deployments")
            .until(name, Value::is_object)
            .await;
    }

    async fn apply(&self, yaml: &str) {
        apply_yaml(&self.scenario.cluster.client(), yaml)
            .await
            .unwrap();
    }

    /// Runs a command on the configuration file and the flags of the hosts.
    fn preflight(&self, command: &str) -> Answer {
        let config = args!["--config", self.scenario.path("config.yaml")];
        self.command(command, config.into_iter().chain(self.flags()))
    }
}

async fn wait_for_probation(host: &Host) {
    eventually("probation", async || {
        host.component("webapp").await["probation"] == true
    })
    .await;
}

#[tokio::test]
async fn one_file_brings_its_crd_defaults_validation_and_a_second_version() {
    let Some(own) = OwnCluster::start().await else {
        return;
    };
    let rig = Rig::on(own.cluster()).await;
    let host = rig
        .pod(
            "a",
            &[rig.webapp(json!({"webhooks": true}))],
            &["--apply-crds"],
        )
        .await;
    wait_for_check(&host, "webapp").await;
    rig.wait_for_versions(&["v1*", "v2"]).await;

    let refused = eventually("a field error", async || {
        let reply = rig
            .post_webapp(
                "v2",
                "a.b",
                json!({"container": {"image": "a b"}}),
                "?dryRun=All",
            )
            .await;
        if reply.status == 422 {
            Ok(reply)
        } else {
            Err(reply)
        }
    })
    .await;
    let status: Value = serde_json::from_str(&refused.body).unwrap();
    let fields = Vec::from_iter(
        status["details"]["causes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|cause| &cause["field"]),
    );
    assert_eq!(fields, ["metadata.name", "spec.image"]);

    let created = rig
        .post_webapp(
            "v2",
            "shop",
            json!({"container": {"image": "nginx", "port": 81}}),
            "",
        )
        .await;
    assert!(
        created.headers["warning"]
            .to_str()
            .unwrap()
            .contains("no fixed tag"),
        "{created:?}"
    );
    let container = json!({"image": "nginx", "port": 81, "env": {"PORT": "81"}});
    assert_eq!(
        rig.spec_in("v2", "shop").await,
        json!({"container": container, "replicas": 1})
    );
    assert_eq!(
        rig.spec_in("v1", "shop").await,
        json!({"image": "nginx", "port": 81, "env": {"PORT": "81"}, "replicas": 1})
    );
    rig.wait_for_deployment("shop").await;
    let edit = json!({"spec": {"env": {"A=B": ""}}});
    assert_refused(
        &rig.send(Method::PATCH, &(rig.webapps("v1") + "/shop"), &edit)
            .await,
        422,
        "cannot name a variable",
    );

    // Without the component, the kind stays usable in its stored version.
    rig.scenario.configure(&[]);
    rig.wait_for_versions(&["v1*"]).await;
    assert_eq!(rig.crd().await["spec"]["conversion"]["strategy"], "None");
    assert_eq!(rig.spec_in("v1", "shop").await["image"], "nginx");
    // The object's managed fields still name v2.
    let metadata = json!({"name": "shop", "namespace": rig.scenario.namespace});
    let applied = json!({"apiVersion": "davit.example/v1", "kind": "WebApp", "metadata": metadata, "spec": {"image": "nginx:2"}});
    eventually("an apply to work", async || {
        apply_yaml(&rig.scenario.cluster.client(), &applied.to_string()).await
    })
    .await;
}

#[tokio::test]
async fn a_new_version_is_served_after_the_swap_stored_after_probation_and_survives_a_cold_start() {
    let Some(own) = OwnCluster::start().await else {
        return;
    };
    let rig = Rig::on(own.cluster()).await;
    rig.apply(&read("guests/webapp/crd.yaml")).await;
    rig.create_webapp("v1", "old", json!({"image": "nginx:1"}))
        .await;
    let flags = [
        "--apply-crds",
        "--leader-elect",
        "--probation=10m",
        "--shadow",
    ];
    let first = [rig.webapp(json!({}))];
    let pods = [
        rig.pod("a", &first, &flags).await,
        rig.pod("b", &first, &flags).await,
    ];
    rig.wait_for_deployment("old").await;
    for pod in &pods {
        wait_for_check(pod, "webapp").await;
    }

    let second = [rig.webapp(json!({"webhooks": true, "storageVersion": "v2"}))];
    rig.scenario.generate_rbac(
        &second,
        &[&flags.map(Into::into)[..], &rig.flags()].concat(),
    );
    rig.scenario.configure(&second);
    for pod in &pods {
        wait_for_probation(pod).await;
    }
    rig.wait_for_versions(&["v1*", "v2"]).await;
    assert_eq!(
        rig.spec_in("v2", "old").await["container"]["image"],
        "nginx:1"
    );
    assert_eq!(rig.crd().await["status"]["storedVersions"], json!(["v1"]));

    rig.command("approve", ["webapp", &rig.scenario.revision("webapp")])
        .success();
    rig.wait_for_versions(&["v1", "v2*"]).await;
    rig.create_webapp("v2", "new", json!({"container": {"image": "nginx:2"}}))
        .await;
    rig.wait_for_deployment("new").await;
    let records = rig.scenario.objects("v1", "configmaps");
    records
        .until("davit-rollouts", |map| {
            let texts = map["data"]
                .as_object()
                .unwrap()
                .values()
                .filter_map(Value::as_str);
            texts
                .map(|text| serde_json::from_str::<Value>(text).unwrap())
                .any(|record| {
                    record["conversions"]["stored"]["webapps.davit.example"] == json!(["v1", "v2"])
                })
        })
        .await;
    let rollback = rig.command("rollback", ["webapp"]);
    assert!(
        rollback.code == Some(1) && rollback.stderr.contains("cannot convert all of v1 and v2"),
        "{rollback:#?}"
    );

    // No cache of the API server may hide that a list needs the conversion.
    for pod in pods {
        assert!(pod.stop().await.success());
    }
    let unregistered = rig.command("unregister", [""; 0]);
    assert!(
        unregistered.code == Some(1) && unregistered.stderr.contains("still needs its conversion"),
        "{unregistered:#?}"
    );
    rig.scenario
        .objects("apps/v1", "deployments")
        .delete("old")
        .await;
    own.restart_api_server().await;
    let cold = rig.pod("c", &second, &flags).await;
    wait_for_check(&cold, "webapp").await;
    rig.wait_for_deployment("old").await;
    assert_eq!(rig.spec_in("v1", "new").await["image"], "nginx:2");
}

#[tokio::test]
async fn check_compares_the_crd_with_the_clusters_and_a_host_keeps_only_its_conversion_current() {
    let Some(own) = OwnCluster::start().await else {
        return;
    };
    let rig = Rig::on(own.cluster()).await;
    let components = [rig.webapp(json!({"webhooks": true}))];
    rig.scenario.configure(&components);
    let finds = |parts: &[&str]| {
        let answer = rig.preflight("check");
        assert!(
            answer.code == Some(1) && parts.iter().all(|part| answer.stdout.contains(part)),
            "{answer:#?}"
        );
    };
    finds(&["webapps.davit.example does not exist", "host crds"]);

    let mut outdated: Value = serde_saphyr::from_str(&read("guests/webapp/crd.yaml")).unwrap();
    let version = &mut outdated["spec"]["versions"][0];
    version["subresources"] = json!({"status": {}});
    version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
        .as_object_mut()
        .unwrap()
        .remove("env");
    rig.apply(&outdated.to_string()).await;
    finds(&[
        "does not serve v2",
        "lacks the subresource scale in v1",
        "would prune .spec.env in v1",
    ]);

    let host = rig.pod("a", &components, &[]).await;
    wait_for_check(&host, "webapp").await;
    assert!(
        rig.crd().await["spec"]["conversion"]["webhook"]["clientConfig"]["caBundle"].is_string()
    );
    assert_eq!(rig.versions().await, ["v1*"]);

    rig.apply(&rig.preflight("crds").success()).await;
    rig.preflight("check").success();
    rig.create_webapp("v2", "shop", json!({"container": {"image": "nginx:1"}}))
        .await;
    rig.wait_for_deployment("shop").await;
}

#[tokio::test]
async fn code_that_lacks_the_stored_version_is_refused_and_a_conversion_ends_with_its_component() {
    let Some(own) = OwnCluster::start().await else {
        return;
    };
    let rig = Rig::on(own.cluster()).await;
    let host = rig
        .pod(
            "a",
            &[rig.webapp(json!({"webhooks": true, "storageVersion": "v2"}))],
            &["--apply-crds"],
        )
        .await;
    rig.create_webapp("v2", "shop", json!({"container": {"image": "nginx:1"}}))
        .await;
    rig.wait_for_deployment("shop").await;
    rig.scenario.configure(&[rig.webapp(json!({}))]);
    host.wait_for_trouble("webapp", "running", &["cannot convert all of v2"])
        .await;
    assert!(host.stop().await.success());

    // The new pod has never had the component.
    rig.scenario
        .put("other.wasm", WatGuest::with_key("a").build());
    let admin = rig.scenario.cluster.kubeconfig().to_str().unwrap();
    let _host = rig
        .pod(
            "b",
            &[rig.scenario.component("other")],
            &["--kubeconfig", admin],
        )
        .await;
    rig.wait_for_versions(&["v2*"]).await;
    assert_eq!(
        rig.spec_in("v2", "shop").await["container"]["image"],
        "nginx:1"
    );
}
