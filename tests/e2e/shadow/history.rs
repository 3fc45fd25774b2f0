//! The record of writes: the log, the counter and a key's history.

use serde_json::{Value, json};

use super::status_text;
use crate::support::{Scenario, eventually, http_get};

#[tokio::test]
async fn a_write_names_its_author_and_a_key_tells_what_it_did_and_will_do() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let host = scenario
        .misbehave(["--log-level=info,davit_cluster::effects=debug"])
        .await;
    let (revision, key) = (scenario.revision("misbehave"), |name: &str| {
        format!("{}/{name}", scenario.namespace)
    });
    scenario
        .tell("timed", json!({"do": "ok", "again": "600000"}))
        .await;
    scenario.tell("doomed", json!({"do": "delete"})).await;
    for (message, level, verb, name) in [
        ("deleted", "INFO", "delete", "doomed"),
        ("wrote", "DEBUG", "patch", "timed"),
    ] {
        let line = host
            .wait_for_log(&[&format!(r#""message":"{message}""#)])
            .await;
        let fields = [
            "level",
            "component",
            "revision",
            "controller",
            "key",
            "object",
        ]
        .map(|field| line[field].clone());
        assert_eq!(
            fields,
            [
                level,
                "misbehave",
                &revision,
                "misbehave/main",
                &key(name),
                &key(name)
            ]
        );
        let labels = [
            ("controller", "misbehave/main"),
            ("verb", verb),
            ("resource", "configmaps"),
        ];
        assert_eq!(host.metric("davit_writes_total", &labels).await, Some(1.0));
    }

    let address = host.address("metrics").await;
    let history = eventually("the key to wait for its timer", async || {
        let reply = http_get(address, &format!("/status?key={}", key("timed")))
            .await
            .unwrap();
        let history =
            serde_json::from_str::<Value>(&reply.body).unwrap()["controllers"][0]["keyHistory"]
                .take();
        let has_settled = history["next"]["state"] == "delayed" && history["syncs"][0].is_object();
        if has_settled {
            Ok(history)
        } else {
            Err(history)
        }
    })
    .await;
    let first = history["syncs"].as_array().unwrap().last().unwrap();
    assert_eq!(
        [&first["cause"], &first["outcome"], &first["revision"]],
        ["added", "done", &revision]
    );
    assert_eq!(first["writes"]["listed"][0]["verb"], "patch");
    assert_eq!(history["reads"]["listed"][0]["object"], key("timed"));
    assert!(history["next"]["inSeconds"].as_f64().unwrap() > 300.0);

    let text = status_text(&host, &["--key", &key("doomed")]).await;
    assert!(
        text.contains(&format!("delete configmaps {}", key("doomed"))),
        "{text}"
    );
    let text = status_text(&host, &["--key", "never/seen"]).await;
    assert!(
        text.starts_with("No controller has a history of never/seen"),
        "{text}"
    );
}
