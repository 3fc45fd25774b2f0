//! Builds a revision's webhooks: to serve, or to be shown the existing objects in a shadow run.

use std::sync::Arc;

use davit_cluster::Client;
use davit_core::{
    cache::Cache,
    guest::{declaration::WatchDeclaration, imports::Imports, limits::Quota},
    metrics::Metrics,
};
use davit_wasm::GuestController;

use super::{Revision, build::ControllerBuilder};
use crate::{
    components::{
        context::Services,
        observer::{SyncHistory, SyncObserver},
    },
    shadow::{
        imports::{CapturingImports, Forbidden},
        objects::ObjectRun,
        secret_reads::SecretReads,
    },
    webhooks::set::{AdmissionWebhook, Conversion, Versions, WebhookSet, Webhooks},
};

impl ControllerBuilder<'_> {
    pub(super) fn live_webhooks(
        &self,
        history: &Arc<SyncHistory>,
        observer: &Arc<SyncObserver>,
    ) -> Result<Webhooks, String> {
        let metrics = &self.services.environment.metrics;
        let mut set = if self.guest.declaration().has_webhooks() {
            // With a rate limit of its own, a webhook's call does not wait behind those of syncs.
            let quota = Quota::new(
                &self.config.name,
                self.guest.quota().limits().clone(),
                metrics,
            );
            let guest = &self.guest.with_own_share("webhooks", quota);
            let builder = ControllerBuilder {
                guest,
                recorder: None,
                ..*self
            };
            builder.webhooks(
                Some(self.services.webhook_client()?),
                metrics,
                |imports, _| imports,
            )?
        } else {
            self.webhooks(None, metrics, |imports, _| imports)?
        };
        let (history, observer) = (history.clone(), observer.clone());
        set.on_failure = Some(Box::new(move |failed| {
            observer.note_failed_request(&history, failed)
        }));
        Ok(set.into())
    }

    /// `wrap` adds layers between the grants and the cluster.
    fn webhooks(
        &self,
        client: Option<Client>,
        metrics: &Metrics,
        wrap: impl Fn(Arc<dyn Imports>, &[Cache]) -> Arc<dyn Imports>,
    ) -> Result<WebhookSet, String> {
        let (declaration, component) = (self.guest.declaration(), &self.config.name);
        let code = |name: &str, watches: &[WatchDeclaration]| {
            let caches = self.caches(name, watches)?;
            let imports = wrap(
                Arc::new(self.cluster_imports(client.clone(), &caches)),
                &caches,
            );
            Ok::<_, String>((
                GuestController::new(
                    self.guest,
                    name,
                    self.within_grants(imports, watches, metrics),
                ),
                caches,
            ))
        };
        let admission = declaration.webhooks.iter().map(|declared| {
            let (code, caches) = code(&declared.name, &declared.watches)?;
            Ok(AdmissionWebhook::new(
                component,
                declared.clone(),
                Arc::new(code.admitter()),
                caches,
                metrics,
            ))
        });
        let conversions = declaration.conversions.iter().map(|declared| {
            let (code, _) = code(&declared.name(), &[])?;
            Ok(Conversion::new(
                component,
                declared.clone(),
                Arc::new(code.converter()),
                metrics,
            ))
        });
        let mut watched = Versions::new();
        for kind in declaration.watches().map(|watch| &watch.resource) {
            watched
                .entry(kind.to_string())
                .or_default()
                .insert(kind.version.clone());
        }
        Ok(WebhookSet {
            component: component.clone(),
            admission: admission.collect::<Result<_, String>>()?,
            conversions: conversions.collect::<Result<_, String>>()?,
            crds: declaration.crds.clone(),
            watched,
            grants: self.config.webhook_grants(),
            own_objects: self.services.environment.own_objects.clone(),
            quota: Some(self.guest.quota().clone()),
            on_failure: None,
        })
    }
}

impl Revision {
    /// A run that shows this revision's webhooks the existing objects, if it has any webhooks.
    pub(in crate::components) fn object_run(
        &self,
        serving: Option<&Self>,
        services: &Services,
    ) -> Result<Option<ObjectRun>, String> {
        if self.webhooks.is_empty() {
            return Ok(None);
        }
        let (client, secrets) = (services.shadow_client()?, SecretReads::default());
        let copy = |revision: &Self| {
            let (metrics, limits) = (Metrics::default(), revision.guest.quota().limits().clone());
            let quota = Quota::new(&revision.config.name, limits, &metrics);
            let builder = ControllerBuilder {
                guest: &revision.guest.with_own_share("shadow", quota.clone()),
                config: &revision.config,
                grants: &revision.grants,
                caches: &Default::default(),
                recorder: None,
                services,
            };
            builder.webhooks(Some(client.clone()), &metrics, |imports, caches| {
                let imports = secrets.noted_from(imports, caches);
                Arc::new(CapturingImports::new(
                    imports,
                    caches,
                    Forbidden::Fails,
                    quota.clone(),
                ))
            })
        };
        let (candidate, serving) = (copy(self)?, serving.map(copy).transpose()?);
        Ok(Some(ObjectRun {
            candidate,
            serving,
            client,
            secrets,
        }))
    }
}
