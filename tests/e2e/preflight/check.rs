//! `host check`.

use std::ffi::OsString;

use http::Method;
use serde_json::{Value, json};

use super::declaring;
use crate::support::{Answer, Fault, Proxy, Scenario, args, eventually, guest};

/// The exit status, and each finding as `SEVERITY CHECK COMPONENT: MESSAGE`.
fn check(flags: &[OsString]) -> (Option<i32>, Vec<String>) {
    let answer = Answer::of("check", [flags, &args!["--output", "json"]].concat());
    let report = answer.json();
    assert_eq!(report["ok"], answer.code == Some(0));
    let line = |finding: &Value| {
        let [severity, check, component, message] = ["severity", "check", "component", "message"]
            .map(|field| finding[field].as_str().unwrap_or("-"));
        format!("{severity} {check} {component}: {message}")
    };
    (
        answer.code,
        report["findings"]
            .as_array()
            .unwrap()
            .iter()
            .map(line)
            .collect(),
    )
}

#[track_caller]
fn assert_finds(flags: &[OsString], code: i32, expected: &[(&str, &str)]) {
    let (actual, findings) = check(flags);
    let fits = |(finding, (start, part)): (&String, &(&str, &str))| {
        finding.starts_with(start) && finding.contains(part)
    };
    let are_same = findings.len() == expected.len() && findings.iter().zip(expected).all(fits);
    assert!(are_same && actual == Some(code), "{actual:?} {findings:#?}");
}

#[test]
fn every_problem_is_reported_in_one_run() {
    let dir = tempfile::tempdir().unwrap();
    let config = dir.path().join("config.yaml");
    let components = json!([
        {"source": "absent.wasm"},
        {"source": guest("rotator"), "config": {"period": "soon"}},
        {"source": guest("misbehave"), "workers": 100},
        {"source": guest("labeler"), "grants": [], "secrets": {"token": "nowhere"}},
    ]);
    std::fs::write(&config, json!({"components": components}).to_string()).unwrap();
    let of_components = [
        ("error component absent", "check the path"),
        ("error component rotator", "`setup` failed"),
        ("error component misbehave", "need 100 instances"),
        ("error grants labeler", r#""resource":"configmaps""#),
        ("warning configuration labeler", "nowhere"),
    ];
    assert_finds(&args!["--offline", "--config", config], 1, &of_components);

    let timing = args![
        "--leader-elect",
        "--leader-election-renew-deadline=1h",
        "--readiness-endpoint=/livez"
    ];
    let flags = [
        &timing[..],
        &args!["--config", config, "--kubeconfig", dir.path().join("kube")],
    ]
    .concat();
    let of_flags = ["renew", "/livez", "kubeconfig"].map(|part| ("error configuration", part));
    assert_finds(&flags, 2, &[&of_flags[..], &of_components].concat());
}

#[test]
fn a_cluster_is_asked_for_only_where_a_run_would_need_one_and_no_port_is() {
    let dir = tempfile::tempdir().unwrap();
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, alone) = (
        taken.local_addr().unwrap().to_string(),
        json!({"controllers": [{"name": "main"}]}),
    );
    let ports = args![
        "--metrics-bind-address",
        address,
        "--health-probe-bind-address",
        address
    ];
    assert_finds(
        &[
            &ports[..],
            &args!["--component", declaring(&dir, "alone", alone)],
        ]
        .concat(),
        0,
        &[],
    );
    assert_finds(
        &args!["--component", guest("labeler")],
        1,
        &[("error cluster", "--offline")],
    );
    assert_finds(&args!["--component", guest("labeler"), "--offline"], 0, &[]);
}

// The proxy must keep running while the test blocks.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn missing_rbac_is_named_until_the_output_of_host_rbac_is_applied_and_nothing_is_written() {
    let Some(scenario) = Scenario::with_generated_rbac().await else {
        return;
    };
    let (components, proxy) = (
        [scenario.component("labeler")],
        Proxy::start(scenario.user.kubeconfig()).await,
    );
    scenario.configure(&components);
    let run = args!["--config", scenario.path("config.yaml"), "--leader-elect"];
    let as_itself = [
        &run[..],
        &args![
            "--kubeconfig",
            proxy.kubeconfig(),
            "--namespace",
            scenario.namespace
        ],
    ]
    .concat();
    let lacking = [
        (
            "error rbac labeler",
            &*format!(
                "may not list, patch, watch configmaps in {}",
                scenario.namespace
            ),
        ),
        ("error rbac labeler", "create, patch events"),
        ("error rbac -", "its own events"),
        ("error rbac -", "create, patch events"),
        (
            "error rbac -",
            r#"get, list, update, watch leases.coordination.k8s.io "davit""#,
        ),
        ("error rbac -", "create leases"),
        ("warning rbac -", "get pods"),
        ("warning rbac -", "get replicasets"),
        ("warning rbac -", r#"configmaps "davit-rollouts""#),
    ];
    assert_finds(&as_itself, 1, &lacking);
    let admin = args![
        "--kubeconfig",
        scenario.cluster.kubeconfig(),
        "--as",
        scenario.user.username()
    ];
    assert_finds(&[&run[..], &admin].concat(), 1, &lacking);

    let objects = scenario.generate_rbac(&components, &args!["--leader-elect"]);
    assert_finds(&as_itself, 0, &[]);
    let (role, name) = (
        &objects[1],
        objects[1]["metadata"]["name"].as_str().unwrap(),
    );
    let mut rules = role["rules"].clone();
    rules[0]["verbs"] = json!(["list", "watch"]);
    scenario
        .objects("rbac.authorization.k8s.io/v1", "roles")
        .merge(name, json!({"rules": rules}))
        .await;
    eventually("the lost verb to be noticed", async || {
        check(&as_itself).0 == Some(1)
    })
    .await;
    assert_finds(
        &as_itself,
        1,
        &[
            ("error rbac labeler", "may not patch configmaps"),
            ("warning rbac -", r#"patch configmaps "davit-rollouts""#),
        ],
    );
    assert!(
        proxy
            .requests(|request| request.method != Method::GET
                && request.resource() != "selfsubjectaccessreviews")
            .is_empty()
    );

    let _outage = proxy.on(|_| true, Fault::Stall);
    assert_finds(
        &[&as_itself[..], &args!["--request-timeout=1s"]].concat(),
        1,
        &[("error cluster", "not checked")],
    );
}

#[tokio::test]
async fn a_missing_kind_is_an_error_only_if_the_component_would_wait_for_it() {
    let Some(scenario) = Scenario::new(&[]).await else {
        return;
    };
    let watch = |group: &str, kind: &str, plural: &str, optional: bool| {
        let resource = json!({
            "group": group,
            "version": "v1",
            "kind": kind,
            "plural": plural,
            "namespaced": true,
        });
        json!({"name": plural, "resource": resource, "optional": optional})
    };
    let watches = [
        watch("", "Wrong", "services", false),
        watch("absent.example", "Comet", "comets", false),
        watch("absent.example", "Moon", "moons", true),
    ];
    let permissions = json!([
        {"group": "absent.example", "resource": "stars", "verbs": ["get"]},
        {"group": "apps", "resource": "deployments", "verbs": ["get"]},
    ]);
    let declaration =
        json!({"controllers": [{"name": "main", "watches": watches}], "permissions": permissions});
    let file = declaring(&scenario.dir, "sky", declaration);
    let expected = [
        ("error kinds sky", "as kind Service"),
        ("error kinds sky", "comets.absent.example/v1"),
        ("warning kinds sky", "moons.absent.example/v1"),
        ("warning kinds sky", "stars.absent.example"),
    ];
    assert_finds(
        &args![
            "--component",
            file,
            "--kubeconfig",
            scenario.cluster.kubeconfig()
        ],
        1,
        &expected,
    );
}
