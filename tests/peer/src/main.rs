//! What `misbehave` does for `noop` and `ok`, as a kube-rs controller.
//!
//! It counts its work under the host's metric names, so that the benchmark reads both alike.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use clap::Parser;
use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{
        Controller, WatchStreamExt,
        controller::{Action, Config},
        reflector, watcher,
    },
};
use serde_json::json;

const LABEL: &str = "davit.example/misbehave";
const SYNCED_BY: &str = "davit.example/synced-by";

#[derive(Parser)]
struct Flags {
    #[arg(long)]
    namespace: String,
    #[arg(long)]
    form: Form,
    /// Syncs at once; 0 is kube-rs's default, which is no limit
    #[arg(long, default_value_t = 0)]
    workers: u16,
    /// Queue each key again at once, and do nothing else
    #[arg(long)]
    again: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Form {
    /// Consistent lists in pages of 500, and whole objects
    Default,
    /// The same lists, and no managedFields
    Paged,
    /// One list from the API server's cache, and no managedFields
    Unpaged,
}

struct Context {
    api: Api<ConfigMap>,
    again: bool,
    syncs: AtomicU64,
    patches: AtomicU64,
}

async fn reconcile(object: Arc<ConfigMap>, cx: Arc<Context>) -> kube::Result<Action> {
    let order = object.data.as_ref().and_then(|data| data.get("do"));
    if !cx.again && order.is_some_and(|task| task == "ok") {
        // The value is as long as the host's, so that both send and store as much.
        let revision = format!("sha256:{:064}", std::process::id());
        if object.annotations().get(SYNCED_BY) != Some(&revision) {
            let patch =
                json!({"metadata": {"uid": object.uid(), "annotations": {SYNCED_BY: revision}}});
            cx.api
                .patch(
                    &object.name_any(),
                    &PatchParams::default(),
                    &Patch::Merge(patch),
                )
                .await?;
            cx.patches.fetch_add(1, Relaxed);
        }
    }
    cx.syncs.fetch_add(1, Relaxed);
    Ok(if cx.again {
        Action::requeue(Duration::ZERO)
    } else {
        Action::await_change()
    })
}

fn controller(api: Api<ConfigMap>, form: Form) -> Controller<ConfigMap> {
    let mut config = watcher::Config::default().labels(LABEL);
    match form {
        Form::Default => return Controller::new(api, config),
        Form::Paged => {}
        Form::Unpaged => {
            config = watcher::Config {
                page_size: None,
                ..config.any_semantic()
            }
        }
    }
    let (store, writer) = reflector::store();
    let events = watcher(api, config)
        .default_backoff()
        .modify(|object| object.metadata.managed_fields = None);
    Controller::for_stream(events.reflect(writer).applied_objects(), store)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    let api = Api::namespaced(Client::try_default().await?, &flags.namespace);
    let controller = controller(api.clone(), flags.form)
        .with_config(Config::default().concurrency(flags.workers));
    let cx = Arc::new(Context {
        api,
        again: flags.again,
        syncs: 0.into(),
        patches: 0.into(),
    });

    let (counts, store) = (cx.clone(), controller.store());
    let metrics = move || async move {
        format!(
            "controller_runtime_reconcile_total{{result=\"success\"}} {}\n\
             rest_client_requests_total{{code=\"200\",method=\"PATCH\"}} {}\n\
             davit_informer_objects {}\n",
            counts.syncs.load(Relaxed),
            counts.patches.load(Relaxed),
            store.len()
        )
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    eprintln!(
        "{}",
        json!({"message": "listening", "server": "metrics", "address": listener.local_addr()?})
    );
    tokio::spawn(
        axum::serve(
            listener,
            axum::Router::new().route("/metrics", axum::routing::get(metrics)),
        )
        .into_future(),
    );

    let syncs = controller.run(
        reconcile,
        |_, _, _| Action::requeue(Duration::from_secs(1)),
        cx,
    );
    syncs
        .filter_map(async |result| result.err())
        .for_each(async |error| eprintln!("{error}"))
        .await;
    Ok(())
}
