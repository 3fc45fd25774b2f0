//! Certificates of every shape, made by OpenSSL as an administrator would make them.

use std::{fs, path::PathBuf, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::support::skip;

pub const CA: &str = "basicConstraints=critical,CA:TRUE";
pub const SERVER: &str = "subjectAltName=IP:127.0.0.1,IP:0.0.0.0,DNS:api.test";

/// A folder with `NAME.crt` and `NAME.key` for each certificate. It starts with `ca`, which has
/// issued `server` and `client`.
pub struct Pki(tempfile::TempDir);

impl Pki {
    /// `None`, with a notice, if OpenSSL is not installed.
    pub fn new() -> Option<Self> {
        if Command::new("openssl").arg("version").output().is_err() {
            skip("openssl is not installed");
            return None;
        }
        let pki = Self(tempfile::tempdir().unwrap());
        pki.issue("ca", "ca", &[CA], "");
        pki.issue("server", "ca", &[SERVER], "");
        pki.issue("client", "ca", &["extendedKeyUsage=clientAuth"], "");
        Some(pki)
    }

    pub fn openssl(&self, arguments: &str) {
        let mut command = Command::new("openssl");
        command.args(arguments.split_whitespace());
        let output = command.current_dir(self.0.path()).output().unwrap();
        assert!(output.status.success(), "openssl {arguments}: {output:?}");
    }

    /// Uses `NAME.key` if there is one, else makes a P-256 key. `flags` are for `openssl x509`.
    pub fn issue(&self, name: &str, issuer: &str, extensions: &[&str], flags: &str) {
        if !self.path(&format!("{name}.key")).exists() {
            self.key(name, "EC -pkeyopt ec_paramgen_curve:P-256");
        }
        self.openssl(&format!(
            "req -new -key {name}.key -subj /CN={name} -out request"
        ));
        let signer = match name == issuer {
            true => format!("-signkey {name}.key"),
            false => format!("-CA {issuer}.crt -CAkey {issuer}.key -set_serial 2"),
        };
        self.put("extensions", extensions.join("\n"));
        // Without extensions, OpenSSL 3.0 makes a certificate of version 1.
        let extensions = if extensions.is_empty() {
            ""
        } else {
            "-extfile extensions"
        };
        self.openssl(&format!(
            "x509 -req -in request -out {name}.crt {signer} {extensions} {flags}"
        ));
    }

    pub fn key(&self, name: &str, algorithm: &str) {
        self.openssl(&format!("genpkey -out {name}.key -algorithm {algorithm}"));
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn put(&self, file: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(file), content).unwrap();
    }

    pub fn text(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap()
    }

    pub fn base64(&self, file: &str) -> String {
        BASE64_STANDARD.encode(self.text(file))
    }
}
