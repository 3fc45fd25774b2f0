//! Runs a process's long-lived tasks, and stops them in order.
//!
//! A stop goes stage by stage. Work is asked to stop and given the grace period, then interrupted.
//! Only then is the lease released, are events flushed, are webhooks drained, and are the servers
//! closed.

mod stall;

use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;
use tracing::Dispatch;

pub use self::stall::StallMonitor;
pub(crate) use self::stall::WatchedWorker;
use crate::{BoxError, gate::Gate, task, text};

/// The time that interrupted work, and each later stage, gets even after the grace period. There
/// are five such waits, so the process exits within half a second of a missed grace period.
const LAST_CHANCE: Duration = Duration::from_millis(90);
/// A stage that follows the work cannot use up more of the grace period than this. Webhooks are
/// exempt, since a request may take 30 s.
const LONGEST_STAGE: Duration = Duration::from_secs(10);

/// Something that runs until it is told to stop. Returning `Ok` early is fine; an error stops
/// everything.
#[async_trait]
pub trait Runnable: Send + 'static {
    /// Does the work, and returns soon after [`RunContext::stopping`].
    async fn run(self: Box<Self>, cx: RunContext) -> Result<(), BoxError>;
}

#[async_trait]
impl<F, R> Runnable for F
where
    F: FnOnce(RunContext) -> R + Send + 'static,
    R: Future<Output = Result<(), BoxError>> + Send,
{
    async fn run(self: Box<Self>, cx: RunContext) -> Result<(), BoxError> {
        self(cx).await
    }
}

/// The order in which runnables stop. A stage is told to stop once the stage before has ended.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
#[non_exhaustive]
#[doc(hidden)]
pub enum Stage {
    /// Controllers, and everything else by default.
    Work,
    /// Leader election.
    Lease,
    /// The writer of events.
    Events,
    /// The webhook server, which the writes of all earlier stages may need.
    Webhooks,
    /// Probes and metrics.
    Servers,
}

const STAGES: [Stage; 5] = [
    Stage::Work,
    Stage::Lease,
    Stage::Events,
    Stage::Webhooks,
    Stage::Servers,
];

/// What the embedder hands to every runnable.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct BaseContext {
    /// Cancelling this stops the supervisor.
    pub cancel: CancellationToken,
    /// Values by type, for [`RunContext::value`].
    pub values: http::Extensions,
}

/// A runnable's view of the process.
#[derive(Clone)]
pub struct RunContext {
    stop: CancellationToken,
    interrupt: CancellationToken,
    gate: Gate,
    values: Arc<http::Extensions>,
    /// The name of the runnable that was given this context.
    runnable: Arc<str>,
    interrupted_work: Arc<Mutex<Vec<Interrupted>>>,
    stall_monitor: StallMonitor,
}

/// A piece of work that was cut short, and its runnable.
type Interrupted = (String, Arc<str>);

impl RunContext {
    /// A context without a supervisor, for tests. It stops when `stop` is cancelled.
    pub fn standalone(stop: CancellationToken, gate: Gate) -> Self {
        Self {
            stop,
            interrupt: CancellationToken::new(),
            gate,
            values: Arc::default(),
            runnable: Arc::default(),
            interrupted_work: Arc::default(),
            stall_monitor: StallMonitor::default(),
        }
    }

    /// A context that stops with this one, and also when the returned token is cancelled.
    pub fn child(&self) -> (Self, CancellationToken) {
        let stop = self.stop.child_token();
        (
            Self {
                stop: stop.clone(),
                ..self.clone()
            },
            stop,
        )
    }

    /// Waits until the runnable should take no new work and finish.
    pub async fn stopping(&self) {
        self.stop.cancelled().await;
    }

    /// Whether [`Self::stopping`] has happened.
    pub fn is_stopping(&self) -> bool {
        self.stop.is_cancelled()
    }

    /// Waits until the grace period has run out.
    pub async fn interrupted(&self) {
        self.interrupt.cancelled().await;
    }

    /// Open while this process leads.
    pub fn gate(&self) -> &Gate {
        &self.gate
    }

    /// A value of the [`BaseContext`].
    pub fn value<T: Send + Sync + 'static>(&self) -> Option<&T> {
        self.values.get()
    }

    pub(crate) fn stall_monitor(&self) -> &StallMonitor {
        &self.stall_monitor
    }

    pub(crate) fn stop_token(&self) -> &CancellationToken {
        &self.stop
    }

    pub(crate) fn report_interrupted(&self, work: String) {
        self.interrupted_work
            .lock()
            .push((work, self.runnable.clone()));
    }
}

/// Why a runnable or a start was refused.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Refused {
    /// The supervisor has been started before.
    #[error("the manager has already been started")]
    AlreadyStarted,
    /// A stop has begun.
    #[error("the manager is stopping")]
    Stopping,
}

/// A runnable's error, which began the stop.
#[derive(Debug, thiserror::Error)]
#[error("{name}: {}", text::chain(&**error))]
#[non_exhaustive]
pub struct RunFailure {
    /// The runnable's name.
    pub name: String,
    /// The runnable's error.
    pub error: BoxError,
}

/// Work that outlasted the grace period.
#[derive(Debug, thiserror::Error)]
#[error("the grace period of {grace:?} ran out; had to stop {}", stopped.join(", "))]
#[non_exhaustive]
pub struct GraceMissed {
    /// The grace period.
    pub grace: Duration,
    /// The syncs that were still running, and any other runnables that had not ended.
    pub stopped: Vec<String>,
}

/// How a run went wrong.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RunError {
    /// The supervisor did not start.
    Refused(#[from] Refused),
    /// A runnable failed, the stop went wrong, or both.
    #[non_exhaustive]
    Ended {
        /// The error that began the stop.
        run: Option<RunFailure>,
        /// What went wrong in the stop.
        stop: Option<GraceMissed>,
    },
}

impl fmt::Display for RunError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(refused) => refused.fmt(f),
            Self::Ended { run, stop } => {
                let parts: Vec<_> = run
                    .iter()
                    .map(ToString::to_string)
                    .chain(stop.iter().map(ToString::to_string))
                    .collect();
                f.write_str(&parts.join("; then "))
            }
        }
    }
}

/// Owns runnables. Clones share them.
#[derive(Clone)]
#[doc(hidden)]
pub struct Supervisor(Arc<Shared>);

struct Shared {
    grace: Duration,
    logger: Dispatch,
    stop_requested: CancellationToken,
    contexts: [RunContext; STAGES.len()],
    state: Mutex<State>,
    task_ended: Notify,
}

#[derive(Default)]
struct State {
    runtime: Option<Handle>,
    waiting: Vec<Waiting>,
    running: std::collections::BTreeMap<u64, (String, Stage, task::Task)>,
    launched: u64,
    failure: Option<RunFailure>,
}

struct Waiting {
    name: String,
    stage: Stage,
    /// `None` for the supervisor's runtime.
    runtime: Option<Handle>,
    runnable: Box<dyn Runnable>,
}

impl Supervisor {
    /// A supervisor whose runnables get `grace` to stop, pass `gate`, and log to `logger`.
    pub fn new(grace: Duration, gate: Gate, base: BaseContext, logger: Dispatch) -> Self {
        let template = RunContext {
            values: Arc::new(base.values),
            ..RunContext::standalone(CancellationToken::new(), gate)
        };
        Self(Arc::new(Shared {
            grace,
            logger,
            stop_requested: base.cancel.child_token(),
            contexts: STAGES.map(|_| RunContext {
                stop: CancellationToken::new(),
                ..template.clone()
            }),
            state: Mutex::default(),
            task_ended: Notify::new(),
        }))
    }

    /// Adds a runnable, which starts at once if the supervisor runs.
    pub fn add(&self, name: &str, stage: Stage, runnable: impl Runnable) -> Result<(), Refused> {
        self.add_on(None, name, stage, runnable)
    }

    /// As [`Self::add`], on `runtime` if one is given.
    pub fn add_on(
        &self,
        runtime: Option<&Handle>,
        name: &str,
        stage: Stage,
        runnable: impl Runnable,
    ) -> Result<(), Refused> {
        let mut state = self.0.state.lock();
        if state.runtime.is_some() && self.0.stop_requested.is_cancelled() {
            return Err(Refused::Stopping);
        }
        state.waiting.push(Waiting {
            name: name.into(),
            stage,
            runtime: runtime.cloned(),
            runnable: Box::new(runnable),
        });
        self.launch_waiting(&mut state);
        Ok(())
    }

    /// Watches the workers of every controller that runs in one of this supervisor's contexts.
    pub fn stall_monitor(&self) -> &StallMonitor {
        self.0.contexts[Stage::Work as usize].stall_monitor()
    }

    /// Whether a stop has been asked for, which runnables learn a moment later.
    pub fn is_stopping(&self) -> bool {
        self.0.stop_requested.is_cancelled()
    }

    /// Begins a clean stop.
    pub fn stop(&self) {
        self.0.stop_requested.cancel();
    }

    /// Runs everything until [`Self::stop`] or an error, then stops it all.
    pub async fn run(&self) -> Result<(), RunError> {
        struct AbortAll<'a>(&'a Shared);
        impl Drop for AbortAll<'_> {
            fn drop(&mut self) {
                self.0.stop_requested.cancel();
                // If the run is dropped midway, tasks that the runnables spawned must end too.
                for cx in &self.0.contexts {
                    cx.stop.cancel();
                }
                self.0.contexts[Stage::Work as usize].gate.close();
                let _tasks = std::mem::take(&mut self.0.state.lock().running);
            }
        }

        {
            let mut state = self.0.state.lock();
            if state.runtime.is_some() {
                return Err(Refused::AlreadyStarted.into());
            }
            state.runtime = Some(Handle::current());
            self.launch_waiting(&mut state);
        }
        let _abort_all = AbortAll(&self.0);
        self.0.stop_requested.cancelled().await;
        let stop = tracing::instrument::WithSubscriber::with_subscriber(
            self.stop_in_order(),
            self.0.logger.clone(),
        )
        .await;
        match (self.0.state.lock().failure.take(), stop) {
            (None, None) => Ok(()),
            (run, stop) => Err(RunError::Ended { run, stop }),
        }
    }

    fn launch_waiting(&self, state: &mut State) {
        let Some(own_runtime) = state.runtime.clone() else {
            return;
        };
        let _logger = tracing::dispatcher::set_default(&self.0.logger);
        for waiting in std::mem::take(&mut state.waiting) {
            let Waiting {
                name,
                stage,
                runtime,
                runnable,
            } = waiting;
            state.launched += 1;
            let (id, shared) = (state.launched, self.0.clone());
            let cx = RunContext {
                runnable: name.as_str().into(),
                ..self.0.contexts[stage as usize].clone()
            };
            let task = task::spawn_on(runtime.as_ref().unwrap_or(&own_runtime), async move {
                let result = task::catch_panic(runnable.run(cx)).await;
                shared.ended(
                    id,
                    result.unwrap_or_else(|panic| Err(format!("panicked: {panic}").into())),
                );
            });
            state.running.insert(id, (name, stage, task));
        }
    }

    async fn stop_in_order(&self) -> Option<GraceMissed> {
        let grace = self.0.grace;
        let end_of_grace = task::after(grace);
        let work = &self.0.contexts[Stage::Work as usize];
        tracing::info!(?grace, "stopping");
        work.stop.cancel();
        let mut stopped = self.drain(Stage::Work, end_of_grace).await;
        if !stopped.is_empty() {
            work.interrupt.cancel();
            self.drain(Stage::Work, task::after(LAST_CHANCE)).await;
            let mut syncs = std::mem::take(&mut *work.interrupted_work.lock());
            syncs.sort();
            // Name the interrupted sync, which says more than the name of its runnable.
            stopped.retain(|name| !syncs.iter().any(|(_, runnable)| **runnable == **name));
            stopped.extend(syncs.into_iter().map(|(sync, _)| sync));
        }
        // First, or the elector would answer the closed gate with a new term.
        self.0.contexts[Stage::Lease as usize].stop.cancel();
        // Work that ignored the interruption must not write once the lease is given up.
        work.gate.close();
        self.abort(Stage::Work);

        for stage in &STAGES[1..] {
            self.0.contexts[*stage as usize].stop.cancel();
            let longest = if *stage == Stage::Webhooks {
                Duration::MAX
            } else {
                LONGEST_STAGE
            };
            let deadline = end_of_grace.clamp(task::after(LAST_CHANCE), task::after(longest));
            for name in self.drain(*stage, deadline).await {
                tracing::warn!(runnable = name, "the runnable had no time left to finish");
            }
            self.abort(*stage);
        }
        (!stopped.is_empty() && !grace.is_zero()).then_some(GraceMissed { grace, stopped })
    }

    /// Waits for a stage to end, and returns the names of those that have not by `deadline`.
    async fn drain(&self, stage: Stage, deadline: Instant) -> Vec<String> {
        let remaining = || -> Vec<String> {
            self.0
                .state
                .lock()
                .running
                .values()
                .filter(|(_, own, _)| *own == stage)
                .map(|(name, ..)| name.clone())
                .collect()
        };
        while !remaining().is_empty()
            && tokio::time::timeout_at(deadline, self.0.task_ended.notified())
                .await
                .is_ok()
        {}
        remaining()
    }

    fn abort(&self, stage: Stage) {
        self.0
            .state
            .lock()
            .running
            .retain(|_, (_, own, _)| *own != stage);
    }
}

impl Shared {
    fn ended(&self, id: u64, result: Result<(), BoxError>) {
        let mut state = self.state.lock();
        if let (Some((name, ..)), Err(error)) = (state.running.remove(&id), result) {
            if self.stop_requested.is_cancelled() {
                tracing::error!(
                    runnable = name,
                    error = text::chain(&*error),
                    "a runnable failed during the stop"
                );
            } else {
                state.failure = Some(RunFailure { name, error });
                self.stop_requested.cancel();
            }
        }
        self.task_ended.notify_one();
    }
}

#[cfg(test)]
mod tests;
