//! The traits of `davit_host`, each implemented with only the methods that 0.1.0 required, and
//! the generic implementations that come with them.

use std::{sync::Arc, time::Duration};

use davit_host::{
    InvalidInput,
    async_trait::async_trait,
    core::{
        BoxError, Key,
        cache::{Change, Handler, Indexer, Object},
        controller::{Action, Filter, SyncContext, SyncError, Syncer},
        event::{Event, Recorder},
        queue::RateLimiter,
        supervisor::{RunContext, Runnable},
        watchdog::{Checker, CheckerFactory},
    },
};

use crate::implements;

struct Custom;

#[async_trait]
impl Indexer for Custom {
    async fn values(&self, _: &Arc<Object>) -> Result<Vec<String>, BoxError> {
        Ok(vec![])
    }
}

impl Handler for Custom {
    fn changed(&self, _: &Change, _: bool) {}
}

struct OverridingHandler;

impl Handler for OverridingHandler {
    fn changed(&self, _: &Change, _: bool) {}

    fn emptied(&self) {}
}

#[async_trait]
impl Filter for Custom {
    async fn keys(&self, _: &Change) -> Result<Vec<Key>, BoxError> {
        Ok(vec![])
    }
}

#[async_trait]
impl Syncer for Custom {
    async fn sync(&self, _: SyncContext) -> Result<Action, SyncError> {
        Ok(Action::Done)
    }
}

impl Recorder for Custom {
    fn record(&self, _: Event) {}
}

impl RateLimiter for Custom {
    fn delay(&self, _: &Key, _: u32) -> Duration {
        Duration::ZERO
    }
}

#[async_trait]
impl Runnable for Custom {
    async fn run(self: Box<Self>, _: RunContext) -> Result<(), BoxError> {
        Ok(())
    }
}

#[async_trait]
impl Checker for Custom {
    async fn check(&self) -> Result<bool, BoxError> {
        Ok(true)
    }
}

#[async_trait]
impl CheckerFactory for Custom {
    async fn checker(&self, _: &str, _: &str) -> Result<Option<Arc<dyn Checker>>, BoxError> {
        Ok(None)
    }
}

fn trait_objects() {
    implements!(Arc<dyn Indexer>: Send, Sync);
    implements!(Arc<dyn Handler>: Send, Sync);
    implements!(Arc<dyn Filter>: Send, Sync);
    implements!(Arc<dyn Syncer>: Send, Sync);
    implements!(Arc<dyn Recorder>: Send, Sync);
    implements!(Arc<dyn RateLimiter>: Send, Sync);
    implements!(Box<dyn Runnable>: Send);
    implements!(Arc<dyn Checker>: Send, Sync);
    implements!(Arc<dyn CheckerFactory>: Send, Sync);
}

fn closure_as_indexer(
    closure: impl Fn(&Object) -> Result<Vec<String>, BoxError> + Send + Sync,
) -> impl Indexer {
    closure
}

fn closure_as_syncer<R>(closure: impl Fn(SyncContext) -> R + Send + Sync) -> impl Syncer
where
    R: Future<Output = Result<Action, SyncError>> + Send,
{
    closure
}

fn closure_as_runnable<R>(closure: impl FnOnce(RunContext) -> R + Send + 'static) -> impl Runnable
where
    R: Future<Output = Result<(), BoxError>> + Send,
{
    closure
}

fn any_error_as_sync_error(error: impl Into<BoxError>) -> SyncError {
    SyncError::from(error)
}

fn invalid_input_as_text(error: InvalidInput) -> String {
    String::from(error)
}
