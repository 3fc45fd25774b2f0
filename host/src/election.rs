//! Adds leader election or sharding to a host.

use std::sync::Arc;

use davit_cluster::{
    ElectionOptions, Elector,
    sharding::{self, Coordinator, Fleet},
};
use davit_core::supervisor::{RunContext, Stage};
use futures::{FutureExt, future::BoxFuture};

use crate::{
    Election, Error, Manager, ManagerError, config::check_shards, environment::Environment,
};

const JOINED_CHECK: &str = "replica-joined";

fn election_options(election: &Election, own_namespace: &str, identity: &str) -> ElectionOptions {
    let mut options = ElectionOptions::new(
        &election.id,
        election.namespace.as_deref().unwrap_or(own_namespace),
        identity,
    );
    options.lease_duration = election.lease_duration;
    options.renew_deadline = election.renew_deadline;
    options.retry_period = election.retry_period;
    options
}

pub(crate) fn validate(election: &Election, identity: Option<&str>) -> Result<(), Error> {
    let options = election_options(election, "default", identity.unwrap_or("any"));
    if !election.sharding {
        return Ok(options.validate()?);
    }
    check_shards(election.shards)
        .map_err(|problem| Error::Options(problem.replace("`shards`", "--shards")))?;
    Ok(sharding::check_options(&options)?)
}

pub(crate) fn install(manager: &Manager, environment: &Environment) -> Result<(), Error> {
    let Some(election) = &environment.options.election else {
        return Ok(());
    };
    let options = election_options(election, &environment.namespace, &environment.identity);
    let client = {
        // A client does its I/O on the runtime in which it is made.
        let _control_thread = manager.control_runtime().enter();
        environment.new_client(if election.sharding {
            "sharding"
        } else {
            "leader election"
        })?
    };
    let (gate, metrics, stalls) = (
        environment.gate.clone(),
        &environment.metrics,
        manager.stalls(),
    );
    let take_part: Box<dyn FnOnce(RunContext) -> BoxFuture<'static, ()> + Send> =
        match &environment.fleet {
            Some(fleet) => {
                let coordinator = Coordinator::new(client, options, fleet.clone(), gate, metrics)?;
                environment
                    .election_failure
                    .get_or_init(|| coordinator.failure());
                add_readiness_check(manager, environment, fleet.clone())?;
                Box::new(|cx| async move { coordinator.run(cx.stopping(), stalls).await }.boxed())
            }
            None => {
                let elector =
                    Elector::new(client, options, gate, environment.recorder.clone(), metrics)?;
                environment
                    .election_failure
                    .get_or_init(|| elector.failure());
                Box::new(|cx| {
                    async move {
                        elector
                            .stepping_down_during(stalls)
                            .run(cx.stopping())
                            .await
                    }
                    .boxed()
                })
            }
        };
    let warming_up = environment.warming_up.clone();
    warming_up.close();
    let campaign = |cx: RunContext| async move {
        // A host that cannot sync yet must not keep the Lease from one that can.
        tokio::select! {
            biased;
            () = cx.stopping() => {}
            () = warming_up.wait() => take_part(cx.clone()).await,
        }
        Ok(())
    };
    let added = manager.add_on_control_thread("leader election", Stage::Lease, campaign);
    Ok(added.map_err(ManagerError::from)?)
}

/// A rolling update must not stop the old replicas before this one can take their shards.
fn add_readiness_check(
    manager: &Manager,
    environment: &Environment,
    fleet: Arc<Fleet>,
) -> Result<(), ManagerError> {
    manager.add_readiness_check(JOINED_CHECK, move || {
        let waiting = || "this host has not joined the replicas and filled its caches yet".into();
        fleet.view().has_joined.then_some(()).ok_or_else(waiting)
    })?;
    if environment.options.is_ready_with_webhooks() {
        manager.health().readiness.leave_out(JOINED_CHECK);
    }
    Ok(())
}
