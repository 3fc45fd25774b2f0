//! An informer whose objects have no room in the memory budget.

use davit_core::{
    Key,
    cache::Cache,
    guest::imports::ApiError,
    memory::{Budget, Marks},
};
use tokio::time::timeout;

use super::*;

/// A cache of eight objects, in a budget that has room for ten, or for eleven during a relist.
async fn nearly_full_cache() -> (Server, Cache, Started) {
    let server = Server::new();
    server.edit(|state| {
        state.padding = 90_000;
        (0..NAMES).for_each(|name| state.write(&name.to_string()));
    });
    let metrics = Metrics::default();
    let budget = Budget::new(Marks::of_size(1 << 20), &metrics);
    let nodes = Target::new(ResourceType::cluster_scoped("v1", "Node", "nodes"));
    let informer = Informers::within(&budget, server.client(), &metrics).informer(nodes);
    let started = informer.start();
    let cache = Cache::from(informer);
    timeout(SECOND, cache.synced()).await.unwrap();
    cache.check_complete(None).unwrap();
    (server, cache, started)
}

async fn wait_until_complete_is(cache: &Cache, wanted: bool) {
    let store = cache.informers()[0].store();
    let waiting = store.wait_until(|_| cache.check_complete(None).is_ok() == wanted);
    timeout(600 * SECOND, waiting).await.unwrap();
}

fn assert_equals_server(cache: &Cache, server: &Server) {
    let cached = cache.informers()[0].store().list(None).into_iter();
    let cached: Objects = cached
        .map(|object| (object.key().name().into(), object.decode().unwrap()))
        .collect();
    assert!(cached == *server.state().objects());
}

#[tokio::test(start_paused = true)]
async fn a_cache_is_incomplete_from_a_partial_relist_until_a_whole_one() {
    let (server, cache, _started) = nearly_full_cache().await;
    server.edit(|state| {
        (0..NAMES).for_each(|name| state.write(&name.to_string()));
        state.write("new");
        state.restart();
    });
    wait_until_complete_is(&cache, false).await;
    assert!(cache.get(&Key::new("", "new")).is_none());
    let error = cache.check_complete(Some("")).unwrap_err();
    assert_eq!(error.reason, ApiError::UNAVAILABLE);
    let store = cache.informers()[0].store();
    assert!(store.state().problem.is_some());

    wait_until_complete_is(&cache, true).await;
    assert_eq!(store.state().problem, None);
    assert_equals_server(&cache, &server);
}

#[tokio::test(start_paused = true)]
async fn a_cache_is_incomplete_from_a_refused_event_until_its_objects_fit() {
    let (server, cache, _started) = nearly_full_cache().await;
    let names = ["a", "b", "c", "d"];
    server.edit(|state| names.iter().for_each(|name| state.write(name)));
    wait_until_complete_is(&cache, false).await;
    sleep(30 * SECOND).await;
    assert!(cache.get(&Key::new("", "d")).is_none());
    assert!(cache.check_complete(None).is_err());

    server.edit(|state| names[..3].iter().for_each(|name| state.delete(name)));
    wait_until_complete_is(&cache, true).await;
    assert_equals_server(&cache, &server);
}
