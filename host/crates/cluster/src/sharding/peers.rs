//! What a replica knows of the others' Leases, and when it takes one over.
//!
//! The times in a Lease are never compared with ours. A Lease expires when this replica has seen it
//! unchanged for long enough, and the takeover is conditional on that version.

use std::{collections::BTreeMap, sync::Arc};

use tokio::time::Instant;

use super::{
    calls::{Content, Operation, Stored},
    plan::Reports,
    table::{Member, Report},
};

#[derive(Default)]
pub(super) struct Peers {
    known: BTreeMap<String, Peer>,
    /// Whether a report has changed since the last plan.
    pub(super) has_news: bool,
}

struct Peer {
    version: String,
    report: Arc<Report>,
    renewals: u64,
    since: Instant,
}

impl Peers {
    pub(super) fn observe(&mut self, name: &str, stored: Option<&Stored>, now: Instant) {
        let Some(Stored {
            version,
            content: Content::Replica { report, renewals },
        }) = stored
        else {
            self.known.remove(name);
            return;
        };
        let earlier = self.known.get(name);
        // A watch may lag behind what a call has shown.
        if earlier
            .is_some_and(|peer| peer.version == *version || (peer.report.gone && !report.gone))
        {
            return;
        }
        self.has_news |= earlier.is_none_or(|peer| peer.report != *report);
        let peer = Peer {
            version: version.clone(),
            report: report.clone(),
            renewals: *renewals,
            since: now,
        };
        self.known.insert(name.into(), peer);
    }

    pub(super) fn forget(&mut self, name: &str) {
        self.known.remove(name);
    }

    pub(super) fn retain(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.known.retain(|name, _| is_kept(name));
    }

    pub(super) fn knows(&self, name: &str) -> bool {
        self.known.contains_key(name)
    }

    pub(super) fn is_gone(&self, name: &str) -> bool {
        self.known.get(name).is_some_and(|peer| peer.report.gone)
    }

    pub(super) fn reports(&self) -> Reports {
        self.known
            .iter()
            .map(|(name, peer)| (name.clone(), peer.report.clone()))
            .collect()
    }

    /// When each Lease expires. Time counts only from `reachable_since`, or after an outage of the
    /// API server the first replica to come back would take over all the others.
    pub(super) fn expiries(
        &self,
        reachable_since: Instant,
    ) -> impl Iterator<Item = (&String, Instant)> {
        let alive = self.known.iter().filter(|(_, peer)| !peer.report.gone);
        alive
            .map(move |(name, peer)| (name, peer.since.max(reachable_since) + peer.report.expiry()))
    }

    pub(super) fn take_over(&self, name: &str) -> Option<Operation> {
        let peer = self.known.get(name)?;
        let report = Arc::new(Report {
            gone: true,
            ..Report::clone(&peer.report)
        });
        Some(Operation::Write(
            Some(peer.version.clone()),
            Content::Replica {
                report,
                renewals: peer.renewals,
            },
        ))
    }

    /// The deletions of the Leases of replicas that are gone.
    pub(super) fn deletions(&self) -> impl Iterator<Item = (&String, Operation)> {
        let gone = self.known.iter().filter(|(_, peer)| peer.report.gone);
        gone.map(|(name, peer)| (name, Operation::Delete(peer.version.clone())))
    }
}

/// Stands in for a member's deleted or damaged Lease. The member may not have noticed yet, so this
/// must expire like any other.
pub(super) fn stand_in(member: &Member, version: Option<String>) -> Operation {
    let report = Arc::new(Report {
        expiry_ms: member.expiry_ms,
        ..Report::default()
    });
    Operation::Write(
        version,
        Content::Replica {
            report,
            renewals: 0,
        },
    )
}
