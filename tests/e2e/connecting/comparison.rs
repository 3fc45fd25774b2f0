//! Runs kubectl and `host check` with the same files and variables, and compares what arrives.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
};

use davit_cluster::LocalCluster;
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::process::Command;

use super::{
    peers::{self, Call, Peer, Protocol},
    pki::Pki,
};
use crate::support::{PATIENCE, binary, skip};

/// One row of the table. In its texts, `$PORT` stands for the port of the server, `$PROXY` for the
/// address of the proxy, and `$OWN` for the path of its kubeconfig.
pub struct Case {
    name: &'static str,
    /// `None` if both programs must connect, else a part of the host's error.
    refusal: Option<&'static str>,
    is_proxied: bool,
    cluster: Value,
    user: Value,
    text: Option<Vec<u8>>,
    variables: Vec<(&'static str, &'static str)>,
    chain: Vec<&'static str>,
    key: &'static str,
    protocol: Protocol,
}

/// A case that starts from a token, and a server whose certificate is from `ca.crt`.
pub fn connects(name: &'static str) -> Case {
    Case {
        name,
        refusal: None,
        is_proxied: false,
        cluster: json!({"server": "https://127.0.0.1:$PORT", "certificate-authority": "ca.crt"}),
        user: json!({"token": "hunter2"}),
        text: None,
        variables: vec![("KUBECONFIG", "$OWN")],
        chain: vec!["server"],
        key: "server",
        protocol: Protocol::default(),
    }
}

pub fn refused(name: &'static str, error: &'static str) -> Case {
    Case {
        refusal: Some(error),
        ..connects(name)
    }
}

/// What one run has shown.
#[derive(Debug, PartialEq)]
struct Outcome {
    succeeded: bool,
    first_call: Option<Call>,
    first_proxy_request: Option<String>,
}

impl Case {
    pub fn cluster(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.cluster[field] = value.into();
        self
    }

    pub fn trusting(self, file: &str) -> Self {
        self.cluster("certificate-authority", file)
    }

    pub fn insecure(self) -> Self {
        self.trusting("").cluster("insecure-skip-tls-verify", true)
    }

    pub fn user(self, user: Value) -> Self {
        Self { user, ..self }
    }

    /// The whole kubeconfig.
    pub fn text(self, text: impl Into<Vec<u8>>) -> Self {
        Self {
            text: Some(text.into()),
            ..self
        }
    }

    pub fn variable(mut self, name: &'static str, value: &'static str) -> Self {
        self.variables.push((name, value));
        self
    }

    pub fn serving(self, chain: &[&'static str]) -> Self {
        Self {
            chain: chain.into(),
            key: chain[0],
            ..self
        }
    }

    pub fn signing_with(self, key: &'static str) -> Self {
        Self { key, ..self }
    }

    pub fn over(self, protocol: Protocol) -> Self {
        Self { protocol, ..self }
    }

    pub fn proxied(self) -> Self {
        Self {
            is_proxied: true,
            ..self
        }
    }

    /// How the two programs differ from each other, or from the table.
    async fn fault(&self, pki: &Pki, kubectl: &Path) -> Option<String> {
        let tls = peers::acceptor(pki, &self.chain, self.key, self.protocol);
        let server = peers::server((self.protocol != Protocol::Plain).then_some(tls)).await;
        let proxy_tls = peers::acceptor(pki, &["server"], "server", Protocol::Http1);
        let proxy = peers::proxy(server.port, proxy_tls).await;
        let file = pki.path(&format!("kubeconfig-{}", server.port));
        let fill = |text: &str| {
            text.replace("$PORT", &server.port.to_string())
                .replace("$PROXY", &format!("127.0.0.1:{}", proxy.port))
        };
        let usual = json!({
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": self.cluster}],
            "users": [{"name": "u", "user": self.user}],
        });
        let text = self.text.clone().unwrap_or(usual.to_string().into());
        std::fs::write(&file, fill(str::from_utf8(&text).unwrap())).unwrap();
        let command = |program: &Path, subcommand: &str| {
            let mut command = Command::new(program);
            command
                .arg(subcommand)
                .env_clear()
                .current_dir(pki.path("elsewhere"));
            command
                .env("HOME", pki.path("elsewhere"))
                .env("PATH", "/usr/bin:/bin");
            for (name, value) in &self.variables {
                command.env(name, fill(value).replace("$OWN", file.to_str().unwrap()));
            }
            command
        };
        let (theirs, their_output) = run(command(kubectl, "version"), &server, &proxy).await;
        let (ours, our_output) = run(command(&binary("host"), "check"), &server, &proxy).await;
        let connects = self.refusal.is_none();
        let is_right = ours == theirs
            && (ours.succeeded, ours.first_call.is_some()) == (connects, connects)
            && ours.first_proxy_request.is_some() == self.is_proxied
            && our_output.contains(self.refusal.unwrap_or_default())
            && !our_output.contains("hunter2");
        (!is_right).then(|| {
            format!(
                "{}:\n  kubectl {theirs:?} {their_output}\n  host {ours:?} {our_output}",
                self.name
            )
        })
    }
}

async fn run(mut command: Command, server: &Peer<Call>, proxy: &Peer<String>) -> (Outcome, String) {
    let running = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(PATIENCE, running)
        .await
        .unwrap()
        .unwrap();
    let outcome = Outcome {
        succeeded: output.status.success(),
        first_call: server.take_notes().into_iter().next(),
        first_proxy_request: proxy.take_notes().into_iter().next(),
    };
    let text = [output.stdout, output.stderr].concat();
    (outcome, String::from_utf8_lossy(&text).replace('\n', " "))
}

fn find_kubectl() -> Option<PathBuf> {
    let found = LocalCluster::find_program("kubectl");
    if found.is_none() {
        skip("kubectl is not installed");
    }
    found
}

pub async fn compare(pki: &Pki, cases: Vec<Case>) {
    let Some(kubectl) = find_kubectl() else {
        return;
    };
    // The programs run in another folder, since a kubeconfig's paths are relative to the file.
    std::fs::create_dir(pki.path("elsewhere")).unwrap();
    let faults: Vec<_> = stream::iter(&cases)
        .map(|case| case.fault(pki, &kubectl))
        .buffered(2)
        .collect()
        .await;
    let faults: Vec<_> = faults.into_iter().flatten().collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
