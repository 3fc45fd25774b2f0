//! Sends one request with the current credential, on a connection that fits that credential.
//!
//! When a certificate changes, the whole pool is made anew, so that no old connection goes on with
//! an old certificate. Open watches run to their end.

use std::sync::Arc;

use davit_core::BoxError;
use http::{Request, Response, header::AUTHORIZATION};
use kube::client::{Body, ConfigExt};
use parking_lot::Mutex;
use tower::ServiceBuilder;
use tower_http::decompression::DecompressionLayer;

use super::{
    credentials::{Credential, Credentials, ReloadCause},
    dial::Dialer,
    pool::{Incoming, Pool, SendError},
};
use crate::proxy::stays_on_this_machine;

pub(super) struct Transport {
    /// Adds the server's path prefix and the headers for impersonation, and decompresses answers.
    client: kube::Client,
    /// `None` for a scripted server.
    credentials: Option<Arc<Credentials>>,
}

struct Connections {
    dialer: Arc<Dialer>,
    pool: Mutex<Option<Arc<Pool>>>,
}

impl Transport {
    pub(super) fn new(config: &kube::Config) -> Result<Self, BoxError> {
        let connections = Arc::new(Connections {
            dialer: Arc::new(Dialer::new(config)?),
            pool: Mutex::default(),
        });
        // Without a network in between, gzip would only cost CPU time.
        let gzip = !config.disable_compression && !stays_on_this_machine(config);
        let service = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .layer(config.extra_headers_layer()?)
            .layer(
                DecompressionLayer::new()
                    .no_br()
                    .no_deflate()
                    .no_zstd()
                    .gzip(gzip),
            )
            .service_fn(move |request: Request<Body>| connections.clone().send(request));
        Ok(Self {
            client: kube::Client::new(service, &config.default_namespace),
            credentials: Some(Credentials::shared(config)?),
        })
    }

    #[cfg(test)]
    pub(super) fn scripted(client: kube::Client) -> Self {
        Self {
            client,
            credentials: None,
        }
    }

    pub(super) fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// The credential for the next request. The caller sets the deadline.
    pub(super) async fn credential(&self) -> Result<Option<Arc<Credential>>, String> {
        match &self.credentials {
            Some(credentials) => credentials.current().await.map(Some),
            None => Ok(None),
        }
    }

    /// Returns whether there is another credential now than `used`. The caller sets the deadline.
    pub(super) async fn renew(&self, used: Option<&Arc<Credential>>, cause: ReloadCause) -> bool {
        match self.credentials.as_ref().zip(used) {
            Some((credentials, used)) => credentials.renew(used, cause).await,
            None => false,
        }
    }

    pub(super) async fn send(
        &self,
        mut request: Request<Body>,
        credential: Option<&Arc<Credential>>,
    ) -> Result<Response<Body>, kube::Error> {
        if let Some(credential) = credential {
            request.extensions_mut().insert(credential.clone());
        }
        self.client.send(request).await
    }
}

impl Connections {
    async fn send(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<Incoming>, SendError> {
        let (mut head, body) = request.into_parts();
        let Some(credential) = head.extensions.remove::<Arc<Credential>>() else {
            return Err(SendError::Connect("the request has no credential".into()));
        };
        if let Some(authorization) = &credential.authorization {
            head.headers.insert(AUTHORIZATION, authorization.clone());
        }
        let body = body.collect_bytes().await;
        let body = body.map_err(|error| SendError::Connect(error.to_string()))?;
        let pool = self.pool_for(&credential);
        pool.send(Request::from_parts(head, body)).await
    }

    fn pool_for(&self, credential: &Credential) -> Arc<Pool> {
        let mut pool = self.pool.lock();
        pool.take_if(|pool| !Arc::ptr_eq(&pool.tls, &credential.tls));
        let new = || Arc::new(Pool::new(self.dialer.clone(), credential.tls.clone()));
        pool.get_or_insert_with(new).clone()
    }
}
