//! The additions to `davit_guest` and its harness, apart from webhooks.

use std::collections::BTreeMap;
use std::fmt::Debug;

use davit_guest::jiff::Timestamp;
use davit_guest::log::Level;
use davit_guest::testing::{Harness, LogLine, Synced};
use davit_guest::{Component, Context, Controller, Propagation, Result, Setup, Typed, Verb};
use serde::de::DeserializeOwned;

use crate::implements;

fn component_type() {
    let _: fn(Component) -> Component = Component::shared_instances;
    let _: fn(Component) -> Component = Component::single_instance;
}

fn controller_type() {
    fn owns_with<T: Typed>(this: Controller, verbs: impl Into<Vec<Verb>>) -> Controller {
        Controller::owns_with::<T>(this, verbs)
    }
}

fn verb_type() {
    let _: Verb = Verb::Bind;
    let _: Verb = Verb::Escalate;
    let _: Verb = Verb::Approve;
    let _: Verb = Verb::Use;
}

fn context_type<'a>() {
    let _: fn(&Context<'a>) -> u64 = Context::memory_limit;
    fn delete_with<T: Typed>(this: &Context, object: &T, policy: Propagation) -> Result<()> {
        Context::delete_with::<T>(this, object, policy)
    }
    fn discover<T: DeserializeOwned>(this: &Context, path: &str) -> Result<T> {
        Context::discover::<T>(this, path)
    }
}

fn harness_type() {
    let _: fn(&mut Harness) -> Synced = Harness::replay;
    let _: fn(&Harness) -> Option<String> = Harness::departure;
    let _: fn(&Harness) -> Timestamp = Harness::now;
    let _: fn(&mut Harness, Timestamp) = Harness::set_now;
    let _: fn(&Harness) -> &[LogLine] = Harness::logs;
    fn from_recording(
        setup: impl FnOnce(&Setup) -> Result<Component>,
        recording: impl AsRef<[u8]>,
    ) -> Result<Harness> {
        Harness::from_recording(setup, recording)
    }
    fn list<T: Typed>(this: &Harness) -> Vec<T> {
        Harness::list::<T>(this)
    }
}

fn log_line_type() {
    implements!(LogLine: Clone, Debug, PartialEq, Send, Sync);
    fn public_fields(value: LogLine) {
        let _: Level = value.level;
        let _: String = value.message;
        let _: BTreeMap<String, String> = value.fields;
    }
}
