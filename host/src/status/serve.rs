//! Adds `/status` and the verdict's metrics to a manager, with the tasks that keep them true.

use std::sync::Arc;

use axum::{
    Json,
    http::{StatusCode, Uri},
    response::{IntoResponse, Response},
    routing::get,
};
use davit_core::{
    controller::KeyQuery,
    metrics::Refresh,
    supervisor::{RunContext, Stage},
};
use tokio::sync::Semaphore;

use super::{StatusRegistry, verdict::Level};
use crate::{Manager, ManagerError};

/// How many answers are put together at once. Each takes a thread.
const MAX_READERS: usize = 2;

impl StatusRegistry {
    pub(crate) fn serve(self: &Arc<Self>, manager: &Manager) -> Result<(), ManagerError> {
        let (registry, readers) = (self.clone(), Arc::new(Semaphore::new(MAX_READERS)));
        manager.serve_status(get(move |uri: Uri| answer(registry, readers, uri)))?;
        let refresher = Arc::downgrade(self);
        manager.metrics().refresh_on_scrape(refresher);

        let registry = self.clone();
        manager.add("status", |cx: RunContext| async move {
            cx.stopping().await;
            registry.set_stopping();
            Ok(())
        })?;
        let Some(check) = self.cluster_check.clone() else {
            return Ok(());
        };
        // In a later stage than the controllers, since their last syncs still need the server.
        manager.add_at(
            "the check of the API server",
            Stage::Events,
            |cx: RunContext| async move {
                tokio::select! {
                    () = cx.stopping() => {}
                    () = check.run() => {}
                }
                Ok(())
            },
        )
    }
}

async fn answer(registry: Arc<StatusRegistry>, readers: Arc<Semaphore>, uri: Uri) -> Response {
    let parameters = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let query = match KeyQuery::from_parameters(parameters) {
        Ok(query) => query,
        Err(error) => return (StatusCode::BAD_REQUEST, format!("{error}\n")).into_response(),
    };
    let permit = readers.acquire_owned().await;
    // A search of 100,000 keys must not hold up the other tasks of the server's thread.
    let response = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        Json(registry.status(&query)).into_response()
    });
    response.await.unwrap_or_else(|error| {
        let message = format!("cannot read the status: {error}\n");
        (StatusCode::INTERNAL_SERVER_ERROR, message).into_response()
    })
}

impl Refresh for StatusRegistry {
    fn refresh(&self) {
        let (status, metrics) = (self.status(&KeyQuery::counts()), &self.environment.metrics);
        let verdict = metrics.int_gauges(
            "davit_verdict",
            "1 for the level of the host's verdict on itself, and 0 for the other levels.",
            &["level"],
        );
        for (level, name) in [
            (Level::Ok, "ok"),
            (Level::Warning, "warning"),
            (Level::Failing, "failing"),
        ] {
            let is_current = status.verdict.overall.level == level;
            verdict.with_label_values(&[name]).set(is_current.into());
        }
        for component in status
            .components
            .iter()
            .filter(|_| status.sharding.is_some())
        {
            component.shards.publish(&component.name, metrics);
        }
        if self.cluster_check.is_some() {
            let usable = metrics.int_gauges(
                "davit_api_server_usable",
                "1 while the host's own check of the API server passes, else 0.",
                &[],
            );
            let is_usable = status.cluster_error.is_none();
            usable.with_label_values(&[""; 0]).set(is_usable.into());
        }
    }
}
