//! Two hosts under steady edits and seeded faults, for as long as is asked. docs/testing.md has the method.

mod convergence;
mod fleet;
mod growth;
mod member;
mod schedule;
mod terms;
mod workload;

use std::{cell::Cell, env, fmt::Debug, sync::atomic::Ordering::Relaxed, time::Duration};

use davit_core::task::catch_panic;
use davit_host::units::parse_positive_duration;
use fastrand::Rng;
use tokio::time::{Instant, sleep};

use self::{
    fleet::Fleet, growth::Sample, member::RENEW_DEADLINE, schedule::Round, workload::Workload,
};
use crate::support::{OwnCluster, metric_in};

/// Edits go on for this long after a round's faults, so that some are not covered by a resync.
const AFTERMATH: Duration = Duration::from_secs(2);

/// A line of the summary, which is an error if the run fails for it.
type Finding = Result<String, String>;

// Threads of their own keep the proxies' clocks clear of the rest of the test.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "takes a minute or more: tests/soak.sh"]
async fn run() {
    let seed = env::var("SOAK_SEED").map_or(fastrand::u32(..).into(), |it| {
        it.parse().expect("the seed is a number")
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
    findings.extend(judge_terms(&fleet.end().await));
    findings.extend(
        growth::judge(&samples)
            .into_iter()
            .map(|it| it.map(of_the_elder).map_err(of_the_elder)),
    );
    // Now, or the hosts would print their whole logs.
    drop(fleet);

    println!("summary of seed {seed}:");
    for finding in &findings {
        println!(
            "{}",
            finding.as_ref().map_or_else(
                |it| format!("  FAILED  {it}"),
                |it| format!("  ok      {it}")
            )
        );
    }
    let table: Vec<_> = samples
        .iter()
        .map(|[mib, threads, fds]| format!("{mib:.1},{threads},{fds}\n"))
        .collect();
    std::fs::write(
        logs.join("elder.csv"),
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

fn of_the_elder(line: String) -> String {
    format!("the elder's {line}")
}

/// Runs rounds until the time is up. The first is always completed.
async fn soak(fleet: &Fleet, mut rng: Rng, length: Duration) -> Vec<Finding> {
    let (end, mut edits) = (Instant::now() + length, rng.fork());
    let (mut rounds, mut faults, mut objects, mut slowest) = (0, 0, 0, Duration::ZERO);
    while rounds == 0 || Instant::now() < end {
        let (round, editing) = (Round::draw(&mut rng), Cell::new(true));
        let go_on = || rounds == 0 || Instant::now() < end;
        let disturb = async {
            let (outages, upsets) = tokio::join!(
                one_by_one(fleet, &round.outages, go_on, async |it| fleet
                    .suffer_outage(it)
                    .await),
                one_by_one(fleet, &round.upsets, go_on, async |it| fleet
                    .suffer_upset(it)
                    .await),
            );
            faults += outages + upsets;
            sleep(AFTERMATH).await;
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
        elders_trials(&fleet.elder.read("/metrics").await),
    ]
}

/// Returns how many it did.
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

/// With the time of day too, which is what the hosts' logs have.
fn announce(fleet: &Fleet, news: &str) {
    let (now, since) = (
        k8s_openapi::jiff::Timestamp::now(),
        fleet.began.elapsed().as_secs_f64(),
    );
    println!("{} {since:7.1}s  {news}", now.strftime("%T"));
}

/// Samples the elder each second, for ever.
async fn observe(fleet: &Fleet, samples: &mut Vec<Sample>) {
    loop {
        samples.push(growth::sample(fleet.elder.host.pid()).expect("the elder has exited"));
        fleet.members().iter().for_each(|it| it.take_notes());
        sleep(Duration::from_secs(1)).await;
    }
}

/// Shows that the swaps and the pranks reached the host.
fn elders_trials(metrics: &str) -> Finding {
    let sum = |name, labels: &[_]| metric_in(metrics, name, labels).unwrap_or_default();
    let [swaps, refusals, rollbacks] = ["swapped", "refused", "rolledBack"]
        .map(|it| sum("davit_revision_changes_total", &[("outcome", it)]));
    let [syncs, traps, timeouts] = ["total", "panics_total", "timeouts_total"].map(|it| {
        metric_in(metrics, &format!("controller_runtime_reconcile_{it}"), &[]).unwrap_or_default()
    });
    let line = format!(
        "the elder had {syncs} syncs, {traps} traps, {timeouts} missed deadlines, {swaps} swaps, {refusals} refusals \
         and {rollbacks} rollbacks"
    );
    if [syncs, swaps, refusals].contains(&0.0) {
        Err(line)
    } else {
        Ok(line)
    }
}

fn judge_terms(histories: &[terms::History]) -> Vec<Finding> {
    const SHOWN: usize = 10;
    let terms::Verdict {
        terms,
        in_term,
        in_transit,
        frozen_in_transit,
        violations,
    } = terms::judge(histories, RENEW_DEADLINE);
    let line = format!(
        "{in_term} writes in {terms} terms of {} processes; in transit: {in_transit} at a term's end, \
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
