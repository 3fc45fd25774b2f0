//! Go operators as components, beside their native builds.

use std::{
    fs,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use serde_json::json;
use tokio::time::sleep;

use super::{
    Arena, Size,
    contender::{Running, free_address, settle},
    report::Report,
};
use crate::{
    go::Operator,
    import_stacks,
    support::{Cluster, Host, Process, args, files_in, with_section},
};

const NATIVE: &str = "Go";
const OPERATORS: usize = 10;

pub async fn measure(report: &mut Report, cluster: Cluster, size: Size) {
    let shop = Operator::built("shop").expect("the benchmark needs the Go operators");
    let file = report.row("Go: the scaffolded operator's file", "MiB");
    for (who, suffix) in [("Davit", ".wasm"), (NATIVE, "")] {
        report.add(
            &file,
            who,
            shop.file(suffix).metadata().unwrap().len() as f64 / f64::from(1 << 20),
        );
    }
    compile(report, &shop).await;
    start_instances(report, &shop).await;
    idle_reconciles(report, &shop, cluster, size).await;
    watch_pods(report, cluster, size).await;
}

async fn compile(report: &mut Report, shop: &Operator) {
    let (time, memory) = (
        report.row("Go: a cold compile", "s"),
        report.row("Go: the compiler's peak", "MiB"),
    );
    let (cache, began, mut peak) = (tempfile::tempdir().unwrap(), Instant::now(), 0);
    let host = Host::spawn(args![
        "compile",
        "--component",
        shop.file(".wasm"),
        "--cache-dir",
        cache.path()
    ]);
    while host.is_running() {
        for child in Process::children_of(host.pid()) {
            let status =
                fs::read_to_string(format!("/proc/{}/status", child.pid)).unwrap_or_default();
            let kib = status
                .split_once("VmHWM:")
                .and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
            peak = peak.max(kib.unwrap_or(0_u32));
        }
        sleep(Duration::from_millis(50)).await;
    }
    assert!(host.wait().await.success() && peak > 0);
    report.add(&time, "Davit", began.elapsed().as_secs_f64());
    report.add(&memory, "Davit", f64::from(peak) / 1024.0);
}

async fn start_instances(report: &mut Report, shop: &Operator) {
    let row = report.row("Go: start an instance and run `main`", "ms");
    let (code, settings) =
        import_stacks::compiled(&shop.file(".wasm"), &shop.file("-cache"), "shop", json!({})).await;
    for _ in 0..21 {
        let began = Instant::now();
        let guest = davit_wasm::Guest::set_up(code.clone(), settings.clone())
            .await
            .unwrap();
        report.add(&row, "Davit", began.elapsed().as_secs_f64() * 1e3);
        assert_eq!(guest.declaration().webhooks.len(), 2);
    }
}

/// Each reconcile reads its object, and asks to run again at once.
async fn idle_reconciles(report: &mut Report, shop: &Operator, cluster: Cluster, size: Size) {
    let (arena, row) = (
        Arena::new(cluster, "noop").await,
        report.row("Go: a reconcile with nothing to do", "µs of CPU"),
    );
    let crd = fs::read_to_string(&files_in(&shop.file("-config/crd/bases"), "yaml")[0]).unwrap();
    davit_testkit::apply_yaml(&cluster.client(), &crd)
        .await
        .unwrap();
    arena
        .scenario
        .user
        .grant(
            None,
            &[crate::support::rule(
                "shop.example.com",
                "orders",
                "list watch",
            )],
        )
        .await;
    for number in 0..size.edits {
        let metadata = json!({"name": format!("order-{number}"), "labels": {"again": "yes"}});
        let order = json!({"apiVersion": "shop.example.com/v1", "kind": "Order", "metadata": metadata, "spec": {"foo": "apples"}});
        arena
            .scenario
            .objects("shop.example.com/v1", "orders")
            .create(order)
            .await;
    }
    let (mut component, cache) = (shop.component(), shop.file("-cache"));
    component["env"] = json!({"ENABLE_WEBHOOKS": "false"});
    for who in ["Davit", NATIVE].repeat(size.rounds) {
        let running = if who == NATIVE {
            let (mut command, metrics) = (
                shop.native(arena.scenario.user.kubeconfig()),
                free_address(),
            );
            command.env("ENABLE_WEBHOOKS", "false").args([
                "--metrics-secure=false",
                "--health-probe-bind-address=0",
                &format!("--metrics-bind-address={metrics}"),
            ]);
            Running::at(&mut command, metrics).await
        } else {
            Running::davit(
                &arena,
                std::slice::from_ref(&component),
                &["--cache-dir", cache.to_str().unwrap()],
            )
            .await
        };
        running.reaches(4 * size.edits, Running::syncs).await;
        let (cpu, syncs) = (running.cpu_seconds(), running.syncs().await);
        settle().await;
        report.add(
            &row,
            who,
            (running.cpu_seconds() - cpu) * 1e6 / (running.syncs().await - syncs) as f64,
        );
        assert_eq!(
            running
                .count("controller_runtime_reconcile_errors_total", &[])
                .await,
            0
        );
    }
}

/// No two operators share code, as different ones would not.
async fn watch_pods(report: &mut Report, cluster: Cluster, size: Size) {
    let (probe, arena) = (
        Operator::built("probe").unwrap(),
        Arena::new(cluster, "noop").await,
    );
    let (scenario, count) = (&arena.scenario, OPERATORS.min(size.components / 5));
    let rows = [("memory (PSS)", "Pss"), ("anonymous memory", "Anonymous")].map(|(what, field)| {
        let work = format!("Go: {what} of {count} operators on {} Pods", size.objects);
        (report.row(&work, "MiB"), field)
    });
    scenario
        .user
        .grant(None, &[crate::support::rule("", "pods", "list watch")])
        .await;
    let (pods, env) = (
        scenario.objects("v1", "pods"),
        Vec::from_iter(
            (0..10).map(|n| json!({"name": format!("SETTING_{n}"), "value": "x".repeat(30)})),
        ),
    );
    let create = |number| {
        let container = json!({"name": "main", "image": "example/work:1", "env": env, "ports": [{"containerPort": 80}], "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}}});
        pods.create(json!({"metadata": {"name": format!("pod-{number}"), "labels": {"app": "work"}}, "spec": {"containers": [container]}}))
    };
    stream::iter(0..size.objects)
        .map(create)
        .buffer_unordered(16)
        .count()
        .await;

    let (mut components, mut natives) = (Vec::new(), Vec::new());
    for number in 0..count {
        let (name, metrics) = (format!("operator-{number}"), free_address());
        scenario.put(
            &format!("{name}.wasm"),
            with_section(fs::read(probe.file(".wasm")).unwrap(), &name),
        );
        components.push(json!({"source": scenario.path(&format!("{name}.wasm")), "args": ["-pods", "-namespace", scenario.namespace]}));
        fs::copy(probe.file(""), scenario.path(&name)).unwrap();
        let mut command = std::process::Command::new(scenario.path(&name));
        command
            .env_clear()
            .env("KUBECONFIG", scenario.user.kubeconfig());
        let native = Running::at(
            command.args([
                "-pods",
                "-namespace",
                &scenario.namespace,
                &format!("-metrics={metrics}"),
            ]),
            metrics,
        )
        .await;
        native.reaches(size.objects, Running::syncs).await;
        natives.push(native);
    }
    scenario.configure(&components);
    let cache = scenario.path("cache");
    let flags = ["--cache-dir", cache.to_str().unwrap(), "--cache-size=4Gi"];
    // The native operators rest meanwhile, and so give back what they no longer need.
    crate::support::Answer::of(
        "compile",
        args!["--config", scenario.path("config.yaml")]
            .into_iter()
            .chain(flags.map(Into::into)),
    )
    .success();
    for (row, field) in &rows {
        let each = natives
            .iter()
            .map(|native| native.memory("smaps_rollup", field));
        report.add(row, NATIVE, each.sum());
    }
    drop(natives);
    let host = Running::davit(&arena, &components, &flags).await;
    host.reaches(count * size.objects, Running::syncs).await;
    settle().await;
    for (row, field) in &rows {
        report.add(row, "Davit", host.memory("smaps_rollup", field));
    }
}
