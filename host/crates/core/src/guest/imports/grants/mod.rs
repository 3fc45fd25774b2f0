//! What a component may do: what it declared, within the operator's `grants` and `namespaces`.

mod admit;
mod grant;
mod host_pattern;
mod namespaces;
#[cfg(test)]
mod tests;

pub use grant::{Grant, Rule};
use grant::{WATCH_VERBS, fits};
pub use host_pattern::HostPattern;
pub use namespaces::Namespaces;

use super::{Operation, PatchType, Request};
use crate::{
    Key,
    event::ObjectReference,
    guest::declaration::{Permission, Verb, WatchDeclaration},
    text::quoted,
};

/// What one component may do.
#[derive(Clone, Debug)]
pub struct Grants {
    /// The operator's; one that allows everything, if there are no `grants`.
    rules: Vec<Rule>,
    has_operator_grants: bool,
    namespaces: Namespaces,
    declared: Vec<Permission>,
    /// `declared`, narrowed by `rules`.
    permissions: Vec<Permission>,
    /// What the DNS owner check may read for the guest.
    owner_records: Vec<Permission>,
    watches: Vec<WatchDeclaration>,
    hosts: Vec<HostPattern>,
}

/// Why something is not granted, and what would grant it.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[error("{what}; {remedy}")]
pub struct Refusal {
    pub(super) what: String,
    pub(super) remedy: String,
}

impl Grants {
    /// Every live call that may be made for the component, the DNS owner check's too, as the
    /// operator's `grants` narrow them. One that names no namespace is held to
    /// [`namespaces`](Self::namespaces) as well, if its resource turns out to be namespaced.
    pub fn permissions(&self) -> impl Iterator<Item = &Permission> {
        self.permissions.iter().chain(&self.owner_records)
    }

    /// The component's `namespaces`.
    pub fn namespaces(&self) -> &Namespaces {
        &self.namespaces
    }

    /// Where a watch lists and watches; `All` also for a cluster-scoped kind.
    pub fn watch_namespaces(&self, watch: &WatchDeclaration) -> Namespaces {
        match self.readable(watch) {
            Namespaces::Only(_) if !watch.resource.namespaced => Namespaces::NONE,
            readable => readable.and(Namespaces::listed(watch.namespace.as_slice())),
        }
    }

    /// Where the events about the component's subjects are stored.
    pub fn event_namespaces(&self) -> Namespaces {
        let watched = self
            .watches
            .iter()
            .map(|watch| match watch.resource.namespaced {
                true => self.watch_namespaces(watch),
                false => Namespaces::listed(&["default".into()]),
            });
        let called = self
            .permissions
            .iter()
            .map(|it| Namespaces::listed(&it.namespaces).and(self.namespaces.clone()));
        watched.chain(called).fold(Namespaces::NONE, Namespaces::or)
    }

    /// Whether both let the same declaration do the same.
    pub fn reach_as_far_as(&self, other: &Self) -> bool {
        self.permissions().eq(other.permissions())
            && self
                .watches
                .iter()
                .all(|watch| self.watch_namespaces(watch) == other.watch_namespaces(watch))
    }

    /// Where the operator would let a watch of this kind look.
    pub(super) fn readable(&self, watch: &WatchDeclaration) -> Namespaces {
        let wanted = Rule::for_watch(watch);
        let name = wanted.names.first().map_or("", String::as_str);
        let with_verb = |verb| {
            let covering = self
                .rules
                .iter()
                .filter(|rule| rule.covers(&wanted, verb) && among(&rule.names, name));
            covering
                .map(|rule| Namespaces::listed(&rule.namespaces))
                .fold(Namespaces::NONE, Namespaces::or)
        };
        let outer = if watch.resource.namespaced {
            self.namespaces.clone()
        } else {
            Namespaces::All
        };
        WATCH_VERBS
            .into_iter()
            .map(with_verb)
            .fold(outer, Namespaces::and)
    }

    /// Refuses a namespace outside the component's `namespaces`; the empty one stands for all.
    pub fn check_namespace(&self, namespace: &str) -> Result<(), Refusal> {
        if self.namespaces.contains(namespace) {
            return Ok(());
        }
        let (wanted, remedy) = match namespace {
            "" => ("a call on all namespaces".into(), "name one of them".into()),
            _ => (
                format!("the namespace {}", quoted(namespace)),
                format!("to allow it, add {}", quoted(namespace)),
            ),
        };
        Err(Refusal {
            what: format!(
                "{wanted} is outside the component's `namespaces` ({})",
                self.namespaces
            ),
            remedy,
        })
    }

    /// Refuses to let the DNS owner check read a record that the operator has not granted.
    pub fn check_owner_record(&self, namespace: &str, name: &str) -> Result<(), Refusal> {
        self.check_namespace(namespace)?;
        if self
            .owner_records
            .iter()
            .any(|it| among(&it.names, name) && among(&it.namespaces, namespace))
        {
            return Ok(());
        }
        Err(Refusal {
            what: format!(
                "the owner check may not get the DNSRecord {}",
                quoted(&Key::new(namespace, name).to_string())
            ),
            remedy: "widen the line for dnsrecords in the component's `grants`".into(),
        })
    }

    pub(super) fn check_request(&self, request: &Request) -> Result<(), Refusal> {
        if request.resource().namespaced {
            self.check_namespace(request.namespace())?;
        }
        let may_create = matches!(request.operation(), Operation::Patch(PatchType::Apply, _))
            && request.subresource().is_empty();
        std::iter::once(request.operation().verb())
            .chain(may_create.then_some(Verb::Create))
            .try_for_each(|verb| self.check_verb(request, verb))
    }

    fn check_verb(&self, request: &Request, verb: Verb) -> Result<(), Refusal> {
        let (resource, namespace, name) = (
            request.resource(),
            request.namespace(),
            request.object_name(),
        );
        let permits = |it: &Permission| {
            fits(&it.group, &resource.group)
                && fits(&it.resource, &resource.plural)
                && fits(&it.subresource, request.subresource())
                && it.verbs.contains(&verb)
                && among(&it.names, name)
                && among(&it.namespaces, namespace)
        };
        if self.permissions.iter().any(permits) {
            return Ok(());
        }
        let verb = verb.name();
        let mut line = Rule::new(&resource.group, &resource.plural, &[verb]);
        line.subresource = request.subresource().into();
        let remedy = if self.declared.iter().any(permits) {
            // The operator has narrowed it on purpose, so the line widens it by this one object.
            let listed = |part: &str| Vec::from_iter((!part.is_empty()).then(|| part.to_owned()));
            let by_name = self
                .rules
                .iter()
                .any(|rule| rule.covers(&line, verb) && !rule.names.is_empty());
            (line.names, line.namespaces) =
                (listed(if by_name { name } else { "" }), listed(namespace));
            format!("add {} to its `grants`", Grant::Rule(line))
        } else {
            let too = if self.has_operator_grants {
                ", and to its `grants`"
            } else {
                ""
            };
            format!(
                "add {} to the `permissions` that it declares{too}",
                Grant::Rule(line)
            )
        };
        let object = match (namespace, name) {
            ("", "") => String::new(),
            (namespace, "") => format!(" in {namespace}"),
            (namespace, name) => format!(" {}", quoted(&Key::new(namespace, name).to_string())),
        };
        Err(Refusal {
            what: format!("the component may not {verb} {resource}{object}"),
            remedy,
        })
    }

    /// An event may be about any object that the component can watch or call.
    pub(super) fn check_subject(&self, subject: &ObjectReference) -> Result<(), Refusal> {
        let (namespace, name) = (subject.namespace.as_str(), subject.name.as_str());
        if !namespace.is_empty() {
            self.check_namespace(namespace)?;
        }
        let group = subject
            .api_version
            .split_once('/')
            .map_or("", |(group, _)| group);
        let watches = |watch: &WatchDeclaration| {
            (watch.resource.group.as_str(), &watch.resource.kind) == (group, &subject.kind)
                && watch.resource.namespaced != namespace.is_empty()
                && watch
                    .field_selector
                    .only_name()
                    .is_none_or(|only| only == name)
                && self.watch_namespaces(watch).contains(namespace)
        };
        // A permission does not say its kind's scope, so an empty namespace passes only where all do.
        let calls = |it: &Permission| {
            fits(&it.group, group)
                && (it.resource == "*" || is_plural_of(&it.resource, &subject.kind))
                && among(&it.names, name)
                && among(&it.namespaces, namespace)
                && self.namespaces.contains(namespace)
        };
        if self.watches.iter().any(watches) || self.permissions.iter().any(calls) {
            return Ok(());
        }
        let key = Key::new(namespace, name).to_string();
        Err(Refusal {
            what: format!(
                "the component may not emit an event about {} {}",
                quoted(&subject.kind),
                quoted(&key)
            ),
            remedy: format!(
                "it needs a watch or a permission that reaches this {}",
                quoted(&subject.kind)
            ),
        })
    }

    pub(super) fn check_host(&self, uri: &http::Uri) -> Result<(), Refusal> {
        if self.hosts.iter().any(|pattern| pattern.matches(uri)) {
            return Ok(());
        }
        let port = uri
            .port()
            .map(|port| format!(":{port}"))
            .unwrap_or_default();
        let host = quoted(&format!("{}{port}", uri.host().unwrap_or_default()));
        let too = if self.has_operator_grants {
            format!(", and {{\"host\":{host}}} to its `grants`")
        } else {
            String::new()
        };
        Err(Refusal {
            what: format!("the component may not call {host}"),
            remedy: format!("add {host} to the `hosts` that it declares{too}"),
        })
    }
}

fn among(allowed: &[String], value: &str) -> bool {
    allowed.is_empty() || allowed.iter().any(|it| it == value)
}

/// By the rules of English that kinds follow; asking the cluster would make an event wait.
fn is_plural_of(plural: &str, kind: &str) -> bool {
    let kind = kind.to_ascii_lowercase();
    matches!(plural.strip_prefix(&kind), Some("" | "s" | "es"))
        || kind
            .strip_suffix('y')
            .is_some_and(|stem| plural.strip_prefix(stem) == Some("ies"))
}
