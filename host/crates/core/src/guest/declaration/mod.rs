//! What a component's `setup` returns. The JSON Schema in `wit/` is generated from these types.

mod crd;
#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;
mod validate;
mod webhooks;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

pub use self::{
    crd::Crd,
    webhooks::{
        AdmissionOperation, ConversionDeclaration, FailurePolicy, MatchCondition,
        WebhookDeclaration, WebhookRule, WebhookType,
    },
};
use crate::{
    ResourceType,
    cache::{FieldSelector, LabelSelector},
};

/// Everything that a component asks of the host.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Declaration {
    /// A component needs at least one controller, webhook or conversion.
    #[serde(default)]
    pub controllers: Vec<ControllerDeclaration>,
    /// Admission webhooks, which the `admission` export answers. Mutating ones run in this order.
    #[serde(default)]
    pub webhooks: Vec<WebhookDeclaration>,
    /// Custom resources whose versions the `conversion` export converts.
    #[serde(default)]
    pub conversions: Vec<ConversionDeclaration>,
    /// The CustomResourceDefinitions of the component's own kinds. The host sets their `conversion`.
    #[serde(default)]
    pub crds: Vec<Crd>,
    /// What the `client` import may do. Reading a declared watch from the cache needs nothing here.
    #[serde(default)]
    pub permissions: Vec<Permission>,
    /// Where outbound HTTP may go: `host`, `host:port` or `*.domain`. Without a port, the scheme's own.
    #[serde(default)]
    pub hosts: Vec<String>,
    /// Outbound HTTP may also go to every host that the operator's `grants` list.
    #[serde(default)]
    pub granted_hosts: bool,
    /// Which calls share an instance, and so its memory.
    #[serde(default)]
    pub instances: InstanceSharing,
    /// Health checks that the component reports.
    #[serde(default)]
    pub checks: Vec<CheckDeclaration>,
    /// Metrics that the component reports.
    #[serde(default)]
    pub metrics: Vec<MetricDeclaration>,
}

/// Which calls share an instance.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum InstanceSharing {
    /// Each controller, filter, index and webhook has its own, which go after a minute unused.
    #[default]
    Separate,
    /// For large guests. Controllers share instances, and so do filters and indexes, and webhooks.
    /// One of each kind stays when unused. Equal watches share their indexes.
    Shared,
    /// As `shared`, but all syncs and filters take turns in one instance, which can so keep state.
    /// When it is lost, and in a new term as leader, a new one starts and every key is queued.
    Single,
}

/// One queue and the workers that drain it.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ControllerDeclaration {
    /// Unique in the component. The queue, backoff counts and timers outlive a swap under this name.
    pub name: String,
    /// How many keys are synced at once.
    #[serde(default = "one")]
    #[schemars(range(min = 1, max = 256))]
    pub workers: u32,
    /// The objects that it follows.
    #[serde(default)]
    pub watches: Vec<WatchDeclaration>,
    /// Keys to queue at the start, after a swap, on gaining leadership and at each resync.
    #[serde(default)]
    pub initial_keys: Vec<DeclaredKey>,
    /// A key is dropped after one attempt more than this. Without it, retries never end.
    pub max_retries: Option<u32>,
    /// Replays the cache through the triggers this often, in milliseconds.
    #[schemars(range(min = 1000))]
    pub resync_ms: Option<u64>,
    /// Replaces the default backoff, which doubles from 5 ms to 1000 s.
    pub backoff: Option<Backoff>,
    /// What the `watchdog` import checks.
    pub watchdog: Option<WatchdogDeclaration>,
}

/// A key. Both parts empty is the singleton.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct DeclaredKey {
    /// The namespace.
    pub namespace: String,
    /// The name.
    pub name: String,
}

/// A per-key backoff that doubles.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Backoff {
    /// The first delay, in milliseconds.
    #[schemars(range(min = 1))]
    pub base_ms: u64,
    /// The longest delay, in milliseconds.
    pub max_ms: u64,
}

/// Objects to cache, and what their changes queue.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[non_exhaustive]
pub struct WatchDeclaration {
    /// Unique in the controller; the `cache` import reads by this name.
    pub name: String,
    /// The kind.
    pub resource: ResourceType,
    /// One namespace. Without it, all that the operator allows.
    pub namespace: Option<String>,
    /// Narrows by label.
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(with = "String")]
    pub label_selector: LabelSelector,
    /// Narrows by field.
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(with = "String")]
    pub field_selector: FieldSelector,
    /// Caches `metadata` alone.
    #[serde(default)]
    pub metadata_only: bool,
    /// Keeps `metadata.managedFields`.
    #[serde(default)]
    pub managed_fields: bool,
    /// The watch is empty, rather than awaited, while the cluster does not serve the kind.
    #[serde(default)]
    pub optional: bool,
    /// Syncs may start before this watch has its first list; until then, reading it fails.
    #[serde(default)]
    pub skip_sync: bool,
    /// Updates that leave `metadata.generation` unchanged trigger nothing but readers.
    #[serde(default)]
    pub only_generation_changes: bool,
    /// What a change queues. With none, the watch only fills the cache.
    #[serde(default)]
    pub triggers: Vec<TriggerDeclaration>,
    /// Names of indexes, which the `indexer` export computes.
    #[serde(default)]
    pub indexes: Vec<String>,
}

/// Which keys a change queues.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub enum TriggerDeclaration {
    /// The object's own key.
    OwnKey,
    /// The key of the object's controlling owner, if that is of this kind.
    Owner(ResourceType),
    /// The singleton.
    Singleton,
    /// Whatever the `filter` export returns.
    Filter,
    /// Every key whose last sync read the object, found it absent, or listed a set that it touches.
    Readers,
}

/// A watchdog for each namespace in which the controller asks for a guard.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[non_exhaustive]
pub struct WatchdogDeclaration {
    /// Who makes the check.
    pub checker: CheckerKind,
    /// Milliseconds between checks; 30 s by default.
    #[schemars(range(min = 100))]
    pub interval_ms: Option<u64>,
    /// Milliseconds that a check may take; 2 min by default.
    #[schemars(range(min = 100))]
    pub timeout_ms: Option<u64>,
    /// Milliseconds after which an unused watchdog is removed; 10 min by default.
    #[schemars(range(min = 100))]
    pub idle_timeout_ms: Option<u64>,
}

/// Who makes a watchdog's check.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub enum CheckerKind {
    /// The `checker` export.
    Guest,
    /// Gardener's owner check: the `OWNER-owner` DNSRecord, then a TXT lookup.
    DnsOwner,
}

/// One rule, as in RBAC.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Permission {
    /// The API group; empty for the core group, `*` for all.
    #[serde(default)]
    pub group: String,
    /// The plural name; `*` for all.
    pub resource: String,
    /// Such as `status`; empty for the object itself.
    #[serde(default)]
    pub subresource: String,
    /// At least one verb.
    pub verbs: Vec<Verb>,
    /// Only objects with these names; empty for all.
    #[serde(default)]
    pub names: Vec<String>,
    /// Only in these namespaces; empty for all.
    #[serde(default)]
    pub namespaces: Vec<String>,
}

/// What a call does, or what else the API server checks during one, by RBAC's name for it.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Verb {
    Get,
    List,
    Create,
    Update,
    Patch,
    Delete,
    DeleteCollection,
    Bind,
    Escalate,
    Impersonate,
    Approve,
    Sign,
    Attest,
    Use,
}

impl Verb {
    /// As RBAC spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Create => "create",
            Self::Update => "update",
            Self::Patch => "patch",
            Self::Delete => "delete",
            Self::DeleteCollection => "deletecollection",
            Self::Bind => "bind",
            Self::Escalate => "escalate",
            Self::Impersonate => "impersonate",
            Self::Approve => "approve",
            Self::Sign => "sign",
            Self::Attest => "attest",
            Self::Use => "use",
        }
    }

    /// Whether a call can have this verb. The others allow no call by themselves.
    pub fn is_call(self) -> bool {
        !Self::NOT_CALLS.contains(&self)
    }

    pub(crate) const NOT_CALLS: [Self; 7] = [
        Self::Bind,
        Self::Escalate,
        Self::Impersonate,
        Self::Approve,
        Self::Sign,
        Self::Attest,
        Self::Use,
    ];
}

/// A health check that the component reports through the `health` import.
#[derive(Clone, Debug, Deserialize, Eq, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[non_exhaustive]
pub struct CheckDeclaration {
    /// Unique in the component. Probes show it as `COMPONENT/NAME`.
    pub name: String,
    /// Which probe it belongs to.
    pub probe: Probe,
    /// On the leader, the check fails until its first report, rather than passing.
    #[serde(default)]
    pub await_report: bool,
}

/// One of the two probes.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, JsonSchema, Ord, PartialEq, PartialOrd)]
#[serde(rename_all = "camelCase")]
pub enum Probe {
    /// Its failure restarts the whole host.
    Liveness,
    /// Its failure marks the host not ready.
    Readiness,
}

/// A metric that the component reports through the `metrics` import.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[non_exhaustive]
pub struct MetricDeclaration {
    /// The exported name, verbatim. The host adds the label `component`.
    pub name: String,
    /// Its type.
    pub kind: MetricKind,
    /// One sentence on what it measures.
    pub help: String,
    /// Label names.
    #[serde(default)]
    pub labels: Vec<String>,
    /// A histogram's upper bounds, ascending; Prometheus's defaults if empty.
    #[serde(default)]
    pub buckets: Vec<f64>,
}

/// A Prometheus metric type.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs)]
pub enum MetricKind {
    Counter,
    Gauge,
    Histogram,
}

/// Shortens an error's text, because Serde quotes the guest's input in full.
fn shortened(text: &impl ToString) -> String {
    crate::text::truncate(&text.to_string(), 1024).into()
}

fn one() -> u32 {
    1
}

fn parsed<'de, D: Deserializer<'de>, T: std::str::FromStr<Err = crate::InvalidInput>>(
    deserializer: D,
) -> Result<T, D::Error> {
    String::deserialize(deserializer)?
        .parse()
        .map_err(serde::de::Error::custom)
}

/// What is wrong with a declaration, and where.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[error("the declaration is invalid at `{path}`: {problem}; fix what the guest's `setup` returns")]
#[non_exhaustive]
pub struct DeclarationError {
    /// Such as `controllers[0].workers`.
    pub path: String,
    /// What is wrong there.
    pub problem: String,
}

impl Declaration {
    /// Parses and validates.
    pub fn parse(json: &[u8]) -> Result<Self, DeclarationError> {
        // CRDs that embed a pod template have about a megabyte each.
        const MAX_BYTES: usize = 8 << 20;
        let at_root = |problem| DeclarationError {
            path: ".".into(),
            problem,
        };
        if json.len() > MAX_BYTES {
            return Err(at_root(format!("the JSON has more than {MAX_BYTES} bytes")));
        }
        let mut deserializer = serde_json::Deserializer::from_slice(json);
        let declaration: Self =
            serde_path_to_error::deserialize(&mut deserializer).map_err(|error| {
                let (path, problem) = (shortened(error.path()), shortened(error.inner()));
                // A top-level field without a name has no path.
                if path.is_empty() {
                    at_root(problem)
                } else {
                    DeclarationError { path, problem }
                }
            })?;
        deserializer
            .end()
            .map_err(|error| at_root(error.to_string()))?;
        declaration.validate()?;
        Ok(declaration)
    }

    /// The watches of all controllers and webhooks.
    pub fn watches(&self) -> impl Iterator<Item = &WatchDeclaration> + Clone {
        let of_controllers = self
            .controllers
            .iter()
            .flat_map(|controller| &controller.watches);
        of_controllers.chain(self.webhooks.iter().flat_map(|webhook| &webhook.watches))
    }

    /// Whether the component has an admission webhook or a conversion.
    pub fn has_webhooks(&self) -> bool {
        !(self.webhooks.is_empty() && self.conversions.is_empty())
    }

    /// Whether the component can run only with a cluster.
    pub fn needs_cluster(&self) -> bool {
        let reads_records = |controller: &ControllerDeclaration| {
            controller
                .watchdog
                .is_some_and(|watchdog| watchdog.checker == CheckerKind::DnsOwner)
        };
        !self.permissions.is_empty()
            || self.has_webhooks()
            || self
                .controllers
                .iter()
                .any(|controller| !controller.watches.is_empty() || reads_records(controller))
    }
}
