//! Objects and informers for tests, which fill the stores themselves.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{Informer, Object, Target};
use crate::{Key, ResourceType};

pub(crate) fn config_maps() -> ResourceType {
    ResourceType::namespaced("v1", "ConfigMap", "configmaps")
}

pub(crate) fn key(name: &str) -> Key {
    Key::new("ns", name)
}

pub(crate) fn object(name: &str, version: u64) -> Object {
    object_with(name, version, json!({}))
}

pub(crate) fn object_with(name: &str, version: u64, extra_metadata: Value) -> Object {
    let mut metadata = json!({
        "namespace": "ns",
        "name": name,
        "uid": format!("uid-{name}"),
        "resourceVersion": version.to_string(),
    });
    metadata
        .as_object_mut()
        .unwrap()
        .extend(extra_metadata.as_object().unwrap().clone());
    Object::parse(
        json!({"metadata": metadata}).to_string().as_bytes(),
        &config_maps(),
        false,
    )
    .unwrap()
}

/// An informer whose first list, once it is started, is `objects`.
pub(crate) fn informer_of(target: Target, objects: Vec<Object>) -> Arc<Informer> {
    let objects: Vec<_> = objects.into_iter().map(Arc::new).collect();
    Informer::new(target, tokio::runtime::Handle::current(), move |store| {
        let objects = objects.clone();
        async move { store.replace(objects, "1") }
    })
}

pub(crate) fn informer(objects: Vec<Object>) -> Arc<Informer> {
    informer_of(Target::new(config_maps()), objects)
}

pub(crate) fn never_syncing(plural: &str) -> Arc<Informer> {
    Informer::new(
        Target::new(ResourceType::namespaced("v1", "Thing", plural)),
        tokio::runtime::Handle::current(),
        |_| async {},
    )
}

pub(crate) fn labelled(name: &str, version: u64, app: &str) -> Object {
    object_with(name, version, json!({"labels": {"app": app}}))
}

/// Indexes by the label `app`.
pub(crate) fn by_app(object: &Object) -> Result<Vec<String>, crate::BoxError> {
    Ok(Vec::from_iter(object.label("app").map(String::from)))
}

pub(crate) fn with_app(app: &str) -> super::Query {
    super::Query {
        index: Some(("app".into(), app.into())),
        ..Default::default()
    }
}
