//! Five hosts with `--sharding` are killed, frozen, cut off and replaced, under load and swaps. The
//! API server's audit log is the judge.

use std::{cell::Cell, fs, path::Path, time::Duration};

use fastrand::Rng;
use k8s_openapi::jiff::Timestamp;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::tenant::Tenant;
use crate::{
    rollback::own_cache,
    sharding::{
        TIMINGS,
        steps::{self, Steppers, Write},
    },
    support::{
        Fault, Host, OwnCluster, Proxy, Rule, Scenario, Seen, User, another_build, args,
        eventually, rule,
    },
};

const HOSTS: usize = 5;
const SHARDS: u64 = 20;
const KEYS: usize = 40;
const STEP_MS: u64 = 150;
const EDIT_PAUSE: Duration = Duration::from_millis(50);
/// Longer than the lease duration.
const LONG_FAULT: Duration = Duration::from_secs(9);

#[derive(Clone, Copy, Debug)]
enum Disruption {
    Kill,
    Stop,
    Freeze(Duration),
    CutOff(Duration),
    /// A sixth host joins, and an older one stops.
    Add,
}

struct Replica {
    name: String,
    host: Host,
    proxy: Proxy,
    /// See [`Soak::freeze`].
    late_writes: Vec<Rule>,
    _user: User,
}

struct Soak<'a> {
    scenario: &'a Scenario,
    logs: &'a Path,
    replicas: Vec<Replica>,
    registry: std::net::SocketAddr,
    started: usize,
    late_writes: usize,
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "takes a minute or more: tests/soak.sh --sharding"]
async fn run() {
    let (seed, length, logs) = super::settings();
    let (policy, audit_log) = (logs.join("policy.json"), logs.join("audit.log"));
    let rules = json!([{"level": "RequestResponse", "verbs": ["patch"], "userGroups": ["system:serviceaccounts"], "resources": [{"resources": ["configmaps"]}]}]);
    let text = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "omitManagedFields": true, "rules": rules});
    fs::write(&policy, text.to_string()).unwrap();
    let flags = args![
        "--audit-policy-file",
        policy,
        "--audit-log-path",
        audit_log,
        "--audit-log-maxsize=100000"
    ];
    let own = OwnCluster::start_with_flags(&flags)
        .await
        .expect("the soak needs etcd and kube-apiserver");
    let scenario = Scenario::on(own.cluster(), &[]).await;
    let (tenant, mut stepper) = (Tenant::new(&scenario).await, scenario.component("stepper"));
    // Its keys never settle, so a shadow run would hold every revision.
    stepper["shadow"] = false.into();
    scenario.put(
        "config.yaml",
        json!({"components": [stepper], "tenants": [tenant.entry()]}).to_string(),
    );
    let steppers = Steppers::create(&scenario, KEYS, STEP_MS).await;
    let mut soak = Soak {
        scenario: &scenario,
        logs: &logs,
        registry: tenant.registry.address,
        replicas: Vec::new(),
        started: 0,
        late_writes: 0,
    };
    for _ in 0..HOSTS {
        soak.add().await;
    }
    soak.wait_until_balanced().await;

    tenant.start().await;

    let (mut rng, end, is_over) = (
        Rng::with_seed(seed),
        Instant::now() + length,
        Cell::new(false),
    );
    let (mut edits, mut wanted, mut disruptions) = (rng.fork(), [0; KEYS], 0);
    let load = async {
        while !is_over.get() {
            let key = edits.usize(..KEYS);
            wanted[key] += 1;
            steppers.want(key, wanted[key]).await;
            sleep(EDIT_PAUSE).await;
        }
    };
    let disrupt = async {
        while disruptions == 0 || Instant::now() < end {
            let short = Duration::from_millis(rng.u64(200..3000));
            let mut round = [
                Disruption::Kill,
                Disruption::Stop,
                Disruption::Freeze(LONG_FAULT),
                Disruption::Freeze(short),
                Disruption::CutOff(LONG_FAULT),
                Disruption::CutOff(short),
                Disruption::Add,
            ];
            rng.shuffle(&mut round);
            let number = disruptions / round.len();
            tenant.ship_bad(number).await;
            for disruption in round {
                let victim = rng.usize(..HOSTS);
                println!(
                    "{} {disruption:?}: {}",
                    Timestamp::now().strftime("%T"),
                    soak.replicas[victim].name
                );
                scenario.put(
                    "stepper.wasm",
                    another_build("stepper", &format!("build-{}", disruptions % 3)),
                );
                soak.inject(disruption, victim).await;
                sleep(Duration::from_millis(rng.u64(..3000))).await;
                disruptions += 1;
            }
            soak.wait_until_balanced().await;
            tenant.recover(number).await;
        }
        is_over.set(true);
    };
    tokio::join!(load, disrupt);
    for (key, wanted) in wanted.into_iter().enumerate() {
        steppers.reaches(key, wanted).await;
    }
    while !soak.replicas.is_empty() {
        soak.remove(0, Signal::TERM).await;
    }

    let writes = stored_writes(&audit_log);
    let moves = steps::check(&writes)
        .unwrap_or_else(|error| panic!("seed {seed}: {error}; the logs are in {}", logs.display()));
    let finished = writes.iter().filter(|write| write.is_done).count() as u64;
    assert_eq!(
        finished,
        wanted.iter().sum::<u64>(),
        "seed {seed}: each step is finished once"
    );
    assert!(moves > 0, "no key has moved, so the run has shown nothing");
    println!(
        "summary of seed {seed}:\n  ok      {disruptions} faults and as many swaps over {} processes\n  \
         ok      {finished} steps, none lost, repeated or interleaved; keys changed their host {moves} times\n  \
         ok      {} writes were in transit at a SIGSTOP",
        soak.started, soak.late_writes
    );
    fs::remove_dir_all(&logs).unwrap();
}

/// In the order of their resource versions.
fn stored_writes(audit_log: &Path) -> Vec<Write> {
    let mut writes = Vec::new();
    for line in fs::read_to_string(audit_log).unwrap().lines() {
        let event: Value = serde_json::from_str(line).unwrap();
        let (host, key) = (
            event["user"]["username"].as_str().unwrap(),
            event["objectRef"]["name"].as_str().unwrap(),
        );
        let version = event["responseObject"]["metadata"]["resourceVersion"].as_str();
        let version = version.map(|version| version.parse::<u64>().unwrap());
        writes.extend(version.zip(Write::of(host, key, &event["requestObject"])));
    }
    writes.sort_by_key(|(version, _)| *version);
    writes.into_iter().map(|(_, write)| write).collect()
}

impl Soak<'_> {
    /// Each host is another user, so that the audit log tells them apart.
    async fn add(&mut self) {
        self.started += 1;
        let (scenario, name) = (self.scenario, format!("host-{}", self.started));
        let rules = [
            rule(
                "",
                "configmaps events secrets",
                "get list watch create patch update delete",
            ),
            rule(
                "davit.example",
                "components components/status",
                "list watch update",
            ),
            rule("apiextensions.k8s.io", "customresourcedefinitions", "list"),
            rule(
                "admissionregistration.k8s.io",
                "*",
                "create delete get patch update",
            ),
            rule(
                "coordination.k8s.io",
                "leases",
                "get list watch create update delete",
            ),
        ];
        let user = scenario.cluster.user(&rules).await;
        let proxy = Proxy::start(user.kubeconfig()).await;
        let mut command = Host::command(args![
            "--config",
            scenario.path("config.yaml"),
            "--namespace",
            scenario.namespace,
            "--kubeconfig",
            proxy.kubeconfig(),
            "--identity",
            name,
            "--cache-dir",
            own_cache(scenario, &name),
            "--sharding",
            format!("--shards={SHARDS}"),
            "--probation=2s",
            "--shadow",
            "--local-webhooks",
            "--webhook-shutdown-delay=0s",
            "--oci-poll-interval=1s",
            "--oci-plain-http",
            self.registry.to_string(),
            "--hot-loop-threshold=1000000",
        ]);
        let host = Host::from_command(command.args(TIMINGS));
        host.ready().await;
        self.replicas.push(Replica {
            name,
            host,
            proxy,
            late_writes: Vec::new(),
            _user: user,
        });
    }

    async fn remove(&mut self, victim: usize, signal: Signal) {
        let replica = self.replicas.remove(victim);
        replica.host.signal(signal);
        let status = replica.host.wait().await;
        fs::write(
            self.logs.join(format!("{}.log", replica.name)),
            replica.host.log(),
        )
        .unwrap();
        assert!(
            signal == Signal::KILL || status.success(),
            "{} ended with {status}",
            replica.name
        );
        self.late_writes += replica.late_writes.iter().map(Rule::hits).sum::<usize>();
    }

    async fn inject(&mut self, disruption: Disruption, victim: usize) {
        match disruption {
            Disruption::Kill | Disruption::Stop => {
                self.remove(
                    victim,
                    if matches!(disruption, Disruption::Kill) {
                        Signal::KILL
                    } else {
                        Signal::TERM
                    },
                )
                .await;
                self.add().await;
            }
            Disruption::Add => {
                self.add().await;
                self.remove(victim, Signal::TERM).await;
            }
            Disruption::Freeze(length) => self.freeze(victim, length).await,
            Disruption::CutOff(length) => {
                let proxy = &self.replicas[victim].proxy;
                let _cut = proxy.on(|_| true, Fault::Cut);
                proxy.cut(|seen| seen.verb() == "watch").await;
                sleep(length).await;
            }
        }
        self.replicas
            .iter()
            .for_each(|replica| drop(replica.proxy.take_ended()));
    }

    /// No host can recall a write that had passed its gate when it froze. The proxy drops those, by
    /// the time that the guest put in them, and passes all that were begun later.
    async fn freeze(&mut self, victim: usize, length: Duration) {
        let replica = &mut self.replicas[victim];
        replica.host.signal(Signal::STOP);
        sleep(length / 2).await;
        let frozen = Timestamp::now();
        let was_begun = move |seen: &Seen| {
            let patch: Value = serde_json::from_slice(&seen.body).unwrap_or_default();
            let at = patch["metadata"]["annotations"]["at"].as_str();
            at.is_some_and(|at| at.parse::<Timestamp>().unwrap() < frozen)
        };
        replica
            .late_writes
            .push(replica.proxy.on(was_begun, Fault::Cut));
        sleep(length / 2).await;
        replica.host.signal(Signal::CONT);
    }

    async fn wait_until_balanced(&self) {
        let revision = self.scenario.revision("stepper");
        eventually("equal shares, on the latest revision", async || {
            for replica in &self.replicas {
                let status = replica.host.component("stepper").await;
                if status["shards"]["held"] != SHARDS / HOSTS as u64
                    || status["revision"] != revision
                    || status["probation"] == true
                {
                    return Err(format!("{}: {status}", replica.name));
                }
            }
            Ok(())
        })
        .await;
    }
}
