//! Which versions every replica converts. Each replica says so in the ConfigMap of rollout records.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use davit_core::guest::imports::ApiError;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{components::store::config_map::RecordMap, webhooks::set::Versions};

const KEY_PREFIX: &str = "replica.";
const REPORT_INTERVAL: Duration = Duration::from_secs(10);
/// A replica whose report has not changed for this long is gone. No clocks are compared.
const LIFETIME: Duration = Duration::from_secs(35);

pub(super) struct Replicas {
    map: RecordMap,
    key: String,
    report: Report,
    reported_at: Option<Instant>,
    /// The other replicas' reports, and when this one first saw each.
    others: HashMap<String, (String, Instant)>,
}

#[derive(Default, Deserialize, Serialize)]
struct Report {
    identity: String,
    count: u64,
    converts: Versions,
}

impl Replicas {
    pub(super) fn new(map: RecordMap, identity: &str) -> Self {
        Self {
            map,
            key: format!("{KEY_PREFIX}{}", uuid::Uuid::new_v4()),
            report: Report {
                identity: identity.into(),
                ..Report::default()
            },
            reported_at: None,
            others: HashMap::new(),
        }
    }

    /// Reports `own`, and returns the part of it that all other replicas convert too.
    pub(super) async fn converted_everywhere(
        &mut self,
        mut own: Versions,
    ) -> Result<Versions, ApiError> {
        let is_current = self.report.converts == own
            && self
                .reported_at
                .is_some_and(|time| time.elapsed() < REPORT_INTERVAL);
        let content = match (is_current, own.is_empty()) {
            (true, true) => return Ok(own),
            (true, false) => self.map.read().await?.unwrap_or_default(),
            (false, _) => {
                (self.report.converts, self.reported_at) = (own.clone(), None);
                self.report.count += 1;
                let gone = self
                    .others
                    .iter()
                    .filter(|(_, (_, since))| since.elapsed() > 2 * LIFETIME);
                let mut changes: BTreeMap<_, _> =
                    gone.map(|(key, _)| (key.clone(), None)).collect();
                changes.insert(self.key.clone(), serde_json::to_string(&self.report).ok());
                let content = self.map.set(&changes).await?;
                self.reported_at = Some(Instant::now());
                content
            }
        };

        let mut earlier = std::mem::take(&mut self.others);
        for (key, json) in content
            .entries()
            .filter(|(key, _)| key.starts_with(KEY_PREFIX) && **key != self.key)
        {
            let unchanged = earlier.remove(key).filter(|(seen, _)| seen == json);
            let since = unchanged.map_or_else(Instant::now, |(_, since)| since);
            self.others.insert(key.clone(), (json.clone(), since));
            if since.elapsed() < LIFETIME {
                let theirs = serde_json::from_str::<Report>(json)
                    .unwrap_or_default()
                    .converts;
                for (crd, versions) in &mut own {
                    versions.retain(|version| {
                        theirs
                            .get(crd)
                            .is_some_and(|theirs| theirs.contains(version))
                    });
                }
            }
        }
        Ok(own)
    }

    /// If this fails, the report expires.
    pub(super) async fn leave(self) {
        let _ = self.map.set(&[(self.key, None)].into()).await;
    }
}
