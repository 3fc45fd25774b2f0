//! One memory budget for the host.
//!
//! Instances and compilers each hold a [`Lease`]. Caches and mailboxes each have an account. When
//! memory runs short, idle instances are dropped first, then calls wait, and then the largest user
//! is stopped. The ledger decides all that, and this module passes its decisions on.
//!
//! The budget never frees anything itself: it signals the owner. So it may be used under any lock.

mod accounts;
mod cgroup;
mod lease;
mod ledger;
mod marks;
mod process;
#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use prometheus::IntGaugeVec;
use tokio::sync::{Notify, futures::Notified};

use self::{
    accounts::CacheGauges,
    lease::StopSignal,
    ledger::{Id, Ledger},
};
pub use self::{
    accounts::{CacheAccount, CacheTooLarge, MailboxAccount},
    cgroup::cgroup_limit,
    lease::{Group, Lease, Shortage},
    marks::Marks,
    process::resident_bytes,
};
use crate::metrics::{Metrics, Refresh};

/// The bytes in use, by what uses them.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Totals {
    /// The memories and tables of guests' instances.
    pub instances: u64,
    /// Compiler processes.
    pub compilers: u64,
    /// The objects of informers, and of their unfinished lists.
    pub caches: u64,
    /// Old objects that only the mailboxes of filters and indexers keep alive.
    pub mailboxes: u64,
    /// The rest of the process, as last [measured](Budget::measure).
    pub other: u64,
}

impl Totals {
    /// The sum of all parts.
    pub fn used(&self) -> u64 {
        self.instances + self.compilers + self.caches + self.mailboxes + self.other
    }
}

/// The memory budget of one host. Clones share it.
#[derive(Clone)]
pub struct Budget(Arc<Shared>);

struct Shared {
    marks: Marks,
    state: Mutex<State>,
    last_id: AtomicU64,
    /// Signalled when something that waits for memory should ask again.
    relieved: Notify,
    used_bytes: IntGaugeVec,
    cache_gauges: CacheGauges,
}

struct State {
    ledger: Ledger,
    signals: HashMap<Id, StopSignal>,
    last_measured: u64,
}

impl Default for Budget {
    /// A budget without a limit, whose metrics nobody reads.
    fn default() -> Self {
        Self::new(Marks::UNLIMITED, &Metrics::default())
    }
}

impl Budget {
    /// A budget of which nothing is used yet.
    pub fn new(marks: Marks, metrics: &Metrics) -> Self {
        let budget_bytes = metrics.int_gauges(
            "davit_memory_budget_bytes",
            "The host's memory budget; 0 if it has none.",
            &[],
        );
        (budget_bytes.with_label_values::<&str>(&[])).set(marks.limit().unwrap_or(0) as i64);
        let shared = Arc::new(Shared {
            marks,
            state: Mutex::new(State {
                ledger: Ledger::new(marks),
                signals: HashMap::new(),
                last_measured: 0,
            }),
            last_id: AtomicU64::new(0),
            relieved: Notify::new(),
            used_bytes: metrics.int_gauges(
                "davit_memory_used_bytes",
                "The memory that counts against the host's budget, by what uses it.",
                &["part"],
            ),
            cache_gauges: CacheGauges::new(metrics),
        });
        metrics.refresh_on_scrape(Arc::<Shared>::downgrade(&shared));
        Self(shared)
    }

    /// The size of the budget, if it has one.
    pub fn limit(&self) -> Option<u64> {
        self.0.marks.limit()
    }

    /// What is in use now.
    pub fn totals(&self) -> Totals {
        self.0.state.lock().ledger.totals()
    }

    /// The most that one instance or compiler could get now.
    pub fn room(&self) -> u64 {
        self.0.state.lock().ledger.room()
    }

    /// Whether so much is in use that instances and compilers may have to yield.
    pub fn is_tight(&self) -> bool {
        self.totals().used() > self.0.marks.yield_at
    }

    /// Counts what the process uses beside instances, caches and mailboxes. `resident` reads the
    /// size of the whole process. Returns what was measured.
    pub fn measure(&self, resident: impl FnOnce() -> Option<u64>) -> u64 {
        let counted = |totals: Totals| totals.instances + totals.caches + totals.mailboxes;
        let before = counted(self.totals());
        let resident = resident().unwrap_or(0);
        let other = self.decide(|state| {
            let other = resident.saturating_sub(before.max(counted(state.ledger.totals())));
            // A peak that lasts for only one measurement stops nobody.
            let last = std::mem::replace(&mut state.last_measured, other);
            state.ledger.set_other(other.min(last));
            other
        });
        self.0.relieved.notify_waiters();
        other
    }

    /// Ends when something that waits for memory should ask again. Call this before asking, so
    /// that no change is missed.
    pub fn relieved(&self) -> Notified<'_> {
        self.0.relieved.notified()
    }

    fn new_id(&self) -> Id {
        self.0.last_id.fetch_add(1, Ordering::Relaxed)
    }

    /// Changes the ledger, and signals the holders that must stop as a result.
    fn decide<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.0.state.lock();
        let answer = change(&mut state);
        let stops = state.ledger.take_stops();
        let signals = stops.iter().filter_map(|id| state.signals.remove(id));
        let signals: Vec<_> = signals.collect();
        drop(state);
        signals.iter().for_each(StopSignal::send);
        answer
    }

    /// The budget and its use, for an error message.
    fn describe(&self) -> String {
        let totals = self.totals();
        format!(
            "the host's memory budget of {} (caches and mailboxes use {}, \
             instances and compilers {}, the rest of the host {})",
            mebibytes(self.0.marks.limit),
            mebibytes(totals.caches + totals.mailboxes),
            mebibytes(totals.instances + totals.compilers),
            mebibytes(totals.other),
        )
    }
}

fn mebibytes(bytes: u64) -> String {
    format!("{} MiB", bytes.div_ceil(1 << 20))
}

impl Refresh for Shared {
    fn refresh(&self) {
        let totals = self.state.lock().ledger.totals();
        for (part, bytes) in [
            ("instances", totals.instances),
            ("compilers", totals.compilers),
            ("caches", totals.caches),
            ("mailboxes", totals.mailboxes),
            ("other", totals.other),
        ] {
            self.used_bytes.with_label_values(&[part]).set(bytes as i64);
        }
    }
}
