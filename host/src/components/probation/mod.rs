//! Judges a new revision against the one before it.
//!
//! Each revision has a [`Record`] of the keys that it has synced cleanly. Only those keys count
//! against its successor, so an object that would break any revision never causes a rollback.

mod judge;
#[cfg(test)]
mod tests;

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    sync::{Arc, LazyLock},
    time::Duration,
};

use async_trait::async_trait;
use davit_core::{
    cache::{Cache, Problem},
    controller::{Action, SyncContext, SyncError, Syncer},
    gate::Interruption,
    text::truncate,
};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

pub(super) use self::judge::{Charge, Verdict};
use self::judge::{Outcome, Probation, Retrial};

/// Deleted objects leave their keys behind, so a record keeps two generations of this size.
const KEYS_A_GENERATION: usize = 250_000;

/// A controller and a key, hashed.
type KeyId = u64;

/// How one revision's syncs have gone.
#[derive(Default)]
pub(super) struct Record {
    clean: Mutex<CleanKeys>,
    watch: Mutex<Watch>,
    news: Notify,
}

#[derive(Clone, Default)]
struct CleanKeys {
    recent: HashSet<KeyId>,
    older: HashSet<KeyId>,
    /// It never had a chance to sync, so every key counts as clean.
    presumed: bool,
}

#[derive(Default)]
struct Watch {
    /// Tells syncs that began under an earlier duty from those of this one.
    number: u64,
    duty: Option<Duty>,
}

enum Duty {
    Probation {
        probation: Probation,
        predecessor: Arc<Record>,
    },
    Retrial(Retrial),
}

impl Record {
    /// Whether any key could count against a successor.
    pub(super) fn has_clean_keys(&self) -> bool {
        let clean = self.clean.lock();
        clean.presumed || !clean.recent.is_empty() || !clean.older.is_empty()
    }

    /// For a revision that was replaced on a standby. Without this, a failover would put code that
    /// the leader had rolled back into service for good; a retrial makes up for a wrong guess.
    pub(super) fn presume_clean(&self) {
        self.clean.lock().presumed = true;
    }

    /// The same code under new settings starts with what it has shown already.
    pub(super) fn inherit(&self, earlier: &Self) {
        let clean = earlier.clean.lock().clone();
        *self.clean.lock() = clean;
    }

    /// Whether it is on probation, and has failed on a key that counts.
    pub(super) fn is_suspect(&self) -> bool {
        matches!(&self.watch.lock().duty, Some(Duty::Probation { probation, .. }) if probation.has_failures())
    }

    pub(super) fn is_on_probation(&self) -> bool {
        matches!(self.watch.lock().duty, Some(Duty::Probation { .. }))
    }

    /// Puts it on probation for `length` from its next sync.
    pub(super) fn begin_probation(&self, predecessor: Arc<Self>, length: Duration) {
        self.set_duty(Some(Duty::Probation {
            probation: Probation::new(length),
            predecessor,
        }));
    }

    /// It has been restored: watches whether it fails on the keys that its successor was charged with.
    pub(super) fn begin_retrial(&self, charge: &Charge) {
        self.set_duty(Some(Duty::Retrial(Retrial::new(charge))));
    }

    pub(super) fn end_duty(&self) {
        self.set_duty(None);
    }

    fn set_duty(&self, duty: Option<Duty>) {
        let mut watch = self.watch.lock();
        *watch = Watch {
            number: watch.number + 1,
            duty,
        };
    }

    /// Waits for the verdict of its probation or retrial, which that ends. Dropping the future loses nothing.
    pub(super) async fn verdict(&self) -> Verdict {
        loop {
            let (verdict, look_again_at) = match &self.watch.lock().duty {
                Some(Duty::Probation { probation, .. }) => {
                    (probation.verdict(Instant::now()), probation.ends_at())
                }
                Some(Duty::Retrial(retrial)) => (retrial.verdict(), None),
                None => (None, None),
            };
            if let Some(verdict) = verdict {
                self.end_duty();
                return verdict;
            }
            match look_again_at.filter(|at| *at > Instant::now()) {
                Some(at) => drop(tokio::time::timeout_at(at, self.news.notified()).await),
                None => self.news.notified().await,
            }
        }
    }

    fn was_clean(&self, key: KeyId) -> bool {
        let clean = self.clean.lock();
        clean.presumed || clean.recent.contains(&key) || clean.older.contains(&key)
    }

    /// Returns the number of the duty under which the sync counts, if it does.
    fn sync_began(&self) -> Option<u64> {
        let watch = &mut *self.watch.lock();
        let counts = match watch.duty.as_mut()? {
            Duty::Probation { probation, .. } => {
                if probation.ends_at().is_none() {
                    self.news.notify_one();
                }
                probation.sync_began(Instant::now())
            }
            Duty::Retrial(_) => true,
        };
        counts.then_some(watch.number)
    }

    fn sync_ended(&self, duty: Option<u64>, key: KeyId, outcome: &Outcome) {
        self.clean.lock().note(key, outcome);
        let watch = &mut *self.watch.lock();
        let matters = match watch.duty.as_mut().filter(|_| duty == Some(watch.number)) {
            Some(Duty::Probation {
                probation,
                predecessor,
            }) => probation.sync_ended(
                key,
                if predecessor.was_clean(key) {
                    outcome
                } else {
                    &Outcome::Neutral
                },
                Instant::now(),
            ),
            Some(Duty::Retrial(retrial)) => retrial.sync_ended(key, outcome),
            None => false,
        };
        if matters {
            self.news.notify_one();
        }
    }
}

impl CleanKeys {
    fn note(&mut self, key: KeyId, outcome: &Outcome) {
        self.presumed = false;
        match outcome {
            Outcome::Neutral => {}
            Outcome::Clean => {
                if self.recent.len() >= KEYS_A_GENERATION {
                    self.older = std::mem::take(&mut self.recent);
                }
                self.recent.insert(key);
            }
            Outcome::Failed { .. } => {
                self.recent.remove(&key);
                self.older.remove(&key);
            }
        }
    }
}

/// A syncer whose syncs go on a [`Record`].
pub(super) struct Recorded<S> {
    pub(super) syncer: S,
    pub(super) record: Arc<Record>,
    /// Its controller's.
    pub(super) caches: Vec<Cache>,
}

impl<S> Recorded<S> {
    fn has_stale_cache(&self) -> bool {
        let is_failing = |problem| problem != Problem::NotServed;
        self.caches
            .iter()
            .flat_map(Cache::informers)
            .any(|it| it.store().state().problem.is_some_and(is_failing))
    }
}

/// Notes the end of a sync even when that is its future being dropped.
struct Ticket<'a> {
    record: &'a Record,
    duty: Option<u64>,
    cx: &'a SyncContext,
    outcome: Option<Outcome>,
}

#[async_trait]
impl<S: Syncer> Syncer for Recorded<S> {
    async fn sync(&self, cx: SyncContext) -> Result<Action, SyncError> {
        let mut ticket = Ticket {
            record: &self.record,
            duty: self.record.sync_began(),
            cx: &cx,
            outcome: None,
        };
        let began_stale = self.has_stale_cache();
        let result = self.syncer.sync(cx.clone()).await;
        ticket.outcome = Some(match classify(&cx, result.as_ref()) {
            // Good code fails too on objects that have gone or changed unseen.
            Outcome::Failed {
                kind: judge::Failure::Error | judge::Failure::Terminal,
                ..
            } if began_stale || self.has_stale_cache() => Outcome::Neutral,
            outcome => outcome,
        });
        result
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let cut_short = || classify(self.cx, Err(&SyncError::Interrupted(Interruption::Ended)));
        let key = HASHER.hash_one((self.cx.controller(), self.cx.key()));
        self.record.sync_ended(
            self.duty,
            key,
            &self.outcome.take().unwrap_or_else(cut_short),
        );
    }
}

fn classify(cx: &SyncContext, result: Result<&Action, &SyncError>) -> Outcome {
    let failed = |kind, cause: &dyn std::fmt::Display| {
        let example = format!(
            "{} on {}: {}",
            cx.controller(),
            cx.key(),
            truncate(cause.to_string().lines().next().unwrap_or_default(), 300)
        );
        Outcome::Failed { kind, example }
    };
    match result {
        Ok(Action::Done | Action::RequeueAfter(_)) => Outcome::Clean,
        Ok(_) => Outcome::Neutral,
        Err(_) if cx.cluster_failed() => Outcome::Neutral,
        Err(error) => match (cx.permit().check(), error) {
            (Err(cause @ Interruption::Deadline), _) => failed(judge::Failure::Crash, &cause),
            (Err(_), _) | (_, SyncError::Interrupted(_)) => Outcome::Neutral,
            (_, SyncError::Panicked(_)) => failed(judge::Failure::Crash, error),
            (_, SyncError::Terminal(_)) => failed(judge::Failure::Terminal, error),
            _ => failed(judge::Failure::Error, error),
        },
    }
}
