//! Write Kubernetes controllers that run in Davit.
//!
//! A guest is a `cdylib` built for `wasm32-wasip2`. Its `setup` returns a [`Component`]: the
//! [`Controller`]s, what they [`Watch`], and what they may do. The host owns watches, caches,
//! queues and retries, and calls a sync with a [`Context`] for each [`Key`] that needs work.
//!
//! ```
//! use davit_guest::prelude::*;
//! use k8s_openapi::api::core::v1::ConfigMap;
//!
//! davit_guest::export!(setup);
//!
//! fn setup(_: &Setup) -> Result<Component> {
//!     Ok(Controller::new("greeter", sync).manages::<ConfigMap>().into())
//! }
//!
//! fn sync(cx: &Context, key: &Key) -> Result<Action> {
//!     if let Some(config_map) = cx.get::<ConfigMap>(key)? {
//!         info!(labels = config_map.labels().len(); "hello");
//!     }
//!     Ok(Action::Done)
//! }
//! # fn main() {}
//! ```
//!
//! The host may create or drop an instance at any time, so use a guest's memory only as a cache. On
//! targets other than Wasm, the module `testing` replaces the host.

mod admission;
mod api;
mod cache;
mod conditions;
mod context;
mod declare;
mod error;
mod helpers;
pub mod http;
mod json;
mod object;
mod owners;
mod report;
#[cfg(not(target_family = "wasm"))]
pub mod testing;
mod unknown_fields;
#[cfg(target_family = "wasm")]
mod wasm;

#[doc(hidden)]
#[allow(missing_docs, unsafe_code, clippy::all)]
pub mod bindings {
    wit_bindgen::generate!({
        world: "full-operator",
        pub_export_macro: true,
        export_macro_name: "export_bindings",
        default_bindings_module: "davit_guest::bindings",
    });
}

/// Dates and times. Named time zones are built in.
pub use jiff;
/// A duration that is written in Go's format, such as `90s` or `1h30m`, for use in configuration.
pub use kube::core::Duration as GoDuration;
pub use log;
pub use serde_json;
#[cfg(not(target_family = "wasm"))]
use testing::host::Host;
#[cfg(target_family = "wasm")]
use wasm::host::Host;
#[cfg(target_family = "wasm")]
#[doc(hidden)]
pub use wasm::{Entry, Exports};

pub use self::{
    admission::{AdmissionRequest, Operation, Verdict},
    api::{Api, Page, Patch, Propagation, Validation},
    cache::{Cache, Listing},
    conditions::Conditions,
    context::{Context, Setup},
    declare::{
        Change, Component, Controller, Conversion, Crd, Permission, Verb, Watch, Watchdog, Webhook,
    },
    error::{Action, Error, Result, ResultExt},
    object::{Key, Kind, Metadata, Object, ObjectExt, Scope, Typed},
    report::{Check, EventType, Health, Metric, Series},
};

/// Compiles the snippets of the guide.
#[cfg(doctest)]
#[doc = include_str!("../guide.md")]
struct Guide;

/// Compiles the snippets of the page on webhooks.
#[cfg(doctest)]
#[doc = include_str!("../webhooks.md")]
struct Webhooks;

/// What nearly every controller uses.
// Webhook names are left out: a new name here could clash with that of another glob import.
pub mod prelude {
    pub use kube::{Resource, ResourceExt, core::ObjectMeta};
    pub use log::{debug, error, info, trace, warn};
    pub use serde_json::json;

    pub use crate::{
        Action, Change, Check, Component, Conditions, Context, Controller, Error, EventType, Key,
        Kind, Metadata, Metric, ObjectExt, Patch, Permission, Result, ResultExt, Setup, Typed,
        Verb, Watch, Watchdog,
    };
}

/// What webhooks and CRDs need beside the [`prelude`].
pub mod webhook {
    pub use crate::{AdmissionRequest, Conversion, Crd, Operation, Verdict, Webhook};
}

/// Makes this crate a guest whose `setup` is the given `fn(&Setup) -> Result<Component>`.
#[macro_export]
macro_rules! export {
    ($setup:expr) => {
        // Also keeps `setup` in use on targets that export nothing.
        const __DAVIT_SETUP: fn(&$crate::Setup) -> $crate::Result<$crate::Component> = $setup;
        const _: fn(&$crate::Setup) -> $crate::Result<$crate::Component> = __DAVIT_SETUP;

        #[cfg(target_family = "wasm")]
        const _: () = {
            struct Guest;
            impl $crate::Entry for Guest {
                const SETUP: fn(&$crate::Setup) -> $crate::Result<$crate::Component> =
                    __DAVIT_SETUP;
            }
            type Exports = $crate::Exports<Guest>;
    $crate::bindings::export_bindings!(Exports with_types_in $crate::bindings);
        };
    };
}

/// Keeps other crates from implementing traits that may gain items.
mod sealed {
    pub trait Sealed {}

    impl<T, E> Sealed for Result<T, E> {}
    impl Sealed for kube::core::NamespaceResourceScope {}
    impl Sealed for kube::core::ClusterResourceScope {}
}
