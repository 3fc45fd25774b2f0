//! Liveness and readiness over HTTP.

use std::sync::Arc;

use axum::{
    Router,
    http::{StatusCode, Uri, header},
    response::IntoResponse,
};
use davit_core::health::{Answer, Checks};

pub(crate) fn probe_routes(endpoints: Vec<(String, Checks)>) -> Router {
    let endpoints = Arc::new(endpoints);
    Router::new().fallback(move |uri: Uri| async move {
        let Answer { status, body } = answer(&endpoints, &uri);
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        (status, [(header::X_CONTENT_TYPE_OPTIONS, "nosniff")], body).into_response()
    })
}

fn answer(endpoints: &[(String, Checks)], uri: &Uri) -> Answer {
    let path = clean(&percent_encoding::percent_decode_str(uri.path()).decode_utf8_lossy());
    for (endpoint, checks) in endpoints {
        match path.strip_prefix(endpoint.as_str()) {
            Some("") => {
                let query = || form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
                let excluded: Vec<_> = query()
                    .filter(|(name, _)| name == "exclude")
                    .map(|(_, value)| value.trim().to_owned())
                    .collect();
                return checks.answer_all(query().any(|(name, _)| name == "verbose"), &excluded);
            }
            Some(rest) if rest.starts_with('/') => return checks.answer_one(&rest[1..]),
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
