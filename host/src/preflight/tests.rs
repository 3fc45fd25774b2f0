use davit_core::{
    guest::declaration::Declaration,
    guest::grants::{Grant, Rule},
};
use serde_json::{Value, json};

use super::{Loaded, Rbac, Survey, rbac};
use crate::{Builder, Certificate, ComponentConfig, Election, Options};

fn component(namespaces: &[&str], watches: Value, permissions: Value) -> Loaded {
    let declaration =
        json!({"controllers": [{"name": "main", "watches": watches}], "permissions": permissions});
    let mut config: ComponentConfig = "guest.wasm".parse().unwrap();
    config.namespaces = namespaces
        .iter()
        .map(|namespace| namespace.to_string())
        .collect();
    let declaration = Declaration::parse(declaration.to_string().as_bytes()).unwrap();
    Loaded {
        config,
        digest: String::new(),
        wit_version: String::new(),
        declaration,
    }
}

fn watch(group: &str, plural: &str, namespaced: bool) -> Value {
    let resource = json!({
        "group": group,
        "version": "v1",
        "kind": "Any",
        "plural": plural,
        "namespaced": namespaced,
    });
    json!({"name": plural, "resource": resource})
}

fn generate(
    options: Options,
    loaded: Vec<Loaded>,
    cluster_scoped: &[&str],
) -> Result<Rbac, String> {
    let cluster_scoped: Vec<_> = cluster_scoped
        .iter()
        .map(|resource| resource.parse().unwrap())
        .collect();
    rbac(
        &Builder::new(options),
        &Survey {
            loaded,
            ..Survey::default()
        },
        "davit",
        &cluster_scoped,
    )
}

/// Each rule as `NAMESPACE GROUP/RESOURCE NAMES VERBS`, with `-` for the cluster.
fn lines(rbac: &Rbac) -> Vec<String> {
    let words = |list: &Value| {
        list.as_array()
            .into_iter()
            .flatten()
            .map(|word| word.as_str().unwrap().to_owned())
            .collect()
    };
    let mut lines = Vec::new();
    for role in &rbac.objects {
        for rule in role["rules"].as_array().into_iter().flatten() {
            let [groups, resources, names, verbs]: [Vec<String>; 4] =
                ["apiGroups", "resources", "resourceNames", "verbs"]
                    .map(|field| words(&rule[field]));
            let place = role["metadata"]["namespace"].as_str().unwrap_or("-");
            lines.push(format!(
                "{place} {}/{} [{}] {}",
                groups[0],
                resources[0],
                names.join(","),
                verbs.join(",")
            ));
        }
    }
    lines
}

/// The lines of components, without those for events and for the host itself.
fn lines_of(loaded: Vec<Loaded>, cluster_scoped: &[&str]) -> (Vec<String>, Vec<String>) {
    let rbac = generate(Options::default(), loaded, cluster_scoped).unwrap();
    let theirs = lines(&rbac)
        .into_iter()
        .filter(|line| !line.starts_with("default ") && !line.contains("/events "));
    (theirs.collect(), rbac.warnings)
}

#[test]
fn the_hosts_own_needs_follow_its_flags() {
    let mut options = Options {
        namespace: Some("home".into()),
        ..Options::default()
    };
    let plain = [
        "home /events [] create,patch",
        "home /pods [] get",
        "home apps/replicasets [] get",
    ];
    assert_eq!(
        lines(&generate(options.clone(), vec![], &[]).unwrap()),
        plain
    );

    options.election = Some(Election {
        id: "lock".into(),
        namespace: Some("locks".into()),
        ..Election::default()
    });
    options.manager.metrics_certificate = Some(Certificate::SelfSigned);
    options.metrics_auth.authorize = false;
    let election = [
        "locks /events [] create,patch",
        "locks coordination.k8s.io/leases [] create",
        "locks coordination.k8s.io/leases [lock] get,list,update,watch",
    ];
    let expected = [
        &["- authentication.k8s.io/tokenreviews [] create"][..],
        &["home /configmaps [lock-rollouts] create,get,patch"],
        &plain,
        &["kube-system /configmaps [extension-apiserver-authentication] get"],
        &election,
    ]
    .concat();
    assert_eq!(lines(&generate(options, vec![], &[]).unwrap()), expected);
}

#[test]
fn a_narrowed_component_has_only_cluster_scoped_kinds_in_the_cluster_role() {
    let watches = json!([
        watch("", "secrets", true),
        watch("x.example", "planets", false)
    ]);
    let permissions = json!([
        {"resource": "nodes", "verbs": ["get"]},
        {"group": "x.example", "resource": "planets", "subresource": "status", "verbs": ["patch"]},
        {"group": "x.example", "resource": "stars", "verbs": ["get"]},
        {"group": "x.example", "resource": "moons", "verbs": ["get"]},
        {"resource": "services", "verbs": ["delete"], "namespaces": ["b"]},
    ]);
    let (lines, warnings) = lines_of(
        vec![component(&["b", "a"], watches, permissions)],
        &["stars.x.example"],
    );
    let expected = [
        "- /nodes [] get",
        "- x.example/planets [] list,watch",
        "- x.example/planets/status [] patch",
        "- x.example/stars [] get",
        "a /secrets [] list,watch",
        "a x.example/moons [] get",
        "b /secrets [] list,watch",
        "b /services [] delete",
        "b x.example/moons [] get",
    ];
    assert_eq!(lines, expected);
    assert!(
        matches!(&warnings[..], [only] if only.contains("--cluster-scoped moons.x.example")),
        "{warnings:?}"
    );
}

#[test]
fn a_guest_cannot_leave_its_namespaces_by_a_false_scope_or_a_wildcard() {
    let false_scope = component(&["a"], json!([watch("", "secrets", false)]), json!([]));
    let error = generate(Options::default(), vec![false_scope], &[])
        .err()
        .unwrap();
    assert!(error.contains("wrong scope for secrets"), "{error}");

    let all = json!([{"group": "*", "resource": "*", "subresource": "*", "verbs": ["get"]}]);
    let (lines, warnings) = lines_of(vec![component(&["a"], json!([]), all)], &[]);
    assert_eq!((lines, warnings.len()), (vec!["a */* [] get".into()], 1));
}

#[test]
fn names_are_kept_wherever_rbac_can_see_them() {
    let mut one = watch("", "secrets", true);
    one["fieldSelector"] = "metadata.name=key".into();
    let permissions = json!([
        {"resource": "secrets", "verbs": ["create", "patch", "deletecollection"], "names": ["key"]},
        {"resource": "pods", "subresource": "eviction", "verbs": ["create"], "names": ["y", "x"]},
    ]);
    let expected = [
        "- /pods/eviction [x,y] create",
        "- /secrets [] create",
        "- /secrets [key] list,patch,watch",
    ];
    assert_eq!(
        lines_of(vec![component(&[], json!([one]), permissions)], &[]).0,
        expected
    );
}

#[test]
fn verbs_that_are_no_calls_get_rules_where_the_server_checks_them() {
    let (rbac, certificates) = ("rbac.authorization.k8s.io", "certificates.k8s.io");
    let permissions = json!([
        {"group": rbac, "resource": "roles", "verbs": ["escalate"]},
        {"group": rbac, "resource": "clusterroles", "verbs": ["bind", "get"], "names": ["a#b?c"], "namespaces": ["a"]},
        {"group": certificates, "resource": "signers", "verbs": ["approve", "attest", "sign"], "names": ["a.example/*"]},
        {"resource": "users", "verbs": ["impersonate"], "names": ["https://a.example#b"]},
        {"group": "a.example", "resource": "policies", "verbs": ["use"], "namespaces": ["a"]},
    ]);
    let mut loaded = component(&["a"], json!([]), permissions);
    let grants = Grant::needed_by(&loaded.declaration);
    for grant in &grants {
        assert!(matches!(grant, Grant::Rule(rule) if rule.validate().is_ok()));
    }
    loaded.config.grants = Some(grants);
    let (mut lines, _) = lines_of(vec![loaded], &["policies.a.example"]);
    lines.sort();
    let expected = [
        "- /users [https://a.example#b] impersonate",
        "- certificates.k8s.io/signers [a.example/*] approve,attest,sign",
        "a a.example/policies [] use",
        "a rbac.authorization.k8s.io/clusterroles [a#b?c] bind",
        "a rbac.authorization.k8s.io/roles [] escalate",
    ];
    assert_eq!(lines, expected);
}

#[test]
fn what_a_wider_rule_includes_is_left_out_in_any_order() {
    let narrow = || {
        let permissions = json!([
            {"resource": "secrets", "verbs": ["get", "patch"], "names": ["key"]},
            {"group": "apps", "resource": "deployments", "subresource": "scale", "verbs": ["get"]},
        ]);
        component(&["a"], json!([]), permissions)
    };
    let wide = || {
        let permissions = json!([
            {"resource": "secrets", "verbs": ["get"]},
            {"group": "apps", "resource": "*", "verbs": ["get"]},
        ]);
        component(&[], json!([]), permissions)
    };
    for components in [vec![narrow(), wide()], vec![wide(), narrow()]] {
        assert_eq!(
            lines_of(components, &[]).0,
            [
                "- /secrets [] get",
                "- apps/* [] get",
                "a /secrets [key] patch"
            ]
        );
    }
}

#[test]
fn permissions_that_multiply_without_end_are_refused() {
    let many: Vec<_> = (0..256).map(|number| format!("n{number}")).collect();
    let permissions =
        json!([{"resource": "secrets", "verbs": ["get"], "names": many, "namespaces": many}]);
    let error = generate(
        Options::default(),
        vec![component(&[], json!([]), permissions)],
        &[],
    )
    .err()
    .unwrap();
    assert!(error.contains("declare fewer"), "{error}");
}

#[test]
fn the_operators_grants_narrow_the_rules_and_the_owner_check_is_among_them() {
    let mut guest = component(
        &[],
        json!([watch("", "secrets", true)]),
        json!([{"resource": "secrets", "verbs": ["get"]}]),
    );
    guest.declaration.controllers[0].watchdog =
        serde_json::from_value(json!({"checker": "dnsOwner"})).unwrap();
    let grant = |group, resource, verbs: &[&str], names: &[&str]| {
        let mut rule = Rule::new(group, resource, verbs);
        (rule.names, rule.namespaces) = (
            names.iter().map(|name| name.to_string()).collect(),
            vec!["a".into()],
        );
        Grant::Rule(rule)
    };
    guest.config.grants = Some(vec![
        grant("", "secrets", &["list", "watch", "delete"], &[]),
        grant("", "secrets", &["get"], &["key"]),
        grant("extensions.gardener.cloud", "dnsrecords", &["get"], &[]),
    ]);
    let lines = lines(&generate(Options::default(), vec![guest], &[]).unwrap());
    let expected = [
        "a /events [] create,patch",
        "a /secrets [] list,watch",
        "a /secrets [key] get",
        "a extensions.gardener.cloud/dnsrecords [] get",
    ];
    assert_eq!(
        lines
            .iter()
            .filter(|line| !line.starts_with("default "))
            .collect::<Vec<_>>(),
        expected
    );
}
