//! Gardener's owner check: work goes on only while DNS still names this cluster as the owner.

use std::{net::SocketAddr, sync::Arc};

use async_trait::async_trait;
use davit_core::{
    BoxError,
    guest::imports::ApiError,
    text::quoted,
    watchdog::{Checker, CheckerFactory},
};
use hickory_resolver::{
    TokioResolver,
    config::{NameServerConfig, ResolveHosts, ResolverConfig},
    net::{NetError, runtime::TokioRuntimeProvider},
    proto::rr::{Name, RData},
};
use serde::Deserialize;

use crate::{
    Client,
    names::{is_dns_label, is_dns_subdomain},
};

/// Makes checkers from the DNSRecord `OWNER-owner`, on which it needs `get`.
///
/// A check is true while the first TXT record of the record's `spec.name` equals its
/// `spec.values[0]`; a lookup that fails or finds nothing is an error. Where there is no such
/// DNSRecord, or no such kind, work is not guarded.
pub struct OwnerCheck {
    client: Client,
    name_server: Option<SocketAddr>,
}

#[derive(Debug, thiserror::Error)]
enum OwnerError {
    #[error("no DNSRecord can be named {0} in namespace {1}; both must be DNS names")]
    InvalidName(String, String),
    #[error("cannot read the DNSRecord {0}")]
    Read(String, #[source] ApiError),
    #[error("the DNSRecord {0} needs a DNS name in spec.name and the owner's ID in spec.values")]
    Incomplete(String),
    #[error("cannot set up a DNS resolver; name a name server")]
    Resolver(#[source] NetError),
    #[error("cannot look up the TXT record of {0}")]
    Lookup(String, #[source] NetError),
    #[error("{0} has no TXT record")]
    NoText(String),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DnsRecord {
    spec: DnsRecordSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DnsRecordSpec {
    name: String,
    values: Vec<String>,
}

impl OwnerCheck {
    /// Looks up through `name_server`, or if that is `None`, as the system is configured.
    #[doc(hidden)]
    pub fn new(client: Client, name_server: Option<SocketAddr>) -> Self {
        Self {
            client,
            name_server,
        }
    }
}

#[async_trait]
impl CheckerFactory for OwnerCheck {
    async fn checker(
        &self,
        namespace: &str,
        owner: &str,
    ) -> Result<Option<Arc<dyn Checker>>, BoxError> {
        let record = format!("{owner}-owner");
        if !is_dns_label(namespace) || !is_dns_subdomain(&record) {
            return Err(OwnerError::InvalidName(quoted(&record), quoted(namespace)).into());
        }
        let path = format!(
            "/apis/extensions.gardener.cloud/v1alpha1/namespaces/{namespace}/dnsrecords/{record}"
        );
        let spec = match self.client.get::<DnsRecord>(&path).await {
            Ok(found) => found.spec,
            Err(error) if error.is_not_found() => return Ok(None),
            Err(error) => return Err(OwnerError::Read(record, error).into()),
        };
        let name = Name::from_ascii(&spec.name)
            .ok()
            .filter(|name| name.num_labels() > 0);
        let (Some(mut name), Some(expected)) = (name, spec.values.into_iter().next()) else {
            return Err(OwnerError::Incomplete(record).into());
        };
        // Otherwise a record under one of the pod's search domains could answer in its place.
        name.set_fqdn(true);
        Ok(Some(Arc::new(TextCheck {
            name,
            expected,
            name_server: self.name_server,
        })))
    }
}

struct TextCheck {
    name: Name,
    expected: String,
    name_server: Option<SocketAddr>,
}

impl TextCheck {
    /// Each check has a resolver of its own, so no answer is cached and none is kept between
    /// checks.
    fn resolver(&self) -> Result<TokioResolver, NetError> {
        let mut builder = match self.name_server {
            None => TokioResolver::builder_tokio()?,
            Some(address) => {
                let mut server = NameServerConfig::udp_and_tcp(address.ip());
                server
                    .connections
                    .iter_mut()
                    .for_each(|connection| connection.port = address.port());
                let config = ResolverConfig::from_name_servers(vec![server]);
                TokioResolver::builder_with_config(config, TokioRuntimeProvider::default())
            }
        };
        builder.options_mut().use_hosts_file = ResolveHosts::Never;
        builder.build()
    }
}

#[async_trait]
impl Checker for TextCheck {
    async fn check(&self) -> Result<bool, BoxError> {
        let resolver = self.resolver().map_err(OwnerError::Resolver)?;
        let lookup = resolver.txt_lookup(self.name.clone()).await;
        let lookup = lookup.map_err(|error| OwnerError::Lookup(self.name.to_string(), error))?;
        let text = lookup
            .answers()
            .iter()
            .find_map(|record| match &record.data {
                RData::TXT(text) => Some(text.txt_data.concat()),
                _ => None,
            });
        Ok(
            text.ok_or_else(|| OwnerError::NoText(self.name.to_string()))?
                == self.expected.as_bytes(),
        )
    }
}
