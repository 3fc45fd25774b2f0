//! Estimates, comparisons and limits. The end-to-end tests compare estimates with a real server.

use std::sync::Arc;

use davit_core::{
    Key, ResourceType,
    guest::imports::{Operation, PatchType, Request},
};
use serde_json::{Value, json};

use super::{
    change::{ChangeVerb, differences},
    estimate,
    findings::{Collector, Counts, Detail, Findings},
    inputs::{Inputs, SyncInputs, Turn},
    overlay::{ObjectId, Overlay},
};
use crate::{Allowance, ShadowLimits, redaction::SecretValues};

fn patch(kind: &str, how: PatchType, body: &Value) -> Request {
    let resource = ResourceType::namespaced("v1", kind, &format!("{}s", kind.to_lowercase()));
    let operation = Operation::Patch(how, body.to_string().into());
    let options = vec![("fieldManager".into(), "me".into())];
    Request::new(
        resource,
        "team".into(),
        "a".into(),
        String::new(),
        operation,
        options,
    )
    .unwrap()
}

/// The overlay of a sync that takes one object through `states`.
fn overlay(kind: &str, states: &[Value]) -> Overlay {
    let (request, mut overlay) = (
        patch(kind, PatchType::Merge, &json!({})),
        Overlay::default(),
    );
    let state = |value: &Value| Some(value.clone()).filter(|value| !value.is_null());
    for step in states.windows(2) {
        let (from, id) = (state(&step[0]).map(Arc::new), ObjectId::of(&request));
        overlay.note(id, request.resource(), from, &mut state(&step[1]), false);
    }
    overlay
}

fn findings(serving: &Overlay, candidate: &Overlay) -> Findings {
    let mut collector = Collector::new(Detail::FULL);
    let found = differences(serving, candidate);
    collector.add(
        ("web/main", &Key::singleton()),
        found,
        None,
        SecretValues::default,
    );
    collector.sorted()
}

fn object(data: Value) -> Value {
    json!({"metadata": {"name": "a", "resourceVersion": "1"}, "data": data})
}

#[test]
fn only_what_the_candidate_does_differently_is_a_change() {
    use ChangeVerb::*;
    let (a, b, none) = (object(json!("a")), object(json!("b")), Value::Null);
    let states = |names: &str| {
        Vec::from_iter(names.chars().map(|name| match name {
            'a' => a.clone(),
            'b' => b.clone(),
            _ => none.clone(),
        }))
    };
    for (serving, candidate, verbs) in [
        ("", "ab", &[Update][..]),
        ("ab", "ab", &[]),
        ("ab", "", &[Update]),
        ("", "aba", &[]),
        ("", "a-", &[Delete]),
        ("a-", "a-", &[]),
        ("a-", "", &[Skip]),
        ("", "-a", &[Create]),
        ("-a", "", &[Skip]),
        ("", "-a-", &[]),
        ("", "a-a", &[Delete, Create]),
    ] {
        let found = findings(
            &overlay("Pod", &states(serving)),
            &overlay("Pod", &states(candidate)),
        );
        let found: Vec<_> = found.changes.iter().map(|change| change.verb).collect();
        assert_eq!(found, verbs, "{serving:?} against {candidate:?}");
    }
}

#[test]
fn status_and_events_do_not_count_and_a_deletion_that_finalizers_delay_does() {
    let plain = json!({"metadata": {"name": "a", "finalizers": ["x"]}});
    let with = |extra: Value| {
        let mut object = plain.clone();
        json_patch::merge(&mut object, &extra);
        object
    };
    let counts =
        |kind, states: &[Value]| findings(&Overlay::default(), &overlay(kind, states)).counts;
    let status = counts(
        "Pod",
        &[plain.clone(), with(json!({"status": {"ready": true}}))],
    );
    assert_eq!(
        status,
        Counts {
            status_only: 1,
            ..Counts::default()
        }
    );
    assert_eq!(
        counts("Event", &[Value::Null, plain.clone()]),
        Counts::default()
    );
    let deleted = counts(
        "Pod",
        &[
            plain.clone(),
            estimate::delete(plain.clone(), "now").unwrap(),
        ],
    );
    assert_eq!(
        deleted,
        Counts {
            deleted: 1,
            ..Counts::default()
        }
    );
}

#[test]
fn a_secrets_diff_says_which_values_change_and_shows_none() {
    let secret = |value: &str| {
        let annotations = json!({"applied": format!("{{ {value} }}"), "copy": format!("see {value}"), "short": "is same"});
        json!({"metadata": {"annotations": annotations}, "data": {"same": "c2FtZQ==", "other": value}})
    };
    let changed = overlay(
        "Secret",
        &[secret("Zmlyc3QgdmFsdWU="), secret("b3RoZXIgdmFsdWU=")],
    );
    let diff = &findings(&Overlay::default(), &changed).changes[0].diff;
    assert!(!diff.contains('=') && !diff.contains("is same"), "{diff}");
    let changed_lines = diff.lines().filter(|line| line.starts_with('+'));
    assert_eq!(
        changed_lines
            .filter(|line| line.contains("*** (after)"))
            .count(),
        2,
        "{diff}"
    );
}

#[test]
fn a_share_is_of_the_keys_and_is_rounded_up() {
    let limits = ShadowLimits::default();
    let exceeded = |keys, changed| {
        Counts {
            keys,
            changed,
            ..Counts::default()
        }
        .exceeded(&limits)
    };
    assert!(exceeded(1, 1).is_empty() && exceeded(30, 3).is_empty() && exceeded(31, 4).is_empty());
    assert_eq!(
        exceeded(30, 4),
        ["it would change 4 objects, and maxChanged is 10% of 30 keys"]
    );
    assert_eq!(Allowance::Percent(7.0).of(100), 7);
}

#[test]
fn both_syncs_get_the_same_random_bytes_whatever_else_they_draw() {
    let shared = Inputs::new();
    let [first, second] =
        [Turn::First, Turn::Second].map(|turn| SyncInputs::new(shared.clone(), turn));
    first.random(16);
    let draws = |inputs: &SyncInputs| [inputs.random(32), inputs.random(32)];
    let drawn = draws(&first);
    assert_eq!(drawn, draws(&second));
    assert_ne!(drawn[0], drawn[1]);
    assert_ne!(drawn, draws(&SyncInputs::new(Inputs::new(), Turn::Alone)));
    assert_eq!(first.wall_clock(), second.wall_clock());
}

#[test]
fn an_estimated_apply_removes_what_its_manager_gives_up_and_keeps_the_rest() {
    let port = r#"k:{"port":80,"protocol":"TCP"}"#;
    let own = json!({"f:data": {"f:kept": {}, "f:dropped": {}, "f:shared": {}}, "f:ports": {port: {".": {}, "f:port": {}}}});
    let managers = json!([
        {"manager": "me", "operation": "Apply", "fieldsV1": own},
        {"manager": "you", "operation": "Update", "fieldsV1": {"f:data": {"f:shared": {}, "f:yours": {}}}},
    ]);
    let live = json!({
        "metadata": {"name": "a", "managedFields": managers},
        "data": {"kept": 1, "dropped": 1, "shared": 1, "yours": 1},
        "ports": [{"port": 80, "protocol": "TCP"}],
    });
    let config = json!({"metadata": {"name": "a"}, "data": {"kept": 2}, "ports": [{"port": 80}, {"port": 81}]});
    let applied = estimate::write(&patch("Pod", PatchType::Apply, &config), Some(&live)).unwrap();
    assert_eq!(applied["data"], json!({"kept": 2, "shared": 1, "yours": 1}));
    assert_eq!(
        applied["ports"],
        json!([{"port": 80, "protocol": "TCP"}, {"port": 81}])
    );
}

#[test]
fn no_patch_panics_an_estimate() {
    let live =
        json!({"metadata": {"name": "a"}, "data": "text", "spec": {"env": [1, {"name": []}]}});
    for body in [
        json!({"metadata": null}),
        json!({"stringData": {"a": 1}}),
        json!({"spec": {"env": [{"name": [], "$patch": "delete"}, {"name": 1}], "$retainKeys": 1}}),
        json!({"$patch": "replace"}),
    ] {
        for how in [PatchType::Merge, PatchType::Strategic, PatchType::Apply] {
            let result = estimate::write(&patch("Secret", how, &body), Some(&live));
            assert!(
                result.is_err() || result.is_ok_and(|object| object["metadata"]["name"] == "a")
            );
        }
    }
    let nest = [
        json!({"op": "add", "path": "/b", "value": {}}),
        json!({"op": "move", "from": "/spec", "path": "/b/a"}),
        json!({"op": "move", "from": "/b", "path": "/spec"}),
    ];
    let double = [
        json!({"op": "copy", "from": "", "path": "/-"}),
        json!({"op": "copy", "from": "", "path": "/+"}),
    ];
    for steps in [&nest[..], &double] {
        let endless = Value::from_iter(steps.iter().cycle().take(30_000).cloned());
        assert_eq!(
            estimate::write(&patch("Secret", PatchType::Json, &endless), Some(&live))
                .unwrap_err()
                .code,
            422
        );
    }
    let whole = json!([{"op": "replace", "path": "", "value": 7}]);
    assert_eq!(
        estimate::write(&patch("Secret", PatchType::Json, &whole), Some(&live))
            .unwrap_err()
            .code,
        422
    );
}
