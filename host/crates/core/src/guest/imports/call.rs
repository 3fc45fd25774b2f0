//! Everything that a guest can ask of the host, as data. Each variant names the [`Reply`] it gets.
//!
//! [`Reply`]: super::Reply

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Method, Uri};
use serde::{Deserialize, Serialize};

use super::{LogLine, Request, encoding};
use crate::{Key, ResourceType, cache::Query, event::Event, guest::metrics::Sample};

/// A call that never waits.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Call {
    /// The component's name, as `Text`.
    Component,
    /// The controller's declared name, as `Text`; empty in `setup`.
    Controller,
    /// The digest of the running code, as `Text`.
    Revision,
    /// The component's `config`, as `Bytes` of JSON.
    Config,
    /// The host's own namespace, as `Text`.
    HostNamespace,
    /// Why the key was queued, as `Text`; empty outside a sync.
    Cause,
    /// The time until the deadline, as a `Number` of milliseconds.
    TimeLeft,
    /// Whether the host is stopping, as a `Bool`.
    ShouldStop,
    /// A clock's time, as a `Number` of nanoseconds.
    Now(Clock),
    /// A clock's resolution, as a `Number` of nanoseconds.
    Resolution(Clock),
    /// This many random `Bytes`, fit for cryptography.
    Random(u64),
    /// The most detailed level that the log keeps, as a `LogLevel`.
    MaxLogLevel,
    /// Logs one line, and gets a `LogStatus`.
    Log(LogLine),
    /// Adds a key to the controller's queue, and gets `Done`.
    Enqueue(#[serde(with = "encoding::key")] Key, Delay),
    /// How often a key has been retried since its last success, as a `Number`.
    Requeues(#[serde(with = "encoding::key")] Key),
    /// Emits a Kubernetes event, and gets `Done`.
    Emit(#[serde(with = "encoding::EventFields")] Event),
    /// Reports the result of a health check, and gets `Done`.
    ReportHealth {
        /// The check's declared name.
        check: String,
        /// Why the check fails; `None` if it passes.
        failure: Option<String>,
        /// The check also fails if no other report comes within this time.
        lifetime: Option<Duration>,
    },
    /// Changes one series of a metric, and gets `Done`.
    RecordMetric {
        /// The metric's declared name.
        name: String,
        /// One value for each declared label.
        labels: Vec<String>,
        /// The change.
        #[serde(with = "encoding::SampleFields")]
        sample: Sample,
    },
    /// Ends the watchdog guards that match, and gets `Done`.
    ReleaseGuard {
        /// As in [`AsyncCall::Guard`].
        namespace: String,
        /// As in [`AsyncCall::Guard`].
        work: String,
    },
}

/// A call that may wait.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum AsyncCall {
    /// One cached `Object`.
    CacheGet {
        /// The watch's declared name.
        watch: String,
        /// The object's key.
        #[serde(with = "encoding::key")]
        key: Key,
        /// Whether the read joins the read set of the key that is being synced. A guest always
        /// asks for this. A layer clears it to keep the read from changing the controller.
        subscribe: bool,
    },
    /// A snapshot of cached `Objects`.
    CacheList {
        /// The watch's declared name.
        watch: String,
        /// Which objects to return.
        #[serde(with = "encoding::QueryFields")]
        query: Query,
        /// As in [`Self::CacheGet`].
        subscribe: bool,
    },
    /// Calls the API server, and gets the `Bytes` of the response's body.
    Api(Request),
    /// Whether the cluster serves a kind now, as a `Bool`.
    Serves(#[serde(with = "encoding::ResourceFields")] ResourceType),
    /// The `Bytes` of the discovery document at this path.
    Discover(String),
    /// Sends a request outside the cluster, and gets the `Http` response. No redirect is followed.
    Http(HttpRequest),
    /// The `Bytes` of the secret with this name in the component's `secrets`.
    Secret(String),
    /// Guards the rest of the sync with the controller's watchdog, and gets `Done`.
    Guard {
        /// The namespace whose check must keep passing.
        namespace: String,
        /// The owner that is given to the checker.
        owner: String,
        /// A name for the guarded work.
        work: String,
    },
    /// Gets `Done` once [`Clock::Monotonic`] shows this time.
    SleepUntil(u64),
}

/// One of WASI's clocks.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Clock {
    /// Counts from the Unix epoch.
    Wall,
    /// Counts from an arbitrary time, and never goes back.
    Monotonic,
}

/// When a key that a guest queues becomes due.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Delay {
    /// At once.
    None,
    /// After this time.
    After(Duration),
    /// After the key's backoff. This counts as a retry.
    Backoff,
}

/// An outbound HTTP request with its whole body.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs)]
pub struct HttpRequest {
    #[serde(with = "encoding::text")]
    pub method: Method,
    #[serde(with = "encoding::text")]
    pub uri: Uri,
    #[serde(with = "encoding::headers")]
    pub headers: HeaderMap,
    #[serde(with = "encoding::bytes")]
    pub body: Bytes,
    pub timeouts: HttpTimeouts,
}

/// How long the guest is willing to wait. The host's own deadline applies as well.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HttpTimeouts {
    /// For a connection, including name resolution, a proxy's tunnel and the TLS handshake.
    pub connect: Option<Duration>,
    /// From then on, for the response's status and headers.
    pub first_byte: Option<Duration>,
    /// For each part of the response's body.
    pub between_bytes: Option<Duration>,
}
