//! The harness's own promises, and the helpers for owned objects.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use log::Level;

use super::Harness;
use crate::{Propagation, jiff::Timestamp, prelude::*};

fn key(name: &str) -> Key {
    Key::new("ns", name)
}

fn config_map(name: &str) -> ConfigMap {
    ConfigMap {
        metadata: key(name).metadata(),
        ..Default::default()
    }
}

fn secret(name: &str) -> Secret {
    Secret {
        metadata: key(name).metadata(),
        ..Default::default()
    }
}

/// The controller `main` of ConfigMaps, and the ConfigMap `a`.
fn harness(
    declare: impl FnOnce(Controller) -> Controller,
    sync: impl Fn(&Context, ConfigMap) -> Result<()> + 'static,
) -> Harness {
    let sync = move |cx: &Context, object| sync(cx, object).map(|()| Action::Done);
    let main = declare(Controller::for_each("main", Watch::all(), sync));
    let mut harness = Harness::new(|_| Ok(main.into())).unwrap();
    harness.put(&config_map("a"));
    harness
}

fn creating_a_child() -> Harness {
    harness(
        |controller| controller.owns_with::<Secret>([Verb::Create]),
        |cx, owner| cx.create(&secret("child").controlled_by(&owner)?).map(drop),
    )
}

#[test]
fn objects_are_listed_and_keep_the_time_of_their_creation() {
    let mut harness = creating_a_child();
    let first = harness.now();
    let second: Timestamp = "2031-05-01T00:00:00Z".parse().unwrap();
    harness.set_now(second);
    harness.put(&config_map("b"));
    harness.sync("main", &key("a")).outcome.unwrap();
    harness.advance(Duration::from_secs(5));
    harness.put(&config_map("a"));

    let objects = harness.list::<ConfigMap>().into_iter();
    let created = objects.map(|object| object.creation_timestamp().unwrap().0);
    assert_eq!(created.collect::<Vec<_>>(), [first, second]);
    let child = harness.list::<Secret>().remove(0);
    assert_eq!(child.creation_timestamp().unwrap().0, second);
}

#[test]
fn log_lines_are_captured_with_their_fields() {
    let mut harness = harness(
        |controller| controller,
        |_, _| {
            debug!(size = 3; "seen");
            Ok(())
        },
    );
    warn!("not the guest's");
    harness.sync("main", &key("a")).outcome.unwrap();
    let [line] = harness.logs() else {
        panic!("{:?}", harness.logs())
    };
    assert_eq!(
        (line.level, &*line.message, &*line.fields["size"]),
        (Level::Debug, "seen", "3")
    );
}

#[test]
fn a_change_reports_the_keys_of_every_trigger() {
    let mut harness = harness(
        |controller| controller.owns::<Secret>().reads::<Secret>(),
        |cx, _| cx.get::<Secret>(&key("read")).map(drop),
    );
    let own = harness.filter("main", "configmaps", Change::Added(config_map("b")));
    assert_eq!(own.unwrap(), [key("b")]);

    let owner = harness.get::<ConfigMap>(&key("a")).unwrap();
    let queued = |harness: &mut Harness, object: Secret| {
        let change = Change::Deleted(object);
        harness.filter("main", "secrets", change).unwrap()
    };
    let child = secret("child").controlled_by(&owner).unwrap();
    assert_eq!(queued(&mut harness, child), [key("a")]);
    assert_eq!(queued(&mut harness, secret("read")), []);
    harness.sync("main", &key("a")).outcome.unwrap();
    assert_eq!(queued(&mut harness, secret("read")), [key("a")]);
    assert_eq!(queued(&mut harness, secret("unread")), []);
}

#[test]
fn a_change_that_the_watch_ignores_queues_nothing() {
    let watch = Watch::<Secret>::all()
        .labels("wanted")
        .only_generation_changes()
        .triggers_singleton();
    let mut harness = harness(|controller| controller.watch(watch), |_, _| Ok(()));
    let state = |label: &str, generation: i64| {
        let metadata = json!({"name": "s", "labels": {label: ""}, "generation": generation});
        json!({"metadata": metadata})
    };
    for (old, new, keys) in [
        (state("other", 1), state("other", 2), 0),
        (state("wanted", 1), state("wanted", 1), 0),
        (state("wanted", 1), state("wanted", 2), 1),
        (state("wanted", 1), state("other", 1), 1),
    ] {
        let queued = harness.filter("main", "secrets", Change::Updated(old, new));
        assert_eq!(queued.unwrap(), vec![Key::SINGLETON; keys]);
    }
}

#[test]
fn only_the_verbs_that_are_named_are_declared() {
    let permissions = |harness: Harness| harness.declaration()["permissions"][0]["verbs"].take();
    assert_eq!(permissions(creating_a_child()), json!(["create"]));
    let verbs = [Verb::Bind, Verb::Escalate, Verb::Approve, Verb::Use];
    let special = harness(|controller| controller.may::<Secret>(verbs), |_, _| Ok(()));
    assert_eq!(
        permissions(special),
        json!(["bind", "escalate", "approve", "use"])
    );
}

#[test]
fn a_delete_takes_a_propagation_policy_and_any_name_that_the_server_accepts() {
    let mut harness = harness(
        |controller| controller.may::<ConfigMap>([Verb::Delete]),
        |cx, object| cx.delete_with(&object, Propagation::Foreground),
    );
    harness.put(&config_map("a#b?c"));
    let options = harness.sync("main", &key("a#b?c")).writes.remove(0).options;
    assert_eq!(options["propagationPolicy"], "Foreground");
    assert!(options.contains_key("uid") && options.contains_key("resourceVersion"));
    assert_eq!(harness.list::<ConfigMap>().len(), 1);
}

#[test]
fn a_child_blocks_its_owners_deletion_and_follows_a_recreated_owner() {
    let mut harness = creating_a_child();
    harness.sync("main", &key("a")).outcome.unwrap();
    harness.delete::<ConfigMap>(&key("a"));
    harness.put(&config_map("a"));
    harness.put(&config_map("b"));
    let (child, owners) = (
        harness.list::<Secret>().remove(0),
        harness.list::<ConfigMap>(),
    );
    assert_eq!(child.owner_references()[0].block_owner_deletion, Some(true));
    assert!(child.clone().controlled_by(&owners[1]).is_err());
    let child = child.controlled_by(&owners[0]).unwrap();
    assert!(child.is_controlled_by(&owners[0]) && child.owner_references().len() == 1);
}

#[test]
fn where_blocking_is_forbidden_a_child_is_written_without_it_and_one_warning() {
    let mut harness = creating_a_child();
    harness.intercept_writes(|write| {
        if write.body["metadata"]["ownerReferences"][0]["blockOwnerDeletion"] != true {
            return Ok(());
        }
        let message = "secrets \"child\" is forbidden: cannot set blockOwnerDeletion if an \
            ownerReference refers to a resource you can't set finalizers on";
        Err(Error::refusal(403, "Forbidden", message))
    });
    for _ in 0..2 {
        harness.sync("main", &key("a")).outcome.unwrap();
        let child = harness.get::<Secret>(&key("child")).unwrap();
        assert_eq!(child.controller_ref().unwrap().block_owner_deletion, None);
        harness.delete::<Secret>(&key("child"));
    }
    assert_eq!(harness.logs().len(), 1);
    assert!(harness.logs()[0].message.contains("finalizers"));

    harness.intercept_writes(|_| Err(Error::refusal(403, "Forbidden", "exceeded quota")));
    let synced = harness.sync("main", &key("a"));
    assert!(synced.outcome.is_err() && synced.writes.len() == 1);
}

#[test]
fn time_zones_are_built_in() {
    let noon: Timestamp = "2031-07-01T12:00:00Z".parse().unwrap();
    assert_eq!(noon.in_tz("Europe/Berlin").unwrap().hour(), 14);
}
