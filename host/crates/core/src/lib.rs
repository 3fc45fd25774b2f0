//! The parts of Davit that know neither the Kubernetes client nor Wasmtime.
//!
//! An [`Informer`](cache::Informer) keeps objects as bytes. A [`Watch`](controller::Watch) turns
//! their changes into [`Key`]s on a [`Queue`](queue::Queue). A
//! [`Controller`](controller::Controller) hands each key to a [`Syncer`](controller::Syncer), whose
//! writes pass the [`Gate`](gate::Gate). A [`Supervisor`](supervisor::Supervisor) runs all of that
//! and stops it in order.

pub mod cache;
pub mod clock;
pub mod controller;
pub mod event;
pub mod gate;
pub mod guest;
pub mod health;
mod key;
pub mod memory;
pub mod metrics;
pub mod observer;
pub mod queue;
mod resource;
pub mod shards;
pub mod startup;
pub mod supervisor;
pub mod task;
#[cfg(test)]
mod test_support;
pub mod text;
pub mod watchdog;
pub mod webhook;

pub use key::Key;
pub use resource::{ResourceType, check_dns_name};

/// Any error, where its type is the embedder's choice.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a text or a value is refused. The message names the cause and the remedy.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidInput(String);

impl From<String> for InvalidInput {
    fn from(message: String) -> Self {
        Self(message)
    }
}

impl From<InvalidInput> for String {
    fn from(error: InvalidInput) -> Self {
        error.0
    }
}
