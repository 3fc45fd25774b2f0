//! The routes of the metrics server, and who may call them.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use axum::{
    Extension, Router,
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header, uri::Authority},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{MethodRouter, get},
};
use davit_cluster::Reviewer;
use davit_core::metrics::Metrics;

use super::listener::Caller;

pub(crate) const METRICS_PATH: &str = "/metrics";
pub(crate) const STATUS_PATH: &str = "/status";
pub(crate) const PAGE_PATH: &str = "/";

pub(crate) fn metrics_routes(
    metrics: Metrics,
    handlers: BTreeMap<String, MethodRouter>,
    reviewer: Option<Reviewer>,
) -> Router {
    let scrape = get(move || async move {
        match metrics.encode() {
            Ok(text) => (
                [(
                    header::CONTENT_TYPE,
                    "text/plain; version=0.0.4; charset=utf-8",
                )],
                text,
            )
                .into_response(),
            Err(error) => (
                StatusCode::INTERNAL_SERVER_ERROR,
                format!("cannot encode metrics: {error}\n"),
            )
                .into_response(),
        }
    });
    let routes = handlers.into_iter().fold(
        Router::new().route(METRICS_PATH, scrape),
        |routes, (path, handler)| routes.route(&path, handler),
    );
    let routes = routes.fallback(|| async { (StatusCode::NOT_FOUND, "404 page not found\n") });
    routes.layer(from_fn_with_state(reviewer.map(Arc::new), admit))
}

async fn admit(
    State(reviewer): State<Option<Arc<Reviewer>>>,
    Extension(caller): Extension<Caller>,
    request: Request,
    next: Next,
) -> Response {
    // Whoever may get /status may also get the page.
    let path = if request.uri().path() == PAGE_PATH {
        STATUS_PATH
    } else {
        request.uri().path()
    }
    .to_owned();
    let is_status = path == STATUS_PATH;
    // Not all of 127.0.0.0/8: Istio's sidecar forwards callers from outside the pod from 127.0.0.6.
    let address = caller.address.ip().to_canonical();
    let is_local = address == Ipv4Addr::LOCALHOST || address == Ipv6Addr::LOCALHOST;
    let refusal = if is_status
        && is_local
        && request
            .headers()
            .get(header::HOST)
            .is_none_or(names_loopback)
    {
        None
    } else if let Some(reviewer) = reviewer {
        let token = request
            .headers()
            .get(header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok())
            .map(str::to_owned);
        let method = request.method().clone();
        let verdict = reviewer
            .review(
                &caller.certificates,
                token.as_deref(),
                method.as_str(),
                &path,
            )
            .await;
        verdict.err().map(|refusal| {
            (
                StatusCode::from_u16(refusal.status).unwrap_or(StatusCode::FORBIDDEN),
                refusal.message,
            )
        })
    } else {
        let advice = match is_local {
            true => "ask for it at localhost or 127.0.0.1, not by another name",
            false => "use kubectl port-forward, or --metrics-secure",
        };
        is_status.then(|| {
            (
                StatusCode::FORBIDDEN,
                format!("/status is for loopback callers (127.0.0.1 or ::1); {advice}"),
            )
        })
    };
    let mut response = match refusal {
        Some((status, message)) => (status, format!("{message}\n")).into_response(),
        None => next.run(request).await,
    };
    response.headers_mut().insert(
        header::X_CONTENT_TYPE_OPTIONS,
        HeaderValue::from_static("nosniff"),
    );
    if is_status {
        response
            .headers_mut()
            .insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    }
    response
}

/// A web site can point its own name at 127.0.0.1, and so have a browser call from loopback. The
/// `Host` header then still holds that name.
fn names_loopback(host: &HeaderValue) -> bool {
    let Ok(authority) = Authority::try_from(host.as_bytes()) else {
        return false;
    };
    let name = authority.host().trim_matches(['[', ']']);
    let address = name.parse::<IpAddr>().map(|ip| ip.to_canonical());
    name.eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified())
}

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use tower::ServiceExt;

    use std::net::SocketAddr;

    use super::*;

    async fn answer(peer: &str, host: &str, path: &str) -> StatusCode {
        let handlers = [STATUS_PATH, PAGE_PATH].map(|path| (path.into(), get(async || "{}")));
        let peer: SocketAddr = peer.parse().unwrap();
        let request = Request::get(path)
            .header(header::HOST, host)
            .extension(Caller {
                address: peer,
                certificates: Arc::default(),
            });
        let routes = metrics_routes(Metrics::default(), handlers.into(), None);
        routes
            .oneshot(request.body(Body::empty()).unwrap())
            .await
            .unwrap()
            .status()
    }

    #[tokio::test]
    async fn without_reviews_status_and_its_page_are_for_loopback_callers_and_metrics_for_all() {
        for (peer, status) in [
            ("127.0.0.1:1", 200),
            ("[::1]:1", 200),
            ("[::ffff:127.0.0.1]:1", 200),
            ("127.0.0.6:1", 403),
            ("[::ffff:127.0.0.6]:1", 403),
            ("[::6]:1", 403),
            ("192.0.2.1:1", 403),
        ] {
            for (path, status) in [
                (STATUS_PATH, status),
                (PAGE_PATH, status),
                (METRICS_PATH, 200),
            ] {
                assert_eq!(
                    answer(peer, "localhost:8080", path).await,
                    status,
                    "{peer} {path}"
                );
            }
        }
    }

    #[tokio::test]
    async fn a_loopback_caller_must_also_name_loopback() {
        let ours = [
            "localhost",
            "LocalHost:80",
            "127.0.0.1:8080",
            "[::1]:8080",
            "0.0.0.0:8080",
            "[::]:8080",
        ];
        let others = [
            "rebound.example:8080",
            "localhost.example",
            "127.0.0.1.example",
            "192.0.2.1:8080",
            "",
        ];
        for (host, status) in ours
            .map(|host| (host, 200))
            .into_iter()
            .chain(others.map(|host| (host, 403)))
        {
            for (path, status) in [
                (STATUS_PATH, status),
                (PAGE_PATH, status),
                (METRICS_PATH, 200),
            ] {
                assert_eq!(
                    answer("127.0.0.1:1", host, path).await,
                    status,
                    "{host} {path}"
                );
            }
        }
    }
}
