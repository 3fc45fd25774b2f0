//! Turns occurrences into series: repeats are counted, similar events combined, and floods held
//! back.

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    num::NonZeroUsize,
    sync::Arc,
};

use davit_core::{event::Event, queue::TokenBucket};
use jiff::Timestamp;
use lru::LruCache;
use tokio::time::Instant;

use super::{EventOptions, fit};

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// One Event object, as it should be stored now.
#[derive(Clone, Debug)]
pub(super) struct Series {
    /// The nanoseconds in its name, which no other series of this process has.
    pub(super) id: u64,
    pub(super) source: Arc<str>,
    pub(super) event: Event,
    pub(super) count: i32,
    pub(super) first_seen: Timestamp,
    pub(super) last_seen: Timestamp,
}

struct RepeatCount {
    id: u64,
    count: i32,
    first_seen: Timestamp,
}

struct Similar {
    messages: HashSet<u64>,
    last_seen: Instant,
}

/// Remembers hashes in place of text, so that its size does not depend on what is recorded.
pub(super) struct Correlator {
    options: EventOptions,
    hasher: RandomState,
    budgets: LruCache<u64, TokenBucket>,
    similar: LruCache<u64, Similar>,
    repeats: LruCache<u64, RepeatCount>,
    last_id: u64,
}

impl Correlator {
    pub(super) fn new(options: EventOptions) -> Self {
        Self {
            options,
            hasher: RandomState::new(),
            budgets: LruCache::sparse(REMEMBERED),
            similar: LruCache::sparse(REMEMBERED),
            repeats: LruCache::sparse(REMEMBERED),
            last_id: 0,
        }
    }

    /// Counts an occurrence, and returns its series.
    pub(super) fn count(&mut self, source: &Arc<str>, mut event: Event, now: Timestamp) -> Series {
        let topic = self
            .hasher
            .hash_one((source, &event.subject, event.event_type, &event.reason));
        let message = self.hasher.hash_one(&event.message);
        let key = if self.combines(topic, message) {
            event.message = fit::message(&format!(
                "(combined from similar events): {}",
                event.message
            ));
            topic
        } else {
            self.hasher.hash_one((topic, message))
        };
        let repeat = self.repeats.get_or_insert_mut(key, || {
            self.last_id = u64::try_from(now.as_nanosecond())
                .unwrap_or(0)
                .max(self.last_id + 1);
            RepeatCount {
                id: self.last_id,
                count: 0,
                first_seen: now,
            }
        });
        repeat.count = repeat.count.saturating_add(1);
        let &mut RepeatCount {
            id,
            count,
            first_seen,
        } = repeat;
        Series {
            id,
            source: source.clone(),
            event,
            count,
            first_seen,
            last_seen: now,
        }
    }

    fn combines(&mut self, topic: u64, message: u64) -> bool {
        let Some(threshold) = self.options.combine_after else {
            return false;
        };
        let now = Instant::now();
        let similar = self.similar.get_or_insert_mut(topic, || Similar {
            messages: HashSet::new(),
            last_seen: now,
        });
        if now - std::mem::replace(&mut similar.last_seen, now) > self.options.combine_window {
            similar.messages.clear();
        }
        if similar.messages.contains(&message) {
            return false;
        }
        let combines = similar.messages.len() + 1 >= threshold;
        if !combines {
            similar.messages.insert(message);
        }
        combines
    }

    /// Spends one write of the budget of the series' source, subject and type, if any is left.
    pub(super) fn admits(&mut self, series: &Series) -> bool {
        let key = self.hasher.hash_one((
            &series.source,
            &series.event.subject,
            series.event.event_type,
        ));
        let EventOptions {
            refill_interval,
            burst,
            ..
        } = self.options;
        self.budgets
            .get_or_insert(key, || TokenBucket::new(refill_interval, burst))
            .try_take()
    }
}
