//! The queue's rules, as a state machine that is given the time.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    AfterRelease, Cause, ChangeId, NextSync, Priority,
    deletions::{DELETED, Deletions},
    parked::ParkedKeys,
    ready::{Places, ReadyKeys, Waiting},
};
use crate::{Key, metrics::QueueMetrics, shards::Shards, task::LONGEST_DELAY};

/// A claim remembers this many changes. A further one counts as somebody else's.
const MAX_CHANGES_PER_CLAIM: usize = 4096;
const MAX_IGNORED_EVENTS: usize = 64;

/// When a timer is due. The number orders timers that are due at the same time.
type TimerId = (Instant, u64);

#[derive(Default)]
struct Entry {
    places: Places,
    timer: Option<TimerId>,
    claim: Option<Box<Claimed>>,
}

impl Entry {
    fn is_empty(&self) -> bool {
        self.places.priority().is_none() && self.timer.is_none() && self.claim.is_none()
    }
}

/// What has asked for a key since a worker claimed it.
#[derive(Default)]
struct Claimed {
    /// The most urgent request that cannot be the sync's own write.
    again: Option<(Priority, Cause)>,
    /// Changes that may be the sync's own writes.
    changes: Vec<(ChangeId, Cause)>,
    /// Known once the sync has ended.
    own_writes: Option<Box<[ChangeId]>>,
}

impl Claimed {
    fn may_be_own_write(&self, id: ChangeId) -> bool {
        self.changes.len() < MAX_CHANGES_PER_CLAIM
            && self.own_writes.as_ref().is_none_or(|own| own.contains(&id))
    }
}

/// A sync that holds a worker.
#[derive(Clone)]
pub(super) struct RunningSync {
    pub(super) key: Key,
    pub(super) cause: Cause,
    pub(super) since: Instant,
}

/// How many keys are in each state.
pub(super) struct Counts {
    pub(super) ready: usize,
    pub(super) delayed: usize,
    pub(super) awaiting_own_writes: usize,
}

pub(super) struct State {
    entries: HashMap<Key, Entry>,
    ready: ReadyKeys,
    timers: BTreeMap<TimerId, (Key, Cause)>,
    timers_set: u64,
    /// How long the machine has slept. Timers are due on a clock that is ahead by this much.
    asleep: Duration,
    /// These two spare a scrape and `/status` a walk over every key under the lock.
    running: Vec<RunningSync>,
    claims: usize,
    retries: HashMap<Key, u32>,
    /// A failing key's own writes whose watch events had not arrived when the key was released.
    ignored_events: HashMap<Key, Vec<ChangeId>>,
    /// If set, only the keys of these shards are queued.
    shards: Option<Shards>,
    parked: ParkedKeys,
    deletions: Deletions,
    metrics: QueueMetrics,
}

impl Drop for State {
    /// A newer queue of the same name may share the gauge, so subtract only this queue's keys.
    fn drop(&mut self) {
        self.entries
            .values()
            .filter_map(|entry| entry.places.priority())
            .for_each(|priority| self.metrics.depth(priority).dec());
    }
}

impl State {
    pub(super) fn new(metrics: QueueMetrics) -> Self {
        Self {
            entries: HashMap::new(),
            ready: ReadyKeys::default(),
            timers: BTreeMap::new(),
            timers_set: 0,
            asleep: Duration::ZERO,
            running: Vec::new(),
            claims: 0,
            retries: HashMap::new(),
            ignored_events: HashMap::new(),
            shards: None,
            parked: ParkedKeys::default(),
            deletions: Deletions::default(),
            metrics,
        }
    }

    pub(super) fn set_shards(&mut self, shards: Shards) {
        self.shards = Some(shards);
    }

    fn is_foreign(&self, key: &Key) -> bool {
        self.shards
            .as_ref()
            .is_some_and(|shards| !shards.holds(key))
    }

    /// Parks the keys of shards that were lost, and queues the parked keys of those that are held.
    pub(super) fn follow_shards(&mut self, now: Instant) {
        let Some(held) = self.shards.as_ref().map(Shards::held) else {
            return;
        };
        self.entries.retain(|key, entry| {
            if held.contains(key) {
                return true;
            }
            let places = std::mem::take(&mut entry.places);
            places
                .priority()
                .inspect(|priority| self.metrics.depth(*priority).dec());
            let timer = entry
                .timer
                .take()
                .and_then(|timer| self.timers.remove(&timer));
            let waiting = self.ready.remove(places).map(|waiting| waiting.cause);
            if let Some(cause) = waiting.or(timer.map(|(_, cause)| cause)) {
                self.parked.add(key.clone(), cause);
            }
            entry.claim.is_some()
        });
        self.deletions.retain(|key| held.contains(key));
        self.retries.retain(|key, _| held.contains(key));
        self.ignored_events.retain(|key, _| held.contains(key));
        for (key, cause) in self.parked.take(|key| held.contains(key)) {
            self.add(key, cause, Priority::Repeat, None, now);
        }
    }

    pub(super) fn add(
        &mut self,
        key: Key,
        cause: Cause,
        priority: Priority,
        change_id: Option<ChangeId>,
        now: Instant,
    ) {
        if self.is_foreign(&key) {
            if self.entries.get(&key).is_some_and(Entry::is_empty) {
                self.entries.remove(&key);
            }
            // The replay that follows the gain of a shard queues the routine keys again.
            if priority != Priority::Low {
                self.parked.add(key, cause);
            }
            return;
        }
        if let Some(id) = change_id
            && let Some(ignored) = self.ignored_events.get(&key)
            && ignored.contains(&id)
        {
            return;
        }
        if let Some(shards) = self.shards.as_ref().filter(|_| cause == DELETED) {
            self.deletions.add(&key, shards);
        }
        let entry = self.entries.entry(key.clone()).or_default();
        if let Some(claim) = &mut entry.claim {
            match change_id {
                Some(id) if claim.may_be_own_write(id) => claim.changes.push((id, cause)),
                _ if claim.again.is_some_and(|(earlier, _)| earlier <= priority) => {}
                _ => claim.again = Some((priority, cause)),
            }
            return;
        }
        match entry.places.priority() {
            Some(earlier) if earlier <= priority => return,
            Some(earlier) => self.metrics.depth(earlier).dec(),
            None => self.metrics.adds.inc(),
        }
        let waiting = Waiting {
            key,
            cause,
            since: now,
        };
        self.ready.push(&mut entry.places, priority, waiting);
        self.metrics.depth(priority).inc();
    }

    pub(super) fn add_after(&mut self, key: Key, delay: Duration, cause: Cause, now: Instant) {
        self.metrics.retries.inc();
        if delay.is_zero() || self.is_foreign(&key) {
            return self.add(key, cause, Priority::Repeat, None, now);
        }
        let due = now + self.asleep + delay.min(LONGEST_DELAY);
        let entry = self.entries.entry(key.clone()).or_default();
        match entry.timer {
            Some((earlier, _)) if earlier <= due => return,
            Some(later) => drop(self.timers.remove(&later)),
            None => {}
        }
        self.timers_set += 1;
        entry.timer = Some((due, self.timers_set));
        self.timers.insert((due, self.timers_set), (key, cause));
    }

    pub(super) fn add_all_known(&mut self, cause: Cause, now: Instant) {
        let not_ready = self
            .entries
            .iter()
            .filter(|(_, entry)| entry.places.priority().is_none());
        for key in not_ready.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.add(key, cause, Priority::Low, None, now);
        }
    }

    pub(super) fn set_time_asleep(&mut self, asleep: Duration) {
        self.asleep = asleep;
    }

    pub(super) fn time_asleep(&self) -> Duration {
        self.asleep
    }

    pub(super) fn fire_timers(&mut self, now: Instant) {
        while let Some(timer) = self
            .timers
            .first_entry()
            .filter(|timer| timer.key().0 <= now + self.asleep)
        {
            let ((due, _), (key, cause)) = timer.remove_entry();
            self.entries.entry(key.clone()).or_default().timer = None;
            let since = due.checked_sub(self.asleep).unwrap_or(now);
            self.add(key, cause, Priority::Repeat, None, since);
        }
    }

    /// Claims the next ready key.
    pub(super) fn take(&mut self, now: Instant) -> Option<(Key, Cause)> {
        let entry = self.entries.get_mut(self.ready.choose()?)?;
        let places = std::mem::take(&mut entry.places);
        let Waiting { key, cause, since } = self.ready.remove(places)?;
        self.metrics.depth(places.priority()?).dec();
        self.metrics
            .queue_duration
            .observe((now - since).as_secs_f64());
        entry.claim = Some(Box::default());
        self.deletions.sync_began(&key);
        self.claims += 1;
        self.running.push(RunningSync {
            key: key.clone(),
            cause,
            since: now,
        });
        Some((key, cause))
    }

    /// Notes that the sync of `key` has ended, and returns how long the sync held its worker.
    pub(super) fn work_done(&mut self, key: &Key, now: Instant) -> Option<Duration> {
        let position = self.running.iter().position(|sync| sync.key == *key)?;
        let took = now - self.running.swap_remove(position).since;
        self.metrics.work_duration.observe(took.as_secs_f64());
        Some(took)
    }

    pub(super) fn release(
        &mut self,
        key: &Key,
        own_writes: &[ChangeId],
        now: Instant,
    ) -> AfterRelease {
        self.work_done(key, now);
        let Some(entry) = self.entries.get_mut(key) else {
            return AfterRelease::Idle;
        };
        let Some(claim) = entry.claim.take() else {
            return AfterRelease::Idle;
        };
        self.claims -= 1;
        let foreign = claim
            .changes
            .iter()
            .find(|(id, _)| !own_writes.contains(id));
        let again = foreign
            .map(|(_, cause)| (Priority::Normal, *cause))
            .or(claim.again);
        if self.shards.is_some() && !self.retries.contains_key(key) {
            self.deletions.sync_succeeded(key, again.is_some());
        }
        if let Some((priority, cause)) = again {
            self.add(key.clone(), cause, priority, None, now);
            return AfterRelease::Queued;
        }
        if entry.timer.is_none() {
            self.entries.remove(key);
        }
        if claim.changes.is_empty() {
            AfterRelease::Idle
        } else {
            AfterRelease::OwnWritesOnly
        }
    }

    pub(super) fn set_own_writes(&mut self, key: &Key, own_writes: &[ChangeId]) {
        if let Some(claim) = (self.entries.get_mut(key)).and_then(|entry| entry.claim.as_mut()) {
            claim.own_writes = Some(own_writes.into());
        }
    }

    /// The priority at which `key` is queued, or is sure to be queued when its claim ends.
    pub(super) fn next_priority(&self, key: &Key) -> Option<Priority> {
        let entry = self.entries.get(key)?;
        match &entry.claim {
            Some(claim) => claim.again.map(|(priority, _)| priority),
            None => entry.places.priority(),
        }
    }

    pub(super) fn is_wanted_again(&self, key: &Key) -> bool {
        self.entries.get(key).is_some_and(|entry| {
            let claim = entry.claim.as_ref();
            entry.timer.is_some()
                || claim.is_some_and(|claim| claim.again.is_some() || !claim.changes.is_empty())
        })
    }

    /// Counts a retry of `key`, and returns how many came before.
    pub(super) fn count_retry(&mut self, key: &Key) -> u32 {
        let retries = self.retries.entry(key.clone()).or_default();
        std::mem::replace(retries, retries.saturating_add(1))
    }

    pub(super) fn retries(&self, key: &Key) -> u32 {
        self.retries.get(key).copied().unwrap_or(0)
    }

    pub(super) fn forget(&mut self, key: &Key) {
        self.retries.remove(key);
        self.ignored_events.remove(key);
    }

    pub(super) fn ignore_late_events(&mut self, key: &Key, own_writes: &[ChangeId]) {
        if self.retries.contains_key(key) {
            let ignored = self.ignored_events.entry(key.clone()).or_default();
            ignored.extend(own_writes.iter().rev().take(MAX_IGNORED_EVENTS));
            ignored.drain(..ignored.len().saturating_sub(MAX_IGNORED_EVENTS));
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

    pub(super) fn other_timers(&self, key: &Key) -> usize {
        match self.entries.get(key).and_then(|entry| entry.timer) {
            Some(_) => 0,
            None => self.timers.len(),
        }
    }

    pub(super) fn ready_len(&self) -> usize {
        self.ready.len()
    }

    pub(super) fn ready_keys(&self) -> Vec<Key> {
        self.ready.in_order()
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        let ((due, _), _) = self.timers.first_key_value()?;
        due.checked_sub(self.asleep)
    }

    pub(super) fn running(&self) -> &[RunningSync] {
        &self.running
    }

    pub(super) fn counts(&self) -> Counts {
        Counts {
            ready: self.ready.len(),
            delayed: self.entries.len() - self.ready.len() - self.claims,
            awaiting_own_writes: self.claims - self.running.len(),
        }
    }

    /// How long until a failing key is synced again, or `None` if no sync is planned.
    pub(super) fn next_attempt(&self, key: &Key, retried: bool, now: Instant) -> Option<Duration> {
        let entry = self.entries.get(key)?;
        let is_running = || self.running.iter().any(|sync| sync.key == *key);
        match entry.timer {
            _ if entry.places.priority().is_some() || is_running() => Some(Duration::ZERO),
            Some((due, _)) => Some(due - (now + self.asleep)),
            // The retry came due while the key was waiting for its own writes.
            None => retried.then_some(Duration::ZERO),
        }
    }

    pub(super) fn next_sync(&self, key: &Key, now: Instant) -> Option<NextSync> {
        let entry = self.entries.get(key)?;
        if let Some(sync) = self.running.iter().find(|sync| sync.key == *key) {
            return Some(NextSync::Running { cause: sync.cause });
        }
        Some(match entry.timer {
            _ if entry.places.priority().is_some() => NextSync::Queued,
            Some(timer) => NextSync::Delayed {
                cause: self.timers.get(&timer)?.1,
                in_seconds: (timer.0 - (now + self.asleep)).as_millis() as f64 / 1000.0,
            },
            None => NextSync::AwaitingOwnWrites,
        })
    }

    pub(super) fn refresh_gauges(&self, now: Instant) {
        let ages = self
            .running
            .iter()
            .map(|sync| (now - sync.since).as_secs_f64());
        self.metrics
            .unfinished_work
            .set(ages.clone().fold(0.0, |sum, age| sum + age));
        self.metrics.longest_running.set(ages.fold(0.0, f64::max));
    }
}
