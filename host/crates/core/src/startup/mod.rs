//! Starting informers before the controllers that read them.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;

use crate::{
    cache::{Cache, Informer, Started},
    controller::{Controller, ControllerError},
    supervisor::RunContext,
    task,
};

/// Why caches did not sync.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum PrepareError {
    /// The time ran out.
    #[error("informers did not sync within {timeout:?}: {}", unsynced.join("; "))]
    #[non_exhaustive]
    Unsynced {
        /// How long they were given.
        timeout: Duration,
        /// Their names in sorted order, each with its problem if it has one.
        unsynced: Vec<String>,
    },
    /// A stop came first. This is no failure.
    #[error("stopped before the informers had synced")]
    Stopped,
}

/// The informers of `caches` that cannot answer yet, sorted, each with its problem if it has one.
#[doc(hidden)]
pub fn unsynced<'a>(caches: impl IntoIterator<Item = &'a Cache>) -> Vec<String> {
    let mut names = Vec::new();
    for cache in caches {
        for informer in cache.informers() {
            let state = informer.store().state();
            if !cache.accepts(&state) {
                let problem = state
                    .problem
                    .map(|problem| format!(": {problem}"))
                    .unwrap_or_default();
                names.push(format!("{}{problem}", informer.target()));
            }
        }
    }
    names.sort();
    names.dedup();
    names
}

fn unbuilt_indexes(caches: &[Cache]) -> Vec<String> {
    let mut names = std::collections::BTreeSet::new();
    for cache in caches {
        let behind = cache.indexes().iter().filter(|index| !index.is_caught_up());
        names.extend(behind.map(|index| format!("the index {} of {}", index.name(), cache.name())));
    }
    names.into_iter().collect()
}

pub(crate) async fn wait_for_caches(
    caches: &[Cache],
    timeout: Duration,
    cx: &RunContext,
) -> Result<(), PrepareError> {
    tokio::select! {
        biased;
        () = cx.stopping() => Err(PrepareError::Stopped),
        _ = join_all(caches.iter().map(Cache::synced)) => Ok(()),
        () = tokio::time::sleep_until(task::after(timeout)) => {
            let mut unsynced = unsynced(caches);
            if unsynced.is_empty() {
                unsynced = unbuilt_indexes(caches);
            }
            Err(PrepareError::Unsynced { timeout, unsynced })
        }
    }
}

/// Starts the informers of `controllers` and those in `extra`, all together, and waits for them.
/// On failure, those that nobody else keeps running are stopped again.
pub async fn prepare(
    controllers: Vec<Controller>,
    extra: &[Arc<Informer>],
    timeout: Duration,
    cx: &RunContext,
) -> Result<Runner, PrepareError> {
    let mut awaited: Vec<Cache> = extra.iter().cloned().map(Cache::from).collect();
    let mut runner = Runner {
        controllers: Vec::new(),
        _extra: extra.iter().map(|informer| informer.start()).collect(),
    };
    for controller in controllers {
        let spec = controller.spec();
        runner
            .controllers
            .push((controller, spec.start_informers()));
        awaited.extend(spec.awaited_caches());
    }
    wait_for_caches(&awaited, timeout, cx).await?;
    Ok(runner)
}

/// Controllers with warm caches. Dropping it stops the informers.
#[must_use]
pub struct Runner {
    controllers: Vec<(Controller, Vec<Started>)>,
    _extra: Vec<Started>,
}

impl Runner {
    /// Runs the controllers until `cx` stops or one of them fails, and returns when all have ended.
    /// A caller can therefore release a lease afterwards, knowing that no sync is running.
    pub async fn run(self, cx: RunContext) -> Result<(), ControllerError> {
        let (cx, stop) = cx.child();
        let runs = self.controllers.into_iter().map(|(controller, informers)| {
            let (cx, stop) = (cx.clone(), &stop);
            async move {
                controller
                    .run_prepared(cx, informers)
                    .await
                    .inspect_err(|_| stop.cancel())
            }
        });
        join_all(runs)
            .await
            .into_iter()
            .collect::<Result<(), _>>()?;
        cx.stopping().await;
        Ok(())
    }
}

#[cfg(test)]
mod tests;
