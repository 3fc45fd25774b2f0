//! Everything in Davit that talks to a Kubernetes cluster.

mod auth;
mod client;
mod connection;
mod deadline;
mod election;
mod events;
mod informer;
mod local;
mod names;
mod owner_check;

pub use auth::{AuthOptions, Refusal, Reviewer};
pub use client::{Client, ClientOptions, resource_path};
pub use connection::{ConnectError, ConnectOptions, detect_namespace, load_config};
pub use election::{ElectionError, ElectionOptions, Elector, default_identity};
pub use events::{EventOptions, EventSink, Events};
pub use informer::Informers;
pub use local::{LocalCluster, LocalClusterError};
pub use owner_check::OwnerCheck;
