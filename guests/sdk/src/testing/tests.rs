//! The SDK's promises, seen through its harness.

use std::time::Duration;

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Namespace, Secret},
};
use kube::{CustomResource, core::DynamicObject};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Harness, Synced};
use crate::{http, prelude::*};

#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(
    group = "davit.example",
    version = "v1",
    kind = "Widget",
    namespaced,
    status = "WidgetStatus"
)]
struct WidgetSpec {
    size: u32,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
struct WidgetStatus {
    conditions: Conditions,
}

fn key(name: &str) -> Key {
    Key::new("ns", name)
}

fn widget(name: &str, size: impl Serialize) -> Value {
    let metadata = json!({"namespace": "ns", "name": name, "labels": {"name": name}});
    json!({
        "apiVersion": "davit.example/v1",
        "kind": "Widget",
        "metadata": metadata,
        "spec": {"size": size},
    })
}

/// One controller, `main`, and the widgets `a`, `b` and `c`.
fn harness(
    declare: impl FnOnce(Controller) -> Controller,
    sync: impl Fn(&Context, &Key) -> Result<()> + 'static,
) -> Harness {
    let main = declare(Controller::new("main", move |cx, key| {
        sync(cx, key).map(|()| Action::Done)
    }));
    let mut harness = Harness::new(|_| Ok(main.into())).unwrap();
    for (name, size) in [("a", 1), ("b", 2), ("c", 1)] {
        harness.put(&widget(name, size));
    }
    harness
}

fn sync(harness: &mut Harness) -> Synced {
    harness.sync("main", &key("a"))
}

fn names(objects: impl Iterator<Item = impl Resource>) -> String {
    objects.map(|widget| widget.name_any()).collect()
}

#[test]
fn shorthands_declare_watches_triggers_and_permissions() {
    let declare = |controller: Controller| {
        controller
            .manages::<Widget>()
            .owns::<Deployment>()
            .reads::<Deployment>()
            .reads::<Metadata<Namespace>>()
    };
    let declaration = harness(declare, |_, _| Ok(())).declaration();
    let watches = &declaration["controllers"][0]["watches"];
    let owner = json!({
        "group": "davit.example",
        "version": "v1",
        "kind": "Widget",
        "plural": "widgets",
        "namespaced": true,
    });
    assert_eq!(watches[0]["triggers"], json!(["ownKey"]));
    assert_eq!(watches[1]["name"], "deployments.apps");
    assert_eq!(watches[1]["triggers"], json!([{"owner": owner}, "readers"]));
    assert_eq!(
        (
            &watches[2]["metadataOnly"],
            &watches[2]["resource"]["namespaced"]
        ),
        (&json!(true), &json!(false))
    );
    assert_eq!(
        declaration["permissions"][0]["verbs"],
        json!(["create", "update", "patch", "delete"])
    );
}

#[test]
fn mistakes_in_setup_name_their_remedy() {
    let refusal = |declare: fn(Controller) -> Controller| {
        Harness::new(|_| Ok(declare(Controller::new("main", |_, _| Ok(Action::Done))).into()))
            .err()
            .unwrap()
            .to_string()
    };
    assert!(refusal(|controller| controller.owns::<Secret>()).contains("call `manages` first"));
    assert!(
        refusal(|controller| controller.reads::<Secret>().watch(Watch::<Secret>::all()))
            .contains("Watch::alias")
    );
}

#[test]
fn an_object_that_does_not_fit_is_named_with_its_field_and_the_list_goes_on() {
    let mut harness = harness(Controller::manages::<Widget>, |cx, _| {
        assert_eq!(names(cx.cache::<Widget>().list()?.skip_invalid()), "ac");
        assert_eq!(
            cx.cache::<Metadata<Widget>>()
                .list()?
                .filter(Result::is_ok)
                .count(),
            3
        );
        cx.get::<Widget>(&key("b")).map(drop)
    });
    harness.put(&widget("b", "large"));
    assert_eq!(
        sync(&mut harness).outcome.unwrap_err().to_string(),
        "Widget ns/b does not fit its Rust type: at `spec.size`: \
         invalid type: string \"large\", expected u32"
    );
}

#[test]
fn cached_lists_narrow_by_namespace_labels_and_index() {
    let watch = Watch::<Widget>::all().index("size", |widget| vec![widget.spec.size.to_string()]);
    let mut harness = harness(
        |controller| controller.watch(watch),
        |cx, _| {
            assert_eq!(
                names(cx.cache::<Widget>().index("size", 1).list()?.skip_invalid()),
                "ac"
            );
            assert_eq!(
                names(
                    cx.cache::<Widget>()
                        .labels("name!=a")
                        .list()?
                        .skip_invalid()
                ),
                "bc"
            );
            assert_eq!(cx.cache::<Widget>().within("other").list()?.count(), 0);
            cx.cache::<Widget>().index("colour", "red").list().map(drop)
        },
    );
    assert!(
        sync(&mut harness)
            .outcome
            .unwrap_err()
            .to_string()
            .contains("no index named `colour`")
    );
}

#[test]
fn a_live_list_follows_its_pages() {
    let mut harness = harness(
        |controller| controller.may::<Widget>([Verb::List]),
        |cx, _| {
            assert_eq!(cx.api::<Widget>().limit(2).page()?.items.len(), 2);
            assert_eq!(
                names(cx.api::<Widget>().limit(2).list().map(Result::unwrap)),
                "abc"
            );
            Ok(())
        },
    );
    sync(&mut harness).outcome.unwrap();
}

#[test]
fn what_was_not_declared_is_refused() {
    let mut harness = harness(
        |controller| {
            controller
                .reads::<Metadata<Secret>>()
                .permit(Permission::on::<Widget>([Verb::Get]).named("a"))
        },
        |cx, _| {
            assert!(
                cx.get::<Secret>(&key("a"))
                    .unwrap_err()
                    .to_string()
                    .contains(".reads::<Secret>()")
            );
            assert!(
                cx.api::<Widget>()
                    .get(&key("b"))
                    .unwrap_err()
                    .is_not_granted()
            );
            assert!(
                cx.api::<Widget>()
                    .delete(&key("a"))
                    .unwrap_err()
                    .is_not_granted()
            );
            assert!(
                http::Request::get("http://api.test/")
                    .send(cx)
                    .unwrap_err()
                    .is_not_granted()
            );
            assert!(cx.health(Check::liveness("pulse")).pass().is_err());
            assert!(
                cx.metric(Metric::gauge("size", "A size."), &[])
                    .set(1.0)
                    .is_err()
            );
            assert!(cx.api::<Widget>().force().get(&key("a")).is_err());
            cx.api::<Widget>().get(&key("a")).map(drop)
        },
    );
    let synced = sync(&mut harness);
    synced.outcome.unwrap();
    assert_eq!(synced.writes, []);
}

#[test]
fn untyped_objects_are_read_and_modified() {
    let kind = || Kind::namespaced("davit.example/v1", "Widget", "widgets");
    let mut harness = harness(
        |controller| {
            controller
                .watch(Watch::<DynamicObject>::of(kind()).alias("any"))
                .permit(Permission::new("*", "*", [Verb::Patch]))
        },
        move |cx, key| {
            let mut object: DynamicObject = cx.cache_named("any").get(key)?.unwrap();
            cx.api_of(kind())
                .modify(&mut object, |object| object.data["spec"]["size"] = 7.into())
                .map(drop)
        },
    );
    sync(&mut harness).outcome.unwrap();
    assert_eq!(harness.get::<Widget>(&key("a")).unwrap().spec.size, 7);
}

#[test]
fn removing_an_absent_annotation_writes_nothing() {
    let mut harness = harness(Controller::manages::<Widget>, |cx, key| {
        cx.modify(&mut cx.get::<Widget>(key)?.unwrap(), |widget| {
            _ = widget.annotations_mut().remove("absent")
        })
        .map(drop)
    });
    // It may not patch, so a write would fail.
    sync(&mut harness).outcome.unwrap();
}

fn reporter() -> Harness {
    harness(
        |controller| controller.manages::<Widget>().writes_status::<Widget>(),
        |cx, key| {
            let mut widget = cx.get::<Widget>(key)?.unwrap();
            let small = cx.condition(&widget, "Small", widget.spec.size < 10, "Measured", "");
            cx.modify_status(&mut widget, |widget| {
                widget.status.get_or_insert_default().conditions.set(small)
            })
            .map(drop)
        },
    )
}

#[test]
fn a_condition_is_written_only_on_change_and_keeps_its_transition_time() {
    let mut harness = reporter();
    let mut step = |size| {
        harness.advance(Duration::from_secs(60));
        harness.edit(&key("a"), |widget: &mut Widget| widget.spec.size = size);
        let writes = sync(&mut harness).writes.len();
        let condition = harness
            .get::<Widget>(&key("a"))
            .unwrap()
            .status
            .unwrap()
            .conditions[0]
            .clone();
        (
            writes,
            condition.observed_generation.unwrap(),
            condition.last_transition_time,
        )
    };
    let (_, _, first) = step(1);
    assert_eq!(step(1), (0, 1, first.clone()));
    assert_eq!(step(2), (1, 2, first.clone()));
    assert!(step(20).2 > first);
}

fn recreate_while_the_cache_lags(harness: &mut Harness) {
    harness.freeze_cache(true);
    harness.delete::<Widget>(&key("a"));
    harness.put(&widget("a", 1));
}

#[test]
fn a_status_is_not_written_to_a_recreated_object() {
    let mut harness = reporter();
    recreate_while_the_cache_lags(&mut harness);
    assert!(sync(&mut harness).outcome.unwrap_err().is_requeue());
    assert!(harness.get::<Widget>(&key("a")).unwrap().status.is_none());
}

fn finalizing() -> Harness {
    harness(
        |controller| controller.manages::<Widget>().may::<Widget>([Verb::Patch]),
        |cx, key| {
            let cleanup = |_: &Widget| cx.secret("token").map(drop);
            cx.with_finalizer(
                "davit.example/clean",
                cx.get(key)?.unwrap(),
                |_| Ok(Action::Done),
                cleanup,
            )
            .map(drop)
        },
    )
}

#[test]
fn a_finalizer_is_not_written_to_a_recreated_object() {
    let mut harness = finalizing();
    recreate_while_the_cache_lags(&mut harness);
    assert!(sync(&mut harness).outcome.unwrap_err().is_requeue());
    assert!(
        harness
            .get::<Widget>(&key("a"))
            .unwrap()
            .finalizers()
            .is_empty()
    );
}

#[test]
fn a_finalizer_stays_until_its_cleanup_succeeds_and_spares_others() {
    let mut harness = finalizing();
    let finalizers = |harness: &Harness| {
        harness
            .get::<Widget>(&key("a"))
            .unwrap()
            .finalizers()
            .to_vec()
    };
    harness.edit(&key("a"), |widget: &mut Widget| {
        widget.finalizers_mut().push("other/one".into())
    });
    sync(&mut harness).outcome.unwrap();
    assert_eq!(sync(&mut harness).writes, []);

    harness.delete::<Widget>(&key("a"));
    sync(&mut harness).outcome.unwrap_err();
    assert_eq!(finalizers(&harness), ["other/one", "davit.example/clean"]);
    harness.set_secret("token", "t");
    sync(&mut harness).outcome.unwrap();
    assert_eq!(finalizers(&harness), ["other/one"]);
}

#[test]
fn an_apply_is_forced_under_its_manager_and_unseen_by_its_own_sync() {
    let mut harness = harness(
        |controller| controller.manages::<Widget>().owns::<ConfigMap>(),
        |cx, key| {
            let owner = cx.get::<Widget>(key)?.unwrap();
            let child = |key: &Key| {
                ConfigMap {
                    metadata: key.metadata(),
                    ..Default::default()
                }
                .controlled_by(&owner)
            };
            assert!(child(&Key::new("other", "a")).is_err());
            assert!(
                cx.apply("Old Go Operator", &child(key)?)?
                    .is_controlled_by(&owner)
            );
            assert!(cx.get::<ConfigMap>(key)?.is_none());
            Ok(())
        },
    );
    let Synced {
        outcome, writes, ..
    } = sync(&mut harness);
    outcome.unwrap();
    assert_eq!(
        (
            &*writes[0].options["fieldManager"],
            &*writes[0].options["force"]
        ),
        ("Old Go Operator", "true")
    );
}

#[test]
fn a_mapping_sees_both_states_and_cannot_write() {
    let watch = Watch::<Widget>::all().maps(|cx, widget| {
        assert_eq!(
            cx.api::<Widget>()
                .delete(&widget.key())
                .unwrap_err()
                .reason(),
            Some("Interrupted")
        );
        Ok(vec![Key::cluster(widget.spec.size.to_string())])
    });
    let mut harness = harness(
        |controller| controller.watch(watch).may::<Widget>([Verb::Delete]),
        |_, _| Ok(()),
    );
    let keys = harness.filter(
        "main",
        "widgets.davit.example",
        Change::Updated(widget("a", 1), widget("a", 2)),
    );
    assert_eq!(keys.unwrap(), [Key::cluster("1"), Key::cluster("2")]);
}

#[test]
fn context_keeps_an_errors_reason_and_handling() {
    let error = Err::<(), _>(Error::refusal(404, "NotFound", "no such thing"))
        .terminal()
        .context("reading")
        .unwrap_err();
    assert!(error.is_not_found() && error.is_terminal());
    assert_eq!(error.to_string(), "reading: no such thing (NotFound)");
}
