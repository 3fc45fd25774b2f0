//! A recording that the host has made, as the source of a sync's replies.

use k8s_openapi::{ByteString, jiff::Timestamp};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    Error, Key, Result,
    api::{Operation, Request},
    bindings::davit::controller::types,
    json,
};

const FORMAT: &str = "davit-recording";
const VERSION: u64 = 1;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Recording {
    pub(super) component: String,
    pub(super) revision: String,
    pub(super) controller: String,
    key: (String, String),
    pub(super) time: Timestamp,
    pub(super) config: String,
    pub(super) host_namespace: String,
    calls: Vec<Exchange>,
    /// Whether a sync is being replayed.
    #[serde(skip)]
    pub(super) is_playing: bool,
    #[serde(skip)]
    pub(super) departure: Option<String>,
}

#[derive(Deserialize)]
struct Exchange {
    call: Value,
    reply: Option<Reply>,
    error: Option<Refusal>,
    #[serde(skip)]
    is_used: bool,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Reply {
    Done,
    Bool(bool),
    Number(u64),
    Text(String),
    Bytes(Bytes),
    Object(Option<Bytes>),
    Objects(Vec<Bytes>),
    Http {
        status: u16,
        headers: Vec<(String, Bytes)>,
        body: Bytes,
    },
    LogLevel(serde::de::IgnoredAny),
    LogStatus(serde::de::IgnoredAny),
}

#[derive(Clone, Deserialize)]
#[serde(untagged)]
pub(super) enum Bytes {
    Text(String),
    Binary { base64: ByteString },
}

impl Bytes {
    pub(super) fn into_vec(self) -> Vec<u8> {
        match self {
            Self::Text(text) => text.into(),
            Self::Binary { base64 } => base64.0,
        }
    }
}

#[derive(Clone, Deserialize)]
struct Refusal {
    code: u16,
    reason: String,
    message: String,
    status: Option<Bytes>,
}

impl Recording {
    pub(super) fn parse(file: &[u8]) -> Result<Self> {
        let file = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
        let damaged = |error: Error| error.context("the recording is damaged");
        let header: Value = json::decode(file).map_err(damaged)?;
        if header["format"] != FORMAT {
            return Err(Error::new("the file is not a Davit recording"));
        }
        if header["version"].as_u64() > Some(VERSION) {
            return Err(Error::new(format!(
                "the recording has version {}, and this SDK reads only up to {VERSION}; upgrade it",
                header["version"]
            )));
        }
        json::decode(file).map_err(damaged)
    }

    pub(super) fn key(&self) -> Key {
        Key::new(&self.key.0, &self.key.1)
    }

    /// The whole objects that the sync read, in their order.
    pub(super) fn objects_read(&self) -> Vec<Value> {
        let read = |exchange: &Exchange| match exchange.reply.clone() {
            Some(Reply::Object(object)) => Vec::from_iter(object),
            Some(Reply::Objects(objects)) => objects,
            Some(Reply::Bytes(body)) if exchange.call["api"]["operation"] == "get" => vec![body],
            _ => Vec::new(),
        };
        let objects = self.calls.iter().flat_map(read);
        let objects = objects.filter_map(|object| json::decode::<Value>(&object.into_vec()).ok());
        objects
            .filter(|object| object["kind"] != "PartialObjectMetadata")
            .collect()
    }

    pub(super) fn rewind(&mut self) {
        self.calls
            .iter_mut()
            .for_each(|exchange| exchange.is_used = false);
        self.departure = None;
    }

    /// The answer to the first unused call that `is_it` selects, or else to the last used one.
    pub(super) fn answer(&mut self, is_it: impl Fn(&Value) -> bool) -> Option<Result<Reply>> {
        let mut matching: Vec<_> = self
            .calls
            .iter_mut()
            .filter(|exchange| is_it(&exchange.call))
            .collect();
        let unused = matching.iter().position(|exchange| !exchange.is_used);
        let position = unused.or(matching.len().checked_sub(1))?;
        let exchange = &mut matching[position];
        exchange.is_used = true;
        Some(match (exchange.reply.clone(), exchange.error.clone()) {
            (Some(reply), _) => Ok(reply),
            (None, Some(refusal)) => Err(Error::from_host(types::Error {
                code: refusal.code,
                reason: refusal.reason,
                message: refusal.message,
                status: refusal.status.map(Bytes::into_vec),
            })),
            (None, None) => Err(Error::refusal(
                0,
                "Interrupted",
                "the recorded call got no answer",
            )),
        })
    }

    /// Notes a call that the recording lacks.
    pub(super) fn depart(&mut self, call: String) {
        self.departure
            .get_or_insert(format!("{call} is not in the recording"));
    }

    /// Notes the first write that was recorded and has not been made.
    pub(super) fn finish(&mut self) {
        let mut unused = self
            .calls
            .iter()
            .filter(|exchange| !exchange.is_used)
            .map(|exchange| &exchange.call["api"]);
        let is_write = |call: &&Value| {
            call.is_object() && call["operation"] != "get" && call["operation"] != "list"
        };
        if let Some(write) = unused.find(is_write) {
            let (plural, name) = (&write["resource"]["plural"], &write["name"]);
            self.departure
                .get_or_insert(format!("a recorded write to {plural} {name} was not made"));
        }
        self.is_playing = false;
    }
}

/// Whether `recorded` is this request. A Secret's values may have been redacted, so its body does
/// not count.
pub(super) fn is_request(recorded: &Value, request: &Request) -> bool {
    let operation = &recorded["operation"];
    let has_body = |text: &Value, body: &[u8]| {
        let recorded = text
            .as_str()
            .map(|text| json::decode::<Value>(text.as_bytes()).ok());
        recorded.is_some_and(|recorded| {
            request.kind.kind == "Secret" || recorded == json::decode(body).ok()
        })
    };
    let is_same_operation = match request.operation {
        Operation::Get => operation == "get",
        Operation::List => operation == "list",
        Operation::Delete => operation == "delete",
        Operation::DeleteCollection => operation == "deleteCollection",
        Operation::Create(body) => has_body(&operation["create"], body),
        Operation::Update(body) => has_body(&operation["update"], body),
        Operation::Patch(_, body) => has_body(&operation["patch"][1], body),
    };
    let is_create =
        matches!(request.operation, Operation::Create(_)) && request.subresource.is_empty();
    is_same_operation
        && recorded["resource"]["group"] == request.kind.group.as_str()
        && recorded["resource"]["plural"] == request.kind.plural.as_str()
        && recorded["namespace"] == request.key.namespace.as_str()
        && (is_create || recorded["name"] == request.key.name.as_str())
        && recorded["subresource"] == request.subresource
        && recorded["options"] == serde_json::json!(request.options.0)
}
