//! Reading and cutting an object's bytes, against doing the same to a tree.

use davit_properties::{check, check_parser, json_object, json_string, near, spell};
use proptest::{collection::vec, option, prelude::*, sample::select};
use serde_json::{Value, json};

use super::*;
use crate::cache::fixtures::config_maps;

/// An object with the members that are not `None`.
fn members(fields: Vec<(&'static str, BoxedStrategy<Value>)>) -> BoxedStrategy<Value> {
    let member = |(name, values): (&'static str, _)| {
        option::weighted(0.7, values).prop_map(move |value| Some((name, value?)))
    };
    fields
        .into_iter()
        .map(member)
        .collect::<Vec<_>>()
        .prop_map(|members| members.into_iter().flatten().collect())
        .boxed()
}

fn any_object() -> BoxedStrategy<Value> {
    let text = || json_string().prop_map(Value::from).boxed();
    let one_of = |values: Value| select(values.as_array().unwrap().clone()).boxed();
    let list = |items| {
        vec(items, 0..3)
            .prop_map(|items: Vec<Value>| Value::from(items))
            .boxed()
    };
    let owner = members(vec![
        ("apiVersion", one_of(json!(["v1", "apps/v1"]))),
        ("kind", text()),
        ("name", text()),
        ("controller", one_of(json!([true, false, null]))),
    ]);
    let metadata = members(vec![
        ("namespace", text()),
        ("name", text()),
        ("uid", text()),
        ("resourceVersion", text()),
        ("generation", any::<i64>().prop_map(Value::from).boxed()),
        (
            "labels",
            prop_oneof![
                Just(Value::Null),
                members(vec![("a", text()), ("name", text())])
            ]
            .boxed(),
        ),
        ("annotations", members(vec![("managedFields", text())])),
        ("ownerReferences", list(owner)),
        (
            "deletionTimestamp",
            one_of(json!(["2020-01-01T00:00:00Z", null])),
        ),
        ("deletionGracePeriodSeconds", one_of(json!([0, 0, 30]))),
        ("finalizers", list(text())),
        ("managedFields", list(json_object())),
    ]);
    let metadata =
        prop_oneof![9 => metadata, 1 => members(vec![("managedFields", list(json_object()))])];
    let rest = members(vec![
        ("apiVersion", text()),
        ("kind", text()),
        ("spec", json_object()),
    ]);
    let join = |(mut object, metadata): (Value, Value)| {
        object["metadata"] = metadata;
        object
    };
    (rest, metadata).prop_map(join).boxed()
}

#[test]
fn an_object_is_read_as_its_tree_would_be_however_it_is_written() {
    check(
        1500,
        (any_object(), any::<u64>(), any::<bool>()),
        |(mut tree, style, keep_managed_fields)| {
            let object = Object::parse(
                spell(&tree, style).as_bytes(),
                &config_maps(),
                keep_managed_fields,
            )
            .unwrap();

            let (metadata, none) = (tree["metadata"].clone(), Vec::new());
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            assert_eq!(
                *object.key(),
                Key::new(&text(&metadata["namespace"]), &text(&metadata["name"]))
            );
            assert_eq!(
                [object.uid(), object.resource_version()],
                ["uid", "resourceVersion"].map(|field| text(&metadata[field]))
            );
            assert_eq!(object.generation(), metadata["generation"].as_i64());
            assert_eq!(
                ["a", "name"].map(|label| object.label(label)),
                ["a", "name"].map(|label| metadata["labels"][label].as_str())
            );
            let owner = metadata["ownerReferences"]
                .as_array()
                .unwrap_or(&none)
                .iter()
                .find(|reference| reference["controller"] == true);
            let owner = owner.map(|reference| Owner {
                group: if reference["apiVersion"] == "apps/v1" {
                    "apps"
                } else {
                    ""
                }
                .into(),
                kind: text(&reference["kind"]),
                name: text(&reference["name"]),
            });
            assert_eq!(object.owner(), owner.as_ref());
            let going = metadata["deletionTimestamp"].is_string()
                && metadata["deletionGracePeriodSeconds"] == 0;
            assert_eq!(
                object.is_finalized(),
                going && metadata["finalizers"][0].is_null()
            );

            for (field, default) in [("apiVersion", "v1"), ("kind", "ConfigMap")] {
                tree.as_object_mut()
                    .unwrap()
                    .entry(field)
                    .or_insert(default.into());
            }
            tree["metadata"]
                .as_object_mut()
                .unwrap()
                .retain(|field, _| keep_managed_fields || field != "managedFields");
            assert_eq!(
                serde_json::from_slice::<Value>(object.json()).unwrap(),
                tree
            );
        },
    );
}

#[test]
fn whatever_is_taken_for_an_object_is_json_before_and_after_the_cut() {
    const PIECES: &[&str] = &[
        "{",
        "}",
        "[",
        "]",
        "\"",
        "\\",
        ",",
        ":",
        " ",
        "null",
        "\"metadata\":",
        "\"managedFields\":",
    ];
    let written = (any_object(), any::<u64>()).prop_map(|(tree, style)| spell(&tree, style));
    check_parser(1500, near(written.boxed(), PIECES), |text| {
        let Ok(object) = Object::parse(text.as_bytes(), &config_maps(), false) else {
            return false;
        };
        for json in [text.trim_ascii().as_bytes(), object.json()] {
            assert!(json.starts_with(b"{") && serde_json::from_slice::<IgnoredAny>(json).is_ok());
        }
        true
    });
}
