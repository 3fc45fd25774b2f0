//! Says who makes each write: in the log, in a counter, in the key's history, and in the
//! User-Agent, which the cluster's audit log keeps.

use std::fmt::Write;

use davit_core::{
    Key,
    controller::{Access, SyncContext},
    guest::imports::{ApiError, Invocation, Operation, Request},
    metrics::Metrics,
    text::truncate,
};
use http::HeaderValue;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use prometheus::IntCounterVec;
use serde_json::Value;

/// The audit log keeps 1,024 bytes of a User-Agent.
const MAX_KEY_BYTES: usize = 384;
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'"').add(b'=');

/// The revision on whose behalf writes are made.
pub struct Author {
    component: String,
    revision: String,
    writes: IntCounterVec,
}

impl Author {
    /// The revision with this digest.
    pub fn new(component: &str, revision: &str, metrics: &Metrics) -> Self {
        Self {
            component: component.into(),
            revision: revision.into(),
            writes: metrics.counters(
                "davit_writes_total",
                "Writes of guests that the API server has accepted.",
                &["controller", "verb", "resource"],
            ),
        }
    }

    pub(super) fn user_agent(&self, base: &str, invocation: &Invocation) -> Option<HeaderValue> {
        // The default field manager is all that comes before the first slash.
        let slash = if base.contains('/') { "" } else { "/davit" };
        let (mut text, key) = (
            format!("{base}{slash}"),
            invocation.sync()?.key().to_string(),
        );
        for (name, value) in [
            ("component", self.component.as_str()),
            ("revision", &self.revision),
            ("controller", invocation.controller()),
            ("key", truncate(&key, MAX_KEY_BYTES)),
        ] {
            write!(text, " {name}={}", utf8_percent_encode(value, ESCAPED)).ok()?;
        }
        text.try_into().ok()
    }

    /// Reports a write when the result is dropped, so also if the sync is stopped during the call.
    pub(super) fn begin_write<'a>(
        &'a self,
        sync: &'a SyncContext,
        request: &'a Request,
    ) -> WriteReport<'a> {
        WriteReport {
            author: self,
            sync,
            request,
            generated_name: None,
            failure: Some("no answer".into()),
            may_be_stored: true,
        }
    }
}

pub(super) struct WriteReport<'a> {
    author: &'a Author,
    sync: &'a SyncContext,
    request: &'a Request,
    generated_name: Option<String>,
    failure: Option<Box<str>>,
    may_be_stored: bool,
}

impl WriteReport<'_> {
    pub(super) fn end(mut self, answer: Result<&[u8], &ApiError>) {
        self.failure = answer.err().map(|error| error.reason.as_str().into());
        self.may_be_stored = answer.err().is_none_or(ApiError::outcome_is_unknown);
        let has_no_name = self.request.object_name().is_empty();
        if let (Operation::Create(_), true, Ok(body)) =
            (self.request.operation(), has_no_name, answer)
        {
            let created: Value = serde_json::from_slice(body).unwrap_or_default();
            self.generated_name = created["metadata"]["name"].as_str().map(Into::into);
        }
    }
}

impl Drop for WriteReport<'_> {
    fn drop(&mut self) {
        let (request, sync, author) = (self.request, self.sync, self.author);
        let (verb, resource) = (verb_of(request), request.resource_name());
        let name = self.generated_name.as_deref();
        let object = Key::new(request.namespace(), name.unwrap_or(request.object_name()));
        let (selector, failure) = (selectors(request), self.failure.as_deref());
        if failure.is_none() {
            let labels = [sync.controller(), verb, &resource];
            author.writes.with_label_values(&labels).inc();
        }
        macro_rules! log {
            ($level:ident, $message:literal) => {
                tracing::$level!(
                    parent: None,
                    component = author.component,
                    revision = author.revision,
                    controller = sync.controller(),
                    key = %sync.key(),
                    verb,
                    resource,
                    object = %object,
                    selector,
                    failure,
                    $message
                )
            };
        }
        let removes = verb.starts_with("delete") || request.subresource() == "eviction";
        match (removes, self.may_be_stored, failure) {
            (true, _, None) => log!(info, "deleted"),
            (true, true, Some(_)) => log!(info, "may have deleted"),
            (false, _, None) => log!(debug, "wrote"),
            (_, _, Some(_)) => log!(debug, "a write failed"),
        }
        sync.list_write(|| Access {
            verb,
            resource: resource.into(),
            key: object,
            note: self.failure.take().or(selector.map(Into::into)),
        });
    }
}

/// Adds a read from the API server to the key's history.
pub(super) fn list_read(sync: &SyncContext, request: &Request, error: Option<&ApiError>) {
    sync.list_read(|| Access {
        verb: verb_of(request),
        resource: request.resource_name().into(),
        key: Key::new(request.namespace(), request.name()),
        note: (error.map(|error| error.reason.clone()))
            .or_else(|| selectors(request))
            .map(Into::into),
    });
}

fn verb_of(request: &Request) -> &'static str {
    request.operation().verb().name()
}

fn selectors(request: &Request) -> Option<String> {
    let selectors = ["labelSelector", "fieldSelector"].map(|name| request.options().get(name));
    let given: Vec<_> = selectors.into_iter().flatten().collect();
    (!given.is_empty()).then(|| truncate(&given.join(","), 1024).into())
}
