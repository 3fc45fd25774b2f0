use serde_json::Value;

use super::*;

/// Stands in for the API server. It holds `a`, and its watch has no lag.
#[derive(Clone)]
struct Server {
    informer: Arc<Informer>,
    version: Arc<AtomicU64>,
}

impl Server {
    fn new() -> Self {
        Self {
            informer: informer(vec![object("a", 1)]),
            version: Arc::new(AtomicU64::new(1)),
        }
    }

    fn writes(&self) -> u64 {
        self.version.load(SeqCst) - 1
    }

    fn labels(&self) -> Value {
        let object = self.informer.store().get(&key("a")).unwrap();
        object.decode::<Value>().unwrap()["metadata"]["labels"].take()
    }

    fn put(&self, name: &str, labels: Value) -> Object {
        let version = self.version.fetch_add(1, SeqCst) + 1;
        let state = || object_with(name, version, json!({"labels": labels}));
        self.informer.store().apply(state());
        state()
    }

    fn set_label(&self, name: &str, value: &str) -> Object {
        let mut labels = self.labels();
        labels[name] = value.into();
        self.put("a", labels)
    }

    /// A controller that keeps the label `colour` of `a` at what `wanted` makes of the labels.
    fn keeping(&self, wanted: impl Fn(&Value) -> String + Send + Sync + 'static) -> ControllerSpec {
        let (server, wanted) = (self.clone(), Arc::new(wanted));
        let spec = spec(move |cx, _| {
            let (server, wanted) = (server.clone(), wanted.clone());
            async move {
                pass(10).await;
                let colour = wanted(&server.labels());
                if server.labels()["colour"] != colour {
                    let write = cx.begin_write(&config_maps(), &key("a"));
                    write.settle(WriteOutcome::Stored(server.set_label("colour", &colour)));
                }
                DONE
            }
        });
        spec.watch(own_key(&self.informer)).hot_loop_threshold(5)
    }

    /// Runs `edit` at each interval, as another program would.
    fn every(&self, interval: u64, edit: impl Fn(&Self) + Send + Sync + 'static) -> task::Task {
        let server = self.clone();
        task::spawn(async move {
            loop {
                pass(interval).await;
                edit(&server);
            }
        })
    }
}

fn paint_blue(server: &Server) {
    if server.labels()["colour"] != "blue" {
        server.set_label("colour", "blue");
    }
}

#[tokio::test(start_paused = true)]
async fn a_fight_is_throttled_and_reported_once_with_the_field_and_its_manager() {
    let server = Server::new();
    let owning = |label: &str| json!({"f:metadata": {"f:labels": {".": {}, label: {}}}});
    let metadata = json!({"resourceVersion": "999", "managedFields": [
        {"manager": "bystander", "fieldsV1": owning("f:size")},
        {"manager": "maker", "fieldsV1": {"f:metadata": {"f:labels": {}}}},
        {"manager": "painter", "fieldsV1": owning("f:colour")},
    ]});
    let writers = Writers::new(move |_, _| std::future::ready(Some(metadata.clone())));
    let rig = Rig::start(server.keeping(|_| "red".into()).writers(writers));
    let painter = server.every(50, paint_blue);
    pass(60_000).await;
    let writes = server.writes();
    pass(100_000).await;
    assert_eq!(server.writes() - writes, 2 * 10);
    let report = "Warning WriteFight: c is throttled on ns/a: the field manager \"painter\" keeps \
        reverting metadata.labels.colour of ConfigMap ns/a";
    assert_eq!(rig.events(), [report]);
    assert_eq!(metric(&rig.metrics, "davit_hot_loops_total"), 1.0);

    drop(painter);
    pass(100_000).await;
    assert_eq!(server.labels()["colour"], "red");
    for _ in 0..2 {
        paint_blue(&server);
        pass(50).await;
        assert_eq!(server.labels()["colour"], "red");
    }
}

#[tokio::test(start_paused = true)]
async fn a_child_that_another_writer_keeps_deleting_is_a_fight() {
    let server = Server::new();
    let (maker, cache) = (server.clone(), Cache::from(server.informer.clone()));
    let watch = Watch::new(cache.clone()).trigger(Trigger::Readers);
    let spec = spec(move |cx, _| {
        if cx.get(&cache, &key("child")).is_none() {
            let write = cx.begin_write(&config_maps(), &key("child"));
            write.settle(WriteOutcome::Stored(maker.put("child", json!({}))));
        }
        async { DONE }
    });
    let rig = Rig::start(spec.watch(watch).initial_key(key("k")));
    let _deleter = server.every(50, |server| {
        let version = server.version.load(SeqCst);
        server.informer.store().remove(object("child", version));
    });
    pass(60_000).await;
    assert!(server.writes() < 35, "{}", server.writes());
    let report = "Warning WriteFight: c is throttled on ns/k: another writer keeps deleting \
        ConfigMap ns/child";
    assert_eq!(rig.events(), [report]);
}

#[tokio::test(start_paused = true)]
async fn following_a_busy_field_or_repairing_slow_drift_is_no_fight() {
    let server = Server::new();
    let rig = Rig::start(server.keeping(|labels| labels["wish"].as_str().unwrap_or("red").into()));
    let _wisher = server.every(50, |server| {
        let is_red = server.labels()["wish"] == "red";
        server.set_label("wish", if is_red { "blue" } else { "red" });
    });
    pass(10_025).await;
    assert_eq!((rig.events(), server.writes()), (vec![], 400));

    let server = Server::new();
    let rig = Rig::start(server.keeping(|_| "red".into()));
    let _painter = server.every(3000, paint_blue);
    pass(301_000).await;
    assert_eq!((rig.events(), server.writes()), (vec![], 201));
}
