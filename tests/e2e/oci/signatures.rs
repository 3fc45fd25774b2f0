//! Signatures that the real cosign has made.

use std::fs;

use serde_json::json;

use super::{Fixture, NAME, plain, refuses, tagged};
use crate::support::{Format, Host, Signer, another_build, guest, revision};

impl Fixture {
    fn artifact(&self, manifest: &str) -> String {
        format!("{}/team/misbehave@{manifest}", self.registry.address)
    }

    fn verifying(&self, signer: &Signer) -> Host {
        self.host(
            self.registry.address,
            &["--verify-key", signer.public_key().to_str().unwrap()],
        )
    }
}

async fn only_what_the_key_has_signed_runs(format: Format) {
    let (Some(fixture), Some(trusted), Some(other)) =
        (Fixture::new().await, Signer::new(), Signer::new())
    else {
        return;
    };
    trusted.sign(&fixture.artifact(&fixture.manifest), format);
    let host = fixture.verifying(&trusted);
    fixture.runs(&host, &fixture.first).await;
    assert!(
        host.component("misbehave").await["signer"]
            .as_str()
            .unwrap()
            .starts_with("sha256:")
    );
    let is_refused = async |cause: &str| {
        let status = host
            .wait_for_trouble(
                "misbehave",
                "running",
                &["not signed by a trusted key", cause],
            )
            .await;
        assert_eq!(status["revision"], fixture.first);
    };

    // No compiler would get as far as to speak of a signature.
    fixture.registry.push(NAME, b"\0asm, but no more").await;
    is_refused("no signature").await;
    let wasm = another_build("misbehave", "moved");
    let manifest = fixture.registry.push(NAME, &wasm).await;
    is_refused(&manifest).await;

    // The first artifact's signature, put where this one's belongs.
    let suffix = if matches!(format, Format::Tag) {
        ".sig"
    } else {
        ""
    };
    let [from, to] = [&fixture.manifest, &manifest].map(|digest| digest.replace(':', "-") + suffix);
    fixture.registry.oras(&format!(
        "tag --plain-http {}/team/misbehave:{from} {to}",
        fixture.registry.address
    ));
    is_refused("another digest").await;
    other.sign(&fixture.artifact(&manifest), format);
    is_refused("another key").await;
    if matches!(format, Format::Bundle) {
        trusted.attest(&fixture.artifact(&manifest), format);
        is_refused("attestation").await;
    }

    trusted.sign(&fixture.artifact(&manifest), format);
    host.wait_for_revision("misbehave", &revision(&wasm)).await;
}

#[tokio::test]
async fn with_bundles_only_what_the_key_has_signed_runs() {
    only_what_the_key_has_signed_runs(Format::Bundle).await;
}

#[tokio::test]
async fn with_signature_tags_only_what_the_key_has_signed_runs() {
    only_what_the_key_has_signed_runs(Format::Tag).await;
}

#[tokio::test]
async fn a_start_from_the_cache_needs_the_signature_too() {
    let (Some(mut fixture), Some(trusted), Some(other)) =
        (Fixture::new().await, Signer::new(), Signer::new())
    else {
        return;
    };
    let unverified = fixture.host(fixture.registry.address, &[]);
    fixture.runs(&unverified, &fixture.first).await;
    assert!(unverified.stop().await.success());
    trusted.attest(&fixture.artifact(&fixture.manifest), Format::Tag);
    refuses(
        fixture.verifying(&trusted),
        &["not signed by a trusted key"],
    )
    .await;

    trusted.sign(&fixture.artifact(&fixture.manifest), Format::Bundle);
    let verified = fixture.verifying(&trusted);
    fixture.runs(&verified, &fixture.first).await;
    assert!(verified.stop().await.success());
    fixture.registry.stop();
    refuses(fixture.verifying(&other), &["misbehave"]).await;
    fixture
        .runs(&fixture.verifying(&trusted), &fixture.first)
        .await;
}

#[tokio::test]
async fn an_entrys_keys_replace_the_flags_and_no_file_can_be_verified() {
    let (Some(fixture), Some(of_entry), Some(of_flag)) =
        (Fixture::new().await, Signer::new(), Signer::new())
    else {
        return;
    };
    of_entry.sign(&fixture.artifact(&fixture.manifest), Format::Tag);
    let address = fixture.registry.address;
    let flags = [
        &plain(address)[..],
        &["--verify-key".into(), of_flag.public_key().into()],
    ]
    .concat();
    let mut entry = tagged(address);
    entry["verify"] = json!({"keys": [fs::read_to_string(of_entry.public_key()).unwrap()]});
    fixture
        .runs(&fixture.host_with(entry, &flags), &fixture.first)
        .await;
    refuses(
        fixture.host_with(json!({"source": guest("misbehave")}), &flags),
        &["sign", "file"],
    )
    .await;
}
