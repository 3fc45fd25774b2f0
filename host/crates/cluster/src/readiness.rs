//! What the API server's answer to `/readyz` means, for the informers and the status page alike.

use davit_core::guest::imports::ApiError;

/// Whether the host can use the API server.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub enum Readiness {
    /// The server is ready, or has accepted the credentials and keeps its health to itself.
    Ready,
    /// The server drains, has lost etcd or rejects the credentials, or only its gateway answers.
    Unusable(ApiError),
    /// Nothing answered.
    Unreachable(ApiError),
}

impl Readiness {
    /// Asks through `get`, which requests a path. The caller sets the deadline.
    pub async fn ask<F>(get: impl Fn(&'static str) -> F) -> Self
    where
        F: Future<Output = Result<(), ApiError>>,
    {
        // `/readyz` fails while the server drains or has lost etcd. `/version` would still answer.
        let answer = match get("/readyz").await {
            // A gateway may pass on only the API. A load balancer without a server fails both.
            Err(error) if error.is_not_found() => get("/api").await,
            answer => answer,
        };
        match answer {
            Err(error) if error.reason == ApiError::UNREACHABLE => Self::Unreachable(error),
            Err(error) if error.code != 403 => Self::Unusable(error),
            _ => Self::Ready,
        }
    }
}
