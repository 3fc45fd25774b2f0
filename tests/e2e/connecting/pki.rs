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

    /// Overwrites the version and the serial number, which OpenSSL would not get wrong, and signs
    /// again. `issuer` must have an RSA key of 2048 bits, so that no length changes.
    pub fn rewrite(&self, name: &str, issuer: &str, version: u8, serial: i8) {
        const SIGNATURE_BYTES: usize = 256;
        /// The signature's algorithm and header.
        const BEFORE_SIGNATURE: usize = 20;
        self.openssl(&format!("x509 -in {name}.crt -outform DER -out der"));
        let mut der = fs::read(self.path("der")).unwrap();
        let usual = [0xa0, 3, 2, 1, 2, 2, 1, 2];
        let start = der.windows(8).position(|bytes| bytes == usual).unwrap();
        (der[start + 4], der[start + 7]) = (version - 1, serial.cast_unsigned());
        der.truncate(der.len() - SIGNATURE_BYTES);
        self.put("signed", &der[4..der.len() - BEFORE_SIGNATURE]);
        self.openssl(&format!(
            "dgst -sha256 -sign {issuer}.key -out signature signed"
        ));
        der.extend(fs::read(self.path("signature")).unwrap());
        self.put("der", der);
        self.openssl(&format!("x509 -inform DER -in der -out {name}.crt"));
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
