//! Writes a greeting into each ConfigMap that asks for one.

use davit_guest::prelude::*;
use k8s_openapi::api::core::v1::ConfigMap;

davit_guest::export!(setup);

const NAME: &str = "@name@";

/// Declares what the controller watches and what it may do. The host refuses anything else.
pub fn setup(_: &Setup) -> Result<Component> {
    let config_maps = Watch::all().labels(format!("davit.example/controller={NAME}"));
    let controller = Controller::for_each(NAME, config_maps, sync).may::<ConfigMap>([Verb::Patch]);
    Ok(controller.into())
}

/// Runs for each object at the start, when it changes and after a swap. An error is retried.
fn sync(cx: &Context, mut config_map: ConfigMap) -> Result<Action> {
    let name = config_map.data.as_ref().and_then(|data| data.get("name"));
    let name = name.map_or("stranger", String::as_str);
    let greeting = format!("Hello, {name}!");

    // Writes nothing if nothing has changed.
    let changed = cx.modify(&mut config_map, |config_map| {
        let data = config_map.data.get_or_insert_default();
        data.insert("greeting".into(), greeting.clone());
    })?;
    if changed {
        info!(greeting; "greeted");
    }
    Ok(Action::Done)
}

#[cfg(test)]
mod tests;
