use serde_json::{Value, json};

use super::*;
use crate::{ResourceType, guest::declaration::Declaration};

fn declaration(watches: Value, permissions: Value, hosts: Value) -> Declaration {
    let whole = json!({"controllers": [{"name": "c", "watches": watches}],
        "permissions": permissions, "hosts": hosts});
    Declaration::parse(whole.to_string().as_bytes()).unwrap()
}

fn calling(permissions: Value) -> Declaration {
    declaration(json!([]), permissions, json!([]))
}

/// A watch of ConfigMaps, with `more` settings.
fn watching(more: Value) -> Declaration {
    let resource =
        json!({"version": "v1", "kind": "ConfigMap", "plural": "configmaps", "namespaced": true});
    let mut watch = json!({"name": "w", "resource": resource});
    watch
        .as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    declaration(json!([watch]), json!([]), json!([]))
}

fn watching_nodes() -> Declaration {
    watching(
        json!({"resource": {"version": "v1", "kind": "Node", "plural": "nodes",
            "namespaced": false}}),
    )
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(Into::into).collect()
}

fn rule(resource: &str, verbs: &str, names: &str, namespaces: &str) -> Grant {
    let (verbs, names, namespaces) = (words(verbs), words(names), words(namespaces));
    Grant::Rule(Rule {
        resource: resource.into(),
        verbs,
        names,
        namespaces,
        ..Rule::default()
    })
}

fn admit(declaration: &Declaration, namespaces: &str, grants: &[Grant]) -> Result<Grants, String> {
    Grants::admit(declaration, &words(namespaces), Some(grants))
}

fn get_secret(grants: &Grants, namespace: &str, name: &str) -> Result<(), String> {
    let secrets = ResourceType::namespaced("v1", "Secret", "secrets");
    let request = Request::new(
        secrets,
        namespace.into(),
        name.into(),
        String::new(),
        Operation::Get,
        Vec::new(),
    );
    grants
        .check_request(&request.unwrap())
        .map_err(|refusal| refusal.to_string())
}

#[test]
fn the_lines_that_a_declaration_needs_admit_it_and_none_is_spare() {
    let mut declaration = watching(json!({"namespace": "a", "fieldSelector": "metadata.name=x"}));
    declaration.hosts = words("*.cdn.example db.example:8443");
    declaration.permissions = calling(json!([
        {"resource": "secrets", "verbs": ["patch"]},
        {"resource": "secrets", "verbs": ["get"]},
        {"group": "apps", "resource": "deployments", "subresource": "scale",
         "verbs": ["update"], "names": ["web"]},
    ]))
    .permissions;
    declaration.checks =
        serde_json::from_value(json!([{"name": "alive", "probe": "liveness"}])).unwrap();
    let needed = Grant::needed_by(&declaration);
    assert_eq!(needed.len(), 6);
    assert_eq!(
        needed[1].to_string(),
        r#"{"resource":"secrets","verbs":["get","patch"]}"#
    );
    admit(&declaration, "", &needed).unwrap();
    for left_out in &needed {
        let rest: Vec<Grant> = needed
            .iter()
            .filter(|grant| *grant != left_out)
            .cloned()
            .collect();
        assert!(
            admit(&declaration, "", &rest)
                .unwrap_err()
                .ends_with(&format!("add {left_out}"))
        );
    }
}

#[test]
fn only_a_wildcard_grants_a_wildcard() {
    let declaration = calling(json!([{"resource": "*", "verbs": ["get"]}]));
    assert!(admit(&declaration, "", &[rule("secrets", "*", "", "")]).is_err());
    assert!(admit(&declaration, "", &[rule("*", "*", "", "")]).is_ok());
    let status = calling(json!([{"resource": "pods", "subresource": "status", "verbs": ["get"]}]));
    assert!(admit(&status, "", &[rule("*", "*", "", "")]).is_err());
}

#[test]
fn the_operator_narrows_what_the_guest_left_open() {
    let declaration = calling(json!([{"resource": "secrets", "verbs": ["get"]}]));
    let lines = [
        rule("secrets", "get", "x", "a"),
        rule("secrets", "get", "y", "b c"),
    ];
    let grants = admit(&declaration, "a b", &lines).unwrap();
    assert_eq!(
        [("a", "x"), ("b", "y")].map(|(ns, name)| get_secret(&grants, ns, name)),
        [Ok(()), Ok(())]
    );
    let line = r#"add {"resource":"secrets","verbs":["get"],"names":["y"],"namespaces":["a"]} to its `grants`"#;
    assert!(get_secret(&grants, "a", "y").unwrap_err().ends_with(line));
    assert!(
        get_secret(&grants, "c", "y")
            .unwrap_err()
            .contains("outside the component's `namespaces`")
    );
    assert!(
        admit(&declaration, "d", &lines).is_err(),
        "nothing is left of the permission"
    );
}

#[test]
fn a_grant_gives_nothing_that_was_not_declared() {
    let grants = admit(&watching(json!({})), "", &[Grant::Rule(Rule::everything())]).unwrap();
    assert!(
        get_secret(&grants, "a", "x")
            .unwrap_err()
            .ends_with("that it declares, and to its `grants`")
    );
}

#[test]
fn every_name_and_namespace_that_the_guest_spells_out_must_be_granted() {
    let declaration = calling(
        json!([{"resource": "secrets", "verbs": ["get"], "names": ["x", "y"],
            "namespaces": ["a", "b"]}]),
    );
    let line = |names, namespaces| rule("secrets", "get", names, namespaces);
    assert!(admit(&declaration, "", &[line("x", ""), line("y z", "a b")]).is_ok());
    assert!(admit(&declaration, "", &[line("x", "a"), line("y", "b")]).is_err());
    assert!(admit(&declaration, "", &[line("", "a")]).is_err());
    assert!(admit(&declaration, "", &[line("x z", "")]).is_err());
    assert!(
        Grants::admit(&declaration, &words("a"), None)
            .unwrap_err()
            .contains("\"b\" is outside")
    );
}

#[test]
fn a_watch_reaches_where_it_may_both_list_and_watch() {
    let reach = |declaration: Declaration, namespaces, lines: &[Grant]| {
        let grants = admit(&declaration, namespaces, lines).ok()?;
        Some(
            grants
                .watch_namespaces(&declaration.controllers[0].watches[0])
                .to_string(),
        )
    };
    let maps = |verbs, names, namespaces| rule("configmaps", verbs, names, namespaces);
    let all = || watching(json!({}));
    assert_eq!(
        reach(
            all(),
            "",
            &[maps("list", "", "a b"), maps("watch", "", "b c")]
        )
        .unwrap(),
        "b"
    );
    assert_eq!(reach(all(), "b c", &[maps("*", "", "a b")]).unwrap(), "b");
    assert_eq!(reach(all(), "", &[maps("get list", "", "")]), None);
    assert_eq!(reach(all(), "", &[maps("*", "x", "")]), None);
    assert!(
        reach(
            watching(json!({"fieldSelector": "metadata.name=x"})),
            "",
            &[maps("*", "x", "")]
        )
        .is_some()
    );
    assert_eq!(
        reach(
            watching(json!({"fieldSelector": "metadata.name!=x"})),
            "",
            &[maps("*", "x", "")]
        ),
        None
    );
    assert_eq!(
        reach(
            watching(json!({"namespace": "a"})),
            "",
            &[maps("*", "", "b")]
        ),
        None
    );
    assert_eq!(
        reach(watching_nodes(), "a", &[rule("nodes", "*", "", "")]).unwrap(),
        "all namespaces"
    );
    assert_eq!(
        reach(watching_nodes(), "", &[rule("nodes", "*", "", "a")]),
        None
    );
}

#[test]
fn a_host_is_granted_by_a_pattern_that_holds_all_of_it() {
    for (granted, declared, admitted) in [
        ("api.example", "API.example", true),
        ("*.example", "api.example", true),
        ("*.example", "*.cdn.example", true),
        ("*.cdn.example", "cdn.example", false),
        ("cdn.example", "*.cdn.example", false),
        ("*.cdn.example", "notcdn.example", false),
        ("api.example", "a.api.example", false),
        ("api.example", "api.example:8443", false),
    ] {
        let declaration = declaration(json!([]), json!([]), json!([declared]));
        let result = admit(&declaration, "", &[Grant::Host(granted.parse().unwrap())]);
        assert_eq!(result.is_ok(), admitted, "{granted} for {declared}");
    }
}

#[test]
fn an_event_is_about_something_within_reach() {
    let may = |grants: &Grants, api_version: &str, kind: &str, namespace: &str| {
        let (api_version, kind, namespace) = (api_version.into(), kind.into(), namespace.into());
        grants
            .check_subject(&ObjectReference {
                api_version,
                kind,
                namespace,
                name: "x".into(),
                uid: String::new(),
            })
            .is_ok()
    };
    let maps = admit(
        &watching(json!({})),
        "",
        &[rule("configmaps", "*", "", "a")],
    )
    .unwrap();
    assert!(may(&maps, "v1", "ConfigMap", "a"));
    assert!(!may(&maps, "v1", "ConfigMap", "b") && !may(&maps, "v1", "ConfigMap", ""));
    assert!(!may(&maps, "v1", "Pod", "a") && !may(&maps, "x.example/v1", "ConfigMap", "a"));

    let nodes = Grants::admit(&watching_nodes(), &words("a"), None).unwrap();
    assert!(may(&nodes, "v1", "Node", "") && !may(&nodes, "v1", "Node", "a"));
    assert_eq!(
        (
            maps.event_namespaces().to_string(),
            nodes.event_namespaces().to_string()
        ),
        ("a".into(), "default".into())
    );

    let policies = calling(
        json!([{"group": "networking.k8s.io", "resource": "networkpolicies", "verbs": ["get"]}]),
    );
    let policies = Grants::admit(&policies, &words("a"), None).unwrap();
    assert!(may(&policies, "networking.k8s.io/v1", "NetworkPolicy", "a"));
    assert!(
        !may(&policies, "networking.k8s.io/v1", "NetworkPolicy", "")
            && !may(&policies, "networking.k8s.io/v1", "Ingress", "a")
    );
}

#[test]
fn the_owner_check_needs_a_grant_of_its_own_which_the_guest_cannot_use() {
    let whole = json!({"controllers": [{"name": "c", "watchdog": {"checker": "dnsOwner"}}]});
    let declaration = Declaration::parse(whole.to_string().as_bytes()).unwrap();
    assert!(
        admit(&declaration, "", &[])
            .unwrap_err()
            .contains("dnsrecords")
    );
    let line = Rule {
        namespaces: words("a"),
        ..Rule::new("extensions.gardener.cloud", "dnsrecords", &["get"])
    };
    let grants = admit(&declaration, "", &[Grant::Rule(line)]).unwrap();
    assert!(
        grants.check_owner_record("a", "x-owner").is_ok()
            && grants.check_owner_record("b", "x-owner").is_err()
    );
    let records = ResourceType::namespaced(
        "extensions.gardener.cloud/v1alpha1",
        "DNSRecord",
        "dnsrecords",
    );
    let request = Request::new(
        records,
        "a".into(),
        "x-owner".into(),
        String::new(),
        Operation::Get,
        Vec::new(),
    );
    assert!(grants.check_request(&request.unwrap()).is_err());
}
