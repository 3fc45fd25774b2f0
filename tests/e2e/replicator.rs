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

use crate::support::{Host, Scenario, eventually};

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
        let object = json!({"metadata": {"name": name, "annotations": annotations}, "data": {"value": value}});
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
            value.map(|it| json!({"value": it})),
        );
        eventually(
            &format!("the {} {namespace}/{name} to hold {value:?}", K::kind(&())),
            async || {
                let data = api
                    .get_opt(name)
                    .await
                    .unwrap()
                    .map(|it| json!(it)["data"].take());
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
    let Some(it) = Fixture::new().await else {
        return;
    };
    // One is there before the host, and one comes after.
    it.create::<ConfigMap>(&it.home, "shared", &[&it.a], FIRST)
        .await;
    let _host = it.start().await;
    it.create::<Secret>(&it.home, "shared", &[&it.a], FIRST)
        .await;
    it.expect::<ConfigMap>(&it.a, "shared", Some(FIRST)).await;
    it.expect::<Secret>(&it.a, "shared", Some(FIRST)).await;
    let event = it.scenario.event("Replicated").await;
    assert_eq!(
        (&event["type"], &event["involvedObject"]["name"]),
        (&json!("Normal"), &json!("shared"))
    );

    async fn check<K: Kind>(it: &Fixture) {
        it.edit::<K>(&it.home, "shared", json!({"data": {"value": SECOND}}))
            .await;
        it.expect::<K>(&it.a, "shared", Some(SECOND)).await;
        it.expect::<K>(&it.b, "shared", None).await;
    }
    check::<ConfigMap>(&it).await;
    check::<Secret>(&it).await;
}

#[tokio::test]
async fn edited_and_deleted_copies_are_repaired() {
    async fn check<K: Kind>(it: &Fixture) {
        it.create::<K>(&it.home, "shared", &[&it.a], FIRST).await;
        it.expect::<K>(&it.a, "shared", Some(FIRST)).await;
        it.edit::<K>(
            &it.a,
            "shared",
            json!({"data": {"value": SECOND, "extra": SECOND}}),
        )
        .await;
        it.expect::<K>(&it.a, "shared", Some(FIRST)).await;
        it.delete::<K>(&it.a, "shared").await;
        it.expect::<K>(&it.a, "shared", Some(FIRST)).await;
    }
    let Some(it) = Fixture::new().await else {
        return;
    };
    let _host = it.start().await;
    check::<ConfigMap>(&it).await;
    check::<Secret>(&it).await;
}

/// Three sources with copies in `a` and `b`.
async fn spread<K: Kind>(it: &Fixture) {
    for name in ["deleted", "unannotated", "narrowed"] {
        it.create::<K>(&it.home, name, &[&it.a, &it.b], FIRST).await;
        it.expect::<K>(&it.a, name, Some(FIRST)).await;
        it.expect::<K>(&it.b, name, Some(FIRST)).await;
    }
}

async fn withdraw<K: Kind>(it: &Fixture) {
    it.delete::<K>(&it.home, "deleted").await;
    it.edit::<K>(&it.home, "unannotated", annotate(None)).await;
    it.edit::<K>(&it.home, "narrowed", annotate(Some(&it.b)))
        .await;
}

async fn expect_withdrawn<K: Kind>(it: &Fixture) {
    for name in ["deleted", "unannotated", "narrowed"] {
        it.expect::<K>(&it.a, name, None).await;
        it.expect::<K>(&it.b, name, (name == "narrowed").then_some(FIRST))
            .await;
    }
}

#[tokio::test]
async fn copies_go_when_the_source_or_its_annotation_does() {
    let Some(it) = Fixture::new().await else {
        return;
    };
    let _host = it.start().await;
    tokio::join!(spread::<ConfigMap>(&it), spread::<Secret>(&it));
    tokio::join!(withdraw::<ConfigMap>(&it), withdraw::<Secret>(&it));
    tokio::join!(
        expect_withdrawn::<ConfigMap>(&it),
        expect_withdrawn::<Secret>(&it)
    );
}

#[tokio::test]
async fn copies_go_even_if_the_host_was_down_when_they_were_withdrawn() {
    let Some(it) = Fixture::new().await else {
        return;
    };
    let host = it.start().await;
    tokio::join!(spread::<ConfigMap>(&it), spread::<Secret>(&it));
    assert!(host.stop().await.success());
    tokio::join!(withdraw::<ConfigMap>(&it), withdraw::<Secret>(&it));
    it.expect::<ConfigMap>(&it.a, "deleted", Some(FIRST)).await;
    let _host = it.start().await;
    tokio::join!(
        expect_withdrawn::<ConfigMap>(&it),
        expect_withdrawn::<Secret>(&it)
    );
}

#[tokio::test]
async fn an_object_that_is_not_a_copy_gets_a_warning_and_is_never_touched() {
    let Some(it) = Fixture::new().await else {
        return;
    };
    it.create::<ConfigMap>(&it.a, "shared", &[], SECOND).await;
    let version = async || {
        it.api::<ConfigMap>(&it.a)
            .get("shared")
            .await
            .unwrap()
            .resource_version()
    };
    let before = version().await;
    let host = it.start().await;
    it.create::<ConfigMap>(&it.home, "shared", &[&it.a, &it.b], FIRST)
        .await;
    it.expect::<ConfigMap>(&it.b, "shared", Some(FIRST)).await;
    let event = it.scenario.event("NotACopy").await;
    assert_eq!(event["type"], "Warning");
    assert!(
        event["message"]
            .as_str()
            .unwrap()
            .contains(&format!("{}/shared", it.a)),
        "{event}"
    );

    it.delete::<ConfigMap>(&it.home, "shared").await;
    it.expect::<ConfigMap>(&it.b, "shared", None).await;
    assert!(host.stop().await.success());
    assert_eq!(version().await, before);
}
