//! Two hosts under steady edits and seeded faults, for as long as is asked. docs/contributing.md has the
//! method.

mod convergence;
mod fleet;
mod growth;
mod member;
mod replicas;
mod schedule;
mod tenant;
mod terms;
mod workload;

use std::{
    cell::Cell, env, fmt::Debug, path::PathBuf, sync::atomic::Ordering::Relaxed, time::Duration,
};

use davit_core::task::catch_panic;
use davit_host::units::parse_positive_duration;
use fastrand::Rng;
use tokio::time::{Instant, sleep};

use self::{
    fleet::Fleet, growth::Sample, member::RENEW_DEADLINE, schedule::Round, workload::Workload,
};
use crate::support::{OwnCluster, metric_in};

/// Edits go on for this long after a round's faults, so that some are not covered by a resync.
const EDITS_AFTER_FAULTS: Duration = Duration::from_secs(2);

/// A line of the summary, which is an error if the run fails for it.
type Finding = Result<String, String>;

// Threads of their own keep the proxies' clocks clear of the rest of the test.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "takes a minute or more: tests/soak.sh"]
async fn run() {
    let (seed, length, logs) = settings();
    let cluster = OwnCluster::start()
        .await
        .expect("the soak needs etcd and kube-apiserver");
    let mut rng = Rng::with_seed(seed);
    let workload = Workload::create(cluster.cluster(), &mut rng).await;
    let fleet = Fleet::start(cluster, workload, logs.clone()).await;
    let mut samples = Vec::new();
    let soaked = catch_panic(async {
        fleet.converge().await;
        tokio::select! {
            findings = soak(&fleet, rng, length) => findings,
            () = observe(&fleet, &mut samples) => unreachable!(),
        }
    });
    let mut findings = soaked.await.unwrap_or_else(|panic| vec![Err(panic)]);
    findings.extend(check_terms(&fleet.end().await));
    findings.extend(
        growth::check(&samples)
            .into_iter()
            .map(|line| line.map(about_survivor).map_err(about_survivor)),
    );
    // Drop the hosts now, or a failure would print their whole logs.
    drop(fleet);

    println!("summary of seed {seed}:");
    for finding in &findings {
        println!(
            "{}",
            finding.as_ref().map_or_else(
                |error| format!("  FAILED  {error}"),
                |line| format!("  ok      {line}")
            )
        );
    }
    let table: Vec<_> = samples
        .iter()
        .map(|[mib, threads, fds]| format!("{mib:.1},{threads},{fds}\n"))
        .collect();
    std::fs::write(
        logs.join("survivor.csv"),
        format!("resident_mib,threads,descriptors\n{}", table.concat()),
    )
    .unwrap();
    assert!(
        findings.iter().all(Result::is_ok),
        "seed {seed} failed; the logs are in {}",
        logs.display()
    );
    std::fs::remove_dir_all(logs).unwrap();
}

/// The seed, the length, and a new folder for the logs.
fn settings() -> (u64, Duration, PathBuf) {
    let seed = env::var("SOAK_SEED").map_or(fastrand::u32(..).into(), |text| {
        text.parse().expect("the seed is a number")
    });
    let length = parse_positive_duration(&env::var("SOAK_LENGTH").unwrap_or("1m".into()))
        .expect("the length");
    let logs = tempfile::Builder::new()
        .prefix("davit-soak-")
        .disable_cleanup(true)
        .tempdir()
        .unwrap()
        .keep();
    println!(
        "\nsoak with seed {seed} for {length:?}; logs in {}",
        logs.display()
    );

    (seed, length, logs)
}

fn about_survivor(line: String) -> String {
    format!("the survivor's {line}")
}

/// Runs rounds until the time is up. The first is always completed.
async fn soak(fleet: &Fleet, mut rng: Rng, length: Duration) -> Vec<Finding> {
    let (end, mut edits) = (Instant::now() + length, rng.fork());
    let (mut rounds, mut faults, mut objects, mut slowest) = (0, 0, 0, Duration::ZERO);
    while rounds == 0 || Instant::now() < end {
        let (round, editing) = (Round::draw(&mut rng), Cell::new(true));
        let go_on = || rounds == 0 || Instant::now() < end;
        let disturb = async {
            let (outages, disturbances) = tokio::join!(
                one_by_one(fleet, &round.outages, go_on, async |outage| fleet
                    .inject_outage(outage)
                    .await),
                one_by_one(fleet, &round.disturbances, go_on, async |disturbance| fleet
                    .inject_disturbance(disturbance)
                    .await),
            );
            faults += outages + disturbances;
            sleep(EDITS_AFTER_FAULTS).await;
            editing.set(false);
        };
        tokio::join!(
            disturb,
            fleet.workload.edit_while(&mut edits, || editing.get())
        );

        let quiet_since = Instant::now();
        objects = fleet.converge().await;
        (rounds, slowest) = (rounds + 1, slowest.max(quiet_since.elapsed()));
        announce(
            fleet,
            &format!(
                "round {rounds} has converged after {:.1?}",
                quiet_since.elapsed()
            ),
        );
    }
    let edits = fleet.workload.accepted.load(Relaxed);
    vec![
        Ok(format!(
            "{faults} faults and {edits} edits in {rounds} rounds"
        )),
        Ok(format!(
            "all objects ({objects} at the end) converged after each round, within {slowest:.1?}"
        )),
        check_faults_reached_survivor(&fleet.survivor.read("/metrics").await),
    ]
}

/// Returns the number of faults that were injected.
async fn one_by_one<T: Debug>(
    fleet: &Fleet,
    faults: &[(Duration, T)],
    go_on: impl Fn() -> bool,
    suffer: impl AsyncFn(&T),
) -> usize {
    let mut done = 0;
    for (pause, fault) in faults.iter().take_while(|_| go_on()) {
        sleep(*pause).await;
        announce(fleet, &format!("{fault:?}"));
        suffer(fault).await;
        done += 1;
    }
    done
}

/// Also prints the time of day, to match the hosts' logs.
fn announce(fleet: &Fleet, news: &str) {
    let (now, since) = (
        k8s_openapi::jiff::Timestamp::now(),
        fleet.began.elapsed().as_secs_f64(),
    );
    println!("{} {since:7.1}s  {news}", now.strftime("%T"));
}

/// Samples the survivor each second, for ever.
async fn observe(fleet: &Fleet, samples: &mut Vec<Sample>) {
    loop {
        samples.push(growth::sample(fleet.survivor.host.pid()).expect("the survivor has exited"));
        let resident = davit_core::memory::resident_bytes(Some(fleet.survivor.host.pid()));
        assert!(
            resident <= Some(member::MEMORY_BUDGET),
            "the survivor passed its memory budget, with {resident:?} bytes"
        );
        fleet
            .members()
            .iter()
            .for_each(|member| member.record_ended_requests());
        sleep(Duration::from_secs(1)).await;
    }
}

/// Shows that the swaps and the bad orders reached the host.
fn check_faults_reached_survivor(metrics: &str) -> Finding {
    let sum = |name, labels: &[_]| metric_in(metrics, name, labels).unwrap_or_default();
    let [swaps, refusals, rollbacks] = ["swapped", "refused", "rolledBack"]
        .map(|outcome| sum("davit_revision_changes_total", &[("outcome", outcome)]));
    let [syncs, traps, timeouts] = ["total", "panics_total", "timeouts_total"].map(|suffix| {
        metric_in(
            metrics,
            &format!("controller_runtime_reconcile_{suffix}"),
            &[],
        )
        .unwrap_or_default()
    });
    let line = format!(
        "the survivor had {syncs} syncs, {traps} traps, {timeouts} missed deadlines, \
         {swaps} swaps, {refusals} refusals \
         and {rollbacks} rollbacks"
    );
    if [syncs, swaps, refusals].contains(&0.0) {
        Err(line)
    } else {
        Ok(line)
    }
}

fn check_terms(histories: &[terms::History]) -> Vec<Finding> {
    const SHOWN: usize = 10;
    let terms::Summary {
        terms,
        in_term,
        in_transit,
        frozen_in_transit,
        violations,
    } = terms::check(histories, RENEW_DEADLINE);
    let line = format!(
        "{in_term} writes in {terms} terms of {} processes; in transit: \
         {in_transit} at a term's end, \
         {frozen_in_transit} at a SIGSTOP; violations: {}",
        histories.len(),
        violations.len()
    );
    // A run without writes, or without a change of leader, has shown nothing.
    let summary = if violations.is_empty() && in_term > 0 && terms > 1 {
        Ok(line)
    } else {
        Err(line)
    };
    [summary]
        .into_iter()
        .chain(violations.into_iter().take(SHOWN).map(Err))
        .collect()
}
