//! The layer that checks each call against the grants, and counts and logs the refusals.

use std::{collections::HashSet, sync::Arc};

use futures::{FutureExt, future};
use parking_lot::Mutex;
use prometheus::IntCounter;

use super::{ApiError, AsyncCall, Call, Imports, Invocation, PendingReply, Reply};
use crate::{
    check_dns_name,
    event::ObjectReference,
    guest::{
        declaration::WatchDeclaration,
        grants::{GrantRefusal, Grants, Namespaces},
    },
    metrics::Metrics,
    text::{self, quoted},
};

const MAX_LOGGED_REMEDIES: usize = 64;

/// Passes on only the calls that a component's [`Grants`] allow.
pub struct Granted<I> {
    inner: I,
    grants: Arc<Grants>,
    /// Each watch's name, and the namespaces in which the operator lets the guest read it.
    watches: Vec<(String, Namespaces)>,
    refusals: IntCounter,
    logged_remedies: Mutex<HashSet<String>>,
}

impl<I> Granted<I> {
    /// Wraps the imports of a controller of `component` that declared `watches`.
    pub fn new(
        inner: I,
        grants: Arc<Grants>,
        watches: &[WatchDeclaration],
        component: &str,
        metrics: &Metrics,
    ) -> Self {
        let refusals = metrics.counters(
            "davit_grant_refusals_total",
            "Calls refused for want of a grant.",
            &["component"],
        );
        let watches = watches
            .iter()
            .map(|watch| (watch.name.clone(), grants.readable(watch)))
            .collect();
        let refusals = refusals.with_label_values(&[component]);
        Self {
            inner,
            grants,
            watches,
            refusals,
            logged_remedies: Mutex::default(),
        }
    }

    fn enforce(&self, checked: Result<(), GrantRefusal>) -> Result<(), ApiError> {
        checked.map_err(|refusal| {
            self.refusals.inc();
            // A guest can be refused in a tight loop. Log each remedy once, and repeats ever more
            // rarely.
            let mut logged = self.logged_remedies.lock();
            let is_new =
                logged.len() < MAX_LOGGED_REMEDIES && logged.insert(refusal.remedy.clone());
            if is_new || self.refusals.get().is_power_of_two() {
                tracing::warn!(%refusal, "a call was refused");
            }
            ApiError::host(ApiError::NOT_GRANTED, refusal.to_string())
        })
    }

    // This match and the one in `call` have no wildcard, so that each new call needs a decision.
    fn check(&self, call: &AsyncCall) -> Result<(), ApiError> {
        self.enforce(match call {
            AsyncCall::CacheGet { watch, key, .. } => self.check_cached(watch, key.namespace()),
            AsyncCall::CacheList { watch, query, .. } => {
                self.check_cached(watch, query.namespace.as_deref().unwrap_or_default())
            }
            AsyncCall::Api(request) => self.grants.check_request(request),
            AsyncCall::Http(request) => self.grants.check_host(&request.uri),
            AsyncCall::Serves(resource) => return resource.validate().map_err(ApiError::invalid),
            AsyncCall::Discover(path) => return check_discovery_path(path),
            AsyncCall::Secret(_) | AsyncCall::Guard { .. } | AsyncCall::SleepUntil(_) => Ok(()),
        })
    }

    /// The cache holds nothing from other namespaces. Refuse a read there, because an empty answer
    /// would tell the guest that the objects are gone.
    fn check_cached(&self, watch: &str, namespace: &str) -> Result<(), GrantRefusal> {
        let Some((_, readable)) = self.watches.iter().find(|(name, _)| name == watch) else {
            let declared: Vec<&str> = self.watches.iter().map(|(name, _)| name.as_str()).collect();
            return Err(GrantRefusal {
                what: format!("the controller declares no watch {}", quoted(watch)),
                remedy: format!("its watches are [{}]", declared.join(", ")),
            });
        };
        if namespace.is_empty() || readable.contains(namespace) {
            return Ok(());
        }
        self.grants.check_namespace(namespace)?;
        Err(GrantRefusal {
            what: format!("the watch {watch} may not be read in another namespace than {readable}"),
            remedy: format!(
                "add {} to the `namespaces` of the watch's line in `grants`",
                quoted(namespace)
            ),
        })
    }

    fn check_subject(&self, subject: &ObjectReference) -> Result<(), ApiError> {
        let parts = [
            &subject.api_version,
            &subject.kind,
            &subject.name,
            &subject.uid,
        ];
        if parts.iter().any(|part| part.len() > 512)
            || subject.name.is_empty()
            || subject.kind.is_empty()
        {
            return Err(ApiError::invalid(
                "an event's subject needs a kind and a name, and no part may exceed 512 bytes",
            ));
        }
        if !subject.namespace.is_empty() {
            text::check_namespace(&subject.namespace).map_err(ApiError::invalid)?;
        }
        self.enforce(self.grants.check_subject(subject))
    }
}

/// Discovery needs no grant, so its path must not reach any object.
fn check_discovery_path(path: &str) -> Result<(), ApiError> {
    let is_name = |name: &&str| check_dns_name("name", name).is_ok();
    match &Vec::from_iter(path.splitn(5, '/'))[..] {
        ["", "version" | "api"] | ["", "api", "v1"] => Ok(()),
        ["", "apis", names @ ..] if names.len() <= 2 && names.iter().all(is_name) => Ok(()),
        _ => Err(ApiError::invalid(format!(
            "{} is not the path of a discovery document",
            quoted(path)
        ))),
    }
}

impl<I: Imports> Imports for Granted<I> {
    fn call(&self, invocation: &Invocation, call: Call) -> Result<Reply, ApiError> {
        match &call {
            Call::Emit(event) => {
                if let Some(subject) = &event.subject {
                    self.check_subject(subject)?;
                }
            }
            Call::Component
            | Call::Controller
            | Call::Revision
            | Call::Config
            | Call::HostNamespace
            | Call::Cause
            | Call::TimeLeft
            | Call::ShouldStop
            | Call::Now(_)
            | Call::Resolution(_)
            | Call::Random(_)
            | Call::MaxLogLevel
            | Call::Log(_)
            | Call::Enqueue(..)
            | Call::Requeues(_)
            | Call::ReportHealth { .. }
            | Call::RecordMetric { .. }
            | Call::ReleaseGuard { .. } => {}
        }
        self.inner.call(invocation, call)
    }

    fn call_async<'a>(
        &'a self,
        invocation: &'a Invocation,
        mut call: AsyncCall,
    ) -> PendingReply<'a> {
        if let AsyncCall::Api(request) = &mut call {
            self.grants.exclude_protected(request);
        }
        match self.check(&call) {
            Ok(()) => self.inner.call_async(invocation, call),
            Err(error) => future::err(error).boxed(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::check_discovery_path;

    #[test]
    fn discovery_reaches_no_object() {
        for path in [
            "/version",
            "/api",
            "/api/v1",
            "/apis",
            "/apis/apps",
            "/apis/a.example/v1beta1",
        ] {
            assert_eq!(check_discovery_path(path), Ok(()));
        }
        for path in [
            "",
            "/",
            "/metrics",
            "/api/v1/secrets",
            "/apis/apps/v1/deployments",
            "/apis/../logs",
            "/apis/apps/v1%2Fdeployments",
            "/apis/apps?x",
            "/apis//v1",
        ] {
            assert!(check_discovery_path(path).is_err(), "{path}");
        }
    }
}
