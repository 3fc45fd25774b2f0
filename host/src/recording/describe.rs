//! Calls and replies as short lines of text.

use davit_core::{
    Key,
    guest::imports::{ApiError, AsyncCall, Call, Delay, Reply},
    text::{truncate, without_queries},
};

use super::format::AnyCall;

const MAX_DETAIL_BYTES: usize = 2048;

impl AnyCall {
    pub(super) fn is_write(&self) -> bool {
        match self {
            Self::Async(AsyncCall::Api(request)) => request.operation().is_write(),
            Self::Async(AsyncCall::Http(request)) => !request.method.is_safe(),
            _ => false,
        }
    }

    /// Whether guests make the call all the time, so that a reader learns nothing from it.
    pub(super) fn is_routine(&self) -> bool {
        matches!(
            self,
            Self::Immediate(
                Call::Component
                    | Call::Controller
                    | Call::Revision
                    | Call::Config
                    | Call::HostNamespace
                    | Call::Cause
                    | Call::TimeLeft
                    | Call::ShouldStop
                    | Call::Now(_)
                    | Call::Resolution(_)
                    | Call::Random(_)
                    | Call::MaxLogLevel
            ) | Self::Async(AsyncCall::SleepUntil(_))
        )
    }

    /// What the call is about. Two calls with the same summary differ at most in their bodies and
    /// options.
    pub(super) fn summary(&self) -> String {
        match self {
            Self::Async(AsyncCall::CacheGet { watch, key, .. }) => {
                format!("cached get {watch} {key}")
            }
            Self::Async(AsyncCall::CacheList { watch, query, .. }) => {
                let namespace = query.namespace.as_deref().unwrap_or("*");
                let index = query
                    .index
                    .iter()
                    .map(|(index, value)| format!(" {index}={value}"));
                format!(
                    "cached list {watch} {namespace}/* {}{}",
                    query.labels,
                    index.collect::<String>()
                )
                .trim()
                .into()
            }
            Self::Async(AsyncCall::Api(request)) => {
                let name = Some(request.object_name()).filter(|name| !name.is_empty());
                let object = Key::new(request.namespace(), name.unwrap_or("*"));
                format!(
                    "{} {} {object}",
                    request.operation().verb().name(),
                    request.resource_name()
                )
            }
            Self::Async(AsyncCall::Serves(resource)) => {
                format!("serves {resource}/{}", resource.version)
            }
            Self::Async(AsyncCall::Http(request)) => {
                without_queries(&format!("{} {}", request.method, request.uri))
            }
            Self::Async(AsyncCall::Secret(name)) => format!("secret {name}"),
            Self::Async(AsyncCall::Discover(path)) => format!("discover {path}"),
            Self::Async(AsyncCall::Guard {
                namespace, work, ..
            }) => format!("guard {namespace} {work}"),
            Self::Async(AsyncCall::SleepUntil(_)) => "sleep".into(),
            Self::Immediate(Call::Log(line)) => {
                let fields = line
                    .fields
                    .iter()
                    .map(|(name, value)| format!(" {name}={value}"));
                format!(
                    "log {} {}{}",
                    line.level,
                    line.message,
                    fields.collect::<String>()
                )
            }
            Self::Immediate(Call::Emit(event)) => {
                format!("event {}: {}", event.reason, event.message)
            }
            Self::Immediate(Call::Enqueue(key, Delay::After(delay))) => {
                format!("enqueue {key} after {delay:?}")
            }
            Self::Immediate(Call::Enqueue(key, _)) => format!("enqueue {key}"),
            Self::Immediate(Call::Requeues(key)) => format!("retries of {key}"),
            Self::Immediate(Call::ReportHealth { check, failure, .. }) => {
                format!("check {check}: {}", failure.as_deref().unwrap_or("passes"))
            }
            Self::Immediate(Call::RecordMetric { name, labels, .. }) => {
                format!("metric {name} [{}]", labels.join(", "))
            }
            Self::Immediate(Call::ReleaseGuard { namespace, work }) => {
                format!("release {namespace} {work}")
            }
            Self::Immediate(call) => serde_json::json!(call).to_string(),
        }
    }

    /// The summary, with the options and the start of the body.
    pub(super) fn details(&self) -> String {
        let (options, body) = match self {
            Self::Async(AsyncCall::Api(request)) => {
                let options = request
                    .options()
                    .iter()
                    .map(|(name, value)| format!(" {name}={value}"));
                (options.collect(), request.operation().body())
            }
            Self::Async(AsyncCall::Http(request)) => (
                request
                    .uri
                    .query()
                    .map(|query| format!(" ?{query}"))
                    .unwrap_or_default(),
                Some(&request.body),
            ),
            _ => (String::new(), None),
        };
        let body = String::from_utf8_lossy(body.map_or(&[], |body| &body[..]));
        let cut = if body.len() > MAX_DETAIL_BYTES {
            "…"
        } else {
            ""
        };
        let text = format!(
            "{}{options} {}{cut}",
            self.summary(),
            truncate(&body, MAX_DETAIL_BYTES)
        );
        text.trim_end().into()
    }
}

/// Empty if there is nothing to say.
pub(super) fn answer_summary(answer: Option<&Result<Reply, ApiError>>) -> String {
    match answer {
        None => "no answer".into(),
        Some(Err(error)) => error.to_string(),
        Some(Ok(Reply::Object(Some(object)))) => format!("version {}", object.resource_version()),
        Some(Ok(Reply::Object(None))) => "absent".into(),
        Some(Ok(Reply::Objects(objects))) => format!("{} objects", objects.len()),
        Some(Ok(Reply::Bytes(body))) => format!("{} bytes", body.len()),
        Some(Ok(Reply::Http(response))) => response.status.to_string(),
        Some(Ok(Reply::Bool(value))) => value.to_string(),
        Some(Ok(Reply::Number(value))) => value.to_string(),
        Some(Ok(Reply::Done | Reply::Text(_) | Reply::LogLevel(_) | Reply::LogStatus(_))) => {
            String::new()
        }
    }
}
