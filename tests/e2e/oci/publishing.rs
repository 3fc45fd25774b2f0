//! `host push`, credential helpers, and gzipped files.

use std::{collections::HashMap, fs, io::Write, os::unix::fs::PermissionsExt, process::Command};

use axum::{Json, http::StatusCode, routing::post};
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};

use super::{Fixture, HTPASSWD, NAME, plain, token_for};
use crate::support::{Answer, Flow, Relay, Scenario, another_build, binary, guest, revision};

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

impl Fixture {
    async fn push(&self, address: std::net::SocketAddr, content: &[u8], flags: &[&str]) -> Answer {
        self.scenario.put("pushed", content);
        let mut command = Command::new(binary("host"));
        command
            .env_clear()
            .envs(["DOCKER_CONFIG", "PATH"].map(|name| (name, self.scenario.dir.path())));
        command
            .arg("push")
            .arg(self.scenario.path("pushed"))
            .arg(format!("oci://{address}/{NAME}"))
            .args(plain(address))
            .args(flags);
        // The test's own servers must go on answering.
        tokio::task::spawn_blocking(move || Answer::of_command(&mut command))
            .await
            .unwrap()
    }

    /// Makes Docker's file name a helper that answers with this login.
    fn install_helper(&self, user: &str, secret: &str) {
        let (answer, address) = (
            json!({"Username": user, "Secret": secret}),
            self.registry.address,
        );
        let script = format!(
            "#!/bin/sh\nread -r server\n[ \"$1 $server\" = 'get {address}' ] && echo '{answer}'\n"
        );
        self.scenario.put("docker-credential-tests", script);
        fs::set_permissions(
            self.scenario.path("docker-credential-tests"),
            fs::Permissions::from_mode(0o755),
        )
        .unwrap();
        self.scenario.put(
            "config.json",
            json!({"credHelpers": {address.to_string(): "tests"}}).to_string(),
        );
    }

    async fn pushes_and_pulls(&self, tag: &str) {
        let (wasm, address) = (another_build("misbehave", tag), self.registry.address);
        self.push(address, &wasm, &[]).await.success();
        self.runs(&self.host(address, &[]), &revision(&wasm)).await;
    }
}

#[tokio::test]
async fn a_push_writes_the_cncf_layout_and_refuses_what_is_no_component() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    let (wasm, address) = (
        another_build("misbehave", "pushed"),
        fixture.registry.address,
    );
    let digest = fixture.push(address, &gzip(&wasm), &[]).await.success();
    let fetch = |what: &str| {
        fixture
            .registry
            .oras(&format!("{what} --plain-http {address}/{NAME}"))
    };
    assert_eq!(fetch("resolve"), digest);
    let [manifest, config] = ["manifest fetch", "manifest fetch-config"]
        .map(|what| serde_json::from_str::<Value>(&fetch(what)).unwrap());
    assert_eq!(
        manifest["config"]["mediaType"],
        "application/vnd.wasm.config.v0+json"
    );
    assert_eq!(manifest["layers"][0]["mediaType"], "application/wasm");
    assert_eq!(
        [
            &config["architecture"],
            &config["os"],
            &config["layerDigests"][0]
        ],
        ["wasm", "wasip2", &revision(&wasm)]
    );
    assert_eq!(
        fs::read(fixture.registry.blob(&revision(&wasm))).unwrap(),
        wasm
    );
    // The same code keeps its digest, and so its signatures.
    assert_eq!(fixture.push(address, &wasm, &[]).await.success(), digest);

    let refused = fixture.push(address, b"#!/bin/sh", &[]).await;
    assert!(
        refused.code == Some(1) && refused.stdout.is_empty(),
        "{refused:?}"
    );
    let relay = Relay::start(address).await;
    relay.set(Flow::Silent);
    let late = fixture
        .push(relay.address, &wasm, &["--oci-timeout=1s"])
        .await;
    assert!(
        late.code == Some(1) && late.stderr.contains("--oci-timeout"),
        "{late:?}"
    );
    assert_eq!(fetch("resolve"), digest);
}

#[tokio::test]
async fn pushes_and_pulls_take_a_password_or_an_identity_token_from_a_helper() {
    let Some(mut fixture) = Fixture::new().await else {
        return;
    };
    fixture.scenario.put("htpasswd", HTPASSWD);
    let auth = json!({"htpasswd": {"realm": "tests", "path": fixture.scenario.path("htpasswd")}});
    fixture.registry.restart(auth, Value::Null).await;
    fixture.install_helper("davit", "wrong horse");
    let refused = fixture
        .push(
            fixture.registry.address,
            &another_build("misbehave", "pushed"),
            &[],
        )
        .await;
    assert!(
        refused.stderr.contains("refused access") && !refused.stderr.contains("horse"),
        "{refused:?}"
    );
    fixture.install_helper("davit", "correct horse");
    fixture.pushes_and_pulls("pushed").await;

    let (token, certificate) = token_for(&["pull", "push"]);
    let issue = async move |form: String| {
        let form: HashMap<_, _> = form
            .split('&')
            .filter_map(|pair| pair.split_once('='))
            .collect();
        let is_known = (form["grant_type"], form["refresh_token"]) == ("refresh_token", "identity");
        is_known
            .then(|| Json(json!({"access_token": token})))
            .ok_or(StatusCode::UNAUTHORIZED)
    };
    let _server = fixture.require_tokens(certificate, post(issue)).await;
    fixture.install_helper("<token>", "identity");
    fixture.pushes_and_pulls("moved").await;
    let auths = json!({fixture.registry.address.to_string(): {"identitytoken": "identity"}});
    fixture
        .scenario
        .put("config.json", json!({"auths": auths}).to_string());
    fixture.pushes_and_pulls("pushed").await;
}

#[tokio::test]
async fn a_gzipped_file_runs_and_is_limited_by_its_unpacked_size() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    assert!(
        gzip(&fs::read(guest("webapp")).unwrap()).len() < 1 << 20,
        "webapp must fit a ConfigMap"
    );
    let wasm = fs::read(guest("misbehave")).unwrap();
    let packed = gzip(&wasm);
    scenario.put("misbehave.wasm.gz", &packed);
    let entry = json!({"source": "misbehave.wasm.gz", "namespaces": [scenario.namespace], "limits": {"componentSize": "2Mi"}});
    let host = scenario.host(&[entry], [""; 0]);
    host.wait_for_revision("misbehave", &revision(&wasm)).await;

    scenario.put("misbehave.wasm.gz", gzip(&vec![0; 64 << 20]));
    host.wait_for_trouble("misbehave", "running", &["componentSize"])
        .await;
    scenario.put("misbehave.wasm.gz", &packed[..packed.len() / 2]);
    let status = host
        .wait_for_trouble("misbehave", "running", &["gzip"])
        .await;
    assert_eq!(status["revision"], revision(&wasm));
}
