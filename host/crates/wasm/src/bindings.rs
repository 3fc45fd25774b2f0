//! Generated from the WIT. These types go no further than this crate.

wasmtime::component::bindgen!({
    path: "wit",
    world: "full-controller",
    imports: {
        "davit:controller/context.[method]call.secret": async,
        "davit:controller/cache.get": async,
        "davit:controller/cache.list": async,
        "davit:controller/cache.[method]listing.next-page": trappable,
        "davit:controller/cache.[method]listing.remaining": trappable,
        "davit:controller/client": async,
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
    fn from(it: wit::types::ResourceType) -> Self {
        Self {
            group: it.group,
            version: it.version,
            kind: it.kind,
            plural: it.plural,
            namespaced: it.namespaced,
        }
    }
}
