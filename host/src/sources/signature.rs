//! Checks signatures that cosign has made with a key. Nothing here needs the registry, so what is
//! started from a cache folder is checked too.

use std::{fmt, path::Path};

use base64::{Engine, engine::general_purpose::STANDARD};
use davit_core::InvalidInput;
use p256::{
    ecdsa::{self, VerifyingKey, signature::Verifier},
    pkcs8::DecodePublicKey,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::oci::wasm_layer;

const SIMPLE_SIGNING_TYPE: &str = "cosign container image signature";
const STATEMENT_TYPE: &str = "application/vnd.in-toto+json";
/// A key also signs attestations, which say something about an artifact and do not approve it.
pub(super) const SIGNATURE_PREDICATE: &str = "https://sigstore.dev/cosign/sign/v1";

/// A public key of cosign: ECDSA on P-256. It is displayed as the SHA-256 of its DER form.
#[derive(Clone, PartialEq)]
pub struct VerifyKey {
    key: VerifyingKey,
    fingerprint: String,
}

impl VerifyKey {
    /// Reads a PEM file, such as the `cosign.pub` of `cosign generate-key-pair`. Blocks.
    pub fn read(path: &Path) -> Result<Self, InvalidInput> {
        let key = crate::config::read_text(path).and_then(|text| Ok(text.parse()?));
        Ok(key.map_err(|problem| format!("{}: {problem}", path.display()))?)
    }

    fn has_signed(&self, message: &[u8], signature: &str) -> bool {
        let signature = STANDARD
            .decode(signature)
            .ok()
            .and_then(|der| ecdsa::Signature::from_der(&der).ok());
        signature.is_some_and(|signature| self.key.verify(message, &signature).is_ok())
    }
}

impl std::str::FromStr for VerifyKey {
    type Err = InvalidInput;

    fn from_str(text: &str) -> Result<Self, InvalidInput> {
        let blocks = pem::parse_many(text)
            .map_err(|_| "its PEM is damaged; copy cosign.pub again".to_owned())?;
        let der = match &blocks[..] {
            [block] if block.tag() == "PUBLIC KEY" => Ok(block.contents()),
            [block] if block.tag().contains("PRIVATE") => {
                Err("it is a private key; give the public one, cosign.pub")
            }
            [] | [_] => Err(
                "it holds no PEM public key, such as cosign.pub; keyless signing is not supported",
            ),
            _ => Err("it holds several keys; give each by itself"),
        };
        let der = der.map_err(str::to_owned)?;
        let unsupported =
            |_| "it is not an ECDSA key on P-256, as `cosign generate-key-pair` makes".to_owned();
        Ok(Self {
            key: VerifyingKey::from_public_key_der(der).map_err(unsupported)?,
            fingerprint: davit_wasm::digest(der),
        })
    }
}

impl fmt::Display for VerifyKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.fingerprint)
    }
}

impl fmt::Debug for VerifyKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A payload, and its signature in base64.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Signature {
    /// cosign's older format.
    SimpleSigning { payload: String, signature: String },
    /// The DSSE envelope of a sigstore bundle.
    Envelope { payload: String, signature: String },
}

impl Signature {
    pub(super) fn is_by(&self, key: &VerifyKey) -> bool {
        match self {
            Self::SimpleSigning { payload, signature } => {
                key.has_signed(payload.as_bytes(), signature)
            }
            Self::Envelope { payload, signature } => {
                let message = format!(
                    "DSSEv1 {} {STATEMENT_TYPE} {} {payload}",
                    STATEMENT_TYPE.len(),
                    payload.len()
                );
                key.has_signed(message.as_bytes(), signature)
            }
        }
    }

    /// Whether its payload approves the manifest with this digest. The error says what it is instead.
    pub(super) fn approves(&self, manifest: &str) -> Result<(), &'static str> {
        let (Self::SimpleSigning { payload, .. } | Self::Envelope { payload, .. }) = self;
        let payload: Value = serde_json::from_str(payload).unwrap_or_default();
        let (is_signature, names_it) = match self {
            Self::SimpleSigning { .. } => (
                payload["critical"]["type"] == SIMPLE_SIGNING_TYPE,
                payload["critical"]["image"]["docker-manifest-digest"] == manifest,
            ),
            Self::Envelope { .. } => (
                payload["predicateType"] == SIGNATURE_PREDICATE,
                (payload["subject"].as_array().into_iter().flatten()).any(|subject| {
                    subject["digest"]["sha256"] == manifest.trim_start_matches("sha256:")
                }),
            ),
        };
        match (is_signature, names_it) {
            (false, _) => Err("an attestation that is no signature"),
            (true, false) => Err("a signature of another digest"),
            (true, true) => Ok(()),
        }
    }
}

/// What ties some code to a key: the manifest that names the code, and signatures of that manifest.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Proof {
    pub(super) manifest: String,
    pub(super) signatures: Vec<Signature>,
}

impl Proof {
    /// A manifest has at most 4 MiB, and escaping can double that.
    pub(crate) const MAX_BYTES: u64 = 10 << 20;

    pub(crate) fn manifest_digest(&self) -> String {
        davit_wasm::digest(self.manifest.as_bytes())
    }

    /// The first of `keys` that has signed the code with this digest.
    pub(crate) fn signer<'a>(&self, code: &str, keys: &'a [VerifyKey]) -> Option<&'a VerifyKey> {
        wasm_layer(self.manifest.as_bytes())
            .ok()
            .filter(|layer| layer.digest == code)?;
        let manifest = self.manifest_digest();
        let approving = self
            .signatures
            .iter()
            .filter(|signature| signature.approves(&manifest).is_ok());
        keys.iter()
            .find(|key| approving.clone().any(|signature| signature.is_by(key)))
    }
}

/// Whether code with this digest and this proof may run. Without keys, any code may.
pub(crate) fn is_trusted(code: &str, proof: Option<&Proof>, keys: &[VerifyKey]) -> bool {
    keys.is_empty() || proof.is_some_and(|proof| proof.signer(code, keys).is_some())
}
