use davit_guest::testing::{Harness, Synced};

use super::*;

fn key() -> Key {
    Key::new("default", "rotated")
}

fn cluster() -> Harness {
    Harness::with_config(
        setup,
        json!({"period": "1m40s", "overlap": "10s", "grace": "5s"}),
    )
    .unwrap()
}

fn sync(cluster: &mut Harness) -> Synced {
    cluster.sync("rotator", &Key::SINGLETON)
}

/// Syncs after `seconds`, and returns the number of writes and the seconds until the next sync.
fn after(cluster: &mut Harness, seconds: u64) -> (usize, u64) {
    cluster.advance(Duration::from_secs(seconds));
    let synced = sync(cluster);
    let Ok(Action::RequeueAfter(wait)) = synced.outcome else {
        panic!("{synced:?}")
    };
    (synced.writes.len(), wait.as_secs())
}

fn value(cluster: &Harness, name: &str) -> Option<ByteString> {
    cluster.get::<Secret>(&key())?.data?.remove(name)
}

#[test]
fn it_rotates_at_the_period_and_keeps_the_previous_value_for_the_overlap() {
    let mut cluster = cluster();
    assert_eq!(after(&mut cluster, 0), (1, 100));
    let first = value(&cluster, CURRENT).unwrap();
    assert_eq!((first.0.len(), value(&cluster, PREVIOUS)), (64, None));
    assert_eq!(after(&mut cluster, 99), (0, 1));
    assert_eq!(after(&mut cluster, 1), (1, 10));
    assert_ne!(value(&cluster, CURRENT).unwrap(), first);
    assert_eq!(after(&mut cluster, 9), (0, 1));
    assert_eq!(value(&cluster, PREVIOUS).unwrap(), first);
    assert_eq!(after(&mut cluster, 1), (1, 90));
    assert_eq!(value(&cluster, PREVIOUS), None);
    assert_eq!(cluster.metric(ROTATIONS, &[]), Some(2.0));
}

#[test]
fn the_schedule_survives_a_restart() {
    let mut first = cluster();
    after(&mut first, 0);
    let mut second = cluster();
    second.put(&first.get::<Secret>(&key()).unwrap());
    let (writes, wait) = after(&mut second, 40);
    assert!(
        writes == 0 && (50..=60).contains(&wait),
        "{writes} writes, then {wait} s"
    );
}

#[test]
fn a_long_outage_costs_one_rotation_with_a_whole_overlap() {
    let mut cluster = cluster();
    after(&mut cluster, 0);
    assert_eq!(after(&mut cluster, 1000), (1, 10));
    assert_eq!(after(&mut cluster, 0), (0, 10));
}

#[test]
fn a_lost_value_or_an_unusable_time_rotates_at_once() {
    let mut cluster = cluster();
    after(&mut cluster, 0);
    cluster.edit(&key(), |secret: &mut Secret| secret.data = None);
    assert_eq!(after(&mut cluster, 1), (1, 100));
    for time in ["now", "9000-01-01T00:00:00Z"] {
        cluster.edit(&key(), |secret: &mut Secret| {
            _ = secret
                .annotations_mut()
                .insert(ROTATED_AT.into(), time.into())
        });
        assert_eq!(after(&mut cluster, 1), (1, 10));
    }
}

#[test]
fn the_check_lasts_until_the_next_step_is_overdue_and_a_failure_does_not_renew_it() {
    let mut cluster = cluster();
    after(&mut cluster, 0);
    let report = cluster.health(FRESH).unwrap();
    assert_eq!(
        (&report.failure, report.lifetime),
        (&None, Some(Duration::from_secs(105)))
    );
    cluster.intercept_writes(|_| Err(Error::refusal(403, "Forbidden", "no")));
    cluster.advance(Duration::from_secs(100));
    sync(&mut cluster).outcome.unwrap_err();
    assert_eq!(cluster.health(FRESH).unwrap(), report);
}

#[test]
fn a_foreign_secret_is_left_alone_and_fails_the_check() {
    let mut cluster = cluster();
    cluster.put(&Secret {
        metadata: key().metadata(),
        ..Default::default()
    });
    assert_eq!(sync(&mut cluster).writes, []);
    assert!(
        cluster
            .health(FRESH)
            .unwrap()
            .failure
            .unwrap()
            .contains("not the rotator's")
    );
}

#[test]
fn unusable_configuration_names_its_field() {
    for (config, named) in [
        (json!({"period": "soon"}), "`period`"),
        (json!({"period": "10ms"}), "`period`"),
        (json!({"period": "1s", "overlap": "2s"}), "`overlap`"),
        (json!({"grace": "-1s"}), "`grace`"),
        (json!({"perod": "1s"}), "`perod`"),
    ] {
        let error = Harness::with_config(setup, config).err().unwrap();
        assert!(error.to_string().contains(named), "{error}");
    }
}

fn overwrite(cluster: &mut Harness, name: &str, text: &str) {
    cluster.edit(&key(), |secret: &mut Secret| {
        let data = secret.data.get_or_insert_default();
        data.insert(name.into(), ByteString(text.into()));
    });
}

#[test]
fn a_placeholder_is_replaced_and_never_serves_as_the_previous_value() {
    let mut cluster = cluster();
    after(&mut cluster, 0);
    for placeholder in ["", " \n", "changeme"] {
        overwrite(&mut cluster, CURRENT, placeholder);
        overwrite(&mut cluster, PREVIOUS, "");
        assert_eq!(after(&mut cluster, 1), (1, 100));
        assert_eq!(value(&cluster, CURRENT).unwrap().0.len(), 64);
        assert_eq!(value(&cluster, PREVIOUS), None);
    }
}

#[test]
fn a_value_that_was_handed_over_lasts_for_its_period_unless_it_is_blank() {
    for (text, expected) in [("the user's", (0, 99)), ("", (1, 100))] {
        let mut cluster = cluster();
        let mut secret = Secret {
            metadata: key().metadata(),
            ..Default::default()
        };
        let now = cluster.now().to_string();
        secret.annotations_mut().insert(ROTATED_AT.into(), now);
        cluster.put(&secret);
        overwrite(&mut cluster, CURRENT, text);
        assert_eq!(after(&mut cluster, 1), expected);
    }
}

#[test]
fn a_blank_value_that_cannot_be_replaced_fails_the_check_with_a_warning() {
    let mut cluster = cluster();
    after(&mut cluster, 0);
    overwrite(&mut cluster, CURRENT, "");
    cluster.intercept_writes(|_| Err(Error::refusal(403, "Forbidden", "no")));
    assert_eq!(sync(&mut cluster).events[0].reason, "RotationFailed");
    assert!(cluster.health(FRESH).unwrap().failure.is_some());
}
