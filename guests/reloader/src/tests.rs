use std::time::Duration;

use davit_guest::{jiff::tz, testing::Harness};
use k8s_openapi::ByteString;
use serde_json::Value;

use super::{uses::Use, *};

fn key(name: &str) -> Key {
    Key::new("ns", name)
}

fn settings(value: &str) -> ConfigMap {
    ConfigMap {
        metadata: key("settings").metadata(),
        data: Some([("k".into(), value.into())].into()),
        ..Default::default()
    }
}

fn db(password: &str, unused: &str) -> Secret {
    let data = [("password", password), ("unused", unused)]
        .map(|(key, value)| (key.into(), ByteString(value.into())));
    Secret {
        metadata: key("db").metadata(),
        data: Some(data.into()),
        ..Default::default()
    }
}

fn workload(kind: &str) -> Value {
    json!({
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"namespace": "ns", "name": "web", "labels": {"davit.example/reload": "true"}},
        "spec": {"selector": {}, "template": {"spec": {"containers": [{
            "name": "app",
            "envFrom": [
                {"configMapRef": {"name": "settings"}},
                {"configMapRef": {"name": "later", "optional": true}},
            ],
            "env": [
                {"name": "P", "valueFrom": {"secretKeyRef": {"name": "db", "key": "password"}}},
            ],
        }]}}},
    })
}

/// A Deployment that has been seen once.
fn cluster(config: Value) -> Harness {
    let mut cluster = Harness::with_config(setup, config).unwrap();
    cluster.set_secret("key", "0123456789abcdef");
    cluster.put(&settings("1"));
    cluster.put(&db("one", "x"));
    cluster.put(&workload("Deployment"));
    assert!(!rolls(&mut cluster));
    cluster
}

fn rolls_as(cluster: &mut Harness, controller: &str) -> bool {
    cluster.advance(Duration::from_secs(1));
    let synced = cluster.sync(controller, &key("web"));
    synced.outcome.unwrap();
    let rolled = synced
        .writes
        .iter()
        .any(|write| write.body.get("spec").is_some());
    assert_eq!(synced.events.len(), usize::from(rolled));
    assert_eq!(
        cluster.sync(controller, &key("web")).writes,
        [],
        "a further sync, as after a start or a swap"
    );
    rolled
}

fn rolls(cluster: &mut Harness) -> bool {
    rolls_as(cluster, "deployments")
}

#[test]
fn only_used_content_rolls_a_workload() {
    let mut cluster = cluster(json!({}));
    cluster.put(&db("one", "y"));
    cluster.edit(&key("settings"), |config_map: &mut ConfigMap| {
        _ = config_map.labels_mut().insert("a".into(), "b".into())
    });
    assert!(!rolls(&mut cluster));
    cluster.put(&db("two", "y"));
    assert!(rolls(&mut cluster));
    cluster.put(&settings("2"));
    assert!(rolls(&mut cluster));
}

#[test]
fn a_stateful_set_rolls_too() {
    let mut cluster = cluster(json!({}));
    cluster.put(&workload("StatefulSet"));
    assert!(!rolls_as(&mut cluster, "statefulsets"));
    cluster.put(&settings("2"));
    assert!(rolls_as(&mut cluster, "statefulsets"));
}

#[test]
fn a_deletion_rolls_nothing_but_a_first_appearance_does() {
    let mut cluster = cluster(json!({}));
    cluster.delete::<ConfigMap>(&key("settings"));
    assert!(!rolls(&mut cluster));
    cluster.put(&settings("1"));
    assert!(!rolls(&mut cluster));
    cluster.put(&ConfigMap {
        metadata: key("later").metadata(),
        ..settings("1")
    });
    assert!(rolls(&mut cluster));
}

#[test]
fn a_newly_used_key_causes_no_second_roll() {
    let mut cluster = cluster(json!({}));
    let volume =
        serde_json::from_value(json!({"name": "v", "secret": {"secretName": "db"}})).unwrap();
    cluster.edit(&key("web"), |deployment: &mut Deployment| {
        deployment.template_mut().spec.as_mut().unwrap().volumes = Some(vec![volume])
    });
    assert!(!rolls(&mut cluster));
    cluster.put(&db("one", "y"));
    assert!(rolls(&mut cluster));
}

fn record(cluster: &Harness) -> String {
    cluster
        .get::<Deployment>(&key("web"))
        .unwrap()
        .annotation(SEEN)
        .unwrap()
        .into()
}

#[test]
fn without_a_key_a_fingerprint_depends_on_the_secrets_uid() {
    let mut cluster = cluster(json!({}));
    let before = record(&cluster);
    cluster.delete::<Secret>(&key("db"));
    cluster.put(&db("one", "x"));
    assert!(rolls(&mut cluster));
    assert_ne!(record(&cluster), before);
}

#[test]
fn with_a_key_neither_a_recreated_secret_nor_a_new_key_rolls() {
    let mut cluster = cluster(json!({"hashKeySecret": "key"}));
    let before = record(&cluster);
    cluster.delete::<Secret>(&key("db"));
    cluster.put(&db("one", "x"));
    assert!(!rolls(&mut cluster));
    cluster.set_secret("key", "fedcba9876543210");
    assert!(!rolls(&mut cluster));
    assert_ne!(record(&cluster), before);
    cluster.put(&db("two", "x"));
    assert!(rolls(&mut cluster));
    cluster.set_secret("key", "short");
    assert!(cluster.sync("deployments", &key("web")).outcome.is_err());
}

#[test]
fn the_filter_queues_only_the_users_of_changed_content() {
    let mut cluster = cluster(json!({}));
    let mut queued = |change| cluster.filter("deployments", "configmaps", change).unwrap();
    assert_eq!(
        queued(Change::Updated(settings("1"), settings("2"))),
        [key("web")]
    );
    assert_eq!(queued(Change::Updated(settings("1"), settings("1"))), []);
    for other in [key("db"), Key::new("other", "settings")] {
        assert_eq!(
            queued(Change::Added(ConfigMap {
                metadata: other.metadata(),
                ..settings("1")
            })),
            []
        );
    }
}

#[test]
fn init_containers_and_every_form_of_volume_count_as_uses() {
    let pod = serde_json::from_value(json!({
        "containers": [],
        "initContainers": [{
            "name": "init",
            "envFrom": [{"secretRef": {"name": "a"}}],
            "env": [{"name": "B", "valueFrom": {"configMapKeyRef": {"name": "b", "key": "k"}}}],
        }],
        "volumes": [
            {"name": "c", "configMap": {"name": "c", "items": [{"key": "k", "path": "p"}]}},
            {"name": "d", "projected": {"sources": [
                {"configMap": {"name": "d"}},
                {"secret": {"name": "e"}},
            ]}},
        ],
    }));
    let uses: Vec<_> = uses::of(&pod.unwrap()).iter().map(Use::to_string).collect();
    assert_eq!(
        uses,
        [
            "ConfigMap/b/k",
            "ConfigMap/c/k",
            "ConfigMap/d",
            "Secret/a",
            "Secret/e"
        ]
    );
}

#[test]
fn an_undo_that_restores_an_old_record_rolls_nothing() {
    let mut cluster = cluster(json!({}));
    let old = cluster.get::<Deployment>(&key("web")).unwrap();
    cluster.put(&settings("2"));
    assert!(rolls(&mut cluster));
    cluster.edit(&key("web"), |deployment: &mut Deployment| {
        (deployment.metadata.annotations, deployment.spec) = (old.metadata.annotations, old.spec)
    });
    assert!(!rolls(&mut cluster));
    cluster.put(&settings("3"));
    assert!(rolls(&mut cluster));
}

#[test]
fn the_arrival_of_required_content_rolls_only_pods_that_had_started() {
    for (ready, expected) in [(0, false), (1, true)] {
        let mut cluster = Harness::new(setup).unwrap();
        let mut deployment = workload("Deployment");
        deployment["status"] = json!({"observedGeneration": 1, "readyReplicas": ready});
        cluster.put(&deployment);
        cluster.put(&Secret {
            data: None,
            ..db("", "")
        });
        assert!(!rolls(&mut cluster));
        cluster.put(&db("the required key", "x"));
        assert!(!rolls(&mut cluster));
        cluster.put(&settings("1"));
        assert_eq!(rolls(&mut cluster), expected);
        cluster.put(&settings("2"));
        assert!(rolls(&mut cluster));
    }
}

/// Changes the settings, and records the time as the API server does.
fn edit_settings(cluster: &mut Harness) {
    cluster.advance(Duration::from_secs(1));
    let mut edited = json!(settings("2"));
    edited["metadata"]["managedFields"] =
        json!([{"time": cluster.now(), "fieldsV1": {"f:data": {"f:k": {}}}}]);
    cluster.put(&edited);
}

#[test]
fn a_workload_without_a_record_rolls_only_if_its_pods_may_be_outdated() {
    let rolling = json!({"replicas": 2, "updatedReplicas": 1});
    for (is_edited, hours_later, status, expected) in [
        (true, 0, json!({}), true),
        (false, 0, json!({}), false),
        (true, 2, json!({}), false),
        (true, 2, rolling, true),
    ] {
        let mut cluster = cluster(json!({}));
        if is_edited {
            edit_settings(&mut cluster);
        }
        cluster.advance(Duration::from_hours(hours_later));
        let mut replaced = workload("Deployment");
        (replaced["spec"]["replicas"], replaced["status"]) = (json!(2), status);
        cluster.put(&replaced);
        assert_eq!(rolls(&mut cluster), expected, "{is_edited} {hours_later}");
    }
}

#[test]
fn a_workload_that_was_restarted_after_the_edit_does_not_roll_when_it_opts_in() {
    for (restart, expected) in [("after", false), ("before", true), ("no time", true)] {
        let mut cluster = cluster(json!({}));
        let before = cluster.now();
        edit_settings(&mut cluster);
        cluster.advance(Duration::from_secs(1));
        let time = match restart {
            // kubectl writes the local time with its offset.
            "after" => cluster
                .now()
                .display_with_offset(tz::offset(-5))
                .to_string(),
            "before" => before.to_string(),
            other => other.into(),
        };
        let mut restarted = workload("Deployment");
        restarted["spec"]["template"]["metadata"] =
            json!({"annotations": {"kubectl.kubernetes.io/restartedAt": time}});
        cluster.put(&restarted);
        assert_eq!(rolls(&mut cluster), expected, "{restart}");
    }
}

#[test]
fn a_stateful_set_that_is_replaced_in_mid_roll_rolls_again() {
    let mut cluster = cluster(json!({}));
    cluster.put(&workload("StatefulSet"));
    assert!(!rolls_as(&mut cluster, "statefulsets"));
    edit_settings(&mut cluster);
    assert!(rolls_as(&mut cluster, "statefulsets"));
    cluster.put(&workload("StatefulSet"));
    assert!(rolls_as(&mut cluster, "statefulsets"));
}

#[test]
fn a_template_that_loses_its_mark_gets_the_same_mark_back() {
    let mut cluster = cluster(json!({}));
    cluster.put(&settings("2"));
    assert!(rolls(&mut cluster));
    let rolled = cluster.get::<Deployment>(&key("web")).unwrap();
    cluster.edit(&key("web"), |deployment: &mut Deployment| {
        deployment.template_mut().metadata = None
    });
    cluster.advance(Duration::from_secs(1));
    cluster.sync("deployments", &key("web")).outcome.unwrap();
    assert_eq!(cluster.list::<Deployment>()[0].spec, rolled.spec);
}

#[test]
fn a_refused_roll_is_reported_on_the_workload() {
    let mut cluster = cluster(json!({}));
    cluster.put(&settings("2"));
    cluster.intercept_writes(|_| Err(Error::refusal(422, "Invalid", "a policy says no")));
    let synced = cluster.sync("deployments", &key("web"));
    assert!(!synced.outcome.unwrap_err().is_terminal());
    assert_eq!(synced.events[0].reason, "ReloadFailed");
}

#[test]
fn a_record_of_the_first_release_is_left_as_it_is() {
    let mut cluster = Harness::with_config(setup, json!({"hashKeySecret": "key"})).unwrap();
    cluster.set_secret("key", "0123456789abcdef");
    cluster.put(&settings("1"));
    cluster.put(&db("one", "x"));
    let record = concat!(
        r#"{"ConfigMap/later":"absent","#,
        r#""ConfigMap/settings":"plain:d058745c82e8eb44f5d4589405a84d03","#,
        r#""Secret/db/password":"key-496dc93f:a91a98ec42c65256fe73a1b692afe89d"}"#,
    );
    let mut deployment = workload("Deployment");
    deployment["metadata"]["annotations"][SEEN] = record.into();
    deployment["metadata"]["labels"][SEEN_CHECKSUM] = checksum(record).into();
    deployment["spec"]["template"]["metadata"]["annotations"][RELOADED_AT] = "earlier".into();
    cluster.put(&deployment);
    let synced = cluster.sync("deployments", &key("web"));
    assert_eq!(
        (synced.outcome.unwrap(), synced.writes),
        (Action::Done, vec![])
    );
}
