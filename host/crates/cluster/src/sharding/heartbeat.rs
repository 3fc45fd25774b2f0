//! A replica's own Lease. Each renewal is conditional, so none can follow a takeover.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    calls::{Answer, Content, Operation, Stored, Timings},
    table::Report,
};

/// Changes of the report that come closer together share a write.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(20);

pub(super) struct Heartbeat {
    pub(super) name: String,
    timings: Timings,
    /// The version and the report that are stored, as far as is known.
    stored: Option<(String, Arc<Report>)>,
    renewals: u64,
    must_read: bool,
    not_before: Instant,
    next_renewal: Instant,
    /// The start and the end of the latest period without a lapse.
    term: Option<(Instant, Instant)>,
    /// The Lease was taken over, deleted or restored from a backup.
    pub(super) is_lost: bool,
}

impl Heartbeat {
    pub(super) fn new(name: String, timings: Timings, now: Instant) -> Self {
        Self {
            name,
            timings,
            stored: None,
            renewals: 0,
            must_read: false,
            not_before: now,
            next_renewal: now,
            term: None,
            is_lost: false,
        }
    }

    /// Since when, and until when, no other replica can have taken the Lease over.
    pub(super) fn term(&self, now: Instant) -> Option<(Instant, Instant)> {
        self.term.filter(|(_, end)| now < *end)
    }

    pub(super) fn has_left(&self) -> bool {
        self.stored.as_ref().is_some_and(|(_, report)| report.gone)
    }

    /// When the next call is due.
    pub(super) fn due(&self, report: &Report) -> Option<Instant> {
        match &self.stored {
            _ if self.has_left() => None,
            Some((_, stored)) if **stored == *report && !self.must_read => {
                Some(self.next_renewal.max(self.not_before))
            }
            _ => Some(self.not_before),
        }
    }

    pub(super) fn call(&self, report: Report) -> Operation {
        if self.must_read {
            return Operation::Read;
        }
        let content = Content::Replica {
            report: Arc::new(report),
            renewals: self.renewals + 1,
        };
        Operation::Write(
            self.stored.as_ref().map(|(version, _)| version.clone()),
            content,
        )
    }

    pub(super) fn answered(&mut self, answer: &Answer, sent: Instant, now: Instant) {
        match answer {
            Answer::Written(stored) => {
                self.adopt(stored);
                let since = self.term(now).map_or(now, |(since, _)| since);
                // From the sending, which is before any other replica can have seen the write.
                self.term = Some((since, sent + self.timings.renew_deadline));
                (self.not_before, self.next_renewal) =
                    (sent + SHORTEST_INTERVAL, sent + self.timings.round);
            }
            Answer::Read(Some(stored)) => self.adopt(stored),
            Answer::Read(None) | Answer::Deleted => self.is_lost = true,
            Answer::Conflict => self.must_read = true,
            Answer::Failed => {
                (self.must_read, self.not_before) = (true, now + self.timings.pause_after_failure())
            }
        }
    }

    fn adopt(&mut self, stored: &Stored) {
        match &stored.content {
            Content::Replica { report, renewals } if *renewals >= self.renewals.max(1) => {
                self.stored = Some((stored.version.clone(), report.clone()));
                (self.renewals, self.must_read, self.is_lost) = (*renewals, false, report.gone);
            }
            _ => self.is_lost = true,
        }
    }
}
