//! The keys of `auths`, which are matched by the kubelet's rules.

/// `[SCHEME://]HOST[:PORT][/PATH]`, where each label of the host may hold `*`.
///
/// The order is the order of the text. So a longer path is greater, and a wildcard is less.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Pattern {
    address: String,
    path: String,
    /// Among keys that mean the same, the one without a scheme is greater.
    is_bare: bool,
}

impl Pattern {
    pub(super) fn parse(key: &str) -> Self {
        let after_scheme = key.split_once("://").map(|(_, rest)| rest);
        let rest = after_scheme.unwrap_or(key);
        let (address, path) = rest.split_once('/').unwrap_or((rest, ""));
        // Older tools append the version of the registry's API.
        let path = (path.strip_prefix("v1/").or(path.strip_prefix("v2/"))).unwrap_or(path);
        Self {
            address: canonical(&address.to_ascii_lowercase()).into(),
            path: path.into(),
            is_bare: after_scheme.is_none(),
        }
    }

    pub(super) fn is_url(&self) -> bool {
        !self.is_bare
    }

    /// The ports are equal, and the hosts match label by label.
    pub(super) fn covers_registry(&self, registry: &str) -> bool {
        let (pattern, port) = split_port(&self.address);
        let covers = |registry: &str| {
            let (host, registry_port) = split_port(registry);
            let mut labels = pattern.split('.').zip(host.split('.'));
            port == registry_port
                && pattern.split('.').count() == host.split('.').count()
                && labels.all(|(pattern, label)| matches_label(pattern, label))
        };
        let registry = registry.to_ascii_lowercase();
        covers(&registry) || covers(canonical(&registry))
    }

    /// The kubelet compares text, not path segments, so `team` also covers `team2/web`.
    pub(super) fn covers_repository(&self, repository: &str) -> bool {
        repository.starts_with(&self.path)
    }
}

/// Docker Hub has three names.
fn canonical(address: &str) -> &str {
    match address {
        "index.docker.io" | "registry-1.docker.io" => "docker.io",
        other => other,
    }
}

fn split_port(address: &str) -> (&str, &str) {
    let split = address.rsplit_once(':');
    // The colons of an IPv6 address are inside its brackets.
    split
        .filter(|_| !address.ends_with(']'))
        .unwrap_or((address, ""))
}

fn matches_label(pattern: &str, label: &str) -> bool {
    let Some((start, others)) = pattern.split_once('*') else {
        return pattern == label;
    };
    let (middle, end) = others.rsplit_once('*').unwrap_or(("", others));
    let inner = label.strip_prefix(start);
    let inner = inner.and_then(|rest| rest.strip_suffix(end));
    let mut parts = middle.split('*');
    inner.is_some_and(|inner| {
        let rest = parts.try_fold(inner, |rest, part| Some(rest.split_once(part)?.1));
        rest.is_some()
    })
}
