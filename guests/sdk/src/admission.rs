//! What an admission webhook is asked, and what it answers.

use std::fmt::Display;

use k8s_openapi::api::authentication::v1::UserInfo;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};

use crate::{
    Change, Context, Error, Object, Result,
    bindings::exports::davit::controller::admission::{self, Decision},
    json,
    unknown_fields::Original,
};

/// What a request to the API server does. A patch is an update.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum Operation {
    /// Creates an object.
    Create,
    /// Replaces or patches an object.
    Update,
    /// Deletes an object.
    Delete,
    /// Opens a connection, as `kubectl exec` does. The request's object holds its options.
    Connect,
}

/// The request that a webhook is answering, without its objects.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct AdmissionRequest {
    /// What the request does.
    pub operation: Operation,
    /// Empty for a cluster-scoped object.
    #[serde(default)]
    pub namespace: String,
    /// Empty while the API server has yet to generate the name.
    #[serde(default)]
    pub name: String,
    /// Empty for the object itself.
    #[serde(default, rename = "subResource")]
    pub subresource: String,
    /// Who asks.
    #[serde(default, rename = "userInfo")]
    pub user: UserInfo,
    /// Whether nothing will be stored.
    #[serde(default)]
    pub dry_run: bool,
}

impl Context<'_> {
    /// The request that this call answers. Fails outside an admission webhook.
    pub fn request(&self) -> Result<AdmissionRequest> {
        json::decode(
            self.request
                .ok_or("only an admission webhook has a request")?,
        )
    }
}

/// A webhook's answer. It allows the request until a field error or a denial is added.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Verdict {
    denial: Option<String>,
    /// As the `causes` of a `Status`.
    errors: Vec<Value>,
    warnings: Vec<String>,
}

impl Verdict {
    /// Allows the request.
    pub fn allow() -> Self {
        Self::default()
    }

    /// Refuses the request as `Forbidden`. The client sees `message`.
    pub fn deny(message: impl Display) -> Self {
        Self {
            denial: Some(message.to_string()),
            ..Self::default()
        }
    }

    /// Refuses the object as `Invalid` because of one field, such as `spec.schedule`. The client
    /// sees all such errors together.
    pub fn invalid(&mut self, field: &str, problem: impl Display) {
        self.add_error(
            "FieldValueInvalid",
            field,
            format!("Invalid value: {problem}"),
        );
    }

    /// As [`Self::invalid`], for a field that is missing.
    pub fn required(&mut self, field: &str) {
        self.add_error("FieldValueRequired", field, "Required value".into());
    }

    /// As [`Self::invalid`], for a field that must not be set, or not be changed.
    pub fn forbidden(&mut self, field: &str, why: impl Display) {
        self.add_error("FieldValueForbidden", field, format!("Forbidden: {why}"));
    }

    /// Adds a warning, which kubectl prints whether or not the request is allowed.
    pub fn warn(&mut self, warning: impl Display) {
        self.warnings.push(warning.to_string());
    }

    /// Whether there is no denial and no field error.
    pub fn is_allowed(&self) -> bool {
        self.denial.is_none() && self.errors.is_empty()
    }

    fn add_error(&mut self, reason: &str, field: &str, message: String) {
        self.errors
            .push(json!({"reason": reason, "field": field, "message": message}));
    }

    /// Words field errors as the API server words its own.
    fn status(&self, request: &Request) -> Value {
        if self.errors.is_empty() {
            return json!({"code": 403, "reason": "Forbidden", "message": self.denial});
        }
        let (RequestKind { group, kind }, name) = (&request.kind, &request.name);
        let text =
            |error: &Value, field: &str| error[field].as_str().unwrap_or_default().to_owned();
        let errors = self
            .errors
            .iter()
            .map(|error| format!("{}: {}", text(error, "field"), text(error, "message")));
        let errors = Vec::from_iter(self.denial.clone().into_iter().chain(errors)).join(", ");
        let dot = if group.is_empty() { "" } else { "." };
        json!({
            "code": 422,
            "reason": "Invalid",
            "message": format!("{kind}{dot}{group} {name:?} is invalid: {errors}"),
            "details": {"group": group, "kind": kind, "name": name, "causes": self.errors},
        })
    }

    /// `changed` is the object after a mutation.
    fn answer(self, request: &Request, changed: Option<Vec<u8>>) -> Result<Answer> {
        let decision = match self.is_allowed() {
            true => changed.map_or(Decision::Allow, Decision::Replace),
            false => Decision::Deny(json::encode(&self.status(request))?),
        };
        Ok(Answer {
            decision,
            warnings: self.warnings,
        })
    }
}

pub(crate) type Answer = admission::Verdict;

/// An `AdmissionRequest`, with its objects still as JSON.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Request<'a> {
    #[serde(default)]
    kind: RequestKind,
    #[serde(default)]
    name: String,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
    #[serde(borrow)]
    old_object: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RequestKind {
    group: String,
    kind: String,
}

/// Denies rather than fails, or the policy `Ignore` would let any object past that is odd enough.
fn undecodable(error: Error) -> Result<Answer> {
    let status = json!({"code": 400, "reason": "BadRequest", "message": error.to_string()});
    Ok(Answer {
        decision: Decision::Deny(json::encode(&status)?),
        warnings: Vec::new(),
    })
}

impl<'a> Request<'a> {
    pub(crate) fn parse(json: &'a [u8]) -> Result<Self> {
        Ok(serde_json::from_slice(json)?)
    }

    fn decode<T: Object>(&self, object: &RawValue) -> Result<T> {
        json::decode_object(&self.kind.kind, object.get().as_bytes())
    }

    pub(crate) fn validate<T: Object>(
        &self,
        validate: impl FnOnce(&Change<T>) -> Result<Verdict>,
    ) -> Result<Answer> {
        let [old, new] = [self.old_object, self.object]
            .map(|object| object.map(|object| self.decode::<T>(object)));
        // A stored object that does not fit `T` can still be repaired or deleted.
        let change = match (old, new) {
            (_, Some(Err(error))) => return undecodable(error),
            (None | Some(Err(_)), Some(Ok(new))) => Change::Added(new),
            (Some(Ok(old)), Some(Ok(new))) => Change::Updated(old, new),
            (Some(Ok(old)), None) => Change::Deleted(old),
            (Some(Err(error)), None) => {
                let mut verdict = Verdict::allow();
                verdict.warn(format_args!("not validated: {error}"));
                return verdict.answer(self, None);
            }
            (None, None) => return Err(Error::new("the request has no object")),
        };
        validate(&change)?.answer(self, None)
    }

    /// Compares the typed object before and after, and makes only those changes to the request's.
    pub(crate) fn mutate<T: Object>(
        &self,
        mutate: impl FnOnce(&mut T) -> Result<Verdict>,
    ) -> Result<Answer> {
        let Some(raw) = self.object else {
            return Verdict::allow().answer(self, None);
        };
        let mut object = match self.decode::<T>(raw) {
            Ok(object) => object,
            Err(error) => return undecodable(error),
        };
        let before = json::encode(&object)?;
        let verdict = mutate(&mut object)?;
        let after = json::encode(&object)?;
        if before == after || !verdict.is_allowed() {
            return verdict.answer(self, None);
        }
        let changed = Original::of_both(raw.get().as_bytes(), &before)?
            .rebase(serde_json::from_slice(&after)?);
        verdict.answer(self, Some(json::encode(&changed)?))
    }
}
