//! Components that come from `Component` resources.
//!
//! [`Tenants`] watches them in the namespaces that the configuration names, and turns each `spec`
//! into settings within its tenant's. The [`reporter`] writes their statuses and events, and acts on
//! their annotations.

mod reporter;
pub(crate) mod secrets;
mod status;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use davit_core::{
    ResourceType,
    cache::{Change, Handler, Informer, Object, Started, Subscription, Target},
    event::{Event, ObjectReference, Recorder},
    task::{self, Task},
};
use futures::future::select_all;
use serde::Deserialize;
use serde_json::Value;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep_until},
};

use crate::{
    ComponentConfig,
    components::Services,
    config::{Configured, Tenant, component_name},
    status::StatusRegistry,
};

/// Changes that come closer together are applied together.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
/// How long a namespace that is no longer a tenant's is watched, so that its Components say so.
const FAREWELL: Duration = Duration::from_secs(15);

pub(crate) const OWN_NAMESPACE_WARNING: &str = "the host's own namespace is a tenant's, whose grants then reach the host's configuration and keys";

pub(crate) fn resource() -> ResourceType {
    ResourceType::namespaced("davit.example/v1alpha1", "Component", "components")
}

pub(crate) fn crd() -> Value {
    serde_saphyr::from_str(include_str!("../../embedded/linked/component-crd.yaml"))
        .expect("the CRD is valid YAML")
}

/// `inner`, except that a tenant's events about the host's workload go on its Component instead.
pub(crate) fn recorder(config: &ComponentConfig, inner: Arc<dyn Recorder>) -> Arc<dyn Recorder> {
    struct OnComponent(ObjectReference, Arc<dyn Recorder>);
    impl Recorder for OnComponent {
        fn record(&self, mut event: Event) {
            event.subject.get_or_insert_with(|| self.0.clone());
            self.1.record(event);
        }
    }
    match &config.tenancy {
        Some(tenancy) => Arc::new(OnComponent(tenancy.resource.clone(), inner)),
        None => inner,
    }
}

/// One Component, and what was made of it.
struct Admitted {
    object: Arc<Object>,
    resource: Resource,
    /// The latest `spec` that was accepted. It goes on running while a later one is refused.
    accepted: Option<Value>,
    config: Option<ComponentConfig>,
    /// Why its present `spec` does not run.
    refusal: Option<String>,
    /// Why it may not run at all, whatever its `spec`.
    exclusion: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resource {
    metadata: Metadata,
    spec: Value,
    status: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    creation_timestamp: String,
    annotations: BTreeMap<String, String>,
}

fn reference(object: &Object) -> ObjectReference {
    let kind = resource();
    ObjectReference {
        api_version: kind.api_version(),
        kind: kind.kind,
        namespace: object.key().namespace().into(),
        name: object.key().name().into(),
        uid: object.uid().into(),
    }
}

struct Namespace {
    /// Or until when it is watched, if it is no longer a tenant's.
    tenant: Result<Tenant, Instant>,
    informer: Arc<Informer>,
    /// Whether `components` was made from a complete list.
    is_listed: bool,
    /// By UID.
    components: HashMap<String, Arc<Admitted>>,
    /// Set when the configuration has changed, so that every spec is judged again.
    is_outdated: bool,
    _watch: (Subscription, Started),
}

/// What the reporter works from: the listed namespaces, each with its Components.
type Listing = BTreeMap<String, Vec<Arc<Admitted>>>;

pub(crate) struct Tenants {
    services: Arc<Services>,
    registry: Arc<StatusRegistry>,
    namespaces: BTreeMap<String, Namespace>,
    /// The names of the host's own components.
    taken: HashSet<String>,
    changed: Arc<Changed>,
    not_before: Instant,
    listing: watch::Sender<Arc<Listing>>,
    reporter: Option<Task>,
}

#[derive(Default)]
struct Changed(Notify);

impl Handler for Changed {
    fn changed(&self, _: &Change, _routine: bool) {
        self.0.notify_one();
    }
}

impl Tenants {
    pub(crate) fn new(services: Arc<Services>, registry: Arc<StatusRegistry>) -> Self {
        Self {
            services,
            registry,
            namespaces: BTreeMap::new(),
            taken: HashSet::new(),
            changed: Arc::default(),
            not_before: Instant::now(),
            listing: Default::default(),
            reporter: None,
        }
    }

    pub(crate) fn configure(&mut self, configured: &Configured) {
        self.taken = configured
            .components
            .iter()
            .map(|config| config.name.clone())
            .collect();
        for namespace in self.namespaces.values_mut() {
            namespace.tenant = Err(namespace
                .tenant
                .as_ref()
                .err()
                .copied()
                .unwrap_or(task::after(FAREWELL)));
            namespace.is_outdated = true;
        }
        let Some(cluster) = &self.services.environment.cluster else {
            if !configured.tenants.is_empty() {
                tracing::error!("`tenants` has no effect, since no cluster is configured");
            }
            return;
        };
        for (name, tenant) in configured
            .tenants
            .iter()
            .flat_map(|tenant| tenant.namespaces.iter().map(move |name| (name, tenant)))
        {
            let namespace = self.namespaces.entry(name.clone()).or_insert_with(|| {
                if *name == self.services.environment.namespace {
                    tracing::warn!(namespace = name, "{OWN_NAMESPACE_WARNING}");
                }
                let informer = cluster
                    .informers
                    .informer(Target::new(resource()).in_namespace(name));
                Namespace {
                    tenant: Err(Instant::now()),
                    is_listed: false,
                    components: HashMap::new(),
                    is_outdated: false,
                    _watch: (
                        informer.store().subscribe(self.changed.clone()),
                        informer.start(),
                    ),
                    informer,
                }
            });
            namespace.tenant = Ok(tenant.clone());
        }
        self.publish_namespaces();
    }

    /// Waits until [`Self::admit`] may give something else. Dropping the future loses nothing.
    pub(crate) async fn changed(&self) {
        sleep_until(self.not_before).await;
        let unlisted = self
            .namespaces
            .values()
            .filter(|namespace| !namespace.is_listed);
        let lists: Vec<_> = unlisted
            .map(|namespace| {
                Box::pin(
                    namespace
                        .informer
                        .store()
                        .wait_until(|store| store.state().synced),
                )
            })
            .collect();
        let farewell = self
            .namespaces
            .values()
            .filter_map(|namespace| namespace.tenant.as_ref().err())
            .min();
        tokio::select! {
            () = self.changed.0.notified() => {}
            _ = async { select_all(lists).await }, if self.namespaces.values().any(|namespace| !namespace.is_listed) => {}
            () = sleep_until(farewell.copied().unwrap_or(self.not_before)), if farewell.is_some() => {}
        }
    }

    /// The settings of all Components that may run.
    pub(crate) fn admit(&mut self) -> Vec<ComponentConfig> {
        self.not_before = task::after(SHORTEST_INTERVAL);
        self.namespaces.retain(|_, namespace| {
            namespace
                .tenant
                .as_ref()
                .err()
                .is_none_or(|until| Instant::now() < *until)
        });
        for namespace in self.namespaces.values_mut() {
            namespace.admit(&self.taken, &self.services.environment.options.limits);
        }
        let all = self
            .namespaces
            .values()
            .flat_map(|namespace| namespace.components.values());
        all.filter_map(|component| component.config.clone())
            .collect()
    }

    /// Call this when what [`Self::admit`] gave has been started.
    pub(crate) fn applied(&mut self) {
        self.publish_namespaces();
        let listed = self
            .namespaces
            .iter()
            .filter(|(_, namespace)| namespace.is_listed);
        let listing = listed.map(|(name, namespace)| {
            (
                name.clone(),
                namespace.components.values().cloned().collect(),
            )
        });
        self.listing.send_replace(Arc::new(listing.collect()));
        if self.namespaces.is_empty() {
            self.reporter = None;
        } else if self.reporter.is_none() {
            self.reporter = Some(task::spawn(reporter::run(
                self.services.clone(),
                self.registry.clone(),
                self.listing.subscribe(),
            )));
        }
    }

    fn publish_namespaces(&self) {
        let listed = self
            .namespaces
            .iter()
            .map(|(name, namespace)| (name.clone(), namespace.is_listed));
        self.services
            .environment
            .routes
            .set_tenants(listed.collect());
    }
}

impl Namespace {
    fn admit(&mut self, taken: &HashSet<String>, host_limits: &crate::Limits) {
        self.is_listed |= self.informer.store().state().synced;
        let (mut earlier, is_outdated) = (
            std::mem::take(&mut self.components),
            std::mem::take(&mut self.is_outdated),
        );
        let read = |object: Arc<Object>| {
            let known = earlier.remove(object.uid());
            let created = known
                .as_ref()
                .map(|known| known.resource.metadata.creation_timestamp.clone());
            let created = created.unwrap_or_else(|| {
                object
                    .decode::<Resource>()
                    .unwrap_or_default()
                    .metadata
                    .creation_timestamp
            });
            (created, object, known)
        };
        let mut all: Vec<_> = self
            .informer
            .store()
            .list(None)
            .into_iter()
            .map(read)
            .collect();
        // The oldest keep their places. The sort is stable, so names decide among equals.
        all.sort_by(|(a, ..), (b, ..)| a.cmp(b));
        for (position, (_, object, known)) in all.into_iter().enumerate() {
            let name = component_name(object.key().namespace(), object.key().name());
            let tenant = match &self.tenant {
                Err(_) => Err("this namespace is no longer among the host's `tenants`".into()),
                Ok(_) if taken.contains(&name) => Err(format!(
                    "one of the host's own components is called {name}; choose another name"
                )),
                Ok(tenant) if position >= tenant.max_components => Err(format!(
                    "this namespace may have {} Components; delete one, or ask the platform to raise `maxComponents`",
                    tenant.max_components
                )),
                Ok(tenant) => Ok(tenant),
            };
            let is_unchanged = |known: &Admitted| {
                !is_outdated
                    && Arc::ptr_eq(&known.object, &object)
                    && known.exclusion.as_ref() == tenant.as_ref().err()
            };
            let admitted = match known {
                Some(known) if is_unchanged(&known) => known,
                known => Arc::new(Admitted::new(
                    object,
                    tenant,
                    known.and_then(|known| known.accepted.clone()),
                    host_limits,
                )),
            };
            self.components
                .insert(admitted.object.uid().into(), admitted);
        }
    }
}

impl Admitted {
    fn new(
        object: Arc<Object>,
        tenant: Result<&Tenant, String>,
        earlier: Option<Value>,
        host_limits: &crate::Limits,
    ) -> Self {
        let resource: Resource = object.decode().unwrap_or_default();
        let admit = |spec: &Value| {
            tenant
                .clone()?
                .admit(&reference(&object), spec, host_limits)
        };
        let (accepted, config, refusal) = match admit(&resource.spec) {
            Ok(config) => (Some(resource.spec.clone()), Some(config), None),
            // The earlier spec is judged again, since the platform may have taken something away.
            Err(refusal) => {
                let config = earlier.as_ref().and_then(|spec| admit(spec).ok());
                (earlier.filter(|_| config.is_some()), config, Some(refusal))
            }
        };
        Self {
            exclusion: tenant.err(),
            object,
            resource,
            accepted,
            config,
            refusal,
        }
    }
}
