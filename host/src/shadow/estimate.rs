//! What a write would make of an object, worked out without the API server. Defaults, validation
//! and admission are missing from the result.

use base64::prelude::{BASE64_STANDARD, Engine};
use davit_core::guest::imports::{ApiError, MAX_BODY_BYTES, Operation, PatchType, Request};
use json_patch::PatchOperation;
use serde_json::{Value, json};

use super::merge;
use crate::redaction::is_secret;

/// Code that walks an object recurses, so a deeper one could overflow the stack.
const MAX_DEPTH: usize = 100;
/// The object is measured after each of these, which takes time.
const MAX_MOVES: usize = 32;

/// An error in the form of the API server's.
fn refusal(code: u16, reason: &str, request: &Request, problem: &str) -> ApiError {
    let message = format!(
        "{} {:?} {problem}",
        request.resource(),
        request.object_name()
    );
    let status = json!({
        "apiVersion": "v1",
        "kind": "Status",
        "status": "Failure",
        "code": code,
        "reason": reason,
        "message": message,
    });
    ApiError::from_response(code, status.to_string().into())
}

pub(super) fn not_found(request: &Request) -> ApiError {
    refusal(404, "NotFound", request, "not found")
}

pub(super) fn is_being_deleted(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// Whether the object is being deleted, and no finalizer delays that.
pub(super) fn is_finalized(object: &Value) -> bool {
    let finalizers = object["metadata"]["finalizers"].as_array();
    is_being_deleted(object) && finalizers.is_none_or(Vec::is_empty)
}

/// What is left of `object` after its deletion at the time `now`.
pub(super) fn delete(mut object: Value, now: &str) -> Option<Value> {
    if is_being_deleted(&object) {
        return Some(object);
    }
    set_metadata(&mut object, "deletionTimestamp", now.into());
    (!is_finalized(&object)).then_some(object)
}

/// Does nothing to a value that has no metadata. A guest's patch can make any JSON of an object.
pub(super) fn set_metadata(object: &mut Value, name: &str, value: Value) {
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        match value {
            Value::Null => metadata.remove(name),
            value => metadata.insert(name.into(), value),
        };
    }
}

/// The object after a create, an update or a patch. `current` is `None` if there is no object.
pub(super) fn write(request: &Request, current: Option<&Value>) -> Result<Value, ApiError> {
    let invalid = |problem: &dyn std::fmt::Display| {
        refusal(422, "Invalid", request, &format!("is invalid: {problem}"))
    };
    let body = request.operation().body().map_or(&[][..], |body| body);
    let body: Value = serde_json::from_slice(body).map_err(|error| invalid(&error))?;
    let mut object = match (request.operation(), current) {
        (Operation::Create(_), Some(_)) => {
            return Err(refusal(409, "AlreadyExists", request, "already exists"));
        }
        (Operation::Create(_), None) | (Operation::Update(_), Some(_)) => body,
        (Operation::Patch(PatchType::Apply, _), None) if request.subresource().is_empty() => body,
        (Operation::Patch(how, _), Some(current)) => {
            patch(request, *how, current.clone(), body).map_err(|error| invalid(&error))?
        }
        _ => return Err(not_found(request)),
    };
    if !object["metadata"].is_object() {
        return Err(invalid(&"it has no metadata"));
    }
    if is_secret(request.resource()) {
        encode_string_data(&mut object);
    }
    let Some(current) = current else {
        object["apiVersion"] = request.resource().api_version().into();
        object["kind"] = request.resource().kind.as_str().into();
        if request.resource().namespaced {
            set_metadata(&mut object, "namespace", request.namespace().into());
        }
        return Ok(object);
    };
    check_preconditions(request, current, |name| object["metadata"][name].as_str())?;
    Ok(keep_what_the_server_keeps(request, current, object))
}

fn patch(
    request: &Request,
    how: PatchType,
    mut object: Value,
    body: Value,
) -> Result<Value, String> {
    match how {
        PatchType::Merge => json_patch::merge(&mut object, &body),
        PatchType::Strategic => merge::strategic(&mut object, &body),
        PatchType::Json => {
            apply_operations(&mut object, body)?;
        }
        PatchType::Apply => {
            let manager = request.options().get("fieldManager").unwrap_or_default();
            merge::apply(&mut object, &body, manager, request.subresource());
        }
    }
    Ok(object)
}

fn apply_operations(object: &mut Value, body: Value) -> Result<(), String> {
    // The parser's message could quote a Secret's value.
    let operations: json_patch::Patch =
        serde_json::from_value(body).map_err(|_| "the patch is not a JSON patch")?;
    let too_much = || Err("the patch makes too large or too deep an object for an estimate".into());
    let mut moves = 0;
    for operation in operations.iter() {
        let is_move = matches!(operation, PatchOperation::Copy(_) | PatchOperation::Move(_));
        moves += usize::from(is_move);
        if moves > MAX_MOVES || operation.path().count() > MAX_DEPTH {
            return too_much();
        }
        json_patch::patch(object, std::slice::from_ref(operation))
            .map_err(|error| error.to_string())?;
        if is_move && (depth(object) > MAX_DEPTH || object.to_string().len() > MAX_BODY_BYTES) {
            return too_much();
        }
    }
    if depth(object) > MAX_DEPTH {
        too_much()
    } else {
        Ok(())
    }
}

fn depth(value: &Value) -> usize {
    let items = value.as_array().into_iter().flatten();
    let fields = value
        .as_object()
        .into_iter()
        .flat_map(|fields| fields.values());
    items
        .chain(fields)
        .map(depth)
        .max()
        .map_or(0, |below| below + 1)
}

/// `expected` gives the `uid` and the `resourceVersion` that the request demands.
pub(super) fn check_preconditions<'a>(
    request: &Request,
    current: &Value,
    expected: impl Fn(&str) -> Option<&'a str>,
) -> Result<(), ApiError> {
    for name in ["uid", "resourceVersion"] {
        if let (Some(expected), Some(actual)) = (expected(name), current["metadata"][name].as_str())
            && !expected.is_empty()
            && expected != actual
        {
            let problem = format!("has been modified: its {name} is not {expected}");
            return Err(refusal(409, "Conflict", request, &problem));
        }
    }
    Ok(())
}

fn encode_string_data(secret: &mut Value) {
    let plain = secret
        .as_object_mut()
        .and_then(|fields| fields.remove("stringData"));
    for (name, text) in plain.iter().filter_map(Value::as_object).flatten() {
        let encoded = BASE64_STANDARD.encode(text.as_str().unwrap_or_default());
        json_patch::merge(secret, &json!({"data": {name: encoded}}));
    }
}

/// Takes every kind that has a status for one with a status subresource.
fn keep_what_the_server_keeps(request: &Request, current: &Value, written: Value) -> Value {
    let (mut object, status_from) = match request.subresource() {
        "status" => (current.clone(), Some(&written)),
        "" => (written.clone(), current.get("status").map(|_| current)),
        _ => (written.clone(), None),
    };
    let kept = [
        ("apiVersion", Some(current)),
        ("kind", Some(current)),
        ("status", status_from),
    ];
    if let Value::Object(fields) = &mut object {
        for (name, source) in kept {
            match source.map(|source| source.get(name)) {
                Some(Some(value)) => drop(fields.insert(name.into(), value.clone())),
                Some(None) => drop(fields.remove(name)),
                None => {}
            }
        }
    }
    for name in [
        "name",
        "namespace",
        "uid",
        "resourceVersion",
        "generation",
        "creationTimestamp",
        "deletionTimestamp",
        "managedFields",
    ] {
        set_metadata(&mut object, name, current["metadata"][name].clone());
    }
    object
}
