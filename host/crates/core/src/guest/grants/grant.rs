//! The lines of the operator's `grants`, and those that a declaration needs.

use std::{collections::BTreeMap, fmt};

use serde::{Serialize, Serializer};

use super::HostPattern;
use crate::{
    guest::declaration::{CheckerKind, Declaration, Permission, Probe, Verb, WatchDeclaration},
    resource::{check_dns_name, check_object_name, check_rule_name},
    text::{self, quoted},
};

/// In the order in which they are written.
const VERBS: [&str; 19] = [
    "get",
    "list",
    "watch",
    "create",
    "update",
    "patch",
    "delete",
    "deletecollection",
    "bind",
    "escalate",
    "impersonate",
    "approve",
    "sign",
    "attest",
    "use",
    "*",
    "validate",
    "mutate",
    "convert",
];
/// `*` leaves these out, so that a grant written for a controller never lets code see requests.
const WEBHOOK_VERBS: [&str; 3] = ["validate", "mutate", "convert"];
pub(super) const WATCH_VERBS: [&str; 2] = ["list", "watch"];

/// One line of the operator's `grants`. `Display` gives the line as the operator would write it.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Grant {
    /// Calls to the API server, and watches.
    Rule(Rule),
    /// Outbound HTTP.
    Host(HostPattern),
    /// Liveness checks. When one fails, the whole host is restarted.
    Liveness,
}

/// A [`Permission`] as the operator writes it. A rule may also have the verbs `watch`, `*`,
/// `validate`, `mutate` and `convert`.
#[derive(Clone, Debug, Default, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[non_exhaustive]
pub struct Rule {
    /// The API group; empty for the core group, `*` for all.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub group: String,
    /// The plural name; `*` for all.
    pub resource: String,
    /// Such as `status`; empty for the object itself, `*` for that and every subresource.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub subresource: String,
    /// RBAC's verbs.
    pub verbs: Vec<String>,
    /// Only objects with these names; empty for all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
    /// Only in these namespaces; empty for all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub namespaces: Vec<String>,
}

impl Grant {
    /// The lines that admit `declaration`, and no more, in a stable order.
    #[doc(hidden)]
    pub fn needed_by(declaration: &Declaration) -> Vec<Self> {
        let watches = declaration.watches().map(Rule::for_watch);
        let calls = declaration
            .permissions
            .iter()
            .chain(&owner_check_need(declaration))
            .map(Rule::from)
            .collect::<Vec<_>>();
        let mut hosts: Vec<HostPattern> = declaration
            .hosts
            .iter()
            .filter_map(|host| host.parse().ok())
            .collect();
        hosts.sort_by_key(ToString::to_string);
        hosts.dedup();
        let rules = Rule::merged(
            watches
                .chain(calls)
                .chain(super::webhooks::needs(declaration).map(|(line, _)| line)),
        )
        .map(Self::Rule);
        rules
            .chain(hosts.into_iter().map(Self::Host))
            .chain(liveness_need(declaration))
            .collect()
    }

    /// Whether `ceiling` allows all that this line does. Each verb must fit one of its lines.
    #[doc(hidden)]
    pub fn is_within(&self, ceiling: &[Self]) -> bool {
        let is_subset = |own: &[String], allowed: &[String]| {
            allowed.is_empty() || (!own.is_empty() && own.iter().all(|item| allowed.contains(item)))
        };
        match self {
            Self::Rule(own) => own.verbs.iter().all(|verb| {
                Rule::of_operator(Some(ceiling)).iter().any(|rule| {
                    rule.covers(own, verb)
                        && is_subset(&own.names, &rule.names)
                        && is_subset(&own.namespaces, &rule.namespaces)
                })
            }),
            Self::Host(own) => ceiling
                .iter()
                .any(|line| matches!(line, Self::Host(host) if host.covers(own))),
            Self::Liveness => ceiling.contains(self),
        }
    }

    /// This line, for only those of its namespaces that are among `namespaces`. It then grants nothing
    /// cluster-scoped. `None` if no namespace is left.
    #[doc(hidden)]
    pub fn confined_to(&self, namespaces: &[String]) -> Option<Self> {
        let Self::Rule(rule) = self else {
            return Some(self.clone());
        };
        let namespaces: Vec<_> = namespaces
            .iter()
            .filter(|namespace| super::among(&rule.namespaces, namespace))
            .cloned()
            .collect();
        (!namespaces.is_empty()).then(|| {
            Self::Rule(Rule {
                namespaces,
                ..rule.clone()
            })
        })
    }
}

pub(super) fn liveness_need(declaration: &Declaration) -> Option<Grant> {
    declaration
        .checks
        .iter()
        .any(|check| check.probe == Probe::Liveness)
        .then_some(Grant::Liveness)
}

/// The record that the DNS owner check reads for the guest, if it declares one.
pub(super) fn owner_check_need(declaration: &Declaration) -> Option<Permission> {
    let mut watchdogs = declaration
        .controllers
        .iter()
        .filter_map(|controller| controller.watchdog);
    watchdogs
        .any(|watchdog| watchdog.checker == CheckerKind::DnsOwner)
        .then(|| Permission {
            group: "extensions.gardener.cloud".into(),
            resource: "dnsrecords".into(),
            subresource: String::new(),
            verbs: vec![Verb::Get],
            names: Vec::new(),
            namespaces: Vec::new(),
        })
}

impl Rule {
    /// `verbs` on all objects of a resource.
    pub fn new(group: &str, resource: &str, verbs: &[&str]) -> Self {
        let verbs = verbs.iter().map(|verb| (*verb).into()).collect();
        Self {
            group: group.into(),
            resource: resource.into(),
            verbs,
            ..Self::default()
        }
    }

    /// The verbs of RBAC that this rule can make the host use. The others are those of webhooks.
    #[doc(hidden)]
    pub fn rbac_verbs(&self) -> Vec<&'static str> {
        let is_listed = |verb: &&str| {
            !WEBHOOK_VERBS.contains(verb) && self.verbs.iter().any(|listed| listed == verb)
        };
        VERBS.into_iter().filter(is_listed).collect()
    }

    /// The rules among `grants`. Without `grants`, one rule allows everything.
    pub(super) fn of_operator(grants: Option<&[Grant]>) -> Vec<Self> {
        let Some(grants) = grants else {
            return vec![Self::everything()];
        };
        let rule = |grant: &Grant| match grant {
            Grant::Rule(rule) => Some(rule.clone()),
            _ => None,
        };
        grants.iter().filter_map(rule).collect()
    }

    pub(super) fn everything() -> Self {
        Self {
            subresource: "*".into(),
            ..Self::new("*", "*", &[&["*"][..], &WEBHOOK_VERBS].concat())
        }
    }

    pub(super) fn for_watch(watch: &WatchDeclaration) -> Self {
        Self {
            names: Vec::from_iter(
                watch
                    .field_selector
                    .only_name()
                    .filter(|name| check_object_name(name).is_ok())
                    .map(Into::into),
            ),
            namespaces: Vec::from_iter(watch.namespace.clone()),
            ..Self::new(&watch.resource.group, &watch.resource.plural, &WATCH_VERBS)
        }
    }

    /// Checks the rule. The error names the key that is wrong.
    #[doc(hidden)]
    pub fn validate(&self) -> Result<(), String> {
        if let Some((resource, subresource)) = self.resource.split_once('/') {
            return Err(format!(
                "write `resource: {}` and `subresource: {}`",
                quoted(resource),
                quoted(subresource)
            ));
        }
        if let Some((group, _version)) = self.group.split_once('/') {
            return Err(format!(
                "a group has no version; write `group: {}`",
                quoted(group)
            ));
        }
        for (key, value) in [
            ("group", &self.group),
            ("resource", &self.resource),
            ("subresource", &self.subresource),
        ] {
            if value != "*" && (key == "resource" || !value.is_empty()) {
                check_dns_name(key, value)?;
            }
        }
        if self.verbs.is_empty() {
            return Err("a grant needs `verbs`, such as [get, list, watch]".into());
        }
        if let Some(verb) = self
            .verbs
            .iter()
            .find(|verb| !VERBS.contains(&verb.as_str()))
        {
            return Err(format!(
                "{} is not a verb; they are {}",
                quoted(verb),
                VERBS.join(", ")
            ));
        }
        let has_only_calls = !Verb::NOT_CALLS
            .iter()
            .any(|verb| self.verbs.iter().any(|listed| listed == verb.name()));
        self.names
            .iter()
            .try_for_each(|name| check_rule_name(name, has_only_calls))?;
        self.namespaces
            .iter()
            .try_for_each(|namespace| text::check_namespace(namespace))
    }

    /// Whether this rule allows `verb` on the resource of `wanted`. Only a wildcard covers a
    /// wildcard.
    pub(super) fn covers(&self, wanted: &Self, verb: &str) -> bool {
        fits(&self.group, &wanted.group)
            && fits(&self.resource, &wanted.resource)
            && fits(&self.subresource, &wanted.subresource)
            && self.verbs.iter().any(|granted| {
                granted == verb || (granted == "*" && !WEBHOOK_VERBS.contains(&verb))
            })
    }

    pub(super) fn with_verb(&self, verb: &str) -> Self {
        Self {
            verbs: vec![verb.into()],
            ..self.clone()
        }
    }

    /// Sorts `rules`, and joins those that differ only in their verbs.
    pub(super) fn merged(rules: impl Iterator<Item = Self>) -> impl Iterator<Item = Self> {
        let mut verbs_by_rule = BTreeMap::<Self, Vec<String>>::new();
        for mut rule in rules {
            let verbs = std::mem::take(&mut rule.verbs);
            verbs_by_rule.entry(rule).or_default().extend(verbs);
        }
        verbs_by_rule.into_iter().map(|(rule, verbs)| Self {
            verbs: VERBS
                .iter()
                .filter(|known| verbs.iter().any(|verb| verb == *known))
                .map(|verb| (*verb).into())
                .collect(),
            ..rule
        })
    }
}

pub(super) fn fits(pattern: &str, value: &str) -> bool {
    pattern == "*" || pattern == value
}

impl From<&Permission> for Rule {
    fn from(permission: &Permission) -> Self {
        let Permission {
            group,
            resource,
            subresource,
            verbs,
            names,
            namespaces,
        } = permission.clone();
        Self {
            group,
            resource,
            subresource,
            verbs: verbs.into_iter().map(|verb| verb.name().into()).collect(),
            names,
            namespaces,
        }
    }
}

impl Serialize for Grant {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Rule(rule) => rule.serialize(serializer),
            Self::Host(host) => serializer.collect_map([("host", host.to_string())]),
            Self::Liveness => serializer.collect_map([("probe", "liveness")]),
        }
    }
}

/// Writes JSON, which is also valid YAML and needs no quoting rules of our own.
impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}
