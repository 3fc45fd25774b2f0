//! Small questions about a captured sync's requests, and about the API server's answers.

use davit_core::{
    Key,
    guest::imports::{ApiError, Operation, PatchType, Request},
};
use serde_json::{Value, json};

use super::estimate;

pub(super) fn key_of(request: &Request) -> Key {
    Key::new(request.namespace(), request.object_name())
}

pub(super) fn describe(request: &Request) -> String {
    let (verb, resource) = (request.operation().verb().name(), request.resource_name());
    format!("{verb} {resource} {}", key_of(request))
}

pub(super) fn may_create(request: &Request) -> bool {
    let creates = matches!(
        request.operation(),
        Operation::Create(_) | Operation::Patch(PatchType::Apply, _)
    );
    creates && request.subresource().is_empty()
}

/// A quota or an admission policy answers 403 too.
pub(super) fn is_rbac_refusal(error: &ApiError) -> bool {
    error.code == 403
        && error.message.contains(" is forbidden: User ")
        && error.message.contains(" cannot ")
}

/// Stands in for an object that may be written and not read.
pub(super) fn unknown_object(request: &Request) -> Value {
    let resource = request.resource();
    let mut object =
        json!({"apiVersion": resource.api_version(), "kind": resource.kind, "metadata": {}});
    estimate::set_metadata(&mut object, "name", request.object_name().into());
    if resource.namespaced {
        estimate::set_metadata(&mut object, "namespace", request.namespace().into());
    }
    object
}

/// Another call on the same kind in the same namespace.
pub(super) fn related(
    request: &Request,
    name: &str,
    subresource: &str,
    operation: Operation,
    options: Vec<(String, String)>,
) -> Result<Request, ApiError> {
    let (resource, namespace) = (request.resource().clone(), request.namespace().into());
    Request::new(
        resource,
        namespace,
        name.into(),
        subresource.into(),
        operation,
        options,
    )
}

pub(super) fn parse(body: &[u8]) -> Result<Value, ApiError> {
    let object = serde_json::from_slice(body).map(Value::Object);
    object.map_err(|_| {
        ApiError::host(
            ApiError::UNREACHABLE,
            "the API server's answer is not an object",
        )
    })
}

pub(super) fn take_items(list: &mut Value) -> Vec<Value> {
    match list.get_mut("items").map(Value::take) {
        Some(Value::Array(items)) => items,
        _ => Vec::new(),
    }
}

/// The items of a built-in kind's list lack their `apiVersion` and `kind`.
pub(super) fn typed_items(request: &Request, mut list: Value) -> Vec<Value> {
    let resource = request.resource();
    let kind = json!({"apiVersion": resource.api_version(), "kind": resource.kind});
    let mut items = take_items(&mut list);
    items
        .iter_mut()
        .for_each(|item| json_patch::merge(item, &kind));
    items
}
