//! Sends the `log` macros and panics to the host.

use log::{
    Level, LevelFilter, Log, Metadata, Record,
    kv::{self, VisitSource},
};

use crate::bindings::davit::controller::log as host;

pub(super) fn install() {
    std::panic::set_hook(Box::new(|panic| {
        let message = panic.payload_as_str().unwrap_or("no message");
        host::panicking(&match panic.location() {
            Some(location) => format!("panicked at {location}: {message}"),
            None => format!("panicked: {message}"),
        });
    }));
    // This fails only if the guest has installed its own logger, which is then kept.
    let _ = log::set_logger(&Logger);
    refresh_level();
}

/// The operator can change the level while an instance lives.
pub(super) fn refresh_level() {
    log::set_max_level(match host::max_level() {
        None => LevelFilter::Off,
        Some(host::Level::Error) => LevelFilter::Error,
        Some(host::Level::Warn) => LevelFilter::Warn,
        Some(host::Level::Info) => LevelFilter::Info,
        Some(host::Level::Debug) => LevelFilter::Debug,
        Some(host::Level::Trace) => LevelFilter::Trace,
    });
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record) {
        let level = match record.level() {
            Level::Error => host::Level::Error,
            Level::Warn => host::Level::Warn,
            Level::Info => host::Level::Info,
            Level::Debug => host::Level::Debug,
            Level::Trace => host::Level::Trace,
        };
        let mut fields = Fields(vec![]);
        let _ = record.key_values().visit(&mut fields);
        host::write(level, &record.args().to_string(), &fields.0);
    }

    fn flush(&self) {}
}

struct Fields(Vec<(String, String)>);

impl VisitSource<'_> for Fields {
    fn visit_pair(&mut self, key: kv::Key, value: kv::Value) -> Result<(), kv::Error> {
        self.0.push((key.as_str().into(), value.to_string()));
        Ok(())
    }
}
