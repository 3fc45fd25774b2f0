//! What a guest may name: hosts, and the parts of a call.

use std::net::Ipv6Addr;

use davit_properties::{check_parser, matching, near};
use proptest::prelude::*;
use serde_json::json;

use super::{Operation, Request};
use crate::{
    cache::fixtures::config_maps,
    guest::{
        declaration::Declaration,
        grants::{Grant, Grants, HostPattern},
    },
};

/// `HOST[:PORT]`, as the host's labels in lower case and the port.
fn authority(text: &str) -> Option<(Vec<String>, Option<u16>)> {
    let end = if text.starts_with('[') {
        text.find(']')? + 1
    } else {
        text.find(':').unwrap_or(text.len())
    };
    let (host, port) = (text[..end].to_ascii_lowercase(), &text[end..]);
    let port = match port.strip_prefix(':') {
        Some(digits) if digits.bytes().all(|c| c.is_ascii_digit()) => Some(digits.parse().ok()?),
        None if port.is_empty() => None,
        _ => return None,
    };
    if let Some(address) = host.strip_prefix('[') {
        return address
            .strip_suffix(']')?
            .parse::<Ipv6Addr>()
            .ok()
            .map(|_| (vec![host.clone()], port));
    }
    let is_label = |label: &str| {
        !label.is_empty()
            && label
                .bytes()
                .all(|c| c.is_ascii_alphanumeric() || b"-_".contains(&c))
    };
    let well_formed = host
        .strip_suffix('.')
        .unwrap_or(&host)
        .split('.')
        .all(is_label);
    well_formed.then(|| (host.split('.').map(String::from).collect(), port))
}

fn admit(declared_host: &str, grants: Option<&[Grant]>) -> Result<Grants, String> {
    let declaration = json!({"controllers": [{"name": "c"}], "hosts": [declared_host]}).to_string();
    Grants::admit(
        &Declaration::parse(declaration.as_bytes()).unwrap(),
        &[],
        grants,
    )
}

#[test]
fn a_host_pattern_is_a_name_or_an_address_with_an_optional_port() {
    const PIECES: &[&str] = &[
        "a", "B", "*", "*.", ".", ":", "80", "65536", "[", "]", "@", "/", ",", " ", "+", "%", "-",
        "é", "https://",
    ];
    let patterns = matching(
        r"((\*\.)?[a-c_]{1,2}(\.[A-C-]{1,2}){0,2}\.?|10\.0\.0\.1|\[::1\])(:[1-9][0-9]{0,3})?",
    );
    check_parser(5000, near(patterns, PIECES), |text| {
        let expected = match text.strip_prefix("*.") {
            Some(domain) => !domain.starts_with('[') && authority(domain).is_some(),
            None => authority(&text).is_some(),
        };
        assert_eq!(text.parse::<HostPattern>().is_ok(), expected);
        expected
    });
}

#[test]
fn a_host_is_granted_by_whole_labels_and_on_one_port() {
    let host = "((a|A|ba)\\.){0,2}(a|a|a|A|ba)(||||:80|:443|:8443)";
    let inputs = (
        any::<bool>(),
        matching(host),
        any::<bool>(),
        matching("(|a@|a:1@)"),
        matching(host),
        matching("(|/|/\\.a|\\?@a|#@a)"),
    );
    check_parser(
        3000,
        inputs,
        |(wildcard, granted, secure, user, called, rest)| {
            let pattern = format!("{}{granted}", if wildcard { "*." } else { "" });
            let grants = admit(&pattern, None).unwrap();
            let (scheme, usual_port) = if secure { ("https", 443) } else { ("http", 80) };
            let uri = format!("{scheme}://{user}{called}{rest}").parse().unwrap();

            let ((granted, granted_port), (called, port)) =
                (authority(&granted).unwrap(), authority(&called).unwrap());
            let expected = called.ends_with(&granted)
                && (called.len() > granted.len()) == wildcard
                && port.unwrap_or(usual_port) == granted_port.unwrap_or(usual_port);
            assert_eq!(grants.check_host(&uri).is_ok(), expected);
            expected
        },
    );
}

#[test]
fn an_operators_pattern_admits_a_declared_one_exactly_when_it_matches_all_that_that_does() {
    let pattern = || matching(r"(\*\.)?((a|ba)\.)?(a|a|ba)(|||:443)");
    let calls = |pattern: &str| -> Vec<bool> {
        let grants = admit(pattern, None).unwrap();
        let hosts = ["", "z.", "a.", "ba.", "z.a.", "z.ba."]
            .into_iter()
            .flat_map(|prefix| [format!("{prefix}a"), format!("{prefix}ba")]);
        let uris = hosts.flat_map(|host| {
            ["http://@", "https://@", "http://@:443"].map(|uri| uri.replace('@', &host))
        });
        uris.map(|uri| grants.check_host(&uri.parse().unwrap()).is_ok())
            .collect()
    };
    check_parser(1000, (pattern(), pattern()), |(given, declared)| {
        let expected = calls(&given)
            .into_iter()
            .zip(calls(&declared))
            .all(|(given, declared)| given || !declared);
        assert_eq!(
            admit(&declared, Some(&[Grant::Host(given.parse().unwrap())])).is_ok(),
            expected
        );
        expected
    });
}

#[test]
fn a_call_takes_exactly_the_names_that_a_namespace_can_have() {
    const PIECES: &[&str] = &["a", "A", "0", "-", ".", "_", "/", "%", "\n", "é"];
    check_parser(
        2000,
        near(
            matching("[a-z0-9]([a-z-]{0,3}|[a-z-]{60,62})[a-z0-9]"),
            PIECES,
        ),
        |namespace| {
            let expected = (1..=63).contains(&namespace.len())
                && namespace.trim_matches('-') == namespace
                && namespace
                    .bytes()
                    .all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'-'));
            let call = Request::new(
                config_maps(),
                namespace,
                "a".into(),
                String::new(),
                Operation::Get,
                Vec::new(),
            );
            assert_eq!(call.is_ok(), expected);
            expected
        },
    );
}
