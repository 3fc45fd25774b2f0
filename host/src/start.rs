//! An embedder's view of a running host.

use std::{
    any::TypeId,
    sync::{Arc, Weak},
};

use davit_cluster::OwnerCheck;
use davit_core::{
    BoxError, ResourceType,
    cache::{Cache, Informer, Target},
    controller::{Controller, ControllerError, ControllerSpec, SyncContext, Syncer},
    event::Recorder,
    gate::{Interruption, Permit},
    startup::{self, PrepareError},
    supervisor::RunContext,
    task,
};
use parking_lot::Mutex;

use crate::{
    Error, Manager, Options,
    environment::{Cluster, Environment},
};

/// All objects of a Rust type's kind, as in `target::<Secret>().in_namespace("team")`.
pub fn target<K: kube::Resource<DynamicType = (), Scope: 'static>>() -> Target {
    let mut resource =
        ResourceType::namespaced(&K::api_version(&()), &K::kind(&()), &K::plural(&()));
    resource.namespaced =
        TypeId::of::<K::Scope>() == TypeId::of::<kube::core::NamespaceResourceScope>();
    Target::new(resource)
}

/// What a start function is given. Clones share it.
#[derive(Clone)]
pub struct StartContext {
    environment: Arc<Environment>,
    manager: Manager,
    run: RunContext,
    informers: Arc<Mutex<Vec<Weak<Informer>>>>,
}

impl StartContext {
    /// Adds the readiness check now: the context is made after the start, when no check can be
    /// added.
    pub(crate) fn factory(
        manager: &Manager,
        environment: Arc<Environment>,
    ) -> Result<impl FnOnce(RunContext) -> Self + use<>, Error> {
        let informers = Arc::<Mutex<Vec<Weak<Informer>>>>::default();
        let checked = informers.clone();
        manager.add_readiness_check("informer-sync", move || {
            let mut informers = checked
                .lock()
                .iter()
                .filter_map(Weak::upgrade)
                .collect::<Vec<_>>()
                .into_iter();
            let unsynced = informers
                .find(|informer| informer.is_running() && !informer.store().state().synced);
            unsynced.map_or(Ok(()), |informer| {
                Err(format!("{} has not synced", informer.target()))
            })
        })?;
        if environment.options.is_ready_with_webhooks() {
            manager.health().readiness.leave_out("informer-sync");
        }
        let manager = manager.clone();
        Ok(move |run| Self {
            environment,
            manager,
            run,
            informers,
        })
    }

    /// The host's options.
    pub fn options(&self) -> &Options {
        &self.environment.options
    }

    /// The host's own namespace.
    pub fn namespace(&self) -> &str {
        &self.environment.namespace
    }

    /// This process's name in leases and events.
    pub fn identity(&self) -> &str {
        &self.environment.identity
    }

    /// Records events; without a cluster, in the log.
    pub fn recorder(&self) -> &Arc<dyn Recorder> {
        &self.environment.recorder
    }

    /// The manager: the servers' addresses, the metrics, and a place for further runnables.
    pub fn manager(&self) -> &Manager {
        &self.manager
    }

    /// The stop signal, the write gate and the base context's values.
    pub fn run_context(&self) -> &RunContext {
        &self.run
    }

    /// Waits until the start function should finish.
    pub async fn stopping(&self) {
        self.run.stopping().await;
    }

    fn cluster(&self) -> Result<&Cluster, Error> {
        self.environment
            .cluster("the start function")
            .map_err(Error::Options)
    }

    /// The cluster's address and credentials. A client made from them bypasses the write gate.
    pub fn kube_config(&self) -> Result<&kube::Config, Error> {
        Ok(&self.cluster()?.config)
    }

    /// A kube client that goes through the write gate: within a sync it writes under that sync's
    /// permit, and elsewhere only while this process leads.
    ///
    /// Unlike a guest's, its writes are not announced to the controller, so a key's next sync may
    /// read a cache that lacks them. [`SyncContext::begin_write`] announces one.
    pub fn client(&self) -> Result<kube::Client, Error> {
        Ok(self.cluster()?.client.kube(self.permits()))
    }

    /// As [`Self::client`], in protobuf, for one built-in kind. An empty `namespace` lists and watches all.
    #[cfg(feature = "protobuf")]
    pub fn protobuf_api<K: crate::protobuf::Kind>(
        &self,
        namespace: &str,
    ) -> Result<crate::protobuf::Api<K>, Error> {
        Ok(self.cluster()?.client.protobuf(namespace, self.permits()))
    }

    fn permits(&self) -> impl Fn() -> Result<Permit, Interruption> + Send + Sync + use<> {
        let gate = self.environment.gate.clone();
        move || match SyncContext::current() {
            Some(sync) => Ok(sync.permit().clone()),
            None => Ok(Permit::new(
                gate.term().ok_or(Interruption::NotLeader)?,
                task::after(std::time::Duration::MAX),
            )),
        }
    }

    /// Gardener's DNS owner check, for [`Watchdogs`](davit_core::watchdog::Watchdogs). It asks the
    /// options' name server.
    pub fn owner_check(&self) -> Result<OwnerCheck, Error> {
        Ok(OwnerCheck::new(
            self.cluster()?.client.clone(),
            self.options().watchdog_name_server,
        ))
    }

    /// The informer of `target`, shared with guests that watch the same. Readiness waits for it.
    pub fn informer(&self, target: Target) -> Result<Arc<Informer>, Error> {
        let informer = self.cluster()?.informers.informer(target);
        let mut informers = self.informers.lock();
        informers
            .retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(&informer));
        informers.push(Arc::downgrade(&informer));
        Ok(informer)
    }

    /// [`Self::informer`], as a cache to watch and to read in a sync.
    pub fn cache(&self, target: Target) -> Result<Cache, Error> {
        self.informer(target).map(Cache::from)
    }

    /// A controller of `syncer` with the host's recorder, deadlines and metrics, further set up by
    /// `configure`.
    pub fn controller(
        &self,
        name: &str,
        syncer: impl Syncer + 'static,
        configure: impl FnOnce(ControllerSpec) -> ControllerSpec,
    ) -> Result<Controller, ControllerError> {
        // Each controller is its own event source, so each has its own rate limit.
        let recorder = self.environment.cluster.as_ref().map_or_else(
            || self.recorder().clone(),
            |cluster| cluster.events.recorder(name),
        );
        self.environment.controller(
            None,
            name,
            configure(self.environment.spec(syncer).recorder(recorder)),
        )
    }

    /// [Prepares](startup::prepare) `controllers`, and runs them until the stop. If the start
    /// function calls this before its first await, the host joins the leader election only once
    /// their caches have synced.
    pub async fn run_controllers(&self, controllers: Vec<Controller>) -> Result<(), BoxError> {
        let warming_up = self.environment.warming_up.token();
        match startup::prepare(
            controllers,
            &[],
            self.options().cache_sync_timeout,
            &self.run,
        )
        .await
        {
            Ok(runner) => {
                drop(warming_up);
                Ok(runner.run(self.run.clone()).await?)
            }
            Err(PrepareError::Stopped) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::{apps::v1::Deployment, core::v1::Node};

    use super::*;

    #[test]
    fn a_target_has_its_types_group_and_scope() {
        assert_eq!(
            target::<Deployment>().resource,
            ResourceType::namespaced("apps/v1", "Deployment", "deployments")
        );
        assert_eq!(
            target::<Node>().resource,
            ResourceType::cluster_scoped("v1", "Node", "nodes")
        );
    }
}
