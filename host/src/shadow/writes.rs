//! Answers a captured sync's calls to the API server. An object's first write is a dry run, and
//! later calls about that object are answered from the overlay.

use std::sync::Arc;

use bytes::Bytes;
use davit_cluster::dry_run;
use davit_core::{
    cache::{LabelSelector, Object},
    guest::imports::{ApiError, AsyncCall, Imports, Invocation, Operation, Request},
};
use parking_lot::MutexGuard;
use serde_json::{Value, json};

use super::{
    estimate,
    imports::{Capture, CapturingImports, Effects, Forbidden},
    overlay::{ObjectId, version_of},
    requests::{
        describe, is_rbac_refusal, key_of, may_create, parse, related, take_items, typed_items,
        unknown_object,
    },
};
use crate::redaction::carries_secrets;

pub(super) struct Writer<'a, I> {
    pub(super) imports: &'a CapturingImports<I>,
    pub(super) invocation: &'a Invocation,
    pub(super) capture: &'a Capture,
}

/// What a write does to one object.
struct Step {
    from: Option<Arc<Value>>,
    to: Option<Value>,
    is_estimate: bool,
}

impl Step {
    /// Whether the write takes the last finalizer from an object that is being deleted.
    fn is_finalizing(&self) -> bool {
        let is_finalized = |object: Option<&Value>| object.is_some_and(estimate::is_finalized);
        !is_finalized(self.from.as_deref()) && is_finalized(self.to.as_ref())
    }
}

impl<I: Imports> Writer<'_, I> {
    pub(super) async fn serve(&self, request: Request) -> Result<Bytes, ApiError> {
        let write = request.operation().is_write().then(|| describe(&request));
        let answer = self.answer(request).await;
        if let (Some(write), Err(ApiError { code: 500.., .. })) = (write, &answer) {
            let mut effects = self.effects();
            effects.reserve(write.len())?;
            effects.unanswered.push(write);
        }
        answer
    }

    async fn answer(&self, request: Request) -> Result<Bytes, ApiError> {
        if request.operation().is_write() {
            self.invocation.write_permit()?;
        }
        if let Some(body) = request
            .operation()
            .body()
            .filter(|_| carries_secrets(&request))
        {
            self.effects().note_secret_body(body)?;
        }
        let answer = match request.operation() {
            Operation::Get => return self.get(request).await,
            Operation::List => return self.list(&request).await,
            _ if dry_run::is_review(&request) => return self.send(request).await,
            Operation::DeleteCollection => self.delete_collection(&request).await?,
            _ if request.subresource() == "eviction" => self.evict(&request).await?,
            _ if dry_run::edits_object(&request) => self.write(&request).await?,
            operation => {
                let line = describe(&request);
                let body = operation.body().cloned().unwrap_or_default();
                self.effects()
                    .note_unsent(&line, &[line.as_bytes(), &body])?;
                return Ok(body);
            }
        };
        Ok(answer.to_string().into())
    }

    fn effects(&self) -> MutexGuard<'_, Effects> {
        self.capture.effects.lock()
    }

    async fn send(&self, request: Request) -> Result<Bytes, ApiError> {
        let call = AsyncCall::Api(request);
        self.imports
            .ask(self.invocation, self.capture, call)
            .await?
            .try_into()
    }

    async fn send_for_json(&self, request: Request) -> Result<Value, ApiError> {
        parse(&self.send(request).await?)
    }

    /// The object as the sync has left it, if the sync has changed it.
    fn staged(&self, id: &ObjectId) -> Option<Option<Arc<Value>>> {
        Some(self.effects().overlay.get(id)?.current.clone())
    }

    async fn get(&self, request: Request) -> Result<Bytes, ApiError> {
        let reads_object = matches!(request.subresource(), "" | "status" | "scale");
        match self
            .staged(&ObjectId::of(&request))
            .filter(|_| reads_object)
        {
            Some(Some(object)) => Ok(object.to_string().into()),
            Some(None) => Err(estimate::not_found(&request)),
            None => self.send(request).await,
        }
    }

    async fn list(&self, request: &Request) -> Result<Bytes, ApiError> {
        let body = self.send(request.clone()).await?;
        let (resource, options) = (request.resource().to_string(), request.options());
        let effects = self.effects();
        let mut written = (effects.overlay.iter())
            .filter(|(id, _)| id.resource == resource && !id.is_scale)
            .filter(|(id, _)| ["", &id.namespace].contains(&request.namespace()))
            .peekable();
        if written.peek().is_none() {
            return Ok(body);
        }
        let labels = options.get("labelSelector").unwrap_or_default();
        let labels: LabelSelector = labels.parse().unwrap_or_default();
        let is_selected = |object: &&Value| {
            Object::parse(object.to_string().as_bytes(), request.resource(), true)
                .is_ok_and(|object| labels.matches(&object))
        };
        let mut list = parse(&body)?;
        let mut items = take_items(&mut list);
        for (id, written) in written {
            let is_it = |item: &Value| {
                let text = |name| item["metadata"][name].as_str().unwrap_or_default();
                (text("namespace"), text("name")) == (&id.namespace, &id.name)
            };
            let was_listed = items.extract_if(.., |item| is_it(item)).count() > 0;
            let may_enter = options
                .get("fieldSelector")
                .or(options.get("continue"))
                .is_none();
            let current = written.current.as_deref().filter(is_selected);
            items.extend(current.filter(|_| was_listed || may_enter).cloned());
        }
        list["items"] = items.into();
        Ok(list.to_string().into())
    }

    async fn write(&self, request: &Request) -> Result<Value, ApiError> {
        let mut id = ObjectId::of(request);
        let mut step = match self.staged(&id) {
            Some(current) => self.estimate(request, current)?,
            None => self.first_write(request).await?,
        };
        if let (None, Some(created)) = (&step.from, &mut step.to) {
            id.name = self.identify(&id, created);
        }
        let last_state = step.to.clone().or_else(|| step.from.as_deref().cloned());
        let stays = *request.operation() == Operation::Delete || !step.is_finalizing();
        step.to = step.to.filter(|_| stays);
        let answer = self.commit(request, id, step)?.or(last_state);
        Ok(answer.unwrap_or_default())
    }

    /// Returns what is left of the object.
    fn commit(
        &self,
        request: &Request,
        id: ObjectId,
        mut step: Step,
    ) -> Result<Option<Value>, ApiError> {
        if request.options().get("dryRun").is_none() {
            let states = step.from.as_deref().into_iter().chain(&step.to);
            let bytes = states.map(|object| object.to_string().len()).sum();
            let mut effects = self.effects();
            effects.reserve(bytes)?;
            let (resource, from) = (request.resource(), step.from);
            effects
                .overlay
                .note(id, resource, from, &mut step.to, step.is_estimate);
        }
        Ok(step.to)
    }

    /// Gives a new object a name and a UID that are the same in both syncs of the key. Returns the
    /// name.
    fn identify(&self, id: &ObjectId, created: &mut Value) -> String {
        const ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
        let inputs = &self.capture.inputs.shared;
        let text = |object: &Value, name| {
            object["metadata"][name]
                .as_str()
                .unwrap_or_default()
                .to_owned()
        };
        let mut name = id.name.clone();
        if name.is_empty() {
            let mut effects = self.effects();
            effects.generated_names += 1;
            let suffix = inputs.random(&format!("name {}", effects.generated_names), 5);
            name = text(created, "generateName");
            name.extend(
                suffix
                    .iter()
                    .map(|byte| char::from(ALPHABET[usize::from(*byte) % ALPHABET.len()])),
            );
        }
        let uid = inputs.random(&format!("uid {id:?} {name}"), 16);
        let uid = uuid::Uuid::from_slice(&uid).unwrap_or_default().to_string();
        for (field, value) in [("name", &name), ("uid", &uid)] {
            // The server copies both into other fields, such as a Job's labels.
            let invented = text(created, field);
            if !invented.is_empty() && invented != *value {
                let replaced = created
                    .to_string()
                    .replace(&format!("{invented:?}"), &format!("{value:?}"));
                *created = serde_json::from_str(&replaced).unwrap_or_else(|_| created.take());
            }
            estimate::set_metadata(created, field, value.as_str().into());
        }
        estimate::set_metadata(created, "creationTimestamp", inputs.timestamp().into());
        name
    }

    fn estimate(&self, request: &Request, from: Option<Arc<Value>>) -> Result<Step, ApiError> {
        let to = match (request.operation(), from.as_deref()) {
            (Operation::Delete, None) => return Err(estimate::not_found(request)),
            (Operation::Delete, Some(object)) => {
                estimate::check_preconditions(request, object, |name| request.options().get(name))?;
                self.deleted(object)
            }
            (_, current) => Some(estimate::write(request, current)?),
        };
        Ok(Step {
            from,
            to,
            is_estimate: true,
        })
    }

    fn deleted(&self, object: &Value) -> Option<Value> {
        estimate::delete(object.clone(), &self.capture.inputs.shared.timestamp())
    }

    async fn first_write(&self, request: &Request) -> Result<Step, ApiError> {
        let step = match self.send_for_json(request.clone()).await {
            Ok(answer) => self.step_of_dry_run(request, answer).await,
            Err(error) if self.needs_created_object(request, &error) => {
                self.estimate(request, None)
            }
            Err(error) if self.may_estimate_after(&error) => {
                let current = match self.read(request).await? {
                    Some(current) => current,
                    None if may_create(request) => None,
                    None => Some(unknown_object(request)),
                };
                self.estimate(request, current.map(Arc::new))
            }
            Err(error) => Err(error),
        };
        // A conflict between field managers would be the same next time.
        let is_race = |error: &ApiError| {
            error.reason == "Conflict" && !error.message.starts_with("Apply failed")
        };
        step.inspect_err(|error| self.effects().lost_race |= is_race(error))
    }

    /// Whether the server misses a namespace, a CRD or another object that only the overlay has.
    fn needs_created_object(&self, request: &Request, error: &ApiError) -> bool {
        let is_missed = |id: &ObjectId| match error.reason.as_str() {
            "NotServed" => id.name == request.resource().to_string(),
            _ => error.message.contains(&format!("{:?} not found", id.name)),
        };
        let is_own_absence =
            error.message.starts_with(&request.resource().plural) && error.code == 404;
        !is_own_absence && self.effects().overlay.created().any(is_missed)
    }

    fn may_estimate_after(&self, error: &ApiError) -> bool {
        let lacks_permission =
            is_rbac_refusal(error) && self.imports.forbidden == Forbidden::IsEstimated;
        self.effects().lacked_permission |= lacks_permission;
        lacks_permission || error.reason == dry_run::NOT_SUPPORTED
    }

    /// The answer to a dry run has the version of the object that the server started from.
    async fn step_of_dry_run(&self, request: &Request, answer: Value) -> Result<Step, ApiError> {
        let is_delete = *request.operation() == Operation::Delete;
        let is_start = |object: &Value| is_delete || version_of(object) == version_of(&answer);
        let (from, is_estimate) = if !is_delete && version_of(&answer).is_none() {
            (None, false)
        } else if let Some(cached) = self.cached(request).filter(is_start) {
            (Some(cached), false)
        } else {
            match self.read(request).await? {
                Some(object) => {
                    self.effects().lost_race |= !object.as_ref().is_some_and(is_start);
                    (object, false)
                }
                None => (Some(unknown_object(request)), true),
            }
        };
        Ok(Step {
            to: match is_delete {
                true => from.as_ref().and_then(|object| self.deleted(object)),
                false => Some(answer),
            },
            from: from.map(Arc::new),
            is_estimate,
        })
    }

    fn cached(&self, request: &Request) -> Option<Value> {
        let caches = self.imports.caches.iter();
        let mut informers = caches
            .flat_map(|(cache, _)| cache.informers())
            .filter(|informer| {
                let target = informer.target();
                target.resource == *request.resource() && !target.metadata_only
            });
        let key = Some(key_of(request)).filter(|_| request.subresource() != "scale")?;
        let object = informers.find_map(|informer| informer.store().get(&key))?;
        object.decode().ok()
    }

    /// The object that `request` is about, or `None` if RBAC allows no way to read it.
    async fn read(&self, request: &Request) -> Result<Option<Option<Value>>, ApiError> {
        let name = request.object_name();
        if name.is_empty() {
            return Ok(Some(None));
        }
        let subresource = Some(request.subresource()).filter(|name| *name == "scale");
        let get = related(
            request,
            name,
            subresource.unwrap_or_default(),
            Operation::Get,
            Vec::new(),
        )?;
        match self.send_for_json(get).await {
            Ok(object) => return Ok(Some(Some(object))),
            Err(error) if error.is_not_found() => return Ok(Some(None)),
            Err(error) if !is_rbac_refusal(&error) => return Err(error),
            Err(_) if subresource.is_some() => return Ok(None),
            Err(_) => {}
        }
        // A controller that watches a kind may list it, but need not have the right to get.
        let escaped = name
            .replace('\\', "\\\\")
            .replace(',', "\\,")
            .replace('=', "\\=");
        let selector = vec![("fieldSelector".into(), format!("metadata.name={escaped}"))];
        match self
            .send_for_json(related(request, "", "", Operation::List, selector)?)
            .await
        {
            Ok(list) => Ok(Some(typed_items(request, list).pop())),
            Err(error) if is_rbac_refusal(&error) => Ok(self.cached(request).map(Some)),
            Err(error) => Err(error),
        }
    }

    /// The server is not asked, so a disruption budget cannot refuse.
    async fn evict(&self, request: &Request) -> Result<Value, ApiError> {
        let id = ObjectId::of(request);
        let pod = match self.staged(&id) {
            Some(pod) => pod,
            None => (self.read(request).await?)
                .unwrap_or_else(|| Some(unknown_object(request)))
                .map(Arc::new),
        };
        let delete = related(request, request.name(), "", Operation::Delete, Vec::new())?;
        self.commit(request, id, self.estimate(&delete, pod)?)?;
        Ok(json!({"apiVersion": "v1", "kind": "Status", "status": "Success", "code": 201}))
    }

    async fn delete_collection(&self, request: &Request) -> Result<Value, ApiError> {
        let selectors = request
            .options()
            .iter()
            .filter(|(name, _)| name.ends_with("Selector"));
        let selectors = selectors.map(|(name, value)| (name.into(), value.into()));
        let list = related(request, "", "", Operation::List, selectors.collect())?;
        let has_staged = self.effects().overlay.iter().next().is_some();
        let (answer, is_estimate) = match self.send(request.clone()).await {
            Ok(answer) if has_staged => (self.list(&list).await.unwrap_or(answer), false),
            Ok(answer) => (answer, false),
            Err(error) if self.may_estimate_after(&error) => (self.list(&list).await?, true),
            Err(error) => return Err(error),
        };
        let answer = parse(&answer)?;
        for object in typed_items(request, answer.clone()) {
            let id = ObjectId::named(
                request,
                object["metadata"]["name"].as_str().unwrap_or_default(),
            );
            let from = self.staged(&id).unwrap_or_else(|| Some(Arc::new(object)));
            let to = from.as_deref().and_then(|object| self.deleted(object));
            self.commit(
                request,
                id,
                Step {
                    from,
                    to,
                    is_estimate,
                },
            )?;
        }
        Ok(answer)
    }
}
