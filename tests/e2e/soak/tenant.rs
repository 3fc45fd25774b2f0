//! A tenant's signed Component with webhooks, which ships revisions while the replicas fail.

use http::Method;
use serde_json::{Value, json};

use crate::support::{
    Format, Registry, Scenario, Signer, another_build, eventually, repository, revision,
};

const API_VERSION: &str = "davit.example/v1alpha1";

pub struct Tenant {
    team: Scenario,
    pub registry: Registry,
    signer: Signer,
}

impl Tenant {
    pub async fn new(home: &Scenario) -> Self {
        let (registry, signer) = Registry::start()
            .await
            .zip(Signer::new())
            .expect("the soak needs a registry and cosign");
        let this = Self {
            team: Scenario::on(home.cluster, &[]).await,
            registry,
            signer,
        };
        let crd = std::fs::read_to_string(repository("examples/deploy/chart/crds/components.yaml"))
            .unwrap();
        davit_testkit::apply_yaml(&home.cluster.client(), &crd)
            .await
            .unwrap();
        let wrong = revision(&another_build("misbehave", "wrong"));
        this.team
            .tell("precious", json!({"do": "delete", "only": wrong}))
            .await;
        this.ship("first", true).await;
        let spec = json!({"source": this.source(), "shards": 3, "config": {"admission": true, "failurePolicy": "Ignore"}});
        let component = json!({"apiVersion": API_VERSION, "kind": "Component", "metadata": {"name": "app"}, "spec": spec});
        this.team
            .objects(API_VERSION, "components")
            .create(component)
            .await;
        this
    }

    fn source(&self) -> String {
        format!("oci://{}/team/app:main", self.registry.address)
    }

    /// Its entry in the configuration file.
    pub fn entry(&self) -> Value {
        json!({
            "namespaces": [self.team.namespace],
            "sources": [self.source()],
            "grants": [{"resource": "configmaps", "verbs": ["list", "watch", "patch", "delete", "validate", "mutate"]}],
            "verify": {"keys": [self.signer.public_key()]},
        })
    }

    async fn ship(&self, tag: &str, is_signed: bool) -> String {
        let wasm = another_build("misbehave", tag);
        let manifest = self.registry.push("team/app:main", &wasm).await;
        if is_signed {
            tokio::task::block_in_place(|| {
                self.signer.sign(
                    &format!("{}/team/app@{manifest}", self.registry.address),
                    Format::Bundle,
                )
            });
        }
        revision(&wasm)
    }

    /// Ships a revision that would delete an object, or one without a signature.
    pub async fn ship_bad(&self, round: usize) {
        let is_wrong = round.is_multiple_of(2);
        self.ship(if is_wrong { "wrong" } else { "unsigned" }, is_wrong)
            .await;
    }

    /// Checks that the bad revision has not run, ships a good one, and waits until that syncs and admits.
    pub async fn recover(&self, round: usize) {
        let components = self.team.objects(API_VERSION, "components");
        let state = if round.is_multiple_of(2) {
            "Held"
        } else {
            "Refused"
        };
        components
            .until("app", |component| component["status"]["state"] == state)
            .await;
        let good = self.ship(&format!("good-{}", round % 3), true).await;
        self.serves(&good).await;
    }

    pub async fn start(&self) {
        self.serves(&revision(&another_build("misbehave", "first")))
            .await;
    }

    async fn serves(&self, good: &str) {
        let is_good = |component: &Value| {
            let status = &component["status"];
            status["state"] == "Running"
                && status["revision"] == good
                && status["probation"] == false
        };
        self.team
            .objects(API_VERSION, "components")
            .until("app", is_good)
            .await;
        self.team.wait_synced_by("precious", good).await;
        let (admin, path) = (
            self.team.cluster.admin(),
            format!(
                "/api/v1/namespaces/{}/configmaps?dryRun=All",
                self.team.namespace
            ),
        );
        let object = json!({"metadata": {"name": "tried", "labels": {"davit.example/admit": "true"}}, "data": {"admit": "deny"}});
        eventually("the webhook to deny", async || {
            let answer = admin
                .json::<Value>(Method::POST, &path, Some(&object))
                .await;
            answer.is_err_and(|error| error.message.contains("told to deny"))
        })
        .await;
    }
}
