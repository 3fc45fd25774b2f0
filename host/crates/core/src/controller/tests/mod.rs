mod activity;
mod fights;
mod lifecycle;
mod log_rate;
mod namespaces;
mod own_writes;
mod properties;
mod readers;
mod replays;
mod retries;
mod shards;
mod swaps;
mod triggers;
mod waking;
mod watchdogs;

use std::{
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use serde_json::json;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::*;
use crate::{
    BoxError, Key,
    cache::{Cache, Change, Informer, Object, fixtures::*},
    event::{Event, Recorder},
    gate::Gate,
    queue::{Cause, Exponential},
    test_support::{Log, metric, ms, pass, settle},
};

type SyncResult = Result<Action, SyncError>;

const DONE: SyncResult = Ok(Action::Done);
const HOUR: u64 = 3_600_000;

fn failure() -> SyncResult {
    Err("no".into())
}

/// A spec whose syncs get their number, counted from 0 over all keys.
fn spec<R: Future<Output = SyncResult> + Send>(
    sync: impl Fn(SyncContext, u64) -> R + Send + Sync + 'static,
) -> ControllerSpec {
    let count = AtomicU64::new(0);
    ControllerSpec::new(move |cx| sync(cx, count.fetch_add(1, SeqCst)))
}

/// A spec whose syncs succeed after this many ms.
fn taking(time: u64) -> ControllerSpec {
    spec(move |_, _| async move {
        if time > 0 {
            pass(time).await;
        }
        DONE
    })
}

fn own_key(informer: &Arc<Informer>) -> Watch {
    Watch::new(informer.clone()).trigger(Trigger::OwnKey)
}

fn backoff_from(base: u64) -> Exponential {
    Exponential {
        base: ms(base),
        max: ms(HOUR),
    }
}

/// Passes each change on after this many ms.
struct SlowFilter(u64);

#[async_trait::async_trait]
impl Filter for SlowFilter {
    async fn keys(&self, change: &Change) -> Result<Vec<Key>, BoxError> {
        pass(self.0).await;
        Ok(vec![change.object().key().clone()])
    }
}

/// What a controller did.
struct SyncLog {
    start: Instant,
    syncs: Mutex<Vec<(Key, u128, Cause)>>,
    events: Mutex<Vec<Event>>,
}

impl Recorder for SyncLog {
    fn record(&self, event: Event) {
        self.events.lock().push(event);
    }
}

impl SyncLog {
    fn observe(self: &Arc<Self>, spec: ControllerSpec) -> ControllerSpec {
        let sync_log = self.clone();
        spec.recorder(self.clone()).wrap_syncer(|inner| {
            move |cx: SyncContext| {
                sync_log.syncs.lock().push((
                    cx.key().clone(),
                    sync_log.start.elapsed().as_millis(),
                    cx.cause(),
                ));
                let inner = inner.clone();
                async move { inner.sync(cx).await }
            }
        })
    }
}

/// A running controller.
struct Rig {
    controller: Controller,
    sync_log: Arc<SyncLog>,
    metrics: Metrics,
    stop: CancellationToken,
    run: task::Task<Result<(), ControllerError>>,
}

impl Rig {
    fn start(spec: ControllerSpec) -> Self {
        Self::behind(Gate::always_open(), spec)
    }

    fn behind(gate: Gate, spec: ControllerSpec) -> Self {
        let sync_log = Arc::new(SyncLog {
            start: Instant::now(),
            syncs: Mutex::default(),
            events: Mutex::default(),
        });
        let (metrics, stop) = (Metrics::default(), CancellationToken::new());
        let controller = Controller::new("c", sync_log.observe(spec), &metrics).unwrap();
        let (running, cx) = (
            controller.clone(),
            RunContext::standalone(stop.clone(), gate),
        );
        Self {
            controller,
            sync_log,
            metrics,
            stop,
            run: task::spawn(async move { running.run(cx).await }),
        }
    }

    fn replace(&self, spec: ControllerSpec) {
        self.controller
            .replace(self.sync_log.observe(spec))
            .unwrap();
    }

    fn add(&self, names: &str) {
        names
            .split(' ')
            .for_each(|name| self.controller.queue().add(key(name)));
    }

    /// Lets 1 ms pass, and returns the syncs begun since the last look as `name:cause`.
    async fn synced(&self) -> String {
        settle().await;
        self.take(|(key, _, cause)| format!("{}:{cause}", key.name()))
    }

    /// Lets time pass up to `end`, and returns the syncs begun since the last look as `name@ms`.
    async fn until(&self, end: u64) -> String {
        tokio::time::sleep_until(self.sync_log.start + ms(end)).await;
        self.take(|(key, time, _)| format!("{}@{time}", key.name()))
    }

    fn take(&self, show: impl Fn((Key, u128, Cause)) -> String) -> String {
        self.sync_log
            .syncs
            .lock()
            .drain(..)
            .map(show)
            .collect::<Vec<_>>()
            .join(" ")
    }

    fn metric(&self, name: &str) -> f64 {
        metric(&self.metrics, &format!("controller_runtime_{name}"))
    }

    fn results(&self, result: &str) -> f64 {
        self.metric(&format!(
            r#"reconcile_total{{controller="c",result="{result}"}}"#
        ))
    }

    fn events(&self) -> Vec<String> {
        self.sync_log
            .events
            .lock()
            .iter()
            .map(|event| format!("{:?} {}: {}", event.event_type, event.reason, event.message))
            .collect()
    }
}
