//! The decisions of one candidate, free of I/O and of clocks.
//!
//! The times in a Lease are never compared with ours: a holder's claim runs from when this process
//! saw it change. A term runs from when its renewal was sent, which is before any other candidate
//! can have seen that renewal.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::{
    ElectionOptions,
    lease::{Lease, Spec},
};

/// What to do next.
#[derive(Debug, PartialEq)]
pub(super) enum Action {
    Read,
    Write(Lease),
    /// A standby may cut this short when its watch shows that the Lease has changed.
    Wait(Instant),
}

/// How the last action ended.
pub(super) enum ActionResult {
    Waited,
    Read(Option<Lease>),
    Written(Lease),
    Conflict,
    Failed,
}

pub(super) struct Campaign {
    options: ElectionOptions,
    /// The Lease as we last wrote it, and the end of the term that the write gave us.
    leading: Option<(Lease, Instant)>,
    /// Another candidate's claim to the Lease, and when that claim expires.
    other_holder: Option<(Spec, Instant)>,
    /// Whether a write of ours may be the Lease's present state.
    may_hold: bool,
    /// Whether a failure may be followed by an immediate read. Each round allows one.
    may_reread: bool,
    round_began: Instant,
    write_sent: Instant,
}

impl Campaign {
    pub(super) fn new(options: ElectionOptions, now: Instant) -> Self {
        Self {
            options,
            leading: None,
            other_holder: None,
            may_hold: false,
            may_reread: false,
            round_began: now,
            write_sent: now,
        }
    }

    /// While this candidate leads: its Lease, and the end of its term.
    pub(super) fn leading(&self) -> Option<&(Lease, Instant)> {
        self.leading.as_ref()
    }

    /// After the machine has slept, another candidate may lead. Only a new write gives a term.
    pub(super) fn forget_term(&mut self) {
        self.leading = None;
    }

    pub(super) fn other_holder(&self) -> Option<&str> {
        self.other_holder.as_ref().map(|(claim, _)| claim.holder())
    }

    pub(super) fn may_hold(&self) -> bool {
        self.may_hold
    }

    /// `wall_clock` is only written into the Lease.
    pub(super) fn step(
        &mut self,
        outcome: ActionResult,
        now: Instant,
        wall_clock: Timestamp,
    ) -> Action {
        let next_round = self.round_began + self.options.retry_period;
        if let ActionResult::Written(lease) = &outcome {
            self.leading = Some((lease.clone(), self.write_sent + self.options.renew_deadline));
        }
        self.leading.take_if(|(_, term_end)| now >= *term_end);
        match outcome {
            ActionResult::Waited => {
                (self.round_began, self.may_reread) = (now, true);
                match self.leading.clone() {
                    Some((lease, _)) => self.write(lease.claimed(&self.options, wall_clock), now),
                    None => Action::Read,
                }
            }
            ActionResult::Read(lease) => self.judge(lease, now, wall_clock),
            ActionResult::Written(_) => {
                self.other_holder = None;
                Action::Wait(next_round)
            }
            ActionResult::Failed if self.leading.is_none() => {
                Action::Wait(self.round_began + self.poll_delay())
            }
            ActionResult::Conflict | ActionResult::Failed
                if std::mem::take(&mut self.may_reread) =>
            {
                Action::Read
            }
            ActionResult::Conflict | ActionResult::Failed => Action::Wait(next_round),
        }
    }

    fn judge(&mut self, lease: Option<Lease>, now: Instant, wall_clock: Timestamp) -> Action {
        // A deleted Lease changes nothing: its holder leads until it notices, and then makes it
        // anew.
        if let Some(Lease { spec, .. }) = &lease {
            self.may_hold = spec.holder() == self.options.identity;
            if !self.may_hold {
                self.leading = None;
            }
            if self.may_hold || spec.holder().is_empty() {
                self.other_holder = None;
            } else if self
                .other_holder
                .as_ref()
                .is_none_or(|(known, _)| known != spec)
            {
                self.other_holder = Some((spec.clone(), now + spec.duration()));
            }
        }
        match (&self.other_holder, lease) {
            (Some((_, runs_out)), _) if now < *runs_out => {
                Action::Wait((now + self.poll_delay()).min(*runs_out))
            }
            (_, Some(lease)) => self.write(lease.claimed(&self.options, wall_clock), now),
            (_, None) => self.write(Lease::first(&self.options, wall_clock), now),
        }
    }

    fn write(&mut self, lease: Lease, now: Instant) -> Action {
        (self.may_hold, self.write_sent) = (true, now);
        Action::Write(lease)
    }

    /// Jittered, so that standbys do not poll in step.
    fn poll_delay(&self) -> Duration {
        self.options
            .retry_period
            .mul_f64(1.0 + 0.2 * fastrand::f64())
    }
}
