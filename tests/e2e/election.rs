//! Electors against a real API server, each behind a proxy of its own.

use std::{process::Stdio, sync::Arc, time::Duration};

use davit_cluster::{Client, ClientOptions, ElectionOptions, Elector, LocalCluster};
use davit_core::{
    event::{Event, Recorder},
    gate::{Gate, Term},
    metrics::Metrics,
    task::{self, Task},
};
use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use crate::support::{
    Cluster, Fault, PATIENCE, Proxy, Seen, config_from, eventually, metric_in, rule, skip,
};

const ALL_VERBS: &str = "get create update list watch";
/// Lease duration, renew deadline and retry period, in milliseconds.
type Timings = [u64; 3];
const QUICK: Timings = [4000, 3000, 250];
/// Long enough that a busy machine cannot end a term.
const LONG_TERMS: Timings = [80_000, 60_000, 250];
/// With polls this rare, a quick takeover can only come from the watch.
const RARE_POLLS: Timings = [80_000, 60_000, 40_000];
const WELL_BEFORE_A_POLL: Duration = Duration::from_secs(15);

struct Election {
    cluster: Cluster,
    namespace: String,
    path: String,
}

impl Election {
    async fn new() -> Option<Self> {
        let cluster = Cluster::shared()?;
        let namespace = cluster.namespace().await;
        Some(Self {
            cluster,
            path: format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/lock"),
            namespace,
        })
    }

    /// A candidate that may use `verbs` on leases, once it has made its first call.
    async fn enter(&self, identity: &str, timings: Timings, verbs: &str) -> Candidate {
        let user = self.cluster.user(&[]).await;
        user.grant(
            Some(&self.namespace),
            &[rule("coordination.k8s.io", "leases", verbs)],
        )
        .await;
        let proxy = Proxy::start(user.kubeconfig()).await;
        let (gate, metrics, events) = (
            Gate::closed(),
            Metrics::default(),
            Arc::<RecordedEvents>::default(),
        );
        let client = Client::new(
            config_from(proxy.kubeconfig()),
            ClientOptions::default(),
            &metrics,
        )
        .unwrap();
        let mut options = ElectionOptions::new("lock", &self.namespace, identity);
        [
            options.lease_duration,
            options.renew_deadline,
            options.retry_period,
        ] = timings.map(Duration::from_millis);
        let elector =
            Elector::new(client, options, gate.clone(), events.clone(), &metrics).unwrap();
        let stop = CancellationToken::new();
        let running = task::spawn(elector.run(stop.clone().cancelled_owned()));
        let candidate = Candidate {
            proxy,
            gate,
            metrics,
            events,
            stop,
            running,
        };
        candidate.makes(1, "get").await;
        candidate
    }

    async fn lease(&self) -> Value {
        self.cluster.admin().get(&self.path).await.unwrap()
    }

    async fn holder(&self) -> String {
        self.lease().await["spec"]["holderIdentity"]
            .as_str()
            .unwrap()
            .into()
    }

    async fn patch(&self, patch: Value) {
        self.cluster
            .admin()
            .json::<Value>(Method::PATCH, &self.path, Some(&patch))
            .await
            .unwrap();
    }

    /// Follows the renewals of `holder` for twice the quick lease duration, and fails on a
    /// takeover.
    async fn assert_kept_by(&self, holder: &str) {
        let (start, first) = (Instant::now(), self.lease().await["spec"].take());
        eventually("two lease durations to pass", async || {
            let spec = self.lease().await["spec"].take();
            assert_eq!(
                (&spec["holderIdentity"], &spec["leaseTransitions"]),
                (&json!(holder), &first["leaseTransitions"])
            );
            spec["renewTime"] != first["renewTime"]
                && start.elapsed() > 2 * Duration::from_millis(QUICK[0])
        })
        .await;
    }
}

#[derive(Default)]
struct RecordedEvents(Mutex<Vec<String>>);

impl Recorder for RecordedEvents {
    fn record(&self, event: Event) {
        assert_eq!(event.reason, "LeaderElection");
        assert!(
            event
                .subject
                .is_some_and(|subject| subject.kind == "Lease" && !subject.uid.is_empty())
        );
        self.0.lock().push(event.message);
    }
}

struct Candidate {
    proxy: Proxy,
    gate: Gate,
    metrics: Metrics,
    events: Arc<RecordedEvents>,
    stop: CancellationToken,
    running: Task,
}

impl Candidate {
    async fn leads(&self) -> Term {
        timeout(PATIENCE, self.gate.opened())
            .await
            .expect("the candidate never led")
    }

    /// Waits until the candidate has begun `count` calls with this verb.
    async fn makes(&self, count: usize, verb: &str) {
        eventually("calls for the lease", async || {
            self.calls(verb).len() >= count
        })
        .await;
    }

    fn calls(&self, verb: &str) -> Vec<Seen> {
        self.proxy.requests(|request| request.is(verb, "leases"))
    }

    fn metric(&self, name: &str) -> Option<f64> {
        metric_in(&self.metrics.encode().unwrap(), name, &[("name", "lock")])
    }

    async fn stop(&mut self) {
        self.stop.cancel();
        timeout(PATIENCE, &mut self.running).await.unwrap().unwrap();
        assert!(self.gate.term().is_none());
    }
}

#[tokio::test]
async fn a_standby_takes_over_at_a_release_without_waiting_for_its_poll() {
    let Some(election) = Election::new().await else {
        return;
    };
    let mut first = election.enter("first", LONG_TERMS, ALL_VERBS).await;
    first.leads().await;
    election
        .patch(json!({"metadata": {"labels": {"kept": "yes"}}}))
        .await;
    eventually("a renewal to conflict", async || {
        first.metric("leader_election_slowpath_total") >= Some(1.0)
    })
    .await;
    let second = election.enter("second", RARE_POLLS, ALL_VERBS).await;
    second.makes(1, "watch").await;
    assert!(second.gate.term().is_none());
    let statuses =
        || [&first, &second].map(|candidate| candidate.metric("leader_election_master_status"));
    assert_eq!(statuses(), [Some(1.0), Some(0.0)]);

    let stopped = Instant::now();
    first.stop().await;
    second.leads().await;
    eprintln!("handover after a release: {:?}", stopped.elapsed());
    assert!(stopped.elapsed() < WELL_BEFORE_A_POLL);
    assert_eq!(
        [&first, &second].map(|candidate| candidate.metric("leader_election_master_status")),
        [Some(0.0), Some(1.0)]
    );
    assert_eq!(
        *first.events.0.lock(),
        ["first became leader", "first stopped leading"]
    );
    let lease = election.lease().await;
    assert_eq!(
        (
            &lease["spec"]["leaseTransitions"],
            &lease["metadata"]["labels"]["kept"]
        ),
        (&json!(1), &json!("yes"))
    );
    eventually("the leader to end its watch", async || {
        second.proxy.open(|request| request.is("watch", "leases")) == 0
    })
    .await;
}

#[tokio::test]
async fn after_a_kill_a_standby_waits_out_the_lease_and_no_longer() {
    let Some(election) = Election::new().await else {
        return;
    };
    let first = election.enter("first", QUICK, ALL_VERBS).await;
    first.leads().await;
    let second = election.enter("second", RARE_POLLS, ALL_VERBS).await;
    second.makes(4, "get").await;
    // A renewal begins only when the one before it has ended, so this moment precedes a renewal.
    let before_last_renewal = Instant::now();
    first.makes(first.calls("update").len() + 2, "update").await;

    let killed = Instant::now();
    first.running.abort();
    second.leads().await;
    eprintln!(
        "handover after a kill, with a lease of 4 s: {:?}",
        killed.elapsed()
    );
    assert!(before_last_renewal.elapsed() >= Duration::from_millis(QUICK[0]));
    assert!(killed.elapsed() < WELL_BEFORE_A_POLL);
    assert!(first.gate.term().is_none());
}

#[tokio::test]
async fn a_standby_whose_watch_is_denied_or_frozen_takes_over_by_polling() {
    for verbs in ["get create update", ALL_VERBS] {
        let Some(election) = Election::new().await else {
            return;
        };
        let mut first = election.enter("first", LONG_TERMS, ALL_VERBS).await;
        first.leads().await;
        let second = election.enter("second", LONG_TERMS, verbs).await;
        second.makes(1, "list").await;
        if verbs == ALL_VERBS {
            second
                .proxy
                .freeze(|request| request.is("watch", "leases"))
                .await;
        }
        first.stop().await;
        timeout(WELL_BEFORE_A_POLL, second.leads()).await.unwrap();
    }
}

#[tokio::test]
async fn blocked_lease_calls_end_the_term_by_the_renew_deadline_and_the_campaign_goes_on() {
    let Some(election) = Election::new().await else {
        return;
    };
    let mut first = election.enter("first", QUICK, ALL_VERBS).await;
    first.leads().await;
    let mut second = election.enter("second", LONG_TERMS, ALL_VERBS).await;
    let term = first.leads().await;
    let block = first
        .proxy
        .on(|request| request.resource() == "leases", Fault::Stall);
    // The deadline must hold however busy the machine is.
    tokio::time::sleep(Duration::from_millis(QUICK[1])).await;
    assert!(!term.is_current() && first.gate.term().is_none());

    second.leads().await;
    drop(block);
    second.stop().await;
    first.leads().await;
    assert!(!term.is_current());
    assert_eq!(
        first.events.0.lock()[..3],
        [
            "first became leader",
            "first stopped leading",
            "first became leader"
        ]
    );
    first.stop().await;
}

#[tokio::test]
async fn a_stop_while_a_renewals_reply_is_held_back_rereads_and_releases() {
    let Some(election) = Election::new().await else {
        return;
    };
    let mut first = election.enter("first", LONG_TERMS, ALL_VERBS).await;
    first.leads().await;
    let held = first
        .proxy
        .once(|request| request.is("update", "leases"), Fault::HoldReply);
    held.hit().await;
    let conflict = first.proxy.once(
        |request| request.is("update", "leases"),
        Fault::status(409, "Conflict"),
    );
    let _slow = first.proxy.on(
        |request| request.is("update", "leases"),
        Fault::Delay(Duration::from_millis(300)),
    );
    first.stop().await;
    assert_eq!(conflict.hits(), 1);
    let spec = election.lease().await["spec"].take();
    assert_eq!(
        (&spec["holderIdentity"], &spec["leaseDurationSeconds"]),
        (&json!(""), &json!(1))
    );
}

#[tokio::test]
async fn a_successors_lease_is_never_cleared() {
    let Some(election) = Election::new().await else {
        return;
    };
    let mut first = election.enter("first", LONG_TERMS, ALL_VERBS).await;
    first.leads().await;
    let held = first
        .proxy
        .once(|request| request.is("update", "leases"), Fault::HoldReply);
    held.hit().await;
    election
        .patch(json!({"spec": {"holderIdentity": "successor"}}))
        .await;
    assert!(first.gate.term().is_some());
    first.stop().await;
    assert_eq!(election.holder().await, "successor");
}

#[tokio::test]
async fn a_stop_ends_even_if_the_api_server_never_answers() {
    let Some(election) = Election::new().await else {
        return;
    };
    let mut first = election.enter("first", LONG_TERMS, ALL_VERBS).await;
    first.leads().await;
    let _block = first.proxy.on(|_| true, Fault::Stall);
    timeout(WELL_BEFORE_A_POLL, first.stop()).await.unwrap();
    assert_eq!(election.holder().await, "first");
}

#[tokio::test]
async fn a_leader_restores_a_deleted_lease_and_yields_to_another_holder() {
    let Some(election) = Election::new().await else {
        return;
    };
    let (first, admin) = (
        election.enter("first", LONG_TERMS, ALL_VERBS).await,
        election.cluster.admin(),
    );
    let term = first.leads().await;
    admin
        .json::<Value>(Method::DELETE, &election.path, None::<&()>)
        .await
        .unwrap();
    eventually("the lease to be back", async || {
        admin.get::<Value>(&election.path).await
    })
    .await;
    assert!(term.is_current());
    election
        .patch(json!({"spec": {"holderIdentity": "usurper"}}))
        .await;
    timeout(WELL_BEFORE_A_POLL, term.ended()).await.unwrap();
    assert_eq!(election.holder().await, "usurper");
}

#[tokio::test]
async fn we_and_kube_controller_manager_respect_and_take_over_each_others_lease() {
    let Some(election) = Election::new().await else {
        return;
    };
    let Some(program) = LocalCluster::find_program("kube-controller-manager") else {
        return skip("kube-controller-manager is not installed");
    };
    let mut first = election.enter("first", QUICK, ALL_VERBS).await;
    first.leads().await;
    let proxy = Proxy::start(election.cluster.kubeconfig()).await;
    let mut rival = tokio::process::Command::new(program)
        .arg("--kubeconfig")
        .arg(proxy.kubeconfig())
        // A controller of nodes, of which this cluster has none.
        .args([
            "--secure-port=0",
            "--controllers=ttl",
            "--leader-elect-resource-name=lock",
        ])
        .args(["--leader-elect-resource-namespace", &election.namespace])
        .args([
            "--leader-elect-lease-duration=4s",
            "--leader-elect-renew-deadline=3s",
        ])
        .arg("--leader-elect-retry-period=250ms")
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    eventually("the rival to campaign", async || {
        !proxy
            .requests(|request| request.is("get", "leases"))
            .is_empty()
    })
    .await;
    election.assert_kept_by("first").await;

    first.stop().await;
    let holder = eventually("the rival to lead", async || {
        Some(election.holder().await).filter(|holder| !holder.is_empty())
    })
    .await;
    let second = election.enter("second", LONG_TERMS, ALL_VERBS).await;
    election.assert_kept_by(&holder).await;
    assert!(second.gate.term().is_none());

    rival.kill().await.unwrap();
    second.leads().await;
    assert_eq!(election.lease().await["spec"]["leaseTransitions"], 2);
}
