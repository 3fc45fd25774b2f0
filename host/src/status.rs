//! The controllers and informers of `/status`, which need not belong to a component.

use std::collections::BTreeMap;

use davit_cluster::Informers;
use davit_core::controller::{Activity, ActivityReader, Controller};
use parking_lot::Mutex;
use serde::Serialize;

/// The host's controllers by name, each with its component. It keeps none alive.
#[derive(Default)]
pub(crate) struct Roster(Mutex<BTreeMap<String, (Option<String>, ActivityReader)>>);

#[derive(Serialize)]
pub(crate) struct ControllerStatus {
    component: Option<String>,
    #[serde(flatten)]
    activity: Activity,
}

impl Roster {
    pub(crate) fn enter(&self, component: Option<&str>, controller: &Controller) {
        let mut controllers = self.0.lock();
        controllers.retain(|_, (_, reader)| !reader.is_dropped());
        controllers.insert(
            controller.name().into(),
            (component.map(Into::into), controller.activity_reader()),
        );
    }

    pub(crate) fn statuses(&self) -> Vec<ControllerStatus> {
        let controllers: Vec<_> = self.0.lock().values().cloned().collect();
        let read = |(component, reader): (_, ActivityReader)| {
            Some(ControllerStatus {
                component,
                activity: reader.read()?,
            })
        };
        controllers.into_iter().filter_map(read).collect()
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct InformerStatus {
    name: String,
    objects: usize,
    synced: bool,
    last_contact_seconds: Option<f64>,
    problem: Option<String>,
}

pub(crate) fn informers(informers: &Informers) -> Vec<InformerStatus> {
    let mut statuses = Vec::new();
    for informer in informers.running() {
        let (store, state) = (informer.store(), informer.store().state());
        statuses.push(InformerStatus {
            name: informer.target().to_string(),
            objects: store.len(),
            synced: state.synced,
            last_contact_seconds: store
                .last_contact()
                .map(|time| time.elapsed().as_millis() as f64 / 1000.0),
            problem: state.problem.map(|problem| problem.to_string()),
        });
    }
    statuses.sort_by(|a, b| a.name.cmp(&b.name));
    statuses
}

/// The time, as `/status` writes it.
pub(crate) fn now() -> String {
    format!("{:.3}", jiff::Timestamp::now())
}
