use std::time::Duration;

use davit_core::Key;

use crate::components::rollout::{
    history::{FailureKind, KeyHistory, KeyId, SyncResult},
    probation::{Probation, ProbationFailure, RollbackCheck, Verdict},
    record::RollbackCause,
};

const MINUTE: Duration = Duration::from_secs(60);
const MOMENT: Duration = Duration::from_millis(1);

fn key(number: u32) -> Key {
    Key::new("default", &number.to_string())
}

fn id(number: u32) -> KeyId {
    KeyId::new(&key(number), true)
}

fn failed(kind: FailureKind) -> SyncResult {
    let example = "it broke".into();
    SyncResult::Failed { kind, example }
}

/// The controller `main` awaits the keys from 1 to `keys`.
fn awaiting(keys: u32) -> Probation {
    let mut probation = Probation::new(MINUTE, ["main".into()]);
    probation.await_keys("main", (1..=keys).map(id));
    probation
}

fn sync(probation: &mut Probation, number: u32, result: &SyncResult) {
    probation.note("main", id(number), &key(number), result);
}

#[track_caller]
fn failure(probation: &Probation) -> ProbationFailure {
    match probation.verdict() {
        Some(Verdict::Failed(failure)) => failure,
        other => panic!("not failed: {other:?}"),
    }
}

#[test]
fn passing_takes_both_the_time_and_every_key() {
    let mut probation = awaiting(2);
    sync(&mut probation, 1, &SyncResult::Clean);
    probation.advance(10 * MINUTE);
    for result in [
        SyncResult::ClusterFailed,
        SyncResult::Unfinished,
        SyncResult::Interrupted,
    ] {
        sync(&mut probation, 2, &result);
        assert_eq!(probation.verdict(), None);
    }
    sync(&mut probation, 2, &SyncResult::Clean);
    assert_eq!(probation.verdict(), Some(Verdict::Passed));
}

#[test]
fn with_no_keys_left_time_alone_decides_once_the_keys_are_known() {
    let mut probation = Probation::new(MINUTE, ["main".into()]);
    probation.advance(MINUTE);
    assert_eq!(probation.verdict(), None);

    let mut probation = awaiting(1);
    probation.forget("main", id(1));
    probation.advance(MINUTE - MOMENT);
    assert_eq!(probation.verdict(), None);
    probation.advance(MOMENT);
    assert_eq!(probation.verdict(), Some(Verdict::Passed));
}

#[test]
fn a_crash_restarts_the_time_and_its_key_must_then_succeed() {
    let mut probation = awaiting(1);
    sync(&mut probation, 1, &SyncResult::Clean);
    probation.advance(MINUTE - MOMENT);
    sync(&mut probation, 1, &failed(FailureKind::Crash));
    assert_eq!(probation.time_left(), MINUTE);
    probation.advance(MINUTE);
    assert_eq!(probation.verdict(), None);
    sync(&mut probation, 1, &SyncResult::Clean);
    assert_eq!(probation.verdict(), Some(Verdict::Passed));
}

#[test]
fn the_third_crash_rolls_back_at_once() {
    let mut probation = awaiting(300);
    for number in [1, 1, 2] {
        assert_eq!(probation.verdict(), None);
        sync(&mut probation, number, &failed(FailureKind::Crash));
    }
    let failure = failure(&probation);
    assert_eq!(failure.cause, RollbackCause::Traps);
    assert!(failure.message.ends_with("it broke"));
}

#[test]
fn a_sync_begun_in_time_is_awaited_and_a_later_one_is_not() {
    let mut probation = awaiting(0);
    assert!(probation.sync_began());
    probation.advance(MINUTE);
    assert!(!probation.sync_began());
    assert_eq!(probation.verdict(), None);
    probation.awaited_sync_ended();
    assert_eq!(probation.verdict(), Some(Verdict::Passed));
}

#[test]
fn errors_roll_back_only_if_they_last_on_most_keys() {
    let (error, clean) = (|| failed(FailureKind::Error), || SyncResult::Clean);
    for (second_key, has_passed) in [
        (vec![error()], None),
        (vec![error(), clean()], Some(true)),
        (vec![clean(), error(), error()], Some(true)),
        (vec![clean(), error(), error(), error()], Some(false)),
        (vec![failed(FailureKind::Terminal)], Some(false)),
    ] {
        let mut probation = awaiting(3);
        (0..3).for_each(|_| sync(&mut probation, 1, &error()));
        second_key
            .iter()
            .for_each(|result| sync(&mut probation, 2, result));
        sync(&mut probation, 3, &clean());
        assert_eq!(probation.verdict(), None);
        probation.advance(MINUTE);
        let verdict = probation
            .verdict()
            .map(|verdict| verdict == Verdict::Passed);
        assert_eq!(verdict, has_passed, "{second_key:?}");
    }
}

#[test]
fn each_controller_is_judged_alone() {
    let mut probation = Probation::new(MINUTE, ["main".into(), "second".into()]);
    probation.await_keys("main", [id(1)]);
    probation.await_keys("second", (1..9).map(id));
    sync(&mut probation, 1, &failed(FailureKind::Terminal));
    (1..9)
        .for_each(|number| probation.note("second", id(number), &key(number), &SyncResult::Clean));
    probation.advance(MINUTE);
    assert!(failure(&probation).message.contains("on 1 of 1 keys"));
}

#[test]
fn keys_without_an_object_do_not_outvote_those_with_one() {
    let mut probation = awaiting(1);
    sync(&mut probation, 1, &failed(FailureKind::Terminal));
    for key in (2..9).map(key) {
        probation.note("main", KeyId::new(&key, false), &key, &SyncResult::Clean);
    }
    probation.advance(MINUTE);
    assert_eq!(failure(&probation).cause, RollbackCause::Errors);
}

#[test]
fn a_key_without_retries_is_queued_again_unless_its_own_error_used_them_up() {
    let mut probation = awaiting(3);
    sync(&mut probation, 1, &failed(FailureKind::Crash));
    sync(&mut probation, 2, &SyncResult::ClusterFailed);
    sync(&mut probation, 3, &failed(FailureKind::Error));
    assert_eq!(probation.review_dropped_keys("main", |_| true), []);
    let mut again = probation.review_dropped_keys("main", |_| false);
    again.sort();
    assert_eq!(again, [key(1), key(2)]);
    assert_eq!(probation.progress()[0].keys_left, Some(2));
}

#[test]
fn all_keys_are_synced_only_if_there_are_some_and_none_has_failed() {
    assert!(!awaiting(0).has_synced_all_keys());
    let mut probation = awaiting(2);
    sync(&mut probation, 1, &SyncResult::Clean);
    assert!(!probation.has_synced_all_keys());
    sync(&mut probation, 2, &SyncResult::Clean);
    assert!(probation.has_synced_all_keys());
    sync(&mut probation, 2, &failed(FailureKind::Error));
    assert!(!probation.has_synced_all_keys());
}

#[test]
fn a_rollback_is_undone_only_if_the_restored_revision_never_succeeds_on_the_same_keys() {
    let mut probation = awaiting(1);
    let crash = failed(FailureKind::Crash);
    (0..3).for_each(|_| sync(&mut probation, 1, &crash));

    let mut check = RollbackCheck::new(failure(&probation));
    for number in [2, 2, 2, 1, 1] {
        check.note(id(number), &crash, false);
    }
    assert!(!check.fails_too());
    check.note(id(1), &crash, false);
    assert!(check.fails_too());

    let mut check = RollbackCheck::new(failure(&probation));
    check.note(id(1), &SyncResult::Clean, false);
    (0..3).for_each(|_| check.note(id(1), &crash, false));
    assert!(!check.fails_too());

    let mut check = RollbackCheck::new(failure(&probation));
    check.note(id(1), &crash, true);
    assert!(
        check.fails_too(),
        "one failure is enough if no retry follows"
    );
}

#[test]
fn a_key_counts_for_the_next_revision_unless_this_one_failed_on_it_or_is_waiting() {
    for (results, is_clean) in [
        (vec![SyncResult::ClusterFailed], true),
        (vec![SyncResult::Interrupted], true),
        (vec![failed(FailureKind::Error), SyncResult::Clean], true),
        (
            vec![failed(FailureKind::Error), SyncResult::ClusterFailed],
            false,
        ),
        (vec![SyncResult::Clean, SyncResult::Unfinished], false),
        (vec![SyncResult::Clean, SyncResult::Deleted], false),
    ] {
        let mut history = KeyHistory::default();
        results
            .iter()
            .for_each(|result| history.note(id(1), result));
        assert_eq!(history.is_clean(id(1)), is_clean, "{results:?}");
    }
}
