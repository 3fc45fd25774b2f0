//! Davit as a library: run Wasm components and native controllers in one process.
//!
//! [`Builder`] is the way in. It connects to the cluster, serves probes and metrics, elects a
//! leader, runs components, and hands a [`StartContext`] to your own start function. Beneath it,
//! [`Manager`] runs tasks and servers without knowing Kubernetes, and [`core`] has the controller
//! loop.
//!
//! What this reference shows is kept compatible. Hidden items, and the crates beneath this one, serve
//! the `host` binary and may change in any release.
//!
//! ```no_run
//! use davit_host::{Builder, ComponentConfig, Options};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let guest = ComponentConfig::new("replicator", "replicator.wasm".parse()?);
//! let host = Builder::new(Options::default()).component(guest).build().await?;
//! host.manager().stop_on_signals()?;
//! host.serve().await?;
//! # Ok(())
//! # }
//! ```

mod builder;
mod components;
mod config;
mod control_thread;
pub mod core;
#[doc(hidden)]
pub mod diff;
mod election;
mod environment;
mod error;
mod external;
mod file_events;
mod liveness;
mod manager;
mod options;
#[doc(hidden)]
pub mod overrule;
#[doc(hidden)]
pub mod preflight;
#[doc(hidden)]
pub mod recording;
mod redaction;
mod server;
mod shadow;
mod signals;
mod sources;
mod start;
mod status;
mod tenants;
#[doc(hidden)]
pub mod units;
mod webhooks;

pub use builder::{Builder, Host};
pub use config::{
    Allowance, ComponentConfig, ConfigError, ControllerConfig, OciReference, ProcessConfig, Shadow,
    ShadowLimits, Source,
};
pub use davit_core::{
    InvalidInput,
    guest::grants::{Grant, HostPattern, Rule},
    guest::limits::{Limit, Limits},
};
pub use error::Error;
pub use manager::{Manager, ManagerError, ManagerOptions};
pub use options::{Election, OciOptions, Options, RecordingOptions};
pub use server::{BindAddress, Certificate};
pub use sources::signature::VerifyKey;
#[doc(hidden)]
pub use sources::{Pushed, push};
pub use start::{StartContext, target};
/// The versions of the crates whose types appear in this one's interface.
#[doc(no_inline)]
pub use {async_trait, axum, k8s_openapi, kube, prometheus, tokio_util, tracing};

/// The options of what talks to the cluster, and the local cluster.
pub mod cluster {
    pub use davit_cluster::{
        AuthOptions, ClientOptions, ConnectError, ConnectOptions, ElectionError, EventOptions,
        LocalCluster, LocalClusterError, OwnerCheck,
    };
}

#[cfg(feature = "protobuf")]
pub use davit_cluster::protobuf;

/// The webhook server, and webhooks in native code. See [`Builder::admission_webhook`].
pub mod webhook {
    pub use davit_core::{
        guest::declaration::{
            AdmissionOperation, ConversionDeclaration, FailurePolicy, MatchCondition,
            WebhookDeclaration, WebhookRule, WebhookType,
        },
        webhook::{AdmissionRequest, Verdict},
    };

    pub use crate::webhooks::options::{Endpoint, WebhookOptions};
    #[doc(hidden)]
    pub use crate::webhooks::registration::unregister::{Unregistered, unregister};
}

/// How guests are compiled.
pub mod wasm {
    pub use davit_wasm::{CompileOptions, compile_as_child};
}

/// What a program with native controllers mostly needs.
pub mod prelude {
    pub use davit_core::{
        BoxError, Key,
        cache::{Cache, Query},
        controller::{Action, FilterFuncs, SyncContext, SyncError, Syncer, Trigger, Watch},
        event::Event,
        supervisor::RunContext,
    };

    pub use crate::{Builder, ComponentConfig, Election, Options, StartContext, target};
}
