//! The write gate: who may start a write, and until when.
//!
//! A [`Term`] is one unbroken period of leadership. It ends on the monotonic clock even if nobody
//! closes it, so a process that was frozen wakes up without the right to write. A term that has
//! ended never resumes. That clock stops while the machine sleeps, so a sleep ends an elected term.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use crate::clock::time_asleep;

/// Open while this process may write. Clones share one state.
#[derive(Clone)]
pub struct Gate(watch::Sender<Option<Term>>);

impl Gate {
    /// The gate of a process without leader election.
    pub fn always_open() -> Self {
        Self(watch::Sender::new(Some(Term::new(None))))
    }

    /// A gate that an elector will open.
    pub fn closed() -> Self {
        Self(watch::Sender::new(None))
    }

    /// Ends the current term and begins one that lasts `until`, unless it is extended.
    #[doc(hidden)]
    pub fn open(&self, until: Instant) -> Term {
        let term = Term::new(Some(until));
        self.replace(Some(term.clone()));
        term
    }

    /// Ends the current term.
    #[doc(hidden)]
    pub fn close(&self) {
        self.replace(None);
    }

    /// Opens this gate for a term of another one.
    pub(crate) fn admit(&self, term: Term) {
        self.0.send_replace(Some(term));
    }

    fn replace(&self, next: Option<Term>) {
        if let Some(previous) = self.0.send_replace(next) {
            previous.0.closed.cancel();
        }
    }

    /// The current term, if this process leads.
    pub fn term(&self) -> Option<Term> {
        self.0.borrow().clone().filter(Term::is_current)
    }

    /// Waits until this process leads.
    pub async fn opened(&self) -> Term {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(term) = self.term() {
                return term;
            }
            // Cannot fail: `self` is a sender.
            let _ = changes.changed().await;
        }
    }
}

/// One unbroken period of leadership.
#[derive(Clone)]
pub struct Term(Arc<TermState>);

struct TermState {
    /// Shared with its children.
    until: Arc<Mutex<Option<Instant>>>,
    closed: CancellationToken,
    asleep_at_start: Duration,
}

impl Term {
    fn new(until: Option<Instant>) -> Self {
        Self(Arc::new(TermState {
            until: Arc::new(Mutex::new(until)),
            closed: CancellationToken::new(),
            asleep_at_start: time_asleep(),
        }))
    }

    /// A term that is extended and ends with this one, and can also be ended by itself.
    pub(crate) fn child(&self) -> Self {
        Self(Arc::new(TermState {
            until: self.0.until.clone(),
            closed: self.0.closed.child_token(),
            asleep_at_start: self.0.asleep_at_start,
        }))
    }

    pub(crate) fn end(&self) {
        self.0.closed.cancel();
    }

    /// Whether both are the same term.
    #[doc(hidden)]
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether the term still lasts.
    pub fn is_current(&self) -> bool {
        self.lasts(*self.0.until.lock())
    }

    fn lasts(&self, until: Option<Instant>) -> bool {
        let is_in_time = |until| Instant::now() < until && time_asleep() == self.0.asleep_at_start;
        !self.0.closed.is_cancelled() && until.is_none_or(is_in_time)
    }

    /// Moves the end of the term. Returns false, and changes nothing, if it has ended already.
    #[doc(hidden)]
    pub fn extend(&self, new_end: Instant) -> bool {
        let mut until = self.0.until.lock();
        let lasts = self.lasts(*until);
        if lasts {
            *until = Some(new_end);
        }
        lasts
    }

    /// Waits for the end of the term.
    pub async fn ended(&self) {
        while self.is_current() {
            let Some(until) = *self.0.until.lock() else {
                return self.0.closed.cancelled().await;
            };
            let _ = tokio::time::timeout_at(until, self.0.closed.cancelled()).await;
        }
    }
}

/// Why a sync was cut short.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Interruption {
    /// The sync ran past its deadline.
    #[error("the sync ran past its deadline")]
    Deadline,
    /// The term of leadership ended.
    #[error("this process is not the leader")]
    NotLeader,
    /// The grace period of a stop ran out.
    #[error("the process is stopping")]
    Shutdown,
    /// A watchdog that guarded the sync failed.
    #[error("{0}")]
    Watchdog(String),
    /// The sync had to give way in the host's memory budget.
    #[error("{0}")]
    Memory(String),
    /// The sync has returned, so any task that it left running has no permit.
    #[error("the sync has ended")]
    Ended,
}

/// The right of one sync to write. It ends with the term, at the deadline, or when it is revoked.
#[derive(Clone)]
pub struct Permit(Arc<PermitState>);

struct PermitState {
    term: Term,
    clock: Mutex<Clock>,
    clock_resumed: Notify,
    revocation: OnceLock<Interruption>,
    revoked: CancellationToken,
}

#[derive(Clone, Copy)]
struct Clock {
    deadline: Instant,
    paused_at: Option<Instant>,
}

impl Permit {
    /// A permit within `term` that lasts until `deadline` at most.
    #[doc(hidden)]
    pub fn new(term: Term, deadline: Instant) -> Self {
        Self(Arc::new(PermitState {
            term,
            clock: Mutex::new(Clock {
                deadline,
                paused_at: None,
            }),
            clock_resumed: Notify::new(),
            revocation: OnceLock::new(),
            revoked: CancellationToken::new(),
        }))
    }

    #[doc(hidden)]
    pub fn term(&self) -> &Term {
        &self.0.term
    }

    /// The latest time at which the permit ends.
    pub fn deadline(&self) -> Instant {
        self.0.clock.lock().deadline
    }

    /// The deadline, or `None` while [`Self::not_counting`] has paused the clock.
    pub(crate) fn deadline_unless_paused(&self) -> Option<Instant> {
        let clock = self.0.clock.lock();
        clock.paused_at.is_none().then_some(clock.deadline)
    }

    /// Awaits `preparation`, and moves the deadline by the time that it took. `preparation` must
    /// have a deadline of its own, and must not write.
    #[doc(hidden)]
    pub async fn not_counting<T>(&self, preparation: impl Future<Output = T>) -> T {
        struct Resume<'a>(&'a PermitState);
        impl Drop for Resume<'_> {
            fn drop(&mut self) {
                let mut clock = self.0.clock.lock();
                if let Some(paused_at) = clock.paused_at.take() {
                    clock.deadline += paused_at.elapsed();
                }
                drop(clock);
                self.0.clock_resumed.notify_waiters();
            }
        }

        self.0.clock.lock().paused_at = Some(Instant::now());
        let _resume = Resume(&self.0);
        preparation.await
    }

    fn is_past_deadline(&self) -> bool {
        let clock = *self.0.clock.lock();
        clock.paused_at.unwrap_or_else(Instant::now) >= clock.deadline
    }

    async fn deadline_passed(&self) {
        loop {
            tokio::time::sleep_until(self.deadline()).await;
            let resumed = self.0.clock_resumed.notified();
            if self.is_past_deadline() {
                return;
            }
            let is_paused = self.0.clock.lock().paused_at.is_some();
            if is_paused {
                resumed.await;
            }
        }
    }

    /// Ends the permit. If it has ended already, the first cause is kept.
    pub fn revoke(&self, cause: Interruption) {
        self.0.revocation.get_or_init(|| cause);
        self.0.revoked.cancel();
    }

    /// Whether a write may start now.
    pub fn check(&self) -> Result<(), Interruption> {
        if let Some(cause) = self.0.revocation.get() {
            Err(cause.clone())
        } else if !self.0.term.is_current() {
            Err(Interruption::NotLeader)
        } else if self.is_past_deadline() {
            Err(Interruption::Deadline)
        } else {
            Ok(())
        }
    }

    /// Waits for the end of the permit.
    pub async fn ended(&self) -> Interruption {
        tokio::select! {
            () = self.0.revoked.cancelled() => {}
            () = self.0.term.ended() => {}
            () = self.deadline_passed() => {}
        }
        self.check().err().unwrap_or(Interruption::Deadline)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::task::after;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn a_term_ends_by_the_clock_and_never_revives() {
        let gate = Gate::closed();
        let term = gate.open(after(10 * SECOND));
        let permit = Permit::new(term.clone(), after(60 * SECOND));
        tokio::time::advance(9 * SECOND).await;
        assert_eq!(permit.check(), Ok(()));
        assert!(term.extend(after(10 * SECOND)));

        let extended_at = Instant::now();
        assert_eq!(permit.ended().await, Interruption::NotLeader);
        assert_eq!(extended_at.elapsed(), 10 * SECOND);
        assert!(!term.extend(after(10 * SECOND)));
        assert!(gate.term().is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn preparation_does_not_count_towards_a_permits_deadline() {
        let began = Instant::now();
        let permit = Permit::new(Gate::always_open().term().unwrap(), after(5 * SECOND));
        let preparation = permit.not_counting(tokio::time::sleep(8 * SECOND));
        let (cause, ()) = tokio::join!(permit.ended(), preparation);
        assert_eq!(cause, Interruption::Deadline);
        assert_eq!(began.elapsed(), 13 * SECOND);
    }

    #[tokio::test(start_paused = true)]
    async fn a_permit_does_not_carry_into_the_next_term() {
        let gate = Gate::closed();
        let permit = Permit::new(gate.open(after(10 * SECOND)), after(60 * SECOND));
        gate.open(after(10 * SECOND));
        assert!(gate.term().is_some());
        assert_eq!(permit.check(), Err(Interruption::NotLeader));
    }
}
