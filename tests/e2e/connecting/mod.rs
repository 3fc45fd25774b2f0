//! Reaching the API server: certificates, proxies, credential plugins and descriptors.

mod comparison;
mod extensions;
mod gzip;
mod like_kubectl;
mod peers;
mod pki;

use std::{
    fs,
    process::{Command, Stdio},
};

use davit_cluster::{Client, ClientOptions};
use davit_core::metrics::Metrics;
use rustix::process::{Pid, test_kill_process};
use serde_json::{Value, json};

use self::{peers::Protocol, pki::Pki};
use crate::support::{Host, args, binary, config_from, eventually};

const PLUGIN_VERSION: &str = "client.authentication.k8s.io/v1";

/// Writes `kubeconfig`, for a user whose plugin is the shell `script`, run in the same folder.
fn with_plugin(pki: &Pki, port: u16, script: &str) {
    let script = format!("cd '{}'; echo >> runs; {script}", pki.path("").display());
    let plugin = json!({
        "apiVersion": PLUGIN_VERSION,
        "command": "sh",
        "args": ["-c", script],
        "interactiveMode": "Never",
    });
    let server = format!("https://127.0.0.1:{port}");
    let cluster = json!({"server": server, "certificate-authority": "ca.crt"});
    let kubeconfig = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": {"exec": plugin}}],
    });
    pki.put("kubeconfig", kubeconfig.to_string());
}

fn credential(status: Value) -> String {
    json!({"apiVersion": PLUGIN_VERSION, "kind": "ExecCredential", "status": status}).to_string()
}

fn client(pki: &Pki) -> Client {
    let config = config_from(&pki.path("kubeconfig"));
    Client::new(config, ClientOptions::default(), &Metrics::default()).unwrap()
}

fn runs(pki: &Pki) -> usize {
    fs::read(pki.path("runs")).unwrap_or_default().len()
}

async fn server(pki: &Pki) -> peers::Peer<peers::Call> {
    let tls = peers::acceptor(pki, &["server"], "server", Protocol::Http2);
    peers::server(Some(tls)).await
}

#[tokio::test]
async fn clients_on_any_runtime_share_one_run_of_the_plugin() {
    let Some(pki) = Pki::new() else { return };
    let server = server(&pki).await;
    with_plugin(&pki, server.port, "cat issued");
    pki.put("issued", credential(json!({"token": "a"})));
    // The first client's runtime never runs.
    let idle = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    let _first = {
        let _entered = idle.enter();
        client(&pki)
    };
    let calls = (0..4).map(|_| async { client(&pki).get::<Value>("/api").await });
    let outcome = futures::future::try_join_all(calls).await;
    idle.shutdown_background();
    outcome.unwrap();
    assert_eq!((runs(&pki), server.take_notes().len()), (1, 4));
}

#[tokio::test]
async fn a_plugins_certificate_is_renewed_before_it_expires_and_no_call_waits_for_that() {
    let Some(pki) = Pki::new() else { return };
    let server = server(&pki).await;
    let in_a_while = std::time::SystemTime::now() + std::time::Duration::from_secs(16);
    let expiry = k8s_openapi::jiff::Timestamp::try_from(in_a_while).unwrap();
    let issue = |name: &str, expiry: Option<String>| {
        credential(json!({
            "clientCertificateData": pki.text(&format!("{name}.crt")),
            "clientKeyData": pki.text(&format!("{name}.key")),
            "expirationTimestamp": expiry,
        }))
    };
    // Each run waits until there is something to print.
    let script = "until [ -s issued ]; do sleep 0.05; done; cat issued; rm issued";
    with_plugin(&pki, server.port, script);
    pki.put("issued", issue("client", Some(expiry.to_string())));
    let client = client(&pki);
    let shown = async || {
        client.get::<Value>("/api").await.unwrap();
        server.take_notes().remove(0).client_certificate.unwrap()
    };
    let first = shown().await;

    eventually("the plugin to be run again", async || runs(&pki) == 2).await;
    assert_eq!(shown().await, first);
    pki.put("issued", issue("server", None));
    eventually("the new certificate", async || shown().await != first).await;
    assert_eq!(runs(&pki), 2);
}

#[tokio::test]
async fn sigterm_stops_a_host_that_waits_for_its_plugin_and_kills_the_plugin() {
    let Some(pki) = Pki::new() else { return };
    let server = server(&pki).await;
    with_plugin(&pki, server.port, "sleep 600 & echo $! > pid; wait");
    let host = Host::spawn(args!["--kubeconfig", pki.path("kubeconfig")]);
    let pid: i32 = eventually("the plugin to start", async || {
        fs::read_to_string(pki.path("pid"))
            .ok()?
            .trim()
            .parse::<i32>()
            .ok()
    })
    .await;
    assert!(host.stop().await.success());
    eventually("the plugin's child to end", async || {
        // In a container, nobody may reap an orphan.
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        test_kill_process(Pid::from_raw(pid).unwrap()).is_err() || stat.contains(") Z ")
    })
    .await;
}

#[tokio::test]
async fn two_kubeconfigs_that_kubectl_refuses_connect_as_in_the_first_release() {
    let Some(pki) = Pki::new() else { return };
    let server = server(&pki).await;
    with_plugin(&pki, server.port, "cat issued");
    pki.put("issued", credential(json!({"token": "a"})));
    let usual: Value = serde_json::from_str(&pki.text("kubeconfig")).unwrap();
    let mut without_mode = usual.clone();
    without_mode["users"][0]["user"]["exec"]["interactiveMode"].take();
    let mut unchecked = usual;
    let cluster = &mut unchecked["clusters"][0]["cluster"];
    cluster["certificate-authority"] = "client.crt".into();
    cluster["insecure-skip-tls-verify"] = true.into();
    for (kubeconfig, warns) in [(without_mode, false), (unchecked, true)] {
        pki.put("kubeconfig", kubeconfig.to_string());
        let mut command = tokio::process::Command::new(binary("host"));
        command
            .args(["check", "--kubeconfig"])
            .arg(pki.path("kubeconfig"));
        let output = command.stdin(Stdio::null()).output().await.unwrap();
        assert!(output.status.success(), "{output:?}");
        assert!(!server.take_notes().is_empty());
        let log = String::from_utf8_lossy(&output.stderr);
        assert_eq!(log.contains("certificate is not checked"), warns, "{log}");
    }
}

#[tokio::test]
async fn the_soft_limit_on_open_files_is_raised() {
    let Some(pki) = Pki::new() else { return };
    let server = server(&pki).await;
    // The plugin inherits the host's limit.
    with_plugin(&pki, server.port, "ulimit -Sn > limit");
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -Sn 200; exec "$0" check --kubeconfig "$1""#]);
    let command = command.arg(binary("host")).arg(pki.path("kubeconfig"));
    let output = command.output().unwrap();
    let limit: u64 = pki.text("limit").trim().parse().unwrap();
    assert!(limit > 200, "{output:?}");
}
