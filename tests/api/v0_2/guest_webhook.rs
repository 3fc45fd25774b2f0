//! Webhooks, conversions and CRDs in `davit_guest` and its harness.

use std::fmt::{Debug, Display};
use std::time::Duration;

use davit_guest::testing::{Admitted, Harness};
use davit_guest::{
    AdmissionRequest, Change, Component, Context, Conversion, Crd, Kind, Object, Operation,
    Permission, Result, Typed, Verdict, Watch, Webhook,
};
use k8s_openapi::api::{authentication::v1::UserInfo, core::v1::ConfigMap};
use kube::CustomResourceExt;
use serde::{Serialize, de::DeserializeOwned};

use crate::{implements, same_types};

fn webhook_module() {
    use davit_guest::webhook;

    same_types! {
        webhook::AdmissionRequest = AdmissionRequest;
        webhook::Conversion<ConfigMap> = Conversion<ConfigMap>;
        webhook::Conversion = Conversion<()>;
        webhook::Crd = Crd;
        webhook::Operation = Operation;
        webhook::Verdict = Verdict;
        webhook::Webhook = Webhook;
    }
}

fn component_type() {
    implements!(Component: From<Webhook>);
    let _: fn(Component, Webhook) -> Component = Component::webhook;
    let _: fn(Component, Crd) -> Component = Component::crd;
    fn conversion<Hub>(this: Component, conversion: Conversion<Hub>) -> Component {
        Component::conversion::<Hub>(this, conversion)
    }
}

fn context_type<'a>() {
    let _: fn(&Context<'a>) -> Result<AdmissionRequest> = Context::request;
}

fn webhook_type() {
    implements!(Webhook: Serialize);
    let _: fn(Webhook, &str) -> Webhook = Webhook::subresource;
    let _: fn(Webhook, Kind) -> Webhook = Webhook::also;
    let _: fn(Webhook, &str, &str) -> Webhook = Webhook::match_condition;
    let _: fn(Webhook) -> Webhook = Webhook::ignore_failures;
    let _: fn(Webhook, Duration) -> Webhook = Webhook::timeout;
    let _: fn(Webhook) -> Webhook = Webhook::reinvoke;
    let _: fn(Webhook, u32) -> Webhook = Webhook::workers;
    let _: fn(Webhook, Permission) -> Webhook = Webhook::permit;
    fn defaulting<T: Typed>(
        name: &str,
        default: impl Fn(&Context, &mut T) -> Result<()> + 'static,
    ) -> Webhook {
        Webhook::defaulting::<T>(name, default)
    }
    fn mutating_kind<T: Object>(
        name: &str,
        kind: Kind,
        mutate: impl Fn(&Context, &mut T) -> Result<Verdict> + 'static,
    ) -> Webhook {
        Webhook::mutating_kind::<T>(name, kind, mutate)
    }
    fn validating<T: Typed>(
        name: &str,
        validate: impl Fn(&Context, &Change<T>) -> Result<Verdict> + 'static,
    ) -> Webhook {
        Webhook::validating::<T>(name, validate)
    }
    fn validating_kind<T: Object>(
        name: &str,
        kind: Kind,
        validate: impl Fn(&Context, &Change<T>) -> Result<Verdict> + 'static,
    ) -> Webhook {
        Webhook::validating_kind::<T>(name, kind, validate)
    }
    fn on(this: Webhook, operations: impl Into<Vec<Operation>>) -> Webhook {
        Webhook::on(this, operations)
    }
    fn labels(this: Webhook, selector: impl Display) -> Webhook {
        Webhook::labels(this, selector)
    }
    fn namespace_labels(this: Webhook, selector: impl Display) -> Webhook {
        Webhook::namespace_labels(this, selector)
    }
    fn reads<T: Typed>(this: Webhook) -> Webhook {
        Webhook::reads::<T>(this)
    }
    fn reads_live<T: Typed>(this: Webhook) -> Webhook {
        Webhook::reads_live::<T>(this)
    }
    fn watch<T>(this: Webhook, watch: Watch<T>) -> Webhook {
        Webhook::watch::<T>(this, watch)
    }
}

fn operation_type() {
    implements!(Operation: Clone, Copy, Debug, Eq, PartialEq, Send, Sync);
    implements!(Operation: Serialize, DeserializeOwned);
    let _: Operation = Operation::Create;
    let _: Operation = Operation::Update;
    let _: Operation = Operation::Delete;
    let _: Operation = Operation::Connect;
}

fn admission_request_type() {
    implements!(AdmissionRequest: Clone, Debug, Send, Sync, DeserializeOwned);
    fn public_fields(value: AdmissionRequest) {
        let _: Operation = value.operation;
        let _: String = value.namespace;
        let _: String = value.name;
        let _: String = value.subresource;
        let _: UserInfo = value.user;
        let _: bool = value.dry_run;
    }
}

fn verdict_type() {
    implements!(Verdict: Clone, Debug, Default, PartialEq, Send, Sync);
    let _: fn() -> Verdict = Verdict::allow;
    let _: fn(&mut Verdict, &str) = Verdict::required;
    let _: fn(&Verdict) -> bool = Verdict::is_allowed;
    fn deny(message: impl Display) -> Verdict {
        Verdict::deny(message)
    }
    fn invalid(this: &mut Verdict, field: &str, problem: impl Display) {
        Verdict::invalid(this, field, problem)
    }
    fn forbidden(this: &mut Verdict, field: &str, why: impl Display) {
        Verdict::forbidden(this, field, why)
    }
    fn warn(this: &mut Verdict, warning: impl Display) {
        Verdict::warn(this, warning)
    }
}

fn conversion_type() {
    implements!(Conversion<ConfigMap>: Serialize);
    fn hub<Hub: Typed>() -> Conversion<Hub> {
        Conversion::<Hub>::hub()
    }
    fn spoke<Hub: Typed, T: Typed>(
        this: Conversion<Hub>,
        to_hub: impl Fn(&Context, T) -> Result<Hub> + 'static,
        from_hub: impl Fn(&Context, Hub) -> Result<T> + 'static,
    ) -> Conversion<Hub> {
        Conversion::<Hub>::spoke::<T>(this, to_hub, from_hub)
    }
}

fn crd_type() {
    implements!(Crd: Clone, Debug, Serialize, Send, Sync);
    fn of<T: CustomResourceExt>() -> Crd {
        Crd::of::<T>()
    }
    fn version<T: CustomResourceExt>(this: Crd) -> Crd {
        Crd::version::<T>(this)
    }
}

fn harness_type() {
    let _: fn(&mut Harness, &str, &[&str]) = Harness::set_user;
    fn admit<T: Serialize + DeserializeOwned>(
        this: &mut Harness,
        change: Change<T>,
    ) -> Result<Admitted<T>> {
        Harness::admit::<T>(this, change)
    }
    fn convert<T: DeserializeOwned>(
        this: &mut Harness,
        object: &impl Serialize,
        version: &str,
    ) -> Result<T> {
        Harness::convert::<T>(this, object, version)
    }
}

fn admitted_type() {
    implements!(Admitted<ConfigMap>: Debug, Send, Sync);
    fn public_fields<T>(value: Admitted<T>) {
        let _: T = value.object;
        let _: Option<String> = value.denial;
        let _: Vec<String> = value.invalid_fields;
        let _: Vec<String> = value.warnings;
    }
}
