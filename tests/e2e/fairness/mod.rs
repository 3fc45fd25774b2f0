//! Guests that hog the CPU hold up neither the host nor other components.

mod benchmark;

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{
    Host, Process, Scenario, another_build, args, eventually, guest, rule, wat_guests::WatGuest,
};

const CPU_SECONDS: &str = "davit_component_cpu_seconds_total";

fn cores() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

/// With what `misbehave` and an election need.
async fn scenario() -> Option<Scenario> {
    let leases = rule(
        "coordination.k8s.io",
        "leases",
        "get list watch create update",
    );
    Scenario::new(&[rule("", "configmaps", "list watch patch"), leases]).await
}

/// A component that spins in this many syncs at once.
fn spinner(scenario: &Scenario, name: &str, syncs: usize) -> Value {
    let keys: Vec<_> = (0..syncs)
        .map(|number| json!({"name": format!("key-{number}")}))
        .collect();
    let declaration =
        json!({"controllers": [{"name": "main", "workers": syncs, "initialKeys": keys}]});
    scenario.put(
        &format!("{name}.wasm"),
        WatGuest::declaring(declaration)
            .on_sync("(loop br 0)")
            .build(),
    );
    scenario.component(name)
}

async fn cpu_seconds(host: &Host, component: &str) -> f64 {
    host.metric(CPU_SECONDS, &[("component", component)])
        .await
        .unwrap_or_default()
}

/// `misbehave` with other components nested in it, which are compiled but never run.
fn large_component(tag: &str) -> Vec<u8> {
    const NESTED_COMPONENT: u8 = 4;
    let (mut wasm, padding) = (
        another_build("misbehave", tag),
        std::fs::read(guest("reloader")).unwrap(),
    );
    for _ in 0..(8 * cores()).min(100) {
        wasm.push(NESTED_COMPONENT);
        // The length, in five bytes of LEB128.
        wasm.extend((0..5).map(|byte| {
            (padding.len() >> (7 * byte)) as u8 & 0x7f | if byte < 4 { 0x80 } else { 0 }
        }));
        wasm.extend(&padding);
    }
    wasm
}

#[tokio::test]
async fn the_lease_is_renewed_probes_answer_and_others_sync_while_guests_spin_and_a_large_component_compiles()
 {
    let Some(scenario) = scenario().await else {
        return;
    };
    let spinning = (4 * cores()).min(256);
    let mut components = vec![scenario.component("misbehave")];
    let flags = args![
        "--leader-elect",
        "--leader-election-retry-period",
        "200ms",
        "--sync-timeout",
        "10m"
    ];
    let host = scenario.host(&components, flags);
    host.ready().await;
    components.push(spinner(&scenario, "spinner", spinning));
    scenario.configure(&components);
    host.wait_for_active_syncs(spinning as u32).await;

    scenario.put("misbehave.wasm", large_component(&scenario.namespace));
    let compiler = eventually("a compiler", async || {
        Process::children_of(host.pid()).pop()
    })
    .await;
    let (leases, spun) = (
        scenario.objects("coordination.k8s.io/v1", "leases"),
        cpu_seconds(&host, "spinner").await,
    );
    let first = leases.get("davit").await["spec"].take();
    for name in ["one", "two", "three"] {
        let before = leases.get("davit").await;
        scenario.tell(name, json!({"do": "ok"})).await;
        eventually("another controller to sync", async || {
            scenario.synced_by(name).await
        })
        .await;
        for path in ["/livez", "/readyz"] {
            let reply = tokio::time::timeout(Duration::from_secs(10), host.probe(path)).await;
            assert_eq!(reply.expect("the probe answers").status, 200);
        }
        let renewed = leases
            .until("davit", |lease| {
                lease["spec"]["renewTime"] != before["spec"]["renewTime"]
            })
            .await;
        assert_eq!(renewed["spec"]["acquireTime"], first["acquireTime"]);
    }
    assert!(
        compiler.is_alive(),
        "the compile ended too soon to show anything"
    );
    assert!(cpu_seconds(&host, "spinner").await > spun);
    assert_eq!(host.logged(&["lost the lease"]), [Value::Null; 0]);
}

#[tokio::test]
async fn a_component_gets_no_more_cpu_for_having_more_workers() {
    let Some(scenario) = scenario().await else {
        return;
    };
    let few = cores().min(16);
    let components = [
        spinner(&scenario, "greedy", 16 * few),
        spinner(&scenario, "modest", few),
    ];
    let mut command = Host::command(args![
        "--config",
        scenario.path("config.yaml"),
        "--sync-timeout",
        "10m"
    ]);
    scenario.configure(&components);
    // The number of guest threads.
    let host = Host::from_command(command.env("TOKIO_WORKER_THREADS", few.to_string()));
    host.wait_for_active_syncs(17 * few as u32).await;

    let both = async || {
        [
            cpu_seconds(&host, "greedy").await,
            cpu_seconds(&host, "modest").await,
        ]
    };
    let before = both().await;
    let [greedy, modest] = eventually("them to use some CPU", async || {
        let now = both().await;
        Some([now[0] - before[0], now[1] - before[1]])
            .filter(|[greedy, modest]| greedy + modest > few as f64)
    })
    .await;
    assert!(
        greedy < 3.0 * modest && modest < 3.0 * greedy,
        "{greedy} s against {modest} s"
    );
}
