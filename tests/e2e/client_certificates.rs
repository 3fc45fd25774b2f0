//! Callers of `--metrics-secure` that log in with a certificate.

use std::fs;

use base64::prelude::*;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair,
};
use serde_json::json;

use crate::{
    secure_metrics::reader_of,
    support::{Host, OwnCluster, Scenario, args, eventually},
};

type Issuer = CertifiedIssuer<'static, KeyPair>;

fn parameters(name: &str) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters
}

fn authority(name: &str, parent: Option<&Issuer>) -> Issuer {
    let (mut parameters, key) = (parameters(name), KeyPair::generate().unwrap());
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    match parent {
        Some(parent) => CertifiedIssuer::signed_by(parameters, key, parent).unwrap(),
        None => CertifiedIssuer::self_signed(parameters, key).unwrap(),
    }
}

/// The chain and the key of `alice` in the group `scrapers`, after `edit`.
fn login(issuer: &Issuer, edit: impl FnOnce(&mut CertificateParams)) -> [String; 2] {
    let (mut parameters, key) = (parameters("alice"), KeyPair::generate().unwrap());
    parameters
        .distinguished_name
        .push(DnType::OrganizationName, "scrapers");
    parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
    edit(&mut parameters);
    [
        parameters.signed_by(&key, issuer).unwrap().pem() + &issuer.pem(),
        key.serialize_pem(),
    ]
}

async fn get(host: &Host, path: &str, login: &[String; 2], token: Option<&str>) -> (u16, String) {
    let mut config = kube::Config::new(
        format!("https://{}", host.address("metrics").await)
            .parse()
            .unwrap(),
    );
    let [chain, key] = login.each_ref().map(|pem| BASE64_STANDARD.encode(pem));
    (config.accept_invalid_certs, config.proxy_url) = (true, None);
    let auth = &mut config.auth_info;
    (
        auth.client_certificate_data,
        auth.client_key_data,
        auth.token,
    ) = (Some(chain), Some(key.into()), token.map(Into::into));
    let request = http::Request::get(path)
        .body(kube::client::Body::empty())
        .unwrap();
    let response = kube::Client::try_from(config)
        .unwrap()
        .send(request)
        .await
        .unwrap();
    let status = response.status().as_u16();
    (
        status,
        String::from_utf8(response.into_body().collect_bytes().await.unwrap().into()).unwrap(),
    )
}

#[tokio::test]
async fn a_certificate_of_the_clusters_client_ca_names_a_user_and_groups_and_the_ca_is_followed() {
    let (root, file) = (
        authority("root", None),
        tempfile::NamedTempFile::new().unwrap(),
    );
    fs::write(&file, root.pem()).unwrap();
    let Some(own) = OwnCluster::start_with_flags(&args!["--client-ca-file", file.path()]).await
    else {
        return;
    };
    let (cluster, rbac) = (own.cluster(), "/apis/rbac.authorization.k8s.io/v1");
    let scenario = Scenario::with_generated_rbac_on(cluster).await;
    let metadata = json!({"name": "scrapers"});
    cluster.create(&format!("{rbac}/clusterroles"), json!({"metadata": metadata, "rules": [{"nonResourceURLs": ["/metrics"], "verbs": ["get"]}]})).await;
    let binding = json!({"metadata": metadata, "roleRef": {"kind": "ClusterRole", "name": "scrapers"}, "subjects": [{"kind": "Group", "name": "scrapers"}]});
    cluster
        .create(&format!("{rbac}/clusterrolebindings"), binding)
        .await;
    let reader = reader_of("/metrics", &scenario).await;
    let host = scenario.host(&[], args!["--metrics-secure"]);
    let status = async |login: &[String; 2]| get(&host, "/metrics", login, None).await.0;

    let alice = login(&root, |_| ());
    eventually("alice to pass", async || status(&alice).await == 200).await;
    assert_eq!(
        get(&host, "/other", &alice, None).await,
        (403, "Authorization denied for user alice\n".into())
    );
    assert_eq!(
        status(&login(&authority("intermediate", Some(&root)), |_| ())).await,
        200
    );
    let impostor = authority("root", None);
    let stranger = login(&impostor, |_| ());
    for refused in [
        &stranger,
        &login(&root, |parameters| {
            parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth]
        }),
        &login(&root, |parameters| {
            parameters.not_after = rcgen::date_time_ymd(2001, 1, 1)
        }),
        &login(&root, |parameters| {
            _ = parameters.distinguished_name.remove(DnType::CommonName)
        }),
    ] {
        assert_eq!(status(refused).await, 401);
    }
    assert_eq!(
        get(&host, "/metrics", &stranger, Some(reader.token()))
            .await
            .0,
        200
    );

    // The API server adds its own CA to whatever is published, so it must get the new one first.
    fs::write(&file, impostor.pem()).unwrap();
    own.restart_api_server().await;
    let path = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";
    let patch = json!({"data": {"client-ca-file": impostor.pem()}});
    cluster
        .admin()
        .json::<serde_json::Value>(http::Method::PATCH, path, Some(&patch))
        .await
        .unwrap();
    eventually("the new CA", async || {
        (status(&stranger).await, status(&alice).await) == (200, 401)
    })
    .await;
}
