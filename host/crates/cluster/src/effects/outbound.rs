//! HTTP to the world outside the cluster.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use davit_core::{
    gate::Permit,
    guest::imports::ApiError,
    guest::limits::{Limit, Quota},
    task, text,
};
use http::{Request, Response, uri::Scheme};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use tokio::{runtime::Handle, sync::OnceCell};

/// A pool of connections. Clones share it.
#[derive(Clone)]
pub struct Outbound(Arc<Shared>);

struct Shared {
    runtime: Handle,
    timeout: Duration,
    plain: Client<HttpConnector, Full<Bytes>>,
    /// Made on first use: the system's root certificates take memory, and may not exist.
    secure: OnceCell<Client<HttpsConnector<HttpConnector>, Full<Bytes>>>,
}

fn pool() -> hyper_util::client::legacy::Builder {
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

impl Outbound {
    /// Sends from the current runtime, and gives each exchange `timeout`.
    pub fn new(timeout: Duration) -> Self {
        Self(Arc::new(Shared {
            runtime: Handle::current(),
            timeout,
            plain: pool().build(tcp()),
            secure: OnceCell::new(),
        }))
    }

    pub(super) async fn send(
        &self,
        request: Request<Bytes>,
        permit: Option<Permit>,
        quota: Arc<Quota>,
    ) -> Result<Response<Bytes>, ApiError> {
        // The path and query stay out of messages, since they may hold a secret.
        let host = request.uri().host().unwrap_or_default().to_owned();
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
            tokio::select! {
                biased;
                cause = ended => Err(cause.into()),
                () = tokio::time::sleep_until(task::after(shared.timeout)) => Err(unreachable(format!("{:?} passed", shared.timeout))),
                result = shared.exchange(request, max_bytes) => result.map_err(|error| match error.is::<LengthLimitError>() {
                    true => quota.report(Limit::HttpResponseSize, "a response was refused").into(),
                    false => unreachable(text::chain(&*error)),
                }),
            }
        });
        exchange
            .await
            .unwrap_or_else(|error| Err(ApiError::host(ApiError::UNREACHABLE, error.to_string())))
    }
}

impl Shared {
    async fn exchange(
        &self,
        request: Request<Bytes>,
        max_bytes: usize,
    ) -> Result<Response<Bytes>, davit_core::BoxError> {
        let response = if request.uri().scheme() == Some(&Scheme::HTTP) {
            self.plain.request(request.map(Full::new)).await?
        } else {
            let secure = self.secure.get_or_try_init(|| async {
                let tls = HttpsConnectorBuilder::new()
                    .with_provider_and_platform_verifier(crate::crypto_provider())?;
                let mut tcp = tcp();
                tcp.enforce_http(false);
                Ok::<_, std::io::Error>(
                    pool().build(tls.https_only().enable_http1().wrap_connector(tcp)),
                )
            });
            secure.await?.request(request.map(Full::new)).await?
        };
        let (head, body) = response.into_parts();
        Ok(Response::from_parts(
            head,
            Limited::new(body, max_bytes).collect().await?.to_bytes(),
        ))
    }
}
