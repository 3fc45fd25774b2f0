//! The set of components: those that the configuration names are started, told of changes, and
//! stopped.

use std::{collections::HashMap, sync::Arc};

use davit_core::{
    BoxError,
    event::Event,
    supervisor::RunContext,
    task::{self, Task},
};
use futures::future::{OptionFuture, try_join_all};
use prometheus::IntCounterVec;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::task_tracker::TaskTrackerToken};
use tracing::Instrument;

use super::{
    context::{ComponentContext, Services},
    driver::Driver,
    first_start,
    store::RecordStores,
};
use crate::{
    ComponentConfig, ConfigError, Error, Manager, ManagerError,
    config::{Configured, Desired, DesiredFollower},
    environment::Environment,
    status::{ComponentState, StatusRegistry},
    tenants::Tenants,
};

pub(crate) struct ComponentSet {
    services: Arc<Services>,
    registry: Arc<StatusRegistry>,
    /// The components of the flags and the configuration file.
    own: Vec<ComponentConfig>,
    tenants: Tenants,
    members: HashMap<String, Member>,
    /// Removed components whose last syncs may still be in flight.
    leaving: HashMap<String, Task>,
    reloads: IntCounterVec,
}

struct Member {
    config: watch::Sender<Arc<ComponentConfig>>,
    stop: CancellationToken,
    task: Task,
}

impl ComponentSet {
    /// Adds `/status`, the components' readiness checks, and the runnable that runs them.
    pub(crate) fn install(
        manager: &Manager,
        environment: Arc<Environment>,
        desired: Desired,
        configured: Configured,
    ) -> Result<(), Error> {
        let registry = StatusRegistry::new(environment.clone());
        registry.serve(manager)?;
        if desired.fixed.is_empty() && desired.file.is_none() {
            return Ok(());
        }
        // Now, so that the host is never ready before its components have readiness checks.
        configured
            .components
            .iter()
            .try_for_each(|config| registry.add(config).map(drop))
            .map_err(ManagerError::from)?;
        let reloads = environment.metrics.counters(
            "davit_config_reloads_total",
            "Changes of the list of components.",
            &["result"],
        );
        // From zero, or an alert on their increase would miss the first.
        ["applied", "refused"]
            .into_iter()
            .for_each(|result| reloads.with_label_values(&[result]).reset());
        let records = RecordStores::new(&environment)?;
        let services = Services::new(environment.clone(), records, registry.cluster_check.clone())?;
        if !configured.tenants.is_empty() {
            environment.cluster("`tenants`").map_err(Error::Options)?;
        }
        let mut tenants = Tenants::new(services.clone(), registry.clone());
        // Now, so that the first registration leaves the tenants' webhooks alone.
        tenants.configure(&configured);
        let this = Self {
            tenants,
            own: configured.components.clone(),
            services,
            registry,
            members: HashMap::new(),
            leaving: HashMap::new(),
            reloads,
        };
        let warming_up = this.services.environment.warming_up.token();
        Ok(manager.add("components", |cx| {
            this.run(desired, configured, warming_up, cx)
        })?)
    }

    /// `warming_up` holds the campaign for leadership back until the first start has succeeded.
    async fn run(
        mut self,
        desired: Desired,
        configured: Configured,
        warming_up: TaskTrackerToken,
        cx: RunContext,
    ) -> Result<(), BoxError> {
        let (cx, stop) = cx.child();
        let mut changes = DesiredFollower::new(desired, configured);
        self.apply(&cx);
        let (registry, services) = (self.registry.clone(), self.services.clone());
        let mut first_start = Some((
            Box::pin(first_start::wait(&registry, &services)),
            warming_up,
        ));
        let result = loop {
            tokio::select! {
                biased;
                () = cx.stopping() => break Ok(()),
                Some(started) = OptionFuture::from(first_start.as_mut().map(|(started, _)| started)) => match started {
                    Ok(()) => first_start = None,
                    Err(error) => break Err(error.into()),
                },
                change = changes.next() => self.reload(change, &cx),
                () = self.tenants.changed() => self.apply(&cx),
            }
        };
        drop(self.tenants);
        stop.cancel();
        try_join_all(
            self.members
                .into_values()
                .map(|member| member.task)
                .chain(self.leaving.into_values()),
        )
        .await?;
        result
    }

    fn reload(&mut self, change: Result<Configured, ConfigError>, cx: &RunContext) {
        self.reloads
            .with_label_values(&[if change.is_ok() { "applied" } else { "refused" }])
            .inc();
        self.registry
            .set_config_error(change.as_ref().err().map(ToString::to_string));
        match change {
            Ok(configured) => {
                tracing::info!(
                    components = configured.components.len(),
                    "reloaded the list of components"
                );
                self.tenants.configure(&configured);
                self.own = configured.components;
                self.apply(cx);
            }
            Err(error) => {
                tracing::error!(%error, "the changed configuration is refused; nothing changes");
                self.services
                    .environment
                    .recorder
                    .record(Event::warning("ConfigRefused", error.to_string()));
            }
        }
    }

    fn apply(&mut self, cx: &RunContext) {
        let configs: Vec<_> = self
            .own
            .iter()
            .cloned()
            .chain(self.tenants.admit())
            .collect();
        // A name that passes to another owner starts anew, with nothing of the last owner's.
        let owner = |config: &ComponentConfig| {
            config
                .tenancy
                .as_ref()
                .map(|tenancy| tenancy.resource.uid.clone())
        };
        let owners: HashMap<_, _> = configs
            .iter()
            .map(|config| (config.name.clone(), owner(config)))
            .collect();
        self.leaving.retain(|_, task| !task.is_finished());
        for (name, member) in self
            .members
            .extract_if(|name, member| owners.get(name) != Some(&owner(&member.config.borrow())))
        {
            tracing::info!(
                component = name,
                "removed; its objects are left as they are"
            );
            member.stop.cancel();
            self.registry.remove(&name);
            self.leaving.insert(name, member.task);
        }
        for config in configs {
            match (self.registry.add(&config), self.members.get(&config.name)) {
                (Err(error), _) => {
                    tracing::error!(component = config.name, %error, "not started; give it another name")
                }
                (Ok(_), Some(member)) => drop(member.config.send_if_modified(|current| {
                    *std::mem::replace(current, Arc::new(config)) != **current
                })),
                (Ok(state), None) => self.start(config, state, cx),
            }
        }
        self.tenants.applied();
        self.services.progress.notify_one();
    }

    fn start(&mut self, config: ComponentConfig, state: Arc<ComponentState>, cx: &RunContext) {
        let (name, (cx, stop)) = (config.name.clone(), cx.child());
        let (config, configs) = watch::channel(Arc::new(config));
        let (predecessor, context) = (
            self.leaving.remove(&name),
            ComponentContext::new(&name, state, self.services.clone()),
        );
        let run = async move {
            // A removed component of this name may still have a key in flight.
            OptionFuture::from(predecessor).await;
            Driver::run(context, configs, cx).await;
        };
        let task = task::spawn(run.instrument(tracing::error_span!("component", component = name)));
        self.members.insert(name, Member { config, stop, task });
    }
}
