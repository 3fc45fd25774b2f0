//! Gathers the objects of one list, within the memory budget.

use std::sync::Arc;

use davit_core::{
    cache::{Object, Store},
    guest::imports::ApiError,
    memory::{CacheAccount, CacheTooLarge},
};

pub(crate) fn refusal(error: CacheTooLarge) -> ApiError {
    ApiError::host(ApiError::LIMIT_EXCEEDED, error.to_string())
}

pub(super) struct Collector<'a> {
    known: &'a Store,
    memory: Option<&'a CacheAccount>,
    pub(super) objects: Vec<Arc<Object>>,
    /// Whether some changes are missing, since there was no room for them beside the old objects.
    pub(super) is_partial: bool,
}

impl<'a> Collector<'a> {
    /// Starts an empty list. Unchanged objects are shared with `known`.
    pub(super) fn new(known: &'a Store, memory: Option<&'a CacheAccount>) -> Self {
        if let Some(memory) = memory {
            memory.drop_listed();
        }
        Self {
            known,
            memory,
            objects: Vec::new(),
            is_partial: false,
        }
    }

    pub(super) fn push(&mut self, object: Object) -> Result<(), ApiError> {
        let shared_before = self.known.shared_bytes();
        // Only a cache keeps its objects for long enough that packing pays.
        let previous = self.objects.last().filter(|_| self.memory.is_some());
        let object = self.known.share(object, previous.map(Arc::as_ref));
        let bytes = object.memory_bytes() + self.known.shared_bytes().saturating_sub(shared_before);
        let is_shared = Arc::strong_count(&object) > 1;
        let has_room = self
            .memory
            .map_or(Ok(true), |memory| memory.add_listed(bytes, is_shared));
        if has_room.map_err(refusal)? {
            self.objects.push(object);
        } else {
            self.is_partial = true;
            self.objects.extend(self.known.get(object.key()));
        }
        Ok(())
    }
}
