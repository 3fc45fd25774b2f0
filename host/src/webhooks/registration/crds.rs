//! Keeps each component's CRDs and their conversion settings current.

use std::collections::{BTreeSet, HashMap};

use davit_cluster::{Client, resource_path};
use davit_core::{BoxError, ResourceType, guest::imports::ApiError};
use http::{Request, header::ACCEPT};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    CALL_TIMEOUT, Pass,
    crd_plan::{self, Carried, Stage},
    object::Object,
};
use crate::environment::METADATA_LIST;
use crate::webhooks::{
    certificates::Trust, options::Address, own_objects::HostId, path::WebhookPath,
    routes::RouteState, set::Versions,
};

/// Holds `NAMESPACE/ID/COMPONENT`, so that two components never fight over one CRD.
pub(super) const MANAGED_BY: &str = "davit.example/managed-by";
pub(super) const CLIENT_CONFIG: &str = "/spec/conversion/webhook/clientConfig";

pub(crate) fn resource() -> ResourceType {
    ResourceType::cluster_scoped(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        "customresourcedefinitions",
    )
}

pub(crate) fn crd_object(client: &Client, name: &str) -> Object {
    Object::new(client.clone(), resource(), "", name)
}

/// The CRDs that this host manages, each with its component.
pub(super) async fn managed_crds(
    client: &Client,
    host: &HostId,
) -> Result<Vec<(String, String)>, BoxError> {
    let request =
        Request::get(resource_path(&resource(), "", "", "")).header(ACCEPT, METADATA_LIST);
    let list = timeout(
        CALL_TIMEOUT,
        client.send(request.body(Default::default())?, None),
    )
    .await??;
    let list: Value = serde_json::from_slice(&list)?;
    let managed = |crd: &Value| {
        Some((
            crd["metadata"]["name"].as_str()?.into(),
            manager_of(crd, host)?.into(),
        ))
    };
    Ok(list["items"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(managed)
        .collect())
}

/// The component of this host that manages `crd`.
fn manager_of<'a>(crd: &'a Value, host: &HostId) -> Option<&'a str> {
    crd["metadata"]["annotations"][MANAGED_BY]
        .as_str()?
        .strip_prefix(&host.owner_prefix())
}

/// Whether the API server asks this component to convert the objects of `crd`.
pub(crate) fn is_converted_by(crd: &Value, host: &HostId, component: &str) -> bool {
    manager_of(crd, host) == Some(component) && crd.pointer(CLIENT_CONFIG).is_some()
}

/// What the registrar remembers of CRDs from one pass to the next.
#[derive(Default)]
pub(super) struct CrdMemory {
    /// The CRDs whose conversion points at this host, each with its component.
    pub(super) converted: HashMap<String, String>,
    /// A digest of the last object that was sent. The API server fills in defaults, so what it
    /// stores never equals that.
    sent: HashMap<String, String>,
    has_listed: bool,
    /// With sharding, a digest of the versions of each CRD as last seen.
    schemas: HashMap<String, String>,
}

pub(super) struct CrdContext<'a> {
    pub(super) client: &'a Client,
    /// Set if this host registers webhooks.
    pub(super) server: Option<(&'a Address, &'a Trust)>,
    /// The versions that every replica converts.
    pub(super) converted_everywhere: &'a Versions,
    pub(super) memory: &'a mut CrdMemory,
}

/// The names of the CRDs that the host may have to change for this component.
pub(super) fn crds_of(state: &RouteState, registers: bool) -> BTreeSet<String> {
    let revisions = &state.revisions;
    let carried = revisions
        .all()
        .flat_map(|webhooks| &webhooks.crds)
        .filter(|_| state.settings.applies_crds);
    let converted = revisions
        .converted_versions()
        .into_keys()
        .chain(revisions.stored_versions.keys().cloned());
    carried
        .map(|crd| crd.name().into())
        .chain(converted.filter(|_| registers))
        .collect()
}

impl Pass<'_> {
    pub(super) async fn update_crds(&mut self, cx: &mut CrdContext<'_>) {
        // A component may have been removed while no host ran.
        if self.leads && cx.server.is_some() && !cx.memory.has_listed {
            match managed_crds(cx.client, self.host).await {
                Ok(managed) => {
                    cx.memory.has_listed = true;
                    cx.memory.converted.extend(
                        managed
                            .into_iter()
                            .filter(|(_, component)| !self.states.contains_key(component)),
                    );
                }
                Err(error) => drop(self.problems.insert(format!(
                    "cannot list the CRDs of removed components: {error}"
                ))),
            }
        }
        let of_components = self.states.iter().flat_map(|(component, state)| {
            crds_of(state, cx.server.is_some())
                .into_iter()
                .map(|name| (name, component.clone()))
        });
        let all: BTreeSet<_> = of_components.chain(cx.memory.converted.clone()).collect();
        for (name, component) in &all {
            if self.is_unlisted(component) {
                continue;
            }
            self.is_in_use = true;
            let object = crd_object(cx.client, name);
            let pointed_here = cx.memory.converted.get(name) == Some(component);
            let Err(error) = self.update_crd(cx, &object, name, component).await else {
                continue;
            };
            if pointed_here {
                cx.memory.converted.insert(name.clone(), component.clone());
            }
            match error.downcast_ref::<ApiError>() {
                Some(error) => {
                    self.has_reached_all &= !(cx.memory.converted.contains_key(name)
                        && self.states.contains_key(component));
                    self.note_error([component.as_str()], &object, error);
                }
                None => self.fail(component, format!("{object}: {error}")),
            }
        }
        cx.memory
            .sent
            .retain(|sent, _| all.iter().any(|(name, _)| name == sent));
        cx.memory
            .schemas
            .retain(|known, _| all.iter().any(|(name, _)| name == known));
    }

    async fn update_crd(
        &mut self,
        cx: &mut CrdContext<'_>,
        object: &Object,
        name: &str,
        component: &str,
    ) -> Result<(), BoxError> {
        let (state, live) = (self.states.get(component), object.get().await?);
        let stored = live
            .as_ref()
            .map(crd_plan::stored_versions)
            .unwrap_or_default();
        self.report(component)
            .stored_versions
            .insert(name.into(), stored.clone());
        // The replica that changes a CRD is not the only one that syncs its objects.
        if let Some(live) = live.as_ref().filter(|_| self.is_sharded) {
            let schema = davit_wasm::digest(live["spec"]["versions"].to_string().as_bytes());
            if cx
                .memory
                .schemas
                .insert(name.into(), schema.clone())
                .is_some_and(|earlier| earlier != schema)
            {
                self.changed_schemas.insert(component.into());
            }
        }
        cx.memory.converted.remove(name);
        let owner = format!("{}{component}", self.host.owner_prefix());
        let is_ours = live
            .as_ref()
            .is_some_and(|live| live["metadata"]["annotations"][MANAGED_BY] == owner);
        let converted = state
            .and_then(|state| state.revisions.converted_versions().remove(name))
            .filter(|_| cx.server.is_some());
        let carried = state
            .map(|state| self.carried(state, name, cx))
            .unwrap_or_default();
        // A replica that cannot sync yet does not campaign, and its caches may wait for this CRD.
        let decides = self.leads || state.is_some_and(|state| state.revisions.serving.is_none());

        let mut crd = match (&live, carried.first()) {
            (Some(live), _) => live.clone(),
            (None, Some(carried)) if decides => json!({"spec": carried.first_spec()}),
            (None, None) if converted.is_some() => {
                return Err(
                    "it does not exist; apply the output of `host crds`, or pass --apply-crds"
                        .into(),
                );
            }
            (None, _) => return Ok(()),
        };
        let old_config = crd.pointer(CLIENT_CONFIG).cloned().filter(|_| is_ours);
        let revisions = state.map(|state| &state.revisions);
        // A revision that still needs its shadow run adds no conversion to an existing CRD.
        let may_add_conversion =
            live.is_none() || revisions.is_some_and(|revisions| revisions.admitting().is_some());
        let converted = converted.filter(|_| old_config.is_some() || may_add_conversion);
        if let Some((live, gated)) = live
            .as_ref()
            .zip(revisions.and_then(|revisions| revisions.gated.first()))
            && let Some(version) = gated
                .watched
                .get(name)
                .into_iter()
                .flatten()
                .find(|version| !crd_plan::serves(&live["spec"], version))
        {
            self.fail(component, format!("the candidate watches {version} of {name}, which is served only after its shadow run; first ship a revision that adds {version} without watching it"));
        }
        let has_say = converted.is_some()
            || carried
                .iter()
                .any(|carried| live.is_none() || carried.stage > Stage::Gated);
        if decides && has_say {
            self.check_owner(&crd, &owner)?;
            crd["metadata"]["annotations"][MANAGED_BY] = owner.into();
            carried
                .iter()
                .for_each(|carried| carried.apply_to(&mut crd["spec"]));
        }

        let is_known = state.is_none_or(|state| state.revisions.serving.is_some());
        match (cx.server, &converted) {
            (Some((address, _)), Some(converted)) if decides => {
                let path = WebhookPath {
                    type_: None,
                    component,
                    name,
                };
                crd["spec"]["conversion"] =
                    crd_plan::webhook_conversion(address.client_config(&path.to_string()));
                if self.leads && is_known && !carried.is_empty() {
                    crd_plan::unserve_all_but(&mut crd["spec"], converted, &stored);
                }
            }
            // The component is gone, or has been rolled back to code without the conversion.
            (Some(_), None) if self.leads && is_known && old_config.is_some() => {
                crd_plan::end_conversion(&mut crd)?
            }
            _ => {}
        }
        let points_here = old_config.is_some() || (decides && converted.is_some());
        if let (Some((_, trust)), Some(config), true) =
            (cx.server, crd.pointer_mut(CLIENT_CONFIG), points_here)
        {
            config["caBundle"] =
                trust.bundle(old_config.as_ref().unwrap_or(&Value::Null), self.leads);
            cx.memory.converted.insert(name.into(), component.into());
            self.client_configs.extend(old_config.clone());
        } else if state.is_none() && is_ours && self.leads {
            crd["metadata"]["annotations"][MANAGED_BY] = Value::Null;
        }

        if converted.is_some() && old_config.is_none() {
            self.incomplete.insert(component.into());
        }
        if let Some(carried) = carried
            .iter()
            .rfind(|carried| carried.stage > Stage::Gated)
            .filter(|_| decides)
        {
            let awaited = carried.awaited(&crd["spec"]).join(", ");
            if !awaited.is_empty() {
                self.fail(
                    component,
                    format!("{object} will serve {awaited} once every replica converts that"),
                );
            }
        }
        Ok(self
            .store(cx.memory, object, (name, component), live, crd)
            .await?)
    }

    /// The CRD `name` as each revision carries it, if this host applies the component's CRDs.
    fn carried<'a>(
        &self,
        state: &'a RouteState,
        name: &str,
        cx: &CrdContext<'_>,
    ) -> Vec<Carried<'a>> {
        let revisions = &state.revisions;
        let stage = if revisions.is_good {
            Stage::Good
        } else {
            Stage::Serving
        };
        let staged = (revisions.serving.iter().map(|webhooks| (webhooks, stage)))
            .chain(
                revisions
                    .next
                    .iter()
                    .map(|webhooks| (webhooks, Stage::Next)),
            )
            .chain(
                revisions
                    .gated
                    .iter()
                    .map(|webhooks| (webhooks, Stage::Gated)),
            );
        let everywhere = cx
            .converted_everywhere
            .get(name)
            .filter(|_| cx.server.is_some());
        let carried = staged.filter_map(|(webhooks, stage)| {
            Some(Carried {
                crd: webhooks.crds.iter().find(|crd| crd.name() == name)?,
                converted: (webhooks.converted_versions().contains_key(name))
                    .then(|| everywhere.cloned().unwrap_or_default()),
                stage,
            })
        });
        carried.filter(|_| state.settings.applies_crds).collect()
    }

    /// A component may take over from one that this host no longer has, as after a rename.
    fn check_owner(&self, crd: &Value, owner: &str) -> Result<(), String> {
        let other = crd["metadata"]["annotations"][MANAGED_BY]
            .as_str()
            .filter(|other| !other.is_empty() && *other != owner);
        let is_gone = manager_of(crd, self.host)
            .is_some_and(|component| !self.states.contains_key(component));
        match other.filter(|_| !is_gone) {
            Some(other) => Err(format!(
                "it is managed by {}; to take it over, remove its annotation {MANAGED_BY}",
                davit_core::text::quoted(other)
            )),
            None => Ok(()),
        }
    }

    async fn store(
        &mut self,
        memory: &mut CrdMemory,
        object: &Object,
        (name, component): (&str, &str),
        live: Option<Value>,
        mut crd: Value,
    ) -> Result<(), ApiError> {
        if let Some(Value::Object(annotations)) = crd.pointer_mut("/metadata/annotations") {
            annotations.retain(|_, value| !value.is_null());
        }
        // The digest covers the resource version, so any change in the cluster makes it differ.
        let digest = davit_wasm::digest(crd.to_string().as_bytes());
        let after = match &live {
            None => object.create(crd).await?,
            Some(live) if *live == crd || memory.sent.get(name) == Some(&digest) => return Ok(()),
            Some(_) => object.replace(&crd).await?,
        };
        memory.sent.insert(name.into(), digest);
        self.report(component)
            .stored_versions
            .insert(name.into(), crd_plan::stored_versions(&after));
        if live
            .as_ref()
            .is_none_or(|live| live["spec"] != after["spec"])
        {
            tracing::info!(component, "updated {object}");
            self.has_written = true;
        }
        if live.is_some_and(|live| live["spec"]["versions"] != after["spec"]["versions"]) {
            self.changed_schemas.insert(component.into());
        }
        Ok(())
    }
}
