use super::*;

const SECOND: Duration = Duration::from_secs(1);

fn status(code: u16) -> ApiError {
    let message = if code == 504 {
        "Timeout: Too large resource version: 9, current: 7"
    } else {
        "no"
    };
    ApiError::from_response(code, format!(r#"{{"message":"{message}"}}"#).into())
}

fn list(version: &str, in_pages: bool) -> Step {
    Step::List {
        version: version.into(),
        in_pages,
    }
}

fn watch(version: &str) -> Step {
    Step::Watch {
        version: version.into(),
    }
}

fn listed(version: &str, paged: bool) -> StepResult {
    StepResult::Listed {
        version: version.into(),
        paged,
    }
}

fn watched(version: &str, lasted: Duration, error: Option<ApiError>) -> StepResult {
    StepResult::Watched {
        version: version.into(),
        lasted,
        error,
    }
}

/// The step after `outcomes`, whether a pause comes before it, and whether a failure is
/// reported.
fn after(outcomes: impl IntoIterator<Item = StepResult>) -> (Step, bool, bool) {
    let mut plan = Plan::new();
    let mut decisions: Vec<_> = outcomes
        .into_iter()
        .map(|outcome| plan.advance(outcome, Instant::now()))
        .collect();
    let last = decisions.pop().unwrap();
    (plan.step, !last.pause.is_zero(), last.failure.is_some())
}

#[test]
fn each_end_of_a_watch_has_its_remedy() {
    let unreachable = || ApiError::host(ApiError::UNREACHABLE, "no");
    for (outcome, expected) in [
        (
            watched("6", Duration::ZERO, None),
            (watch("6"), false, false),
        ),
        (watched("5", SECOND, None), (watch("5"), false, false)),
        (
            watched("5", SECOND - Duration::from_millis(1), None),
            (list("5", false), true, false),
        ),
        (
            watched("6", SECOND, Some(status(410))),
            (list("6", false), true, false),
        ),
        (
            watched("6", SECOND, Some(status(429))),
            (watch("6"), true, true),
        ),
        (
            watched("6", SECOND, Some(status(500))),
            (list("6", false), true, true),
        ),
        (
            watched("6", SECOND, Some(unreachable())),
            (list("6", false), true, true),
        ),
        (StepResult::Refused(unreachable()), (watch("5"), true, true)),
        (StepResult::Refused(status(429)), (watch("5"), true, true)),
        (
            StepResult::Refused(status(410)),
            (list("5", false), true, false),
        ),
        (
            StepResult::Refused(status(403)),
            (list("5", false), true, true),
        ),
        (StepResult::NotServed, (list("", true), true, false)),
        (
            StepResult::Down(status(503)),
            (list("5", false), true, true),
        ),
        (StepResult::Unwatchable, (list("", true), true, false)),
        (StepResult::ServerIsBehind, (list("", true), false, true)),
        (
            StepResult::FellSilent {
                version: "6".into(),
            },
            (list("6", false), false, false),
        ),
    ] {
        let shown = format!("{outcome:?}");
        assert_eq!(after([listed("5", false), outcome]), expected, "{shown}");
    }
}

#[test]
fn a_list_at_an_unavailable_version_asks_for_the_newest_at_once_but_only_once() {
    for code in [410, 504] {
        let refused = || StepResult::Refused(status(code));
        assert_eq!(after([refused()]), (list("", true), false, false));
        assert_eq!(after([refused(), refused()]), (list("", true), true, true));
    }
    assert_eq!(
        after([StepResult::Refused(status(500))]),
        (list("0", true), true, true)
    );
}

#[test]
fn only_a_second_short_watch_in_a_row_is_a_failure() {
    let (list, short) = (|| listed("5", false), || watched("5", Duration::ZERO, None));
    assert!(after([list(), short(), list(), short()]).2);
    assert!(!after([list(), short(), list(), watched("5", SECOND, None), short()]).2);
}

#[test]
fn the_gap_that_calls_for_a_list_counts_from_the_end_of_the_last_watch() {
    let just_under = LONGEST_GAP - Duration::from_millis(1);
    for (gap, expected) in [(just_under, watch("6")), (LONGEST_GAP, list("6", false))] {
        let (mut plan, start) = (Plan::new(), Instant::now());
        let ended = start + 100 * SECOND;
        plan.advance(listed("5", false), start);
        plan.advance(watched("6", 100 * SECOND, None), ended);
        let timed_out = ApiError::host(ApiError::UNREACHABLE, "no answer");
        plan.advance(StepResult::Refused(timed_out), ended + gap);
        assert_eq!(plan.next_step(ended + gap), expected);
    }
}

#[test]
fn a_list_that_returns_the_expired_version_is_no_progress_and_the_next_asks_for_the_newest() {
    let (mut plan, now) = (Plan::new(), Instant::now());
    let expired = || watched("5", Duration::ZERO, Some(status(410)));
    plan.advance(listed("5", true), now);
    plan.advance(expired(), now);
    assert_eq!(plan.step, list("5", true));
    assert!(!plan.is_progress("5") && plan.is_progress("6"));
    plan.advance(listed("5", true), now);
    plan.advance(expired(), now);
    assert_eq!(plan.step, list("", true));
    assert!(plan.is_progress("5"));
}

#[test]
fn a_watch_without_versions_is_not_resumed() {
    let outcomes = [listed("", false), watched("", SECOND, None)];
    assert_eq!(after(outcomes), (list("", true), false, false));
}

#[test]
fn a_relist_is_paged_if_the_first_list_was() {
    assert_eq!(
        after([listed("5", true), StepResult::Refused(status(410))]).0,
        list("5", true)
    );
}

#[test]
fn a_relist_never_asks_the_cache_for_the_version_of_a_consistent_list() {
    let expired = |version| watched(version, SECOND, Some(status(410)));
    assert_eq!(
        after([StepResult::NotServed, listed("9", true), expired("9")]).0,
        list("", true)
    );
    assert_eq!(
        after([StepResult::NotServed, listed("9", true), expired("10")]).0,
        list("10", false)
    );
}

#[test]
fn backoff_doubles_to_its_cap_across_lists_and_resets_after_two_calm_minutes() {
    let (mut plan, mut now) = (Plan::new(), Instant::now());
    let mut expect = |calm: Duration, millis: u64| {
        now += calm;
        plan.advance(listed("5", false), now);
        let pause = plan.advance(StepResult::Refused(status(403)), now).pause;
        assert!(
            (millis..=2 * millis).contains(&(pause.as_millis() as u64)),
            "{pause:?} for {millis} ms"
        );
    };
    for millis in [800, 1600, 3200, 6400, 12_800, 25_600]
        .into_iter()
        .chain([30_000; 100])
    {
        expect(SECOND, millis);
    }
    expect(120 * SECOND, 30_000);
    expect(121 * SECOND, 800);
}

#[test]
fn a_missing_kind_is_looked_for_at_least_every_five_seconds() {
    let mut plan = Plan::new();
    let pauses: Vec<_> = (0..100)
        .map(|_| plan.advance(StepResult::NotServed, Instant::now()).pause)
        .collect();
    assert!(pauses.is_sorted() && pauses[0] < SECOND);
    assert_eq!(pauses[99], 5 * SECOND);
}
