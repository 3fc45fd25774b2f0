//! `davit:controller/watchdog`.

use davit_core::{
    Key,
    guest::imports::ApiError,
    guest::limits::Limit,
    watchdog::{Guard, WatchdogError},
};

use super::Answer;
use crate::{bindings::wit::watchdog::Host, instance::State};

/// The guards of the sync in progress, by namespace and key.
pub(crate) type Guards = Vec<(Key, Guard)>;

impl Host for State {
    async fn guard(&mut self, namespace: String, owner: String, key: String) -> Answer<()> {
        let sync = self.scope.sync()?;
        let watchdogs = self
            .scope
            .watchdogs
            .as_ref()
            .ok_or_else(|| ApiError::invalid("the controller declares no `watchdog`"))?;
        let name = Key::new(&namespace, davit_core::text::truncate(&key, 1024));
        self.settings
            .quota
            .allow_another(Limit::Guards, self.guards.len())?;
        let guard = sync
            .guard(watchdogs, &namespace, &owner, name.name())
            .await
            .map_err(|error| match error {
                WatchdogError::Interrupted(cause) => cause.into(),
                WatchdogError::NameTooLong(_) => ApiError::invalid(error.to_string()),
                _ => ApiError::host(ApiError::WATCHDOG_REFUSED, error.to_string()),
            })?;
        self.guards.push((name, guard));
        Ok(())
    }

    fn release(&mut self, namespace: String, key: String) {
        self.guards.retain(|(name, _)| {
            name.namespace() != namespace || name.name() != davit_core::text::truncate(&key, 1024)
        });
    }
}
