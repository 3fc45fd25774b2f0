//! The replicator in the built host: copy, repair and clean-up.

use std::fmt::Debug;

use k8s_openapi::{
    NamespaceResourceScope,
    api::core::v1::{ConfigMap, Secret},
};
use kube::{
    Resource, ResourceExt,
    api::{Api, DeleteParams, Patch, PatchParams},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::support::{Fault, Host, Proxy, Scenario, args, eventually};

const REPLICATE_TO: &str = "davit.example/replicate-to";
// Both are base64, so that they suit a Secret too.
const FIRST: &str = "b25l";
const SECOND: &str = "dHdv";

trait Kind:
    Resource<Scope = NamespaceResourceScope, DynamicType = ()>
    + Clone
    + Debug
    + DeserializeOwned
    + Serialize
{
}
impl Kind for ConfigMap {}
impl Kind for Secret {}

struct Fixture {
    scenario: Scenario,
    home: String,
    a: String,
    b: String,
}

impl Fixture {
    async fn new() -> Option<Self> {
        let scenario = Scenario::with_generated_rbac().await?;
        let (home, cluster) = (scenario.namespace.clone(), scenario.cluster);
        let (a, b) = (cluster.namespace().await, cluster.namespace().await);
        Some(Self {
            scenario,
            home,
            a,
            b,
        })
    }

    async fn start(&self) -> Host {
        let mut component = self.scenario.component("replicator");
        component["namespaces"] = json!([self.home, self.a, self.b]);
        let host = self.scenario.host(&[component], [""; 0]);
        host.ready().await;
        host
    }

    fn api<K: Kind>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.scenario.cluster.client(), namespace)
    }

    async fn create<K: Kind>(&self, namespace: &str, name: &str, targets: &[&str], value: &str) {
        let annotations = (!targets.is_empty()).then(|| json!({REPLICATE_TO: targets.join(",")}));
        let object = json!({
            "metadata": {"name": name, "annotations": annotations},
            "data": {"value": value},
        });
        self.scenario
            .cluster
            .create(&K::url_path(&(), Some(namespace)), object)
            .await;
    }

    async fn edit<K: Kind>(&self, namespace: &str, name: &str, patch: Value) {
        self.api::<K>(namespace)
            .patch(name, &PatchParams::default(), &Patch::Merge(patch))
            .await
            .unwrap();
    }

    async fn delete<K: Kind>(&self, namespace: &str, name: &str) {
        self.api::<K>(namespace)
            .delete(name, &DeleteParams::default())
            .await
            .unwrap();
    }

    /// Waits until the object holds exactly `value`, or for `None` until it is gone.
    async fn expect<K: Kind>(&self, namespace: &str, name: &str, value: Option<&str>) {
        let (api, wanted) = (
            self.api::<K>(namespace),
            value.map(|text| json!({"value": text})),
        );
        eventually(
            &format!("the {} {namespace}/{name} to hold {value:?}", K::kind(&())),
            async || {
                let data = api
                    .get_opt(name)
                    .await
                    .unwrap()
                    .map(|object| json!(object)["data"].take());
                if data == wanted { Ok(()) } else { Err(data) }
            },
        )
        .await;
    }
}

fn annotate(targets: Option<&str>) -> Value {
    json!({"metadata": {"annotations": {REPLICATE_TO: targets}}})
}

#[tokio::test]
async fn sources_are_copied_and_followed() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    // One is there before the host, and one comes after.
    fixture
        .create::<ConfigMap>(&fixture.home, "shared", &[&fixture.a], FIRST)
        .await;
    let _host = fixture.start().await;
    fixture
        .create::<Secret>(&fixture.home, "shared", &[&fixture.a], FIRST)
        .await;
    fixture
        .expect::<ConfigMap>(&fixture.a, "shared", Some(FIRST))
        .await;
    fixture
        .expect::<Secret>(&fixture.a, "shared", Some(FIRST))
        .await;
    let event = fixture.scenario.event("Replicated").await;
    assert_eq!(
        (&event["type"], &event["involvedObject"]["name"]),
        (&json!("Normal"), &json!("shared"))
    );

    async fn check<K: Kind>(fixture: &Fixture) {
        fixture
            .edit::<K>(&fixture.home, "shared", json!({"data": {"value": SECOND}}))
            .await;
        fixture
            .expect::<K>(&fixture.a, "shared", Some(SECOND))
            .await;
        fixture.expect::<K>(&fixture.b, "shared", None).await;
    }
    check::<ConfigMap>(&fixture).await;
    check::<Secret>(&fixture).await;
}

#[tokio::test]
async fn edited_and_deleted_copies_are_repaired() {
    async fn check<K: Kind>(fixture: &Fixture) {
        fixture
            .create::<K>(&fixture.home, "shared", &[&fixture.a], FIRST)
            .await;
        fixture.expect::<K>(&fixture.a, "shared", Some(FIRST)).await;
        fixture
            .edit::<K>(
                &fixture.a,
                "shared",
                json!({"data": {"value": SECOND, "extra": SECOND}}),
            )
            .await;
        fixture.expect::<K>(&fixture.a, "shared", Some(FIRST)).await;
        fixture.delete::<K>(&fixture.a, "shared").await;
        fixture.expect::<K>(&fixture.a, "shared", Some(FIRST)).await;
    }
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    let _host = fixture.start().await;
    check::<ConfigMap>(&fixture).await;
    check::<Secret>(&fixture).await;
}

/// Three sources with copies in `a` and `b`.
async fn spread<K: Kind>(fixture: &Fixture) {
    for name in ["deleted", "unannotated", "narrowed"] {
        fixture
            .create::<K>(&fixture.home, name, &[&fixture.a, &fixture.b], FIRST)
            .await;
        fixture.expect::<K>(&fixture.a, name, Some(FIRST)).await;
        fixture.expect::<K>(&fixture.b, name, Some(FIRST)).await;
    }
}

async fn withdraw<K: Kind>(fixture: &Fixture) {
    fixture.delete::<K>(&fixture.home, "deleted").await;
    fixture
        .edit::<K>(&fixture.home, "unannotated", annotate(None))
        .await;
    fixture
        .edit::<K>(&fixture.home, "narrowed", annotate(Some(&fixture.b)))
        .await;
}

async fn expect_withdrawn<K: Kind>(fixture: &Fixture) {
    for name in ["deleted", "unannotated", "narrowed"] {
        fixture.expect::<K>(&fixture.a, name, None).await;
        fixture
            .expect::<K>(&fixture.b, name, (name == "narrowed").then_some(FIRST))
            .await;
    }
}

#[tokio::test]
async fn copies_go_when_the_source_or_its_annotation_does() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    let _host = fixture.start().await;
    tokio::join!(spread::<ConfigMap>(&fixture), spread::<Secret>(&fixture));
    tokio::join!(
        withdraw::<ConfigMap>(&fixture),
        withdraw::<Secret>(&fixture)
    );
    tokio::join!(
        expect_withdrawn::<ConfigMap>(&fixture),
        expect_withdrawn::<Secret>(&fixture)
    );
}

#[tokio::test]
async fn copies_go_even_if_the_host_was_down_when_they_were_withdrawn() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    let host = fixture.start().await;
    tokio::join!(spread::<ConfigMap>(&fixture), spread::<Secret>(&fixture));
    assert!(host.stop().await.success());
    tokio::join!(
        withdraw::<ConfigMap>(&fixture),
        withdraw::<Secret>(&fixture)
    );
    fixture
        .expect::<ConfigMap>(&fixture.a, "deleted", Some(FIRST))
        .await;
    let _host = fixture.start().await;
    tokio::join!(
        expect_withdrawn::<ConfigMap>(&fixture),
        expect_withdrawn::<Secret>(&fixture)
    );
}

#[tokio::test]
async fn an_object_that_is_not_a_copy_gets_a_warning_and_is_never_touched() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    fixture
        .create::<ConfigMap>(&fixture.a, "shared", &[], SECOND)
        .await;
    let version = async || {
        fixture
            .api::<ConfigMap>(&fixture.a)
            .get("shared")
            .await
            .unwrap()
            .resource_version()
    };
    let before = version().await;
    let host = fixture.start().await;
    fixture
        .create::<ConfigMap>(&fixture.home, "shared", &[&fixture.a, &fixture.b], FIRST)
        .await;
    fixture
        .expect::<ConfigMap>(&fixture.b, "shared", Some(FIRST))
        .await;
    let event = fixture.scenario.event("NotACopy").await;
    assert_eq!(event["type"], "Warning");
    assert!(
        event["message"]
            .as_str()
            .unwrap()
            .contains(&format!("{}/shared", fixture.a)),
        "{event}"
    );

    fixture.delete::<ConfigMap>(&fixture.home, "shared").await;
    fixture
        .expect::<ConfigMap>(&fixture.b, "shared", None)
        .await;
    assert!(host.stop().await.success());
    assert_eq!(version().await, before);
}

#[tokio::test]
async fn targets_that_hang_do_not_starve_another_and_the_source_is_told() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    let Fixture {
        scenario,
        home,
        a,
        b,
    } = &fixture;
    let last = scenario.cluster.namespace().await;
    let mut targets = [a.as_str(), b.as_str(), last.as_str()];
    targets.sort_unstable();
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let healthy = format!("/namespaces/{}/", targets[2]);
    let _hanging = proxy.on(
        move |request| request.is("create", "configmaps") && !request.path.contains(&healthy),
        Fault::Stall,
    );
    let mut component = scenario.component("replicator");
    component["namespaces"] = json!([home, a, b, last]);
    let flags = args![
        "--kubeconfig",
        proxy.kubeconfig(),
        "--sync-timeout",
        "6s",
        "--request-timeout",
        "3s"
    ];
    let _host = scenario.host(&[component], flags);

    fixture
        .create::<ConfigMap>(home, "shared", &targets, FIRST)
        .await;
    let copies = fixture.api::<ConfigMap>(targets[2]);
    eventually("the copy", async || copies.get_opt("shared").await.unwrap()).await;
    assert_eq!(scenario.event("CopyFailed").await["type"], "Warning");
}
