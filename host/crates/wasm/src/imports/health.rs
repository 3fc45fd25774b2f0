//! `davit:controller/health`.

use std::time::Duration;

use davit_core::guest::imports::Call;

use super::GuestResult;
use crate::{bindings::wit::health::Host, instance::State};

impl Host for State {
    fn report(
        &mut self,
        check: String,
        failure: Option<String>,
        lifetime_ms: Option<u64>,
    ) -> GuestResult<()> {
        Ok(self.invocation.call(Call::ReportHealth {
            check,
            failure,
            lifetime: lifetime_ms.map(Duration::from_millis),
        })?)
    }
}
