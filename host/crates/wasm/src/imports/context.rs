//! `davit:controller/context`.

use tokio::time::Instant;
use wasmtime::component::Resource;

use super::Answer;
use crate::{
    bindings::wit::context::{Call, Host, HostCall},
    instance::State,
};

impl Host for State {}

impl HostCall for State {
    fn component(&mut self, _: Resource<Call>) -> String {
        self.settings.component.clone()
    }

    fn controller(&mut self, _: Resource<Call>) -> String {
        self.scope.controller.as_deref().unwrap_or_default().into()
    }

    fn revision(&mut self, _: Resource<Call>) -> String {
        self.revision.clone()
    }

    fn config(&mut self, _: Resource<Call>) -> Vec<u8> {
        self.settings.config.to_vec()
    }

    async fn secret(&mut self, _: Resource<Call>, name: String) -> Answer<Vec<u8>> {
        Ok(self.scope.effects()?.secret(&name).await?)
    }

    fn host_namespace(&mut self, _: Resource<Call>) -> String {
        self.settings.host_namespace.clone()
    }

    fn cause(&mut self, _: Resource<Call>) -> String {
        self.scope
            .sync
            .as_ref()
            .map_or("", |sync| sync.cause())
            .into()
    }

    fn time_left_ms(&mut self, _: Resource<Call>) -> u64 {
        self.deadline
            .saturating_duration_since(Instant::now())
            .as_millis()
            .try_into()
            .unwrap_or(u64::MAX)
    }

    fn should_stop(&mut self, _: Resource<Call>) -> bool {
        self.scope
            .sync
            .as_ref()
            .is_some_and(|sync| sync.should_stop())
    }

    fn drop(&mut self, _: Resource<Call>) -> wasmtime::Result<()> {
        Ok(())
    }
}
