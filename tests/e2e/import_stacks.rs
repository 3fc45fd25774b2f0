//! Compiled guests on stacks of imports other than the live one.

use std::{collections::VecDeque, path::Path, sync::Arc};

use davit_cluster::{ClusterImports, Informers};
use davit_core::{
    Key, ResourceType,
    cache::{Cache, Object, Query, Target},
    controller::{
        Action, Controller, ControllerSpec, SyncContext, Trigger, Watch,
        testing::{run_without_workers, sync_once},
    },
    gate::Gate,
    guest::{
        grants::Grants,
        health_checks::GuestHealthChecks,
        imports::{
            ApiError, AsyncCall, Call, Export, Granted, Imports, Invocation, PendingReply, Reply,
        },
        limits::{Limits, Quota},
        metrics::GuestMetrics,
    },
    metrics::Metrics,
};
use davit_wasm::{CompileOptions, Engine, Guest, GuestController, Settings, Usage};
use futures::{FutureExt, future};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::{Cluster, PATIENCE, Scenario, eventually, guest};

/// Passes each call on, and writes the call and its result down as one line of JSON.
struct Serialising<I> {
    inner: I,
    lines: Mutex<Vec<String>>,
}

impl<I> Serialising<I> {
    fn note(&self, call: Value, result: Result<Reply, ApiError>) -> Result<Reply, ApiError> {
        self.lines.lock().push(json!([call, result]).to_string());
        result
    }
}

impl<I: Imports> Imports for Serialising<I> {
    fn call(&self, invocation: &Invocation, call: Call) -> Result<Reply, ApiError> {
        self.note(json!(call), self.inner.call(invocation, call))
    }

    fn call_async<'a>(&'a self, invocation: &'a Invocation, call: AsyncCall) -> PendingReply<'a> {
        Box::pin(
            async move { self.note(json!(call), self.inner.call_async(invocation, call).await) },
        )
    }
}

/// Answers from serialised lines alone. There is no layer below it.
#[derive(Default)]
struct FromLines {
    unused: Mutex<VecDeque<String>>,
    unexpected_calls: Mutex<Vec<Value>>,
}

impl FromLines {
    fn reply(&self, call: Value) -> Result<Reply, ApiError> {
        let line = self.unused.lock().pop_front().unwrap_or_default();
        match serde_json::from_str::<(Value, Result<Reply, ApiError>)>(&line) {
            Ok((expected, result)) if expected == call => result,
            _ => {
                self.unexpected_calls.lock().push(call);
                Err(ApiError::invalid("this is not the next serialised call"))
            }
        }
    }
}

impl Imports for FromLines {
    fn call(&self, _: &Invocation, call: Call) -> Result<Reply, ApiError> {
        self.reply(json!(call))
    }

    fn call_async<'a>(&'a self, _: &'a Invocation, call: AsyncCall) -> PendingReply<'a> {
        future::ready(self.reply(json!(call))).boxed()
    }
}

pub(crate) async fn compiled(
    file: &Path,
    cache: &Path,
    name: &str,
    config: Value,
) -> (davit_wasm::Code, Arc<Settings>) {
    let metrics = Metrics::default();
    let mut options = CompileOptions::default();
    options.cache_dir = Some(cache.into());
    let engine = Engine::new(options, &Limits::default(), &metrics).unwrap();
    let wasm = std::fs::read(file).unwrap();
    let digest = davit_wasm::digest(&wasm);
    let code = engine.load(wasm.into(), &digest).await.unwrap();
    let settings = Arc::new(Settings {
        component: name.into(),
        config: config.to_string().into(),
        process: Arc::default(),
        host_namespace: "default".into(),
        quota: Quota::new(name, Limits::default(), &metrics),
        log_level: None,
        health_checks: GuestHealthChecks::new(name, Default::default(), Gate::always_open()),
        metrics: GuestMetrics::new(name, &metrics),
        usage: Usage::new(name, &metrics),
    });
    (code, settings)
}

async fn load(name: &str, config: Value) -> Guest {
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache/davit");
    let (code, settings) = compiled(&guest(name), &cache, name, config).await;
    let guest = Guest::set_up(code, settings.clone()).await.unwrap();
    settings.health_checks.declare(&guest.declaration().checks);
    settings.metrics.declare(&guest.declaration().metrics);
    guest
}

/// The live stack of a guest with one controller and one watch.
async fn live_stack(guest: &Guest, cluster: Cluster, namespace: &str) -> impl Imports + use<> {
    let metrics = Metrics::default();
    let watches = &guest.declaration().controllers[0].watches;
    let mut target = Target::new(watches[0].resource.clone());
    target.namespace = Some(namespace.into());
    let informer = Informers::new(cluster.admin(), &metrics).informer(target);
    let cache = Cache::new(&watches[0].name, vec![informer]);
    let imports = ClusterImports::new(
        guest.host_imports(),
        Some(cluster.admin()),
        vec![cache.clone()],
        guest.quota().clone(),
    );
    let synced = tokio::time::timeout(PATIENCE, cache.synced());
    synced.await.expect("the cache has synced");
    let grants = Grants::admit(guest.declaration(), &[namespace.into()], None).unwrap();
    Granted::new(imports, Arc::new(grants), watches, "guest", &metrics)
}

/// Syncs `key` once, on a fresh instance.
async fn sync(guest: &Guest, imports: Arc<dyn Imports>, key: &Key) -> Result<Action, String> {
    let name = &guest.declaration().controllers[0].name;
    let spec = ControllerSpec::new(GuestController::new(guest, name, imports).syncer(None));
    let controller = Controller::new(name, spec, &Metrics::default()).unwrap();
    let result = sync_once(&controller, key.clone()).await;
    result.map_err(|error| error.to_string())
}

/// Syncs on the live stack and then from the serialised calls, and checks that the guest makes the
/// same calls and returns the same action. Returns the serialised calls.
async fn sync_live_and_again(guest: &Guest, live: impl Imports + 'static, key: &Key) -> String {
    let serialising = Arc::new(Serialising {
        inner: live,
        lines: Mutex::default(),
    });
    let action = sync(guest, serialising.clone(), key).await.unwrap();
    let lines = serialising.lines.lock().clone();

    let from_lines = Arc::new(FromLines {
        unused: Mutex::new(lines.clone().into()),
        unexpected_calls: Mutex::default(),
    });
    let repeated = sync(guest, from_lines.clone(), key).await;
    assert_eq!(*from_lines.unexpected_calls.lock(), Vec::<Value>::new());
    assert_eq!(*from_lines.unused.lock(), VecDeque::<String>::new());
    assert_eq!(repeated, Ok(action));
    lines.join("\n")
}

#[track_caller]
fn assert_has(lines: &str, parts: &[&str]) {
    for part in parts {
        assert!(lines.contains(part), "{part} is not in\n{lines}");
    }
}

#[tokio::test]
async fn a_sync_that_writes_the_time_and_random_bytes_is_repeated_from_its_serialised_calls() {
    let Some(scenario) = Scenario::new(&[]).await else {
        return;
    };
    let namespace = &scenario.namespace;
    let rotator = load("rotator", json!({"namespace": namespace})).await;
    let live = live_stack(&rotator, scenario.cluster, namespace).await;
    let lines = sync_live_and_again(&rotator, live, &Key::singleton()).await;

    // The repeated create was equal to the first, so it held this time and this random value too.
    let secrets = scenario.objects("v1", "secrets");
    let secret = secrets.get("rotated").await;
    let rotated_at = &secret["metadata"]["annotations"]["davit.example/rotated-at"];
    let value = &secret["data"]["current"];
    let is_create = |line: &&str| line.contains(r#""create":"#);
    let create: Value = serde_json::from_str(lines.lines().find(is_create).unwrap()).unwrap();
    assert_has(
        create[0]["api"]["operation"]["create"].as_str().unwrap(),
        &[rotated_at.as_str().unwrap(), value.as_str().unwrap()],
    );
    assert_has(
        &lines,
        &[r#""config""#, r#"{"now":"wall"}"#, r#"{"random":"#],
    );
    assert_has(
        &lines,
        &["cacheGet", "emit", "recordMetric", "reportHealth"],
    );
}

#[tokio::test]
async fn a_sync_that_reads_the_cache_and_sleeps_is_repeated_from_its_serialised_calls() {
    let Some(scenario) = Scenario::new(&[]).await else {
        return;
    };
    let namespace = &scenario.namespace;
    let order = json!({"metadata": {"name": "a"}, "data": {"do": "slow", "ms": "20"}});
    let config_maps = scenario.objects("v1", "configmaps");
    config_maps.create(order).await;
    let misbehave = load("misbehave", json!({})).await;
    let live = live_stack(&misbehave, scenario.cluster, namespace).await;
    let lines = sync_live_and_again(&misbehave, live, &Key::new(namespace, "a")).await;
    assert_has(
        &lines,
        &["cacheGet", "sleepUntil", r#""revision""#, r#""patch":"#],
    );
}

#[tokio::test]
async fn a_cached_read_joins_the_read_set_only_if_the_call_says_so() {
    let Some(scenario) = Scenario::new(&[]).await else {
        return;
    };
    let metrics = Metrics::default();
    let mut target = Target::new(ResourceType::namespaced("v1", "ConfigMap", "configmaps"));
    target.namespace = Some(scenario.namespace.clone());
    let informer = Informers::new(scenario.cluster.admin(), &metrics).informer(target);
    let cache = Cache::new("inputs", vec![informer]);
    let quota = Quota::new("guest", Limits::default(), &metrics);
    let imports = ClusterImports::new(FromLines::default(), None, vec![cache.clone()], quota);
    let (imports, input) = (Arc::new(imports), Key::new(&scenario.namespace, "input"));

    // A key's namespace says how its sync reads, and its name whether the read subscribes.
    let syncer = move |cx: SyncContext| {
        let (imports, key, watch) = (imports.clone(), input.clone(), "inputs".to_owned());
        async move {
            let (export, deadline) = (Export::Sync(cx.clone(), None), cx.permit().deadline());
            let invocation = Invocation::new(imports, "reader".into(), export, deadline);
            let subscribe = cx.key().name() == "subscribes";
            if cx.key().namespace() == "get" {
                let call = AsyncCall::CacheGet {
                    watch,
                    key,
                    subscribe,
                };
                invocation.call_async::<Option<Arc<Object>>>(call).await?;
            } else {
                let call = AsyncCall::CacheList {
                    watch,
                    query: Query::default(),
                    subscribe,
                };
                invocation.call_async::<Vec<Arc<Object>>>(call).await?;
            }
            Ok(Action::Done)
        }
    };
    let spec = ControllerSpec::new(syncer).watch(Watch::new(cache).trigger(Trigger::Readers));
    let controller = Controller::new("reader", spec, &metrics).unwrap();
    let _running = run_without_workers(&controller).await.unwrap();
    let keys = |name| ["get", "list"].map(|read| Key::new(read, name));
    for key in [keys("only-reads"), keys("subscribes")].concat() {
        sync_once(&controller, key).await.unwrap();
    }

    let config_maps = scenario.objects("v1", "configmaps");
    config_maps
        .create(json!({"metadata": {"name": "input"}}))
        .await;
    let mut queued = eventually("the readers to be queued", async || {
        Some(controller.queue().ready_keys()).filter(|keys| keys.len() >= 2)
    })
    .await;
    queued.sort();
    assert_eq!(queued, keys("subscribes"));
}
