//! Builds controllers from a guest's declaration and a stack of imports.

use std::{sync::Arc, time::Duration};

use davit_cluster::{Author, Client, ClusterImports, OwnerCheck, sharding};
use davit_core::{
    Key,
    cache::{Cache, Target},
    controller::{ControllerSpec, Syncer, Trigger, Watch},
    event::GuestLogRecorder,
    guest::declaration::{
        CheckerKind, ControllerDeclaration, InstanceSharing, TriggerDeclaration, WatchDeclaration,
        WatchdogDeclaration,
    },
    guest::grants::{Grants, Namespaces, ProtectedObject},
    guest::imports::{Granted, Imports},
    metrics::Metrics,
    queue::{DefaultLimiter, Exponential},
    watchdog::{CheckerFactory, WatchdogOptions, Watchdogs},
};
use davit_wasm::{Guest, GuestController};
use parking_lot::Mutex;

use super::{Revision, RevisionController, keys::ControllerKeys, within_grants::WithinGrants};
use crate::{
    ComponentConfig,
    components::{
        context::{ComponentContext, Services},
        observer::{HistorySyncer, SyncHistory},
        store::config_map::{config_map_name, tenant_config_map_name},
    },
    environment::Environment,
    external::{ExternalImports, SecretSource},
    recording::{Recorder, RecordingSyncer},
    tenants,
    webhooks::own_objects::HostId,
};

impl Revision {
    /// Fails if the guest declares more than it is granted, or needs a cluster that there is not.
    pub(in crate::components) fn build(
        guest: Guest,
        config: Arc<ComponentConfig>,
        history: Arc<SyncHistory>,
        context: &ComponentContext,
    ) -> Result<Self, String> {
        let (declaration, environment) = (guest.declaration(), &context.services.environment);
        let grants = Arc::new(
            config
                .admit(declaration)?
                .protecting(host_objects(environment)),
        );
        let needs_cluster = declaration.needs_cluster();
        let cluster = needs_cluster.then(|| environment.cluster("the component"));
        let cluster = cluster.transpose()?;
        let builder = ControllerBuilder {
            guest: &guest,
            config: &config,
            services: &context.services,
            grants: &grants,
            recorder: context.recorder.clone(),
            caches: &Mutex::default(),
        };
        let live_controller = |declared: &ControllerDeclaration| {
            let caches = builder.caches(&declared.name, &declared.watches)?;
            let client = cluster.map(|cluster| cluster.client.clone());
            let author = Author::new(&config.name, guest.code().digest(), &environment.metrics);
            let (outside, quota) = (builder.external_imports(), guest.quota().clone());
            let imports = ClusterImports::without_starting(outside, client, caches.clone(), quota)
                .written_by(author);
            let imports = builder.within_grants(imports, &declared.watches, &environment.metrics);
            let (name, keys) = (
                declared.name.clone(),
                Arc::new(ControllerKeys::new(declared, &caches)),
            );
            let observed = |syncer| {
                HistorySyncer::new(syncer, &name, keys.clone(), &history, &context.observer)
            };
            let spec = builder.spec(declared, &caches, imports, observed)?;
            let spec = spec.recorder(cluster.map_or(
                Arc::new(GuestLogRecorder(guest.quota().clone())),
                |cluster| tenants::recorder(&config, cluster.events.recorder(&config.name)),
            ));
            Ok(RevisionController { name, spec, keys })
        };
        let controllers = declaration.controllers.iter().map(live_controller);
        let controllers: Vec<_> = controllers.collect::<Result<_, String>>()?;
        let awaited = (controllers.iter()).flat_map(|controller| controller.spec.awaited_caches());
        let webhooks = builder.live_webhooks(&history, &context.observer)?;
        let revision = Self {
            awaited: webhooks.caches().cloned().chain(awaited).collect(),
            informers: Default::default(),
            proof: None,
            signer: None,
            webhooks,
            controllers,
            guest,
            config,
            grants,
            history,
        };
        revision.set_caching(context.keeps_caches());
        Ok(revision)
    }
}

/// The objects that decide which host leads, which code runs, and whom the API server trusts.
fn host_objects(environment: &Environment) -> Vec<ProtectedObject> {
    let (options, own) = (&environment.options, &environment.namespace);
    let secret = options
        .webhooks
        .as_ref()
        .filter(|webhooks| webhooks.uses_secret());
    let secret = secret
        .map(|_| ProtectedObject::new("", "secrets", own, &HostId::of(options, own).secret_name()));
    let Some(election) = &options.election else {
        return Vec::from_iter(secret);
    };
    let record = config_map_name(&election.id);
    let lease_namespace = election.namespace.as_ref().unwrap_or(own);
    let mut leases = vec![election.id.clone()];
    if election.sharding {
        leases.extend([
            sharding::table_lease_name(&election.id),
            sharding::replica_lease_prefix(&election.id) + "*",
        ]);
    }
    let leases = leases
        .iter()
        .map(|name| ProtectedObject::new("coordination.k8s.io", "leases", lease_namespace, name));
    leases
        .chain([ProtectedObject::new("", "configmaps", own, &record)])
        .chain(environment.routes.has_tenants().then(|| {
            ProtectedObject::new(
                "",
                "configmaps",
                own,
                &tenant_config_map_name(&election.id, "*"),
            )
        }))
        .chain(secret)
        .collect()
}

/// The steps that live controllers share with those of a shadow run.
pub(super) struct ControllerBuilder<'a> {
    pub(super) guest: &'a Guest,
    pub(super) config: &'a ComponentConfig,
    pub(super) services: &'a Services,
    pub(super) grants: &'a Arc<Grants>,
    pub(super) recorder: Option<Arc<Recorder>>,
    /// Those made so far, by their watches without triggers.
    pub(super) caches: &'a Mutex<Vec<(WatchDeclaration, Cache)>>,
}

impl ControllerBuilder<'_> {
    /// `owner` is the controller or the webhook that declares `watches`.
    pub(super) fn caches(
        &self,
        owner: &str,
        watches: &[WatchDeclaration],
    ) -> Result<Vec<Cache>, String> {
        let shares_indexes = self.guest.declaration().instances != InstanceSharing::Separate;
        let cache = |watch: &WatchDeclaration| {
            let (mut made, mut content) = (self.caches.lock(), watch.clone());
            content.triggers.clear();
            if let Some((_, cache)) = made
                .iter()
                .find(|(known, _)| shares_indexes && *known == content)
            {
                return Ok(cache.clone());
            }
            let cache = self.cache(owner, watch)?;
            made.push((content, cache.clone()));
            Ok(cache)
        };
        watches.iter().map(cache).collect()
    }

    /// The layers that reach the cluster, the outside world and the host itself.
    pub(super) fn cluster_imports(
        &self,
        client: Option<Client>,
        caches: &[Cache],
    ) -> ClusterImports<impl Imports + use<>> {
        ClusterImports::new(
            self.external_imports(),
            client,
            caches.to_vec(),
            self.guest.quota().clone(),
        )
    }

    fn external_imports(&self) -> impl Imports + use<> {
        ExternalImports::new(
            self.guest.host_imports(),
            self.services.http_client.clone(),
            SecretSource::of(self.config, &self.services.environment),
            self.guest.quota().clone(),
        )
    }

    pub(super) fn within_grants(
        &self,
        imports: impl Imports + 'static,
        watches: &[WatchDeclaration],
        metrics: &Metrics,
    ) -> Arc<dyn Imports> {
        let (grants, component) = (self.grants.clone(), &self.config.name);
        Arc::new(Granted::new(imports, grants, watches, component, metrics))
    }

    pub(super) fn workers(&self, declared: &ControllerDeclaration) -> usize {
        self.config.workers_of(declared) as usize
    }

    /// `wrap` makes the spec's syncer of the guest's.
    pub(super) fn spec<S: Syncer + 'static>(
        &self,
        declared: &ControllerDeclaration,
        caches: &[Cache],
        imports: Arc<dyn Imports>,
        wrap: impl FnOnce(WithinGrants<RecordingSyncer>) -> S,
    ) -> Result<ControllerSpec, String> {
        let controller = GuestController::new(self.guest, &declared.name, imports);
        let watchdogs = declared
            .watchdog
            .map(|watchdog| self.watchdogs(watchdog, &controller))
            .transpose()?;
        let syncer = WithinGrants {
            grants: self.grants.clone(),
            inner: RecordingSyncer::new(controller.clone(), watchdogs, self.recorder.clone()),
        };
        let mut spec = (self.services.environment.spec(wrap(syncer)))
            .quota(self.guest.quota().clone())
            .revision(self.guest.code().digest())
            // The caches synced during the load. If they fail later, `/status` says so.
            .cache_sync_timeout(Duration::MAX)
            .workers(self.workers(declared));
        for (watch, cache) in declared.watches.iter().zip(caches) {
            spec = spec.watch(triggers(watch, cache.clone(), &controller));
        }
        for key in &declared.initial_keys {
            spec = spec.initial_key(Key::new(&key.namespace, &key.name));
        }
        if let Some(retries) = declared.max_retries {
            spec = spec.max_retries(retries);
        }
        if let Some(period) = declared.resync_ms {
            spec = spec.resync(Duration::from_millis(period));
        }
        if let Some(backoff) = declared.backoff {
            let curve = Exponential {
                base: Duration::from_millis(backoff.base_ms),
                max: Duration::from_millis(backoff.max_ms),
            };
            spec = spec.rate_limiter(DefaultLimiter::with_backoff(curve));
        }
        Ok(spec)
    }

    fn cache(&self, controller: &str, watch: &WatchDeclaration) -> Result<Cache, String> {
        let namespaces = match self.grants.watch_namespaces(watch) {
            Namespaces::All => vec![None],
            Namespaces::Only(names) => names.into_iter().map(Some).collect(),
        };
        let cluster = self.services.environment.cluster("a watch")?;
        let informer = |namespace| {
            let mut target = Target::new(watch.resource.clone());
            target.namespace = namespace;
            target.labels = watch.label_selector.clone();
            target.fields = watch.field_selector.clone();
            target.metadata_only = watch.metadata_only;
            target.managed_fields = watch.managed_fields;
            cluster.informers.informer(target)
        };
        let mut cache = Cache::new(&watch.name, namespaces.into_iter().map(informer).collect())
            .surviving_forbidden_namespaces();
        let _guest_threads = self.services.engine.threads().enter();
        for index in &watch.indexes {
            cache = cache.with_index(index, self.guest.indexer(controller, &watch.name, index));
        }
        Ok(if watch.optional {
            cache.optional()
        } else {
            cache
        })
    }

    fn watchdogs(
        &self,
        declared: WatchdogDeclaration,
        controller: &GuestController,
    ) -> Result<Watchdogs, String> {
        let mut options = WatchdogOptions::default();
        options.interval = declared
            .interval_ms
            .map_or(options.interval, Duration::from_millis);
        options.timeout = declared
            .timeout_ms
            .map_or(options.timeout, Duration::from_millis);
        options.idle_timeout = declared
            .idle_timeout_ms
            .map_or(options.idle_timeout, Duration::from_millis);
        let environment = &self.services.environment;
        let factory: Arc<dyn CheckerFactory> = match declared.checker {
            CheckerKind::Guest => Arc::new(controller.checkers(options.timeout)),
            CheckerKind::DnsOwner => Arc::new(WithinGrants {
                grants: self.grants.clone(),
                inner: OwnerCheck::new(
                    environment.cluster("the owner check")?.client.clone(),
                    environment.options.watchdog_name_server,
                ),
            }),
        };
        Ok(Watchdogs::new(factory, options))
    }
}

fn triggers(declared: &WatchDeclaration, cache: Cache, controller: &GuestController) -> Watch {
    let mut watch = Watch::new(cache);
    for trigger in &declared.triggers {
        watch = match trigger {
            TriggerDeclaration::OwnKey => watch.trigger(Trigger::OwnKey),
            TriggerDeclaration::Owner(owner) => watch.trigger(Trigger::Owner(owner.clone())),
            TriggerDeclaration::Singleton => watch.trigger(Trigger::Singleton),
            TriggerDeclaration::Readers => watch.trigger(Trigger::Readers),
            TriggerDeclaration::Filter => watch.filter(controller.filter(&declared.name)),
        };
    }
    if declared.skip_sync {
        watch = watch.skip_sync();
    }
    if declared.only_generation_changes {
        watch.only_generation_changes()
    } else {
        watch
    }
}
