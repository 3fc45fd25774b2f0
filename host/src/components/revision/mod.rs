//! A revision that is ready to serve, and how it gets there.

mod access;
mod build;
pub(super) mod keys;
pub(super) mod load;
pub(super) mod settings;
mod shadow;
mod webhooks;
mod within_grants;

use std::sync::Arc;

use davit_core::{
    cache::{Cache, Informer, Started},
    controller::ControllerSpec,
    guest::grants::Grants,
};
use davit_wasm::Guest;
use tokio::sync::watch;

use self::keys::ControllerKeys;
use super::observer::SyncHistory;
use crate::{ComponentConfig, sources::signature::Proof, webhooks::set::Webhooks};

/// A guest that can be switched to. Its informers run while it lives and [caches](Self::set_caching).
pub(crate) struct Revision {
    pub(crate) guest: Guest,
    pub(super) controllers: Vec<RevisionController>,
    pub(crate) webhooks: Webhooks,
    /// The webhooks' caches, and then those that the controllers wait for.
    awaited: Vec<Cache>,
    /// The controllers' informers, while they run.
    informers: watch::Sender<Option<Vec<Started>>>,
    pub(super) config: Arc<ComponentConfig>,
    grants: Arc<Grants>,
    pub(super) history: Arc<SyncHistory>,
    pub(super) proof: Option<Arc<Proof>>,
    /// The fingerprint of the key that has signed it, if keys are configured.
    pub(crate) signer: Option<String>,
}

pub(super) struct RevisionController {
    /// As the guest declared it.
    pub(super) name: String,
    pub(super) spec: ControllerSpec,
    pub(super) keys: Arc<ControllerKeys>,
}

impl Revision {
    pub(crate) fn digest(&self) -> &str {
        self.guest.code().digest()
    }

    /// The caches that must have synced before it serves.
    pub(crate) fn awaited(&self) -> &[Cache] {
        match self.is_caching() {
            true => &self.awaited,
            false => &self.awaited[..self.webhooks.caches().count()],
        }
    }

    fn is_caching(&self) -> bool {
        self.informers.borrow().is_some()
    }

    /// Starts or stops the controllers' informers. Those of the webhooks always run.
    pub(super) fn set_caching(&self, caching: bool) {
        if caching != self.is_caching() {
            let informers = self.controller_informers().map(|informer| informer.start());
            self.informers
                .send_replace(caching.then(|| informers.collect()));
        }
    }

    pub(super) fn controller_informers(&self) -> impl Iterator<Item = &Arc<Informer>> {
        let caches = self
            .controllers
            .iter()
            .flat_map(|controller| &controller.keys.caches);
        caches.flat_map(Cache::informers)
    }
}
