//! What the guest `pods` does.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    runtime::{Controller, controller::Action},
};

use crate::{Error, Flags, follow};

const MAX_RESTARTS: i32 = 10;

pub(crate) async fn run(client: Client, flags: &Flags) -> anyhow::Result<()> {
    let (store, changes) = follow(
        Api::namespaced(client, &flags.namespace),
        (),
        "",
        flags.form,
    );
    crate::run(Controller::for_stream(changes, store), flags, reconcile).await
}

async fn reconcile(pod: Arc<Pod>) -> Result<Action, Error> {
    let containers = pod
        .status
        .as_ref()
        .and_then(|status| status.container_statuses.as_deref())
        .unwrap_or_default();
    match containers.is_empty()
        || containers
            .iter()
            .any(|container| container.restart_count > MAX_RESTARTS)
    {
        true => Err(Error::Unexpected("the Pod is not healthy")),
        false => Ok(Action::await_change()),
    }
}
