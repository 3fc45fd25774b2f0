//! `/recordings`, which gives a key's recording to callers who have a permission for that path.

use std::path::{Path, PathBuf};

use axum::{
    http::{StatusCode, Uri, header},
    response::{IntoResponse, Response},
    routing::get,
};
use davit_core::Key;

use super::folder::{RecordingFolder, create_private};
use crate::{Error, Manager, Options, sources::blocking};

/// The path on the metrics listener, and the non-resource URL in RBAC.
pub const PATH: &str = "/recordings";

type Refusal = (StatusCode, String);

pub(crate) fn serve(manager: &Manager, options: &Options) -> Result<(), Error> {
    let Some(recording) = &options.recording else {
        return Ok(());
    };
    let (root, auth) = (recording.dir.clone(), &options.metrics_auth);
    create_private(&root)
        .map_err(|error| Error::Options(format!("--record-dir {}: {error}", root.display())))?;
    // The listener has checked the caller only if all of this is on.
    let is_protected = options.reviews_callers() && auth.authenticate && auth.authorize;
    let handler = get(move |uri: Uri| async move {
        if !is_protected {
            let advice = "recordings hold objects, so they are served only with --metrics-secure \
                and its checks of callers; read them from --record-dir\n";
            return (StatusCode::FORBIDDEN, advice).into_response();
        }
        answer(root, uri).await
    });
    Ok(manager.add_metrics_handler(PATH, handler)?)
}

async fn answer(root: PathBuf, uri: Uri) -> Response {
    let read = blocking(move || read(&root, uri.query().unwrap_or_default())).await;
    match read.unwrap_or_else(|error| Err((StatusCode::INTERNAL_SERVER_ERROR, error))) {
        Ok(json) => {
            let headers = [
                (header::CONTENT_TYPE, "application/json"),
                (header::CACHE_CONTROL, "no-store"),
            ];
            (headers, json).into_response()
        }
        Err((status, message)) => (status, format!("{message}\n")).into_response(),
    }
}

fn read(root: &Path, query: &str) -> Result<Vec<u8>, Refusal> {
    let parameter = |wanted: &str| {
        let mut pairs = form_urlencoded::parse(query.as_bytes());
        pairs
            .find(|(name, _)| name == wanted)
            .map(|(_, value)| value.into_owned())
    };
    let key = Key::from_text(&parameter("key").unwrap_or_default());
    let key = key.map_err(|problem| (StatusCode::BAD_REQUEST, problem))?;
    let unreadable = |error| {
        (
            StatusCode::INTERNAL_SERVER_ERROR,
            format!("cannot read the recordings: {error}"),
        )
    };
    let mut found = RecordingFolder::find(root, &key).map_err(unreadable)?;
    if let Some(wanted) = parameter("controller") {
        found.retain(|(controller, _)| {
            *controller == wanted || controller.ends_with(&format!("/{wanted}"))
        });
    }
    match &found[..] {
        [(_, path)] => std::fs::read(path).map_err(unreadable),
        [] => Err((
            StatusCode::NOT_FOUND,
            format!("there is no recording of {key}; a key is recorded when its retry fails"),
        )),
        several => {
            let controllers: Vec<_> = several
                .iter()
                .map(|(controller, _)| controller.as_str())
                .collect();
            let message = format!(
                "{key} has recordings of {}; choose a controller",
                controllers.join(", ")
            );
            Err((StatusCode::BAD_REQUEST, message))
        }
    }
}
