//! The host's mutating and validating webhook configurations. Each holds the webhooks of all its
//! components, so that its name is known to RBAC, and no component's entries can be left behind.

use std::collections::BTreeMap;

use davit_cluster::Client;
use davit_core::{
    ResourceType,
    guest::{
        declaration::{WebhookDeclaration, WebhookType},
        grants::{Namespaces, WebhookGrants},
        imports::ApiError,
    },
};
use serde_json::{Value, json};

use super::{Pass, object::Object};
use crate::webhooks::{
    certificates::Trust,
    options::Address,
    own_objects::{HostId, OwnObjects},
    path::WebhookPath,
    routes::RouteState,
};

pub(crate) const GROUP: &str = "admissionregistration.k8s.io";
pub(crate) const TYPES: [WebhookType; 2] = [WebhookType::Mutating, WebhookType::Validating];

pub(crate) fn resource(type_: WebhookType) -> ResourceType {
    let kind = format!("{type_:?}WebhookConfiguration");
    ResourceType::cluster_scoped(&format!("{GROUP}/v1"), &kind, &(kind.to_lowercase() + "s"))
}

pub(super) fn object(client: &Client, host: &HostId, type_: WebhookType) -> Object {
    Object::new(
        client.clone(),
        resource(type_),
        "",
        &host.configuration_name(),
    )
}

/// A component's name as a DNS label. A digest keeps apart the names that had to be changed.
fn label_of(component: &str) -> String {
    if davit_core::text::check_namespace(component).is_ok() {
        return component.into();
    }
    let plain: String = component
        .chars()
        .filter(char::is_ascii_alphanumeric)
        .take(50)
        .collect();
    let digest = davit_wasm::digest(component.as_bytes());
    format!(
        "{}-{}",
        plain.to_ascii_lowercase(),
        &digest[digest.len() - 8..]
    )
}

fn selector(expressions: Vec<Value>) -> Value {
    if expressions.is_empty() {
        json!({})
    } else {
        json!({"matchExpressions": expressions})
    }
}

/// One item of `webhooks`, narrowed to the grants and without its `caBundle`. It spells out every
/// default, so that it equals what the API server stores.
fn entry(
    component: &str,
    webhook: &WebhookDeclaration,
    grants: &WebhookGrants,
    own: &OwnObjects,
    address: &Address,
) -> Option<Value> {
    let (mut rules, mut namespaces) = (Vec::new(), Some(std::collections::BTreeSet::new()));
    for rule in &webhook.rules {
        match grants.reach(webhook.type_, rule) {
            Namespaces::Only(names) if names.is_empty() => continue,
            Namespaces::Only(names) => namespaces
                .iter_mut()
                .for_each(|all| all.extend(names.clone())),
            Namespaces::All => namespaces = None,
        }
        let (kind, slash) = (
            &rule.resource,
            if rule.subresource.is_empty() { "" } else { "/" },
        );
        rules.push(json!({
            "apiGroups": [kind.group],
            "apiVersions": [kind.version],
            "resources": [format!("{}{slash}{}", kind.plural, rule.subresource)],
            "operations": rule.operations,
            "scope": if kind.namespaced { "Namespaced" } else { "Cluster" },
        }));
    }
    rules.first()?;
    let mut namespace_tests = webhook.namespace_selector.expressions()?;
    namespace_tests.extend(namespaces.map(
        |names| json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": names}),
    ));
    let path = WebhookPath {
        type_: Some(webhook.type_),
        component,
        name: &webhook.name,
    };
    let mut entry = json!({
        "name": format!("{}.{}.davit.example", webhook.name, label_of(component)),
        "admissionReviewVersions": ["v1"],
        "clientConfig": address.client_config(&path.to_string()),
        "failurePolicy": webhook.failure_policy,
        "matchPolicy": "Equivalent",
        "namespaceSelector": selector(namespace_tests),
        "objectSelector": selector(webhook.object_selector.expressions()?),
        "rules": rules,
        "sideEffects": "None",
        "timeoutSeconds": webhook.timeout_seconds,
    });
    let declared = webhook
        .match_conditions
        .iter()
        .map(|condition| json!(condition));
    let conditions = Vec::from_iter(own.match_condition(webhook).into_iter().chain(declared));
    if !conditions.is_empty() {
        entry["matchConditions"] = conditions.into();
    }
    if webhook.type_ == WebhookType::Mutating {
        entry["reinvocationPolicy"] = if webhook.reinvoke {
            "IfNeeded"
        } else {
            "Never"
        }
        .into();
    }
    Some(entry)
}

/// `None` while no revision serves, in which case the component's stored entries stay.
fn entries_of(state: &RouteState, type_: WebhookType, address: &Address) -> Option<Vec<Value>> {
    let serving = state.revisions.serving.as_ref()?;
    let of_type = serving
        .declarations()
        .filter(|webhook| webhook.type_ == type_);
    let entry = |webhook| {
        entry(
            &serving.component,
            webhook,
            &state.settings.grants,
            &serving.own_objects,
            address,
        )
    };
    Some(of_type.filter_map(entry).collect())
}

/// The entries of `wanted`'s components, in their order. Those of any other component go.
fn merged(
    stored: &[Value],
    wanted: &BTreeMap<&str, Option<Vec<Value>>>,
    address: &Address,
) -> Vec<Value> {
    let kept = |component: &str| {
        let readdress = |entry: &Value| {
            let path = WebhookPath::of_client_config(&entry["clientConfig"])
                .filter(|path| path.component == component)?;
            let mut entry = entry.clone();
            entry["clientConfig"] = address.client_config(&path.to_string());
            Some(entry)
        };
        Vec::from_iter(stored.iter().filter_map(readdress))
    };
    wanted
        .iter()
        .flat_map(|(component, entries)| entries.clone().unwrap_or_else(|| kept(component)))
        .collect()
}

impl Pass<'_> {
    /// The leader decides the entries. Any replica adds the CAs that it needs. Returns each registered
    /// path, with whether this replica has its webhook, if that is known yet.
    pub(super) async fn register(
        &mut self,
        client: &Client,
        type_: WebhookType,
        address: &Address,
        trust: &Trust,
    ) -> Option<BTreeMap<String, Option<bool>>> {
        let object = object(client, self.host, type_);
        let states = self.states;
        let mut wanted: BTreeMap<_, _> = states
            .iter()
            .map(|(name, state)| (name.as_str(), entries_of(state, type_, address)))
            .collect();
        let concerned = Vec::from_iter(wanted.iter().filter_map(|(name, entries)| {
            Some((
                *name,
                entries.clone().filter(|entries| !entries.is_empty())?,
            ))
        }));

        let mut result = self.write(&object, &wanted, address, trust).await;
        // One component's mistake, such as in a CEL expression, must not hold up the others.
        if result.as_ref().is_err_and(|error| error.code == 422) {
            for (component, entries) in &concerned {
                if let Err(error) = object.try_out(json!({"webhooks": entries})).await {
                    self.fail(
                        component,
                        format!("the API server refuses its webhooks: {error}"),
                    );
                    wanted.insert(component, None);
                }
            }
            result = self.write(&object, &wanted, address, trust).await;
        }

        match result {
            Ok(stored) => {
                self.is_in_use |= !stored.is_empty();
                self.client_configs
                    .extend(stored.first().map(|first| first["clientConfig"].clone()));
                let is_stored = |entry: &Value| {
                    let is_same = |stored: &Value| {
                        ["name", "rules", "objectSelector"]
                            .iter()
                            .all(|field| stored[field] == entry[field])
                    };
                    stored.iter().any(is_same)
                };
                let missing = concerned
                    .iter()
                    .filter(|(_, entries)| !entries.iter().all(is_stored));
                self.incomplete
                    .extend(missing.map(|(component, _)| component.to_string()));
                let paths = stored
                    .iter()
                    .filter_map(|entry| WebhookPath::of_client_config(&entry["clientConfig"]));
                let has = |path: &WebhookPath<'_>| match states.get(path.component) {
                    Some(state) => state.has_webhook(type_, path.name),
                    None if self.is_unlisted(path.component) => None,
                    None => Some(false),
                };
                // A leader has just removed what it lacks.
                Some(
                    paths
                        .map(|path| {
                            (
                                path.to_string(),
                                has(&path).filter(|has| *has || !self.leads),
                            )
                        })
                        .collect(),
                )
            }
            Err(error) => {
                self.has_reached_all = false;
                self.note_error(
                    concerned.iter().map(|(component, _)| *component),
                    &object,
                    &error,
                );
                None
            }
        }
    }

    /// Returns the entries as they were before the write.
    async fn write(
        &mut self,
        object: &Object,
        wanted: &BTreeMap<&str, Option<Vec<Value>>>,
        address: &Address,
        trust: &Trust,
    ) -> Result<Vec<Value>, ApiError> {
        let live = object.get().await?;
        let stored = live
            .as_ref()
            .and_then(|live| live["webhooks"].as_array().cloned())
            .unwrap_or_default();
        let mut entries = if self.leads {
            let mut wanted = wanted.clone();
            let paths = stored
                .iter()
                .filter_map(|entry| WebhookPath::of_client_config(&entry["clientConfig"]));
            wanted.extend(
                paths
                    .filter(|path| self.is_unlisted(path.component))
                    .map(|path| (path.component, None)),
            );
            merged(&stored, &wanted, address)
        } else {
            stored.clone()
        };
        let bundle = trust.bundle(
            stored
                .first()
                .map_or(&Value::Null, |first| &first["clientConfig"]),
            self.leads,
        );
        for entry in &mut entries {
            entry["clientConfig"]["caBundle"] = bundle.clone();
        }
        if entries == stored {
            return Ok(stored);
        }
        let count = entries.len();
        match live {
            None => drop(object.create(json!({"webhooks": entries})).await?),
            Some(live) if entries.is_empty() => object.delete(&live).await?,
            Some(mut live) => {
                live["webhooks"] = entries.into();
                let version = &object.replace(&live).await?["metadata"]["resourceVersion"];
                if *version == live["metadata"]["resourceVersion"] {
                    return Ok(stored);
                }
            }
        }
        tracing::info!(webhooks = count, "updated {object}");
        self.has_written = true;
        Ok(stored)
    }
}
