//! `davit:controller/context`.

use bytes::Bytes;
use davit_core::guest::{
    imports::{AsyncCall, Call},
    limits::Limit,
};
use wasmtime::component::Resource;

use super::GuestResult;
use crate::{
    bindings::wit::context::{self, Host, HostCall},
    instance::State,
};

type Handle = Resource<context::Call>;

impl Host for State {}

impl HostCall for State {
    fn component(&mut self, _: Handle) -> wasmtime::Result<String> {
        Ok(self.invocation.call(Call::Component)?)
    }

    fn controller(&mut self, _: Handle) -> wasmtime::Result<String> {
        Ok(self.invocation.call(Call::Controller)?)
    }

    fn revision(&mut self, _: Handle) -> wasmtime::Result<String> {
        Ok(self.invocation.call(Call::Revision)?)
    }

    fn config(&mut self, _: Handle) -> wasmtime::Result<Vec<u8>> {
        Ok(self.invocation.call::<Bytes>(Call::Config)?.into())
    }

    async fn secret(&mut self, _: Handle, name: String) -> GuestResult<Vec<u8>> {
        let content: Bytes = self.invocation.call_async(AsyncCall::Secret(name)).await?;
        Ok(content.into())
    }

    fn host_namespace(&mut self, _: Handle) -> wasmtime::Result<String> {
        Ok(self.invocation.call(Call::HostNamespace)?)
    }

    fn cause(&mut self, _: Handle) -> wasmtime::Result<String> {
        Ok(self.invocation.call(Call::Cause)?)
    }

    fn time_left_ms(&mut self, _: Handle) -> wasmtime::Result<u64> {
        Ok(self.invocation.call(Call::TimeLeft)?)
    }

    fn should_stop(&mut self, _: Handle) -> wasmtime::Result<bool> {
        Ok(self.invocation.call(Call::ShouldStop)?)
    }

    fn memory_limit(&mut self, _: Handle) -> u64 {
        self.quota.limits().get(Limit::Memory)
    }

    fn drop(&mut self, _: Handle) -> wasmtime::Result<()> {
        Ok(())
    }
}
