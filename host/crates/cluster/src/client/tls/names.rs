//! A certificate's alternative names, and a CA's constraints on them, by the rules of Go.

use std::net::IpAddr;

use rustls::pki_types::ServerName;

use super::certificate::{fields, sequence, value};

const EMAIL_TAG: u8 = 0x81;
const DNS_TAG: u8 = 0x82;
const URI_TAG: u8 = 0x86;
const IP_TAG: u8 = 0x87;
const PERMITTED_TAG: u8 = 0xa0;
const EXCLUDED_TAG: u8 = 0xa1;

/// A name of one of the kinds that Go handles, or a constraint on names of that kind.
#[derive(Clone, Copy)]
pub(super) enum Name<'a> {
    Dns(&'a str),
    Email(&'a str),
    /// Only the host, which may be empty.
    Uri(&'a str),
    /// In a constraint, the address is followed by its mask.
    Ip(&'a [u8]),
}

impl<'a> Name<'a> {
    /// Reads a `subjectAltName` extension. Names of other kinds are skipped.
    pub(super) fn parse_all(extension: &'a [u8]) -> Option<Vec<Self>> {
        let mut names = Vec::new();
        for element in sequence(extension)? {
            let content = value(element)?;
            names.push(match element[0] {
                DNS_TAG => Self::Dns(ascii(content)?),
                EMAIL_TAG => Self::Email(ascii(content)?),
                URI_TAG => Self::Uri(host_of(ascii(content)?)?),
                IP_TAG => ip(content).map(|_| Self::Ip(content))?,
                _ => continue,
            });
        }
        Some(names)
    }

    pub(super) fn identifies(self, server: &ServerName) -> bool {
        match (self, server) {
            (Self::Ip(bytes), ServerName::IpAddress(address)) => {
                ip(bytes) == Some(IpAddr::from(*address).to_canonical())
            }
            (Self::Dns(name), ServerName::DnsName(host)) => {
                let host: &str = host.as_ref();
                let host = host.strip_suffix('.').unwrap_or(host);
                match name.strip_prefix("*.") {
                    Some(parent) => has_parent(host, parent),
                    None => name.eq_ignore_ascii_case(host),
                }
            }
            _ => false,
        }
    }

    pub(super) fn text(self) -> String {
        match self {
            Self::Dns(text) | Self::Email(text) | Self::Uri(text) => text.escape_debug().collect(),
            Self::Ip(bytes) => ip(bytes).map(|ip| ip.to_string()).unwrap_or_default(),
        }
    }

    /// A name that cannot be compared is refused below a CA with constraints of any kind.
    fn is_comparable(self) -> bool {
        match self {
            Self::Dns(name) => is_domain(name),
            Self::Email(address) => mailbox(address).is_some(),
            Self::Uri(host) => {
                !host.is_empty() && !host.starts_with('[') && host.parse::<IpAddr>().is_err()
            }
            Self::Ip(_) => true,
        }
    }

    /// `None` if `constraint` is about another kind of name.
    fn is_within(self, constraint: Self) -> Option<bool> {
        Some(match (self, constraint) {
            (Self::Dns(name), Self::Dns(domain)) | (Self::Uri(name), Self::Uri(domain)) => {
                is_in_domain(name, domain)
            }
            (Self::Email(address), Self::Email(constraint)) => {
                let (user, host) = mailbox(address)?;
                match mailbox(constraint) {
                    Some((only, domain)) => user == only && host.eq_ignore_ascii_case(domain),
                    None => is_in_domain(host, constraint),
                }
            }
            (Self::Ip(address), Self::Ip(range)) => {
                let (network, mask) = range.split_at(range.len() / 2);
                address.len() == mask.len()
                    && (0..mask.len()).all(|i| (address[i] ^ network[i]) & mask[i] == 0)
            }
            _ => return None,
        })
    }

    /// Unlike [`Self::is_within`], also true of a wildcard that covers the constraint's domain.
    fn overlaps(self, constraint: Self) -> bool {
        if let (Self::Dns(name), Self::Dns(domain)) = (self, constraint)
            && let Some(parent) = name.strip_prefix("*.")
            && has_parent(domain, parent)
        {
            return true;
        }
        self.is_within(constraint) == Some(true)
    }
}

#[derive(Default)]
pub(super) struct NameConstraints<'a> {
    permitted: Vec<Name<'a>>,
    excluded: Vec<Name<'a>>,
    /// Whether a constraint is on a kind of name that Go ignores, such as a directory name.
    pub(super) has_unhandled_kind: bool,
}

impl<'a> NameConstraints<'a> {
    pub(super) fn parse(extension: &'a [u8]) -> Option<Self> {
        let lists = sequence(extension)?;
        let tags: Vec<_> = lists.iter().map(|list| list[0]).collect();
        if !matches!(
            tags[..],
            [PERMITTED_TAG | EXCLUDED_TAG] | [PERMITTED_TAG, EXCLUDED_TAG]
        ) {
            return None;
        }
        let mut this = Self::default();
        for list in lists {
            for subtree in fields(list)? {
                let base = *sequence(subtree)?.first()?;
                let content = value(base)?;
                let constraint = match base[0] {
                    DNS_TAG => Name::Dns(domain_constraint(content)?),
                    EMAIL_TAG if content.contains(&b'@') => {
                        Name::Email(ascii(content).filter(|text| mailbox(text).is_some())?)
                    }
                    EMAIL_TAG => Name::Email(domain_constraint(content)?),
                    URI_TAG => Name::Uri(
                        domain_constraint(content)
                            .filter(|host| host.parse::<IpAddr>().is_err())?,
                    ),
                    IP_TAG => is_ip_range(content).then_some(Name::Ip(content))?,
                    _ => {
                        this.has_unhandled_kind = true;
                        continue;
                    }
                };
                match list[0] {
                    PERMITTED_TAG => this.permitted.push(constraint),
                    _ => this.excluded.push(constraint),
                }
            }
        }
        (this.count() > 0 || this.has_unhandled_kind).then_some(this)
    }

    pub(super) fn count(&self) -> usize {
        self.permitted.len() + self.excluded.len()
    }

    pub(super) fn allow(&self, name: Name) -> bool {
        let permitted = self.permitted.iter();
        // `None` if no constraint is about this kind of name, which leaves the kind free.
        let is_permitted = permitted
            .filter_map(|constraint| name.is_within(*constraint))
            .max();
        name.is_comparable()
            && is_permitted != Some(false)
            && !self
                .excluded
                .iter()
                .any(|constraint| name.overlaps(*constraint))
    }
}

fn ascii(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|text| text.is_ascii())
}

fn ip(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    let address = v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
    address.ok().map(|address| address.to_canonical())
}

/// An address, and a mask whose ones all come first.
fn is_ip_range(range: &[u8]) -> bool {
    let mask = range[range.len() / 2..].iter();
    let bits = mask.flat_map(|byte| (0..8).rev().map(move |bit| (byte >> bit) & 1));
    matches!(range.len(), 8 | 32) && bits.is_sorted_by(|earlier, later| earlier >= later)
}

/// Go also takes the empty name for a domain.
fn is_domain(name: &str) -> bool {
    let is_label = |label: &str| !label.is_empty() && label.bytes().all(|b| b.is_ascii_graphic());
    name.is_empty() || name.split('.').all(is_label)
}

fn domain_constraint(bytes: &[u8]) -> Option<&str> {
    ascii(bytes).filter(|text| *text != "." && is_domain(text.strip_prefix('.').unwrap_or(text)))
}

fn has_parent(name: &str, parent: &str) -> bool {
    name.split_once('.')
        .is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(parent))
}

/// A `domain` that begins with a dot holds only its subdomains. An empty one holds every name.
fn is_in_domain(name: &str, domain: &str) -> bool {
    let Some(start) = name.len().checked_sub(domain.len()) else {
        return false;
    };
    let (before, end) = name.split_at(start);
    let is_at_label = before.is_empty() || before.ends_with('.') || domain.starts_with('.');
    domain.is_empty() || (is_at_label && end.eq_ignore_ascii_case(domain))
}

/// The user, without quotes and escapes, and the domain of an email address.
fn mailbox(address: &str) -> Option<(String, &str)> {
    let (user, domain) = address.rsplit_once('@')?;
    let quoted = user
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'));
    let is_plain =
        !user.is_empty() && is_domain(user) && !user.contains(|c| "\"(),:;<>@[]".contains(c));
    let user = quoted.or(is_plain.then_some(user))?;
    is_domain(domain).then(|| (user.replace('\\', ""), domain))
}

/// The host of a URI, or `None` if the URI is malformed.
fn host_of(uri: &str) -> Option<&str> {
    if uri.contains(|character: char| character.is_ascii_control()) {
        return None;
    }
    let uri = uri.split(['?', '#']).next()?;
    let rest = match uri.split_once(':') {
        Some((scheme, rest)) if !scheme.contains('/') => rest,
        _ => uri,
    };
    let Some(rest) = rest.strip_prefix("//") else {
        return Some("");
    };
    let authority = rest.split('/').next()?.rsplit('@').next()?;
    let host = match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => port
            .bytes()
            .all(|byte| byte.is_ascii_digit())
            .then_some(host)?,
        _ => authority,
    };
    // An escape could hide an excluded host.
    (is_domain(host) && !host.contains('%')).then_some(host)
}
