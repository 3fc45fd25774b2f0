//! The queue's rules, as a machine that is given the time.

use std::{
    collections::{BTreeMap, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    Again, Cause, FailureKind, QueueActivity, Setback,
    activity::{FailingKey, InFlight},
    failures::{Failure, Failures},
    timeline::Timeline,
};
use crate::{Key, cache::Change, metrics::QueueMetrics, task::LONGEST_DELAY};

/// Past this many, changes during a claim are no longer told apart from echoes.
const MAX_STAMPS: usize = 4096;
const MAX_LATE_ECHOES: usize = 64;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Priority {
    Normal,
    /// First lists, resyncs and swaps, which must not delay real changes.
    Low,
}

/// Identifies one change of one object, so that a sync's own write is known when it comes back.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Stamp(u64);

impl Stamp {
    /// `resource_version` is `None` for a deletion.
    pub(crate) fn new(uid: &str, resource_version: Option<&str>) -> Self {
        let mut hasher = DefaultHasher::new();
        (uid, resource_version).hash(&mut hasher);
        Self(hasher.finish())
    }

    pub(crate) fn of(change: &Change) -> Self {
        let object = change.object();
        Self::new(
            object.uid(),
            (!matches!(change, Change::Deleted(_))).then(|| object.resource_version()),
        )
    }
}

/// A place in one of the ordered maps; the number breaks ties by arrival.
type Place<T> = (T, u64);

#[derive(Default)]
struct Entry {
    ready: Option<Place<Priority>>,
    timer: Option<Place<Instant>>,
    claim: Option<Box<Claimed>>,
}

#[derive(Default)]
struct Claimed {
    cause: Cause,
    working_since: Option<Instant>,
    again: Option<(Priority, Cause)>,
    changes: Vec<(Stamp, Cause)>,
}

pub(super) struct State {
    entries: HashMap<Key, Entry>,
    ready: BTreeMap<Place<Priority>, (Key, Cause, Instant)>,
    timers: BTreeMap<Place<Instant>, (Key, Cause)>,
    /// When each busy worker took its key, so that a scrape need not walk every queued key under the lock.
    working: Vec<Instant>,
    retries: HashMap<Key, u32>,
    /// Writes of a failing key that had not come back when it was released.
    late_echoes: HashMap<Key, Vec<Stamp>>,
    arrivals: u64,
    failures: Failures,
    timeline: Timeline,
    metrics: QueueMetrics,
}

impl Drop for State {
    /// A newer queue of the same name may share the gauge, so only this one's share is taken back.
    fn drop(&mut self) {
        self.ready
            .keys()
            .for_each(|(priority, _)| self.metrics.depth(*priority).dec());
    }
}

impl State {
    pub(super) fn new(metrics: QueueMetrics) -> Self {
        Self {
            entries: HashMap::new(),
            ready: BTreeMap::new(),
            timers: BTreeMap::new(),
            working: Vec::new(),
            retries: HashMap::new(),
            late_echoes: HashMap::new(),
            arrivals: 0,
            failures: Failures::default(),
            timeline: Timeline::new(Instant::now()),
            metrics,
        }
    }

    pub(super) fn add(
        &mut self,
        key: Key,
        cause: Cause,
        priority: Priority,
        stamp: Option<Stamp>,
        now: Instant,
    ) {
        if stamp.is_some_and(|stamp| {
            self.late_echoes
                .get(&key)
                .is_some_and(|it| it.contains(&stamp))
        }) {
            return;
        }
        let entry = self.entries.entry(key.clone()).or_default();
        if let Some(claim) = &mut entry.claim {
            match stamp {
                Some(stamp) if claim.changes.len() < MAX_STAMPS => {
                    claim.changes.push((stamp, cause))
                }
                _ if claim.again.is_some_and(|(earlier, _)| earlier <= priority) => {}
                _ => claim.again = Some((priority, cause)),
            }
            return;
        }
        let mut since = now;
        match entry.ready {
            Some((earlier, _)) if earlier <= priority => return,
            Some(place) => {
                since = self.ready.remove(&place).map_or(now, |(_, _, since)| since);
                self.metrics.depth(place.0).dec();
            }
            None => self.metrics.adds.inc(),
        }
        self.arrivals += 1;
        entry.ready = Some((priority, self.arrivals));
        self.ready
            .insert((priority, self.arrivals), (key, cause, since));
        self.metrics.depth(priority).inc();
        self.timeline.note_depth(self.ready.len(), now);
    }

    pub(super) fn add_after(&mut self, key: Key, delay: Duration, cause: Cause, now: Instant) {
        self.metrics.retries.inc();
        if delay.is_zero() {
            return self.add(key, cause, Priority::Normal, None, now);
        }
        let due = now + delay.min(LONGEST_DELAY);
        let entry = self.entries.entry(key.clone()).or_default();
        match entry.timer {
            Some((earlier, _)) if earlier <= due => return,
            Some(place) => drop(self.timers.remove(&place)),
            None => {}
        }
        self.arrivals += 1;
        entry.timer = Some((due, self.arrivals));
        self.timers.insert((due, self.arrivals), (key, cause));
    }

    pub(super) fn add_all_known(&mut self, cause: Cause, now: Instant) {
        let not_ready = self
            .entries
            .iter()
            .filter(|(_, entry)| entry.ready.is_none());
        for key in not_ready.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.add(key, cause, Priority::Low, None, now);
        }
    }

    pub(super) fn fire_timers(&mut self, now: Instant) {
        while let Some(timer) = self
            .timers
            .first_entry()
            .filter(|timer| timer.key().0 <= now)
        {
            let ((due, _), (key, cause)) = timer.remove_entry();
            self.entries.entry(key.clone()).or_default().timer = None;
            self.add(key, cause, Priority::Normal, None, due);
        }
    }

    pub(super) fn take(&mut self, now: Instant) -> Option<(Key, Cause)> {
        self.fire_timers(now);
        let ((priority, _), (key, cause, since)) = self.ready.pop_first()?;
        self.metrics.depth(priority).dec();
        self.timeline.note_depth(self.ready.len(), now);
        self.metrics
            .queue_duration
            .observe((now - since).as_secs_f64());
        let entry = self.entries.entry(key.clone()).or_default();
        entry.ready = None;
        entry.claim = Some(Box::new(Claimed {
            cause,
            working_since: Some(now),
            ..Claimed::default()
        }));
        self.working.push(now);
        Some((key, cause))
    }

    pub(super) fn sync_ended(&mut self, key: &Key, now: Instant) {
        if let Some(took) = self.work_done(key, now) {
            self.timeline.note_sync(took, now);
        }
    }

    /// Returns how long the key has held its worker.
    pub(super) fn work_done(&mut self, key: &Key, now: Instant) -> Option<Duration> {
        let since = self
            .entries
            .get_mut(key)?
            .claim
            .as_mut()?
            .working_since
            .take()?;
        if let Some(position) = self.working.iter().position(|it| *it == since) {
            self.working.swap_remove(position);
        }
        let took = now - since;
        self.metrics.work_duration.observe(took.as_secs_f64());
        Some(took)
    }

    pub(super) fn release(&mut self, key: &Key, own_writes: &[Stamp], now: Instant) -> Again {
        self.work_done(key, now);
        let Some(entry) = self.entries.get_mut(key) else {
            return Again::Nothing;
        };
        let Some(claim) = entry.claim.take() else {
            return Again::Nothing;
        };
        let foreign = claim
            .changes
            .iter()
            .find(|(stamp, _)| !own_writes.contains(stamp));
        if let Some((priority, cause)) = foreign
            .map(|(_, cause)| (Priority::Normal, *cause))
            .or(claim.again)
        {
            self.add(key.clone(), cause, priority, None, now);
            return Again::Queued;
        }
        if entry.timer.is_none() {
            self.entries.remove(key);
        }
        if claim.changes.is_empty() {
            Again::Nothing
        } else {
            Again::Echo
        }
    }

    pub(super) fn count_retry(&mut self, key: &Key) -> u32 {
        let retries = self.retries.entry(key.clone()).or_default();
        std::mem::replace(retries, retries.saturating_add(1))
    }

    pub(super) fn retries(&self, key: &Key) -> u32 {
        self.retries.get(key).copied().unwrap_or(0)
    }

    pub(super) fn forget(&mut self, key: &Key) {
        self.retries.remove(key);
        self.late_echoes.remove(key);
    }

    pub(super) fn succeeded(&mut self, key: &Key) {
        self.forget(key);
        self.failures.clear(key);
    }

    pub(super) fn note_setback(&mut self, key: &Key, setback: &Setback, now: Instant) {
        self.failures.note(key, setback, now);
        if setback.kind != FailureKind::Requeue {
            self.timeline.note_error(now);
        }
    }

    pub(super) fn expect_late_echoes(&mut self, key: &Key, stamps: &[Stamp]) {
        if self.retries.contains_key(key) {
            let expected = self.late_echoes.entry(key.clone()).or_default();
            expected.extend(stamps.iter().rev().take(MAX_LATE_ECHOES));
            expected.drain(..expected.len().saturating_sub(MAX_LATE_ECHOES));
        }
    }

    pub(super) fn known_len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn knows(&self, key: &Key) -> bool {
        self.entries.contains_key(key)
    }

    pub(super) fn known_keys(&self) -> Vec<Key> {
        self.entries.keys().cloned().collect()
    }

    pub(super) fn timers_beside(&self, key: &Key) -> usize {
        if self
            .entries
            .get(key)
            .is_some_and(|entry| entry.timer.is_some())
        {
            0
        } else {
            self.timers.len()
        }
    }

    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub(super) fn ready_keys(&self) -> Vec<Key> {
        self.ready.values().map(|(key, ..)| key.clone()).collect()
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        self.timers.first_key_value().map(|((due, _), _)| *due)
    }

    pub(super) fn activity(&mut self, now: Instant) -> QueueActivity {
        let (mut queue_depth, mut delayed, mut awaiting_own_writes, mut in_flight) =
            (0, 0, 0, Vec::new());
        for (key, entry) in &self.entries {
            match entry.claim.as_deref() {
                Some(&Claimed {
                    cause,
                    working_since: Some(since),
                    ..
                }) => {
                    in_flight.push(InFlight {
                        key: key.to_string(),
                        cause,
                        seconds: seconds(now - since),
                    });
                }
                Some(_) => awaiting_own_writes += 1,
                // A timer fires only once a worker is free to look at it.
                None if entry.ready.is_some() || entry.timer.is_some_and(|(due, _)| due <= now) => {
                    queue_depth += 1
                }
                None => delayed += 1,
            }
        }
        in_flight.sort_by(|a, b| {
            b.seconds
                .total_cmp(&a.seconds)
                .then_with(|| a.key.cmp(&b.key))
        });
        let failing = self
            .failures
            .shown()
            .into_iter()
            .map(|(key, failure)| FailingKey {
                key: key.to_string(),
                kind: failure.kind,
                last_error: failure.error.clone(),
                attempts: failure.attempts,
                failing_seconds: seconds(now - failure.since),
                retry_in_seconds: self.next_attempt(key, failure, now).map(seconds),
                cause: failure.cause,
            });
        let (failing, failing_total) = (failing.collect(), self.failures.len());
        let (recent, timeline) = self.timeline.read(now);
        QueueActivity {
            queue_depth,
            delayed,
            awaiting_own_writes,
            in_flight,
            failing_total,
            failing,
            recent,
            timeline,
        }
    }

    fn next_attempt(&self, key: &Key, failure: &Failure, now: Instant) -> Option<Duration> {
        let entry = self.entries.get(key)?;
        let is_working = entry
            .claim
            .as_ref()
            .is_some_and(|claim| claim.working_since.is_some());
        match entry.timer {
            _ if is_working || entry.ready.is_some() => Some(Duration::ZERO),
            Some((due, _)) => Some(due - now),
            None => failure.retried.then_some(Duration::ZERO),
        }
    }

    pub(super) fn refresh_gauges(&self, now: Instant) {
        let ages = self
            .working
            .iter()
            .map(|since| (now - *since).as_secs_f64());
        let (sum, longest) = ages.fold((0.0, 0.0_f64), |(sum, longest), it| {
            (sum + it, longest.max(it))
        });
        self.metrics.unfinished_work.set(sum);
        self.metrics.longest_running.set(longest);
    }
}

fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}
