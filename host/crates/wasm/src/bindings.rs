//! Generated from the WIT. No other crate sees these types.

wasmtime::component::bindgen!({
    path: "wit",
    world: "full-operator",
    imports: {
        "davit:controller/context.[method]call.secret": async,
        "davit:controller/context.[method]call.component": trappable,
        "davit:controller/context.[method]call.controller": trappable,
        "davit:controller/context.[method]call.revision": trappable,
        "davit:controller/context.[method]call.config": trappable,
        "davit:controller/context.[method]call.host-namespace": trappable,
        "davit:controller/context.[method]call.cause": trappable,
        "davit:controller/context.[method]call.time-left-ms": trappable,
        "davit:controller/context.[method]call.should-stop": trappable,
        "davit:controller/log.max-level": trappable,
        "davit:controller/queue.requeues": trappable,
        "davit:controller/watchdog.release": trappable,
        "davit:controller/cache.get": async,
        "davit:controller/cache.list": async,
        "davit:controller/cache.[method]listing.next-page": trappable,
        "davit:controller/cache.[method]listing.remaining": trappable,
        "davit:controller/client": async,
        "davit:controller/http-client": async,
        "davit:controller/watchdog.guard": async,
    },
    exports: { default: async },
});

pub(crate) use self::{davit::controller as wit, exports::davit::controller as exported};
use davit_core::{Key, ResourceType, guest::imports::ApiError, guest::limits::Exceeded};

impl From<ApiError> for wit::types::Error {
    fn from(error: ApiError) -> Self {
        Self {
            code: error.code,
            reason: error.reason,
            message: error.message,
            status: error.status.map(Vec::from),
        }
    }
}

impl From<Exceeded> for wit::types::Error {
    fn from(exceeded: Exceeded) -> Self {
        ApiError::from(exceeded).into()
    }
}

impl From<&Key> for wit::types::Key {
    fn from(key: &Key) -> Self {
        Self {
            namespace: key.namespace().into(),
            name: key.name().into(),
        }
    }
}

impl wit::types::Key {
    pub(crate) fn checked(&self) -> Result<Key, ApiError> {
        Key::checked(&self.namespace, &self.name).map_err(ApiError::invalid)
    }
}

impl From<wit::types::ResourceType> for ResourceType {
    fn from(resource: wit::types::ResourceType) -> Self {
        Self {
            group: resource.group,
            version: resource.version,
            kind: resource.kind,
            plural: resource.plural,
            namespaced: resource.namespaced,
        }
    }
}
