//! Who holds which shards.

use std::fmt;

use davit_core::{Key, shards::shard_of, text::printable};
use serde::Deserialize;

use crate::commands::output::table;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Sharding {
    replicas: Vec<String>,
    other_leader: Option<String>,
}

#[derive(Default, Deserialize)]
pub(super) struct Shards {
    total: u32,
    held: u32,
    #[serde(default)]
    owners: Vec<Owner>,
    #[serde(default)]
    unowned: u32,
}

#[derive(Deserialize)]
struct Owner {
    identity: String,
    shards: Vec<u32>,
}

impl Sharding {
    pub(super) fn role(&self, leads: bool) -> String {
        match (&self.other_leader, leads) {
            (Some(leader), _) => format!(
                "standby, while {} leads without sharding",
                printable(leader)
            ),
            (None, true) if self.replicas.len() == 1 => "the only replica".into(),
            (None, true) => format!("leader of {} replicas", self.replicas.len()),
            (None, false) => format!("one of {} replicas", self.replicas.len()),
        }
    }
}

impl Shards {
    pub(super) fn owner_of(&self, key: &Key) -> Option<&str> {
        let shard = shard_of(key, self.total);
        self.owners
            .iter()
            .find(|owner| owner.shards.contains(&shard))
            .map(|owner| owner.identity.as_str())
    }
}

pub(super) fn owners<'a>(
    f: &mut fmt::Formatter<'_>,
    components: impl Iterator<Item = (&'a str, &'a Shards)>,
) -> fmt::Result {
    let rows = components.map(|(name, shards)| {
        let owners = shards
            .owners
            .iter()
            .map(|owner| format!("{} ({})", owner.identity, owner.shards.len()));
        let nobody = (shards.unowned > 0).then(|| format!("nobody ({})", shards.unowned));
        [
            name.into(),
            format!("{} of {}", shards.held, shards.total),
            Vec::from_iter(nobody.into_iter().chain(owners)).join(", "),
        ]
    });
    table(f, ["SHARDS OF", "HELD HERE", "OWNERS"], rows)
}
