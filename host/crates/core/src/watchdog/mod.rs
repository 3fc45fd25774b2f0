//! Watchdogs: checks that must keep passing for work in a namespace to go on.
//!
//! Each watchdog is one task, which calls the factory and then runs every check, so checks are
//! serial and no caller's cancellation cuts one short. Adding a user, removing a user, publishing a
//! result and expiring are each one step under one lock, which is never held across a call.

mod state;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Notify, oneshot},
};

use self::state::{Id, NextStep, State};
use crate::{
    BoxError,
    gate::{Interruption, Permit},
    task,
    text::{chain, quoted, truncate},
};

const MAX_WATCHDOGS: usize = 4096;
const MAX_NAME_BYTES: usize = 253;
const MAX_CAUSE_BYTES: usize = 1024;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

/// A condition for work.
#[async_trait]
pub trait Checker: Send + Sync {
    /// Whether work may go on. An error or a panic stops it, as `false` does.
    async fn check(&self) -> Result<bool, BoxError>;
}

/// Makes the checker of a namespace.
#[async_trait]
pub trait CheckerFactory: Send + Sync {
    /// `None` means that the namespace needs none. Neither `None` nor an error is cached.
    async fn checker(
        &self,
        namespace: &str,
        owner: &str,
    ) -> Result<Option<Arc<dyn Checker>>, BoxError>;
}

/// The timings of watchdogs.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct WatchdogOptions {
    /// How long a result is reused, and so the pause between checks while work is guarded.
    /// 30 s by default; less than 10 ms counts as 10 ms.
    pub interval: Duration,
    /// The deadline of one check, and of one call to the factory. 2 min by default.
    pub timeout: Duration,
    /// How long a watchdog is kept after its last use. 10 min by default.
    pub idle_timeout: Duration,
}

impl Default for WatchdogOptions {
    fn default() -> Self {
        Self {
            interval: Duration::from_secs(30),
            timeout: Duration::from_secs(120),
            idle_timeout: Duration::from_secs(600),
        }
    }
}

/// Why work is refused.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum WatchdogError {
    /// The check answered `false`.
    #[error("the watchdog of namespace {namespace:?} does not allow work: its check is false")]
    #[non_exhaustive]
    CheckFalse {
        /// The watchdog's namespace.
        namespace: String,
    },
    /// The check failed, panicked or ran past its deadline.
    #[error(
        "the watchdog of namespace {namespace:?} does not allow work: its check failed: {cause}"
    )]
    #[non_exhaustive]
    CheckFailed {
        /// The watchdog's namespace.
        namespace: String,
        /// What went wrong.
        cause: String,
    },
    /// The factory failed, panicked or ran past its deadline.
    #[error("cannot make the watchdog of namespace {namespace:?}: {cause}")]
    #[non_exhaustive]
    FactoryFailed {
        /// The watchdog's namespace.
        namespace: String,
        /// What went wrong.
        cause: String,
    },
    /// The namespace's watchdog is guarding work for another owner, so its check does not apply.
    #[error(
        "the watchdog of namespace {namespace:?} is in use for the owner {owner:?}; name one \
         owner a namespace"
    )]
    #[non_exhaustive]
    OtherOwner {
        /// The watchdog's namespace.
        namespace: String,
        /// The owner that it was made for.
        owner: String,
    },
    /// The name of the namespace or the owner is too long.
    #[error("the name {0} is longer than {MAX_NAME_BYTES} bytes")]
    NameTooLong(String),
    /// There is no room for another watchdog.
    #[error("{MAX_WATCHDOGS} watchdogs are in use; guard fewer namespaces at once")]
    TooMany,
    /// The permit ended before a check had finished.
    #[error(transparent)]
    Interrupted(Interruption),
    /// [`Watchdogs::shut_down`] was called.
    #[error("the watchdogs are shut down")]
    ShutDown,
}

type CheckResult = Result<(), WatchdogError>;

/// One watchdog for each namespace, made on demand. Clones share them, and dropping the last shuts
/// down.
#[derive(Clone)]
pub struct Watchdogs(Arc<ShutDownOnDrop>);

struct ShutDownOnDrop(Arc<Shared>);

impl Drop for ShutDownOnDrop {
    fn drop(&mut self) {
        self.0.state.lock().shut_down();
    }
}

struct Shared {
    factory: Arc<dyn CheckerFactory>,
    interval: Duration,
    timeout: Duration,
    runtime: Option<Handle>,
    state: Mutex<State>,
}

impl Watchdogs {
    /// Watchdogs whose checkers come from `factory`. Checks run on the runtime that is current
    /// here or, if there is none, on that of their first user.
    pub fn new(factory: Arc<dyn CheckerFactory>, options: WatchdogOptions) -> Self {
        let interval = options.interval.max(SHORTEST_INTERVAL);
        let state = Mutex::new(State::new(interval, options.idle_timeout));
        let shared = Shared {
            factory,
            interval,
            timeout: options.timeout,
            runtime: Handle::try_current().ok(),
            state,
        };
        Self(Arc::new(ShutDownOnDrop(Arc::new(shared))))
    }

    /// Refuses the work, or guards `permit` until the [`Guard`] is dropped: a false or failed check
    /// revokes it with [`Interruption::Watchdog`]. A refusal leaves the permit as it is.
    ///
    /// `key` names the work in logs and need not be unique. Within a sync, prefer
    /// [`SyncContext::guard`](crate::controller::SyncContext::guard).
    pub async fn guard(
        &self,
        namespace: &str,
        owner: &str,
        key: &str,
        permit: &Permit,
    ) -> Result<Guard, WatchdogError> {
        if let Some(name) = [namespace, owner]
            .into_iter()
            .find(|name| name.len() > MAX_NAME_BYTES)
        {
            return Err(WatchdogError::NameTooLong(quoted(name)));
        }
        let shared = &self.0.0;
        let start = |id, wake| {
            let runtime = shared.runtime.clone().unwrap_or_else(Handle::current);
            task::spawn_on(
                &runtime,
                shared.clone().keep_watch(id, owner.to_owned(), wake),
            )
        };
        let (reply, result) = oneshot::channel();
        let user = state::User::new(truncate(key, MAX_CAUSE_BYTES), permit.clone(), reply);
        let (watchdog, user) = shared.state.lock().join(namespace, owner, user, start)?;
        let guard = Guard {
            shared: shared.clone(),
            watchdog,
            user,
        };
        tokio::select! {
            biased;
            result = result => result.unwrap_or(Err(WatchdogError::ShutDown)).map(|()| guard),
            cause = permit.ended() => Err(WatchdogError::Interrupted(cause)),
        }
    }

    pub(crate) fn interval(&self) -> Duration {
        self.0.0.interval
    }

    /// Refuses all new and waiting work. A watchdog keeps checking until its last [`Guard`] is
    /// dropped.
    pub fn shut_down(&self) {
        self.0.0.state.lock().shut_down();
    }
}

impl Shared {
    async fn keep_watch(self: Arc<Self>, id: Id, owner: String, wake: Arc<Notify>) {
        let namespace = || id.namespace.to_string();
        let checker = match self
            .call(async { self.factory.checker(&id.namespace, &owner).await })
            .await
        {
            Ok(Some(checker)) => checker,
            Ok(None) => return self.state.lock().remove_without_checker(&id, &Ok(())),
            Err(cause) => {
                let failure = WatchdogError::FactoryFailed {
                    namespace: namespace(),
                    cause,
                };
                return self.state.lock().remove_without_checker(&id, &Err(failure));
            }
        };
        loop {
            let step = self.state.lock().next_step(&id);
            match step {
                NextStep::Check => {
                    let result = match self.call(async { checker.check().await }).await {
                        Ok(true) => Ok(()),
                        Ok(false) => Err(WatchdogError::CheckFalse {
                            namespace: namespace(),
                        }),
                        Err(cause) => Err(WatchdogError::CheckFailed {
                            namespace: namespace(),
                            cause,
                        }),
                    };
                    self.state.lock().publish_result(&id, result);
                }
                NextStep::Sleep(until) => {
                    drop(tokio::time::timeout_at(until, wake.notified()).await)
                }
                NextStep::End => return,
            }
        }
    }

    /// Runs the embedder's code within the deadline.
    async fn call<T>(&self, code: impl Future<Output = Result<T, BoxError>>) -> Result<T, String> {
        let cause =
            match tokio::time::timeout_at(task::after(self.timeout), task::catch_panic(code)).await
            {
                Ok(Ok(Ok(value))) => return Ok(value),
                Ok(Ok(Err(error))) => chain(&*error),
                Ok(Err(panic)) => format!("it panicked: {panic}"),
                Err(_) => format!("no answer within {:?}", self.timeout),
            };
        Err(truncate(&cause, MAX_CAUSE_BYTES).to_owned())
    }
}

/// Keeps one piece of work guarded. Dropping it leaves the permit as it is.
#[must_use = "the work is guarded only until this is dropped"]
pub struct Guard {
    shared: Arc<Shared>,
    watchdog: Id,
    user: u64,
}

impl std::fmt::Debug for Guard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Guard")
            .field("namespace", &self.watchdog.namespace)
            .finish_non_exhaustive()
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.shared.state.lock().leave(&self.watchdog, self.user);
    }
}
