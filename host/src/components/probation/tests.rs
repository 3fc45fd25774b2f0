use futures::FutureExt;
use tokio::time::advance;

use super::{judge::Failure, *};

const MINUTE: Duration = Duration::from_secs(60);
const MOMENT: Duration = Duration::from_millis(1);

fn failed(kind: Failure) -> Outcome {
    Outcome::Failed {
        kind,
        example: "it broke".into(),
    }
}

fn sync(record: &Record, key: KeyId, outcome: &Outcome) {
    record.sync_ended(record.sync_began(), key, outcome);
}

/// The previous revision has synced the keys 1 to 3 cleanly, and failed on 4.
fn on_probation() -> (Arc<Record>, Record) {
    let (previous, new) = (Arc::new(Record::default()), Record::default());
    (1..=4).for_each(|key| sync(&previous, key, &Outcome::Clean));
    sync(&previous, 4, &failed(Failure::Error));
    new.begin_probation(previous.clone(), MINUTE);
    (previous, new)
}

fn verdict(record: &Record) -> Option<Verdict> {
    record.verdict().now_or_never()
}

fn charge(record: &Record) -> Charge {
    match verdict(record) {
        Some(Verdict::Condemned(charge)) => charge,
        other => panic!("not condemned: {other:?}"),
    }
}

#[tokio::test(start_paused = true)]
async fn probation_runs_from_the_first_sync() {
    let (_, new) = on_probation();
    advance(10 * MINUTE).await;
    assert!(verdict(&new).is_none());
    sync(&new, 1, &Outcome::Clean);
    advance(MINUTE - MOMENT).await;
    assert!(verdict(&new).is_none());
    advance(MOMENT).await;
    assert!(matches!(verdict(&new), Some(Verdict::Passed)));
    assert!(!new.is_on_probation());
}

#[tokio::test(start_paused = true)]
async fn the_third_crash_on_clean_keys_condemns_at_once() {
    let (_, new) = on_probation();
    for key in [4, 4, 4, 5, 5, 5, 1, 1] {
        sync(&new, key, &failed(Failure::Crash));
    }
    assert!(verdict(&new).is_none());
    sync(&new, 2, &failed(Failure::Crash));
    let charge = charge(&new);
    assert_eq!(charge.cause, "traps");
    assert!(charge.explanation.ends_with("it broke"));
}

#[tokio::test(start_paused = true)]
async fn a_sync_begun_within_probation_is_awaited_and_a_later_one_is_not() {
    let (_, new) = on_probation();
    let slow = new.sync_began();
    advance(2 * MINUTE).await;
    assert_eq!(new.sync_began(), None);
    assert!(verdict(&new).is_none());
    new.sync_ended(slow, 1, &failed(Failure::Crash));
    assert_eq!(charge(&new).cause, "errors");
}

#[tokio::test(start_paused = true)]
async fn errors_condemn_only_if_they_last_on_most_keys() {
    let error = || failed(Failure::Error);
    for (second_key, condemned) in [
        (vec![error()], true),
        (vec![error(), Outcome::Clean], false),
        (vec![Outcome::Clean, error(), error()], false),
        (vec![Outcome::Clean, error(), error(), error()], true),
        (vec![Outcome::Clean, failed(Failure::Terminal)], true),
        (vec![Outcome::Neutral], false),
    ] {
        let (_, new) = on_probation();
        sync(&new, 1, &error());
        second_key.iter().for_each(|outcome| sync(&new, 2, outcome));
        sync(&new, 3, &Outcome::Clean);
        advance(MINUTE).await;
        assert_eq!(
            matches!(verdict(&new).unwrap(), Verdict::Condemned(_)),
            condemned
        );
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_lasting_failure_of_the_restored_revision_clears_the_condemned_one() {
    let (previous, new) = on_probation();
    (0..3).for_each(|_| sync(&new, 1, &failed(Failure::Crash)));
    previous.begin_retrial(&charge(&new));
    (0..3).for_each(|_| sync(&previous, 2, &failed(Failure::Crash)));
    (0..2).for_each(|_| sync(&previous, 1, &failed(Failure::Crash)));
    assert!(verdict(&previous).is_none());
    sync(&previous, 1, &failed(Failure::Crash));
    assert!(matches!(verdict(&previous), Some(Verdict::Cleared)));
}

#[tokio::test(start_paused = true)]
async fn a_revision_is_suspect_once_it_fails() {
    let (_, new) = on_probation();
    sync(&new, 1, &Outcome::Clean);
    assert!(!new.is_suspect());
    sync(&new, 2, &failed(Failure::Error));
    assert!(new.is_suspect());
}

#[tokio::test(start_paused = true)]
async fn a_key_that_the_restored_revision_has_synced_cannot_clear_the_condemned_one_later() {
    let (previous, new) = on_probation();
    (0..3).for_each(|_| sync(&new, 1, &failed(Failure::Crash)));
    previous.begin_retrial(&charge(&new));
    sync(&previous, 1, &Outcome::Clean);
    (0..3).for_each(|_| sync(&previous, 1, &failed(Failure::Crash)));
    assert!(verdict(&previous).is_none());
}
