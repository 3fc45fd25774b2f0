//! What `setup` declares with `davit_guest`, and the harness that tests a guest.

use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::time::Duration;

use davit_guest::http::{Request, Response};
use davit_guest::serde_json::Value;
use davit_guest::testing::{Event, Harness, Report, Synced, Write};
use davit_guest::{
    Action, Change, Check, Component, Context, Controller, EventType, Key, Kind, Metric, Object,
    Permission, Result, Setup, Typed, Verb, Watch, Watchdog,
};
use k8s_openapi::api::core::v1::{ConfigMap, ObjectReference};
use serde::Serialize;

use crate::implements;

fn controller_type() {
    implements!(Controller: Serialize);
    let _: fn(Controller, Permission) -> Controller = Controller::permit;
    let _: fn(Controller, u32) -> Controller = Controller::workers;
    let _: fn(Controller, Key) -> Controller = Controller::initial_key;
    let _: fn(Controller, u32) -> Controller = Controller::max_retries;
    let _: fn(Controller, Duration) -> Controller = Controller::resync;
    let _: fn(Controller, Duration, Duration) -> Controller = Controller::backoff;
    let _: fn(Controller, Watchdog) -> Controller = Controller::watchdog;
    fn new(name: &str, sync: impl Fn(&Context, &Key) -> Result<Action> + 'static) -> Controller {
        Controller::new(name, sync)
    }
    fn for_each<T: Object>(
        name: &str,
        watch: Watch<T>,
        sync: impl Fn(&Context, T) -> Result<Action> + 'static,
    ) -> Controller {
        Controller::for_each::<T>(name, watch, sync)
    }
    fn watch<T>(this: Controller, watch: Watch<T>) -> Controller {
        Controller::watch::<T>(this, watch)
    }
    fn manages<T: Typed>(this: Controller) -> Controller {
        Controller::manages::<T>(this)
    }
    fn owns<T: Typed>(this: Controller) -> Controller {
        Controller::owns::<T>(this)
    }
    fn reads<T: Typed>(this: Controller) -> Controller {
        Controller::reads::<T>(this)
    }
    fn may<T: Typed>(this: Controller, verbs: impl Into<Vec<Verb>>) -> Controller {
        Controller::may::<T>(this, verbs)
    }
    fn writes_status<T: Typed>(this: Controller) -> Controller {
        Controller::writes_status::<T>(this)
    }
}

fn watchdog_type() {
    implements!(Watchdog: Serialize);
    let _: fn() -> Watchdog = Watchdog::dns_owner;
    let _: fn(Watchdog, Duration) -> Watchdog = Watchdog::interval;
    let _: fn(Watchdog, Duration) -> Watchdog = Watchdog::timeout;
    let _: fn(Watchdog, Duration) -> Watchdog = Watchdog::idle_timeout;
    fn new(check: impl Fn(&Context, &str, &str) -> Result<bool> + 'static) -> Watchdog {
        Watchdog::new(check)
    }
    fn applies(
        this: Watchdog,
        applies: impl Fn(&Context, &str, &str) -> Result<bool> + 'static,
    ) -> Watchdog {
        Watchdog::applies(this, applies)
    }
}

fn component_type() {
    implements!(Component: Default, Serialize, From<Controller>);
    let _: fn() -> Component = Component::new;
    let _: fn(Component, Controller) -> Component = Component::controller;
    let _: fn(Component, &str) -> Result<Component> = Component::host_of;
    let _: fn(Component, Check) -> Component = Component::check;
    let _: fn(Component, Metric) -> Component = Component::metric;
    fn host(this: Component, pattern: impl Into<String>) -> Component {
        Component::host(this, pattern)
    }
}

fn verb_type() {
    implements!(Verb: Clone, Copy, Debug, Eq, PartialEq, Serialize, Send, Sync);
    let _: Verb = Verb::Get;
    let _: Verb = Verb::List;
    let _: Verb = Verb::Create;
    let _: Verb = Verb::Update;
    let _: Verb = Verb::Patch;
    let _: Verb = Verb::Delete;
    let _: Verb = Verb::DeleteCollection;
}

fn permission_type() {
    implements!(Permission: Clone, Debug, Eq, PartialEq, Serialize, Send, Sync);
    let _: fn(Permission, &str) -> Permission = Permission::subresource;
    let _: fn(Permission, &str) -> Permission = Permission::named;
    let _: fn(Permission, &str) -> Permission = Permission::within;
    fn on<T: Typed>(verbs: impl Into<Vec<Verb>>) -> Permission {
        Permission::on::<T>(verbs)
    }
    fn new(group: &str, resource: &str, verbs: impl Into<Vec<Verb>>) -> Permission {
        Permission::new(group, resource, verbs)
    }
}

fn change_type<T>() {
    implements!(Change<ConfigMap>: Clone, Debug, Send, Sync);
    let _: fn(T) -> Change<T> = Change::Added;
    let _: fn(T, T) -> Change<T> = Change::Updated;
    let _: fn(T) -> Change<T> = Change::Deleted;
    let _: fn(&Change<T>) -> &T = Change::<T>::object;
    fn variants<T>(value: Change<T>) {
        match value {
            Change::Added(_) => {}
            Change::Updated(_, _) => {}
            Change::Deleted(_) => {}
        }
    }
}

fn watch_type<T: Typed>() {
    let _: fn() -> Watch<T> = Watch::<T>::all;
    let _: fn(Kind) -> Watch<T> = Watch::<T>::of;
    let _: fn(Watch<T>, &str) -> Watch<T> = Watch::<T>::alias;
    let _: fn(Watch<T>, &str) -> Watch<T> = Watch::<T>::within;
    let _: fn(Watch<T>) -> Watch<T> = Watch::<T>::managed_fields;
    let _: fn(Watch<T>) -> Watch<T> = Watch::<T>::optional;
    let _: fn(Watch<T>) -> Watch<T> = Watch::<T>::skip_sync;
    let _: fn(Watch<T>) -> Watch<T> = Watch::<T>::only_generation_changes;
    let _: fn(Watch<T>) -> Watch<T> = Watch::<T>::triggers_own_key;
    let _: fn(Watch<T>, Kind) -> Watch<T> = Watch::<T>::triggers_owner;
    let _: fn(Watch<T>) -> Watch<T> = Watch::<T>::triggers_singleton;
    let _: fn(Watch<T>) -> Watch<T> = Watch::<T>::triggers_readers;
    fn labels<T: Object>(this: Watch<T>, selector: impl Display) -> Watch<T> {
        Watch::<T>::labels(this, selector)
    }
    fn fields<T: Object>(this: Watch<T>, selector: impl Display) -> Watch<T> {
        Watch::<T>::fields(this, selector)
    }
    fn filter<T: Object>(
        this: Watch<T>,
        filter: impl Fn(&Context, Change<T>) -> Result<Vec<Key>> + 'static,
    ) -> Watch<T> {
        Watch::<T>::filter(this, filter)
    }
    fn maps<T: Object>(
        this: Watch<T>,
        map: impl Fn(&Context, &T) -> Result<Vec<Key>> + 'static,
    ) -> Watch<T> {
        Watch::<T>::maps(this, map)
    }
    fn index<T: Object>(
        this: Watch<T>,
        name: &str,
        values: impl Fn(&T) -> Vec<String> + 'static,
    ) -> Watch<T> {
        Watch::<T>::index(this, name, values)
    }
}

fn write_type() {
    implements!(Write: Clone, Debug, PartialEq, Send, Sync);
    fn public_fields(value: Write) {
        let _: Verb = value.verb;
        let _: String = value.kind;
        let _: Key = value.key;
        let _: String = value.subresource;
        let _: Value = value.body;
        let _: BTreeMap<String, String> = value.options;
    }
}

fn event_type() {
    implements!(Event: Clone, Debug, PartialEq, Send, Sync);
    fn public_fields(value: Event) {
        let _: Option<ObjectReference> = value.subject;
        let _: EventType = value.type_;
        let _: String = value.reason;
        let _: String = value.message;
    }
}

fn report_type() {
    implements!(Report: Clone, Debug, PartialEq, Send, Sync);
    fn public_fields(value: Report) {
        let _: Option<String> = value.failure;
        let _: Option<Duration> = value.lifetime;
    }
}

fn synced_type() {
    implements!(Synced: Debug, Send, Sync);
    fn public_fields(value: Synced) {
        let _: Result<Action> = value.outcome;
        let _: Vec<Write> = value.writes;
        let _: Vec<Event> = value.events;
        let _: Vec<(Key, Option<Duration>)> = value.queued;
    }
}

fn harness_type() {
    let _: fn(&Harness) -> Value = Harness::declaration;
    let _: fn(&mut Harness, bool) = Harness::freeze_cache;
    let _: fn(&mut Harness, Duration) = Harness::advance;
    let _: fn(&mut Harness, &str, &Key) -> Synced = Harness::sync;
    let _: fn(&Harness, Check) -> Option<Report> = Harness::health;
    let _: fn(&Harness, Metric, &[&str]) -> Option<f64> = Harness::metric;
    fn new(setup: impl FnOnce(&Setup) -> Result<Component>) -> Result<Harness> {
        Harness::new(setup)
    }
    fn with_config(
        setup: impl FnOnce(&Setup) -> Result<Component>,
        config: impl Serialize,
    ) -> Result<Harness> {
        Harness::with_config(setup, config)
    }
    fn put(this: &mut Harness, object: &impl Serialize) {
        Harness::put(this, object)
    }
    fn get<T: Typed>(this: &Harness, key: &Key) -> Option<T> {
        Harness::get::<T>(this, key)
    }
    fn edit<T: Typed>(this: &mut Harness, key: &Key, edit: impl FnOnce(&mut T)) {
        Harness::edit::<T>(this, key, edit)
    }
    fn delete<T: Typed>(this: &mut Harness, key: &Key) {
        Harness::delete::<T>(this, key)
    }
    fn intercept_writes(
        this: &mut Harness,
        interceptor: impl FnMut(&Write) -> Result<()> + 'static,
    ) {
        Harness::intercept_writes(this, interceptor)
    }
    fn serve_http(this: &mut Harness, server: impl FnMut(&Request) -> Result<Response> + 'static) {
        Harness::serve_http(this, server)
    }
    fn set_secret(this: &mut Harness, name: &str, content: impl Into<Vec<u8>>) {
        Harness::set_secret(this, name, content)
    }
    fn filter(
        this: &mut Harness,
        controller: &str,
        watch: &str,
        change: Change<impl Serialize>,
    ) -> Result<Vec<Key>> {
        Harness::filter(this, controller, watch, change)
    }
}
