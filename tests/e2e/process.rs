//! The binary's flags, identity, own events and exit status.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{
    builder::stored_events,
    support::{
        Host, Proxy, Scenario, args, eventually, guest, revision, rule, wat_guests::WatGuest,
    },
};

const NO_FLAGS: [&str; 0] = [];

#[tokio::test]
async fn the_version_is_printed_and_exported() {
    let version = env!("CARGO_PKG_VERSION");
    let output = Host::command(["--version"]).output().unwrap();
    assert!(output.status.success());
    assert_eq!(
        String::from_utf8(output.stdout).unwrap(),
        format!("host {version}\n")
    );
    let host = Host::spawn(NO_FLAGS);
    assert_eq!(
        host.metric(
            "davit_build_info",
            &[("name", "davit"), ("version", version)]
        )
        .await,
        Some(1.0)
    );
}

#[tokio::test]
async fn a_listener_can_be_turned_off_and_the_endpoints_moved() {
    let probes = Host::spawn([
        "--metrics-bind-address=0",
        "--liveness-endpoint=/alive",
        "--readiness-endpoint=/set",
    ]);
    for (path, status) in [
        ("/alive", 200),
        ("/set", 200),
        ("/livez", 404),
        ("/readyz", 404),
    ] {
        assert_eq!(probes.probe(path).await.status, status, "{path}");
    }
    let metrics = Host::spawn(["--health-probe-bind-address=0"]);
    assert_eq!(metrics.status().await["leader"], true);
    for host in [probes, metrics] {
        assert_eq!(host.stop().await.code(), Some(0));
        assert_eq!(host.logged(&["listening"]).len(), 1);
    }
}

#[tokio::test]
async fn settings_that_cannot_work_exit_with_2_and_say_why() {
    for (flags, complaint) in [
        (
            "--leader-elect --leader-election-lease-duration=10s",
            "must be greater than the renew deadline",
        ),
        (
            "--leader-elect --leader-election-retry-period=9s",
            "1.2 times the retry period",
        ),
        (
            "--leader-elect --leader-election-retry-period=0s",
            "greater than zero",
        ),
        (
            "--leader-elect --leader-election-id=Capital",
            "names a Lease",
        ),
        ("--leader-elect --identity=", "must not be empty"),
        ("--leader-elect", "leader election needs a cluster"),
        ("--metrics-secure", "needs a cluster"),
        ("--metrics-cert-path=certs", "without --metrics-secure"),
        (
            "--metrics-secure --metrics-cert-path=no-such-folder",
            "no-such-folder/tls.crt",
        ),
        ("--kubeconfig=no-such-file", "no-such-file"),
        ("--namespace=a/b", "a/b"),
        ("--liveness-endpoint=alive", "must be like /name"),
        ("--liveness-endpoint=/readyz", "served already"),
        ("--metrics-bind-address=8080", "not an address"),
        ("--kube-api-qps=0", "above zero"),
        ("--restart-on-change=.", "observe"),
    ] {
        let host = Host::spawn(flags.split(' '));
        assert_eq!(host.wait().await.code(), Some(2), "{flags}");
        assert!(host.log().contains(complaint), "{flags}");
    }
}

/// The time from the first of `count` changes to the last of their writes, and the proxy that they
/// passed.
async fn time_to_sync(count: usize, flags: &[&str]) -> Option<(Duration, Proxy)> {
    let scenario = Scenario::for_misbehave().await?;
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let flags = flags
        .iter()
        .map(Into::into)
        .chain(args!["--kubeconfig", proxy.kubeconfig()]);
    let host = scenario.host(&[scenario.component("misbehave")], flags);
    host.ready().await;
    let started = Instant::now();
    for number in 0..count {
        scenario
            .tell(&format!("map-{number}"), json!({"do": "ok"}))
            .await;
    }
    eventually("the writes", async || {
        proxy
            .requests(|request| request.is("patch", "configmaps"))
            .len()
            >= count
    })
    .await;
    Some((started.elapsed(), proxy))
}

#[tokio::test]
async fn the_rate_and_the_user_agent_apply_to_a_guests_calls() {
    let flags = [
        "--kube-api-qps=1",
        "--kube-api-burst=1",
        "--user-agent=acme/7",
    ];
    let Some((took, proxy)) = time_to_sync(5, &flags).await else {
        return;
    };
    assert!(took >= Duration::from_secs(4), "{took:?}");
    for request in proxy.requests(|_| true) {
        let user_agent = request.headers["user-agent"].to_str().unwrap();
        // A guest's write also names its author.
        assert_eq!(user_agent.split(" component=").next(), Some("acme/7"));
    }
}

#[tokio::test]
async fn a_burst_passes_without_waiting_for_the_rate() {
    let Some((took, _)) = time_to_sync(15, &["--kube-api-qps=0.02", "--kube-api-burst=40"]).await
    else {
        return;
    };
    assert!(took < Duration::from_secs(50), "{took:?}");
}

#[tokio::test]
async fn the_lease_is_in_the_kubeconfigs_namespace_unless_a_flag_says_otherwise_and_names_this_process()
 {
    let leases = rule("coordination.k8s.io", "leases", "get create update");
    let Some(scenario) = Scenario::new(&[leases]).await else {
        return;
    };
    let mut config: Value =
        serde_json::from_slice(&std::fs::read(scenario.user.kubeconfig()).unwrap()).unwrap();
    config["contexts"][0]["context"]["namespace"] = scenario.namespace.clone().into();
    scenario.put("kubeconfig", config.to_string());
    let (own, named) = (
        scenario.cluster.namespace().await,
        scenario.cluster.namespace().await,
    );
    let mut cases = vec![
        (vec!["--namespace", &own], &own),
        (
            vec!["--namespace", &own, "--leader-election-namespace", &named],
            &named,
        ),
    ];
    // When the tests run in a pod, its namespace comes before the kubeconfig's.
    if !Path::new("/var/run/secrets/kubernetes.io/serviceaccount/namespace").exists() {
        cases.push((vec![], &scenario.namespace));
    }

    let (admin, mut identities) = (scenario.cluster.admin(), Vec::new());
    let machine = rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .to_lowercase();
    for (flags, namespace) in cases {
        let mut command = Host::command(flags);
        command
            .env("KUBECONFIG", scenario.path("kubeconfig"))
            .args(["--leader-elect", "--leader-election-id=mine"]);
        let _host = Host::from_command(&mut command);
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/mine");
        let lease: Value = eventually("the Lease", async || admin.get(&path).await).await;
        assert_eq!(lease["spec"]["leaseDurationSeconds"], 15);
        let identity = lease["spec"]["holderIdentity"]
            .as_str()
            .unwrap()
            .to_lowercase();
        assert_eq!(
            identity.strip_prefix(&format!("{machine}_")).map(str::len),
            Some(36),
            "{identity}"
        );
        assert!(!identities.contains(&identity));
        identities.push(identity);
    }
}

#[tokio::test]
async fn a_change_to_either_or_both_observed_files_stores_one_warning_and_exits_with_0() {
    for (changed, news) in [
        (&["old"][..], "old was modified"),
        (&["new"], "new was created"),
        (&["old", "new"], " was "),
    ] {
        let Some(scenario) = Scenario::new(&[]).await else {
            return;
        };
        scenario.put("old", "before");
        let files = args![
            "--restart-on-change",
            scenario.path("old"),
            "--restart-on-change",
            scenario.path("new")
        ];
        let host = scenario.host(
            &[],
            files.into_iter().chain(args!["--observer-interval=100ms"]),
        );
        host.ready().await;
        changed.iter().for_each(|name| scenario.put(name, "after"));

        assert_eq!(host.wait().await.code(), Some(0));
        let [event] = &stored_events(&scenario, "OperatorRestart").await[..] else {
            panic!("not one event")
        };
        assert_eq!(
            [&event["type"], &event["involvedObject"]["kind"]],
            ["Warning", "Namespace"]
        );
        let message = event["message"].as_str().unwrap();
        assert!(
            message.starts_with("Restarted because file ") && message.contains(news),
            "{message}"
        );
    }
}

#[tokio::test]
async fn a_trap_is_a_warning_about_the_workload_that_pod_name_leads_to() {
    let rules = [
        rule("", "configmaps", "list watch patch"),
        rule("", "pods", "get"),
        rule("apps", "replicasets", "get"),
    ];
    let Some(scenario) = Scenario::new(&rules).await else {
        return;
    };
    let labels = json!({"app": "host"});
    let pod = json!({"containers": [{"name": "host", "image": "host"}]});
    let set = json!({
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    });
    let (mut owners, mut uids) = (json!([]), Vec::new());
    for (api, kind, spec) in [
        ("apis/apps", "Deployment", &set),
        ("apis/apps", "ReplicaSet", &set),
        ("api", "Pod", &pod),
    ] {
        let name = kind.to_lowercase();
        let path = format!("/{api}/v1/namespaces/{}/{name}s", scenario.namespace);
        let object = json!({"metadata": {"name": name, "ownerReferences": owners}, "spec": spec});
        let uid = scenario.cluster.create(&path, object).await["metadata"]["uid"].take();
        owners = json!([
            {"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": uid, "controller": true},
        ]);
        uids.push(uid);
    }
    scenario.configure(&[scenario.component("misbehave")]);
    let mut command = Host::command(args![
        "--config",
        scenario.path("config.yaml"),
        "--namespace",
        scenario.namespace
    ]);
    let host = Host::from_command(
        command
            .env("KUBECONFIG", scenario.user.kubeconfig())
            .env("POD_NAME", "pod"),
    );
    scenario.tell("bad", json!({"do": "panic"})).await;

    let event = scenario.event("SyncPanicked").await;
    assert_eq!(
        [&event["type"], &event["involvedObject"]["kind"]],
        ["Warning", "Deployment"]
    );
    assert_eq!(event["involvedObject"]["uid"], uids[0]);
    let message = event["message"].as_str().unwrap();
    assert!(
        message.contains(&format!("misbehave/main on {}/bad", scenario.namespace)),
        "{message}"
    );
    scenario.tell("good", json!({"do": "ok"})).await;
    scenario
        .wait_synced_by(
            "good",
            &revision(&std::fs::read(guest("misbehave")).unwrap()),
        )
        .await;
    assert!(host.is_running());
}

#[tokio::test]
async fn the_spam_filter_follows_its_flags() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let host = scenario.host(
        &[scenario.component("misbehave")],
        ["--event-burst=1", "--event-interval=1h"],
    );
    scenario.tell("bad", json!({"do": "panic"})).await;
    scenario.event("SyncPanicked").await;
    let dropped = async || {
        host.metric("davit_events_dropped_total", &[("cause", "spam")])
            .await
            >= Some(1.0)
    };
    eventually("an event to be dropped", dropped).await;
    // The default burst would let 25 through.
    assert!(
        host.metric("controller_runtime_reconcile_panics_total", &[])
            .await
            < Some(25.0)
    );
}

#[tokio::test]
async fn a_guest_that_needs_nothing_from_kubernetes_syncs_without_a_cluster_and_its_events_are_logged()
 {
    let dir = tempfile::tempdir().unwrap();
    let (calm, fragile) = (
        dir.path().join("calm.wasm"),
        dir.path().join("fragile.wasm"),
    );
    std::fs::write(&calm, WatGuest::with_key("one").build()).unwrap();
    std::fs::write(
        &fragile,
        WatGuest::with_key("one").on_sync("unreachable").build(),
    )
    .unwrap();
    let host = Host::spawn(args!["--component", calm, "--component", fragile]);
    host.ready().await;

    let successes = [("controller", "calm/main"), ("result", "success")];
    eventually("a sync", async || {
        host.metric("controller_runtime_reconcile_total", &successes)
            .await
            == Some(1.0)
    })
    .await;
    host.wait_for_log(&[
        r#""message":"event""#,
        "Warning",
        "SyncPanicked",
        "fragile/main",
    ])
    .await;
    assert_eq!(host.stop().await.code(), Some(0));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn in_a_pod_the_host_uses_the_service_account_and_its_namespace() {
    use std::process::Command;

    // The account's files have a fixed path, so the host gets a mount namespace of its own.
    const IN_A_POD: &str = r#"mount -t tmpfs none /var/run && mkdir -p /var/run/secrets/kubernetes.io &&
        ln -s "$0" /var/run/secrets/kubernetes.io/serviceaccount && exec "$@""#;
    let in_a_pod = |account: &Path| {
        let mut command = Command::new("unshare");
        command
            .args(["--map-root-user", "--mount", "sh", "-c", IN_A_POD])
            .arg(account);
        command
    };
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    if !in_a_pod(scenario.dir.path())
        .arg("true")
        .status()
        .is_ok_and(|status| status.success())
    {
        return crate::support::skip("`unshare` cannot make a mount namespace here");
    }
    let kubeconfig: Value =
        serde_json::from_slice(&std::fs::read(scenario.cluster.kubeconfig()).unwrap()).unwrap();
    let cluster = &kubeconfig["clusters"][0]["cluster"];
    scenario.put(
        "ca.crt",
        std::fs::read(cluster["certificate-authority"].as_str().unwrap()).unwrap(),
    );
    scenario.put("token", scenario.user.token());
    scenario.put("namespace", format!("{}\n", scenario.namespace));
    scenario.configure(&[scenario.component("misbehave")]);

    let usual = Host::command(args!["--config", scenario.path("config.yaml")]);
    let mut command = in_a_pod(scenario.dir.path());
    command.arg(usual.get_program()).args(usual.get_args());
    for (name, value) in usual.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    let port = cluster["server"]
        .as_str()
        .unwrap()
        .rsplit(':')
        .next()
        .unwrap();
    let host = Host::from_command(
        command
            .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
            .env("KUBERNETES_SERVICE_PORT", port),
    );
    scenario.tell("object", json!({"do": "ok"})).await;
    scenario
        .wait_synced_by(
            "object",
            &revision(&std::fs::read(guest("misbehave")).unwrap()),
        )
        .await;
    assert_eq!(
        host.wait_for_log(&[r#""message":"starting""#]).await["namespace"],
        scenario.namespace
    );
}
