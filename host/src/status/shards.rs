//! Who holds a component's shards, in `/status` and in metrics.

use std::collections::BTreeSet;

use davit_cluster::sharding::{Placement, View};
use davit_core::metrics::Metrics;
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct ShardsStatus {
    total: u32,
    /// How many this host syncs.
    held: u32,
    /// With sharding, every replica that owns some.
    #[serde(skip_serializing_if = "Option::is_none")]
    owners: Option<Vec<Owner>>,
    /// With sharding, how many no replica owns.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) unowned: Option<u32>,
}

#[derive(Serialize)]
struct Owner {
    identity: String,
    shards: BTreeSet<u32>,
}

impl ShardsStatus {
    pub(super) fn unsharded(leads: bool) -> Self {
        Self {
            total: 1,
            held: leads.into(),
            owners: None,
            unowned: None,
        }
    }

    /// `wanted` counts while the replicas have no number for the component.
    pub(super) fn new(component: &str, wanted: u32, placement: &Placement, view: &View) -> Self {
        let table = view.table.as_deref();
        let total = table
            .and_then(|table| table.totals.get(component))
            .copied()
            .unwrap_or(wanted);
        let owners = table
            .iter()
            .flat_map(|table| &table.members)
            .filter_map(|member| {
                Some(Owner {
                    identity: member.identity.clone(),
                    shards: member.owns.get(component)?.clone(),
                })
            });
        let owners: Vec<_> = owners.collect();
        let owned: usize = owners.iter().map(|owner| owner.shards.len()).sum();
        Self {
            total,
            held: placement.shards.held().shards().len() as u32,
            owners: Some(owners),
            unowned: Some(total.saturating_sub(owned as u32)),
        }
    }

    pub(super) fn publish(&self, component: &str, metrics: &Metrics) {
        for (name, help, value) in [
            ("davit_shards", "Shards of the component.", self.total),
            (
                "davit_shards_held",
                "Shards of the component that this host syncs.",
                self.held,
            ),
        ] {
            metrics
                .int_gauges(name, help, &["component"])
                .with_label_values(&[component])
                .set(value.into());
        }
    }
}

/// The replicas that share the work.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ShardingStatus {
    /// Oldest first. The first is the leader.
    replicas: Vec<String>,
    /// A host without sharding that leads, so that no replica syncs.
    pub(super) other_leader: Option<String>,
}

impl ShardingStatus {
    pub(super) fn new(view: &View) -> Self {
        let members = view.table.iter().flat_map(|table| &table.members);
        Self {
            replicas: members.map(|member| member.identity.clone()).collect(),
            other_leader: view.other_leader.clone(),
        }
    }
}
