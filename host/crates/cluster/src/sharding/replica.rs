//! One replica's decisions, free of I/O and of clocks.
//!
//! After each event the caller brings its shards in line with [`Replica::duties`], and only then
//! asks for [`Replica::calls`]. So a report never claims a release that has not happened.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    calls::{Answer, Content, LeaseName, Operation, Stored, Timings},
    heartbeat::Heartbeat,
    joint_claim::JointClaim,
    peers::{self, Peers},
    plan::plan,
    table::{Member, Offer, Report, ShardSet, Table, Unready},
};

/// The oldest members watch every replica's Lease. The others read only the leader's.
const OBSERVERS: usize = 3;
/// Reports that come closer together share a write of the table.
const SHORTEST_PLAN_INTERVAL: Duration = Duration::from_millis(20);
/// How many missing Leases an observer asks for in one round.
const MAX_POLLS: usize = 16;
/// Starts the name under which the replicas hold the election's Lease.
const JOINT_HOLDER: &str = "sharding_";

/// What only the replica's own process knows.
#[derive(Clone, Default)]
pub(super) struct Local {
    pub(super) offer: Arc<Offer>,
    pub(super) unready: BTreeMap<String, Unready>,
    pub(super) draining: ShardSet,
    /// Whether caches that readiness waits for are being filled.
    pub(super) is_starting: bool,
}

pub(super) struct Duties<'a> {
    pub(super) table: &'a Arc<Table>,
    pub(super) member: &'a Arc<Member>,
    pub(super) leads: bool,
    /// `None` while it may not write.
    pub(super) term_end: Option<Instant>,
}

pub(super) struct Replica {
    timings: Timings,
    identity: String,
    /// Starts the names of this process's Leases.
    prefix: String,
    names_used: u64,
    heartbeat: Heartbeat,
    claim: JointClaim,
    peers: Peers,
    /// `None` if the table is missing or damaged, or has not been read.
    table: Option<Arc<Table>>,
    table_version: Option<String>,
    must_read_table: bool,
    table_not_before: Instant,
    /// Its position in the table.
    position: Option<usize>,
    /// Counts the changes of membership, since answers from before one give no term.
    joinings: u64,
    /// When each call in flight was sent, and `joinings` at that time.
    in_flight: BTreeMap<LeaseName, (Instant, u64)>,
    follow_ups: Vec<(LeaseName, Operation)>,
    next_poll: Instant,
    peers_not_before: Instant,
    /// Whoever takes over the leader's Lease observes for a while, in case all observers have died.
    observes_until: Instant,
    leaving: Option<Leaving>,
    wake: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Leaving {
    /// The release of the election's Lease needs a version from before the table is emptied.
    ReadsElection,
    Reports,
}

impl Replica {
    /// `prefix` must be unique to this process.
    pub(super) fn new(timings: Timings, identity: &str, prefix: &str, now: Instant) -> Self {
        Self {
            timings,
            identity: identity.into(),
            prefix: prefix.into(),
            names_used: 1,
            heartbeat: Heartbeat::new(format!("{prefix}-1"), timings, now),
            claim: JointClaim::new(timings, now),
            peers: Peers::default(),
            table: None,
            table_version: None,
            must_read_table: true,
            table_not_before: now,
            position: None,
            joinings: 0,
            in_flight: BTreeMap::new(),
            follow_ups: Vec::new(),
            next_poll: now,
            peers_not_before: now,
            observes_until: now,
            leaving: None,
            wake: None,
        }
    }

    pub(super) fn table(&self) -> Option<&Arc<Table>> {
        self.table.as_ref()
    }

    pub(super) fn other_holder(&self) -> Option<&str> {
        self.claim.other_holder()
    }

    /// `None` while it is not a member.
    pub(super) fn duties(&self, now: Instant) -> Option<Duties<'_>> {
        let (table, position) = self
            .table
            .as_ref()
            .zip(self.position)
            .filter(|_| self.leaving.is_none())?;
        let ends = self.heartbeat.term(now).zip(self.claim.term_end());
        Some(Duties {
            table,
            member: &table.members[position],
            leads: position == 0,
            term_end: ends
                .map(|((_, own), joint)| own.min(joint))
                .filter(|end| now < *end),
        })
    }

    /// Whether the caller should watch all replicas' Leases.
    pub(super) fn observes(&self, now: Instant) -> bool {
        self.position.is_none_or(|position| position < OBSERVERS) || now < self.observes_until
    }

    /// When [`Self::calls`] must be asked again, if no event comes first.
    pub(super) fn wake(&self) -> Option<Instant> {
        self.wake
    }

    /// Begins to leave for good. No sync may be in flight.
    pub(super) fn leave(&mut self) {
        self.leaving = Some(Leaving::ReadsElection);
    }

    /// Whether it has left, and has done what it can for its successors.
    pub(super) fn has_left(&self) -> bool {
        self.leaving.is_some()
            && self.heartbeat.is_lost
            && self.in_flight.is_empty()
            && self.wake.is_none()
    }

    /// A watch has shown this state of a replica's Lease.
    pub(super) fn observed(&mut self, name: &str, stored: Option<&Stored>, now: Instant) {
        self.peers.observe(name, stored, now);
    }

    /// A watch has shown this version of the table. Nothing else is taken from that watch.
    pub(super) fn table_changed(&mut self, version: Option<&str>) {
        self.must_read_table |= version != self.table_version.as_deref();
    }

    pub(super) fn answered(&mut self, lease: &LeaseName, answer: Answer, now: Instant) {
        let Some((sent, joinings)) = self.in_flight.remove(lease) else {
            return;
        };
        match lease {
            LeaseName::Election => {
                self.claim
                    .answered(&answer, joinings != self.joinings, sent, now)
            }
            LeaseName::Table => self.table_answered(answer, now),
            LeaseName::Replica(name) if *name == self.heartbeat.name && !self.heartbeat.is_lost => {
                self.heartbeat.answered(&answer, sent, now);
                if let Answer::Written(stored) | Answer::Read(Some(stored)) = &answer {
                    self.peers.observe(name, Some(stored), now);
                }
                if self.heartbeat.is_lost && self.leaving.is_none() {
                    self.heartbeat = Heartbeat::new(self.new_name(), self.timings, now);
                    self.must_read_table = true;
                    self.find_position(now);
                }
            }
            LeaseName::Replica(name) => self.peer_answered(name, answer, now),
        }
    }

    fn new_name(&mut self) -> String {
        self.names_used += 1;
        format!("{}-{}", self.prefix, self.names_used)
    }

    fn table_answered(&mut self, answer: Answer, now: Instant) {
        let stored = match answer {
            Answer::Read(stored) => stored,
            Answer::Written(stored) => {
                self.table_not_before = now + SHORTEST_PLAN_INTERVAL;
                if matches!(&stored.content, Content::Table(table) if table.members.is_empty()) {
                    self.follow_ups.extend(
                        self.claim
                            .release()
                            .map(|release| (LeaseName::Election, release)),
                    );
                }
                Some(stored)
            }
            Answer::Conflict | Answer::Deleted => return self.must_read_table = true,
            Answer::Failed => {
                self.table_not_before = now + self.timings.pause_after_failure();
                return self.must_read_table = true;
            }
        };
        let (version, content) = stored
            .map(|stored| (stored.version, stored.content))
            .unzip();
        self.table_version = version;
        self.table = match content {
            Some(Content::Table(table)) => Some(table),
            _ => None,
        };
        self.peers.has_news = true;
        self.find_position(now);
    }

    fn find_position(&mut self, now: Instant) {
        let position = self
            .members()
            .iter()
            .position(|member| member.lease == self.heartbeat.name);
        let holder = self.table.as_ref().filter(|_| position.is_some());
        // A table that replaces a deleted one has another name, so it waits for the old one's terms.
        let holder = holder.map(|table| format!("{JOINT_HOLDER}{}", table.id));
        self.position = position;
        self.joinings += u64::from(self.claim.set_holder(holder, now));
    }

    fn members(&self) -> &[Arc<Member>] {
        self.table.as_ref().map_or(&[], |table| &table.members)
    }

    fn peer_answered(&mut self, name: &str, answer: Answer, now: Instant) {
        let lease = LeaseName::Replica(name.into());
        match answer {
            Answer::Read(stored) => {
                self.peers.observe(name, stored.as_ref(), now);
                let member = self.members().iter().find(|member| member.lease == name);
                if let Some(member) = member.filter(|_| !self.peers.knows(name)) {
                    let stand_in = peers::stand_in(member, stored.map(|stored| stored.version));
                    self.follow_ups.push((lease, stand_in));
                }
            }
            Answer::Written(stored) => {
                self.peers.observe(name, Some(&stored), now);
                if self.peers.is_gone(name)
                    && self
                        .members()
                        .first()
                        .is_some_and(|leader| leader.lease == name)
                {
                    self.observes_until = now + 2 * self.timings.lease_duration;
                }
            }
            Answer::Deleted => self.peers.forget(name),
            Answer::Conflict => {
                self.peers.forget(name);
                self.follow_ups.push((lease, Operation::Read));
            }
            Answer::Failed => self.peers_not_before = now + self.timings.pause_after_failure(),
        }
    }

    /// The calls to make now. Each Lease has at most one in flight.
    pub(super) fn calls(&mut self, local: &Local, now: Instant) -> Vec<(LeaseName, Operation)> {
        let mut calls = Calls {
            list: Vec::new(),
            now,
            wake: None,
        };
        for (lease, operation) in std::mem::take(&mut self.follow_ups) {
            self.send(&mut calls, lease, operation);
        }
        self.call_for_election(&mut calls);
        let (own, report) = (
            LeaseName::Replica(self.heartbeat.name.clone()),
            self.report(local),
        );
        if self.is_due(
            &mut calls,
            &own,
            self.heartbeat
                .due(&report)
                .filter(|_| !self.heartbeat.is_lost),
        ) {
            self.send(&mut calls, own, self.heartbeat.call(report));
        }
        self.call_for_table(&mut calls);
        self.call_for_peers(&mut calls);
        self.wake = calls.wake;
        calls.list
    }

    fn is_due(&self, calls: &mut Calls, lease: &LeaseName, time: Option<Instant>) -> bool {
        !self.in_flight.contains_key(lease) && time.is_some_and(|time| calls.has_come(time))
    }

    fn send(&mut self, calls: &mut Calls, lease: LeaseName, operation: Operation) {
        if !self.in_flight.contains_key(&lease) {
            self.in_flight
                .insert(lease.clone(), (calls.now, self.joinings));
            calls.list.push((lease, operation));
        }
    }

    fn report(&self, local: &Local) -> Report {
        let entry = self
            .table
            .as_ref()
            .zip(self.position)
            .map(|(table, position)| (table, &table.members[position]));
        Report {
            identity: self.identity.clone(),
            expiry_ms: self.timings.expiry().as_millis() as u64,
            seen: entry.map(|(table, member)| (table.id.clone(), member.changed)),
            offer: entry
                .is_none_or(|(_, member)| member.offer != local.offer)
                .then(|| local.offer.clone()),
            unready: local.unready.clone(),
            draining: local.draining.clone(),
            gone: self.leaving.is_some(),
        }
    }

    fn call_for_election(&mut self, calls: &mut Calls) {
        let lease = LeaseName::Election;
        match self.leaving {
            None if self.is_due(calls, &lease, self.claim.due()) => {
                self.send(calls, lease, self.claim.call())
            }
            Some(Leaving::ReadsElection) if !self.in_flight.contains_key(&lease) => {
                self.leaving = Some(Leaving::Reports);
                self.send(calls, lease, Operation::Read);
            }
            _ => {}
        }
    }

    /// The leader plans. So does any replica that knows the leader to be gone.
    fn plans(&self) -> bool {
        self.position == Some(0)
            || self
                .members()
                .first()
                .is_none_or(|leader| self.peers.is_gone(&leader.lease))
    }

    fn call_for_table(&mut self, calls: &mut Calls) {
        let lease = LeaseName::Table;
        let may_write = self.peers.has_news
            && self.plans()
            && (self.leaving.is_none() || !self.in_flight.contains_key(&LeaseName::Election));
        if !self.is_due(
            calls,
            &lease,
            (self.must_read_table || may_write).then_some(self.table_not_before),
        ) {
            return;
        }
        if std::mem::take(&mut self.must_read_table) {
            return self.send(calls, lease, Operation::Read);
        }
        self.peers.has_news = false;
        let old = self.table.clone().unwrap_or_else(|| {
            Arc::new(Table {
                id: self.new_name(),
                ..Table::default()
            })
        });
        if let Some(table) = plan(&old, &self.peers.reports()) {
            let write =
                Operation::Write(self.table_version.clone(), Content::Table(Arc::new(table)));
            self.send(calls, lease, write);
        }
    }

    fn call_for_peers(&mut self, calls: &mut Calls) {
        let mut wanted = Vec::new();
        let is_member = |name: &str| self.members().iter().any(|member| member.lease == name);
        if self.table.is_some() && self.plans() && calls.now >= self.peers_not_before {
            let deletions = self.peers.deletions().filter(|(name, _)| !is_member(name));
            wanted.extend(deletions.map(|(name, deletion)| (name.clone(), deletion)));
        }
        if self.leaving.is_none() {
            wanted.extend(self.polls(calls));
            wanted.extend(self.takeovers(calls));
        }
        for (name, operation) in wanted {
            self.send(calls, LeaseName::Replica(name), operation);
        }
    }

    fn polls(&mut self, calls: &mut Calls) -> Vec<(String, Operation)> {
        if !calls.has_come(self.next_poll) {
            return Vec::new();
        }
        self.next_poll = calls.now + self.timings.round;
        calls.has_come(self.next_poll);
        let names = self.members().iter().map(|member| &member.lease);
        let polled: Vec<_> = match self.position {
            Some(_) if !self.observes(calls.now) => names.take(1).cloned().collect(),
            // A watch says nothing of a Lease that is missing. A few a round, since the watch may
            // only have begun.
            _ => names
                .filter(|name| !self.peers.knows(name))
                .take(MAX_POLLS)
                .cloned()
                .collect(),
        };
        if !self.observes(calls.now) {
            self.peers
                .retain(|name| polled.iter().any(|polled| polled == name));
        }
        let others = polled
            .into_iter()
            .filter(|name| *name != self.heartbeat.name);
        others.map(|name| (name, Operation::Read)).collect()
    }

    fn takeovers(&self, calls: &mut Calls) -> Vec<(String, Operation)> {
        let Some((reachable_since, _)) = self.heartbeat.term(calls.now) else {
            return Vec::new();
        };
        let expired = self
            .peers
            .expiries(reachable_since)
            .filter(|(name, expiry)| {
                calls.has_come(self.peers_not_before.max(*expiry)) && **name != self.heartbeat.name
            });
        expired
            .filter_map(|(name, _)| Some((name.clone(), self.peers.take_over(name)?)))
            .collect()
    }
}

struct Calls {
    list: Vec<(LeaseName, Operation)>,
    now: Instant,
    wake: Option<Instant>,
}

impl Calls {
    /// If `time` is still ahead, the replica wakes then.
    fn has_come(&mut self, time: Instant) -> bool {
        if time > self.now {
            self.wake = Some(self.wake.map_or(time, |wake| wake.min(time)));
        }
        time <= self.now
    }
}
