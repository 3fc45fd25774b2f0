//! A host's access to the ConfigMap of records. All its components share one read of it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use davit_core::{
    gate::{Gate, Permit},
    guest::imports::ApiError,
    task,
};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout_at},
};

use super::{
    StoreError,
    config_map::{RecordMap, RecordMapContent},
    format::{RecordOwner, apply_edits},
};
use crate::components::rollout::record::{Edit, Record};

/// Also the longest that a start or a new term waits for the record.
const TIMEOUT: Duration = Duration::from_secs(5);
/// A host without the RBAC rule asks again this often.
const FORBIDDEN_RETRY: Duration = Duration::from_secs(30);

pub(super) struct SharedRecords {
    pub(super) map: RecordMap,
    /// Held across each call, so that no answer is older than one that was given before it.
    latest: Mutex<Latest>,
    has_warned: AtomicBool,
}

#[derive(Default)]
struct Latest {
    /// When the read began, and what it found.
    read: Option<(Instant, Result<Arc<RecordMapContent>, StoreError>)>,
    write_forbidden_at: Option<Instant>,
}

impl SharedRecords {
    pub(super) fn new(map: RecordMap) -> Self {
        Self {
            map,
            latest: Mutex::default(),
            has_warned: AtomicBool::new(false),
        }
    }

    /// The ConfigMap, as it was at most `max_age` ago.
    pub(super) async fn read(
        &self,
        max_age: Duration,
    ) -> Result<Arc<RecordMapContent>, StoreError> {
        let (asked_at, deadline) = (Instant::now(), task::after(TIMEOUT));
        let mut latest = timeout_at(deadline, self.latest.lock()).await?;
        if let Some((read_at, result)) = &latest.read {
            let max_age = match result {
                Err(StoreError::Forbidden) if !max_age.is_zero() => FORBIDDEN_RETRY,
                _ => max_age,
            };
            if *read_at + max_age >= asked_at {
                return result.clone();
            }
        }
        let began = Instant::now();
        let result = async { Ok(timeout_at(deadline, self.map.read()).await??) }.await;
        let result = result.map(|content| Arc::new(content.unwrap_or_default()));
        self.warn_if_forbidden(&result);
        latest.read = Some((began, result.clone()));
        result
    }

    /// Like every write, a save starts only within a term. The exception is a verdict: a standby
    /// rolls back a revision whose webhooks fail, and does a shadow run if it has nothing to serve.
    pub(super) async fn save(
        &self,
        gate: &Gate,
        owner: &RecordOwner,
        edits: &[Edit],
        copy: &Record,
    ) -> Result<Record, StoreError> {
        let has_verdict = edits.iter().any(Edit::is_verdict);
        let term = gate
            .term()
            .or_else(|| Gate::always_open().term().filter(|_| has_verdict));
        let term = term.ok_or(StoreError::NotLeader)?;
        let mut latest = timeout_at(task::after(TIMEOUT), self.latest.lock()).await?;
        let is_recent = |time: Instant| time.elapsed() < FORBIDDEN_RETRY;
        if latest.write_forbidden_at.is_some_and(is_recent) {
            return Err(StoreError::Forbidden);
        }
        let (began, permit) = (Instant::now(), Permit::new(term, task::after(TIMEOUT)));
        let change = |stored| Ok::<_, StoreError>(apply_edits(stored, edits, copy)?);
        // The write may land even if this future is dropped, which would outdate the last read.
        let earlier_read = latest.read.take();
        let update = self.map.update(owner, Some(&permit), change);
        let result = timeout_at(permit.deadline(), update).await?;
        self.warn_if_forbidden(&result);
        if matches!(result, Err(StoreError::Forbidden)) {
            (latest.read, latest.write_forbidden_at) = (earlier_read, Some(began));
        }
        let (record, content) = result?;
        latest.read = Some((began, Ok(Arc::new(content))));
        Ok(record)
    }

    fn warn_if_forbidden<T>(&self, result: &Result<T, StoreError>) {
        if matches!(result, Err(StoreError::Forbidden))
            && !self.has_warned.swap(true, Ordering::Relaxed)
        {
            tracing::warn!(
                parent: None,
                "this host may not use {}, so other replicas do not learn of its rollbacks and holds, \
                 and `host approve` cannot reach it; \
                 apply what `host rbac` prints",
                self.map
            );
        }
    }
}

impl From<ApiError> for StoreError {
    fn from(error: ApiError) -> Self {
        // A quota or an admission policy answers 403 too, and RBAC would not help then.
        match error.code {
            403 if error.message.contains(" cannot ") => Self::Forbidden,
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

impl From<tokio::time::error::Elapsed> for StoreError {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::Unavailable(format!("the API server did not answer within {TIMEOUT:?}"))
    }
}
