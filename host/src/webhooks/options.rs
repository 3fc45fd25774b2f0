//! How a host serves webhooks, and how the API server reaches it.

use std::{path::PathBuf, time::Duration};

use davit_core::{InvalidInput, check_dns_name, text};
use http::Uri;
use serde_json::{Value, json};

use crate::BindAddress;

const SHORTEST_LIFETIME: Duration = Duration::from_secs(30);
const LONGEST_LIFETIME: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// The settings of the webhook server.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WebhookOptions {
    /// Where the server listens; `:9443` by default.
    pub address: BindAddress,
    /// Where the API server reaches it. Without one, nothing is registered.
    pub endpoint: Option<Endpoint>,
    /// A folder with `tls.crt`, `tls.key` and perhaps `ca.crt`, which are reloaded. By default the
    /// host makes its own.
    pub certificate_dir: Option<PathBuf>,
    /// How long the host's own CA and certificate are valid; a year by default. They are replaced
    /// after two thirds of that.
    pub certificate_lifetime: Duration,
    /// How long requests are still accepted after a stop has begun; 5 s by default.
    pub shutdown_delay: Duration,
    /// Lets the pods and workloads of the host's namespace pass through its webhooks; off by
    /// default, since the host could then keep its own pods from starting.
    pub admits_own_pods: bool,
    /// Names the registrations and the Secret. By default the election's id, or else `davit`.
    pub id: Option<String>,
}

impl Default for WebhookOptions {
    fn default() -> Self {
        Self {
            address: BindAddress::all_interfaces(9443),
            endpoint: None,
            certificate_dir: None,
            certificate_lifetime: Duration::from_secs(365 * 24 * 3600),
            shutdown_delay: Duration::from_secs(5),
            admits_own_pods: false,
            id: None,
        }
    }
}

impl WebhookOptions {
    /// For a throwaway API server on this machine: a free port on loopback, and no Secret. Such a
    /// host also applies its components' CRDs.
    pub fn local() -> Self {
        Self {
            address: BindAddress::loopback(),
            endpoint: Some(Endpoint::Local),
            admits_own_pods: true,
            ..Self::default()
        }
    }

    /// Whether `/readyz` stands for the webhook server, rather than for the components.
    pub(crate) fn decides_readiness(&self) -> bool {
        self.endpoint != Some(Endpoint::Local)
    }

    /// Whether replicas share their certificate in a Secret.
    pub(crate) fn uses_secret(&self) -> bool {
        self.certificate_dir.is_none() && !matches!(self.endpoint, None | Some(Endpoint::Local))
    }

    pub(crate) fn validate(&self) -> Result<(), String> {
        if !(SHORTEST_LIFETIME..=LONGEST_LIFETIME).contains(&self.certificate_lifetime) {
            return Err("--webhook-cert-lifetime must be from 30 s to 100 years".into());
        }
        self.id
            .iter()
            .try_for_each(|id| check_dns_name("the id", id))
    }
}

/// Where the API server reaches the webhook server.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Endpoint {
    /// A Service in the host's namespace. See [`Self::service`].
    #[non_exhaustive]
    Service {
        /// The Service's name.
        name: String,
        /// The Service's port.
        port: u16,
    },
    /// See [`Self::url`].
    #[non_exhaustive]
    Url(Uri),
    /// The listener itself, on loopback.
    Local,
}

impl Endpoint {
    /// `NAME`, or `NAME:PORT` for another port than 443.
    pub fn service(text: &str) -> Result<Self, InvalidInput> {
        let (name, port) = text.split_once(':').unwrap_or((text, "443"));
        match (text::check_namespace(name), port.parse()) {
            (Ok(()), Ok(port @ 1..)) => Ok(Self::Service { name: name.into(), port }),
            _ => Err("write the name of a Service in the host's namespace, such as davit-webhooks or davit-webhooks:8443".to_owned().into()),
        }
    }

    /// `https://HOST[:PORT][/PATH]`.
    pub fn url(text: &str) -> Result<Self, InvalidInput> {
        let url = text.parse::<Uri>().ok().filter(|url| {
            url.scheme_str() == Some("https")
                && url.host().is_some_and(|host| !host.is_empty())
                && !text.contains(['@', '?', '#'])
        });
        let problem = "write https://HOST[:PORT][/PATH], with no user, query or fragment";
        url.map(Self::Url).ok_or_else(|| problem.to_owned().into())
    }

    /// What the certificate must be valid for.
    pub(super) fn server_name(&self, namespace: &str) -> String {
        match self {
            Self::Service { name, .. } => format!("{name}.{namespace}.svc"),
            Self::Url(url) => url
                .host()
                .unwrap_or_default()
                .trim_matches(['[', ']'])
                .into(),
            Self::Local => "127.0.0.1".into(),
        }
    }
}

/// An [`Endpoint`], with what a registration needs beside it.
#[derive(Clone)]
pub(crate) struct Address {
    pub(crate) endpoint: Endpoint,
    pub(crate) namespace: String,
    /// The listener's port.
    pub(crate) port: u16,
}

impl Address {
    /// The `clientConfig` for `path`, without a `caBundle`.
    pub(crate) fn client_config(&self, path: &str) -> Value {
        match &self.endpoint {
            Endpoint::Service { name, port } => {
                json!({"service": {"namespace": self.namespace, "name": name, "port": port, "path": path}})
            }
            Endpoint::Url(url) => {
                json!({"url": format!("{}{path}", url.to_string().trim_end_matches('/'))})
            }
            Endpoint::Local => json!({"url": format!("https://127.0.0.1:{}{path}", self.port)}),
        }
    }
}
