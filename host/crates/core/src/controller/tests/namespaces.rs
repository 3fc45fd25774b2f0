//! A watch that spans namespaces, one of which is forbidden.

use futures::FutureExt;

use super::*;
use crate::cache::Target;

/// A cache of the namespaces `ns` and `other`, whose stores the test fills.
fn two_namespaces() -> Cache {
    let informers = ["ns", "other"].map(|namespace| {
        let target = Target::new(config_maps()).in_namespace(namespace);
        Informer::new(target, tokio::runtime::Handle::current(), |_| async {})
    });
    Cache::new("c", informers.into())
}

fn forbid(informer: &Informer) {
    informer.store().set_failure(Some("forbidden".into()));
    informer.store().mark_forbidden();
}

#[tokio::test(start_paused = true)]
async fn a_cache_goes_on_without_a_forbidden_namespace_but_not_without_all() {
    let strict = two_namespaces();
    let cache = strict.clone().surviving_forbidden_namespaces();
    let [kept, lost] = cache.informers() else {
        unreachable!()
    };
    forbid(lost);
    forbid(kept);
    assert!(!cache.is_synced() && cache.is_stale());
    assert!(cache.synced().now_or_never().is_none());

    kept.store().replace(Vec::new(), "1");
    assert!(cache.is_synced() && !cache.is_stale());
    assert!(cache.synced().now_or_never().is_some());
    assert!(
        !strict.is_synced(),
        "its readers cannot be told of a failure"
    );
    let reads = || [Some("ns"), Some("other"), None].map(|at| cache.check_readable(at).is_ok());
    assert_eq!(reads(), [true, false, false]);

    lost.store().set_failure(Some("no answer".into()));
    assert_eq!(reads(), [true, false, false]);
    lost.store().replace(Vec::new(), "1");
    assert_eq!(reads(), [true; 3]);
    forbid(lost);
    assert_eq!(reads(), [true, false, false]);
}

#[tokio::test(start_paused = true)]
async fn keys_are_synced_again_when_a_forbidden_namespace_becomes_readable() {
    let cache = two_namespaces().surviving_forbidden_namespaces();
    let rig = Rig::start(taking(0).watch(Watch::new(cache.clone()).trigger(Trigger::OwnKey)));
    settle().await;
    let [kept, lost] = cache.informers() else {
        unreachable!()
    };
    kept.store().replace(vec![Arc::new(object("a", 1))], "1");
    forbid(lost);
    assert_eq!(rig.synced().await, "a:initial");
    lost.store().replace(Vec::new(), "1");
    assert_eq!(rig.synced().await, "a:resync");
}

#[tokio::test(start_paused = true)]
async fn keys_are_synced_again_when_an_incomplete_namespace_becomes_whole() {
    let cache = two_namespaces();
    let rig = Rig::start(taking(0).watch(Watch::new(cache.clone()).trigger(Trigger::OwnKey)));
    settle().await;
    let [whole, partial] = cache.informers() else {
        unreachable!()
    };
    whole.store().replace(vec![Arc::new(object("a", 1))], "1");
    partial.store().replace(Vec::new(), "1");
    partial.store().replace_partly(Vec::new());
    let reads = [Some("ns"), Some("other"), None].map(|at| cache.check_complete(at).is_ok());
    assert_eq!(reads, [true, false, false]);
    assert_eq!(rig.synced().await, "a:initial");
    partial.store().replace(Vec::new(), "2");
    assert_eq!(rig.synced().await, "a:resync");
}
