//! The decisions of one candidate, free of I/O and of clocks.
//!
//! The times in a Lease are never compared with ours: a holder's claim runs from when this process
//! saw it change. A term runs from when its renewal was sent, which is before anyone can have seen it.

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
    /// A standby may cut this short when it hears that the Lease has changed.
    Wait(Instant),
}

/// How the last action ended.
pub(super) enum Outcome {
    Waited,
    Read(Option<Lease>),
    Written(Lease),
    Conflict,
    Failed,
}

pub(super) struct Campaign {
    options: ElectionOptions,
    /// The Lease as we last wrote it, and the end of the term that this earned.
    leading: Option<(Lease, Instant)>,
    /// Another's claim, and when it runs out.
    rival: Option<(Spec, Instant)>,
    /// Whether a write of ours may be the Lease's present state.
    may_hold: bool,
    /// Whether a failure is followed by a read at once, which each round allows one time.
    may_reread: bool,
    round_began: Instant,
    write_sent: Instant,
}

impl Campaign {
    pub(super) fn new(options: ElectionOptions, now: Instant) -> Self {
        Self {
            options,
            leading: None,
            rival: None,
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

    pub(super) fn rival(&self) -> Option<&str> {
        self.rival.as_ref().map(|(claim, _)| claim.holder())
    }

    pub(super) fn may_hold(&self) -> bool {
        self.may_hold
    }

    /// `wall_clock` is only written into the Lease.
    pub(super) fn step(&mut self, outcome: Outcome, now: Instant, wall_clock: Timestamp) -> Action {
        let next_round = self.round_began + self.options.retry_period;
        if let Outcome::Written(lease) = &outcome {
            self.leading = Some((lease.clone(), self.write_sent + self.options.renew_deadline));
        }
        self.leading.take_if(|(_, term_end)| now >= *term_end);
        match outcome {
            Outcome::Waited => {
                (self.round_began, self.may_reread) = (now, true);
                match self.leading.clone() {
                    Some((lease, _)) => self.write(lease.claimed(&self.options, wall_clock), now),
                    None => Action::Read,
                }
            }
            Outcome::Read(lease) => self.judge(lease, now, wall_clock),
            Outcome::Written(_) => {
                self.rival = None;
                Action::Wait(next_round)
            }
            Outcome::Failed if self.leading.is_none() => {
                Action::Wait(self.round_began + self.poll_delay())
            }
            Outcome::Conflict | Outcome::Failed if std::mem::take(&mut self.may_reread) => {
                Action::Read
            }
            Outcome::Conflict | Outcome::Failed => Action::Wait(next_round),
        }
    }

    fn judge(&mut self, lease: Option<Lease>, now: Instant, wall_clock: Timestamp) -> Action {
        // A deleted Lease changes nothing: its holder leads until it notices, and then makes it anew.
        if let Some(Lease { spec, .. }) = &lease {
            self.may_hold = spec.holder() == self.options.identity;
            if !self.may_hold {
                self.leading = None;
            }
            if self.may_hold || spec.holder().is_empty() {
                self.rival = None;
            } else if self.rival.as_ref().is_none_or(|(known, _)| known != spec) {
                self.rival = Some((spec.clone(), now + spec.duration()));
            }
        }
        match (&self.rival, lease) {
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
