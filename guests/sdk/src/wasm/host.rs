//! The imports, in the SDK's own types. `testing::host` has the same methods.
//!
//! The two are chosen at compile time rather than through a trait object, so a guest imports only
//! what it calls.

use std::time::Duration;

use k8s_openapi::{api::core::v1::ObjectReference, jiff::Timestamp};

use crate::{
    Context, Error, EventType, Key, Kind, Result,
    api::{Operation, Request},
    bindings::davit::controller::{
        cache, client, context::Call, health, metrics, queue, recorder, types, watchdog,
    },
    context::{Options, millis},
    http,
    report::Measurement,
};

pub(crate) struct Host<'a>(pub(super) &'a Call);

fn key(key: &Key) -> types::Key {
    types::Key {
        namespace: key.namespace.clone(),
        name: key.name.clone(),
    }
}

fn resource(kind: &Kind) -> types::ResourceType {
    let Kind {
        group,
        version,
        kind,
        plural,
        namespaced,
    } = kind.clone();
    types::ResourceType {
        group,
        version,
        kind,
        plural,
        namespaced,
    }
}

impl Host<'_> {
    pub(crate) fn config(&self) -> Vec<u8> {
        self.0.config()
    }

    pub(crate) fn component(&self) -> String {
        self.0.component()
    }

    pub(crate) fn revision(&self) -> String {
        self.0.revision()
    }

    pub(crate) fn host_namespace(&self) -> String {
        self.0.host_namespace()
    }

    pub(crate) fn secret(&self, name: &str) -> Result<Vec<u8>> {
        self.0.secret(name).map_err(Error::from_host)
    }

    pub(crate) fn cause(&self) -> String {
        self.0.cause()
    }

    pub(crate) fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    pub(crate) fn time_left(&self) -> Duration {
        Duration::from_millis(self.0.time_left_ms())
    }

    pub(crate) fn memory_limit(&self) -> u64 {
        self.0.memory_limit()
    }

    pub(crate) fn should_stop(&self) -> bool {
        self.0.should_stop()
    }

    pub(crate) fn cache_get(&self, watch: &str, wanted: &Key) -> Result<Option<Vec<u8>>> {
        cache::get(watch, &key(wanted)).map_err(Error::from_host)
    }

    pub(crate) fn cache_list(
        &self,
        watch: &str,
        options: &Options,
    ) -> Result<impl Iterator<Item = Vec<Vec<u8>>> + use<>> {
        let listing = cache::list(watch, &options.0).map_err(Error::from_host)?;
        Ok(std::iter::from_fn(move || {
            Some(listing.next_page()).filter(|page| !page.is_empty())
        }))
    }

    pub(crate) fn call(&self, request: Request) -> Result<Vec<u8>> {
        let Key { namespace, name } = request.key.clone();
        let target = &client::Target {
            resource: resource(request.kind),
            namespace,
            name,
            subresource: request.subresource.into(),
        };
        let options = &request.options.0;
        match request.operation {
            Operation::Get => client::get(target, options),
            Operation::List => client::list(target, options),
            Operation::Create(body) => client::create(target, body, options),
            Operation::Update(body) => client::update(target, body, options),
            Operation::Patch(patch_type, body) => client::patch(target, patch_type, body, options),
            Operation::Delete => client::delete(target, options),
            Operation::DeleteCollection => client::delete_collection(target, options),
        }
        .map_err(Error::from_host)
    }

    pub(crate) fn serves(&self, kind: &Kind) -> Result<bool> {
        client::serves(&resource(kind)).map_err(Error::from_host)
    }

    pub(crate) fn discover(&self, path: &str) -> Result<Vec<u8>> {
        client::discover(path).map_err(Error::from_host)
    }

    pub(crate) fn enqueue(&self, queued: &Key) -> Result<()> {
        queue::add(&key(queued)).map_err(Error::from_host)
    }

    pub(crate) fn enqueue_after(&self, queued: &Key, delay: Duration) -> Result<()> {
        queue::add_after(&key(queued), millis(delay)).map_err(Error::from_host)
    }

    pub(crate) fn enqueue_rate_limited(&self, queued: &Key) -> Result<()> {
        queue::add_rate_limited(&key(queued)).map_err(Error::from_host)
    }

    pub(crate) fn requeues(&self, queued: &Key) -> u32 {
        queue::requeues(&key(queued))
    }

    pub(crate) fn guard(
        &self,
        _: &Context,
        namespace: &str,
        owner: &str,
        work: &str,
    ) -> Result<()> {
        watchdog::guard(namespace, owner, work).map_err(Error::from_host)
    }

    pub(crate) fn release_guard(&self, namespace: &str, work: &str) {
        watchdog::release(namespace, work);
    }

    pub(crate) fn emit(
        &self,
        subject: Option<ObjectReference>,
        type_: EventType,
        reason: &str,
        message: &str,
    ) -> Result<()> {
        let subject = subject.map(|subject| recorder::ObjectReference {
            api_version: subject.api_version.unwrap_or_default(),
            kind: subject.kind.unwrap_or_default(),
            namespace: subject.namespace.unwrap_or_default(),
            name: subject.name.unwrap_or_default(),
            uid: subject.uid.unwrap_or_default(),
        });
        let type_ = match type_ {
            EventType::Normal => recorder::EventType::Normal,
            EventType::Warning => recorder::EventType::Warning,
        };
        recorder::emit(subject.as_ref(), type_, reason, message).map_err(Error::from_host)
    }

    pub(crate) fn report(
        &self,
        check: &str,
        failure: Option<&str>,
        lifetime: Option<Duration>,
    ) -> Result<()> {
        health::report(check, failure, lifetime.map(millis)).map_err(Error::from_host)
    }

    pub(crate) fn measure(
        &self,
        metric: &str,
        labels: &[String],
        measurement: Measurement,
    ) -> Result<()> {
        match measurement {
            Measurement::Add(amount) => metrics::add(metric, labels, amount),
            Measurement::Set(value) => metrics::set(metric, labels, value),
            Measurement::Observe(value) => metrics::observe(metric, labels, value),
            Measurement::Remove => metrics::remove(metric, labels),
        }
        .map_err(Error::from_host)
    }

    pub(crate) fn send(&self, request: &http::Request, url: &http::Url) -> Result<http::Response> {
        super::http::send(request, url)
    }
}
