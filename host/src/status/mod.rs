//! What `/status` shows, and the readiness of each component.

mod checks;
mod cluster_check;
mod component;
mod controllers;
mod findings;
mod history;
mod informers;
mod memory;
mod registry;
mod rollout;
mod serve;
mod shards;
mod verdict;
mod webhooks;

pub(crate) use self::{
    cluster_check::ClusterCheck,
    component::{ComponentState, RevisionState, StartProgress},
    controllers::ControllerRegistry,
    registry::StatusRegistry,
    rollout::ProbationStatus,
};

/// The time, as `/status` writes it.
pub(crate) fn now() -> String {
    format!("{:.3}", jiff::Timestamp::now())
}
