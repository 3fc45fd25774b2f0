use std::sync::atomic::AtomicBool;

use super::*;
use crate::watchdog::{Checker, CheckerFactory, WatchdogOptions, Watchdogs};

#[derive(Clone, Default)]
struct Switch(Arc<AtomicBool>);

#[async_trait::async_trait]
impl Checker for Switch {
    async fn check(&self) -> Result<bool, BoxError> {
        Ok(!self.0.load(SeqCst))
    }
}

#[async_trait::async_trait]
impl CheckerFactory for Switch {
    async fn checker(&self, _: &str, _: &str) -> Result<Option<Arc<dyn Checker>>, BoxError> {
        Ok(Some(Arc::new(self.clone())))
    }
}

#[tokio::test(start_paused = true)]
async fn work_that_a_watchdog_stopped_resumes_within_an_interval_of_its_recovery_even_without_retries()
 {
    let tripped = Switch::default();
    let watchdogs = Watchdogs::new(Arc::new(tripped.clone()), WatchdogOptions::default());
    let spec = spec(move |cx, _| {
        let watchdogs = watchdogs.clone();
        async move {
            let _guard = cx.guard(&watchdogs, "ns", "us", "work").await?;
            pass(40_000).await;
            DONE
        }
    });
    let rig = Rig::start(spec.max_retries(0).initial_key(key("a")));
    settle().await;
    tripped.0.store(true, SeqCst);
    assert_eq!(rig.until(100_000).await, "a@0 a@30005 a@60005 a@90005");
    tripped.0.store(false, SeqCst);
    assert_eq!(
        (rig.until(HOUR).await.as_str(), rig.results("success")),
        ("a@120005", 1.0)
    );
}
