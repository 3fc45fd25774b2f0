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

use davit_core::{cache::Cache, controller::ControllerSpec, guest::grants::Grants};
use davit_wasm::Guest;

use self::keys::ControllerKeys;
use super::observer::SyncHistory;
use crate::{ComponentConfig, webhooks::set::Webhooks};

/// A guest that can be switched to. Its informers and indexes run for as long as it lives.
pub(crate) struct Revision {
    pub(crate) guest: Guest,
    pub(super) controllers: Vec<RevisionController>,
    pub(crate) webhooks: Webhooks,
    /// The caches that must have synced before it serves.
    pub(crate) awaited: Vec<Cache>,
    pub(super) config: Arc<ComponentConfig>,
    grants: Arc<Grants>,
    pub(super) history: Arc<SyncHistory>,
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
}
