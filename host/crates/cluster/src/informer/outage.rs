//! Finds out when the API server goes away, and when it is back.
//!
//! All informers share the pings, so an outage costs the same however many are waiting.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use davit_core::task::after;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, sleep_until, timeout_at},
};

use crate::{Client, Readiness};

const PING_INTERVAL: Duration = Duration::from_millis(750);
/// A ping that was lost in the outage must not delay the next one for long.
const QUICK_PING_TIMEOUT: Duration = Duration::from_secs(2);
const SHORTEST_PAUSE_IF_NOT_READY: Duration = Duration::from_secs(4);
/// Spreads the informers' calls to a server that has just returned.
const LONGEST_JITTER: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Health {
    Ready,
    NotReady,
    Unreachable,
}

pub(super) struct Outages {
    quick: Pinger,
    /// For a server that is too slow for the quick pings.
    patient: Pinger,
}

impl Outages {
    pub(super) fn new(client: &Client) -> Self {
        Self {
            quick: Pinger::new(client, QUICK_PING_TIMEOUT),
            patient: Pinger::new(client, client.options().timeout),
        }
    }

    /// Returns once the server is found to be down.
    pub(super) async fn began(&self) {
        while self.quick.ping().await == Health::Ready {}
    }

    /// Waits for `pause`, but only until a server that was down is ready again, and longer while
    /// the server does not answer at all. Returns whether the server was down.
    pub(super) async fn pause(&self, pause: Duration) -> bool {
        let (end, was_down) = (after(pause), AtomicBool::new(false));
        let is_ready = async {
            while self.quick.ping().await != Health::Ready {
                was_down.store(true, Relaxed);
            }
            if was_down.load(Relaxed) {
                sleep(LONGEST_JITTER.mul_f64(fastrand::f64())).await;
            } else {
                sleep_until(end).await;
            }
        };
        // A server that is not ready may still serve lists.
        let answers = async {
            sleep_until(end.max(after(SHORTEST_PAUSE_IF_NOT_READY))).await;
            while self.patient.ping().await == Health::Unreachable {}
        };
        tokio::select! {
            biased;
            () = is_ready => {}
            () = answers => {}
        }
        was_down.load(Relaxed)
    }
}

struct Pinger {
    client: Client,
    timeout: Duration,
    pings: Mutex<Pings>,
}

#[derive(Default)]
struct Pings {
    next_allowed: Option<Instant>,
    /// When the last ping ended, and how.
    last: Option<(Instant, Health)>,
}

impl Pinger {
    fn new(client: &Client, timeout: Duration) -> Self {
        Self {
            client: client.clone(),
            timeout,
            pings: Mutex::default(),
        }
    }

    /// The result of a ping that ends after this call. Concurrent callers share one ping.
    async fn ping(&self) -> Health {
        let asked = Instant::now();
        let mut pings = self.pings.lock().await;
        if let Some((_, health)) = pings.last.filter(|(ended, _)| *ended > asked) {
            return health;
        }
        if let Some(time) = pings.next_allowed {
            sleep_until(time).await;
        }
        pings.next_allowed = Some(after(PING_INTERVAL));
        let readiness = Readiness::ask(|path| async move {
            let request = http::Request::get(path).body(Bytes::new());
            self.client
                .send(request.unwrap_or_default(), None)
                .await
                .map(drop)
        });
        let health = match timeout_at(after(self.timeout), readiness).await {
            Ok(Readiness::Ready) => Health::Ready,
            Ok(Readiness::Unusable(_)) => Health::NotReady,
            Ok(Readiness::Unreachable(_)) | Err(_) => Health::Unreachable,
        };
        pings.last = Some((Instant::now(), health));
        health
    }
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, future::ready};

    use http::{Request, Response};
    use kube::client::Body;

    use super::*;
    use crate::ClientOptions;

    #[tokio::test(start_paused = true)]
    async fn a_server_that_hides_its_health_is_ready_and_one_that_refuses_or_is_absent_is_not() {
        // The status of `/readyz` and of `/api`.
        for (codes, expected) in [
            ([200, 500], Health::Ready),
            ([403, 500], Health::Ready),
            ([404, 200], Health::Ready),
            ([404, 404], Health::NotReady),
            ([401, 200], Health::NotReady),
            ([500, 200], Health::NotReady),
        ] {
            let service = tower::service_fn(move |request: Request<Body>| {
                let code: u16 = codes[usize::from(request.uri().path() == "/api")];
                let response = Response::builder().status(code).body(Body::empty());
                ready(Ok::<_, Infallible>(response.unwrap()))
            });
            let client = Client::scripted(kube::Client::new(service, ""), ClientOptions::default());
            let health = Pinger::new(&client, QUICK_PING_TIMEOUT).ping().await;
            assert_eq!(health, expected, "{codes:?}");
        }
    }
}
