//! How a host fails, and the exit status that goes with it.

use davit_cluster::{ConnectError, ElectionError, LocalClusterError};
use davit_core::{observer::ObserverError, supervisor::RunError};

use crate::{ConfigError, ManagerError};

/// Why a host did not start, or did not stop cleanly.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Options contradict each other, or the environment.
    #[error("{0}")]
    Options(String),
    /// The components' configuration is wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The kubeconfig is broken.
    #[error(transparent)]
    Connect(#[from] ConnectError),
    /// The election's settings are wrong.
    #[error(transparent)]
    Election(#[from] ElectionError),
    /// A file cannot be observed.
    #[error(transparent)]
    Observer(#[from] ObserverError),
    /// The servers could not be set up.
    #[error(transparent)]
    Manager(#[from] ManagerError),
    /// The local cluster did not start.
    #[error(transparent)]
    LocalCluster(#[from] LocalClusterError),
    /// The Wasm engine did not start.
    #[error("{0}")]
    Engine(String),
    /// A runnable failed, or outlasted the grace period.
    #[error(transparent)]
    Run(#[from] RunError),
    /// The start function failed during the stop.
    #[error("the start function failed: {0}")]
    Start(String),
}

impl Error {
    /// 2 for bad options or configuration, and 1 for any other failure.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Options(_)
            | Self::Config(_)
            | Self::Connect(_)
            | Self::Election(_)
            | Self::Observer(_) => 2,
            Self::Manager(
                ManagerError::InvalidPath(_)
                | ManagerError::DuplicatePath(_)
                | ManagerError::Certificate(_),
            ) => 2,
            _ => 1,
        }
    }
}
