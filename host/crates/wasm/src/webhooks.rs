//! A guest's `admission` and `conversion` exports.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use davit_core::{
    guest::imports::Export,
    webhook::{AdmissionRequest, Admitter, Converter, Decision, Verdict, WebhookError},
};
use futures::future::BoxFuture;
use tokio::time::{Instant, timeout_at};

use crate::{
    GuestController,
    bindings::exported::admission,
    exports::{exported, guest_error},
    instance::{Instance, InvocationError, call_handle},
    pool::InstancePool,
};

impl GuestController {
    /// The `admission` export. It has one instance for each concurrent call.
    pub fn admitter(&self) -> impl Admitter + use<> {
        GuestWebhook(InstancePool::new(self, |lanes| Some(&lanes.webhooks)))
    }

    /// The `conversion` export. It has one instance for each concurrent call.
    pub fn converter(&self) -> impl Converter + use<> {
        GuestWebhook(InstancePool::new(self, |lanes| Some(&lanes.webhooks)))
    }
}

struct GuestWebhook(Arc<InstancePool>);

impl GuestWebhook {
    async fn call<T, F>(&self, deadline: Instant, run: F) -> Result<T, WebhookError>
    where
        T: Send + 'static,
        F: for<'a> FnOnce(&'a mut Instance) -> BoxFuture<'a, wasmtime::Result<Result<T, String>>>,
        F: Send + 'static,
    {
        let Ok(instance) = timeout_at(deadline, self.0.instance(None)).await else {
            return Err(WebhookError::Unavailable(
                "no instance was ready in time".into(),
            ));
        };
        match async { self.0.call(instance?, Export::Webhook, deadline, run).await }.await {
            Ok(answer) => {
                answer.map_err(|message| WebhookError::Failed(guest_error(message).to_string()))
            }
            Err(InvocationError::Deadline) => Err(WebhookError::TimedOut),
            Err(InvocationError::Interrupted(cause)) => {
                Err(WebhookError::Unavailable(cause.to_string()))
            }
            Err(InvocationError::Trapped(explanation)) => Err(WebhookError::Crashed(explanation)),
        }
    }
}

#[async_trait]
impl Admitter for GuestWebhook {
    async fn admit(
        &self,
        request: &AdmissionRequest,
        deadline: Instant,
    ) -> Result<Verdict, WebhookError> {
        let request = request.json().to_vec();
        let verdict = self.call(deadline, move |instance| {
            Box::pin(async move {
                exported(&instance.exports.admission)?
                    .call_admit(&mut instance.store, call_handle(), &request)
                    .await
            })
        });
        let admission::Verdict { decision, warnings } = verdict.await?;
        let decision = match decision {
            admission::Decision::Allow => Decision::Allow,
            admission::Decision::Replace(object) => Decision::Replace(object),
            admission::Decision::Patch(patch) => Decision::Patch(patch),
            admission::Decision::Deny(status) => Decision::Deny(status),
        };
        Ok(Verdict { decision, warnings })
    }
}

#[async_trait]
impl Converter for GuestWebhook {
    async fn convert(
        &self,
        object: Bytes,
        api_version: &str,
        deadline: Instant,
    ) -> Result<Vec<u8>, WebhookError> {
        let (object, api_version) = (object.to_vec(), api_version.to_owned());
        let converted = self.call(deadline, move |instance| {
            Box::pin(async move {
                exported(&instance.exports.conversion)?
                    .call_convert(&mut instance.store, call_handle(), &object, &api_version)
                    .await
            })
        });
        converted.await
    }
}
