//! The imports, served from memory under the host's rules. `wasm::host` has the same methods.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use k8s_openapi::{api::core::v1::ObjectReference, jiff::Timestamp};
use serde_json::{Value, json};

use super::{
    Event, Report, State, Write,
    recording::{Bytes, Recording, Reply, is_request},
    triggers::Read,
};
use crate::{
    Component, Context, Error, EventType, Key, Kind, Result, Verb,
    api::{Operation, Request},
    bindings::davit::controller::client::PatchType,
    context::Options,
    declare::WatchSpec,
    http, json,
    report::Measurement,
};

pub(crate) struct Host<'a> {
    state: &'a RefCell<State>,
    component: &'a Component,
    controller: &'a str,
    syncing: Cell<bool>,
}

impl<'a> Host<'a> {
    pub(super) fn new(
        state: &'a RefCell<State>,
        component: &'a Component,
        controller: &'a str,
    ) -> Self {
        Self {
            state,
            component,
            controller,
            syncing: false.into(),
        }
    }

    pub(super) fn syncing(self) -> Self {
        Self {
            syncing: true.into(),
            ..self
        }
    }

    fn require_sync(&self) -> Result<()> {
        if self.syncing.get() {
            Ok(())
        } else {
            Err(Error::refusal(0, "Interrupted", "only a sync may do this"))
        }
    }

    /// The recorded answer to the call that `is_it` selects, during a replay.
    fn recorded(&self, is_it: impl Fn(&Value) -> bool) -> Option<Result<Reply>> {
        let mut state = self.state.borrow_mut();
        state
            .recording
            .as_mut()
            .filter(|recording| recording.is_playing)?
            .answer(is_it)
    }

    /// As [`Self::recorded`], for a call whose absence is a departure from the recording.
    fn replayed(
        &self,
        call: impl FnOnce() -> String,
        is_it: impl Fn(&Value) -> bool,
    ) -> Result<Option<Reply>> {
        let answer = self.recorded(is_it);
        if let (None, Some(recording)) = (&answer, &mut self.state.borrow_mut().recording)
            && recording.is_playing
        {
            recording.depart(call());
        }
        answer.transpose()
    }

    fn recorded_text(&self, field: impl Fn(&Recording) -> &String) -> Option<String> {
        self.state.borrow().recording.as_ref().map(field).cloned()
    }

    pub(crate) fn config(&self) -> Vec<u8> {
        self.state.borrow().config.clone()
    }

    pub(crate) fn component(&self) -> String {
        self.recorded_text(|recording| &recording.component)
            .unwrap_or("test".into())
    }

    pub(crate) fn revision(&self) -> String {
        self.recorded_text(|recording| &recording.revision)
            .unwrap_or(format!("sha256:{:064}", 0))
    }

    pub(crate) fn host_namespace(&self) -> String {
        self.recorded_text(|recording| &recording.host_namespace)
            .unwrap_or("default".into())
    }

    pub(crate) fn secret(&self, name: &str) -> Result<Vec<u8>> {
        if let Some(Reply::Bytes(content)) = self.replayed(
            || format!("the secret {name}"),
            |call| call["secret"] == name,
        )? {
            return Ok(content.into_vec());
        }
        let unknown = || {
            Error::refusal(
                0,
                "Unavailable",
                format!("there is no secret `{name}`; give it with `Harness::set_secret`"),
            )
        };
        self.state
            .borrow()
            .secrets
            .get(name)
            .cloned()
            .ok_or_else(unknown)
    }

    pub(crate) fn cause(&self) -> String {
        if let Some(Ok(Reply::Text(cause))) = self.recorded(|call| call == "cause") {
            return cause;
        }
        if self.syncing.get() { "queued" } else { "" }.into()
    }

    pub(crate) fn now(&self) -> Timestamp {
        if let Some(Ok(Reply::Number(nanoseconds))) = self.recorded(|call| call["now"] == "wall") {
            return Timestamp::from_nanosecond(nanoseconds.into()).unwrap_or_default();
        }
        self.state.borrow().now
    }

    pub(crate) fn time_left(&self) -> Duration {
        match self.recorded(|call| call == "timeLeft") {
            Some(Ok(Reply::Number(left))) => Duration::from_millis(left),
            _ => Duration::from_secs(60),
        }
    }

    pub(crate) fn should_stop(&self) -> bool {
        matches!(
            self.recorded(|call| call == "shouldStop"),
            Some(Ok(Reply::Bool(true)))
        )
    }

    fn watch(&self, name: &str) -> Result<&WatchSpec> {
        let controller = self
            .component
            .scopes()
            .find(|controller| controller.name == self.controller);
        controller
            .ok_or("only a controller has watches")?
            .watch_named(name)
    }

    fn watched(&self, watch: &WatchSpec) -> Result<Vec<Value>> {
        let namespace = watch.namespace.as_deref().unwrap_or_default();
        let store = &self.state.borrow().cached;
        let mut objects = store.list(
            &watch.resource,
            namespace,
            &watch.label_selector,
            &watch.field_selector,
        )?;
        if watch.metadata_only {
            objects
                .iter_mut()
                .for_each(|object| *object = json!({"metadata": object["metadata"]}));
        }
        Ok(objects)
    }

    fn note_read(&self, watch: &str, read: Read) {
        if self.syncing.get() {
            self.state.borrow_mut().reads.push((watch.into(), read));
        }
    }

    pub(crate) fn cache_get(&self, watch: &str, key: &Key) -> Result<Option<Vec<u8>>> {
        self.note_read(watch, Read::Get(key.clone()));
        let is_it = |call: &Value| {
            call["cacheGet"]["watch"] == watch
                && call["cacheGet"]["key"] == json!([key.namespace, key.name])
        };
        if let Some(Reply::Object(object)) =
            self.replayed(|| format!("the read of {key} in {watch}"), is_it)?
        {
            return Ok(object.map(Bytes::into_vec));
        }
        self.watched(self.watch(watch)?)?
            .iter()
            .find(|object| json::key_of(object) == *key)
            .map(json::encode)
            .transpose()
    }

    pub(crate) fn cache_list(
        &self,
        watch: &str,
        options: &Options,
    ) -> Result<impl Iterator<Item = Vec<Vec<u8>>> + use<>> {
        let watch = self.watch(watch)?;
        let index = options.get("index").zip(options.get("indexValue"));
        if let Some((index, _)) =
            index.filter(|(index, _)| watch.indexes.iter().all(|(name, _)| name != index))
        {
            return Err(Error::invalid_argument(format!(
                "the watch `{}` has no index named `{index}`",
                watch.name
            )));
        }
        // The host writes a label selector in its own way, so lists are told apart by their order.
        let is_it = |call: &Value| {
            let (list, namespace) = (
                &call["cacheList"],
                options.get("namespace").filter(|name| !name.is_empty()),
            );
            list["watch"] == watch.name.as_str()
                && list["query"]["namespace"] == json!(namespace)
                && list["query"]["index"] == json!(index)
        };
        if let Some(Reply::Objects(objects)) =
            self.replayed(|| format!("the list of {}", watch.name), is_it)?
        {
            return Ok(vec![objects.into_iter().map(Bytes::into_vec).collect()].into_iter());
        }
        let (read, mut pages) = (Read::List(options.clone()), vec![]);
        for object in self.watched(watch)? {
            if read.covers(watch, &object)? {
                pages.push(vec![json::encode(&object)?]);
            }
        }
        self.note_read(&watch.name, read);
        Ok(pages.into_iter())
    }

    fn permit(&self, verb: Verb, request: &Request, key: &Key) -> Result<()> {
        let Request {
            kind, subresource, ..
        } = request;
        let covers = |pattern: &str, text: &str| pattern == "*" || pattern == text;
        let lists = |all: &[String], one: &String| all.is_empty() || all.contains(one);
        let granted = self.component.permissions.iter().any(|permission| {
            covers(&permission.group, &kind.group)
                && covers(&permission.resource, &kind.plural)
                && covers(&permission.subresource, subresource)
                && permission.verbs.contains(&verb)
                && lists(&permission.names, &key.name)
                && lists(&permission.namespaces, &key.namespace)
        });
        let resource = format!("{kind}/{subresource}");
        let message = format!(
            "no declared permission allows {verb:?} on {} {key}",
            resource.trim_end_matches('/')
        );
        if granted {
            Ok(())
        } else {
            Err(Error::not_granted(message))
        }
    }

    pub(crate) fn call(&self, request: Request) -> Result<Vec<u8>> {
        let (verb, body, suitable) = match request.operation {
            Operation::Get => (Verb::Get, None, "resourceVersion"),
            Operation::List => (
                Verb::List,
                None,
                "labelSelector fieldSelector limit continue resourceVersion resourceVersionMatch",
            ),
            Operation::Create(body) => (
                Verb::Create,
                Some(body),
                "fieldManager fieldValidation dryRun",
            ),
            Operation::Update(body) => (
                Verb::Update,
                Some(body),
                "fieldManager fieldValidation dryRun",
            ),
            Operation::Patch(PatchType::Apply, body) => {
                if request.subresource.is_empty() {
                    self.permit(Verb::Create, &request, request.key)?;
                }
                request.options.get("fieldManager").ok_or_else(|| {
                    Error::invalid_argument("an apply needs a field manager".into())
                })?;
                (
                    Verb::Patch,
                    Some(body),
                    "fieldManager fieldValidation dryRun force",
                )
            }
            Operation::Patch(_, body) => (
                Verb::Patch,
                Some(body),
                "fieldManager fieldValidation dryRun",
            ),
            Operation::Delete => (
                Verb::Delete,
                None,
                "uid resourceVersion propagationPolicy gracePeriodSeconds dryRun",
            ),
            Operation::DeleteCollection => (
                Verb::DeleteCollection,
                None,
                "labelSelector fieldSelector propagationPolicy gracePeriodSeconds dryRun",
            ),
        };
        if let Some((name, _)) = request
            .options
            .0
            .iter()
            .find(|(name, _)| suitable.split(' ').all(|allowed| allowed != name))
        {
            return Err(Error::invalid_argument(format!(
                "the option `{name}` does not suit {verb:?}"
            )));
        }
        let body: Value = body.map(json::decode).transpose()?.unwrap_or_default();
        let mut key = request.key.clone();
        if verb == Verb::Create && key.name.is_empty() {
            key.name = json::key_of(&body).name;
        }
        self.permit(verb, &request, &key)?;

        let recorded = self.replayed(
            || format!("{verb:?} on {} {key}", request.kind),
            |call| is_request(&call["api"], &request),
        );
        let state = &mut *self.state.borrow_mut();
        if !matches!(verb, Verb::Get | Verb::List) {
            self.require_sync()?;
            let write = Write {
                verb,
                kind: request.kind.kind.clone(),
                key,
                subresource: request.subresource.into(),
                body: body.clone(),
                options: request.options.0.iter().cloned().collect(),
            };
            state.writes.push(write.clone());
            state
                .interceptor
                .as_mut()
                .map_or(Ok(()), |intercept| intercept(&write))?;
        }
        if let Some(Reply::Bytes(answer)) = recorded? {
            let answer = answer.into_vec();
            // A later call that the recording lacks should find this write.
            if let (Verb::Create | Verb::Update | Verb::Patch, "" | "status", None) =
                (verb, request.subresource, request.options.get("dryRun"))
            {
                state.live.restore(json::decode(&answer)?);
            }
            return Ok(answer);
        }
        json::encode(&match request.options.get("dryRun") {
            Some(_) => state.live.clone().serve(&request, body, state.now)?,
            None => state.live.serve(&request, body, state.now)?,
        })
    }

    /// The host's default.
    pub(crate) fn memory_limit(&self) -> u64 {
        128 << 20
    }

    pub(crate) fn discover(&self, path: &str) -> Result<Vec<u8>> {
        match self.recorded(|call| call["discover"] == path).transpose()? {
            Some(Reply::Bytes(document)) => Ok(document.into_vec()),
            _ => Err(Error::refusal(
                0,
                "Unavailable",
                "the harness has discovery only from a recording",
            )),
        }
    }

    /// Every kind is served, unless a recording says otherwise.
    pub(crate) fn serves(&self, kind: &Kind) -> Result<bool> {
        let is_it = |call: &Value| {
            call["serves"]["group"] == kind.group.as_str()
                && call["serves"]["plural"] == kind.plural.as_str()
        };
        Ok(!matches!(
            self.recorded(is_it).transpose()?,
            Some(Reply::Bool(false))
        ))
    }

    fn note_queued(&self, key: &Key, delay: Option<Duration>) -> Result<()> {
        self.require_sync()?;
        self.state.borrow_mut().queued.push((key.clone(), delay));
        Ok(())
    }

    pub(crate) fn enqueue(&self, key: &Key) -> Result<()> {
        self.note_queued(key, None)
    }

    pub(crate) fn enqueue_after(&self, key: &Key, delay: Duration) -> Result<()> {
        self.note_queued(key, Some(delay))
    }

    pub(crate) fn enqueue_rate_limited(&self, key: &Key) -> Result<()> {
        self.note_queued(key, None)?;
        *self
            .state
            .borrow_mut()
            .requeues
            .entry((self.controller.into(), key.clone()))
            .or_default() += 1;
        Ok(())
    }

    pub(crate) fn requeues(&self, key: &Key) -> u32 {
        if let Some(Ok(Reply::Number(count))) =
            self.recorded(|call| call["requeues"] == json!([key.namespace, key.name]))
        {
            return count.try_into().unwrap_or(u32::MAX);
        }
        self.state
            .borrow()
            .requeues
            .get(&(self.controller.into(), key.clone()))
            .copied()
            .unwrap_or_default()
    }

    /// Runs the guest's own check once.
    pub(crate) fn guard(&self, cx: &Context, namespace: &str, owner: &str, _: &str) -> Result<()> {
        self.require_sync()?;
        if let Some(answer) = self.recorded(|call| call["guard"]["namespace"] == namespace) {
            return answer.map(drop);
        }
        self.syncing.set(false);
        let verdict = match cx.controller.watchdog_applies(cx, namespace, owner) {
            Ok(true) => cx.controller.watchdog_check(cx, namespace, owner),
            other => other.map(|_| true),
        };
        self.syncing.set(true);
        match verdict {
            Ok(true) => Ok(()),
            Ok(false) => Err(Error::refusal(
                0,
                "WatchdogRefused",
                format!("the check of {namespace} is false"),
            )),
            Err(error) => Err(Error::refusal(0, "WatchdogRefused", error.to_string())),
        }
    }

    pub(crate) fn release_guard(&self, _: &str, _: &str) {}

    pub(crate) fn emit(
        &self,
        subject: Option<ObjectReference>,
        type_: EventType,
        reason: &str,
        message: &str,
    ) -> Result<()> {
        self.require_sync()?;
        self.state.borrow_mut().events.push(Event {
            subject,
            type_,
            reason: reason.into(),
            message: message.into(),
        });
        Ok(())
    }

    pub(crate) fn report(
        &self,
        check: &str,
        failure: Option<&str>,
        lifetime: Option<Duration>,
    ) -> Result<()> {
        if self
            .component
            .checks
            .iter()
            .all(|declared| declared.name != check)
        {
            return Err(Error::invalid_argument(format!(
                "the check `{check}` was not declared"
            )));
        }
        self.state.borrow_mut().reports.insert(
            check.into(),
            Report {
                failure: failure.map(Into::into),
                lifetime,
            },
        );
        Ok(())
    }

    pub(crate) fn measure(
        &self,
        metric: &str,
        labels: &[String],
        measurement: Measurement,
    ) -> Result<()> {
        let refused = |problem| Error::invalid_argument(format!("the metric `{metric}` {problem}"));
        let declared = self
            .component
            .metrics
            .iter()
            .find(|declared| declared.name == metric && declared.labels.len() == labels.len());
        let declared =
            declared.ok_or_else(|| refused("was not declared, or has another number of labels"))?;
        let (series, id) = (
            &mut self.state.borrow_mut().series,
            (metric.into(), labels.into()),
        );
        match (declared.kind, measurement) {
            ("counter", Measurement::Add(amount @ 0.0..))
            | ("gauge", Measurement::Add(amount))
            | ("histogram", Measurement::Observe(amount)) => {
                *series.entry(id).or_default() += amount
            }
            ("gauge", Measurement::Set(value)) => _ = series.insert(id, value),
            (_, Measurement::Remove) => _ = series.remove(&id),
            _ => return Err(refused("is of a type that cannot change so")),
        }
        Ok(())
    }

    pub(crate) fn send(&self, request: &http::Request, url: &http::Url) -> Result<http::Response> {
        let usual_port = if url.is_https() { 443 } else { 80 };
        let host = url.0.host().unwrap_or_default().to_ascii_lowercase();
        let address = format!("{host}:{}", url.0.port_u16().unwrap_or(usual_port));
        let mut patterns = self
            .component
            .hosts
            .iter()
            .flat_map(|name| [name.clone(), format!("{name}:{usual_port}")]);
        if !patterns.any(|pattern| {
            pattern
                .strip_prefix('*')
                .map_or(pattern == address, |domain| address.ends_with(domain))
        }) {
            return Err(Error::not_granted(format!(
                "{address} is not a declared host"
            )));
        }
        if !matches!(request.method.as_str(), "GET" | "HEAD") {
            self.require_sync()?;
        }
        let line = format!("{} {}", request.method, url.0);
        let is_it = |call: &Value| {
            call["http"]["method"] == request.method.as_str()
                && call["http"]["uri"] == url.0.to_string()
        };
        if let Some(Reply::Http {
            status,
            headers,
            body,
        }) = self.replayed(|| line, is_it)?
        {
            let mut response = http::Response::new(status, body.into_vec());
            let header = |(name, value): (String, Bytes)| {
                (name, String::from_utf8_lossy(&value.into_vec()).into())
            };
            response.headers = headers.into_iter().map(header).collect();
            return Ok(response);
        }
        self.state
            .borrow_mut()
            .server
            .as_mut()
            .ok_or("nothing answers; see `Harness::serve_http`")?(request)
    }
}
