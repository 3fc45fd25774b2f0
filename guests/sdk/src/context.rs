//! The context that a guest receives with each call.

use std::{cell::RefCell, ops::Deref, time::Duration};

use k8s_openapi::jiff::Timestamp;
use serde::de::DeserializeOwned;

use crate::{
    Controller, Error, Host, Key, Kind, Result, ResultExt, json, unknown_fields::Responses,
};

/// The context of `setup`. `setup` cannot reach the cluster, and must return the same declaration
/// whenever the configuration is the same.
pub struct Setup<'a> {
    pub(crate) host: Host<'a>,
}

impl Setup<'_> {
    /// Decodes the operator's `config` for this component, or an empty map if there is none. An
    /// error names the field that could not be decoded.
    pub fn config<T: DeserializeOwned>(&self) -> Result<T> {
        json::decode(&self.host.config()).context("the component's `config` is invalid")
    }

    /// The operator's name for this component.
    pub fn component(&self) -> String {
        self.host.component()
    }

    /// `sha256:` and the digest of the running component's file.
    pub fn revision(&self) -> String {
        self.host.revision()
    }

    /// The host's own namespace.
    pub fn host_namespace(&self) -> String {
        self.host.host_namespace()
    }
}

/// Access to the cache, the cluster and the host during one call. Also has the methods of
/// [`Setup`].
///
/// Only a sync can write. A filter, a webhook or a watchdog's check that tries gets an error.
pub struct Context<'a> {
    pub(crate) setup: Setup<'a>,
    pub(crate) controller: &'a Controller,
    pub(crate) responses: RefCell<Responses>,
    /// The JSON of the admission request that is being answered.
    pub(crate) request: Option<&'a [u8]>,
}

impl<'a> Deref for Context<'a> {
    type Target = Setup<'a>;

    fn deref(&self) -> &Self::Target {
        &self.setup
    }
}

impl Context<'_> {
    /// The name of the controller or the webhook that this call is for.
    pub fn controller(&self) -> &str {
        &self.controller.name
    }

    /// Reads one of the component's `secrets`. The file is read again on every call.
    pub fn secret(&self, name: &str) -> Result<Vec<u8>> {
        self.host.secret(name)
    }

    /// Reads a secret as text, and trims white space from both ends.
    pub fn secret_text(&self, name: &str) -> Result<String> {
        match str::from_utf8(&self.secret(name)?) {
            Ok(text) => Ok(text.trim().into()),
            Err(_) => Err(Error::new(format!("the secret `{name}` is not UTF-8 text"))),
        }
    }

    /// Why this key was queued, for logs. Only the first of several causes is kept, so never use
    /// the cause to skip work.
    pub fn cause(&self) -> String {
        self.host.cause()
    }

    /// The current time. Unit tests can control this clock.
    pub fn now(&self) -> Timestamp {
        self.host.now()
    }

    /// How long until the host stops this call.
    pub fn time_left(&self) -> Duration {
        self.host.time_left()
    }

    /// Whether the host is stopping. A long sync should then finish early.
    pub fn should_stop(&self) -> bool {
        self.host.should_stop()
    }

    /// Whether the cluster serves this kind now. Needs no permission.
    pub fn serves(&self, kind: &Kind) -> Result<bool> {
        self.host.serves(kind)
    }

    /// A discovery document of the API server, such as `/version` or `/apis/apps/v1`. Needs no
    /// permission.
    pub fn discover<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        json::decode(&self.host.discover(path)?)
    }

    /// The bytes of memory at which the host stops this instance.
    pub fn memory_limit(&self) -> u64 {
        self.host.memory_limit()
    }

    /// Queues a key of this controller, unless it is queued already.
    pub fn enqueue(&self, key: &Key) -> Result<()> {
        self.host.enqueue(key)
    }

    /// Queues a key after a delay. If the key already has a timer, the earlier of the two is kept.
    pub fn enqueue_after(&self, key: &Key, delay: Duration) -> Result<()> {
        self.host.enqueue_after(key, delay)
    }

    /// Queues a key after its backoff delay, and counts one retry.
    pub fn enqueue_rate_limited(&self, key: &Key) -> Result<()> {
        self.host.enqueue_rate_limited(key)
    }

    /// How often a key has been retried since it last succeeded.
    pub fn requeues(&self, key: &Key) -> u32 {
        self.host.requeues(key)
    }

    /// Asks the controller's [`Watchdog`](crate::Watchdog) whether `owner` is in charge of
    /// `namespace`, and fails if not. After a success, the host keeps checking and stops this sync
    /// as soon as a check fails. `work` names the guarded work.
    pub fn guard(&self, namespace: &str, owner: &str, work: &str) -> Result<()> {
        self.host.guard(self, namespace, owner, work)
    }

    /// Ends a [guard](Self::guard) before the sync ends.
    pub fn release_guard(&self, namespace: &str, work: &str) {
        self.host.release_guard(namespace, work);
    }
}

/// Rounds up, so that a timer never fires before the time that it waits for.
pub(crate) fn millis(duration: Duration) -> u64 {
    duration
        .as_nanos()
        .div_ceil(1_000_000)
        .try_into()
        .unwrap_or(u64::MAX)
}

/// The optional settings of a call, as names and values.
#[derive(Clone, Default)]
pub(crate) struct Options(pub(crate) Vec<(String, String)>);

impl Options {
    pub(crate) fn set(&mut self, name: &str, value: String) {
        self.0.retain(|(other, _)| other != name);
        self.0.push((name.into(), value));
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0
            .iter()
            .find(|(other, _)| other == name)
            .map(|(_, value)| value.as_str())
    }
}
