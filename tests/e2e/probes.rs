//! What an operator sees of the built host: probes, `/status`, metrics, events and the log.

use std::{
    fs::File,
    io::ErrorKind,
    path::PathBuf,
    process::{Command, Stdio},
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    Host, Scenario, args, binary, eventually, http_get, metric_in, revision, skip,
    wat_guests::WatGuest,
};

/// `tiny.wasm`, which needs no cluster.
fn tiny() -> (TempDir, PathBuf) {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("tiny.wasm");
    std::fs::write(&file, WatGuest::with_key("one").build()).unwrap();
    (dir, file)
}

async fn answer(host: &Host, path: &str) -> (u16, String) {
    let reply = host.probe(path).await;
    (reply.status, reply.body)
}

#[tokio::test]
async fn a_guests_failed_check_turns_readiness_to_500_and_back() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let host = scenario.misbehave([""; 0]).await;
    scenario.tell("mood", json!({"do": "unready"})).await;
    eventually("readiness to fail", async || {
        host.probe("/readyz").await.status == 500
    })
    .await;
    let (_, body) = answer(&host, "/readyz").await;
    assert!(
        body.contains("[+]misbehave ok\n[-]misbehave/mood failed: reason withheld\n"),
        "{body}"
    );
    assert!(body.ends_with("healthz check failed\n"), "{body}");
    let reason = "internal server error: told to be unready\n";
    assert_eq!(
        answer(&host, "/readyz/misbehave/mood").await,
        (500, reason.into())
    );
    assert_eq!(
        answer(&host, "/readyz?exclude=misbehave/mood").await,
        (200, "ok".into())
    );
    assert_eq!(answer(&host, "/livez").await, (200, "ok".into()));

    scenario.tell("mood", json!({"do": "ready"})).await;
    host.ready().await;
}

#[tokio::test]
async fn a_guests_event_is_stored_about_its_object() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let _host = scenario.misbehave([""; 0]).await;
    let object = scenario.tell("loud", json!({"do": "event"})).await;
    let event = scenario.event("Misbehaved").await;
    assert_eq!(
        (&event["type"], &event["message"]),
        (&json!("Normal"), &json!("told to emit an event"))
    );
    let subject = &event["involvedObject"];
    assert_eq!(
        (&subject["kind"], &subject["uid"]),
        (&json!("ConfigMap"), &json!(object.metadata.uid))
    );
}

#[tokio::test]
async fn probes_answer_in_controller_runtimes_format() {
    let (_dir, file) = tiny();
    let host = Host::spawn(args!["--component", file]);
    host.ready().await;
    for path in ["/livez", "/healthz", "/readyz", "/readyz/", "/readyz/tiny"] {
        assert_eq!(answer(&host, path).await, (200, "ok".into()), "{path}");
    }
    let (status, body) = answer(&host, "/readyz?verbose&exclude=nothing").await;
    let warning = "warn: some health checks cannot be excluded: no matches for \"nothing\"\n";
    assert!(status == 200 && body.contains("[+]tiny ok\n"), "{body}");
    assert!(
        body.ends_with(&format!("{warning}healthz check passed\n")),
        "{body}"
    );
    for path in ["/readyz/nothing", "/metrics", "/status"] {
        assert_eq!(
            answer(&host, path).await,
            (404, "404 page not found\n".into()),
            "{path}"
        );
    }
    let headers = host.probe("/readyz").await.headers;
    assert_eq!(headers["content-type"], "text/plain; charset=utf-8");
    assert_eq!(headers["x-content-type-options"], "nosniff");
}

#[tokio::test]
async fn endpoints_can_be_renamed_and_a_listener_turned_off() {
    let host = Host::spawn([
        "--liveness-endpoint=/alive",
        "--readiness-endpoint=/ready",
        "--metrics-bind-address=0",
    ]);
    for (path, status) in [
        ("/alive", 200),
        ("/ready", 200),
        ("/livez", 404),
        ("/healthz", 404),
        ("/readyz", 404),
    ] {
        assert_eq!(host.probe(path).await.status, status, "{path}");
    }
    assert!(host.stop().await.success());
    assert_eq!(host.logged(&["listening"]).len(), 1);
}

#[tokio::test]
async fn status_names_each_component_and_the_digest_of_its_file() {
    let (_dir, file) = tiny();
    let host = Host::spawn(args![
        "--component",
        file,
        "--component",
        format!("twin={}", file.display())
    ]);
    host.ready().await;
    let reply = http_get(host.address("metrics").await, "/status")
        .await
        .unwrap();
    assert_eq!(reply.headers["content-type"], "application/json");
    let status: Value = serde_json::from_str(&reply.body).unwrap();
    assert_eq!(status["leader"], true);
    let digest = revision(&std::fs::read(&file).unwrap());
    let fields = |entry: &Value| {
        json!(["name", "state", "revision", "error"].map(|field| entry.get(field).unwrap()))
    };
    let shown: Vec<_> = status["components"]
        .as_array()
        .unwrap()
        .iter()
        .map(fields)
        .collect();
    assert_eq!(
        shown,
        ["tiny", "twin"].map(|name| json!([name, "running", digest, null]))
    );
}

#[tokio::test]
async fn metrics_have_controller_runtimes_names_and_pass_promtool() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let host = scenario.misbehave([""; 0]).await;
    for what in ["noop", "event", "forbidden", "panic"] {
        scenario.tell(what, json!({"do": what})).await;
    }
    host.wait_for_successes("misbehave/main", 5).await;
    host.wait_for_log(&["told to panic"]).await;
    assert_eq!(scenario.synced_by("noop").await, None);

    let metrics = host.metrics().await;
    let of_main = |name| metric_in(&metrics, name, &[("controller", "misbehave/main")]);
    assert_eq!(
        of_main("controller_runtime_max_concurrent_reconciles"),
        Some(4.0)
    );
    for name in [
        "controller_runtime_reconcile_errors_total",
        "controller_runtime_reconcile_time_seconds_count",
        "workqueue_adds_total",
        "workqueue_queue_duration_seconds_count",
        "workqueue_retries_total",
        "workqueue_work_duration_seconds_count",
    ] {
        assert!(of_main(name) >= Some(1.0), "{name} in {metrics}");
    }
    for name in [
        "workqueue_depth",
        "workqueue_unfinished_work_seconds",
        "workqueue_longest_running_processor_seconds",
    ] {
        assert!(of_main(name).is_some(), "{name} in {metrics}");
    }
    assert!(
        metric_in(
            &metrics,
            "rest_client_requests_total",
            &[("method", "PATCH"), ("code", "200")]
        ) >= Some(2.0)
    );

    scenario.put("metrics.txt", &metrics);
    let scrape = Stdio::from(File::open(scenario.path("metrics.txt")).unwrap());
    match Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(scrape)
        .output()
    {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            skip("promtool is not on PATH; tests/run.sh installs it")
        }
        output => assert!(output.as_ref().unwrap().status.success(), "{output:?}"),
    }
}

#[tokio::test]
async fn each_json_line_is_an_object_and_a_syncs_line_names_controller_and_key() {
    let (_dir, file) = tiny();
    let host = Host::spawn(args!["--component", file, "--log-level", "debug"]);
    let synced = host.wait_for_log(&[r#""message":"synced""#]).await;
    assert_eq!(
        (&synced["span"]["controller"], &synced["span"]["key"]),
        (&json!("tiny/main"), &json!("one"))
    );
    assert!(host.stop().await.success());
    for line in host.logged(&[]) {
        assert!(
            ["timestamp", "level", "message"]
                .iter()
                .all(|field| line[field].is_string()),
            "{line}"
        );
    }
}

#[tokio::test]
async fn the_environment_stands_in_for_flags_and_the_log_is_plain_text_by_default() {
    let (dir, file) = tiny();
    let mut command = Command::new(binary("host"));
    command
        .env_clear()
        .env("HOME", dir.path())
        .env("DAVIT_COMPONENT", file);
    command
        .env("DAVIT_CACHE_DIR", dir.path().join("compiled"))
        .env("DAVIT_LOG_LEVEL", "debug");
    command
        .env("DAVIT_HEALTH_PROBE_BIND_ADDRESS", "0")
        .env("DAVIT_METRICS_BIND_ADDRESS", "0");
    // A flag wins.
    command
        .env("DAVIT_IDENTITY", "from-environment")
        .arg("--identity=from-flag");
    let host = Host::from_command(&mut command);
    host.wait_for_log(&["DEBUG", "tiny/main", "key=one", "synced"])
        .await;
    assert!(host.stop().await.success());
    let log = host.log();
    assert!(
        host.logged(&[]).iter().all(Value::is_string) && !log.contains('\x1b'),
        "{log}"
    );
    assert!(
        log.contains("from-flag") && !log.contains("listening"),
        "{log}"
    );
    assert!(
        dir.path()
            .join("compiled")
            .read_dir()
            .unwrap()
            .next()
            .is_some()
    );
}

#[test]
fn every_flag_has_its_variable_and_the_documented_default() {
    let help = Command::new(binary("host"))
        .arg("--help")
        .env_clear()
        .output()
        .unwrap();
    assert!(help.status.success());
    let help = String::from_utf8(help.stdout).unwrap();
    let entries: Vec<_> = help
        .split("\n      --")
        .skip(1)
        .map(|entry| entry.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    for entry in &entries {
        let flag = entry.split([' ', '[']).next().unwrap();
        assert!(
            entry.contains(&format!(
                "[env: DAVIT_{}=",
                flag.to_uppercase().replace('-', "_")
            )),
            "{entry}"
        );
    }
    for (flag, default) in [
        ("health-probe-bind-address", ":8000"),
        ("metrics-bind-address", ":8080"),
        ("graceful-shutdown-timeout", "30s"),
        ("cache-sync-timeout", "1m"),
        ("sync-timeout", "1m"),
        ("memory-limit", "128Mi"),
    ] {
        let entry = entries
            .iter()
            .find(|entry| entry.starts_with(&format!("{flag} ")))
            .unwrap();
        assert!(entry.contains(&format!("[default: {default}]")), "{entry}");
    }
}
