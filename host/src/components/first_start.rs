//! Decides whether the host as a whole has failed to start. Once one component serves, the others
//! fail alone.

use davit_core::task;
use tokio::time::Instant;

use super::context::Services;
use crate::status::{StartProgress, StatusRegistry};

/// Waits until a component serves. Fails if none loads, or if none gets its caches in time.
pub(super) async fn wait(registry: &StatusRegistry, services: &Services) -> Result<(), String> {
    let timeout = services.environment.options.cache_sync_timeout;
    let mut deadline = None;
    loop {
        let (mut failures, mut unsynced, mut loading, mut awaits_kinds) =
            (Vec::new(), Vec::new(), false, false);
        let all = registry.start_progress();
        for (name, progress) in &all {
            match progress {
                StartProgress::Serving => return Ok(()),
                // Exiting would not help, and an approval can come at any time.
                StartProgress::Loading | StartProgress::AwaitsApproval => loading = true,
                StartProgress::Failed(error) => failures.push(format!("{name}: {error}")),
                StartProgress::Syncing {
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
            // A component that only waits for a kind is healthy, so the host stays up.
            if awaits_kinds {
                return Ok(());
            }
            unsynced.sort();
            unsynced.dedup();
            let server = services
                .environment
                .cluster
                .as_ref()
                .map(|cluster| cluster.config.cluster_url.to_string())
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
