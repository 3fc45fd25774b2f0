//! What an informer does next, and when. The plan only decides, and the feed does the I/O.

use std::time::Duration;

use davit_core::guest::imports::ApiError;
use tokio::time::Instant;

const FIRST_BACKOFF: Duration = Duration::from_millis(800);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
const BACKOFF_RESETS_AFTER: Duration = Duration::from_secs(120);
const FIRST_RECHECK: Duration = Duration::from_millis(250);
const LONGEST_RECHECK: Duration = Duration::from_secs(5);
/// A watch that ends sooner than this without an event counts as failed.
pub(super) const SHORTEST_WATCH: Duration = Duration::from_secs(1);
/// A watch that cannot be opened for longer than this is preceded by a list. Lists may work where
/// watches do not, and only a list finds out that etcd was restored to an earlier version
/// meanwhile.
const LONGEST_GAP: Duration = Duration::from_secs(10);
/// Asks for whatever the API server has cached, which is the cheapest kind of list.
const ANY_VERSION: &str = "0";

#[derive(Clone, Debug, Eq, PartialEq)]
pub(super) enum Step {
    /// An empty version asks for the newest.
    List {
        version: String,
        in_pages: bool,
    },
    Watch {
        version: String,
    },
}

/// How a step ended.
#[derive(Debug)]
pub(super) enum StepResult {
    Listed {
        version: String,
        paged: bool,
    },
    NotServed,
    /// The list failed, or the watch did not open.
    Refused(ApiError),
    /// The watch was open, and reached `version`. With no error it closed, broke or fell silent.
    Watched {
        version: String,
        lasted: Duration,
        error: Option<ApiError>,
    },
}

#[derive(Debug, Eq, PartialEq)]
pub(super) struct Decision {
    pub(super) pause: Duration,
    /// What to report. Routine ends, such as an expired version, are not failures.
    pub(super) failure: Option<ApiError>,
}

pub(super) struct Plan {
    step: Step,
    /// Whether the first list came in pages, which shows that the server has no cache of the kind.
    server_pages: bool,
    /// The version of the last list of the newest state. The server's cache may never reach
    /// that version.
    newest_listed: String,
    backoffs: u32,
    last_backoff: Option<Instant>,
    rechecks: u32,
    /// Since when the present watch could not reach the server.
    unreachable_since: Option<Instant>,
    /// Whether the last watch that opened ended at once.
    was_short: bool,
}

impl Plan {
    pub(super) fn new() -> Self {
        Self {
            step: Step::List {
                version: ANY_VERSION.into(),
                in_pages: true,
            },
            server_pages: false,
            newest_listed: String::new(),
            backoffs: 0,
            last_backoff: None,
            rechecks: 0,
            unreachable_since: None,
            was_short: false,
        }
    }

    pub(super) fn step(&self) -> &Step {
        &self.step
    }

    /// Moves on to the next step.
    pub(super) fn advance(&mut self, outcome: StepResult, now: Instant) -> Decision {
        const AT_ONCE: Decision = Decision {
            pause: Duration::ZERO,
            failure: None,
        };
        let listing = matches!(self.step, Step::List { .. });
        let (Step::List { version: from, .. } | Step::Watch { version: from }) = self.step.clone();
        let unreachable_since = self.unreachable_since.take().unwrap_or(now);
        let was_short =
            matches!(outcome, StepResult::Watched { .. }) && std::mem::take(&mut self.was_short);
        let failure = match outcome {
            StepResult::Listed { version, paged } => {
                self.server_pages |= paged && from == ANY_VERSION;
                if from.is_empty() {
                    self.newest_listed.clone_from(&version);
                }
                self.rechecks = 0;
                self.step = Step::Watch { version };
                return AT_ONCE;
            }
            StepResult::NotServed => {
                self.relist(String::new());
                return Decision {
                    pause: doubled(FIRST_RECHECK, &mut self.rechecks, LONGEST_RECHECK),
                    failure: None,
                };
            }
            StepResult::Refused(error)
                if listing && !from.is_empty() && version_is_unavailable(&error) =>
            {
                self.relist(String::new());
                return AT_ONCE;
            }
            StepResult::Refused(error) if listing || error.code == 429 => Some(error),
            StepResult::Refused(error) if error.reason == ApiError::UNREACHABLE => {
                let pause = self.back_off(now);
                if now + pause - unreachable_since > LONGEST_GAP {
                    self.relist(from);
                } else {
                    self.unreachable_since = Some(unreachable_since);
                }
                return Decision {
                    pause,
                    failure: Some(error),
                };
            }
            StepResult::Watched {
                version,
                lasted,
                error: None,
            } if version != from || lasted >= SHORTEST_WATCH => {
                self.step = Step::Watch { version };
                return AT_ONCE;
            }
            StepResult::Watched {
                version,
                error: Some(error),
                ..
            } if error.code == 429 => {
                self.step = Step::Watch { version };
                Some(error)
            }
            // A server restart also ends a watch at once, so only the second time is reported.
            StepResult::Watched {
                version,
                error: None,
                ..
            } => {
                self.relist(version);
                self.was_short = true;
                let message =
                    "the watch keeps ending at once; check any proxy in front of the API server";
                was_short.then(|| ApiError::host(ApiError::UNREACHABLE, message))
            }
            StepResult::Watched { version, error, .. } => {
                self.relist(version);
                error.filter(|error| !version_is_unavailable(error))
            }
            StepResult::Refused(error) => {
                self.relist(from);
                Some(error).filter(|error| !version_is_unavailable(error))
            }
        };
        Decision {
            pause: self.back_off(now),
            failure,
        }
    }

    fn relist(&mut self, version: String) {
        let version = if version == self.newest_listed {
            String::new()
        } else {
            version
        };
        // A limit beside a version would send the request past the server's cache.
        self.step = Step::List {
            in_pages: self.server_pages || version.is_empty(),
            version,
        };
    }

    fn back_off(&mut self, now: Instant) -> Duration {
        if self
            .last_backoff
            .replace(now)
            .is_some_and(|last| now - last > BACKOFF_RESETS_AFTER)
        {
            self.backoffs = 0;
        }
        doubled(FIRST_BACKOFF, &mut self.backoffs, LONGEST_BACKOFF).mul_f64(1.0 + fastrand::f64())
    }
}

fn doubled(first: Duration, times: &mut u32, longest: Duration) -> Duration {
    let delay = first
        .saturating_mul(2u32.saturating_pow(*times))
        .min(longest);
    *times = times.saturating_add(1);
    delay
}

/// The version has expired, or the server has not reached it yet.
fn version_is_unavailable(error: &ApiError) -> bool {
    error.code == 410 || (error.code == 504 && error.message.contains("Too large resource version"))
}

#[cfg(test)]
mod tests {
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
    fn a_watch_that_is_out_of_reach_for_ten_seconds_gives_way_to_a_list() {
        for (gap, expected) in [(SECOND, watch("5")), (LONGEST_GAP, list("5", false))] {
            let (mut plan, start) = (Plan::new(), Instant::now());
            plan.advance(listed("5", false), start);
            for now in [start, start + gap] {
                plan.advance(
                    StepResult::Refused(ApiError::host(ApiError::UNREACHABLE, "no")),
                    now,
                );
            }
            assert_eq!(plan.step, expected);
        }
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
}
