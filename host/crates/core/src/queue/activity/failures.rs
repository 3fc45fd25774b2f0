//! The keys whose last sync did not succeed.

use std::{collections::HashMap, sync::Arc};

use serde::Serialize;
use tokio::time::Instant;

use super::query::{KeyMatcher, KeyQuery};
use crate::{Key, queue::Cause, text};

/// A key with a terminal error may never be synced again, so failing keys need a bound.
const MAX_COUNTED: usize = 100_000;
/// How much of an error is listed, unless its key is asked for by name.
const LISTED_ERROR_BYTES: usize = 2 << 10;
/// Pairs of a total and a length: while the stored errors stay within the total, a new error is
/// kept up to the length. So errors get shorter in a crowd before any is dropped.
const ERROR_TIERS: [(usize, usize); 3] = [
    (256 << 10, 16 << 10),
    (512 << 10, LISTED_ERROR_BYTES),
    (1 << 20, 256),
];
/// A key that is retried brings its error again. Any other key does not, so it gets more room.
const TIER_WITHOUT_RETRY: (usize, usize) = (4 << 20, 256);
/// About what an error's allocation and its entry in the table take.
const BYTES_PER_ERROR: usize = 64;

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

impl FailureKind {
    fn name(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Terminal => "terminal",
            Self::Panic => "panic",
            Self::Timeout => "timeout",
            Self::Interrupted => "interrupted",
            Self::Requeue => "requeue",
        }
    }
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
    /// As much of the latest error as there was room for.
    error: Option<Arc<str>>,
    error_bytes: usize,
    /// The latest cause that was not a retry.
    pub(super) cause: Cause,
    pub(super) retried: bool,
    pub(super) attempts: u32,
    pub(super) since: Instant,
    pub(super) latest: Instant,
}

impl FailureStreak {
    /// The error as it is listed, and whether its end is missing.
    pub(super) fn listed_error(&self, is_asked_for: bool) -> (Option<String>, bool) {
        let Some(stored) = self.error.as_deref() else {
            return (None, true);
        };
        let shown = match is_asked_for {
            true => stored,
            false => text::truncate(stored, LISTED_ERROR_BYTES),
        };
        let is_cut = shown.len() < self.error_bytes;
        let ellipsis = if is_cut { "…" } else { "" };
        (Some(format!("{shown}{ellipsis}")), is_cut)
    }
}

/// The stored errors, each with the number of keys that share it.
#[derive(Default)]
struct ErrorTexts {
    users: HashMap<Arc<str>, usize>,
    bytes: usize,
}

impl ErrorTexts {
    fn store(&mut self, error: &str, retried: bool) -> Option<Arc<str>> {
        let last_tier = (!retried).then_some(TIER_WITHOUT_RETRY);
        for (total, length) in ERROR_TIERS.into_iter().chain(last_tier) {
            let kept = text::truncate(error, length);
            let cost = kept.len() + BYTES_PER_ERROR;
            let stored = match self.users.get_key_value(kept) {
                Some((stored, _)) => stored.clone(),
                None if self.bytes + cost <= total => {
                    self.bytes += cost;
                    Arc::from(kept)
                }
                None => continue,
            };
            *self.users.entry(stored.clone()).or_default() += 1;
            return Some(stored);
        }
        None
    }

    fn release(&mut self, error: &str) {
        if let Some(users) = self.users.get_mut(error) {
            *users -= 1;
            if *users == 0 {
                self.users.remove(error);
                self.bytes -= error.len() + BYTES_PER_ERROR;
            }
        }
    }
}

#[derive(Default)]
pub(super) struct FailingKeys {
    keys: HashMap<Key, FailureStreak>,
    errors: ErrorTexts,
    requeued: usize,
}

/// The answer to a [`KeyQuery`].
pub(super) struct KeyListing {
    pub(super) total: usize,
    pub(super) requeued: usize,
    pub(super) matched: usize,
    pub(super) keys: Vec<(Key, FailureStreak)>,
}

impl FailingKeys {
    pub(super) fn note(&mut self, key: &Key, latest: &SyncFailure, now: Instant) {
        let earlier = self.take(key);
        if self.keys.len() >= MAX_COUNTED {
            return;
        }
        let earlier = earlier.as_ref();
        let streak = FailureStreak {
            kind: latest.kind,
            error: self.errors.store(latest.error, latest.retried),
            error_bytes: latest.error.len(),
            cause: match earlier {
                Some(earlier) if latest.cause == "retry" => earlier.cause,
                _ => latest.cause,
            },
            retried: latest.retried,
            attempts: earlier.map_or(1, |earlier| earlier.attempts.saturating_add(1)),
            since: earlier.map_or(now, |earlier| earlier.since),
            latest: now,
        };
        self.requeued += usize::from(streak.kind == FailureKind::Requeue);
        self.keys.insert(key.clone(), streak);
    }

    fn take(&mut self, key: &Key) -> Option<FailureStreak> {
        let streak = self.keys.remove(key)?;
        self.requeued -= usize::from(streak.kind == FailureKind::Requeue);
        if let Some(error) = &streak.error {
            self.errors.release(error);
        }
        Some(streak)
    }

    pub(super) fn not_retried(&self) -> Vec<Key> {
        let given_up = self.keys.iter().filter(|(_, streak)| !streak.retried);
        given_up.map(|(key, _)| key.clone()).collect()
    }

    pub(super) fn clear_where(&mut self, applies: impl Fn(&Key) -> bool) {
        let keys: Vec<_> = self
            .keys
            .keys()
            .filter(|key| applies(key))
            .cloned()
            .collect();
        keys.iter().for_each(|key| self.clear(key));
    }

    /// Runs after every successful sync.
    pub(super) fn clear(&mut self, key: &Key) {
        if !self.keys.is_empty() && self.take(key).is_some() && self.keys.is_empty() {
            *self = Self::default();
        }
    }

    /// Lists a key that is asked for by name first, and then the longest failing.
    pub(super) fn list(&self, controller: &str, query: &KeyQuery) -> KeyListing {
        let mut listing = KeyListing {
            total: self.keys.len(),
            requeued: self.requeued,
            matched: self.keys.len(),
            keys: Vec::new(),
        };
        if query.only_counts() {
            return listing;
        }
        let mut matcher = KeyMatcher::new(query, controller);
        let mut matches: Vec<_> = (self.keys.iter())
            .filter(|(key, streak)| {
                matcher.matches(key, streak.kind.name(), streak.error.as_deref())
            })
            .map(|(key, streak)| (!query.names(key), streak.since, key))
            .collect();
        listing.matched = matches.len();
        let end = query.skip.saturating_add(query.limit);
        if matches.len() > end {
            matches.select_nth_unstable(end);
            matches.truncate(end);
        }
        matches.sort_unstable();
        listing.keys = (matches.into_iter().skip(query.skip))
            .map(|(_, _, key)| (key.clone(), self.keys[key].clone()))
            .collect();
        listing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fail(failing: &mut FailingKeys, name: &str, error: &str, retried: bool) {
        let failure = SyncFailure {
            kind: FailureKind::Error,
            error,
            cause: "created",
            retried,
        };
        failing.note(&Key::new("ns", name), &failure, Instant::now());
    }

    fn found(failing: &FailingKeys, query: &str) -> Vec<String> {
        let listing = failing.list("shop/orders", &KeyQuery::parse(query).unwrap());
        let names = listing.keys.iter().map(|(key, _)| key.name().to_owned());
        names.collect()
    }

    fn error_of(failing: &FailingKeys, name: &str) -> (Option<String>, bool) {
        failing.keys[&Key::new("ns", name)].listed_error(true)
    }

    #[test]
    fn a_key_is_found_by_words_of_its_name_its_error_or_its_controller() {
        let mut failing = FailingKeys::default();
        fail(&mut failing, "a10", "exceeded Quota", true);
        fail(&mut failing, "b", "exceeded Quota", true);
        fail(&mut failing, "c", "forbidden", true);
        fail(&mut failing, "a1", "forbidden", true);
        assert_eq!(found(&failing, "filter=QUOTA"), ["a10", "b"]);
        assert_eq!(found(&failing, "filter=orders+forbidden+ns/c"), ["c"]);
        assert_eq!(found(&failing, "filter=quota+forbidden"), [""; 0]);
        assert_eq!(found(&failing, "filter=ns/a1"), ["a1", "a10"]);
    }

    #[test]
    fn pages_list_every_key_once() {
        let mut failing = FailingKeys::default();
        let names: Vec<_> = (0..156).map(|number| format!("{number:03}")).collect();
        for name in &names {
            fail(&mut failing, name, "no", true);
        }
        let pages = [0, 50, 100, 150, 200, usize::MAX];
        let pages = pages.map(|skip| found(&failing, &format!("skip={skip}")));
        assert_eq!(pages.concat(), names);
    }

    #[test]
    fn a_crowd_of_errors_is_bounded_and_leaves_room_for_a_key_without_a_retry() {
        let mut failing = FailingKeys::default();
        let long = |number| format!("{number} {}", "x".repeat(3000));
        for number in 0..3000 {
            fail(&mut failing, &number.to_string(), &long(number), true);
        }
        assert!(failing.errors.bytes <= 1 << 20);
        assert_eq!(error_of(&failing, "0"), (Some(long(0)), false));
        assert_eq!(error_of(&failing, "2999"), (None, true));

        fail(&mut failing, "terminal", &long(9999), false);
        let start = format!("{}…", &long(9999)[..256]);
        assert_eq!(error_of(&failing, "terminal"), (Some(start), true));

        (0..2999).for_each(|number| failing.clear(&Key::new("ns", &number.to_string())));
        assert_eq!(failing.errors.bytes, 256 + BYTES_PER_ERROR);
        fail(&mut failing, "2999", &long(2999), true);
        assert_eq!(error_of(&failing, "2999"), (Some(long(2999)), false));
    }

    #[test]
    fn keys_with_the_same_error_share_its_text() {
        let (mut failing, error) = (FailingKeys::default(), "x".repeat(3000));
        for number in 0..1000 {
            fail(&mut failing, &number.to_string(), &error, true);
        }
        failing.clear(&Key::new("ns", "0"));
        assert_eq!(failing.errors.bytes, error.len() + BYTES_PER_ERROR);
        assert_eq!(error_of(&failing, "999"), (Some(error), false));
    }
}
