//! The manager and its two servers, in this process and over real sockets.

use std::{
    io::Write,
    net::{SocketAddr, TcpListener},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use axum::routing::get;
use davit_core::{
    supervisor::{Refused, RunContext, RunError},
    task::{self, Task},
};
use davit_host::{Manager, ManagerError, ManagerOptions};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tracing::Dispatch;

use crate::support::{PATIENCE, http_get};

pub(crate) fn on_loopback() -> ManagerOptions {
    let mut options = ManagerOptions::default();
    options.probe_address = Some("127.0.0.1:0".parse().unwrap());
    options.metrics_address = options.probe_address.clone();
    options
}

pub(crate) async fn ended<T>(run: Task<T>) -> T {
    tokio::time::timeout(PATIENCE, run)
        .await
        .expect("the run did not end")
        .unwrap()
}

pub(crate) async fn ask(address: Option<SocketAddr>, path: &str) -> (u16, String) {
    let reply = http_get(address.unwrap(), path).await.unwrap();
    (reply.status, reply.body)
}

/// Returns once a runnable has been started.
async fn start(manager: &Manager) -> Task<Result<(), RunError>> {
    let (manager, started) = (manager.clone(), CancellationToken::new());
    let tell = started.clone();
    let witness = async move |_| {
        tell.cancel();
        Ok(())
    };
    manager.add("witness", witness).unwrap();
    let run = task::spawn(async move { manager.start().await });
    started.cancelled().await;
    run
}

async fn never_ends(_: RunContext) -> Result<(), davit_core::BoxError> {
    std::future::pending().await
}

/// A free port below those that the system hands out, so that no other test is given it meanwhile.
fn quiet_port(from: u16) -> SocketAddr {
    (from..from + 1000)
        .find_map(|port| TcpListener::bind(("127.0.0.1", port)).ok())
        .unwrap()
        .local_addr()
        .unwrap()
}

/// A child process that another test is starting holds a copy of every socket for an instant.
async fn assert_freed(address: SocketAddr) {
    crate::support::eventually("the port to be free", async || TcpListener::bind(address)).await;
}

#[tokio::test]
async fn named_checks_reach_their_own_probe_and_a_duplicate_is_refused() {
    let manager = Manager::new(on_loopback()).await.unwrap();
    let warm = Arc::new(AtomicBool::new(false));
    let is_warm = warm.clone();
    manager.add_liveness_check("pulse", || Ok(())).unwrap();
    manager.add_readiness_check("db", || Ok(())).unwrap();
    manager
        .add_readiness_check("cache", move || {
            is_warm
                .load(Ordering::SeqCst)
                .then_some(())
                .ok_or("cold".into())
        })
        .unwrap();
    assert!(matches!(
        manager.add_readiness_check("cache", || Ok(())),
        Err(ManagerError::Check(_))
    ));
    let _run = start(&manager).await;

    let alive = "[+]pulse ok\nhealthz check passed\n";
    for (path, status, body) in [
        ("/livez", 200, "ok"),
        ("/livez?verbose", 200, alive),
        ("/healthz?verbose=0", 200, alive),
        (
            "/readyz",
            500,
            "[-]cache failed: reason withheld\n[+]db ok\nhealthz check failed\n",
        ),
        ("/readyz?exclude=cache", 200, "ok"),
        (
            "/readyz?exclude=cache&exclude=db&verbose",
            200,
            "[+]cache excluded: ok\n[+]db excluded: ok\nhealthz check passed\n",
        ),
        ("/readyz/cache", 500, "internal server error: cold\n"),
        ("/readyz//db/", 200, "ok"),
        ("/readyz/pulse", 404, "404 page not found\n"),
        ("/readyzz", 404, "404 page not found\n"),
    ] {
        assert_eq!(
            ask(manager.probe_address(), path).await,
            (status, body.into()),
            "{path}"
        );
    }
    warm.store(true, Ordering::SeqCst);
    let reply = http_get(manager.probe_address().unwrap(), "/readyz")
        .await
        .unwrap();
    assert_eq!(reply.status, 200);
    assert_eq!(reply.headers["content-type"], "text/plain; charset=utf-8");
    assert_eq!(reply.headers["x-content-type-options"], "nosniff");
}

#[tokio::test]
async fn endpoints_can_be_moved_and_pass_without_checks() {
    let mut options = on_loopback();
    (options.liveness_endpoint, options.readiness_endpoint) =
        ("/health".into(), "/health/ready".into());
    let manager = Manager::new(options).await.unwrap();
    manager
        .add_liveness_check("pulse", || Err("none".into()))
        .unwrap();
    let _run = start(&manager).await;
    for (path, status) in [
        ("/health", 500),
        ("/health/ready", 200),
        ("/health/ready/ping", 200),
        ("/livez", 404),
        ("/healthz", 404),
        ("/readyz", 404),
    ] {
        assert_eq!(ask(manager.probe_address(), path).await.0, status, "{path}");
    }
}

#[tokio::test]
async fn extra_handlers_are_served_unless_their_path_is_taken_or_malformed() {
    let manager = Manager::new(on_loopback()).await.unwrap();
    manager
        .add_metrics_handler("/debug/answer", get(async || "42"))
        .unwrap();
    for path in ["/metrics", "/debug/answer"] {
        let refusal = manager.add_metrics_handler(path, get(async || "usurped"));
        assert!(
            matches!(refusal, Err(ManagerError::DuplicatePath(_))),
            "{path}: {refusal:?}"
        );
    }
    for path in ["", "/", "debug", "/a//b", "/a/..", "/{any}", "/*rest"] {
        let refusal = manager.add_metrics_handler(path, get(async || ""));
        assert!(
            matches!(refusal, Err(ManagerError::InvalidPath(_))),
            "{path}: {refusal:?}"
        );
    }
    manager
        .metrics()
        .counters("widgets_total", "Widgets.", &["size"])
        .with_label_values(&["s"])
        .inc();
    let _run = start(&manager).await;
    assert_eq!(
        ask(manager.metrics_address(), "/debug/answer").await,
        (200, "42".into())
    );
    assert!(
        ask(manager.metrics_address(), "/metrics")
            .await
            .1
            .contains("widgets_total{size=\"s\"} 1")
    );
    assert_eq!(ask(manager.probe_address(), "/debug/answer").await.0, 404);
}

#[tokio::test]
async fn after_the_start_a_second_start_a_check_and_a_handler_are_refused_and_it_serves_on() {
    let manager = Manager::new(on_loopback()).await.unwrap();
    let run = start(&manager).await;
    assert!(matches!(
        manager.start().await,
        Err(RunError::Refused(Refused::AlreadyStarted))
    ));
    for late in [
        manager.add_liveness_check("late", || Err("late".into())),
        manager.add_readiness_check("late", || Err("late".into())),
        manager.add_metrics_handler("/late", get(async || "")),
    ] {
        assert!(
            matches!(late, Err(ManagerError::Refused(Refused::AlreadyStarted))),
            "{late:?}"
        );
    }
    assert_eq!(ask(manager.probe_address(), "/readyz").await.0, 200);
    assert_eq!(ask(manager.metrics_address(), "/late").await.0, 404);

    manager
        .add("latecomer", async |_| Err("broke".into()))
        .unwrap();
    assert_eq!(
        ended(run).await.unwrap_err().to_string(),
        "latecomer: broke"
    );
    assert!(matches!(
        manager.start().await,
        Err(RunError::Refused(Refused::AlreadyStarted))
    ));
}

#[tokio::test]
async fn a_failed_bind_names_its_flag_and_leaves_nothing_open() {
    let occupant = TcpListener::bind("127.0.0.1:0").unwrap();
    let (taken, free) = (occupant.local_addr().unwrap(), quiet_port(21000));
    for (probes, metrics, flag) in [
        (taken, free, "--health-probe-bind-address"),
        (free, taken, "--metrics-bind-address"),
    ] {
        let mut options = ManagerOptions::default();
        options.probe_address = Some(probes.to_string().parse().unwrap());
        options.metrics_address = Some(metrics.to_string().parse().unwrap());
        let error = Manager::new(options).await.err().unwrap().to_string();
        assert!(
            error.contains(&taken.to_string()) && error.contains(flag),
            "{error}"
        );
        assert_freed(free).await;
    }
}

#[tokio::test]
async fn the_servers_answer_until_the_last_runnable_has_ended_and_then_close() {
    let (mut options, probes) = (on_loopback(), quiet_port(22000));
    options.probe_address = Some(probes.to_string().parse().unwrap());
    options.graceful_shutdown_timeout = PATIENCE;
    let manager = Manager::new(options).await.unwrap();
    let (draining, done) = (CancellationToken::new(), CancellationToken::new());
    let (tell, wait) = (draining.clone(), done.clone());
    let slow = async move |cx: RunContext| {
        cx.stopping().await;
        tell.cancel();
        wait.cancelled().await;
        Ok(())
    };
    manager.add("slow", slow).unwrap();
    let run = start(&manager).await;
    let _idle_client = tokio::net::TcpStream::connect(probes).await.unwrap();

    manager.stop();
    draining.cancelled().await;
    assert_eq!(ask(manager.probe_address(), "/livez").await.0, 200);
    assert_eq!(ask(manager.metrics_address(), "/metrics").await.0, 200);
    assert!(matches!(
        manager.add("late", never_ends),
        Err(ManagerError::Refused(Refused::Stopping))
    ));
    assert!(!run.is_finished());

    done.cancel();
    ended(run).await.unwrap();
    assert_freed(probes).await;
}

#[tokio::test]
async fn the_grace_period_is_thirty_seconds_and_the_one_that_is_set_applies() {
    let mut options = on_loopback();
    assert_eq!(options.graceful_shutdown_timeout, Duration::from_secs(30));
    options.graceful_shutdown_timeout = Duration::from_millis(300);
    let manager = Manager::new(options).await.unwrap();
    manager.add("stubborn", never_ends).unwrap();
    let run = start(&manager).await;
    let stopped = Instant::now();
    manager.stop();
    assert_eq!(
        ended(run).await.unwrap_err().to_string(),
        "the grace period of 300ms ran out; had to stop stubborn"
    );
    assert!(stopped.elapsed() >= Duration::from_millis(300));
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn without_listeners_runnables_get_the_embedders_context_and_logger() {
    struct Tenant(&'static str);
    // With a single subscriber, tracing lets whichever thread logs a line first decide for all.
    let _second_subscriber = Dispatch::new(tracing_subscriber::registry());
    let (log, mut options) = (Log::default(), ManagerOptions::default());
    let writer = log.clone();
    (options.probe_address, options.metrics_address) = (None, None);
    options.logger = Some(Dispatch::new(
        tracing_subscriber::fmt()
            .with_writer(move || writer.clone())
            .finish(),
    ));
    options.base_context.values.insert(Arc::new(Tenant("blue")));
    let cancel = options.base_context.cancel.clone();
    let manager = Manager::new(options).await.unwrap();
    assert_eq!(
        (manager.probe_address(), manager.metrics_address()),
        (None, None)
    );
    let greeter = async |cx: RunContext| {
        tracing::info!("hello, {}", cx.value::<Arc<Tenant>>().unwrap().0);
        cx.stopping().await;
        Err("a parting error".into())
    };
    manager.add("greeter", greeter).unwrap();
    let run = start(&manager).await;

    cancel.cancel();
    ended(run).await.unwrap();
    let log = String::from_utf8(log.0.lock().clone()).unwrap();
    assert!(
        log.contains("hello, blue") && log.contains("a parting error"),
        "{log}"
    );
}
