//! Collects what the `log` macros write. Each thread has its own lines, so tests run in parallel.

use std::{cell::RefCell, collections::BTreeMap, sync::LazyLock};

use log::{
    Level, LevelFilter, Metadata, Record,
    kv::{self, VisitSource},
};

/// One line that the guest logged.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LogLine {
    /// The level.
    pub level: Level,
    /// The message.
    pub message: String,
    /// The key-values.
    pub fields: BTreeMap<String, String>,
}

thread_local! {
    static LINES: RefCell<Option<Vec<LogLine>>> = const { RefCell::new(None) };
}

/// False if the test installed another logger first.
pub(super) static IS_INSTALLED: LazyLock<bool> = LazyLock::new(|| {
    log::set_logger(&Logger)
        .map(|()| log::set_max_level(LevelFilter::Trace))
        .is_ok()
});

/// Runs `work`, and appends what it logs to `lines`.
pub(super) fn capture<T>(lines: &mut Vec<LogLine>, work: impl FnOnce() -> T) -> T {
    LazyLock::force(&IS_INSTALLED);
    let outer = LINES.replace(Some(vec![]));
    let result = work();
    lines.extend(LINES.replace(outer).unwrap_or_default());
    result
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        LINES
            .try_with(|lines| lines.borrow().is_some())
            .unwrap_or(false)
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let mut line = LogLine {
            level: record.level(),
            message: record.args().to_string(),
            fields: BTreeMap::new(),
        };
        let _ = record.key_values().visit(&mut Fields(&mut line.fields));
        // `cargo test` shows this if the test fails.
        eprintln!("{} {} {:?}", line.level, line.message, line.fields);
        LINES.with_borrow_mut(|lines| lines.get_or_insert_default().push(line));
    }

    fn flush(&self) {}
}

struct Fields<'a>(&'a mut BTreeMap<String, String>);

impl VisitSource<'_> for Fields<'_> {
    fn visit_pair(&mut self, key: kv::Key, value: kv::Value) -> Result<(), kv::Error> {
        self.0.insert(key.as_str().into(), value.to_string());
        Ok(())
    }
}
