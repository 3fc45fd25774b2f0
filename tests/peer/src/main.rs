//! The benchmark's guests as kube-rs controllers.
//!
//! It counts its work under the host's metric names, so that the benchmark reads both alike.

mod config_maps;
mod pods;
mod webapp;

use std::{
    fmt::Debug,
    hash::Hash,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use clap::Parser;
use futures::{Stream, StreamExt};
use kube::{
    Api, Client, Resource,
    runtime::{
        Controller, WatchStreamExt,
        controller::{Action, Config},
        reflector::{Store, store::Writer},
        watcher,
    },
};
use serde::de::DeserializeOwned;
use serde_json::json;

static SYNCS: AtomicU64 = AtomicU64::new(0);
static PATCHES: AtomicU64 = AtomicU64::new(0);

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
    #[arg(long, default_value = "config-maps")]
    work: Work,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Work {
    ConfigMaps,
    Pods,
    Webapp,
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

trait Kind:
    Resource<DynamicType: Clone + Debug + Eq + Hash + Send + Sync + Unpin>
    + Clone
    + Debug
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
}

impl<
    K: Resource<DynamicType: Clone + Debug + Eq + Hash + Send + Sync + Unpin>
        + Clone
        + Debug
        + DeserializeOwned
        + Send
        + Sync
        + 'static,
> Kind for K
{
}

/// A cache of the objects with `labels`, and the changes that fill it.
fn follow<K: Kind>(
    api: Api<K>,
    kind: K::DynamicType,
    labels: &str,
    form: Form,
) -> (
    Store<K>,
    impl Stream<Item = watcher::Result<K>> + Send + use<K>,
) {
    let mut config = watcher::Config::default().labels(labels);
    if let Form::Unpaged = form {
        config = watcher::Config {
            page_size: None,
            ..config.any_semantic()
        };
    }
    let writer = Writer::new(kind);
    let events = watcher(api, config)
        .default_backoff()
        .modify(move |object| {
            if !matches!(form, Form::Default) {
                object.meta_mut().managed_fields = None;
            }
        });
    (writer.as_reader(), events.reflect(writer).applied_objects())
}

async fn run<K: Kind, F>(
    controller: Controller<K>,
    flags: &Flags,
    reconcile: impl Fn(Arc<K>) -> F,
) -> anyhow::Result<()>
where
    F: Future<Output = Result<Action, Error>> + Send + 'static,
{
    let store = controller.store();
    let metrics = move || async move {
        format!(
            "controller_runtime_reconcile_total{{result=\"success\"}} {}\n\
             rest_client_requests_total{{code=\"200\",method=\"PATCH\"}} {}\n\
             davit_informer_objects {}\n",
            SYNCS.load(Relaxed),
            PATCHES.load(Relaxed),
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

    let controller = controller.with_config(Config::default().concurrency(flags.workers));
    let syncs = controller.run(
        |object, _| reconcile(object),
        |_, _, _| Action::requeue(Duration::from_secs(1)),
        Arc::new(()),
    );
    syncs
        .for_each(async |result| match result {
            Ok(_) => _ = SYNCS.fetch_add(1, Relaxed),
            Err(error) => eprintln!("{error}"),
        })
        .await;
    Ok(())
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Api(#[from] kube::Error),
    #[error("{0}")]
    Unexpected(&'static str),
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (flags, client) = (Flags::parse(), Client::try_default().await?);
    match flags.work {
        Work::ConfigMaps => config_maps::run(client, &flags).await,
        Work::Pods => pods::run(client, &flags).await,
        Work::Webapp => webapp::run(client, &flags).await,
    }
}
