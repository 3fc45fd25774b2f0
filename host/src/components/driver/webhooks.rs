//! Tells the webhook server and the registrar which revisions there are, and hears back from them.

use super::Driver;
use crate::{
    components::rollout::{conversions::ConversionFacts, messages::Event},
    webhooks::routes::Revisions,
};

impl Driver {
    pub(super) fn publish_routes(&self, is_loading: bool) {
        let mut revisions = Revisions {
            serving: self
                .serving
                .as_ref()
                .map(|serving| serving.webhooks.clone()),
            is_good: self.rollout.is_good(),
            stored_versions: self.rollout.record().conversions.stored.clone(),
            is_loading,
            ..Revisions::default()
        };
        for (key, is_gated) in self.rollout.waiting_loads() {
            let built = self.loads.get(&key).and_then(|slot| slot.revision.as_ref());
            let list = if is_gated {
                &mut revisions.gated
            } else {
                &mut revisions.next
            };
            list.extend(built.map(|(revision, _)| revision.webhooks.clone()));
        }
        self.context.state.route.set_revisions(revisions);
    }

    pub(super) async fn registration_changed(&mut self) {
        let changes = self.context.state.route.registration.borrow().crd_changes;
        // The API server may have pruned fields that syncs wrote under the old schema.
        if std::mem::replace(&mut self.crd_changes, changes) != changes {
            self.resync();
        }
        self.record_conversions().await;
        self.publish();
    }

    pub(super) async fn record_conversions(&mut self) {
        let Some((serving, revision)) = self.serving.as_ref().zip(self.rollout.serving()) else {
            return;
        };
        let facts = ConversionFacts {
            revision: revision.clone(),
            converts: serving.webhooks.converted_versions(),
            stored: self
                .context
                .state
                .route
                .registration
                .borrow()
                .stored_versions
                .clone(),
        };
        if !facts.converts.is_empty() || self.rollout.record().conversions != Default::default() {
            let actions = self.rollout.handle(Event::Conversions(Box::new(facts)));
            self.perform(actions).await;
        }
    }
}
