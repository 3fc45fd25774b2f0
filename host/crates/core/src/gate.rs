//! The write gate: who may start a write, and until when.
//!
//! A [`Term`] is one unbroken period of leadership. It ends on the monotonic clock even if nobody
//! closes it, so a process that was frozen wakes up without the right to write. A term that has
//! ended never resumes.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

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
    until: Mutex<Option<Instant>>,
    closed: CancellationToken,
}

impl Term {
    fn new(until: Option<Instant>) -> Self {
        Self(Arc::new(TermState {
            until: Mutex::new(until),
            closed: CancellationToken::new(),
        }))
    }

    /// Whether the term still lasts.
    pub fn is_current(&self) -> bool {
        !self.0.closed.is_cancelled()
            && self
                .0
                .until
                .lock()
                .is_none_or(|until| Instant::now() < until)
    }

    /// Moves the end of the term. Returns false, and changes nothing, if it has ended already.
    #[doc(hidden)]
    pub fn extend(&self, new_end: Instant) -> bool {
        let mut until = self.0.until.lock();
        let lasts =
            !self.0.closed.is_cancelled() && until.is_none_or(|until| Instant::now() < until);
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
    /// The sync has returned, so any task that it left running has no permit.
    #[error("the sync has ended")]
    Ended,
}

/// The right of one sync to write. It ends with the term, at the deadline, or when it is revoked.
#[derive(Clone)]
pub struct Permit(Arc<PermitState>);

struct PermitState {
    term: Term,
    deadline: Instant,
    revocation: OnceLock<Interruption>,
    revoked: CancellationToken,
}

impl Permit {
    /// A permit within `term` that lasts until `deadline` at most.
    #[doc(hidden)]
    pub fn new(term: Term, deadline: Instant) -> Self {
        Self(Arc::new(PermitState {
            term,
            deadline,
            revocation: OnceLock::new(),
            revoked: CancellationToken::new(),
        }))
    }

    /// The latest time at which the permit ends.
    pub fn deadline(&self) -> Instant {
        self.0.deadline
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
        } else if Instant::now() >= self.0.deadline {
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
            () = tokio::time::sleep_until(self.0.deadline) => {}
        }
        self.check().err().unwrap_or(Interruption::Deadline)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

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
    async fn a_permit_does_not_carry_into_the_next_term() {
        let gate = Gate::closed();
        let permit = Permit::new(gate.open(after(10 * SECOND)), after(60 * SECOND));
        gate.open(after(10 * SECOND));
        assert!(gate.term().is_some());
        assert_eq!(permit.check(), Err(Interruption::NotLeader));
    }
}
