//! Writes the backlog to the API server, one event at a time.

use std::{sync::Arc, time::Duration};

use davit_core::{
    event::{EventType, ObjectReference},
    guest::imports::ApiError,
};
use http::{Method, Request, header::CONTENT_TYPE};
use serde_json::{Value, json};

use super::{Shared, correlator::Series, fit, workload};
use crate::{
    Client,
    deadline::{is_transient, within},
};

const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
const ATTEMPTS: u32 = 12;
const RETRY_PAUSE: Duration = Duration::from_secs(10);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// The writing end of [`Events`](super::Events). It needs `create` and `patch` on events, and to
/// find the workload, `get` on pods and replicasets in the host's namespace.
pub struct EventSink {
    pub(super) shared: Arc<Shared>,
    pub(super) client: Client,
    pub(super) namespace: String,
    pub(super) identity: String,
    pub(super) pod_name: Option<String>,
    pub(super) workload: Option<ObjectReference>,
    /// The series that was taken from the backlog and is not yet written or refused.
    pub(super) in_flight: Option<Series>,
    pub(super) last_rejection: Option<u16>,
}

impl EventSink {
    /// Writes events until `until` completes, and then those that still wait, for 5 s at most or
    /// until the API server cannot be reached. It makes no call while there are no events.
    pub async fn run(mut self, until: impl Future<Output = ()> + Send) {
        tokio::select! {
            biased;
            () = until => {}
            () = self.write_for_ever() => {}
        }
        if let Err(error) = within(FLUSH_TIMEOUT, self.flush()).await {
            tracing::warn!(%error, "the last events are not all stored");
        }
    }

    async fn write_for_ever(&mut self) {
        let mut failures = 0;
        loop {
            match self.write_next().await {
                Ok(true) => failures = 0,
                Ok(false) => self.shared.recorded.notified().await,
                Err(error) if failures + 1 == ATTEMPTS => {
                    tracing::warn!(%error, "an event is dropped after {ATTEMPTS} attempts");
                    (self.in_flight, failures) = (None, 0);
                    self.shared.dropped.unreachable.inc();
                }
                Err(_) => {
                    failures += 1;
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    async fn flush(&mut self) -> Result<(), ApiError> {
        while self.write_next().await? {}
        Ok(())
    }

    /// Returns whether there was an event. After an error or a cancellation the event stays in
    /// flight, and writing it again does no harm.
    async fn write_next(&mut self) -> Result<bool, ApiError> {
        self.in_flight = self
            .in_flight
            .take()
            .or_else(|| self.shared.state.lock().backlog.pop());
        let Some(series) = self.in_flight.clone() else {
            return Ok(false);
        };
        match within(WRITE_TIMEOUT, self.write(&series)).await {
            Ok(()) => {}
            Err(error) if is_transient(&error) => return Err(error),
            Err(error) => {
                self.shared.dropped.rejected.inc();
                // A deleted or terminating namespace accepts no events, which needs no warning.
                let routine = error.is_not_found() || error.message.contains("being terminated");
                if routine || self.last_rejection.replace(error.code) == Some(error.code) {
                    tracing::debug!(
                        reason = series.event.reason,
                        %error,
                        "the API server refuses an event"
                    );
                } else {
                    tracing::warn!(
                        reason = series.event.reason,
                        %error,
                        "the API server refuses an event"
                    );
                }
            }
        }
        self.in_flight = None;
        Ok(true)
    }

    async fn write(&mut self, series: &Series) -> Result<(), ApiError> {
        let subject = match series.event.subject.as_ref().or(self.workload.as_ref()) {
            Some(subject) => subject.clone(),
            None => {
                let found =
                    workload::resolve(&self.client, &self.namespace, self.pod_name.as_deref())
                        .await?;
                self.workload.insert(found).clone()
            }
        };
        let namespace = if subject.namespace.is_empty() {
            "default"
        } else {
            &subject.namespace
        };
        let (collection, name) = (
            format!("/api/v1/namespaces/{namespace}/events"),
            fit::name(&subject.name, series.id),
        );
        let update = json!({
            "count": series.count,
            "lastTimestamp": format!("{:.0}", series.last_seen),
            "message": series.event.message,
        });
        let path = format!("{collection}/{name}");
        let patch = || {
            self.send(
                Method::PATCH,
                &path,
                "application/merge-patch+json",
                &update,
            )
        };
        if series.count > 1 {
            match patch().await {
                Err(error) if error.is_not_found() => {}
                settled => return settled,
            }
        }
        let event = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": { "name": name, "namespace": namespace },
            "involvedObject": {
                "apiVersion": subject.api_version,
                "kind": subject.kind,
                "namespace": subject.namespace,
                "name": subject.name,
                "uid": subject.uid,
            },
            "type": if series.event.event_type == EventType::Warning {
                "Warning"
            } else {
                "Normal"
            },
            "reason": series.event.reason,
            "message": update["message"],
            "count": update["count"],
            "firstTimestamp": format!("{:.0}", series.first_seen),
            "lastTimestamp": update["lastTimestamp"],
            "source": { "component": series.source },
            "reportingComponent": series.source,
            "reportingInstance": self.identity,
        });
        match self
            .send(Method::POST, &collection, "application/json", &event)
            .await
        {
            // An earlier attempt stored the event, but its answer was lost.
            Err(error) if error.code == 409 => patch().await,
            settled => settled,
        }
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: &Value,
    ) -> Result<(), ApiError> {
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(CONTENT_TYPE, content_type);
        let request = request
            .body(body.to_string().into())
            .map_err(|error| ApiError::invalid(error.to_string()))?;
        self.client.send(request, None).await.map(drop)
    }
}

impl Drop for EventSink {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        state.stopped = true;
        let unwritten =
            std::mem::take(&mut state.backlog).len() + usize::from(self.in_flight.is_some());
        self.shared.dropped.stopped.inc_by(unwritten as u64);
    }
}
