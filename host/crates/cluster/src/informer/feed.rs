//! Lists and watches one target into its store, for ever.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use davit_core::{
    Key,
    cache::{Problem, Store, Target},
    guest::imports::ApiError,
    metrics::Metrics,
    task::after,
    text::quoted,
};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    metrics::FeedMetrics,
    plan::{Plan, SHORTEST_WATCH, Step, StepResult},
};
use crate::{
    Client,
    client::{
        list::parse,
        split::{ListMeta, Objects},
    },
};

pub(super) struct Feed {
    client: Client,
    target: Target,
    store: Arc<Store>,
    /// An object that is left out of the store.
    hidden: Option<Key>,
    metrics: FeedMetrics,
    /// The verb that is failing, and the message that was logged for it.
    failure: Option<(&'static str, String)>,
}

impl Feed {
    pub(super) fn new(
        client: Client,
        target: Target,
        store: Arc<Store>,
        metrics: &Metrics,
    ) -> Self {
        Self {
            metrics: FeedMetrics::new(metrics, &target, store.clone()),
            client,
            target,
            store,
            hidden: None,
            failure: None,
        }
    }

    pub(super) fn hiding(self, hidden: Option<Key>) -> Self {
        Self { hidden, ..self }
    }

    pub(super) async fn run(mut self) {
        let mut plan = Plan::new();
        loop {
            let (verb, outcome) = match plan.step() {
                Step::List { version, in_pages } => ("list", self.list(version, *in_pages).await),
                Step::Watch { version } => ("watch", self.watch(version.clone()).await),
            };
            let outcome = match outcome {
                Ok(outcome) => outcome,
                Err(error) if error.is_not_found() => self.not_found(error).await,
                Err(error) => StepResult::Refused(error),
            };
            tracing::debug!(
                informer = %self.target,
                verb,
                ?outcome,
                "a call of the informer ended"
            );
            let decision = plan.advance(outcome, Instant::now());
            if let Some(error) = decision.failure {
                self.fail(verb, &error);
            }
            if !decision.pause.is_zero() {
                sleep(decision.pause).await;
            }
        }
    }

    async fn list(&mut self, version: &str, in_pages: bool) -> Result<StepResult, ApiError> {
        if !self.client.serves(&self.target.resource).await? {
            return Err(ApiError::from_response(
                404,
                Bytes::from_static(b"discovery does not list the kind"),
            ));
        }
        let mut listing = self
            .client
            .list(&self.target, version, in_pages, &self.store)
            .await?;
        self.metrics.lists.inc();
        self.metrics.note_contact();
        if let Some(hidden) = &self.hidden {
            listing.objects.retain(|object| object.key() != hidden);
        }
        self.store.replace(listing.objects, &listing.version);
        match &self.failure {
            // A successful list does not clear the failure of a watch.
            Some(("watch", message)) => _ = self.store.set_failure(Some(message.clone())),
            _ => self.recover(),
        }
        Ok(StepResult::Listed {
            version: listing.version,
            paged: listing.paged,
        })
    }

    async fn watch(&mut self, mut version: String) -> Result<StepResult, ApiError> {
        // Spread out, so that watches opened together do not end together.
        let lifetime = Duration::from_secs(fastrand::u64(300..600));
        let mut body = self.client.watch(&self.target, &version, lifetime).await?;
        let (opened, options) = (Instant::now(), self.client.options().clone());
        let (deadline, mut events) = (
            after(lifetime.saturating_add(options.timeout)),
            Objects::default(),
        );
        let (from, proven) = (version.clone(), opened + SHORTEST_WATCH);
        let error = loop {
            self.metrics.note_contact();
            let until = after(options.watch_idle_timeout).min(deadline);
            // A watch that opens may still fail at once, so only an event or some time ends a
            // failure.
            let mut next = None;
            if self.failure.is_some() && version == from {
                next = timeout_at(proven.min(until), self.client.next_chunk(&mut body))
                    .await
                    .ok();
            }
            if next.is_none() {
                self.recover();
                next = timeout_at(until, self.client.next_chunk(&mut body))
                    .await
                    .ok();
            }
            let Some(Ok(Some(chunk))) = next else {
                break None;
            };
            if let Err(error) = self.apply_chunk(&mut events, &chunk, &mut version) {
                break Some(error);
            }
        };
        Ok(StepResult::Watched {
            version,
            lasted: opened.elapsed(),
            error,
        })
    }

    fn apply_chunk(
        &self,
        events: &mut Objects,
        mut chunk: &[u8],
        version: &mut String,
    ) -> Result<(), ApiError> {
        while !chunk.is_empty() {
            match events
                .next(&mut chunk, |event| self.apply(event))
                .map_err(|error| self.client.garbled(&error))?
            {
                Some(reached) => *version = reached?,
                None if chunk.is_empty() => {}
                None => return Err(self.client.garbled(&"its watch holds a stray ']'")),
            }
        }
        Ok(())
    }

    /// Applies one event, and returns the version that it brings the store to.
    fn apply(&self, event: &[u8]) -> Result<String, ApiError> {
        #[derive(Deserialize)]
        struct Event<'a> {
            r#type: &'a str,
            #[serde(borrow)]
            object: &'a RawValue,
        }
        #[derive(Deserialize)]
        struct Bookmark {
            metadata: ListMeta,
        }
        #[derive(Deserialize)]
        struct Status {
            code: Option<u16>,
        }

        let garbled = |error| self.client.garbled(&error);
        let event: Event = serde_json::from_slice(event).map_err(garbled)?;
        let json = event.object.get().as_bytes();
        match event.r#type {
            "ADDED" | "MODIFIED" | "DELETED" => {
                let object = parse(&self.target, json).map_err(garbled)?;
                let version = object.resource_version().to_owned();
                if self.hidden.as_ref() == Some(object.key()) {
                    self.store.bookmark(&version)
                } else if event.r#type == "DELETED" {
                    self.store.remove(object)
                } else {
                    self.store.apply(object)
                }
                Ok(version)
            }
            "BOOKMARK" => {
                let Bookmark { metadata } = serde_json::from_slice(json).map_err(garbled)?;
                self.store.bookmark(&metadata.resource_version);
                Ok(metadata.resource_version)
            }
            "ERROR" => {
                let Status { code } = serde_json::from_slice(json).map_err(garbled)?;
                Err(ApiError::from_response(
                    code.unwrap_or(500),
                    Bytes::copy_from_slice(json),
                ))
            }
            other => Err(self.client.garbled(&format_args!(
                "its watch holds an event of type {}",
                quoted(other)
            ))),
        }
    }

    /// To a controller, an emptied store means that every object was deleted. But a 404 also comes
    /// from a load balancer without a backend, and from an API server that is still starting.
    async fn not_found(&mut self, error: ApiError) -> StepResult {
        self.client.forget_served(&self.target.resource);
        if !self.store.state().synced {
            return self.not_served();
        }
        let readiness = http::Request::get("/readyz")
            .body(Bytes::new())
            .unwrap_or_default();
        // A refusal also proves that a real API server answered.
        let is_ready = self
            .client
            .send(readiness, None)
            .await
            .map_or_else(|error| error.code == 403, |_| true);
        if is_ready && self.client.serves(&self.target.resource).await == Ok(false) {
            self.not_served()
        } else {
            StepResult::Refused(error)
        }
    }

    fn not_served(&mut self) -> StepResult {
        self.metrics.note_contact();
        self.failure = None;
        if self.store.state().problem != Some(Problem::NotServed) {
            tracing::info!(informer = %self.target, "waiting for the cluster to serve this kind");
            self.store.mark_not_served();
        }
        StepResult::NotServed
    }

    fn fail(&mut self, verb: &'static str, error: &ApiError) {
        let remedy = match error.code {
            401 => {
                "; renew the credentials in the kubeconfig, or the service account's token".into()
            }
            403 => format!(
                "; grant list and watch on {} to the host's user, with RBAC",
                self.target.resource
            ),
            _ => String::new(),
        };
        let message = format!("cannot {verb} {}: {}{remedy}", self.target, error.message);
        if self.store.set_failure(Some(message.clone())) {
            tracing::warn!(
                informer = %self.target,
                error = message,
                "an informer is failing, and will keep trying"
            );
        }
        self.failure = Some((verb, message));
    }

    fn recover(&mut self) {
        if self.failure.take().is_some() {
            self.store.set_failure(None);
            tracing::info!(informer = %self.target, "the informer has recovered");
        }
    }
}
