//! `davit:controller/watchdog`.

use davit_core::guest::imports::{AsyncCall, Call};

use super::GuestResult;
use crate::{bindings::wit::watchdog::Host, instance::State};

impl Host for State {
    async fn guard(&mut self, namespace: String, owner: String, work: String) -> GuestResult<()> {
        let call = AsyncCall::Guard {
            namespace,
            owner,
            work,
        };
        Ok(self.invocation.call_async(call).await?)
    }

    fn release(&mut self, namespace: String, work: String) -> wasmtime::Result<()> {
        Ok(self
            .invocation
            .call(Call::ReleaseGuard { namespace, work })?)
    }
}
