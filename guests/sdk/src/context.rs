//! What a guest is handed with each call.

use std::{ops::Deref, time::Duration};

use k8s_openapi::jiff::Timestamp;
use serde::de::DeserializeOwned;

use crate::{Controller, Error, Host, Key, Kind, Result, ResultExt, json};

/// What `setup` may know. It sees no cluster, and must answer alike for the same configuration.
pub struct Setup<'a> {
    pub(crate) host: Host<'a>,
}

impl Setup<'_> {
    /// The operator's `config` for this component; an empty map if there is none. An error names the field.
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

/// The way to the cache, the cluster and the host, for one call. It also offers all that [`Setup`] does.
///
/// Only a sync can write. A filter or a watchdog's check that tries gets an error.
pub struct Context<'a> {
    pub(crate) setup: Setup<'a>,
    pub(crate) controller: &'a Controller,
}

impl<'a> Deref for Context<'a> {
    type Target = Setup<'a>;

    fn deref(&self) -> &Self::Target {
        &self.setup
    }
}

impl Context<'_> {
    /// The declared name of the controller that is being served.
    pub fn controller(&self) -> &str {
        &self.controller.name
    }

    /// A secret that the operator named, read afresh from its file.
    pub fn secret(&self, name: &str) -> Result<Vec<u8>> {
        self.host.secret(name)
    }

    /// A secret as text, without the white space around it.
    pub fn secret_text(&self, name: &str) -> Result<String> {
        match str::from_utf8(&self.secret(name)?) {
            Ok(text) => Ok(text.trim().into()),
            Err(_) => Err(Error::new(format!("the secret `{name}` is not UTF-8 text"))),
        }
    }

    /// Why this key was queued, for logs. It is the first of possibly many causes, so never skip work because of it.
    pub fn cause(&self) -> String {
        self.host.cause()
    }

    /// The time. Unit tests can set it.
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

    /// Whether the cluster serves this kind now. It needs no permission.
    pub fn serves(&self, kind: &Kind) -> Result<bool> {
        self.host.serves(kind)
    }

    /// Queues a key of this controller, unless it is queued already.
    pub fn enqueue(&self, key: &Key) -> Result<()> {
        self.host.enqueue(key)
    }

    /// Queues a key after a delay. A key has one timer, the earliest.
    pub fn enqueue_after(&self, key: &Key, delay: Duration) -> Result<()> {
        self.host.enqueue_after(key, delay)
    }

    /// Queues a key after its backoff, and counts that as a retry.
    pub fn enqueue_rate_limited(&self, key: &Key) -> Result<()> {
        self.host.enqueue_rate_limited(key)
    }

    /// How often a key has been retried since it last succeeded.
    pub fn requeues(&self, key: &Key) -> u32 {
        self.host.requeues(key)
    }

    /// Fails if the controller's [`Watchdog`](crate::Watchdog) does not find `owner` in charge of `namespace`.
    /// Otherwise the rest of this sync is stopped as soon as a later check fails. `work` names what is guarded.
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

/// The rare settings of a call.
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
