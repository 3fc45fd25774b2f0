//! Everything in Davit that talks to a Kubernetes cluster.

mod auth;
mod client;
mod client_ca;
mod connection;
mod deadline;
mod effects;
mod election;
mod events;
mod informer;
mod local;
mod names;
mod owner_check;
mod proxy;
mod readiness;
pub mod sharding;

pub use auth::{AuthOptions, Refusal, Reviewer};
#[cfg(feature = "protobuf")]
pub use client::protobuf;
pub use client::tls::{
    callers::optional_client_certificate, check_server_certificate, external_tls_config,
};
pub use client::{Client, ClientOptions, resource_path};
pub use client_ca::CLIENT_CA_CONFIG_MAP;
pub use connection::{ConnectError, ConnectOptions, detect_namespace, load_config, server_of};
pub use effects::{Author, ClusterImports, dry_run};
pub use election::{ElectionError, ElectionOptions, Elector, default_identity};
pub use events::{EventOptions, EventSink, Events};
pub use informer::Informers;
pub use local::{LocalCluster, LocalClusterError};
pub use owner_check::OwnerCheck;
pub use proxy::ProxyVariables;
#[doc(hidden)]
pub use readiness::Readiness;

/// The process's rustls provider. If it has none yet, ring becomes it.
pub fn crypto_provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    #[allow(deprecated, reason = "ring is the one provider in this build")]
    let ring = rustls::crypto::ring::default_provider();
    // Fails if there is a provider already, which is as good.
    let _ = ring.clone().install_default();
    rustls::crypto::CryptoProvider::get_default()
        .cloned()
        .unwrap_or_else(|| ring.into())
}
