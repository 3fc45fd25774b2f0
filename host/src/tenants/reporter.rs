//! Writes the statuses and events of Components, acts on their annotations, and removes the records
//! of those that are gone.
//!
//! One replica speaks for a Component: the owner of its shard 0, or else the leader. Every write is
//! conditional on the version that it follows from.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use davit_cluster::{Client, resource_path, sharding::View};
use davit_core::{
    cache::Target,
    task::{self, Task},
    text::truncate,
};
use http::Method;
use serde_json::{Value, json};
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, sleep},
};

use super::{
    Admitted, Listing, reference, resource,
    secrets::TenantSecrets,
    status::{APPROVE, Facts, ROLL_BACK, Request, Status},
};
use crate::{
    components::{Services, decisions::Outcome},
    config::component_name,
    overrule::Decision,
    status::{ComponentState, Phase, StatusRegistry},
};

/// Failing keys, informers' problems and leadership change without a signal.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// Between writes that only change a count, attempts that failed, and looks at an approval that waits.
const SLOW_INTERVAL: Duration = Duration::from_secs(3);
/// A deleted Component's last save has ended by then.
const SWEEP_DELAY: Duration = Duration::from_secs(5);
const SWEEP_RETRY: Duration = Duration::from_secs(30);
/// For each namespace, since a tenant's webhook can make its own writes slow.
const CONCURRENT_WRITES: usize = 4;
const MAX_DIGEST_BYTES: usize = 100;

struct Reporter {
    services: Arc<Services>,
    registry: Arc<StatusRegistry>,
    client: Client,
    namespaces: HashMap<String, NamespaceWork>,
}

struct NamespaceWork {
    /// By UID.
    components: HashMap<String, ComponentWork>,
    writes: Arc<Semaphore>,
    /// Whether this replica led when the last sweep was started.
    swept_as_leader: Option<bool>,
    sweep_is_due: bool,
    sweep: Option<Task>,
}

#[derive(Default)]
struct ComponentWork {
    /// The version that the latest attempt began from, and when.
    attempt: Option<(String, Instant, Task)>,
    /// What this process has carried out. The status may not show it yet.
    requests: Arc<parking_lot::Mutex<BTreeMap<String, Request>>>,
    secrets: Option<TenantSecrets>,
}

pub(super) async fn run(
    services: Arc<Services>,
    registry: Arc<StatusRegistry>,
    mut listings: watch::Receiver<Arc<Listing>>,
) {
    let client = match services.environment.new_client("`tenants`") {
        Ok(client) => client,
        Err(error) => return tracing::error!(%error, "no status of a Component is written"),
    };
    let mut changes = services.changes.subscribe();
    let mut reporter = Reporter {
        services,
        registry,
        client,
        namespaces: HashMap::new(),
    };
    loop {
        let listing = listings.borrow_and_update().clone();
        changes.mark_unchanged();
        reporter.pass(&listing);
        drop(listing);
        sleep(SHORTEST_INTERVAL).await;
        tokio::select! {
            Ok(()) = listings.changed() => {}
            _ = changes.changed() => {}
            () = sleep(POLL_INTERVAL) => {}
        }
    }
}

impl Reporter {
    fn pass(&mut self, listing: &Listing) {
        let environment = self.services.environment.clone();
        let (leads, view) = (
            environment.gate.term().is_some(),
            environment.fleet.as_ref().map(|fleet| fleet.view()),
        );
        let failing_keys = self.registry.failing_keys();
        let mut earlier = std::mem::take(&mut self.namespaces);
        for (namespace, components) in listing {
            let mut work = earlier.remove(namespace).unwrap_or_else(|| NamespaceWork {
                components: HashMap::new(),
                writes: Arc::new(Semaphore::new(CONCURRENT_WRITES)),
                swept_as_leader: None,
                sweep_is_due: false,
                sweep: None,
            });
            let mut known = std::mem::take(&mut work.components);
            for component in components {
                let mut own = known.remove(component.object.uid()).unwrap_or_default();
                let name = component_name(namespace, component.object.key().name());
                let state = component
                    .config
                    .as_ref()
                    .and_then(|_| self.registry.get(&name));
                let tenancy = component
                    .config
                    .as_ref()
                    .and_then(|config| config.tenancy.as_ref());
                own.secrets = tenancy.map(|tenancy| {
                    own.secrets
                        .take()
                        .filter(|secrets| secrets.is_for(tenancy))
                        .unwrap_or_else(|| TenantSecrets::new(tenancy, &environment))
                });
                let role = Role::of(&name, state.as_deref(), leads, view.as_ref());
                if let Some(update) = self.update(
                    component,
                    state,
                    role,
                    failing_keys.get(&name).copied().unwrap_or(0),
                    &own,
                ) {
                    let version = component.object.resource_version().into();
                    own.attempt = Some((
                        version,
                        Instant::now(),
                        task::spawn(update.run(work.writes.clone())),
                    ));
                }
                work.components.insert(component.object.uid().into(), own);
            }
            work.sweep_is_due |=
                !known.is_empty() || work.swept_as_leader.is_none_or(|led| leads && !led);
            if work.sweep.as_ref().is_none_or(|sweep| sweep.is_finished())
                && std::mem::take(&mut work.sweep_is_due)
            {
                work.swept_as_leader = Some(leads);
                work.sweep = Some(task::spawn(sweep(
                    self.services.clone(),
                    self.client.clone(),
                    namespace.clone(),
                )));
            }
            self.namespaces.insert(namespace.clone(), work);
        }
    }

    fn update(
        &self,
        component: &Arc<Admitted>,
        state: Option<Arc<ComponentState>>,
        role: Role,
        failing_keys: usize,
        work: &ComponentWork,
    ) -> Option<Update> {
        let mut is_recent = false;
        if let Some((version, began, task)) = &work.attempt {
            is_recent = began.elapsed() < SLOW_INTERVAL;
            if !task.is_finished() || (is_recent && version == component.object.resource_version())
            {
                return None;
            }
        }
        let stored: Status =
            serde_json::from_value(component.resource.status.clone()).unwrap_or_default();
        let (mut next, mut has_requests) = (stored.clone(), false);
        let identity = &self.services.environment.identity;
        match role {
            Role::Silent => return None,
            Role::Counts => {
                next.failing_keys_by_replica
                    .insert(identity.clone(), failing_keys);
                next.failing_keys_by_replica.retain(|_, count| *count > 0);
            }
            Role::Speaks { owners } => {
                let summary = component
                    .config
                    .as_ref()
                    .zip(state.as_ref())
                    .map(|(config, state)| (config, state.summary(config)));
                // This replica is about to begin syncing, which is nothing to report.
                let is_taking_over = summary.as_ref().is_some_and(|(config, summary)| {
                    summary.phase == Phase::Standby && !config.paused && summary.error.is_none()
                });
                if is_taking_over || (summary.is_none() && component.config.is_some()) {
                    return None;
                }
                next = stored.next(&Facts {
                    generation: component.object.generation().unwrap_or_default(),
                    refusal: component.refusal.as_deref(),
                    missing_secret: work.secrets.as_ref().and_then(TenantSecrets::problem),
                    running: summary.as_ref().map(|(config, summary)| (*config, summary)),
                    now: &jiff::Timestamp::now().strftime("%FT%TZ").to_string(),
                });
                next.failing_keys_by_replica
                    .retain(|replica, _| replica != identity && owners.contains(replica));
                next.failing_keys = next
                    .failing_keys_by_replica
                    .values()
                    .fold(failing_keys, |sum, count| sum.saturating_add(*count));
                has_requests = follow_annotations(component, &mut next, &mut work.requests.lock())
                    && state.is_some();
            }
        }
        let is_due =
            next.differs_beyond_counts(&stored) || (!is_recent && (has_requests || next != stored));
        is_due.then(|| Update {
            services: self.services.clone(),
            client: self.client.clone(),
            component: component.clone(),
            state: state.filter(|_| has_requests),
            requests: work.requests.clone(),
            stored,
            next,
        })
    }
}

/// Makes the requests of `status` those of the annotations. Returns whether any is not done.
fn follow_annotations(
    component: &Admitted,
    status: &mut Status,
    carried_out: &mut BTreeMap<String, Request>,
) -> bool {
    let mut earlier = std::mem::take(&mut status.requests);
    for annotation in [APPROVE, ROLL_BACK] {
        let digest = component
            .resource
            .metadata
            .annotations
            .get(annotation)
            .map(|digest| truncate(digest.trim(), MAX_DIGEST_BYTES));
        carried_out.retain(|known, request| {
            known != annotation || Some(request.digest.as_str()) == digest
        });
        if let Some(digest) = digest.filter(|digest| !digest.is_empty()) {
            let known = carried_out
                .get(annotation)
                .cloned()
                .or(earlier.remove(annotation));
            let request = known.filter(|request| request.digest == digest);
            status.requests.insert(
                annotation.into(),
                request.unwrap_or(Request {
                    digest: digest.into(),
                    ..Request::default()
                }),
            );
        }
    }
    status.requests.values().any(|request| !request.done)
}

enum Role {
    /// It writes the status. These replicas own the component's shards.
    Speaks {
        owners: HashSet<String>,
    },
    /// It owns other shards than the first, and adds its count of failing keys.
    Counts,
    Silent,
}

impl Role {
    fn of(name: &str, state: Option<&ComponentState>, leads: bool, view: Option<&View>) -> Self {
        let members = view
            .and_then(|view| view.table.as_ref())
            .into_iter()
            .flat_map(|table| &table.members);
        let owners = members.filter(|member| member.owns.contains_key(name));
        let owners: HashSet<_> = owners.map(|member| member.identity.clone()).collect();
        match state.and_then(|state| state.placement.as_ref()) {
            Some(placement) if placement.owns_first() => Self::Speaks { owners },
            Some(placement) if !placement.shards.held().is_empty() => Self::Counts,
            _ if leads && owners.is_empty() => Self::Speaks { owners },
            _ => Self::Silent,
        }
    }
}

struct Update {
    services: Arc<Services>,
    client: Client,
    component: Arc<Admitted>,
    /// Set if there are requests to carry out.
    state: Option<Arc<ComponentState>>,
    requests: Arc<parking_lot::Mutex<BTreeMap<String, Request>>>,
    stored: Status,
    next: Status,
}

impl Update {
    async fn run(mut self, writes: Arc<Semaphore>) {
        let _turn = writes.acquire().await;
        self.carry_out_requests().await;
        if self.next == self.stored {
            return;
        }
        let (subject, version) = (
            reference(&self.component.object),
            self.component.object.resource_version(),
        );
        let metadata = json!({"namespace": subject.namespace, "name": subject.name, "uid": subject.uid, "resourceVersion": version});
        let object = json!({"apiVersion": subject.api_version, "kind": subject.kind, "metadata": metadata, "status": self.next});
        let path = resource_path(&resource(), &subject.namespace, &subject.name, "status");
        let component = component_name(&subject.namespace, &subject.name);
        match self
            .client
            .json::<Value>(Method::PUT, &path, Some(&object))
            .await
        {
            Ok(_) => {
                let Some(cluster) = &self.services.environment.cluster else {
                    return;
                };
                let recorder = cluster.events.recorder("davit");
                for event in self.next.events_since(&self.stored) {
                    recorder.record(event.about(subject.clone()));
                }
            }
            // The watch brings the newer state.
            Err(error) if error.code == 409 || error.is_not_found() => {}
            Err(error) => {
                tracing::warn!(component, %error, "the status of the Component was not written")
            }
        }
    }

    async fn carry_out_requests(&mut self) {
        let Some((config, state)) = self.component.config.as_ref().zip(self.state.as_ref()) else {
            return;
        };
        for (annotation, request) in self
            .next
            .requests
            .iter_mut()
            .filter(|(_, request)| !request.done)
        {
            let decision = if annotation == APPROVE {
                Decision::Approve(request.digest.clone())
            } else {
                Decision::RollBack
            };
            (request.done, request.message) = match self
                .services
                .decide(config, state, &decision, &request.digest)
                .await
            {
                Outcome::Done(message) => (true, message),
                Outcome::Waits(message) => (false, message),
            };
            if request.done {
                tracing::info!(component = config.name, annotation, "{}", request.message);
                self.requests
                    .lock()
                    .insert(annotation.clone(), request.clone());
            }
        }
    }
}

async fn sweep(services: Arc<Services>, client: Client, namespace: String) {
    let mut target = Target::new(resource()).in_namespace(&namespace);
    target.metadata_only = true;
    sleep(SWEEP_DELAY).await;
    loop {
        let existing = async {
            Ok(client
                .list_live(&target)
                .await?
                .iter()
                .map(|object| object.uid().to_owned())
                .collect())
        };
        match services.sweep(&namespace, existing).await {
            Ok(()) => return,
            Err(error) => {
                tracing::warn!(namespace, %error, "the records of deleted Components were not removed yet")
            }
        }
        sleep(SWEEP_RETRY).await;
    }
}
