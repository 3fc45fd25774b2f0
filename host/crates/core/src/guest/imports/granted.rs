//! Puts the grant check in front of a guest's every effect, and counts and logs what it refuses.

use std::{collections::HashSet, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use prometheus::IntCounter;

use super::{ApiError, Effects, Grants, Namespaces, Refusal, Request};
use crate::{
    Key, ResourceType,
    cache::{Object, Query},
    controller::SyncContext,
    event::Event,
    guest::declaration::WatchDeclaration,
    metrics::Metrics,
    text::{self, quoted},
};

const MAX_LOGGED_REMEDIES: usize = 64;

/// An [`Effects`] that passes on only what its [`Grants`] allow.
pub struct Granted<E> {
    inner: E,
    grants: Arc<Grants>,
    /// By name, with the namespaces in which the operator lets each be read.
    watches: Vec<(String, Namespaces)>,
    refusals: IntCounter,
    logged_remedies: Mutex<HashSet<String>>,
}

impl<E> Granted<E> {
    /// Wraps the effects of a controller of `component` that declared `watches`.
    pub fn new(
        inner: E,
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

    fn enforce(&self, verdict: Result<(), Refusal>) -> Result<(), ApiError> {
        verdict.map_err(|refusal| {
            self.refusals.inc();
            // A guest can be refused in a tight loop, so repeats thin out. Each new line to add is shown.
            let mut logged = self.logged_remedies.lock();
            let is_new =
                logged.len() < MAX_LOGGED_REMEDIES && logged.insert(refusal.remedy.clone());
            if is_new || self.refusals.get().is_power_of_two() {
                tracing::warn!(%refusal, "a call was refused");
            }
            ApiError::host(ApiError::NOT_GRANTED, refusal.to_string())
        })
    }

    /// The cache has nothing from other namespaces, but to say so would tell the guest that objects are gone.
    fn check_cached(&self, watch: &str, namespace: &str) -> Result<(), Refusal> {
        let Some((_, readable)) = self.watches.iter().find(|(name, _)| name == watch) else {
            let declared: Vec<&str> = self.watches.iter().map(|(name, _)| name.as_str()).collect();
            return Err(Refusal {
                what: format!("the controller declares no watch {}", quoted(watch)),
                remedy: format!("its watches are [{}]", declared.join(", ")),
            });
        };
        if namespace.is_empty() || readable.contains(namespace) {
            return Ok(());
        }
        self.grants.check_namespace(namespace)?;
        Err(Refusal {
            what: format!("the watch {watch} may not be read in another namespace than {readable}"),
            remedy: format!(
                "add {} to the `namespaces` of its line in `grants`",
                quoted(namespace)
            ),
        })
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
        self.enforce(self.check_cached(watch, key.namespace()))?;
        self.inner.cached_get(sync, watch, key).await
    }

    async fn cached_list(
        &self,
        sync: Option<&SyncContext>,
        watch: &str,
        query: &Query,
    ) -> Result<Vec<Arc<Object>>, ApiError> {
        self.enforce(self.check_cached(watch, query.namespace.as_deref().unwrap_or_default()))?;
        self.inner.cached_list(sync, watch, query).await
    }

    async fn call(&self, sync: Option<&SyncContext>, request: Request) -> Result<Bytes, ApiError> {
        self.enforce(self.grants.check_request(&request))?;
        self.inner.call(sync, request).await
    }

    async fn serves(
        &self,
        sync: Option<&SyncContext>,
        resource: &ResourceType,
    ) -> Result<bool, ApiError> {
        resource.validate().map_err(ApiError::invalid)?;
        self.inner.serves(sync, resource).await
    }

    fn record(&self, sync: &SyncContext, event: Event) -> Result<(), ApiError> {
        if let Some(subject) = &event.subject {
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
                    "an event's subject needs a kind and a name, and no part may pass 512 bytes",
                ));
            }
            if !subject.namespace.is_empty() {
                text::check_namespace(&subject.namespace).map_err(ApiError::invalid)?;
            }
            self.enforce(self.grants.check_subject(subject))?;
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
