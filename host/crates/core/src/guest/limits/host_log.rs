//! Limits the lines that the host writes about a component's keys and objects, and sums up the
//! lines that it leaves out.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::Exceeded;
use crate::{queue::TokenBucket, task, text::truncate};

/// Roughly the bytes of a line's time, message and spans.
const LINE_OVERHEAD: usize = 256;
const SUMMARY_DELAY: Duration = Duration::from_secs(10);
const MAX_EXAMPLE_BYTES: usize = 512;

/// This rate is separate from the guest's, so that a flood of output cannot hide a sync's error.
pub(super) struct HostLog {
    bytes: TokenBucket,
    burst: u32,
    left_out: Arc<LeftOut>,
    summary: Mutex<Option<task::Task>>,
}

struct LeftOut {
    component: String,
    limit: Exceeded,
    /// By message: the number of lines, and the details of the last.
    lines: Mutex<BTreeMap<&'static str, (u64, String)>>,
}

impl HostLog {
    /// `bytes` holds `burst` tokens.
    pub(super) fn new(component: &str, limit: Exceeded, bytes: TokenBucket, burst: u32) -> Self {
        Self {
            bytes,
            burst,
            left_out: Arc::new(LeftOut {
                component: component.into(),
                limit,
                lines: Mutex::default(),
            }),
            summary: Mutex::default(),
        }
    }

    pub(super) fn allows(&self, message: &'static str, details: &str) -> bool {
        let bytes = u32::try_from(details.len() + LINE_OVERHEAD).unwrap_or(u32::MAX);
        // A line that is longer than the burst would otherwise never be logged.
        if self.bytes.try_take_many(bytes.min(self.burst)) {
            return true;
        }
        let mut lines = self.left_out.lines.lock();
        if lines.is_empty()
            && let Ok(runtime) = Handle::try_current()
        {
            let left_out = self.left_out.clone();
            *self.summary.lock() = Some(task::spawn_on(&runtime, async move {
                tokio::time::sleep(SUMMARY_DELAY).await;
                left_out.log_summary();
            }));
        }
        let (count, last) = lines.entry(message).or_default();
        *count += 1;
        truncate(details, MAX_EXAMPLE_BYTES).clone_into(last);
        false
    }
}

impl LeftOut {
    fn log_summary(&self) {
        let lines = std::mem::take(&mut *self.lines.lock());
        for (line, (count, last)) in lines {
            tracing::warn!(
                component = self.component,
                line,
                count,
                last,
                cause = %self.limit,
                "similar lines were left out of the log"
            );
        }
    }
}

impl Drop for LeftOut {
    fn drop(&mut self) {
        self.log_summary();
    }
}
