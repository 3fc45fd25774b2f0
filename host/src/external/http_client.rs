//! The client for guests' outbound HTTP.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use davit_core::{
    gate::Permit,
    guest::imports::{ApiError, HttpRequest, HttpResponse},
    guest::limits::{Limit, Quota},
    task, text,
};
use http::{Request, uri::Scheme};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use tokio::{runtime::Handle, sync::OnceCell};

/// A pool of connections. Clones share it.
#[derive(Clone)]
pub(crate) struct HttpClient(Arc<Shared>);

struct Shared {
    runtime: Handle,
    timeout: Duration,
    plain: Client<HttpConnector, Full<Bytes>>,
    /// Made on first use: the system's root certificates take memory, and may not exist.
    secure: OnceCell<Client<HttpsConnector<HttpConnector>, Full<Bytes>>>,
}

fn client_builder() -> hyper_util::client::legacy::Builder {
    let mut builder = Client::builder(TokioExecutor::new());
    builder
        .pool_timer(TokioTimer::new())
        .pool_max_idle_per_host(8);
    builder
}

fn tcp() -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    connector
}

impl HttpClient {
    /// Sends from the current runtime, and gives each exchange `timeout`.
    pub(crate) fn new(timeout: Duration) -> Self {
        Self(Arc::new(Shared {
            runtime: Handle::current(),
            timeout,
            plain: client_builder().build(tcp()),
            secure: OnceCell::new(),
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
        let unreachable = move |why: String| {
            ApiError::host(
                ApiError::UNREACHABLE,
                format!("no answer from {host}: {why}"),
            )
        };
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
            let timed_out = tokio::time::sleep_until(task::after(shared.timeout));
            let result = tokio::select! {
                biased;
                cause = ended => return Err(cause.into()),
                () = timed_out => return Err(unreachable(format!("{:?} passed", shared.timeout))),
                result = shared.exchange(request, max_bytes) => result,
            };
            result.map_err(|error| match error.is::<LengthLimitError>() {
                true => quota
                    .report(Limit::HttpResponseSize, "a response was refused")
                    .into(),
                false => unreachable(text::chain(&*error)),
            })
        });
        exchange
            .await
            .unwrap_or_else(|error| Err(ApiError::host(ApiError::UNREACHABLE, error.to_string())))
    }
}

impl Shared {
    async fn exchange(
        &self,
        request: HttpRequest,
        max_bytes: usize,
    ) -> Result<HttpResponse, davit_core::BoxError> {
        let mut outgoing = Request::new(Full::new(request.body));
        *outgoing.method_mut() = request.method;
        *outgoing.uri_mut() = request.uri;
        *outgoing.headers_mut() = request.headers;
        let response = if outgoing.uri().scheme() == Some(&Scheme::HTTP) {
            self.plain.request(outgoing).await?
        } else {
            let secure = self.secure.get_or_try_init(|| async {
                let tls = HttpsConnectorBuilder::new()
                    .with_provider_and_platform_verifier(davit_cluster::crypto_provider())?;
                let mut tcp = tcp();
                tcp.enforce_http(false);
                Ok::<_, std::io::Error>(
                    client_builder().build(tls.https_only().enable_http1().wrap_connector(tcp)),
                )
            });
            secure.await?.request(outgoing).await?
        };
        let (head, body) = response.into_parts();
        Ok(HttpResponse {
            status: head.status,
            headers: head.headers,
            body: Limited::new(body, max_bytes).collect().await?.to_bytes(),
        })
    }
}
