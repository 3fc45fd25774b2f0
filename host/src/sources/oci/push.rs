//! Publishes a component in the CNCF Wasm layout.

use bytes::Bytes;
use davit_core::guest::limits::{Limits, Quota};
use serde_json::{Value, json};
use wit_component::DecodedWasm;

use super::{registry::Registry, within_timeout};
use crate::{
    OciOptions, Source,
    sources::{SizeLimit, blocking, file},
};

const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG_TYPE: &str = "application/vnd.wasm.config.v0+json";

/// What was pushed.
pub struct Pushed {
    /// The digest of the manifest, which is what cosign signs and a reference pins.
    pub manifest: String,
    /// The digest of the code, which is what a host calls the revision.
    pub revision: String,
    /// The repository and the manifest's digest, as cosign takes them.
    pub reference: String,
}

/// Pushes the component in `file` to the tag of `target`. The same file always gives the same manifest.
pub async fn push(
    file: &std::path::Path,
    target: &Source,
    limits: Limits,
    options: &OciOptions,
) -> Result<Pushed, String> {
    let tagged = match target {
        Source::Oci(reference) if reference.0.digest().is_none() => {
            reference.0.tag().map(|tag| (&reference.0, tag))
        }
        _ => None,
    };
    let (reference, tag) = tagged.ok_or("push to oci://REGISTRY/REPOSITORY:TAG")?;
    let (path, size) = (
        file.to_owned(),
        SizeLimit(Quota::new("push", limits, &Default::default())),
    );
    let content = blocking(move || file::read(&path, &size)).await??;
    let interface = interface(&content.wasm).ok_or_else(|| {
        format!(
            "{} is not a WebAssembly component; build one with `host build`",
            file.display()
        )
    })?;

    let config = json!({"architecture": "wasm", "os": "wasip2", "layerDigests": [content.digest], "component": interface});
    let config = Bytes::from(config.to_string());
    let describe = |media_type: &str, blob: &Bytes| json!({"mediaType": media_type, "digest": davit_wasm::digest(blob), "size": blob.len()});
    let mut layer = describe("application/wasm", &content.wasm);
    // `oras pull` writes only layers that have a title.
    layer["annotations"] = json!({"org.opencontainers.image.title": "component.wasm"});
    let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": describe(CONFIG_TYPE, &config), "layers": [layer]});
    let manifest = Bytes::from(manifest.to_string());
    let digest = davit_wasm::digest(&manifest);

    let upload = async {
        let mut registry = Registry::connect(reference, options, None)
            .await?
            .for_pushing();
        registry.put_blob(config).await?;
        registry.put_blob(content.wasm).await?;
        Ok::<_, String>(registry.put_manifest(tag, MANIFEST_TYPE, manifest).await?)
    };
    within_timeout(options.timeout, upload)
        .await
        .map_err(|error| format!("{target}: {error}"))?;
    Ok(Pushed {
        reference: format!(
            "{}/{}@{digest}",
            reference.registry(),
            reference.repository()
        ),
        manifest: digest,
        revision: content.digest,
    })
}

/// The names of a component's imports and exports. `None` if `wasm` is no component.
fn interface(wasm: &[u8]) -> Option<Value> {
    let DecodedWasm::Component(resolve, world) = wit_component::decode(wasm).ok()? else {
        return None;
    };
    let world = &resolve.worlds[world];
    let [imports, exports] = [&world.imports, &world.exports]
        .map(|items| Vec::from_iter(items.keys().map(|key| resolve.name_world_key(key))));
    Some(json!({"imports": imports, "exports": exports}))
}
