//! The controllers of `/status`, which need not belong to a component.

use std::collections::BTreeMap;

use davit_core::controller::{Activity, ActivityReader, Controller, KeyQuery};
use parking_lot::Mutex;
use serde::Serialize;

/// The host's controllers by name, each with its component. It keeps none alive.
#[derive(Default)]
pub(crate) struct ControllerRegistry(Mutex<BTreeMap<String, (Option<String>, ActivityReader)>>);

#[derive(Serialize)]
pub(super) struct ControllerStatus {
    pub(super) component: Option<String>,
    #[serde(flatten)]
    pub(super) activity: Activity,
}

impl ControllerRegistry {
    pub(crate) fn add(&self, component: Option<&str>, controller: &Controller) {
        let mut controllers = self.0.lock();
        controllers.retain(|_, (_, reader)| !reader.is_dropped());
        controllers.insert(
            controller.name().into(),
            (component.map(Into::into), controller.activity_reader()),
        );
    }

    pub(super) fn statuses(&self, query: &KeyQuery) -> Vec<ControllerStatus> {
        let controllers: Vec<_> = self.0.lock().values().cloned().collect();
        let read = |(component, reader): (_, ActivityReader)| {
            Some(ControllerStatus {
                component,
                activity: reader.search(query)?,
            })
        };
        controllers.into_iter().filter_map(read).collect()
    }
}
