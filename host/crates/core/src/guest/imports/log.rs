//! Puts a guest's lines into the host's log. Their size and rate are bounded, and their control
//! characters are escaped, so that a guest cannot forge a line.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde::{Deserialize, Serialize};
use tracing::{Level, level_filters::LevelFilter};

use super::encoding;
use crate::{
    guest::limits::{LOG_LINE_OVERHEAD, Limit, Quota},
    text::{printable, truncate},
};

/// A longer line is cut.
pub const MAX_LINE_BYTES: usize = 8 << 10;
const MAX_FIELDS: usize = 32;

/// The tracing target of a guest that has a log level of its own. A subscriber should keep every
/// line with this target. Other guests log under `guest`.
pub const OWN_LEVEL_TARGET: &str = "guest::own_level";

/// One line from the `log` import, stdout or stderr.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct LogLine {
    #[serde(with = "encoding::text")]
    pub level: Level,
    pub message: String,
    pub fields: Vec<(String, String)>,
    /// `None` for a line from the `log` import.
    pub stream: Option<StdStream>,
}

/// One of WASI's output streams.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs)]
pub enum StdStream {
    Stdout,
    Stderr,
}

/// What became of a line.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum LogStatus {
    /// The line was logged, or left out because of its level.
    Accepted,
    /// The line was dropped because of [`Limit::LogRate`].
    RateLimited,
    /// The invocation has reached [`Limit::LogPerCall`], so all its later lines are dropped.
    Exhausted,
}

/// Runs a tracing macro with a target and a level that are known only at run time. The macros
/// accept only constants.
macro_rules! at_level {
    ($own_level:expr, $level:expr, $action:ident!($($arguments:tt)*)) => {
        match $own_level {
            Some(_) => at_level!(@target OWN_LEVEL_TARGET, $level, $action!($($arguments)*)),
            None => at_level!(@target "guest", $level, $action!($($arguments)*)),
        }
    };
    (@target $target:expr, $level:expr, $action:ident!($($arguments:tt)*)) => {
        match $level {
            Level::ERROR => tracing::$action!(target: $target, Level::ERROR $($arguments)*),
            Level::WARN => tracing::$action!(target: $target, Level::WARN $($arguments)*),
            Level::INFO => tracing::$action!(target: $target, Level::INFO $($arguments)*),
            Level::DEBUG => tracing::$action!(target: $target, Level::DEBUG $($arguments)*),
            Level::TRACE => tracing::$action!(target: $target, Level::TRACE $($arguments)*),
        }
    };
}

pub(super) struct GuestLog<'a> {
    pub(super) own_level: Option<LevelFilter>,
    pub(super) quota: &'a Quota,
}

impl GuestLog<'_> {
    pub(super) fn max_level(&self) -> LevelFilter {
        let most_detailed_first = [
            Level::TRACE,
            Level::DEBUG,
            Level::INFO,
            Level::WARN,
            Level::ERROR,
        ];
        let mut levels = most_detailed_first.into_iter();
        levels.find(|level| self.keeps(*level)).into()
    }

    fn keeps(&self, level: Level) -> bool {
        self.own_level.is_none_or(|own| level <= own)
            && at_level!(self.own_level, level, enabled!())
    }

    /// `logged_bytes` counts what the invocation has logged so far.
    pub(super) fn write(&self, line: &LogLine, logged_bytes: &AtomicUsize) -> LogStatus {
        let limit = self.quota.limits().count(Limit::LogPerCall);
        if logged_bytes.load(Relaxed) > limit {
            return LogStatus::Exhausted;
        }
        if !self.keeps(line.level) {
            return LogStatus::Accepted;
        }
        let message = printable(truncate(&line.message, MAX_LINE_BYTES));
        let fields = fields_as_json(&line.fields);
        let fields = fields
            .as_deref()
            .map(|json| printable(truncate(json, MAX_LINE_BYTES)));
        let bytes = message.len() + fields.as_deref().map_or(0, str::len);
        logged_bytes.fetch_add(bytes + LOG_LINE_OVERHEAD, Relaxed);
        let is_within_rate = self.quota.allows_log_line(bytes);
        if is_within_rate {
            let fields = fields.as_deref().map(tracing::field::display);
            let stream = line.stream.map(|stream| match stream {
                StdStream::Stdout => "stdout",
                StdStream::Stderr => "stderr",
            });
            at_level!(
                self.own_level,
                line.level,
                event!(, fields, stream, "{message}")
            );
        }
        if logged_bytes.load(Relaxed) > limit {
            self.quota.report(
                Limit::LogPerCall,
                "the guest's output is cut for the rest of this call",
            );
            LogStatus::Exhausted
        } else if is_within_rate {
            LogStatus::Accepted
        } else {
            LogStatus::RateLimited
        }
    }
}

/// tracing's field names are fixed at compile time, so a guest's fields share one JSON object.
fn fields_as_json(fields: &[(String, String)]) -> Option<String> {
    let entries = fields
        .iter()
        .take(MAX_FIELDS)
        .map(|(name, value)| (truncate(name, 64).into(), truncate(value, 1024).into()));
    (!fields.is_empty()).then(|| serde_json::Value::Object(entries.collect()).to_string())
}
