//! The memory of things that cannot be stopped, only refused more: caches and mailboxes.

use std::time::Duration;

use parking_lot::Mutex;
use prometheus::{IntGauge, IntGaugeVec, core::Collector};
use tokio::time::Instant;

use super::{Budget, ledger::Id, mebibytes};
use crate::{cache::Target, metrics::Metrics, task};

/// A list that does not fit takes memory from the instances until it is refused, so it is not
/// repeated at once.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

/// A cache does not fit in the budget. The message names the kind and the remedies.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct CacheTooLarge(String);

pub(super) struct CacheGauges(IntGaugeVec);

impl CacheGauges {
    pub(super) fn new(metrics: &Metrics) -> Self {
        Self(metrics.int_gauges(
            "davit_informer_memory_bytes",
            "The size of the objects in an informer's cache, and in its unfinished list.",
            &["informer"],
        ))
    }
}

/// The memory of one running informer. Dropping the account frees all of it.
pub struct CacheAccount {
    budget: Budget,
    id: Id,
    target: Target,
    gauge: IntGauge,
    state: Mutex<CacheState>,
}

struct CacheState {
    stored: u64,
    /// The objects of an unfinished list that the store does not have.
    listed: u64,
    /// All objects of the unfinished list.
    list_total: u64,
    refusal: Option<(CacheTooLarge, Instant)>,
    next_pause: Duration,
}

impl Budget {
    /// An empty account for the informer of `target`.
    pub fn cache(&self, target: &Target) -> CacheAccount {
        CacheAccount {
            budget: self.clone(),
            id: self.new_id(),
            target: target.clone(),
            gauge: (self.0.cache_gauges.0).with_label_values(&[&target.to_string()]),
            state: Mutex::new(CacheState {
                stored: 0,
                listed: 0,
                list_total: 0,
                refusal: None,
                next_pause: FIRST_PAUSE,
            }),
        }
    }

    /// The bytes of each running informer, by the name of its target.
    pub fn cache_sizes(&self) -> std::collections::HashMap<String, u64> {
        let families = self.0.cache_gauges.0.collect();
        let series = families.iter().flat_map(|family| family.get_metric());
        let size = |series: &prometheus::proto::Metric| {
            let name = series.get_label().first()?.value().to_owned();
            Some((name, series.get_gauge().get_value() as u64))
        };
        series.filter_map(size).collect()
    }

    /// An empty account for one mailbox. `gauge` sums up the mailboxes of one component.
    pub fn mailbox(&self, gauge: Option<IntGauge>) -> MailboxAccount {
        MailboxAccount {
            budget: self.clone(),
            gauge,
            bytes: 0,
        }
    }
}

impl CacheAccount {
    /// Repeats a recent refusal, so that the informer does not list again too soon.
    pub fn may_list(&self) -> Result<(), CacheTooLarge> {
        match &self.state.lock().refusal {
            Some((refusal, until)) if Instant::now() < *until => Err(refusal.clone()),
            _ => Ok(()),
        }
    }

    /// Asks for room for one more object of an unfinished list. An object that `is_shared` with the
    /// store needs none.
    ///
    /// Fails if the list would not fit even in place of the store's objects. Returns false if only
    /// those old objects are in the way.
    pub fn add_listed(&self, bytes: u64, is_shared: bool) -> Result<bool, CacheTooLarge> {
        let state = &mut *self.state.lock();
        state.list_total += bytes;
        if is_shared {
            return Ok(true);
        }
        let with_copy = state.stored + state.listed + bytes;
        let has_room = self.budget.decide(|budget| {
            let ledger = &mut budget.ledger;
            if state.stored == 0 {
                return ledger
                    .resize_cache(self.id, with_copy, true)
                    .then_some(true);
            }
            let fits = ledger.cache_fits(self.id, state.list_total, true);
            fits.then(|| ledger.resize_relist(self.id, with_copy))
        });
        if has_room == Some(true) {
            state.listed += bytes;
            self.gauge.set(with_copy as i64);
        }
        has_room.ok_or_else(|| self.refuse(state))
    }

    /// Notes that a list was given up, and its objects dropped.
    pub fn drop_listed(&self) {
        let state = &mut *self.state.lock();
        self.settle(state, state.stored);
    }

    /// Notes that the store now holds a whole list of `bytes`.
    pub fn replace(&self, bytes: u64) {
        let state = &mut *self.state.lock();
        (state.refusal, state.next_pause) = (None, FIRST_PAUSE);
        self.settle(state, bytes);
    }

    /// Asks to replace an object of `old` bytes by one of `new` bytes. Either may be 0.
    pub fn change(&self, old: u64, new: u64) -> Result<(), CacheTooLarge> {
        let state = &mut *self.state.lock();
        let stored = state.stored.saturating_sub(old) + new;
        if !(self.budget).decide(|budget| budget.ledger.resize_cache(self.id, stored, false)) {
            return Err(self.refuse(state));
        }
        state.stored = stored;
        self.gauge.set(stored as i64);
        Ok(())
    }

    fn settle(&self, state: &mut CacheState, stored: u64) {
        (state.stored, state.listed, state.list_total) = (stored, 0, 0);
        self.budget
            .decide(|budget| budget.ledger.set_cache(self.id, stored));
        self.gauge.set(stored as i64);
        self.budget.0.relieved.notify_waiters();
    }

    fn refuse(&self, state: &mut CacheState) -> CacheTooLarge {
        let refusal = self.too_large();
        state.refusal = Some((refusal.clone(), task::after(state.next_pause)));
        state.next_pause = (state.next_pause * 2).min(LONGEST_PAUSE);
        refusal
    }

    /// The error of this cache. No figure in it changes, so a repeated refusal is logged only once.
    pub fn too_large(&self) -> CacheTooLarge {
        let marks = &self.budget.0.marks;
        CacheTooLarge(format!(
            "the cache of {} objects does not fit in the host's memory budget of {}; narrow the \
             watch by namespace, label or field, watch metadata only, or {}",
            self.target.resource.kind,
            mebibytes(marks.limit),
            marks.remedy(),
        ))
    }
}

impl Drop for CacheAccount {
    fn drop(&mut self) {
        self.replace(0);
        let gauges = &self.budget.0.cache_gauges.0;
        let _ = gauges.remove_label_values(&[&self.target.to_string()]);
    }
}

/// The memory that one mailbox keeps alive. Dropping the account frees all of it.
pub struct MailboxAccount {
    budget: Budget,
    gauge: Option<IntGauge>,
    bytes: u64,
}

impl Default for MailboxAccount {
    /// An account that only the fixed bound of a mailbox limits.
    fn default() -> Self {
        Budget::default().mailbox(None)
    }
}

impl MailboxAccount {
    /// Asks for `extra` more bytes, and returns whether they were granted.
    pub(crate) fn grow(&mut self, extra: u64) -> bool {
        let (budget, held) = (&self.budget, self.bytes);
        let fits = extra == 0 || budget.decide(|state| state.ledger.grow_mailbox(held, extra));
        if fits {
            self.set(held + extra);
        }
        fits
    }

    pub(crate) fn shrink(&mut self, freed: u64) {
        if freed > 0 {
            self.budget
                .decide(|state| state.ledger.shrink_mailbox(freed));
            self.set(self.bytes - freed);
        }
    }

    pub(crate) fn clear(&mut self) {
        self.shrink(self.bytes);
    }

    fn set(&mut self, bytes: u64) {
        if let Some(gauge) = &self.gauge {
            gauge.add(bytes as i64 - self.bytes as i64);
        }
        self.bytes = bytes;
    }
}

impl Drop for MailboxAccount {
    fn drop(&mut self) {
        self.clear();
    }
}
