use std::{fmt::Debug, time::Duration};

use http::{HeaderMap, HeaderValue, Method, StatusCode};
use serde::de::DeserializeOwned;
use tracing::{Level, level_filters::LevelFilter};

use super::*;
use crate::{
    cache::fixtures::{config_maps, key},
    guest::imports::*,
};

const NOT_UTF8: Bytes = Bytes::from_static(b"\xff\x80a");

/// Compares the `Debug` forms, which cover every field and make NaN equal to itself.
#[track_caller]
fn assert_survives_json<T: Debug + DeserializeOwned + Serialize>(value: T) {
    let json = serde_json::to_string(&value).unwrap();
    let decoded: T = serde_json::from_str(&json).unwrap();
    assert_eq!(format!("{decoded:?}"), format!("{value:?}"), "{json}");
}

fn repeated_and_binary_headers() -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.append("x-a", HeaderValue::from_static("1"));
    headers.append("x-a", HeaderValue::from_bytes(&NOT_UTF8).unwrap());
    headers
}

fn create(body: &'static str) -> AsyncCall {
    let (operation, options) = (
        Operation::Create(body.into()),
        vec![("dryRun".into(), "All".into())],
    );
    let request = Request::new(
        config_maps(),
        "ns".into(),
        String::new(),
        String::new(),
        operation,
        options,
    );
    AsyncCall::Api(request.unwrap())
}

#[test]
fn calls_come_back_from_json_unchanged() {
    let subject = ObjectReference {
        kind: "Pod".into(),
        name: "a".into(),
        ..Default::default()
    };
    let metric = |sample| Call::RecordMetric {
        name: "a".into(),
        labels: vec!["b".into()],
        sample,
    };
    for call in [
        Call::Now(Clock::Monotonic),
        Call::Enqueue(key("a"), Delay::After(Duration::from_millis(u64::MAX))),
        Call::Emit(Event::warning("Seen", "text").about(subject)),
        Call::Emit(Event::normal("Seen", "")),
        Call::Log(LogLine {
            level: Level::WARN,
            message: "a\n".into(),
            fields: vec![("b".into(), "c".into())],
            stream: Some(StdStream::Stderr),
        }),
        metric(Sample::Add(0.1 + 0.2)),
        metric(Sample::Set(f64::NEG_INFINITY)),
        metric(Sample::Observe(f64::NAN)),
        metric(Sample::Remove),
    ] {
        assert_survives_json(call);
    }
    let query = Query {
        namespace: Some("ns".into()),
        labels: "a in (b,c),!d".parse().unwrap(),
        index: Some(("colour".into(), "red".into())),
    };
    for call in [
        AsyncCall::CacheList {
            watch: "w".into(),
            query,
            subscribe: false,
        },
        AsyncCall::Serves(config_maps()),
        create(r#"{"metadata": {"name": "a"}}"#),
        AsyncCall::Http(HttpRequest {
            method: Method::PUT,
            uri: "https://a.example/b?c".parse().unwrap(),
            headers: repeated_and_binary_headers(),
            body: NOT_UTF8,
            timeouts: crate::guest::imports::HttpTimeouts {
                first_byte: Some(Duration::from_secs(1)),
                ..Default::default()
            },
        }),
    ] {
        assert_survives_json(call);
    }
}

#[test]
fn replies_and_errors_come_back_from_json_unchanged() {
    let json = br#"{"metadata": {"name": "a", "labels": {"b": "c"}, "managedFields": []}}"#;
    let object = Arc::new(Object::parse(json, &config_maps(), true).unwrap());
    let status = r#"{"reason":"Conflict","message":"changed"}"#;
    for result in [
        Ok(Reply::Number(u64::MAX)),
        Ok(Reply::Bytes(NOT_UTF8)),
        Ok(Reply::Bytes(r#"{"base64":"YQ=="}"#.into())),
        Ok(Reply::Object(None)),
        Ok(Reply::Object(Some(object.clone()))),
        Ok(Reply::Objects(vec![object])),
        Ok(Reply::LogLevel(LevelFilter::OFF)),
        Ok(Reply::Http(HttpResponse {
            status: StatusCode::FOUND,
            headers: repeated_and_binary_headers(),
            body: NOT_UTF8,
        })),
        Err(ApiError::from_response(409, status.into())),
        Err(ApiError::invalid("no")),
    ] {
        assert_survives_json(result);
    }
}

#[test]
fn a_deserialised_request_is_checked_like_a_guests() {
    let json = serde_json::to_string(&create("{}")).unwrap();
    let edited = json.replace(r#""ns""#, r#""a/b""#);
    let error = serde_json::from_str::<AsyncCall>(&edited).unwrap_err();
    assert!(error.to_string().contains("namespace"), "{error}");
}
