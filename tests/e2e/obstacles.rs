//! The cluster is not as a guest expects: a kind is missing, a right is missing, an object is
//! malformed.

use davit_cluster::{Client, ClientOptions};
use davit_core::metrics::Metrics;
use http::Method;
use serde_json::{Value, json};

use crate::support::{
    Host, Proxy, Scenario, args, config_from, eventually, guest, rule, wat_guests::WatGuest,
};

pub const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

/// A namespaced kind that takes any content.
pub fn lax_crd(group: &str, kind: &str, plural: &str) -> Value {
    let schema = json!({
        "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
    });
    json!({
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [
                {
                    "name": "v1",
                    "served": true,
                    "storage": true,
                    "schema": schema,
                    "subresources": {"status": {}},
                },
            ],
        },
    })
}

/// Tries until the kind is served.
pub async fn create(client: &Client, path: &str, object: Value) {
    eventually("an object to be created", async || {
        client
            .json::<Value>(Method::POST, path, Some(&object))
            .await
    })
    .await;
}

#[tokio::test]
async fn a_kind_is_awaited_quietly_each_time_that_it_is_missing() {
    const GROUP: &str = "awaited.davit.example";
    let Some(scenario) = Scenario::new(&[rule(GROUP, "gadgets", "list watch")]).await else {
        return;
    };
    let (admin, proxy) = (
        scenario.cluster.admin(),
        Proxy::start(scenario.user.kubeconfig()).await,
    );
    scenario.put(
        "patient.wasm",
        WatGuest::watching(GROUP, "Gadget", "gadgets").build(),
    );
    let host = scenario.host(
        &[scenario.component("patient")],
        args!["--kubeconfig", proxy.kubeconfig()],
    );
    let open_watches = || proxy.open(|request| request.is("watch", "gadgets"));

    for _ in 0..2 {
        host.wait_for_trouble(
            "patient",
            "waiting",
            &["gadgets", GROUP, "install its CustomResourceDefinition"],
        )
        .await;
        eventually("no watch to be left", async || open_watches() == 0).await;
        assert_eq!(host.probe("/readyz").await.status, 500);
        let synced = host.successes("patient/main").await;

        create(&admin, CRDS, lax_crd(GROUP, "Gadget", "gadgets")).await;
        let gadget = json!({
            "apiVersion": format!("{GROUP}/v1"),
            "kind": "Gadget",
            "metadata": {"name": "one"},
        });
        create(
            &admin,
            &format!("/apis/{GROUP}/v1/namespaces/{}/gadgets", scenario.namespace),
            gadget,
        )
        .await;
        host.ready().await;
        host.wait_for_successes("patient/main", synced + 1).await;
        eventually("one watch", async || open_watches() == 1).await;
        assert_eq!(host.logged(&[r#""level":"ERROR""#]), [""; 0]);
        admin
            .json::<Value>(
                Method::DELETE,
                &format!("{CRDS}/gadgets.{GROUP}"),
                None::<&()>,
            )
            .await
            .unwrap();
    }
    assert!(
        (2..=3).contains(
            &host
                .logged(&["waiting for the cluster to serve this kind"])
                .len()
        )
    );
}

#[tokio::test]
async fn a_component_that_may_not_list_fails_alone_until_it_is_granted_that() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    scenario.put(
        "denied.wasm",
        WatGuest::watching("", "Secret", "secrets").build(),
    );
    let secrets = format!("/api/v1/namespaces/{}/secrets", scenario.namespace);
    scenario
        .cluster
        .create(&secrets, json!({"metadata": {"name": "one"}}))
        .await;
    let components = [
        scenario.component("misbehave"),
        scenario.component("denied"),
    ];
    let host = scenario.host(&components, ["--cache-sync-timeout", "10s"]);

    host.wait_for_trouble("denied", "failed", &["cannot list secrets", "RBAC"])
        .await;
    scenario.tell("good", json!({"do": "ok"})).await;
    scenario
        .wait_synced_by("good", &scenario.revision("misbehave"))
        .await;
    assert_eq!(
        (
            host.probe("/readyz/misbehave").await.status,
            host.probe("/readyz").await.status
        ),
        (200, 500)
    );

    scenario
        .user
        .grant(
            Some(&scenario.namespace),
            &[rule("", "secrets", "list watch")],
        )
        .await;
    host.ready().await;
    host.wait_for_successes("denied/main", 1).await;
}

#[tokio::test]
async fn an_object_that_does_not_fit_the_guests_type_fails_alone_and_names_the_field() {
    // A cluster of its own, since the guest's kind needs a looser schema than other tests give it.
    let Some(bed) = crate::controllers::own_cluster().await else {
        return;
    };
    let flags = args!["--component", guest("webapp")];
    crate::support::apply_generated_rbac(bed.cluster().kubeconfig(), &flags);
    let host = Host::spawn(flags.into_iter().chain(args![
        "--kubeconfig",
        bed.kubeconfig_for("default", "davit").await.unwrap()
    ]));
    let admin = Client::new(
        config_from(bed.cluster().kubeconfig()),
        ClientOptions::default(),
        &Metrics::default(),
    )
    .unwrap();
    create(&admin, CRDS, lax_crd("davit.example", "WebApp", "webapps")).await;
    for number in 0..10 {
        let spec = json!({
            "image": "nginx",
            "port": 80,
            "replicas": if number == 3 { json!("many") } else { json!(1) },
        });
        let metadata = json!({"name": format!("app-{number}")});
        let app = json!({
            "apiVersion": "davit.example/v1",
            "kind": "WebApp",
            "metadata": metadata,
            "spec": spec,
        });
        create(
            &admin,
            "/apis/davit.example/v1/namespaces/default/webapps",
            app,
        )
        .await;
    }
    host.wait_for_log(&[
        "it will be retried",
        "default/app-3",
        "spec.replicas",
        r#""attempt":3,"#,
    ])
    .await;
    eventually("nine Deployments", async || {
        let list = admin
            .get::<Value>("/apis/apps/v1/namespaces/default/deployments")
            .await
            .unwrap();
        list["items"].as_array().unwrap().len() == 9
    })
    .await;
    assert!(host.stop().await.success());
}
