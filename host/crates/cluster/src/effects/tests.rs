use davit_core::cache::Informer;

use super::*;
use crate::client::list::parse;

struct NothingBelow;

impl Imports for NothingBelow {
    fn call(&self, _: &Invocation, _: Call) -> Result<Reply, ApiError> {
        unreachable!()
    }

    fn call_async<'a>(&'a self, _: &'a Invocation, _: AsyncCall) -> PendingReply<'a> {
        unreachable!()
    }
}

#[tokio::test]
async fn an_incomplete_cache_serves_what_it_holds_and_never_says_absent() {
    let target = Target::new(ResourceType::cluster_scoped("v1", "Node", "nodes"));
    let json = br#"{"apiVersion":"v1","kind":"Node","metadata":{"name":"held"}}"#;
    let objects = vec![Arc::new(parse(&target, json).unwrap())];
    let runtime = tokio::runtime::Handle::current();
    let informer = Informer::new(target, runtime, |_| std::future::pending::<()>());
    let caches = vec![Cache::new("nodes", vec![informer.clone()])];
    let quota = Quota::new("a", Default::default(), &Default::default());
    let imports = ClusterImports::new(NothingBelow, None, caches, quota);
    let (held, other, all) = (
        Key::new("", "held"),
        Key::new("", "other"),
        Query::default(),
    );
    let get = |key| imports.get(None, "nodes", key, false);
    let list = || imports.list(None, "nodes", &all, false);

    informer.store().replace(Vec::new(), "1");
    informer.store().replace_partly(objects.clone());
    assert!(get(&held).await.unwrap().is_some());
    assert_eq!(get(&other).await.unwrap_err().reason, ApiError::UNAVAILABLE);
    assert_eq!(list().await.unwrap_err().reason, ApiError::UNAVAILABLE);

    informer.store().replace(objects, "2");
    assert!(get(&other).await.unwrap().is_none());
    assert_eq!(list().await.unwrap().len(), 1);
}
