//! Runs a [`Replica`]: makes its calls, feeds it the watches, and keeps the gates in step with it.

use std::{collections::BTreeMap, pin::pin, sync::Arc, time::Duration};

use davit_core::{
    clock::time_asleep,
    gate::{Gate, Term},
    guest::imports::ApiError,
    metrics::Metrics,
};
use futures::{StreamExt, future::OptionFuture, stream::FuturesUnordered};
use prometheus::IntGauge;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout},
};

use super::{
    calls::{Answer, LeaseName, Operation, Timings},
    check_options,
    fleet::Fleet,
    leases::{self, Leases},
    replica::{Local, Replica},
    replica_lease_prefix,
    watch::LeaseWatch,
};
use crate::{Client, ElectionError, ElectionOptions, Informers, deadline::within};

const LONGEST_LEAVE: Duration = Duration::from_secs(5);

/// One replica. It needs `get`, `list`, `watch`, `create`, `update` and `delete` on Leases.
pub struct Coordinator {
    options: ElectionOptions,
    leases: Arc<Leases>,
    informers: Informers,
    fleet: Arc<Fleet>,
    /// Open while this replica is the leader.
    leadership: Gate,
    /// Open while this replica may write. The terms of its shards lie within this gate's.
    own: Gate,
    had_term: bool,
    failure: watch::Sender<Option<String>>,
    /// The latest error of each sort of call that is failing.
    failures: BTreeMap<&'static str, String>,
    is_leader: IntGauge,
    replicas: IntGauge,
}

impl Coordinator {
    /// Give it a `client` of its own, so that renewals never queue behind other calls.
    pub fn new(
        client: Client,
        options: ElectionOptions,
        fleet: Arc<Fleet>,
        leadership: Gate,
        metrics: &Metrics,
    ) -> Result<Self, ElectionError> {
        check_options(&options)?;
        let replicas = metrics.int_gauges(
            "davit_replicas",
            "Replicas that share the work, as this one knows them.",
            &[],
        );
        Ok(Self {
            // A separate registry keeps these informers out of the controllers' cache metrics.
            informers: Informers::new(client.clone(), &Metrics::default()),
            leases: Arc::new(Leases::new(client, options.clone())),
            is_leader: crate::election::leader_gauge(metrics, &options),
            replicas: replicas.with_label_values(&[""; 0]),
            options,
            fleet,
            leadership,
            own: Gate::closed(),
            had_term: false,
            failure: Default::default(),
            failures: BTreeMap::new(),
        })
    }

    /// Why its calls for the Leases are failing, while they are.
    pub fn failure(&self) -> watch::Receiver<Option<String>> {
        self.failure.subscribe()
    }

    /// Takes part until `until` completes, and then leaves, which takes 5 s at most. It also stays
    /// out while `stall` holds a cause.
    pub async fn run(
        mut self,
        until: impl Future<Output = ()> + Send,
        mut stall: watch::Receiver<Option<String>>,
    ) {
        let mut until = pin!(until);
        loop {
            let is_stopping = self.take_part(async {
                tokio::select! {
                    biased;
                    () = &mut until => true,
                    true = async { stall.wait_for(Option::is_some).await.is_ok() } => false,
                }
            });
            if is_stopping.await {
                return;
            }
            tracing::warn!("left the replicas until work can run again");
            tokio::select! {
                biased;
                () = &mut until => return,
                true = async { stall.wait_for(Option::is_none).await.is_ok() } => {}
            }
        }
    }

    async fn take_part<T>(&mut self, until: impl Future<Output = T>) -> T {
        let (timings, unique) = (
            Timings::of(&self.options),
            uuid::Uuid::new_v4().simple().to_string(),
        );
        let mut replica = Replica::new(timings, &self.options.identity, &unique[..16], now());
        let mut connections = Connections {
            table: LeaseWatch::start(
                &self.informers,
                self.leases.table_target(),
                &self.fleet.changed,
            ),
            replicas: None,
            calls: FuturesUnordered::new(),
        };
        let ended = tokio::select! {
            biased;
            ended = until => ended,
            () = self.follow(&mut replica, &mut connections) => unreachable!("a replica leaves only when it is told to"),
        };
        replica.leave();
        let patience = self.options.renew_deadline.min(LONGEST_LEAVE);
        if timeout(patience, self.follow(&mut replica, &mut connections))
            .await
            .is_err()
        {
            tracing::warn!(
                "cannot release this replica's Lease; the others wait until it runs out"
            );
        }
        ended
    }

    /// Returns when the replica has left. Dropping the future loses nothing.
    async fn follow(&mut self, replica: &mut Replica, connections: &mut Connections) {
        loop {
            self.read_watches(replica, connections);
            let duties = replica.duties(now());
            let term = self.set_gates(
                duties.as_ref().and_then(|duties| duties.term_end),
                duties.as_ref().is_some_and(|duties| duties.leads),
            );
            let local = self.fleet.apply(duties.as_ref(), term.as_ref());
            self.publish(replica, &local);
            for (lease, operation) in replica.calls(&local, now()) {
                // Short enough that one call that hangs leaves time for another within the term.
                let (leases, limit) = (self.leases.clone(), self.options.renew_deadline / 3);
                let sort = sort_of(&lease, &operation);
                connections.calls.push(Box::pin(async move {
                    let result = within(limit, leases.call(&lease, operation)).await;
                    (lease, sort, result)
                }));
            }
            if replica.has_left() {
                return;
            }
            let wake = replica
                .wake()
                .and_then(|wake| wake.checked_sub(time_asleep()));
            tokio::select! {
                biased;
                Some((lease, sort, result)) = connections.calls.next() => {
                    let failure = result.as_ref().err().map(|error| self.describe(&lease, error));
                    self.set_failure(sort, failure);
                    replica.answered(&lease, result.unwrap_or(Answer::Failed), now());
                }
                () = self.fleet.changed.notified() => {}
                Some(()) = OptionFuture::from(term.as_ref().map(Term::ended)) => {}
                Some(()) = OptionFuture::from(wake.map(sleep_until)) => {}
            }
        }
    }

    fn read_watches(&mut self, replica: &mut Replica, connections: &mut Connections) {
        for (_, object) in connections.table.take_changes() {
            let version =
                object.map(|object| leases::version_of(object.uid(), object.resource_version()));
            replica.table_changed(version.as_deref());
        }
        if !replica.observes(now()) {
            connections.replicas = None;
        } else {
            let start = || {
                LeaseWatch::start(
                    &self.informers,
                    self.leases.replicas_target(),
                    &self.fleet.changed,
                )
            };
            let prefix = replica_lease_prefix(&self.options.name);
            for (name, object) in connections
                .replicas
                .get_or_insert_with(start)
                .take_changes()
            {
                if let Some(name) = name.strip_prefix(&prefix) {
                    let lease = object.and_then(|object| object.decode().ok());
                    let stored =
                        lease.map(|lease| leases::decode(&LeaseName::Replica(name.into()), &lease));
                    replica.observed(name, stored.as_ref(), now());
                }
            }
        }
        let mut watches = connections.replicas.iter().chain([&connections.table]);
        let problem = watches.find_map(LeaseWatch::problem);
        self.set_failure("watch", problem.map(|problem| problem.to_string()));
    }

    /// Returns the replica's term.
    fn set_gates(&mut self, term_end: Option<Instant>, leads: bool) -> Option<Term> {
        let term_end = term_end.and_then(|end| end.checked_sub(time_asleep()));
        let set = |gate: &Gate, end: Option<Instant>| match end {
            Some(end) => Some(
                gate.term()
                    .filter(|term| term.extend(end))
                    .unwrap_or_else(|| gate.open(end)),
            ),
            None => {
                gate.close();
                None
            }
        };
        let leads = set(&self.leadership, term_end.filter(|_| leads)).is_some();
        if self.is_leader.get() != i64::from(leads) {
            self.is_leader.set(leads.into());
            tracing::info!(
                identity = self.options.identity,
                "{}",
                if leads {
                    "became leader"
                } else {
                    "stopped leading"
                }
            );
        }
        let term = set(&self.own, term_end);
        if std::mem::replace(&mut self.had_term, term.is_some()) != term.is_some() {
            match term {
                Some(_) => tracing::info!("this replica may hold shards"),
                None => tracing::info!("this replica's term has ended, so it holds no shards"),
            }
        }
        term
    }

    fn publish(&self, replica: &Replica, local: &Local) {
        let view = &mut *self.fleet.view.lock();
        view.table = replica.table().cloned();
        view.has_joined |= !local.is_starting
            && replica
                .duties(now())
                .is_some_and(|duties| duties.member.offer == local.offer);
        self.replicas.set(
            view.table
                .as_ref()
                .map_or(0, |table| table.members.len() as i64),
        );
        if view.other_leader.as_deref() != replica.other_holder() {
            view.other_leader = replica.other_holder().map(Into::into);
            if let Some(leader) = &view.other_leader {
                tracing::info!(lease = self.options.name, leader, "standing by");
            }
        }
    }

    fn describe(&self, lease: &LeaseName, error: &ApiError) -> String {
        let remedy = match error.code {
            403 => {
                "; --sharding needs get, list, watch, create, update and delete on leases.coordination.k8s.io"
            }
            404 => "; check that its namespace exists",
            _ => "",
        };
        let (namespace, name) = (&self.options.namespace, self.leases.name_of(lease));
        format!("a call for the lease {namespace}/{name} fails: {error}{remedy}")
    }

    fn set_failure(&mut self, sort: &'static str, failure: Option<String>) {
        match failure {
            Some(failure) => {
                if self.failures.insert(sort, failure.clone()).is_none() && sort != "watch" {
                    tracing::warn!("{failure}");
                }
            }
            None => drop(self.failures.remove(sort)),
        }
        self.failure
            .send_replace(self.failures.values().next().cloned());
    }
}

impl Drop for Coordinator {
    fn drop(&mut self) {
        self.set_gates(None, false);
    }
}

/// A successful read must not clear the error of a write that is denied in every round.
fn sort_of(lease: &LeaseName, operation: &Operation) -> &'static str {
    match (lease, operation) {
        (_, Operation::Read) => "read",
        (_, Operation::Delete(_)) => "delete",
        (LeaseName::Replica(_), _) => "renewal",
        (LeaseName::Election | LeaseName::Table, _) => "write",
    }
}

/// The machine may sleep, and the other replicas do not.
fn now() -> Instant {
    Instant::now() + time_asleep()
}

type PendingCall =
    futures::future::BoxFuture<'static, (LeaseName, &'static str, Result<Answer, ApiError>)>;

struct Connections {
    table: LeaseWatch,
    replicas: Option<LeaseWatch>,
    calls: FuturesUnordered<PendingCall>,
}
