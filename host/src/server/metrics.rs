//! The routes of the metrics server, and who may call them.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use axum::{
    Router,
    extract::{ConnectInfo, Request, State},
    http::{StatusCode, header},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{MethodRouter, get},
};
use davit_cluster::Reviewer;
use davit_core::metrics::Metrics;

pub(crate) const METRICS_PATH: &str = "/metrics";
pub(crate) const STATUS_PATH: &str = "/status";

pub(crate) fn metrics_routes(
    metrics: Metrics,
    handlers: BTreeMap<String, MethodRouter>,
    reviewer: Option<Reviewer>,
) -> Router {
    let scrape = get(move || async move {
        match metrics.encode() {
            Ok(text) => ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response(),
            Err(error) => {
                (StatusCode::INTERNAL_SERVER_ERROR, format!("cannot encode metrics: {error}\n")).into_response()
            }
        }
    });
    let routes = handlers
        .into_iter()
        .fold(Router::new().route(METRICS_PATH, scrape), |routes, (path, handler)| routes.route(&path, handler));
    let routes = routes.fallback(|| async { (StatusCode::NOT_FOUND, "404 page not found\n") });
    routes.layer(from_fn_with_state(reviewer.map(Arc::new), admit))
}

async fn admit(
    State(reviewer): State<Option<Arc<Reviewer>>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    let is_status = request.uri().path() == STATUS_PATH;
    let refusal = if is_status && peer.ip().to_canonical().is_loopback() {
        None
    } else if let Some(reviewer) = reviewer {
        let token =
            request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()).map(str::to_owned);
        let (method, path) = (request.method().clone(), request.uri().path().to_owned());
        let verdict = reviewer.review(token.as_deref(), method.as_str(), &path).await;
        verdict
            .err()
            .map(|refusal| (StatusCode::from_u16(refusal.status).unwrap_or(StatusCode::FORBIDDEN), refusal.message))
    } else {
        is_status.then(|| {
            (
                StatusCode::FORBIDDEN,
                "/status is for loopback callers; use kubectl port-forward, or --metrics-secure".into(),
            )
        })
    };
    let mut response = match refusal {
        Some((status, message)) => (status, format!("{message}\n")).into_response(),
        None => next.run(request).await,
    };
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, header::HeaderValue::from_static("nosniff"));
    response
}

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use tower::ServiceExt;

    use super::*;

    #[tokio::test]
    async fn without_reviews_status_is_for_loopback_callers_and_metrics_for_all() {
        let routes = metrics_routes(Metrics::default(), [(STATUS_PATH.into(), get(async || "{}"))].into(), None);
        for (peer, path, status) in [
            ("127.0.0.1:1", STATUS_PATH, 200),
            ("[::1]:1", STATUS_PATH, 200),
            ("[::ffff:127.0.0.1]:1", STATUS_PATH, 200),
            ("192.0.2.1:1", STATUS_PATH, 403),
            ("192.0.2.1:1", METRICS_PATH, 200),
        ] {
            let peer: SocketAddr = peer.parse().unwrap();
            let request = Request::get(path).extension(ConnectInfo(peer)).body(Body::empty()).unwrap();
            assert_eq!(routes.clone().oneshot(request).await.unwrap().status(), status, "{peer} {path}");
        }
    }
}
