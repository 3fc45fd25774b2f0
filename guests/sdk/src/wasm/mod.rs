//! The exports: each finds the closure that `setup` declared, and calls it.

pub(crate) mod host;
mod http;
mod logger;

use std::{cell::OnceCell, marker::PhantomData};

use self::host::Host;
use crate::{
    Action, Change, Component, Context, Key, Result, Setup,
    bindings::{
        davit::controller::{context::Call, types},
        exports::davit::controller::{
            admission, checker, conversion, filter, indexer, reconciler, reconciler::Outcome, setup,
        },
    },
    context::millis,
    json,
};

/// How `export!` hands over the guest's `setup`.
pub trait Entry {
    /// The guest's `setup`.
    const SETUP: fn(&Setup) -> Result<Component>;
}

/// Implements every export for one guest.
pub struct Exports<E>(PhantomData<E>);

thread_local! {
    static COMPONENT: OnceCell<Component> = const { OnceCell::new() };
}

fn with_component<T>(work: impl FnOnce(&Component) -> Result<T>) -> Result<T> {
    logger::refresh_level();
    COMPONENT.with(|component| work(component.get().ok_or("the host has not called `setup`")?))
}

fn serve<T>(call: &Call, work: impl FnOnce(&Context) -> Result<T>) -> Result<T> {
    with_component(|component| work(&component.context(&call.controller(), Host(call))?))
}

fn error_as_text<T>(result: Result<T>) -> Result<T, String> {
    result.map_err(|error| error.to_string())
}

impl<E: Entry> setup::Guest for Exports<E> {
    fn setup(call: &Call) -> Result<Vec<u8>, String> {
        logger::install();
        let component = error_as_text(Component::build(E::SETUP, Host(call)))?;
        error_as_text(COMPONENT.with(|cell| json::encode(cell.get_or_init(|| component))))
    }
}

impl<E> reconciler::Guest for Exports<E> {
    fn sync(call: &Call, key: types::Key) -> Outcome {
        match serve(call, |cx| {
            (cx.controller.sync)(cx, &Key::new(key.namespace, key.name))
        }) {
            Ok(Action::Done) => Outcome::Done,
            Ok(Action::RequeueAfter(delay)) => Outcome::AgainAfter(millis(delay)),
            Ok(Action::Requeue) => Outcome::Requeue(String::new()),
            Err(error) if error.is_requeue() => Outcome::Requeue(error.to_string()),
            Err(error) if error.is_terminal() => Outcome::Terminal(error.to_string()),
            Err(error) => Outcome::Failed(error.to_string()),
        }
    }
}

impl<E> filter::Guest for Exports<E> {
    fn filter(
        call: &Call,
        watch: String,
        change: filter::Change,
    ) -> Result<Vec<types::Key>, String> {
        let change = match change {
            filter::Change::Added(new) => Change::Added(new),
            filter::Change::Updated((old, new)) => Change::Updated(old, new),
            filter::Change::Deleted(old) => Change::Deleted(old),
        };
        let keys = error_as_text(serve(call, |cx| {
            cx.controller.watch_named(&watch)?.filter(cx, change)
        }))?;
        Ok(keys
            .into_iter()
            .map(|Key { namespace, name }| types::Key { namespace, name })
            .collect())
    }
}

impl<E> indexer::Guest for Exports<E> {
    fn index(
        call: &Call,
        watch: String,
        index: String,
        object: Vec<u8>,
    ) -> Result<Vec<String>, String> {
        error_as_text(serve(call, |cx| {
            cx.controller.watch_named(&watch)?.index(&index, &object)
        }))
    }
}

impl<E> checker::Guest for Exports<E> {
    fn applies(call: &Call, namespace: String, owner: String) -> Result<bool, String> {
        error_as_text(serve(call, |cx| {
            cx.controller.watchdog_applies(cx, &namespace, &owner)
        }))
    }

    fn check(call: &Call, namespace: String, owner: String) -> Result<bool, String> {
        error_as_text(serve(call, |cx| {
            cx.controller.watchdog_check(cx, &namespace, &owner)
        }))
    }
}

impl<E> admission::Guest for Exports<E> {
    fn admit(call: &Call, request: Vec<u8>) -> Result<admission::Verdict, String> {
        error_as_text(with_component(|component| {
            component.admit(&call.controller(), Host(call), &request)
        }))
    }
}

impl<E> conversion::Guest for Exports<E> {
    fn convert(call: &Call, object: Vec<u8>, api_version: String) -> Result<Vec<u8>, String> {
        error_as_text(with_component(|component| {
            component.convert(&call.controller(), Host(call), object, &api_version)
        }))
    }
}
