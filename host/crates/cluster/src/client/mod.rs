//! Calls to the API server: throttled, counted, retried, and each with a deadline.
//!
//! All I/O runs on the runtime that made the client, whichever thread calls.

mod apply;
mod call;
pub(crate) mod collector;
mod credentials;
mod dial;
mod discovery;
pub(crate) mod list;
mod path;
mod pool;
#[cfg(test)]
mod properties;
#[cfg(feature = "protobuf")]
pub mod protobuf;
pub(crate) mod split;
pub(crate) mod tls;
mod transport;
mod typed;
mod warnings;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use davit_core::{
    gate::Permit, guest::imports::ApiError, metrics::Metrics, queue::TokenBucket, text::chain,
};
use http::{HeaderValue, Method, Request, header};
use prometheus::{HistogramVec, IntCounterVec};
use serde::{Serialize, de::DeserializeOwned};
use tokio::runtime::Handle;

pub use self::path::resource_path;
use self::{call::Reading, transport::Transport, warnings::Warnings};
use crate::ConnectError;

const DURATION_BUCKETS: [f64; 12] = [
    0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0,
];

/// How a [`Client`] paces and bounds its calls.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ClientOptions {
    /// Requests a second, watches aside. By default there is no limit.
    pub qps: Option<f64>,
    /// Requests that may go at once before `qps` applies. 10 by default.
    pub burst: u32,
    /// `davit/VERSION` by default.
    pub user_agent: String,
    /// The deadline of each attempt, body included. A list that keeps arriving may take ten times
    /// as long. 30 s by default.
    pub timeout: Duration,
    /// An informer reopens a watch that has been silent for this long. 90 s by default.
    pub watch_idle_timeout: Duration,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self {
            qps: None,
            burst: 10,
            user_agent: concat!("davit/", env!("CARGO_PKG_VERSION")).into(),
            timeout: Duration::from_secs(30),
            watch_idle_timeout: Duration::from_secs(90),
        }
    }
}

impl ClientOptions {
    fn throttle(&self) -> Result<Option<TokenBucket>, ConnectError> {
        let Some(qps) = self.qps else { return Ok(None) };
        match Duration::try_from_secs_f64(1.0 / qps) {
            Ok(interval) if qps.is_finite() && self.burst > 0 => {
                Ok(Some(TokenBucket::new(interval, self.burst)))
            }
            _ => Err(ConnectError::Options(format!(
                "a throttle of {qps} requests a second with a burst of {} is unusable; make both \
                 positive",
                self.burst
            ))),
        }
    }
}

/// An extension of a request that replaces the client's User-Agent.
#[derive(Clone)]
pub(crate) struct UserAgent(pub(crate) HeaderValue);

/// A client of one API server. Clones share connections and throttle.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    transport: Transport,
    runtime: Handle,
    options: ClientOptions,
    user_agent: HeaderValue,
    /// Scheme, host and port, for messages.
    server: String,
    /// Host and port, for metrics.
    host: String,
    /// The lock serves callers in the order of their arrival.
    throttle: Option<tokio::sync::Mutex<TokenBucket>>,
    discovery: discovery::Discovery,
    warnings: Warnings,
    requests: IntCounterVec,
    durations: HistogramVec,
}

impl Client {
    /// A client with connections and a throttle of its own. It makes no request. All clients of
    /// one configuration share one credential, whatever their runtimes. If the process has no rustls
    /// provider yet, it installs ring.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn new(
        config: kube::Config,
        options: ClientOptions,
        metrics: &Metrics,
    ) -> Result<Self, ConnectError> {
        let url = &config.cluster_url;
        let host = crate::server_of(&config).to_owned();
        let server = format!("{}://{host}", url.scheme_str().unwrap_or_default());
        if !matches!(url.scheme_str(), Some("http" | "https")) {
            let cause = "the server's address must start with https:// or http://".into();
            return Err(ConnectError::Client {
                server: url.to_string(),
                cause,
            });
        }
        match Transport::new(&config) {
            Ok(transport) => Self::over(transport, server, host, options, metrics),
            Err(error) => Err(ConnectError::Client {
                server,
                cause: chain(&*error),
            }),
        }
    }

    /// As [`new`](Self::new), but waits for the credential plugin's first answer, if there is one.
    pub async fn authenticated(
        config: kube::Config,
        options: ClientOptions,
        metrics: &Metrics,
    ) -> Result<Self, ConnectError> {
        let client = Self::new(config, options, metrics)?;
        let credential = client.0.transport.credential().await;
        credential.map_err(|cause| ConnectError::Client {
            server: client.0.server.clone(),
            cause,
        })?;
        Ok(client)
    }

    /// A client whose calls `server` answers.
    #[cfg(test)]
    pub(crate) fn scripted(server: kube::Client, options: ClientOptions) -> Self {
        Self::over(
            Transport::scripted(server),
            "https://api:1".into(),
            "api:1".into(),
            options,
            &Metrics::default(),
        )
        .unwrap()
    }

    fn over(
        transport: Transport,
        server: String,
        host: String,
        options: ClientOptions,
        metrics: &Metrics,
    ) -> Result<Self, ConnectError> {
        if options.timeout.is_zero() || options.watch_idle_timeout.is_zero() {
            return Err(ConnectError::Options(
                "the API client's timeouts must be longer than zero".into(),
            ));
        }
        let user_agent = HeaderValue::from_str(&options.user_agent).map_err(|_| {
            ConnectError::Options("the user agent must be free of control characters".into())
        })?;
        Ok(Self(Arc::new(Shared {
            transport,
            runtime: Handle::current(),
            user_agent,
            server,
            host,
            throttle: options.throttle()?.map(Into::into),
            options,
            discovery: discovery::Discovery::default(),
            warnings: Warnings::default(),
            requests: metrics.counters(
                "rest_client_requests_total",
                "Requests to the API server.",
                &["code", "method", "host"],
            ),
            durations: metrics.histograms(
                "rest_client_request_duration_seconds",
                "How long the API server took to answer, watches aside.",
                &["verb", "host"],
                &DURATION_BUCKETS,
            ),
        })))
    }

    /// Sends a request whose URI is a path and a query, and returns the body of a 2xx answer.
    ///
    /// A 429 or 5xx with `Retry-After` is tried again, as is a GET whose connection breaks, ten
    /// times at most, and a 401 once if the credentials have changed. The permit is checked before
    /// each attempt, and the call is abandoned when it ends.
    pub async fn send(
        &self,
        request: Request<Bytes>,
        permit: Option<&Permit>,
    ) -> Result<Bytes, ApiError> {
        let response = self.call(request, permit.cloned(), Reading::Whole).await?;
        let body = call::successful(response).await?;
        body.collect_bytes()
            .await
            .map_err(|error| self.unreachable(&error))
    }

    /// [`send`](Self::send) with JSON both ways and no permit. A PATCH is a merge patch.
    pub async fn json<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<&(impl Serialize + Sync)>,
    ) -> Result<T, ApiError> {
        let invalid = |error: &dyn std::error::Error| {
            ApiError::invalid(format!("cannot {method} {path}: {error}"))
        };
        let mut request = Request::builder().method(&method).uri(path);
        if body.is_some() {
            let media_type = if method == Method::PATCH {
                "application/merge-patch+json"
            } else {
                "application/json"
            };
            request = request.header(header::CONTENT_TYPE, media_type);
        }
        let body = body
            .map(serde_json::to_vec)
            .transpose()
            .map_err(|error| invalid(&error))?;
        let request = request
            .body(body.unwrap_or_default().into())
            .map_err(|error| invalid(&error))?;
        serde_json::from_slice(&self.send(request, None).await?)
            .map_err(|error| self.garbled(&error))
    }

    /// Reads `path` as JSON.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, ApiError> {
        self.json(Method::GET, path, None::<&()>).await
    }

    pub(crate) fn options(&self) -> &ClientOptions {
        &self.0.options
    }

    pub(crate) fn runtime(&self) -> &Handle {
        &self.0.runtime
    }
}

#[cfg(test)]
mod tests;
