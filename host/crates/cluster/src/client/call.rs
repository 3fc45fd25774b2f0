//! One call: its attempts, their deadlines, and their error messages.

use std::{error::Error, fmt::Display, io, sync::Arc, time::Duration};

use bytes::Bytes;
use davit_core::{
    gate::Permit,
    guest::imports::ApiError,
    task::{self, after},
};
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use kube::client::Body;
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    Client, UserAgent, apply,
    credentials::{Credential, ReloadCause},
    pool::SendError,
};

pub(super) const MAX_BODY_BYTES: usize = 64 << 20;
const MAX_RETRIES: u32 = 10;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(10);
const PAUSE_AFTER_BREAK: Duration = Duration::from_secs(1);

/// How the body of a successful answer is read. The body of any other answer is read into memory.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Reading {
    /// Into memory, within the attempt's deadline.
    Whole,
    /// By the caller, as it arrives.
    List,
    /// As `List`, but neither throttled nor timed.
    Watch,
}

struct AttemptError {
    error: ApiError,
    /// The connection was made, and then reset or closed.
    connection_broke: bool,
}

impl Client {
    /// Runs `work` on the client's runtime, for as long as the returned future lives.
    pub(super) async fn on_client_runtime<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, ApiError>> + Send + 'static,
    ) -> Result<T, ApiError> {
        let ended = |error| {
            ApiError::host(
                ApiError::UNREACHABLE,
                format!("the API client has stopped: {error}"),
            )
        };
        task::spawn_on(&self.0.runtime, work).await.map_err(ended)?
    }

    /// The last answer to a request, whatever its status.
    pub(super) async fn call(
        &self,
        mut request: Request<Bytes>,
        permit: Option<Permit>,
        reading: Reading,
    ) -> Result<Response<Body>, ApiError> {
        request
            .headers_mut()
            .entry(header::ACCEPT)
            .or_insert(HeaderValue::from_static("application/json"));
        let user_agent = match request.extensions_mut().remove() {
            Some(UserAgent(own)) => own,
            None => self.0.user_agent.clone(),
        };
        request.headers_mut().insert(header::USER_AGENT, user_agent);
        let media_type = request.headers().get(header::CONTENT_TYPE);
        if media_type.is_some_and(|media_type| media_type == apply::MEDIA_TYPE) {
            request = request.map(|body| apply::json_as_yaml(&body));
        }
        let client = self.clone();
        self.on_client_runtime(async move {
            let attempts = client.attempts(request, permit.as_ref(), reading);
            let Some(permit) = &permit else {
                return attempts.await;
            };
            tokio::select! {
                biased;
                cause = permit.ended() => Err(cause.into()),
                outcome = attempts => outcome,
            }
        })
        .await
    }

    async fn attempts(
        &self,
        request: Request<Bytes>,
        permit: Option<&Permit>,
        reading: Reading,
    ) -> Result<Response<Body>, ApiError> {
        let (mut retries, mut renewed) = (0, false);
        loop {
            if let Some(throttle) = self
                .0
                .throttle
                .as_ref()
                .filter(|_| reading != Reading::Watch)
            {
                throttle.lock().await.take(|| {}).await;
            }
            let credential = self.credential().await?;
            let credential = credential.as_ref();
            permit.map_or(Ok(()), Permit::check)?;
            let outcome = self.counted_attempt(credential, &request, reading).await;
            let status = outcome
                .as_ref()
                .map(Response::status)
                .map_err(|failure| failure.connection_broke);
            match status {
                // The server has done nothing, so a write is safe to repeat too.
                Ok(StatusCode::UNAUTHORIZED) if !renewed => {
                    renewed = self.renew(credential, ReloadCause::Rejected).await;
                    if renewed {
                        continue;
                    }
                }
                // A certificate may have been replaced. Reloading it helps the next call.
                Err(false) => _ = self.renew(credential, ReloadCause::Stale).await,
                _ => {}
            }
            let pause = match &outcome {
                // "Too large resource version": the informer has a quicker remedy than waiting.
                Ok(response)
                    if reading != Reading::Whole
                        && response.status() == StatusCode::GATEWAY_TIMEOUT =>
                {
                    None
                }
                Ok(response) => retry_after(response),
                Err(failure) => (failure.connection_broke && request.method() == Method::GET)
                    .then_some(PAUSE_AFTER_BREAK),
            };
            match pause {
                Some(pause) if retries < MAX_RETRIES => sleep(pause).await,
                _ => return outcome.map_err(|failure| failure.error),
            }
            retries += 1;
        }
    }

    async fn credential(&self) -> Result<Option<Arc<Credential>>, ApiError> {
        let timeout = self.0.options.timeout;
        timeout_at(after(timeout), self.0.transport.credential())
            .await
            .unwrap_or_else(|_| {
                Err(format!(
                    "the credential plugin is still running after {timeout:?}"
                ))
            })
            .map_err(|cause| self.no_answer(cause))
    }

    async fn renew(&self, used: Option<&Arc<Credential>>, cause: ReloadCause) -> bool {
        timeout_at(
            after(self.0.options.timeout),
            self.0.transport.renew(used, cause),
        )
        .await
        .unwrap_or(false)
    }

    async fn counted_attempt(
        &self,
        credential: Option<&Arc<Credential>>,
        request: &Request<Bytes>,
        reading: Reading,
    ) -> Result<Response<Body>, AttemptError> {
        let (started, timeout) = (Instant::now(), self.0.options.timeout);
        let outcome = timeout_at(after(timeout), self.attempt(credential, request, reading))
            .await
            .unwrap_or_else(|_| {
                Err(AttemptError {
                    error: self.timed_out(timeout),
                    connection_broke: false,
                })
            });
        let status = outcome.as_ref().ok().map(Response::status);
        let (method, host) = (request.method().as_str(), self.0.host.as_str());
        self.0
            .requests
            .with_label_values(&[
                status.as_ref().map_or("<error>", StatusCode::as_str),
                method,
                host,
            ])
            .inc();
        if reading != Reading::Watch {
            self.0
                .durations
                .with_label_values(&[method, host])
                .observe(started.elapsed().as_secs_f64());
        }
        outcome
    }

    async fn attempt(
        &self,
        credential: Option<&Arc<Credential>>,
        request: &Request<Bytes>,
        reading: Reading,
    ) -> Result<Response<Body>, AttemptError> {
        let response = self
            .0
            .transport
            .send(request.clone().map(Body::from), credential)
            .await;
        let response = response.map_err(|error| AttemptError {
            error: self.unreachable(&error),
            connection_broke: broke(&error),
        })?;
        self.0.warnings.log(response.headers());
        if reading != Reading::Whole && response.status().is_success() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        match Limited::new(body, MAX_BODY_BYTES).collect().await {
            Ok(body) => Ok(Response::from_parts(head, body.to_bytes().into())),
            Err(error) if error.is::<LengthLimitError>() => {
                let message = format!(
                    "the API server's answer is larger than {} MiB; ask for less, with a selector \
                     or a limit",
                    MAX_BODY_BYTES >> 20
                );
                Err(AttemptError {
                    error: ApiError::limit(message),
                    connection_broke: false,
                })
            }
            Err(error) => Err(AttemptError {
                error: self.unreachable(&*error),
                connection_broke: true,
            }),
        }
    }

    pub(crate) fn unreachable(&self, error: &(dyn Error + 'static)) -> ApiError {
        self.no_answer(causes(error).last().unwrap_or(error))
    }

    pub(crate) fn timed_out(&self, limit: Duration) -> ApiError {
        self.no_answer(format_args!("no answer within {limit:?}"))
    }

    fn no_answer(&self, cause: impl Display) -> ApiError {
        let server = &self.0.server;
        let message = format!(
            "cannot reach the API server at {server}: {cause}; check that it runs, and that the \
             kubeconfig's address, certificates and credentials are right"
        );
        ApiError::host(ApiError::UNREACHABLE, message)
    }

    /// An answer that cannot be parsed counts as no answer.
    pub(crate) fn garbled(&self, cause: &dyn Display) -> ApiError {
        let server = &self.0.server;
        let message = format!(
            "cannot read the answer of {server}: {cause}; check that it is a Kubernetes API server"
        );
        ApiError::host(ApiError::UNREACHABLE, message)
    }
}

/// The body of a 2xx answer, or the error in any other.
pub(super) async fn successful(response: Response<Body>) -> Result<Body, ApiError> {
    let (head, body) = response.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    Err(ApiError::from_response(
        head.status.as_u16(),
        body.collect_bytes().await.unwrap_or_default(),
    ))
}

fn retry_after(response: &Response<Body>) -> Option<Duration> {
    if response.status() != StatusCode::TOO_MANY_REQUESTS && !response.status().is_server_error() {
        return None;
    }
    let seconds = response
        .headers()
        .get(header::RETRY_AFTER)?
        .to_str()
        .ok()?
        .parse()
        .ok()?;
    Some(Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER))
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

fn broke(error: &kube::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    match causes(error).find_map(|cause| cause.downcast_ref::<io::Error>()) {
        Some(io) => matches!(
            io.kind(),
            BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof
        ),
        // A clean close before the answer is no I/O error, and neither is a reset stream.
        None => causes(error).any(|cause| {
            matches!(
                cause.downcast_ref::<SendError>(),
                Some(SendError::Broken(_))
            )
        }),
    }
}
