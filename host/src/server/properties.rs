//! Addresses against Go's `net.SplitHostPort`, and paths against the rules of `path.Clean`.

use davit_properties::{check, check_parser, matching, near};

use super::{BindAddress, probes::clean};

/// The address as `net.JoinHostPort` would write it again. Only numbers count as ports.
fn go_address(text: &str) -> Option<String> {
    let (host, port) = match text.strip_prefix('[') {
        Some(rest) => rest.split_once("]:")?,
        None => text.split_once(':')?,
    };
    let port: u16 = port.parse().ok().filter(|_| !host.contains(['[', ']']))?;
    Some(if host.contains(':') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    })
}

#[test]
fn an_address_is_split_as_go_splits_it() {
    const PIECES: &[&str] = &[
        "a", "1", "65536", ":", "::", "[", "]", ".", "%", "-", "+", " ", "é",
    ];
    let addresses =
        matching(r"(|localhost|127\.0\.0\.1|\[::1\]|\[fe80::1%lo\]|\[127\.0\.0\.1\]):[0-9]{1,5}");
    check_parser(5000, near(addresses, PIECES), |text| {
        let parsed = text.parse::<BindAddress>().ok();
        assert_eq!(
            parsed.as_ref().map(BindAddress::to_string),
            go_address(&text)
        );
        parsed.is_some()
    });
}

/// Rewrites the text until no rule applies.
fn go_clean(path: &str) -> String {
    let mut path = format!("/{path}/");
    loop {
        if let Some(idle) = ["//", "/./"]
            .into_iter()
            .find(|pattern| path.contains(pattern))
        {
            path = path.replacen(idle, "/", 1);
        } else if let Some((before, after)) = path.split_once("/../") {
            path = format!("{}/{after}", &before[..before.rfind('/').unwrap_or(0)]);
        } else {
            return format!("/{}", path.trim_matches('/'));
        }
    }
}

#[test]
fn a_probe_path_is_cleaned_as_go_cleans_it() {
    check(2000, matching(r"(/|/|/|\.|\.\.|a|é){0,12}"), |path| {
        assert_eq!(clean(&path), go_clean(&path))
    });
}
