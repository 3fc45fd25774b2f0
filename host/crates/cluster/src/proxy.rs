//! Which proxy the environment chooses for an address, by the rules of Go and so of kubectl.

use std::net::IpAddr;

use http::Uri;

/// `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`, each in upper case or else in lower case.
#[derive(Clone, Default)]
pub struct ProxyVariables {
    http: Option<Uri>,
    https: Option<Uri>,
    no_proxy: String,
}

impl ProxyVariables {
    /// The variables of this process.
    pub fn from_env() -> Self {
        Self::from_lookup(|name| std::env::var(name).ok())
    }

    /// The variables that `lookup` finds. As in Go, a proxy that is no address is ignored.
    pub fn from_lookup(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let read = |name: &str| {
            [name.to_owned(), name.to_lowercase()]
                .iter()
                .filter_map(|name| lookup(name))
                .find(|value| !value.is_empty())
        };
        let proxy = |name| match read(name)? {
            address if address.contains("://") => address.parse::<Uri>().ok(),
            address => format!("http://{address}").parse().ok(),
        };
        Self {
            http: proxy("HTTP_PROXY"),
            https: proxy("HTTPS_PROXY"),
            no_proxy: read("NO_PROXY").unwrap_or_default().to_lowercase(),
        }
    }

    /// The proxy for `target`, which may hold a user and a password. Loopback never has one.
    pub fn proxy_for(&self, target: &Uri) -> Option<&Uri> {
        let (proxy, default_port) = match target.scheme_str()? {
            "https" => (self.https.as_ref()?, 443),
            "http" => (self.http.as_ref()?, 80),
            _ => return None,
        };
        let host = bare_host(target).to_lowercase();
        let port = target.port_u16().unwrap_or(default_port);
        let mut entries = self.no_proxy.split(',').map(str::trim);
        let is_exempt = is_loopback(&host) || entries.any(|entry| exempts(entry, &host, port));
        (!is_exempt).then_some(proxy)
    }
}

/// The host, without the brackets of an IPv6 address.
pub(crate) fn bare_host(address: &Uri) -> &str {
    address.host().unwrap_or_default().trim_matches(['[', ']'])
}

pub(crate) fn stays_on_this_machine(config: &kube::Config) -> bool {
    is_loopback(bare_host(&config.cluster_url)) && config.proxy_url.is_none()
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || ip(host).is_some_and(|address| address.is_loopback())
}

fn ip(text: &str) -> Option<IpAddr> {
    text.parse::<IpAddr>().ok().map(|ip| ip.to_canonical())
}

/// Whether one entry of `NO_PROXY` covers the host. An entry that makes no sense covers nothing.
fn exempts(entry: &str, host: &str, port: u16) -> bool {
    if entry == "*" {
        return true;
    }
    if let Some((network, bits)) = entry.split_once('/') {
        return in_network(host, network, bits).unwrap_or(false);
    }
    let name = match entry.rsplit_once(':').filter(|_| ip(entry).is_none()) {
        Some((name, only)) if only.is_empty() || only.parse() == Ok(port) => name,
        Some(_) => return false,
        None => entry,
    };
    if let Some(address) = ip(name.trim_matches(['[', ']'])) {
        return ip(host) == Some(address);
    }
    if name.is_empty() || ip(host).is_some() {
        return false;
    }
    match name.strip_prefix("*.").or(name.strip_prefix('.')) {
        Some(parent) => host.ends_with(&format!(".{parent}")),
        None => host == name || host.ends_with(&format!(".{name}")),
    }
}

fn in_network(host: &str, network: &str, bits: &str) -> Option<bool> {
    let (differing, width): (u128, u32) = match (ip(host)?, ip(network)?) {
        (IpAddr::V4(host), IpAddr::V4(network)) => {
            ((host.to_bits() ^ network.to_bits()).into(), 32)
        }
        (IpAddr::V6(host), IpAddr::V6(network)) => (host.to_bits() ^ network.to_bits(), 128),
        _ => return None,
    };
    let free_bits = width.checked_sub(bits.parse().ok()?)?;
    Some(differing.checked_shr(free_bits).unwrap_or(0) == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(variables: &[(&str, &str)], target: &str) -> Option<String> {
        let lookup = |wanted: &str| {
            let found = variables.iter().find(|(name, _)| *name == wanted);
            found.map(|(_, value)| value.to_string())
        };
        ProxyVariables::from_lookup(lookup)
            .proxy_for(&target.parse().unwrap())
            .map(Uri::to_string)
    }

    #[test]
    fn each_scheme_has_its_own_variable_and_upper_case_wins_unless_it_is_empty() {
        let variables = [
            ("HTTPS_PROXY", "socks5://upper:1"),
            ("https_proxy", "lower:1"),
            ("HTTP_PROXY", ""),
            ("http_proxy", "plain:1"),
        ];
        assert_eq!(
            chosen(&variables, "https://a").unwrap(),
            "socks5://upper:1/"
        );
        assert_eq!(chosen(&variables, "http://a").unwrap(), "http://plain:1/");
        assert_eq!(chosen(&variables[..2], "http://a"), None);
    }

    #[test]
    fn no_proxy_exempts_domains_addresses_networks_and_ports() {
        for (no_proxy, target, is_exempt) in [
            ("", "localhost", true),
            ("", "127.8.0.1", true),
            ("", "[::1]", true),
            (",,:1, ", "a.example", false),
            ("b, *", "a.example", true),
            ("A.example", "a.EXAMPLE", true),
            ("a.example", "b.a.example", true),
            ("a.example", "ba.example", false),
            (".a.example", "a.example", false),
            ("*.a.example", "b.a.example", true),
            ("a.example:443", "a.example", true),
            ("a.example:443", "a.example:6443", false),
            ("2.3", "10.1.2.3", false),
            ("10.1.2.3:6443", "10.1.2.3:6443", true),
            ("10.9.9.9/8", "10.1.2.3", true),
            ("10.0.0.0/16,10.0.0.0/33", "10.1.2.3", false),
            ("fd00::1", "[fd00:0::1]", true),
            ("[fd00::1]:443", "[fd00::1]", true),
            ("::/0", "[fd00::1]", true),
            ("::/0", "10.1.2.3", false),
        ] {
            let variables = [("HTTPS_PROXY", "proxy:1"), ("no_proxy", no_proxy)];
            let proxy = chosen(&variables, &format!("https://{target}"));
            assert_eq!(proxy.is_none(), is_exempt, "{no_proxy} for {target}");
        }
    }
}
