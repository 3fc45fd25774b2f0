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
mod summary;
mod verdict;
mod webhooks;

pub(crate) use self::{
    cluster_check::ClusterCheck,
    component::Phase,
    component::{ComponentState, RevisionState, StartProgress},
    controllers::ControllerRegistry,
    registry::StatusRegistry,
    rollout::ProbationStatus,
    summary::Summary,
};

/// The time, as `/status` writes it.
pub(crate) fn now() -> String {
    format!("{:.3}", jiff::Timestamp::now())
}
