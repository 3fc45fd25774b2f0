//! Leader election on a Lease, among candidates that may also be client-go's.
//!
//! [`campaign`] decides; the [`Elector`] makes its calls and keeps the write gate in step with it.

mod campaign;
pub(crate) mod lease;
mod options;
#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use davit_core::{
    Key, ResourceType,
    cache::{FieldSelector, Informer, Started, Store, Target},
    event::{Event, ObjectReference, Recorder},
    gate::{Gate, Term},
    guest::imports::ApiError,
    metrics::Metrics,
};
use http::Method;
use jiff::Timestamp;
pub use options::{ElectionError, ElectionOptions, default_identity};
use prometheus::{IntCounter, IntGauge};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use self::{
    campaign::{Action, ActionResult, Campaign},
    lease::Lease,
};
use crate::{Client, Informers, deadline::within};

const LONGEST_RELEASE: Duration = Duration::from_secs(5);
const RELEASE_ATTEMPTS: u32 = 5;
/// The least time between a standby's reads, however often the Lease changes.
const SHORTEST_STANDBY_ROUND: Duration = Duration::from_millis(50);

/// One candidate. It needs `get`, `create` and `update` on the Lease; with `list` and `watch` as
/// well, it takes over at once instead of at its next poll.
pub struct Elector {
    client: Client,
    options: ElectionOptions,
    gate: Gate,
    recorder: Arc<dyn Recorder>,
    /// The term that the gate was opened for, and the Lease behind that term.
    term: Option<(Term, ObjectReference)>,
    failure: tokio::sync::watch::Sender<Option<String>>,
    failure_was_a_write: bool,
    /// Why this process cannot work, while it cannot.
    stall: tokio::sync::watch::Receiver<Option<String>>,
    is_leader: IntGauge,
    slow_renewals: IntCounter,
}

impl Elector {
    /// A candidate that opens `gate` while it leads. Give it a `client` of its own, so that
    /// renewals never queue behind other calls.
    pub fn new(
        client: Client,
        options: ElectionOptions,
        gate: Gate,
        recorder: Arc<dyn Recorder>,
        metrics: &Metrics,
    ) -> Result<Self, ElectionError> {
        options.validate()?;
        let is_leader = leader_gauge(metrics, &options);
        let slow_renewals = metrics
            .counters(
                "leader_election_slowpath_total",
                "Renewals that had to read the Lease first.",
                &["name"],
            )
            .with_label_values(&[&options.name]);
        gate.close();
        Ok(Self {
            client,
            options,
            gate,
            recorder,
            term: None,
            failure: Default::default(),
            failure_was_a_write: false,
            stall: tokio::sync::watch::channel(None).1,
            is_leader,
            slow_renewals,
        })
    }

    /// Releases the Lease, and stays out of the election, while `stall` holds a cause.
    #[doc(hidden)]
    #[must_use]
    pub fn stepping_down_during(
        mut self,
        stall: tokio::sync::watch::Receiver<Option<String>>,
    ) -> Self {
        self.stall = stall;
        self
    }

    /// Why its calls for the Lease are failing, while they are.
    pub fn failure(&self) -> tokio::sync::watch::Receiver<Option<String>> {
        self.failure.subscribe()
    }

    /// Campaigns, leads, and after a loss campaigns again. When `until` completes it closes the
    /// gate and releases the Lease if that is still ours, which takes 5 s at most.
    ///
    /// Dropping the future closes the gate too, but leaves the Lease to run out.
    pub async fn run(mut self, until: impl Future<Output = ()> + Send) {
        let (mut until, mut stall) = (std::pin::pin!(until), self.stall.clone());
        loop {
            let mut campaign = Campaign::new(self.options.clone(), Instant::now());
            tokio::select! {
                biased;
                () = &mut until => return self.step_down(&campaign).await,
                true = async { stall.wait_for(Option::is_some).await.is_ok() } => {}
                () = self.follow(&mut campaign) => {}
            }
            self.step_down(&campaign).await;
            tracing::warn!(lease = %self.key(), "left the election until work can run again");
            tokio::select! {
                biased;
                () = &mut until => return,
                true = async { stall.wait_for(Option::is_none).await.is_ok() } => {}
            }
        }
    }

    async fn step_down(&mut self, campaign: &Campaign) {
        self.end_term();
        if campaign.may_hold() {
            let patience = self.options.renew_deadline.min(LONGEST_RELEASE);
            if let Err(error) = within(patience, self.release()).await {
                tracing::warn!(
                    lease = %self.key(),
                    %error,
                    "cannot release the lease; a successor waits until it runs out"
                );
            }
        }
    }

    async fn follow(&mut self, campaign: &mut Campaign) {
        let (mut outcome, mut watch, mut logged_holder) =
            (ActionResult::Waited, None, String::new());
        let mut asleep = davit_core::clock::time_asleep();
        loop {
            let action = campaign.step(outcome, Instant::now(), Timestamp::now());
            if std::mem::replace(&mut asleep, davit_core::clock::time_asleep()) != asleep {
                campaign.forget_term();
            }
            self.set_gate(campaign);
            match campaign.other_holder() {
                Some(other_holder) if other_holder != logged_holder => {
                    tracing::info!(lease = %self.key(), leader = other_holder, "standing by");
                    logged_holder = other_holder.into();
                    self.failure.send_replace(None);
                    watch.get_or_insert_with(|| LeaseWatch::start(&self.client, self.key()));
                }
                None if self.term.is_some() => (watch, logged_holder) = (None, String::new()),
                _ => {}
            }
            outcome = match self.term.clone() {
                Some((term, _)) => tokio::select! {
                    biased;
                    outcome = self.perform(action, None) => outcome,
                    () = term.ended() => ActionResult::Failed,
                },
                None => self.perform(action, watch.as_mut()).await,
            };
        }
    }

    async fn perform(&mut self, action: Action, watch: Option<&mut LeaseWatch>) -> ActionResult {
        let is_write = matches!(action, Action::Write(_));
        let result = match action {
            Action::Wait(until) => {
                match watch {
                    Some(watch) => drop(timeout(until - Instant::now(), watch.changed()).await),
                    None => sleep_until(until).await,
                }
                return ActionResult::Waited;
            }
            Action::Read => within(self.call_timeout(), self.read()).await.map(|lease| {
                if lease
                    .as_ref()
                    .is_some_and(|lease| lease.spec.holder() == self.options.identity)
                {
                    self.slow_renewals.inc();
                }
                ActionResult::Read(lease)
            }),
            Action::Write(lease) => within(self.call_timeout(), self.write(&lease))
                .await
                .map(ActionResult::Written),
        };
        match result {
            Ok(outcome) => {
                // A successful read does not clear the error of a write, which may be denied in
                // every round.
                if is_write || !self.failure_was_a_write {
                    self.failure.send_replace(None);
                }
                outcome
            }
            Err(error) if error.code == 409 => ActionResult::Conflict,
            Err(error) => {
                let remedy = match error.code {
                    403 => {
                        "; grant get, list, watch, create and update on leases.coordination.k8s.io"
                    }
                    404 => "; check that its namespace exists",
                    _ => "",
                };
                let failure = format!("a call for the lease {} fails: {error}{remedy}", self.key());
                if self.failure.send_replace(Some(failure.clone())).as_ref() != Some(&failure) {
                    tracing::warn!("{failure}");
                }
                self.failure_was_a_write = is_write;
                ActionResult::Failed
            }
        }
    }

    /// Short enough that one call that hangs leaves time for another within the term.
    fn call_timeout(&self) -> Duration {
        self.options.renew_deadline / 2
    }

    fn set_gate(&mut self, campaign: &Campaign) {
        let leading = campaign.leading();
        if let Some((term, _)) = &self.term {
            if leading.is_some_and(|(_, term_end)| term.extend(*term_end)) {
                return;
            }
            let cause = if term.is_current() {
                "another holds it"
            } else {
                "it was not renewed within the renew deadline"
            };
            tracing::warn!(lease = %self.key(), cause, "lost the lease");
            self.end_term();
        }
        let Some((lease, term_end)) = leading else {
            return;
        };
        self.is_leader.set(1);
        self.announce("became leader", lease.reference());
        self.term = Some((self.gate.open(*term_end), lease.reference()));
    }

    fn end_term(&mut self) {
        if let Some((_, lease)) = self.term.take() {
            self.gate.close();
            self.is_leader.set(0);
            self.announce("stopped leading", lease);
        }
    }

    fn announce(&self, news: &str, lease: ObjectReference) {
        let identity = &self.options.identity;
        tracing::info!(lease = %self.key(), identity, "{news}");
        self.recorder
            .record(Event::normal("LeaderElection", format!("{identity} {news}")).about(lease));
    }

    /// Reads first, since an abandoned renewal may have been applied, or a successor may lead.
    async fn release(&self) -> Result<(), ApiError> {
        let attempt = || async {
            match self.read().await? {
                Some(lease) if lease.spec.holder() == self.options.identity => self
                    .write(&lease.released(Timestamp::now()))
                    .await
                    .map(drop),
                _ => Ok(()),
            }
        };
        for _ in 1..RELEASE_ATTEMPTS {
            match within(self.call_timeout().min(LONGEST_RELEASE / 2), attempt()).await {
                Err(error) if error.code == 409 || error.outcome_is_unknown() => {}
                settled => return settled,
            }
        }
        attempt().await
    }

    async fn read(&self) -> Result<Option<Lease>, ApiError> {
        match self
            .client
            .get(&format!("{}/{}", self.collection(), self.options.name))
            .await
        {
            Err(error) if error.is_not_found() => Ok(None),
            result => result.map(Some),
        }
    }

    async fn write(&self, lease: &Lease) -> Result<Lease, ApiError> {
        let (method, path) = match lease.is_stored() {
            true => (
                Method::PUT,
                format!("{}/{}", self.collection(), self.options.name),
            ),
            false => (Method::POST, self.collection()),
        };
        self.client.json(method, &path, Some(lease)).await
    }

    fn collection(&self) -> String {
        format!(
            "/apis/{}/namespaces/{}/leases",
            lease::API_VERSION,
            self.options.namespace
        )
    }

    fn key(&self) -> Key {
        Key::new(&self.options.namespace, &self.options.name)
    }
}

pub(crate) fn leader_gauge(metrics: &Metrics, options: &ElectionOptions) -> IntGauge {
    metrics
        .int_gauges(
            "leader_election_master_status",
            "1 while this process leads, else 0.",
            &["name"],
        )
        .with_label_values(&[&options.name])
}

impl Drop for Elector {
    fn drop(&mut self) {
        self.end_term();
    }
}

/// Tells a standby when to read. Nothing is decided from this watch's cache, so a late, denied or
/// frozen watch only delays a takeover.
struct LeaseWatch {
    informer: Arc<Informer>,
    key: Key,
    version: Option<String>,
    _started: Started,
}

impl LeaseWatch {
    fn start(client: &Client, key: Key) -> Self {
        let leases = ResourceType::namespaced(lease::API_VERSION, "Lease", "leases");
        let mut target = Target::new(leases).in_namespace(key.namespace());
        target.fields = FieldSelector::default().and_name(key.name());
        // A separate registry keeps this informer out of the controllers' cache metrics.
        let informer = Informers::new(client.clone(), &Metrics::default()).informer(target);
        Self {
            _started: informer.start(),
            informer,
            key,
            version: None,
        }
    }

    async fn changed(&mut self) {
        sleep(SHORTEST_STANDBY_ROUND).await;
        let version = |store: &Store| {
            store
                .get(&self.key)
                .map(|lease| lease.resource_version().to_owned())
        };
        self.informer
            .store()
            .wait_until(|store| version(store) != self.version)
            .await;
        self.version = version(self.informer.store());
    }
}
