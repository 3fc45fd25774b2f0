//! Davit as a library: a guest and a native controller in one process.
//!
//! The `labeler` guest labels each ConfigMap with its number of keys. The native controller adds
//! those labels up in the ConfigMap `census`. Both read one shared informer.
//!
//! ```sh
//! cargo run --release --example embed -- target/wasm32-wasip2/release/labeler.wasm NAMESPACE
//! ```

use davit_host::{
    async_trait::async_trait,
    k8s_openapi::api::core::v1::ConfigMap,
    kube::api::{Api, Patch, PatchParams},
    prelude::*,
};
use serde_json::json;

const CENSUS: &str = "census";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().init();
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [wasm, namespace] = &arguments[..] else {
        anyhow::bail!("usage: embed LABELER.wasm NAMESPACE")
    };

    let mut options = Options::default();
    options.namespace = Some(namespace.clone());
    // Listen on any free ports; the log shows which. In a pod, keep the defaults.
    options.manager.probe_address = Some("127.0.0.1:0".parse()?);
    options.manager.metrics_address = options.manager.probe_address.clone();

    let mut guest = ComponentConfig::new("labeler", wasm.parse()?);
    guest.namespaces = vec![namespace.clone()];

    let host = Builder::new(options)
        .program("embed", env!("CARGO_PKG_VERSION"))
        .component(guest)
        .build()
        .await?;
    host.manager().stop_on_signals()?;
    Ok(host.run(start).await?)
}

async fn start(host: StartContext) -> Result<(), BoxError> {
    let cache = host.cache(target::<ConfigMap>().in_namespace(host.namespace()))?;
    let census = Census {
        cache: cache.clone(),
        api: Api::namespaced(host.client()?, host.namespace()),
    };
    let controller = host.controller(CENSUS, census, |spec| {
        spec.watch(Watch::new(cache).trigger(Trigger::Singleton))
            .initial_key(Key::singleton())
    })?;
    host.run_controllers(vec![controller]).await
}

struct Census {
    cache: Cache,
    api: Api<ConfigMap>,
}

#[async_trait]
impl Syncer for Census {
    async fn sync(&self, cx: SyncContext) -> Result<Action, SyncError> {
        let config_maps = cx.list(&self.cache, &Query::default()).await?;
        let keys: u64 = config_maps
            .iter()
            .filter(|object| object.key().name() != CENSUS)
            .filter_map(|object| object.label("davit.example/keys")?.parse::<u32>().ok())
            .map(u64::from)
            .sum();
        let data = json!({"keys": keys.to_string()});
        // An apply that changes nothing causes no further sync, and repeating one does no harm.
        let census = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": CENSUS},
            "data": data,
        });
        self.api
            .patch(
                CENSUS,
                &PatchParams::apply(CENSUS).force(),
                &Patch::Apply(census),
            )
            .await?;
        Ok(Action::Done)
    }
}
