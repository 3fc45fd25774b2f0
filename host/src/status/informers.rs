//! The informers of `/status`.

use davit_cluster::Informers;
use davit_core::{cache::Problem, memory::Budget};
use serde::Serialize;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct InformerStatus {
    pub(super) name: String,
    objects: usize,
    memory_bytes: u64,
    pub(super) synced: bool,
    last_contact_seconds: Option<f64>,
    pub(super) problem: Option<String>,
    #[serde(skip)]
    pub(super) is_not_served: bool,
}

pub(super) fn statuses(informers: &Informers, budget: &Budget) -> Vec<InformerStatus> {
    let sizes = budget.cache_sizes();
    let mut statuses = Vec::new();
    for informer in informers.running() {
        let (store, state) = (informer.store(), informer.store().state());
        let name = informer.target().to_string();
        statuses.push(InformerStatus {
            memory_bytes: sizes.get(&name).copied().unwrap_or(0),
            name,
            objects: store.len(),
            synced: state.synced,
            last_contact_seconds: store
                .last_contact()
                .map(|time| time.elapsed().as_millis() as f64 / 1000.0),
            is_not_served: state.problem == Some(Problem::NotServed),
            problem: state.problem.map(|problem| problem.to_string()),
        });
    }
    statuses.sort_by(|a, b| a.name.cmp(&b.name));
    statuses
}
