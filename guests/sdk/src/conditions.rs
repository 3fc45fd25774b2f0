//! Status conditions, by Kubernetes's conventions.

use std::{borrow::Cow, ops::Deref};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::Resource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::Context;

/// The `conditions` of a status, at most one of each type. Implements `JsonSchema`, for use in a
/// CRD.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Conditions(pub Vec<Condition>);

impl Conditions {
    /// Adds or replaces the condition of this type. `lastTransitionTime` changes only when the
    /// status does.
    pub fn set(&mut self, mut condition: Condition) {
        let Some(old) = self.0.iter_mut().find(|old| old.type_ == condition.type_) else {
            return self.0.push(condition);
        };
        if old.status == condition.status {
            condition.last_transition_time = old.last_transition_time.clone();
        }
        *old = condition;
    }

    /// Removes the condition of this type.
    pub fn remove(&mut self, type_: &str) {
        self.0.retain(|condition| condition.type_ != type_);
    }

    /// The condition of this type.
    pub fn find(&self, type_: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.type_ == type_)
    }

    /// Whether the condition of this type exists and is `True`.
    pub fn is_true(&self, type_: &str) -> bool {
        self.find(type_)
            .is_some_and(|condition| condition.status == "True")
    }
}

impl Deref for Conditions {
    type Target = [Condition];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl JsonSchema for Conditions {
    fn schema_name() -> Cow<'static, str> {
        "Conditions".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "array",
            "x-kubernetes-list-type": "map",
            "x-kubernetes-list-map-keys": ["type"],
            "items": {
                "type": "object",
                "required": ["type", "status", "reason", "message", "lastTransitionTime"],
                "properties": {
                    "type": {"type": "string"},
                    "status": {"type": "string", "enum": ["True", "False", "Unknown"]},
                    "reason": {"type": "string"},
                    "message": {"type": "string"},
                    "observedGeneration": {"type": "integer", "format": "int64"},
                    "lastTransitionTime": {"type": "string", "format": "date-time"},
                },
            },
        })
    }
}

impl Context<'_> {
    /// Builds a condition with the current time and the generation of `object`. `status` is a
    /// `bool`, or `None` for `Unknown`.
    pub fn condition(
        &self,
        object: &impl Resource,
        type_: &str,
        status: impl Into<Option<bool>>,
        reason: &str,
        message: impl Into<String>,
    ) -> Condition {
        Condition {
            type_: type_.into(),
            status: status
                .into()
                .map_or("Unknown", |holds| if holds { "True" } else { "False" })
                .into(),
            reason: reason.into(),
            message: message.into(),
            observed_generation: object.meta().generation,
            last_transition_time: Time(self.now()),
        }
    }
}
