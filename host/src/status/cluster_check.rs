//! The host's own check of the API server. A healthy watch can be quiet for over a minute, so the
//! informers' silence proves nothing.

use std::{sync::Arc, time::Duration};

use davit_cluster::Readiness;
use davit_core::{guest::imports::ApiError, task::next_tick};
use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::environment::Environment;

const TIMEOUT: Duration = Duration::from_secs(5);
const INTERVAL: Duration = Duration::from_secs(5);
const INTERVAL_WHILE_FAILING: Duration = Duration::from_secs(2);
/// Callers of [`ClusterCheck::passes`] share a result for this long.
const SHARED_FOR: Duration = Duration::from_millis(500);
/// An older result says nothing about the present: the checks themselves have stalled.
const MAX_AGE: Duration = Duration::from_secs(15);

type Get = dyn Fn(&'static str) -> BoxFuture<'static, Result<(), ApiError>> + Send + Sync;

pub(crate) struct ClusterCheck {
    get: Box<Get>,
    /// Held during a check, so that only one is in flight.
    checking: tokio::sync::Mutex<()>,
    /// When the latest check ended, and its error.
    latest: Mutex<Option<(Instant, Option<String>)>>,
}

impl ClusterCheck {
    /// `None` for a host without a cluster.
    pub(super) fn of(environment: &Arc<Environment>) -> Option<Arc<Self>> {
        environment.cluster.as_ref()?;
        let environment = environment.clone();
        Some(Self::new(Box::new(move |path| {
            let client = environment.host_client("the check of the API server");
            let client =
                client.map_err(|error| ApiError::host(ApiError::UNAVAILABLE, error.to_string()));
            let mut request = http::Request::new(bytes::Bytes::new());
            *request.uri_mut() = http::Uri::from_static(path);
            async move { client?.send(request, None).await.map(drop) }.boxed()
        })))
    }

    fn new(get: Box<Get>) -> Arc<Self> {
        Arc::new(Self {
            get,
            checking: tokio::sync::Mutex::default(),
            latest: Mutex::default(),
        })
    }

    /// Why the API server cannot be used, as far as is known. This makes no request.
    pub(super) fn error(&self) -> Option<String> {
        let (time, error) = self.latest.lock().clone()?;
        let age = time.elapsed();
        error.or_else(|| {
            let seconds = age.as_secs();
            (age > MAX_AGE).then(|| {
                format!("the host has been unable to check the API server for {seconds} s")
            })
        })
    }

    /// Checks the API server, unless a check has only just ended.
    pub(crate) async fn passes(&self) -> bool {
        let _checking = self.checking.lock().await;
        let earlier = self.latest.lock().clone();
        let was_failing = matches!(earlier, Some((_, Some(_))));
        if earlier.is_some_and(|(time, _)| time.elapsed() < SHARED_FOR) {
            return !was_failing;
        }
        let error = match timeout(TIMEOUT, Readiness::ask(&self.get)).await {
            Ok(Readiness::Ready) => None,
            Ok(Readiness::Unusable(error) | Readiness::Unreachable(error)) => {
                Some(describe(&error))
            }
            Err(_) => Some(format!("the API server did not answer within {TIMEOUT:?}")),
        };
        match (&error, was_failing) {
            (Some(error), false) => tracing::warn!(error, "the API server cannot be used"),
            (None, true) => tracing::info!("the API server can be used again"),
            _ => {}
        }
        let passes = error.is_none();
        *self.latest.lock() = Some((Instant::now(), error));
        passes
    }

    /// Keeps [`Self::error`] current, until the future is dropped.
    pub(super) async fn run(&self) {
        loop {
            match self.passes().await {
                true => next_tick(INTERVAL).await,
                false => sleep(INTERVAL_WHILE_FAILING).await,
            }
        }
    }
}

fn describe(error: &ApiError) -> String {
    let message = &error.message;
    match error.code {
        0 => message.clone(),
        401 => format!("the API server rejects the host's credentials: {message}"),
        // The body lists all the server's checks, and is cut before most of them.
        500 if message.contains("[+]") => {
            "the API server is not ready; `kubectl get --raw /readyz` says why".into()
        }
        _ => format!("the API server is not ready: {message}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The status of `/readyz` and of `/api`, where 0 is silence, and the number of requests.
    #[derive(Default)]
    struct Server {
        codes: [u16; 2],
        requests: usize,
    }

    fn checked(codes: [u16; 2]) -> (Arc<ClusterCheck>, Arc<Mutex<Server>>) {
        let server = Arc::new(Mutex::new(Server { codes, requests: 0 }));
        let asked = server.clone();
        let check = ClusterCheck::new(Box::new(move |path| {
            let mut server = asked.lock();
            server.requests += 1;
            let code = server.codes[usize::from(path == "/api")];
            async move {
                match code {
                    0 => std::future::pending().await,
                    200 => Ok(()),
                    _ => Err(ApiError::from_response(code, "[+]ping ok".into())),
                }
            }
            .boxed()
        }));
        (check, server)
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_server_and_its_return_are_noticed_within_eleven_seconds() {
        for offset in 0..14 {
            let (check, server) = checked([200, 200]);
            let running = check.clone();
            let task = tokio::spawn(async move { running.run().await });
            sleep(Duration::from_millis(59_000 + offset * 500)).await;
            assert_eq!(check.error(), None);
            assert!(server.lock().requests <= 14);
            server.lock().codes = [0, 0];
            sleep(Duration::from_secs(11)).await;
            assert!(check.error().unwrap().contains("did not answer"));
            server.lock().codes = [200, 200];
            sleep(Duration::from_secs(11)).await;
            assert_eq!(check.error(), None);
            task.abort();
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_that_hides_its_health_is_usable_and_one_that_refuses_or_drains_is_not() {
        for (codes, cause) in [
            ([403, 0], None),
            ([404, 200], None),
            ([404, 404], Some("HTTP 404")),
            ([401, 200], Some("credentials")),
            ([500, 200], Some("not ready")),
            ([503, 200], Some("HTTP 503")),
        ] {
            let (check, _) = checked(codes);
            assert_eq!(check.passes().await, cause.is_none(), "{codes:?}");
            let error = check.error().unwrap_or_default();
            assert!(error.contains(cause.unwrap_or_default()), "{error}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn callers_share_a_fresh_result_and_an_old_one_is_not_taken_for_health() {
        let (check, server) = checked([200, 200]);
        assert_eq!(tokio::join!(check.passes(), check.passes()), (true, true));
        assert_eq!(server.lock().requests, 1);
        sleep(MAX_AGE * 2).await;
        assert!(check.error().unwrap().contains("for 30 s"));
    }
}
