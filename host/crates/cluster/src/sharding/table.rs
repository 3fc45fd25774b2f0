//! Who holds what, and what each replica reports. Both are stored in Leases as JSON, and replicas
//! of different versions read each other's.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};

/// The most shards that one component can have.
pub const MAX_SHARDS: u32 = 1024;

/// Some shards, by component. No set is empty.
pub type ShardSet = BTreeMap<String, BTreeSet<u32>>;
/// The components that a replica can run, each with the number of shards that it wants.
pub type Offer = BTreeMap<String, u32>;

/// The assignment of all shards.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Table {
    /// Tells this table from one that was made after this one was deleted.
    pub(super) id: String,
    /// Counts the writes.
    pub(super) generation: u64,
    /// The number of shards of each component.
    pub totals: BTreeMap<String, u32>,
    /// Oldest first. The first is the leader.
    pub members: Vec<Arc<Member>>,
}

/// One replica in the table.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Member {
    /// The name of its Lease, which is never used again.
    pub(super) lease: String,
    /// Its `--identity`.
    pub identity: String,
    pub(super) expiry_ms: u64,
    /// The generation that last changed this entry.
    pub(super) changed: u64,
    pub(super) offer: Arc<Offer>,
    /// Nobody else may sync these.
    pub owns: ShardSet,
    /// The part of `owns` that it must release.
    pub(super) gives_up: ShardSet,
    /// Shards that move here once its caches have synced.
    pub(super) awaits: ShardSet,
    /// Components that it is next in line for.
    pub(super) standby: BTreeSet<String>,
}

impl Member {
    /// Whether it should keep the caches of `component`.
    pub fn caches(&self, component: &str) -> bool {
        self.owns.contains_key(component)
            || self.awaits.contains_key(component)
            || self.standby.contains(component)
    }

    /// The shards of `component` that it may start syncs in.
    pub(super) fn granted(&self, component: &str) -> BTreeSet<u32> {
        let owned = self.owns.get(component).into_iter().flatten().copied();
        owned
            .filter(|shard| !contains(&self.gives_up, component, *shard))
            .collect()
    }
}

pub(super) fn contains(set: &ShardSet, component: &str, shard: u32) -> bool {
    set.get(component)
        .is_some_and(|shards| shards.contains(&shard))
}

impl Table {
    /// Whether every shard exists and has at most one owner. Only an edit by hand breaks that.
    pub(super) fn is_consistent(&self) -> bool {
        let mut owned = BTreeSet::new();
        let exists = |component: &String, shard: &u32| {
            self.totals
                .get(component)
                .is_some_and(|total| shard < total)
        };
        self.totals
            .values()
            .all(|total| (1..=MAX_SHARDS).contains(total))
            && self.members.iter().all(|member| {
                each(&member.owns).all(|shard| owned.insert(shard))
                    && each(&member.owns)
                        .chain(each(&member.awaits))
                        .all(|(component, shard)| exists(component, shard))
            })
    }
}

pub(super) fn each(set: &ShardSet) -> impl Iterator<Item = (&String, &u32)> {
    set.iter()
        .flat_map(|(component, shards)| shards.iter().map(move |shard| (component, shard)))
}

/// What a replica says in its Lease. It holds only what differs from the table, so that a renewal
/// does not grow with the components or the shards.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Report {
    pub(super) identity: String,
    /// How long the Lease must stay unchanged before another replica may take it over.
    pub(super) expiry_ms: u64,
    /// The table, and the [`Member::changed`] in it, that the replica has acted on.
    pub(super) seen: Option<(String, u64)>,
    /// Set while the table has another offer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) offer: Option<Arc<Offer>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) unready: BTreeMap<String, Unready>,
    /// Shards that it must release, and that still have a sync in flight.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) draining: ShardSet,
    /// It has stopped, or its Lease was taken over. That is never undone.
    pub(super) gone: bool,
}

impl Report {
    pub(super) fn expiry(&self) -> Duration {
        Duration::from_millis(self.expiry_ms.min(u32::MAX.into()))
    }
}

/// Why a replica cannot sync a component whose caches it should keep.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Unready {
    /// Its caches are being filled.
    Starting,
    /// That has taken too long.
    Stuck,
}
