use super::*;
use crate::ResourceType;

/// What is synced as `a` is listed, `b` is added and updated, and `a` is deleted.
async fn life(watch: impl FnOnce(Watch) -> Watch) -> [String; 4] {
    let maps = informer(vec![labelled("a", 1, "web")]);
    let rig = Rig::start(taking(0).watch(watch(Watch::new(maps.clone()))));
    let listed = rig.synced().await;
    maps.store().apply(labelled("b", 2, "web"));
    let added = rig.synced().await;
    maps.store().apply(labelled("b", 3, "db"));
    let updated = rig.synced().await;
    maps.store().remove(labelled("a", 4, "web"));
    [listed, added, updated, rig.synced().await]
}

#[tokio::test(start_paused = true)]
async fn a_watch_queues_the_own_key_the_singleton_or_nothing() {
    assert_eq!(
        life(|watch| watch.trigger(Trigger::OwnKey)).await,
        ["a:initial", "b:added", "b:updated", "a:deleted"]
    );
    assert_eq!(
        life(|watch| watch.trigger(Trigger::Singleton)).await,
        [":initial", ":added", ":updated", ":deleted"]
    );
    assert_eq!(life(|watch| watch).await, [""; 4]);
}

#[tokio::test(start_paused = true)]
async fn filters_pass_only_what_their_predicates_accept() {
    let is = |app| move |object: &Object| object.label("app") == Some(app);
    let none = FilterFuncs::default;
    for (filter, expected) in [
        (none(), ["", "", "", ""]),
        (none().on_add(|_| true), ["a:filter", "b:filter", "", ""]),
        (
            none().on_update(move |old, new| is("web")(old) && is("db")(new)),
            ["", "", "b:filter", ""],
        ),
        (none().on_delete(is("web")), ["", "", "", "a:filter"]),
        (
            FilterFuncs::by_names(["a", "z"]),
            ["a:filter", "", "", "a:filter"],
        ),
        (FilterFuncs::simple(is("web")).singleton(), [":filter"; 4]),
        (
            FilterFuncs::simple(is("db")).parent(|object| key(object.label("app").unwrap())),
            ["", "", "db:filter", ""],
        ),
    ] {
        assert_eq!(life(|watch| watch.filter(filter)).await, expected);
    }
}

fn child(version: u64, kind: &str, owner: &str) -> Object {
    let owners =
        json!([{"apiVersion": "apps/v1", "kind": kind, "name": owner, "controller": true}]);
    object_with("child", version, json!({"ownerReferences": owners}))
}

#[tokio::test(start_paused = true)]
async fn owners_hear_of_adoption_and_of_a_child_that_vanished_in_a_relist() {
    let children = informer(vec![child(1, "Deployment", "a")]);
    let owner = Trigger::Owner(ResourceType::namespaced(
        "apps/v1",
        "Deployment",
        "deployments",
    ));
    let rig = Rig::start(taking(0).watch(Watch::new(children.clone()).trigger(owner)));
    assert_eq!(rig.synced().await, "a:initial");
    let store = children.store();
    store.apply(child(2, "Deployment", "b"));
    assert_eq!(rig.synced().await, "b:owned a:owned");
    store.replace(Vec::new(), "3");
    assert_eq!(rig.synced().await, "b:owned");
    store.apply(child(4, "StatefulSet", "c"));
    assert_eq!(rig.synced().await, "");
    store.apply(child(5, "Deployment", "d"));
    assert_eq!(rig.synced().await, "d:owned");
    store.remove(object("child", 6));
    assert_eq!(rig.synced().await, "d:owned");
}

#[tokio::test(start_paused = true)]
async fn a_cluster_scoped_owner_has_no_namespace_in_its_key() {
    let owner = Trigger::Owner(ResourceType::cluster_scoped("apps/v1", "Fleet", "fleets"));
    let rig = Rig::start(
        taking(0).watch(Watch::new(informer(vec![child(1, "Fleet", "a")])).trigger(owner)),
    );
    settle().await;
    assert_eq!(rig.take(|(key, ..)| key.to_string()), "a");
}

#[tokio::test(start_paused = true)]
async fn a_watch_can_ignore_updates_that_keep_the_generation() {
    let generation =
        |version, generation: u64| object_with("a", version, json!({"generation": generation}));
    let maps = informer(vec![generation(1, 1), object("b", 1)]);
    let rig = Rig::start(taking(0).watch(own_key(&maps).only_generation_changes()));
    rig.synced().await;
    for (update, expected) in [
        (generation(2, 1), ""),
        (generation(3, 2), "a:updated"),
        (object("b", 4), "b:updated"),
    ] {
        maps.store().apply(update);
        assert_eq!(rig.synced().await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_relist_that_finds_another_state_under_the_same_generation_queues_the_key() {
    let state = |name, version| object_with(name, version, json!({"generation": 7}));
    let maps = informer(vec![state("restored", 9), state("same", 2)]);
    let rig = Rig::start(taking(0).watch(own_key(&maps).only_generation_changes()));
    rig.synced().await;
    let store = maps.store();
    for expected in ["restored:updated", ""] {
        let list = [state("restored", 5), state("same", 2)];
        store.replace(list.map(|object| store.share(object, None)).into(), "5");
        assert_eq!(rig.synced().await, expected);
    }
    store.apply(state("restored", 6));
    assert_eq!(rig.synced().await, "");
}

#[tokio::test(start_paused = true)]
async fn a_real_change_overtakes_the_first_list() {
    let maps = informer(["a", "b", "c"].map(|name| object(name, 1)).into());
    let rig = Rig::start(taking(100).watch(own_key(&maps)));
    settle().await;
    maps.store().apply(object("c", 2));
    assert_eq!(rig.until(HOUR).await, "a@0 c@100 b@200");
}

#[tokio::test(start_paused = true)]
async fn a_resync_replays_initial_keys_and_the_cache_as_updates() {
    let updates = Watch::new(informer(vec![object("b", 1)]))
        .filter(FilterFuncs::default().on_update(|_, _| true));
    let spec = taking(0)
        .watch(own_key(&informer(vec![object("a", 1)])))
        .watch(updates)
        .initial_key(key("i"));
    let rig = Rig::start(spec.resync(ms(1000)));
    assert_eq!(rig.until(999).await, "i@0 a@0");
    assert_eq!(
        rig.until(2999).await,
        "i@1000 a@1000 b@1000 i@2000 a@2000 b@2000"
    );
}

#[tokio::test(start_paused = true)]
async fn a_slow_filter_sees_the_first_list_once_and_holds_up_nobody_else() {
    let maps = informer(vec![object("a", 1)]);
    let slow = Rig::start(taking(0).watch(Watch::new(maps.clone()).filter(SlowFilter(1000))));
    let quick = Rig::start(taking(0).watch(own_key(&maps)));
    pass(10).await;
    (2..10).for_each(|version| maps.store().apply(object("b", version)));
    assert_eq!(quick.until(HOUR).await, "a@0 b@10");
    assert_eq!(slow.until(HOUR).await, "a@1000 b@2000");
}

#[tokio::test(start_paused = true)]
async fn a_run_of_filter_panics_queues_every_known_key_once() {
    let maps = informer(vec![object("good", 1)]);
    let filter = FilterFuncs::simple(|object| {
        assert_eq!(object.key().name(), "good");
        true
    });
    let rig = Rig::start(
        taking(0)
            .watch(Watch::new(maps.clone()).filter(filter))
            .initial_key(key("i")),
    );
    rig.synced().await;
    rig.controller
        .queue()
        .add_after(key("delayed"), ms(2 * HOUR));
    (2..10).for_each(|version| {
        maps.store()
            .apply(object(&format!("bad{version}"), version))
    });
    assert_eq!(rig.until(HOUR).await, "delayed@1 i@1 good@1");
}

#[tokio::test(start_paused = true)]
async fn a_filter_that_falls_too_far_behind_queues_every_known_key() {
    let maps = informer(vec![object("a", 1)]);
    let rig = Rig::start(
        taking(0)
            .watch(Watch::new(maps.clone()).filter(FilterFuncs::by_names(["a"])))
            .initial_key(key("i")),
    );
    rig.synced().await;
    for _ in 0..=crate::cache::mailbox::CAPACITY / 2 {
        maps.store().apply(object("churn", 2));
        maps.store().remove(object("churn", 3));
    }
    assert_eq!(rig.synced().await, "i:filter a:filter");
}
