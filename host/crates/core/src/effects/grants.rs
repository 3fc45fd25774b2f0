//! Holds a component to what it declared and to the namespaces that the operator gave it.

use std::{str::FromStr, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use prometheus::IntCounter;

use super::{ApiError, Effects, Operation, PatchType, Request};
use crate::{
    Key, ResourceType,
    cache::{Object, Query},
    controller::SyncContext,
    declaration::{Declaration, Permission, Verb},
    event::Event,
    metrics::Metrics,
    text::quoted,
};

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
    fn matches(&self, uri: &http::Uri) -> bool {
        let default_port = if uri.scheme_str() == Some("http") { 80 } else { 443 };
        let host = uri.host().unwrap_or_default().to_ascii_lowercase();
        let same_host = match host.strip_suffix(&self.host) {
            Some(prefix) if self.subdomains => prefix.ends_with('.'),
            Some(prefix) => prefix.is_empty(),
            None => false,
        };
        same_host && uri.port_u16().unwrap_or(default_port) == self.port.unwrap_or(default_port)
    }
}

/// What one component may do.
#[derive(Clone, Debug)]
pub struct Grants {
    permissions: Vec<Permission>,
    hosts: Vec<HostPattern>,
    namespaces: Vec<String>,
}

impl Grants {
    /// What `declaration` asks for, with namespaced kinds narrowed to `namespaces` unless that is empty.
    pub fn new(declaration: &Declaration, namespaces: &[String]) -> Self {
        let hosts = declaration.hosts.iter().filter_map(|host| host.parse().ok()).collect();
        Self { permissions: declaration.permissions.clone(), hosts, namespaces: namespaces.into() }
    }

    /// Refuses a namespace that the operator has not given; the empty one stands for all.
    pub fn check_namespace(&self, namespace: &str) -> Result<(), String> {
        if among(&self.namespaces, namespace) {
            return Ok(());
        }
        let wanted =
            if namespace.is_empty() { "all namespaces".into() } else { format!("the namespace {}", quoted(namespace)) };
        Err(format!("{wanted} is outside the component's `namespaces` ({})", self.namespaces.join(", ")))
    }

    pub(super) fn check_request(&self, request: &Request) -> Result<(), String> {
        if request.resource().namespaced {
            self.check_namespace(request.namespace())?;
        }
        let may_create =
            matches!(request.operation(), Operation::Patch(PatchType::Apply, _)) && request.subresource().is_empty();
        std::iter::once(request.operation().verb())
            .chain(may_create.then_some(Verb::Create))
            .try_for_each(|verb| self.check_verb(request, verb))
    }

    fn check_verb(&self, request: &Request, verb: Verb) -> Result<(), String> {
        let resource = request.resource();
        let fits = |pattern: &str, value: &str| pattern == "*" || pattern == value;
        let permits = |it: &Permission| {
            fits(&it.group, &resource.group)
                && fits(&it.resource, &resource.plural)
                && fits(&it.subresource, request.subresource())
                && it.verbs.contains(&verb)
                && among(&it.names, request.object_name())
                && among(&it.namespaces, request.namespace())
        };
        if self.permissions.iter().any(permits) {
            return Ok(());
        }
        let verb = format!("{verb:?}").to_lowercase();
        let mut line = serde_json::json!({"group": resource.group, "resource": resource.plural, "verbs": [verb]});
        if !request.subresource().is_empty() {
            line["subresource"] = request.subresource().into();
        }
        let object = match (request.namespace(), request.object_name()) {
            ("", "") => String::new(),
            (namespace, "") => format!(" in {namespace}"),
            (namespace, name) => format!(" {}", quoted(&Key::new(namespace, name).to_string())),
        };
        Err(format!(
            "the component may not {verb} {resource}{object}; add {line} to the `permissions` that it declares"
        ))
    }

    pub(super) fn check_host(&self, uri: &http::Uri) -> Result<(), String> {
        if self.hosts.iter().any(|pattern| pattern.matches(uri)) {
            return Ok(());
        }
        let port = uri.port().map(|port| format!(":{port}")).unwrap_or_default();
        let host = quoted(&format!("{}{port}", uri.host().unwrap_or_default()));
        Err(format!("the component may not call {host}; add it to the `hosts` that it declares"))
    }
}

fn among(allowed: &[String], value: &str) -> bool {
    allowed.is_empty() || allowed.iter().any(|it| it == value)
}

/// An [`Effects`] that passes on only what its [`Grants`] allow.
pub struct Granted<E> {
    inner: E,
    grants: Arc<Grants>,
    watches: Vec<String>,
    refusals: IntCounter,
}

impl<E> Granted<E> {
    /// Wraps the effects of a controller of `component` that declared `watches`.
    pub fn new(inner: E, grants: Arc<Grants>, watches: Vec<String>, component: &str, metrics: &Metrics) -> Self {
        let refusals =
            metrics.counters("davit_grant_refusals_total", "Calls refused for want of a grant.", &["component"]);
        Self { inner, grants, watches, refusals: refusals.with_label_values(&[component]) }
    }

    fn enforce(&self, verdict: Result<(), String>) -> Result<(), ApiError> {
        verdict.map_err(|why| {
            self.refusals.inc();
            // A guest can be refused in a tight loop, so the log thins out.
            if self.refusals.get() < 32 || self.refusals.get().is_power_of_two() {
                tracing::warn!(refusal = why, "a call was refused");
            }
            ApiError::host(ApiError::NOT_GRANTED, why)
        })
    }

    /// The cache has nothing from other namespaces, but to say so would tell the guest that objects are gone.
    fn enforce_cached_namespace(&self, namespace: &str) -> Result<(), ApiError> {
        if namespace.is_empty() { Ok(()) } else { self.enforce(self.grants.check_namespace(namespace)) }
    }

    fn enforce_watch(&self, watch: &str) -> Result<(), ApiError> {
        if self.watches.iter().any(|it| it == watch) {
            return Ok(());
        }
        self.enforce(Err(format!(
            "the controller declares no watch {}; its watches are [{}]",
            quoted(watch),
            self.watches.join(", ")
        )))
    }
}

#[async_trait]
impl<E: Effects> Effects for Granted<E> {
    async fn cached_get(
        &self,
        sync: Option<&SyncContext>,
        watch: &str,
        key: &Key,
    ) -> Result<Option<Arc<Object>>, ApiError> {
        self.enforce_watch(watch)?;
        self.enforce_cached_namespace(key.namespace())?;
        self.inner.cached_get(sync, watch, key).await
    }

    async fn cached_list(
        &self,
        sync: Option<&SyncContext>,
        watch: &str,
        query: &Query,
    ) -> Result<Vec<Arc<Object>>, ApiError> {
        self.enforce_watch(watch)?;
        self.enforce_cached_namespace(query.namespace.as_deref().unwrap_or_default())?;
        self.inner.cached_list(sync, watch, query).await
    }

    async fn call(&self, sync: Option<&SyncContext>, request: Request) -> Result<Bytes, ApiError> {
        self.enforce(self.grants.check_request(&request))?;
        self.inner.call(sync, request).await
    }

    async fn serves(&self, resource: &ResourceType) -> Result<bool, ApiError> {
        resource.validate().map_err(ApiError::invalid)?;
        self.inner.serves(resource).await
    }

    fn record(&self, sync: &SyncContext, event: Event) -> Result<(), ApiError> {
        if let Some(subject) = &event.subject {
            let parts = [&subject.api_version, &subject.kind, &subject.name, &subject.uid];
            if parts.iter().any(|part| part.len() > 512) || subject.name.is_empty() || subject.kind.is_empty() {
                return Err(ApiError::invalid(
                    "an event's subject needs a kind and a name, and no part may pass 512 bytes",
                ));
            }
            if !subject.namespace.is_empty() {
                crate::resource::check_dns_name("namespace", &subject.namespace).map_err(ApiError::invalid)?;
                self.enforce(self.grants.check_namespace(&subject.namespace))?;
            }
        }
        self.inner.record(sync, event)
    }

    async fn http(
        &self,
        sync: Option<&SyncContext>,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Bytes>, ApiError> {
        self.enforce(self.grants.check_host(request.uri()))?;
        self.inner.http(sync, request).await
    }

    async fn secret(&self, name: &str) -> Result<Vec<u8>, ApiError> {
        self.inner.secret(name).await
    }
}
