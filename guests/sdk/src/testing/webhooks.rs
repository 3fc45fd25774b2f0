//! Runs a component's webhooks and conversions in a [`Harness`].

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Harness, host::Host, logs, selector::matches_labels};
use crate::{
    Change, Kind, Operation, Result, Webhook,
    bindings::exports::davit::controller::admission::Decision, json,
};

/// What the webhooks made of one request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Admitted<T> {
    /// The object after all defaulting. For a delete, the old one.
    pub object: T,
    /// The message of the denial, if a webhook has denied the request.
    pub denial: Option<String>,
    /// The fields that the denial names, in order.
    pub invalid_fields: Vec<String>,
    /// Of all webhooks that ran.
    pub warnings: Vec<String>,
}

fn is_of(kind: &Kind, object: &Value) -> bool {
    object["apiVersion"] == kind.api_version() && object["kind"] == kind.kind
}

impl Harness {
    /// Sets who makes the requests of [`Self::admit`].
    pub fn set_user(&mut self, name: &str, groups: &[&str]) {
        let user = &mut self.state.get_mut().user;
        (user.username, user.groups) = (
            Some(name.into()),
            Some(groups.iter().map(|group| (*group).into()).collect()),
        );
    }

    /// Passes a change through the mutating and then the validating webhooks, and stores nothing.
    /// Rules and `labels` apply, but neither namespace labels nor match conditions. `T` may be a
    /// `serde_json::Value`, to test fields that the webhook's type lacks. Fails if a webhook does.
    pub fn admit<T: Serialize + DeserializeOwned>(
        &mut self,
        change: Change<T>,
    ) -> Result<Admitted<T>> {
        self.begin();
        let (operation, old, mut new) = match change.try_map(|object| json::tree(&object))? {
            Change::Added(new) => (Operation::Create, None, Some(new)),
            Change::Updated(old, new) => (Operation::Update, Some(old), Some(new)),
            Change::Deleted(old) => (Operation::Delete, Some(old), None),
        };
        let first = new.clone().or(old.clone()).unwrap_or_default();
        let (key, mut warnings, mut status) = (json::key_of(&first), Vec::new(), Value::Null);
        let mut webhooks = Vec::from_iter(&self.component.webhooks);
        webhooks.sort_by_key(|webhook| webhook.type_ != Webhook::MUTATING);
        for webhook in webhooks {
            let mut rules = webhook.rules.iter();
            let rule = rules.find(|rule| {
                is_of(&rule.resource, &first)
                    && rule.subresource.is_empty()
                    && rule.operations.contains(&operation)
            });
            let selected = old
                .iter()
                .chain(&new)
                .map(|object| matches_labels(&webhook.object_selector, object));
            let is_selected = selected.collect::<Result<Vec<_>>>()?.contains(&true);
            let Some(Kind {
                group,
                version,
                kind,
                ..
            }) = rule.filter(|_| is_selected).map(|rule| &rule.resource)
            else {
                continue;
            };
            let request = json::encode(&json!({
                "kind": {"group": group, "version": version, "kind": kind},
                "namespace": key.namespace,
                "name": key.name,
                "operation": operation,
                "userInfo": self.state.borrow().user,
                "object": new,
                "oldObject": old,
            }))?;
            let name = &webhook.scope.name;
            let host = Host::new(&self.state, &self.component, name);
            let answer = logs::capture(&mut self.logs, || {
                self.component.admit(name, host, &request)
            })?;
            warnings.extend(answer.warnings);
            match answer.decision {
                Decision::Replace(object) => new = Some(json::decode(&object)?),
                Decision::Deny(json) => {
                    status = json::decode(&json)?;
                    break;
                }
                Decision::Allow | Decision::Patch(_) => {}
            }
        }
        let causes = status["details"]["causes"].as_array().into_iter().flatten();
        Ok(Admitted {
            object: json::decode(&json::encode(&new.or(old))?)?,
            denial: status["message"].as_str().map(Into::into),
            invalid_fields: causes
                .filter_map(|cause| cause["field"].as_str())
                .map(Into::into)
                .collect(),
            warnings,
        })
    }

    /// Converts an object to `version`, such as `v2`. `T` is that version's type, or a
    /// `serde_json::Value`.
    pub fn convert<T: DeserializeOwned>(
        &mut self,
        object: &impl Serialize,
        version: &str,
    ) -> Result<T> {
        let object = json::tree(object)?;
        let group = object["apiVersion"]
            .as_str()
            .and_then(|text| text.split('/').next())
            .unwrap_or_default();
        let mut conversions = self.component.conversions.iter();
        let conversion = conversions.find(|conversion| {
            conversion.resource.group == group && object["kind"] == conversion.resource.kind
        });
        let name = &conversion
            .ok_or("`setup` declares no conversion of this kind")?
            .scope
            .name;
        let (host, json) = (
            Host::new(&self.state, &self.component, name),
            json::encode(&object)?,
        );
        let converted = logs::capture(&mut self.logs, || {
            self.component
                .convert(name, host, json, &format!("{group}/{version}"))
        });
        json::decode(&converted?)
    }
}
