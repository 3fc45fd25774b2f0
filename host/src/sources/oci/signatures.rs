//! Finds an artifact's signatures in its repository, in both of cosign's formats.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::Deserialize;

use super::registry::{Registry, RegistryError};
use crate::sources::{
    is_digest,
    signature::{Proof, SIGNATURE_PREDICATE, Signature, VerifyKey},
};

/// Whoever can push can attach anything, so the search is bounded.
const MAX_CANDIDATES: usize = 64;
const MAX_PAYLOAD_BYTES: u64 = 64 << 10;
const SIGNATURE_ANNOTATION: &str = "dev.cosignproject.cosign/signature";
const PREDICATE_ANNOTATION: &str = "dev.sigstore.bundle.predicateType";
const BUNDLE_TYPE: &str = "application/vnd.dev.sigstore.bundle";

/// A manifest or an index.
#[derive(Default, Deserialize)]
struct Listing {
    #[serde(alias = "manifests")]
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    #[serde(default)]
    media_type: String,
    digest: String,
    annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    fn annotation(&self, name: &str) -> Option<&String> {
        self.annotations.as_ref()?.get(name)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Bundle {
    dsse_envelope: Envelope,
}

#[derive(Deserialize)]
struct Envelope {
    payload: String,
    signatures: Vec<EnvelopeSignature>,
}

#[derive(Deserialize)]
struct EnvelopeSignature {
    sig: String,
}

/// The outer error is the registry's. The inner one says why the artifact may not run.
pub(super) async fn prove(
    registry: &mut Registry<'_>,
    manifest: &[u8],
    keys: &[VerifyKey],
) -> Result<Result<Proof, String>, RegistryError> {
    let digest = davit_wasm::digest(manifest);
    let tag = digest.replace(':', "-");
    let mut found = Vec::new();
    let older = simple_signatures(registry, &tag, &mut found).await;
    let newer = bundles(registry, &digest, &tag, &mut found).await;

    let mut others = BTreeSet::new();
    found.retain(|signature| {
        let is_by_a_key = || {
            keys.iter()
                .any(|key| signature.is_by(key))
                .then_some(())
                .ok_or("a signature by another key")
        };
        let verdict = signature.approves(&digest).and_then(|()| is_by_a_key());
        verdict.map_err(|other| others.insert(other)).is_ok()
    });
    if !found.is_empty() {
        let manifest = String::from_utf8_lossy(manifest).into_owned();
        return Ok(Ok(Proof {
            manifest,
            signatures: found,
        }));
    }
    older.and(newer)?;
    let has = match others.is_empty() {
        true => "it has no signature".into(),
        false => format!("it has only {}", Vec::from_iter(others).join(", and ")),
    };
    Ok(Err(format!(
        "it is not signed by a trusted key: {has}; sign {digest} with `cosign sign --key`"
    )))
}

async fn simple_signatures(
    registry: &mut Registry<'_>,
    tag: &str,
    found: &mut Vec<Signature>,
) -> Result<(), RegistryError> {
    for layer in entries(registry, &format!("{tag}.sig"))
        .await?
        .iter()
        .rev()
        .take(MAX_CANDIDATES)
    {
        if let Some(signature) = layer.annotation(SIGNATURE_ANNOTATION).cloned()
            && let Some(payload) = text(registry, layer).await?
        {
            found.push(Signature::SimpleSigning { payload, signature });
        }
    }
    Ok(())
}

async fn bundles(
    registry: &mut Registry<'_>,
    digest: &str,
    tag: &str,
    found: &mut Vec<Signature>,
) -> Result<(), RegistryError> {
    let mut referrers = match registry.referrers(digest).await {
        Ok(index) => descriptors(&index),
        // Registries without that API refuse it in many ways. cosign then keeps an index under a tag.
        Err(_) => entries(registry, tag).await?,
    };
    // Such an index has the wrong artifact types, so no referrer can be left out by its type.
    referrers.reverse();
    referrers.sort_by_key(|referrer| {
        referrer
            .annotation(PREDICATE_ANNOTATION)
            .is_none_or(|predicate| predicate != SIGNATURE_PREDICATE)
    });
    for referrer in referrers.iter().take(MAX_CANDIDATES) {
        let layers = entries(registry, &referrer.digest).await?;
        let Some(layer) = layers
            .iter()
            .find(|layer| layer.media_type.starts_with(BUNDLE_TYPE))
        else {
            continue;
        };
        let bundle = text(registry, layer)
            .await?
            .and_then(|json| serde_json::from_str::<Bundle>(&json).ok());
        let Some(Bundle {
            dsse_envelope: mut envelope,
        }) = bundle
        else {
            continue;
        };
        let payload = STANDARD
            .decode(&envelope.payload)
            .ok()
            .and_then(|payload| String::from_utf8(payload).ok());
        // A bundle has exactly one signature.
        let signed = payload.zip(envelope.signatures.pop());
        found.extend(signed.map(|(payload, signature)| Signature::Envelope {
            payload,
            signature: signature.sig,
        }));
    }
    Ok(())
}

/// Empty if there is no such manifest.
async fn entries(
    registry: &mut Registry<'_>,
    name: &str,
) -> Result<Vec<Descriptor>, RegistryError> {
    match registry.manifest(name).await {
        Err(RegistryError::NotFound) => Ok(Vec::new()),
        manifest => Ok(descriptors(&manifest?.json.unwrap_or_default())),
    }
}

fn descriptors(json: &[u8]) -> Vec<Descriptor> {
    let mut descriptors = serde_json::from_slice::<Listing>(json)
        .unwrap_or_default()
        .layers
        .unwrap_or_default();
    // Digests become parts of URLs.
    descriptors.retain(|descriptor| is_digest(&descriptor.digest));
    descriptors
}

/// `None` if the layer is missing, too large or not text.
async fn text(
    registry: &mut Registry<'_>,
    layer: &Descriptor,
) -> Result<Option<String>, RegistryError> {
    match registry.blob(&layer.digest, MAX_PAYLOAD_BYTES, drop).await {
        Err(RegistryError::NotFound) => Ok(None),
        blob => Ok(blob?.and_then(|blob| String::from_utf8(blob.wasm.into()).ok())),
    }
}
