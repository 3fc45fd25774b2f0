//! `davit:controller/log`.

use davit_core::text::truncate;

use crate::{
    bindings::wit::log::{Host, Level},
    instance::State,
    output::MAX_LINE_BYTES,
};

const MAX_FIELDS: usize = 32;

fn to_tracing(level: Level) -> tracing::Level {
    match level {
        Level::Error => tracing::Level::ERROR,
        Level::Warn => tracing::Level::WARN,
        Level::Info => tracing::Level::INFO,
        Level::Debug => tracing::Level::DEBUG,
        Level::Trace => tracing::Level::TRACE,
    }
}

impl Host for State {
    fn max_level(&mut self) -> Option<Level> {
        let output = self.output.lock();
        [
            Level::Trace,
            Level::Debug,
            Level::Info,
            Level::Warn,
            Level::Error,
        ]
        .into_iter()
        .find(|level| output.keeps(to_tracing(*level)))
    }

    fn write(&mut self, level: Level, message: String, fields: Vec<(String, String)>) {
        // tracing's field names are fixed at compile time, so a guest's go into one, as a JSON object.
        let entries = fields
            .iter()
            .take(MAX_FIELDS)
            .map(|(name, value)| (truncate(name, 64).into(), truncate(value, 1024).into()));
        let fields =
            (!fields.is_empty()).then(|| serde_json::Value::Object(entries.collect()).to_string());
        self.output
            .lock()
            .log(to_tracing(level), &message, fields.as_deref(), None);
    }

    fn panicking(&mut self, message: String) {
        self.panic_message = Some(truncate(&message, MAX_LINE_BYTES).into());
    }
}
