//! `host status`.

use std::{ffi::OsStr, process::Stdio};

use axum::response::IntoResponse;
use http::StatusCode;
use serde_json::{Value, json};

use super::controller;
use crate::{
    secure_metrics,
    support::{Host, PATIENCE, Scenario, WebServer, args, binary},
};

/// The exit status, stdout and stderr.
async fn status(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> (i32, String, String) {
    let mut command = tokio::process::Command::new(binary("host"));
    let output = command
        .arg("status")
        .args(args)
        .env_clear()
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output();
    let output = tokio::time::timeout(PATIENCE, output)
        .await
        .unwrap()
        .unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), stdout, stderr)
}

pub(super) async fn succeeds(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> String {
    let (code, stdout, stderr) = status(args).await;
    assert_eq!((code, stderr.as_str()), (0, ""));
    stdout
}

async fn fails(
    args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    expected_code: i32,
    parts: &[&str],
) {
    let (code, stdout, stderr) = status(args).await;
    assert_eq!(
        (code, stdout.as_str(), stderr.lines().count()),
        (expected_code, "", 1),
        "{stderr}"
    );
    assert!(
        parts.iter().all(|part| stderr.contains(part)),
        "{parts:?} in {stderr}"
    );
}

#[tokio::test]
async fn a_running_host_is_shown_as_tables_or_json_and_its_text_cannot_steer_the_terminal() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let host = scenario
        .misbehave(["--identity=one", "--sync-timeout=1h"])
        .await;
    scenario.tell("odd", json!({"do": "nonsense"})).await;
    scenario.tell("asleep", json!({"do": "sleep"})).await;
    controller(&host, |entry| {
        entry["failingTotal"] == 1 && entry["inFlight"][0].is_object()
    })
    .await;

    let address = host.address("metrics").await;
    let text = succeeds([format!(":{}", address.port())]).await;
    let lines: Vec<_> = text
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    let (namespace, revision) = (&scenario.namespace, scenario.revision("misbehave"));
    for (start, rest) in [
        ("one: leader".into(), ""),
        ("FAILING: 1 key failing".into(), ""),
        (format!("misbehave running {}", &revision[..19]), "Mi"),
        ("misbehave/main 0 0 1/4 1 ".into(), ""),
        (format!("{namespace}/asleep misbehave/main"), ""),
        (
            format!("{namespace}/odd misbehave/main"),
            r#"1 none data.do is "nonsense""#,
        ),
        (format!("configmaps/v1 in {namespace}"), "yes 2"),
    ] {
        assert!(
            lines
                .iter()
                .any(|line| line.starts_with(&start) && line.contains(rest)),
            "{start} in\n{text}"
        );
    }

    let json = succeeds([&format!("http://{address}/status"), "--output=json"]).await;
    let mut answer: Value = serde_json::from_str(&json).unwrap();
    assert_eq!(answer["components"][0]["revision"], revision);

    let wild = "a\u{1b}[2Jb\u{9b}c\u{202e}d\re\tf\u{7f}";
    for field in [
        "/identity",
        "/configError",
        "/components/0/error",
        "/controllers/0/failing/0/lastError",
    ] {
        *answer.pointer_mut(field).unwrap() = wild.into();
    }
    let served = answer.to_string();
    let mock = WebServer::start(move |_| Some(served.clone().into_response())).await;
    let (text, json) = (
        succeeds([mock.url("")]).await,
        succeeds([&mock.url(""), "--output=json"]).await,
    );
    for output in [&text, &json] {
        assert!(
            !output.contains(|c: char| c == '\u{202e}' || (c.is_control() && c != '\n')),
            "{output:?}"
        );
        assert_eq!(output.matches("[2Jb").count(), 4, "{output}");
    }
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), answer);
}

#[tokio::test]
async fn a_host_of_the_first_release_is_read_although_it_has_no_verdict() {
    let failing = json!({
        "key": "a/b", "kind": "error", "lastError": "no", "attempts": 1, "failingSeconds": 1,
        "retryInSeconds": null, "cause": "created",
    });
    let controller = json!({
        "name": "old/main", "workers": 1, "queueDepth": 0, "delayed": 0, "inFlight": [],
        "failingTotal": 3, "failing": [failing], "syncsPerSecond": 0, "errorsPerSecond": 0,
    });
    let component = json!({
        "name": "old", "state": "running", "paused": false, "probation": false,
        "memoryBytes": 0, "cpuSeconds": 0, "history": [],
    });
    let old = json!({
        "identity": "one", "time": "2026-01-01T00:00:00Z", "leader": true,
        "components": [component], "controllers": [controller], "informers": [],
    });
    let mock = WebServer::start(move |_| Some(old.to_string().into_response())).await;
    let text = succeeds([mock.url("")]).await;
    assert!(
        text.starts_with("one: leader\n\n") && text.ends_with("and 2 more of old/main\n"),
        "{text}"
    );
    fails([&mock.url(""), "--filter=b"], 1, &["too old"]).await;
}

#[tokio::test]
async fn what_is_unreachable_refuses_or_is_no_davit_host_gets_one_message() {
    // Bound and not listening, so the port refuses and stays ours.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let closed = closed
        .local_addr()
        .map(|address| (address.to_string(), closed))
        .unwrap();
    fails(
        [&closed.0],
        1,
        &["cannot reach", &closed.0, "refused", "port-forward"],
    )
    .await;

    let mock = WebServer::start(|request| match request.path.trim_end_matches("/status") {
        "/page" => Some("<html>".into_response()),
        "/json" => Some(r#"{"leader": true}"#.into_response()),
        "/huge" => Some(vec![b' '; 33 << 20].into_response()),
        "/denied" => Some((StatusCode::FORBIDDEN, "not\nyou").into_response()),
        "/silent" => None,
        _ => Some(StatusCode::NOT_FOUND.into_response()),
    })
    .await;
    for (path, parts) in [
        ("/page", ["not a Davit host", "not JSON"]),
        ("/json", ["not a Davit host", "missing field"]),
        ("/absent", ["not a Davit host", "404"]),
        ("/huge", ["32 MiB", "limit"]),
        ("/denied", ["refused: 403", "you"]),
    ] {
        fails([&mock.url(path), "--timeout=80s"], 1, &parts).await;
    }
    fails(
        [&mock.url("/silent"), "--timeout=200ms"],
        1,
        &["did not answer within 200ms"],
    )
    .await;

    let (plain, dir) = (mock.address.to_string(), tempfile::tempdir().unwrap());
    let (junk, absent) = (dir.path().join("junk"), dir.path().join("absent"));
    std::fs::write(&junk, "two words").unwrap();
    fails(
        [&plain, "--insecure-skip-tls-verify"],
        1,
        &["cannot reach https://", "reached with http://"],
    )
    .await;
    fails([format!("ftp://{plain}")], 2, &["is not an address"]).await;
    fails([format!("{plain} x")], 2, &["is not an address"]).await;
    fails(
        args![mock.url(""), "--token-file", junk],
        2,
        &["need https://"],
    )
    .await;
    fails(
        args![plain, "--token-file", junk],
        2,
        &["must hold one token"],
    )
    .await;
    fails(
        args![plain, "--token-file", absent],
        2,
        &["cannot read --token-file", "absent"],
    )
    .await;
    fails(
        args![plain, "--certificate-authority", junk],
        2,
        &["holds no PEM certificate"],
    )
    .await;
}

#[tokio::test]
async fn a_secure_host_is_reached_with_its_certificate_or_on_request_without() {
    let dir = tempfile::tempdir().unwrap();
    let made = rcgen::generate_simple_self_signed(["davit.example".to_owned()]).unwrap();
    let certificate = dir.path().join("tls.crt");
    std::fs::write(&certificate, made.cert.pem()).unwrap();
    std::fs::write(dir.path().join("tls.key"), made.signing_key.serialize_pem()).unwrap();
    let mut command = Host::command(args!["--metrics-secure", "--metrics-cert-path", dir.path()]);
    let host = Host::from_command(command.args([
        "--metrics-authentication=false",
        "--metrics-authorization=false",
    ]));
    let address = host.address("metrics").await.to_string();

    fails([&address], 1, &["reached with https://"]).await;
    fails(
        args![address, "--certificate-authority", certificate],
        1,
        &["invalid peer certificate"],
    )
    .await;
    let named = args![
        address,
        "--certificate-authority",
        certificate,
        "--tls-server-name=davit.example"
    ];
    assert!(succeeds(named).await.contains("leader"));
    assert!(
        succeeds([&address, "--insecure-skip-tls-verify"])
            .await
            .contains("leader")
    );
}

#[tokio::test]
async fn a_caller_who_does_not_name_loopback_needs_a_token_that_may_get_status() {
    let Some(scenario) = secure_metrics::scenario().await else {
        return;
    };
    let reader = secure_metrics::reader_of("/status", &scenario).await;
    scenario.put("reader", format!("{}\n", reader.token()));
    scenario.put("stranger", scenario.user.token());
    let host = scenario.host(&[], ["--metrics-secure"]);

    // The resolver reads 127.1 as 127.0.0.1, and the host does not.
    let address = format!("127.1:{}", host.address("metrics").await.port());
    let insecure = args![
        address,
        "--insecure-skip-tls-verify",
        "--tls-server-name=localhost"
    ];
    let with = |name| {
        insecure
            .clone()
            .into_iter()
            .chain(args!["--token-file", scenario.path(name)])
    };
    fails(&insecure, 1, &["401", "--token-file"]).await;
    fails(
        with("stranger"),
        1,
        &["403", &scenario.user.username(), "needs `get`"],
    )
    .await;
    assert!(succeeds(with("reader")).await.contains("leader"));
}
