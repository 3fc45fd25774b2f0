use k8s_openapi::api::core::v1::Pod;
use kube::core::DynamicObject;
use serde_json::Value;

use super::{pairing::pair, restore};
use crate::{prelude::*, testing::Harness};

#[test]
fn items_are_paired_across_edits_moves_additions_and_removals() {
    let named = |name, size| json!({"name": name, "size": size});
    let plain = |host, weight| json!({"host": host, "weight": weight, "protocol": "TCP"});
    let (a, b) = (named("a", 1), named("b", 2));
    for (old, new, expected) in [
        (json!([a, b]), json!([b, a]), json!([1, 0])),
        (json!([a, b]), json!([named("b", 1)]), json!([1])),
        (
            json!([a, b]),
            json!([named("c", 2), a, b]),
            json!([null, 0, 1]),
        ),
        (json!([a, b]), json!([a, named("c", 3)]), json!([0, null])),
        (json!([a, b]), json!([a, named("c", 2)]), json!([0, 1])),
        (json!([a, a]), json!([a, a, a]), json!([0, 1, null])),
        (json!([{"size": 1}]), json!([{"size": 2}]), json!([0])),
        (
            json!([plain("x", 1), plain("y", 2)]),
            json!([plain("y", 5), plain("z", 6)]),
            json!([1, null]),
        ),
    ] {
        let pairs = pair(old.as_array().unwrap(), new.as_array().unwrap());
        assert_eq!(json!(pairs), expected, "from {old} to {new}");
    }
}

#[test]
fn only_what_the_type_dropped_is_restored() {
    let stored = json!({"unknown": 1, "removed": 2, "case": "New", "list": [
        {"name": "b", "unknown": 3}, {"name": "a", "unknown": 4},
    ]});
    let sorted = json!([{"name": "a"}, {"name": "b"}]);
    let typed = json!({"removed": 2, "case": "Other", "default": 5, "list": sorted});
    let mut edited = json!({"case": "Other", "default": 5, "list": [{"name": "a"}]});
    restore(&stored, &typed, &mut edited);
    let list = json!([{"name": "a", "unknown": 4}]);
    assert_eq!(
        edited,
        json!({"unknown": 1, "case": "New", "default": 5, "list": list})
    );
}

fn key() -> Key {
    Key::new("ns", "pod")
}

/// Runs `write` on a Pod with fields from a later Kubernetes, and returns the stored spec.
fn spec_after(write: impl Fn(&Context) -> Result<()> + 'static) -> Value {
    let kind = || Kind::of::<Pod>();
    let sync = move |cx: &Context, key: &Key| {
        write(cx)?;
        let stored: DynamicObject = cx.api_of(kind()).get(key)?;
        Err(Error::new(stored.data["spec"].to_string()))
    };
    let verbs = [Verb::Get, Verb::List, Verb::Update, Verb::Patch];
    let controller = Controller::new("main", sync).manages::<Pod>();
    let mut harness = Harness::new(|_| Ok(controller.may::<Pod>(verbs).into())).unwrap();
    harness.put(&json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": key().metadata(),
        "spec": spec("old"),
    }));
    let text = harness
        .sync("main", &key())
        .outcome
        .unwrap_err()
        .to_string();
    serde_json::from_str(&text).expect(&text)
}

fn spec(image: &str) -> Value {
    json!({"later": 1, "containers": [
        {"name": "app", "image": image, "later": 2, "env": [{"name": "A", "later": 3}]},
        {"name": "other", "later": 4},
    ]})
}

fn set_image(image: &str) -> impl Fn(&mut Pod) {
    move |pod| pod.spec.as_mut().unwrap().containers[0].image = Some(image.into())
}

#[test]
fn modify_keeps_unknown_fields_in_lists_wherever_the_object_came_from() {
    let reads: [fn(&Context) -> Result<Pod>; 5] = [
        |cx| Ok(cx.get(&key())?.unwrap()),
        |cx| cx.api().get(&key()),
        |cx| cx.api().list().next().unwrap(),
        |cx| {
            let mut pod = cx.get(&key())?.unwrap();
            cx.modify(&mut pod, set_image("between")).map(|_| pod)
        },
        // No cache or response of this type holds the version.
        |cx| {
            let patch = Patch::Merge(json!({"metadata": {"labels": {"a": "b"}}}));
            let object: DynamicObject = cx.api_of(Kind::of::<Pod>()).patch(&key(), patch)?;
            Ok(serde_json::from_value(json!(object))?)
        },
    ];
    for read in reads {
        let write = move |cx: &Context| cx.modify(&mut read(cx)?, set_image("new")).map(drop);
        assert_eq!(spec_after(write), spec("new"));
    }
}

#[test]
fn update_keeps_unknown_fields() {
    let write = |cx: &Context| {
        let mut pod = cx.get(&key())?.unwrap();
        set_image("new")(&mut pod);
        cx.update(&pod).map(drop)
    };
    assert_eq!(spec_after(write), spec("new"));
}
