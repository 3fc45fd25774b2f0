//! The informers of `/status`.

use davit_cluster::Informers;
use serde::Serialize;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct InformerStatus {
    name: String,
    objects: usize,
    synced: bool,
    last_contact_seconds: Option<f64>,
    problem: Option<String>,
}

pub(super) fn statuses(informers: &Informers) -> Vec<InformerStatus> {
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
