//! Where outbound HTTP may go.

use std::{fmt, net::Ipv6Addr, str::FromStr};

use crate::{InvalidInput, text::quoted};

/// `host`, `host:port` or `*.domain`.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct HostPattern {
    host: String,
    subdomains: bool,
    port: Option<u16>,
}

impl FromStr for HostPattern {
    type Err = InvalidInput;

    fn from_str(text: &str) -> Result<Self, InvalidInput> {
        let (subdomains, rest) = text
            .strip_prefix("*.")
            .map_or((false, text), |rest| (true, rest));
        let (host, port) = match rest.rsplit_once(':') {
            Some((host, port)) if !rest.ends_with(']') => (host, Some(port)),
            _ => (rest, None),
        };
        let is_host = match host
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
        {
            Some(address) => !subdomains && address.parse::<Ipv6Addr>().is_ok(),
            None => host
                .strip_suffix('.')
                .unwrap_or(host)
                .split('.')
                .all(is_label),
        };
        match port.map(str::parse).transpose() {
            Ok(port) if is_host && !rest.contains('+') => Ok(Self {
                host: host.to_ascii_lowercase(),
                subdomains,
                port,
            }),
            _ => Err(format!(
                "{} is not like `example.com`, `example.com:8443` or `*.example.com`",
                quoted(text)
            )
            .into()),
        }
    }
}

fn is_label(text: &str) -> bool {
    !text.is_empty()
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_')
}

impl HostPattern {
    pub(super) fn matches(&self, uri: &http::Uri) -> bool {
        let default_port = if uri.scheme_str() == Some("http") {
            80
        } else {
            443
        };
        let host = uri.host().unwrap_or_default().to_ascii_lowercase();
        let same_host = match host.strip_suffix(&self.host) {
            Some(prefix) if self.subdomains => prefix.ends_with('.'),
            Some(prefix) => prefix.is_empty(),
            None => false,
        };
        same_host && uri.port_u16().unwrap_or(default_port) == self.port.unwrap_or(default_port)
    }

    /// Whether this pattern matches everything that `other` matches.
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
        write!(
            f,
            "{}{}",
            if self.subdomains { "*." } else { "" },
            self.host
        )?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}
