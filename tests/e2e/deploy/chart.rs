//! What the chart renders.

use std::{collections::BTreeSet, fs};

use serde_json::{Value, json};

use super::{NAMESPACE, helm, items, of_kind, text};
use crate::support::{Answer, documents, guest, repository};

fn render(release: &str, values: &Value) -> Option<Answer> {
    helm(
        &repository("examples/deploy"),
        "/dev/null".as_ref(),
        &format!("template {release} chart"),
        values,
    )
}

/// The namespace, the name, the group, the resource and the verb. An empty namespace or name stands for all.
type Access = [String; 5];

fn accesses(objects: &[Value]) -> BTreeSet<Access> {
    let roles = ["Role", "ClusterRole"]
        .into_iter()
        .flat_map(|kind| of_kind(objects, kind));
    let mut all = BTreeSet::new();
    for role in roles.filter(|role| text(&role["metadata"]["name"]).starts_with("davit:")) {
        let namespace = role["metadata"]["namespace"].as_str().unwrap_or_default();
        for rule in items(&role["rules"]) {
            let (group, resource) = (text(&rule["apiGroups"][0]), text(&rule["resources"][0]));
            for name in items(rule.get("resourceNames").unwrap_or(&json!([""]))) {
                let access =
                    |verb| [namespace, text(name), group, resource, text(verb)].map(String::from);
                all.extend(items(&rule["verbs"]).iter().map(access));
            }
        }
    }
    all
}

fn beyond<'a>(some: &'a BTreeSet<Access>, others: &BTreeSet<Access>) -> Vec<&'a Access> {
    let covers = |wide: &Access, access: &Access| {
        let wildcards = ["", "", "*", "*", "*"];
        (0..5).all(|part| wide[part] == access[part] || wide[part] == wildcards[part])
    };
    some.iter()
        .filter(|access| !others.iter().any(|wide| covers(wide, access)))
        .collect()
}

#[test]
fn the_charts_rbac_allows_what_host_rbac_prints_and_no_more() {
    let all = [
        "get", "list", "watch", "create", "update", "patch", "delete",
    ];
    let tenants = json!([
        {
            "namespaces": ["a", "b"],
            "sources": ["oci://registry.example/*"],
            "actsIn": ["shared"],
            "crds": ["webapps.davit.example"],
            "grants": [
                {"resource": "services", "verbs": all},
                {"resource": "configmaps", "verbs": ["create", "patch", "mutate"], "names": ["one", "two"]},
                {"group": "apps", "resource": "deployments", "subresource": "*", "verbs": ["patch"], "namespaces": ["b", "elsewhere"]},
                {"resource": "pods", "verbs": ["get"], "namespaces": ["elsewhere"]},
                {"host": "api.example"},
            ],
            "clusterGrants": [{"resource": "nodes", "verbs": ["list", "watch"]}],
        },
        {
            "namespaces": ["c"],
            "sources": ["oci://registry.example/c:*"],
            "actsIn": ["*"],
            "grants": [{"group": "batch", "resource": "*", "subresource": "*", "verbs": ["*"]}],
        },
    ]);
    let mut replicator = documents(&crate::controllers::read(
        "examples/deploy/from-volume/config.yaml",
    ))
    .remove(0);
    replicator["components"][0]["source"] = json!(guest("replicator"));
    for values in [
        json!({}),
        json!({"sharding": false, "webhooks": {"enabled": false}}),
        json!({"tenants": tenants}),
        replicator,
    ] {
        let Some(rendered) = render("other", &values) else {
            return;
        };
        let (objects, dir) = (documents(&rendered.success()), tempfile::tempdir().unwrap());
        let config = text(&of_kind(&objects, "ConfigMap")[0]["data"]["config.yaml"]);
        fs::write(dir.path().join("config.yaml"), config).unwrap();
        let container =
            &of_kind(&objects, "Deployment")[0]["spec"]["template"]["spec"]["containers"][0];
        let arguments = items(&container["args"])
            .iter()
            .map(text)
            .filter(|argument| !argument.starts_with("--cache-dir"));
        let arguments =
            arguments.map(|argument| argument.replace("/etc/davit", dir.path().to_str().unwrap()));
        let own = ["--namespace", NAMESPACE, "--service-account", "other"].map(String::from);
        let printed = accesses(&documents(
            &Answer::of("rbac", arguments.chain(own)).success(),
        ));
        let rendered = accesses(&objects);
        assert!(printed.len() > 10);
        assert_eq!(
            (beyond(&printed, &rendered), beyond(&rendered, &printed)),
            (vec![], vec![]),
            "{values}"
        );
    }
}

#[test]
fn wrong_values_are_refused_by_name() {
    for (values, named) in [
        (json!({"replica": 3}), "replica"),
        (json!({"replicas": "two"}), "replicas"),
        (json!({"components": [{"source": "a.wasm"}]}), "grants"),
        (
            json!({"tenants": [{"namespaces": [], "sources": ["oci://r/*"], "grants": []}]}),
            "namespaces",
        ),
        (json!({"verifyKeys": ["cosign.pub"]}), "verifyKeys"),
    ] {
        let Some(answer) = render("davit", &values) else {
            return;
        };
        assert!(
            answer.code == Some(1) && answer.stderr.contains(named),
            "{answer:?}"
        );
    }
}

#[test]
fn monitoring_has_the_alerts_for_the_releases_own_job() {
    let values = json!({"monitoring": {"enabled": true, "labels": {"release": "prometheus"}}});
    let Some(rendered) = render("other", &values) else {
        return;
    };
    let objects = documents(&rendered.success());
    let alerts = crate::controllers::read("examples/deploy/chart/alerts.yaml");
    let rule = of_kind(&objects, "PrometheusRule")[0];
    assert_eq!(
        rule["spec"],
        documents(&alerts.replace("job=\"davit\"", "job=\"other\""))[0]
    );
    assert_eq!(rule["metadata"]["labels"]["release"], "prometheus");
    let (monitor, service) = (
        &of_kind(&objects, "ServiceMonitor")[0]["spec"],
        of_kind(&objects, "Service")[0],
    );
    assert_eq!(service["metadata"]["name"], "other");
    assert_eq!(
        monitor["selector"]["matchLabels"],
        service["metadata"]["labels"]
    );
    assert_eq!(
        monitor["endpoints"][0]["port"],
        service["spec"]["ports"][0]["name"]
    );
}
