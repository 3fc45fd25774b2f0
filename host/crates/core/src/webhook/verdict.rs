//! Checks a webhook's verdict, and turns it into the API server's `AdmissionReview`.
//!
//! The API server fails a request whose patch does not apply, whatever the failure policy. So
//! every patch is applied here first.

use base64::{Engine, prelude::BASE64_STANDARD};
use json_patch::{Patch, PatchOperation};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{AdmissionRequest, parse, request::API_VERSION};
use crate::{
    BoxError,
    guest::{
        declaration::{AdmissionOperation, WebhookType},
        imports::MAX_BODY_BYTES,
    },
    text::{printable, truncate},
};

const MAX_WARNINGS: usize = 32;
const MAX_WARNING_BYTES: usize = 1024;
/// The API server's own limit.
const MAX_PATCH_OPERATIONS: usize = 10_000;
/// Deeper trees could overflow the stack.
const MAX_PATCH_DEPTH: usize = 128;
/// A change to one of these would take the object out of what the webhook was granted.
const FIXED_FIELDS: [&str; 4] = [
    "/apiVersion",
    "/kind",
    "/metadata/namespace",
    "/metadata/uid",
];

/// An admission webhook's answer.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Verdict {
    #[doc(hidden)]
    pub decision: Decision,
    #[doc(hidden)]
    pub warnings: Vec<String>,
}

/// As in the WIT's `admission`. The bytes are JSON.
#[derive(Clone, Debug, Default)]
#[doc(hidden)]
pub enum Decision {
    #[default]
    Allow,
    Replace(Vec<u8>),
    Patch(Vec<u8>),
    Deny(Vec<u8>),
}

/// A verdict that the API server will accept. The default allows the request unchanged.
#[derive(Debug, Default)]
pub struct Outcome {
    /// The `Status` of a denial.
    denial: Option<Map<String, Value>>,
    /// The changed object, and the patch that leads there.
    change: Option<(Value, Patch)>,
    warnings: Vec<String>,
}

impl Verdict {
    /// Allows the request as it is.
    pub fn allow() -> Self {
        Self::default()
    }

    /// Refuses the request. The client sees `message`.
    pub fn deny(message: impl Into<String>) -> Self {
        let status = json!({"message": message.into()});
        Self {
            decision: Decision::Deny(status.to_string().into()),
            warnings: Vec::new(),
        }
    }

    /// Allows `object` in place of the request's. Fields that `object` lacks are removed, so edit
    /// the request's object as a `serde_json::Value`.
    pub fn replace(object: &Value) -> Self {
        Self {
            decision: Decision::Replace(object.to_string().into()),
            warnings: Vec::new(),
        }
    }

    /// Adds a warning for the client.
    pub fn warn(mut self, warning: impl Into<String>) -> Self {
        self.warnings.push(warning.into());
        self
    }

    /// Fails if this is no valid answer to `request` by a webhook of this type.
    #[doc(hidden)]
    pub fn check(
        self,
        request: &AdmissionRequest,
        type_: WebhookType,
    ) -> Result<Outcome, BoxError> {
        let warnings = self.warnings.iter().take(MAX_WARNINGS);
        let warnings =
            warnings.map(|warning| printable(truncate(warning, MAX_WARNING_BYTES)).into());
        let mut outcome = Outcome {
            warnings: warnings.collect(),
            ..Outcome::default()
        };
        let json = match &self.decision {
            Decision::Allow => return Ok(outcome),
            Decision::Replace(json) | Decision::Patch(json) | Decision::Deny(json) => json,
        };
        if json.len() > MAX_BODY_BYTES {
            return Err(format!("its answer has more than {MAX_BODY_BYTES} bytes").into());
        } else if let Decision::Deny(_) = self.decision {
            outcome.denial = Some(denial(json)?);
            return Ok(outcome);
        } else if type_ == WebhookType::Validating {
            return Err("a validating webhook cannot change the object".into());
        }
        let before: Value = (request.object()?)
            .filter(|_| request.operation() != AdmissionOperation::Delete)
            .ok_or("a delete has no object to change")?;
        let after = match self.decision {
            Decision::Patch(_) => patched(before.clone(), json)?,
            _ => parse(json).map_err(|error| format!("its object is not JSON: {error}"))?,
        };
        if let Some(field) = FIXED_FIELDS
            .iter()
            .find(|field| before.pointer(field) != after.pointer(field))
        {
            return Err(format!("it changed {field}").into());
        }
        let patch = json_patch::diff(&before, &after);
        outcome.change = (!patch.is_empty()).then_some((after, patch));
        Ok(outcome)
    }
}

/// Keeps the fields that the API server can read, since it treats any other answer as a failure.
fn denial(json: &[u8]) -> Result<Map<String, Value>, String> {
    let given: Value = parse(json).map_err(|error| format!("its denial is not JSON: {error}"))?;
    let texts = |from: &Value, names: &[&str]| -> Map<String, Value> {
        let text = |name: &&str| {
            Some((
                name.to_string(),
                truncate(from[*name].as_str()?, 16 << 10).into(),
            ))
        };
        names.iter().filter_map(text).collect()
    };
    let mut status = texts(&given, &["message", "reason"]);
    let code = given["code"]
        .as_u64()
        .filter(|code| (400..600).contains(code));
    status.insert("code".into(), code.unwrap_or(403).into());
    if let Some(causes) = given["details"]["causes"].as_array() {
        let mut details = texts(&given["details"], &["group", "kind", "name"]);
        let causes = causes
            .iter()
            .take(100)
            .map(|cause| texts(cause, &["reason", "message", "field"]));
        details.insert("causes".into(), causes.collect());
        status.insert("details".into(), details.into());
    }
    Ok(status)
}

fn patched(mut object: Value, json: &[u8]) -> Result<Value, String> {
    let patch: Patch = parse(json).map_err(|error| format!("its patch is malformed: {error}"))?;
    // A few dozen copies would fill any memory, and moves could nest without end.
    let is_unbounded = |operation: &PatchOperation| {
        matches!(operation, PatchOperation::Copy(_) | PatchOperation::Move(_))
            || operation.path().count() > MAX_PATCH_DEPTH
    };
    if patch.len() > MAX_PATCH_OPERATIONS || patch.iter().any(is_unbounded) {
        return Err(format!(
            "a patch has at most {MAX_PATCH_OPERATIONS} operations, no `move` or `copy`, and no path of more than {MAX_PATCH_DEPTH} parts"
        ));
    }
    json_patch::patch_unsafe(&mut object, &patch).map_err(|error| {
        format!(
            "its patch does not apply: {}",
            truncate(&error.to_string(), 256)
        )
    })?;
    Ok(object)
}

impl Outcome {
    /// Allows the request unchanged, and tells the client why nothing has looked at it.
    pub fn unchecked(warning: String) -> Self {
        Self {
            warnings: vec![warning],
            ..Self::default()
        }
    }

    /// The message of a denial.
    pub fn denial(&self) -> Option<&str> {
        let message = self.denial.as_ref()?.get("message");
        Some(message.and_then(Value::as_str).unwrap_or_default())
    }

    /// The object, if the webhook has changed it.
    pub fn changed_object(&self) -> Option<&Value> {
        self.change.as_ref().map(|(object, _)| object)
    }

    /// The body of the answer. It goes with HTTP 200 even for a denial, since the API server takes
    /// any other status for a failure.
    pub fn to_review(&self, request: &AdmissionRequest) -> serde_json::Result<Vec<u8>> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Review<'a> {
            api_version: &'a str,
            kind: &'a str,
            response: Response<'a>,
        }
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Response<'a> {
            uid: &'a str,
            allowed: bool,
            #[serde(skip_serializing_if = "Option::is_none")]
            status: Option<&'a Map<String, Value>>,
            #[serde(skip_serializing_if = "Option::is_none")]
            patch_type: Option<&'a str>,
            #[serde(skip_serializing_if = "Option::is_none")]
            patch: Option<String>,
            #[serde(skip_serializing_if = "<[_]>::is_empty")]
            warnings: &'a [String],
        }

        let patch = self
            .change
            .as_ref()
            .map(|(_, patch)| serde_json::to_vec(patch))
            .transpose()?;
        let response = Response {
            uid: request.uid(),
            allowed: self.denial.is_none(),
            status: self.denial.as_ref(),
            patch_type: patch.as_ref().map(|_| "JSONPatch"),
            patch: patch.map(|json| BASE64_STANDARD.encode(json)),
            warnings: &self.warnings,
        };
        serde_json::to_vec(&Review {
            api_version: API_VERSION,
            kind: "AdmissionReview",
            response,
        })
    }
}
