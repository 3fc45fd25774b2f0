//! Turns a guest's declaration into controller specs, with their caches, grants and effects.

use std::{path::PathBuf, sync::Arc, time::Duration};

use davit_cluster::{ClusterImports, OwnerCheck};
use davit_core::{
    Key,
    cache::{Cache, Target},
    controller::{ControllerSpec, Trigger, Watch},
    event::GuestLogRecorder,
    guest::declaration::{
        CheckerKind, ControllerDeclaration, TriggerDeclaration, WatchDeclaration,
        WatchdogDeclaration,
    },
    guest::grants::{Grants, Namespaces},
    guest::imports::Granted,
    queue::{DefaultLimiter, Exponential},
    watchdog::{CheckerFactory, WatchdogOptions, Watchdogs},
};
use davit_wasm::{Guest, GuestController};

use super::{
    Services,
    probation::{Record, Recorded},
    within_grants::WithinGrants,
};
use crate::{ComponentConfig, Source, environment::Cluster, external::ExternalImports};

/// A guest that is ready to be switched to. Its informers and indexes run for as long as it lives.
pub(super) struct Revision {
    pub(super) guest: Guest,
    /// By the controllers' declared names.
    pub(super) specs: Vec<(String, ControllerSpec)>,
    pub(super) awaited: Vec<Cache>,
    pub(super) config: Arc<ComponentConfig>,
    pub(super) record: Arc<Record>,
}

/// What makes two revisions the same: the content, and the settings that bear on how it runs.
#[derive(Clone, PartialEq)]
pub(super) struct Identity {
    pub(super) digest: String,
    settings: ComponentConfig,
}

impl Identity {
    pub(super) fn new(digest: &str, config: &ComponentConfig) -> Self {
        let settings = ComponentConfig {
            source: Source::Path(PathBuf::new()),
            digest: None,
            paused: false,
            ..config.clone()
        };
        Self {
            digest: digest.into(),
            settings,
        }
    }

    pub(super) fn same_settings(&self, other: &Self) -> bool {
        self.settings == other.settings
    }

    /// Whether the settings differ in nothing that could mend failing code.
    pub(super) fn same_inputs(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.settings, &other.settings);
        ours.config == theirs.config
            && ours.limits == theirs.limits
            && ours.secrets == theirs.secrets
    }
}

impl Revision {
    pub(super) fn assemble(
        guest: Guest,
        config: Arc<ComponentConfig>,
        services: &Services,
    ) -> Result<Self, String> {
        let declaration = guest.declaration();
        let grants = Arc::new(config.admit(declaration)?);
        let cluster = declaration
            .needs_cluster()
            .then(|| services.environment.cluster("the component"))
            .transpose()?;
        let record = Arc::<Record>::default();
        let assembly = Assembly {
            guest: &guest,
            record: &record,
            config: &config,
            services,
            cluster,
            grants,
        };
        let specs: Vec<_> = declaration
            .controllers
            .iter()
            .map(|it| Ok((it.name.clone(), assembly.spec(it)?)))
            .collect::<Result<_, String>>()?;
        Ok(Self {
            awaited: specs
                .iter()
                .flat_map(|(_, spec)| spec.awaited_caches())
                .collect(),
            specs,
            guest,
            config,
            record,
        })
    }

    /// A rollback must never hand back what the operator has taken away.
    pub(super) fn reaches_no_further_than(&self, theirs: &ComponentConfig) -> bool {
        let ours = &self.config;
        let within = |namespace| theirs.namespaces.contains(namespace);
        let namespaces = theirs.namespaces.is_empty()
            || (!ours.namespaces.is_empty() && ours.namespaces.iter().all(within));
        let secrets = ours
            .secrets
            .values()
            .all(|path| theirs.secrets.values().any(|kept| kept == path));
        namespaces && secrets && self.keeps_its_grants_under(theirs)
    }

    fn keeps_its_grants_under(&self, theirs: &ComponentConfig) -> bool {
        let Some(their_lines) = &theirs.grants else {
            return true;
        };
        let (ours, declaration) = (&self.config, self.guest.declaration());
        let are_all_kept = ours
            .grants
            .as_ref()
            .is_some_and(|lines| lines.iter().all(|line| their_lines.contains(line)));
        are_all_kept
            || match (
                ours.admit(declaration),
                Grants::admit(declaration, &ours.namespaces, Some(their_lines)),
            ) {
                (Ok(before), Ok(after)) => before.reach_as_far_as(&after),
                _ => false,
            }
    }

    pub(super) fn identity(&self) -> Identity {
        Identity::new(self.digest(), &self.config)
    }

    pub(super) fn digest(&self) -> &str {
        self.guest.code().digest()
    }
}

struct Assembly<'a> {
    guest: &'a Guest,
    record: &'a Arc<Record>,
    config: &'a ComponentConfig,
    services: &'a Services,
    cluster: Option<&'a Cluster>,
    grants: Arc<Grants>,
}

impl Assembly<'_> {
    fn spec(&self, declared: &ControllerDeclaration) -> Result<ControllerSpec, String> {
        let environment = &self.services.environment;
        let caches = declared
            .watches
            .iter()
            .map(|watch| self.cache(&declared.name, watch))
            .collect::<Result<Vec<_>, _>>()?;
        let client = self.cluster.map(|cluster| cluster.client.clone());
        let quota = self.guest.quota();
        let imports = ExternalImports::new(
            self.guest.host_imports(),
            self.services.http_client.clone(),
            self.config.secrets.clone(),
            quota.clone(),
        );
        let imports = Granted::new(
            ClusterImports::new(imports, client, caches.clone(), quota.clone()),
            self.grants.clone(),
            &declared.watches,
            &self.config.name,
            &environment.metrics,
        );
        let controller = GuestController::new(self.guest, &declared.name, Arc::new(imports));

        let watchdogs = declared
            .watchdog
            .map(|watchdog| self.watchdogs(watchdog, &controller))
            .transpose()?;
        let syncer = WithinGrants {
            grants: self.grants.clone(),
            inner: controller.syncer(watchdogs),
        };
        let mut spec = environment
            .spec(Recorded {
                syncer,
                record: self.record.clone(),
                caches: caches.clone(),
            })
            .quota(self.guest.quota().clone())
            // The component has awaited the caches, and knows better what to do if they go again.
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
        let mut cache = Cache::new(&watch.name, namespaces.into_iter().map(informer).collect());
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
