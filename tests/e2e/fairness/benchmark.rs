//! One host, measured while it is calm and then in a storm of bad guests.

use std::time::Duration;

use futures::TryStreamExt;
use k8s_openapi::{api::coordination::v1::Lease, jiff::Timestamp};
use kube::api::{Api, WatchEvent, WatchParams};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::{CPU_SECONDS, cores, scenario};
use crate::support::{Host, PATIENCE, SYNCED_BY, Scenario, args, http_get, metric_in};

const CALM: Duration = Duration::from_secs(15);
const STORM: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(50);
const SPINNERS: usize = 8;
/// All that `misbehave` has workers for.
const SYNCS_OF_A_SPINNER: u32 = 4;
const RETRY_PERIOD: Duration = Duration::from_secs(2);

/// What is timed, the aim for its worst, and the bound past which the run fails.
const TIMINGS: [(&str, Duration, Duration); 3] = [
    ("probe", Duration::from_millis(100), Duration::from_secs(1)),
    (
        "healthy controller's reaction",
        Duration::from_secs(1),
        Duration::from_secs(10),
    ),
    (
        "time between lease renewals",
        Duration::from_secs(10),
        Duration::from_secs(10),
    ),
];

struct Phase {
    /// Sorted, and in the order of `TIMINGS`.
    times: [Vec<Duration>; 3],
    /// `/metrics`, from the start to the end.
    scrapes: Vec<String>,
    length: Duration,
}

impl Phase {
    async fn measure(host: &Host, healthy: &Scenario, length: Duration) -> Self {
        let (probes, metrics) = (host.address("probes").await, host.address("metrics").await);
        let (start, mut scrapes) = (Instant::now(), Vec::new());
        let end = start + length;
        let probe = repeat(end, async || {
            assert_eq!(http_get(probes, "/readyz").await.unwrap().status, 200)
        });
        let scrape = async {
            while Instant::now() < end {
                scrapes.push(http_get(metrics, "/metrics").await.unwrap().body);
                sleep(5 * PAUSE).await;
            }
        };
        let (probes, reactions, renewals, ()) = tokio::join!(
            probe,
            reactions(healthy, end),
            renewals(healthy, end),
            scrape
        );
        scrapes.push(host.metrics().await);
        let mut times = [probes, reactions, renewals];
        times.iter_mut().for_each(|it| it.sort());
        Self {
            times,
            scrapes,
            length: start.elapsed(),
        }
    }

    fn rise(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let value =
            |scrape: Option<&String>| metric_in(scrape.unwrap(), name, labels).unwrap_or_default();
        value(self.scrapes.last()) - value(self.scrapes.first())
    }

    fn cores_used(&self, component: &str) -> f64 {
        self.rise(CPU_SECONDS, &[("component", component)]) / self.length.as_secs_f64()
    }

    fn most_mib(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.scrapes
            .iter()
            .filter_map(|it| metric_in(it, name, labels))
            .fold(0.0, f64::max)
            / f64::from(1 << 20)
    }
}

/// Times `action`, again and again.
async fn repeat(end: Instant, mut action: impl AsyncFnMut()) -> Vec<Duration> {
    let mut times = Vec::new();
    while Instant::now() < end {
        let started = Instant::now();
        timeout(PATIENCE, action()).await.expect("it ends");
        times.push(started.elapsed());
        sleep(PAUSE).await;
    }
    times
}

/// From sending an edit that takes the annotation away, to seeing it back in a watch.
async fn reactions(healthy: &Scenario, end: Instant) -> Vec<Duration> {
    let (objects, api) = (healthy.objects("v1", "configmaps"), healthy.config_maps());
    let version = api
        .get("object")
        .await
        .unwrap()
        .metadata
        .resource_version
        .unwrap();
    let mut changes = Box::pin(api.watch(&WatchParams::default(), &version).await.unwrap());
    repeat(end, async || {
        objects
            .merge("object", json!({"metadata": {"annotations": null}}))
            .await;
        loop {
            match changes.try_next().await.unwrap() {
                Some(WatchEvent::Modified(it))
                    if json!(it)["metadata"]["annotations"][SYNCED_BY].is_string() =>
                {
                    break;
                }
                Some(WatchEvent::Modified(_) | WatchEvent::Bookmark(_)) => {}
                other => panic!("an edit was followed by {other:?}"),
            }
        }
    })
    .await
}

/// By the times in the Lease. A renewal that is overdue at the end counts too.
async fn renewals(healthy: &Scenario, end: Instant) -> Vec<Duration> {
    let (leases, mut times) = (
        Api::<Lease>::namespaced(healthy.cluster.client(), &healthy.namespace),
        Vec::new(),
    );
    while Instant::now() < end {
        times.push(
            leases
                .get("davit")
                .await
                .unwrap()
                .spec
                .unwrap()
                .renew_time
                .unwrap()
                .0,
        );
        sleep(RETRY_PERIOD / 4).await;
    }
    times.dedup();
    times.push(Timestamp::now());
    times
        .array_windows()
        .map(|[earlier, later]| later.duration_since(*earlier).unsigned_abs())
        .collect()
}

/// Edits an order again and again, since backoff would soon quieten its guest.
async fn pester(scenario: &Scenario, task: &str) {
    for edit in 0_u64.. {
        scenario
            .tell("object", json!({"do": task, "edit": edit.to_string()}))
            .await;
        sleep(4 * PAUSE).await;
    }
}

fn print(calm: &Phase, storm: &Phase, components: &[&str]) {
    println!(
        "\non {} cores; the storm has {SPINNERS} components with {SYNCS_OF_A_SPINNER} spinning syncs each",
        cores()
    );
    println!(
        "{:37}{:>7}{:>10}{:>10}{:>10}",
        "", "samples", "median", "p99", "worst"
    );
    for (index, (name, aim, _)) in TIMINGS.into_iter().enumerate() {
        let [before, during] = [("calm", calm), ("storm", storm)].map(|(label, phase)| {
            let times = &phase.times[index];
            let [median, p99, worst] =
                [50, 99, 100].map(|it| times[(times.len() * it).div_ceil(100) - 1]);
            println!(
                "{name:31}{label:6}{:7}{median:>10.1?}{p99:>10.1?}{worst:>10.1?}",
                times.len()
            );
            [median, p99, worst]
        });
        let [median, p99, worst] = [0, 1, 2].map(|it| during[it].div_duration_f64(before[it]));
        let verdict = if during[2] <= aim { "met" } else { "MISSED" };
        println!(
            "{name:31}{:13}{median:9.1}x{p99:9.1}x{worst:9.1}x   aim of {aim:?} {verdict}",
            "ratio"
        );
    }
    println!(
        "\n{:12}{:>14}{:>14}{:>14}{:>14}",
        "", "cores, calm", "cores, storm", "MiB, calm", "MiB, storm"
    );
    let row = |name: &str, [a, b]: [f64; 2], [c, d]: [f64; 2]| {
        println!("{name:12}{a:14.3}{b:14.3}{c:14.1}{d:14.1}")
    };
    let phases = [calm, storm];
    for name in components {
        let memory =
            phases.map(|it| it.most_mib("davit_component_memory_bytes", &[("component", name)]));
        row(name, phases.map(|it| it.cores_used(name)), memory);
    }
    row(
        "the process",
        phases.map(|it| it.rise("process_cpu_seconds_total", &[]) / it.length.as_secs_f64()),
        phases.map(|it| it.most_mib("process_resident_memory_bytes", &[])),
    );
}

#[tokio::test]
#[ignore = "a measurement, for a quiet machine: tests/fairness.sh"]
async fn run() {
    let healthy = scenario()
        .await
        .expect("the benchmark needs etcd and kube-apiserver");
    let other = async || Scenario::on(healthy.cluster, &[]).await;
    let (spinning, panicking, hoarding) = (other().await, other().await, other().await);
    let spinners: Vec<_> = (1..=SPINNERS).map(|it| format!("spinner-{it}")).collect();
    let mut roles = vec![
        ("healthy", &healthy),
        ("panicker", &panicking),
        ("hoarder", &hoarding),
    ];
    roles.extend(spinners.iter().map(|name| (name.as_str(), &spinning)));
    let component = |(name, scenario): &(&str, &Scenario)| {
        let mut component = scenario.component("misbehave");
        component["name"] = Value::from(*name);
        component
    };
    let components: Vec<_> = roles.iter().map(component).collect();
    let host = healthy.host(
        &components,
        args!["--leader-elect", "--sync-timeout", "10m"],
    );
    host.ready().await;
    healthy.tell("object", json!({"do": "ok"})).await;
    healthy
        .wait_synced_by("object", &healthy.revision("misbehave"))
        .await;

    let calm = Phase::measure(&host, &healthy, CALM).await;
    let storm = async {
        for number in 0..SYNCS_OF_A_SPINNER {
            spinning
                .tell(&format!("object-{number}"), json!({"do": "spin"}))
                .await;
        }
        std::future::pending::<()>().await;
    };
    // The storm's onset is measured too.
    let storm = tokio::select! {
        phase = Phase::measure(&host, &healthy, STORM) => phase,
        _ = async { tokio::join!(storm, pester(&panicking, "panic"), pester(&hoarding, "alloc")) } => unreachable!(),
    };
    let lost_leases = host.logged(&["lost the lease"]).len();
    // Now, or a failure would print its whole log.
    drop(host);
    print(
        &calm,
        &storm,
        &roles.iter().map(|(name, _)| *name).collect::<Vec<_>>(),
    );
    let traps = ["panicker/main", "hoarder/main"].map(|it| {
        storm.rise(
            "controller_runtime_reconcile_panics_total",
            &[("controller", it)],
        )
    });
    println!(
        "\nthe panicker trapped {} times and the hoarder {}; leases lost: {lost_leases}",
        traps[0], traps[1]
    );

    assert_eq!(lost_leases, 0);
    for ((name, _, bound), times) in TIMINGS.iter().zip(&storm.times) {
        assert!(
            times.last().is_some_and(|worst| worst < bound),
            "{name}: the worst is over {bound:?}"
        );
    }
    assert!(
        traps.iter().all(|it| *it >= 3.0),
        "the panicker or the hoarder was idle"
    );
    let process = storm.rise("process_cpu_seconds_total", &[]) / storm.length.as_secs_f64();
    for name in &spinners {
        let controller = format!("{name}/main");
        let active = storm.rise(
            "controller_runtime_active_workers",
            &[("controller", &controller)],
        );
        assert_eq!(
            active,
            f64::from(SYNCS_OF_A_SPINNER),
            "{name} did not spin to the end"
        );
        assert!(
            storm.cores_used(name) > process / SPINNERS as f64 / 4.0,
            "{name} got under a quarter of its share"
        );
    }
}
