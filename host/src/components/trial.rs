//! Loads components as a run does, but only as far as their `setup`.

use std::sync::Arc;

use davit_wasm::Guest;

use super::{Services, candidate::Workshop, status::Board};
use crate::{ComponentConfig, Error, environment::Environment, sources::Content};

pub(crate) struct Trial {
    board: Arc<Board>,
    services: Arc<Services>,
}

impl Trial {
    pub(crate) fn new(environment: Arc<Environment>) -> Result<Self, Error> {
        Ok(Self {
            board: Board::new(environment.clone()),
            services: Services::new(environment)?,
        })
    }

    pub(crate) async fn set_up(
        &self,
        config: &ComponentConfig,
        content: Content,
    ) -> Result<Guest, String> {
        let standing = self
            .board
            .enter(config)
            .map_err(|error| error.to_string())?;
        let settings =
            Workshop::new(&config.name, standing, self.services.clone()).settings(config);
        let code = self
            .services
            .engine
            .load(content.wasm, &content.digest)
            .await;
        let guest = async { Guest::set_up(code?, Arc::new(settings)).await };
        let guest = guest
            .await
            .map_err(|error| format!("{}: {error}", config.source))?;
        guest.check_instances(config.workers)?;
        Ok(guest)
    }
}
