//! Who holds how much memory, and who must give way. The ledger only decides: it has no clock,
//! takes no lock and frees nothing.
//!
//! *Holders* are instances and compilers. They can be stopped, and their work can be repeated.
//! *Accounts* are caches and mailboxes. They cannot be stopped, only refused more.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::{Marks, Totals};

pub(super) type Id = u64;

/// The most that one mailbox may keep alive, however large the budget is.
pub(super) const MAX_MAILBOX_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Phase {
    Busy,
    Idle,
    /// Told to stop. The memory counts until the holder is released.
    Stopping,
}

/// Whose memory a holder counts as, when the largest user is looked for.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum User {
    Component(Arc<str>),
    Compiler(Id),
}

#[derive(Clone, Debug)]
pub(super) struct Holder {
    pub(super) user: User,
    /// Holders of one group do the same work, so a call can wait for another one of its group.
    pub(super) group: Id,
    pub(super) bytes: u64,
    /// The size that the holder will probably reach.
    pub(super) expected: u64,
    pub(super) phase: Phase,
}

/// The answer to a holder that wants to grow.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Growth {
    Granted,
    /// Other holders are stopping. Ask again when one has been released.
    Wait,
    /// The holder must stop, to make room for others.
    GiveWay,
    /// The holder must stop, and would not fit even as the only one.
    TooLarge,
}

pub(super) struct Ledger {
    marks: Marks,
    pub(super) holders: BTreeMap<Id, Holder>,
    caches: HashMap<Id, u64>,
    totals: Totals,
    /// Holders that have entered [`Phase::Stopping`], and have not been told yet.
    stops: Vec<Id>,
}

impl Ledger {
    pub(super) fn new(marks: Marks) -> Self {
        Self {
            marks,
            holders: BTreeMap::new(),
            caches: HashMap::new(),
            totals: Totals::default(),
            stops: Vec::new(),
        }
    }

    pub(super) fn totals(&self) -> Totals {
        self.totals
    }

    pub(super) fn take_stops(&mut self) -> Vec<Id> {
        std::mem::take(&mut self.stops)
    }

    /// The memory that stopping holders would not free.
    pub(super) fn fixed(&self) -> u64 {
        self.totals.caches + self.totals.mailboxes + self.totals.other
    }

    /// The memory that all holders share.
    pub(super) fn room(&self) -> u64 {
        self.marks.limit.saturating_sub(self.fixed())
    }

    /// The use above which idle holders are dropped and calls wait. Holders may always fill half of
    /// their room, or large caches alone would leave each group one call and no idle instance.
    fn yield_at(&self) -> u64 {
        self.marks.yield_at.max(self.marks.limit - self.room() / 2)
    }

    /// Adds a busy holder, unless its call should wait. A group without a busy holder never waits:
    /// its call may be the one that the others need, and a neighbour must not be able to block it.
    pub(super) fn admit(&mut self, id: Id, user: &User, group: Id, expected: u64) -> bool {
        let busy = self.in_phase(Phase::Busy).map(|(_, holder)| holder);
        let promised = busy.map(|holder| holder.expected.saturating_sub(holder.bytes));
        let wanted = expected + promised.sum::<u64>();
        let must_wait = !self.drop_idle_for(wanted)
            && (self.in_phase(Phase::Busy)).any(|(_, holder)| holder.group == group);
        if !must_wait {
            let holder = Holder {
                user: user.clone(),
                group,
                bytes: 0,
                expected,
                phase: Phase::Busy,
            };
            self.holders.insert(id, holder);
        }
        !must_wait
    }

    /// Makes a holder busy or idle. Returns false if the holder has been told to stop.
    pub(super) fn set_phase(&mut self, id: Id, phase: Phase) -> bool {
        let holder = self.holders.get_mut(&id);
        let holder = holder.filter(|holder| holder.phase != Phase::Stopping);
        holder
            .map(|holder| (holder.phase, holder.expected) = (phase, 0))
            .is_some()
    }

    /// Asks for `extra` more bytes for a busy holder.
    pub(super) fn grow(&mut self, id: Id, extra: u64) -> Growth {
        let is_busy = |ledger: &Self| {
            (ledger.holders.get(&id)).is_some_and(|holder| holder.phase == Phase::Busy)
        };
        if !is_busy(self) {
            return Growth::GiveWay;
        }
        if self.holders[&id].bytes.saturating_add(extra) > self.room() {
            self.stop(id);
            return Growth::TooLarge;
        }
        self.make_room(Some(id), extra);
        if !is_busy(self) {
            return Growth::GiveWay;
        }
        if self.totals.used() + extra > self.marks.limit {
            return Growth::Wait;
        }
        if let Some(holder) = self.holders.get_mut(&id) {
            holder.bytes += extra;
            *self.totals.of(&holder.user) += extra;
        }
        Growth::Granted
    }

    /// Notes that a holder's memory has been freed.
    pub(super) fn release(&mut self, id: Id) {
        if let Some(holder) = self.holders.remove(&id) {
            *self.totals.of(&holder.user) -= holder.bytes;
        }
    }

    /// Whether a cache may have a new size.
    ///
    /// The largest cache and long lists are refused first. So other caches can go on following
    /// their watches, in the first half of the reserve.
    pub(super) fn cache_fits(&self, id: Id, bytes: u64, is_listing: bool) -> bool {
        let Marks { limit, reserve, .. } = self.marks;
        let fixed = self.fixed_with_cache(id, bytes);
        if fixed <= self.fixed() || fixed <= limit - reserve {
            return true;
        }
        let is_largest = || self.caches.values().all(|other| *other <= bytes);
        let is_small = bytes <= reserve / 8;
        fixed <= limit - reserve / 2 && (is_small || !(is_listing || is_largest()))
    }

    /// Asks for a new size for a cache. A refusal changes nothing.
    pub(super) fn resize_cache(&mut self, id: Id, bytes: u64, is_listing: bool) -> bool {
        let fits = self.cache_fits(id, bytes, is_listing);
        if fits {
            self.set_cache(id, bytes);
        }
        fits
    }

    /// Asks for room for a cache together with the changed objects of its next list. Those may use
    /// some of the reserve, or a full cache could never be replaced by a smaller one.
    pub(super) fn resize_relist(&mut self, id: Id, bytes: u64) -> bool {
        let Marks { limit, reserve, .. } = self.marks;
        let fits = self.fixed_with_cache(id, bytes) <= limit - reserve / 8 * 5;
        if fits {
            self.set_cache(id, bytes);
        }
        fits
    }

    fn fixed_with_cache(&self, id: Id, bytes: u64) -> u64 {
        self.fixed() - self.caches.get(&id).copied().unwrap_or(0) + bytes
    }

    /// Notes the size that a cache has.
    pub(super) fn set_cache(&mut self, id: Id, bytes: u64) {
        let before = match bytes {
            0 => self.caches.remove(&id),
            _ => self.caches.insert(id, bytes),
        };
        self.totals.caches = self.totals.caches - before.unwrap_or(0) + bytes;
        self.make_room(None, 0);
    }

    /// Asks for `extra` more bytes for a mailbox that has `held`. A mailbox gets at most a quarter
    /// of what is free, so a stuck one leaves room for the others.
    pub(super) fn grow_mailbox(&mut self, held: u64, extra: u64) -> bool {
        let fits = held + extra <= MAX_MAILBOX_BYTES.min(self.room() / 4);
        if fits {
            self.totals.mailboxes += extra;
            self.make_room(None, 0);
        }
        fits
    }

    pub(super) fn shrink_mailbox(&mut self, freed: u64) {
        self.totals.mailboxes -= freed;
    }

    /// Notes how much the process uses beside what is counted here.
    pub(super) fn set_other(&mut self, bytes: u64) {
        self.totals.other = bytes;
        self.make_room(None, 0);
    }

    fn in_phase(&self, phase: Phase) -> impl Iterator<Item = (Id, &Holder)> {
        let holders = self.holders.iter().map(|(id, holder)| (*id, holder));
        holders.filter(move |(_, holder)| holder.phase == phase)
    }

    fn stop(&mut self, id: Id) {
        if self.set_phase(id, Phase::Stopping) {
            self.stops.push(id);
        }
    }

    /// Stops idle holders, the largest first, until `extra` more bytes stay below
    /// [`Self::yield_at`]. Returns whether that was reached.
    fn drop_idle_for(&mut self, extra: u64) -> bool {
        let mut excess = (self.totals.used() + extra).saturating_sub(self.yield_at());
        if excess == 0 {
            return true;
        }
        let stopping = self.in_phase(Phase::Stopping);
        excess = excess.saturating_sub(stopping.map(|(_, holder)| holder.bytes).sum());
        let idle = self.in_phase(Phase::Idle);
        let mut idle: Vec<_> = idle.map(|(id, holder)| (holder.bytes, id)).collect();
        idle.sort_unstable();
        while excess > 0
            && let Some((bytes, id)) = idle.pop()
        {
            self.stop(id);
            excess = excess.saturating_sub(bytes);
        }
        excess == 0
    }

    /// Stops holders until those that remain fit, with `extra` more bytes for `growing`.
    fn make_room(&mut self, growing: Option<Id>, extra: u64) {
        if self.drop_idle_for(extra) {
            return;
        }
        loop {
            let size = |id, holder: &Holder| holder.bytes + extra * u64::from(growing == Some(id));
            let (mut users, mut count) = (BTreeMap::<&User, u64>::new(), 0);
            for (id, holder) in self.in_phase(Phase::Busy) {
                *users.entry(&holder.user).or_default() += size(id, holder);
                count += 1;
            }
            // Several holders leave a margin, so that a cache or a small call can grow at once.
            let margin = if count > 1 { self.room() / 8 } else { 0 };
            if users.values().sum::<u64>() <= self.room() - margin {
                return;
            }
            let largest_user = users.into_iter().max_by_key(|(_, bytes)| *bytes);
            let largest_user = largest_user.map(|(user, _)| user);
            let largest = (self.in_phase(Phase::Busy))
                .filter(|(_, holder)| Some(&holder.user) == largest_user)
                .max_by_key(|(id, holder)| size(*id, holder));
            let Some((id, _)) = largest else { return };
            self.stop(id);
        }
    }
}

impl Totals {
    fn of(&mut self, user: &User) -> &mut u64 {
        match user {
            User::Component(_) => &mut self.instances,
            User::Compiler(_) => &mut self.compilers,
        }
    }
}
