//! Objects in memory, with as much of the API server's bookkeeping as a sync can notice.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::selector;
use crate::{
    Error, Key, Kind, Result,
    api::{Operation, Request},
    bindings::davit::controller::client::PatchType,
    json,
};

/// The API version, the kind and the key.
type Id = (String, String, Key);

#[derive(Clone, Default)]
pub(super) struct Store {
    objects: BTreeMap<Id, Value>,
    version: u64,
}

fn id(kind: &Kind, key: &Key) -> Id {
    (kind.api_version(), kind.kind.clone(), key.clone())
}

fn has_finalizers(object: &Value) -> bool {
    object["metadata"]["finalizers"]
        .as_array()
        .is_some_and(|finalizers| !finalizers.is_empty())
}

/// Sets a field, or removes it for null.
fn set(object: &mut Value, field: &str, value: &Value) {
    json_patch::merge(object, &json!({field: null}));
    json_patch::merge(object, &json!({field: value}));
}

fn check_preconditions(old: &Value, uid: Option<&str>, version: Option<&str>) -> Result<()> {
    let holds =
        |field, wanted: Option<&str>| wanted.is_none_or(|wanted| old["metadata"][field] == wanted);
    if holds("uid", uid) && holds("resourceVersion", version) {
        return Ok(());
    }
    Err(Error::refusal(
        409,
        "Conflict",
        format!("{} has been modified", json::key_of(old)),
    ))
}

impl Store {
    pub(super) fn get(&self, kind: &Kind, key: &Key) -> Option<&Value> {
        self.objects.get(&id(kind, key))
    }

    fn require(&self, kind: &Kind, key: &Key) -> Result<Value> {
        self.get(kind, key)
            .cloned()
            .ok_or_else(|| Error::refusal(404, "NotFound", format!("{kind} {key} not found")))
    }

    pub(super) fn list(
        &self,
        kind: &Kind,
        namespace: &str,
        labels: &str,
        fields: &str,
    ) -> Result<Vec<Value>> {
        let mut found = vec![];
        for ((api_version, name, key), object) in &self.objects {
            if (api_version, name) == (&kind.api_version(), &kind.kind)
                && (namespace.is_empty() || namespace == key.namespace)
                && selector::matches_labels(labels, object)?
                && selector::matches_fields(fields, object)?
            {
                found.push(object.clone());
            }
        }
        Ok(found)
    }

    /// Stores an object exactly as a cluster had it.
    pub(super) fn restore(&mut self, object: Value) {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let version = text(&object["metadata"]["resourceVersion"]).parse();
        self.version = self.version.max(version.unwrap_or_default());
        let id = (
            text(&object["apiVersion"]),
            text(&object["kind"]),
            json::key_of(&object),
        );
        self.objects.insert(id, object);
    }

    pub(super) fn put(&mut self, mut object: Value, now: Timestamp) -> Result<Value> {
        let key = json::key_of(&object);
        let (Some(api_version), Some(kind), false) = (
            object["apiVersion"].as_str(),
            object["kind"].as_str(),
            key.name.is_empty(),
        ) else {
            return Err(Error::refusal(
                422,
                "Invalid",
                "an object needs apiVersion, kind and a name",
            ));
        };
        let id = (api_version.into(), kind.into(), key);
        self.version += 1;
        if object["metadata"]["creationTimestamp"].is_null() {
            object["metadata"]["creationTimestamp"] = match self.objects.get(&id) {
                Some(old) => old["metadata"]["creationTimestamp"].clone(),
                None => format!("{now:.0}").into(),
            };
        }
        if let Some(old) = self.objects.get(&id) {
            for field in ["uid", "resourceVersion", "generation", "deletionTimestamp"] {
                set(&mut object["metadata"], field, &old["metadata"][field]);
            }
            let Some(Value::Object(changes)) = json::diff(old, &object) else {
                return Ok(old.clone());
            };
            if changes
                .keys()
                .any(|field| field != "metadata" && field != "status")
            {
                object["metadata"]["generation"] =
                    json!(old["metadata"]["generation"].as_i64().unwrap_or(0) + 1);
            }
        } else {
            object["metadata"]["uid"] =
                format!("00000000-0000-4000-8000-{:012}", self.version).into();
            object["metadata"]["generation"] = 1.into();
        }
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        if self.objects.insert(id.clone(), object.clone()).is_some()
            && !object["metadata"]["deletionTimestamp"].is_null()
            && !has_finalizers(&object)
        {
            self.objects.remove(&id);
        }
        Ok(object)
    }

    pub(super) fn delete(&mut self, kind: &Kind, key: &Key, now: Timestamp) -> Result<Value> {
        let mut object = self.require(kind, key)?;
        if !has_finalizers(&object) {
            self.objects.remove(&id(kind, key));
        } else if object["metadata"]["deletionTimestamp"].is_null() {
            self.version += 1;
            object["metadata"]["deletionTimestamp"] = format!("{now:.0}").into();
            object["metadata"]["resourceVersion"] = self.version.to_string().into();
            self.objects.insert(id(kind, key), object.clone());
        }
        Ok(object)
    }

    fn create(&mut self, kind: &Kind, mut object: Value, now: Timestamp) -> Result<Value> {
        if let (None, Some(prefix)) = (
            object["metadata"].get("name"),
            object["metadata"]["generateName"].as_str(),
        ) {
            object["metadata"]["name"] = format!("{prefix}{:05}", self.version).into();
        }
        let key = json::key_of(&object);
        if self.get(kind, &key).is_some() {
            return Err(Error::refusal(
                409,
                "AlreadyExists",
                format!("{kind} {key} already exists"),
            ));
        }
        set(&mut object, "status", &Value::Null);
        set(&mut object["metadata"], "creationTimestamp", &Value::Null);
        self.put(object, now)
    }

    fn replace(
        &mut self,
        request: &Request,
        mut old: Value,
        mut new: Value,
        now: Timestamp,
    ) -> Result<Value> {
        check_preconditions(
            &old,
            new["metadata"]["uid"].as_str(),
            new["metadata"]["resourceVersion"].as_str(),
        )?;
        if request.subresource == "status" {
            set(&mut old, "status", &new["status"]);
            return self.put(old, now);
        }
        set(&mut new, "status", &old["status"]);
        set(&mut new["metadata"], "creationTimestamp", &Value::Null);
        self.put(new, now)
    }

    pub(super) fn serve(
        &mut self,
        request: &Request,
        body: Value,
        now: Timestamp,
    ) -> Result<Value> {
        let Request {
            kind,
            key,
            options,
            operation,
            ..
        } = *request;
        let option = |name| options.get(name).unwrap_or_default();
        let matching = || {
            self.list(
                kind,
                &key.namespace,
                option("labelSelector"),
                option("fieldSelector"),
            )
        };
        if !matches!(request.subresource, "" | "status") {
            self.require(kind, key)?;
            return if body.is_null() {
                Err("the harness cannot read this subresource".into())
            } else {
                Ok(body)
            };
        }
        match operation {
            Operation::Get => self.require(kind, key),
            Operation::List => {
                let mut items: Vec<_> = matching()?
                    .into_iter()
                    .skip(option("continue").parse().unwrap_or(0))
                    .collect();
                let mut metadata = json!({"resourceVersion": self.version.to_string()});
                if let Some(limit) = option("limit")
                    .parse()
                    .ok()
                    .filter(|end| (1..items.len()).contains(end))
                {
                    items.truncate(limit);
                    metadata["continue"] = (option("continue").parse().unwrap_or(0) + limit)
                        .to_string()
                        .into();
                }
                Ok(json!({"metadata": metadata, "items": items}))
            }
            Operation::Create(_) => self.create(kind, body, now),
            Operation::Update(_) => self.replace(request, self.require(kind, key)?, body, now),
            Operation::Patch(PatchType::Apply, _)
                if self.get(kind, key).is_none() && request.subresource.is_empty() =>
            {
                self.create(kind, body, now)
            }
            Operation::Patch(patch_type, _) => {
                let old = self.require(kind, key)?;
                let mut new = old.clone();
                match patch_type {
                    PatchType::Json => json_patch::patch(
                        &mut new,
                        &serde_json::from_value::<json_patch::Patch>(body)?,
                    )
                    .map_err(|error| Error::refusal(422, "Invalid", error.to_string()))?,
                    _ => json_patch::merge(&mut new, &body),
                }
                self.replace(request, old, new, now)
            }
            Operation::Delete => {
                check_preconditions(
                    &self.require(kind, key)?,
                    options.get("uid"),
                    options.get("resourceVersion"),
                )?;
                self.delete(kind, key, now)
            }
            Operation::DeleteCollection => {
                let deleted = matching()?
                    .into_iter()
                    .map(|object| self.delete(kind, &json::key_of(&object), now));
                Ok(json!({"items": deleted.collect::<Result<Vec<_>>>()?}))
            }
        }
    }
}
