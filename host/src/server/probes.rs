//! Liveness and readiness over HTTP.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    http::{StatusCode, Uri, header},
    response::IntoResponse,
};
use davit_core::health::{Answer, Checks};
use tokio::{runtime::Handle, sync::Semaphore};

/// Bounds the threads that a blocked check can take.
const MAX_PROBES_AT_ONCE: usize = 8;
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);

/// Checks read the state of busy code, or are an embedder's, so they run on the blocking pool and
/// not on the server's thread. Their current runtime is `main`.
pub(crate) fn probe_routes(endpoints: Vec<(String, Checks)>, main: Handle) -> Router {
    let endpoints = endpoints.into_iter().map(|(path, checks)| Endpoint {
        path,
        checks,
        turns: Arc::new(Semaphore::new(MAX_PROBES_AT_ONCE)),
    });
    let endpoints: Arc<[Endpoint]> = endpoints.collect();
    Router::new().fallback(move |uri: Uri| async move {
        let Answer { status, body } = answer(&endpoints, &uri, main).await;
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        (status, [(header::X_CONTENT_TYPE_OPTIONS, "nosniff")], body).into_response()
    })
}

struct Endpoint {
    path: String,
    checks: Checks,
    turns: Arc<Semaphore>,
}

impl Endpoint {
    async fn ask(
        &self,
        main: Handle,
        question: impl FnOnce(&Checks) -> Answer + Send + 'static,
    ) -> Answer {
        let (checks, logger) = (
            self.checks.clone(),
            tracing::dispatcher::get_default(Clone::clone),
        );
        let answered = async {
            let turn = self.turns.clone().acquire_owned().await;
            tokio::task::spawn_blocking(move || {
                let (_turn, _main) = (turn, main.enter());
                tracing::dispatcher::with_default(&logger, || question(&checks))
            })
            .await
        };
        match tokio::time::timeout(CHECK_TIMEOUT, answered).await {
            Ok(Ok(answer)) => answer,
            _ => Answer {
                status: 500,
                body: format!("internal server error: a check took over {CHECK_TIMEOUT:?}\n"),
            },
        }
    }
}

async fn answer(endpoints: &[Endpoint], uri: &Uri, main: Handle) -> Answer {
    let path = clean(&percent_encoding::percent_decode_str(uri.path()).decode_utf8_lossy());
    for endpoint in endpoints {
        match path.strip_prefix(endpoint.path.as_str()) {
            Some("") => {
                let query = || form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
                let excluded: Vec<_> = query()
                    .filter(|(name, _)| name == "exclude")
                    .map(|(_, value)| value.trim().to_owned())
                    .collect();
                let verbose = query().any(|(name, _)| name == "verbose");
                let all = move |checks: &Checks| checks.answer_all(verbose, &excluded);
                return endpoint.ask(main, all).await;
            }
            Some(rest) if rest.starts_with('/') => {
                let name = rest[1..].to_owned();
                let one = move |checks: &Checks| checks.answer_one(&name);
                return endpoint.ask(main, one).await;
            }
            _ => {}
        }
    }
    Answer {
        status: 404,
        body: "404 page not found\n".into(),
    }
}

/// Resolves `.` and `..`, and drops repeated and trailing slashes.
pub(super) fn clean(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    format!("/{}", parts.join("/"))
}
