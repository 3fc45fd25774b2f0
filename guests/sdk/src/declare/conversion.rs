//! Declaring the conversion between the versions of a custom resource.

use std::marker::PhantomData;

use serde::Serialize;
use serde_json::Value;

use crate::{
    Component, Context, Controller, Error, Host, Kind, Result, Typed, json,
    unknown_fields::Original,
};

type Step = Box<dyn Fn(&Context, &[u8]) -> Result<Vec<u8>>>;

/// Converts a custom resource between its versions. Each version converts to and from one of them,
/// the hub.
///
/// Metadata is carried over, so the functions need only map `spec` and `status`. A field that the
/// source's type lacks stays at its place, if the result has the object that holds it.
#[derive(Serialize)]
#[serde(bound = "")]
#[must_use]
pub struct Conversion<Hub = ()> {
    pub(crate) resource: Kind,
    /// The hub, and then the spokes in order.
    versions: Vec<String>,
    /// To the hub, and from the hub.
    #[serde(skip)]
    spokes: Vec<(Step, Step)>,
    #[serde(skip)]
    pub(crate) scope: Controller,
    #[serde(skip)]
    hub: PhantomData<fn() -> Hub>,
}

fn step<From: Typed, To: Typed>(convert: impl Fn(&Context, From) -> Result<To> + 'static) -> Step {
    Box::new(move |cx, json| {
        let source: From = json::decode_object(&From::kind(&()), json)?;
        let (original, mut metadata) = (
            Original::of_both(json, &json::encode(&source)?)?,
            source.meta().clone(),
        );
        let mut target = convert(cx, source)?;
        // A function that has copied the metadata may have changed labels and annotations.
        let given = std::mem::take(target.meta_mut());
        if given.name.is_some()
            && given.uid == metadata.uid
            && given.resource_version == metadata.resource_version
        {
            (metadata.labels, metadata.annotations) = (given.labels, given.annotations);
        } else {
            for (kept, added) in [
                (&mut metadata.labels, given.labels),
                (&mut metadata.annotations, given.annotations),
            ] {
                added
                    .into_iter()
                    .for_each(|added| kept.get_or_insert_default().extend(added));
            }
        }
        *target.meta_mut() = metadata;
        let mut converted = json::tree(&target)?;
        original.restore(&mut converted);
        converted["apiVersion"] = To::api_version(&()).into();
        json::encode(&converted)
    })
}

impl<Hub: Typed> Conversion<Hub> {
    /// A conversion whose hub is `Hub`. Add each other version with [`Self::spoke`].
    pub fn hub() -> Self {
        let resource = Kind::of::<Hub>();
        Self {
            versions: vec![resource.version.clone()],
            spokes: vec![],
            scope: Controller::scope(&resource.to_string()),
            resource,
            hub: PhantomData,
        }
    }

    /// Adds the version `T`. An object must come back unchanged from a conversion there and back.
    pub fn spoke<T: Typed>(
        mut self,
        to_hub: impl Fn(&Context, T) -> Result<Hub> + 'static,
        from_hub: impl Fn(&Context, Hub) -> Result<T> + 'static,
    ) -> Self {
        let kind = Kind::of::<T>();
        if kind.to_string() != self.resource.to_string() {
            self.scope.mistake = Some("has a spoke of another kind than its hub");
        }
        self.versions.push(kind.version);
        self.spokes.push((step(to_hub), step(from_hub)));
        self
    }
}

impl<Hub> Conversion<Hub> {
    pub(super) fn untyped(self) -> Conversion {
        let Self {
            resource,
            versions,
            spokes,
            scope,
            ..
        } = self;
        Conversion {
            resource,
            versions,
            spokes,
            scope,
            hub: PhantomData,
        }
    }

    /// `None` for the hub.
    fn spoke_of(&self, api_version: &str) -> Result<Option<&(Step, Step)>> {
        let version = api_version
            .strip_prefix(&self.resource.group)
            .and_then(|rest| rest.strip_prefix('/'));
        match self
            .versions
            .iter()
            .position(|known| Some(known.as_str()) == version)
        {
            Some(position) => Ok(position.checked_sub(1).map(|spoke| &self.spokes[spoke])),
            None => Err(Error::new(format!(
                "the conversion of {} lacks {api_version}",
                self.resource
            ))),
        }
    }
}

impl Component {
    /// Runs the conversion of the CRD `name`.
    pub(crate) fn convert<'a>(
        &'a self,
        name: &str,
        host: Host<'a>,
        mut object: Vec<u8>,
        api_version: &str,
    ) -> Result<Vec<u8>> {
        let conversion = self
            .conversions
            .iter()
            .find(|conversion| conversion.scope.name == name);
        let conversion =
            conversion.ok_or_else(|| format!("`setup` declares no conversion of {name}"))?;
        let cx = self.context(name, host)?;
        let source: Value = serde_json::from_slice(&object)?;
        if let Some((to_hub, _)) =
            conversion.spoke_of(source["apiVersion"].as_str().unwrap_or_default())?
        {
            object = to_hub(&cx, &object)?;
        }
        match conversion.spoke_of(api_version)? {
            Some((_, from_hub)) => from_hub(&cx, &object),
            None => Ok(object),
        }
    }
}
