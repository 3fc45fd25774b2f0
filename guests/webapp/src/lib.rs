//! Runs a Deployment and a Service for each WebApp, and reports on them in its status.

mod admission;
mod children;
mod resource;
#[cfg(test)]
mod tests;
mod v2;

use std::time::Duration;

use davit_guest::{prelude::*, serde_json::Value, webhook::*};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Service, ServicePort},
};

use self::resource::WebApp;

const MANAGER: &str = "webapp";

davit_guest::export!(setup);

fn setup(cx: &Setup) -> Result<Component> {
    // `owns` covers only a WebApp's children. `reads` also queues the WebApp when another object
    // that held a child's name is deleted.
    let controller = Controller::for_each("webapps", Watch::all().only_generation_changes(), sync)
        .writes_status::<WebApp>()
        .owns::<Deployment>()
        .reads::<Deployment>()
        .owns::<Service>()
        .reads::<Service>()
        .backoff(Duration::from_millis(5), Duration::from_secs(60))
        .workers(4);
    let component = Component::from(controller);

    // 0.1 ignored its `config`, so unknown keys are no error.
    let config: Value = cx.config()?;
    let crd = match (&config["webhooks"], config["storageVersion"].as_str()) {
        (Value::Null | Value::Bool(false), None | Some("v1")) => {
            return Ok(component.crd(Crd::of::<WebApp>()));
        }
        (Value::Bool(true), None | Some("v1")) => Crd::of::<WebApp>().version::<v2::WebApp>(),
        (Value::Bool(true), Some("v2")) => Crd::of::<v2::WebApp>().version::<WebApp>(),
        _ => {
            return Err(Error::new(
                "`webhooks` is true or false, and `storageVersion` is v1 or, with webhooks, v2",
            ));
        }
    };
    Ok(component
        .webhook(Webhook::defaulting("defaults", admission::default))
        .webhook(Webhook::validating("validation", admission::validate))
        .conversion(Conversion::hub().spoke(v2::to_hub, v2::from_hub))
        .crd(crd))
}

fn sync(cx: &Context, mut app: WebApp) -> Result<Action> {
    if app.is_deleting() {
        return Ok(Action::Done);
    }
    let deployment = cx.get::<Deployment>(&app.key())?;
    let service = cx.get::<Service>(&app.key())?;
    if let Some(message) = name_conflict(&app, &deployment).or(name_conflict(&app, &service)) {
        cx.warning(&app, "NameTaken", &message);
        report(cx, &mut app, Err(("NameTaken", message)))?;
        return Ok(Action::Done);
    }
    match apply(cx, &app, deployment, service) {
        Ok(deployment) => report(cx, &mut app, Ok(&deployment)).map(|()| Action::Done),
        Err(error) if error.is_requeue() => Err(error),
        Err(error) => {
            cx.warning(&app, "ApplyFailed", &error);
            report(cx, &mut app, Err(("ApplyFailed", error.to_string())))?;
            // Even `Invalid` is retried, since an admission policy can relent without an event.
            Err(error)
        }
    }
}

/// Returns a message if an object has the child's name but belongs to someone else. A forced apply
/// would take that object over.
fn name_conflict<T: Typed>(app: &WebApp, child: &Option<T>) -> Option<String> {
    let child = child.as_ref()?;
    (!child.is_controlled_by(app) && !is_adoptable(app, child)).then(|| {
        format!(
            "The {} {} exists, and is not this WebApp's",
            T::kind(&()),
            child.name_any()
        )
    })
}

/// A restore from a backup keeps a child's labels, but drops its owner reference or leaves the old
/// UID in it.
fn is_adoptable(app: &WebApp, child: &impl Typed) -> bool {
    child.label(children::LABEL) == Some(&app.name_any())
        && !child.is_deleting()
        && child.clone().controlled_by(app).is_ok()
}

fn adopt<T: Typed>(cx: &Context, app: &WebApp, child: &mut Option<T>) -> Result<()> {
    let Some(child) = child.as_mut().filter(|child| !child.is_controlled_by(app)) else {
        return Ok(());
    };
    // `kubectl delete --cascade=orphan` makes orphans too, and the cache may not show that delete
    // yet. This dry run fails unless the cached WebApp is current.
    let precondition = json!({"metadata": {"resourceVersion": app.resource_version()}});
    let status = cx.api::<WebApp>().subresource::<WebApp>("status");
    let current = status
        .dry_run()
        .patch(&app.key(), Patch::Merge(precondition));
    if current.optional().requeue_if_stale()?.is_none() {
        return Err(Error::new("the WebApp has been deleted").requeue());
    }
    let adopted = child.clone().controlled_by(app)?;
    let api = cx.api().field_manager(MANAGER);
    api.modify(child, |child| *child = adopted)?;
    cx.normal(
        app,
        "Adopted",
        format_args!("Adopted the {} {}", T::kind(&()), child.name_any()),
    );
    Ok(())
}

fn apply(
    cx: &Context,
    app: &WebApp,
    mut deployment: Option<Deployment>,
    mut service: Option<Service>,
) -> Result<Deployment> {
    adopt(cx, app, &mut deployment)?;
    adopt(cx, app, &mut service)?;
    let deployment = cx.apply(MANAGER, &children::deployment(app)?)?;
    // An apply merges ports by number and protocol. If someone changed either, the apply would add
    // a second port named `http` and be refused. So repair the port first.
    if let Some(mut service) = service {
        cx.api()
            .field_manager(MANAGER)
            .modify(&mut service, |service| {
                let ports = service
                    .spec
                    .get_or_insert_default()
                    .ports
                    .get_or_insert_default();
                let is_wanted = |port: &ServicePort| {
                    port.port == app.spec.port
                        && port.protocol.as_deref().is_none_or(|name| name == "TCP")
                };
                if !ports.iter().any(is_wanted) {
                    ports.insert(0, children::service_port(app));
                }
                ports.retain(|port| {
                    is_wanted(port) || port.name.as_deref().is_some_and(|name| name != "http")
                });
            })?;
    }
    cx.apply(MANAGER, &children::service(app)?)?;
    Ok(deployment)
}

/// `applied` is the Deployment, or a reason and a message for why there is none.
fn report(
    cx: &Context,
    app: &mut WebApp,
    applied: Result<&Deployment, (&str, String)>,
) -> Result<()> {
    let ready_replicas = applied.as_ref().ok().map(|deployment| {
        deployment
            .status
            .as_ref()
            .and_then(|status| status.ready_replicas)
            .unwrap_or(0)
    });
    let replicas = applied.as_ref().ok().map(|deployment| {
        let status = deployment.status.as_ref();
        status.and_then(|status| status.replicas).unwrap_or(0)
    });
    let conditions = match applied {
        Ok(deployment) => {
            let ready = is_rolled_out(deployment, app.spec.replicas);
            let message = format!(
                "{} of {} replicas are ready",
                ready_replicas.unwrap_or(0),
                app.spec.replicas
            );
            [
                cx.condition(
                    app,
                    "Reconciled",
                    true,
                    "Applied",
                    "The Deployment and the Service match the spec",
                ),
                cx.condition(
                    app,
                    "Ready",
                    ready,
                    if ready { "RolledOut" } else { "RollingOut" },
                    message,
                ),
            ]
        }
        Err((reason, message)) => {
            ["Reconciled", "Ready"].map(|type_| cx.condition(app, type_, false, reason, &message))
        }
    };
    cx.modify_status(app, |app| {
        let selector = format!("{}={}", children::LABEL, app.name_any());
        let status = app.status.get_or_insert_default();
        status.selector = Some(selector);
        // A failed apply leaves the pods running, so an autoscaler must not be told that they left.
        status.replicas = replicas.or(status.replicas);
        status.observed_generation = app.metadata.generation;
        status.ready_replicas = ready_replicas;
        conditions
            .into_iter()
            .for_each(|condition| status.conditions.set(condition));
    })?;
    Ok(())
}

/// Whether exactly the wanted pods exist, are up to date and are ready.
fn is_rolled_out(deployment: &Deployment, replicas: i32) -> bool {
    deployment.status.as_ref().is_some_and(|status| {
        let counts = [
            status.replicas,
            status.updated_replicas,
            status.ready_replicas,
        ];
        status.observed_generation >= deployment.metadata.generation
            && counts.iter().all(|count| count.unwrap_or(0) == replicas)
    })
}
