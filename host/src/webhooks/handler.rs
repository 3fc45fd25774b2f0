//! The HTTP of a review: reads it within bounds, and answers with the status that the API server
//! expects. Any status but 200 leaves the decision to the webhook's failure policy.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use davit_core::{
    guest::declaration::WebhookType,
    metrics::Metrics,
    text::quoted,
    webhook::{AdmissionRequest, ConversionRequest, MAX_REVIEW_BYTES, Outcome, WebhookError},
};
use http::{HeaderValue, Method, Request, Response, StatusCode, header, request::Parts};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use prometheus::IntCounter;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout, timeout_at},
};

use super::{
    SharedRoutes,
    path::WebhookPath,
    routes::{ComponentRoute, Revisions},
    set::{LONGEST_TIMEOUT, deadline_of},
};
use crate::units::parse_duration;

/// The bodies of all requests that are being read, queued or answered.
const MAX_BUFFERED_BYTES: usize = 64 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// The rest of a refused body is discarded until it pauses for this long. A client that is still
/// sending would otherwise see a reset, and not the answer.
const DISCARD_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Handler {
    routes: SharedRoutes,
    buffered_bytes: Semaphore,
    admission_panics: IntCounter,
    conversion_panics: IntCounter,
}

struct Refusal(StatusCode, String);

impl From<serde_json::Error> for Refusal {
    fn from(error: serde_json::Error) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}

fn bad_request(problem: String) -> Refusal {
    Refusal(StatusCode::BAD_REQUEST, problem)
}

fn not_loaded(component: &str) -> Refusal {
    Refusal(
        StatusCode::SERVICE_UNAVAILABLE,
        format!(
            "no revision of {} can answer; see `host status`",
            quoted(component)
        ),
    )
}

impl Handler {
    pub(super) fn new(routes: SharedRoutes, metrics: &Metrics) -> Self {
        let counter = |name, help| {
            metrics
                .counters(name, help, &[])
                .with_label_values(&[""; 0])
        };
        Self {
            routes,
            buffered_bytes: Semaphore::new(MAX_BUFFERED_BYTES),
            admission_panics: counter(
                "controller_runtime_webhook_panics_total",
                "Traps and panics of admission webhooks.",
            ),
            conversion_panics: counter(
                "controller_runtime_conversion_webhook_panics_total",
                "Traps and panics of conversions.",
            ),
        }
    }

    /// `on_read` is called once the whole request has arrived.
    pub(super) async fn answer(
        &self,
        request: Request<Incoming>,
        on_read: impl FnOnce(),
    ) -> Response<Full<Bytes>> {
        let (began, (head, mut body)) = (Instant::now(), request.into_parts());
        let path = WebhookPath::parse(head.uri.path());
        let route = path.and_then(|path| self.routes.get(path.component));
        let state = route.as_ref().map(|route| route.state());
        let metrics = path.zip(state.as_ref()).and_then(|(path, state)| {
            state
                .revisions
                .all()
                .find_map(|webhooks| webhooks.metrics(path))
        });
        let mut measurement = metrics.map(|metrics| metrics.begin());

        let answered = async {
            let path = check_head(&head, path)?;
            let read = timeout_at(began + BODY_TIMEOUT, self.read(&mut body)).await;
            let (json, _room) = read.map_err(|_| {
                Refusal(
                    StatusCode::REQUEST_TIMEOUT,
                    format!("the body took over {BODY_TIMEOUT:?}"),
                )
            })??;
            on_read();
            let time = (began, timeout_in(&head));
            match path.type_ {
                Some(type_) => {
                    self.admit(route.as_deref(), (type_, path), &json, time)
                        .await
                }
                None => self.convert(route.as_deref(), path, &json, time).await,
            }
        };
        let (status, media_type, content) = match answered.await {
            Ok(review) => (StatusCode::OK, "application/json", review),
            Err(Refusal(status, message)) => {
                let discard = async {
                    while let Ok(Some(Ok(_))) = timeout(DISCARD_PAUSE, body.frame()).await {}
                };
                let _ = timeout_at(began + BODY_TIMEOUT, discard).await;
                (status, "text/plain; charset=utf-8", (message + "\n").into())
            }
        };
        if let Some(measurement) = &mut measurement {
            measurement.status = status;
        }
        let mut response = Response::new(Full::from(content));
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
        response
    }

    /// Takes room only for bytes that have arrived, so that a promised length holds none.
    async fn read(
        &self,
        body: &mut Incoming,
    ) -> Result<(Bytes, Option<SemaphorePermit<'_>>), Refusal> {
        let (mut json, mut room) = (BytesMut::new(), None::<SemaphorePermit>);
        loop {
            if body.size_hint().lower().saturating_add(json.len() as u64) > MAX_REVIEW_BYTES as u64
            {
                return Err(Refusal(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    format!("a review has at most {MAX_REVIEW_BYTES} bytes"),
                ));
            }
            let Some(frame) = body.frame().await else {
                return Ok((json.freeze(), room));
            };
            let data = frame
                .map_err(|error| bad_request(error.to_string()))?
                .into_data()
                .unwrap_or_default();
            let more = self.buffered_bytes.try_acquire_many(data.len() as u32);
            let more = more.map_err(|_| {
                Refusal(
                    StatusCode::TOO_MANY_REQUESTS,
                    "too many bytes of requests are waiting".into(),
                )
            })?;
            match &mut room {
                Some(room) => room.merge(more),
                None => room = Some(more),
            }
            json.extend_from_slice(&data);
        }
    }

    async fn admit(
        &self,
        route: Option<&ComponentRoute>,
        (type_, path): (WebhookType, WebhookPath<'_>),
        json: &Bytes,
        (began, timeout): (Instant, Duration),
    ) -> Result<Vec<u8>, Refusal> {
        let request = AdmissionRequest::of_review(json).map_err(bad_request)?;
        // While a webhook is added or removed, its registration is ahead of some replicas.
        let unchecked = || {
            if self.routes.is_overdue(&path.to_string()) {
                return Err(not_loaded(path.component));
            }
            let warning = format!(
                "not checked by {} of {}, which this replica of the host does not run",
                quoted(path.name),
                quoted(path.component)
            );
            Ok(Outcome::unchecked(warning).to_review(&request)?)
        };
        let Some(route) = route else {
            return unchecked();
        };
        if !route
            .state()
            .settings
            .grants
            .allow(type_, &request, request.name())
        {
            return Ok(Outcome::default().to_review(&request)?);
        }
        let state = route.state_with(|revisions| revisions.admitting().is_some());
        let state = timeout_at(deadline_of(began, timeout), state).await.ok();
        let webhooks = state.as_ref().and_then(|state| state.revisions.admitting());
        let webhooks = webhooks.ok_or_else(|| not_loaded(path.component))?;
        let replaced = state
            .as_ref()
            .and_then(|state| state.replaced.as_ref())
            .filter(|replaced| {
                !webhooks.handles(type_, path.name, &request)
                    && replaced.handles(type_, path.name, &request)
            });
        let webhooks = replaced.unwrap_or(webhooks);
        if webhooks.webhook(type_, path.name).is_none() {
            return unchecked();
        }
        match webhooks
            .admit((type_, path.name), &request, (began, timeout))
            .await
        {
            Ok(outcome) => Ok(outcome.to_review(&request)?),
            Err(error) => Err(failure(path, &error, &self.admission_panics)),
        }
    }

    async fn convert(
        &self,
        route: Option<&ComponentRoute>,
        path: WebhookPath<'_>,
        json: &Bytes,
        (began, timeout): (Instant, Duration),
    ) -> Result<Vec<u8>, Refusal> {
        let request = ConversionRequest::of_review(json).map_err(bad_request)?;
        let (route, deadline) = (
            route.ok_or_else(|| not_loaded(path.component))?,
            deadline_of(began, timeout),
        );
        let able = |revisions: &Revisions| {
            revisions
                .converting()
                .find(|webhooks| webhooks.conversion_for(&request).is_some())
                .cloned()
        };
        let state = timeout_at(
            deadline,
            route.state_with(|revisions| able(revisions).is_some()),
        )
        .await;
        let state = state.map_err(|_| not_loaded(path.component))?;
        let webhooks = able(&state.revisions).filter(|webhooks| {
            let conversion = webhooks.conversion_for(&request);
            conversion.is_some_and(|conversion| {
                state
                    .settings
                    .grants
                    .allow_conversion(&conversion.declaration.resource)
            })
        });
        let result = match webhooks {
            Some(webhooks) => webhooks.convert(&request, deadline).await,
            None => Err(WebhookError::Failed(format!(
                "{} does not convert this kind between these versions",
                quoted(path.component)
            ))),
        };
        match result {
            Ok(objects) => Ok(request.to_review(Ok(objects))?),
            Err(WebhookError::Failed(message)) => Ok(request.to_review(Err(message))?),
            Err(error) => Err(failure(path, &error, &self.conversion_panics)),
        }
    }
}

fn check_head<'a>(head: &Parts, path: Option<WebhookPath<'a>>) -> Result<WebhookPath<'a>, Refusal> {
    let path = path.ok_or_else(|| {
        Refusal(
            StatusCode::NOT_FOUND,
            "there is no webhook at this path".into(),
        )
    })?;
    let media_type = head.headers.get(header::CONTENT_TYPE);
    if head.method != Method::POST {
        Err(Refusal(
            StatusCode::METHOD_NOT_ALLOWED,
            "a review is sent with POST".into(),
        ))
    } else if !media_type.is_some_and(|value| value.as_bytes().starts_with(b"application/json")) {
        Err(Refusal(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "a review is application/json".into(),
        ))
    } else {
        Ok(path)
    }
}

/// How long the API server says that it will wait.
fn timeout_in(head: &Parts) -> Duration {
    let mut parameters = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let timeout = parameters
        .find(|(name, _)| name == "timeout")
        .and_then(|(_, value)| parse_duration(&value).ok());
    timeout.map_or(LONGEST_TIMEOUT, |timeout| timeout.min(LONGEST_TIMEOUT))
}

fn failure(path: WebhookPath<'_>, error: &WebhookError, panics: &IntCounter) -> Refusal {
    let status = match error {
        WebhookError::Overloaded => StatusCode::TOO_MANY_REQUESTS,
        WebhookError::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
        WebhookError::Failed(_) | WebhookError::Crashed(_) | WebhookError::TimedOut => {
            StatusCode::INTERNAL_SERVER_ERROR
        }
    };
    panics.inc_by(matches!(error, WebhookError::Crashed(_)).into());
    // The client sees this. The backtrace is for the log alone.
    let text = error.to_string();
    Refusal(
        status,
        format!(
            "{}/{}: {}",
            path.component,
            path.name,
            text.lines().next().unwrap_or_default()
        ),
    )
}
