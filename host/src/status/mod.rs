//! What `/status` shows, and the readiness of each component.

mod component;
mod controllers;
mod history;
mod informers;
mod registry;
mod rollout;

pub(crate) use self::{
    component::{ComponentState, RevisionState, StartProgress},
    controllers::ControllerRegistry,
    registry::StatusRegistry,
    rollout::ProbationStatus,
};

/// The time, as `/status` writes it.
pub(crate) fn now() -> String {
    format!("{:.3}", jiff::Timestamp::now())
}
