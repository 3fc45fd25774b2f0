//! Real operators, imported as they are. Each goes through one scenario natively and in Davit, on a
//! cluster of its own each time.

use std::{collections::BTreeMap, fs};

use base64::{Engine, prelude::BASE64_STANDARD};
use davit_testkit::apply_yaml;
use http::Method;
use serde_json::{Value, json};

use super::Operator;
use crate::{
    support::{CertificateFolder, Host, OwnCluster, Scenario, args, eventually, files_in},
    webhooks::send,
};

struct Story {
    operator: &'static str,
    api_version: &'static str,
    plural: &'static str,
    object: Value,
    /// Merge patches: one that its webhook denies at a create, and a later edit.
    invalid: Value,
    edit: Value,
    /// The kinds that it makes, each with how many there are before and after the edit.
    made: [(&'static str, &'static str, [usize; 2]); 2],
}

fn template() -> Value {
    json!({"spec": {"containers": [{"name": "main", "image": "example/work:1"}]}})
}

#[tokio::test]
#[ignore = "a large build: tests/release.sh"]
async fn jobset_does_what_it_does_natively() {
    let jobs = |name, replicas| json!({"name": name, "replicas": replicas, "template": {"spec": {"template": template()}}});
    compare(Story {
        operator: "jobset", api_version: "jobset.x-k8s.io/v1alpha2", plural: "jobsets",
        object: json!({"kind": "JobSet", "spec": {"replicatedJobs": [jobs("leader", 1), jobs("workers", 5)]}}),
        invalid: json!({"spec": {"successPolicy": {"operator": "All", "targetReplicatedJobs": ["absent"]}}}),
        edit: json!({"spec": {"suspend": true}}),
        made: [("batch/v1", "jobs", [6, 6]), ("v1", "services", [1, 1])],
    }).await;
}

#[tokio::test]
#[ignore = "a large build: tests/release.sh"]
async fn kuberay_does_what_it_does_natively() {
    let group = |replicas| json!({"groupName": "small", "replicas": replicas, "minReplicas": 0, "maxReplicas": 9, "template": template()});
    compare(Story {
        operator: "kuberay", api_version: "ray.io/v1", plural: "rayclusters",
        object: json!({"kind": "RayCluster", "spec": {"headGroupSpec": {"template": template()}, "workerGroupSpecs": [group(2)]}}),
        invalid: json!({"spec": {"workerGroupSpecs": [group(1), group(1)]}}),
        edit: json!({"spec": {"workerGroupSpecs": [group(5)]}}),
        made: [("v1", "pods", [3, 6]), ("v1", "services", [1, 1])],
    }).await;
}

async fn compare(story: Story) {
    let Some(operator) = Operator::built(story.operator) else {
        return;
    };
    let (Some(first), Some(second)) = (OwnCluster::start().await, OwnCluster::start().await) else {
        return;
    };
    let (native, hosted) = (prepare(&first).await, prepare(&second).await);
    let certificates = CertificateFolder::new();
    let process = start_natively(&operator, &native, &certificates).await;
    let denial = story.play(&native).await;
    let mut component = operator.component();
    let host = hosted.host(
        std::slice::from_ref(&component),
        args!["--local-webhooks", "--shadow", "--probation=1s"]
            .into_iter()
            .chain(operator.cache()),
    );
    host.ready().await;
    assert_eq!(story.play(&hosted).await, denial);

    // The native operator has settled once the component would change nothing.
    native.configure(std::slice::from_ref(&component));
    let (cache, recording) = (operator.file("-cache"), native.path("recording.json"));
    let diff = async |more: &[&str]| {
        native
            .diff(
                first.cluster().kubeconfig(),
                &[&["--cache-dir", cache.to_str().unwrap()], more].concat(),
            )
            .await
    };
    eventually("an empty diff", async || {
        let answer = diff(&["--output=json"]).await;
        if answer.code == Some(0) && answer.json()["counts"]["keys"] != 0 {
            Ok(())
        } else {
            Err(answer)
        }
    })
    .await;
    eventually("the same objects", async || {
        let (ours, theirs) = (story.objects(&hosted).await, story.objects(&native).await);
        if ours == theirs {
            Ok(())
        } else {
            Err((ours, theirs))
        }
    })
    .await;

    component["env"] = json!({"UNUSED": "a new revision"});
    hosted.configure(std::slice::from_ref(&component));
    eventually(
        "a swap after a shadow run, and the end of probation",
        async || {
            let status = host.component(story.operator).await;
            let has_passed =
                status["history"].to_string().contains("swapped") && status["state"] == "running";
            if has_passed { Ok(()) } else { Err(status) }
        },
    )
    .await;
    assert_eq!(story.objects(&hosted).await, story.objects(&native).await);
    assert_eq!(
        host.metric("controller_runtime_reconcile_panics_total", &[])
            .await,
        Some(0.0)
    );

    // With the Service gone, the recorded sync has something to write. KubeRay's then fails, since
    // its cache does not show the new Service yet.
    drop(process);
    let services = native.objects("v1", "services");
    services
        .delete(
            list(&native, "v1", "services").await[0]["metadata"]["name"]
                .as_str()
                .unwrap(),
        )
        .await;
    let key = format!("{}/story", native.namespace);
    let answer = diff(&["--key", &key, "--record", recording.to_str().unwrap()]).await;
    assert!(
        answer.code != Some(0) && answer.stdout.contains("create Service"),
        "{answer:#?}"
    );
    operator
        .run(
            "replay",
            args![recording, "--component", operator.file(".wasm")],
        )
        .success();
}

/// Both runs use a namespace of the same name, since it shows in the objects.
async fn prepare(own: &OwnCluster) -> Scenario {
    let mut scenario = Scenario::with_generated_rbac_on(own.cluster()).await;
    scenario.namespace = "story".into();
    own.cluster()
        .create("/api/v1/namespaces", json!({"metadata": {"name": "story"}}))
        .await;
    scenario.user = own.cluster().user_in("story").await;
    scenario
}

/// Applies the operator's own CRDs and webhook configurations, as its installer would.
async fn start_natively(
    operator: &Operator,
    scenario: &Scenario,
    certificates: &CertificateFolder,
) -> Host {
    let port = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let (client, authority) = (
        scenario.cluster.client(),
        fs::read(certificates.path().join("tls.crt")).unwrap(),
    );
    for file in files_in(&operator.file("-config"), "yaml") {
        let text = fs::read_to_string(&file).unwrap();
        if file.parent().unwrap().ends_with("bases") {
            apply_yaml(&client, &text).await.unwrap();
        } else if file.ends_with("webhook/manifests.yaml") {
            for mut configuration in serde_saphyr::from_multiple::<Value>(&text).unwrap() {
                let webhooks = configuration["webhooks"].as_array_mut().unwrap();
                // Those for Pods need their kustomize patches, and no Pod of the stories passes them.
                webhooks.retain(|webhook| webhook["rules"][0]["apiGroups"][0] != "");
                for webhook in webhooks {
                    let url = format!(
                        "https://localhost:{port}{}",
                        webhook["clientConfig"]["service"]["path"].as_str().unwrap()
                    );
                    webhook["clientConfig"] =
                        json!({"url": url, "caBundle": BASE64_STANDARD.encode(&authority)});
                }
                apply_yaml(&client, &configuration.to_string())
                    .await
                    .unwrap();
            }
        }
    }
    let mut command = operator.native(scenario.cluster.kubeconfig());
    Host::from_command(
        command
            .env("WEBHOOK_PORT", port.to_string())
            .env("WEBHOOK_CERTS", certificates.path()),
    )
}

async fn list(scenario: &Scenario, api_version: &str, plural: &str) -> Vec<Value> {
    let root = if api_version == "v1" { "api" } else { "apis" };
    let path = format!(
        "/{root}/{api_version}/namespaces/{}/{plural}",
        scenario.namespace
    );
    scenario.cluster.admin().get::<Value>(&path).await.unwrap()["items"]
        .as_array()
        .unwrap()
        .clone()
}

impl Story {
    /// Returns the message of the denial.
    async fn play(&self, scenario: &Scenario) -> String {
        let mut object = self.object.clone();
        (object["apiVersion"], object["metadata"]) =
            (self.api_version.into(), json!({"name": "story"}));
        let mut invalid = object.clone();
        json_patch::merge(&mut invalid, &self.invalid);
        let path = format!(
            "/apis/{}/namespaces/{}/{}?dryRun=All",
            self.api_version, scenario.namespace, self.plural
        );
        let denial = eventually("a denial", async || {
            let reply = send(&scenario.cluster.client(), Method::POST, &path, &invalid).await;
            if matches!(reply.status, 403 | 422) {
                Ok(reply.body)
            } else {
                Err(reply)
            }
        })
        .await;

        let objects = scenario.objects(self.api_version, self.plural);
        objects.create(object).await;
        self.wait_for_made(scenario, 0).await;
        objects.merge("story", self.edit.clone()).await;
        self.wait_for_made(scenario, 1).await;
        // The part before it names the webhook, whose registration differs.
        denial
            .split_once("denied the request")
            .map_or(&*denial, |(_, rest)| rest)
            .into()
    }

    async fn wait_for_made(&self, scenario: &Scenario, step: usize) {
        for (api_version, plural, counts) in self.made {
            eventually(&format!("{} {plural}", counts[step]), async || {
                list(scenario, api_version, plural).await.len() == counts[step]
            })
            .await;
        }
    }

    /// By kind, without what differs between any two runs.
    async fn objects(&self, scenario: &Scenario) -> BTreeMap<&str, Vec<String>> {
        let mut all = BTreeMap::new();
        for (api_version, plural, _) in
            self.made
                .into_iter()
                .chain([(self.api_version, self.plural, [1, 1])])
        {
            let objects = list(scenario, api_version, plural).await.into_iter();
            let mut texts = Vec::from_iter(objects.map(|object| comparable(object).to_string()));
            texts.sort();
            all.insert(plural, texts);
        }
        all
    }
}

fn comparable(value: Value) -> Value {
    const BY_CHANCE: [&str; 5] = [
        "managedFields",
        "resourceVersion",
        "creationTimestamp",
        "clusterIP",
        "podName",
    ];
    match value {
        Value::Object(mut fields) => {
            if fields.contains_key("generateName") {
                fields.remove("name");
            }
            fields.retain(|name, _| {
                !(BY_CHANCE.contains(&name.as_str())
                    || name.ends_with("uid")
                    || name.ends_with("Time"))
            });
            fields
                .into_iter()
                .map(|(name, value)| (name, comparable(value)))
                .collect()
        }
        Value::Array(items) => items.into_iter().map(comparable).collect(),
        other => other,
    }
}
