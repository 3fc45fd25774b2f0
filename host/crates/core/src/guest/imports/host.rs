//! The bottom of the live stack: the calls that the host answers from its own process.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures::{FutureExt, future};
use rustix::time::{ClockId, clock_getres};
use tokio::time::Instant;
use tracing::level_filters::LevelFilter;

use super::{
    ApiError, AsyncCall, Call, Clock, Delay, Export, Imports, Invocation, PendingReply, Reply,
    log::GuestLog,
};
use crate::{
    Key,
    clock::{Expiry, time_asleep},
    controller::SyncContext,
    guest::{
        health_checks::GuestHealthChecks,
        limits::{Limit, Quota},
        metrics::GuestMetrics,
    },
    text::truncate,
    watchdog::WatchdogError,
};

/// The most that one [`Call::Random`] may ask for.
pub const MAX_RANDOM_BYTES: u64 = 1 << 20;
const MAX_FAILURE_BYTES: usize = 1024;
const MAX_WORK_NAME_BYTES: usize = 1024;

/// Serves one revision's context, clocks, random bytes, log, queue, events, health checks, metrics
/// and watchdog guards. Any other call fails here, so a layer above must serve it.
pub struct HostImports {
    /// The component's name.
    pub component: String,
    /// The digest of the revision's code.
    pub revision: String,
    /// The component's `config`, as JSON.
    pub config: Bytes,
    /// The host's own namespace.
    pub host_namespace: String,
    /// The component's limits.
    pub quota: Arc<Quota>,
    /// The component's own log level. Without one, the tracing subscriber decides.
    pub log_level: Option<LevelFilter>,
    /// Where the guest's health reports go.
    pub health_checks: Arc<GuestHealthChecks>,
    /// Where the guest's metrics go.
    pub metrics: Arc<GuestMetrics>,
    /// The time at which [`Clock::Monotonic`] shows zero, if the machine has never slept.
    pub clock_origin: Instant,
}

impl Imports for HostImports {
    fn call(&self, invocation: &Invocation, call: Call) -> Result<Reply, ApiError> {
        let sync = invocation.sync();
        Ok(match call {
            Call::Component => Reply::Text(self.component.clone()),
            Call::Controller => Reply::Text(invocation.controller().into()),
            Call::Revision => Reply::Text(self.revision.clone()),
            Call::Config => Reply::Bytes(self.config.clone()),
            Call::HostNamespace => Reply::Text(self.host_namespace.clone()),
            Call::Cause => Reply::Text(sync.map_or("", SyncContext::cause).into()),
            Call::TimeLeft => {
                let left = invocation.deadline().duration_since(Instant::now());
                number(left.as_millis())
            }
            Call::ShouldStop => Reply::Bool(sync.is_some_and(SyncContext::should_stop)),
            Call::Now(clock) => number(self.now(clock).as_nanos()),
            Call::Resolution(clock) => number(resolution(clock).as_nanos()),
            Call::Random(length) => Reply::Bytes(random_bytes(length)?),
            Call::MaxLogLevel => Reply::LogLevel(self.log().max_level()),
            Call::Log(line) => Reply::LogStatus(self.log().write(&line, &invocation.logged_bytes)),
            Call::Enqueue(key, delay) => {
                let sync = invocation.require_sync()?;
                self.check_shard(sync, &key)?;
                enqueue(sync, key, delay)?;
                Reply::Done
            }
            Call::Requeues(key) => {
                Reply::Number(sync.map_or(0, |sync| sync.queue().requeues(&key).into()))
            }
            Call::Emit(event) => {
                invocation.write_permit()?;
                invocation.require_sync()?.recorder().record(event);
                Reply::Done
            }
            Call::ReportHealth {
                check,
                failure,
                lifetime,
            } => {
                self.report_health(&check, failure.as_deref(), lifetime)?;
                Reply::Done
            }
            Call::RecordMetric {
                name,
                labels,
                sample,
            } => {
                let term = sync.map(|sync| sync.permit().term());
                self.metrics
                    .record(&name, labels, sample, term, &self.quota)?;
                Reply::Done
            }
            Call::ReleaseGuard { namespace, work } => {
                let released = guard_key(&namespace, &work);
                invocation.guards.lock().retain(|(key, _)| *key != released);
                Reply::Done
            }
        })
    }

    fn call_async<'a>(&'a self, invocation: &'a Invocation, call: AsyncCall) -> PendingReply<'a> {
        let missing = match call {
            AsyncCall::Guard {
                namespace,
                owner,
                work,
            } => {
                let key = guard_key(&namespace, &work);
                return self.guard(invocation, key, owner).boxed();
            }
            AsyncCall::SleepUntil(nanoseconds) => {
                let end = Duration::from_nanos(nanoseconds);
                let sleep = Expiry::after(end.saturating_sub(self.now(Clock::Monotonic))).passed();
                return sleep.map(|()| Ok(Reply::Done)).boxed();
            }
            AsyncCall::CacheGet { .. } | AsyncCall::CacheList { .. } => "caches",
            AsyncCall::Api(_) | AsyncCall::Serves(_) | AsyncCall::Discover(_) => "cluster",
            AsyncCall::Http(_) => "outbound HTTP",
            AsyncCall::Secret(_) => "secrets",
        };
        let message = format!("the host gives this guest no {missing}");
        future::err(ApiError::host(ApiError::UNAVAILABLE, message)).boxed()
    }
}

impl HostImports {
    fn log(&self) -> GuestLog<'_> {
        GuestLog {
            own_level: self.log_level,
            quota: &self.quota,
        }
    }

    fn now(&self, clock: Clock) -> Duration {
        match clock {
            Clock::Wall => SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            Clock::Monotonic => self.clock_origin.elapsed() + time_asleep(),
        }
    }

    /// Replicas do not talk to each other, so none can queue a key for another.
    fn check_shard(&self, sync: &SyncContext, key: &Key) -> Result<(), ApiError> {
        let Some(shard) = sync.foreign_shard(key) else {
            return Ok(());
        };
        const MESSAGE: &str = "a sync queued a key of another replica's shard, which is refused";
        let cause = format!(
            "{key} is not queued, since it is in shard {shard}, which another replica holds; \
             let a watch queue the key, or give the component `shards: 1`"
        );
        sync.count_foreign_key();
        if self.quota.allows_host_line(MESSAGE, key.name()) {
            tracing::warn!(cause, "{MESSAGE}");
        }
        Err(ApiError::host(ApiError::UNAVAILABLE, cause))
    }

    fn report_health(
        &self,
        check: &str,
        failure: Option<&str>,
        lifetime: Option<Duration>,
    ) -> Result<(), ApiError> {
        let failure = failure.map(|text| truncate(text, MAX_FAILURE_BYTES));
        let has_changed = self.health_checks.report(check, failure, lifetime)?;
        let line_bytes = check.len() + failure.map_or(0, str::len);
        if has_changed && self.quota.allows_log_line(line_bytes) {
            let result = if failure.is_some() { "fails" } else { "passes" };
            tracing::info!(check, failure, "a health check now {result}");
        }
        Ok(())
    }

    async fn guard(
        &self,
        invocation: &Invocation,
        key: Key,
        owner: String,
    ) -> Result<Reply, ApiError> {
        let sync = invocation.require_sync()?;
        let Export::Sync(_, Some(watchdogs)) = invocation.export() else {
            return Err(ApiError::invalid("the controller declares no `watchdog`"));
        };
        let held = invocation.guards.lock().len();
        self.quota.allow_another(Limit::Guards, held)?;
        let guard = sync
            .guard(watchdogs, key.namespace(), &owner, key.name())
            .await
            .map_err(|error| match error {
                WatchdogError::Interrupted(cause) => cause.into(),
                WatchdogError::NameTooLong(_) => ApiError::invalid(error.to_string()),
                _ => ApiError::host(ApiError::WATCHDOG_REFUSED, error.to_string()),
            })?;
        invocation.guards.lock().push((key, guard));
        Ok(Reply::Done)
    }
}

fn guard_key(namespace: &str, work: &str) -> Key {
    Key::new(namespace, truncate(work, MAX_WORK_NAME_BYTES))
}

fn number(value: u128) -> Reply {
    Reply::Number(value.try_into().unwrap_or(u64::MAX))
}

fn resolution(clock: Clock) -> Duration {
    let id = match clock {
        Clock::Wall => ClockId::Realtime,
        Clock::Monotonic => ClockId::Monotonic,
    };
    clock_getres(id).try_into().unwrap_or_default()
}

fn random_bytes(length: u64) -> Result<Bytes, ApiError> {
    if length > MAX_RANDOM_BYTES {
        return Err(ApiError::limit(format!(
            "the request for {length} random bytes exceeds limit {MAX_RANDOM_BYTES}"
        )));
    }
    let mut bytes = vec![0_u8; length as usize];
    rand::fill(&mut bytes[..]);
    Ok(bytes.into())
}

fn enqueue(sync: &SyncContext, key: Key, delay: Delay) -> Result<(), ApiError> {
    let needs_timer = !matches!(delay, Delay::None | Delay::After(Duration::ZERO));
    sync.admit(&key, needs_timer)?;
    match delay {
        Delay::None => sync.queue().add(key),
        Delay::After(delay) => sync.queue().add_after(key, delay),
        Delay::Backoff => sync.queue().add_rate_limited(key),
    }
    Ok(())
}
