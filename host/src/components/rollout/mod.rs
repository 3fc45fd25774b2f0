//! Decides which revision of a component serves. Nothing here does I/O.
//!
//! ```text
//! source or configuration changes → load → shadow run → switch → probation → last good
//!                                     ↓        ↓                      ↓          ↓
//!                                  refused    held              rolled back ← host rollback
//! ```
//!
//! | Module | Job |
//! |---|---|
//! | [`state`] | The state machine: it takes events and returns actions for the driver |
//! | [`settle`] | What follows from the facts after each event |
//! | [`choice`] | Which revision should serve, given what the state machine knows |
//! | [`messages`] | The events and the actions |
//! | [`record`] | What outlives the process, and the edits that change it |
//! | [`record_copy`] | This host's copy of the record, with the edits that it has yet to store |
//! | [`overrule`] | The edits of `host rollback` and `host approve` |
//! | [`shadow`] | When a revision needs a shadow run, and what the verdict means |
//! | [`shards`] | Who syncs and who judges when replicas share a component |
//! | [`conversions`] | Refuses a rollback to code that cannot convert a stored version |
//! | [`probation`] | Judges a revision by its syncs |
//! | [`history`] | Which keys a revision has synced cleanly |

mod choice;
pub(crate) mod conversions;
pub(crate) mod history;
pub(crate) mod messages;
pub(crate) mod overrule;
pub(crate) mod probation;
pub(crate) mod record;
mod record_copy;
mod settle;
pub(crate) mod shadow;
pub(crate) mod shards;
pub(crate) mod state;
#[cfg(test)]
mod tests;
