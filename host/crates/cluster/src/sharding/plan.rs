//! Makes the next table from the last one and the replicas' reports.
//!
//! One rule keeps two owners apart: a shard loses its owner only when that replica is gone, or has
//! reported the release. All else here only decides where shards go.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    balance::{self, Component, Fitness, Slot},
    table::{MAX_SHARDS, Member, Report, Table, Unready, contains, each},
};

/// The latest known report of each replica, by the name of its Lease.
pub(super) type Reports = BTreeMap<String, Arc<Report>>;

/// A member as the plan begins.
struct Replica<'a> {
    member: Member,
    report: Option<&'a Report>,
    /// Whether the report answers the member's present entry.
    is_current: bool,
}

/// `None` if nothing changes.
pub(super) fn plan(old: &Table, reports: &Reports) -> Option<Table> {
    let replicas = replicas(old, reports);
    let mut components = components(old, &replicas);
    components
        .iter_mut()
        .for_each(|component| follow_offers(component, &replicas));
    balance::place(&mut components, replicas.len());
    components.retain(|component| !component.slots.is_empty());

    let mut members: Vec<_> = replicas
        .into_iter()
        .map(|replica| Member {
            owns: Default::default(),
            gives_up: Default::default(),
            awaits: Default::default(),
            standby: Default::default(),
            ..replica.member
        })
        .collect();
    components
        .iter()
        .for_each(|component| write(component, &mut members));
    let generation = old.generation.saturating_add(1);
    let known: BTreeMap<_, _> = old
        .members
        .iter()
        .map(|member| (&member.lease, member))
        .collect();
    let entry = |member: Member| match known.get(&member.lease) {
        Some(&known) if **known == member => known.clone(),
        _ => Arc::new(Member {
            changed: generation,
            ..member
        }),
    };
    let members: Vec<_> = members.into_iter().map(entry).collect();
    let totals = components
        .iter()
        .map(|component| (component.name.clone(), component.slots.len() as u32));
    let totals = totals.collect();
    (members != old.members || totals != old.totals).then(|| Table {
        id: old.id.clone(),
        generation,
        totals,
        members,
    })
}

/// The members that are not gone, and then the replicas that join.
fn replicas<'a>(old: &Table, reports: &'a Reports) -> Vec<Replica<'a>> {
    let known: BTreeSet<_> = old.members.iter().map(|member| &member.lease).collect();
    // A report without an identity only stands in for a deleted Lease.
    let joining = reports
        .iter()
        .filter(|(lease, report)| !known.contains(lease) && !report.identity.is_empty());
    let joining = joining.map(|(lease, report)| Member {
        lease: lease.clone(),
        identity: report.identity.clone(),
        expiry_ms: report.expiry_ms,
        ..Member::default()
    });
    let members = old
        .members
        .iter()
        .map(|member| Member::clone(member))
        .chain(joining);
    let replica = |mut member: Member| {
        let report = reports.get(&member.lease).map(Arc::as_ref);
        if let Some(offer) = report.and_then(|report| report.offer.clone()) {
            member.offer = offer;
        }
        let seen = report.and_then(|report| report.seen.as_ref());
        let is_current =
            seen.is_some_and(|(table, changed)| *table == old.id && *changed == member.changed);
        Replica {
            member,
            report,
            is_current,
        }
    };
    members
        .map(replica)
        .filter(|replica| !replica.report.is_some_and(|report| report.gone))
        .collect()
}

fn components(old: &Table, replicas: &[Replica]) -> Vec<Component> {
    let offered = replicas
        .iter()
        .flat_map(|replica| replica.member.offer.keys());
    let names: BTreeSet<_> = old.totals.keys().chain(offered).collect();
    let component = |name: &String| Component {
        name: name.clone(),
        slots: vec![Slot::default(); old.totals.get(name).map_or(0, |total| *total as usize)],
        fitness: replicas
            .iter()
            .map(|replica| replica.fitness(name))
            .collect(),
        standby: (0..replicas.len())
            .filter(|index| replicas[*index].member.standby.contains(name))
            .collect(),
        is_resizing: false,
    };
    let mut components: BTreeMap<_, _> = names
        .into_iter()
        .map(|name| (name, component(name)))
        .collect();
    for (index, replica) in replicas.iter().enumerate() {
        let member = &replica.member;
        for (name, shard) in each(&member.owns) {
            let is_given_up = contains(&member.gives_up, name, *shard);
            if let Some(component) = components.get_mut(name)
                && !(is_given_up && replica.has_released(name, *shard))
            {
                let slot = &mut component.slots[*shard as usize];
                (slot.owner, slot.is_given_up) = (Some(index), is_given_up);
            }
        }
        for (name, shard) in each(&member.awaits) {
            if let Some(component) = components.get_mut(name) {
                component.slots[*shard as usize].next = Some(index);
            }
        }
    }
    components.into_values().collect()
}

impl Replica<'_> {
    fn has_released(&self, component: &str, shard: u32) -> bool {
        self.is_current
            && self
                .report
                .is_some_and(|report| !contains(&report.draining, component, shard))
    }

    fn fitness(&self, component: &str) -> Fitness {
        match self.report.and_then(|report| report.unready.get(component)) {
            _ if !self.member.offer.contains_key(component) => Fitness::Unable,
            _ if !self.member.caches(component) => Fitness::Cold,
            Some(Unready::Stuck) => Fitness::Stuck,
            Some(Unready::Starting) => Fitness::Starting,
            None if self.is_current => Fitness::Ready,
            None => Fitness::ProbablyReady,
        }
    }
}

/// Takes shards from replicas that cannot run them, and changes the number of shards.
fn follow_offers(component: &mut Component, replicas: &[Replica]) {
    let wishes = replicas
        .iter()
        .filter_map(|replica| replica.member.offer.get(&component.name));
    let mut wishes = wishes.map(|total| (*total).clamp(1, MAX_SHARDS) as usize);
    // The number changes only when no replica wants the old one, so a rolling update changes it once.
    let is_wanted = wishes.clone().any(|total| total == component.slots.len());
    if !is_wanted && component.slots.iter().all(|slot| slot.owner.is_none()) {
        component.slots = vec![Slot::default(); wishes.next_back().unwrap_or(0)];
        return;
    }
    // Keys change their shards with the number, so every old shard is released first.
    component.is_resizing = !is_wanted;
    let fitness = &component.fitness;
    let has_ready = fitness.contains(&Fitness::Ready);
    for slot in &mut component.slots {
        slot.next
            .take_if(|next| !is_wanted || fitness[*next] == Fitness::Unable);
        if let Some(owner) = slot.owner {
            slot.is_given_up |= !is_wanted
                || fitness[owner] == Fitness::Unable
                || (fitness[owner] == Fitness::Stuck && has_ready);
        }
    }
}

fn write(component: &Component, members: &mut [Member]) {
    let name = &component.name;
    for (shard, slot) in (0..).zip(&component.slots) {
        if let Some(owner) = slot.owner {
            members[owner]
                .owns
                .entry(name.clone())
                .or_default()
                .insert(shard);
            if slot.is_given_up {
                members[owner]
                    .gives_up
                    .entry(name.clone())
                    .or_default()
                    .insert(shard);
            }
        }
        if let Some(next) = slot.next {
            members[next]
                .awaits
                .entry(name.clone())
                .or_default()
                .insert(shard);
        }
    }
    for standby in &component.standby {
        members[*standby].standby.insert(name.clone());
    }
}
