//! Judges the writes of the guest `stepper`.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::support::{Objects, Scenario, eventually};

/// One stored write.
#[derive(Clone, Debug)]
pub struct Write {
    pub host: String,
    pub key: String,
    pub is_done: bool,
    pub step: u64,
}

impl Write {
    /// `None` if `patch` is not the guest's.
    pub fn of(host: &str, key: &str, patch: &Value) -> Option<Self> {
        let annotations = &patch["metadata"]["annotations"];
        let step = annotations.get("done").or(annotations.get("begun"))?;
        Some(Self {
            host: host.into(),
            key: key.into(),
            is_done: annotations.get("done").is_some(),
            step: step.as_str()?.parse().ok()?,
        })
    }
}

/// `writes` are in the order in which they were stored. Returns how often a key changed its host.
///
/// A step may be begun again, after a sync that was cut short. It must be finished by the host that
/// began it last, and be the one after the last finished step.
pub fn check(writes: &[Write]) -> Result<usize, String> {
    let (mut latest, mut moves) = (HashMap::<&str, &Write>::new(), 0);
    for write in writes {
        let before = latest.insert(&write.key, write);
        let next = before.map_or(1, |before| before.step + u64::from(before.is_done));
        if write.is_done && before.is_none_or(|before| before.is_done || before.host != write.host)
        {
            return Err(format!("two syncs overlapped: {before:?}, then {write:?}"));
        }
        if write.step != next {
            return Err(format!(
                "a sync missed an earlier write: {before:?}, then {write:?}"
            ));
        }
        moves += usize::from(before.is_some_and(|before| before.host != write.host));
    }
    Ok(moves)
}

/// ConfigMaps named `key-0`, `key-1` and so on.
pub struct Steppers {
    objects: Objects,
    pub count: usize,
}

impl Steppers {
    pub async fn create(scenario: &Scenario, count: usize, ms: u64) -> Self {
        let objects = scenario.objects("v1", "configmaps");
        for number in 0..count {
            let metadata = json!({"name": format!("key-{number}"), "labels": {"stepper": ""}});
            objects
                .create(json!({"metadata": metadata, "data": {"ms": ms.to_string()}}))
                .await;
        }
        Self { objects, count }
    }

    pub async fn want(&self, number: usize, steps: u64) {
        self.objects
            .merge(
                &format!("key-{number}"),
                json!({"data": {"wanted": steps.to_string()}}),
            )
            .await;
    }

    pub async fn want_all(&self, steps: u64) {
        for number in 0..self.count {
            self.want(number, steps).await;
        }
    }

    pub async fn done(&self, number: usize) -> u64 {
        let object = self.objects.get(&format!("key-{number}")).await;
        object["metadata"]["annotations"]["done"]
            .as_str()
            .map_or(0, |done| done.parse().unwrap())
    }

    /// Waits until every key has finished two more steps, so that one was begun after the call.
    pub async fn progress(&self) {
        let mut before = Vec::new();
        for number in 0..self.count {
            before.push(self.done(number).await);
        }
        for (number, before) in before.into_iter().enumerate() {
            self.reaches(number, before + 2).await;
        }
    }

    pub async fn reaches(&self, number: usize, steps: u64) {
        eventually(&format!("key-{number} to reach step {steps}"), async || {
            self.done(number).await >= steps
        })
        .await;
    }
}

#[test]
fn overlapping_syncs_and_stale_reads_are_found() {
    let judge = |text: &str| {
        let write = |word: &str| Write {
            host: word[..1].into(),
            key: "k".into(),
            is_done: &word[1..2] == ")",
            step: word[2..].parse().unwrap(),
        };
        check(&Vec::from_iter(text.split(' ').map(write)))
    };
    assert_eq!(judge("a(1 a)1 a(2 b(2 b)2"), Ok(1));
    assert!(judge("a(1 b(1 a)1").unwrap_err().contains("overlapped"));
    assert!(judge("a(1 a)1 b(1").unwrap_err().contains("missed"));
}
