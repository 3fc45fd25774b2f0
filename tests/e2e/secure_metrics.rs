//! `--metrics-secure`, through the binary and over TLS.

use std::ffi::OsString;

use k8s_openapi::api::rbac::v1::PolicyRule;
use kube::client::Body;

use crate::support::{Host, PATIENCE, Proxy, Scenario, User, args, eventually, http_get, rule};

pub async fn scenario() -> Option<Scenario> {
    let tokens = rule("authentication.k8s.io", "tokenreviews", "create");
    Scenario::new(&[
        tokens,
        rule("authorization.k8s.io", "subjectaccessreviews", "create"),
    ])
    .await
}

fn secure_host(scenario: &Scenario, flags: impl IntoIterator<Item = OsString>) -> Host {
    scenario.host(&[], flags.into_iter().chain(args!["--metrics-secure"]))
}

async fn scraper(scenario: &Scenario) -> User {
    reader_of("/metrics", scenario).await
}

pub async fn reader_of(path: &str, scenario: &Scenario) -> User {
    let (non_resource_urls, verbs) = (Some(vec![path.into()]), vec!["get".into()]);
    scenario
        .cluster
        .user(&[PolicyRule {
            non_resource_urls,
            verbs,
            ..PolicyRule::default()
        }])
        .await
}

/// One GET on a new connection, which trusts `certificate` alone, or without one any.
async fn get(
    host: &Host,
    certificate: Option<&[u8]>,
    path: &str,
    token: Option<&str>,
) -> anyhow::Result<(u16, String)> {
    let mut request = http::Request::get(path);
    if let Some(token) = token {
        request = request.header("authorization", format!("Bearer {token}"));
    }
    send(host, certificate, request).await
}

async fn send(
    host: &Host,
    certificate: Option<&[u8]>,
    request: http::request::Builder,
) -> anyhow::Result<(u16, String)> {
    davit_cluster::crypto_provider();
    let mut config =
        kube::Config::new(format!("https://{}", host.address("metrics").await).parse()?);
    config.root_cert = Some(certificate.into_iter().map(Vec::from).collect());
    (config.accept_invalid_certs, config.proxy_url) = (certificate.is_none(), None);
    let exchange = async {
        let response = kube::Client::try_from(config)?
            .send(request.body(Body::empty())?)
            .await?;
        Ok((
            response.status().as_u16(),
            String::from_utf8(response.into_body().collect_bytes().await?.into())?,
        ))
    };
    tokio::time::timeout(PATIENCE, exchange).await?
}

pub(crate) async fn scrape(host: &Host, token: Option<&str>) -> (u16, String) {
    get(host, None, "/metrics", token).await.unwrap()
}

#[tokio::test]
async fn metrics_need_tls_a_valid_token_and_access_and_reviews_are_reused() {
    let Some(scenario) = scenario().await else {
        return;
    };
    let (scraper, stranger) = (scraper(&scenario).await, scenario.cluster.user(&[]).await);
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let host = secure_host(&scenario, args!["--kubeconfig", proxy.kubeconfig()]);
    for _ in 0..2 {
        assert_eq!(scrape(&host, None).await, (401, "Unauthorized\n".into()));
        assert_eq!(
            scrape(&host, Some("nonsense")).await,
            (401, "Unauthorized\n".into())
        );
        let denial = format!("Authorization denied for user {}\n", stranger.username());
        assert_eq!(scrape(&host, Some(stranger.token())).await, (403, denial));
        let (status, body) = scrape(&host, Some(scraper.token())).await;
        assert!(
            status == 200 && body.contains("davit_build_info"),
            "{status} {body}"
        );
    }
    let reviews = ["tokenreviews", "subjectaccessreviews"]
        .map(|kind| proxy.requests(|request| request.is("create", kind)).len());
    assert_eq!(reviews, [3, 2]);
    assert!(
        http_get(host.address("metrics").await, "/metrics")
            .await
            .is_err()
    );
    assert!(!host.log().contains(scraper.token()));
}

#[tokio::test]
async fn probes_stay_plain_and_status_needs_no_token_on_loopback() {
    let Some(scenario) = scenario().await else {
        return;
    };
    let host = secure_host(&scenario, []);
    host.ready().await;
    let (status, body) = get(&host, None, "/status", None).await.unwrap();
    assert!(
        status == 200 && body.contains("\"leader\""),
        "{status} {body}"
    );
    assert_eq!(get(&host, None, "/elsewhere", None).await.unwrap().0, 401);
}

#[tokio::test]
async fn the_status_page_is_for_exactly_those_who_may_get_status() {
    let Some(scenario) = scenario().await else {
        return;
    };
    let host = secure_host(&scenario, []);
    assert_eq!(get(&host, None, "/", None).await.unwrap().0, 200);
    let (reader, other) = (
        reader_of("/status", &scenario).await,
        reader_of("/", &scenario).await,
    );
    for (token, expected) in [("", 401), (other.token(), 403), (reader.token(), 200)] {
        for path in ["/", "/status"] {
            let request = http::Request::get(path).header("host", "davit.example");
            let request = request.header("authorization", format!("Bearer {token}"));
            assert_eq!(
                send(&host, None, request).await.unwrap().0,
                expected,
                "{path}"
            );
        }
    }
}

#[tokio::test]
async fn an_allowed_user_gets_metrics_without_rbac_and_nothing_else() {
    let Some(scenario) = scenario().await else {
        return;
    };
    let (friend, stranger) = (
        scenario.cluster.user(&[]).await,
        scenario.cluster.user(&[]).await,
    );
    let host = secure_host(
        &scenario,
        args![
            "--metrics-allow-user=other",
            "--metrics-allow-user",
            friend.username()
        ],
    );
    assert_eq!(scrape(&host, Some(friend.token())).await.0, 200);
    assert_eq!(scrape(&host, Some(stranger.token())).await.0, 403);
    assert_eq!(
        get(&host, None, "/elsewhere", Some(friend.token()))
            .await
            .unwrap()
            .0,
        403
    );
}

#[tokio::test]
async fn authentication_and_authorization_can_each_be_turned_off() {
    let Some(scenario) = scenario().await else {
        return;
    };
    let stranger = scenario.cluster.user(&[]).await;

    let host = secure_host(&scenario, args!["--metrics-authorization=false"]);
    assert_eq!(scrape(&host, None).await.0, 401);
    assert_eq!(scrape(&host, Some(stranger.token())).await.0, 200);

    let host = secure_host(&scenario, args!["--metrics-authentication=false"]);
    assert_eq!(
        scrape(&host, None).await,
        (
            403,
            "Authorization denied for user system:anonymous\n".into()
        )
    );

    let without_cluster = Host::spawn([
        "--metrics-secure",
        "--metrics-authentication=false",
        "--metrics-authorization=false",
    ]);
    assert_eq!(scrape(&without_cluster, None).await.0, 200);
}

#[tokio::test]
async fn a_given_certificate_is_served_and_reloaded_once_it_has_its_key() {
    let folder = tempfile::tempdir().unwrap();
    let put = |name: &str, pem: String| std::fs::write(folder.path().join(name), pem).unwrap();
    let [old, new] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    put("tls.crt", old.cert.pem());
    put("tls.key", old.signing_key.serialize_pem());
    let mut command = Host::command(args![
        "--metrics-secure",
        "--metrics-cert-path",
        folder.path()
    ]);
    let host = Host::from_command(command.args([
        "--metrics-authentication=false",
        "--metrics-authorization=false",
    ]));
    let serves = async |certificate: &rcgen::Certificate| {
        get(&host, Some(certificate.der()), "/metrics", None).await
    };
    assert_eq!(serves(&old.cert).await.unwrap().0, 200);
    assert!(serves(&new.cert).await.is_err());

    put("tls.crt", new.cert.pem());
    eventually("the half-made rotation to be noticed", async || {
        serves(&old.cert).await.unwrap();
        !host
            .logged(&["was not reloaded", "do not make a pair"])
            .is_empty()
    })
    .await;

    put("tls.key", new.signing_key.serialize_pem());
    eventually("the new certificate", async || serves(&new.cert).await).await;
    assert!(serves(&old.cert).await.is_err());
}
