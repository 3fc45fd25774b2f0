//! What the status of a Component is made of.

use davit_core::guest::grants::Grant;

use super::component::Phase;
use crate::components::rollout::{record::Rollback, shadow::ShadowVerdict};

pub(crate) struct Summary {
    pub(crate) phase: Phase,
    /// Whether the API server knows the serving revision's webhooks.
    pub(crate) is_registered: bool,
    pub(crate) revision: Option<String>,
    pub(crate) signer: Option<String>,
    pub(crate) serves_wanted: bool,
    /// Whether the wanted revision was refused.
    pub(crate) has_failed: bool,
    /// Whether the wanted revision is held, or was rolled back.
    pub(crate) awaits_approval: bool,
    pub(crate) is_in_shadow_run: bool,
    pub(crate) is_on_probation: bool,
    pub(crate) error: Option<String>,
    pub(crate) held: Option<ShadowVerdict>,
    pub(crate) last_rollback: Option<Rollback>,
    /// What the wanted revision declares, or else the serving one.
    pub(crate) requested: Option<Vec<Grant>>,
    pub(crate) failing_checks: Vec<String>,
}
