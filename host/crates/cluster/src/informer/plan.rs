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
/// A watch must open within this time of the end of the last list or watch, or a list comes first.
/// Lists may work where watches do not, and etcd may have been restored meanwhile.
pub(super) const LONGEST_GAP: Duration = Duration::from_secs(10);
/// How often a kind that cannot be watched is listed, at the least.
const LONGEST_POLL: Duration = Duration::from_secs(15);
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
    /// As `Refused`, but the server seems to be down.
    Down(ApiError),
    /// The kind has no `watch` verb.
    Unwatchable,
    /// The server has not reached our version, as after a restore of etcd.
    ServerIsBehind,
    /// The watch reached `version`, and was then silent for too long to be resumed.
    FellSilent {
        version: String,
    },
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
    /// A version from which a relist must ask for the newest state. The server's cache may never
    /// reach that version, or has failed to get past it.
    cache_is_stuck_at: String,
    /// The version that the server has last called expired.
    expired: Option<String>,
    backoffs: u32,
    last_backoff: Option<Instant>,
    rechecks: u32,
    polls: u32,
    /// When the last list, or the last watch that opened, ended.
    followed_until: Instant,
    /// Whether a watch has opened since the last list.
    is_resuming: bool,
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
            cache_is_stuck_at: String::new(),
            expired: None,
            backoffs: 0,
            last_backoff: None,
            rechecks: 0,
            polls: 0,
            followed_until: Instant::now(),
            is_resuming: false,
            was_short: false,
        }
    }

    /// The step to take at `now`.
    pub(super) fn next_step(&mut self, now: Instant) -> Step {
        if let Step::Watch { version } = &self.step
            && now >= self.watch_deadline()
        {
            self.relist(version.clone());
        }
        self.step.clone()
    }

    /// When a watch that has not opened yet must be given up.
    pub(super) fn watch_deadline(&self) -> Instant {
        self.followed_until + LONGEST_GAP
    }

    /// Whether the next watch follows a watch rather than a list.
    pub(super) fn is_resuming(&self) -> bool {
        self.is_resuming
    }

    /// Whether a list that returns `version` has got past the version that expired.
    pub(super) fn is_progress(&self, version: &str) -> bool {
        let asks_for_newest =
            matches!(&self.step, Step::List { version, .. } if version.is_empty());
        asks_for_newest || self.expired.as_deref() != Some(version)
    }

    /// The failures so far say nothing about a server that has been down since.
    pub(super) fn reset_backoff(&mut self) {
        self.backoffs = 0;
    }

    /// Moves on to the next step.
    pub(super) fn advance(&mut self, outcome: StepResult, now: Instant) -> Decision {
        const AT_ONCE: Decision = Decision {
            pause: Duration::ZERO,
            failure: None,
        };
        let listing = matches!(self.step, Step::List { .. });
        let (Step::List { version: from, .. } | Step::Watch { version: from }) = self.step.clone();
        self.note_times_and_expiry(&outcome, &from, now);
        let was_short =
            matches!(outcome, StepResult::Watched { .. }) && std::mem::take(&mut self.was_short);
        let failure = match outcome {
            StepResult::Listed { version, paged } => {
                self.server_pages |= paged && from == ANY_VERSION;
                if from.is_empty() || !self.is_progress(&version) {
                    self.cache_is_stuck_at.clone_from(&version);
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
            StepResult::Unwatchable => {
                self.relist(String::new());
                return Decision {
                    pause: doubled(FIRST_BACKOFF, &mut self.polls, LONGEST_POLL),
                    failure: None,
                };
            }
            StepResult::ServerIsBehind => {
                self.relist(String::new());
                let message = "the API server's versions have gone back, as after a restore of \
                               etcd; the cache is being rebuilt";
                return Decision {
                    pause: Duration::ZERO,
                    failure: Some(ApiError::host(ApiError::UNAVAILABLE, message)),
                };
            }
            StepResult::FellSilent { version } => {
                self.relist(version);
                return AT_ONCE;
            }
            // Such a list costs the server little, so the pause does not grow.
            StepResult::Down(error) if listing => {
                self.reset_backoff();
                return Decision {
                    pause: jittered(FIRST_BACKOFF),
                    failure: Some(error),
                };
            }
            // However short the outage, only a list shows that the server has kept its history.
            StepResult::Down(error) => {
                self.relist(from);
                Some(error)
            }
            StepResult::Refused(error)
                if listing && !from.is_empty() && version_is_unavailable(&error) =>
            {
                self.relist(String::new());
                return AT_ONCE;
            }
            StepResult::Refused(error) if listing || error.code == 429 => Some(error),
            StepResult::Refused(error) if error.reason == ApiError::UNREACHABLE => Some(error),
            // Without a version, a new watch would not report what was deleted in between.
            StepResult::Watched {
                version,
                lasted,
                error: None,
            } if version.is_empty() && lasted >= SHORTEST_WATCH => {
                self.relist(version);
                return AT_ONCE;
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

    fn note_times_and_expiry(&mut self, outcome: &StepResult, from: &str, now: Instant) {
        match outcome {
            StepResult::Listed { .. } => (self.followed_until, self.is_resuming) = (now, false),
            StepResult::Watched {
                version,
                lasted,
                error,
            } => {
                (self.followed_until, self.is_resuming) = (now, true);
                if *lasted >= LONGEST_BACKOFF {
                    self.reset_backoff();
                }
                if error.as_ref().is_some_and(|error| error.code == 410) {
                    self.expired = Some(version.clone());
                }
            }
            StepResult::Refused(error) if error.code == 410 => self.expired = Some(from.into()),
            _ => {}
        }
    }

    fn relist(&mut self, version: String) {
        let version = if version == self.cache_is_stuck_at {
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
        jittered(doubled(FIRST_BACKOFF, &mut self.backoffs, LONGEST_BACKOFF))
    }
}

fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(1.0 + fastrand::f64())
}

fn doubled(first: Duration, times: &mut u32, longest: Duration) -> Duration {
    let delay = first
        .saturating_mul(2u32.saturating_pow(*times))
        .min(longest);
    *times = times.saturating_add(1);
    delay
}

/// The version has expired, or the server has not reached it yet.
pub(super) fn version_is_unavailable(error: &ApiError) -> bool {
    error.code == 410 || (error.code == 504 && error.message.contains("Too large resource version"))
}

#[cfg(test)]
mod tests;
