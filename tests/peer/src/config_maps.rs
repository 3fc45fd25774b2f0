//! What `misbehave` does for `noop` and `ok`.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{Controller, controller::Action},
};
use serde_json::json;

use crate::{Error, Flags, PATCHES, follow};

const LABEL: &str = "davit.example/misbehave";
const SYNCED_BY: &str = "davit.example/synced-by";

pub(crate) async fn run(client: Client, flags: &Flags) -> anyhow::Result<()> {
    let api = Arc::new(Api::namespaced(client, &flags.namespace));
    let (store, changes) = follow(Api::clone(&api), (), LABEL, flags.form);
    crate::run(Controller::for_stream(changes, store), flags, |object| {
        reconcile(object, api.clone(), flags.again)
    })
    .await
}

async fn reconcile(
    object: Arc<ConfigMap>,
    api: Arc<Api<ConfigMap>>,
    again: bool,
) -> Result<Action, Error> {
    if again {
        return Ok(Action::requeue(Duration::ZERO));
    }
    if object
        .data
        .as_ref()
        .and_then(|data| data.get("do"))
        .is_some_and(|task| task == "ok")
    {
        // The value is as long as the host's, so that both send and store as much.
        let revision = format!("sha256:{:064}", std::process::id());
        if object.annotations().get(SYNCED_BY) != Some(&revision) {
            let patch =
                json!({"metadata": {"uid": object.uid(), "annotations": {SYNCED_BY: revision}}});
            api.patch(
                &object.name_any(),
                &PatchParams::default(),
                &Patch::Merge(patch),
            )
            .await?;
            PATCHES.fetch_add(1, Relaxed);
        }
    }
    Ok(Action::await_change())
}
