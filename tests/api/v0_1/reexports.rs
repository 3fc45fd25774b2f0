//! Preludes, type aliases and re-exported crates.

use k8s_openapi::api::core::v1::ConfigMap;

use crate::same_types;

fn host_prelude() {
    use davit_host::prelude;

    same_types! {
        prelude::BoxError = davit_host::core::BoxError;
        prelude::Key = davit_host::core::Key;
        prelude::Cache = davit_host::core::cache::Cache;
        prelude::Query = davit_host::core::cache::Query;
        prelude::Action = davit_host::core::controller::Action;
        prelude::FilterFuncs = davit_host::core::controller::FilterFuncs;
        prelude::SyncContext = davit_host::core::controller::SyncContext;
        prelude::SyncError = davit_host::core::controller::SyncError;
        prelude::Trigger = davit_host::core::controller::Trigger;
        prelude::Watch = davit_host::core::controller::Watch;
        prelude::Event = davit_host::core::event::Event;
        prelude::RunContext = davit_host::core::supervisor::RunContext;
        prelude::Builder = davit_host::Builder;
        prelude::ComponentConfig = davit_host::ComponentConfig;
        prelude::Election = davit_host::Election;
        prelude::Options = davit_host::Options;
        prelude::StartContext = davit_host::StartContext;
        dyn prelude::Syncer = dyn davit_host::core::controller::Syncer;
    }
    let _: fn() -> davit_host::core::cache::Target = prelude::target::<ConfigMap>;
}

fn host_aliases_and_crates() {
    same_types! {
        davit_host::core::BoxError = Box<dyn std::error::Error + Send + Sync>;
        davit_host::core::queue::Cause = &'static str;
        davit_host::axum::Router = axum::Router;
        davit_host::k8s_openapi::api::core::v1::ConfigMap = ConfigMap;
        davit_host::kube::Client = kube::Client;
        davit_host::tokio_util::sync::CancellationToken = tokio_util::sync::CancellationToken;
        davit_host::tracing::Dispatch = tracing::Dispatch;
    }
}

fn guest_prelude() {
    use davit_guest::prelude;

    same_types! {
        prelude::Action = davit_guest::Action;
        prelude::Change<ConfigMap> = davit_guest::Change<ConfigMap>;
        prelude::Check = davit_guest::Check;
        prelude::Component = davit_guest::Component;
        prelude::Conditions = davit_guest::Conditions;
        prelude::Context<'static> = davit_guest::Context<'static>;
        prelude::Controller = davit_guest::Controller;
        prelude::Error = davit_guest::Error;
        prelude::EventType = davit_guest::EventType;
        prelude::Key = davit_guest::Key;
        prelude::Kind = davit_guest::Kind;
        prelude::Metadata<ConfigMap> = davit_guest::Metadata<ConfigMap>;
        prelude::Metric = davit_guest::Metric;
        prelude::Patch<u8> = davit_guest::Patch<u8>;
        prelude::Permission = davit_guest::Permission;
        prelude::Result<u8> = davit_guest::Result<u8>;
        prelude::Setup<'static> = davit_guest::Setup<'static>;
        prelude::Verb = davit_guest::Verb;
        prelude::Watch<ConfigMap> = davit_guest::Watch<ConfigMap>;
        prelude::Watchdog = davit_guest::Watchdog;
        prelude::ObjectMeta = kube::core::ObjectMeta;
    }
}

/// A glob import also fails if the prelude gains a trait whose methods make these calls ambiguous.
fn guest_prelude_traits_and_macros(object: impl davit_guest::prelude::Typed) {
    use davit_guest::prelude::*;

    let _: &ObjectMeta = Resource::meta(&object);
    let _: String = object.name_any();
    let _: Key = object.key();
    let _: Result<Option<u8>> = Ok::<_, Error>(0).optional();
    let _: davit_guest::serde_json::Value = json!({});
    error!(key = 1; "message");
    warn!(key = 1; "message");
    info!(key = 1; "message");
    debug!(key = 1; "message");
    trace!(key = 1; "message");
}

fn guest_aliases_and_crates() {
    same_types! {
        davit_guest::Result<u8> = Result<u8, davit_guest::Error>;
        davit_guest::Result<u8, String> = Result<u8, String>;
        davit_guest::Metadata<ConfigMap> = kube::core::PartialObjectMeta<ConfigMap>;
        davit_guest::GoDuration = kube::core::Duration;
        davit_guest::jiff::Timestamp = k8s_openapi::jiff::Timestamp;
        davit_guest::serde_json::Value = serde_json::Value;
    }
    let _: fn() -> davit_guest::log::LevelFilter = davit_guest::log::max_level;
}

fn testkit_cluster() {
    same_types! {
        davit_testkit::LocalCluster = davit_host::cluster::LocalCluster;
        davit_testkit::LocalClusterError = davit_host::cluster::LocalClusterError;
    }
}
