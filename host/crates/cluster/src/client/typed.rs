//! kube's typed client, over the same calls as everything else.

use std::sync::Arc;

use davit_core::{
    gate::{Interruption, Permit},
    guest::imports::ApiError,
};
use http::Request;
use kube::client::Body;
use tower::BoxError;

use super::{Client, call::Reading};

impl Client {
    /// A typed client for native controllers, with this client's throttle, metrics, retries and
    /// deadlines. An open watch, or a followed log, has no deadline.
    ///
    /// Each write first calls `permit`, in the task that awaits the write. An error refuses the
    /// write without sending it.
    pub fn kube(
        &self,
        permit: impl Fn() -> Result<Permit, Interruption> + Send + Sync + 'static,
    ) -> kube::Client {
        let (client, permit) = (self.clone(), Arc::new(permit));
        // kube calls the service in a task of its own, but the caller polls the future.
        let service = tower::service_fn(move |request: Request<Body>| {
            let (client, permit) = (client.clone(), permit.clone());
            async move {
                let permit = permit_for(request.method(), &*permit)?;
                let reading = if is_endless(request.uri()) {
                    Reading::Watch
                } else {
                    Reading::Whole
                };
                let (head, body) = request.into_parts();
                let request = Request::from_parts(head, body.collect_bytes().await?);
                Ok::<_, BoxError>(client.call(request, permit, reading).await?)
            }
        });
        let _home = self.0.runtime.enter();
        kube::Client::new(service, self.0.transport.default_namespace())
    }
}

/// `None` for a read.
pub(super) fn permit_for(
    method: &http::Method,
    permit: impl FnOnce() -> Result<Permit, Interruption>,
) -> Result<Option<Permit>, ApiError> {
    let permit =
        (!method.is_safe()).then(|| permit().and_then(|permit| permit.check().map(|()| permit)));
    permit.transpose().map_err(|cause| {
        ApiError::host(
            ApiError::INTERRUPTED,
            format!("write attempt rejected: {cause}"),
        )
    })
}

fn is_endless(uri: &http::Uri) -> bool {
    form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).any(|(name, value)| {
        matches!(&*name, "watch" | "follow") && matches!(&*value, "true" | "1")
    })
}
