//! The paused clock, metrics and logs, as tests read them.

use std::{fmt::Write, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tracing::{Dispatch, Metadata, field::Field, span};

use crate::metrics::Metrics;

pub(crate) const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Moves the paused clock on, running everything that falls due before the end.
pub(crate) async fn pass(milliseconds: u64) {
    tokio::time::sleep(ms(milliseconds)).await;
}

/// Waits until every other task is idle, which is when a paused clock moves. It takes 1 ms.
pub(crate) async fn settle() {
    pass(1).await;
}

/// The sum of the series whose lines start with `prefix`.
pub(crate) fn metric(metrics: &Metrics, prefix: &str) -> f64 {
    let text = metrics.encode().unwrap();
    let lines = text.lines().filter(|line| line.starts_with(prefix));
    let values = lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
    values
        .reduce(|a, b| a + b)
        .unwrap_or_else(|| panic!("no {prefix} in:\n{text}"))
}

#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    pub(crate) fn dispatch(&self) -> Dispatch {
        // With a single dispatcher, tracing lets another test's thread decide that a line is off.
        static SECOND: std::sync::OnceLock<Dispatch> = std::sync::OnceLock::new();
        SECOND.get_or_init(|| Dispatch::new(Self::default()));
        Dispatch::new(self.clone())
    }

    pub(crate) fn count(&self, level: &str, text: &str) -> usize {
        self.0
            .lock()
            .iter()
            .filter(|line| line.starts_with(level) && line.contains(text))
            .count()
    }
}

impl tracing::Subscriber for Log {
    fn event(&self, event: &tracing::Event<'_>) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            write!(line, " {field}={value:?}").unwrap()
        });
        self.0.lock().push(line);
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
