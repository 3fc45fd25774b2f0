//! Shares components and their keys among replicas, with Leases as the only coordination.
//!
//! | Lease | Written by | Says |
//! |---|---|---|
//! | `ID-replica-…` | Its replica, each round | That the replica lives, and what it has released |
//! | `ID-shards` | The leader, when something changes | Who owns which shard |
//! | `ID` | Any replica, about once a round in all | That no host without sharding may lead |
//!
//! A replica writes for a shard only while the table gives it that shard and both other Leases were
//! renewed in time. `replica` and the modules beneath it decide without I/O, and the
//! [`Coordinator`] makes their calls.

mod balance;
mod calls;
mod coordinator;
mod fleet;
mod heartbeat;
mod joint_claim;
mod leases;
mod peers;
mod plan;
mod replica;
#[cfg(test)]
mod simulation;
mod table;
mod watch;

pub use self::{
    coordinator::Coordinator,
    fleet::{Fleet, Placement, View},
    table::{MAX_SHARDS, Member, Table, Unready},
};
use crate::{ElectionError, ElectionOptions};

/// The ID is the value of a label.
const MAX_ID_BYTES: usize = 63;

/// The name of the Lease that holds the table.
pub fn table_lease_name(id: &str) -> String {
    format!("{id}-shards")
}

/// How the names of the replicas' own Leases start.
pub fn replica_lease_prefix(id: &str) -> String {
    format!("{id}-replica-")
}

/// Checks the rules of an election, and those that sharding adds.
pub fn check_options(options: &ElectionOptions) -> Result<(), ElectionError> {
    options.validate()?;
    if options.name.len() > MAX_ID_BYTES {
        return Err(ElectionError::NameTooLongForSharding(options.name.len()));
    }
    Ok(())
}
