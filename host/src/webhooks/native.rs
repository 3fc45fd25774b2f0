//! An embedder's webhooks. They share the listener, the certificate and the registrations with
//! those of components.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use davit_core::{
    BoxError,
    guest::{
        declaration::{ConversionDeclaration, WebhookDeclaration},
        grants::WebhookGrants,
    },
    task, text,
    webhook::{AdmissionRequest, Admitter, Converter, Verdict, WebhookError},
};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::{
    routes::{Revisions, RouteSettings},
    set::{AdmissionWebhook, Conversion, WebhookSet},
};
use crate::{Error, environment::Environment};

/// Stands for the component in paths. No component's name starts with `_`.
const COMPONENT: &str = "_native";

#[derive(Clone, Default)]
pub(crate) struct NativeWebhooks {
    pub(crate) admission: Vec<(WebhookDeclaration, Arc<dyn Admitter>)>,
    pub(crate) conversions: Vec<(ConversionDeclaration, Arc<dyn Converter>)>,
}

/// A closure, as an [`Admitter`] or a [`Converter`].
pub(crate) struct Native<F>(pub(crate) F);

async fn run<T>(
    deadline: Instant,
    work: impl Future<Output = Result<T, BoxError>>,
) -> Result<T, WebhookError> {
    let ended = timeout_at(deadline, task::catch_panic(work))
        .await
        .map_err(|_| WebhookError::TimedOut)?;
    ended
        .map_err(WebhookError::Crashed)?
        .map_err(|error| WebhookError::Failed(text::chain(&*error)))
}

#[async_trait]
impl<F, R> Admitter for Native<F>
where
    F: Fn(AdmissionRequest) -> R + Send + Sync,
    R: Future<Output = Result<Verdict, BoxError>> + Send,
{
    async fn admit(
        &self,
        request: &AdmissionRequest,
        deadline: Instant,
    ) -> Result<Verdict, WebhookError> {
        run(deadline, async { self.0(request.clone()).await }).await
    }
}

#[async_trait]
impl<F> Converter for Native<F>
where
    F: Fn(Value, &str) -> Result<Value, BoxError> + Send + Sync,
{
    async fn convert(
        &self,
        object: Bytes,
        api_version: &str,
        deadline: Instant,
    ) -> Result<Vec<u8>, WebhookError> {
        run(deadline, async {
            Ok(serde_json::to_vec(&self.0(
                serde_json::from_slice(&object)?,
                api_version,
            )?)?)
        })
        .await
    }
}

impl NativeWebhooks {
    pub(crate) fn install(self, environment: &Environment) -> Result<(), Error> {
        if self.admission.is_empty() && self.conversions.is_empty() {
            return Ok(());
        }
        self.validate(environment).map_err(Error::Options)?;
        let (metrics, grants) = (&environment.metrics, WebhookGrants::new(&[], None));
        let admission = self.admission.into_iter().map(|(declaration, admitter)| {
            AdmissionWebhook::new(COMPONENT, declaration, admitter, Vec::new(), metrics)
        });
        let conversions = self
            .conversions
            .into_iter()
            .map(|(declaration, converter)| {
                Conversion::new(COMPONENT, declaration, converter, metrics)
            });
        let webhooks = WebhookSet {
            component: COMPONENT.into(),
            admission: admission.collect(),
            conversions: conversions.collect(),
            crds: Vec::new(),
            watched: Default::default(),
            grants: grants.clone(),
            own_objects: environment.own_objects.clone(),
            quota: None,
            on_failure: Some(Box::new(drop)),
        };
        let route = environment.routes.new_route(RouteSettings {
            grants,
            applies_crds: false,
            is_tenants: false,
        });
        route.set_revisions(Revisions {
            serving: Some(webhooks.into()),
            is_good: true,
            ..Revisions::default()
        });
        environment.routes.add(COMPONENT, route);
        Ok(())
    }

    fn validate(&self, environment: &Environment) -> Result<(), String> {
        if environment.options.webhooks.is_none() {
            return Err("a webhook needs the webhook server; set `Options::webhooks`".into());
        }
        let admission = self
            .admission
            .iter()
            .map(|(webhook, _)| (webhook.name.clone(), webhook.validate()));
        let conversions = self
            .conversions
            .iter()
            .map(|(conversion, _)| (conversion.name(), conversion.validate()));
        let mut names = std::collections::HashSet::new();
        for (name, verdict) in admission.chain(conversions) {
            let webhook = format!("the webhook {}", text::quoted(&name));
            verdict.map_err(|error| {
                format!(
                    "{webhook} is invalid at `{}`: {}",
                    error.path, error.problem
                )
            })?;
            if !names.insert(name) {
                return Err(format!("{webhook} is added twice"));
            }
        }
        match self
            .admission
            .iter()
            .all(|(webhook, _)| webhook.watches.is_empty())
        {
            true => Ok(()),
            false => {
                Err("a native webhook has no `watches`; read a cache of the start function".into())
            }
        }
    }
}
