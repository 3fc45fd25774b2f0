//! The client for guests' outbound HTTP.

#[cfg(test)]
mod tests;

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use davit_cluster::ProxyVariables;
use davit_core::{
    gate::Permit,
    guest::imports::{ApiError, HttpFailure, HttpRequest, HttpResponse},
    guest::limits::{Limit, Quota},
    task,
};
use http::{Request, header::PROXY_AUTHORIZATION};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{Client, connect::capture_connection},
    rt::{TokioExecutor, TokioTimer},
};
use tokio::{runtime::Handle, time::Instant};

use super::{connector::Connector, failure::Failure};

/// A pool of connections. Clones share it.
#[derive(Clone)]
pub(crate) struct HttpClient(Arc<Shared>);

struct Shared {
    runtime: Handle,
    timeout: Duration,
    connector: Connector,
    client: Client<Connector, Full<Bytes>>,
}

impl HttpClient {
    /// Sends from the current runtime, and gives each exchange at most `timeout`.
    pub(crate) fn new(timeout: Duration) -> Self {
        Self::with_connector(timeout, Connector::new(ProxyVariables::from_env(), None))
    }

    fn with_connector(timeout: Duration, connector: Connector) -> Self {
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_max_idle_per_host(8)
            .build(connector.clone());
        Self(Arc::new(Shared {
            runtime: Handle::current(),
            timeout,
            connector,
            client,
        }))
    }

    pub(super) async fn send(
        &self,
        request: HttpRequest,
        permit: Option<Permit>,
        quota: Arc<Quota>,
    ) -> Result<HttpResponse, ApiError> {
        // The path and query stay out of messages, since they may hold a secret.
        let host = request.uri.host().unwrap_or_default().to_owned();
        let shared = self.0.clone();
        let exchange = task::spawn_on(&self.0.runtime, async move {
            let ended = async {
                match &permit {
                    Some(permit) => permit.ended().await,
                    None => std::future::pending().await,
                }
            };
            permit.as_ref().map_or(Ok(()), Permit::check)?;
            let max_bytes = quota.limits().count(Limit::HttpResponseSize);
            let result = tokio::select! {
                biased;
                cause = ended => return Err(cause.into()),
                result = shared.exchange(request, max_bytes) => result,
            };
            let response = result.map_err(|failure| {
                let message = format!("no answer from {host}: {failure}");
                ApiError::host(failure.kind.reason(), message)
            })?;
            response.ok_or_else(|| {
                let refusal = quota.report(Limit::HttpResponseSize, "a response was refused");
                refusal.into()
            })
        });
        exchange
            .await
            .unwrap_or_else(|error| Err(ApiError::host(ApiError::UNREACHABLE, error.to_string())))
    }
}

impl Shared {
    /// `None` if the response's body has more than `max_bytes`.
    async fn exchange(
        &self,
        request: HttpRequest,
        max_bytes: usize,
    ) -> Result<Option<HttpResponse>, Failure> {
        let (timeouts, deadline) = (request.timeouts, task::after(self.timeout));
        let mut outgoing = Request::new(Full::new(request.body));
        *outgoing.method_mut() = request.method;
        *outgoing.uri_mut() = request.uri;
        *outgoing.headers_mut() = request.headers;
        if let Some(login) = self.connector.proxy_authorization(outgoing.uri()) {
            outgoing.headers_mut().insert(PROXY_AUTHORIZATION, login);
        }
        let mut connection = capture_connection(&mut outgoing);
        let mut pending = pin!(self.client.request(outgoing));

        let connect = async {
            tokio::select! {
                biased;
                response = &mut pending => Some(response),
                () = async { drop(connection.wait_for_connection_metadata().await) } => None,
            }
        };
        let connect = self.limit(Phase::Connect, timeouts.connect, deadline, connect);
        let early_response = connect.await?;
        let response = match early_response {
            Some(response) => response,
            None => {
                let head = self.limit(Phase::Head, timeouts.first_byte, deadline, pending);
                head.await?
            }
        };
        let (head, body) = response.map_err(|error| Failure::of(&error))?.into_parts();
        let body = self.read(body, max_bytes, timeouts.between_bytes, deadline);
        Ok(body.await?.map(|body| HttpResponse {
            status: head.status,
            headers: head.headers,
            body,
        }))
    }

    async fn read(
        &self,
        mut body: Incoming,
        max_bytes: usize,
        between_bytes: Option<Duration>,
        deadline: Instant,
    ) -> Result<Option<Bytes>, Failure> {
        let mut bytes = Vec::new();
        while let Some(frame) =
            (self.limit(Phase::Body, between_bytes, deadline, body.frame())).await?
        {
            let frame = frame.map_err(|error| match Failure::of(&error) {
                failure if failure.kind == HttpFailure::ConnectionClosed => {
                    Failure::new(HttpFailure::Incomplete, failure)
                }
                failure => failure,
            })?;
            let data = frame.into_data().unwrap_or_default();
            if bytes.len() + data.len() > max_bytes {
                return Ok(None);
            }
            bytes.extend_from_slice(&data);
        }
        bytes.shrink_to_fit();
        Ok(Some(bytes.into()))
    }

    /// Ends `step` at the guest's `timeout`, or at the host's `deadline` if that comes first.
    async fn limit<T>(
        &self,
        phase: Phase,
        timeout: Option<Duration>,
        deadline: Instant,
        step: impl Future<Output = T>,
    ) -> Result<T, Failure> {
        let timeout = timeout.filter(|timeout| task::after(*timeout) < deadline);
        let result = tokio::time::timeout_at(timeout.map_or(deadline, task::after), step).await;
        result.map_err(|_| {
            let (kind, awaited) = match (phase, timeout) {
                (Phase::Connect, _) => (HttpFailure::ConnectTimeout, "a connection"),
                (Phase::Body, Some(_)) => (HttpFailure::ReadTimeout, "more of the response"),
                _ => (HttpFailure::ResponseTimeout, "a whole response"),
            };
            let waited = timeout.unwrap_or(self.timeout);
            Failure::new(kind, format!("{waited:?} passed without {awaited}"))
        })
    }
}

#[derive(Clone, Copy)]
enum Phase {
    /// Name resolution, TCP, the proxy's tunnel and the TLS handshake.
    Connect,
    Head,
    Body,
}
