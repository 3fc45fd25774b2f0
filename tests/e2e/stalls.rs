//! The Lease, the probes and signals while other threads are blocked or busy.

use std::{
    process::Command,
    sync::mpsc,
    time::{Duration, Instant},
};

use davit_host::{Manager, prelude::*};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::{sync::oneshot, time::sleep};

use crate::{
    manager::{ask, on_loopback},
    support::{Fault, Host, PATIENCE, Proxy, Scenario, Seen, args, eventually, http_get, rule},
};

const DROPPED_LINES: &str = "davit_log_lines_dropped_total";

async fn lease(scenario: &Scenario, wanted: impl Fn(&Value) -> bool) -> Value {
    let leases = scenario.objects("coordination.k8s.io/v1", "leases");
    leases.until("davit", |lease| wanted(&lease["spec"])).await["spec"].take()
}

/// Waits for two renewals, since one may be under way, and checks that the term has not changed.
async fn lease_is_renewed(scenario: &Scenario) {
    let mut last = lease(scenario, |_| true).await;
    for _ in 0..2 {
        let renewed = lease(scenario, |spec| spec["renewTime"] != last["renewTime"]).await;
        assert_eq!(renewed["acquireTime"], last["acquireTime"]);
        assert_eq!(renewed["holderIdentity"], last["holderIdentity"]);
        last = renewed;
    }
}

#[tokio::test]
async fn a_blocked_host_answers_probes_then_fails_liveness_and_gives_up_its_lease_until_it_runs() {
    let Some(scenario) = Scenario::for_replicas().await else {
        return;
    };
    let (mut options, mut election) = (Options::default(), Election::default());
    (election.lease_duration, election.renew_deadline) = (3 * PATIENCE, 2 * PATIENCE);
    election.retry_period = Duration::from_millis(200);
    (options.manager, options.election) = (on_loopback(), Some(election));
    options.connect.kubeconfig = Some(scenario.user.kubeconfig().into());
    (options.namespace, options.identity) = (Some(scenario.namespace.clone()), Some("me".into()));
    let ((blocks, blocked), (unblock, unblocked)) = (oneshot::channel(), mpsc::channel::<()>());
    let start = async move |cx: StartContext| {
        cx.run_context().gate().opened().await;
        blocks.send(cx.manager().clone()).ok();
        unblocked.recv().ok();
        cx.stopping().await;
        Ok(())
    };
    let run = tokio::task::spawn_blocking(move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        let run = async { Builder::new(options).build().await?.run(start).await };
        runtime
            .unwrap()
            .block_on(run)
            .map_err(|error| error.to_string())
    });
    let manager = blocked.await.unwrap();
    // Without a stop, a failed test would wait for the host for ever.
    let _stop = StopOnDrop(manager.clone());
    let liveness = async || ask(manager.probe_address(), "/livez").await;

    assert_eq!(liveness().await, (200, "ok".into()));
    lease_is_renewed(&scenario).await;

    lease(&scenario, |spec| spec["holderIdentity"] == "").await;
    assert_eq!(liveness().await.0, 500);
    let (_, cause) = ask(manager.probe_address(), "/livez/stalled-work").await;
    assert!(
        cause.contains("the main runtime has run no new task"),
        "{cause}"
    );

    drop(unblock);
    lease(&scenario, |spec| spec["holderIdentity"] == "me").await;
    assert_eq!(liveness().await, (200, "ok".into()));
    manager.stop();
    run.await.unwrap().unwrap();
}

struct StopOnDrop(Manager);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

#[tokio::test]
async fn a_check_that_blocks_holds_up_no_other_probe() {
    let manager = Manager::new(on_loopback()).await.unwrap();
    let (entered, mut has_entered) = tokio::sync::mpsc::unbounded_channel();
    let (unblock, unblocked) = mpsc::channel::<()>();
    let unblocked = parking_lot::Mutex::new(unblocked);
    let blocking = move || {
        entered.send(()).ok();
        unblocked.lock().recv().ok();
        Ok(())
    };
    manager.add_readiness_check("slow", blocking).unwrap();
    let (address, running) = (manager.probe_address(), manager.clone());
    let _run = davit_core::task::spawn(async move { running.start().await });

    let (readiness, ()) = tokio::join!(ask(address, "/readyz"), async {
        has_entered.recv().await;
        assert_eq!(ask(address, "/livez").await.0, 200);
        assert_eq!(ask(address, "/readyz?exclude=slow").await.0, 200);
        drop(unblock);
    });
    assert_eq!(readiness.0, 200);
}

/// Runs itself in a second process, which is the one that blocks.
#[tokio::test]
async fn sigterm_ends_a_process_whose_main_thread_is_blocked() {
    const IS_CHILD: &str = "E2E_BLOCK_MAIN_THREAD";
    if std::env::var_os(IS_CHILD).is_some() {
        let mut options = on_loopback();
        options.graceful_shutdown_timeout = Duration::from_millis(100);
        let manager = Manager::new(options).await.unwrap();
        manager.stop_on_signals().unwrap();
        let block = async |_: RunContext| {
            println!("the main thread is blocked");
            std::thread::sleep(2 * PATIENCE);
            Ok(())
        };
        manager.add("blocker", block).unwrap();
        return manager.start().await.unwrap();
    }
    let name = "stalls::sigterm_ends_a_process_whose_main_thread_is_blocked";
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([name, "--exact", "--nocapture"]);
    let child = Host::from_command(command.env(IS_CHILD, "1"));
    child.wait_for_log(&["the main thread is blocked"]).await;
    assert_eq!(child.stop().await.code(), Some(1));
}

/// Has the guest log until the host drops lines, which shows that the pipe and the buffer are full.
async fn overflow_the_log(scenario: &Scenario, host: &Host) {
    let dropped = async || host.metric(DROPPED_LINES, &[]).await.unwrap();
    let (before, names) = (dropped().await, ["n1", "n2", "n3", "n4"]);
    for name in names {
        scenario.tell(name, json!({"do": "noisy"})).await;
    }
    eventually("lines to be dropped", async || dropped().await > before).await;
    for name in names {
        scenario.tell(name, json!({"do": "noop"})).await;
    }
}

#[tokio::test]
async fn while_nobody_reads_the_log_lines_are_dropped_and_counted_and_the_host_works_and_stops() {
    let Some(scenario) = Scenario::for_replicas().await else {
        return;
    };
    let flags = args!["--leader-elect", "--leader-election-retry-period", "200ms"];
    let host = scenario.misbehave(flags).await;
    host.address("metrics").await;

    let unread = host.stop_reading_output().await;
    overflow_the_log(&scenario, &host).await;
    scenario.tell("good", json!({"do": "ok"})).await;
    let revision = scenario.revision("misbehave");
    scenario.wait_synced_by("good", &revision).await;
    assert_eq!(host.probe("/livez").await.status, 200);
    lease_is_renewed(&scenario).await;
    drop(unread);
    let notice = host.wait_for_log(&["log lines were dropped"]).await;
    assert!(notice["count"].as_u64() > Some(0), "{notice}");

    let unread = host.stop_reading_output().await;
    let cuts = host.limit_hits("logPerCall").await;
    scenario.tell("last", json!({"do": "noisy"})).await;
    let has_filled_the_pipe = async || host.limit_hits("logPerCall").await > cuts;
    eventually("the guest to fill the pipe", has_filled_the_pipe).await;
    host.signal(Signal::TERM);
    eventually("the host to exit", async || !host.is_running()).await;
    drop(unread);
    assert!(host.wait().await.success());
    lease(&scenario, |spec| spec["holderIdentity"] == "").await;
}

/// The version of the lists that the proxy makes up. Storing their objects would take minutes.
const MADE_UP_VERSION: &str = "999999999";

fn made_up_list(namespace: &str, count: usize, labels: Value, data: Value) -> Fault {
    let metadata = json!({
        "namespace": namespace, "name": "c-@", "uid": "u-@", "labels": labels,
        "resourceVersion": MADE_UP_VERSION,
    });
    let item = json!({"metadata": metadata, "data": data}).to_string();
    let items: Vec<_> = (0..count)
        .map(|number| item.replace('@', &number.to_string()))
        .collect();
    let list = format!(
        r#"{{"metadata":{{"resourceVersion":"{MADE_UP_VERSION}"}},"items":[{}]}}"#,
        items.join(",")
    );
    Fault::Answer(http::Response::new(list.into()))
}

fn asks_for(request: &Seen, verb: &str, selector_end: &str) -> bool {
    let selector = request.parameter("labelSelector");
    request.is(verb, "configmaps") && selector.is_some_and(|text| text.ends_with(selector_end))
}

/// `count` keys each list a watch, and then one relist brings `count` changes to that watch.
/// Returns the slowest probe, and the slowest reaction of another component.
async fn relist_under_readers(count: usize) -> Option<(Duration, Duration)> {
    let leases = rule(
        "coordination.k8s.io",
        "leases",
        "get list watch create update",
    );
    let scenario = Scenario::new(&[rule("", "configmaps", "list watch patch"), leases]).await?;
    let (proxy, namespace) = (
        Proxy::start(scenario.user.kubeconfig()).await,
        &scenario.namespace,
    );
    let steps = json!([{"rawList": ["inputs", [["namespace", namespace]]]}]).to_string();
    let orders = made_up_list(
        namespace,
        count,
        json!({"order": "main"}),
        json!({"steps": steps}),
    );
    let inputs = made_up_list(namespace, count, json!({"input": "x"}), json!({"k": "v"}));
    let follows_made_up_list = |request: &Seen| {
        request.is("watch", "configmaps")
            && request.parameter("resourceVersion") == Some(MADE_UP_VERSION)
    };
    let _quiet = proxy.on(follows_made_up_list, Fault::Stall);
    let _orders = proxy.on(|request| asks_for(request, "list", "main"), orders);
    let mut exercise = scenario.component("exercise");
    exercise["logLevel"] = "warn".into();
    let flags = args!["--kubeconfig", proxy.kubeconfig(), "--leader-elect"];
    let host = scenario.host(&[exercise, scenario.component("misbehave")], flags);
    host.ready().await;
    let mut synced = 0;
    while synced < count as u32 {
        host.wait_for_successes("exercise/main", synced + 1).await;
        synced = host.successes("exercise/main").await;
    }
    let (probes, revision) = (host.address("probes").await, scenario.revision("misbehave"));
    scenario.tell("first", json!({"do": "ok"})).await;
    scenario.wait_synced_by("first", &revision).await;

    let _inputs = proxy.on(|request| asks_for(request, "list", "input"), inputs);
    let is_old_watch =
        move |request: &Seen| asks_for(request, "watch", "input") && !follows_made_up_list(request);
    let _expired = proxy.on(is_old_watch, Fault::status(410, "Expired"));
    proxy.cut(is_old_watch).await;
    let (mut slowest_probe, mut slowest_reaction) = (Duration::ZERO, Duration::ZERO);
    let probe = async {
        for path in ["/livez", "/readyz"].into_iter().cycle() {
            let began = Instant::now();
            assert_eq!(http_get(probes, path).await.unwrap().status, 200);
            slowest_probe = slowest_probe.max(began.elapsed());
            sleep(Duration::from_millis(20)).await;
        }
    };
    let edit = async {
        let (mut rounds_after_relist, began) = (0, Instant::now());
        for round in 0.. {
            let name = format!("edit-{round}");
            scenario.tell(&name, json!({"do": "ok"})).await;
            let told = Instant::now();
            scenario.wait_synced_by(&name, &revision).await;
            slowest_reaction = slowest_reaction.max(told.elapsed());
            rounds_after_relist += u32::from(host.successes("exercise/main").await > synced);
            if rounds_after_relist == 10 {
                break;
            }
            assert!(began.elapsed() < PATIENCE, "the relist woke no reader");
        }
    };
    tokio::select! {
        () = probe => unreachable!(),
        () = edit => {}
    }
    assert_eq!(host.logged(&["lost the lease"]), [Value::Null; 0]);
    println!("{count} readers: probe {slowest_probe:.1?}, reaction {slowest_reaction:.1?}");
    Some((slowest_probe, slowest_reaction))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_relist_under_many_readers_holds_up_neither_probes_nor_another_component() {
    if let Some((probe, reaction)) = relist_under_readers(2000).await {
        assert!(probe < Duration::from_secs(5) && reaction < Duration::from_secs(10));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "its bounds need an optimised host and an idle machine"]
async fn with_20000_readers_and_changes_probes_take_under_100_ms_and_a_reaction_under_1_s() {
    let (probe, reaction) = relist_under_readers(20_000).await.expect("a cluster");
    assert!(probe < Duration::from_millis(100) && reaction < Duration::from_secs(1));
}
