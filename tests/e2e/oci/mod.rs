//! Components from a real registry.

mod publishing;
mod signatures;

use std::{
    collections::BTreeSet, ffi::OsString, fs, net::SocketAddr, os::unix::fs::DirBuilderExt,
    sync::Arc,
};

use axum::{
    Json, Router,
    http::{HeaderMap, StatusCode},
    routing::{MethodRouter, get},
};
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use davit_core::task::Task;
use futures::FutureExt;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use serde_json::{Value, json};

use crate::support::{
    Flow, Host, Registry, Relay, Scenario, another_build, args, eventually, guest, revision,
};

const NAME: &str = "team/misbehave:main";
pub(crate) const LOGIN: &str = "davit:correct horse";
/// [`LOGIN`], hashed with bcrypt.
pub(crate) const HTPASSWD: &str =
    "davit:$2y$04$abcdefghijklmnopqrstuujydOTSfIH/d5oUHpsygqV5X9xJLQc6e\n";

/// A registry that holds `misbehave`, and a cache folder.
struct Fixture {
    scenario: Scenario,
    registry: Registry,
    first: String,
    manifest: String,
}

impl Fixture {
    async fn new() -> Option<Self> {
        let (scenario, registry) = (Scenario::for_misbehave().await?, Registry::start().await?);
        let wasm = fs::read(guest("misbehave")).unwrap();
        let manifest = registry.push(NAME, &wasm).await;
        // Compiled code is shared with the other tests; pulls are not.
        let compiled =
            std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache/davit/compiled");
        fs::create_dir_all(scenario.path("cache")).unwrap();
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&compiled)
            .unwrap();
        std::os::unix::fs::symlink(compiled, scenario.path("cache/compiled")).unwrap();
        Some(Self {
            scenario,
            registry,
            first: revision(&wasm),
            manifest,
        })
    }

    /// Moves the tag to another build, and returns its revision.
    async fn move_tag(&self) -> String {
        let wasm = another_build("misbehave", "moved");
        self.registry.push(NAME, &wasm).await;
        revision(&wasm)
    }

    fn host_with(&self, mut entry: Value, flags: &[OsString]) -> Host {
        let Scenario {
            namespace,
            user,
            dir,
            ..
        } = &self.scenario;
        entry["namespaces"] = json!([namespace]);
        self.scenario.configure(&[entry]);
        let mut command = Host::command(flags);
        command.args(args![
            "--config",
            dir.path().join("config.yaml"),
            "--cache-dir",
            dir.path().join("cache")
        ]);
        command.args(args![
            "--kubeconfig",
            user.kubeconfig(),
            "--namespace",
            namespace,
            "--oci-poll-interval=200ms"
        ]);
        Host::from_command(
            command
                .env("DOCKER_CONFIG", dir.path())
                .env("PATH", dir.path())
                .env("NO_PROXY", "127.0.0.1"),
        )
    }

    /// A host that follows the tag at `address`, over plain HTTP.
    fn host(&self, address: SocketAddr, flags: &[&str]) -> Host {
        let flags: Vec<_> = flags
            .iter()
            .map(OsString::from)
            .chain(plain(address))
            .collect();
        self.host_with(tagged(address), &flags)
    }

    /// Waits until `revision` syncs a ConfigMap that no earlier host has seen.
    async fn runs(&self, host: &Host, revision: &str) {
        let name = format!("of-{}", host.pid());
        self.scenario.tell(&name, json!({"do": "ok"})).await;
        host.ready().await;
        eventually(&format!("{revision} to serve"), async || {
            host.component("misbehave").await["revision"] == revision
        })
        .await;
        self.scenario.wait_synced_by(&name, revision).await;
    }

    /// The digests of the cached blobs, and the names of any other files there, except reference
    /// records.
    fn cached(&self) -> BTreeSet<String> {
        let files = fs::read_dir(self.scenario.path("cache/oci"))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let blobs =
            files.filter(|path| path.extension().is_none_or(|extension| extension != "ref"));
        blobs
            .map(|path| revision(&fs::read(path).unwrap()))
            .collect()
    }

    /// Restarts the registry with `issue` as its token server.
    async fn require_tokens(&mut self, certificate: String, issue: MethodRouter) -> Task {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let realm = format!("http://{}/token", listener.local_addr().unwrap());
        let server = davit_core::task::spawn(
            axum::serve(listener, Router::new().route("/token", issue))
                .into_future()
                .map(drop),
        );
        self.scenario.put("issuer.pem", certificate);
        let bundle = self.scenario.path("issuer.pem");
        let auth = json!({
            "token": {
                "realm": realm,
                "service": "registry",
                "issuer": "tests",
                "rootcertbundle": bundle,
            },
        });
        self.registry.restart(auth, Value::Null).await;

        server
    }

    fn log_in(&self, login: &str) {
        let auths = json!({self.registry.address.to_string(): {"auth": STANDARD.encode(login)}});
        self.scenario
            .put("config.json", json!({"auths": auths}).to_string());
    }
}

fn tagged(address: SocketAddr) -> Value {
    json!({"source": format!("oci://{address}/{NAME}")})
}

fn plain(address: SocketAddr) -> [OsString; 2] {
    args!["--oci-plain-http", address.to_string()]
}

/// With its only component refused, a host says why and exits.
async fn refuses(host: Host, parts: &[&str]) {
    assert_eq!(host.wait().await.code(), Some(1));
    assert!(!host.logged(parts).is_empty(), "no line has {parts:?}");
}

#[tokio::test]
async fn a_moved_tag_swaps_the_code_with_one_download_for_each_revision() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    let host = fixture.host(fixture.registry.address, &[]);
    fixture.runs(&host, &fixture.first).await;
    let second = fixture.move_tag().await;
    fixture.runs(&host, &second).await;
    assert_eq!(host.logged(&[r#""message":"pulling""#]).len(), 2);
}

#[tokio::test]
async fn a_digest_reference_ignores_the_tag_and_needs_the_registry_only_once() {
    let Some(mut fixture) = Fixture::new().await else {
        return;
    };
    fixture.move_tag().await;
    let address = fixture.registry.address;
    let entry = json!({"source": format!("oci://{address}/team/misbehave@{}", fixture.manifest)});
    fixture
        .runs(
            &fixture.host_with(entry.clone(), &plain(address)),
            &fixture.first,
        )
        .await;

    fixture.registry.stop();
    let host = fixture.host_with(entry, &plain(address));
    fixture.runs(&host, &fixture.first).await;
    assert_eq!(host.logged(&["the pull failed"]), [] as [Value; 0]);
}

#[tokio::test]
async fn a_pin_holds_when_the_tag_moves_and_across_a_restart() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    let mut entry = tagged(fixture.registry.address);
    entry["digest"] = fixture.first.clone().into();
    let start = || fixture.host_with(entry.clone(), &plain(fixture.registry.address));
    let host = start();
    fixture.runs(&host, &fixture.first).await;
    let second = fixture.move_tag().await;
    host.wait_for_log(&["is pinned", &fixture.first, &second])
        .await;
    fixture.runs(&host, &fixture.first).await;
    assert_eq!(
        host.component("misbehave").await["history"][0]["to"],
        second
    );
    drop(host);
    fixture.runs(&start(), &fixture.first).await;
    assert_eq!(fixture.cached(), [fixture.first.clone()].into());
}

#[tokio::test]
async fn a_blob_that_is_cut_midway_is_neither_run_nor_cached() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    let relay = Relay::start(fixture.registry.address).await;
    let host = fixture.host(relay.address, &[]);
    fixture.runs(&host, &fixture.first).await;

    relay.set(Flow::Cut);
    let second = fixture.move_tag().await;
    host.wait_for_log(&["the download failed"]).await;
    fixture.runs(&host, &fixture.first).await;
    assert_eq!(fixture.cached(), [fixture.first.clone()].into());

    relay.set(Flow::Pass);
    fixture.runs(&host, &second).await;
    assert_eq!(fixture.cached(), [fixture.first.clone(), second].into());
}

#[tokio::test]
async fn a_blob_that_the_registry_has_damaged_is_neither_run_nor_cached() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    let blob = fixture.registry.blob(&fixture.first);
    let mut bytes = fs::read(&blob).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(blob, &bytes).unwrap();
    refuses(
        fixture.host(fixture.registry.address, &[]),
        &[&fixture.first, &revision(&bytes)],
    )
    .await;
    assert_eq!(fixture.cached(), [].into());
}

#[tokio::test]
async fn with_the_registry_stopped_a_restarted_host_starts_the_cached_revision() {
    let Some(mut fixture) = Fixture::new().await else {
        return;
    };
    let address = fixture.registry.address;
    let host = fixture.host(address, &[]);
    fixture.runs(&host, &fixture.first).await;
    let second = fixture.move_tag().await;
    fixture.runs(&host, &second).await;
    fixture.registry.stop();
    host.wait_for_log(&["cannot reach the registry"]).await;
    fixture.runs(&host, &second).await;
    assert!(host.stop().await.success());

    let host = fixture.host(address, &[]);
    fixture.runs(&host, &second).await;
    host.wait_for_log(&["starting the cached revision", &second])
        .await;
    host.wait_for_trouble(
        "misbehave",
        "running",
        &["the cached revision is used", "cannot reach the registry"],
    )
    .await;
    drop(host);

    fs::remove_dir_all(fixture.scenario.path("cache/oci")).unwrap();
    refuses(fixture.host(address, &[]), &["cannot reach the registry"]).await;
}

#[tokio::test]
async fn a_silent_registry_does_not_hold_up_a_cached_start_and_is_followed_once_it_answers() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    let relay = Relay::start(fixture.registry.address).await;
    fixture
        .runs(&fixture.host(relay.address, &[]), &fixture.first)
        .await;
    let second = fixture.move_tag().await;

    relay.set(Flow::Silent);
    let host = fixture.host(relay.address, &["--oci-timeout=10s"]);
    host.wait_for_log(&["starting the cached revision", "did not answer within 5s"])
        .await;
    fixture.runs(&host, &fixture.first).await;
    relay.set(Flow::Pass);
    fixture.runs(&host, &second).await;
    assert_eq!(host.component("misbehave").await["error"], Value::Null);
}

#[tokio::test]
async fn a_pull_works_without_a_cache_folder() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    fixture.scenario.put("cache/oci", "a file is in the way");
    let host = fixture.host(fixture.registry.address, &[]);
    fixture.runs(&host, &fixture.first).await;
    host.wait_for_log(&["pulls are not cached"]).await;
}

#[tokio::test]
async fn passwords_come_from_dockers_file_which_is_read_again() {
    let Some(mut fixture) = Fixture::new().await else {
        return;
    };
    fixture.scenario.put("htpasswd", HTPASSWD);
    let auth = json!({"htpasswd": {"realm": "tests", "path": fixture.scenario.path("htpasswd")}});
    fixture.registry.restart(auth, Value::Null).await;
    let start = || fixture.host(fixture.registry.address, &["--log-level=debug"]);
    refuses(start(), &["refused access", "has no credentials"]).await;
    fixture
        .scenario
        .put("config.json", r#"{"credsStore": "desktop"}"#);
    refuses(
        start(),
        &["refused access", "cannot run docker-credential-desktop"],
    )
    .await;

    fixture.log_in(LOGIN);
    let host = start();
    fixture.runs(&host, &fixture.first).await;
    fixture.log_in("davit:wrong");
    host.wait_for_log(&["refused access", "check the credentials"])
        .await;
    assert!(!host.log().contains("correct horse") && !host.log().contains(&STANDARD.encode(LOGIN)));
}

/// A token for these actions, and the certificate that verifies it.
fn token_for(actions: &[&str]) -> (String, String) {
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let certificate = CertificateParams::default().self_signed(&key).unwrap();
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let header = json!({"typ": "JWT", "alg": "ES256", "x5c": [STANDARD.encode(certificate.der())]});
    let access = json!([{"type": "repository", "name": "team/misbehave", "actions": actions}]);
    let claims = json!({
        "iss": "tests",
        "aud": "registry",
        "nbf": now - 60,
        "exp": now + 3600,
        "access": access,
    });
    let signed = [header, claims]
        .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");

    // A JWT has the signature's two numbers at 32 bytes each, where DER gives each a tag and a
    // length.
    let der = rcgen::SigningKey::sign(&key, signed.as_bytes()).unwrap();
    let (r, s) = der[2..].split_at(2 + usize::from(der[3]));
    let signature = [r, s].map(|number| {
        let padded = [&[0; 32], &number[2..]].concat();
        padded[padded.len() - 32..].to_vec()
    });
    (
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature.concat())),
        certificate.pem(),
    )
}

#[tokio::test]
async fn a_token_is_fetched_with_the_password() {
    let Some(mut fixture) = Fixture::new().await else {
        return;
    };
    let (token, certificate) = token_for(&["pull"]);
    let answer = Arc::new(json!({"token": token}));
    let issue = async move |headers: HeaderMap| {
        let known = headers
            .get("authorization")
            .is_some_and(|value| *value == format!("Basic {}", STANDARD.encode(LOGIN)));
        known
            .then(|| Json(answer.clone()))
            .ok_or((StatusCode::UNAUTHORIZED, "who is this?"))
    };
    let _server = fixture.require_tokens(certificate, get(issue)).await;

    fixture.log_in("davit:wrong");
    refuses(
        fixture.host(fixture.registry.address, &[]),
        &["refused access", "who is this?"],
    )
    .await;
    fixture.log_in(LOGIN);
    let host = fixture.host(fixture.registry.address, &["--log-level=debug"]);
    fixture.runs(&host, &fixture.first).await;
    assert!(!host.log().contains(&token));
}

#[tokio::test]
async fn one_process_speaks_tls_to_the_api_server_and_to_a_registry_with_a_private_ca() {
    let Some(mut fixture) = Fixture::new().await else {
        return;
    };
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
        .distinguished_name
        .push(rcgen::DnType::CommonName, "private CA");
    let (ca, key) = (
        CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap(),
        KeyPair::generate().unwrap(),
    );
    let certificate = CertificateParams::new(["127.0.0.1".into()])
        .unwrap()
        .signed_by(&key, &ca)
        .unwrap();
    let scenario = &fixture.scenario;
    scenario.put("ca.pem", token_for(&["pull"]).1 + &ca.pem());
    scenario.put("tls.crt", certificate.pem());
    scenario.put("tls.key", key.serialize_pem());
    let tls = json!({"certificate": scenario.path("tls.crt"), "key": scenario.path("tls.key")});
    fixture.registry.restart(json!({}), tls).await;
    assert_eq!(
        crate::support::config_from(scenario.user.kubeconfig())
            .cluster_url
            .scheme_str(),
        Some("https")
    );

    let entry = tagged(fixture.registry.address);
    refuses(
        fixture.host_with(entry.clone(), &[]),
        &["certificate", "pass --oci-ca-file"],
    )
    .await;
    refuses(
        fixture.host_with(
            entry.clone(),
            &args!["--oci-ca-file", scenario.path("tls.key")],
        ),
        &["no PEM certificate"],
    )
    .await;
    fixture
        .runs(
            &fixture.host_with(entry, &args!["--oci-ca-file", scenario.path("ca.pem")]),
            &fixture.first,
        )
        .await;
}

#[tokio::test]
async fn plain_http_is_only_for_the_registries_that_are_named() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    let address = fixture.registry.address;
    for flags in [&[][..], &args!["--oci-plain-http", "127.0.0.1"]] {
        refuses(
            fixture.host_with(tagged(address), flags),
            &[&format!("pass --oci-plain-http {address}")],
        )
        .await;
    }
}

#[tokio::test]
async fn what_is_too_large_absent_or_not_wasm_is_refused_before_any_download() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    let address = fixture.registry.address;
    refuses(
        fixture.host(address, &["--limit=componentSize=10Ki"]),
        &["componentSize limit of 10Ki", "--limit componentSize="],
    )
    .await;
    let absent = json!({"source": format!("oci://{address}/team/misbehave:absent")});
    refuses(
        fixture.host_with(absent, &plain(address)),
        &["does not have it"],
    )
    .await;
    fixture.registry.push_as(NAME, b"notes", "text/plain").await;
    refuses(
        fixture.host(address, &[]),
        &["0 layers of type application/wasm"],
    )
    .await;
    assert_eq!(fixture.cached(), [].into());
}

#[tokio::test]
async fn a_stalled_pull_ends_at_its_deadline_or_at_sigterm() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    let relay = Relay::start(fixture.registry.address).await;
    relay.set(Flow::Stall);
    let host = fixture.host(
        relay.address,
        &["--oci-timeout=1h", "--graceful-shutdown-timeout=1h"],
    );
    eventually("the download to stall", async || relay.faults() > 0).await;
    assert_eq!(host.probe("/livez").await.status, 200);
    assert!(host.stop().await.success());

    refuses(
        fixture.host(relay.address, &["--oci-timeout=3s"]),
        &["did not end within 3s"],
    )
    .await;
    assert_eq!(fixture.cached(), [].into());
}
