//! Loads components as a run does, but only as far as their `setup`.

use std::sync::Arc;

use davit_wasm::Guest;

use super::{
    context::{ComponentContext, Services},
    store::RecordStores,
};
use crate::{
    ComponentConfig, Error, environment::Environment, sources::Content, status::StatusRegistry,
};

pub(crate) struct SetupRunner {
    registry: Arc<StatusRegistry>,
    services: Arc<Services>,
}

impl SetupRunner {
    pub(crate) fn new(environment: Arc<Environment>) -> Result<Self, Error> {
        Ok(Self {
            registry: StatusRegistry::new(environment.clone()),
            services: Services::new(environment, RecordStores::default(), None)?,
        })
    }

    pub(crate) async fn set_up(
        &self,
        config: &ComponentConfig,
        content: Content,
    ) -> Result<Guest, String> {
        let state = self.registry.add(config);
        let state = state.map_err(|error| error.to_string())?;
        let context = ComponentContext::new(&config.name, state, self.services.clone());
        let settings = Arc::new(context.guest_settings(config));
        let code = self.services.engine.load(content.wasm, &content.digest);
        let guest = async { Guest::set_up(code.await?, settings).await }.await;
        let guest = guest.map_err(|error| format!("{}: {error}", config.source))?;
        guest.check_instances(config.workers)?;
        Ok(guest)
    }
}
