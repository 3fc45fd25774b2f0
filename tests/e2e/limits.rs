//! A guest that takes too much hits a documented limit, and other guests keep working.

use std::time::Instant;

use serde_json::{Value, json};

use crate::support::{Host, Proxy, Scenario, args, eventually, rule, wat_guests::WatGuest};

const FAILED: &str = "the sync failed";

fn entry(scenario: &Scenario, name: &str, limits: Value) -> Value {
    let mut entry = scenario.component(name);
    entry["limits"] = limits;
    entry
}

/// Runs `guest` as `greedy`, and waits until a guest beside it has synced.
async fn beside_a_good_guest(guest: Vec<u8>, limits: Value) -> Option<(Scenario, Host)> {
    let scenario = Scenario::new(&[]).await?;
    scenario.put("greedy.wasm", guest);
    scenario.put("good.wasm", WatGuest::with_key("one").build());
    let host = scenario.host(
        &[
            entry(&scenario, "greedy", limits),
            scenario.component("good"),
        ],
        [""; 0],
    );
    host.wait_for_successes("good/main", 1).await;
    Some((scenario, host))
}

fn set_limits(scenario: &Scenario, limits: Value) {
    scenario.configure(&[
        entry(scenario, "greedy", limits),
        scenario.component("good"),
    ]);
}

/// Checks that syncs fail again and again at a limit, and leave no instance behind.
async fn assert_keeps_hitting(host: &Host, limit: &str, value: &str) {
    let words = format!(
        "the {limit} limit of {value} is reached; raise it with the component's `limits.{limit}`"
    );
    host.wait_for_log(&[FAILED, "greedy/main", &words, r#""attempt":5"#])
        .await;
    assert!(host.limit_hits(limit).await >= 5.0);
    eventually("its memory to be given back", async || {
        host.component("greedy").await["memoryBytes"] == 0
    })
    .await;
}

#[tokio::test]
async fn a_loop_in_start_up_code_or_setup_ends_at_its_deadline_and_holds_up_nobody() {
    let in_start = WatGuest::with_key("one").with_items("(func $start (loop br 0)) (start $start)");
    for guest in [in_start, WatGuest::with_key("one").on_setup("(loop br 0)")] {
        let Some((scenario, host)) =
            beside_a_good_guest(guest.build(), json!({"setupTimeout": "1h"})).await
        else {
            return;
        };
        eventually("it to spin", async || {
            host.component("greedy").await["cpuSeconds"].as_f64() > Some(0.05)
        })
        .await;
        assert_eq!(host.component("greedy").await["state"], "waiting");
        set_limits(&scenario, json!({"setupTimeout": "300ms"}));
        host.wait_for_trouble(
            "greedy",
            "failed",
            &["past its deadline", "setupTimeout limit of 300ms"],
        )
        .await;
        assert!(host.limit_hits("setupTimeout").await >= 1.0);
        eventually("the loop to end", async || {
            host.component("greedy").await["instances"] == 0
        })
        .await;
    }
}

#[tokio::test]
async fn two_memories_and_a_table_share_one_limit() {
    // 4 MiB each, so that any two would fit.
    let guest = WatGuest::with_key("one")
        .with_items("(memory $second 0) (table $table 0 funcref)")
        .on_sync(
            "(drop (memory.grow (i32.const 63)))
         (drop (memory.grow $second (i32.const 64)))
         (drop (table.grow $table (ref.null func) (i32.const 524288)))",
        );
    let Some((scenario, host)) =
        beside_a_good_guest(guest.build(), json!({"memory": "10Mi"})).await
    else {
        return;
    };
    assert_keeps_hitting(&host, "memory", "10Mi").await;
    set_limits(&scenario, json!({"memory": "12Mi"}));
    host.wait_for_successes("greedy/main", 1).await;
}

#[tokio::test]
async fn a_huge_result_ends_at_the_value_limit_and_is_never_copied() {
    const BYTES: usize = 120 << 20;
    // The outcome `failed`, with all of the new memory as its message.
    let guest = WatGuest::with_key("one").on_sync(&format!(
        "(drop (memory.grow (i32.const {})))
         (i32.store8 (i32.const 32) (i32.const 3))
         (i32.store (i32.const 40) (i32.const 65536))
         (i32.store (i32.const 44) (i32.const {BYTES}))
         (call $drop (local.get $call))
         (return (i32.const 32))",
        BYTES >> 16
    ));
    let Some((_scenario, host)) = beside_a_good_guest(guest.build(), json!({})).await else {
        return;
    };
    assert_keeps_hitting(&host, "valueSize", "16Mi").await;
    if cfg!(target_os = "linux") {
        let status = std::fs::read_to_string(format!("/proc/{}/status", host.pid())).unwrap();
        let peak = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))
            .unwrap();
        assert!(
            peak.trim().parse::<usize>().unwrap() < BYTES >> 10,
            "a peak of {peak} KiB"
        );
    }
}

#[tokio::test]
async fn handles_without_end_meet_one_limit_whether_they_are_the_hosts_or_the_guests() {
    let pollables = r#"
        (import "wasi:io/poll@0.2.0" (instance $poll (export "pollable" (type (sub resource)))))
        (alias export $poll "pollable" (type $pollable))
        (import "wasi:clocks/monotonic-clock@0.2.0"
            (instance $clock (export "subscribe-duration" (func (param "when" u64) (result (own $pollable))))))
        (core func $helper (canon lower (func $clock "subscribe-duration")))"#;
    let own = "(type $thing (resource (rep i32))) (core func $helper (canon resource.new $thing))";
    for (definitions, parameter) in [(pollables, "i64"), (own, "i32")] {
        let guest = WatGuest::with_key("one")
            .with_helper(definitions, &format!("(param {parameter}) (result i32)"))
            .on_sync(&format!(
                "(loop (drop (call $helper ({parameter}.const 1000000000))) (br 0))"
            ));
        let Some((_scenario, host)) = beside_a_good_guest(guest.build(), json!({})).await else {
            return;
        };
        assert_keeps_hitting(&host, "handles", "1024").await;
    }
}

#[tokio::test]
async fn a_revision_that_could_need_too_many_instances_is_refused_until_they_are_allowed() {
    let controller = json!({"name": "main", "workers": 65, "initialKeys": [{"name": "one"}]});
    let guest = WatGuest::declaring(json!({"controllers": [controller]}));
    let Some((scenario, host)) = beside_a_good_guest(guest.build(), json!({})).await else {
        return;
    };
    host.wait_for_trouble(
        "greedy",
        "failed",
        &["need 65 instances", "instances limit of 64", "`workers`"],
    )
    .await;
    assert_eq!(host.limit_hits("instances").await, 1.0);
    set_limits(&scenario, json!({"instances": 65}));
    host.wait_for_successes("greedy/main", 1).await;
}

#[tokio::test]
async fn a_file_past_the_size_limit_is_refused_uncompiled() {
    let guest = WatGuest::with_key("one").with_items(&format!(
        r#"(data (i32.const 8192) "{}")"#,
        "x".repeat(8192)
    ));
    let Some((scenario, host)) =
        beside_a_good_guest(guest.build(), json!({"componentSize": "8Ki"})).await
    else {
        return;
    };
    let status = host
        .wait_for_trouble(
            "greedy",
            "failed",
            &["greedy.wasm", "componentSize limit of 8Ki"],
        )
        .await;
    assert_eq!(status["history"][0]["cause"], "source");
    assert!(host.limit_hits("componentSize").await >= 1.0);
    set_limits(&scenario, json!({"componentSize": "16Ki"}));
    host.wait_for_successes("greedy/main", 1).await;
}

#[tokio::test]
async fn one_components_api_rate_holds_up_neither_another_nor_the_lease() {
    let leases = rule(
        "coordination.k8s.io",
        "leases",
        "get list watch create update",
    );
    let Some(scenario) = Scenario::new(&[rule("", "configmaps", "list watch patch"), leases]).await
    else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let order = json!({
        "metadata": {"name": "busy", "labels": {"order": "main"}},
        "data": {"steps": r#"["scribble"]"#},
    });
    scenario.objects("v1", "configmaps").create(order).await;
    let components = [
        entry(&scenario, "exercise", json!({"apiRate": 1})),
        scenario.component("misbehave"),
    ];
    let host = scenario.host(
        &components,
        args!["--kubeconfig", proxy.kubeconfig(), "--leader-elect"],
    );
    host.wait_for_log(&["API calls are held back", "apiRate limit of 1 "])
        .await;

    let calls = || {
        proxy
            .requests(|request| {
                request.is("patch", "configmaps") && request.path.ends_with("/busy")
            })
            .len() as u64
    };
    let renewals = || {
        proxy
            .requests(|request| request.is("update", "leases"))
            .len()
    };
    let (started, calls_before, renewals_before) = (Instant::now(), calls(), renewals());
    for number in 0..20 {
        scenario
            .tell(&format!("other-{number}"), json!({"do": "ok"}))
            .await;
    }
    scenario
        .wait_synced_by("other-19", &scenario.revision("misbehave"))
        .await;
    eventually("a renewal, and more calls", async || {
        renewals() > renewals_before && calls() > calls_before
    })
    .await;
    assert!(calls() - calls_before <= started.elapsed().as_secs() + 3);
    let held_back = host
        .metric(
            "davit_limit_hits_total",
            &[("component", "misbehave"), ("limit", "apiRate")],
        )
        .await;
    assert_eq!(held_back, Some(0.0));
}
