//! Notes the secret values that webhooks read, so that a run's findings can hide them.

use std::sync::Arc;

use davit_core::{
    cache::Cache,
    guest::imports::{ApiError, AsyncCall, Call, Imports, Invocation, PendingReply, Reply},
};
use parking_lot::Mutex;

use crate::redaction::{SecretValues, carries_secrets, is_secret};

/// Clones share the values.
#[derive(Clone, Default)]
pub(crate) struct SecretReads(Arc<Mutex<SecretValues>>);

struct Noting {
    inner: Arc<dyn Imports>,
    secret_watches: Vec<String>,
    reads: SecretReads,
}

impl SecretReads {
    /// `inner`, with what it answers noted here.
    pub(crate) fn noted_from(
        &self,
        inner: Arc<dyn Imports>,
        caches: &[Cache],
    ) -> impl Imports + use<> {
        let holds_secrets = |cache: &&Cache| {
            cache
                .informers()
                .iter()
                .any(|informer| is_secret(&informer.target().resource))
        };
        let secret_watches = caches
            .iter()
            .filter(holds_secrets)
            .map(|cache| cache.name().into());
        Noting {
            inner,
            secret_watches: secret_watches.collect(),
            reads: self.clone(),
        }
    }

    /// The values that have been read since the last call.
    pub(super) fn take(&self) -> SecretValues {
        std::mem::take(&mut self.0.lock())
    }
}

impl Imports for Noting {
    fn call(&self, invocation: &Invocation, call: Call) -> Result<Reply, ApiError> {
        self.inner.call(invocation, call)
    }

    fn call_async<'a>(&'a self, invocation: &'a Invocation, call: AsyncCall) -> PendingReply<'a> {
        let is_file = matches!(call, AsyncCall::Secret(_));
        let is_secret = match &call {
            AsyncCall::CacheGet { watch, .. } | AsyncCall::CacheList { watch, .. } => {
                self.secret_watches.contains(watch)
            }
            AsyncCall::Api(request) => carries_secrets(request),
            _ => is_file,
        };
        Box::pin(async move {
            let reply = self.inner.call_async(invocation, call).await?;
            let mut values = self.reads.0.lock();
            match &reply {
                _ if !is_secret => {}
                Reply::Bytes(content) if is_file => values.add(content),
                Reply::Bytes(body) => values.add_from(body),
                Reply::Object(Some(secret)) => values.add_from(&secret.to_json()),
                Reply::Objects(secrets) => secrets
                    .iter()
                    .for_each(|secret| values.add_from(&secret.to_json())),
                _ => {}
            }
            Ok(reply)
        })
    }
}
