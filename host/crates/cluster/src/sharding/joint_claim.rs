//! The replicas' joint hold on the Lease of `--leader-elect`, which keeps hosts without `--sharding`
//! on standby.
//!
//! Each replica reads that Lease once a round, and renews it only if nobody else has. A renewal that
//! it sees came after it sent its previous read, so its term runs from that moment.

use tokio::time::Instant;

use super::calls::{Answer, Claim, Content, Operation, Stored, Timings};

pub(super) struct JointClaim {
    timings: Timings,
    /// The replicas' name in the Lease, while this replica is one of them.
    holder: Option<String>,
    seen: Option<Seen>,
    /// `None` while the Lease does not exist.
    version: Option<String>,
    /// Whether this replica has renewed the Lease since it joined. That makes the release by the
    /// last replica before it fail.
    has_renewed: bool,
    term_end: Option<Instant>,
    should_write: bool,
    due: Instant,
}

struct Seen {
    claim: Claim,
    since: Instant,
    /// When the latest call that returned the claim was sent.
    asked: Instant,
}

impl JointClaim {
    pub(super) fn new(timings: Timings, now: Instant) -> Self {
        Self {
            timings,
            holder: None,
            seen: None,
            version: None,
            has_renewed: false,
            term_end: None,
            should_write: false,
            due: now,
        }
    }

    /// Returns whether it has changed.
    pub(super) fn set_holder(&mut self, holder: Option<String>, now: Instant) -> bool {
        let has_changed = self.holder != holder;
        if has_changed {
            *self = Self {
                holder,
                seen: self.seen.take(),
                ..Self::new(self.timings, now)
            };
        }
        has_changed
    }

    pub(super) fn term_end(&self) -> Option<Instant> {
        self.term_end
    }

    /// Who keeps the replicas from working, if anyone does.
    pub(super) fn other_holder(&self) -> Option<&str> {
        let holder = self.seen.as_ref().map(|seen| seen.claim.holder.as_str());
        holder.filter(|holder| {
            !holder.is_empty() && self.holder.as_ref().is_some_and(|own| own != holder)
        })
    }

    pub(super) fn due(&self) -> Option<Instant> {
        self.holder.as_ref().map(|_| self.due)
    }

    pub(super) fn call(&self) -> Operation {
        let Some(holder) = self.holder.clone().filter(|_| self.should_write) else {
            return Operation::Read;
        };
        // Other replicas may have longer terms than this one.
        let joint = self
            .seen
            .as_ref()
            .filter(|seen| seen.claim.holder == holder);
        let duration = joint
            .map(|seen| seen.claim.duration)
            .unwrap_or_default()
            .max(self.timings.lease_duration);
        Operation::Write(
            self.version.clone(),
            Content::Election(Claim {
                holder,
                duration,
                stamp: String::new(),
            }),
        )
    }

    /// The write that releases the Lease, unless it has changed since the last answer.
    pub(super) fn release(&self) -> Option<Operation> {
        let seen = self
            .seen
            .as_ref()
            .filter(|seen| Some(&seen.claim.holder) == self.holder.as_ref())?;
        let released = Claim {
            holder: String::new(),
            ..seen.claim.clone()
        };
        Some(Operation::Write(
            Some(self.version.clone()?),
            Content::Election(released),
        ))
    }

    /// An answer is outdated if its call was sent before the holder last changed.
    pub(super) fn answered(
        &mut self,
        answer: &Answer,
        is_outdated: bool,
        sent: Instant,
        now: Instant,
    ) {
        (self.should_write, self.due) = (false, now + self.timings.pause_after_failure());
        match answer {
            _ if is_outdated => self.due = now,
            Answer::Written(stored) => {
                self.note(Some(stored), sent, now);
                self.has_renewed = true;
                self.extend(sent, sent);
            }
            Answer::Read(stored) => {
                let previous = self.note(stored.as_ref(), sent, now);
                self.judge(previous, sent, now);
            }
            Answer::Conflict if self.has_renewed => self.due = now,
            Answer::Conflict | Answer::Failed | Answer::Deleted => {}
        }
    }

    /// If the claim has changed, returns when the earlier one was last asked for.
    fn note(&mut self, stored: Option<&Stored>, sent: Instant, now: Instant) -> Option<Instant> {
        self.version = stored.map(|stored| stored.version.clone());
        // A deleted Lease changes nothing: its holder goes on until it notices.
        let Content::Election(claim) = &stored?.content else {
            return None;
        };
        if let Some(seen) = self.seen.as_mut().filter(|seen| seen.claim == *claim) {
            seen.asked = sent;
            return None;
        }
        let seen = Seen {
            claim: claim.clone(),
            since: now,
            asked: sent,
        };
        self.seen.replace(seen).map(|earlier| earlier.asked)
    }

    fn judge(&mut self, previous: Option<Instant>, sent: Instant, now: Instant) {
        let is_joint = self.seen.as_ref().is_some_and(|seen| {
            Some(&seen.claim.holder) == self.holder.as_ref()
                && seen.claim.duration >= self.timings.lease_duration
        });
        if self.other_holder().is_some() {
            (self.term_end, self.has_renewed) = (None, false);
            if self
                .seen
                .as_ref()
                .is_some_and(|seen| now < seen.since + seen.claim.duration)
            {
                return;
            }
        }
        // After a pause, the previous read is too old to give a term that lasts until the next.
        let is_recent = |asked: &Instant| now < *asked + 2 * self.timings.round;
        match previous.filter(|asked| is_joint && self.has_renewed && is_recent(asked)) {
            Some(asked) => self.extend(asked, sent),
            None => (self.should_write, self.due) = (true, now),
        }
    }

    fn extend(&mut self, from: Instant, round_began: Instant) {
        self.term_end = self.term_end.max(Some(from + self.timings.renew_deadline));
        self.due = round_began + self.timings.round;
    }
}
