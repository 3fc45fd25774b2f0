//! The calls that a replica's state machine asks for, and their answers. Every write is conditional.

use std::{sync::Arc, time::Duration};

use super::table::{Report, Table};
use crate::ElectionOptions;

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) enum LeaseName {
    /// The Lease of `--leader-elect`, which the replicas hold together.
    Election,
    Table,
    Replica(String),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Content {
    Election(Claim),
    Table(Arc<Table>),
    Replica {
        report: Arc<Report>,
        /// Counts the replica's writes, so that it notices a restore of etcd.
        renewals: u64,
    },
    Damaged,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Claim {
    /// Empty if it was released.
    pub(super) holder: String,
    pub(super) duration: Duration,
    /// Differs after each renewal. A write leaves it empty.
    pub(super) stamp: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Stored {
    pub(super) version: String,
    pub(super) content: Content,
}

#[derive(Clone, Debug)]
pub(super) enum Operation {
    Read,
    /// Replaces the Lease at this version. Without one, creates the Lease.
    Write(Option<String>, Content),
    Delete(String),
}

#[derive(Clone, Debug)]
pub(super) enum Answer {
    Read(Option<Stored>),
    Written(Stored),
    Deleted,
    Conflict,
    /// A write may have been applied all the same.
    Failed,
}

#[derive(Clone, Copy)]
pub(super) struct Timings {
    pub(super) lease_duration: Duration,
    pub(super) renew_deadline: Duration,
    /// The time between renewals.
    pub(super) round: Duration,
}

impl Timings {
    pub(super) fn of(options: &ElectionOptions) -> Self {
        Self {
            lease_duration: Duration::from_secs(options.lease_duration.as_secs()),
            renew_deadline: options.renew_deadline,
            // A term may rest on what was read two rounds ago.
            round: options.retry_period.min(options.renew_deadline / 4),
        }
    }

    /// A little less than the lease duration, so that the hand-over too ends within that.
    pub(super) fn expiry(&self) -> Duration {
        self.lease_duration - (self.lease_duration - self.renew_deadline) / 5
    }

    pub(super) fn pause_after_failure(&self) -> Duration {
        self.round / 4
    }
}
