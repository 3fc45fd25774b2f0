//! The rules of probation, as machines that are given outcomes and the time.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use super::KeyId;

const CRASHES_TO_CONDEMN: usize = 3;
/// A key that has succeeded before is failing for good after this many failures in a row.
const LASTING_FAILURES: u32 = 3;

/// How a sync ended, as far as the revision is to blame.
pub(super) enum Outcome {
    Clean,
    /// It says nothing about the code: a requeue, an interruption, or the cluster's failure.
    Neutral,
    Failed {
        kind: Failure,
        example: String,
    },
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Failure {
    /// A trap or a missed deadline.
    Crash,
    Error,
    Terminal,
}

#[derive(Debug)]
pub(in crate::components) enum Verdict {
    Passed,
    Condemned(Charge),
    /// The restored revision fails on the same keys, so the condemned one was not to blame.
    Cleared,
}

/// Why a revision is rolled back.
#[derive(Debug)]
pub(in crate::components) struct Charge {
    /// One word, for metrics.
    pub(in crate::components) cause: &'static str,
    pub(in crate::components) explanation: String,
    keys: Vec<KeyId>,
}

#[derive(Default)]
struct KeyHistory {
    has_succeeded: bool,
    failures_in_a_row: u32,
}

impl KeyHistory {
    fn note(&mut self, outcome: &Outcome) {
        match outcome {
            Outcome::Clean => {
                *self = Self {
                    has_succeeded: true,
                    failures_in_a_row: 0,
                }
            }
            Outcome::Neutral => {}
            // No retry will follow to make it last.
            Outcome::Failed {
                kind: Failure::Terminal,
                ..
            } => self.failures_in_a_row = LASTING_FAILURES,
            Outcome::Failed { .. } => {
                self.failures_in_a_row = self.failures_in_a_row.saturating_add(1)
            }
        }
    }
}

/// It is told only of keys that the previous revision had synced cleanly; others are neutral.
pub(super) struct Probation {
    length: Duration,
    ends_at: Option<Instant>,
    in_flight: usize,
    crashed: Vec<KeyId>,
    keys: HashMap<KeyId, KeyHistory>,
    latest_example: String,
}

impl Probation {
    pub(super) fn new(length: Duration) -> Self {
        Self {
            length,
            ends_at: None,
            in_flight: 0,
            crashed: Vec::new(),
            keys: HashMap::new(),
            latest_example: String::new(),
        }
    }

    pub(super) fn ends_at(&self) -> Option<Instant> {
        self.ends_at
    }

    pub(super) fn has_failures(&self) -> bool {
        !self.crashed.is_empty() || self.keys.values().any(|key| key.failures_in_a_row > 0)
    }

    /// Returns whether the sync is awaited and judged.
    pub(super) fn sync_began(&mut self, now: Instant) -> bool {
        let within = now
            < *self
                .ends_at
                .get_or_insert_with(|| davit_core::task::after(self.length));
        self.in_flight += usize::from(within);
        within
    }

    /// Returns whether there may be a verdict now.
    pub(super) fn sync_ended(&mut self, key: KeyId, outcome: &Outcome, now: Instant) -> bool {
        self.in_flight -= 1;
        if !matches!(outcome, Outcome::Neutral) {
            self.keys.entry(key).or_default().note(outcome);
        }
        if let Outcome::Failed { kind, example } = outcome
            && !self.crashed_too_often()
        {
            self.latest_example.clone_from(example);
            self.crashed
                .extend((*kind == Failure::Crash).then_some(key));
        }
        self.crashed_too_often() || self.is_over(now)
    }

    fn crashed_too_often(&self) -> bool {
        self.crashed.len() >= CRASHES_TO_CONDEMN
    }

    fn is_over(&self, now: Instant) -> bool {
        self.in_flight == 0 && self.ends_at.is_some_and(|end| now >= end)
    }

    pub(super) fn verdict(&self, now: Instant) -> Option<Verdict> {
        let condemn = |cause, what: String, keys| {
            let explanation = format!(
                "{what} that the previous revision had synced cleanly, such as {}",
                self.latest_example
            );
            Some(Verdict::Condemned(Charge {
                cause,
                explanation,
                keys,
            }))
        };
        if self.crashed_too_often() {
            return condemn(
                "traps",
                format!("{CRASHES_TO_CONDEMN} traps or deadlines on keys"),
                self.crashed.clone(),
            );
        }
        if !self.is_over(now) {
            return None;
        }
        let lasting = |key: &KeyHistory| {
            key.failures_in_a_row
                >= if key.has_succeeded {
                    LASTING_FAILURES
                } else {
                    1
                }
        };
        let failing: Vec<_> = self
            .keys
            .iter()
            .filter(|(_, history)| lasting(history))
            .map(|(key, _)| *key)
            .collect();
        if failing.len() * 2 > self.keys.len() {
            return condemn(
                "errors",
                format!(
                    "lasting errors on {} of {} keys",
                    failing.len(),
                    self.keys.len()
                ),
                failing,
            );
        }
        Some(Verdict::Passed)
    }
}

/// Watches a restored revision on the keys of a charge.
pub(super) struct Retrial {
    keys: HashMap<KeyId, KeyHistory>,
    failing: usize,
}

impl Retrial {
    pub(super) fn new(charge: &Charge) -> Self {
        Self {
            keys: charge
                .keys
                .iter()
                .map(|key| (*key, KeyHistory::default()))
                .collect(),
            failing: 0,
        }
    }

    /// Returns whether there is a verdict now.
    pub(super) fn sync_ended(&mut self, key: KeyId, outcome: &Outcome) -> bool {
        // Once it has succeeded on a key, a later failure is about something else.
        if let Some(history) = self
            .keys
            .get_mut(&key)
            .filter(|history| !history.has_succeeded)
        {
            self.failing -= usize::from(history.failures_in_a_row >= LASTING_FAILURES);
            history.note(outcome);
            self.failing += usize::from(history.failures_in_a_row >= LASTING_FAILURES);
        }
        self.verdict().is_some()
    }

    pub(super) fn verdict(&self) -> Option<Verdict> {
        (self.failing * 2 > self.keys.len()).then_some(Verdict::Cleared)
    }
}
