//! The series of one running informer.

use std::sync::Arc;

use davit_core::{
    cache::{Store, Target},
    metrics::{Metrics, Refresh},
};
use prometheus::{Gauge, GaugeVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec};
use tokio::time::Instant;

/// Dropping this removes the informer's series.
pub(super) struct FeedMetrics {
    pub(super) lists: IntCounter,
    scraped: Arc<Scraped>,
    label: String,
    families: (IntCounterVec, IntGaugeVec, GaugeVec),
}

struct Scraped {
    store: Arc<Store>,
    started: Instant,
    objects: IntGauge,
    silence: Gauge,
}

impl FeedMetrics {
    pub(super) fn new(metrics: &Metrics, target: &Target, store: Arc<Store>) -> Self {
        const LABELS: &[&str] = &["informer"];
        let lists = metrics.counters(
            "davit_informer_lists_total",
            "Lists that an informer completed.",
            LABELS,
        );
        let objects = metrics.int_gauges(
            "davit_informer_objects",
            "Objects in an informer's cache.",
            LABELS,
        );
        let silence = metrics.gauges(
            "davit_informer_last_contact_seconds",
            "Time since an informer last heard from the API server, or else since it started.",
            LABELS,
        );
        let label = target.to_string();
        let scraped = Arc::new(Scraped {
            store,
            started: Instant::now(),
            objects: objects.with_label_values(&[&label]),
            silence: silence.with_label_values(&[&label]),
        });
        metrics.refresh_on_scrape(Arc::<Scraped>::downgrade(&scraped));
        Self {
            lists: lists.with_label_values(&[&label]),
            scraped,
            label,
            families: (lists, objects, silence),
        }
    }

    pub(super) fn note_contact(&self) {
        self.scraped.store.note_contact();
    }
}

impl Refresh for Scraped {
    fn refresh(&self) {
        self.objects.set(self.store.len() as i64);
        self.silence.set(
            self.store
                .last_contact()
                .unwrap_or(self.started)
                .elapsed()
                .as_secs_f64(),
        );
    }
}

impl Drop for FeedMetrics {
    fn drop(&mut self) {
        let (lists, objects, silence) = &self.families;
        let label = &[&self.label];
        let _ = (
            lists.remove_label_values(label),
            objects.remove_label_values(label),
            silence.remove_label_values(label),
        );
    }
}
