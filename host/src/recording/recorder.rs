//! Decides which syncs are recorded, and runs those on a new instance unless the guest keeps state.

use std::{
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use davit_core::{
    Key,
    controller::{Action, SyncContext, SyncError, Syncer},
    guest::limits::Limit,
    watchdog::Watchdogs,
};
use davit_wasm::GuestController;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    folder::{MAX_RECORDINGS, RecordingFolder},
    format::{MAX_CONTENT_BYTES, Outcome, Recording},
    log::{CallLog, LoggingImports},
    redact::redact,
};
use crate::{RecordingOptions, status};

const MAX_FAILING_KEYS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// A new instance is slow, so a component starts at most [`MAX_RECORDINGS`] in this time.
const WINDOW: Duration = Duration::from_secs(60);

/// Keeps the recordings of one component.
pub(crate) struct Recorder {
    destination: Destination,
    with_secrets: bool,
    /// Held from the start of a recording until it is stored, which bounds the memory that they take.
    turns: Arc<Semaphore>,
    /// When the window began, and how many recordings have begun in it.
    window: Mutex<(Instant, usize)>,
}

enum Destination {
    Folder(RecordingFolder),
    Latest(Mutex<Option<Result<Vec<u8>, String>>>),
}

impl Recorder {
    /// Records the next sync of a key that has failed, and keeps the recording if that fails too.
    pub(crate) fn of_retries(component: &str, options: &RecordingOptions) -> Arc<Self> {
        let folder = RecordingFolder::new(&options.dir, component);
        Self::new(Destination::Folder(folder), options.with_secrets)
    }

    pub(crate) fn of_every_sync(with_secrets: bool) -> Arc<Self> {
        Self::new(Destination::Latest(Mutex::default()), with_secrets)
    }

    fn new(destination: Destination, with_secrets: bool) -> Arc<Self> {
        Arc::new(Self {
            destination,
            with_secrets,
            turns: Arc::new(Semaphore::new(2)),
            window: Mutex::new((Instant::now(), 0)),
        })
    }

    pub(crate) fn take_latest(&self) -> Result<Vec<u8>, String> {
        let latest = match &self.destination {
            Destination::Latest(latest) => latest.lock().take(),
            Destination::Folder(_) => None,
        };
        latest.unwrap_or(Err("the key was not synced".into()))
    }

    fn records_everything(&self) -> bool {
        matches!(self.destination, Destination::Latest(_))
    }

    fn try_begin(&self) -> Option<OwnedSemaphorePermit> {
        let turn = self.turns.clone().try_acquire_owned().ok()?;
        let mut window = self.window.lock();
        if window.0.elapsed() > WINDOW {
            *window = (Instant::now(), 0);
        }
        window.1 += 1;
        (window.1 <= MAX_RECORDINGS || self.records_everything()).then_some(turn)
    }

    fn keep(self: Arc<Self>, recording: Option<Recording>, turn: Option<OwnedSemaphorePermit>) {
        let mebibytes = MAX_CONTENT_BYTES >> 20;
        let recording = recording.ok_or(format!("its calls and replies exceed {mebibytes} MiB"));
        if let Destination::Latest(latest) = &self.destination {
            *latest.lock() = Some(recording.map(|recording| self.finish(recording).to_json()));
            return;
        }
        let span = tracing::Span::current();
        tokio::task::spawn_blocking(move || {
            let (_turn, _span) = (turn, span.enter());
            let Destination::Folder(folder) = &self.destination else {
                return;
            };
            match recording.and_then(|recording| folder.put(&self.finish(recording))) {
                Ok(file) => tracing::info!(file = %file.display(), "recorded the failed sync"),
                Err(error) => tracing::warn!(error, "the failed sync is not recorded"),
            }
        });
    }

    fn finish(&self, mut recording: Recording) -> Recording {
        if !self.with_secrets {
            redact(&mut recording);
        }
        recording
    }
}

/// A guest's `sync` export. With a recorder, some of its syncs are recorded.
pub(crate) struct RecordingSyncer {
    unrecorded: Box<dyn Syncer>,
    controller: GuestController,
    watchdogs: Option<Watchdogs>,
    recorder: Option<Arc<Recorder>>,
    /// The keys whose last sync failed, and whether each has been recorded since it began to fail.
    failing: Mutex<LruCache<Key, bool>>,
}

impl RecordingSyncer {
    pub(crate) fn new(
        controller: GuestController,
        watchdogs: Option<Watchdogs>,
        recorder: Option<Arc<Recorder>>,
    ) -> Self {
        Self {
            unrecorded: Box::new(controller.syncer(watchdogs.clone())),
            controller,
            watchdogs,
            recorder,
            failing: Mutex::new(LruCache::sparse(MAX_FAILING_KEYS)),
        }
    }

    async fn sync_with(
        &self,
        recorder: &Arc<Recorder>,
        cx: SyncContext,
    ) -> Result<Action, SyncError> {
        let is_wanted =
            recorder.records_everything() || self.failing.lock().peek(cx.key()) == Some(&false);
        let turn = is_wanted.then(|| recorder.try_begin()).flatten();
        let mut guard = EndGuard {
            syncer: self,
            recorder,
            cx: &cx,
            log: turn.is_some().then(Arc::default),
            turn,
            outcome: None,
        };
        let result = match guard.log.clone() {
            Some(log) => {
                let controller = self
                    .controller
                    .with_layer(|inner| LoggingImports { inner, log });
                controller
                    .syncer(self.watchdogs.clone())
                    .sync(cx.clone())
                    .await
            }
            None => self.unrecorded.sync(cx.clone()).await,
        };
        guard.outcome = Some(Outcome::of(&cx, Some(result.as_ref())));
        result
    }

    fn recording(&self, key: &Key, outcome: Outcome, log: &mut CallLog) -> Option<Recording> {
        let (guest, (setup, calls)) = (self.controller.guest(), log.take()?);
        let (host, limits) = (guest.host_imports(), guest.quota().limits());
        let set_limits = Limit::ALL.iter().filter(|limit| limits.is_set(**limit));
        Some(Recording {
            component: host.component.clone(),
            revision: host.revision.clone(),
            controller: self.controller.name().into(),
            key: (key.namespace().into(), key.name().into()),
            time: status::now(),
            redacted: false,
            config: String::from_utf8_lossy(&host.config).into(),
            process: guest.process().config().clone(),
            host_namespace: host.host_namespace.clone(),
            limits: set_limits
                .map(|limit| (limit.name().into(), limits.get(*limit)))
                .collect(),
            outcome,
            setup,
            calls,
        })
    }
}

#[async_trait]
impl Syncer for RecordingSyncer {
    async fn sync(&self, cx: SyncContext) -> Result<Action, SyncError> {
        match &self.recorder {
            Some(recorder) => Box::pin(self.sync_with(recorder, cx)).await,
            None => self.unrecorded.sync(cx).await,
        }
    }
}

/// Deals with the end of a sync, also when its future is dropped at the deadline.
struct EndGuard<'a> {
    syncer: &'a RecordingSyncer,
    recorder: &'a Arc<Recorder>,
    cx: &'a SyncContext,
    log: Option<Arc<Mutex<CallLog>>>,
    turn: Option<OwnedSemaphorePermit>,
    outcome: Option<Outcome>,
}

impl Drop for EndGuard<'_> {
    fn drop(&mut self) {
        let (key, cx) = (self.cx.key(), self.cx);
        let outcome = self.outcome.take().unwrap_or_else(|| Outcome::of(cx, None));
        let mut failing = self.syncer.failing.lock();
        if outcome.is_failure() {
            *failing.get_or_insert_mut(key.clone(), || false) |= self.log.is_some();
        } else if !failing.is_empty() {
            failing.pop(key);
        }
        drop(failing);
        if let Some(log) = &self.log
            && (outcome.is_failure() || self.recorder.records_everything())
        {
            let recording = self.syncer.recording(key, outcome, &mut log.lock());
            self.recorder.clone().keep(recording, self.turn.take());
        }
    }
}
