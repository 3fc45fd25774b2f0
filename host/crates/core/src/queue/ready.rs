//! The keys that wait for a worker, and which of them goes next.
//!
//! Each [`Priority`] has a first-in, first-out lane. While all lanes hold keys, six claims in eight
//! go to `Normal`, one to `Repeat` and one to `Low`. An empty lane gives up its turn.
//!
//! So no key starves. Whatever arrives later, the key at position `n` of the `Normal` lane is
//! claimed within `n + ceil(n / 3)` claims, and that of another lane within `8 * n`.

use std::{
    collections::{BTreeMap, HashSet},
    num::NonZeroU64,
};

use tokio::time::Instant;

use super::Cause;
use crate::Key;

/// How many `Normal` keys in a row may go ahead of the other lanes.
const NORMAL_RUN: u8 = 3;

/// Why a key waits. The most urgent comes first.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Priority {
    /// Changes in the cluster, and keys that were added by name.
    Normal,
    /// Timers, retries, and the watch events of a key's own writes.
    Repeat,
    /// First lists, resyncs, swaps and elections.
    Low,
}

impl Priority {
    const ALL: [Self; 3] = [Self::Normal, Self::Repeat, Self::Low];
}

/// A key's arrival number in each lane. A key that gains priority also keeps its old place, since
/// the front of a slow lane can come before the back of a fast one.
#[derive(Clone, Copy, Default)]
pub(super) struct Places([Option<NonZeroU64>; 3]);

impl Places {
    /// The key's most urgent lane, or `None` if the key does not wait.
    pub(super) fn priority(&self) -> Option<Priority> {
        Priority::ALL
            .into_iter()
            .find(|priority| self.0[*priority as usize].is_some())
    }
}

/// One key in one lane.
pub(super) struct Waiting {
    pub(super) key: Key,
    pub(super) cause: Cause,
    pub(super) since: Instant,
}

/// Remembers which lanes have been passed over.
#[derive(Clone, Copy, Default)]
struct Rotation {
    normal_run: u8,
    low_is_next: bool,
}

impl Rotation {
    /// Chooses the lane of the next claim, given which lanes hold keys.
    fn next(&mut self, [normal, repeat, low]: [bool; 3]) -> Option<Priority> {
        if !(repeat || low) {
            *self = Self::default();
            return normal.then_some(Priority::Normal);
        }
        if normal && self.normal_run < NORMAL_RUN {
            self.normal_run += 1;
            return Some(Priority::Normal);
        }
        let takes_low = low && (self.low_is_next || !repeat);
        *self = Self {
            normal_run: 0,
            low_is_next: low && !takes_low,
        };
        Some(if takes_low {
            Priority::Low
        } else {
            Priority::Repeat
        })
    }
}

#[derive(Default)]
pub(super) struct ReadyKeys {
    lanes: [BTreeMap<NonZeroU64, Waiting>; 3],
    rotation: Rotation,
    arrivals: u64,
    /// A key in several lanes counts once.
    len: usize,
}

impl ReadyKeys {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Puts a key at the back of a lane that the key is not in, and notes that in its `places`.
    pub(super) fn push(&mut self, places: &mut Places, priority: Priority, waiting: Waiting) {
        self.len += usize::from(places.priority().is_none());
        let number = NonZeroU64::MIN.saturating_add(self.arrivals);
        self.arrivals += 1;
        places.0[priority as usize] = Some(number);
        self.lanes[priority as usize].insert(number, waiting);
    }

    /// Chooses the next key. The caller must then [`remove`](Self::remove) that key.
    pub(super) fn choose(&mut self) -> Option<&Key> {
        let occupied = self.lanes.each_ref().map(|lane| !lane.is_empty());
        let lane = &self.lanes[self.rotation.next(occupied)? as usize];
        lane.values().next().map(|waiting| &waiting.key)
    }

    /// Takes a key out of all its lanes. The result has the most urgent cause and the earliest
    /// time.
    pub(super) fn remove(&mut self, places: Places) -> Option<Waiting> {
        let removed = (self.lanes.iter_mut().zip(places.0))
            .filter_map(|(lane, number)| lane.remove(&number?))
            .reduce(|urgent, other| Waiting {
                since: urgent.since.min(other.since),
                ..urgent
            })?;
        self.len -= 1;
        Some(removed)
    }

    /// The keys in the order in which they would be claimed if no other arrived.
    pub(super) fn in_order(&self) -> Vec<Key> {
        let (mut rotation, mut taken, mut order) = (self.rotation, HashSet::new(), Vec::new());
        let mut lanes = self
            .lanes
            .each_ref()
            .map(|lane| lane.values().map(|waiting| &waiting.key).peekable());
        loop {
            let fronts = lanes.each_mut().map(|lane| {
                while lane.next_if(|key| taken.contains(key)).is_some() {}
                lane.peek().copied()
            });
            let lane = rotation.next(fronts.map(|front| front.is_some()));
            let Some(key) = lane.and_then(|lane| fronts[lane as usize]) else {
                return order;
            };
            taken.insert(key);
            order.push(key.clone());
        }
    }
}
