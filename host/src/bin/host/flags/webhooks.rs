//! The flags on webhooks and CRDs.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use davit_host::{
    Error, Options,
    units::parse_duration,
    webhook::{Endpoint, WebhookOptions},
};

use super::manager::{Listener, parse_listener};

#[derive(Args)]
#[command(next_help_heading = "Webhooks and CRDs")]
pub(crate) struct WebhookFlags {
    /// Serve webhooks, and register them under this Service of the host's namespace
    #[arg(long, env = "DAVIT_WEBHOOK_SERVICE", value_name = "NAME[:PORT]", value_parser = Endpoint::service)]
    webhook_service: Option<Endpoint>,
    /// Serve webhooks, and register them under this URL
    #[arg(long, env = "DAVIT_WEBHOOK_URL", value_name = "URL", value_parser = Endpoint::url, conflicts_with = "webhook_service")]
    webhook_url: Option<Endpoint>,
    /// Serve webhooks here; 0 for nowhere [default: :9443 with a Service, a URL or a folder]
    #[arg(long, env = "DAVIT_WEBHOOK_BIND_ADDRESS", value_name = "ADDRESS", value_parser = parse_listener)]
    webhook_bind_address: Option<Listener>,
    /// A folder with tls.crt, tls.key and ca.crt, which are reloaded [default: the host makes its
    /// own]
    #[arg(long, env = "DAVIT_WEBHOOK_CERT_PATH", value_name = "DIR")]
    webhook_cert_path: Option<PathBuf>,
    /// How long the host's own CA and certificate are valid; they are replaced after two thirds
    #[arg(long, env = "DAVIT_WEBHOOK_CERT_LIFETIME", value_name = "DURATION", default_value = "8760h", value_parser = parse_duration)]
    webhook_cert_lifetime: Duration,
    /// How long requests are still accepted after a stop has begun
    #[arg(long, env = "DAVIT_WEBHOOK_SHUTDOWN_DELAY", value_name = "DURATION", default_value = "5s", value_parser = parse_duration)]
    webhook_shutdown_delay: Duration,
    /// Let the pods and workloads of the host's own namespace pass through its webhooks
    #[arg(long, env = "DAVIT_WEBHOOK_OWN_PODS")]
    webhook_own_pods: bool,
    /// For a throwaway API server on this machine: serve webhooks on loopback, register them, and
    /// apply CRDs. --local-cluster implies this
    #[arg(long, env = "DAVIT_LOCAL_WEBHOOKS")]
    pub(crate) local_webhooks: bool,
    /// Apply the CRDs that components carry, except those of components with `grants` or
    /// `namespaces`
    #[arg(long, env = "DAVIT_APPLY_CRDS")]
    apply_crds: bool,
}

impl WebhookFlags {
    /// Call this after the cluster's flags are applied.
    pub(super) fn apply(self, options: &mut Options, id: &str) -> Result<(), Error> {
        options.apply_crds = self.apply_crds;
        let endpoint = self.webhook_service.or(self.webhook_url);
        let is_local = endpoint.is_none() && (self.local_webhooks || options.local_cluster);
        let is_asked_for = endpoint.is_some() || self.webhook_cert_path.is_some();
        let mut webhooks = if is_local {
            WebhookOptions::local()
        } else {
            WebhookOptions::default()
        };
        match self.webhook_bind_address {
            Some(None) if is_asked_for => {
                return Err(Error::Options("--webhook-bind-address=0 serves no webhooks; leave it out, or the other --webhook flags".into()));
            }
            Some(None) => return Ok(()),
            None if !is_asked_for && !is_local => return Ok(()),
            Some(Some(address)) => webhooks.address = address,
            None => {}
        }
        webhooks.endpoint = endpoint.or(webhooks.endpoint);
        webhooks.certificate_dir = self.webhook_cert_path;
        webhooks.certificate_lifetime = self.webhook_cert_lifetime;
        webhooks.shutdown_delay = self.webhook_shutdown_delay;
        webhooks.admits_own_pods |= self.webhook_own_pods;
        webhooks.id = Some(id.into());
        options.webhooks = Some(webhooks);
        Ok(())
    }
}
