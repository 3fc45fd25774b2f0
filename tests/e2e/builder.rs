//! The builder and the start function, in this process and against a real API server.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use davit_core::task::{self, Task};
use davit_host::{Error, Manager, prelude::*};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::ConfigMap};
use kube::api::{Api, ObjectMeta, PostParams};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::{
    manager::{ask, ended, on_loopback},
    support::{Fault, PATIENCE, Proxy, Scenario, eventually, guest, metric_in, rule},
};

async fn scenario() -> Option<Scenario> {
    let leases = rule(
        "coordination.k8s.io",
        "leases",
        "get list watch create update",
    );
    Scenario::new(&[rule("", "configmaps", "list watch create patch"), leases]).await
}

pub(crate) fn options(scenario: &Scenario, elected: bool) -> Options {
    let mut options = Options::default();
    options.manager = on_loopback();
    options.connect.kubeconfig = Some(scenario.user.kubeconfig().into());
    options.namespace = Some(scenario.namespace.clone());
    options.identity = Some("me".into());
    options.election = elected.then(|| {
        let mut election = Election::default();
        (election.lease_duration, election.renew_deadline) = (2 * PATIENCE, PATIENCE);
        election
    });
    options
}

fn without_cluster() -> Options {
    let mut options = Options::default();
    (options.manager, options.without_cluster) = (on_loopback(), true);
    options
}

type Run = Task<Result<(), Error>>;

async fn run<F>(
    builder: Builder,
    start: impl FnOnce(StartContext) -> F + Send + 'static,
) -> (Manager, Run)
where
    F: Future<Output = Result<(), BoxError>> + Send + 'static,
{
    let host = builder.build().await.unwrap();
    (host.manager().clone(), task::spawn(host.run(start)))
}

/// Runs a start function that hands its context out, and waits for the stop.
pub(crate) async fn context(builder: Builder) -> (StartContext, Run) {
    let (give, take) = oneshot::channel();
    let (_, run) = run(builder, async |cx: StartContext| {
        give.send(cx.clone()).ok();
        cx.stopping().await;
        Ok(())
    })
    .await;
    (take.await.unwrap(), run)
}

pub(crate) async fn leading(cx: &StartContext) {
    tokio::time::timeout(PATIENCE, cx.run_context().gate().opened())
        .await
        .expect("not elected");
}

fn leases(scenario: &Scenario) -> Api<Lease> {
    Api::namespaced(scenario.cluster.client(), &scenario.namespace)
}

/// The Lease's holder: `None` without a Lease, and empty if the Lease is released.
async fn holder(scenario: &Scenario) -> Option<String> {
    Some(
        leases(scenario)
            .get_opt("davit")
            .await
            .unwrap()?
            .spec?
            .holder_identity
            .unwrap_or_default(),
    )
}

/// Reads the events once, without waiting, to show what has been stored so far.
pub(crate) async fn stored_events(scenario: &Scenario, reason: &str) -> Vec<Value> {
    let path = format!(
        "/api/v1/namespaces/{}/events?fieldSelector=reason%3D{reason}",
        scenario.namespace
    );
    scenario.cluster.admin().get::<Value>(&path).await.unwrap()["items"]
        .as_array()
        .unwrap()
        .clone()
}

fn config_map(name: &str) -> ConfigMap {
    ConfigMap {
        metadata: ObjectMeta {
            name: Some(name.into()),
            ..ObjectMeta::default()
        },
        ..ConfigMap::default()
    }
}

/// A start function with one controller of the namespace's ConfigMaps.
async fn control(cx: StartContext, syncer: impl Syncer + 'static) -> Result<(), BoxError> {
    let watch = Watch::new(cx.cache(target::<ConfigMap>().in_namespace(cx.namespace()))?)
        .trigger(Trigger::OwnKey);
    let controller = cx.controller("native", syncer, |spec| spec.watch(watch))?;
    cx.run_controllers(vec![controller]).await
}

#[tokio::test]
async fn the_context_has_the_configuration_client_recorder_servers_and_namespace() {
    let Some(scenario) = scenario().await else {
        return;
    };
    // This name would be invalid as the prefix of a metric.
    let (cx, run) =
        context(Builder::new(options(&scenario, false)).program("9-lives", "1.2.3")).await;
    assert_eq!(
        (cx.namespace(), cx.identity()),
        (&*scenario.namespace, "me")
    );
    assert_eq!(
        cx.options().connect.kubeconfig.as_deref(),
        Some(scenario.user.kubeconfig())
    );
    assert_eq!(
        cx.kube_config().unwrap().cluster_url,
        crate::support::config_from(scenario.user.kubeconfig()).cluster_url
    );
    let api = Api::namespaced(cx.client().unwrap(), cx.namespace());
    api.create(&PostParams::default(), &config_map("made"))
        .await
        .unwrap();
    scenario.config_maps().get("made").await.unwrap();
    let (_, metrics) = ask(cx.manager().metrics_address(), "/metrics").await;
    assert_eq!(
        metric_in(
            &metrics,
            "davit_build_info",
            &[("name", "9-lives"), ("version", "1.2.3")]
        ),
        Some(1.0)
    );

    cx.recorder().record(Event::normal("Goodbye", "last words"));
    cx.manager().stop();
    ended(run).await.unwrap();
    let event = &stored_events(&scenario, "Goodbye").await[0];
    assert_eq!(
        [&event["source"]["component"], &event["reportingInstance"]],
        ["9-lives", "me"]
    );
    let late = api
        .create(&PostParams::default(), &config_map("late"))
        .await
        .unwrap_err();
    assert!(
        late.to_string().contains("write attempt rejected"),
        "{late}"
    );
}

#[tokio::test]
async fn a_start_function_that_returns_fails_panics_or_lingers_is_a_failure_with_or_without_election()
 {
    for elected in [false, true] {
        for (conduct, complaint) in [
            ("return", "it returned before the host was asked to stop"),
            ("fail", "the start function: no luck"),
            ("panic", "panicked: no nerve"),
            ("fail in the stop", "the start function failed: no luck"),
            ("linger", "had to stop the start function"),
        ] {
            let Some(scenario) = scenario().await else {
                return;
            };
            let mut options = options(&scenario, elected);
            let grace = Duration::from_millis(500);
            options.manager.graceful_shutdown_timeout =
                if conduct == "linger" { grace } else { PATIENCE };
            let started = Instant::now();
            let (_, run) = run(Builder::new(options), async move |cx: StartContext| {
                leading(&cx).await;
                if matches!(conduct, "fail in the stop" | "linger") {
                    cx.manager().stop();
                    cx.stopping().await;
                }
                match conduct {
                    "return" => Ok(()),
                    "panic" => panic!("no nerve"),
                    "linger" => std::future::pending().await,
                    _ => Err("no luck".into()),
                }
            })
            .await;
            let error = ended(run).await.unwrap_err();
            assert!(
                error.to_string().contains(complaint),
                "{conduct}, elected {elected}: {error}"
            );
            assert_eq!(error.exit_code(), 1);
            if conduct == "linger" {
                assert!(started.elapsed() >= grace);
            } else {
                assert_eq!(
                    holder(&scenario).await.as_deref(),
                    elected.then_some(""),
                    "{conduct}"
                );
            }
            let warnings = stored_events(&scenario, "StartPanicked").await;
            assert_eq!(
                warnings
                    .iter()
                    .filter(|event| event["type"] == "Warning")
                    .count(),
                usize::from(conduct == "panic")
            );
        }
    }
}

#[tokio::test]
async fn the_lease_is_renewed_until_the_start_function_has_returned() {
    let Some(scenario) = scenario().await else {
        return;
    };
    let mut options = options(&scenario, true);
    options.manager.graceful_shutdown_timeout = PATIENCE;
    options.election.as_mut().unwrap().retry_period = Duration::from_millis(200);
    let (draining, done) = (CancellationToken::new(), CancellationToken::new());
    let (tell, wait) = (draining.clone(), done.clone());
    let (_, run) = run(Builder::new(options), async move |cx: StartContext| {
        leading(&cx).await;
        cx.manager().stop();
        cx.stopping().await;
        tell.cancel();
        wait.cancelled().await;
        Api::namespaced(cx.client()?, cx.namespace())
            .create(&PostParams::default(), &config_map("last"))
            .await?;
        Ok(())
    })
    .await;
    draining.cancelled().await;
    let renewed = async || {
        leases(&scenario)
            .get("davit")
            .await
            .unwrap()
            .spec
            .unwrap()
            .renew_time
    };
    let before = renewed().await;
    eventually("a renewal during the stop", async || {
        renewed().await != before
    })
    .await;
    assert_eq!(holder(&scenario).await.unwrap(), "me");

    done.cancel();
    ended(run).await.unwrap();
    assert_eq!(holder(&scenario).await.unwrap(), "");
    let events = stored_events(&scenario, "LeaderElection").await;
    assert!(
        events
            .iter()
            .any(|event| event["message"] == "me stopped leading"),
        "{events:?}"
    );
}

#[tokio::test]
async fn a_standbys_client_reads_but_writes_only_once_it_leads() {
    let Some(scenario) = scenario().await else {
        return;
    };
    let (leader, leader_run) = context(Builder::new(options(&scenario, true))).await;
    leading(&leader).await;
    let mut options = options(&scenario, true);
    options.identity = Some("standby".into());
    let (standby, _run) = context(Builder::new(options)).await;
    let api = Api::<ConfigMap>::namespaced(standby.client().unwrap(), standby.namespace());

    let refusal = api
        .create(&PostParams::default(), &config_map("mine"))
        .await
        .unwrap_err();
    assert!(
        refusal
            .to_string()
            .contains("write attempt rejected: this process is not the leader"),
        "{refusal}"
    );
    assert_eq!(api.list(&Default::default()).await.unwrap().items, []);

    leader.manager().stop();
    ended(leader_run).await.unwrap();
    leading(&standby).await;
    api.create(&PostParams::default(), &config_map("mine"))
        .await
        .unwrap();
}

#[tokio::test]
async fn a_host_is_unready_and_does_not_campaign_until_its_controllers_caches_are_warm() {
    let Some(scenario) = scenario().await else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let list = proxy.on(|request| request.is("list", "configmaps"), Fault::HoldReply);
    let mut options = options(&scenario, true);
    options.connect.kubeconfig = Some(proxy.kubeconfig().into());
    let (manager, _run) = run(Builder::new(options), |cx| {
        control(cx, async |_| Ok(Action::Done))
    })
    .await;

    list.hit().await;
    let (status, body) = ask(manager.probe_address(), "/readyz/informer-sync").await;
    assert!(
        status == 500 && body.contains("configmaps"),
        "{status} {body}"
    );
    assert_eq!(
        proxy
            .requests(|request| request.resource() == "leases")
            .len(),
        0
    );

    drop(list);
    eventually("the Lease", async || holder(&scenario).await).await;
    assert_eq!(ask(manager.probe_address(), "/readyz").await.0, 200);
}

#[tokio::test]
async fn caches_that_never_sync_fail_the_start_function_by_name() {
    let Some(scenario) = Scenario::new(&[]).await else {
        return;
    };
    let mut options = options(&scenario, false);
    options.cache_sync_timeout = Duration::from_millis(500);
    let (_, run) = run(Builder::new(options), |cx| {
        control(cx, async |_| Ok(Action::Done))
    })
    .await;
    let error = ended(run).await.unwrap_err().to_string();
    assert!(
        error.contains("did not sync within 500ms") && error.contains("configmaps"),
        "{error}"
    );
}

#[tokio::test]
async fn a_native_controller_and_a_guest_share_one_informer() {
    let Some(scenario) = Scenario::with_generated_rbac().await else {
        return;
    };
    scenario.generate_rbac(&[scenario.component("labeler")], &[]);
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let mut options = options(&scenario, false);
    options.connect.kubeconfig = Some(proxy.kubeconfig().into());
    options.compile.cache_dir =
        Some(std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache/davit"));
    let mut labeler = ComponentConfig::new(
        "labeler",
        guest("labeler").to_str().unwrap().parse().unwrap(),
    );
    labeler.namespaces = vec![scenario.namespace.clone()];
    let (report, mut labels) = mpsc::channel(16);
    let (_, _run) = run(
        Builder::new(options).component(labeler),
        async move |cx: StartContext| {
            let cache = cx.cache(target::<ConfigMap>().in_namespace(cx.namespace()))?;
            let syncer = move |sync: SyncContext| {
                let label = sync
                    .get(&cache, sync.key())
                    .and_then(|object| object.label("davit.example/keys").map(String::from));
                label
                    .into_iter()
                    .for_each(|label| report.try_send(label).unwrap());
                async { Ok(Action::Done) }
            };
            control(cx, syncer).await
        },
    )
    .await;

    scenario.tell("pair", json!({"a": "", "b": ""})).await;
    assert_eq!(
        eventually(
            "the guest's label to reach the native controller",
            async || labels.recv().await
        )
        .await,
        "2"
    );
    assert_eq!(
        proxy
            .requests(|request| request.is("list", "configmaps"))
            .len(),
        1
    );
    assert_eq!(proxy.open(|request| request.is("watch", "configmaps")), 1);
}

#[tokio::test]
async fn a_native_panic_is_a_warning_event_and_the_key_is_retried() {
    let Some(scenario) = scenario().await else {
        return;
    };
    scenario.tell("fragile", json!({})).await;
    let retried = CancellationToken::new();
    let tell = retried.clone();
    let syncer = move |cx: SyncContext| {
        assert!(cx.queue().requeues(cx.key()) > 0, "stage fright");
        tell.cancel();
        async { Ok(Action::Done) }
    };
    let (manager, run) = run(Builder::new(options(&scenario, false)), |cx| {
        control(cx, syncer)
    })
    .await;
    eventually("the retry", async || retried.is_cancelled()).await;
    manager.stop();
    ended(run).await.unwrap();
    let event = &stored_events(&scenario, "SyncPanicked").await[0];
    assert_eq!(
        [&event["type"], &event["source"]["component"]],
        ["Warning", "native"]
    );
    assert_eq!(
        event["message"],
        format!(
            "native on {}/fragile: panicked: stage fright",
            scenario.namespace
        )
    );
}

#[tokio::test]
async fn a_native_controller_runs_without_a_cluster() {
    let (manager, run) = run(Builder::new(without_cluster()), async |cx: StartContext| {
        assert!(
            cx.client()
                .err()
                .unwrap()
                .to_string()
                .contains("needs a cluster")
        );
        let tick = async |sync: SyncContext| {
            sync.recorder().record(Event::normal("Tick", "to the log"));
            Ok(Action::RequeueAfter(Duration::from_millis(10)))
        };
        let controller = cx.controller("clock", tick, |spec| spec.initial_key(Key::singleton()))?;
        cx.run_controllers(vec![controller]).await
    })
    .await;
    eventually("three syncs", async || {
        let (_, metrics) = ask(manager.metrics_address(), "/metrics").await;
        metric_in(
            &metrics,
            "controller_runtime_reconcile_total",
            &[("result", "requeue_after")],
        ) >= Some(3.0)
    })
    .await;
    assert_eq!(ask(manager.probe_address(), "/readyz").await.0, 200);
    let (_, status) = ask(manager.metrics_address(), "/status").await;
    assert!(
        status.contains(r#""controllers":[{"component":null,"name":"clock","#),
        "{status}"
    );
    manager.stop();
    ended(run).await.unwrap();
}

#[tokio::test]
async fn an_embedders_checks_and_values_reach_both_probes_and_the_start_function() {
    let mut options = without_cluster();
    options.manager.base_context.values.insert(Arc::new(7_u8));
    let host = Builder::new(options).build().await.unwrap();
    host.manager()
        .add_liveness_check("mine", || Err("dead".into()))
        .unwrap();
    host.manager()
        .add_readiness_check("mine", || Err("cold".into()))
        .unwrap();
    let start = async |cx: StartContext| {
        assert_eq!(cx.run_context().value::<Arc<u8>>(), Some(&Arc::new(7)));
        for path in ["/livez/mine", "/healthz/mine", "/readyz/mine"] {
            assert_eq!(
                ask(cx.manager().probe_address(), path).await.0,
                500,
                "{path}"
            );
        }
        cx.manager().stop();
        Ok(())
    };
    host.run(start).await.unwrap();
}

#[tokio::test]
async fn having_no_cluster_and_a_kubeconfig_is_refused() {
    let mut options = without_cluster();
    options.connect.kubeconfig = Some("no-such-file".into());
    let error = Builder::new(options).build().await.err().unwrap();
    assert!(
        error.to_string().contains("without_cluster excludes"),
        "{error}"
    );
    assert_eq!(error.exit_code(), 2);
}
