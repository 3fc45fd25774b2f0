//! A first controller: labels every ConfigMap with its number of keys.

use davit_guest::prelude::*;
use k8s_openapi::api::core::v1::ConfigMap;

davit_guest::export!(setup);

fn setup(_: &Setup) -> Result<Component> {
    let controller = Controller::for_each("labeler", Watch::all(), sync);
    Ok(controller.may::<ConfigMap>([Verb::Patch]).into())
}

fn sync(cx: &Context, mut config_map: ConfigMap) -> Result<Action> {
    let keys = config_map.data.as_ref().map_or(0, |data| data.len());
    let changed = cx.modify(&mut config_map, |config_map| {
        let labels = config_map.labels_mut();
        labels.insert("davit.example/keys".into(), keys.to_string());
    })?;
    if changed {
        info!(keys; "labelled");
    }
    Ok(Action::Done)
}

#[cfg(test)]
mod tests;
