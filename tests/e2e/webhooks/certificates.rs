//! Certificates change while requests flow.

use std::{fs, path::Path};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;

use super::{Rig, traffic::Traffic};
use crate::support::Host;

const ROTATED: &str = "the webhooks serve a new certificate";

/// Stops a host, so that the API server must connect to the others and check their certificates.
async fn stop(host: &Host) {
    assert!(host.stop().await.success());
}

#[tokio::test]
async fn replicas_share_a_certificate_and_rotate_its_ca_with_no_failed_request() {
    let Some(rig) = Rig::new().await else { return };
    let [leader, standby] = rig
        .replicas(rig.misbehave(json!({})), &["--webhook-cert-lifetime=75s"])
        .await;
    let secrets = rig.scenario.objects("v1", "secrets");
    let before = secrets.get("davit-webhook-tls").await;
    let traffic = Traffic::start(&rig).await;

    for host in [&leader, &standby] {
        host.wait_for_log(&[ROTATED]).await;
    }
    assert_ne!(
        secrets.get("davit-webhook-tls").await["data"]["ca.crt"],
        before["data"]["ca.crt"]
    );
    stop(&leader).await;
    traffic.finish().await;
}

/// Writes what cert-manager does, with a new CA, and switches to it as the kubelet does.
fn issue(folder: &Path, generation: &str, server_name: &str) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority
        .distinguished_name
        .push(DnType::CommonName, generation);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let server = CertificateParams::new([server_name.into()])
        .unwrap()
        .signed_by(&key, &authority)
        .unwrap();

    let files = folder.with_file_name(generation);
    fs::create_dir(&files).unwrap();
    for (name, content) in [
        ("tls.crt", server.pem()),
        ("tls.key", key.serialize_pem()),
        ("ca.crt", authority.pem()),
    ] {
        fs::write(files.join(name), content).unwrap();
    }
    std::os::unix::fs::symlink(files, folder.with_extension("new")).unwrap();
    fs::rename(folder.with_extension("new"), folder).unwrap();
}

#[tokio::test]
async fn given_files_are_reloaded_and_broken_ones_change_nothing() {
    let Some(rig) = Rig::new().await else { return };
    let (folder, name) = (
        rig.scenario.path("tls"),
        format!("webhooks.{}.svc", rig.scenario.namespace),
    );
    issue(&folder, "first", &name);
    let flags = ["--webhook-cert-path", folder.to_str().unwrap()];
    let [leader, standby] = rig.replicas(rig.misbehave(json!({})), &flags).await;
    let traffic = Traffic::start(&rig).await;

    fs::write(folder.join("tls.key"), "cut short").unwrap();
    leader.wait_for_log(&["WARN", "--webhook-cert-path"]).await;
    issue(&folder, "misnamed", "other.example");
    leader
        .wait_for_trouble(
            "misbehave",
            "running",
            &["the API server would refuse tls.crt"],
        )
        .await;
    issue(&folder, "second", &name);
    for host in [&leader, &standby] {
        host.wait_for_log(&[ROTATED]).await;
    }
    stop(&leader).await;
    traffic.finish().await;
    assert!(
        rig.scenario
            .objects("v1", "secrets")
            .get("davit-webhook-tls")
            .await
            .is_null()
    );
}
