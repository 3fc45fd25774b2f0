//! A controller of something outside the cluster: mirrors labelled ConfigMaps into an HTTP API.
//!
//! The API says which cluster owns each namespace. A watchdog polls the API, so a cluster that has
//! lost a namespace stops writing, even in the middle of a sync.

#[cfg(test)]
mod tests;

use std::{rc::Rc, time::Duration};

use davit_guest::{
    GoDuration,
    http::{Request, segment},
    prelude::*,
};
use k8s_openapi::api::core::v1::ConfigMap;
use serde::Deserialize;

/// Both the label that opts in, and the finalizer.
const MIRROR: &str = "davit.example/mirror";

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Config {
    url: String,
    owner: String,
    check_interval: Option<GoDuration>,
}

impl Config {
    fn check_interval(&self) -> Duration {
        self.check_interval
            .map_or(Duration::from_secs(30), Duration::from)
    }

    fn request(&self, cx: &Context, method: &str, path: &[&str]) -> Result<Request> {
        let url = path.iter().fold(
            self.url.trim_end_matches('/').into(),
            |url: String, part| format!("{url}/{}", segment(part)),
        );
        let token = cx.secret_text("token")?;
        if token.is_empty() {
            return Err(Error::new("the secret `token` is empty"));
        }
        Ok(Request::new(method, url)
            .bearer(&token)
            .timeout(Duration::from_secs(10)))
    }
}

davit_guest::export!(setup);

fn setup(cx: &Setup) -> Result<Component> {
    let config = Rc::new(cx.config::<Config>()?);
    if config
        .check_interval
        .is_some_and(|interval| interval.is_negative())
        || config.check_interval() < Duration::from_millis(100)
    {
        return Err(Error::new("`checkInterval` must be at least 100ms"));
    }
    // An API that answers with nothing would otherwise name this cluster as the owner.
    if config.owner.trim().is_empty() {
        return Err(Error::new("`owner` must not be empty"));
    }
    let (for_check, for_sync) = (config.clone(), config.clone());
    let watchdog =
        Watchdog::new(move |cx, namespace, owner| is_owner(cx, &for_check, namespace, owner));
    // No label selector: an object that lost the label would leave the cache and keep its finalizer
    // forever.
    let mirror = Controller::for_each("mirror", Watch::all(), move |cx, object| {
        sync(cx, &for_sync, object)
    })
    .may::<ConfigMap>([Verb::Patch])
    .watchdog(watchdog.interval(config.check_interval()))
    .backoff(Duration::from_millis(100), Duration::from_secs(60))
    .workers(4);
    Component::from(mirror)
        .host_of(&config.url)
        .context("`url`")
}

fn is_owner(cx: &Context, config: &Config, namespace: &str, owner: &str) -> Result<bool> {
    Ok(config
        .request(cx, "GET", &["owners", namespace])?
        .send(cx)?
        .error_for_status()?
        .text()
        .trim()
        == owner)
}

fn sync(cx: &Context, config: &Config, mut object: ConfigMap) -> Result<Action> {
    let wanted = object.label(MIRROR) == Some("true") && !object.is_deleting();
    if !wanted && !object.finalizers().iter().any(|name| name == MIRROR) {
        return Ok(Action::Done);
    }
    let Key { namespace, name } = object.key();
    match cx.guard(&namespace, &config.owner, &name) {
        Err(refusal) if refusal.is_watchdog_refusal() => {
            cx.warning(&object, "NotOwner", &refusal);
            return Ok(Action::RequeueAfter(config.check_interval()));
        }
        other => other?,
    }

    match mirror(cx, config, &mut object, wanted) {
        // Whoever labelled the object may not be able to read the host's log.
        Err(error) if !error.is_requeue() => {
            cx.warning(&object, "MirrorFailed", &error);
            Err(error)
        }
        other => other.map(|()| Action::Done),
    }
}

fn mirror(cx: &Context, config: &Config, object: &mut ConfigMap, wanted: bool) -> Result<()> {
    let Key { namespace, name } = object.key();
    let request = |method| config.request(cx, method, &["configmaps", &namespace, &name]);
    if wanted {
        // The finalizer comes first, so that no record can outlive its object.
        cx.add_finalizer(object, MIRROR)?;
        let record = json!({"uid": object.uid(), "data": object.data.take().unwrap_or_default()});
        request("PUT")?
            .json(&record)?
            .send(cx)?
            .error_for_status()?;
    } else {
        let response = request("DELETE")?.send(cx)?;
        if response.status != 404 {
            response.error_for_status()?;
        }
        cx.remove_finalizer(object, MIRROR)?;
    }
    Ok(())
}
