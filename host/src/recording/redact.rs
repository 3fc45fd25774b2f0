//! Takes Secrets, secret files, HTTP headers and random bytes out of a recording.

use std::sync::Arc;

use bytes::Bytes;
use davit_core::{
    cache::Object,
    guest::imports::{ApiError, AsyncCall, Call, Operation, Reply, Request},
};
use http::{HeaderMap, HeaderValue, header};
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::Value;

use super::format::{AnyCall, Exchange, Recording};
use crate::redaction::{Redactor, SecretValues, carries_secrets, visit_secret_values};

/// A guest needs these to read a body.
const KEPT_HEADERS: [header::HeaderName; 3] = [
    header::CONTENT_TYPE,
    header::CONTENT_LENGTH,
    header::CONTENT_ENCODING,
];

pub(super) fn redact(recording: &mut Recording) {
    let mut values = SecretValues::default();
    values.add_names_of(&recording.key().unwrap_or_default());
    (recording.calls.iter()).for_each(|exchange| collect(exchange, &mut values));
    let (redactor, mut random) = (values.with_placeholders(), StdRng::seed_from_u64(0));
    for exchange in recording.setup.iter_mut().chain(&mut recording.calls) {
        match (&exchange.call, &mut exchange.reply) {
            // Not zeroes, since a guest may draw until it gets a byte that it can use.
            (AnyCall::Immediate(Call::Random(_)), Some(Reply::Bytes(bytes))) => {
                let mut others = vec![0; bytes.len()];
                random.fill_bytes(&mut others);
                *bytes = others.into();
            }
            _ => redact_answer(exchange, &redactor),
        }
        redact_call(&mut exchange.call, &redactor);
    }
    recording.outcome.message = redactor.text(&recording.outcome.message);
    recording.redacted = true;
}

/// The call without the parts that redaction replaces, so that it compares equal to a recorded one.
pub(super) fn without_secrets(call: &AnyCall) -> AnyCall {
    let (mut call, redactor) = (call.clone(), SecretValues::default().with_placeholders());
    redact_call(&mut call, &redactor);
    call
}

fn is_cached_secret(object: &Object) -> bool {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Head {
        api_version: String,
        kind: String,
    }
    // The metadata of a Secret can hold its last applied configuration.
    let is_secret = |head: Head| {
        (head.api_version == "v1" && head.kind == "Secret") || head.kind == "PartialObjectMetadata"
    };
    object.decode().map_or(true, is_secret)
}

fn cached_objects(reply: Option<&Reply>) -> &[Arc<Object>] {
    match reply {
        Some(Reply::Object(object)) => object.as_slice(),
        Some(Reply::Objects(objects)) => objects,
        _ => &[],
    }
}

fn collect(exchange: &Exchange, values: &mut SecretValues) {
    let secrets = cached_objects(exchange.reply.as_ref())
        .iter()
        .filter(|object| is_cached_secret(object));
    secrets.for_each(|secret| values.add_from(&secret.to_json()));
    match (&exchange.call, &exchange.reply) {
        (AnyCall::Async(AsyncCall::Secret(_)), Some(Reply::Bytes(content))) => values.add(content),
        (AnyCall::Async(AsyncCall::Api(request)), reply) if carries_secrets(request) => {
            request
                .operation()
                .body()
                .inspect(|body| values.add_from(body));
            if let Some(Reply::Bytes(body)) = reply {
                values.add_from(body);
            }
        }
        (AnyCall::Async(AsyncCall::Http(request)), _) => {
            // A token that came in a response's body is recognised by its use.
            let credentials = request.headers.get_all(header::AUTHORIZATION).iter();
            let tokens = credentials
                .filter_map(|value| value.as_bytes().rsplit(|byte| *byte == b' ').next());
            tokens.for_each(|token| values.add(token));
        }
        _ => {}
    }
}

fn redact_json(json: &[u8], has_secrets: bool, redactor: &Redactor) -> Bytes {
    let Ok(original) = serde_json::from_slice::<Value>(json) else {
        return if has_secrets {
            Bytes::new()
        } else {
            redactor.bytes(json).into()
        };
    };
    let mut body = original.clone();
    if has_secrets {
        visit_secret_values(&mut body, &mut |text, encoding| {
            *text = encoding.encode(&redactor.placeholder_for(&encoding.decode(text)));
        });
    }
    redactor.object(&mut body);
    match body == original {
        true => Bytes::copy_from_slice(json),
        false => body.to_string().into(),
    }
}

fn redact_headers(headers: &mut HeaderMap) {
    for (_, value) in headers
        .iter_mut()
        .filter(|(name, _)| !KEPT_HEADERS.contains(name))
    {
        *value = HeaderValue::from_static("redacted");
    }
}

fn redact_request(request: &Request, redactor: &Redactor) -> Result<Request, ApiError> {
    let mut operation = request.operation().clone();
    if let Operation::Create(body) | Operation::Update(body) | Operation::Patch(_, body) =
        &mut operation
    {
        *body = redact_json(body, carries_secrets(request), redactor);
    }
    let options = request
        .options()
        .iter()
        .map(|(name, value)| (name.into(), redactor.text(value)));
    let [namespace, name, subresource] =
        [request.namespace(), request.name(), request.subresource()].map(Into::into);
    Request::new(
        request.resource().clone(),
        namespace,
        name,
        subresource,
        operation,
        options.collect(),
    )
}

fn redact_call(call: &mut AnyCall, redactor: &Redactor) {
    let redact = |text: &mut String| *text = redactor.text(text);
    match call {
        AnyCall::Immediate(Call::Log(line)) => {
            redact(&mut line.message);
            line.fields.iter_mut().for_each(|(_, value)| redact(value));
        }
        AnyCall::Immediate(Call::Emit(event)) => redact(&mut event.message),
        AnyCall::Immediate(Call::ReportHealth { failure, .. }) => {
            failure.iter_mut().for_each(redact)
        }
        AnyCall::Immediate(Call::RecordMetric { labels, .. }) => labels.iter_mut().for_each(redact),
        AnyCall::Async(AsyncCall::Api(request)) => match redact_request(request, redactor) {
            Ok(redacted) => *request = redacted,
            Err(_) => {
                *call = AnyCall::Async(AsyncCall::Secret("a call that cannot be redacted".into()))
            }
        },
        AnyCall::Async(AsyncCall::Http(request)) => {
            request.uri = redactor
                .text(&request.uri.to_string())
                .parse()
                .unwrap_or_default();
            request.body = redactor.bytes(&request.body).into();
            redact_headers(&mut request.headers);
        }
        _ => {}
    }
}

fn redact_answer(
    Exchange {
        call, reply, error, ..
    }: &mut Exchange,
    redactor: &Redactor,
) {
    let has_secrets =
        matches!(call, AnyCall::Async(AsyncCall::Api(request)) if carries_secrets(request));
    if let Some(error) = error {
        error.message = redactor.text(&error.message);
        // The server's own message can quote a Secret's values in Go's syntax.
        let status = error.status.take().filter(|_| !has_secrets);
        error.status = status.map(|status| redact_json(&status, false, redactor));
    }
    let redact_cached = |object: &Arc<Object>| {
        let json = redact_json(&object.to_json(), is_cached_secret(object), redactor);
        let unused = davit_core::ResourceType::namespaced("", "", "");
        Object::parse(&json, &unused, true).ok().map(Arc::new)
    };
    match (call, reply) {
        (_, Some(Reply::Object(object))) => *object = object.as_ref().and_then(redact_cached),
        (_, Some(Reply::Objects(objects))) => {
            *objects = objects.iter().filter_map(redact_cached).collect()
        }
        (AnyCall::Async(AsyncCall::Secret(_)), Some(Reply::Bytes(content))) => {
            let replaced = redactor.bytes(content);
            // Short values are not searched for.
            *content = match replaced == *content {
                true => redactor.placeholder_for(content).into(),
                false => replaced.into(),
            };
        }
        (AnyCall::Async(AsyncCall::Api(_)), Some(Reply::Bytes(body))) => {
            *body = redact_json(body, has_secrets, redactor)
        }
        (_, Some(Reply::Http(response))) => {
            response.body = redactor.bytes(&response.body).into();
            redact_headers(&mut response.headers);
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::redaction::Encoding::Base64;

    #[test]
    fn each_value_of_an_applied_secret_keeps_its_length() {
        let data = json!({"a": Base64.encode("first value"), "b": Base64.encode("2")});
        let metadata = json!({"annotations": {"applied": json!({"data": data}).to_string()}});
        let secret = json!({"metadata": metadata, "data": data}).to_string();
        let mut values = SecretValues::default();
        values.add_from(secret.as_bytes());
        let redacted = redact_json(secret.as_bytes(), true, &values.with_placeholders());
        let redacted: Value = serde_json::from_slice(&redacted).unwrap();
        let value = |name: &str| Base64.decode(redacted["data"][name].as_str().unwrap());
        assert_eq!([value("a"), value("b")], [&b"redactedre1"[..], b"0"]);
        assert!(!redacted.to_string().contains(data["a"].as_str().unwrap()));
    }
}
