//! The module `davit_host::webhook`, and the methods that use it.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use davit_host::axum::http::Uri;
use davit_host::core::{BoxError, ResourceType, cache::LabelSelector};
use davit_host::webhook::{
    AdmissionOperation, AdmissionRequest, ConversionDeclaration, Endpoint, FailurePolicy,
    MatchCondition, Verdict, WebhookDeclaration, WebhookOptions, WebhookRule, WebhookType,
};
use davit_host::{BindAddress, Builder, Host, InvalidInput};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::implements;

fn builder_type() {
    fn admission_webhook<R>(
        this: Builder,
        declaration: WebhookDeclaration,
        admit: impl Fn(AdmissionRequest) -> R + Send + Sync + 'static,
    ) -> Builder
    where
        R: Future<Output = Result<Verdict, BoxError>> + Send,
    {
        Builder::admission_webhook::<R>(this, declaration, admit)
    }
    fn conversion_webhook(
        this: Builder,
        declaration: ConversionDeclaration,
        convert: impl Fn(Value, &str) -> Result<Value, BoxError> + Send + Sync + 'static,
    ) -> Builder {
        Builder::conversion_webhook(this, declaration, convert)
    }
}

fn host_type() {
    let _: fn(&Host) -> Option<SocketAddr> = Host::webhook_address;
}

fn webhook_options_type() {
    implements!(WebhookOptions: Clone, Debug, Default, Send, Sync);
    let _: fn() -> WebhookOptions = WebhookOptions::local;
    fn public_fields(value: WebhookOptions) {
        let _: BindAddress = value.address;
        let _: Option<Endpoint> = value.endpoint;
        let _: Option<PathBuf> = value.certificate_dir;
        let _: Duration = value.certificate_lifetime;
        let _: Duration = value.shutdown_delay;
        let _: bool = value.admits_own_pods;
        let _: Option<String> = value.id;
    }
}

fn endpoint_type() {
    implements!(Endpoint: Clone, Debug, PartialEq, Send, Sync);
    let _: Endpoint = Endpoint::Local;
    let _: fn(&str) -> Result<Endpoint, InvalidInput> = Endpoint::service;
    let _: fn(&str) -> Result<Endpoint, InvalidInput> = Endpoint::url;
    fn variants(value: Endpoint) {
        match value {
            Endpoint::Service { name, port, .. } => {
                let _: String = name;
                let _: u16 = port;
            }
            // A non-exhaustive tuple variant can only be matched with braces.
            Endpoint::Url { 0: url, .. } => {
                let _: Uri = url;
            }
            _ => {}
        }
    }
}

fn webhook_declaration_type() {
    implements!(WebhookDeclaration: Clone, Debug, PartialEq, Send, Sync, DeserializeOwned);
    let _: fn(&str, WebhookType, Vec<WebhookRule>) -> WebhookDeclaration = WebhookDeclaration::new;
    let _: fn(&WebhookDeclaration) -> Duration = WebhookDeclaration::timeout;
    fn public_fields(value: WebhookDeclaration) {
        let _: String = value.name;
        let _: WebhookType = value.type_;
        let _: Vec<WebhookRule> = value.rules;
        let _: LabelSelector = value.object_selector;
        let _: LabelSelector = value.namespace_selector;
        let _: Vec<MatchCondition> = value.match_conditions;
        let _: FailurePolicy = value.failure_policy;
        let _: u32 = value.timeout_seconds;
        let _: bool = value.reinvoke;
        let _: u32 = value.workers;
    }
}

fn webhook_type_type() {
    implements!(WebhookType: Clone, Copy, Debug, Eq, PartialEq, Send, Sync);
    implements!(WebhookType: Serialize, DeserializeOwned);
    let _: WebhookType = WebhookType::Mutating;
    let _: WebhookType = WebhookType::Validating;
}

fn webhook_rule_type() {
    implements!(WebhookRule: Clone, Debug, PartialEq, Send, Sync, DeserializeOwned);
    let _: fn(ResourceType, &[AdmissionOperation]) -> WebhookRule = WebhookRule::new;
    fn public_fields(value: WebhookRule) {
        let _: ResourceType = value.resource;
        let _: String = value.subresource;
        let _: Vec<AdmissionOperation> = value.operations;
    }
}

fn admission_operation_type() {
    implements!(AdmissionOperation: Clone, Copy, Debug, Eq, PartialEq, Send, Sync);
    implements!(AdmissionOperation: Serialize, DeserializeOwned);
    let _: AdmissionOperation = AdmissionOperation::Create;
    let _: AdmissionOperation = AdmissionOperation::Update;
    let _: AdmissionOperation = AdmissionOperation::Delete;
    let _: AdmissionOperation = AdmissionOperation::Connect;
}

fn match_condition_type() {
    implements!(MatchCondition: Clone, Debug, PartialEq, Send, Sync, Serialize, DeserializeOwned);
    let _: fn(&str, &str) -> MatchCondition = MatchCondition::new;
    fn fields(value: MatchCondition) {
        let _: [String; 2] = [value.name, value.expression];
    }
}

fn failure_policy_type() {
    implements!(FailurePolicy: Clone, Copy, Debug, Default, Eq, PartialEq, Send, Sync);
    implements!(FailurePolicy: Serialize, DeserializeOwned);
    let _: FailurePolicy = FailurePolicy::Fail;
    let _: FailurePolicy = FailurePolicy::Ignore;
}

fn conversion_declaration_type() {
    implements!(ConversionDeclaration: Clone, Debug, PartialEq, Send, Sync, DeserializeOwned);
    let _: fn(ResourceType, &[&str]) -> ConversionDeclaration = ConversionDeclaration::new;
    let _: fn(&ConversionDeclaration) -> String = ConversionDeclaration::name;
    fn public_fields(value: ConversionDeclaration) {
        let _: ResourceType = value.resource;
        let _: Vec<String> = value.versions;
    }
}

fn admission_request_type() {
    implements!(AdmissionRequest: Clone, Debug, Send, Sync);
    let _: fn(&AdmissionRequest) -> &[u8] = AdmissionRequest::json;
    let _: fn(&AdmissionRequest) -> AdmissionOperation = AdmissionRequest::operation;
    let _: fn(&AdmissionRequest) -> &str = AdmissionRequest::group;
    let _: fn(&AdmissionRequest) -> &str = AdmissionRequest::plural;
    let _: fn(&AdmissionRequest) -> &str = AdmissionRequest::subresource;
    let _: fn(&AdmissionRequest) -> &str = AdmissionRequest::namespace;
    let _: fn(&AdmissionRequest) -> &str = AdmissionRequest::name;
    fn object<T: DeserializeOwned>(this: &AdmissionRequest) -> Result<Option<T>, BoxError> {
        AdmissionRequest::object::<T>(this)
    }
    fn old_object<T: DeserializeOwned>(this: &AdmissionRequest) -> Result<Option<T>, BoxError> {
        AdmissionRequest::old_object::<T>(this)
    }
}

fn verdict_type() {
    implements!(Verdict: Clone, Debug, Default, Send, Sync);
    let _: fn() -> Verdict = Verdict::allow;
    let _: fn(&Value) -> Verdict = Verdict::replace;
    fn deny(message: impl Into<String>) -> Verdict {
        Verdict::deny(message)
    }
    fn warn(this: Verdict, warning: impl Into<String>) -> Verdict {
        Verdict::warn(this, warning)
    }
}
