use std::path::Path;

use serde_json::{Value, json};

use super::*;

fn parse(json: &Value) -> Result<Declaration, DeclarationError> {
    Declaration::parse(json.to_string().as_bytes())
}

pub(super) fn full() -> Value {
    let maps =
        json!({"version": "v1", "kind": "ConfigMap", "plural": "configmaps", "namespaced": true});
    json!({
        "controllers": [{
            "name": "c",
            "initialKeys": [{}],
            "watches": [{"name": "w", "resource": maps, "labelSelector": "a=b",
                "triggers": ["ownKey", {"owner": maps}]}],
        }],
        "permissions": [{"group": "*", "resource": "*", "verbs": ["deletecollection"],
            "names": ["a"]}],
        "webhooks": [{"name": "w", "type": "validating", "rules": [{"resource": maps, "operations": ["CREATE"]}]}],
        "conversions": [{"versions": ["v1", "v2"], "resource":
            {"group": "a.example", "version": "v1", "kind": "A", "plural": "as", "namespaced": true}}],
        "crds": [{"metadata": {"name": "as.a.example"}, "spec": {"group": "a.example",
            "names": {"plural": "as"}, "versions": [{"name": "v1", "storage": true}]}}],
        "hosts": ["*.example.com:8443"],
        "checks": [{"name": "fresh", "probe": "readiness"}],
        "metrics": [{"name": "m", "kind": "histogram", "help": "M.", "labels": ["a"],
            "buckets": [1, 2]}],
    })
}

#[test]
fn a_name_is_enough_and_needs_no_cluster() {
    let declaration = parse(&json!({"controllers": [{"name": "c"}]})).unwrap();
    assert_eq!(declaration.controllers[0].workers, 1);
    assert!(!declaration.needs_cluster());
    assert!(parse(&full()).unwrap().needs_cluster());
    let nothing = parse(&json!({"controllers": []})).unwrap_err();
    assert!(nothing.problem.contains("at least one controller"));
    let guarded = json!({"controllers": [{"name": "c", "watchdog": {"checker": "dnsOwner"}}]});
    assert!(parse(&guarded).unwrap().needs_cluster());
}

#[test]
fn an_unknown_field_or_a_wrong_value_is_refused_with_its_path() {
    for (path, value, problem) in [
        ("extra", json!(1), "unknown field"),
        ("webhooks[0].name", json!("A"), "lower-case"),
        ("webhooks[0].timeoutSeconds", json!(31), "1 to 30"),
        ("webhooks[0].objectSelector", json!("a>1"), "cannot use"),
        ("webhooks[0].reinvoke", json!(true), "only a mutating"),
        ("webhooks[0].rules[0].operations", json!([]), "at least one"),
        (
            "webhooks[0].rules[0].resource",
            json!({"group": "coordination.k8s.io", "version": "v1", "kind": "Lease", "plural": "leases", "namespaced": true}),
            "whole cluster",
        ),
        ("conversions[0].versions", json!(["v2", "v3"]), "the hub"),
        ("crds[0].metadata.name", json!("bs.a.example"), "a dot and"),
        (
            "crds[0].spec.versions[0].name",
            json!("v3"),
            "conversion lacks",
        ),
        ("crds[0].spec.versions", json!([]), "exactly one"),
        (
            "controllers",
            json!([{"name": "c"}, {"name": "c"}]),
            "used twice",
        ),
        ("controllers[0].name", json!("a/b"), "letters"),
        ("controllers[0].workers", json!(0), "1 to 256"),
        ("controllers[0].workers", json!(257), "1 to 256"),
        ("controllers[0].workers", json!("two"), "invalid type"),
        ("controllers[0].resyncMs", json!(999), "at least 1000"),
        (
            "controllers[0].backoff",
            json!({"baseMs": 2, "maxMs": 1}),
            "at most",
        ),
        (
            "controllers[0].watchdog",
            json!({"checker": "guest", "intervalMs": 0}),
            "at least 100",
        ),
        (
            "controllers[0].initialKeys",
            json!(vec![json!({}); 257]),
            "more than 256",
        ),
        (
            "controllers[0].initialKeys[0]",
            json!({"name": "a\n"}),
            "control character",
        ),
        (
            "controllers[0].watches[0].labelselector",
            json!(""),
            "unknown field",
        ),
        (
            "controllers[0].watches[0].labelSelector",
            json!("a in b"),
            "label selector",
        ),
        (
            "controllers[0].watches[0].fieldSelector",
            json!("a"),
            "field selector",
        ),
        (
            "controllers[0].watches[0].namespace",
            json!("a.b"),
            "lower-case",
        ),
        (
            "controllers[0].watches[0].resource",
            json!({"version": "v1"}),
            "missing field",
        ),
        (
            "controllers[0].watches[0].triggers[0]",
            json!("parent"),
            "unknown variant",
        ),
        (
            "controllers[0].watches[0].indexes",
            json!(["a", "a"]),
            "used twice",
        ),
        ("permissions[0].resource", json!(""), "lower-case"),
        ("permissions[0].verbs", json!([]), "at least one"),
        ("permissions[0].names[0]", json!(".."), "neither"),
        ("hosts[0]", json!("https://example.com"), "is not like"),
        ("hosts[0]", json!("*"), "is not like"),
        ("checks[0].probe", json!("startup"), "unknown variant"),
        ("metrics[0].name", json!("davit_m"), "the host reserves"),
        ("metrics[0].name", json!("1m"), "digit"),
        ("metrics[0].labels[0]", json!("le"), "the host reserves"),
        ("metrics[0].buckets", json!([2, 2]), "ascending"),
    ] {
        let mut declaration = full();
        let steps = path.split(['.', '[', ']']).filter(|step| !step.is_empty());
        *steps.fold(&mut declaration, |node, step| match step.parse::<usize>() {
            Ok(position) => &mut node[position],
            Err(_) => &mut node[step],
        }) = value;
        let error = parse(&declaration).unwrap_err();
        assert!(
            error.path == path && error.problem.contains(problem),
            "{path}: {error}"
        );
    }
}

#[test]
fn broken_and_huge_input_gets_a_short_error() {
    let (trailing, padded) = (
        format!("{} x", full()),
        format!("{}{}", full(), " ".repeat(8 << 20)),
    );
    let long_field = json!({"x".repeat(100_000): 1}).to_string();
    for json in [
        "",
        "{",
        "null",
        &"[".repeat(10_000),
        &trailing,
        &padded,
        &long_field,
    ] {
        assert!(
            Declaration::parse(json.as_bytes())
                .unwrap_err()
                .to_string()
                .len()
                < 4096
        );
    }
}

#[test]
fn the_published_schema_is_up_to_date() {
    const REWRITE: &str = "UPDATE_GENERATED";
    let crate_root = Path::new(env!("CARGO_MANIFEST_DIR"));
    if crate_root.join("Cargo.toml.orig").exists() {
        return eprintln!("skipped: a packaged crate has no wit/ beside it");
    }
    let path = crate_root.join("../../../wit/declaration.schema.json");
    let schema = schemars::schema_for!(Declaration);
    if std::env::var_os(REWRITE).is_some() {
        std::fs::write(&path, serde_json::to_string_pretty(&schema).unwrap() + "\n").unwrap();
    }
    // Compared as values, since the order of keys depends on serde_json's features.
    let published: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    assert!(
        published == *schema.as_value(),
        "wit/declaration.schema.json is stale; run this test with {REWRITE}=1"
    );
}
