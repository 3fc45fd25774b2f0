//! The simulated processes and network. It fails as soon as two processes may write for one key.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use tokio::time::Instant;

use super::{seconds, server::Server};
use crate::{
    ElectionOptions,
    sharding::{
        calls::{Answer, Claim, Content, LeaseName, Operation, Stored, Timings},
        replica::{Local, Replica},
        table::{Member, Offer, Table, Unready, each},
    },
};

/// The most by which a process's clock runs fast or slow.
const DRIFT: f64 = 0.05;
const CALL_TIMEOUT: Duration = seconds(3);

pub(super) enum Fault {
    Crash,
    Stop,
    Pause(Duration),
    Partition(Duration),
    /// Calls are applied, but time out.
    LoseAnswers(Duration),
    FreezeWatches(Duration),
}

enum Event {
    Wake,
    Arrives(LeaseName, Operation),
    Answer(LeaseName, Answer),
    /// A watch delivers the Lease's state of that moment.
    Changed(LeaseName, Option<Stored>),
}

/// A component, its number of shards, and one of those.
type Shard = (Arc<str>, u32, u32);

struct Process {
    replica: Replica,
    clock_rate: f64,
    is_alive: bool,
    is_stopping: bool,
    paused_until: Duration,
    cut_off_until: Duration,
    deaf_until: Duration,
    /// Watch events arrive in order, and none before this.
    next_watch_event: Duration,
    observes: bool,
    next_wake: Option<Duration>,
    /// By the true time.
    term_end: Duration,
    /// The entry that its shards follow, and whether it had a term then.
    applied: Option<(Arc<Member>, bool)>,
    /// Each with the time at which its last sync ends, once it is draining.
    held: BTreeMap<Shard, Option<Duration>>,
    draining: usize,
    /// When the caches of each component are synced.
    caches: BTreeMap<String, Duration>,
    last_synced: Duration,
}

pub(super) struct World {
    pub(super) offer: Arc<Offer>,
    pub(super) wanted_replicas: usize,
    /// How often a replica has got a shard.
    pub(super) openings: usize,
    pub(super) takeovers: usize,
    /// Calls and watch events.
    pub(super) messages: usize,
    seed: u64,
    rng: Rng,
    origin: Instant,
    now: Duration,
    events: BTreeMap<(Duration, u64), (usize, Event)>,
    scheduled: u64,
    server: Server,
    processes: Vec<Process>,
    /// The process that last got each shard.
    holders: BTreeMap<Arc<str>, BTreeMap<(u32, u32), usize>>,
    plain_host: Option<PlainHost>,
    plain_term_end: Duration,
}

/// A host with `--leader-elect` alone. It acts at once on every change, which is the worst case.
#[derive(Default)]
struct PlainHost {
    seen: Option<(Claim, Duration)>,
    renewed: Duration,
}

impl World {
    pub(super) fn new(seed: u64, offer: Offer) -> Self {
        Self {
            offer: Arc::new(offer),
            wanted_replicas: 0,
            openings: 0,
            takeovers: 0,
            messages: 0,
            seed,
            rng: Rng::with_seed(seed),
            origin: Instant::now(),
            now: Duration::ZERO,
            events: BTreeMap::new(),
            scheduled: 0,
            server: Server::default(),
            processes: Vec::new(),
            holders: BTreeMap::new(),
            plain_host: None,
            plain_term_end: Duration::ZERO,
        }
    }

    fn running(&self) -> Vec<usize> {
        let is_running =
            |id: &usize| self.processes[*id].is_alive && !self.processes[*id].is_stopping;
        (0..self.processes.len()).filter(is_running).collect()
    }

    pub(super) fn replicas(&self) -> usize {
        self.running().len()
    }

    pub(super) fn replica_leases(&self) -> usize {
        self.server
            .leases
            .keys()
            .filter(|name| matches!(name, LeaseName::Replica(_)))
            .count()
    }

    pub(super) fn table(&self) -> Arc<Table> {
        match self.server.leases.get(&LeaseName::Table) {
            Some(Stored {
                content: Content::Table(table),
                ..
            }) => table.clone(),
            _ => Arc::default(),
        }
    }

    pub(super) fn start_replica(&mut self) {
        let (id, clock_rate) = (
            self.processes.len(),
            1.0 + DRIFT * (2.0 * self.rng.f64() - 1.0),
        );
        let timings = Timings::of(&ElectionOptions::new("davit", "default", "any"));
        let now = self.origin + self.now.mul_f64(clock_rate);
        self.processes.push(Process {
            replica: Replica::new(
                timings,
                &id.to_string(),
                &format!("{:016x}", self.rng.u64(..)),
                now,
            ),
            clock_rate,
            is_alive: true,
            is_stopping: false,
            paused_until: Duration::ZERO,
            cut_off_until: Duration::ZERO,
            deaf_until: Duration::ZERO,
            next_watch_event: Duration::ZERO,
            observes: false,
            next_wake: None,
            term_end: Duration::ZERO,
            applied: None,
            held: BTreeMap::new(),
            draining: 0,
            caches: BTreeMap::new(),
            last_synced: Duration::ZERO,
        });
        self.schedule(self.now, id, Event::Wake);
    }

    pub(super) fn inject(&mut self, fault: Fault) {
        // The oldest replicas have the most to do, so they get more than their share.
        let running = self.running();
        let among = if self.rng.bool() { 3 } else { running.len() };
        let Some(&id) = self.rng.choice(&running[..among.min(running.len())]) else {
            return;
        };
        let (process, now) = (&mut self.processes[id], self.now);
        match fault {
            Fault::Crash => process.is_alive = false,
            Fault::Stop => (process.is_stopping, process.applied) = (true, None),
            Fault::Pause(length) => process.paused_until = now + length,
            Fault::Partition(length) => process.cut_off_until = now + length,
            Fault::LoseAnswers(length) => process.deaf_until = now + length,
            Fault::FreezeWatches(length) => {
                process.next_watch_event = process.next_watch_event.max(now + length)
            }
        }
        self.schedule(now, id, Event::Wake);
    }

    pub(super) fn crash_member(&mut self, position: usize) {
        let id: usize = self.table().members[position].identity.parse().unwrap();
        self.processes[id].is_alive = false;
    }

    pub(super) fn cut_off_all(&mut self, length: Duration) {
        for process in &mut self.processes {
            process.cut_off_until = self.now + length;
        }
    }

    /// Spares the election's Lease, whose deletion lets a new host lead at once, with or without sharding.
    pub(super) fn delete_a_lease(&mut self) {
        let names: Vec<_> = self
            .server
            .leases
            .keys()
            .filter(|name| **name != LeaseName::Election)
            .cloned()
            .collect();
        if let Some(name) = self.rng.choice(names) {
            self.server.leases.remove(&name);
            self.announce(&name);
        }
    }

    pub(super) fn has_plain_host(&self) -> bool {
        self.plain_host.is_some()
    }

    pub(super) fn plain_host_leads(&self) -> bool {
        self.now < self.plain_term_end
    }

    /// Starts the host, or cuts it off for good.
    pub(super) fn toggle_plain_host(&mut self) {
        self.plain_host = self.plain_host.is_none().then(PlainHost::default);
    }

    pub(super) fn run_for(&mut self, length: Duration) {
        let end = self.now + length;
        while self.now < end {
            let step = end.min(self.now + Duration::from_millis(250));
            while let Some(next) = self
                .events
                .first_entry()
                .filter(|next| next.key().0 <= step)
            {
                let ((time, _), (id, event)) = next.remove_entry();
                self.now = time;
                self.handle(id, event);
                self.run_plain_host();
            }
            self.now = step;
            self.run_plain_host();
        }
    }

    pub(super) fn unheld_shards(&self) -> usize {
        let working = self
            .processes
            .iter()
            .filter(|process| process.is_alive && self.now < process.term_end);
        let held =
            working.flat_map(|process| process.held.iter().filter(|(_, ends)| ends.is_none()));
        let held = held.filter(|((name, total, _), _)| self.offer.get(&**name) == Some(total));
        self.offer.values().sum::<u32>() as usize - held.count()
    }

    /// Runs until every shard is held, all is balanced and nothing moves.
    pub(super) fn settle(&mut self) {
        for _ in 0..60 {
            let before = self.table();
            self.run_for(seconds(3));
            if self.table() == before && self.unheld_shards() == 0 && self.is_balanced(&before) {
                return;
            }
        }
        panic!(
            "seed {}: {} shards are not held by {:#?}",
            self.seed,
            self.unheld_shards(),
            self.table()
        );
    }

    fn is_balanced(&self, table: &Table) -> bool {
        let is_even = |count: &dyn Fn(&Member) -> usize| {
            let counts = table.members.iter().map(|member| count(member));
            counts.clone().max() <= counts.min().map(|least| least + 1)
        };
        table.members.len() == self.replicas()
            && self.replica_leases() == self.replicas()
            && table
                .members
                .iter()
                .all(|member| member.awaits.is_empty() && member.gives_up.is_empty())
            && is_even(&|member| each(&member.owns).count())
            && self
                .offer
                .keys()
                .all(|name| is_even(&|member| member.owns.get(name).map_or(0, BTreeSet::len)))
    }

    fn schedule(&mut self, time: Duration, id: usize, event: Event) {
        self.scheduled += 1;
        self.events.insert((time, self.scheduled), (id, event));
    }

    fn soon(&mut self) -> Duration {
        self.now + Duration::from_micros(self.rng.u64(500..20_000))
    }

    fn handle(&mut self, id: usize, event: Event) {
        let process = &mut self.processes[id];
        let now = self.origin + self.now.mul_f64(process.clock_rate);
        match event {
            Event::Arrives(name, operation) => return self.serve(id, name, operation),
            _ if !process.is_alive => return,
            event if self.now < process.paused_until => {
                let time = process.paused_until;
                return self.schedule(time, id, event);
            }
            Event::Wake => drop(process.next_wake.take_if(|wake| *wake <= self.now)),
            Event::Answer(name, answer) => process.replica.answered(&name, answer, now),
            Event::Changed(LeaseName::Replica(name), stored) => {
                process.replica.observed(&name, stored.as_ref(), now)
            }
            Event::Changed(_, stored) => process
                .replica
                .table_changed(stored.as_ref().map(|stored| &*stored.version)),
        }
        self.act(id, now);
    }

    fn serve(&mut self, id: usize, name: LeaseName, operation: Operation) {
        self.messages += 1;
        let process = &self.processes[id];
        let (is_cut_off, is_deaf) = (
            self.now < process.cut_off_until,
            self.now < process.deaf_until,
        );
        let answer = if is_cut_off {
            Answer::Failed
        } else {
            self.server.call(&name, operation)
        };
        if let Answer::Written(Stored {
            content: Content::Replica { report, .. },
            ..
        }) = &answer
        {
            self.takeovers += usize::from(report.gone && report.identity != id.to_string());
        }
        if matches!(answer, Answer::Written(_) | Answer::Deleted) {
            self.announce(&name);
        }
        let (time, answer) = if is_cut_off || is_deaf {
            (self.now + CALL_TIMEOUT, Answer::Failed)
        } else {
            (self.soon(), answer)
        };
        self.schedule(time, id, Event::Answer(name, answer));
    }

    fn announce(&mut self, name: &LeaseName) {
        for id in 0..self.processes.len() {
            let process = &self.processes[id];
            if process.is_alive
                && (*name == LeaseName::Table || (process.observes && *name != LeaseName::Election))
            {
                self.deliver(id, name.clone());
            }
        }
    }

    fn deliver(&mut self, id: usize, name: LeaseName) {
        let (soon, stored) = (self.soon(), self.server.leases.get(&name).cloned());
        let process = &mut self.processes[id];
        let time = soon
            .max(process.next_watch_event)
            .max(process.cut_off_until);
        (process.next_watch_event, self.messages) = (time, self.messages + 1);
        self.schedule(time, id, Event::Changed(name, stored));
    }

    /// What the coordinator and the components of one process do after an event.
    fn act(&mut self, id: usize, now: Instant) {
        let local = self.follow_duties(id, now);
        let process = &mut self.processes[id];
        if process.is_stopping && process.held.is_empty() && process.replica.duties(now).is_some() {
            process.replica.leave();
        }
        let calls = process.replica.calls(&local, now);
        process.is_alive = !process.replica.has_left();
        let observes = process.replica.observes(now);
        let begins_to_observe = observes && !std::mem::replace(&mut process.observes, observes);
        process.observes = observes;
        let timer = process.replica.wake().map(|wake| {
            (wake - self.origin).div_f64(process.clock_rate) + Duration::from_micros(1)
        });
        let drained = process
            .held
            .values()
            .take(if process.draining > 0 { usize::MAX } else { 0 })
            .flatten();
        let others = drained
            .copied()
            .chain([process.last_synced, process.term_end]);
        let wake = others.filter(|time| *time > self.now).chain(timer).min();
        if let Some(wake) = wake.filter(|wake| process.next_wake.is_none_or(|next| *wake < next)) {
            process.next_wake = Some(wake);
            self.schedule(wake, id, Event::Wake);
        }
        for (name, operation) in calls {
            let time = self.soon();
            self.schedule(time, id, Event::Arrives(name, operation));
        }
        if begins_to_observe {
            let names: Vec<_> = self
                .server
                .leases
                .keys()
                .filter(|name| **name != LeaseName::Election)
                .cloned()
                .collect();
            names.into_iter().for_each(|name| self.deliver(id, name));
        }
    }

    fn follow_duties(&mut self, id: usize, now: Instant) -> Local {
        let process = &mut self.processes[id];
        let duties = process.replica.duties(now);
        let term_end = duties.as_ref().and_then(|duties| duties.term_end);
        if term_end.is_none() || self.now >= process.term_end {
            process.held.clear();
            process.applied.take_if(|(_, had_term)| *had_term);
        }
        process.term_end = term_end.map_or(Duration::ZERO, |end| {
            (end - self.origin).div_f64(process.clock_rate)
        });
        assert!(
            term_end.is_none() || self.now >= self.plain_term_end,
            "seed {}: a term began under a plain leader",
            self.seed
        );

        let mut gained = Vec::new();
        let is_applied = |member| matches!(&process.applied, Some((known, had_term)) if Arc::ptr_eq(known, member) && *had_term == term_end.is_some());
        if let Some(duties) = duties.filter(|duties| !is_applied(duties.member)) {
            let member = duties.member;
            let mut granted = BTreeSet::new();
            for name in member
                .owns
                .keys()
                .filter(|_| term_end.is_some() && !process.is_stopping)
            {
                let (shared, total) = (Arc::<str>::from(&**name), duties.table.totals[name]);
                granted.extend(
                    member
                        .granted(name)
                        .into_iter()
                        .map(|shard| (shared.clone(), total, shard)),
                );
            }
            for (_, ends) in process
                .held
                .iter_mut()
                .filter(|(shard, _)| !granted.contains(shard))
            {
                ends.get_or_insert_with(|| {
                    self.now + Duration::from_millis([0, 0, 10, 1500][self.rng.usize(..4)])
                });
            }
            gained.extend(
                granted
                    .into_iter()
                    .filter(|shard| !process.held.contains_key(shard)),
            );
            process
                .held
                .extend(gained.iter().map(|shard| (shard.clone(), None)));
            process.draining = usize::MAX;
            process.caches.retain(|name, _| member.caches(name));
            let synced = self.now + Duration::from_millis(self.rng.u64(..500));
            for name in member.offer.keys().filter(|name| member.caches(name)) {
                process.last_synced = process
                    .last_synced
                    .max(*process.caches.entry(name.clone()).or_insert(synced));
            }
            process.applied = Some((member.clone(), term_end.is_some()));
        }

        let mut local = Local {
            offer: if process.is_stopping {
                Arc::default()
            } else {
                self.offer.clone()
            },
            ..Local::default()
        };
        if process.draining > 0 {
            process
                .held
                .retain(|_, ends| ends.is_none_or(|ends| self.now < ends));
            for ((name, _, shard), _) in process.held.iter().filter(|(_, ends)| ends.is_some()) {
                local
                    .draining
                    .entry(name.to_string())
                    .or_default()
                    .insert(*shard);
            }
            process.draining = local.draining.len();
        }
        if self.now < process.last_synced {
            let starting = process
                .caches
                .iter()
                .filter(|(_, synced)| self.now < **synced);
            local.unready = starting
                .map(|(name, _)| (name.clone(), Unready::Starting))
                .collect();
        }
        gained.into_iter().for_each(|shard| self.open(id, shard));
        local
    }

    fn open(&mut self, id: usize, (name, total, shard): Shard) {
        self.openings += 1;
        let holders = self.holders.entry(name.clone()).or_default();
        // Under another number of shards, any shard may have the same keys.
        let rivals = holders
            .range(..(total, 0))
            .chain(holders.get_key_value(&(total, shard)))
            .chain(holders.range((total + 1, 0)..));
        for (&(other_total, other_shard), &other) in rivals {
            // A crashed process counts too: its last writes may still be on their way.
            let rival = &self.processes[other];
            let still_holds = self.now < rival.term_end
                && rival
                    .held
                    .contains_key(&(name.clone(), other_total, other_shard));
            assert!(
                other == id || !still_holds,
                "seed {}: at {:?}, {id} got {name} {shard}/{total} while {other} held {other_shard}/{other_total}",
                self.seed,
                self.now
            );
        }
        holders.insert((total, shard), id);
    }

    fn run_plain_host(&mut self) {
        let Some(host) = &mut self.plain_host else {
            return;
        };
        let stored = self.server.leases.get(&LeaseName::Election);
        if let Some(Stored {
            content: Content::Election(claim),
            ..
        }) = stored
        {
            if host.seen.as_ref().is_none_or(|(seen, _)| seen != claim) {
                host.seen = Some((claim.clone(), self.now));
            }
            let has_expired = host
                .seen
                .as_ref()
                .is_some_and(|(_, since)| self.now >= *since + claim.duration.mul_f64(1.0 - DRIFT));
            let is_due = claim.holder == "plain" && self.now >= host.renewed + seconds(2);
            if !(claim.holder.is_empty() || has_expired || is_due) {
                return;
            }
        }
        let claim = Claim {
            holder: "plain".into(),
            duration: seconds(15),
            stamp: String::new(),
        };
        let write = Operation::Write(
            stored.map(|stored| stored.version.clone()),
            Content::Election(claim),
        );
        self.server.call(&LeaseName::Election, write);
        (host.renewed, self.plain_term_end) = (self.now, self.now + seconds(10));
        let working = self
            .processes
            .iter()
            .position(|process| self.now < process.term_end);
        assert_eq!(
            working, None,
            "seed {}: a plain host leads beside a replica",
            self.seed
        );
    }
}
