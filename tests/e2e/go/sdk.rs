//! What an operator sees of the SDK's manager.

use axum::response::IntoResponse;
use serde_json::json;

use super::Probe;
use crate::support::{Host, WebServer, args, eventually};

async fn try_client(probe: &Probe) -> String {
    let create = async |plural, object| probe.scenario.objects("v1", plural).create(object).await;
    create("configmaps", json!({"metadata": {"name": "unlabelled"}})).await;
    create(
        "limitranges",
        json!({"metadata": {"name": "limits"}, "spec": {"limits": []}}),
    )
    .await;
    let metadata = json!({"name": "red", "labels": {"probe": "warm"}});
    create(
        "configmaps",
        json!({"metadata": metadata, "data": {"colour": "red"}}),
    )
    .await;
    probe.result("red").await;
    probe.ask("client", json!({"do": "client"})).await
}

async fn compare_clients(build: &'static str) {
    let (Some(hosted), Some(native)) = (Probe::of_build(build).await, Probe::of_build(build).await)
    else {
        return;
    };
    let host = hosted.start(hosted.component()).await;
    let rules = crate::support::rule(
        "",
        "configmaps secrets serviceaccounts limitranges resourcequotas resourcequotas/status",
        "*",
    );
    let user = native.scenario.cluster.user(&[rules]).await;
    let mut command = native.operator.native(user.kubeconfig());
    let _process = Host::from_command(command.args(["-namespace", &native.scenario.namespace]));

    let (hosted, native) = (try_client(&hosted).await, try_client(&native).await);
    assert!(native.ends_with("delete all: []\n"), "{native}");
    let differences = Vec::from_iter(
        hosted
            .lines()
            .zip(native.lines())
            .filter(|(ours, theirs)| ours != theirs),
    );
    assert!(hosted == native, "{differences:#?}");
    host.wait_for_log(&["not watched", "limitranges"]).await;
}

#[tokio::test]
async fn every_client_gives_the_results_and_error_types_of_a_native_run() {
    compare_clients("probe").await;
}

#[tokio::test]
#[ignore = "it needs a build with another client-go: tests/release.sh"]
async fn the_oldest_supported_controller_runtime_works_alike() {
    compare_clients("oldest").await;
}

#[tokio::test]
async fn owners_map_functions_and_predicates_queue_what_they_do_natively() {
    let Some(probe) = Probe::new().await else {
        return;
    };
    let _host = probe.start(probe.component()).await;
    let first = probe
        .ask("owner", json!({"do": "own", "always": "yes"}))
        .await;
    probe
        .scenario
        .objects("v1", "secrets")
        .delete("owner")
        .await;
    probe
        .orders()
        .until("owner", |order| order["data"]["result"] != first)
        .await;

    let accounts = probe.scenario.objects("v1", "serviceaccounts");
    for name in ["quiet", "loud"] {
        assert_eq!(
            probe
                .ask(
                    name,
                    json!({"do": "account", "account": name, "always": "yes"})
                )
                .await,
            ""
        );
    }
    // Both have had the sync that their own write causes.
    probe.ask("later", json!({})).await;
    accounts
        .create(json!({"metadata": {"name": "quiet", "labels": {"say": "psst", "quiet": "yes"}}}))
        .await;
    accounts
        .create(json!({"metadata": {"name": "loud", "labels": {"say": "hello"}}}))
        .await;
    probe.wait_for_result("loud", "hello").await;
    assert_eq!(probe.result("quiet").await, "");
}

#[tokio::test]
async fn errors_are_retried_unless_terminal_and_a_panic_is_recovered() {
    let Some(probe) = Probe::new().await else {
        return;
    };
    let host = probe.start(probe.component()).await;
    for what in ["give-up", "fail", "panic"] {
        probe.order(what, json!({"do": what})).await;
    }
    let tries = async |what| host.metric("probe_orders_total", &[("do", what)]).await;
    eventually("retries", async || {
        tries("fail").await >= Some(5.0) && tries("panic").await >= Some(5.0)
    })
    .await;
    assert_eq!(tries("give-up").await, Some(1.0));
    host.wait_for_log(&["panic: told to panic [recovered]"])
        .await;
    assert_eq!(
        host.metric("controller_runtime_terminal_reconcile_errors_total", &[])
            .await,
        Some(1.0)
    );
}

#[tokio::test]
async fn events_logs_metrics_and_health_checks_reach_the_host() {
    let Some(probe) = Probe::new().await else {
        return;
    };
    let host = probe.start(probe.component()).await;
    let id = probe.ask("report", json!({"do": "report"})).await;
    for (reason, type_) in [("OldAPI", "Normal"), ("NewAPI", "Warning")] {
        let event = probe.scenario.event(reason).await;
        assert_eq!(
            [
                &event["type"],
                &event["message"],
                &event["involvedObject"]["name"]
            ],
            [type_, "told to report", "report"]
        );
    }
    assert_eq!(id.len(), 36);
    host.wait_for_log(&["through logr", "number", &id]).await;
    host.wait_for_log(&["through klog"]).await;
    eventually("the histogram", async || {
        host.metric("probe_size_count", &[]).await == Some(2.0)
    })
    .await;
    assert!((host.metric("probe_size_sum", &[]).await.unwrap() - 32.5).abs() < 1e-9);
    assert_eq!(
        host.metric("probe_size_bucket", &[("le", "10")]).await,
        Some(1.0)
    );
    eventually("the check to fail", async || {
        host.probe("/readyz/probe/well").await.status == 500
    })
    .await;
}

#[tokio::test]
async fn an_operator_gets_its_own_environment_and_files_that_it_cannot_write() {
    let Some(probe) = Probe::new().await else {
        return;
    };
    std::fs::create_dir(probe.scenario.path("mounted")).unwrap();
    probe.scenario.put("mounted/token", "from the host");
    let mut component = probe.component();
    component["env"] = json!({"REGION": "north"});
    component["files"] = json!({"/etc/probe/settings": "inline"});
    component["folders"] = json!({"/mnt": "mounted"});
    let _host = probe.start(component).await;
    let read = async |name, file| {
        probe
            .ask(name, json!({"do": "process", "file": file}))
            .await
    };
    assert_eq!(
        read("a", "/etc/probe/settings").await,
        "probe [REGION=north] inline false Asia/Tokyo"
    );
    assert_eq!(
        read("b", "/mnt/token").await,
        "probe [REGION=north] from the host false Asia/Tokyo"
    );
    for (name, outside) in [("c", "/etc/passwd"), ("d", "/mnt/../config.yaml")] {
        assert!(read(name, outside).await.starts_with("error: open "));
    }
}

#[tokio::test]
async fn http_reaches_only_named_hosts_and_a_socket_fails_with_the_reason() {
    let Some(probe) = Probe::new().await else {
        return;
    };
    let answer = |_: &_| Some("pong".into_response());
    let (named, granted, other) = (
        WebServer::start(answer).await,
        WebServer::start(answer).await,
        WebServer::start(answer).await,
    );
    let mut component = probe.component();
    component["config"] = json!({"hosts": [named.address]});
    component["grants"] = json!([{"resource": "*", "verbs": ["*"]}, {"resource": "*", "subresource": "status", "verbs": ["*"]}, {"host": named.address}, {"host": granted.address}]);
    let _host = probe.start(component).await;
    let get = async |name, server: &WebServer| {
        probe
            .ask(name, json!({"do": "http", "url": server.url("/")}))
            .await
    };
    assert_eq!(get("named", &named).await, "200 OK pong");
    assert_eq!(get("granted", &granted).await, "200 OK pong");
    assert!(get("other", &other).await.contains("NotGranted"));
    assert_eq!(other.count(http::Method::GET), 0);
    assert!(
        probe
            .ask("socket", json!({"do": "socket"}))
            .await
            .contains("has no sockets")
    );
}

#[tokio::test]
async fn what_cannot_work_stops_the_load_unless_it_is_left_out() {
    let Some(probe) = Probe::new().await else {
        return;
    };
    let inspect = |args, config| {
        let mut component = probe.component();
        (component["args"], component["config"]) = (args, config);
        probe.scenario.configure(&[component]);
        probe.operator.run(
            "inspect",
            args!["--config", probe.scenario.path("config.yaml")],
        )
    };
    let refuses = |args, config, parts: &[&str]| {
        let answer = inspect(args, config);
        assert!(
            answer.code == Some(1) && parts.iter().all(|part| answer.stderr.contains(part)),
            "{answer:#?}"
        );
    };
    let background = json!(["-namespace=a", "-background"]);
    refuses(
        background.clone(),
        json!({}),
        &["main.tidyUp", "probe/source.channel", "leaveOut"],
    );
    refuses(json!([]), json!({}), &["-namespace is missing"]);
    refuses(json!(["-fatal=no region"]), json!({}), &["no region"]);
    refuses(
        json!(["-namespace=a", "-late=1h"]),
        json!({}),
        &["no controller and no webhook"],
    );
    let late = inspect(json!(["-namespace=a", "-late=0s"]), json!({}));
    assert!(late.stdout.contains("serviceaccounts"), "{late:#?}");
    refuses(
        json!(["-unknown"]),
        json!({}),
        &["flag provided but not defined"],
    );
    refuses(
        json!(["-namespace=a"]),
        json!({"paralel": true}),
        &["paralel"],
    );
    inspect(
        background,
        json!({"leaveOut": ["main.tidyUp", "probe/source.channel"]}),
    )
    .success();
}
