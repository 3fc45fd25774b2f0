//! Runs a Deployment and a Service for each WebApp, and reports on them in its status.

mod children;
mod resource;
#[cfg(test)]
mod tests;

use davit_guest::prelude::*;
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Service, ServicePort},
};

use self::resource::WebApp;

const MANAGER: &str = "webapp";

davit_guest::export!(setup);

fn setup(_: &Setup) -> Result<Component> {
    // `owns` covers only a WebApp's children. `reads` also queues the WebApp when another object
    // that held a child's name is deleted.
    Ok(
        Controller::for_each("webapps", Watch::all().only_generation_changes(), sync)
            .writes_status::<WebApp>()
            .owns::<Deployment>()
            .reads::<Deployment>()
            .owns::<Service>()
            .reads::<Service>()
            .workers(4)
            .into(),
    )
}

fn sync(cx: &Context, mut app: WebApp) -> Result<Action> {
    if app.is_deleting() {
        return Ok(Action::Done);
    }
    if let Some(message) =
        name_conflict::<Deployment>(cx, &app)?.or(name_conflict::<Service>(cx, &app)?)
    {
        cx.warning(&app, "NameTaken", &message);
        report(cx, &mut app, Err(("NameTaken", message)))?;
        return Ok(Action::Done);
    }
    match apply(cx, &app) {
        Ok(deployment) => report(cx, &mut app, Ok(&deployment)).map(|()| Action::Done),
        Err(error) if error.is_requeue() => Err(error),
        Err(error) => {
            cx.warning(&app, "ApplyFailed", &error);
            report(cx, &mut app, Err(("ApplyFailed", error.to_string())))?;
            Err(if error.is_invalid() {
                error.terminal()
            } else {
                error
            })
        }
    }
}

/// Returns a message if an object has the child's name but is not controlled by `app`. A forced
/// apply would take that object over.
fn name_conflict<T: Typed>(cx: &Context, app: &WebApp) -> Result<Option<String>> {
    let foreign = cx
        .get::<T>(&app.key())?
        .filter(|object| !object.is_controlled_by(app));
    Ok(foreign.map(|object| {
        format!(
            "The {} {} exists, and is not this WebApp's",
            T::kind(&()),
            object.name_any()
        )
    }))
}

fn apply(cx: &Context, app: &WebApp) -> Result<Deployment> {
    let deployment = cx.apply(MANAGER, &children::deployment(app)?)?;
    // An apply merges ports by number and protocol. If someone changed either, the apply would add
    // a second port named `http` and be refused. So repair the port first.
    if let Some(mut service) = cx.get::<Service>(&app.key())? {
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
        let status = app.status.get_or_insert_default();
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
