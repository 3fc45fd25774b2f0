//! `host rbac`. The tests of the shipped guests all run under its output, which shows that the output is enough.

use std::collections::BTreeSet;

use davit_cluster::LocalCluster;
use serde_json::{Value, json};

use super::declaring;
use crate::{
    secure_metrics::scrape,
    support::{Answer, Host, Proxy, Scenario, args, documents, eventually, guest, skip},
};

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn words(list: &Value) -> impl Iterator<Item = String> {
    items(list).map(|item| item.as_str().unwrap().into())
}

#[test]
fn the_output_is_the_same_in_any_order_and_either_format_and_has_no_wildcard() {
    let mut flags = ["replicator", "webapp", "reloader", "rotator"]
        .map(|name| args!["--component", guest(name)]);
    let yaml = Answer::of("rbac", flags.concat()).success();
    flags.reverse();
    assert_eq!(Answer::of("rbac", flags.concat()).success(), yaml);
    let list = Answer::of(
        "rbac",
        [flags.concat(), args!["--output", "json"].into()].concat(),
    )
    .json();
    assert_eq!(
        list,
        json!({"apiVersion": "v1", "kind": "List", "items": documents(&yaml)})
    );
    assert!(
        yaml.contains("webapps/status") && !yaml.contains('*'),
        "{yaml}"
    );
}

#[tokio::test]
async fn a_host_uses_every_verb_of_every_rule() {
    let Some(scenario) = Scenario::with_generated_rbac().await else {
        return;
    };
    let target = scenario.cluster.namespace().await;
    let mut component = scenario.component("replicator");
    component["namespaces"] = json!([scenario.namespace, target]);
    let flags = args!["--leader-elect", "--metrics-secure"];
    let objects = scenario.generate_rbac(std::slice::from_ref(&component), &flags);
    let mut allowed = BTreeSet::new();
    for rule in objects.iter().flat_map(|role| items(&role["rules"])) {
        allowed.extend(words(&rule["verbs"]).flat_map(|verb| {
            words(&rule["resources"]).map(move |resource| (verb.clone(), resource))
        }));
    }

    // A pod that belongs to a ReplicaSet, and a Lease that another holds.
    let (labels, spec) = (
        json!({"app": "host"}),
        json!({"containers": [{"name": "host", "image": "host"}]}),
    );
    let set = json!({
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": spec},
    });
    let set = scenario
        .objects("apps/v1", "replicasets")
        .create(json!({"metadata": {"name": "set"}, "spec": set}))
        .await;
    let uid = &set["metadata"]["uid"];
    let owner = json!({
        "apiVersion": "apps/v1",
        "kind": "ReplicaSet",
        "name": "set",
        "uid": uid,
        "controller": true,
    });
    let pod = json!({"metadata": {"name": "pod", "ownerReferences": [owner]}, "spec": spec});
    scenario.objects("v1", "pods").create(pod).await;
    let leases = scenario.objects("coordination.k8s.io/v1", "leases");
    let held = json!({"holderIdentity": "another", "leaseDurationSeconds": 3600});
    leases
        .create(json!({"metadata": {"name": "davit"}, "spec": held}))
        .await;

    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    scenario.configure(&[component]);
    let config = scenario.path("config.yaml");
    let own = args![
        "--kubeconfig",
        proxy.kubeconfig(),
        "--config",
        config,
        "--namespace",
        scenario.namespace
    ];
    let quick = args![
        "--leader-election-lease-duration=4s",
        "--leader-election-renew-deadline=3s"
    ];
    let quick = [&quick[..], &args!["--leader-election-retry-period=500ms"]].concat();
    let host = Host::from_command(
        Host::command([&own[..], &flags, &quick].concat()).env("POD_NAME", "pod"),
    );
    eventually("a watch of the Lease", async || {
        proxy.open(|request| request.is("watch", "leases")) > 0
    })
    .await;
    leases
        .merge("davit", json!({"spec": {"leaseDurationSeconds": 1}}))
        .await;
    leases
        .until("davit", |lease| {
            lease["spec"]["holderIdentity"] != "another"
        })
        .await;
    leases.delete("davit").await;

    for plural in ["configmaps", "secrets"] {
        let sources = scenario.objects("v1", plural);
        let sent = async |verb| {
            eventually(verb, async || {
                !proxy
                    .requests(|request| request.is(verb, plural))
                    .is_empty()
            })
            .await
        };
        let metadata =
            json!({"name": "shared", "annotations": {"davit.example/replicate-to": target}});
        sources.create(json!({"metadata": metadata})).await;
        sent("create").await;
        // Twice, so that an event repeats.
        for (updates, value) in [(1, "b25l"), (2, "dHdv")] {
            sources
                .merge("shared", json!({"data": {"value": value}}))
                .await;
            eventually("an update", async || {
                proxy.requests(|request| request.is("update", plural)).len() >= updates
            })
            .await;
        }
        sources.delete("shared").await;
        sent("delete").await;
    }
    assert_eq!(scrape(&host, Some(scenario.user.token())).await.0, 403);
    scenario.put("config.yaml", "components: 7");
    assert_eq!(
        scenario.event("ConfigRefused").await["involvedObject"]["kind"],
        "ReplicaSet"
    );

    eventually("the calls to be just those allowed", async || {
        let calls = proxy.requests(|request| !request.resource().is_empty());
        let used: BTreeSet<_> = calls
            .iter()
            .map(|request| (request.verb().to_owned(), request.resource().to_owned()))
            .collect();
        if used == allowed {
            Ok(())
        } else {
            Err(&used ^ &allowed)
        }
    })
    .await;
    assert!(!host.log().contains("forbidden"));
}

#[tokio::test]
async fn the_scope_of_every_built_in_resource_is_the_api_servers() {
    let Some(scenario) = Scenario::new(&[]).await else {
        return;
    };
    let admin = scenario.cluster.admin();
    let get = async |path: String| admin.get::<Value>(&path).await.unwrap();
    let mut versions = vec![(String::new(), "/api/v1".to_owned())];
    for service in items(&get("/apis/apiregistration.k8s.io/v1/apiservices".into()).await["items"])
    {
        // The groups of other tests' CRDs have another value.
        let is_built_in =
            service["metadata"]["labels"]["kube-aggregator.kubernetes.io/automanaged"] == "onstart";
        if let (true, Some(group)) = (is_built_in, service["spec"]["group"].as_str()) {
            versions.push((
                group.into(),
                format!(
                    "/apis/{group}/{}",
                    service["spec"]["version"].as_str().unwrap()
                ),
            ));
        }
    }
    let (mut permissions, mut cluster_scoped) = (Vec::new(), BTreeSet::new());
    for (group, path) in versions {
        for entry in items(&get(path).await["resources"])
            .filter(|resource| !resource["name"].as_str().unwrap().contains('/'))
        {
            permissions.push(json!({"group": group, "resource": entry["name"], "verbs": ["get"]}));
            cluster_scoped.extend(
                (entry["namespaced"] == false).then(|| entry["name"].as_str().unwrap().to_owned()),
            );
        }
    }
    assert!(
        cluster_scoped.contains("clusterroles"),
        "{cluster_scoped:?}"
    );
    let file = declaring(
        &scenario.dir,
        "all",
        json!({"controllers": [{"name": "main"}], "permissions": permissions}),
    );
    scenario.configure(&[json!({"source": file, "namespaces": ["narrow"]})]);
    let answer = Answer::of("rbac", args!["--config", scenario.path("config.yaml")]);
    assert_eq!(answer.stderr, "");
    let role = documents(&answer.success())
        .into_iter()
        .find(|document| document["kind"] == "ClusterRole")
        .unwrap();
    assert_eq!(
        items(&role["rules"])
            .flat_map(|rule| words(&rule["resources"]))
            .collect::<BTreeSet<_>>(),
        cluster_scoped
    );
}

#[tokio::test]
async fn kubectl_reads_names_that_look_like_other_yaml_as_they_are() {
    let Some(scenario) = Scenario::new(&[]).await else {
        return;
    };
    let Some(kubectl) = LocalCluster::find_program("kubectl") else {
        return skip("kubectl is not installed");
    };
    let mut names = [
        "no",
        "y",
        "null",
        "~",
        "0755",
        "1e3",
        "1_000",
        "0b1",
        "2001-01-01",
        "a: b",
        "- c",
        "<<",
        "d\u{2028}e",
    ];
    names.sort_unstable();
    let permissions = json!([{"resource": "secrets", "verbs": ["get"], "names": names}]);
    let file = declaring(
        &scenario.dir,
        "odd",
        json!({"controllers": [{"name": "main"}], "permissions": permissions}),
    );
    scenario.put(
        "rbac.yaml",
        Answer::of(
            "rbac",
            args!["--component", file, "--namespace", scenario.namespace],
        )
        .success(),
    );
    let mut apply = std::process::Command::new(kubectl);
    apply
        .env_clear()
        .env("HOME", scenario.dir.path())
        .env("KUBECONFIG", scenario.cluster.kubeconfig());
    let applied = Answer::of_command(apply.args(args![
        "apply",
        "--output=json",
        "-f",
        scenario.path("rbac.yaml")
    ]))
    .json();
    assert_eq!(
        applied["items"][1]["rules"][1]["resourceNames"],
        json!(names)
    );
}
