//! The layer of imports that lets a sync read the real world, and captures all that it would do.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use bytes::Bytes;
use davit_core::{
    Key,
    cache::{Cache, Object},
    guest::{
        imports::{
            ApiError, AsyncCall, Call, Clock, HttpRequest, HttpResponse, Imports, Invocation,
            LogStatus, MAX_RANDOM_BYTES, PendingReply, Reply,
        },
        limits::{Limit, Quota},
    },
    text::{truncate, without_queries},
};
use http::{Method, StatusCode};
use parking_lot::Mutex;

use super::{
    inputs::{Question, SyncInputs},
    overlay::Overlay,
    writes::Writer,
};
use crate::redaction::{SecretValues, carries_secrets, is_secret};

/// What one sync may write and read from Secrets, as JSON.
const MAX_CAPTURED_BYTES: usize = 32 << 20;
const BYTES_PER_ENTRY: usize = 256;

/// One sync's inputs and effects. It is attached to the sync's context.
pub(super) struct Capture {
    pub(super) inputs: SyncInputs,
    pub(super) effects: Mutex<Effects>,
}

#[derive(Default)]
pub(super) struct Effects {
    pub(super) overlay: Overlay,
    /// The requests that could not be tried safely: a description, and a digest of the whole.
    pub(super) unsent: Vec<(String, String)>,
    /// The writes whose dry runs the server failed on, so that their results are unknown.
    pub(super) unanswered: Vec<String>,
    pub(super) queued: Vec<Key>,
    /// An object changed between the sync's read and its write.
    pub(super) lost_race: bool,
    /// The API server did not answer, or turned the call away.
    pub(super) outage: Option<String>,
    /// Whether RBAC refused a dry run, so that the write was estimated.
    pub(super) lacked_permission: bool,
    pub(super) generated_names: usize,
    cached_secrets: Vec<Arc<Object>>,
    secret_bodies: Vec<Bytes>,
    secret_files: Vec<Bytes>,
    bytes: usize,
}

impl Effects {
    /// Counts something that is about to be kept.
    pub(super) fn reserve(&mut self, bytes: usize) -> Result<(), ApiError> {
        self.bytes += BYTES_PER_ENTRY + bytes;
        self.overflow()
            .map_or(Ok(()), |why| Err(ApiError::limit(why)))
    }

    pub(super) fn overflow(&self) -> Option<String> {
        let mebibytes = MAX_CAPTURED_BYTES >> 20;
        (self.bytes > MAX_CAPTURED_BYTES).then(|| {
            format!("the sync's writes and Secrets exceed the {mebibytes} MiB that are captured")
        })
    }

    pub(super) fn note_unsent(
        &mut self,
        description: &str,
        content: &[&[u8]],
    ) -> Result<(), ApiError> {
        let description = truncate(description, BYTES_PER_ENTRY).to_owned();
        self.reserve(description.len())?;
        self.unsent
            .push((description, davit_wasm::digest(&content.join(&0))));
        Ok(())
    }

    pub(super) fn note_secret_body(&mut self, body: &Bytes) -> Result<(), ApiError> {
        self.reserve(body.len())?;
        self.secret_bodies.push(body.clone());
        Ok(())
    }

    pub(super) fn add_secrets_to(&self, values: &mut SecretValues) {
        let cached = self.cached_secrets.iter().map(|secret| secret.to_json());
        let bodies = self.secret_bodies.iter().map(|body| body[..].into());
        cached.chain(bodies).for_each(|json| values.add_from(&json));
        self.secret_files.iter().for_each(|file| values.add(file));
    }
}

/// What becomes of a write whose dry run RBAC forbids.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Forbidden {
    /// It fails, as the real write would.
    Fails,
    /// It is estimated, since the host will run with other credentials than these.
    IsEstimated,
}

/// Answers every call that would have an effect. The layers below must send only dry runs.
pub(crate) struct CapturingImports<I> {
    pub(super) inner: I,
    /// Each with a hash of what it holds.
    pub(super) caches: Vec<(Cache, u64)>,
    pub(super) forbidden: Forbidden,
    quota: Arc<Quota>,
}

fn capture_of(invocation: &Invocation) -> Option<&Capture> {
    invocation.sync()?.attachment()
}

impl<I: Imports> CapturingImports<I> {
    pub(crate) fn new(inner: I, caches: &[Cache], forbidden: Forbidden, quota: Arc<Quota>) -> Self {
        let with_hash = |cache: &Cache| {
            let targets: Vec<_> = cache
                .informers()
                .iter()
                .map(|informer| informer.target())
                .collect();
            let hasher = BuildHasherDefault::<DefaultHasher>::default();
            (cache.clone(), hasher.hash_one(targets))
        };
        Self {
            inner,
            caches: caches.iter().map(with_hash).collect(),
            forbidden,
            quota,
        }
    }

    fn cache(&self, watch: &str) -> Option<&(Cache, u64)> {
        self.caches.iter().find(|(cache, _)| cache.name() == watch)
    }

    fn question(&self, call: &AsyncCall) -> Option<Question> {
        match call {
            AsyncCall::CacheGet { watch, key, .. } => {
                Some(Question::CacheGet(self.cache(watch)?.1, key.clone()))
            }
            // Each revision has indexers of its own.
            AsyncCall::CacheList { query, .. } if query.index.is_some() => None,
            AsyncCall::CacheList { watch, query, .. } => {
                Some(Question::CacheList(self.cache(watch)?.1, query.clone()))
            }
            AsyncCall::Api(_)
            | AsyncCall::Http(_)
            | AsyncCall::Serves(_)
            | AsyncCall::Discover(_) => serde_json::to_string(call).ok().map(Question::Other),
            AsyncCall::Secret(_) | AsyncCall::Guard { .. } | AsyncCall::SleepUntil(_) => None,
        }
    }

    /// Passes a call on, unless the key's other sync has its answer already.
    pub(super) async fn ask(
        &self,
        invocation: &Invocation,
        capture: &Capture,
        call: AsyncCall,
    ) -> Result<Reply, ApiError> {
        let (reaches_server, has_secrets) = match &call {
            AsyncCall::CacheGet { watch, .. } | AsyncCall::CacheList { watch, .. } => {
                let informer = self
                    .cache(watch)
                    .and_then(|(cache, _)| cache.informers().first());
                (
                    false,
                    informer.is_some_and(|informer| is_secret(&informer.target().resource)),
                )
            }
            AsyncCall::Api(request) => (true, carries_secrets(request)),
            call => (
                matches!(call, AsyncCall::Serves(_) | AsyncCall::Discover(_)),
                false,
            ),
        };
        let is_write = matches!(&call, AsyncCall::Api(request) if request.operation().is_write());
        let question = self.question(&call);
        let ask = async { self.inner.call_async(invocation, call).await };
        let answer = capture.inputs.read(question, ask).await;
        let effects = || capture.effects.lock();
        match &answer {
            Err(error) if reaches_server && is_outage(error, is_write) => {
                effects().outage = Some(error.to_string())
            }
            Ok(Reply::Bytes(body)) if has_secrets => effects().note_secret_body(body)?,
            Ok(Reply::Object(Some(secret))) if has_secrets => {
                effects().reserve(0)?;
                effects().cached_secrets.push(secret.clone());
            }
            Ok(Reply::Objects(secrets)) if has_secrets => {
                effects().reserve(size_of_val(&secrets[..]))?;
                effects().cached_secrets.extend_from_slice(secrets);
            }
            _ => {}
        }
        answer
    }

    async fn serve(
        &self,
        invocation: &Invocation,
        capture: &Capture,
        call: AsyncCall,
    ) -> Result<Reply, ApiError> {
        match call {
            AsyncCall::Api(request) => {
                let writer = Writer {
                    imports: self,
                    invocation,
                    capture,
                };
                Box::pin(writer.serve(request)).await.map(Reply::Bytes)
            }
            AsyncCall::Http(request) if !is_safe(&request) => {
                let line = format!("{} {}", request.method, request.uri);
                let mut effects = capture.effects.lock();
                effects.note_unsent(&without_queries(&line), &[line.as_bytes(), &request.body])?;
                // A success lets the sync go on, and show the writes that follow.
                Ok(Reply::Http(HttpResponse {
                    status: StatusCode::OK,
                    headers: Default::default(),
                    body: Bytes::new(),
                }))
            }
            AsyncCall::SleepUntil(end) => {
                let length = capture.inputs.sleep_length(end);
                let reply = self.inner.call_async(invocation, call).await;
                capture.inputs.note_sleep(length);
                reply
            }
            AsyncCall::Secret(_) => {
                let content: Bytes = self.inner.call_async(invocation, call).await?.try_into()?;
                let mut effects = capture.effects.lock();
                effects.reserve(content.len())?;
                effects.secret_files.push(content.clone());
                Ok(Reply::Bytes(content))
            }
            AsyncCall::CacheGet { .. }
            | AsyncCall::CacheList { .. }
            | AsyncCall::Discover(_)
            | AsyncCall::Serves(_)
            | AsyncCall::Http(_)
            | AsyncCall::Guard { .. } => self.ask(invocation, capture, call).await,
        }
    }
}

fn is_safe(request: &HttpRequest) -> bool {
    matches!(request.method, Method::GET | Method::HEAD)
}

/// A write also gets a 500 for causes of its own, such as a webhook that fails.
pub(super) fn is_outage(error: &ApiError, is_write: bool) -> bool {
    let is_of_storage = ["etcdserver", "rpc error", "deadline exceeded"]
        .iter()
        .any(|cause| error.message.contains(cause))
        && !error.message.contains("failed calling webhook");
    match error.code {
        500 => !is_write || is_of_storage || error.reason == "ServerTimeout",
        code => error.reason == ApiError::UNREACHABLE || matches!(code, 401 | 429 | 502..=504),
    }
}

impl<I: Imports> Imports for CapturingImports<I> {
    // Neither this match nor the one in `serve` has a wildcard, so each new call needs a decision.
    fn call(&self, invocation: &Invocation, call: Call) -> Result<Reply, ApiError> {
        let capture = capture_of(invocation);
        let pass_on = |call| self.inner.call(invocation, call);
        match call {
            Call::Log(_) => Ok(Reply::LogStatus(LogStatus::Accepted)),
            Call::Emit(_) | Call::ReportHealth { .. } | Call::RecordMetric { .. } => {
                Ok(Reply::Done)
            }
            Call::Enqueue(key, delay) => {
                let Some(capture) = capture else {
                    return pass_on(Call::Enqueue(key, delay));
                };
                let queued = &mut capture.effects.lock().queued;
                self.quota.allow_another(Limit::QueuedKeys, queued.len())?;
                queued.push(key);
                Ok(Reply::Done)
            }
            Call::Now(Clock::Wall) => match capture.and_then(|capture| capture.inputs.wall_clock())
            {
                Some(now) => Ok(Reply::Number(now)),
                None => pass_on(call),
            },
            Call::Now(Clock::Monotonic) => {
                let now = pass_on(call)?.try_into()?;
                capture.inspect(|capture| capture.inputs.note_monotonic_clock(now));
                Ok(Reply::Number(now))
            }
            Call::Random(length) => match capture.filter(|_| length <= MAX_RANDOM_BYTES) {
                Some(capture) => Ok(Reply::Bytes(capture.inputs.random(length))),
                None => pass_on(call),
            },
            Call::Component
            | Call::Controller
            | Call::Revision
            | Call::Config
            | Call::HostNamespace
            | Call::Cause
            | Call::TimeLeft
            | Call::ShouldStop
            | Call::Resolution(_)
            | Call::MaxLogLevel
            | Call::Requeues(_)
            | Call::ReleaseGuard { .. } => pass_on(call),
        }
    }

    fn call_async<'a>(
        &'a self,
        invocation: &'a Invocation,
        mut call: AsyncCall,
    ) -> PendingReply<'a> {
        if let AsyncCall::CacheGet { subscribe, .. } | AsyncCall::CacheList { subscribe, .. } =
            &mut call
        {
            *subscribe = false;
        }
        match (capture_of(invocation), invocation.sync()) {
            (Some(capture), _) => Box::pin(self.serve(invocation, capture, call)),
            // Only a sync has a permit to write.
            (None, None) => self.inner.call_async(invocation, call),
            (None, Some(_)) => {
                let error = ApiError::host(ApiError::UNAVAILABLE, "this sync has no capture");
                Box::pin(std::future::ready(Err(error)))
            }
        }
    }
}
