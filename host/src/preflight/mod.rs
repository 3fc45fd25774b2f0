//! What can be learned about a host without running it, for `host inspect`, `host rbac`, `host
//! crds` and `host check`.
//!
//! Components are fetched, compiled and set up exactly as in a run. Nothing here listens on a port
//! or changes a cluster.

mod check;
mod compile;
mod crds;
mod load;
mod manifests;
mod needs;
mod reviews;
mod scope;
mod tenant_needs;
#[cfg(test)]
mod tests;
mod webhook_needs;

pub use self::compile::compile;
pub use self::{
    check::{Against, Finding, Report, Severity, check},
    crds::{Crds, crds},
    load::{Loaded, Survey},
    manifests::{Rbac, rbac},
    scope::GroupResource,
};
