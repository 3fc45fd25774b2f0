//! Recording a sync, and `host replay`.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::{call, order, replay};
use crate::{
    rollback::wait_until_idle,
    secure_metrics::reader_of,
    support::{Answer, Scenario, WebServer, args, eventually, files_in, guest, http_get, rule},
};

#[tokio::test]
async fn a_failure_is_recorded_without_its_secrets_and_replays_identically_a_hundred_times() {
    let reviews = rule("authentication.k8s.io", "tokenreviews", "create");
    let access = rule("authorization.k8s.io", "subjectaccessreviews", "create");
    let objects = rule("", "configmaps secrets", "get list watch create patch");
    let Some(scenario) = Scenario::new(&[objects, reviews, access]).await else {
        return;
    };
    let server =
        WebServer::start(|_| Some(([("set-cookie", "cookie-value")], "fine").into_response()))
            .await;
    scenario.put("token", "file-value\n");
    let mut component = scenario.component("exercise");
    component["config"] = json!({"secrets": true, "hosts": [server.address.to_string()]});
    component["secrets"] = json!({"token": scenario.path("token")});
    scenario
        .objects("v1", "secrets")
        .create(json!({"metadata": {"name": "login"}, "stringData": {"a": "stored-value"}}))
        .await;
    let steps = json!([
        {"list": ["inputs", "", null]},
        call("get", "absent", Value::Null),
        {"call": {"verb": "merge", "kind": ["v1", "Secret", "secrets"], "name": "login", "body": {}, "show": "/data/a"}},
        {"secret": "token"},
        {"http": ["POST", server.url("/")]},
        "stamp",
    ]);
    order(&scenario, "healthy", json!([]), None).await;
    order(&scenario, "failing", steps, Some("fail")).await;
    let folder = scenario.path("recordings");
    let host = scenario.host(
        &[component],
        args!["--record-dir", folder, "--metrics-secure"],
    );
    let stored = PathBuf::from(
        host.wait_for_log(&["recorded the failed sync"]).await["file"]
            .as_str()
            .unwrap(),
    );
    assert_eq!(files_in(&folder, "json"), std::slice::from_ref(&stored));
    assert_eq!(
        fs::metadata(&stored).unwrap().permissions().mode() & 0o077,
        0
    );
    let text = fs::read_to_string(&stored).unwrap();
    for value in [
        "cookie-value",
        "file-value",
        "stored-value",
        "c3RvcmVkLXZhbHVl",
    ] {
        assert!(!text.contains(value), "{value} is in {text}");
    }

    let (file, key) = (
        scenario.path("fetched.json"),
        format!("{}/failing", scenario.namespace),
    );
    let address = host.address("metrics").await.to_string();
    let fetch = |token: &str| {
        scenario.put("caller", token);
        let caller = scenario.path("caller");
        Answer::of(
            "status",
            args![
                address,
                "--insecure-skip-tls-verify",
                "--token-file",
                caller,
                "--key",
                key,
                "--recording",
                file
            ],
        )
    };
    assert!(fetch("unknown").stderr.contains("401"));
    let refused = fetch(reader_of("/status", &scenario).await.token());
    assert!(
        refused
            .stderr
            .contains("needs `get` on the non-resource URL /recordings"),
        "{refused:#?}"
    );
    fetch(reader_of("/recordings", &scenario).await.token()).success();
    assert_eq!(fs::read_to_string(&file).unwrap(), text);
    assert!(host.stop().await.success());
    drop(server);

    let first = replay(&file, &guest("exercise")).success();
    for part in [
        "was redacted",
        "POST http://",
        "log INFO report",
        "Outcome: error: told to fail",
    ] {
        assert!(first.contains(part), "{part} is not in {first}");
    }
    assert!(!first.contains("departs"), "{first}");
    for _ in 1..100 {
        let again = replay(&file, &guest("exercise")).success();
        assert!(again == first, "{first}\n{again}");
    }
}

#[tokio::test]
async fn recordings_are_bounded_and_never_served_in_plain_text_and_a_timeout_replays() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    scenario.tell("sleeps", json!({"do": "sleep"})).await;
    let folder = scenario.path("recordings");
    let host = scenario
        .misbehave(args!["--record-dir", folder, "--sync-timeout=3s"])
        .await;
    let line = host.wait_for_log(&["recorded the failed sync"]).await;
    let said = replay(line["file"].as_str().unwrap().as_ref(), &guest("misbehave")).success();
    assert!(said.contains("Outcome: timeout"), "{said}");

    for number in 0..60 {
        scenario
            .tell(&format!("fails-{number}"), json!({"do": "fail"}))
            .await;
    }
    eventually("many recordings", async || {
        host.logged(&["recorded the failed sync"]).len() >= 20
    })
    .await;
    let reply = http_get(host.address("metrics").await, "/recordings?key=a/b")
        .await
        .unwrap();
    assert_eq!(reply.status, 403);
    assert!(host.stop().await.success());
    assert!(files_in(&folder, "json").len() <= 20);
}

#[tokio::test]
async fn other_code_shows_where_it_departs_and_a_bad_file_is_named() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    scenario.tell("marked", json!({"do": "ok"})).await;
    scenario.configure(&[scenario.component("misbehave")]);
    let (file, key) = (
        scenario.path("sync.json"),
        format!("{}/marked", scenario.namespace),
    );
    let recorded = scenario
        .diff(
            scenario.user.kubeconfig(),
            &["--key", &key, "--record", file.to_str().unwrap()],
        )
        .await;
    assert_eq!(recorded.code, Some(1), "{recorded:#?}");
    replay(&file, &guest("misbehave")).success();

    // The guest writes its own digest.
    scenario.put(
        "other.wasm",
        crate::support::another_build("misbehave", "b"),
    );
    let other = replay(&file, &scenario.path("other.wasm"));
    assert_eq!(other.code, Some(1));
    for part in [
        "departs from the recording at call 2",
        "recorded: patch",
        &scenario.revision("other"),
        "the writes differ",
    ] {
        assert!(
            other.stdout.contains(part),
            "{part} is not in {}",
            other.stdout
        );
    }

    let text = fs::read_to_string(&file).unwrap();
    for (content, complaint) in [
        (&text[..text.len() / 2], "is damaged"),
        (
            &text.replace(r#""cacheGet""#, r#""cacheGot""#),
            "is damaged: calls[",
        ),
        (
            &text.replace(r#""version":1"#, r#""version":2"#),
            "upgrade the host",
        ),
        (
            &text.replace(r#""controller":"main""#, r#""controller":"gone""#),
            "declares only [main]",
        ),
        (r#"{"kind": "Pod"}"#, "is not a Davit recording"),
        ("", "is not a Davit recording"),
    ] {
        scenario.put("bad.json", content);
        let answer = replay(&scenario.path("bad.json"), &guest("misbehave"));
        assert!(
            answer.code == Some(2) && answer.stderr.contains(complaint),
            "{complaint}: {answer:#?}"
        );
    }
}

#[tokio::test]
async fn the_harness_replays_a_recording_natively() {
    use davit_guest::{prelude::*, testing::Harness};
    use k8s_openapi::api::core::v1::ConfigMap;

    /// Does what `misbehave` does for `do: ok`, and writes `mark` in place of its revision if given.
    fn guest_with(mark: Option<&'static str>) -> impl FnOnce(&Setup) -> Result<Component> {
        let sync = move |cx: &Context, order: ConfigMap| {
            let mark = mark.map_or(cx.revision(), Into::into);
            let patch = json!({"metadata": {"uid": order.uid(), "annotations": {"davit.example/synced-by": mark}}});
            cx.api::<ConfigMap>()
                .patch(&order.key(), Patch::Merge(patch))?;
            Ok(Action::Done)
        };
        let controller =
            Controller::for_each("main", Watch::all().labels("davit.example/misbehave"), sync);
        |_| Ok(controller.may::<ConfigMap>([Verb::Patch]).into())
    }

    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    scenario.tell("marked", json!({"do": "ok"})).await;
    let proxy = crate::support::Proxy::start(scenario.user.kubeconfig()).await;
    let refusal = proxy.on(
        |request| request.is("patch", "configmaps"),
        crate::support::Fault::status(422, "Invalid"),
    );
    let host = scenario
        .misbehave(args![
            "--kubeconfig",
            proxy.kubeconfig(),
            "--record-dir",
            scenario.path("recordings")
        ])
        .await;
    let line = host.wait_for_log(&["recorded the failed sync"]).await;
    let recording = fs::read(line["file"].as_str().unwrap()).unwrap();
    drop(refusal);
    wait_until_idle(&host).await;

    let mut harness = Harness::from_recording(guest_with(None), &recording).unwrap();
    let synced = harness.replay();
    assert!(synced.outcome.unwrap_err().is_invalid());
    assert_eq!((synced.writes.len(), harness.departure()), (1, None));

    let mut harness = Harness::from_recording(guest_with(Some("fixed")), &recording).unwrap();
    assert_eq!(harness.replay().outcome.unwrap(), Action::Done);
    assert!(harness.departure().unwrap().contains("Patch on configmaps"));
    let error = Harness::from_recording(guest_with(None), "{}")
        .err()
        .unwrap();
    assert_eq!(error.to_string(), "the file is not a Davit recording");
}
