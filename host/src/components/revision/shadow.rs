//! Builds a revision's controllers a second time, with their writes captured.

use std::sync::Arc;

use davit_core::{controller::Controller, guest::limits::Quota, metrics::Metrics};

use super::{Revision, build::ControllerBuilder};
use crate::{
    components::context::Services,
    recording::Recorder,
    shadow::{
        imports::{CapturingImports, Forbidden},
        run::ShadowController,
    },
};

impl Revision {
    /// They share the caches of the live controllers, and nothing else: no instance, rate limit,
    /// queue or metric.
    pub(in crate::components) fn shadow_controllers(
        &self,
        services: &Services,
        forbidden: Forbidden,
        recorder: Option<Arc<Recorder>>,
    ) -> Result<Vec<ShadowController>, String> {
        let (component, metrics) = (&self.config.name, Metrics::default());
        let quota = Quota::new(component, self.guest.quota().limits().clone(), &metrics);
        let guest = self.guest.with_own_share("shadow", quota.clone());
        let builder = ControllerBuilder {
            guest: &guest,
            config: &self.config,
            services,
            grants: &self.grants,
            caches: &Default::default(),
            recorder,
        };
        let needs_cluster = guest.declaration().needs_cluster();
        let client = needs_cluster
            .then(|| services.shadow_client())
            .transpose()?;
        let mut controllers = Vec::new();
        for (declared, live) in guest
            .declaration()
            .controllers
            .iter()
            .zip(&self.controllers)
        {
            let (keys, history) = (live.keys.clone(), self.history.of(&declared.name));
            let caches = keys.caches.clone();
            let imports = builder
                .cluster_imports(client.clone(), &caches)
                .only_dry_runs();
            let imports = CapturingImports::new(imports, &caches, forbidden, quota.clone());
            let imports = builder.within_grants(imports, &declared.watches, &metrics);
            let spec = builder.spec(declared, &caches, imports, |syncer| syncer)?;
            let controller =
                Controller::new(&format!("{component}/{}", declared.name), spec, &metrics);
            controllers.push(ShadowController {
                name: declared.name.clone(),
                controller: controller.map_err(|error| error.to_string())?,
                workers: builder.workers(declared),
                caches,
                known_keys: Vec::new(),
                is_failing: Box::new(move |key| {
                    history.lock().is_failing(keys.presence(key).id_of(key))
                }),
            });
        }
        Ok(controllers)
    }
}
