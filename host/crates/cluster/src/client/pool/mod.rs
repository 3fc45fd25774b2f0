//! The connections to the API server that share one set of TLS settings.
//!
//! Requests share an HTTP/2 connection until it holds as many streams as the server allows, and
//! then another is opened. hyper's own pool would make them wait, and a watch lasts for minutes.
//! Over HTTP/1.1 each request in flight has a connection of its own.

#[cfg(test)]
mod tests;

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use bytes::Bytes;
use davit_core::task::after;
use http::{HeaderValue, Request, Response, Uri, header};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::client::conn::{TrySendError, http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::dial::{Dialer, Stream};

/// An HTTP/2 connection that has been silent for this long is pinged.
const PING_AFTER: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// If a caller gives up after this long without an answer, the connection may be dead. It gets no
/// new requests, since the Lease would be lost before a ping could tell.
const SUSPECT_AFTER: Duration = Duration::from_secs(1);
const MAX_STREAMS: usize = 250;
/// The most that is buffered for a stream that nobody reads.
const STREAM_WINDOW: u32 = 512 << 10;
/// How long one attempt to connect keeps the others waiting.
const DIAL_ALONE_FOR: Duration = Duration::from_secs(2);
const SETTINGS_POLL: Duration = Duration::from_millis(2);
/// An HTTP/1.1 connection that has been idle for this long is not used again.
const MAX_IDLE: Duration = Duration::from_secs(90);
/// How often a request that the server has not processed is sent on another connection.
const MAX_RESENDS: usize = 8;

type Outgoing = Full<Bytes>;
pub(super) type Incoming = UnsyncBoxBody<Bytes, hyper::Error>;

#[derive(Debug, thiserror::Error)]
pub(super) enum SendError {
    /// Nothing was sent.
    #[error("{0}")]
    Connect(String),
    #[error("the connection broke")]
    Broken(#[source] hyper::Error),
}

pub(super) struct Pool {
    dialer: Arc<Dialer>,
    pub(super) tls: Arc<ClientConfig>,
    /// Each with the time of its last answer, oldest first. Some are still reading a body.
    http1: Mutex<Vec<(http1::SendRequest<Outgoing>, Instant)>>,
    http2: Mutex<Vec<Arc<Http2>>>,
    /// Whether the next connection is likely to be one that requests can share.
    expects_http2: AtomicBool,
    /// Held while connecting, so that a burst of requests opens one connection.
    dialing: tokio::sync::Mutex<()>,
    last_failure: Mutex<Option<(Instant, String)>>,
}

/// `None` once the connection has ended.
type Driver = Mutex<Option<http2::Connection<TokioIo<Stream>, Outgoing, TokioExecutor>>>;

struct Http2 {
    sender: http2::SendRequest<Outgoing>,
    /// Shared with the task that polls it, because only the driver knows the server's limit.
    driver: Arc<Driver>,
    streams: AtomicUsize,
    /// A retired connection gets no new requests, and closes when its last stream ends.
    is_retired: AtomicBool,
}

/// One stream's place on a connection.
struct Slot {
    connection: Arc<Http2>,
    /// When the request was sent, until it is answered.
    waiting_since: Option<Instant>,
}

enum Connection {
    Http1(http1::SendRequest<Outgoing>),
    Http2(Slot),
}

impl Pool {
    pub(super) fn new(dialer: Arc<Dialer>, tls: Arc<ClientConfig>) -> Self {
        Self {
            expects_http2: dialer.may_speak_http2().into(),
            dialer,
            tls,
            http1: Mutex::default(),
            http2: Mutex::default(),
            dialing: tokio::sync::Mutex::default(),
            last_failure: Mutex::default(),
        }
    }

    /// Only the path and the query of the request's URI are used.
    pub(super) async fn send(
        &self,
        request: Request<Bytes>,
    ) -> Result<Response<Incoming>, SendError> {
        let mut resends = 0;
        loop {
            let connection = self.connection().await.map_err(SendError::Connect)?;
            let sent = match connection {
                Connection::Http1(sender) => self.send_http1(sender, &request).await,
                Connection::Http2(slot) => self.send_http2(slot, &request).await,
            };
            match sent {
                Err(error) if resends < MAX_RESENDS && is_unprocessed(&error) => resends += 1,
                sent => return sent.map_err(|error| SendError::Broken(error.into_error())),
            }
        }
    }

    async fn send_http1(
        &self,
        mut sender: http1::SendRequest<Outgoing>,
        request: &Request<Bytes>,
    ) -> Result<Response<Incoming>, TrySendError<Request<Outgoing>>> {
        let forwards = self.dialer.proxy_forwards();
        let mut request = self.addressed(request, forwards);
        let authority = self.dialer.server.authority();
        if let Some(host) = authority.and_then(|host| HeaderValue::from_str(host.as_str()).ok()) {
            request.headers_mut().entry(header::HOST).or_insert(host);
        }
        if forwards && let Some(login) = self.dialer.proxy_authorization() {
            let headers = request.headers_mut();
            headers.insert(header::PROXY_AUTHORIZATION, login);
        }
        let response = sender.try_send_request(request).await?;
        self.http1.lock().push((sender, Instant::now()));
        Ok(response.map(BodyExt::boxed_unsync))
    }

    async fn send_http2(
        &self,
        mut slot: Slot,
        request: &Request<Bytes>,
    ) -> Result<Response<Incoming>, TrySendError<Request<Outgoing>>> {
        let mut sender = slot.connection.sender.clone();
        slot.waiting_since = Some(Instant::now());
        let response = sender.try_send_request(self.addressed(request, true)).await;
        slot.waiting_since = None;
        let response = response.inspect_err(|_| slot.connection.is_retired.store(true, Relaxed))?;
        Ok(response.map(|body| {
            body.map_frame(move |frame| {
                let _held_until_the_body_is_dropped = &slot;
                frame
            })
            .boxed_unsync()
        }))
    }

    fn addressed(&self, request: &Request<Bytes>, with_server: bool) -> Request<Outgoing> {
        let mut parts = match with_server {
            true => self.dialer.server.clone().into_parts(),
            false => http::uri::Parts::default(),
        };
        parts.path_and_query = request.uri().path_and_query().cloned();
        let mut request = request.clone().map(Full::new);
        *request.uri_mut() = Uri::from_parts(parts).unwrap_or_default();
        request
    }

    async fn connection(&self) -> Result<Connection, String> {
        if let Some(connection) = self.free_connection() {
            return Ok(connection);
        }
        if !self.expects_http2.load(Relaxed) {
            return self.connect().await;
        }
        let asked = Instant::now();
        let dialing = self.dialing.lock().await;
        if let Some(connection) = self.free_connection() {
            return Ok(connection);
        }
        let last_failure = self.last_failure.lock().clone();
        if let Some((_, cause)) = last_failure.filter(|(failed, _)| *failed > asked) {
            return Err(cause);
        }
        let mut connecting = pin!(self.connect());
        if self.expects_http2.load(Relaxed)
            && let Ok(connected) = timeout(DIAL_ALONE_FOR, &mut connecting).await
        {
            return connected;
        }
        drop(dialing);
        connecting.await
    }

    fn free_connection(&self) -> Option<Connection> {
        let mut shared = self.http2.lock();
        shared.retain(|open| !open.is_retired.load(Relaxed) && !open.sender.is_closed());
        let has_room = |open: &&Arc<Http2>| open.streams.load(Relaxed) < open.max_streams();
        if let Some(open) = shared.iter().find(has_room) {
            return Some(Connection::Http2(Slot::new(open)));
        }
        drop(shared);
        let mut own = self.http1.lock();
        own.retain(|(sender, answered)| !sender.is_closed() && answered.elapsed() < MAX_IDLE);
        let idle = own.iter().rposition(|(sender, _)| sender.is_ready())?;
        Some(Connection::Http1(own.remove(idle).0))
    }

    async fn connect(&self) -> Result<Connection, String> {
        let connecting = async {
            let (stream, is_http2) = self.dialer.dial(&self.tls).await?;
            self.expects_http2.store(is_http2, Relaxed);
            if !is_http2 {
                return start_http1(stream).await.map(Connection::Http1);
            }
            let open = Arc::new(Http2::start(stream).await?);
            let slot = Slot::new(&open);
            self.http2.lock().push(open);
            Ok(Connection::Http2(slot))
        };
        let limit = self.dialer.timeout;
        timeout_at(after(limit), connecting)
            .await
            .unwrap_or_else(|_| Err(format!("no connection within {limit:?}")))
            .inspect_err(|cause| *self.last_failure.lock() = Some((Instant::now(), cause.clone())))
    }
}

async fn start_http1(stream: Stream) -> Result<http1::SendRequest<Outgoing>, String> {
    let started = http1::handshake(TokioIo::new(stream)).await;
    let (sender, driver) = started.map_err(|error| error.to_string())?;
    // The task ends when the sender and the last answer are dropped.
    tokio::spawn(driver);
    Ok(sender)
}

impl Http2 {
    async fn start(stream: Stream) -> Result<Self, String> {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_AFTER)
            .keep_alive_timeout(PING_TIMEOUT)
            .keep_alive_while_idle(true)
            .initial_stream_window_size(STREAM_WINDOW)
            // Room for every stream, so that those that are not read cannot block the others.
            .initial_connection_window_size(STREAM_WINDOW * (MAX_STREAMS as u32 + 1))
            .max_concurrent_reset_streams(MAX_STREAMS)
            .initial_max_send_streams(0);
        let closed = || {
            "the server closed the connection after the TLS handshake, as it does when it refuses \
             the client certificate"
                .to_owned()
        };
        let started = builder.handshake(TokioIo::new(stream)).await;
        let (sender, driver) = started.map_err(|_| closed())?;
        let driver = Arc::new(Mutex::new(Some(driver)));
        // The task ends when the sender is dropped, or the connection breaks.
        tokio::spawn(drive(driver.clone()));
        let open = Self {
            sender,
            driver,
            streams: AtomicUsize::new(0),
            is_retired: AtomicBool::new(false),
        };
        // hyper has no way to wait for the server's settings, which hold its limit.
        while open.max_streams() == 0 {
            if open.sender.is_closed() {
                return Err(closed());
            }
            sleep(SETTINGS_POLL).await;
        }
        Ok(open)
    }

    fn max_streams(&self) -> usize {
        let driver = self.driver.lock();
        let allowed = driver.as_ref().map(|open| open.current_max_send_streams());
        allowed.unwrap_or(0).min(MAX_STREAMS)
    }
}

async fn drive(driver: Arc<Driver>) {
    poll_fn(|cx| {
        let mut driver = driver.lock();
        if let Some(open) = driver.as_mut()
            && Pin::new(open).poll(cx).is_pending()
        {
            return Poll::Pending;
        }
        *driver = None;
        Poll::Ready(())
    })
    .await
}

impl Slot {
    fn new(connection: &Arc<Http2>) -> Self {
        connection.streams.fetch_add(1, Relaxed);
        Self {
            connection: connection.clone(),
            waiting_since: None,
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.connection.streams.fetch_sub(1, Relaxed);
        if (self.waiting_since).is_some_and(|sent| sent.elapsed() >= SUSPECT_AFTER) {
            self.connection.is_retired.store(true, Relaxed);
        }
    }
}

/// Whether the server cannot have acted on the request, so that even a write may be sent again.
/// An API server that stops, or that spreads its load, sends `GOAWAY` with its last stream.
fn is_unprocessed(error: &TrySendError<Request<Outgoing>>) -> bool {
    let cause = std::error::Error::source(error.error());
    let refusal = cause.and_then(|cause| cause.downcast_ref::<h2::Error>());
    error.message().is_some()
        || refusal.is_some_and(|refusal| match refusal.reason() {
            Some(h2::Reason::NO_ERROR) => refusal.is_remote() && refusal.is_go_away(),
            Some(h2::Reason::REFUSED_STREAM) => refusal.is_remote(),
            _ => false,
        })
}
