//! A key pair, and the real cosign.

use std::{fs, path::PathBuf, process::Command};

use super::{Answer, program};

#[derive(Clone, Copy, Debug)]
pub enum Format {
    /// A referrer with a sigstore bundle.
    Bundle,
    /// A layer under the tag `sha256-HEX.sig`.
    Tag,
}

pub struct Signer {
    cosign: PathBuf,
    dir: tempfile::TempDir,
}

impl Signer {
    pub fn new() -> Option<Self> {
        let this = Self {
            cosign: program("cosign")?,
            dir: tempfile::tempdir().unwrap(),
        };
        Answer::of_command(this.cosign().arg("generate-key-pair")).success();
        Some(this)
    }

    pub fn public_key(&self) -> PathBuf {
        self.dir.path().join("cosign.pub")
    }

    /// `artifact` is `REGISTRY/REPOSITORY@DIGEST`.
    pub fn sign(&self, artifact: &str, format: Format) {
        self.attach(&["sign"], artifact, format);
    }

    pub fn attest(&self, artifact: &str, format: Format) {
        fs::write(
            self.dir.path().join("predicate.json"),
            r#"{"tests": "failed"}"#,
        )
        .unwrap();
        self.attach(
            &[
                "attest",
                "--predicate=predicate.json",
                "--type=https://example.org/tests/v1",
            ],
            artifact,
            format,
        );
    }

    fn attach(&self, command: &[&str], artifact: &str, format: Format) {
        let offline = [
            "--yes",
            "--key=cosign.key",
            "--use-signing-config=false",
            "--tlog-upload=false",
            "--allow-http-registry",
        ];
        let format = format!("--new-bundle-format={}", matches!(format, Format::Bundle));
        Answer::of_command(
            self.cosign()
                .args(command)
                .args(offline)
                .args([&format, artifact]),
        )
        .success();
    }

    fn cosign(&self) -> Command {
        let mut command = Command::new(&self.cosign);
        command
            .current_dir(&self.dir)
            .env_clear()
            .env("HOME", self.dir.path())
            .env("COSIGN_PASSWORD", "");
        command
    }
}
