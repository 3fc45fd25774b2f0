//! The memory of things that can be stopped: instances and compilers.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{
    Budget,
    ledger::{Growth, Id, Phase, User},
    mebibytes,
};

/// Why an instance or a compiler must stop.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Shortage {
    message: String,
    /// The holder would not fit even as the only one.
    pub is_too_large: bool,
    /// The holder is also larger than the caches and the rest of the host together, so nobody
    /// else's use explains the shortage.
    pub is_own_fault: bool,
}

/// Instances or compilers that do the same work. While memory is short, they run one at a time.
#[derive(Clone)]
pub struct Group(Arc<GroupState>);

struct GroupState {
    budget: Budget,
    id: Id,
    user: User,
    /// The size at which a holder last ended its work. The next one is expected to need as much.
    last_size: AtomicU64,
    stopped: Notify,
}

pub(super) struct StopSignal {
    token: CancellationToken,
    // Not a `Group`, which would keep the budget alive from within.
    group: std::sync::Weak<GroupState>,
}

impl StopSignal {
    pub(super) fn send(&self) {
        self.token.cancel();
        if let Some(group) = self.group.upgrade() {
            group.stopped.notify_one();
        }
    }
}

impl Budget {
    /// A new group of instances of `component`.
    pub fn instances_of(&self, component: &str) -> Group {
        self.group(User::Component(component.into()))
    }

    /// A new group for the attempts to compile one component.
    pub fn compiler(&self) -> Group {
        self.group(User::Compiler(self.new_id()))
    }

    fn group(&self, user: User) -> Group {
        Group(Arc::new(GroupState {
            budget: self.clone(),
            id: self.new_id(),
            user,
            last_size: AtomicU64::new(0),
            stopped: Notify::new(),
        }))
    }
}

impl Group {
    /// The budget that the group counts against.
    pub fn budget(&self) -> &Budget {
        &self.0.budget
    }

    /// A busy lease of no bytes, or `None` if the caller should wait for
    /// [relief](Budget::relieved).
    pub fn try_lease(&self) -> Option<Lease> {
        let group = &*self.0;
        let (id, token) = (group.budget.new_id(), CancellationToken::new());
        let expected = group.last_size.load(Ordering::Relaxed);
        let is_admitted = group.budget.decide(|state| {
            let is_admitted = state.ledger.admit(id, &group.user, group.id, expected);
            if is_admitted {
                let (token, group) = (token.clone(), Arc::downgrade(&self.0));
                state.signals.insert(id, StopSignal { token, group });
            }
            is_admitted
        });
        is_admitted.then(|| Lease {
            group: self.clone(),
            id,
            bytes: AtomicU64::new(0),
            stopped: token,
        })
    }

    /// Waits for a busy lease of no bytes. The first lease of a group never has to wait.
    pub async fn lease(&self) -> Lease {
        loop {
            let relieved = self.budget().relieved();
            if let Some(lease) = self.try_lease() {
                return lease;
            }
            relieved.await;
        }
    }

    /// Waits until one of the group's leases is told to stop. For one listener only.
    pub async fn some_lease_stopped(&self) {
        self.0.stopped.notified().await;
    }

    /// The error for a call that has waited too long for a lease.
    pub fn waited_too_long(&self) -> Shortage {
        self.shortage("the call waited too long for room in")
    }

    fn shortage(&self, what_happened: &str) -> Shortage {
        let budget = self.budget();
        let (description, remedy) = (budget.describe(), budget.0.marks.remedy());
        Shortage {
            message: format!("{what_happened} {description}; {remedy}"),
            is_too_large: false,
            is_own_fault: false,
        }
    }
}

/// The memory of one instance or compiler. Drop the lease after that memory has been freed.
pub struct Lease {
    group: Group,
    id: Id,
    bytes: AtomicU64,
    stopped: CancellationToken,
}

impl Lease {
    /// The bytes that have been granted.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    /// Gets `extra` more bytes. This waits only while other holders are stopping.
    pub async fn grow(&self, extra: u64) -> Result<(), Shortage> {
        let budget = self.group.budget();
        loop {
            let relieved = budget.relieved();
            match budget.decide(|state| state.ledger.grow(self.id, extra)) {
                Growth::Granted => {
                    self.bytes.fetch_add(extra, Ordering::Relaxed);
                    return Ok(());
                }
                Growth::Wait => relieved.await,
                Growth::GiveWay => return Err(self.gave_way()),
                Growth::TooLarge => return Err(self.too_large(self.bytes().saturating_add(extra))),
            }
        }
    }

    /// The error for a holder that needs `bytes`, which is more than there is room for.
    pub fn too_large(&self, bytes: u64) -> Shortage {
        let need = format!("{} or more do not fit in", mebibytes(bytes));
        let fixed = self.group.budget().0.state.lock().ledger.fixed();
        Shortage {
            is_too_large: true,
            is_own_fault: bytes > fixed,
            ..self.group.shortage(&need)
        }
    }

    fn gave_way(&self) -> Shortage {
        self.group.shortage("stopped as the largest user of")
    }

    /// Waits until the holder must stop.
    pub async fn stopped(&self) -> Shortage {
        self.stopped.cancelled().await;
        self.gave_way()
    }

    /// Whether the holder must stop.
    pub fn is_stopped(&self) -> bool {
        self.stopped.is_cancelled()
    }

    /// Marks the holder as idle. Returns false if it must stop instead.
    pub fn rest(&self) -> bool {
        self.note_size();
        let may_stay = self.set_phase(Phase::Idle);
        self.group.budget().0.relieved.notify_waiters();
        may_stay
    }

    /// Marks an idle holder as busy. Returns false if it must stop instead.
    pub fn resume(&self) -> bool {
        self.set_phase(Phase::Busy)
    }

    fn set_phase(&self, phase: Phase) -> bool {
        (self.group.budget()).decide(|state| state.ledger.set_phase(self.id, phase))
    }

    fn note_size(&self) {
        (self.group.0.last_size).store(self.bytes(), Ordering::Relaxed);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.note_size();
        let budget = self.group.budget();
        budget.decide(|state| {
            state.ledger.release(self.id);
            state.signals.remove(&self.id);
        });
        budget.0.relieved.notify_waiters();
    }
}
