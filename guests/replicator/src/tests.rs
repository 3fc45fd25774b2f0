use davit_guest::testing::{Harness, Synced};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};

use super::*;

fn key(namespace: &str) -> Key {
    Key::new(namespace, "shared")
}

fn namespace(name: &str) -> Namespace {
    Namespace {
        metadata: Key::cluster(name).metadata(),
        ..Default::default()
    }
}

fn config_map(namespace: &str, value: &str) -> ConfigMap {
    ConfigMap {
        metadata: key(namespace).metadata(),
        data: Some([("k".into(), value.into())].into()),
        ..Default::default()
    }
}

fn with_targets<T: Resource>(mut source: T, targets: &str) -> T {
    source
        .annotations_mut()
        .insert(REPLICATE_TO.into(), targets.into());
    source
}

/// The namespaces `home`, `a` and `b`, and a source in `home`.
fn cluster(targets: &str) -> Harness {
    let mut cluster = Harness::new(setup).unwrap();
    ["home", "a", "b"]
        .iter()
        .for_each(|name| cluster.put(&namespace(name)));
    cluster.put(&with_targets(config_map("home", "1"), targets));
    cluster
}

fn sync(cluster: &mut Harness, namespace: &str) -> Synced {
    let synced = cluster.sync("configmaps", &key(namespace));
    assert_eq!(synced.outcome.as_ref().unwrap(), &Action::Done);
    synced
}

fn value(cluster: &Harness, namespace: &str) -> Option<String> {
    cluster.get::<ConfigMap>(&key(namespace))?.data?.remove("k")
}

fn verbs(synced: &Synced) -> Vec<Verb> {
    synced.writes.iter().map(|write| write.verb).collect()
}

#[test]
fn copies_are_made_and_then_nothing_is_written() {
    let mut cluster = cluster(" a, b,,home,a");
    assert_eq!(
        verbs(&sync(&mut cluster, "home")),
        [Verb::Create, Verb::Create]
    );
    assert_eq!(value(&cluster, "b").unwrap(), "1");
    for namespace in ["home", "a", "b"] {
        let again = sync(&mut cluster, namespace);
        assert_eq!((again.writes, again.events), (vec![], vec![]));
    }
}

#[test]
fn absent_and_terminating_namespaces_are_skipped_until_they_can_take_a_copy() {
    let mut cluster = cluster("later,ending");
    let mut ending = namespace("ending");
    ending.metadata.deletion_timestamp = Some(Time(Timestamp::UNIX_EPOCH));
    cluster.put(&ending);
    assert_eq!(sync(&mut cluster, "home").writes, []);
    cluster.put(&namespace("later"));
    assert_eq!(verbs(&sync(&mut cluster, "home")), [Verb::Create]);
}

#[test]
fn edited_and_deleted_copies_are_repaired() {
    let mut cluster = cluster("a,b");
    sync(&mut cluster, "home");
    cluster.edit(&key("a"), |copy: &mut ConfigMap| {
        copy.data = Some([("stray".into(), "x".into())].into());
        copy.labels_mut().insert("theirs".into(), "kept".into());
    });
    cluster.delete::<ConfigMap>(&key("b"));
    assert_eq!(
        verbs(&sync(&mut cluster, "home")),
        [Verb::Update, Verb::Create]
    );
    let repaired = cluster.get::<ConfigMap>(&key("a")).unwrap();
    assert_eq!(
        (repaired.label("theirs"), &repaired.data),
        (Some("kept"), &config_map("a", "1").data)
    );
}

#[test]
fn a_copy_goes_when_its_source_stops_wanting_it_or_is_gone() {
    let mut cluster = cluster("a,b");
    sync(&mut cluster, "home");
    cluster.put(&with_targets(config_map("home", "1"), "b"));
    let preconditions = sync(&mut cluster, "a").writes.remove(0).options;
    assert_eq!(
        preconditions.keys().collect::<Vec<_>>(),
        ["resourceVersion", "uid"]
    );
    sync(&mut cluster, "b");
    assert_eq!(
        (value(&cluster, "a"), value(&cluster, "b")),
        (None, Some("1".into()))
    );
    cluster.delete::<ConfigMap>(&key("home"));
    sync(&mut cluster, "b");
    assert_eq!(value(&cluster, "b"), None);
}

#[test]
fn what_is_not_its_copy_is_left_alone_with_a_warning() {
    let mut cluster = cluster("a,b,No/Name");
    cluster.put(&config_map("a", "theirs"));
    let events = sync(&mut cluster, "home").events;
    let warnings = events
        .iter()
        .filter(|event| event.type_ == EventType::Warning)
        .map(|event| event.reason.as_str());
    assert_eq!(
        warnings.collect::<Vec<_>>(),
        ["InvalidTarget", "NotACopy", "NotACopy"]
    );
    assert_eq!(sync(&mut cluster, "a").writes, []);
    assert_eq!(
        (value(&cluster, "a").unwrap(), value(&cluster, "b").unwrap()),
        ("theirs".into(), "1".into())
    );
}

#[test]
fn a_copy_is_never_a_source() {
    let mut cluster = cluster("a");
    sync(&mut cluster, "home");
    cluster.edit(&key("a"), |config_map: &mut ConfigMap| {
        *config_map = with_targets(config_map.clone(), "b")
    });
    assert_eq!(sync(&mut cluster, "a").writes, []);
}

#[test]
fn an_immutable_copy_is_replaced() {
    let mut cluster = cluster("a");
    for (value, expected) in [
        ("1", &[Verb::Create][..]),
        ("1", &[]),
        ("2", &[Verb::Delete, Verb::Create]),
    ] {
        cluster.put(&with_targets(
            ConfigMap {
                immutable: Some(true),
                ..config_map("home", value)
            },
            "a",
        ));
        assert_eq!(verbs(&sync(&mut cluster, "home")), expected);
    }
}

#[test]
fn a_secret_of_another_type_is_replaced() {
    let mut cluster = cluster("");
    for (type_, expected) in [
        ("Opaque", &[Verb::Create][..]),
        ("davit.example/other", &[Verb::Delete, Verb::Create]),
    ] {
        cluster.put(&with_targets(
            Secret {
                metadata: key("home").metadata(),
                type_: Some(type_.into()),
                ..Default::default()
            },
            "a",
        ));
        assert_eq!(verbs(&cluster.sync("secrets", &key("home"))), expected);
        assert_eq!(
            cluster.get::<Secret>(&key("a")).unwrap().type_.unwrap(),
            type_
        );
    }
}

#[test]
fn one_failing_target_does_not_stop_the_others() {
    let mut cluster = cluster("a,b");
    cluster.intercept_writes(|write| match write.key.namespace.as_str() {
        "a" => Err(Error::refusal(403, "Forbidden", "exceeded quota")),
        _ => Ok(()),
    });
    let error = cluster
        .sync("configmaps", &key("home"))
        .outcome
        .unwrap_err();
    assert!(
        error.to_string().contains("copying to a: exceeded quota") && !error.is_requeue(),
        "{error}"
    );
    assert_eq!(value(&cluster, "b").unwrap(), "1");
}

#[test]
fn the_source_is_told_of_a_refusal_but_not_of_a_conflict() {
    for (code, reason, warnings) in [(403, "Forbidden", 1), (409, "AlreadyExists", 0)] {
        let mut cluster = cluster("a");
        cluster.intercept_writes(move |_| Err(Error::refusal(code, reason, "exceeded quota")));
        let events = cluster.sync("configmaps", &key("home")).events;
        assert_eq!(events.len(), warnings);
        for event in events {
            assert_eq!(event.subject.unwrap().namespace.unwrap(), "home");
            assert_eq!(event.reason, "CopyFailed");
            assert!(event.message.contains("copying to a: exceeded quota"));
        }
    }
}

#[test]
fn failing_targets_get_their_own_keys_and_no_longer_delay_the_others() {
    let mut cluster = cluster("a,b");
    cluster.intercept_writes(|_| Err(Error::refusal(504, "Timeout", "no answer")));
    cluster
        .sync("configmaps", &key("home"))
        .outcome
        .unwrap_err();
    let retry = sync(&mut cluster, "home");
    assert_eq!(retry.writes, []);
    assert_eq!(
        retry.queued,
        [(key("home->a"), None), (key("home->b"), None)]
    );
    cluster
        .sync("configmaps", &key("home->a"))
        .outcome
        .unwrap_err();

    cluster.intercept_writes(|_| Ok(()));
    assert_eq!(verbs(&sync(&mut cluster, "home->b")), [Verb::Create]);
    cluster.put(&with_targets(config_map("home", "2"), "a,b"));
    assert_eq!(sync(&mut cluster, "home").queued, [(key("home->a"), None)]);
    assert_eq!(value(&cluster, "b").unwrap(), "2");

    cluster.put(&with_targets(config_map("home", "2"), "b"));
    assert_eq!(sync(&mut cluster, "home->a").writes, []);
}
