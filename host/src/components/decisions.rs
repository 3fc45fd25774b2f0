//! What the tenants' controller asks of the rollout records.

use std::{collections::HashSet, sync::Arc};

use davit_core::{BoxError, gate::Gate};

use super::{
    Services,
    rollout::{overrule, record::Edit},
};
use crate::{
    ComponentConfig,
    overrule::Decision,
    sources,
    status::{self, ComponentState},
};

/// What came of an annotation.
pub(crate) enum Outcome {
    /// It was carried out or refused, for good. The text says which.
    Done(String),
    /// It may apply later.
    Waits(String),
}

impl Services {
    /// Edits the component's record, as `host approve` and `host rollback` do. Both name `digest`.
    pub(crate) async fn decide(
        &self,
        config: &ComponentConfig,
        state: &Arc<ComponentState>,
        decision: &Decision,
        digest: &str,
    ) -> Outcome {
        let store = self.records.open(config, state);
        let Some(record) = store.read_now().await else {
            return Outcome::Waits("no rollout record can be read yet".into());
        };
        let edit = match decision {
            // A commit may name a revision together with the source that brings it.
            Decision::Approve(_) => overrule::approve(&record, digest).map_err(Outcome::Waits),
            Decision::RollBack => {
                overrule::roll_back_from(&record, digest, status::now()).map_err(Outcome::Done)
            }
        };
        // Stopping what serves for code that cannot be loaded would leave nothing.
        if let Ok((Some(Edit::RollBack { restored, .. }), _)) = &edit {
            let (digest, manifest) = (&restored.digest, record.manifests.get(&restored.digest));
            let found = sources::find(
                config,
                &self.environment,
                (digest, manifest.map(String::as_str)),
                store.kept_code(digest),
            );
            if let Err(why) = found.await {
                return Outcome::Done(format!(
                    "nothing was rolled back, since {digest} cannot be loaded: {why}"
                ));
            }
        }
        match edit {
            Ok((None, summary)) => Outcome::Done(summary),
            Ok((Some(edit), summary)) => match store
                .save_behind(&Gate::always_open(), vec![edit], record)
                .await
            {
                Some(_) => Outcome::Done(summary),
                None => Outcome::Waits("the rollout record cannot be stored".into()),
            },
            Err(outcome) => outcome,
        }
    }

    /// See [`RecordStores::sweep`](super::store::RecordStores::sweep).
    pub(crate) async fn sweep(
        &self,
        namespace: &str,
        existing: impl Future<Output = Result<HashSet<String>, BoxError>>,
    ) -> Result<(), BoxError> {
        self.records
            .sweep(namespace, self.environment.gate.term().is_some(), existing)
            .await
    }
}
