//! Finds the Wasm layer in an artifact's manifest.

use davit_core::text;
use serde::Deserialize;

use super::registry::one_line;
use crate::sources::is_digest;

/// The CNCF layout's type, and the one that older tools push.
const WASM_LAYERS: [&str; 2] = [
    "application/wasm",
    "application/vnd.wasm.content.layer.v1+wasm",
];

#[derive(Deserialize)]
struct Manifest {
    #[serde(default)]
    layers: Vec<Layer>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(in crate::sources) struct Layer {
    media_type: String,
    pub(in crate::sources) digest: String,
    pub(super) size: u64,
}

pub(in crate::sources) fn wasm_layer(manifest: &[u8]) -> Result<Layer, String> {
    let Manifest { mut layers } = serde_json::from_slice(manifest).map_err(|error| {
        format!(
            "its manifest cannot be read: {}",
            one_line(&error.to_string())
        )
    })?;
    layers.retain(|layer| WASM_LAYERS.contains(&&*layer.media_type));
    match <[Layer; 1]>::try_from(layers) {
        Ok([layer]) if is_digest(&layer.digest) => Ok(layer),
        Ok([layer]) => Err(format!(
            "its layer's digest, {}, is not SHA-256",
            text::quoted(&layer.digest)
        )),
        Err(layers) => Err(format!(
            "it has {} layers of type application/wasm, and needs one; push it as \
             FILE.wasm:application/wasm, not as an image or an index",
            layers.len()
        )),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_artifact_has_exactly_one_wasm_layer_with_a_plain_digest() {
        let digest = davit_wasm::digest(b"");
        let layer =
            |kind: &str, digest: &str| json!({"mediaType": kind, "digest": digest, "size": 1});
        let (wasm, notes) = (
            layer("application/wasm", &digest),
            layer("text/plain", "other"),
        );
        let find = |manifest: serde_json::Value| {
            wasm_layer(manifest.to_string().as_bytes()).map(|layer| layer.digest)
        };
        assert_eq!(find(json!({"layers": [notes, wasm]})), Ok(digest));
        for (manifest, problem) in [
            (json!({"manifests": []}), "0 layers"),
            (json!({"layers": [wasm, wasm]}), "2 layers"),
            (
                json!({"layers": [layer("application/wasm", "sha256:../a")]}),
                "not SHA-256",
            ),
        ] {
            assert!(find(manifest).unwrap_err().contains(problem), "{problem}");
        }
    }
}
