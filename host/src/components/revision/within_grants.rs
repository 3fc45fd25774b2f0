//! Applies a component's grants to the work that the host does for it outside its imports.

use std::sync::Arc;

use async_trait::async_trait;
use davit_core::{
    BoxError,
    controller::{Action, SyncContext, SyncError, Syncer},
    guest::grants::Grants,
    watchdog::{Checker, CheckerFactory},
};

pub(super) struct WithinGrants<T> {
    pub(super) grants: Arc<Grants>,
    pub(super) inner: T,
}

/// The owner check reads a record for the guest.
#[async_trait]
impl<T: CheckerFactory> CheckerFactory for WithinGrants<T> {
    async fn checker(
        &self,
        namespace: &str,
        owner: &str,
    ) -> Result<Option<Arc<dyn Checker>>, BoxError> {
        self.grants
            .check_owner_record(namespace, &format!("{owner}-owner"))?;
        self.inner.checker(namespace, owner).await
    }
}

/// The queue and the list of failing keys outlive a change of `namespaces`, and would keep the keys
/// of a removed namespace for ever.
#[async_trait]
impl<T: Syncer> Syncer for WithinGrants<T> {
    async fn sync(&self, cx: SyncContext) -> Result<Action, SyncError> {
        let (key, is_inherited) = (cx.key().clone(), matches!(cx.cause(), "swap" | "retry"));
        let is_outside =
            || !key.namespace().is_empty() && self.grants.check_namespace(key.namespace()).is_err();
        match self.inner.sync(cx).await {
            Err(SyncError::Failed(_) | SyncError::Terminal(_) | SyncError::Panicked(_))
                if is_inherited && is_outside() =>
            {
                Ok(Action::Done)
            }
            Err(SyncError::Failed(error)) if is_outside() => Err(SyncError::Terminal(error)),
            result => result,
        }
    }
}
