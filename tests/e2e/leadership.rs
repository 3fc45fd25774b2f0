//! Two hosts and one Lease.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::Api;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::support::{
    Fault, Host, Proxy, Scenario, Seen, another_build, args, eventually, revision, rule,
};

/// The lease duration, the renew deadline and the retry period.
type Timings = [&'static str; 3];
/// No host loses its Lease by accident, and a host that only polled would take a minute to notice a
/// release.
const SLOW: Timings = ["120s", "90s", "60s"];
const QUICK: Timings = ["10s", "8s", "1s"];

/// A host with a revision and a proxy of its own, so that its writes can be told from its rival's.
struct Candidate {
    host: Host,
    proxy: Proxy,
    revision: String,
}

impl Candidate {
    async fn start(scenario: &Scenario, name: &str, [lease, renew, retry]: Timings) -> Self {
        let (proxy, wasm) = (
            Proxy::start(scenario.user.kubeconfig()).await,
            another_build("misbehave", name),
        );
        scenario.put(&format!("{name}.wasm"), &wasm);
        let source = scenario.path(&format!("{name}.wasm"));
        let component =
            json!({"name": "misbehave", "source": source, "namespaces": [scenario.namespace]});
        scenario.put(name, json!({"components": [component]}).to_string());
        let mut command = Host::command(args![
            "--leader-elect",
            "--identity",
            name,
            "--config",
            scenario.path(name)
        ]);
        command.args(args![
            "--kubeconfig",
            proxy.kubeconfig(),
            "--namespace",
            scenario.namespace
        ]);
        command.args([
            "--leader-election-lease-duration",
            lease,
            "--leader-election-renew-deadline",
            renew,
        ]);
        command.args(["--leader-election-retry-period", retry]);
        let host = Host::from_command(&mut command);
        host.ready().await;
        Self {
            host,
            proxy,
            revision: revision(&wasm),
        }
    }

    fn writes(&self) -> Vec<Seen> {
        self.proxy
            .requests(|request| request.is("patch", "configmaps"))
    }

    async fn wait_for_a_sync_in_flight(&self) {
        let busy = async || {
            self.host
                .metric("controller_runtime_active_workers", &[])
                .await
                == Some(1.0)
        };
        eventually("a sync to be in flight", busy).await;
    }

    async fn wait_until_standing_by(&self) {
        eventually("it to stand by", async || {
            self.host.component("misbehave").await["state"] == "standby"
        })
        .await;
        self.host.wait_for_log(&["standing by"]).await;
    }
}

/// A scenario, its leader and its standby.
async fn pair(leader: Timings, standby: Timings) -> Option<(Scenario, Candidate, Candidate)> {
    let leases = rule(
        "coordination.k8s.io",
        "leases",
        "get list watch create update",
    );
    let scenario = Scenario::new(&[rule("", "configmaps", "list watch patch"), leases]).await?;
    let leader = Candidate::start(&scenario, "first", leader).await;
    leader.host.wait_for_log(&["became leader"]).await;
    let standby = Candidate::start(&scenario, "second", standby).await;
    standby.wait_until_standing_by().await;
    Some((scenario, leader, standby))
}

async fn lease(scenario: &Scenario) -> LeaseSpec {
    Api::<Lease>::namespaced(scenario.cluster.client(), &scenario.namespace)
        .get("davit")
        .await
        .unwrap()
        .spec
        .unwrap()
}

fn is_release(request: &Seen) -> bool {
    let holder =
        || serde_json::from_slice::<Value>(&request.body).unwrap()["spec"]["holderIdentity"].take();
    request.is("update", "leases") && holder().as_str().is_none_or(str::is_empty)
}

#[tokio::test]
async fn a_warm_standby_is_ready_never_syncs_and_takes_over_at_a_clean_stop() {
    let Some((scenario, leader, standby)) = pair(SLOW, SLOW).await else {
        return;
    };
    scenario.tell("a", json!({"do": "ok"})).await;
    scenario.wait_synced_by("a", &leader.revision).await;
    let cached = async || standby.host.metric("davit_informer_objects", &[]).await == Some(1.0);
    eventually("the standby's cache to follow", cached).await;
    assert_eq!(standby.host.probe("/readyz").await.status, 200);
    assert_eq!(
        standby
            .host
            .metric("controller_runtime_reconcile_total", &[])
            .await,
        Some(0.0)
    );
    for (candidate, leads) in [(&leader, true), (&standby, false)] {
        assert_eq!(candidate.host.status().await["leader"], leads);
        assert_eq!(
            candidate
                .host
                .metric("leader_election_master_status", &[])
                .await,
            Some(u8::from(leads).into())
        );
    }

    let signalled = Instant::now();
    assert_eq!(leader.host.stop().await.code(), Some(0));
    scenario.wait_synced_by("a", &standby.revision).await;
    let handover = standby.writes()[0].at - signalled;
    println!("from SIGTERM to the standby's first write: {handover:?}");
    assert!(handover < Duration::from_secs(15), "{handover:?}");
    assert_eq!(
        standby
            .proxy
            .requests(|request| request.is("list", "configmaps"))
            .len(),
        1,
        "its cache was not kept"
    );
    let lease = lease(&scenario).await;
    assert_eq!(
        (lease.holder_identity.as_deref(), lease.lease_transitions),
        (Some("second"), Some(1))
    );
}

#[tokio::test]
async fn after_a_kill_the_standby_syncs_once_the_lease_has_run_out() {
    const LEASE: Duration = Duration::from_secs(10);
    let Some((scenario, leader, standby)) = pair(QUICK, SLOW).await else {
        return;
    };
    scenario.tell("a", json!({"do": "ok"})).await;
    scenario.wait_synced_by("a", &leader.revision).await;

    // The kill follows a renewal that follows a read. A standby that only polled would see that
    // renewal a whole lease later, and then wait another.
    let reads = || {
        standby
            .proxy
            .requests(|request| request.is("get", "leases"))
            .len()
    };
    let reads_before = reads();
    eventually("the standby to read the Lease", async || {
        reads() > reads_before
    })
    .await;
    let (before_renewal, renewed) = (Instant::now(), lease(&scenario).await.renew_time);
    eventually("a renewal", async || {
        lease(&scenario).await.renew_time != renewed
    })
    .await;
    let killed = Instant::now();
    leader.host.signal(Signal::KILL);

    scenario.wait_synced_by("a", &standby.revision).await;
    let first_write = standby.writes()[0].at;
    println!(
        "from SIGKILL to the standby's first write, with a lease of {LEASE:?}: {:?}",
        first_write - killed
    );
    assert!(first_write - before_renewal >= LEASE);
    assert!(
        first_write - killed < LEASE + Duration::from_secs(7),
        "{:?}",
        first_write - killed
    );
}

#[tokio::test]
async fn a_slow_sync_ends_before_the_lease_is_released() {
    let Some((scenario, leader, standby)) = pair(SLOW, SLOW).await else {
        return;
    };
    scenario
        .tell("a", json!({"do": "slow", "ms": "5000"}))
        .await;
    leader.wait_for_a_sync_in_flight().await;
    let signalled = Instant::now();
    assert_eq!(leader.host.stop().await.code(), Some(0));

    standby.wait_for_a_sync_in_flight().await;
    let (written, released) = (
        leader.writes()[0].at,
        leader.proxy.requests(is_release)[0].at,
    );
    assert!(signalled < written && written < released);
    assert!(
        released
            < standby
                .proxy
                .requests(|request| request.is("update", "leases"))[0]
                .at
    );
}

#[tokio::test]
async fn a_leader_cut_off_from_its_lease_drops_its_sync_stands_by_and_can_lead_again() {
    let Some((scenario, leader, standby)) = pair(QUICK, SLOW).await else {
        return;
    };
    scenario
        .tell("a", json!({"do": "slow", "ms": "14000"}))
        .await;
    leader.wait_for_a_sync_in_flight().await;
    let block = leader
        .proxy
        .on(|request| request.resource() == "leases", Fault::Stall);

    // The standby's sync takes as long and begins later, so the first one would have written by
    // then.
    scenario.wait_synced_by("a", &standby.revision).await;
    assert_eq!(leader.writes().len(), 0);
    leader
        .host
        .wait_for_log(&["the sync was interrupted", "not the leader"])
        .await;
    assert_eq!(leader.host.probe("/livez").await.status, 200);

    drop(block);
    leader.wait_until_standing_by().await;
    scenario.tell("b", json!({"do": "ok"})).await;
    scenario.wait_synced_by("b", &standby.revision).await;
    standby.host.signal(Signal::TERM);
    scenario.wait_synced_by("b", &leader.revision).await;
}

#[tokio::test]
async fn a_leader_that_was_frozen_past_its_lease_wakes_without_writing() {
    let Some((scenario, leader, standby)) = pair(QUICK, SLOW).await else {
        return;
    };
    scenario
        .tell("a", json!({"do": "slow", "ms": "6000"}))
        .await;
    leader.wait_for_a_sync_in_flight().await;
    leader.host.signal(Signal::STOP);
    scenario.wait_synced_by("a", &standby.revision).await;

    // The guest's sleep is over by now, so it tries to write as soon as the host resumes.
    leader.host.signal(Signal::CONT);
    leader
        .host
        .wait_for_log(&["the sync was interrupted", "not the leader"])
        .await;
    leader.wait_until_standing_by().await;
    assert_eq!(leader.host.stop().await.code(), Some(0));
    assert_eq!(leader.writes().len(), 0);
    assert_eq!(lease(&scenario).await.holder_identity.unwrap(), "second");
}

#[tokio::test]
async fn a_host_does_not_campaign_until_a_guest_could_sync() {
    let leases = rule(
        "coordination.k8s.io",
        "leases",
        "get list watch create update",
    );
    let Some(scenario) = Scenario::new(&[rule("", "configmaps", "list watch"), leases]).await
    else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let list = proxy.on(|request| request.is("list", "configmaps"), Fault::HoldReply);
    let host = scenario.host(
        &[scenario.component("misbehave")],
        args!["--kubeconfig", proxy.kubeconfig(), "--leader-elect"],
    );
    list.hit().await;
    assert_eq!(host.component("misbehave").await["state"], "waiting");
    assert_eq!(
        proxy
            .requests(|request| request.resource() == "leases")
            .len(),
        0
    );
    drop(list);
    eventually("the host to lead", async || {
        host.status().await["leader"] == true
    })
    .await;
}

#[tokio::test]
async fn a_host_that_may_not_take_the_lease_says_so_until_it_may() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    // A level for one target leaves the rest of the log on.
    let host = scenario.host(
        &[scenario.component("misbehave")],
        ["--leader-elect", "--log-level", "guest=debug"],
    );
    host.wait_for_log(&[
        "WARN",
        "grant get, list, watch, create and update on leases",
    ])
    .await;
    let status = host.status().await;
    assert!(
        status["electionError"]
            .as_str()
            .unwrap()
            .contains("Forbidden"),
        "{status}"
    );
    assert_eq!(status["components"][0]["error"], status["electionError"]);

    scenario
        .user
        .grant(
            None,
            &[rule(
                "coordination.k8s.io",
                "leases",
                "get list watch create update",
            )],
        )
        .await;
    eventually("the host to lead", async || {
        host.status().await["leader"] == true
    })
    .await;
    assert_eq!(host.status().await["electionError"], Value::Null);
}
