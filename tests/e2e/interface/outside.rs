//! HTTP, secrets and metrics.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use axum::response::{IntoResponse, Redirect};
use davit_cluster::LocalCluster;
use http::Method;
use serde_json::json;

use super::{Exercise, assert_refused};
use crate::support::{Host, WebServer, args, config_from, metric_in, skip};

#[tokio::test]
async fn http_reaches_only_granted_hosts_and_follows_no_redirect() {
    let Some(scenario) = Exercise::scenario("", &[]).await else {
        return;
    };
    let other = WebServer::start(|_| Some("other".into_response())).await;
    let target = other.url("/");
    let granted = WebServer::start(move |request| match request.path.as_str() {
        "/moved" => Some(Redirect::temporary(&target).into_response()),
        path => Some(vec![0_u8; path[1..].parse().unwrap()].into_response()),
    })
    .await;
    let exercise = Exercise::start_in(
        scenario,
        json!({"config": {"hosts": [granted.address]}}),
        &[],
    )
    .await;

    let urls = [
        granted.url("/1000000"),
        granted.url("/moved"),
        other.url("/"),
        granted.url("/9000000"),
    ];
    let results = exercise
        .run(
            "a",
            urls.iter()
                .map(|url| json!({"http": ["GET", url]}))
                .collect(),
        )
        .await;
    assert_eq!(
        results[0],
        json!({"status": 200, "location": null, "bytes": 1_000_000})
    );
    assert_eq!(
        results[1],
        json!({"status": 307, "location": other.url("/"), "bytes": 0})
    );
    assert_refused(&results[2], "NotGranted", "Component::host");
    assert!(
        results[3]["message"]
            .as_str()
            .unwrap()
            .contains("httpResponseSize limit of 8Mi"),
        "{results}"
    );
    assert_eq!(
        (granted.count(Method::GET), other.count(Method::GET)),
        (3, 0)
    );
    exercise
        .host
        .wait_for_log(&["may not call", &other.address.to_string()])
        .await;
}

#[tokio::test]
async fn https_reaches_a_server_only_if_the_host_trusts_its_certificate() {
    let Some(scenario) = Exercise::scenario("", &[]).await else {
        return;
    };
    // The API server serves as a TLS server here. The guest calls it without credentials.
    let config = config_from(scenario.user.kubeconfig());
    let address = config.cluster_url.authority().unwrap().as_str();
    let mut component = scenario.component("exercise");
    component["config"] = json!({"hosts": [address]});
    scenario.configure(&[component]);
    let steps = ["version", "api"]
        .map(|path| json!({"http": ["GET", format!("https://{address}/{path}")]}));
    let metadata = json!({"name": "a", "labels": {"order": "main"}});
    scenario
        .objects("v1", "configmaps")
        .create(json!({"metadata": metadata, "data": {"steps": json!(steps).to_string()}}))
        .await;
    scenario.put(
        "other.crt",
        rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])
            .unwrap()
            .cert
            .pem(),
    );

    for (roots, results) in [
        (
            scenario.cluster.kubeconfig().with_file_name("tls.crt"),
            [r#"status\":200"#, r#"status\":403"#],
        ),
        (
            scenario.path("other.crt"),
            ["no answer from 127.0.0.1", "invalid peer certificate"],
        ),
    ] {
        let flags = args![
            "--config",
            scenario.path("config.yaml"),
            "--kubeconfig",
            scenario.user.kubeconfig()
        ];
        let host = Host::from_command(
            Host::command(flags)
                .env("SSL_CERT_FILE", roots)
                .env_remove("SSL_CERT_DIR"),
        );
        let report = host.wait_for_log(&["report "]).await.to_string();
        assert!(
            results.iter().all(|result| report.contains(result)),
            "{report}"
        );
    }
}

#[tokio::test]
async fn a_guests_http_takes_the_environments_proxy_and_its_failures_have_their_own_codes() {
    let Some(scenario) = Exercise::scenario("", &[]).await else {
        return;
    };
    let proxy = WebServer::start(|request| match request.method {
        Method::CONNECT => Some(http::StatusCode::FORBIDDEN.into_response()),
        _ => Some("forwarded".into_response()),
    })
    .await;
    let silent = WebServer::start(|_| None).await;
    let mut component = scenario.component("exercise");
    component["config"] = json!({"hosts": ["api.test", silent.address]});
    scenario.configure(&[component]);
    let urls = [
        "http://api.test/",
        "https://api.test/",
        &format!("https://{}/", silent.address),
        &silent.url("/?secret"),
    ];
    let steps = json!(urls.map(|url| json!({"http": ["GET", url]}))).to_string();
    let metadata = json!({"name": "a", "labels": {"order": "main"}});
    let order = json!({"metadata": metadata, "data": {"steps": steps}});
    scenario.objects("v1", "configmaps").create(order).await;

    let mut command = Host::command(args![
        "--config",
        scenario.path("config.yaml"),
        "--kubeconfig",
        scenario.user.kubeconfig(),
        "--request-timeout=5s"
    ]);
    command.envs(["HTTP_PROXY", "HTTPS_PROXY"].map(|name| (name, proxy.url(""))));
    let host = Host::from_command(command.env("NO_PROXY", "other.test"));
    let report = host.wait_for_log(&["report "]).await.to_string();
    for result in [
        r#"status\":200"#,
        "the proxy did not connect",
        "TlsProtocolError",
        "the response timed out",
    ] {
        assert!(report.contains(result), "{result}: {report}");
    }
    assert_eq!(
        (proxy.count(Method::GET), proxy.count(Method::CONNECT)),
        (1, 1)
    );
    host.wait_for_log(&["an outbound request failed", "5s passed"])
        .await;
    assert!(!host.log().contains("?secret"));
}

#[tokio::test]
async fn only_named_secrets_of_a_bounded_size_are_read() {
    let Some(scenario) = Exercise::scenario("", &[]).await else {
        return;
    };
    scenario.put("token", "open sesame\n");
    scenario.put("large", vec![b'x'; (1 << 20) + 1]);
    let exercise = Exercise::start_in(
        scenario,
        json!({"secrets": {"token": "token", "large": "large"}}),
        &[],
    )
    .await;
    let results = exercise
        .run(
            "a",
            json!([{"secret": "token"}, {"secret": "large"}, {"secret": "config.yaml"}]),
        )
        .await;
    assert_eq!(results[0], "open sesame");
    assert_refused(&results[1], "LimitExceeded", "1 MiB");
    assert_refused(&results[2], "Unavailable", "`secrets`");
}

const AWKWARD: &str = "a \"quote\", a \\ and a\nline";

/// The guest's part of `/metrics`, after a sync that reports each kind.
async fn guest_metrics() -> Option<String> {
    let exercise = Exercise::start("").await?;
    let samples = [
        ("add", 0, AWKWARD, 2),
        ("add", 0, AWKWARD, 3),
        ("set", 1, "kept", 7),
        ("add", 1, "kept", -2),
        ("set", 1, "dropped", 1),
        ("remove", 1, "dropped", 0),
        ("observe", 2, "", 5),
        ("add", 0, AWKWARD, -1),
        ("set", 2, "", 1),
    ];
    let results = exercise
        .run(
            "a",
            samples
                .iter()
                .map(|sample| json!({"metric": sample}))
                .collect(),
        )
        .await;
    assert_refused(&results[7], "InvalidArgument", "exercise_jobs_total");
    assert_refused(&results[8], "InvalidArgument", "exercise_size_bytes");
    Some(
        exercise
            .host
            .metrics()
            .await
            .lines()
            .filter(|line| line.contains("exercise_"))
            .flat_map(|line| [line, "\n"])
            .collect(),
    )
}

#[tokio::test]
async fn guest_metrics_are_exported_in_a_form_that_promtool_accepts() {
    let Some(text) = guest_metrics().await else {
        return;
    };
    let value = |name, label| metric_in(&text, name, &[("component", "exercise"), label]);
    assert_eq!(
        value("exercise_jobs_total", ("kind", AWKWARD)),
        Some(5.0),
        "{text}"
    );
    assert_eq!(
        [
            value("exercise_level", ("kind", "kept")),
            value("exercise_level", ("kind", "dropped"))
        ],
        [Some(5.0), None]
    );
    assert_eq!(
        ["1", "10", "+Inf"].map(|le| value("exercise_size_bytes_bucket", ("le", le))),
        [0.0, 1.0, 1.0].map(Some)
    );

    let Some(promtool) = LocalCluster::find_program("promtool") else {
        return skip("promtool is not installed");
    };
    let mut command = Command::new(promtool);
    let mut check = command
        .args(["check", "metrics"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    check
        .stdin
        .take()
        .unwrap()
        .write_all(text.as_bytes())
        .unwrap();
    let output = check.wait_with_output().unwrap();
    assert!(
        output.status.success(),
        "{}\n{text}",
        String::from_utf8_lossy(&output.stderr)
    );
}
