//! Lists and watches one target into its store, for ever.
//!
//! Contact is noted only for an answer which shows that the store is current. So the time since the
//! last contact bounds how stale the store can be.

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use davit_core::{
    cache::{Problem, Store, Target},
    guest::imports::ApiError,
    memory::{Budget, CacheAccount},
    metrics::Metrics,
    task::after,
    text::quoted,
};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    Hidden,
    metrics::FeedMetrics,
    outage::Outages,
    plan::{LONGEST_GAP, Plan, SHORTEST_WATCH, Step, StepResult, version_is_unavailable},
};
use crate::{
    Client,
    client::{
        collector::refusal,
        list::parse,
        split::{ListMeta, Objects},
    },
};

/// A call that fails sooner than this has cost the server little, so it may be repeated soon.
const QUICK_FAILURE: Duration = Duration::from_secs(1);
/// When a watch takes longer than this to open, pings find out whether the server is down.
const SLOW_OPENING: Duration = Duration::from_millis(1500);
/// An API server that has sent anything on a watch goes on to send a bookmark each minute.
const BOOKMARK_OVERDUE: Duration = Duration::from_secs(75);
const VERSION_CHECK_RETRY: Duration = Duration::from_secs(5);

pub(super) struct Feed {
    client: Client,
    outages: Arc<Outages>,
    /// Whether the server has been down since the last list.
    was_down: bool,
    target: Target,
    store: Arc<Store>,
    hidden: Hidden,
    metrics: FeedMetrics,
    memory: CacheAccount,
    /// The part of `memory` that is the store's shared bytes.
    counted_shared: u64,
    /// The verb that is failing, and the message that was logged for it.
    failure: Option<(&'static str, String)>,
}

impl Feed {
    pub(super) fn new(
        client: Client,
        outages: Arc<Outages>,
        target: Target,
        store: Arc<Store>,
        metrics: &Metrics,
        budget: &Budget,
    ) -> Self {
        Self {
            metrics: FeedMetrics::new(metrics, &target, store.clone()),
            memory: budget.cache(&target),
            client,
            outages,
            was_down: false,
            counted_shared: 0,
            target,
            store,
            hidden: Hidden::default(),
            failure: None,
        }
    }

    pub(super) fn hiding(self, hidden: Hidden) -> Self {
        Self { hidden, ..self }
    }

    pub(super) async fn run(mut self) {
        let mut plan = Plan::new();
        loop {
            let began = Instant::now();
            let (verb, outcome) = match plan.next_step(began) {
                Step::List { version, in_pages } => {
                    ("list", self.list(&plan, &version, in_pages).await)
                }
                Step::Watch { version } => ("watch", self.watch(&plan, version).await),
            };
            let outcome = match outcome {
                Ok(outcome) => outcome,
                Err(error) if error.is_not_found() => self.not_found(error).await,
                Err(error) => StepResult::Refused(error),
            };
            let outcome = match outcome {
                StepResult::Refused(error)
                    if began.elapsed() < QUICK_FAILURE && may_be_outage(&error) =>
                {
                    StepResult::Down(error)
                }
                other => other,
            };
            tracing::debug!(
                informer = %self.target,
                verb,
                ?outcome,
                "a call of the informer ended"
            );
            let decision = plan.advance(outcome, Instant::now());
            if let Some(error) = &decision.failure {
                self.fail(verb, error);
            }
            if decision.failure.as_ref().is_some_and(may_be_outage) {
                if self.outages.pause(decision.pause).await {
                    self.was_down = true;
                    plan.reset_backoff();
                }
            } else if !decision.pause.is_zero() {
                sleep(decision.pause).await;
            }
        }
    }

    async fn list(
        &mut self,
        plan: &Plan,
        version: &str,
        in_pages: bool,
    ) -> Result<StepResult, ApiError> {
        self.memory.may_list().map_err(refusal)?;
        // A restored server would hold the list for seconds, waiting to reach our version.
        if self.was_down && is_behind(&self.client, &self.target, version).await == Ok(true) {
            return Ok(StepResult::ServerIsBehind);
        }
        if !self.client.serves(&self.target.resource).await? {
            return Err(ApiError::from_response(
                404,
                Bytes::from_static(b"discovery does not list the kind"),
            ));
        }
        let memory = Some(&self.memory);
        let listing = (self.client).list(&self.target, version, in_pages, &self.store, memory);
        let mut listing = listing.await.inspect_err(|_| self.memory.drop_listed())?;
        self.metrics.lists.inc();
        self.was_down = false;
        if !listing.is_partial && plan.is_progress(&listing.version) {
            self.metrics.note_contact();
        }
        listing
            .objects
            .retain(|object| !self.hidden.contains(object.key()));
        let bytes = listing.objects.iter().map(|object| object.memory_bytes());
        self.counted_shared = self.store.shared_bytes();
        self.memory
            .replace(bytes.sum::<u64>() + self.counted_shared);
        if listing.is_partial {
            // This frees the objects that were deleted or replaced, so the next list gets further.
            self.store.replace_partly(listing.objects);
            return Err(refusal(self.memory.too_large()));
        }
        self.store.replace(listing.objects, &listing.version);
        // The old objects may have taken bases with them, and shrinking is never refused.
        let _ = self.count_change(0, 0);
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

    async fn watch(&mut self, plan: &Plan, mut version: String) -> Result<StepResult, ApiError> {
        // Spread out, so that watches opened together do not end together.
        let lifetime = Duration::from_secs(fastrand::u64(300..600));
        let began = Instant::now();
        let server_is_down = async {
            sleep(SLOW_OPENING).await;
            self.outages.began().await;
        };
        // A load balancer may hold the call while etcd is restored, and then pass it on.
        let opening = tokio::select! {
            biased;
            () = sleep_until(plan.watch_deadline()) => Err(LONGEST_GAP),
            body = self.client.watch(&self.target, &version, lifetime) => Ok(body),
            () = server_is_down => Err(Duration::from_secs(began.elapsed().as_secs())),
        };
        let mut body = match opening {
            Ok(Err(error)) if error.code == 405 => return Ok(self.unwatchable()),
            Ok(body) => body?,
            Err(waited) => return Ok(StepResult::Down(self.client.timed_out(waited))),
        };
        let (opened, options) = (Instant::now(), self.client.options().clone());
        let deadline = after(lifetime.saturating_add(options.timeout));
        let (from, mut events) = (version.clone(), Objects::default());
        let resumed_from = plan.is_resuming().then(|| from.clone());
        let mut check = pin!(check_silent_watch(
            self.client.clone(),
            self.target.clone(),
            resumed_from
        ));
        let (mut is_proven, mut last_heard) = (false, None);
        let mut idle_at = after(options.watch_idle_timeout);
        let error = loop {
            tokio::select! {
                biased;
                chunk = self.client.next_chunk(&mut body) => {
                    let Ok(Some(chunk)) = chunk else { break None };
                    if let Err(error) = self.apply_chunk(&mut events, &chunk, &mut version) {
                        break Some(error);
                    }
                    last_heard = Some(Instant::now());
                    idle_at = after(options.watch_idle_timeout);
                    is_proven |= version != from;
                }
                is_sound = &mut check, if !is_proven => {
                    if !is_sound {
                        return Ok(StepResult::ServerIsBehind);
                    }
                    is_proven = true;
                }
                () = sleep_until(idle_at.min(deadline)) => break None,
            }
            if is_proven {
                self.metrics.note_contact();
                self.recover();
            }
        };
        let lost_bookmarks = last_heard.is_some_and(|time| time.elapsed() > BOOKMARK_OVERDUE);
        if error.is_none() && lost_bookmarks {
            return Ok(StepResult::FellSilent { version });
        }
        Ok(StepResult::Watched {
            version,
            lasted: opened.elapsed(),
            error,
        })
    }

    /// Some aggregated APIs only list. Polling them is no failure.
    fn unwatchable(&mut self) -> StepResult {
        self.recover();
        StepResult::Unwatchable
    }

    fn apply_chunk(
        &mut self,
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
    fn apply(&mut self, event: &[u8]) -> Result<String, ApiError> {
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
                let mut object = parse(&self.target, json).map_err(garbled)?;
                let version = object.resource_version().to_owned();
                let old_bytes = (self.store.get(object.key())).map_or(0, |old| old.memory_bytes());
                if self.hidden.contains(object.key()) {
                    self.store.bookmark(&version)
                } else if event.r#type == "DELETED" {
                    self.count_change(old_bytes, 0)?;
                    self.store.remove(object)
                } else {
                    self.store.pack(&mut object);
                    self.count_change(old_bytes, object.memory_bytes())?;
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

    fn count_change(&mut self, old: u64, new: u64) -> Result<(), ApiError> {
        let shared = self.store.shared_bytes();
        self.memory
            .change(old + self.counted_shared, new + shared)
            .map_err(refusal)?;
        self.counted_shared = shared;
        Ok(())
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
        // A refusal also proves that a real API server answered. This is stricter than
        // `Readiness`, since `/api` is also served by a server that is still starting.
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
            self.memory.replace(0);
            self.counted_shared = 0;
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
        // A list or an event had no room. A list always follows, and clears the mark.
        if error.reason == ApiError::LIMIT_EXCEEDED && self.store.state().synced {
            self.store.mark_incomplete();
        }
        if verb == "list" && error.code == 403 {
            self.store.mark_forbidden();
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

/// Whether the error is one that a server gives while it is down or starting, or that a load
/// balancer gives in its place.
fn may_be_outage(error: &ApiError) -> bool {
    let is_server_error = error.code >= 500 && !version_is_unavailable(error);
    error.reason == ApiError::UNREACHABLE || error.is_not_found() || is_server_error
}

/// Returns whether a watch that has sent no event can be trusted.
///
/// A watch that opens may still fail at once. And a server whose etcd was restored accepts a watch
/// from a version that it has not reached, and sends nothing on it.
async fn check_silent_watch(client: Client, target: Target, resumed_from: Option<String>) -> bool {
    sleep(SHORTEST_WATCH).await;
    let Some(version) = resumed_from else {
        return true;
    };
    let mut pause = VERSION_CHECK_RETRY;
    loop {
        if let Ok(is_behind) = is_behind(&client, &target, &version).await {
            return !is_behind;
        }
        sleep(pause).await;
        pause = pause.saturating_mul(2);
    }
}

/// Whether the server has not reached `version`. Versions that are not numbers cannot tell.
async fn is_behind(client: &Client, target: &Target, version: &str) -> Result<bool, ApiError> {
    let Ok(ours @ 1..) = version.parse::<u64>() else {
        return Ok(false);
    };
    let newest = client.newest_version(target).await?;
    Ok(newest.parse::<u64>().is_ok_and(|newest| newest < ours))
}
