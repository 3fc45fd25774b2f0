//! The webhooks of one revision. Each has its own workers and its own queue.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use davit_core::{
    cache::Cache,
    guest::{
        declaration::{ConversionDeclaration, Crd, WebhookDeclaration, WebhookType},
        grants::WebhookGrants,
        limits::Quota,
    },
    metrics::Metrics,
    text::truncate,
    webhook::{AdmissionRequest, Admitter, ConversionRequest, Converter, Outcome, WebhookError},
};
use futures::future::join_all;
use serde_json::value::RawValue;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

use super::{metrics::WebhookMetrics, own_objects::OwnObjects, path::WebhookPath};

/// The API server waits no longer for any webhook, and exactly this long for a conversion.
pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_secs(30);
/// Requests that may wait for one webhook's workers.
const MAX_WAITING: usize = 256;

/// Versions by the name of their CRD.
pub(crate) type Versions = BTreeMap<String, BTreeSet<String>>;

/// A request that the code has failed to answer.
pub(crate) struct FailedRequest {
    pub(crate) request: Request,
    /// Whether the code has trapped or missed its deadline, rather than returned an error.
    pub(crate) is_crash: bool,
    /// The webhook and the first line of the error.
    pub(crate) example: String,
}

pub(crate) enum Request {
    Admission(WebhookType, String, AdmissionRequest),
    Conversion(ConversionRequest),
}

/// Clones share it, and are equal.
#[derive(Clone)]
pub(crate) struct Webhooks(Arc<WebhookSet>);

impl PartialEq for Webhooks {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl std::ops::Deref for Webhooks {
    type Target = WebhookSet;

    fn deref(&self) -> &WebhookSet {
        &self.0
    }
}

pub(crate) struct WebhookSet {
    pub(crate) component: String,
    pub(crate) admission: Vec<AdmissionWebhook>,
    pub(crate) conversions: Vec<Conversion>,
    pub(crate) crds: Vec<Crd>,
    /// The versions that the revision watches, by kind.
    pub(crate) watched: Versions,
    pub(crate) grants: WebhookGrants,
    pub(crate) own_objects: Arc<OwnObjects>,
    /// Limits the log lines about failures. Native code has none.
    pub(crate) quota: Option<Arc<Quota>>,
    pub(crate) on_failure: Option<Box<dyn Fn(FailedRequest) + Send + Sync>>,
}

pub(crate) struct AdmissionWebhook {
    pub(crate) declaration: WebhookDeclaration,
    admitter: Arc<dyn Admitter>,
    caches: Vec<Cache>,
    queue: Queue,
}

pub(crate) struct Conversion {
    pub(crate) declaration: ConversionDeclaration,
    converter: Arc<dyn Converter>,
    queue: Queue,
}

struct Queue {
    workers: Semaphore,
    /// For the requests that run and those that wait.
    places: Semaphore,
    metrics: WebhookMetrics,
}

impl Queue {
    fn new(workers: u32, path: WebhookPath<'_>, metrics: &Metrics) -> Self {
        Self {
            workers: Semaphore::new(workers as usize),
            places: Semaphore::new(workers as usize + MAX_WAITING),
            metrics: WebhookMetrics::new(path.to_string(), metrics),
        }
    }

    /// Runs `work` once `caches` have synced and a worker is free. A missed deadline is the code's
    /// fault only if the code had half of the `declared` timeout.
    async fn run<T>(
        &self,
        caches: &[Cache],
        (deadline, declared): (Instant, Duration),
        work: impl Future<Output = Result<T, WebhookError>>,
    ) -> Result<T, WebhookError> {
        let unavailable = |why: &str| WebhookError::Unavailable(why.into());
        let _place = self
            .places
            .try_acquire()
            .map_err(|_| WebhookError::Overloaded)?;
        if !caches.iter().all(Cache::is_synced) {
            let synced = timeout_at(deadline, join_all(caches.iter().map(Cache::synced))).await;
            synced.map_err(|_| unavailable("its caches have not synced"))?;
        }
        let worker = timeout_at(deadline, self.workers.acquire()).await;
        let _worker = worker.map_err(|_| unavailable("no worker was free in time"))?;
        let had_time = deadline.duration_since(Instant::now()) >= declared / 2;
        match work.await {
            Err(WebhookError::TimedOut) if !had_time => {
                Err(unavailable("too little time was left for it"))
            }
            result => result,
        }
    }
}

/// A little before the API server gives up, so that it hears why.
pub(crate) fn deadline_of(began: Instant, timeout: Duration) -> Instant {
    began + timeout - (timeout / 10).min(Duration::from_millis(500))
}

impl AdmissionWebhook {
    pub(crate) fn new(
        component: &str,
        declaration: WebhookDeclaration,
        admitter: Arc<dyn Admitter>,
        caches: Vec<Cache>,
        metrics: &Metrics,
    ) -> Self {
        let path = WebhookPath {
            type_: Some(declaration.type_),
            component,
            name: &declaration.name,
        };
        Self {
            queue: Queue::new(declaration.workers, path, metrics),
            declaration,
            admitter,
            caches,
        }
    }
}

impl Conversion {
    pub(crate) fn new(
        component: &str,
        declaration: ConversionDeclaration,
        converter: Arc<dyn Converter>,
        metrics: &Metrics,
    ) -> Self {
        let path = WebhookPath {
            type_: None,
            component,
            name: &declaration.name(),
        };
        Self {
            queue: Queue::new(ConversionDeclaration::WORKERS, path, metrics),
            declaration,
            converter,
        }
    }
}

impl From<WebhookSet> for Webhooks {
    fn from(set: WebhookSet) -> Self {
        Self(Arc::new(set))
    }
}

impl WebhookSet {
    /// Whether there is no webhook and no conversion.
    pub(crate) fn is_empty(&self) -> bool {
        self.admission.is_empty() && self.conversions.is_empty()
    }

    pub(crate) fn converted_versions(&self) -> Versions {
        let versions = |Conversion { declaration, .. }: &Conversion| {
            (
                declaration.name(),
                declaration.versions.iter().cloned().collect(),
            )
        };
        self.conversions.iter().map(versions).collect()
    }

    pub(crate) fn declarations(&self) -> impl Iterator<Item = &WebhookDeclaration> {
        self.admission.iter().map(|webhook| &webhook.declaration)
    }

    pub(crate) fn caches(&self) -> impl Iterator<Item = &Cache> {
        self.admission.iter().flat_map(|webhook| &webhook.caches)
    }

    pub(super) fn webhook(&self, type_: WebhookType, name: &str) -> Option<&AdmissionWebhook> {
        self.admission
            .iter()
            .find(|webhook| webhook.declaration.type_ == type_ && webhook.declaration.name == name)
    }

    pub(super) fn metrics(&self, path: WebhookPath<'_>) -> Option<&WebhookMetrics> {
        Some(match path.type_ {
            Some(type_) => &self.webhook(type_, path.name)?.queue.metrics,
            None => {
                &self
                    .conversions
                    .iter()
                    .find(|conversion| conversion.declaration.name() == path.name)?
                    .queue
                    .metrics
            }
        })
    }

    /// Whether the webhook of this name exists, and has a rule for `request`.
    pub(super) fn handles(
        &self,
        type_: WebhookType,
        name: &str,
        request: &AdmissionRequest,
    ) -> bool {
        self.webhook(type_, name)
            .is_some_and(|webhook| request.is_for(&webhook.declaration))
    }

    fn may_see(&self, type_: WebhookType, request: &AdmissionRequest, name: &str) -> bool {
        self.grants.allow(type_, request, name)
            && !(self.own_objects).contain(
                (request.group(), request.plural()),
                request.namespace(),
                name,
            )
    }

    /// Answers within `timeout` of `began`, and within the webhook's own timeout. A request that
    /// this revision has no webhook or no grant for is allowed unchanged.
    pub(crate) async fn admit(
        &self,
        (type_, name): (WebhookType, &str),
        request: &AdmissionRequest,
        (began, timeout): (Instant, Duration),
    ) -> Result<Outcome, WebhookError> {
        let webhook = self
            .webhook(type_, name)
            .filter(|webhook| request.is_for(&webhook.declaration));
        let Some(webhook) = webhook.filter(|_| self.may_see(type_, request, request.name())) else {
            return Ok(Outcome::default());
        };
        let declared = webhook.declaration.timeout();
        let deadline = deadline_of(began, timeout.min(declared));
        let work = async {
            let verdict = webhook.admitter.admit(request, deadline).await?;
            let outcome = verdict
                .check(request, type_)
                .map_err(|error| WebhookError::Failed(error.to_string()))?;
            let new_name = outcome
                .changed_object()
                .and_then(|object| object["metadata"]["name"].as_str());
            match new_name.is_none_or(|name| self.may_see(type_, request, name)) {
                true => Ok(outcome),
                false => Err(WebhookError::Failed(
                    "it renamed the object to one that it is not granted".into(),
                )),
            }
        };
        let result = webhook
            .queue
            .run(&webhook.caches, (deadline, declared), work)
            .await;
        result.inspect_err(|error| {
            self.report(name, error, || {
                Request::Admission(type_, name.into(), request.clone())
            })
        })
    }

    pub(crate) fn conversion_for(&self, request: &ConversionRequest) -> Option<&Conversion> {
        self.conversions
            .iter()
            .find(|conversion| request.is_for(&conversion.declaration))
    }

    pub(crate) async fn convert(
        &self,
        request: &ConversionRequest,
        deadline: Instant,
    ) -> Result<Vec<Box<RawValue>>, WebhookError> {
        let unknown =
            || WebhookError::Failed("it has no conversion for this kind and these versions".into());
        let conversion = self.conversion_for(request).ok_or_else(unknown)?;
        let work = request.convert(&*conversion.converter, deadline);
        let result = conversion
            .queue
            .run(&[], (deadline, LONGEST_TIMEOUT), work)
            .await;
        result.inspect_err(|error| {
            self.report(&conversion.declaration.name(), error, || {
                Request::Conversion(request.clone())
            })
        })
    }

    /// Whether this revision does better on a request that another has failed on.
    pub(crate) async fn answers(&self, failed: &FailedRequest) -> bool {
        let now = Instant::now();
        match &failed.request {
            // An error on a new version may be the fault of the object.
            Request::Conversion(request) if self.conversion_for(request).is_none() => {
                failed.is_crash
            }
            Request::Admission(type_, name, request) => self
                .admit((*type_, name), request, (now, LONGEST_TIMEOUT))
                .await
                .is_ok(),
            Request::Conversion(request) => self
                .convert(request, deadline_of(now, LONGEST_TIMEOUT))
                .await
                .is_ok(),
        }
    }

    fn report(&self, webhook: &str, error: &WebhookError, request: impl FnOnce() -> Request) {
        const MESSAGE: &str = "a webhook failed";
        // A shadow run reports its failures itself, and a flood has its metric.
        let (Some(on_failure), false) = (&self.on_failure, *error == WebhookError::Overloaded)
        else {
            return;
        };
        let text = error.to_string();
        if self
            .quota
            .as_ref()
            .is_none_or(|quota| quota.allows_host_line(MESSAGE, &text))
        {
            tracing::error!(
                component = self.component,
                webhook,
                error = text,
                "{MESSAGE}"
            );
        }
        if !matches!(error, WebhookError::Unavailable(_)) {
            let example = format!(
                "{webhook}: {}",
                truncate(text.lines().next().unwrap_or_default(), 300)
            );
            on_failure(FailedRequest {
                request: request(),
                is_crash: !matches!(error, WebhookError::Failed(_)),
                example,
            });
        }
    }
}
