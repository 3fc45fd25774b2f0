//! `davit:controller/health`.

use std::time::Duration;

use davit_core::text::truncate;

use super::Answer;
use crate::{bindings::wit::health::Host, instance::State};

impl Host for State {
    fn report(
        &mut self,
        check: String,
        failure: Option<String>,
        lifetime_ms: Option<u64>,
    ) -> Answer<()> {
        // A candidate's `setup` must not touch the checks of the revision that is serving.
        self.scope.effects()?;
        let failure = failure.as_deref().map(|text| truncate(text, 1024));
        if self
            .settings
            .reports
            .report(&check, failure, lifetime_ms.map(Duration::from_millis))?
            && self
                .settings
                .quota
                .allows_log_line(check.len() + failure.map_or(0, str::len))
        {
            let verdict = if failure.is_some() { "fails" } else { "passes" };
            tracing::info!(check, failure, "a health check now {verdict}");
        }
        Ok(())
    }
}
