//! Decides whether the host as a whole has failed to start. After that, a component's trouble is its own.

use davit_core::task;
use tokio::time::Instant;

use super::{
    Services,
    status::{Board, Progress},
};

/// Fails if no component loads, or if none of those that do has its caches in time.
pub(super) async fn judge(board: &Board, services: &Services) -> Result<(), String> {
    let timeout = services.environment.options.cache_sync_timeout;
    let mut deadline = None;
    loop {
        let (mut failures, mut unsynced, mut loading, mut awaits_kinds) =
            (Vec::new(), Vec::new(), false, false);
        let all = board.progress();
        for (name, progress) in &all {
            match progress {
                Progress::Serving => return Ok(()),
                Progress::Loading => loading = true,
                Progress::Failed(error) => failures.push(format!("{name}: {error}")),
                Progress::Syncing {
                    informers,
                    only_awaits_kinds,
                } => {
                    deadline.get_or_insert_with(|| task::after(timeout));
                    unsynced.extend(informers.iter().cloned());
                    awaits_kinds |= only_awaits_kinds;
                }
            }
        }
        if failures.len() == all.len() {
            return if all.is_empty() {
                Ok(())
            } else {
                Err(format!("none could be loaded: {}", failures.join("; ")))
            };
        }
        let overdue = deadline.is_some_and(|deadline| Instant::now() >= deadline);
        if overdue && !loading {
            // One that only awaits a kind is healthy, and keeps the host up for the others too.
            if awaits_kinds {
                return Ok(());
            }
            unsynced.sort();
            unsynced.dedup();
            let server = services
                .environment
                .cluster
                .as_ref()
                .map(|it| it.config.cluster_url.to_string())
                .unwrap_or_default();
            return Err(format!(
                "informers did not sync within {timeout:?} (--cache-sync-timeout): {}; check that {server} answers and lets the host list them, or allow more time",
                unsynced.join("; ")
            ));
        }
        match deadline.filter(|_| !overdue) {
            Some(deadline) => {
                drop(tokio::time::timeout_at(deadline, services.progress.notified()).await)
            }
            None => services.progress.notified().await,
        }
    }
}
