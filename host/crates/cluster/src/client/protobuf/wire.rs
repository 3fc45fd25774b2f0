//! How Kubernetes wraps protobuf messages: in a body, in a watch, and as errors.

use bytes::{Bytes, BytesMut};
use davit_core::{BoxError, guest::imports::ApiError};
use http::HeaderValue;
use k8s_pb::apimachinery::pkg::{
    apis::meta::v1::{ListMeta, Status, WatchEvent},
    runtime::{TypeMeta, Unknown},
};
use prost::Message;
use serde_json::json;

use super::{Event, Kind};
use crate::client::call::MAX_BODY_BYTES;

pub(super) const MEDIA_TYPE: HeaderValue =
    HeaderValue::from_static("application/vnd.kubernetes.protobuf");
const MAGIC: &[u8] = b"k8s\0";

/// The list of every kind has these fields.
#[derive(Message)]
pub(super) struct List {
    #[prost(message, optional, tag = "1")]
    pub(super) metadata: Option<ListMeta>,
    #[prost(bytes = "bytes", repeated, tag = "2")]
    pub(super) items: Vec<Bytes>,
}

pub(super) fn encode<K: Kind>(object: &K) -> Vec<u8> {
    let envelope = Unknown {
        type_meta: Some(TypeMeta {
            api_version: Some(K::API_VERSION.into()),
            kind: Some(K::KIND.into()),
        }),
        raw: Some(object.encode_to_vec()),
        ..Unknown::default()
    };
    [MAGIC, &envelope.encode_to_vec()].concat()
}

pub(super) fn decode<T: Message + Default>(body: &[u8]) -> Result<T, BoxError> {
    let envelope = Unknown::decode(body.strip_prefix(MAGIC).ok_or("it is not protobuf")?)?;
    Ok(T::decode(&*envelope.raw.unwrap_or_default())?)
}

/// The error has its `Status` as JSON, as that of any other call has.
pub(super) fn error(code: u16, body: Bytes) -> ApiError {
    // Such as a proxy's page.
    let Ok(status) = decode::<Status>(&body) else {
        return ApiError::from_response(code, body);
    };
    let details = status.details.map(|details| {
        let causes = details.causes.iter();
        let causes = causes.map(
            |cause| json!({"reason": cause.reason, "message": cause.message, "field": cause.field}),
        );
        json!({
            "name": details.name,
            "group": details.group,
            "kind": details.kind,
            "uid": details.uid,
            "causes": Vec::from_iter(causes),
            "retryAfterSeconds": details.retry_after_seconds,
        })
    });
    let code = status
        .code
        .and_then(|code| code.try_into().ok())
        .filter(|code| *code > 0)
        .unwrap_or(code);
    let json = json!({
        "apiVersion": "v1",
        "kind": "Status",
        "status": status.status,
        "code": code,
        "reason": status.reason.unwrap_or_default(),
        "message": status.message.unwrap_or_default(),
        "details": details,
    });
    ApiError::from_response(code, json.to_string().into())
}

/// The next event of a watch, once all of it is in `buffer`.
pub(super) fn take_frame(buffer: &mut BytesMut) -> Result<Option<Bytes>, ApiError> {
    let Some((length, rest)) = buffer.split_first_chunk() else {
        return Ok(None);
    };
    let length = u32::from_be_bytes(*length) as usize;
    if length > MAX_BODY_BYTES {
        return Err(ApiError::limit(format!(
            "an event of the watch is larger than {} MiB",
            MAX_BODY_BYTES >> 20
        )));
    }
    Ok((rest.len() >= length).then(|| buffer.split_to(4 + length).freeze().slice(4..)))
}

/// The inner error is the server's.
pub(super) fn event<K: Kind>(frame: Bytes) -> Result<Result<Event<K>, ApiError>, BoxError> {
    let WatchEvent { r#type, object } = WatchEvent::decode(frame)?;
    let object = object.and_then(|object| object.raw).unwrap_or_default();
    Ok(Ok(match r#type.as_deref().unwrap_or_default() {
        "ADDED" => Event::Added(decode(&object)?),
        "MODIFIED" => Event::Modified(decode(&object)?),
        "DELETED" => Event::Deleted(decode(&object)?),
        "BOOKMARK" => {
            let object: K = decode(&object)?;
            Event::Bookmark(
                object
                    .metadata()
                    .and_then(|metadata| metadata.resource_version.clone())
                    .unwrap_or_default(),
            )
        }
        "ERROR" => return Ok(Err(error(500, object.into()))),
        _ => return Err("its watch holds an event of an unknown type".into()),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_found_wherever_the_stream_is_cut_and_a_huge_one_is_refused_at_once() {
        let stream = b"\0\0\0\x02ab\0\0\0\0\0\0\0\x01c";
        for size in 1..=stream.len() {
            let (mut buffer, mut frames) = (BytesMut::new(), Vec::new());
            for chunk in stream.chunks(size) {
                buffer.extend_from_slice(chunk);
                frames.extend(std::iter::from_fn(|| take_frame(&mut buffer).unwrap()));
            }
            assert_eq!(frames, ["ab", "", "c"]);
        }
        assert!(take_frame(&mut BytesMut::from(&b"{\"ty"[..])).is_err());
    }
}
