//! `davit:controller/log`.

use davit_core::{
    guest::imports::{Call, LogLine, MAX_LINE_BYTES},
    text::truncate,
};
use tracing::level_filters::LevelFilter;

use crate::{
    bindings::wit::log::{Host, Level},
    instance::State,
};

impl Host for State {
    fn max_level(&mut self) -> wasmtime::Result<Option<Level>> {
        let max_level: LevelFilter = self.invocation.call(Call::MaxLogLevel)?;
        Ok(max_level.into_level().map(|level| match level {
            tracing::Level::ERROR => Level::Error,
            tracing::Level::WARN => Level::Warn,
            tracing::Level::INFO => Level::Info,
            tracing::Level::DEBUG => Level::Debug,
            tracing::Level::TRACE => Level::Trace,
        }))
    }

    fn write(&mut self, level: Level, message: String, fields: Vec<(String, String)>) {
        let level = match level {
            Level::Error => tracing::Level::ERROR,
            Level::Warn => tracing::Level::WARN,
            Level::Info => tracing::Level::INFO,
            Level::Debug => tracing::Level::DEBUG,
            Level::Trace => tracing::Level::TRACE,
        };
        self.lines.lock().log(LogLine {
            level,
            message,
            fields,
            stream: None,
        });
    }

    /// This makes no call: the message is part of the export's result, as the cause of its trap.
    fn panicking(&mut self, message: String) {
        self.panic_message = Some(truncate(&message, MAX_LINE_BYTES).into());
    }
}
