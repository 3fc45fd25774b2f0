//! The keys whose last sync did not succeed.

use std::collections::HashMap;

use serde::Serialize;
use tokio::time::Instant;

use crate::{Key, queue::Cause, text};

/// A key with a terminal error may never be synced again, so failing keys need a bound.
const MAX_COUNTED: usize = 100_000;
/// Only this many keep the text of their error, and only this many are shown.
const MAX_SHOWN: usize = 50;
const MAX_ERROR_BYTES: usize = 2048;

/// Why a sync did not succeed.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum FailureKind {
    Error,
    Terminal,
    Panic,
    Timeout,
    Interrupted,
    Requeue,
}

/// One sync that did not succeed.
pub(crate) struct SyncFailure<'a> {
    pub(crate) kind: FailureKind,
    pub(crate) error: &'a str,
    pub(crate) cause: Cause,
    pub(crate) retried: bool,
}

/// The failures of one key since its last success.
#[derive(Clone)]
pub(super) struct FailureStreak {
    pub(super) kind: FailureKind,
    pub(super) error: Option<Box<str>>,
    /// The latest cause that was not a retry.
    pub(super) cause: Cause,
    pub(super) retried: bool,
    pub(super) attempts: u32,
    pub(super) since: Instant,
}

#[derive(Default)]
pub(super) struct FailingKeys {
    keys: HashMap<Key, FailureStreak>,
    with_error: usize,
}

impl FailingKeys {
    pub(super) fn note(&mut self, key: &Key, latest: &SyncFailure, now: Instant) {
        if self.keys.len() >= MAX_COUNTED && !self.keys.contains_key(key) {
            return;
        }
        let &SyncFailure {
            kind,
            error,
            cause,
            retried,
        } = latest;
        let first = FailureStreak {
            kind,
            error: None,
            cause,
            retried,
            attempts: 0,
            since: now,
        };
        let failure = self.keys.entry(key.clone()).or_insert(first);
        (failure.kind, failure.retried, failure.attempts) =
            (kind, retried, failure.attempts.saturating_add(1));
        if cause != "retry" {
            failure.cause = cause;
        }
        if failure.error.is_some() || self.with_error < MAX_SHOWN {
            let short = text::truncate(error, MAX_ERROR_BYTES);
            let kept = format!(
                "{short}{}",
                if short.len() < error.len() { "…" } else { "" }
            );
            self.with_error += usize::from(failure.error.replace(kept.into()).is_none());
        }
    }

    /// Runs after every successful sync.
    pub(super) fn clear(&mut self, key: &Key) {
        if !self.keys.is_empty()
            && let Some(failure) = self.keys.remove(key)
        {
            self.with_error -= usize::from(failure.error.is_some());
            if self.keys.is_empty() {
                self.keys.shrink_to_fit();
            }
        }
    }

    pub(super) fn len(&self) -> usize {
        self.keys.len()
    }

    /// The keys to show: first those whose error text was kept, then the longest failing.
    pub(super) fn shown(&self) -> Vec<(Key, FailureStreak)> {
        fn rank<'a>(&(key, failure): &(&'a Key, &FailureStreak)) -> (bool, Instant, &'a Key) {
            (failure.error.is_none(), failure.since, key)
        }
        let mut all: Vec<_> = self.keys.iter().collect();
        if all.len() > MAX_SHOWN {
            all.select_nth_unstable_by_key(MAX_SHOWN, rank);
            all.truncate(MAX_SHOWN);
        }
        all.sort_unstable_by_key(rank);
        all.into_iter()
            .map(|(key, failure)| (key.clone(), failure.clone()))
            .collect()
    }
}
