//! Two hosts in a cluster of their own, and the faults that are injected into them.
//!
//! The survivor is never killed, so that a leak in it has the whole run to show. The victim is
//! killed and replaced again and again.

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::{
    convergence::Snapshot,
    member::{Member, is_guests_write, is_lease_call},
    schedule::{Disturbance, Outage, SWAPPED},
    terms::History,
    workload::{APPS, BAD_ORDERS, ORDERS, ROTATED, ROTATION_PERIOD, Workload},
};
use crate::support::{
    Fault, OwnCluster, Scenario, another_build, eventually, guest, metric_in, revision, rule,
    wat_guests,
};

const ROGUE: &str = "rogue";
const BAD_FILE_STAYS: Duration = Duration::from_secs(3);
const LOST_BY_RESTORE: Duration = Duration::from_secs(3);
/// A local cluster can be back too soon for the host to notice an outage.
const SHORTEST_RESTORE: Duration = Duration::from_secs(5);
/// A little more than the renew deadline.
const SLEEPER_SLEEPS: Duration = Duration::from_secs(5);

pub struct Fleet {
    pub survivor: Arc<Member>,
    victim: Mutex<Arc<Member>>,
    killed: Mutex<Vec<History>>,
    /// Each sleeper's name, and the earliest time at which it wakes.
    sleepers: Mutex<HashMap<String, Duration>>,
    pub workload: Workload,
    pub began: Instant,
    logs: PathBuf,
    scenario: Scenario,
    cluster: OwnCluster,
}

async fn configure(cluster: &OwnCluster) -> Scenario {
    let rules = [
        rule(
            "",
            "configmaps secrets services",
            "list watch create update patch delete",
        ),
        // For the rollout record.
        rule("", "configmaps", "get"),
        rule("", "namespaces", "list watch"),
        rule(
            "apps",
            "deployments statefulsets",
            "list watch create patch",
        ),
        rule(
            "davit.example",
            "webapps webapps/status",
            "list watch patch",
        ),
        rule(
            "coordination.k8s.io",
            "leases",
            "get list watch create update",
        ),
    ];
    let scenario = Scenario::on(cluster.cluster(), &rules).await;
    let [replicator, webapp, reloader, mut rotator, mut misbehave] = SWAPPED.map(|name| {
        let source = scenario.component(name)["source"].take();
        json!({"name": name, "source": source})
    });
    rotator["config"] = json!({
        "namespace": APPS,
        "name": ROTATED,
        "period": format!("{ROTATION_PERIOD:?}"),
        "overlap": "1s",
    });
    misbehave["namespaces"] = json!([ORDERS]);
    scenario.put(
        &format!("{ROGUE}.wasm"),
        std::fs::read(guest("misbehave")).unwrap(),
    );
    let mut rogue = scenario.component(ROGUE);
    (rogue["namespaces"], rogue["limits"]) = (
        json!([BAD_ORDERS]),
        json!({"memory": "32Mi", "syncTimeout": "2s"}),
    );
    scenario.configure(&[replicator, webapp, reloader, rotator, misbehave, rogue]);
    scenario
}

impl Fleet {
    pub async fn start(cluster: OwnCluster, workload: Workload, logs: PathBuf) -> Self {
        let (scenario, began) = (configure(&cluster).await, Instant::now());
        let survivor = Arc::new(Member::start(&scenario, "survivor", began).await);
        // The victim then finds most code compiled.
        eventually("the survivor to lead", async || survivor.leads()).await;
        let victim = Arc::new(Member::start(&scenario, "victim-1", began).await).into();
        let (killed, sleepers) = Default::default();
        Self {
            survivor,
            victim,
            killed,
            sleepers,
            workload,
            began,
            logs,
            scenario,
            cluster,
        }
    }

    pub fn members(&self) -> [Arc<Member>; 2] {
        [self.survivor.clone(), self.victim.lock().clone()]
    }

    /// The leader and its rival.
    async fn roles(&self) -> [Arc<Member>; 2] {
        eventually("a host to lead", async || {
            let [survivor, victim] = self.members();
            if survivor.leads() {
                Some([survivor, victim])
            } else {
                victim.leads().then_some([victim, survivor])
            }
        })
        .await
    }

    pub async fn inject_outage(&self, outage: &Outage) {
        let [leader, rival] = self.roles().await;
        match outage {
            Outage::FreezeLeader => {
                let sleeper = self.start_sleeper().await;
                leader.freeze(takeover_by(&rival)).await;
                self.end_sleeper(&sleeper).await;
            }
            Outage::FreezeLeaderFor { ms } => {
                leader.freeze(sleep(Duration::from_millis(*ms))).await
            }
            Outage::BlockLease => self.block_lease(&leader, &rival).await,
            Outage::KillLeader => {
                if Arc::ptr_eq(&leader, &self.survivor) {
                    self.block_lease(&leader, &rival).await;
                }
                self.replace_victim().await;
            }
            Outage::KillVictim => self.replace_victim().await,
            Outage::UnreadLog => self.leave_log_unread(&leader, &rival).await,
            Outage::RestartApiServer => self.cluster.restart_api_server().await,
            Outage::RestoreEtcd => self.restore_etcd().await,
        }
    }

    async fn restore_etcd(&self) {
        self.cluster.snapshot_etcd();
        sleep(LOST_BY_RESTORE).await;
        let members = self.members();
        let _no_backend = members
            .each_ref()
            .map(|member| member.proxy.on(|_| true, Fault::Cut));
        tokio::join!(self.cluster.restore_etcd(), sleep(SHORTEST_RESTORE));
        self.workload.delete_earlier_bad_orders().await;
    }

    async fn leave_log_unread(&self, leader: &Member, rival: &Member) {
        let metric = async |name, labels: &[(&str, &str)]| {
            metric_in(&leader.read("/metrics").await, name, labels).unwrap_or_default()
        };
        // Another fault may end the leader's term, and a standby neither logs much nor syncs.
        let rises = async |name, labels: &[(&str, &str)]| {
            let before = metric(name, labels).await;
            let has_risen = async || rival.leads() || metric(name, labels).await > before;
            eventually(&format!("{name} to rise on {}", leader.name), has_risen).await;
        };
        let _unread = leader.host.stop_reading_output().await;
        let noisy: Vec<_> = (0..4).map(|number| format!("noisy-{number}")).collect();
        for name in &noisy {
            let order = async || {
                self.workload
                    .tell(BAD_ORDERS, name, json!({"do": "noisy"}))
                    .await
            };
            eventually("a noisy order to be stored", order).await;
        }
        rises("davit_log_lines_dropped_total", &[]).await;
        for name in &noisy {
            let deletion = async || self.workload.delete("ConfigMap", BAD_ORDERS, name).await;
            eventually("a noisy order to be deleted", deletion).await;
        }
        let successes = [("result", "success")];
        rises("controller_runtime_reconcile_total", &successes).await;
    }

    async fn block_lease(&self, leader: &Member, rival: &Member) {
        let stall = leader.proxy.on(is_lease_call, Fault::Stall);
        let sleeper = self.start_sleeper().await;
        takeover_by(rival).await;
        drop(stall);
        self.end_sleeper(&sleeper).await;
    }

    /// Has the leader begin a sync that will want to write after the term, and cannot have been in
    /// transit.
    async fn start_sleeper(&self) -> String {
        let name = format!("sleeper-{}", self.sleepers.lock().len());
        self.sleepers
            .lock()
            .insert(name.clone(), self.began.elapsed() + SLEEPER_SLEEPS);
        self.workload
            .tell(
                ORDERS,
                &name,
                json!({"do": "slow", "ms": SLEEPER_SLEEPS.as_millis().to_string()}),
            )
            .await;
        // Give the leader time to begin that sync. If it is late, the run proves less but does not
        // fail.
        sleep(Duration::from_millis(300)).await;
        name
    }

    async fn end_sleeper(&self, name: &str) {
        // Give a faulty host time to write, and the new leader time to start syncing.
        sleep(Duration::from_millis(500)).await;
        self.workload.delete("ConfigMap", ORDERS, name).await;
    }

    async fn replace_victim(&self) {
        let [_, old] = self.members();
        assert!(old.host.is_running(), "{} has exited by itself", old.name);
        // The new host needs its own identity, or it would take over its predecessor's lease at
        // once.
        let name = format!("victim-{}", self.killed.lock().len() + 2);
        old.end(&self.logs).await;
        self.killed.lock().push(old.history(&self.sleepers.lock()));
        let new = Member::start(&self.scenario, &name, self.began).await;
        *self.victim.lock() = Arc::new(new);
    }

    pub async fn inject_disturbance(&self, disturbance: &Disturbance) {
        match *disturbance {
            Disturbance::GoodSwap { component, build } => {
                self.scenario.put(
                    &format!("{component}.wasm"),
                    another_build(component, &format!("build-{build}")),
                );
                self.wait_until_current(&self.survivor, component).await;
            }
            Disturbance::BrokenFile { component, flaw } => {
                let files = wat_guests::unloadable();
                self.put_bad_file(component, &files[flaw % files.len()].0)
                    .await;
            }
            Disturbance::PanickingRevision => {
                let tag = format!("{:?}", self.began.elapsed());
                self.put_bad_file("replicator", &another_build("broken-replicator", &tag))
                    .await;
            }
            Disturbance::CutConnections => {
                let [survivor, victim] = self.members();
                let _held = [&survivor, &victim]
                    .map(|member| member.proxy.on(is_guests_write, Fault::HoldReply));
                sleep(Duration::from_millis(500)).await;
                survivor.proxy.cut(|_| true).await;
                // The victim may just have been killed.
                let _ = timeout(Duration::from_secs(1), victim.proxy.cut(|_| true)).await;
            }
        }
    }

    /// Puts a bad file in place, until a while after the survivor has tried it.
    async fn put_bad_file(&self, component: &str, bad: &[u8]) {
        let (file, digest) = (format!("{component}.wasm"), revision(bad));
        let good = std::fs::read(self.scenario.path(&file)).unwrap();
        self.scenario.put(&file, bad);
        let tried =
            |entry: &serde_json::Value| entry["revision"] == digest || entry["error"].is_string();
        self.survivor
            .wait_until(component, "try a bad file", tried)
            .await;
        sleep(BAD_FILE_STAYS).await;
        self.scenario.put(&file, good);
        self.wait_until_current(&self.survivor, component).await;
    }

    async fn wait_until_current(&self, member: &Member, component: &str) {
        let wanted = self.scenario.revision(component);
        let serves =
            |entry: &serde_json::Value| entry["revision"] == wanted && entry["error"].is_null();
        member
            .wait_until(component, &format!("serve {wanted}"), serves)
            .await;
    }

    /// Waits until both hosts serve what the files hold, and all work is done. Returns the number
    /// of objects.
    pub async fn converge(&self) -> usize {
        for member in self.members() {
            for component in SWAPPED.into_iter().chain([ROGUE]) {
                self.wait_until_current(&member, component).await;
            }
        }
        let (admin, [rogue, misbehave]) = (
            self.cluster.cluster().admin(),
            [ROGUE, "misbehave"].map(|component| self.scenario.revision(component)),
        );
        eventually("every object to converge", async || {
            let snapshot = Snapshot::take(&admin)
                .await
                .map_err(|error| vec![error.to_string()])?;
            snapshot.check(|namespace| {
                if namespace == BAD_ORDERS {
                    rogue.clone()
                } else {
                    misbehave.clone()
                }
            })
        })
        .await
    }

    /// Ends both hosts, and returns the history of every process.
    pub async fn end(&self) -> Vec<History> {
        let mut histories = std::mem::take(&mut *self.killed.lock());
        for member in self.members() {
            member.end(&self.logs).await;
            histories.push(member.history(&self.sleepers.lock()));
        }
        histories
    }
}

async fn takeover_by(rival: &Member) {
    eventually(&format!("{} to take over", rival.name), async || {
        rival.leads()
    })
    .await;
}
