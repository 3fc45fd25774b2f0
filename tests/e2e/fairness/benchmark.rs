//! Measures one host twice: calm, and in a "storm" of guests that spin, panic and allocate.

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
/// One for each worker of `misbehave`.
const SYNCS_OF_A_SPINNER: u32 = 4;
const RETRY_PERIOD: Duration = Duration::from_secs(2);

/// What is timed, and the time at which the run fails.
const TIMINGS: [(&str, Duration); 3] = [
    ("probe", Duration::from_secs(1)),
    ("healthy controller's reaction", Duration::from_secs(10)),
    ("time between lease renewals", Duration::from_secs(10)),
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
        times.iter_mut().for_each(|samples| samples.sort());
        Self {
            times,
            scrapes,
            length: start.elapsed(),
        }
    }

    fn increase(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let value =
            |scrape: Option<&String>| metric_in(scrape.unwrap(), name, labels).unwrap_or_default();
        value(self.scrapes.last()) - value(self.scrapes.first())
    }

    fn cores_used(&self, component: &str) -> f64 {
        self.increase(CPU_SECONDS, &[("component", component)]) / self.length.as_secs_f64()
    }

    fn peak_mib(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.scrapes
            .iter()
            .filter_map(|scrape| metric_in(scrape, name, labels))
            .fold(0.0, f64::max)
            / f64::from(1 << 20)
    }
}

/// Times `action`, again and again.
async fn repeat(end: Instant, mut action: impl AsyncFnMut()) -> Vec<Duration> {
    let mut times = Vec::new();
    while Instant::now() < end {
        let started = Instant::now();
        timeout(PATIENCE, action())
            .await
            .expect("the timed action finishes");
        times.push(started.elapsed());
        sleep(PAUSE).await;
    }
    times
}

/// The times from removing the annotation until a watch shows that it has been restored.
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
                Some(WatchEvent::Modified(object))
                    if json!(object)["metadata"]["annotations"][SYNCED_BY].is_string() =>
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

/// The times between renewals, as the Lease records them. A renewal that is overdue at the end
/// counts too.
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

/// Edits an object again and again, since backoff would soon leave the failing guest idle.
async fn keep_editing(scenario: &Scenario, task: &str) {
    for edit in 0_u64.. {
        scenario
            .tell("object", json!({"do": task, "edit": edit.to_string()}))
            .await;
        sleep(4 * PAUSE).await;
    }
}

fn print(calm: &Phase, storm: &Phase, components: &[&str]) {
    println!(
        "\non {} cores; the storm has {SPINNERS} components with {SYNCS_OF_A_SPINNER} spinning \
         syncs each",
        cores()
    );
    println!(
        "{:37}{:>7}{:>10}{:>10}{:>10}",
        "", "samples", "median", "p99", "worst"
    );
    for (index, (name, _)) in TIMINGS.into_iter().enumerate() {
        let [before, during] = [("calm", calm), ("storm", storm)].map(|(label, phase)| {
            let times = &phase.times[index];
            let [median, p99, worst] =
                [50, 99, 100].map(|percent| times[(times.len() * percent).div_ceil(100) - 1]);
            println!(
                "{name:31}{label:6}{:7}{median:>10.1?}{p99:>10.1?}{worst:>10.1?}",
                times.len()
            );
            [median, p99, worst]
        });
        let [median, p99, worst] =
            [0, 1, 2].map(|column| during[column].div_duration_f64(before[column]));
        println!("{name:31}{:13}{median:9.1}x{p99:9.1}x{worst:9.1}x", "ratio");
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
        let memory = phases
            .map(|phase| phase.peak_mib("davit_component_memory_bytes", &[("component", name)]));
        row(name, phases.map(|phase| phase.cores_used(name)), memory);
    }
    row(
        "the process",
        phases.map(|phase| {
            phase.increase("process_cpu_seconds_total", &[]) / phase.length.as_secs_f64()
        }),
        phases.map(|phase| phase.peak_mib("process_resident_memory_bytes", &[])),
    );
}

#[tokio::test]
#[ignore = "a measurement, for a quiet machine: tests/fairness.sh"]
async fn run() {
    let healthy = scenario()
        .await
        .expect("the benchmark needs etcd and kube-apiserver");
    let other = async || Scenario::on(healthy.cluster, &[]).await;
    let (spinning, panicking, allocating) = (other().await, other().await, other().await);
    let spinners: Vec<_> = (1..=SPINNERS)
        .map(|number| format!("spinner-{number}"))
        .collect();
    let mut roles = vec![
        ("healthy", &healthy),
        ("panicker", &panicking),
        ("allocator", &allocating),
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
        args![
            "--leader-elect",
            "--sync-timeout",
            "10m",
            crate::bench::NO_THROTTLE
        ],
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
    // The start of the storm is measured too.
    let storm = tokio::select! {
        phase = Phase::measure(&host, &healthy, STORM) => phase,
        _ = async { tokio::join!(storm, keep_editing(&panicking, "panic"), keep_editing(&allocating, "alloc")) } => unreachable!(),
    };
    let lost_leases = host.logged(&["lost the lease"]).len();
    // Drop the host now, or a failed assertion would print its whole log.
    drop(host);
    print(
        &calm,
        &storm,
        &roles.iter().map(|(name, _)| *name).collect::<Vec<_>>(),
    );
    let traps = ["panicker/main", "allocator/main"].map(|controller| {
        storm.increase(
            "controller_runtime_reconcile_panics_total",
            &[("controller", controller)],
        )
    });
    println!(
        "\nthe panicker trapped {} times and the allocator {}; leases lost: {lost_leases}",
        traps[0], traps[1]
    );

    assert_eq!(lost_leases, 0);
    for ((name, bound), times) in TIMINGS.iter().zip(&storm.times) {
        assert!(
            times.last().is_some_and(|worst| worst < bound),
            "{name}: the worst is over {bound:?}"
        );
    }
    assert!(
        traps.iter().all(|count| *count >= 3.0),
        "the panicker or the allocator was idle"
    );
    let process = storm.increase("process_cpu_seconds_total", &[]) / storm.length.as_secs_f64();
    for name in &spinners {
        let controller = format!("{name}/main");
        let active = storm.increase(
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
