//! Decides when a registered webhook that this replica lacks stops being excused.
//!
//! Replicas get a new configuration at different times, so for a while one may lack a webhook that
//! is being added or removed. After that, the webhook's failure policy must decide.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;

/// How long the kubelet may take to update a mounted ConfigMap.
const GRACE: Duration = Duration::from_secs(120);

/// For one webhook configuration.
#[derive(Default)]
pub(super) struct MissingWebhooks {
    /// The paths that were registered before this replica started, and that it has never served.
    older: Option<BTreeSet<String>>,
    excused_until: BTreeMap<String, Instant>,
}

impl MissingWebhooks {
    /// `registered` says for each path whether this replica has its webhook, or `None` while the
    /// component loads. Returns the paths that are missing without an excuse.
    pub(super) fn overdue(
        &mut self,
        registered: &BTreeMap<String, Option<bool>>,
        now: Instant,
    ) -> Vec<String> {
        let older = self
            .older
            .get_or_insert_with(|| registered.keys().cloned().collect());
        older.retain(|path| registered.get(path).is_some_and(|has| *has != Some(true)));
        let missing = registered.iter().filter(|(_, has)| **has == Some(false));
        let until = |path: &String| match self.excused_until.get(path) {
            Some(until) => *until,
            None if older.contains(path) => now,
            None => now + GRACE,
        };
        self.excused_until = missing
            .map(|(path, _)| (path.clone(), until(path)))
            .collect();
        let overdue = self
            .excused_until
            .iter()
            .filter(|(_, until)| **until <= now);
        overdue.map(|(path, _)| path.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_webhook_that_comes_or_goes_while_the_replica_runs_is_excused_and_not_for_long() {
        let (mut missing, start) = (MissingWebhooks::default(), Instant::now());
        let mut overdue = |registered: &[(&str, Option<bool>)], time| {
            let registered = registered
                .iter()
                .map(|(path, has)| (path.to_string(), *has));
            missing.overdue(&registered.collect(), start + time)
        };
        assert!(overdue(&[("never", None), ("removed", Some(true))], Duration::ZERO).is_empty());
        let all = ["added", "never", "removed"].map(|path| (path, Some(false)));
        assert_eq!(overdue(&all, GRACE), ["never"]);
        assert_eq!(overdue(&all, 2 * GRACE), ["added", "never", "removed"]);
        assert!(overdue(&[("added", Some(true))], 3 * GRACE).is_empty());
    }
}
