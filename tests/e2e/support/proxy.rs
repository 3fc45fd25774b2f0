//! A loopback proxy in front of the API server, which records requests and injects faults.

use std::{
    future::pending,
    path::Path,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use anyhow::bail;
use axum::body::Body;
use bytes::Bytes;
use davit_core::task::{self, Task};
use http::{HeaderMap, Method, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::json;
use tempfile::NamedTempFile;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{cluster::temporary_json, config_from, eventually};

/// A request that reached the proxy.
#[derive(Clone, Debug)]
pub struct Seen {
    pub method: Method,
    pub path: String,
    pub query: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub at: Instant,
    /// The status and the time of the API server's answer, once there is one.
    pub answer: Arc<OnceLock<(StatusCode, Instant)>>,
}

impl Seen {
    /// Whether the request has this RBAC verb (`list`, `watch`, `get`, `create`, `update`, `patch`
    /// or `delete`) and this resource, such as `configmaps`.
    pub fn is(&self, verb: &str, resource: &str) -> bool {
        self.verb() == verb && self.resource() == resource
    }

    pub fn verb(&self) -> &'static str {
        match self.method {
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE => "delete",
            _ if self.parameter("watch") == Some("true") => "watch",
            _ if self.tail().len() == 1 => "list",
            _ => "get",
        }
    }

    /// The plural; empty for discovery and the like.
    pub fn resource(&self) -> &str {
        self.tail().first().copied().unwrap_or_default()
    }

    /// A query parameter, still percent-encoded.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query
            .split('&')
            .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    /// The plural, the name and the subresource.
    fn tail(&self) -> Vec<&str> {
        match self.path.split('/').collect::<Vec<_>>().as_slice() {
            ["", "api", _, rest @ ..] | ["", "apis", _, _, rest @ ..] => match rest {
                ["namespaces", _, tail @ ..] if !tail.is_empty() => tail.to_vec(),
                tail => tail.to_vec(),
            },
            _ => Vec::new(),
        }
    }
}

/// What happens to a request that a rule matches.
#[derive(Clone, Debug)]
pub enum Fault {
    /// The request is never passed on or answered.
    Stall,
    /// The request is passed on after this time.
    Delay(Duration),
    /// The request is passed on when the rule is dropped.
    Hold,
    /// The request is not passed on, and its connection is closed.
    Cut,
    /// The request is passed on, and the answer's head is returned but none of its body.
    Freeze,
    /// The request is passed on, and the answer is held back until the rule is dropped.
    HoldReply,
    /// Each part of the answer, such as a watch event, is late by this time.
    DelayEvents(Duration),
    /// The proxy answers the request itself.
    Answer(Response<Bytes>),
}

impl Fault {
    /// An answer that is a failure `Status`.
    pub fn status(code: u16, reason: &str) -> Self {
        Self::Answer(status(code, reason))
    }

    /// A 429 with `Retry-After`.
    pub fn retry_after(seconds: u32) -> Self {
        let mut response = status(429, "TooManyRequests");
        response
            .headers_mut()
            .insert(header::RETRY_AFTER, seconds.into());
        Self::Answer(response)
    }
}

fn status(code: u16, reason: &str) -> Response<Bytes> {
    let message = format!("the proxy says {reason}");
    let status = json!({
        "apiVersion": "v1",
        "kind": "Status",
        "status": "Failure",
        "code": code,
        "reason": reason,
        "message": message,
    });
    let response = Response::builder()
        .status(code)
        .header(header::CONTENT_TYPE, "application/json");
    response.body(status.to_string().into()).unwrap()
}

/// A fault that applies to new requests until this is dropped.
#[must_use]
pub struct Rule(Arc<RuleState>);

struct RuleState {
    matches: Box<dyn Fn(&Seen) -> bool + Send + Sync>,
    fault: Fault,
    limit: usize,
    hits: AtomicUsize,
    dropped: CancellationToken,
}

impl Rule {
    /// How many requests the rule has matched. For `HoldReply`, those that the API server has
    /// answered.
    pub fn hits(&self) -> usize {
        self.0.hits.load(SeqCst)
    }

    /// Waits for the first hit.
    pub async fn hit(&self) {
        eventually("a request to meet the proxy's rule", async || {
            self.hits() > 0
        })
        .await;
    }
}

impl Drop for Rule {
    fn drop(&mut self) {
        self.0.dropped.cancel();
    }
}

/// Lives for as long as a request is being answered.
struct Exchange {
    cut: CancellationToken,
    frozen: CancellationToken,
}

struct Shared {
    upstream: kube::Client,
    /// Each rule, and how many requests it has taken.
    rules: Mutex<Vec<(Arc<RuleState>, usize)>>,
    seen: Mutex<Vec<(Seen, Weak<Exchange>)>>,
}

/// Speaks plain HTTP, and runs on the test's runtime until it is dropped.
pub struct Proxy {
    shared: Arc<Shared>,
    kubeconfig: NamedTempFile,
    _server: Task,
}

impl Proxy {
    /// A proxy that passes requests on as the user of `kubeconfig`.
    pub async fn start(kubeconfig: &Path) -> Self {
        let mut config = config_from(kubeconfig);
        config.default_retry = false;
        let shared = Arc::new(Shared {
            upstream: config.try_into().unwrap(),
            rules: Mutex::default(),
            seen: Mutex::default(),
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let kubeconfig = temporary_json(&json!({
            "current-context": "proxy",
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": "proxy"}}],
            "clusters": [
                {
                    "name": "proxy",
                    "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())},
                },
            ],
            "users": [{"name": "proxy", "user": {}}],
        }));
        let serving = shared.clone();
        let server = task::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(serving.clone().serve(stream));
            }
        });
        Self {
            shared,
            kubeconfig,
            _server: server,
        }
    }

    /// A kubeconfig that leads through the proxy.
    pub fn kubeconfig(&self) -> &Path {
        self.kubeconfig.path()
    }

    /// Applies `fault` to every new request that matches. The oldest rule that matches wins.
    pub fn on(
        &self,
        matches: impl Fn(&Seen) -> bool + Send + Sync + 'static,
        fault: Fault,
    ) -> Rule {
        self.times(usize::MAX, matches, fault)
    }

    /// Applies `fault` to the next request that matches.
    pub fn once(
        &self,
        matches: impl Fn(&Seen) -> bool + Send + Sync + 'static,
        fault: Fault,
    ) -> Rule {
        self.times(1, matches, fault)
    }

    /// Applies `fault` to the next `limit` requests that match.
    pub fn times(
        &self,
        limit: usize,
        matches: impl Fn(&Seen) -> bool + Send + Sync + 'static,
        fault: Fault,
    ) -> Rule {
        let (matches, dropped) = (Box::new(matches), CancellationToken::new());
        let rule = Arc::new(RuleState {
            matches,
            fault,
            limit,
            hits: 0.into(),
            dropped,
        });
        self.shared.rules.lock().push((rule.clone(), 0));
        Rule(rule)
    }

    /// The requests so far that match, oldest first.
    pub fn requests(&self, matches: impl Fn(&Seen) -> bool) -> Vec<Seen> {
        self.shared
            .seen
            .lock()
            .iter()
            .map(|(seen, _)| seen)
            .filter(|seen| matches(seen))
            .cloned()
            .collect()
    }

    /// Returns the requests that are no longer being answered, and forgets them.
    pub fn take_ended(&self) -> Vec<Seen> {
        self.shared
            .seen
            .lock()
            .extract_if(.., |(_, exchange)| exchange.strong_count() == 0)
            .map(|(seen, _)| seen)
            .collect()
    }

    /// How many requests that match are being answered now.
    pub fn open(&self, matches: impl Fn(&Seen) -> bool) -> usize {
        self.exchanges(matches).len()
    }

    /// Waits until a request that matches is open, then closes the connections of all such
    /// requests.
    pub async fn cut(&self, matches: impl Fn(&Seen) -> bool) {
        self.some_exchanges(matches)
            .await
            .iter()
            .for_each(|exchange| exchange.cut.cancel());
    }

    /// Waits until a request that matches is open, then stops the answers of all such requests,
    /// without closing them.
    pub async fn freeze(&self, matches: impl Fn(&Seen) -> bool) {
        self.some_exchanges(matches)
            .await
            .iter()
            .for_each(|exchange| exchange.frozen.cancel());
    }

    async fn some_exchanges(&self, matches: impl Fn(&Seen) -> bool) -> Vec<Arc<Exchange>> {
        eventually("an open request that matches", async || {
            Some(self.exchanges(&matches)).filter(|open| !open.is_empty())
        })
        .await
    }

    fn exchanges(&self, matches: impl Fn(&Seen) -> bool) -> Vec<Arc<Exchange>> {
        self.shared
            .seen
            .lock()
            .iter()
            .filter(|(seen, _)| matches(seen))
            .filter_map(|(_, exchange)| exchange.upgrade())
            .collect()
    }
}

impl Shared {
    async fn serve(self: Arc<Self>, stream: TcpStream) {
        let _ = stream.set_nodelay(true);
        let cut = CancellationToken::new();
        let service = service_fn(|request| self.clone().answer(request, cut.clone()));
        tokio::select! {
            biased;
            () = cut.cancelled() => {}
            _ = http1::Builder::new().serve_connection(TokioIo::new(stream), service) => {}
        }
    }

    fn rule_for(&self, seen: &Seen) -> Option<Arc<RuleState>> {
        let mut rules = self.rules.lock();
        rules.retain(|(rule, taken)| !rule.dropped.is_cancelled() && *taken < rule.limit);
        let (rule, taken) = rules.iter_mut().find(|(rule, _)| (rule.matches)(seen))?;
        *taken += 1;
        Some(rule.clone())
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        cut: CancellationToken,
    ) -> anyhow::Result<Response<Body>> {
        let (mut head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let seen = Seen {
            method: head.method.clone(),
            path: head.uri.path().into(),
            query: head.uri.query().unwrap_or_default().into(),
            headers: head.headers.clone(),
            body: body.clone(),
            at: Instant::now(),
            answer: Arc::default(),
        };
        let answer = seen.answer.clone();
        let exchange = Arc::new(Exchange {
            cut,
            frozen: CancellationToken::new(),
        });
        let rule = self.rule_for(&seen);
        self.seen.lock().push((seen, Arc::downgrade(&exchange)));

        let mut lag = Duration::ZERO;
        if let Some(rule) = rule
            .as_ref()
            .filter(|rule| !matches!(rule.fault, Fault::HoldReply))
        {
            rule.hits.fetch_add(1, SeqCst);
            match &rule.fault {
                Fault::Stall => pending().await,
                Fault::Delay(delay) => sleep(*delay).await,
                Fault::Hold => rule.dropped.cancelled().await,
                Fault::Cut => bail!("cut"),
                Fault::Freeze => exchange.frozen.cancel(),
                Fault::DelayEvents(delay) => lag = *delay,
                Fault::Answer(response) => return Ok(response.clone().map(Body::from)),
                Fault::HoldReply => {}
            }
        }
        head.headers.remove(header::HOST);
        let response = self
            .upstream
            .send(Request::from_parts(head, body.into()))
            .await?;
        answer.get_or_init(|| (response.status(), Instant::now()));
        if let Some(rule) = rule.filter(|rule| matches!(rule.fault, Fault::HoldReply)) {
            rule.hits.fetch_add(1, SeqCst);
            rule.dropped.cancelled().await;
        }
        Ok(response.map(|body| relay(body, lag, exchange)))
    }
}

/// Reads ahead in a task of its own, so that lags do not add up.
fn relay(mut body: kube::client::Body, lag: Duration, exchange: Arc<Exchange>) -> Body {
    let (sender, receiver) = mpsc::channel(4096);
    let reader = task::spawn(async move {
        while let Some(frame) = body.frame().await {
            let _ = sender
                .send((
                    Instant::now() + lag,
                    frame.map(|frame| frame.into_data().unwrap_or_default()),
                ))
                .await;
        }
    });
    Body::from_stream(futures::stream::unfold(
        (receiver, exchange, reader),
        move |mut state| async move {
            let next = state.0.recv().await;
            if let Some((due, _)) = next.as_ref().filter(|_| !lag.is_zero()) {
                sleep_until(*due).await;
            }
            if state.1.frozen.is_cancelled() {
                pending::<()>().await;
            }
            Some((next?.1, state))
        },
    ))
}
