//! Keeps the certificate, the webhook configurations and the CRDs current.
//!
//! Each pass reads what is stored, and writes what differs on the condition that it has not
//! changed since. The leader decides what is registered.

pub(crate) mod configurations;
pub(crate) mod crd_plan;
pub(crate) mod crds;
mod missing;
pub(crate) mod object;
mod replicas;
pub(crate) mod unregister;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use davit_core::{guest::imports::ApiError, supervisor::RunContext};
use futures::future::OptionFuture;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use self::{
    crds::{CrdContext, CrdMemory},
    missing::MissingWebhooks,
    object::Object,
    replicas::Replicas,
};
use super::{
    certificates::Certificates,
    options::{Address, Endpoint},
    own_objects::HostId,
    routes::{Registration, RouteState},
    set::Versions,
};
use crate::{components::store::config_map::RecordMap, environment::Environment};

const INTERVAL: Duration = Duration::from_secs(5);
/// After a write or a conflict, and while a certificate waits.
const SHORT_INTERVAL: Duration = Duration::from_millis(500);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Registrar {
    environment: Arc<Environment>,
    host: HostId,
    /// Set if this host registers webhooks.
    address: Option<Address>,
    certificates: Option<Certificates>,
    replicas: Option<Replicas>,
    crds: CrdMemory,
    missing: [MissingWebhooks; 2],
    /// Reported a pass late, so that the API server has loaded the new schema by then.
    changed_schemas: BTreeSet<String>,
    logged: BTreeSet<String>,
}

/// What one pass goes by, and what it finds.
struct Pass<'a> {
    host: &'a HostId,
    is_sharded: bool,
    unlisted_prefixes: Vec<String>,
    leads: bool,
    states: &'a BTreeMap<String, Arc<RouteState>>,
    reports: BTreeMap<String, Registration>,
    /// Components with a webhook that the API server did not know when the pass began.
    incomplete: BTreeSet<String>,
    changed_schemas: BTreeSet<String>,
    /// Every problem, also those that concern no component.
    problems: BTreeSet<String>,
    /// The `clientConfig` of each registration, as it was read.
    client_configs: Vec<Value>,
    /// Whether every registration could be read and updated.
    has_reached_all: bool,
    /// Whether the cluster holds anything of this host's.
    is_in_use: bool,
    has_written: bool,
}

impl Pass<'_> {
    fn is_unlisted(&self, component: &str) -> bool {
        !self.states.contains_key(component)
            && self
                .unlisted_prefixes
                .iter()
                .any(|prefix| component.starts_with(prefix))
    }

    fn report(&mut self, component: &str) -> &mut Registration {
        self.reports.entry(component.into()).or_default()
    }

    fn fail(&mut self, component: &str, problem: String) {
        self.problems.insert(problem.clone());
        self.report(component).problems.push(problem);
    }

    /// A conflict only means that another pass is needed soon.
    fn note_error<'c>(
        &mut self,
        components: impl IntoIterator<Item = &'c str>,
        object: &Object,
        error: &ApiError,
    ) {
        let (problem, is_conflict) = (
            format!("cannot update {object}: {error}"),
            error.code == 409,
        );
        self.has_written |= is_conflict;
        self.is_in_use = true;
        self.problems
            .extend((!is_conflict).then(|| problem.clone()));
        for component in components {
            self.incomplete.insert(component.into());
            if !is_conflict {
                self.fail(component, problem.clone());
            }
        }
    }
}

impl Registrar {
    /// `port` is that of the webhook server.
    pub(super) fn new(
        environment: Arc<Environment>,
        certificates: Option<Certificates>,
        port: Option<u16>,
    ) -> Self {
        let (options, namespace) = (&environment.options, &environment.namespace);
        let endpoint = options
            .webhooks
            .as_ref()
            .and_then(|webhooks| webhooks.endpoint.clone());
        let address = endpoint.zip(port).map(|(endpoint, port)| Address {
            endpoint,
            namespace: namespace.clone(),
            port,
        });
        let has_replicas = address
            .as_ref()
            .is_some_and(|address| address.endpoint != Endpoint::Local);
        let replicas = options
            .election
            .as_ref()
            .filter(|_| has_replicas)
            .and_then(|election| {
                let map = RecordMap::new(
                    environment.host_client("webhooks").ok()?,
                    namespace,
                    &election.id,
                );
                Some(Replicas::new(map, &environment.identity))
            });
        Self {
            host: HostId::of(options, namespace),
            address,
            certificates,
            replicas,
            crds: CrdMemory::default(),
            missing: Default::default(),
            changed_schemas: BTreeSet::new(),
            logged: BTreeSet::new(),
            environment,
        }
    }

    pub(super) async fn run(mut self, cx: RunContext) {
        let (mut changes, gate) = (
            self.environment.routes.subscribe(),
            self.environment.gate.clone(),
        );
        let passes = async {
            loop {
                let leads = gate.term().is_some();
                let pause = self.pass(leads).await;
                tokio::select! {
                    _ = changes.changed() => {}
                    _ = gate.opened(), if !leads => {}
                    Some(()) = OptionFuture::from(pause.map(sleep)) => {}
                }
            }
        };
        tokio::select! {
            biased;
            () = cx.stopping() => {}
            () = passes => {}
        }
        if let Some(replicas) = self.replicas {
            let _ = timeout(Duration::from_secs(1), replicas.leave()).await;
        }
    }

    /// Returns the time until the next pass, or `None` if only a change calls for one.
    async fn pass(&mut self, leads: bool) -> Option<Duration> {
        // First, since a namespace counts as listed only once its routes are there.
        let unlisted_prefixes = self.environment.routes.unlisted_prefixes();
        let routes = self.environment.routes.all();
        let states: BTreeMap<_, _> = routes
            .iter()
            .map(|(name, route)| (name.clone(), route.state()))
            .collect();
        let registers = self.address.is_some();
        let has_crds = states
            .values()
            .any(|state| !crds::crds_of(state, registers).is_empty());
        if self.certificates.is_none() && !has_crds {
            return None;
        }
        let own = states
            .values()
            .flat_map(|state| state.revisions.converted_versions())
            .collect();
        let converted_everywhere = self.converted_everywhere(own).await;
        let mut pass = Pass {
            host: &self.host,
            leads,
            unlisted_prefixes,
            is_sharded: self.environment.fleet.is_some(),
            states: &states,
            reports: BTreeMap::new(),
            incomplete: BTreeSet::new(),
            changed_schemas: BTreeSet::new(),
            problems: BTreeSet::new(),
            client_configs: Vec::new(),
            has_reached_all: true,
            is_in_use: self
                .address
                .as_ref()
                .is_none_or(|address| address.endpoint != Endpoint::Local),
            has_written: false,
        };

        let refreshed =
            OptionFuture::from(self.certificates.as_mut().map(Certificates::refresh)).await;
        for problem in refreshed
            .and_then(Result::err)
            .into_iter()
            .chain(converted_everywhere.clone().err())
        {
            pass.problems.insert(problem.clone());
            let concerned = states
                .iter()
                .filter(|(_, state)| state.revisions.all().any(|webhooks| !webhooks.is_empty()));
            concerned.for_each(|(component, _)| pass.fail(component, problem.clone()));
        }
        let trust = self.certificates.as_ref().and_then(Certificates::trust);
        let server = self.address.as_ref().zip(trust.as_ref());
        let lacks_certificate = registers && server.is_none();
        if (registers || has_crds)
            && !lacks_certificate
            && let Ok(client) = self.environment.host_client("registering webhooks")
        {
            if let Some((address, trust)) = server {
                for (type_, missing) in configurations::TYPES.into_iter().zip(&mut self.missing) {
                    if let Some(registered) = pass.register(&client, type_, address, trust).await {
                        let overdue = missing.overdue(&registered, Instant::now());
                        pass.problems.extend(overdue.iter().map(|path| format!("{path} is registered, but this replica does not run that webhook, so its requests fail")));
                        self.environment.routes.set_overdue(type_, overdue);
                    }
                }
            }
            let converted_everywhere = &converted_everywhere.unwrap_or_default();
            pass.update_crds(&mut CrdContext {
                client: &client,
                server,
                converted_everywhere,
                memory: &mut self.crds,
            })
            .await;
        }
        let is_rotating = self.certificates.as_mut().is_some_and(|certificates| {
            certificates.advance(pass.has_reached_all.then_some(&pass.client_configs))
        });

        let changed_schemas = std::mem::replace(
            &mut self.changed_schemas,
            std::mem::take(&mut pass.changed_schemas),
        );
        for (name, route) in &routes {
            let mut report = pass.reports.remove(name).unwrap_or_default();
            report.is_complete = states[name].revisions.serving.is_some()
                && !lacks_certificate
                && !pass.incomplete.contains(name);
            if report.is_complete {
                route.release_replaced(&states[name]);
            }
            route.registration.send_if_modified(|earlier| {
                report.crd_changes =
                    earlier.crd_changes + u64::from(changed_schemas.contains(name));
                std::mem::replace(earlier, report) != *earlier
            });
        }
        for problem in pass.problems.difference(&self.logged) {
            tracing::warn!("{problem}");
        }
        self.logged = pass.problems;
        let is_pending = pass.has_written || (is_rotating && pass.has_reached_all);
        // A standby waits for the leader's registration, even on a local cluster.
        (pass.is_in_use || !pass.incomplete.is_empty() || is_pending).then_some(if is_pending {
            SHORT_INTERVAL
        } else {
            INTERVAL
        })
    }

    async fn converted_everywhere(&mut self, own: Versions) -> Result<Versions, String> {
        let Some(replicas) = &mut self.replicas else {
            return Ok(own);
        };
        let failed = |cause: &dyn std::fmt::Display| {
            format!("cannot tell the other replicas what this one converts: {cause}")
        };
        let answer = timeout(CALL_TIMEOUT, replicas.converted_everywhere(own)).await;
        answer
            .map_err(|late| failed(&late))?
            .map_err(|error| failed(&error))
    }
}
