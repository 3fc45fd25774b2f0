//! The follower against a scripted registry on loopback, for what a real registry will not do.

use std::{collections::BTreeSet, sync::Arc};

use axum::{
    body::Body,
    extract::Request,
    response::{IntoResponse, Redirect, Response},
};
use davit_core::guest::limits::Quota;
use davit_wasm::digest;
use http::StatusCode;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinSet};
use tokio_rustls::TlsAcceptor;

use super::*;

/// `me:pw`.
const LOGIN: &str = "Basic bWU6cHc=";

type Script = Box<dyn Fn(&Request) -> Option<Response> + Send>;

/// Serves `team/web:v1`, except where the script answers.
struct Server {
    address: String,
    state: Arc<Mutex<ServerState>>,
    _task: task::Task,
}

struct ServerState {
    script: Script,
    manifest: String,
    wasm: &'static str,
    /// `METHOD PATH AUTHORIZATION`.
    requests: Vec<String>,
}

impl ServerState {
    fn answer(&mut self, request: &Request) -> Response {
        let path = request.uri().path();
        let line = format!("{} {path} {}", request.method(), login_in(request));
        self.requests.push(line);
        (self.script)(request).unwrap_or_else(|| match path.contains("/manifests/") {
            true => {
                let header = [("docker-content-digest", digest(self.manifest.as_bytes()))];
                (header, self.manifest.clone()).into_response()
            }
            false => self.wasm.into_response(),
        })
    }
}

impl Server {
    async fn start(tls: Option<TlsAcceptor>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let state = Arc::new(Mutex::new(ServerState {
            script: Box::new(|_| None),
            manifest: manifest_of("one"),
            wasm: "one",
            requests: Vec::new(),
        }));
        let shared = state.clone();
        let router = axum::Router::new()
            .fallback(move |request: Request| std::future::ready(shared.lock().answer(&request)));
        let serve = async move {
            let Some(tls) = tls else {
                return axum::serve(listener, router).await.unwrap();
            };
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                if let Ok(stream) = tls.accept(stream).await {
                    let service = TowerToHyperService::new(router.clone());
                    let http = hyper::server::conn::http1::Builder::new();
                    connections.spawn(http.serve_connection(TokioIo::new(stream), service));
                }
            }
        };
        Self {
            address,
            state,
            _task: task::spawn(serve),
        }
    }

    fn script(&self, script: impl Fn(&Request) -> Option<Response> + Send + 'static) {
        self.state.lock().script = Box::new(script);
    }

    fn count(&self, part: &str) -> usize {
        let requests = &self.state.lock().requests;
        requests.iter().filter(|line| line.contains(part)).count()
    }

    fn follower(&self, name: &str, options: &Options) -> OciFollower {
        let reference = format!("{}/team/web{name}", self.address).parse().unwrap();
        OciFollower::new(
            reference,
            Pin(None),
            size_limit(),
            Outage::default(),
            options,
        )
    }

    async fn pull(&self, options: &Options) -> Result<String, String> {
        let content = self.follower(":v1", options).next().await;
        let content = content.map_err(|error| error.message)?;
        Ok(String::from_utf8_lossy(&content.wasm).into())
    }
}

fn size_limit() -> SizeLimit {
    SizeLimit(Quota::new("a", Default::default(), &Default::default()))
}

fn manifest_of(wasm: &str) -> String {
    let digest = digest(wasm.as_bytes());
    let layer = json!({"mediaType": "application/wasm", "digest": digest, "size": wasm.len()});
    json!({"layers": [layer]}).to_string()
}

fn login_in(request: &Request) -> &str {
    let header = request.headers().get("authorization");
    header.map_or("", |header| header.to_str().unwrap())
}

fn challenge(text: &str) -> Response {
    (StatusCode::UNAUTHORIZED, [("www-authenticate", text)]).into_response()
}

/// Options that allow plain HTTP to `server`, and the folder that holds their files.
fn options(server: &Server, auths: Value) -> (Options, tempfile::TempDir) {
    let (mut options, dir) = (Options::default(), tempfile::tempdir().unwrap());
    let file = dir.path().join("config.json");
    std::fs::write(&file, json!({"auths": auths}).to_string()).unwrap();
    options.compile.cache_dir = None;
    options.oci.docker_config = Some(file);
    options.oci.plain_http = vec![server.address.clone()];
    options.oci.poll_interval = Duration::from_millis(5);
    (options, dir)
}

/// A registry whose certificate is its own CA, as `openssl req -x509` makes one, and options that
/// trust the certificate and hold [`LOGIN`].
async fn self_signed(name: &str, last_year: i32) -> (Server, Options, tempfile::TempDir) {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
    let key = KeyPair::generate().unwrap();
    let certificate = params.self_signed(&key).unwrap();
    let config = rustls::ServerConfig::builder_with_provider(davit_cluster::crypto_provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(
            vec![certificate.der().clone()],
            key.serialize_der().try_into().unwrap(),
        );
    let server = Server::start(Some(Arc::new(config.unwrap()).into())).await;
    let auths = json!({&server.address: {"username": "me", "password": "pw"}});
    let (mut options, dir) = options(&server, auths);
    let ca_file = dir.path().join("ca.pem");
    std::fs::write(&ca_file, certificate.pem()).unwrap();
    (options.oci.ca_file, options.oci.plain_http) = (Some(ca_file), Vec::new());
    (server, options, dir)
}

#[tokio::test]
async fn logins_are_tried_in_turn_wherever_the_registry_challenges() {
    for challenges_at_v2 in [false, true] {
        let server = Server::start(None).await;
        server.script(
            move |request| match (request.uri().path(), challenges_at_v2) {
                _ if login_in(request) == LOGIN => None,
                ("/v2/", false) => None,
                ("/v2/", true) | (_, false) => Some(challenge(r#"Basic realm="r""#)),
                (_, true) => Some(StatusCode::NOT_FOUND.into_response()),
            },
        );
        let auths = json!({
            format!("{}/team/web", server.address): {"username": "me", "password": "old"},
            format!("{}/team", server.address): {"username": "me", "password": "pw"},
        });
        let (options, _dir) = options(&server, auths);
        assert_eq!(server.pull(&options).await.unwrap(), "one");
    }
}

#[tokio::test]
async fn a_self_signed_certificate_is_trusted_only_while_it_is_named_valid_and_for_this_host() {
    let (server, options, _dir) = self_signed("127.0.0.1", 4000).await;
    assert_eq!(server.pull(&options).await.unwrap(), "one");
    let (other, ..) = self_signed("127.0.0.1", 4000).await;
    assert!(
        other
            .pull(&options)
            .await
            .unwrap_err()
            .contains("certificate")
    );
    for (name, last_year, problem) in [
        ("a.test", 4000, "not valid for"),
        ("127.0.0.1", 2001, "expired"),
    ] {
        let (server, options, _dir) = self_signed(name, last_year).await;
        let error = server.pull(&options).await.unwrap_err();
        assert!(error.contains(problem), "{error}");
    }
}

#[tokio::test]
async fn a_password_goes_to_a_token_server_without_tls_only_if_that_server_is_named() {
    let (registry, mut options, _dir) = self_signed("127.0.0.1", 4000).await;
    let tokens = Server::start(None).await;
    tokens.script(|request| {
        let query = "service=s&scope=repository%3Ateam%2Fweb%3Apull";
        (request.uri().query() == Some(query)).then(|| r#"{"access_token": "t"}"#.into_response())
    });
    let bearer = format!(
        r#"Bearer realm="http://{}/token",service="s""#,
        tokens.address
    );
    registry.script(move |request| (login_in(request) != "Bearer t").then(|| challenge(&bearer)));

    let error = registry.pull(&options).await.unwrap_err();
    assert!(
        error.ends_with(&format!("--oci-plain-http {}", tokens.address)),
        "{error}"
    );
    assert_eq!(tokens.count(""), 0);
    options.oci.plain_http.push(tokens.address.clone());
    assert_eq!(registry.pull(&options).await.unwrap(), "one");
    assert_eq!((tokens.count(LOGIN), registry.count(LOGIN)), (1, 0));
}

#[tokio::test]
async fn an_error_page_that_repeats_a_credential_is_not_quoted() {
    const PASSWORD: &str = "hunter2&a?b";
    const TOKEN: &str = "issued-0123456789";
    // `HEADER` stands for the request's `Authorization` header.
    for (page, is_quoted) in [
        ("no such user", true),
        ("bad header: HEADER", false),
        (PASSWORD, false),
        ("hunter2%26a%3Fb", false),
        (r"hunter2\u0026a?b", false),
        ("hunter2&amp;a?b", false),
        ("hunter2&...", false),
        ("aHVudGVyMiZhP2I=", false),
    ] {
        for failing in ["/token", "/v2/team"] {
            for status in [StatusCode::FORBIDDEN, StatusCode::CONFLICT] {
                let server = Server::start(None).await;
                let bearer = format!(r#"Bearer realm="http://{}/token""#, server.address);
                server.script(move |request| {
                    Some(match request.uri().path() {
                        path if path.starts_with(failing) => {
                            (status, page.replace("HEADER", login_in(request))).into_response()
                        }
                        "/token" => json!({"token": TOKEN}).to_string().into_response(),
                        _ => challenge(&bearer),
                    })
                });
                let auths = json!({&server.address: {"username": "me", "password": PASSWORD}});
                let (options, _dir) = options(&server, auths);
                let reference = format!("{}/team/web:v1", server.address).parse().unwrap();
                let registry = registry::Registry::connect(&reference, &options.oci, None).await;
                let error = registry.unwrap().manifest("v1").await.err().unwrap();
                let error = error.to_string();
                assert!(error.contains(status.as_str()), "{error}");
                assert_eq!(error.contains(&page[..7]), is_quoted, "{error}");
                assert_eq!(error.contains("not shown"), !is_quoted, "{error}");
            }
        }
    }
}

#[tokio::test]
async fn a_blob_store_gets_no_login_and_its_url_is_never_shown() {
    let (registry, mut options, _dir) = self_signed("127.0.0.1", 4000).await;
    let store = Server::start(None).await;
    let signed = format!("http://{}/SIGNED?signature=SIGNED", store.address);
    registry.script(move |request| match login_in(request) {
        LOGIN if request.uri().path().contains("/blobs/") => {
            Some(Redirect::temporary(&signed).into_response())
        }
        LOGIN => None,
        _ => Some(challenge("Basic")),
    });
    let mut errors = vec![registry.pull(&options).await.unwrap_err()];
    assert!(
        errors[0].contains("without TLS") && store.count("") == 0,
        "{errors:?}"
    );

    options.oci.plain_http.push(store.address.clone());
    assert_eq!(registry.pull(&options).await.unwrap(), "one");
    let bearer = format!(r#"Bearer realm="http://{}/token""#, store.address);
    store.script(move |_| {
        Some(
            (
                StatusCode::UNAUTHORIZED,
                [("www-authenticate", &*bearer)],
                "SIGNED",
            )
                .into_response(),
        )
    });
    errors.push(registry.pull(&options).await.unwrap_err());
    assert_eq!((store.count(""), store.count(LOGIN)), (2, 0));
    store.script(|request| Some(Redirect::temporary(&request.uri().to_string()).into_response()));
    errors.push(registry.pull(&options).await.unwrap_err());
    registry
        .script(|_| Some((StatusCode::BAD_REQUEST, "why? no /a?b=SIGNED here").into_response()));
    errors.push(registry.pull(&options).await.unwrap_err());
    assert!(errors[3].ends_with("why? no /a here"), "{errors:?}");
    assert!(!errors.concat().contains("SIGNED"), "{errors:?}");
}

#[tokio::test]
async fn endless_manifests_tokens_error_pages_and_blobs_are_cut_off() {
    for (part, status, problem) in [
        ("/manifests/", StatusCode::OK, "more than 4 MiB"),
        ("/token", StatusCode::OK, "more than 1 MiB"),
        ("/manifests/", StatusCode::FORBIDDEN, "refused access"),
        ("/blobs/", StatusCode::OK, "more than the 3 bytes"),
    ] {
        let server = Server::start(None).await;
        let bearer = format!(r#"Bearer realm="http://{}/token""#, server.address);
        server.script(move |request| match request.uri().path() {
            path if path.contains(part) => {
                let chunks = futures::stream::repeat(Ok::<_, String>(vec![b'x'; 1 << 16]));
                Some((status, Body::from_stream(chunks)).into_response())
            }
            "/v2/" => Some(challenge(&bearer)),
            "/token" => Some(r#"{"token": "t"}"#.into_response()),
            _ => None,
        });
        let error = server
            .pull(&options(&server, json!({})).0)
            .await
            .unwrap_err();
        assert!(error.contains(problem) && error.len() < 1000, "{error}");
    }
}

#[tokio::test]
async fn a_manifest_is_read_once_although_it_is_refused_or_its_download_fails() {
    let server = Server::start(None).await;
    let (options, _dir) = options(&server, json!({}));
    let mut follower = server.follower(":v1", &options);
    follower.next().await.unwrap();
    let too_large = manifest_of("two").replace(":3", ":3000000000");
    for (manifest, gets) in [
        ("{}".to_owned(), 2),
        (too_large, 3),
        (manifest_of("two"), 4),
    ] {
        server.state.lock().manifest = manifest;
        for _ in 0..3 {
            assert!(follower.next().await.is_err());
        }
        assert_eq!(server.count("GET /v2/team/web/manifests"), gets);
    }
    server.script(|_| Some(StatusCode::TOO_MANY_REQUESTS.into_response()));
    assert!(follower.next().await.is_err());
    server.script(|_| None);
    server.state.lock().wasm = "two";
    assert_eq!(follower.next().await.unwrap().wasm, "two");
    assert_eq!(server.count("GET /v2/team/web/manifests"), 4);
}

#[tokio::test]
async fn a_registry_without_head_is_still_followed() {
    let server = Server::start(None).await;
    let refusal = || StatusCode::METHOD_NOT_ALLOWED.into_response();
    server.script(move |request| (request.method() == "HEAD").then(refusal));
    let (options, _dir) = options(&server, json!({}));
    let mut follower = server.follower(":v1", &options);
    follower.next().await.unwrap();
    server.state.lock().manifest = manifest_of("two");
    server.state.lock().wasm = "two";
    assert_eq!(follower.next().await.unwrap().wasm, "two");
}

#[tokio::test]
async fn what_is_pulled_by_digest_must_have_that_digest() {
    let server = Server::start(None).await;
    let (options, _dir) = options(&server, json!({}));
    let mut follower = server.follower(&format!("@{}", digest(b"other")), &options);
    let error = follower.next().await.err().unwrap().message;
    assert!(error.contains("does not have the digest"), "{error}");
    for (wasm, is_found) in [(b"one", true), (b"two", false)] {
        let found = find_blob(
            &follower.reference,
            (&digest(wasm), None),
            &Trust::default(),
            &size_limit(),
            &options,
        )
        .await;
        assert_eq!(found.is_ok(), is_found);
    }
}

#[test]
fn polls_and_retries_are_spread_around_their_time() {
    for (failures, seconds) in [(0, 30), (1, 1), (3, 4), (50, 60)] {
        let waits: BTreeSet<_> = (0..100)
            .map(|_| wait(failures, Duration::from_secs(30)).as_millis())
            .collect();
        assert!(
            waits.len() > 10
                && waits
                    .iter()
                    .all(|wait| (seconds * 800..=seconds * 1200).contains(wait)),
            "{waits:?}"
        );
    }
}
