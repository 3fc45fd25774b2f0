//! Runs components: loads their revisions, swaps them, and rolls bad ones back.
//!
//! [`set`] starts one [`driver`] for each component. The driver does the I/O for a [`rollout`]
//! state machine, which makes every decision.

mod context;
mod controllers;
pub(crate) mod decisions;
mod driver;
mod first_start;
mod observer;
mod probation_task;
mod restarts;
pub(crate) mod revision;
pub(crate) mod rollout;
mod set;
mod setup_runner;
mod shadow_task;
pub(crate) mod store;

pub(crate) use self::{context::Services, set::ComponentSet, setup_runner::SetupRunner};
