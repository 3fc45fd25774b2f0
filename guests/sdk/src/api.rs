//! Typed calls to the API server.

use std::{fmt::Display, marker::PhantomData, time::Duration};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};

use crate::{
    Context, Key, Kind, Object, ObjectExt, Result, Typed,
    bindings::davit::controller::client::PatchType, context::Options, json, owners,
};

/// A change to an object.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Patch<B> {
    /// A JSON merge patch (RFC 7386).
    Merge(B),
    /// A JSON patch (RFC 6902).
    Json(B),
    /// Kubernetes's strategic merge, for built-in kinds.
    Strategic(B),
    /// Server-side apply. Needs [`Api::field_manager`]. Applying an object, rather than a
    /// subresource, also needs permission to create.
    Apply(B),
}

/// What a delete does to dependents.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Propagation {
    /// Dependents are deleted after their owner.
    Background,
    /// Dependents are deleted before their owner.
    Foreground,
    /// Dependents are kept.
    Orphan,
}

/// What the server does about unknown and repeated fields.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Validation {
    /// Drops the fields.
    Ignore,
    /// Drops the fields, with a warning.
    Warn,
    /// Refuses the write.
    Strict,
}

/// One page of a list from the API server.
#[derive(Debug)]
#[non_exhaustive]
pub struct Page<T> {
    /// The objects. Each one that cannot be decoded as `T` is an `Err`.
    pub items: Vec<Result<T>>,
    /// The `resourceVersion` of the list.
    pub resource_version: String,
    /// The token to pass to [`Api::continue_from`]; `None` on the last page.
    pub continue_token: Option<String>,
}

#[derive(Clone, Copy)]
pub(crate) enum Operation<'a> {
    Get,
    List,
    Create(&'a [u8]),
    Update(&'a [u8]),
    Patch(PatchType, &'a [u8]),
    Delete,
    DeleteCollection,
}

pub(crate) struct Request<'a> {
    pub(crate) operation: Operation<'a>,
    pub(crate) kind: &'a Kind,
    pub(crate) key: &'a Key,
    pub(crate) subresource: &'a str,
    pub(crate) options: &'a Options,
}

impl Context<'_> {
    /// Calls the API server for objects of type `T`, within the declared permissions.
    pub fn api<T: Typed>(&self) -> Api<'_, T> {
        self.api_of(Kind::of::<T>())
    }

    /// Like [`Self::api`], for a type that has no fixed kind, such as kube's `DynamicObject`.
    pub fn api_of<T: Object>(&self, kind: Kind) -> Api<'_, T> {
        let (namespace, subresource, options) = Default::default();
        Api {
            cx: self,
            kind,
            namespace,
            subresource,
            options,
            object: PhantomData,
        }
    }
}

/// Calls to the API server for one kind. The setters add options. The host refuses a call with an
/// option that does not apply to that call.
///
/// ```
/// # use davit_guest::{prelude::*, Propagation};
/// # use k8s_openapi::api::{apps::v1::Deployment, autoscaling::v1::Scale};
/// # fn sync(cx: &Context, key: &Key) -> Result<()> {
/// let scale = cx.api::<Deployment>().subresource::<Scale>("scale").get(key)?;
/// cx.api::<Deployment>().propagation(Propagation::Foreground).dry_run().delete(key)?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Api<'a, T> {
    pub(crate) cx: &'a Context<'a>,
    pub(crate) kind: Kind,
    namespace: String,
    pub(crate) subresource: String,
    options: Options,
    object: PhantomData<fn() -> T>,
}

impl<'a, T> Api<'a, T> {
    fn option(mut self, name: &str, value: impl Display) -> Self {
        self.options.set(name, value.to_string());
        self
    }

    /// Targets a subresource whose bodies have type `S`: `T` for `status`, `Scale` for `scale`.
    pub fn subresource<S>(self, name: &str) -> Api<'a, S> {
        let Self {
            cx,
            kind,
            namespace,
            options,
            ..
        } = self;
        Api {
            cx,
            kind,
            namespace,
            subresource: name.into(),
            options,
            object: PhantomData,
        }
    }

    /// Sets the namespace for a list or for [`Self::delete_collection`]. By default a list covers
    /// all namespaces.
    pub fn within(self, namespace: &str) -> Self {
        Self {
            namespace: namespace.into(),
            ..self
        }
    }

    /// Sets the label selector for a list or for [`Self::delete_collection`].
    pub fn labels(self, selector: impl Display) -> Self {
        self.option("labelSelector", selector)
    }

    /// Sets the field selector for a list or for [`Self::delete_collection`].
    pub fn fields(self, selector: impl Display) -> Self {
        self.option("fieldSelector", selector)
    }

    /// Sets the most objects in one page of a list.
    pub fn limit(self, objects: u32) -> Self {
        self.option("limit", objects)
    }

    /// Continues a list after an earlier [`Page`].
    pub fn continue_from(mut self, token: &str) -> Self {
        // The token includes the version, and the server refuses a request that has both.
        self.options
            .0
            .retain(|(name, _)| !name.starts_with("resourceVersion"));
        self.option("continue", token)
    }

    /// For a read, the oldest acceptable version. For a delete, the version that the object must
    /// have.
    pub fn resource_version(self, version: &str) -> Self {
        self.option("resourceVersion", version)
    }

    /// Lists at exactly this version.
    pub fn exactly_at(self, version: &str) -> Self {
        self.resource_version(version)
            .option("resourceVersionMatch", "Exact")
    }

    /// Lists at this version or a later one. Works with paging too.
    pub fn not_older_than(self, version: &str) -> Self {
        self.resource_version(version)
            .option("resourceVersionMatch", "NotOlderThan")
    }

    /// Deletes only the object with this UID.
    pub fn uid(self, uid: &str) -> Self {
        self.option("uid", uid)
    }

    /// What a delete does to dependents.
    pub fn propagation(self, policy: Propagation) -> Self {
        self.option("propagationPolicy", format_args!("{policy:?}"))
    }

    /// Sets how long a deleted object may take to terminate, in whole seconds.
    pub fn grace_period(self, period: Duration) -> Self {
        self.option("gracePeriodSeconds", period.as_secs())
    }

    /// Sets the name under which the server records the written fields. The name is sent unchanged.
    pub fn field_manager(self, name: &str) -> Self {
        self.option("fieldManager", name)
    }

    /// Lets an apply take fields from other managers.
    pub fn force(self) -> Self {
        self.option("force", true)
    }

    /// What the server does about unknown and repeated fields.
    pub fn field_validation(self, validation: Validation) -> Self {
        self.option("fieldValidation", format_args!("{validation:?}"))
    }

    /// Asks the server to check a write without storing anything.
    pub fn dry_run(self) -> Self {
        self.option("dryRun", "All")
    }

    pub(crate) fn call(&self, operation: Operation, key: &Key) -> Result<Vec<u8>> {
        let Self {
            kind,
            subresource,
            options,
            ..
        } = self;
        self.cx.host.call(Request {
            operation,
            kind,
            key,
            subresource,
            options,
        })
    }

    /// Makes a call. If the cluster forbids `blockOwnerDeletion`, repeats the call without it.
    fn send(&self, operation: Operation, key: &Key) -> Result<Vec<u8>> {
        let refusal = match self.call(operation, key) {
            Err(error) if owners::forbids_blocking(&error) => error,
            other => return other,
        };
        let (Operation::Create(body) | Operation::Update(body) | Operation::Patch(_, body)) =
            operation
        else {
            return Err(refusal);
        };
        let Some(body) = owners::without_blocking(body) else {
            return Err(refusal);
        };
        let operation = match operation {
            Operation::Patch(patch_type, _) => Operation::Patch(patch_type, &body),
            Operation::Update(_) => Operation::Update(&body),
            _ => Operation::Create(&body),
        };
        let response = self.call(operation, key)?;
        if !self.cx.controller.warned_of_blocking.replace(true) {
            log::warn!(
                "writing owner references without blockOwnerDeletion, so a foreground delete will \
                 not wait; to set it, allow `update` on the owner's `finalizers` and `delete` on \
                 the child: {refusal}"
            );
        }
        Ok(response)
    }

    /// Posts to a [subresource](Self::subresource) of one object, such as `eviction` or `token`,
    /// and decodes the response as `R`.
    pub fn post<R: DeserializeOwned>(&self, key: &Key, body: &T) -> Result<R>
    where
        T: Serialize,
    {
        let response = self.send(Operation::Create(&json::encode(body)?), key)?;
        json::decode_object(&self.kind.kind, &response)
    }

    /// Deletes an object. Finalizers may keep it for a while.
    pub fn delete(&self, key: &Key) -> Result<()> {
        self.call(Operation::Delete, key).map(drop)
    }

    /// Deletes all matching objects [within](Self::within) a namespace.
    pub fn delete_collection(&self) -> Result<()> {
        self.call(Operation::DeleteCollection, &Key::new(&self.namespace, ""))
            .map(drop)
    }
}

impl<'a, T: Object> Api<'a, T> {
    fn decode(&self, response: Vec<u8>) -> Result<T> {
        let object = json::decode_object(&self.kind.kind, &response)?;
        // A dry run returns new content under the old version.
        if self.options.get("dryRun").is_none() {
            self.cx.responses.borrow_mut().remember::<T>(response);
        }
        Ok(object)
    }

    fn fetch(&self, operation: Operation, key: &Key) -> Result<T> {
        self.decode(self.send(operation, key)?)
    }

    /// Reads one object. Use [`optional`](crate::ResultExt::optional) to turn "not found" into
    /// `None`.
    pub fn get(&self, key: &Key) -> Result<T> {
        self.fetch(Operation::Get, key)
    }

    /// Makes one list request.
    pub fn page(&self) -> Result<Page<T>> {
        #[derive(Deserialize)]
        struct List {
            #[serde(default)]
            metadata: kube::core::ListMeta,
            items: Option<Vec<Box<RawValue>>>,
        }
        let list: List =
            json::decode(&self.call(Operation::List, &Key::new(&self.namespace, ""))?)?;
        let items = list.items.into_iter().flatten();
        Ok(Page {
            items: items.map(|item| self.decode(item.get().into())).collect(),
            resource_version: list.metadata.resource_version.unwrap_or_default(),
            continue_token: list.metadata.continue_.filter(|token| !token.is_empty()),
        })
    }

    /// Lists all objects, by default in pages of 500. An object that cannot be decoded as `T`
    /// yields an `Err`, and the list continues. A failed request yields an `Err`, and the list
    /// ends.
    pub fn list(self) -> impl Iterator<Item = Result<T>> + use<'a, T> {
        let mut next = Some(if self.options.get("limit").is_some() {
            self
        } else {
            self.limit(500)
        });
        let pages = std::iter::from_fn(move || {
            let api = next.take()?;
            Some(match api.page() {
                Ok(page) => {
                    next = page.continue_token.map(|token| api.continue_from(&token));
                    page.items
                }
                Err(error) => vec![Err(error)],
            })
        });
        pages.flatten()
    }

    /// Creates an object, and returns it as stored.
    pub fn create(&self, object: &T) -> Result<T> {
        self.fetch(
            Operation::Create(&json::encode(object)?),
            &Key::new(object.key().namespace, ""),
        )
    }

    /// Replaces an object. Its UID and `resourceVersion`, if it has them, are preconditions.
    ///
    /// Fields that `T` does not know are kept, if this version of the object is in one of the
    /// controller's caches or in the last 4 MiB that the API server returned to this sync.
    /// [`Self::modify`] always keeps them.
    pub fn update(&self, object: &T) -> Result<T> {
        let body = match self.find_original(object)? {
            Some(original) => {
                let mut body = json::tree(object)?;
                original.restore(&mut body);
                json::encode(&body)?
            }
            None => json::encode(object)?,
        };
        self.fetch(Operation::Update(&body), &object.key())
    }

    /// Patches an object, and returns it as stored.
    pub fn patch(&self, key: &Key, patch: Patch<impl Serialize>) -> Result<T> {
        let (patch_type, body) = match patch {
            Patch::Merge(body) => (PatchType::Merge, body),
            Patch::Json(body) => (PatchType::Json, body),
            Patch::Strategic(body) => (PatchType::Strategic, body),
            Patch::Apply(body) => (PatchType::Apply, body),
        };
        self.fetch(Operation::Patch(patch_type, &json::encode(&body)?), key)
    }

    /// Applies `object` server-side as `manager`, and forces conflicts, as a controller should. The
    /// manager then owns the fields that `object` sets. Fields that the manager set before, and
    /// `object` leaves out, are removed.
    pub fn apply(&self, manager: &str, object: &T) -> Result<T> {
        let mut body = json::tree(object)?;
        if let Value::Object(fields) = &mut body
            && self.subresource.is_empty()
        {
            // Untyped and metadata-only objects may lack these, or name `PartialObjectMetadata`.
            fields.insert("apiVersion".into(), self.kind.api_version().into());
            fields.insert("kind".into(), self.kind.kind.as_str().into());
        }
        self.clone()
            .field_manager(manager)
            .force()
            .patch(&object.key(), Patch::Apply(body))
    }
}
