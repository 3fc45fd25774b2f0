//! Admission webhooks and conversions, as a component declares them.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    WatchDeclaration, parsed,
    validate::{Validation, at, each, require, unique, watch},
};
use crate::{ResourceType, cache::LabelSelector, check_dns_name, text};

/// The API server allows 64, and the host adds one.
const MAX_MATCH_CONDITIONS: usize = 63;

/// One admission webhook.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[non_exhaustive]
pub struct WebhookDeclaration {
    /// A DNS label that no other webhook or controller of the component has.
    pub name: String,
    /// Whether it may change objects.
    #[serde(rename = "type")]
    pub type_: WebhookType,
    /// The requests that it gets; at least one rule.
    pub rules: Vec<WebhookRule>,
    /// Only requests whose old or new object has these labels.
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(with = "String")]
    pub object_selector: LabelSelector,
    /// Only requests in namespaces with these labels.
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(with = "String")]
    pub namespace_selector: LabelSelector,
    /// Only requests for which all of these are true.
    #[serde(default)]
    pub match_conditions: Vec<MatchCondition>,
    /// What the API server does if the webhook gives no answer; `Fail` by default.
    #[serde(default)]
    pub failure_policy: FailurePolicy,
    /// How long the API server waits for an answer; 10 s by default.
    #[serde(default = "default_timeout")]
    #[schemars(range(min = 1, max = 30))]
    pub timeout_seconds: u32,
    /// A mutating webhook is called again if a later one changes the object.
    #[serde(default)]
    pub reinvoke: bool,
    /// How many requests are answered at once; 8 by default.
    #[serde(default = "default_workers")]
    #[schemars(range(min = 1, max = 256))]
    pub workers: u32,
    /// What it reads from the cache. These watches have no triggers.
    #[serde(default)]
    #[doc(hidden)]
    pub watches: Vec<WatchDeclaration>,
}

fn default_timeout() -> u32 {
    10
}

fn default_workers() -> u32 {
    8
}

/// The two kinds of admission webhook.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum WebhookType {
    /// It may change the object, and runs first.
    Mutating,
    /// It sees the final object, and may only allow or deny.
    Validating,
}

impl WebhookType {
    /// The verb that a grant needs for it.
    #[doc(hidden)]
    pub fn verb(self) -> &'static str {
        match self {
            Self::Mutating => "mutate",
            Self::Validating => "validate",
        }
    }
}

/// Some operations on one kind.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct WebhookRule {
    /// The kind. The API server converts objects of other versions to this one.
    pub resource: ResourceType,
    /// Such as `status`; empty for the object itself.
    #[serde(default)]
    pub subresource: String,
    /// At least one operation.
    pub operations: Vec<AdmissionOperation>,
}

impl WebhookRule {
    /// `operations` on the objects of `resource`.
    pub fn new(resource: ResourceType, operations: &[AdmissionOperation]) -> Self {
        Self {
            resource,
            subresource: String::new(),
            operations: operations.into(),
        }
    }

    /// Whether it covers creates or updates of whole objects, which a shadow run can imitate.
    #[doc(hidden)]
    pub fn covers_stored_objects(&self) -> bool {
        let writes = [AdmissionOperation::Create, AdmissionOperation::Update];
        self.subresource.is_empty() && writes.iter().any(|write| self.operations.contains(write))
    }
}

/// What a request to the API server does. A patch is an update.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum AdmissionOperation {
    Create,
    Update,
    Delete,
    Connect,
}

/// A test that the API server makes before it calls the webhook.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MatchCondition {
    /// Unique in the webhook.
    pub name: String,
    /// A CEL expression.
    pub expression: String,
}

impl MatchCondition {
    /// The CEL `expression`, under a name that is unique in the webhook.
    pub fn new(name: &str, expression: &str) -> Self {
        Self {
            name: name.into(),
            expression: expression.into(),
        }
    }
}

/// What becomes of a request that the webhook fails to answer.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum FailurePolicy {
    /// It is refused.
    #[default]
    Fail,
    /// It goes on without the webhook.
    Ignore,
}

/// The conversion of one custom resource.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ConversionDeclaration {
    /// The kind, in its hub version.
    pub resource: ResourceType,
    /// Every version that it converts from and to, the hub included.
    pub versions: Vec<String>,
}

impl WebhookDeclaration {
    /// A webhook with the defaults.
    pub fn new(name: &str, type_: WebhookType, rules: Vec<WebhookRule>) -> Self {
        Self {
            name: name.into(),
            type_,
            rules,
            object_selector: LabelSelector::default(),
            namespace_selector: LabelSelector::default(),
            match_conditions: Vec::new(),
            failure_policy: FailurePolicy::default(),
            timeout_seconds: default_timeout(),
            reinvoke: false,
            workers: default_workers(),
            watches: Vec::new(),
        }
    }

    /// How long the API server waits for an answer.
    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.into())
    }

    /// Checks what the types cannot express.
    #[doc(hidden)]
    pub fn validate(&self) -> Validation {
        let is_label = text::check_namespace(&self.name).is_ok();
        require(
            "name",
            is_label,
            "a name is 1 to 63 lower-case letters, digits or '-', with a letter or digit at each end",
        )?;
        require(
            "rules",
            !self.rules.is_empty(),
            "a webhook needs at least one rule",
        )?;
        each("rules", &self.rules, WebhookRule::validate)?;
        for (path, selector) in [
            ("objectSelector", &self.object_selector),
            ("namespaceSelector", &self.namespace_selector),
        ] {
            require(
                path,
                selector.expressions().is_some(),
                "a webhook's selector cannot use `<` or `>`",
            )?;
        }
        let conditions = &self.match_conditions;
        require(
            "matchConditions",
            conditions.len() <= MAX_MATCH_CONDITIONS,
            &format!("a webhook has at most {MAX_MATCH_CONDITIONS}"),
        )?;
        each("matchConditions", conditions, |condition| {
            at("name", text::check_plain_name(&condition.name))?;
            require(
                "expression",
                (1..=8192).contains(&condition.expression.len()),
                "an expression has 1 to 8192 bytes",
            )
        })?;
        unique(
            "matchConditions",
            conditions.iter().map(|condition| &condition.name),
        )?;
        require(
            "timeoutSeconds",
            (1..=30).contains(&self.timeout_seconds),
            "the timeout is 1 to 30 s",
        )?;
        require(
            "reinvoke",
            !self.reinvoke || self.type_ == WebhookType::Mutating,
            "only a mutating webhook is called again",
        )?;
        require(
            "workers",
            (1..=256).contains(&self.workers),
            "a webhook has 1 to 256 workers",
        )?;
        each("watches", &self.watches, |declared| {
            require(
                "triggers",
                declared.triggers.is_empty(),
                "a webhook has no queue, so its watches have no triggers",
            )?;
            watch(declared)
        })?;
        unique("watches", self.watches.iter().map(|watch| &watch.name))
    }
}

impl WebhookRule {
    fn validate(&self) -> Validation {
        at("resource", self.resource.validate())?;
        require(
            "resource",
            self.resource.to_string() != "leases.coordination.k8s.io",
            "a webhook on Leases can stop a whole cluster, even under the policy Ignore; use a ValidatingAdmissionPolicy",
        )?;
        if !self.subresource.is_empty() {
            at(
                "subresource",
                check_dns_name("subresource", &self.subresource),
            )?;
        }
        require(
            "operations",
            !self.operations.is_empty(),
            "a rule needs at least one operation",
        )
    }
}

impl ConversionDeclaration {
    /// How many objects of one kind are converted at once.
    #[doc(hidden)]
    pub const WORKERS: u32 = 4;

    /// The conversion of `resource` between `versions`.
    pub fn new(resource: ResourceType, versions: &[&str]) -> Self {
        Self {
            resource,
            versions: versions.iter().map(|version| (*version).into()).collect(),
        }
    }

    /// The name of the kind's CRD.
    pub fn name(&self) -> String {
        self.resource.to_string()
    }

    /// Checks what the types cannot express.
    #[doc(hidden)]
    pub fn validate(&self) -> Validation {
        at("resource", self.resource.validate())?;
        require(
            "resource",
            self.resource.group.contains('.'),
            "only a custom resource can be converted",
        )?;
        each("versions", &self.versions, |version| {
            at("", check_dns_name("version", version))
        })?;
        unique("versions", self.versions.iter())?;
        require(
            "versions",
            self.versions.len() > 1 && self.versions.contains(&self.resource.version),
            "list the hub version and at least one other",
        )
    }
}
