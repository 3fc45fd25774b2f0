//! Which revision of each component answers its webhooks.
//!
//! A request keeps the revision that it began with, so a swap drops none.

use std::{collections::BTreeMap, sync::Arc};

use davit_core::guest::{declaration::WebhookType, grants::WebhookGrants};
use parking_lot::RwLock;
use tokio::sync::watch;

use super::set::{Versions, Webhooks};
use crate::{ComponentConfig, Options, config::component_name};

#[derive(Default)]
pub(crate) struct Routes {
    components: RwLock<BTreeMap<String, Arc<ComponentRoute>>>,
    /// By type, the registered paths that this replica lacks without an excuse.
    overdue: RwLock<[Vec<String>; 2]>,
    /// The tenants' namespaces, each with whether its Components have been listed.
    tenants: RwLock<BTreeMap<String, bool>>,
    changed: watch::Sender<()>,
}

/// Written by the component's configuration, its driver and the registrar.
pub(crate) struct ComponentRoute {
    state: watch::Sender<Arc<RouteState>>,
    pub(crate) registration: watch::Sender<Registration>,
    changed: watch::Sender<()>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct RouteState {
    pub(crate) settings: RouteSettings,
    pub(crate) revisions: Revisions,
    /// Answers the requests that only it has a webhook for, until the registrations have followed a swap.
    pub(super) replaced: Option<Webhooks>,
}

/// From the current configuration, which may be newer than that of any revision.
#[derive(Clone, PartialEq)]
pub(crate) struct RouteSettings {
    pub(crate) grants: WebhookGrants,
    pub(crate) applies_crds: bool,
    /// A tenant's component never affects the pod's readiness.
    pub(super) is_tenants: bool,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Revisions {
    pub(crate) serving: Option<Webhooks>,
    /// Whether the serving revision has passed probation, or needs none.
    pub(crate) is_good: bool,
    /// Revisions that are set up and need only their caches in order to serve, best first.
    pub(crate) next: Vec<Webhooks>,
    /// Revisions that are set up, but need a shadow run. A held one is left out.
    pub(crate) gated: Vec<Webhooks>,
    /// Whether a revision is on its way.
    pub(crate) is_loading: bool,
    /// The stored versions of the kinds that the component converts, as its rollout record has them.
    pub(crate) stored_versions: Versions,
}

/// What the registrar has found for one component.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Registration {
    /// Whether the API server knows all webhooks of the serving revision.
    pub(crate) is_complete: bool,
    pub(crate) problems: Vec<String>,
    /// `status.storedVersions` of the component's CRDs.
    pub(crate) stored_versions: Versions,
    /// How often this host has changed one of those CRDs.
    pub(crate) crd_changes: u64,
}

impl RouteSettings {
    pub(crate) fn of(config: &ComponentConfig, options: &Options) -> Self {
        Self {
            grants: config.webhook_grants(),
            applies_crds: config.applies_crds(options),
            is_tenants: config.tenancy.is_some(),
        }
    }
}

impl RouteState {
    /// `None` while no revision can answer.
    pub(super) fn has_webhook(&self, type_: WebhookType, name: &str) -> Option<bool> {
        let mut answering = [self.revisions.admitting()?]
            .into_iter()
            .chain(&self.replaced);
        Some(answering.any(|webhooks| webhooks.webhook(type_, name).is_some()))
    }
}

impl Revisions {
    /// Before anything serves, a revision answers as soon as it is set up. Its caches may need that.
    pub(crate) fn admitting(&self) -> Option<&Webhooks> {
        self.serving.as_ref().or(self.next.first())
    }

    /// The revisions that may convert, best first. A gated one does so only if there is no other,
    /// since it could not list its objects for its shadow run otherwise.
    pub(crate) fn converting(&self) -> impl Iterator<Item = &Webhooks> {
        let is_alone = self.admitting().is_none();
        self.serving
            .iter()
            .chain(&self.next)
            .chain(self.gated.iter().filter(move |_| is_alone))
    }

    pub(crate) fn converted_versions(&self) -> Versions {
        let mut all = Versions::new();
        for (crd, versions) in self
            .converting()
            .flat_map(|webhooks| webhooks.converted_versions())
        {
            all.entry(crd).or_default().extend(versions);
        }
        all
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Webhooks> {
        self.serving.iter().chain(&self.next).chain(&self.gated)
    }
}

impl Routes {
    /// The route of a component that is about to be loaded. It is not in use until it is added.
    pub(crate) fn new_route(&self, settings: RouteSettings) -> Arc<ComponentRoute> {
        let revisions = Revisions {
            is_loading: true,
            ..Revisions::default()
        };
        Arc::new(ComponentRoute {
            state: watch::Sender::new(Arc::new(RouteState {
                settings,
                revisions,
                replaced: None,
            })),
            registration: Default::default(),
            changed: self.changed.clone(),
        })
    }

    pub(crate) fn add(&self, name: &str, route: Arc<ComponentRoute>) {
        self.components.write().insert(name.into(), route);
    }

    pub(crate) fn remove(&self, name: &str) {
        self.components.write().remove(name);
        self.changed.send_replace(());
    }

    pub(crate) fn set_tenants(&self, listed: BTreeMap<String, bool>) {
        if std::mem::replace(&mut *self.tenants.write(), listed.clone()) != listed {
            self.changed.send_replace(());
        }
    }

    pub(crate) fn has_tenants(&self) -> bool {
        !self.tenants.read().is_empty()
    }

    /// How the names of components start that may exist although they have no route yet. What is
    /// registered for them must stay.
    pub(super) fn unlisted_prefixes(&self) -> Vec<String> {
        let tenants = self.tenants.read();
        let unlisted = tenants.iter().filter(|(_, is_listed)| !**is_listed);
        unlisted
            .map(|(namespace, _)| component_name(namespace, ""))
            .collect()
    }

    pub(super) fn get(&self, component: &str) -> Option<Arc<ComponentRoute>> {
        self.components.read().get(component).cloned()
    }

    pub(super) fn all(&self) -> BTreeMap<String, Arc<ComponentRoute>> {
        self.components.read().clone()
    }

    pub(super) fn set_overdue(&self, type_: WebhookType, paths: Vec<String>) {
        self.overdue.write()[type_ as usize] = paths;
    }

    pub(super) fn is_overdue(&self, path: &str) -> bool {
        self.overdue
            .read()
            .iter()
            .flatten()
            .any(|known| known == path)
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub(super) fn has_webhooks(&self) -> bool {
        let has_any = |route: &Arc<ComponentRoute>| {
            route
                .state()
                .revisions
                .all()
                .any(|webhooks| !webhooks.is_empty())
        };
        self.components.read().values().any(has_any)
    }

    /// A component that cannot answer requests, if no other has webhooks that can. Such a pod stays
    /// unready, so that a rolling update stalls before it has replaced the pods that can.
    pub(super) fn obstacle(&self) -> Option<String> {
        let states = Vec::from_iter(
            self.all()
                .into_iter()
                .map(|(name, route)| (name, route.state()))
                .filter(|(_, state)| !state.settings.is_tenants),
        );
        let answers = |revisions: &Revisions| {
            revisions
                .admitting()
                .is_some_and(|webhooks| !webhooks.is_empty())
                || !revisions.converted_versions().is_empty()
        };
        let stuck = states
            .iter()
            .find(|(_, state)| state.revisions.admitting().is_none());
        stuck
            .filter(|_| !states.iter().any(|(_, state)| answers(&state.revisions)))
            .map(|(name, _)| name.clone())
    }

    /// Waits until each component has a revision that is set up, or has failed.
    pub(super) async fn loaded(&self) {
        let is_pending = |route: &Arc<ComponentRoute>| {
            let state = route.state();
            let revisions = &state.revisions;
            !state.settings.is_tenants && revisions.is_loading && revisions.all().next().is_none()
        };
        let _ = self
            .subscribe()
            .wait_for(|()| !self.components.read().values().any(is_pending))
            .await;
    }
}

impl ComponentRoute {
    pub(crate) fn state(&self) -> Arc<RouteState> {
        self.state.borrow().clone()
    }

    /// The state, once `is_enough` accepts it or no revision is on its way.
    pub(super) async fn state_with(
        &self,
        is_enough: impl Fn(&Revisions) -> bool,
    ) -> Arc<RouteState> {
        let mut states = self.state.subscribe();
        let _ = states
            .wait_for(|state| is_enough(&state.revisions) || !state.revisions.is_loading)
            .await;
        self.state()
    }

    pub(crate) fn set_settings(&self, settings: RouteSettings) {
        self.change(|state| state.settings = settings);
    }

    pub(crate) fn set_revisions(&self, revisions: Revisions) {
        self.change(|state| {
            if let Some((old, new)) = state
                .revisions
                .serving
                .as_ref()
                .zip(revisions.serving.as_ref())
                && !old.admission.is_empty()
                && old.declarations().ne(new.declarations())
            {
                state.replaced.get_or_insert_with(|| old.clone());
            }
            state.revisions = revisions;
        });
    }

    /// `registered` is the state that the registrations agree with.
    pub(super) fn release_replaced(&self, registered: &RouteState) {
        self.change(|state| {
            drop(
                state
                    .replaced
                    .take_if(|_| state.revisions.serving == registered.revisions.serving),
            )
        });
    }

    fn change(&self, edit: impl FnOnce(&mut RouteState)) {
        let has_changed = self.state.send_if_modified(|state| {
            let mut new = RouteState::clone(state);
            edit(&mut new);
            *std::mem::replace(state, Arc::new(new)) != **state
        });
        if has_changed {
            self.changed.send_replace(());
        }
    }
}
