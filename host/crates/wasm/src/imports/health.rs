//! `davit:controller/health`.

use std::time::Duration;

use super::Answer;
use crate::{bindings::wit::health::Host, instance::State};

impl Host for State {
    fn report(&mut self, check: String, failure: Option<String>, lifetime_ms: Option<u64>) -> Answer<()> {
        // A candidate's `setup` must not touch the checks of the revision that is serving.
        self.scope.effects()?;
        Ok(self.settings.reports.report(&check, failure.as_deref(), lifetime_ms.map(Duration::from_millis))?)
    }
}
