//! `davit:controller/cache`.

use std::{collections::HashMap, sync::Arc, vec};

use davit_core::{
    cache::{Object, Query},
    guest::imports::{ApiError, AsyncCall, Options},
    guest::limits::{Limit, Limits},
};
use wasmtime::component::Resource;

use super::GuestResult;
use crate::{
    bindings::wit::{
        cache::{Host, HostListing, Listing},
        types::Key,
    },
    instance::State,
};

const PAGE_BYTES: usize = 256 << 10;

/// The snapshots that a guest is paging through.
#[derive(Default)]
pub(crate) struct Listings {
    open: HashMap<u32, vec::IntoIter<Arc<Object>>>,
    last_id: u32,
    handles: usize,
}

impl Listings {
    /// Drops the snapshots, because they keep old versions of objects in memory.
    pub(crate) fn end_invocation(&mut self) {
        self.open.clear();
    }

    /// Whether the guest has leaked so many handles that the instance should be dropped, before it
    /// reaches the limit and traps.
    pub(crate) fn leaks(&self, limits: &Limits) -> bool {
        self.handles > limits.count(Limit::Handles) / 2
    }

    fn get(
        &mut self,
        listing: &Resource<Listing>,
    ) -> wasmtime::Result<&mut vec::IntoIter<Arc<Object>>> {
        self.open.get_mut(&listing.rep()).ok_or_else(|| {
            wasmtime::format_err!("a cache listing was used after the call that made it")
        })
    }
}

fn query(options: Vec<(String, String)>) -> Result<Query, ApiError> {
    let options = Options::new(
        options,
        &["namespace", "labelSelector", "index", "indexValue"],
    )?;
    let mut query = Query::default();
    query.namespace = options
        .get("namespace")
        .filter(|namespace| !namespace.is_empty())
        .map(Into::into);
    query.labels = options
        .get("labelSelector")
        .unwrap_or_default()
        .parse()
        .map_err(ApiError::invalid)?;
    query.index = match (options.get("index"), options.get("indexValue")) {
        (Some(index), Some(value)) => Some((index.into(), value.into())),
        (None, None) => None,
        _ => {
            return Err(ApiError::invalid(
                "the options index and indexValue go together",
            ));
        }
    };
    Ok(query)
}

impl Host for State {
    async fn get(&mut self, watch: String, key: Key) -> GuestResult<Option<Vec<u8>>> {
        let call = AsyncCall::CacheGet {
            watch,
            key: key.checked()?,
            subscribe: true,
        };
        let object: Option<Arc<Object>> = self.invocation.call_async(call).await?;
        Ok(object.map(|object| object.to_json().into()))
    }

    async fn list(
        &mut self,
        watch: String,
        options: Vec<(String, String)>,
    ) -> GuestResult<Resource<Listing>> {
        self.quota
            .allow_another(Limit::Listings, self.listings.open.len())?;
        let call = AsyncCall::CacheList {
            watch,
            query: query(options)?,
            subscribe: true,
        };
        let objects: Vec<Arc<Object>> = self.invocation.call_async(call).await?;
        let listings = &mut self.listings;
        listings.last_id = listings.last_id.wrapping_add(1);
        listings.handles += 1;
        listings.open.insert(listings.last_id, objects.into_iter());
        Ok(Resource::new_own(listings.last_id))
    }
}

impl HostListing for State {
    fn next_page(&mut self, listing: Resource<Listing>) -> wasmtime::Result<Vec<Vec<u8>>> {
        let objects = self.listings.get(&listing)?;
        let (mut page, mut bytes) = (Vec::new(), 0);
        while bytes < PAGE_BYTES
            && let Some(object) = objects.next()
        {
            let json = object.to_json().into_owned();
            bytes += json.len();
            page.push(json);
        }
        Ok(page)
    }

    fn remaining(&mut self, listing: Resource<Listing>) -> wasmtime::Result<u64> {
        Ok(self.listings.get(&listing)?.len() as u64)
    }

    fn drop(&mut self, listing: Resource<Listing>) -> wasmtime::Result<()> {
        self.listings.open.remove(&listing.rep());
        self.listings.handles = self.listings.handles.saturating_sub(1);
        Ok(())
    }
}
