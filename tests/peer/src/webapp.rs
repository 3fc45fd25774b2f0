//! What the guest `webapp` does for a WebApp that has its children and its status. Where the guest
//! would adopt, repair or report, this fails.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::{
    api::{apps::v1::Deployment, core::v1::Service},
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, GroupVersionKind, Object, Patch, PatchParams},
    runtime::{
        Controller,
        controller::Action,
        reflector::{ObjectRef, Store},
    },
};
use serde::Deserialize;
use serde_json::json;

use crate::{Error, Flags, follow};

type WebApp = Object<Spec, Status>;

#[derive(Clone, Debug, Deserialize)]
struct Spec {
    image: String,
    replicas: i32,
    port: i32,
    env: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    observed_generation: i64,
    ready_replicas: i32,
    conditions: Vec<Condition>,
}

struct Context {
    kind: ApiResource,
    deployments: (Api<Deployment>, Store<Deployment>),
    services: (Api<Service>, Store<Service>),
}

pub(crate) async fn run(client: Client, flags: &Flags) -> anyhow::Result<()> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("davit.example", "v1", "WebApp"));
    let apps = Api::<WebApp>::namespaced_with(client.clone(), &flags.namespace, &kind);
    let (deployments, services) = (
        Api::namespaced(client.clone(), &flags.namespace),
        Api::namespaced(client, &flags.namespace),
    );
    let (apps, app_changes) = follow(apps, kind.clone(), "", flags.form);
    let (cached_deployments, deployment_changes) = follow(deployments.clone(), (), "", flags.form);
    let (cached_services, service_changes) = follow(services.clone(), (), "", flags.form);
    let controller = Controller::for_stream_with(app_changes, apps, kind.clone())
        .owns_stream(deployment_changes)
        .owns_stream(service_changes);
    let cx = Arc::new(Context {
        kind,
        deployments: (deployments, cached_deployments),
        services: (services, cached_services),
    });
    crate::run(controller, flags, |app| reconcile(app, cx.clone())).await
}

async fn reconcile(app: Arc<WebApp>, cx: Arc<Context>) -> Result<Action, Error> {
    let (name, namespace, spec) = (
        app.name_any(),
        app.namespace().unwrap_or_default(),
        &app.spec,
    );
    let deployment = cx
        .deployments
        .1
        .get(&ObjectRef::new(&name).within(&namespace));
    let service = cx.services.1.get(&ObjectRef::new(&name).within(&namespace));
    let (deployment, service) = deployment
        .zip(service)
        .ok_or(Error::Unexpected("a child is missing"))?;
    let owners = Vec::from_iter(app.controller_owner_ref(&cx.kind).map(|mut owner| {
        owner.block_owner_deletion = deployment.owner_references()[0].block_owner_deletion;
        owner
    }));
    let ports = service
        .spec
        .iter()
        .flat_map(|spec| spec.ports.iter().flatten());
    if deployment.owner_references() != owners
        || service.owner_references() != owners
        || ports.map(|port| port.port).ne([spec.port])
    {
        return Err(Error::Unexpected("a child needs repair"));
    }

    let labels = json!({"davit.example/webapp": name});
    let metadata =
        json!({"name": name, "namespace": namespace, "labels": labels, "ownerReferences": owners});
    let env = Vec::from_iter(
        spec.env
            .iter()
            .map(|(name, value)| json!({"name": name, "value": value})),
    );
    let container = json!({"name": "app", "image": spec.image, "ports": [{"containerPort": spec.port}], "env": env});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
    let deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": {"replicas": spec.replicas, "selector": {"matchLabels": labels}, "template": template}});
    let port = json!({"name": "http", "port": spec.port, "targetPort": spec.port});
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"selector": labels, "ports": [port]}});
    let force = PatchParams::apply("webapp").force();
    let deployment = cx
        .deployments
        .0
        .patch(&name, &force, &Patch::Apply(deployment))
        .await?;
    cx.services
        .0
        .patch(&name, &force, &Patch::Apply(service))
        .await?;

    let ready = deployment
        .status
        .and_then(|status| status.ready_replicas)
        .unwrap_or(0);
    let message = format!("{ready} of {} replicas are ready", spec.replicas);
    let is_current = app.status.as_ref().is_some_and(|status| {
        (Some(status.observed_generation), status.ready_replicas)
            == (app.metadata.generation, ready)
            && status
                .conditions
                .iter()
                .any(|condition| condition.type_ == "Ready" && condition.message == message)
    });
    is_current
        .then(Action::await_change)
        .ok_or(Error::Unexpected("the status is outdated"))
}
