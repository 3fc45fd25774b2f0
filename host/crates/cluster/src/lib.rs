//! Everything in Davit that talks to a Kubernetes cluster.

mod client;
mod connection;

pub use client::{Client, ClientOptions, resource_path};
pub use connection::{ConnectError, ConnectOptions, detect_namespace, load_config};
