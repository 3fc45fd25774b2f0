//! Sends one call to the API server, and records a write so that the key's next sync sees it.

use bytes::Bytes;
use davit_core::{
    Key,
    cache::Object,
    controller::WriteOutcome,
    guest::imports::{ApiError, Invocation, Operation, PatchType, Request},
};
use http::{Method, header::CONTENT_TYPE};
use serde::Deserialize;
use serde_json::json;

use super::{Author, attribution, secret_values};
use crate::{Client, client::UserAgent, resource_path};

pub(super) async fn send(
    client: &Client,
    author: Option<&Author>,
    invocation: &Invocation,
    request: &Request,
) -> Result<Bytes, ApiError> {
    let resource = request.resource();
    // The grant check trusts the guest's claim that a kind is namespaced or not. Verify that claim.
    if !client.serves(resource).await? {
        let mut error = ApiError::host(
            "NotServed",
            format!("the cluster does not serve {resource}/{}", resource.version),
        );
        error.code = 404;
        return Err(error);
    }
    let mut http_request = to_http(request)?;
    if !request.operation().is_write() {
        let answer = client.send(http_request, None).await;
        if let Some(sync) = invocation.sync() {
            attribution::list_read(sync, request, answer.as_ref().err());
        }
        return answer;
    }
    let base = &client.options().user_agent;
    if let Some(user_agent) = author.and_then(|author| author.user_agent(base, invocation)) {
        http_request.extensions_mut().insert(UserAgent(user_agent));
    }
    let permit = invocation.write_permit()?;
    let is_real = request.options().get("dryRun").is_none();
    let pending = invocation.sync().filter(|_| is_real).map(|sync| {
        sync.begin_write(
            resource,
            &Key::new(request.namespace(), request.object_name()),
        )
    });
    // A patch of any other subresource does not have the shape of the object.
    let pending = match (request.operation(), request.subresource()) {
        (Operation::Patch(_, body), "" | "status") => {
            pending.map(|pending| pending.patching(body.clone()))
        }
        _ => pending,
    };
    let report = (author.zip(invocation.sync()).filter(|_| is_real))
        .map(|(author, sync)| author.begin_write(sync, request));
    let answer = client.send(http_request, Some(permit)).await;
    if let Some(report) = report {
        report.end(answer.as_deref());
    }
    if let Some((pending, outcome)) = pending.zip(outcome(request, &answer)) {
        pending.settle(outcome);
    }
    answer.map_err(|error| secret_values::withhold(resource, error))
}

fn to_http(request: &Request) -> Result<http::Request<Bytes>, ApiError> {
    const JSON: &str = "application/json";
    let (method, content_type, body) = match request.operation() {
        Operation::Get | Operation::List => (Method::GET, JSON, Bytes::new()),
        Operation::Create(body) => (Method::POST, JSON, body.clone()),
        Operation::Update(body) => (Method::PUT, JSON, body.clone()),
        Operation::Patch(PatchType::Merge, body) => {
            (Method::PATCH, "application/merge-patch+json", body.clone())
        }
        Operation::Patch(PatchType::Json, body) => {
            (Method::PATCH, "application/json-patch+json", body.clone())
        }
        Operation::Patch(PatchType::Strategic, body) => (
            Method::PATCH,
            "application/strategic-merge-patch+json",
            body.clone(),
        ),
        Operation::Patch(PatchType::Apply, body) => {
            (Method::PATCH, "application/apply-patch+yaml", body.clone())
        }
        Operation::Delete | Operation::DeleteCollection => {
            (Method::DELETE, JSON, delete_options(request))
        }
    };
    // If a deletion has a body, the API server reads its options from the body only.
    let in_query = |name: &str| method != Method::DELETE || name.ends_with("Selector");
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(request.options().iter().filter(|(name, _)| in_query(name)))
        .finish();
    let path = resource_path(
        request.resource(),
        request.namespace(),
        request.name(),
        request.subresource(),
    );
    let uri = if query.is_empty() {
        path
    } else {
        format!("{path}?{query}")
    };
    let built = http::Request::builder()
        .method(method)
        .uri(uri)
        .header(CONTENT_TYPE, content_type)
        .body(body);
    built.map_err(|error| ApiError::invalid(format!("the call makes no valid request: {error}")))
}

fn delete_options(request: &Request) -> Bytes {
    let option = |name| request.options().get(name);
    let grace_period = option("gracePeriodSeconds").and_then(|text| text.parse::<u32>().ok());
    let options = json!({
        "preconditions": {"uid": option("uid"), "resourceVersion": option("resourceVersion")},
        "propagationPolicy": option("propagationPolicy"),
        "gracePeriodSeconds": grace_period,
        "dryRun": option("dryRun").map(|mode| [mode]),
    });
    options.to_string().into()
}

/// `None` if the answer does not say what became of the object.
fn outcome(request: &Request, answer: &Result<Bytes, ApiError>) -> Option<WriteOutcome> {
    #[derive(Deserialize)]
    struct Head {
        kind: String,
    }

    let body = match answer {
        Ok(body) => body,
        Err(error) => return (!error.outcome_is_unknown()).then_some(WriteOutcome::Refused),
    };
    let resource = request.resource();
    let is_delete = *request.operation() == Operation::Delete;
    let kind = serde_json::from_slice::<Head>(body).ok()?.kind;
    if kind == "Status" && is_delete {
        return text_at(body, "/details/uid").map(WriteOutcome::Removed);
    }
    // A Scale has the version of the object that it belongs to.
    if kind != resource.kind && kind != "Scale" {
        return (request.subresource() == "token").then_some(WriteOutcome::Refused);
    }
    let object = Object::parse(body, resource, false).ok()?;
    // A namespace waits for the finalizers in its spec, and an immediate deletion sets no
    // timestamp.
    let is_gone = (object.is_finalized() && resource.kind != "Namespace")
        || (is_delete && text_at(body, "/metadata/deletionTimestamp").is_none());
    Some(if is_gone {
        WriteOutcome::Removed(object.uid().into())
    } else {
        WriteOutcome::Stored(object)
    })
}

fn text_at(json: &[u8], pointer: &str) -> Option<String> {
    Some(
        serde_json::from_slice::<serde_json::Value>(json)
            .ok()?
            .pointer(pointer)?
            .as_str()?
            .into(),
    )
}
