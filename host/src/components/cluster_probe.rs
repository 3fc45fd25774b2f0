//! Asks whether the API server answers, for probations that have no sync to tell them.

use std::time::Duration;

use tokio::{sync::Mutex, time::Instant};

use crate::environment::Environment;

const TIMEOUT: Duration = Duration::from_secs(3);
/// All components share an answer for this long.
const MAX_AGE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct ClusterProbe(Mutex<Option<(Instant, bool)>>);

impl ClusterProbe {
    pub(super) async fn answers(&self, environment: &Environment) -> bool {
        let mut latest = self.0.lock().await;
        if let Some((_, answers)) = latest.filter(|(time, _)| time.elapsed() < MAX_AGE) {
            return answers;
        }
        let Ok(client) = environment.host_client("probation") else {
            return false;
        };
        let version = client.get::<serde::de::IgnoredAny>("/version");
        let answers = match tokio::time::timeout(TIMEOUT, version).await {
            Ok(Ok(_)) => true,
            // A cluster may keep its version to itself.
            Ok(Err(error)) => matches!(error.code, 403 | 404),
            Err(_) => false,
        };
        *latest = Some((Instant::now(), answers));
        answers
    }
}
