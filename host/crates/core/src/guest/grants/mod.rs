//! What a component may do: what it declared, within the operator's `grants` and `namespaces`.

mod admit;
mod grant;
mod host_pattern;
mod namespaces;
mod protected;
#[cfg(test)]
mod tests;
mod webhooks;

pub use grant::{Grant, Rule};
use grant::{WATCH_VERBS, fits};
pub use host_pattern::HostPattern;
pub use namespaces::Namespaces;
pub use protected::ProtectedObject;
pub use webhooks::WebhookGrants;

use super::imports::{Operation, PatchType, Request};
use crate::{
    Key,
    event::ObjectReference,
    guest::declaration::{Permission, Verb, WatchDeclaration},
    text::quoted,
};

/// What one component may do.
#[derive(Clone, Debug)]
pub struct Grants {
    /// The operator's rules. Without `grants`, this is one rule that allows everything.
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
    protected: Vec<ProtectedObject>,
}

/// Why something is not granted, and what would grant it.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[error("{what}; {remedy}")]
pub struct GrantRefusal {
    pub(super) what: String,
    pub(super) remedy: String,
}

impl Grants {
    /// Refuses every write that could change one of `objects`, whatever else is granted.
    #[must_use]
    pub fn protecting(mut self, objects: Vec<ProtectedObject>) -> Self {
        self.protected.extend(objects);
        self
    }

    /// The API calls that the guest and its DNS owner check may make, narrowed by the operator's
    /// `grants`. A permission that names no namespace is still limited to
    /// [`namespaces`](Self::namespaces) if its resource is namespaced.
    pub fn permissions(&self) -> impl Iterator<Item = &Permission> {
        self.permissions.iter().chain(&self.owner_records)
    }

    /// The component's `namespaces`.
    pub fn namespaces(&self) -> &Namespaces {
        &self.namespaces
    }

    /// The namespaces that a watch covers. A granted watch of a cluster-scoped kind gives `All`.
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
        let called = self.permissions.iter().map(|permission| {
            Namespaces::listed(&permission.namespaces).and(self.namespaces.clone())
        });
        watched.chain(called).fold(Namespaces::NONE, Namespaces::or)
    }

    /// Whether both grants give the same access to the same declaration.
    pub fn reach_as_far_as(&self, other: &Self) -> bool {
        self.permissions().eq(other.permissions())
            && self
                .watches
                .iter()
                .all(|watch| self.watch_namespaces(watch) == other.watch_namespaces(watch))
    }

    /// The namespaces in which the operator allows this watch.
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
    pub fn check_namespace(&self, namespace: &str) -> Result<(), GrantRefusal> {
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
        Err(GrantRefusal {
            what: format!(
                "{wanted} is outside the component's `namespaces` ({})",
                self.namespaces
            ),
            remedy,
        })
    }

    /// Refuses to let the DNS owner check read a record that the operator has not granted.
    pub fn check_owner_record(&self, namespace: &str, name: &str) -> Result<(), GrantRefusal> {
        self.check_namespace(namespace)?;
        if self
            .owner_records
            .iter()
            .any(|record| among(&record.names, name) && among(&record.namespaces, namespace))
        {
            return Ok(());
        }
        Err(GrantRefusal {
            what: format!(
                "the owner check may not get the DNSRecord {}",
                quoted(&Key::new(namespace, name).to_string())
            ),
            remedy: "widen the line for dnsrecords in the component's `grants`".into(),
        })
    }

    /// Narrows a `deletecollection` so that it spares the protected objects.
    pub(super) fn exclude_protected(&self, request: &mut Request) {
        for object in &self.protected {
            object.exclude_from(request);
        }
    }

    pub(super) fn check_request(&self, request: &Request) -> Result<(), GrantRefusal> {
        for object in &self.protected {
            object.check(request)?;
        }
        if request.resource().namespaced {
            self.check_namespace(request.namespace())?;
        }
        let may_create = matches!(request.operation(), Operation::Patch(PatchType::Apply, _))
            && request.subresource().is_empty();
        std::iter::once(request.operation().verb())
            .chain(may_create.then_some(Verb::Create))
            .try_for_each(|verb| self.check_verb(request, verb))
    }

    fn check_verb(&self, request: &Request, verb: Verb) -> Result<(), GrantRefusal> {
        let (resource, namespace, name) = (
            request.resource(),
            request.namespace(),
            request.object_name(),
        );
        let permits = |permission: &Permission| {
            fits(&permission.group, &resource.group)
                && fits(&permission.resource, &resource.plural)
                && fits(&permission.subresource, request.subresource())
                && permission.verbs.contains(&verb)
                && among(&permission.names, name)
                && among(&permission.namespaces, namespace)
        };
        if self.permissions.iter().any(permits) {
            return Ok(());
        }
        let verb = verb.name();
        let mut line = Rule::new(&resource.group, &resource.plural, &[verb]);
        line.subresource = request.subresource().into();
        let remedy = if self.declared.iter().any(permits) {
            // The operator narrowed the permission on purpose, so suggest a line for this one
            // object only.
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
        Err(GrantRefusal {
            what: format!("the component may not {verb} {resource}{object}"),
            remedy,
        })
    }

    /// An event may be about any object that the component can watch or call.
    pub(super) fn check_subject(&self, subject: &ObjectReference) -> Result<(), GrantRefusal> {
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
        // A permission does not say whether its kind is namespaced. So a subject without a
        // namespace needs a permission for all namespaces.
        let calls = |permission: &Permission| {
            fits(&permission.group, group)
                && (permission.resource == "*" || is_plural_of(&permission.resource, &subject.kind))
                && among(&permission.names, name)
                && among(&permission.namespaces, namespace)
                && self.namespaces.contains(namespace)
        };
        if self.watches.iter().any(watches) || self.permissions.iter().any(calls) {
            return Ok(());
        }
        let key = Key::new(namespace, name).to_string();
        Err(GrantRefusal {
            what: format!(
                "the component may not emit an event about {} {}",
                quoted(&subject.kind),
                quoted(&key)
            ),
            remedy: format!(
                "the component needs a watch or a permission that reaches this {}",
                quoted(&subject.kind)
            ),
        })
    }

    pub(super) fn check_host(&self, uri: &http::Uri) -> Result<(), GrantRefusal> {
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
        Err(GrantRefusal {
            what: format!("the component may not call {host}"),
            remedy: format!("add {host} to the `hosts` that it declares{too}"),
        })
    }
}

fn among(allowed: &[String], value: &str) -> bool {
    allowed.is_empty() || allowed.iter().any(|entry| entry == value)
}

/// Guesses from the usual English plurals, because emitting an event must not wait for discovery.
fn is_plural_of(plural: &str, kind: &str) -> bool {
    let kind = kind.to_ascii_lowercase();
    matches!(plural.strip_prefix(&kind), Some("" | "s" | "es"))
        || kind
            .strip_suffix('y')
            .is_some_and(|stem| plural.strip_prefix(stem) == Some("ies"))
}
