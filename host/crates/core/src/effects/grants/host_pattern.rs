//! Where outbound HTTP may go.

use std::{fmt, str::FromStr};

use crate::text::quoted;

/// `host`, `host:port` or `*.domain`.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct HostPattern {
    host: String,
    subdomains: bool,
    port: Option<u16>,
}

impl FromStr for HostPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (subdomains, rest) = text.strip_prefix("*.").map_or((false, text), |rest| (true, rest));
        let authority = rest.parse::<http::uri::Authority>().ok().filter(|it| {
            let port = it.port().map(|port| format!(":{port}")).unwrap_or_default();
            !it.host().is_empty() && !rest.contains('*') && rest == format!("{}{port}", it.host())
        });
        let authority = authority.ok_or_else(|| {
            format!("{} is not like `example.com`, `example.com:8443` or `*.example.com`", quoted(text))
        })?;
        Ok(Self { host: authority.host().to_ascii_lowercase(), subdomains, port: authority.port_u16() })
    }
}

impl HostPattern {
    pub(super) fn matches(&self, uri: &http::Uri) -> bool {
        let default_port = if uri.scheme_str() == Some("http") { 80 } else { 443 };
        let host = uri.host().unwrap_or_default().to_ascii_lowercase();
        let same_host = match host.strip_suffix(&self.host) {
            Some(prefix) if self.subdomains => prefix.ends_with('.'),
            Some(prefix) => prefix.is_empty(),
            None => false,
        };
        same_host && uri.port_u16().unwrap_or(default_port) == self.port.unwrap_or(default_port)
    }

    /// Whether everything that `other` matches, this matches too.
    pub(super) fn covers(&self, other: &Self) -> bool {
        let same_host = match other.host.strip_suffix(&self.host) {
            Some("") => self.subdomains == other.subdomains,
            Some(prefix) => self.subdomains && prefix.ends_with('.'),
            None => false,
        };
        same_host && self.port == other.port
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.subdomains { "*." } else { "" }, self.host)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}
