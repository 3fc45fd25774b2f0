//! Builds controllers from a guest's declaration and a stack of imports.

use std::{sync::Arc, time::Duration};

use davit_cluster::{ClusterImports, OwnerCheck};
use davit_core::{
    Key,
    cache::{Cache, Target},
    controller::{Trigger, Watch},
    event::GuestLogRecorder,
    guest::declaration::{
        CheckerKind, ControllerDeclaration, TriggerDeclaration, WatchDeclaration,
        WatchdogDeclaration,
    },
    guest::grants::{Grants, Namespaces, ProtectedObject},
    guest::imports::{Granted, Imports},
    queue::{DefaultLimiter, Exponential},
    watchdog::{CheckerFactory, WatchdogOptions, Watchdogs},
};
use davit_wasm::{Guest, GuestController};

use super::{Revision, RevisionController, keys::ControllerKeys, within_grants::WithinGrants};
use crate::{
    ComponentConfig,
    components::{
        context::{ComponentContext, Services},
        observer::{HistorySyncer, SyncHistory, SyncObserver},
        store::config_map::config_map_name,
    },
    environment::{Cluster, Environment},
    external::ExternalImports,
};

/// Makes what answers one controller's imports, given the caches of its watches.
pub(super) type ImportStack =
    fn(&RevisionBuilder<'_>, &ControllerDeclaration, &[Cache]) -> Arc<dyn Imports>;

/// The stack that really acts: grants, then the cluster, the outside world, and the host itself.
pub(super) fn live_imports(
    builder: &RevisionBuilder<'_>,
    declared: &ControllerDeclaration,
    caches: &[Cache],
) -> Arc<dyn Imports> {
    let (quota, services) = (builder.guest.quota(), builder.services);
    let imports = ExternalImports::new(
        builder.guest.host_imports(),
        services.http_client.clone(),
        builder.config.secrets.clone(),
        quota.clone(),
    );
    let client = builder.cluster.map(|cluster| cluster.client.clone());
    Arc::new(Granted::new(
        ClusterImports::new(imports, client, caches.to_vec(), quota.clone()),
        builder.grants.clone(),
        &declared.watches,
        &builder.config.name,
        &services.environment.metrics,
    ))
}

impl Revision {
    /// Fails if the guest declares more than it is granted, or needs a cluster that there is not.
    pub(super) fn build(
        guest: Guest,
        config: Arc<ComponentConfig>,
        history: Arc<SyncHistory>,
        context: &ComponentContext,
        imports: ImportStack,
    ) -> Result<Self, String> {
        let (declaration, environment) = (guest.declaration(), &context.services.environment);
        let grants = config.admit(declaration)?;
        let needs_cluster = declaration.needs_cluster();
        let cluster = needs_cluster.then(|| environment.cluster("the component"));
        let builder = RevisionBuilder {
            guest: &guest,
            history: &history,
            observer: &context.observer,
            imports,
            config: &config,
            services: &context.services,
            cluster: cluster.transpose()?,
            grants: Arc::new(grants.protecting(host_objects(environment))),
        };
        let controllers = declaration.controllers.iter();
        let controllers = controllers.map(|declared| builder.controller(declared));
        let controllers: Vec<_> = controllers.collect::<Result<_, _>>()?;
        let awaited = (controllers.iter()).flat_map(|controller| controller.spec.awaited_caches());
        Ok(Self {
            awaited: awaited.collect(),
            controllers,
            guest,
            config,
            history,
        })
    }
}

/// The objects that decide which host leads and which code runs.
fn host_objects(environment: &Environment) -> Vec<ProtectedObject> {
    let Some(election) = &environment.options.election else {
        return Vec::new();
    };
    let (own, record) = (&environment.namespace, config_map_name(&election.id));
    let lease_namespace = election.namespace.as_ref().unwrap_or(own);
    vec![
        ProtectedObject::new("", "configmaps", own, &record),
        ProtectedObject::new(
            "coordination.k8s.io",
            "leases",
            lease_namespace,
            &election.id,
        ),
    ]
}

pub(super) struct RevisionBuilder<'a> {
    guest: &'a Guest,
    history: &'a Arc<SyncHistory>,
    observer: &'a Arc<SyncObserver>,
    imports: ImportStack,
    config: &'a ComponentConfig,
    services: &'a Services,
    cluster: Option<&'a Cluster>,
    grants: Arc<Grants>,
}

impl RevisionBuilder<'_> {
    fn controller(&self, declared: &ControllerDeclaration) -> Result<RevisionController, String> {
        let environment = &self.services.environment;
        let caches = declared
            .watches
            .iter()
            .map(|watch| self.cache(&declared.name, watch))
            .collect::<Result<Vec<_>, _>>()?;
        let imports = (self.imports)(self, declared, &caches);
        let keys = Arc::new(ControllerKeys::new(declared, &caches));
        let controller = GuestController::new(self.guest, &declared.name, imports);

        let watchdogs = declared
            .watchdog
            .map(|watchdog| self.watchdogs(watchdog, &controller))
            .transpose()?;
        let syncer = WithinGrants {
            grants: self.grants.clone(),
            inner: controller.syncer(watchdogs),
        };
        let name = declared.name.clone();
        let syncer = HistorySyncer::new(syncer, &name, keys.clone(), self.history, self.observer);
        let mut spec = environment
            .spec(syncer)
            .quota(self.guest.quota().clone())
            // The caches synced during the load. If they fail later, `/status` says so.
            .cache_sync_timeout(Duration::MAX)
            .workers(self.config.workers.unwrap_or(declared.workers) as usize)
            .recorder(self.cluster.map_or(
                Arc::new(GuestLogRecorder(self.guest.quota().clone())),
                |cluster| cluster.events.recorder(&self.config.name),
            ));
        for (watch, cache) in declared.watches.iter().zip(caches) {
            spec = spec.watch(triggers(watch, cache, &controller));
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
        Ok(RevisionController { name, spec, keys })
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
