//! Serves admission and conversion webhooks, and keeps the cluster pointed at them.
//!
//! | Module | Job |
//! |---|---|
//! | [`listener`], [`handler`] | TLS connections, and the HTTP of a review |
//! | [`routes`] | Which revision of which component answers a path |
//! | [`set`] | One revision's webhooks, with their queues and deadlines |
//! | [`own_objects`] | What never passes through the host's webhooks |
//! | [`certificates`] | The serving certificate, and its rotation |
//! | [`registration`] | Writes webhook configurations and CRDs |
//! | [`native`] | An embedder's webhooks |

pub(crate) mod certificates;
mod handler;
mod listener;
mod metrics;
pub(crate) mod native;
pub(crate) mod options;
pub(crate) mod own_objects;
pub(crate) mod path;
pub(crate) mod registration;
pub(crate) mod routes;
pub(crate) mod set;

use std::{net::SocketAddr, sync::Arc};

use davit_core::{
    supervisor::{RunContext, Stage},
    task,
};
use tokio::{sync::watch, time::Instant};

use self::{
    certificates::{Certificates, ServingState},
    handler::Handler,
    listener::Listener,
    options::{Endpoint, WebhookOptions},
    registration::Registrar,
    routes::Routes,
};
use crate::{Error, Manager, ManagerError, environment::Environment};

/// Adds the webhook server, if the host has one, and the task that registers webhooks and CRDs.
/// Returns where the server listens.
pub(crate) async fn install(
    manager: &Manager,
    environment: &Arc<Environment>,
) -> Result<Option<SocketAddr>, Error> {
    let (mut certificates, mut address) = (None, None);
    if let Some(options) = &environment.options.webhooks {
        if options.endpoint.is_some() {
            environment
                .cluster("registering webhooks")
                .map_err(Error::Options)?;
        }
        let listener = Listener::bind(&options.address).await?;
        address = Some(listener.address());
        let certificates = certificates.insert(Certificates::new(environment, options).await?);
        add_server(
            manager,
            environment,
            options,
            listener,
            certificates.subscribe(),
        )?;
    }
    let registrar = Registrar::new(
        environment.clone(),
        certificates,
        address.map(|address| address.port()),
    );
    manager.add("webhook registration", |cx: RunContext| async move {
        registrar.run(cx).await;
        Ok(())
    })?;
    Ok(address)
}

fn add_server(
    manager: &Manager,
    environment: &Environment,
    options: &WebhookOptions,
    listener: Listener,
    certificate: watch::Receiver<ServingState>,
) -> Result<(), ManagerError> {
    let routes = environment.routes.clone();
    let (phase, phases) = watch::channel(Phase::Starting);
    if options.decides_readiness() {
        let (certificate, phases, routes) = (certificate.clone(), phases.clone(), routes.clone());
        manager.add_readiness_check("webhook-server", move || match *phases.borrow() {
            Phase::Starting => Err("the components are being loaded".into()),
            Phase::Serving => match routes.obstacle() {
                Some(component) => Err(format!(
                    "no revision of {component} can answer; see `host status`"
                )),
                None => certificate
                    .borrow()
                    .as_ref()
                    .map(drop)
                    .map_err(Clone::clone),
            },
            Phase::Draining { .. } => Err("the host is stopping".into()),
        })?;
    }

    let is_routed_to = !matches!(options.endpoint, None | Some(Endpoint::Local));
    let delay = options
        .shutdown_delay
        .min(environment.options.manager.graceful_shutdown_timeout / 2);
    let (watched, patience) = (routes.clone(), environment.options.cache_sync_timeout);
    manager.add("webhook readiness", move |cx: RunContext| async move {
        // A component that is slow to load must not keep the others' webhooks down for ever.
        let loaded = tokio::time::timeout(patience, watched.loaded());
        tokio::select! {
            _ = loaded => drop(phase.send_replace(Phase::Serving)),
            () = cx.stopping() => {}
        }
        cx.stopping().await;
        let gets_requests = is_routed_to && watched.has_webhooks();
        let until = task::after(if gets_requests {
            delay
        } else {
            Default::default()
        });
        phase.send_replace(Phase::Draining { until });
        Ok(())
    })?;

    let handler = Handler::new(routes, &environment.metrics);
    manager.add_at("webhooks", Stage::Webhooks, |cx| {
        listener.serve(handler, certificate, phases, cx)
    })
}

#[derive(Clone, Copy)]
enum Phase {
    Starting,
    Serving,
    /// The pod is leaving its Service, and may get requests until this time.
    Draining {
        until: Instant,
    },
}

/// Shared by the server, the registrar and the components' drivers.
pub(crate) type SharedRoutes = Arc<Routes>;
