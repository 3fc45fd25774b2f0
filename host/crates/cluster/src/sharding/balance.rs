//! Chooses where shards go. Replicas are known by their positions in the table.
//!
//! In the end, the replicas that can run a component hold equally many of its shards, and equally
//! many shards in all, give or take one. A shard moves only towards that end, and only when its next
//! owner has synced its caches.

use std::cmp::Reverse;

/// How well a replica could sync a component, best first.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Fitness {
    Ready,
    /// It should have the caches, but has not answered its latest entry in the table.
    ProbablyReady,
    Starting,
    Cold,
    Stuck,
    Unable,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Slot {
    pub(super) owner: Option<usize>,
    /// The owner must release it. That is never taken back.
    pub(super) is_given_up: bool,
    pub(super) next: Option<usize>,
}

impl Slot {
    /// Who will own it when the moves under way have ended.
    fn target(&self) -> Option<usize> {
        self.next.or(self.owner.filter(|_| !self.is_given_up))
    }
}

pub(super) struct Component {
    pub(super) name: String,
    pub(super) slots: Vec<Slot>,
    /// Of each replica.
    pub(super) fitness: Vec<Fitness>,
    pub(super) standby: Vec<usize>,
    pub(super) is_resizing: bool,
}

impl Component {
    fn able(&self) -> impl Iterator<Item = usize> {
        (0..self.fitness.len()).filter(|replica| self.fitness[*replica] != Fitness::Unable)
    }

    fn is_warm(&self, replica: usize) -> bool {
        self.fitness[replica] <= Fitness::Starting
    }

    /// Lower for a replica that would start to sync sooner.
    fn delay(&self, replica: usize) -> Fitness {
        self.fitness[replica].max(Fitness::ProbablyReady)
    }
}

/// How many shards each replica will own.
struct Loads {
    /// By component, then by replica.
    of_component: Vec<Vec<usize>>,
    total: Vec<usize>,
}

impl Loads {
    fn shift(&mut self, component: usize, from: Option<usize>, to: Option<usize>) {
        if let Some(from) = from {
            self.of_component[component][from] -= 1;
            self.total[from] -= 1;
        }
        if let Some(to) = to {
            self.of_component[component][to] += 1;
            self.total[to] += 1;
        }
    }

    fn rank(&self, component: usize, replica: usize) -> (usize, usize) {
        (self.of_component[component][replica], self.total[replica])
    }
}

pub(super) fn place(components: &mut [Component], replicas: usize) {
    let mut loads = Loads {
        of_component: vec![vec![0; replicas]; components.len()],
        total: vec![0; replicas],
    };
    for (index, component) in components.iter().enumerate() {
        component
            .slots
            .iter()
            .for_each(|slot| loads.shift(index, None, slot.target()));
    }
    for (index, component) in components.iter_mut().enumerate() {
        if !component.is_resizing {
            assign_free_shards(index, component, &mut loads);
        }
    }
    // While some shards have no target, the loads are too low, and would cause needless moves.
    if components
        .iter()
        .flat_map(|component| &component.slots)
        .all(|slot| slot.target().is_some())
    {
        for (index, component) in components.iter_mut().enumerate() {
            spread(index, component, &mut loads);
        }
        while let Some((index, from, to)) = next_levelling_move(components, &loads) {
            move_shard(index, &mut components[index], from, to, &mut loads);
        }
    }
    for component in components.iter_mut() {
        for slot in component
            .slots
            .iter_mut()
            .filter(|slot| slot.owner.is_some())
        {
            slot.is_given_up |= slot
                .next
                .is_some_and(|next| component.fitness[next] == Fitness::Ready);
        }
    }
    choose_standbys(components, replicas);
}

/// A shard without an owner cannot wait for caches, so it goes to a replica that has them.
fn assign_free_shards(index: usize, component: &mut Component, loads: &mut Loads) {
    let Some(shortest) = component
        .able()
        .map(|replica| component.delay(replica))
        .min()
    else {
        return;
    };
    let quickest: Vec<_> = component
        .able()
        .filter(|replica| component.delay(*replica) == shortest)
        .collect();
    for slot in component
        .slots
        .iter_mut()
        .filter(|slot| slot.owner.is_none())
    {
        let planned = slot.next.take();
        loads.shift(index, planned, None);
        let least_loaded = || {
            quickest
                .iter()
                .copied()
                .min_by_key(|replica| loads.rank(index, *replica))
        };
        slot.owner = planned
            .filter(|next| quickest.contains(next))
            .or_else(least_loaded);
        loads.shift(index, None, slot.owner);
    }
}

fn spread(index: usize, component: &mut Component, loads: &mut Loads) {
    loop {
        let most = component
            .able()
            .max_by_key(|replica| loads.rank(index, *replica));
        let least = component
            .able()
            .min_by_key(|replica| loads.rank(index, *replica));
        let counts = &loads.of_component[index];
        match most.zip(least) {
            Some((from, to)) if counts[from] > counts[to] + 1 => {
                move_shard(index, component, from, to, loads)
            }
            _ => return,
        }
    }
}

/// A component and two replicas, such that a move evens out their totals and leaves that component
/// evenly spread.
fn next_levelling_move(components: &[Component], loads: &Loads) -> Option<(usize, usize, usize)> {
    let mut by_load: Vec<_> = (0..loads.total.len()).collect();
    by_load.sort_by_key(|replica| loads.total[*replica]);
    by_load.iter().find_map(|&to| {
        let heavier = by_load
            .iter()
            .rev()
            .take_while(|from| loads.total[**from] > loads.total[to] + 1);
        heavier.copied().find_map(|from| {
            let movable = components.iter().enumerate().filter(|(index, component)| {
                component.fitness[to] != Fitness::Unable
                    && loads.of_component[*index][from] > loads.of_component[*index][to]
            });
            // Changing the target of a move under way costs no further move.
            let cost = |component: &Component| {
                let is_under_way = component.slots.iter().any(|slot| slot.next == Some(from));
                (!is_under_way, component.delay(to))
            };
            movable
                .min_by_key(|(_, component)| cost(component))
                .map(|(index, _)| (index, from, to))
        })
    })
}

fn move_shard(index: usize, component: &mut Component, from: usize, to: usize, loads: &mut Loads) {
    let stays_with = |slot: &Slot| slot.owner == Some(to) && !slot.is_given_up;
    let slots = component
        .slots
        .iter_mut()
        .filter(|slot| slot.target() == Some(from));
    // Of equal ones this takes the last, so shard 0 and its rollout move least.
    if let Some(slot) = slots.max_by_key(|slot| (stays_with(slot), slot.next.is_some())) {
        slot.next = (!stays_with(slot)).then_some(to);
        loads.shift(index, Some(from), Some(to));
    }
}

/// A component on one replica gets another that is next in line. Several owners stand in for each other.
fn choose_standbys(components: &mut [Component], replicas: usize) {
    let (mut counts, mut lone) = (vec![0_usize; replicas], Vec::new());
    for component in components {
        let mut targets = component.slots.iter().map(Slot::target);
        let first = targets.next().flatten();
        if component.is_resizing {
            component.standby = component
                .able()
                .filter(|replica| component.is_warm(*replica))
                .collect();
        } else if component.slots.iter().any(|slot| slot.target().is_none()) {
            // The standby is about to get the shards that are being released.
        } else if let Some(owner) = first.filter(|_| targets.all(|target| target == first)) {
            component.standby.retain(|replica| {
                *replica != owner && component.fitness[*replica] != Fitness::Unable
            });
            component.standby.truncate(1);
            component
                .standby
                .iter()
                .for_each(|replica| counts[*replica] += 1);
            lone.push((owner, component));
        } else {
            component.standby.clear();
        }
    }
    let mut has_changed = true;
    while std::mem::take(&mut has_changed) {
        for (owner, component) in &mut lone {
            // Ties go round, so that one replica's components do not all fall to the same other.
            let rank = |replica: &usize| {
                (
                    counts[*replica],
                    component.delay(*replica),
                    Reverse((*owner + replicas - replica) % replicas),
                )
            };
            let Some(best) = component
                .able()
                .filter(|replica| replica != owner)
                .min_by_key(rank)
            else {
                continue;
            };
            if component
                .standby
                .first()
                .is_none_or(|standby| counts[*standby] > counts[best] + 1)
            {
                component
                    .standby
                    .drain(..)
                    .for_each(|replica| counts[replica] -= 1);
                component.standby.push(best);
                counts[best] += 1;
                has_changed = true;
            }
        }
    }
}
