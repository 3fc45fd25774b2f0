//! Shows a candidate's webhooks the objects that exist. It finds those that the candidate would deny
//! or change, and those that do not survive conversion there and back, unless the serving revision
//! does the same.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use davit_cluster::{Client, resource_path};
use davit_core::{
    Key, ResourceType,
    cache::LabelSelector,
    guest::{
        declaration::{AdmissionOperation, ConversionDeclaration, WebhookType},
        grants::Namespaces,
        imports::ApiError,
    },
    webhook::{AdmissionRequest, ConversionRequest, WebhookError},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    change::Difference,
    findings::{Collector, Trouble},
    imports::is_outage,
    overlay::{ObjectId, Written},
    secret_reads::SecretReads,
};
use crate::{
    redaction::is_secret,
    webhooks::set::{LONGEST_TIMEOUT, WebhookSet, deadline_of},
};

const PAGE_SIZE: &str = "100";
const PAUSE_IN_OUTAGE: Duration = Duration::from_secs(2);
const OPERATIONS: [AdmissionOperation; 2] =
    [AdmissionOperation::Update, AdmissionOperation::Create];

pub(crate) struct ObjectRun {
    pub(crate) candidate: WebhookSet,
    pub(crate) serving: Option<WebhookSet>,
    pub(crate) client: Client,
    pub(crate) secrets: SecretReads,
}

/// The namespaces that each `namespaceSelector` selects.
type Selected = HashMap<LabelSelector, BTreeSet<String>>;

fn key_of(object: &Value) -> Key {
    let text = |field: &str| object["metadata"][field].as_str().unwrap_or_default();
    Key::new(text("namespace"), text("name"))
}

impl ObjectRun {
    /// Has no deadline. The error says why objects are missing from the findings.
    pub(crate) async fn run(
        &self,
        only_key: Option<&Key>,
        collector: &Mutex<Collector>,
    ) -> Result<(), String> {
        let selected = self.selected_namespaces().await?;
        let is_wanted = |object: &Value| only_key.is_none_or(|only| *only == key_of(object));
        for (kind, namespace, labels) in self.lists() {
            let mut pages = Pages::new(&self.client, kind, &namespace, labels);
            while let Some(objects) = pages.next().await? {
                for object in objects.into_iter().filter(is_wanted) {
                    self.review(kind, object, &selected, collector).await;
                }
            }
        }
        for conversion in self
            .candidate
            .conversions
            .iter()
            .map(|conversion| &conversion.declaration)
        {
            // The cluster may not serve the hub yet, and any version that it does serve will do.
            for version in [&conversion.resource.version]
                .into_iter()
                .chain(&conversion.versions)
            {
                let kind = ResourceType {
                    version: version.clone(),
                    ..conversion.resource.clone()
                };
                let mut pages = Pages::new(&self.client, &kind, "", String::new());
                while let Some(objects) = pages.next().await? {
                    for object in objects.into_iter().filter(is_wanted) {
                        self.convert(conversion, &object, collector).await;
                    }
                }
                if pages.is_served {
                    break;
                }
            }
        }
        Ok(())
    }

    /// What to list: a kind, a namespace or all, and a label selector.
    fn lists(&self) -> Vec<(&ResourceType, String, String)> {
        struct List<'a> {
            kind: &'a ResourceType,
            /// `None` for all.
            namespaces: Option<BTreeSet<String>>,
            labels: Option<&'a LabelSelector>,
        }
        let mut kinds: Vec<List> = Vec::new();
        for webhook in self.candidate.declarations() {
            for rule in webhook
                .rules
                .iter()
                .filter(|rule| rule.covers_stored_objects())
            {
                let reach = match self.candidate.grants.reach(webhook.type_, rule) {
                    Namespaces::All => None,
                    Namespaces::Only(names) => Some(names),
                };
                match kinds.iter_mut().find(|list| *list.kind == rule.resource) {
                    Some(List {
                        namespaces, labels, ..
                    }) => {
                        *namespaces = namespaces
                            .take()
                            .zip(reach)
                            .map(|(ours, theirs)| &ours | &theirs);
                        labels.take_if(|labels| **labels != webhook.object_selector);
                    }
                    None => kinds.push(List {
                        kind: &rule.resource,
                        namespaces: reach,
                        labels: Some(&webhook.object_selector),
                    }),
                }
            }
        }
        let lists = kinds.into_iter().flat_map(
            |List {
                 kind,
                 namespaces,
                 labels,
             }| {
                let namespaces = namespaces
                    .unwrap_or_else(|| [String::new()].into())
                    .into_iter();
                namespaces.map(move |namespace| {
                    (
                        kind,
                        namespace,
                        labels.map(ToString::to_string).unwrap_or_default(),
                    )
                })
            },
        );
        lists.collect()
    }

    async fn selected_namespaces(&self) -> Result<Selected, String> {
        let (mut selected, kind) = (
            Selected::new(),
            ResourceType::cluster_scoped("v1", "Namespace", "namespaces"),
        );
        let webhooks = self
            .serving
            .iter()
            .chain([&self.candidate])
            .flat_map(WebhookSet::declarations);
        for selector in Vec::from_iter(webhooks.map(|webhook| &webhook.namespace_selector)) {
            if selector.is_empty() || selected.contains_key(selector) {
                continue;
            }
            let (mut pages, names) = (
                Pages::new(&self.client, &kind, "", selector.to_string()),
                selected.entry(selector.clone()).or_default(),
            );
            while let Some(namespaces) = pages.next().await? {
                names.extend(
                    namespaces
                        .iter()
                        .map(|namespace| key_of(namespace).name().to_owned()),
                );
            }
        }
        Ok(selected)
    }

    async fn review(
        &self,
        kind: &ResourceType,
        object: Value,
        selected: &Selected,
        collector: &Mutex<Collector>,
    ) {
        let (mut changed, mut trouble) = (None, None);
        for operation in OPERATIONS {
            let new = admit(&self.candidate, kind, &object, operation, selected).await;
            if new.as_ref().is_ok_and(|new| *new == object) {
                continue;
            }
            let old = match &self.serving {
                Some(serving) => admit(serving, kind, &object, operation, selected).await,
                None => Ok(object.clone()),
            };
            match (old, new) {
                (Ok(old), Ok(new)) if old != new => changed = changed.or(Some(new)),
                (Ok(_), Err(new)) => trouble = trouble.or(Some(new)),
                _ => {}
            }
        }

        let (key, mut secrets) = (key_of(&object), self.secrets.take());
        if is_secret(kind) {
            secrets.add_from(object.to_string().as_bytes());
        }
        let id = ObjectId {
            resource: kind.to_string(),
            namespace: key.namespace().into(),
            name: key.name().into(),
            is_scale: false,
        };
        let written = changed.map(|changed| Written {
            resource: kind.clone(),
            before: Some(Arc::new(object)),
            current: Some(Arc::new(changed)),
            is_deleted: false,
            is_estimate: false,
        });
        let differences = Vec::from_iter(
            written
                .as_ref()
                .map(|written| Difference::update(&id, written)),
        );
        let mut collector = collector.lock();
        collector.findings.counts.keys += 1;
        collector.add(
            (&format!("{}/webhooks", self.candidate.component), &key),
            differences,
            trouble,
            || secrets,
        );
    }

    async fn convert(
        &self,
        conversion: &ConversionDeclaration,
        object: &Value,
        collector: &Mutex<Collector>,
    ) {
        let mut trouble = None;
        for version in &conversion.versions {
            let api_version = format!("{}/{version}", conversion.resource.group);
            let Some(Err(loss)) = round_trip(&self.candidate, object, &api_version).await else {
                continue;
            };
            let was_lost = match &self.serving {
                Some(serving) => {
                    round_trip(serving, object, &api_version).await == Some(Err(loss.clone()))
                }
                None => false,
            };
            if !was_lost {
                let kind = &conversion.resource.kind;
                trouble = Some(Trouble::Failed(format!(
                    "the {kind} does not survive conversion to {version} and back: {loss}"
                )));
            }
        }
        let (mut collector, secrets) = (collector.lock(), self.secrets.take());
        collector.findings.counts.keys += 1;
        let origin = format!("{}/{}", self.candidate.component, conversion.name());
        collector.add((&origin, &key_of(object)), Vec::new(), trouble, || secrets);
    }
}

/// Passes `object` through the mutating and then the validating webhooks, as the API server would
/// in a dry run. Match conditions are taken to hold.
async fn admit(
    webhooks: &WebhookSet,
    kind: &ResourceType,
    stored: &Value,
    operation: AdmissionOperation,
    selected: &Selected,
) -> Result<Value, Trouble> {
    let (mut object, key) = (stored.clone(), key_of(stored));
    let namespace = if kind.to_string() == "namespaces" {
        key.name()
    } else {
        key.namespace()
    };
    let mut ordered = Vec::from_iter(webhooks.declarations().filter(|webhook| {
        namespace.is_empty()
            || selected
                .get(&webhook.namespace_selector)
                .is_none_or(|names| names.contains(namespace))
    }));
    ordered.sort_by_key(|webhook| webhook.type_ == WebhookType::Validating);
    for webhook in ordered {
        let request = json!({
            "uid": "shadow",
            "kind": {"group": kind.group, "version": kind.version, "kind": kind.kind},
            "resource": {"group": kind.group, "version": kind.version, "resource": kind.plural},
            "namespace": key.namespace(),
            "name": key.name(),
            "operation": operation,
            "userInfo": {"username": "davit:shadow"},
            "dryRun": true,
            "object": object,
            "oldObject": (operation == AdmissionOperation::Update).then_some(stored),
        });
        let request =
            AdmissionRequest::parse(request.to_string().into()).map_err(Trouble::Inconclusive)?;
        let outcome = webhooks
            .admit(
                (webhook.type_, &webhook.name),
                &request,
                (Instant::now(), LONGEST_TIMEOUT),
            )
            .await;
        let subject = format!("{} on this {}", webhook.name, kind.kind);
        let outcome = outcome.map_err(|error| match error {
            WebhookError::Unavailable(_) => Trouble::Inconclusive(format!("{subject}: {error}")),
            _ => Trouble::Failed(format!("{subject}: {error}")),
        })?;
        if let Some(message) = outcome.denial() {
            return Err(Trouble::Denied(format!("{subject}: {message}")));
        }
        object = outcome.changed_object().cloned().unwrap_or(object);
    }
    Ok(object)
}

/// `None` if `webhooks` cannot convert `object` to `api_version`, or need not.
async fn round_trip(
    webhooks: &WebhookSet,
    object: &Value,
    api_version: &str,
) -> Option<Result<(), String>> {
    let own_version = object["apiVersion"]
        .as_str()
        .filter(|own| *own != api_version)?;
    let mut converted = object.to_string();
    for wanted in [api_version, own_version] {
        let request =
            ConversionRequest::new("shadow".into(), wanted.into(), [converted.into()]).ok()?;
        webhooks.conversion_for(&request)?;
        converted = match webhooks
            .convert(&request, deadline_of(Instant::now(), LONGEST_TIMEOUT))
            .await
        {
            Ok(objects) => objects.first()?.get().into(),
            Err(error) => return Some(Err(error.to_string())),
        };
    }
    let mut after: Value = serde_json::from_str(&converted).unwrap_or_default();
    // Of the metadata, the API server takes only labels and annotations from a conversion.
    let mut metadata = object["metadata"].clone();
    for field in ["labels", "annotations"] {
        metadata[field] = after["metadata"][field].clone();
    }
    after
        .as_object_mut()
        .map(|after| after.insert("metadata".into(), metadata));
    Some(
        first_loss(object, &after).map_or(Ok(()), |path| Err(format!("{path} is lost or changed"))),
    )
}

/// The path of a value that `before` has and `after` lacks. Empty maps and lists are no loss.
fn first_loss(before: &Value, after: &Value) -> Option<String> {
    match before {
        Value::Object(fields) => fields
            .iter()
            .find_map(|(name, value)| Some(format!(".{name}{}", first_loss(value, &after[name])?))),
        Value::Array(items) => items.iter().enumerate().find_map(|(position, item)| {
            Some(format!(
                "[{position}]{}",
                first_loss(item, &after[position])?
            ))
        }),
        Value::Null => None,
        Value::Number(number) if after.is_f64() && number.as_f64() == after.as_f64() => None,
        _ => (before != after).then(String::new),
    }
}

/// A live list, a page at a time.
struct Pages<'a> {
    client: &'a Client,
    kind: &'a ResourceType,
    path: String,
    labels: String,
    /// `None` after the last page.
    token: Option<String>,
    is_served: bool,
}

impl<'a> Pages<'a> {
    fn new(client: &'a Client, kind: &'a ResourceType, namespace: &str, labels: String) -> Self {
        Self {
            client,
            kind,
            path: resource_path(kind, namespace, "", ""),
            labels,
            token: Some(String::new()),
            is_served: false,
        }
    }

    async fn next(&mut self) -> Result<Option<Vec<Value>>, String> {
        let Some(token) = self.token.take() else {
            return Ok(None);
        };
        let parameters = [
            ("limit", PAGE_SIZE),
            ("labelSelector", &self.labels),
            ("continue", &token),
        ];
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(parameters)
            .finish();
        let mut page = loop {
            match self
                .client
                .get::<Value>(&format!("{}?{query}", self.path))
                .await
            {
                Ok(page) => break page,
                Err(error) if error.is_not_found() => return Ok(None),
                Err(error) if is_outage(&error, true) => sleep(PAUSE_IN_OUTAGE).await,
                Err(error) => match continuation(&error) {
                    Some(token) => {
                        self.token = Some(token);
                        return Ok(Some(Vec::new()));
                    }
                    None => {
                        return Err(format!(
                            "the {} for its webhooks cannot be listed: {error}",
                            self.kind
                        ));
                    }
                },
            }
        };
        self.token = page["metadata"]["continue"]
            .as_str()
            .filter(|token| !token.is_empty())
            .map(Into::into);
        self.is_served = true;
        let mut objects = page["items"]
            .as_array_mut()
            .map(std::mem::take)
            .unwrap_or_default();
        for object in objects.iter_mut().filter_map(Value::as_object_mut) {
            object.insert("apiVersion".into(), self.kind.api_version().into());
            object.insert("kind".into(), self.kind.kind.as_str().into());
        }
        Ok(Some(objects))
    }
}

/// When a list's snapshot expires, the server offers to go on in a newer one.
fn continuation(error: &ApiError) -> Option<String> {
    let status: Value =
        serde_json::from_slice(error.status.as_ref().filter(|_| error.code == 410)?).ok()?;
    status["metadata"]["continue"].as_str().map(Into::into)
}
