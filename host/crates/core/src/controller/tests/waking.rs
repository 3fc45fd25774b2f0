//! What waking readers costs, that no reader is missed, and what is left of a deleted object's key.

use std::collections::HashMap;

use davit_properties::check_paused;
use proptest::collection::vec;

use super::*;
use crate::cache::Query;

fn selecting(labels: &str) -> Query {
    Query {
        labels: labels.parse().unwrap(),
        ..Query::default()
    }
}

const MANY: u64 = 4000;

/// Brings `MANY` changes to `MANY` keys that have each listed a query, and returns how long that
/// took as a multiple of the time that the keys' first syncs took.
async fn relative_cost_of_a_burst(query_of: fn(&str) -> Query, is_relist: bool) -> f64 {
    let read = informer(vec![]);
    let cache = Cache::new("read", vec![read.clone()]).with_index("app", by_app);
    let watch = Watch::new(cache.clone()).trigger(Trigger::Readers);
    let spec = spec(move |cx, _| {
        let cache = cache.clone();
        async move {
            cx.list(&cache, &query_of(cx.key().name())).await?;
            DONE
        }
    });
    let rig = Rig::start(spec.watch(watch));
    let began = std::time::Instant::now();
    (0..MANY).for_each(|number| rig.add(&number.to_string()));
    rig.synced().await;
    let first_syncs = began.elapsed();
    rig.controller.set_paused(true);
    settle().await;

    let objects = (0..MANY).map(|number| {
        let labels = json!({"app": "web", "instance": number.to_string()});
        object_with(&number.to_string(), number + 2, json!({"labels": labels}))
    });
    let objects: Vec<_> = objects.collect();
    let began = std::time::Instant::now();
    if is_relist {
        let objects = objects.into_iter().map(Arc::new).collect();
        read.store().replace(objects, "99999");
    } else {
        objects.into_iter().for_each(|new| read.store().apply(new));
    }
    settle().await;
    let burst = began.elapsed();
    assert_eq!(rig.controller.queue().ready_keys().len() as u64, MANY);
    burst.div_duration_f64(first_syncs)
}

#[tokio::test(start_paused = true)]
async fn waking_readers_costs_the_keys_woken_and_not_keys_times_changes() {
    type QueryOf = fn(&str) -> Query;
    let whole_watch: QueryOf = |_| Query::default();
    let own_selector: QueryOf = |name| selecting(&format!("app=web,instance={name}"));
    let one_index_value: QueryOf = |_| with_app("web");
    for (case, query_of, is_relist) in [
        ("the whole watch, in a relist", whole_watch, true),
        ("the whole watch, in watch events", whole_watch, false),
        ("a selector for each key", own_selector, true),
        ("one index value", one_index_value, true),
    ] {
        let cost = relative_cost_of_a_burst(query_of, is_relist).await;
        println!("{case}: {cost:.2}");
        assert!(cost < 20.0, "{case}: {cost} times the first syncs");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_a_first_list_has_queued_moves_ahead_at_a_real_change() {
    let read = never_syncing("things");
    let cache = Cache::new("read", vec![read.clone()]);
    let watch = Watch::new(cache.clone()).trigger(Trigger::Readers);
    let spec = spec(move |cx, _| {
        cx.get(&cache, cx.key());
        async { DONE }
    });
    let rig = Rig::start(spec.watch(watch.skip_sync()));
    rig.add("a b");
    rig.synced().await;
    rig.controller.set_paused(true);
    settle().await;
    let listed = ["a", "b"].map(|name| Arc::new(object(name, 1)));
    read.store().replace(listed.into(), "1");
    assert_eq!(rig.controller.queue().ready_keys(), [key("a"), key("b")]);
    read.store().apply(object("b", 2));
    assert_eq!(rig.controller.queue().ready_keys(), [key("b"), key("a")]);
}

const SELECTORS: [&str; 8] = [
    "",
    "app",
    "!app",
    "app=0",
    "app!=0",
    "app in (0,1)",
    "app=1,tier=1",
    "app>0,tier",
];

#[test]
fn every_reader_ends_up_having_seen_the_latest_state_of_its_set() {
    let label = || proptest::option::of(0..3_u8);
    // The pause before an edit, the object, and its labels or its deletion.
    let edit = (0..8_u64, 0..3_u8, proptest::option::of((label(), label())));
    let cases = (1..4_usize, 0..6_u64, vec(edit, 1..40));
    check_paused(64, cases, async |(workers, sync_time, edits)| {
        let read = informer(vec![]);
        let cache = Cache::new("read", vec![read.clone()]);
        let versions = |objects: Vec<Arc<Object>>| -> Vec<String> {
            let versions = objects.iter().map(|object| object.resource_version());
            versions.map(String::from).collect()
        };
        let seen = Arc::new(Mutex::new(HashMap::new()));
        let (listed, noted) = (cache.clone(), seen.clone());
        let spec = spec(move |cx, _| {
            let (cache, seen) = (listed.clone(), noted.clone());
            async move {
                let selector = SELECTORS[cx.key().name().parse::<usize>().unwrap()];
                let objects = cx.list(&cache, &selecting(selector)).await?;
                seen.lock().insert(selector, versions(objects));
                pass(sync_time).await;
                DONE
            }
        });
        let watch = Watch::new(cache.clone()).trigger(Trigger::Readers);
        let rig = Rig::start(spec.watch(watch).workers(workers));
        rig.add("0 1 2 3 4 5 6 7");
        settle().await;
        for (version, (pause, name, labels)) in (2..).zip(edits) {
            pass(pause).await;
            let name = name.to_string();
            let Some((app, tier)) = labels else {
                read.store().remove(object(&name, version));
                continue;
            };
            let labels: HashMap<_, _> = [("app", app), ("tier", tier)]
                .into_iter()
                .filter_map(|(label, value)| Some((label, value?.to_string())))
                .collect();
            let labelled = object_with(&name, version, json!({"labels": labels}));
            read.store().apply(labelled);
        }
        pass(HOUR).await;
        for selector in SELECTORS {
            let latest = versions(cache.list(&selecting(selector)).await.unwrap());
            assert_eq!(seen.lock()[selector], latest, "{selector}");
        }
    });
}

/// A controller of `k` and its children, whose syncs read `shared` and never their own object.
struct Owners {
    rig: Rig,
    own: Arc<Informer>,
    children: Arc<Informer>,
    read: Arc<Informer>,
}

impl Owners {
    async fn start(outcome: fn(u64) -> SyncResult) -> Self {
        let own = informer(vec![object("k", 1)]);
        let (children, read) = (informer(vec![]), informer(vec![]));
        let cache = Cache::new("read", vec![read.clone()]);
        let watches = (
            Watch::new(Cache::new("children", vec![children.clone()])),
            Watch::new(cache.clone()).trigger(Trigger::Readers),
        );
        let spec = spec(move |cx, number| {
            cx.get(&cache, &key("shared"));
            async move {
                pass(10).await;
                outcome(number)
            }
        });
        let spec = spec
            .watch(own_key(&own))
            .watch(watches.0.trigger(Trigger::Owner(config_maps())))
            .watch(watches.1);
        let rig = Rig::start(spec);
        assert_eq!(rig.until(100).await, "k@0");
        Self {
            rig,
            own,
            children,
            read,
        }
    }

    /// The keys that are known once everything has settled, and those that an edit then syncs.
    async fn what_is_left(&self) -> (Vec<Key>, String) {
        pass(HOUR).await;
        self.rig.synced().await;
        let known = self.rig.controller.0.readers.lock().keys();
        self.read.store().apply(object("shared", 99));
        (known, self.rig.synced().await)
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_left_of_a_deleted_objects_key_that_never_read_its_object() {
    let outcomes: [fn(u64) -> SyncResult; 4] = [
        |_| DONE,
        |number| match number {
            0 => Ok(Action::RequeueAfter(ms(5000))),
            _ => DONE,
        },
        |number| if number == 1 { failure() } else { DONE },
        |number| match number {
            0 => DONE,
            _ => Err(SyncError::terminal("no")),
        },
    ];
    for (case, outcome) in outcomes.into_iter().enumerate() {
        let owners = Owners::start(outcome).await;
        owners.own.store().remove(object("k", 2));
        assert_eq!(owners.what_is_left().await, (vec![], "".into()), "{case}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_deletion_during_a_sync_or_a_childs_later_deletion_leaves_nothing_either() {
    let owners = Owners::start(|_| DONE).await;
    let reference =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "k", "controller": true});
    let child = |version| object_with("child", version, json!({"ownerReferences": [reference]}));
    owners.children.store().apply(child(2));
    pass(5).await;
    owners.own.store().remove(object("k", 3));
    assert_eq!(owners.what_is_left().await, (vec![], "".into()));
    owners.children.store().remove(child(4));
    assert_eq!(owners.what_is_left().await, (vec![], "".into()));
}

#[tokio::test(start_paused = true)]
async fn a_key_that_was_added_by_name_or_whose_object_is_back_keeps_its_read_set() {
    let owners = Owners::start(|_| DONE).await;
    owners.own.store().remove(object("k", 2));
    owners.rig.add("named");
    let expected = (vec![key("named")], "named:read".into());
    assert_eq!(owners.what_is_left().await, expected);

    let owners = Owners::start(|_| DONE).await;
    owners.own.store().remove(object("k", 2));
    pass(5).await;
    owners.own.store().apply(object("k", 3));
    let expected = (vec![key("k")], "k:read".into());
    assert_eq!(owners.what_is_left().await, expected);
}
