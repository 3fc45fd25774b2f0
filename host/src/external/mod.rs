//! The layer of a guest's imports that reaches outside both the host and the cluster.

mod connector;
mod failure;
mod http_client;
mod secret_files;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use davit_core::{
    controller::SyncContext,
    guest::{
        imports::{
            ApiError, AsyncCall, Call, HttpFailure, HttpRequest, Imports, Invocation, PendingReply,
            Reply,
        },
        limits::Quota,
    },
};
use futures::FutureExt;
use http::Method;
pub(crate) use http_client::HttpClient;

use crate::{ComponentConfig, environment::Environment, tenants::secrets::TenantSecrets};

/// Serves outbound HTTP and secret files, and passes other calls on. It checks no grants.
pub(crate) struct ExternalImports<I> {
    inner: I,
    client: HttpClient,
    secrets: SecretSource,
    quota: Arc<Quota>,
}

/// Where a guest's secrets are.
pub(crate) enum SecretSource {
    /// The file for each secret's name.
    Files(BTreeMap<String, PathBuf>),
    Tenant(TenantSecrets),
}

impl SecretSource {
    pub(crate) fn of(config: &ComponentConfig, environment: &Environment) -> Self {
        match &config.tenancy {
            Some(tenancy) => Self::Tenant(TenantSecrets::new(tenancy, environment)),
            None => Self::Files(config.secrets.clone()),
        }
    }
}

impl<I> ExternalImports<I> {
    pub(crate) fn new(
        inner: I,
        client: HttpClient,
        secrets: SecretSource,
        quota: Arc<Quota>,
    ) -> Self {
        Self {
            inner,
            client,
            secrets,
            quota,
        }
    }

    async fn http(&self, invocation: &Invocation, request: HttpRequest) -> Result<Reply, ApiError> {
        let permit = if matches!(request.method, Method::GET | Method::HEAD) {
            invocation.sync().map(SyncContext::permit)
        } else {
            Some(invocation.write_permit()?)
        };
        let sent = self
            .client
            .send(request, permit.cloned(), self.quota.clone());
        let response = sent.await;
        // The error codes of `wasi:http` carry no text, so only this line has the details.
        if let Err(error) = &response
            && HttpFailure::from_reason(&error.reason).is_some()
            && self.quota.allows_log_line(error.message.len())
        {
            tracing::info!(cause = error.message, "an outbound request failed");
        }
        response.map(Reply::Http)
    }
}

impl<I: Imports> Imports for ExternalImports<I> {
    fn call(&self, invocation: &Invocation, call: Call) -> Result<Reply, ApiError> {
        self.inner.call(invocation, call)
    }

    fn call_async<'a>(&'a self, invocation: &'a Invocation, call: AsyncCall) -> PendingReply<'a> {
        match call {
            AsyncCall::Http(request) => self.http(invocation, request).boxed(),
            AsyncCall::Secret(name) => Box::pin(async move {
                let content = match &self.secrets {
                    SecretSource::Files(files) => secret_files::read(files, &name).await?,
                    SecretSource::Tenant(secrets) => secrets.for_guest(&name).await?,
                };
                Ok(Reply::Bytes(content.into()))
            }),
            other => self.inner.call_async(invocation, other),
        }
    }
}
