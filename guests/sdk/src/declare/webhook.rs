//! Declaring an admission webhook.

use std::{fmt::Display, time::Duration};

use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::{Value, json};

use crate::{
    Change, Component, Context, Controller, Host, Kind, Object, Operation, Permission, Result,
    Typed, Verb, Verdict, Watch,
    admission::{Answer, Request},
};

/// It parses the request itself, so that a guest without webhooks links no code for that.
type AnswerFn = Box<dyn Fn(&Context, &[u8]) -> Result<Answer>>;

/// A function that the API server asks before it stores an object. By default it gets creates and
/// updates, and a request is refused if the function returns an error, panics or takes over 10 s.
///
/// It runs on every replica. It may read, but never write.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
#[must_use]
pub struct Webhook {
    #[serde(flatten, serialize_with = "name_and_watches")]
    pub(crate) scope: Controller,
    #[serde(rename = "type")]
    pub(crate) type_: &'static str,
    pub(crate) rules: Vec<Rule>,
    pub(crate) object_selector: String,
    namespace_selector: String,
    match_conditions: Vec<Value>,
    failure_policy: &'static str,
    timeout_seconds: u64,
    reinvoke: bool,
    workers: u32,
    #[serde(skip)]
    answer: AnswerFn,
}

#[derive(Clone, Serialize)]
pub(crate) struct Rule {
    pub(crate) resource: Kind,
    pub(crate) subresource: String,
    pub(crate) operations: Vec<Operation>,
}

fn name_and_watches<S: Serializer>(scope: &Controller, serializer: S) -> Result<S::Ok, S::Error> {
    let mut map = serializer.serialize_map(None)?;
    map.serialize_entry("name", &scope.name)?;
    map.serialize_entry("watches", &scope.watches)?;
    map.end()
}

impl Webhook {
    pub(crate) const MUTATING: &str = "mutating";

    fn new(name: &str, type_: &'static str, resource: Kind, answer: AnswerFn) -> Self {
        Self {
            scope: Controller::scope(name),
            type_,
            rules: vec![Rule {
                resource,
                subresource: String::new(),
                operations: vec![Operation::Create, Operation::Update],
            }],
            object_selector: String::new(),
            namespace_selector: String::new(),
            match_conditions: vec![],
            failure_policy: "Fail",
            timeout_seconds: 10,
            reinvoke: false,
            workers: 8,
            answer,
        }
    }

    /// A webhook that fills in or corrects each `T`. Only what `default` changes is changed, so
    /// fields that `T` lacks survive. `name` is a DNS label.
    pub fn defaulting<T: Typed>(
        name: &str,
        default: impl Fn(&Context, &mut T) -> Result<()> + 'static,
    ) -> Self {
        Self::mutating_kind(name, Kind::of::<T>(), move |cx, object| {
            default(cx, object).map(|()| Verdict::allow())
        })
    }

    /// As [`Self::defaulting`], for a function that may also warn or deny, or whose type has no
    /// fixed kind.
    pub fn mutating_kind<T: Object>(
        name: &str,
        kind: Kind,
        mutate: impl Fn(&Context, &mut T) -> Result<Verdict> + 'static,
    ) -> Self {
        Self::new(
            name,
            Self::MUTATING,
            kind,
            Box::new(move |cx, request| {
                Request::parse(request)?.mutate(|object| mutate(cx, object))
            }),
        )
    }

    /// A webhook that allows or denies each change of a `T`, after all defaulting. An object that
    /// does not fit `T` is denied. `name` is a DNS label.
    pub fn validating<T: Typed>(
        name: &str,
        validate: impl Fn(&Context, &Change<T>) -> Result<Verdict> + 'static,
    ) -> Self {
        Self::validating_kind(name, Kind::of::<T>(), validate)
    }

    /// As [`Self::validating`], for a type that has no fixed kind, such as kube's `DynamicObject`.
    pub fn validating_kind<T: Object>(
        name: &str,
        kind: Kind,
        validate: impl Fn(&Context, &Change<T>) -> Result<Verdict> + 'static,
    ) -> Self {
        Self::new(
            name,
            "validating",
            kind,
            Box::new(move |cx, request| {
                Request::parse(request)?.validate(|change| validate(cx, change))
            }),
        )
    }

    /// Gets these operations, in place of creates and updates.
    pub fn on(mut self, operations: impl Into<Vec<Operation>>) -> Self {
        let operations = operations.into();
        self.rules
            .iter_mut()
            .for_each(|rule| rule.operations.clone_from(&operations));
        self
    }

    /// Gets the requests for this subresource, in place of those for the object.
    pub fn subresource(mut self, name: &str) -> Self {
        self.rules
            .iter_mut()
            .for_each(|rule| rule.subresource = name.into());
        self
    }

    /// Also gets the requests for another kind, whose objects must fit the function's type.
    pub fn also(mut self, resource: Kind) -> Self {
        self.rules.push(Rule {
            resource,
            ..self.rules[0].clone()
        });
        self
    }

    /// Only objects with matching labels, before or after the change.
    pub fn labels(self, selector: impl Display) -> Self {
        Self {
            object_selector: selector.to_string(),
            ..self
        }
    }

    /// Only objects in namespaces with matching labels.
    pub fn namespace_labels(self, selector: impl Display) -> Self {
        Self {
            namespace_selector: selector.to_string(),
            ..self
        }
    }

    /// Only requests for which the API server finds this CEL expression true.
    pub fn match_condition(mut self, name: &str, expression: &str) -> Self {
        self.match_conditions
            .push(json!({"name": name, "expression": expression}));
        self
    }

    /// Lets a request through if the webhook gives no answer. A denial still holds.
    pub fn ignore_failures(self) -> Self {
        Self {
            failure_policy: "Ignore",
            ..self
        }
    }

    /// How long the API server waits: 1 to 30 s, rounded up to a second.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self {
            timeout_seconds: crate::context::millis(timeout).div_ceil(1000),
            ..self
        }
    }

    /// Calls a mutating webhook again if a later one changes the object.
    pub fn reinvoke(self) -> Self {
        Self {
            reinvoke: true,
            ..self
        }
    }

    /// How many requests are answered at once, from 1 to 256; 8 by default.
    pub fn workers(self, workers: u32) -> Self {
        Self { workers, ..self }
    }

    /// Caches all objects of type `T`, for [`Context::get`] and [`Context::cache`].
    pub fn reads<T: Typed>(self) -> Self {
        self.watch(Watch::<T>::all())
    }

    /// Caches the objects of a watch, which must have no trigger.
    pub fn watch<T>(self, watch: Watch<T>) -> Self {
        Self {
            scope: self.scope.watch(watch),
            ..self
        }
    }

    /// Allows reading a `T` from the API server.
    pub fn reads_live<T: Typed>(self) -> Self {
        self.permit(Permission::on::<T>([Verb::Get, Verb::List]))
    }

    /// Adds a [`Permission`] to the component.
    pub fn permit(self, permission: Permission) -> Self {
        Self {
            scope: self.scope.permit(permission),
            ..self
        }
    }
}

impl Component {
    /// Runs the webhook `name` on the JSON of an `AdmissionRequest`.
    pub(crate) fn admit<'a>(
        &'a self,
        name: &str,
        host: Host<'a>,
        request: &'a [u8],
    ) -> Result<Answer> {
        let webhook = self
            .webhooks
            .iter()
            .find(|webhook| webhook.scope.name == name);
        let webhook =
            webhook.ok_or_else(|| format!("`setup` declares no webhook named `{name}`"))?;
        let cx = Context {
            request: Some(request),
            ..self.context(name, host)?
        };
        (webhook.answer)(&cx, request)
    }
}
